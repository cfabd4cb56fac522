"""The observed-data Fisher information of incomplete tables, computed without the package.

Parameters are ordered as in `fits.z_scores`: the upper triangle of A, then b.
"""

import numpy as np


def count_patterns(X):
    """Return pairs of a mask of missing entries and its number of rows."""
    return zip(*np.unique(np.isnan(X), axis=0, return_counts=True), strict=True)


def compute_statistics(x):
    i, j = np.triu_indices(x.shape[-1])
    return np.concatenate([-x[..., i] * x[..., j] / np.where(i == j, 2, 1), x], -1)


def integrate_information(X, A, b):
    """Use quadrature on [0, 3]^n, with nodes concentrated near zero."""
    n, (nodes, weights) = len(b), np.polynomial.legendre.leggauss(22)
    nodes, weights = 0.75 * (nodes + 1) ** 2, (nodes + 1) * weights
    index = np.moveaxis(np.indices((len(nodes),) * n), 0, -1)
    statistics = compute_statistics(nodes[index])
    mass = weights[index].prod(-1) * np.exp(statistics @ np.append(A[np.triu_indices(n)], b))
    mass = mass[..., None] / mass.sum()
    weighted = mass * (statistics - (mass * statistics).sum(tuple(range(n))))
    information = 0
    for missing, row_count in count_patterns(X):
        axes = tuple(np.flatnonzero(missing))
        scores = (weighted.sum(axes) / np.sqrt(mass.sum(axes) + 1e-300)).reshape(
            -1, n * (n + 3) // 2
        )
        information += row_count * scores.T @ scores
    return information


def compute_gaussian_information(X, A, b):
    """Use the closed form for a Gaussian that is far from its bounds."""
    n, covariance = len(b), np.linalg.inv(A)
    i, j = np.triu_indices(n)
    A_changes = np.zeros((len(i) + n, n, n))
    A_changes[np.arange(len(i)), i, j] = A_changes[np.arange(len(i)), j, i] = 1
    mean_changes = (np.eye(len(i) + n)[:, len(i) :] - A_changes @ covariance @ b) @ covariance
    covariance_changes, information = covariance @ A_changes @ covariance, 0
    for missing, row_count in count_patterns(X):
        observed, precision = np.ix_(~missing, ~missing), np.zeros((n, n))
        precision[observed] = np.linalg.inv(covariance[observed])
        relative = precision @ covariance_changes
        information += row_count * (
            mean_changes @ precision @ mean_changes.T
            + np.tensordot(relative, relative, ((1, 2), (2, 1))) / 2
        )
    return information


def maximize_gaussian_likelihood(X, A, b):
    """Run exact EM from (A, b) to convergence, and return the maximum's A and b."""
    X, covariance = X[~np.isnan(X).all(1)], np.linalg.inv(A)
    mean = covariance @ b
    groups = [(~mask, X[(np.isnan(X) == mask).all(1)]) for mask, _ in count_patterns(X)]
    for _ in range(300):
        first, second = 0, 0
        for observed, rows in groups:
            coefficients = np.linalg.solve(
                covariance[np.ix_(observed, observed)], covariance[observed]
            )
            completed = mean + (rows - mean)[:, observed] @ coefficients
            first += completed.sum(0)
            second += completed.T @ completed
            second += len(rows) * (covariance - covariance[:, observed] @ coefficients)
        mean = first / len(X)
        covariance = second / len(X) - np.outer(mean, mean)
    return np.linalg.inv(covariance), np.linalg.solve(covariance, mean)
