# Usage: Rscript probit_draws.R DATA.csv PRIOR_SD DRAWS.csv. The labels are the first column of the data.
# Times MCMCprobit at its default length, and writes the draws of the last run.
args <- commandArgs(trailingOnly = TRUE)
data <- as.matrix(read.csv(args[1], header = FALSE))
y <- data[, 1]
X <- data[, -1]
invisible(loadNamespace("MCMCpack"))
for (seed in 1:5) {
  seconds <- system.time(draws <- MCMCpack::MCMCprobit(y ~ X - 1, B0 = as.numeric(args[2])^-2, seed = seed))
  times <- c(if (seed > 1) times, seconds[["elapsed"]])
}
write.table(draws, args[3], sep = ",", row.names = FALSE, col.names = FALSE)
cat(jsonlite::toJSON(median(times), auto_unbox = TRUE), "\n")
