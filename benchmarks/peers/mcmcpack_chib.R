# Chib's method for a probit with N(0, 10^2) priors, at MCMCpack's defaults.
# Arguments: a CSV file of the response and then the design, and the number of seeds.
suppressMessages(library(MCMCpack))
arguments <- commandArgs(trailingOnly = TRUE)
table <- as.matrix(read.csv(arguments[1], header = FALSE))
y <- table[, 1]
X <- table[, -1]
runs <- sapply(seq_len(as.integer(arguments[2])), function(seed) {
  seconds <- system.time(
    fit <- MCMCprobit(y ~ X - 1, b0 = 0, B0 = 0.01, seed = seed, marginal.likelihood = "Chib95")
  )[["elapsed"]]
  c(attr(fit, "logmarglike"), seconds)
})
cat("\n", jsonlite::toJSON(list(values = runs[1, ], seconds = runs[2, ]), digits = NA), "\n", sep = "")
