# The Pima evidence by MCMClogit and bridgesampling at their defaults. Usage: mcmclogit.R PIMA_CSV RUNS
suppressMessages({library(MCMCpack); library(bridgesampling)})
args <- commandArgs(trailingOnly = TRUE)
table <- read.csv(args[1])
X <- cbind(1, scale(table[, c("npreg", "glu", "bmi", "ped")]))
y <- table$diabetes
log_posterior <- function(beta, data) {
  eta <- X %*% beta
  sum(y * eta - log1p(exp(eta))) + sum(dnorm(beta, 0, 10, log = TRUE))
}
runs <- sapply(seq_len(as.integer(args[2])), function(seed) {
  set.seed(seed)
  seconds <- system.time({
    draws <- as.matrix(MCMClogit(y ~ X - 1, b0 = 0, B0 = 0.01, seed = seed))
    lower <- setNames(rep(-Inf, 5), colnames(draws))
    result <- bridge_sampler(draws, log_posterior = log_posterior, data = NULL, lb = lower, ub = -lower, silent = TRUE)
  }, gcFirst = FALSE)[["elapsed"]]
  c(result$logml, seconds)
})
cat(sprintf('{"values": [%s], "seconds": [%s]}\n', toString(runs[1, ]), toString(runs[2, ])))
