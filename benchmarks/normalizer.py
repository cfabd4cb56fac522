"""`log_normalizer` at a standard error of 0.005, against SciPy's `logcdf` with 100,000 points."""

import time

import harness
import numpy as np
import problems
from scipy.stats import multivariate_normal

import pymc_nnbm as nnbm
from pymc_nnbm.density.linalg import limit_blas_threads


def main() -> None:
    harness.print_header(
        "Problem",
        "Seconds",
        "Stated s.e.",
        "RMS error, 10 seeds",
        "SciPy seconds",
        "SciPy error",
        "Ratio",
    )
    for name in "compound100", "wishart100", "ar200", "deconv200":
        reference = problems.REFERENCES[name]
        A, b = reference.build()
        nnbm.log_normalizer(A, b)
        start_time = time.process_time()
        results = [nnbm.log_normalizer(A, b, tol=0.005, random_seed=seed) for seed in range(10)]
        seconds = (time.process_time() - start_time) / 10
        covariance = np.linalg.inv(A)
        mean, start_time = covariance @ b, time.process_time()
        with limit_blas_threads(), np.errstate(divide="ignore"):
            log_p = multivariate_normal.logcdf(mean, cov=covariance, maxpts=100_000)
        scipy_seconds = time.process_time() - start_time
        log_z = log_p + (b @ mean + len(b) * np.log(2 * np.pi) - np.linalg.slogdet(A)[1]) / 2
        error = np.sqrt(np.mean([(result.value - reference.log_z) ** 2 for result in results]))
        reported_stderr = np.mean([result.stderr for result in results])
        harness.print_row(
            name,
            seconds,
            f"{reported_stderr:.4f}",
            f"{error:.4f}",
            scipy_seconds,
            f"{log_z - reference.log_z:.3f}",
            scipy_seconds / seconds,
        )


if __name__ == "__main__":
    main()
