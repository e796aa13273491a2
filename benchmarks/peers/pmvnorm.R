# Usage: Rscript pmvnorm.R COV.csv NUM_SEEDS. The log probability of the positive orthant, at mvtnorm's defaults
# except that the absolute tolerance is off: these probabilities are all far below it.
args <- commandArgs(trailingOnly = TRUE)
correlation <- cov2cor(unname(as.matrix(read.csv(args[1], header = FALSE))))
runs <- sapply(seq_len(as.integer(args[2])), function(seed) {
  set.seed(seed)
  algorithm <- mvtnorm::GenzBretz(abseps = 0)
  seconds <- system.time(p <- mvtnorm::pmvnorm(lower = rep(0, nrow(correlation)), corr = correlation, algorithm = algorithm))[["elapsed"]]
  c(log(as.numeric(p)), seconds)
})
cat(jsonlite::toJSON(list(values = runs[1, ], seconds = runs[2, ]), digits = NA), "\n")
