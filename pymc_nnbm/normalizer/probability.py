"""The probability of a box under N(0, cov), for a cov that may be singular."""

import math

import numpy as np
import scipy

from pymc_nnbm.approximations.barrier import find_barrier_optimum
from pymc_nnbm.density.definiteness import is_definite, scale_to_unit_diagonal
from pymc_nnbm.density.linalg import (
    add_diagonal,
    cholesky,
    compute_inverse_cholesky,
    limit_blas_threads,
)
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.gaussian import LOG_SQRT_2PI
from pymc_nnbm.normalizer.estimate import ROUNDING, estimate_rows
from pymc_nnbm.normalizer.result import LogNormalizer

# A correlation matrix with eigenvalues above n * _JITTER has an inverse accurate to five digits.
_JITTER = 1e-11
# If the inverse has no larger entry, its rounding causes a relative error under 1e-9 in log P.
_MAX_STIFFNESS = 1e6


def _estimate_definite(
    correlation: Array, lower: Array, upper: Array, tol: float, rng: Rng
) -> LogNormalizer:
    """Estimate log P for each row of bounds, given a positive definite `correlation`."""
    inverse_factor = compute_inverse_cholesky(correlation)
    target = Target.from_arrays(
        inverse_factor.mT @ inverse_factor, np.zeros(lower.shape[1]), lower, upper
    )
    # Computed from the rounded inverse, so that its rounding error cancels in log P.
    untruncated_log_z = (LOG_SQRT_2PI - np.log(np.einsum("rii->ri", cholesky(target.A)))).sum(1)
    stiffness = target.diagonal.max(1)
    if stiffness.max() > _MAX_STIFFNESS:
        # Far in a tail, the energy is accurate from `inverse_factor` but not the rounded inverse.
        origin = np.concatenate([find_barrier_optimum(row)[0] for row in target.iterate_rows()])
        whitened = np.matvec(inverse_factor, origin)
        target = Target(
            target.matrix, -np.vecmat(whitened, inverse_factor), target.support.shift_origin(origin)
        )
        untruncated_log_z = untruncated_log_z + np.vecdot(whitened, whitened) / 2
    result = estimate_rows(target, tol, rng)
    rounding = np.finfo(float).eps * target.n * stiffness + ROUNDING * np.abs(untruncated_log_z)
    return result._replace(
        value=np.minimum(result.value - untruncated_log_z, 0), stderr=result.stderr + rounding
    )


def _compute_max_slack(factor: Array, lower: Array, upper: Array) -> float:
    """Return the largest slack to the bounds, capped at 1, of any point `factor @ z`.

    The projection of an interior point onto the orthogonal columns of `factor` is tried first, and
    often avoids the linear program.
    """
    margin = np.minimum((upper - lower) / 2, 1)
    x = factor @ (np.clip(0, lower + margin, upper - margin) @ factor / (factor**2).sum(0))
    if (slack := np.minimum(x - lower, upper - x).min()) > margin.min() / 4:
        return min(slack, 1.0)
    normals, limits = np.vstack([factor, -factor]), np.concatenate([upper, -lower])
    rows, rank = np.column_stack([normals, np.ones(len(normals))]), factor.shape[1]
    finite, variable_bounds = np.isfinite(limits), [*[(None, None)] * rank, (None, 1)]
    solution = scipy.optimize.linprog(
        [*[0] * rank, -1], rows[finite], limits[finite], bounds=variable_bounds
    )
    return -solution.fun if solution.success else 1.0


def _estimate_singular(
    correlation: Array, lower: Array, upper: Array, tol: float, rng: Rng
) -> LogNormalizer:
    """Estimate log P for a singular `correlation` (n, n) by adding jitter to its diagonal.

    The standard error includes the bias that the jitter causes.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    # A negative eigenvalue measures the rounding error in the eigenvalues that should be zero.
    kept = eigenvalues > max(1e-15 * len(eigenvalues) * eigenvalues[-1], -3 * eigenvalues[0])
    jitter = _JITTER * len(eigenvalues)
    factor = eigenvectors[:, kept] * np.sqrt(eigenvalues[kept])
    slack = np.array([_compute_max_slack(factor, *box) for box in zip(lower, upper, strict=True)])
    result, feasible = _build_trivial_result(np.zeros(len(slack), dtype=bool)), slack > 0
    if feasible.any():
        regularized = add_diagonal(factor @ factor.T, np.full(len(eigenvalues), jitter))
        estimates = _estimate_definite(
            regularized[None], lower[feasible], upper[feasible], tol, rng
        )
        jitter_error = math.sqrt(jitter) * (1 / slack[feasible] + np.sqrt(-2 * estimates.value))
        stderr = np.hypot(estimates.stderr, jitter_error)
        _assign_rows(
            result,
            feasible,
            estimates._replace(
                stderr=stderr, converged=estimates.converged & (jitter_error <= tol)
            ),
        )
    return result


def _build_trivial_result(inside: Array) -> LogNormalizer:
    """Return the exact result P = 1 for rows where `inside` is true, and P = 0 for the others."""
    rows = len(inside)
    method = np.full(rows, "closed form", dtype=object)
    return LogNormalizer(
        np.where(inside, 0.0, -np.inf), np.zeros(rows), np.ones(rows, bool), method
    )


def _assign_rows(result: LogNormalizer, rows: Array, source: LogNormalizer) -> None:
    """Copy each field of `source` into the given `rows` of `result`."""
    for field, values in zip(result, source, strict=True):
        np.asarray(field)[rows] = values


def _estimate_group(cov: Array, lower: Array, upper: Array, tol: float, rng: Rng) -> LogNormalizer:
    """Estimate log P for rows in which every coordinate has a positive variance and a bound."""
    correlation, scale = scale_to_unit_diagonal(cov)
    lower, upper = lower * scale, upper * scale
    if is_definite(correlation, _JITTER * lower.shape[1]):
        return _estimate_definite(correlation, lower, upper, tol, rng)
    if len(cov) == 1:
        return _estimate_singular(correlation[0], lower, upper, tol, rng)
    rows = zip(correlation[:, None], lower[:, None], upper[:, None], strict=True)
    results = [_estimate_group(*row, tol, rng) for row in rows]
    return LogNormalizer(*map(np.concatenate, zip(*results, strict=True)))


def estimate_log_probability(
    cov: Array, lower: Array, upper: Array, tol: float, rng: Rng
) -> LogNormalizer:
    """Estimate log P for each row of bounds (rows, n). `cov` is (rows, n, n) or (1, n, n)."""
    varies = np.einsum("rii->ri", cov) > 0
    possible = np.where(varies, lower < upper, (lower <= 0) & (upper >= 0)).all(1)
    used = varies & (np.isfinite(lower) | np.isfinite(upper)) & possible[:, None]
    result = _build_trivial_result(possible)
    patterns, groups = np.unique(used, axis=0, return_inverse=True)
    for group, pattern in enumerate(patterns):
        if pattern.any():
            rows = np.flatnonzero(groups == group)
            block = cov[np.ix_(rows if len(cov) > 1 else [0], pattern, pattern)]
            box = np.ix_(rows, pattern)
            with limit_blas_threads():
                _assign_rows(result, rows, _estimate_group(block, lower[box], upper[box], tol, rng))
    return result._replace(method=np.asarray(result.method).astype(str))
