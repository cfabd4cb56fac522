"""A sequential proposal for a log-concave target, with minimax tilting (Botev 2017).

Each coordinate is drawn from a truncated normal, conditional on the earlier ones. Tilting alone
gives bounded weights, as exact rejection sampling requires. With sites that approximate the bounds
of the later coordinates, the weights have a much lower variance, which suits the estimate of Z.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pymc_nnbm.approximations.expectation_propagation import fit_converged_sites
from pymc_nnbm.density.centering import center_target
from pymc_nnbm.density.linalg import (
    add_diagonal,
    cholesky,
    compute_inverse_cholesky,
    factorize_conditionals,
)
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_relative_weights, draw_copy_counts
from pymc_nnbm.kernels.integration.sequential import draw_weighted_points
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments

# Coordinates drawn per kernel call. Their coupling to earlier segments is one matrix product.
_SEGMENT_SIZE = 16


class TiltedProposal(NamedTuple):
    """A proposal for y = x[order] - center. `center_log_weight` is the log weight at y = 0.

    That is the maximum log weight if there are no sites and the minimax solver has `converged`.
    """

    order: Array
    center: Array
    factors: Array
    coupling: Array
    energy: float
    center_log_weight: float
    converged: bool

    def transform(self, points: Array, resampling: Rng | None = None) -> Array:
        """Overwrite uniform `points` (n, count) with draws y, and return their log weights.

        With `resampling`, the draws are resampled whenever the effective sample size is low
        (sequential Monte Carlo). The mean weight remains an unbiased estimate of Z.
        """
        n, count = points.shape
        log_weight = np.zeros(count)
        for start in range(0, n, _SEGMENT_SIZE):
            if resampling is not None:
                _resample_draws(points[:start], log_weight, resampling)
            segment = slice(start, start + _SEGMENT_SIZE)
            coupling_terms = self.coupling[segment, :start] @ points[:start]
            segment_coupling = self.coupling[segment, segment].copy()
            draw_weighted_points(
                self.factors[segment], segment_coupling, coupling_terms, points[segment], log_weight
            )
        return log_weight - self.energy


def _resample_draws(y: Array, log_weight: Array, rng: Rng) -> None:
    """Resample `y` (n, count) systematically, in place, if the ESS is below count / 2."""
    count, (weight, log_mean) = len(log_weight), compute_relative_weights(log_weight)
    if weight @ weight > 2 * count:
        copies = draw_copy_counts(weight, count, rng)
        # Retained draws keep their indices, so that only the replaced draws are copied.
        y[:, copies == 0] = y[:, np.repeat(np.arange(count), np.maximum(copies - 1, 0))]
        log_weight[:] = log_mean


def _find_saddle_point(
    A: Array, b: Array, a: Array, lower: Array, upper: Array, h: Array
) -> tuple[Array, bool]:
    """Return the minimax point x, and whether the solver converged.

    x is the mean of truncated normals with precision `a` and log density gradient b - Ax at x.
    Newton's method minimizes a convex function of x, parameterized by the linear terms `h`.
    """

    def evaluate_objective(h: Array) -> tuple[float, Array, Array, Array]:
        log_z, x, variance = compute_elementwise_moments(a, h, lower, upper)
        gradient = b - A @ x
        objective = x @ (h - (a * x + b + gradient) / 2) - log_z.sum()
        return objective, x, variance, gradient + a * x - h

    objective, x, variance, residual = evaluate_objective(h)
    for _ in range(100):
        factor = cholesky(add_diagonal(A, np.maximum(1 / variance - a, 0)))
        step = lapack.dpotrs(factor.T, residual)[0]
        decrement = step @ residual
        if decrement < 1e-12:
            break
        rounding = 1e-14 * (np.abs(x) @ (np.abs(h) + np.abs(b)) + len(x))
        for step_size in 0.5 ** np.arange(40):
            trial = evaluate_objective(h + step_size * step / variance)
            if trial[0] <= objective + rounding:
                break
        else:
            break
        h = h + step_size * step / variance
        objective, x, variance, residual = trial
    return x, bool(decrement < 1e-8)


def build_tilted_proposal(
    target: Target, order: Array, tau: Array, near_mean: Array, *, minimax: bool = True
) -> TiltedProposal:
    """Build the proposal for a single-row `target` with site precisions `tau`, in `order`.

    It is tilted toward the minimax point if `minimax`, and otherwise toward `near_mean` (n,).
    """
    A, near_mean, tau = target.A[0][order[:, None], order], near_mean[order], tau[order]
    lower, upper = (
        target.support.lower[0, order] - near_mean,
        target.support.upper[0, order] - near_mean,
    )
    b = target.b[0, order] - A @ near_mean
    d, coupling = factorize_conditionals(add_diagonal(A, tau))
    precision = np.maximum(d - tau, 1e-14 * d)
    shift, converged = (
        _find_saddle_point(A, b, precision, lower, upper, b) if minimax else (0 * b, False)
    )
    lower, upper, gradient, center = lower - shift, upper - shift, b - A @ shift, near_mean + shift
    energy = float(center @ (A @ center / 2 - target.b[0, order]))
    center_log_weight = (
        compute_elementwise_moments(precision, gradient, lower, upper)[0].sum() - energy
    )
    factors = np.column_stack([d, precision, gradient, lower, upper])
    return TiltedProposal(order, center, factors, coupling, energy, center_log_weight, converged)


def order_by_tightness(target: Target, tau: Array, variance: Array) -> Array:
    """Return a coordinate order, by pivoted Cholesky factorization.

    Each pivot is the coordinate with the largest product of site precision and conditional
    variance.
    """
    scaled_factor = compute_inverse_cholesky(add_diagonal(target.A, tau))[0] * np.sqrt(
        tau + 1e-3 / variance
    )
    return lapack.dpstrf(scaled_factor.T @ scaled_factor, tol=0)[1] - 1


def compute_proposal_inputs(target: Target) -> tuple[Array, Array, Array]:
    """Return a point near the mean, the site precisions and a coordinate order, each (n,)."""
    centered_target, origin, _ = center_target(target)
    tau, mean, variance = fit_converged_sites(centered_target)
    return (
        target.support.project_point(origin + mean)[0],
        tau,
        order_by_tightness(centered_target, tau, variance),
    )
