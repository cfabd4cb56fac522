"""Selection of the log Z estimator. Each estimator receives a target centered on its mass."""

import numpy as np

from pymc_nnbm.density.centering import center_target
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.normalizer import batched
from pymc_nnbm.normalizer.bridged import estimate_by_bridging
from pymc_nnbm.normalizer.exact import compute_exact_moments, get_exact_error, is_exact
from pymc_nnbm.normalizer.result import LogNormalizer, Moments
from pymc_nnbm.normalizer.smooth import SMOOTH_ERROR, estimate_smooth_row
from pymc_nnbm.normalizer.tempered import estimate_by_tempering
from pymc_nnbm.normalizer.tilted import estimate_by_tilting

INDEFINITE_ERROR_MESSAGE = (
    "log Z has no gradient for an indefinite A past n = 3, and n = {n}. Leave its parameters to "
    "ReflectiveSlice, which supports four of them, or more with many observed rows. Otherwise keep "
    "A positive definite (cov=, chol= or tau=), or learn A and b with pymc_nnbm.NNBM."
)
# The relative rounding error of a sum of a few float64 terms.
ROUNDING = 1e-15


def estimate_log_z(target: Target, tol: float, rng: Rng) -> LogNormalizer:
    """Estimate log Z of a normalizable, single-row `target` to the standard error `tol`.

    `stderr` includes the rounding error of `value`. More samples cannot reduce that term, so it is
    not compared with `tol`.
    """
    if target.support.inequalities is not None:
        return estimate_by_bridging(target, tol, rng, estimate_log_z)
    if is_exact(target):
        value, error = float(compute_exact_moments(target).log_z[0]), get_exact_error(target)
        method = "closed form" if target.is_diagonal else "quadrature"
        return LogNormalizer(value, error + ROUNDING * abs(value), error <= tol, method)
    with limit_blas_threads():
        centered_target, _, log_density_offset = center_target(target)
        estimator = estimate_by_tilting if target.is_log_concave else estimate_by_tempering
        result = estimator(centered_target, tol, rng)
    value = result.value + float(log_density_offset[0])
    return result._replace(value=value, stderr=result.stderr + ROUNDING * abs(value))


def estimate_rows(target: Target, tol: float, rng: Rng) -> LogNormalizer:
    """Estimate log Z for each row of `target`. Each field of the result is an array (rows,)."""
    value, stderr = np.full((2, target.rows), np.inf)
    method = np.full(target.rows, "tilting", dtype=object)
    if target.rows > 1 and is_exact(target):
        value, stderr[:] = compute_exact_moments(target).log_z, get_exact_error(target)
        method[:] = "closed form" if target.is_diagonal else "quadrature"
    elif target.rows > 1 and batched.is_batchable(target):
        centered_target, _, log_density_offset = center_target(target)
        value, stderr = batched.estimate_batched_log_z(centered_target, tol, rng)
        value += log_density_offset
    converged, stderr = stderr <= tol, stderr + ROUNDING * np.abs(value)
    for row in np.flatnonzero(~converged):
        result = estimate_log_z(target.select_rows(slice(row, row + 1)), tol, rng)
        value[row], stderr[row], converged[row], method[row] = result
    return LogNormalizer(value, stderr, converged, method.astype(str))


def _estimate_smooth(
    target: Target, observation_count: int, error: float, with_moments: bool
) -> Moments:
    """Return the smooth estimate for each row. The moments are valid only if `with_moments`."""
    if is_exact(target):
        return compute_exact_moments(target)
    if not target.is_log_concave:
        raise NotImplementedError(INDEFINITE_ERROR_MESSAGE.format(n=target.n))
    with limit_blas_threads(), np.errstate(all="ignore"):
        centered_target, origin, log_density_offset = center_target(target)
        if batched.is_batchable(target):
            result, remaining_rows = batched.estimate_batched_moments(
                centered_target, observation_count, with_moments
            )
        else:
            result = Moments(*(np.zeros((target.rows, *(target.n,) * k)) for k in range(3)))
            remaining_rows = np.arange(target.rows)
        for row in remaining_rows:
            row_values = estimate_smooth_row(
                centered_target.select_rows(slice(row, row + 1)),
                observation_count,
                error,
                with_moments,
            )
            for field, value in zip(result, row_values, strict=False):
                field[row] = value
    return result.shift_origin(origin, log_density_offset)


def estimate_smooth_moments(target: Target, observation_count: int) -> Moments:
    """Return log Z and its gradient, as a deterministic, continuous function of the parameters.

    `observation_count` is the number of observations that share each value of log Z.
    """
    return _estimate_smooth(target, observation_count, SMOOTH_ERROR, with_moments=True)


def estimate_smooth_log_z(
    target: Target, observation_count: int = 1, error: float = SMOOTH_ERROR
) -> Array:
    """Return `estimate_smooth_moments(...).log_z` (rows,) without computing the gradient.

    A larger standard `error` needs fewer points on large problems.
    """
    return _estimate_smooth(target, observation_count, error, with_moments=False).log_z
