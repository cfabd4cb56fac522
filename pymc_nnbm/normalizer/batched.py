"""Batched estimates of log Z for small, positive definite targets, as normal box probabilities."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.linalg import compute_inverse_cholesky
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.integration.boxes import INITIAL_POINT_COUNT, estimate_box_probabilities
from pymc_nnbm.kernels.integration.rectangles import compute_rectangle_probabilities
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.gaussian import LOG_SQRT_2PI
from pymc_nnbm.normalizer import points
from pymc_nnbm.normalizer.result import Moments
from pymc_nnbm.normalizer.tilted import REPLICATES, pool_estimates

# Up to this n, one Cholesky factor for all rows is more efficient than a proposal per row.
MAX_BATCHED = 12
ROW_ERROR = 0.005
_MAX_POINTS = 2**15
# Minimum point count, summed over rows. Below it, the call overhead dominates the cost.
_MIN_POINTS = 2**12
# Below this log P, the conversion to log Z and the moments suffers catastrophic cancellation.
_MIN_LOG_P = -100.0


class BoxProbabilities(NamedTuple):
    """log P and its approximate error, each (rows,), and the gradients of log P.

    `bound_gradient` is (2, rows, n), for the lower and upper bounds. `cov_gradient` is (rows, n,
    n).
    """

    log_p: Array
    error: Array
    bound_gradient: Array
    cov_gradient: Array


@lru_cache(maxsize=8)
def _get_fixed_shifts(rows: int, n: int) -> Array:
    return points.draw_digital_shifts(np.random.default_rng(0), rows, n)


def integrate_boxes_by_qmc(
    cov: Array, lower: Array, upper: Array, gradient: bool, error: float = ROW_ERROR
) -> BoxProbabilities:
    """Estimate log P(`lower` <= x <= `upper`) under N(0, `cov`), continuously in the arguments.

    The bounds are (rows, n), and `error` is the tolerance per row. Each row has a different digital
    shift, so that errors cancel in a sum over rows.
    """
    rows, n = lower.shape
    min_point_count = max(points.ceil_power_of_two(_MIN_POINTS / max(rows, 1)), INITIAL_POINT_COUNT)
    sequence = (
        points.get_bit_reversed_order(n),
        points.get_sobol_points(n, _MAX_POINTS),
        _get_fixed_shifts(rows, n),
    )
    return BoxProbabilities(
        *estimate_box_probabilities(cov, lower, upper, *sequence, min_point_count, error, gradient)
    )


def compute_box_probabilities(
    cov: Array, lower: Array, upper: Array, error: float = ROW_ERROR
) -> BoxProbabilities:
    """Like `integrate_boxes_by_qmc` with gradients, but use quadrature for eligible rows."""
    if len(cov) > 1 or lower.shape[1] > 3:
        return integrate_boxes_by_qmc(cov, lower, upper, True, error)
    log_p, by_bound, by_cov = compute_rectangle_probabilities(cov[0], lower, upper)
    unresolved = np.isnan(log_p)[:, None]
    # Resolved rows are made unbounded, not removed, so that the other rows keep their shifts.
    sampled = integrate_boxes_by_qmc(
        cov, np.where(unresolved, lower, -np.inf), np.where(unresolved, upper, np.inf), True, error
    )
    log_p = np.where(unresolved[:, 0], sampled.log_p, log_p)
    return BoxProbabilities(
        log_p, sampled.error, sampled.bound_gradient + by_bound, sampled.cov_gradient + by_cov
    )


def is_batchable(target: Target) -> bool:
    """Return whether `target` is small, well conditioned and free of inequalities."""
    return (
        target.support.inequalities is None
        and target.n <= MAX_BATCHED
        and target.matrix.is_well_conditioned
    )


def _to_normal_form(target: Target) -> tuple[Array, Array, Array, Array, Array]:
    """Return the untruncated mean, covariance and log Z, and both bounds minus that mean."""
    inverse_factor = compute_inverse_cholesky(target.A)
    whitened = np.broadcast_to(np.matvec(inverse_factor, target.b), (target.rows, target.n))
    log_sd = np.log(np.einsum("rii->ri", inverse_factor))
    untruncated_log_z = (whitened**2 / 2 + log_sd + LOG_SQRT_2PI).sum(1)
    mu = np.ascontiguousarray(np.vecmat(whitened, inverse_factor))
    return (
        mu,
        inverse_factor.mT @ inverse_factor,
        untruncated_log_z,
        target.support.lower - mu,
        target.support.upper - mu,
    )


def estimate_batched_moments(
    target: Target, observation_count: int, with_moments: bool
) -> tuple[Moments, Array]:
    """Return the smooth estimate for each row, and the indices of rows where it is inaccurate.

    `observation_count` is the number of observations that share each value of log Z.
    """
    mu, cov, untruncated_log_z, lower, upper = _to_normal_form(target)
    # The posterior width scales as 1 / sqrt(observation_count), and the error should vary little
    # across that width.
    error = min(ROW_ERROR, 0.05 / np.sqrt(max(observation_count, 1)))
    boxes = integrate_boxes_by_qmc(cov, lower, upper, with_moments, error)
    shift = -np.matvec(cov, boxes.bound_gradient.sum(0))
    second = np.zeros((target.rows, target.n, target.n))
    if with_moments:
        second = cov + 2 * cov @ boxes.cov_gradient @ cov
        second += (mu + shift)[..., None] * mu[:, None] + mu[..., None] * shift[:, None]
    accurate = (boxes.log_p > _MIN_LOG_P) & (boxes.error < 1.5 * ROW_ERROR)
    return Moments(untruncated_log_z + boxes.log_p, mu + shift, second), np.flatnonzero(~accurate)


def estimate_batched_log_z(target: Target, tol: float, rng: Rng) -> tuple[Array, Array]:
    """Return log Z and its standard error, each (rows,).

    A standard error above `tol` marks a row that needs another estimator.
    """
    _, cov, untruncated_log_z, lower, upper = _to_normal_form(target)
    value, stderr = np.full((2, target.rows), np.inf)
    n, pending = target.n, np.arange(target.rows)
    for size in INITIAL_POINT_COUNT * 4 ** np.arange(4):
        runs = np.empty((len(pending), REPLICATES))
        problem = cov[pending] if len(cov) > 1 else cov, lower[pending], upper[pending]
        for k in range(REPLICATES):
            sequence = (
                points.get_bit_reversed_order(n),
                points.get_sobol_points(n, size),
                points.draw_digital_shifts(rng, len(runs), n),
            )
            runs[:, k] = estimate_box_probabilities(*problem, *sequence, int(size), 1.0, False)[0]
        in_range = runs.min(1) > _MIN_LOG_P
        stderr[pending], pending = np.inf, pending[in_range]
        value[pending], stderr[pending] = pool_estimates(runs[in_range])
        pending = pending[stderr[pending] > tol]
    return untruncated_log_z + value, stderr
