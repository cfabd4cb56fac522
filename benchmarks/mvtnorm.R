# Times mvtnorm::slpmvnorm on the probit rows in a folder, for probabilities.py.
# Its points are a shifted Korobov lattice in place of its default, random ones.
library(mvtnorm)
read <- function(name) t(as.matrix(read.table(file.path(commandArgs(TRUE)[1], name))))
mu <- read("mu")
y <- read("y")
n <- nrow(mu)
factor <- t(chol(read("cov")))
factor <- ltMatrices(factor[lower.tri(factor, diag = TRUE)], diag = TRUE, byrow = FALSE)
lower <- ifelse(y == 1, 0, -Inf)
upper <- ifelse(y == 1, Inf, 0)
set.seed(1)
for (rule in list(c(61, 6), c(127, 12), c(251, 33), c(509, 35), c(1021, 76))) {
  points <- rule[1]
  w <- (outer(rule[2]^(0:(n - 2)) %% points, 0:(points - 1)) / points + runif(n - 1)) %% 1
  w <- abs(2 * w - 1)
  run <- function() slpmvnorm(lower, upper, mean = mu, chol = factor, w = w, M = points)
  log_p <- run()$logLik
  seconds <- sum(system.time(for (i in 1:10) run())[1:2]) / 10
  cat(points, seconds, log_p, "\n")
}
