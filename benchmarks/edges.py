"""`NNBM.edges`: false positives on independent columns, and recovery of a sparse graph."""

import warnings

import harness
import numpy as np
import problems
from learning import draw_rows
from sklearn.covariance import graphical_lasso
from sklearn.metrics import roc_auc_score

import pymc_nnbm as nnbm

INDEPENDENT = {
    "exponential": lambda rng, size: rng.exponential(size=size),
    "lognormal": lambda rng, size: rng.lognormal(size=size),
    "lognormal, 60% zeros": lambda rng, size: rng.lognormal(size=size) * (rng.random(size) > 0.6),
}


def fit_model(X: np.ndarray, seed: int) -> nnbm.NNBM:
    return nnbm.NNBM(random_state=seed, progressbar=False).fit(X)


def measure_false_positives(name: str, seed: int) -> tuple[float, bool]:
    """Return the fraction of couplings above 1.96 standard errors, and whether any is an edge."""
    model = fit_model(INDEPENDENT[name](np.random.default_rng(seed), (1000, 12)), seed)
    return (model.edges(1)["p_value"] < 0.05).mean(), len(model.edges()) > 0


def compute_lasso_ranks(X: np.ndarray) -> np.ndarray:
    """Count, for each pair, the penalties at which the graphical lasso keeps its edge."""
    correlation = np.corrcoef(X.T)
    with warnings.catch_warnings(action="ignore"):
        path = [graphical_lasso(correlation, alpha)[1] for alpha in np.geomspace(0.002, 0.6, 40)]
    return np.count_nonzero(path, axis=0)


def measure_recovery(rows: int, density: float, seed: int) -> tuple[float, ...]:
    """Return the ROC AUC of `edges` and of the lasso, the false discovery rate and the recall."""
    A, b = problems.sparse_model(50, density, seed)
    X, pairs = draw_rows(A, b, rows), np.triu_indices(50, 1)
    model = fit_model(X, seed)
    all_pairs, detected = model.edges(1), model.edges()
    true_edge_count = np.count_nonzero(A[detected["source"], detected["target"]])
    return (
        roc_auc_score(A[all_pairs["source"], all_pairs["target"]] != 0, -all_pairs["p_value"]),
        roc_auc_score(A[pairs] != 0, compute_lasso_ranks(X)[pairs]),
        (len(detected) - true_edge_count) / max(len(detected), 1),
        true_edge_count / np.count_nonzero(A[pairs]),
    )


def main() -> None:
    harness.print_header("Independent columns", "Couplings past 1.96 s.e.", "Fits with any edge")
    for name in INDEPENDENT:
        harness.print_row(
            name, *np.mean([measure_false_positives(name, seed) for seed in range(20)], 0)
        )
    harness.print_header(
        "Rows, density", "Area", "Graphical lasso's area", "False share", "Share found"
    )
    for rows, density in (200, 0.2), (1000, 0.2), (1000, 0.8):
        results = [measure_recovery(rows, density, seed) for seed in range(8)]
        harness.print_row(f"{rows:,}, {density}", *np.mean(results, 0))


if __name__ == "__main__":
    main()
