# All subsets under the g-prior with g = n and the beta-binomial(1, 1) model prior.
# Arguments: a CSV file of the response and then the covariates; the number of runs to time.
suppressMessages(library(BMS))
table <- read.csv(commandArgs(trailingOnly = TRUE)[1], header = FALSE)
run <- function() bms(table, mcmc = "enumerate", g = "UIP", mprior = "random", user.int = FALSE)
seconds <- replicate(as.integer(commandArgs(trailingOnly = TRUE)[2]), system.time(fit <<- run())[["elapsed"]])
inclusion <- unname(coef(fit, order.by.pip = FALSE)[, "PIP"])
cat("\n", jsonlite::toJSON(list(inclusion = inclusion, seconds = seconds), digits = NA), "\n", sep = "")
