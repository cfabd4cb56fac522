"""log Z and moments under linear constraints, computed in the coordinates of their region."""

import numpy as np

from pymc_nnbm.approximations.reduction import Quadratic, ReducedTarget
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.kernels.runtime.jit import Rng
from pymc_nnbm.normalizer.estimate import ROUNDING, estimate_rows
from pymc_nnbm.normalizer.exact import is_exact
from pymc_nnbm.normalizer.moments import (
    MeanAndCovariance,
    estimate_moments,
    estimate_moments_from_draws,
)
from pymc_nnbm.normalizer.result import LogNormalizer


def _reduce_rows(quadratic: Quadratic, region: Region) -> list[ReducedTarget]:
    """Reduce `quadratic` to `region`, as one batch if the region is a box.

    With inequalities, each row is reduced separately, since it gains from its choice of
    coordinates.
    """
    if region.support.inequalities is None:
        return [quadratic.reduce_to_region(region)]
    return [quadratic.take_row(k).reduce_to_region(region) for k in range(quadratic.rows)]


def estimate_constrained_log_z(
    quadratic: Quadratic, region: Region, tol: float, rng: Rng
) -> LogNormalizer:
    """Estimate log Z of `quadratic` on `region`. Each field of the result is an array (rows,)."""
    results = []
    with limit_blas_threads():
        for reduced in _reduce_rows(quadratic, region):
            estimates, log_jacobian = (
                estimate_rows(reduced.target, tol, rng),
                reduced.region.log_jacobian,
            )
            stderr = estimates.stderr + ROUNDING * (
                np.abs(reduced.log_density_offset) + abs(log_jacobian)
            )
            results.append(
                estimates._replace(
                    value=estimates.value + reduced.log_density_offset + log_jacobian, stderr=stderr
                )
            )
    return LogNormalizer(*map(np.concatenate, zip(*results, strict=True)))


def _estimate_row_moments(reduced: ReducedTarget, tol: float, rng: Rng) -> tuple[np.ndarray, ...]:
    """Return the fields of `MeanAndCovariance` for one reduced row, in the coordinates of x."""
    if not is_exact(reduced.target):
        (mean, covariance, *errors), max_relative_error = estimate_moments_from_draws(
            reduced.target, tol, rng, reduced.region.N
        )
        mean = mean + reduced.region.offset + reduced.origin[0] @ reduced.region.N.T
        return mean, covariance, *errors, np.array(max_relative_error <= tol)
    mean, covariance, *errors, converged = (
        np.asarray(v)[0] for v in estimate_moments(reduced.target, tol, rng)
    )
    N, abs_N = reduced.region.N, np.abs(reduced.region.N)
    errors = [abs_N @ errors[0], abs_N @ errors[1] @ abs_N.T]
    return reduced.to_original(mean)[0], N @ covariance @ N.T, *errors, converged


def estimate_constrained_moments(
    quadratic: Quadratic, region: Region, tol: float, rng: Rng
) -> MeanAndCovariance:
    """Estimate the mean and covariance of x for each row of `quadratic` on `region`."""
    with limit_blas_threads():
        rows = [
            _estimate_row_moments(quadratic.take_row(k).reduce_to_region(region), tol, rng)
            for k in range(quadratic.rows)
        ]
    return MeanAndCovariance(*map(np.array, zip(*rows, strict=True)))
