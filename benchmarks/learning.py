"""`NNBM.fit`: held-out likelihood against other densities, and time and memory by size.

Usage: python learning.py [FILE.npz], where the file holds arrays `train` and `test`.
"""

import sys
import time

import harness
import numpy as np
import problems
from sklearn import datasets
from sklearn.mixture import GaussianMixture

import pymc_nnbm as nnbm


def draw_rows(A, b, count: int) -> np.ndarray:
    draws = nnbm.sample(A, b, draws=count, random_seed=0, progressbar=False).posterior["x"].values
    return draws[:, ::4].reshape(-1, len(b))


def generate_tables():
    ring = np.random.default_rng(0).permutation(draw_rows(*problems.ring(), 12_000))
    yield "ring25", ring[:10_000], ring[10_000:]
    for name in "wine", "breast_cancer", "digits":
        X = np.random.default_rng(0).permutation(getattr(datasets, f"load_{name}")().data)
        train, test = np.split(X, [len(X) * 4 // 5])
        yield name, train[:, train.std(0) > 0], test[:, train.std(0) > 0]
    for path in sys.argv[1:]:
        yield "given file", np.load(path)["train"], np.load(path)["test"]


def score_mixture(train, test, sizes) -> float:
    """Return the `test` score of the mixture with the best BIC in `sizes`, fitted standardized."""
    scale = train.std(0)
    fits = [
        GaussianMixture(size, reg_covar=1e-4, random_state=0).fit(train / scale) for size in sizes
    ]
    return (
        min(fits, key=lambda fit: fit.bic(train / scale)).score(test / scale) - np.log(scale).sum()
    )


def format_timed_score(function) -> str:
    start_time = time.perf_counter()
    return (
        f"{function():.1f} ({harness.format_number(round(time.perf_counter() - start_time, 2))} s)"
    )


def select_hidden_count(train: np.ndarray) -> int:
    """Return the number of hidden units that scores best on a held-out fifth of `train`."""
    fit_rows, validation_rows = np.split(train, [len(train) * 4 // 5])
    models = [nnbm.NNBM(k, random_state=0, progressbar=False).fit(fit_rows) for k in (0, 2, 4)]
    return max(models, key=lambda model: model.score(validation_rows)).n_hidden


def compare_densities(name: str, train: np.ndarray, test: np.ndarray) -> None:
    def score_nnbm(seed: int = 0, **settings) -> str:
        start_time = time.perf_counter()
        model = nnbm.NNBM(random_state=seed, progressbar=False, **settings).fit(train)
        elapsed = time.perf_counter() - start_time
        return (
            f"{model.score(test):.1f} ({elapsed:.1f} s{'' if model.converged_ else ', unsettled'})"
        )

    def score_lognormal() -> float:
        return score_mixture(np.log(train), np.log(test), [1]) - np.log(test).sum(1).mean()

    gaussian, mixture = (
        format_timed_score(lambda k=k: score_mixture(train, test, k)) for k in ([1], [2, 4, 8])
    )
    harness.print_row(
        name,
        score_nnbm(),
        gaussian,
        mixture,
        format_timed_score(score_lognormal) if min(train.min(), test.min()) > 0 else "has zeros",
    )
    if name in ("wine", "breast_cancer"):
        count = select_hidden_count(train)
        harness.print_row(
            f"{name}, {count} hidden units (chosen)", score_nnbm(n_hidden=count), "", "", ""
        )
    if name == "given file":
        for seed in range(5):
            harness.print_row(
                f"given file, 8 hidden units, seed {seed}", score_nnbm(seed, n_hidden=8), "", "", ""
            )


def measure_fit(n: int, rows: int) -> dict:
    X = draw_rows(*problems.ar1(n, 0.7), rows)
    start_time = time.perf_counter()
    model = nnbm.NNBM(random_state=0, progressbar=False).fit(X)
    return {"cells": [time.perf_counter() - start_time, model.n_iter_, str(model.converged_)]}


def main() -> None:
    nnbm.NNBM(progressbar=False).fit(draw_rows(*problems.ring(6, 5), 200))  # Loads the kernels.
    # These run first, because a child's reported peak memory is at least its parent's.
    harness.print_header("n", "Rows", "Seconds", "Steps", "Converged", "Peak MB")
    for n in 10, 50, 200:
        for rows in 1000, 100_000:
            result = harness.run_isolated(measure_fit, n, rows, timeout=900)
            harness.print_row(n, rows, *result["cells"], result["MB"])
    harness.print_header(
        "Held-out log likelihood (fit time)", "NNBM", "Gaussian", "Gaussian mixture", "Lognormal"
    )
    for table in generate_tables():
        compare_densities(*table)


if __name__ == "__main__":
    main()
