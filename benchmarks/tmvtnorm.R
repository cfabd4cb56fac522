# Usage: Rscript tmvtnorm.R FOLDER N dense|sparse DRAWS. Prints the CPU seconds of sampling.
suppressMessages({
  library(tmvtnorm)
  library(Matrix)
})
args <- commandArgs(TRUE)
n <- as.integer(args[2])
read <- function(name, count) readBin(file.path(args[1], name), "double", count)
H <- matrix(read("A", n * n), n)
if (args[3] == "sparse") H <- as(as(Matrix(H, sparse = TRUE), "generalMatrix"), "CsparseMatrix")
draws <- as.integer(args[4])
set.seed(0)
spent <- system.time(x <- rtmvnorm(
  draws, read("mean", n), H = H, lower = rep(0, n), algorithm = "gibbs",
  burn.in.samples = draws %/% 20, start.value = read("start", n)
))
writeBin(as.vector(t(x)), file.path(args[1], "x"))
cat(spent[1] + spent[2])
