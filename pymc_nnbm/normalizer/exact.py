"""log Z without sampling: in closed form for a diagonal A, and by quadrature up to n = 3."""

import numpy as np

from pymc_nnbm.density.centering import center_target
from pymc_nnbm.density.linalg import add_diagonal
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.integration.quadrature import integrate_2d, integrate_3d
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments
from pymc_nnbm.normalizer.result import Moments

# The largest n for quadrature.
MAX_EXACT_DIMENSION = 3
# A more distant bound is treated as infinite. The unit is the conditional standard deviation,
# which is at least 1e-5 of the marginal one.
_MAX_BOUND_DISTANCE = 1e10


def is_exact(target: Target) -> bool:
    """Return whether a closed form or quadrature applies to `target`."""
    if target.support.inequalities is not None:
        return False
    return target.n <= MAX_EXACT_DIMENSION or target.is_diagonal


def get_exact_error(target: Target) -> float:
    """Return the error of log Z from `compute_exact_moments`."""
    return 1e-12 if target.is_diagonal else 1e-8


def compute_exact_moments(target: Target) -> Moments:
    """Return log Z, <x> and <xx'> for each row of a `target` that satisfies `is_exact`."""
    if target.is_diagonal:
        log_z, mean, variance = compute_elementwise_moments(
            target.diagonal, target.b, target.support.lower, target.support.upper
        )
        return Moments(log_z.sum(1), mean, add_diagonal(mean[..., None] * mean[:, None], variance))
    centered_target, origin, log_density_offset = center_target(target)
    return integrate_by_quadrature(centered_target).shift_origin(origin, log_density_offset)


def integrate_by_quadrature(target: Target) -> Moments:
    """Return log Z, <x> and <xx'> for each row of a centered `target` with n = 2 or 3."""
    padding, rows = 3 - target.n, target.rows
    A, vectors, moment_matrix = (
        np.zeros((rows, 3, 3)),
        np.zeros((3, rows, 3)),
        np.empty((rows, 4, 4)),
    )
    A[:, padding:, padding:] = target.A
    vectors[0, :, padding:], vectors[1, :, padding:] = target.b, target.support.lower
    vectors[2, :, padding:] = target.support.upper
    if target.matrix.is_well_conditioned:
        # A bound such as 1e300 excludes no mass, and panel bisection from it would not converge.
        bounds = vectors[1:, :, padding:]
        bounds[np.abs(bounds) > _MAX_BOUND_DISTANCE * target.length] *= np.inf
    log_z = np.array(
        list(map(integrate_2d if padding else integrate_3d, A, *vectors, moment_matrix))
    )
    if not np.isfinite(log_z).all():
        raise FloatingPointError(
            "Quadrature cannot resolve this density in float64: its integral is nearly "
            "infinite. Add a small positive value to the diagonal of A."
        )
    return Moments(
        log_z, moment_matrix[:, 0, 1 + padding :], moment_matrix[:, 1 + padding :, 1 + padding :]
    )
