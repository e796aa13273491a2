# Time bridgesampling on saved draws. Usage: bridge.R DIRECTORY MODEL METHOD
# DIRECTORY holds data.json and draws-*.csv, on the unconstrained scale.
suppressMessages({library(bridgesampling); library(jsonlite)})
args <- commandArgs(trailingOnly = TRUE)
d <- fromJSON(file.path(args[1], "data.json"))

log_posteriors <- list(
  linear = function(x, data) {
    p <- length(x) - 1
    sd <- exp(-x[p + 1] / 2)
    sum(dnorm(d$y, d$X %*% x[1:p], sd, log = TRUE)) + sum(dnorm(x[1:p], 0, sd, log = TRUE)) +
      dgamma(sd^-2, d$shape, d$rate, log = TRUE) + x[p + 1]
  },
  logistic = function(x, data) {
    eta <- d$X %*% x
    sum(d$y * eta - log1p(exp(eta))) + sum(dnorm(x, 0, d$sd, log = TRUE))
  },
  poisson = function(x, data) sum(dpois(d$y, exp(d$X %*% x), log = TRUE)) + sum(dnorm(x, log = TRUE)),
  schools = function(x, data) {
    dnorm(x[1], 0, 5, log = TRUE) + log(2) + dcauchy(exp(x[2]), 0, 5, log = TRUE) + x[2] +
      sum(dnorm(x[3:10], log = TRUE)) + sum(dnorm(d$y, x[1] + exp(x[2]) * x[3:10], d$sigma, log = TRUE))
  },
  turtles = function(x, data) {
    eta <- x[1] + x[2] * d$weight + exp(x[3] / 2) * x[4:34][d$clutch + 1]
    sum(dnorm(x[1:2], 0, sqrt(10), log = TRUE)) + x[3] - 2 * log1p(exp(x[3])) +
      sum(dnorm(x[4:34], log = TRUE)) + sum(pnorm((2 * d$survived - 1) * eta, log.p = TRUE))
  }
)

set.seed(1)
runs <- lapply(sort(Sys.glob(file.path(args[1], "draws-*.csv"))), function(path) {
  draws <- as.matrix(read.csv(path, header = FALSE))
  lower <- setNames(rep(-Inf, ncol(draws)), colnames(draws))
  seconds <- system.time(result <- bridge_sampler(
    draws, log_posterior = log_posteriors[[args[2]]], data = NULL, lb = lower, ub = -lower,
    method = args[3], silent = TRUE
  ), gcFirst = FALSE)[["elapsed"]]
  c(result$logml, seconds)
})
cat(toJSON(list(values = sapply(runs, `[`, 1), seconds = sapply(runs, `[`, 2)), digits = NA), "\n")
