# The evidence of each data set by MCMClogit and bridgesampling at their defaults. Usage: logit_loop.R JSON PRIOR_SD
suppressMessages({library(MCMCpack); library(bridgesampling)})
args <- commandArgs(trailingOnly = TRUE)
sets <- jsonlite::fromJSON(args[1])
prior_sd <- as.numeric(args[2])
runs <- sapply(seq_len(nrow(sets$y)), function(index) {
  X <- sets$X[index, , ]
  y <- sets$y[index, ]
  log_posterior <- function(beta, data) {
    eta <- X %*% beta
    sum(y * eta - log1p(exp(eta))) + sum(dnorm(beta, 0, prior_sd, log = TRUE))
  }
  set.seed(index)
  seconds <- system.time({
    draws <- as.matrix(MCMClogit(y ~ X - 1, b0 = 0, B0 = prior_sd^-2, seed = index))
    lower <- setNames(rep(-Inf, ncol(X)), colnames(draws))
    result <- bridge_sampler(draws, log_posterior = log_posterior, data = NULL, lb = lower, ub = -lower, silent = TRUE)
  }, gcFirst = FALSE)[["elapsed"]]
  c(result$logml, seconds)
})
cat(jsonlite::toJSON(list(values = runs[1, ], seconds = runs[2, ]), digits = NA), "\n")
