"""Gaussian approximations of a target, which define the HMC and billiard trajectories."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from pymc_nnbm.approximations.barrier import find_barrier_optimum
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.linalg import compute_inverse_cholesky
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments

# A site that supplies less than this fraction of its coordinate's precision costs more in
# reflections at its slice than it saves at the bound.
_MIN_SITE_FRACTION = 0.25
# Several inequalities may constrain one direction and overshoot together, so their step is smaller.
_DAMPING, _INEQUALITY_DAMPING = 0.7, 0.5
# The largest distance to the box, in standard deviations, at which the sites can start from zero.
_MAX_INITIAL_MISMATCH = 3.0


class Sites(NamedTuple):
    """Factors exp(-tau x^2 / 2 + nu x) that approximate the constraints, and marginal variances."""

    tau: Array
    nu: Array
    variance: Array


class _Iterate(NamedTuple):
    sites: Sites
    mean: Array
    max_mismatch: float


def compute_local_sites(target: Target, x: Array) -> Sites:
    """Return the mean-field sites near `x` (rows, n).

    With inequalities, return the sites of a log barrier at `x`, which must be an interior point.
    """
    if target.support.inequalities is not None:
        forms, (lower, upper) = target.support.compute_forms(x), target.support.limits
        tau = (forms - lower) ** -2 + (upper - forms) ** -2
        nu, precision = tau * forms, tau.copy()
        nu[:, : target.n] += target.multiply_vectors(x) - target.b
        precision[:, : target.n] += target.diagonal
        return Sites(tau, nu, 1 / precision)
    mean, variance = (v[:, 0] for v in target.run_mean_field(x[:, None], 3))
    # The floor keeps A + diag(tau) invertible when A is only semidefinite.
    tau = np.maximum(1 / variance - target.diagonal, 1e-11 / variance)
    return Sites(tau, target.multiply_vectors(mean) + tau * mean - target.b, variance)


def _get_iteration_limit(target: Target) -> int:
    """Return the default iteration limit, from 60 for a small `target` to 12 for a large one."""
    return int(np.clip(3e9 / (target.rows * (target.n**3 + 3e4)), 12, 60))


def _match_moments(target: Target, tau: Array, nu: Array) -> tuple[Sites, Array, Array]:
    """Return the moment-matched sites, the current mean, and the standardized moment mismatches."""
    support, (lower, upper) = target.support, target.support.limits
    inverse_factor = compute_inverse_cholesky(support.add_form_curvature(target.A, tau))
    form_factor = support.compute_forms(inverse_factor)
    variance = np.einsum("rki,rki->ri", form_factor, form_factor)
    mean = support.compute_forms(
        solve_with_inverse_factor(inverse_factor, target.b + support.compute_form_gradient(nu))
    )
    # Relative to the Gaussian's mean, to avoid cancellation far in a tail.
    a, h = np.maximum(1 / variance - tau, 1e-9 / variance), tau * mean - nu
    _, shift, truncated_variance = compute_elementwise_moments(a, h, lower - mean, upper - mean)
    mismatch = np.concatenate(
        [shift / np.sqrt(variance), truncated_variance / variance - 1]
    ).ravel()
    new_tau = np.maximum(1 / truncated_variance - a, 0)
    return Sites(new_tau, shift / truncated_variance - h + new_tau * mean, variance), mean, mismatch


def _iterate_sites(target: Target, tau: Array, nu: Array) -> Iterator[_Iterate]:
    """Yield the iterates of damped expectation propagation from the sites `tau` and `nu`."""
    max_step = _DAMPING if target.support.inequalities is None else _INEQUALITY_DAMPING
    step, previous = max_step, np.zeros(1)
    while True:
        (new_tau, new_nu, variance), mean, mismatch = _match_moments(target, tau, nu)
        yield _Iterate(Sites(tau, nu, variance), mean, float(np.abs(mismatch).max()))
        # Sites of nearly redundant bounds overshoot together. The secant rule damps the step.
        contraction = float((mismatch * previous).sum() / (previous @ previous + 1e-300))
        step = min(max(step / (1 - min(max(contraction, -1), 0.3)), 0.05), max_step)
        tau, nu, previous = tau + step * (new_tau - tau), nu + step * (new_nu - nu), mismatch


def run_expectation_propagation(
    target: Target, sites: Sites, max_iterations: int | None = None, tolerance: float = 0.1
) -> Sites:
    """Refine `sites` until all mismatches are below `tolerance`.

    The default `tolerance` is loose because the moves are exact for any sites.
    """
    limit = max_iterations or _get_iteration_limit(target)
    iterates = enumerate(_iterate_sites(target, sites.tau, sites.nu))
    return next(v.sites for k, v in iterates if k == limit or v.max_mismatch < tolerance)


def _start_iteration(target: Target) -> Iterator[_Iterate]:
    """Return the iterates from sites that are invariant to shifts and to the coordinate order.

    They are zero if the untruncated Gaussian is near the box. Otherwise the iteration would
    overshoot, so they come from a log barrier.
    """
    if target.matrix.is_well_conditioned or is_definite(target.A):
        iterates = _iterate_sites(target, *np.zeros((2, 1, target.n)))
        if (first := next(iterates)).max_mismatch < _MAX_INITIAL_MISMATCH:
            return chain([first], iterates)
    x, tau = find_barrier_optimum(target)
    return _iterate_sites(target, tau, target.multiply_vectors(x) + tau * x - target.b)


def fit_converged_sites(target: Target, tolerance: float = 0.01) -> tuple[Array, Array, Array]:
    """Return the site precisions, mean and variances, each (n,), of a centered, single-row target.

    The last iterates are averaged, so that the result is continuous in the parameters although the
    iteration count varies.
    """
    blend, remaining_weight, limit = np.zeros((3, target.n)), 1.0, 2 * _get_iteration_limit(target)
    for count, (sites, mean, max_mismatch) in enumerate(_start_iteration(target), 1):
        fraction = min(max(2 - max_mismatch / tolerance, 0), 1) if count < limit else 1
        weight = remaining_weight * fraction
        blend = blend + weight * np.concatenate([sites.tau, mean, sites.variance])
        if not (remaining_weight := remaining_weight - weight) > 0:
            break
    return blend[0], blend[1], blend[2]


def solve_with_inverse_factor(inverse_factor: Array, b: Array) -> Array:
    """Return R'R b for R = `inverse_factor`. Forming R'R would round away the stiff directions."""
    return np.vecmat(np.matvec(inverse_factor, b), inverse_factor)


def select_strong_sites(sites: Sites) -> tuple[Array, Array]:
    """Return tau and nu, set to zero for the sites below `_MIN_SITE_FRACTION`."""
    strong = sites.tau * sites.variance > _MIN_SITE_FRACTION
    return sites.tau * strong, sites.nu * strong
