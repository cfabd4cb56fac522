"""Box probabilities of long rows in which most entries are exact, by conditioning on those."""

import numpy as np
import scipy

from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.special.gaussian import LOG_SQRT_2PI
from pymc_nnbm.normalizer.batched import BoxProbabilities, compute_box_probabilities


def find_intervals(lower: Array, upper: Array) -> Array:
    """Return a mask of the entries that must be integrated over: neither exact nor unbounded."""
    return (lower != upper) & ((lower != -np.inf) | (upper != np.inf))


def _condition_row(cov: Array, lower: Array, upper: Array, error: float) -> tuple[Array, ...]:
    """Return the fields of `BoxProbabilities` for one row. Raise `LinAlgError` for a bad `cov`."""
    exact, inexact = np.flatnonzero(lower == upper), np.flatnonzero(find_intervals(lower, upper))
    factor = np.linalg.cholesky(cov[np.ix_(exact, exact)])
    precision = scipy.linalg.cho_solve((factor, True), np.eye(len(exact)), check_finite=False)
    # The inexact entries' residuals are x @ residual_map, and `scores` is the precision times x.
    residual_map, scores = np.eye(len(cov))[:, inexact], np.zeros(len(cov))
    residual_map[exact] = -precision @ cov[np.ix_(exact, inexact)]
    scores[exact] = precision @ lower[exact]
    mean, conditional_cov = cov[inexact] @ scores, cov[inexact] @ residual_map
    box = compute_box_probabilities(
        conditional_cov[None], (lower[inexact] - mean)[None], (upper[inexact] - mean)[None], error
    )
    log_density = -lower[exact] @ scores[exact] / 2 - np.log(factor.diagonal()).sum()
    mean_gradient = -residual_map @ box.bound_gradient[:, 0].sum(0)
    bound_gradient = np.zeros((2, len(cov)))
    bound_gradient[:, inexact] = box.bound_gradient[:, 0]
    bound_gradient[0, exact] = -(scores + mean_gradient)[exact]
    cov_gradient = residual_map @ box.cov_gradient[0] @ residual_map.T
    cov_gradient += np.outer(mean_gradient + scores / 2, scores)
    cov_gradient[np.ix_(exact, exact)] -= precision / 2
    log_p = box.log_p[0] + log_density - len(exact) * LOG_SQRT_2PI
    return log_p, box.error[0], bound_gradient, (cov_gradient + cov_gradient.T) / 2


def compute_conditioned_probabilities(
    cov: Array, lower: Array, upper: Array, error: float
) -> BoxProbabilities:
    """Return what `compute_box_probabilities` does, at the cost of one factorization per row."""
    rows, n = lower.shape
    result = BoxProbabilities(
        np.full(rows, -np.inf), np.zeros(rows), np.zeros((2, rows, n)), np.zeros((rows, n, n))
    )
    for k in np.flatnonzero((lower <= upper).all(1)):
        try:
            fields = _condition_row(cov[k % len(cov)], lower[k], upper[k], error)
        except np.linalg.LinAlgError:
            continue  # The row keeps its log P of -inf, as any invalid row does.
        if np.isfinite(fields[0]):
            result.log_p[k], result.error[k] = fields[:2]
            result.bound_gradient[:, k], result.cov_gradient[k] = fields[2:]
    return result
