"""The paper's mean-field approximation (Eq. 10 to 13)."""

from typing import NamedTuple

import numpy as np
import scipy

from pymc_nnbm.density.linalg import add_diagonal
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.modes.optimization import choose_start_count, draw_random_starts, find_local_maxima


class MeanField(NamedTuple):
    """A product of gamma densities that approximates the target.

    Attributes
    ----------
    mean : ndarray of shape (..., n)
    covariance : ndarray of shape (..., n, n)
        Diagonal, with entries mean**2 / (gamma + 1).
    log_z_bound : float or ndarray of shape (...)
        A lower bound on log Z. The difference is the divergence of Eq. 11.
    """

    mean: Array
    covariance: Array
    log_z_bound: float


def solve_mean_field(target: Target, gamma: float) -> MeanField:
    """Return the solution with the lowest free energy among those near the modes of `target`.

    The paper's Eq. 12 and 13 mix scales with means. In this module m is always the mean, and
    A_ii m_i = (gamma + 1)(b_i - (Am)_i + 1 / m_i).
    """
    shape, b = gamma + 1, target.b[0]
    curvature = add_diagonal(target.A[0], target.diagonal[0] / shape)

    def compute_free_energy(m: Array) -> Array:
        return np.vecdot(m @ curvature / 2 - b, m) - np.log(m).sum(-1)

    starts = draw_random_starts(target, choose_start_count(target), np.random.default_rng(0))
    means = find_local_maxima(target, starts, 32)[0][0]
    for _ in range(20):
        for i, a in enumerate(np.diag(curvature)):
            h = b[i] - means @ curvature[i] + a * means[:, i]
            root_numerator = np.sqrt(h * h + 4 * a) + np.abs(h)
            means[:, i] = np.divide(root_numerator, 2 * a, out=2 / root_numerator, where=h > 0)
    start = means[compute_free_energy(means).argmin()]

    def compute_objective(log_ratio: Array) -> tuple[float, Array]:
        """Return the free energy change at m = start * exp(`log_ratio`), and its gradient."""
        m = start * np.exp(log_ratio)
        secant_gradient = (m + start) @ curvature / 2 - b
        return secant_gradient @ (start * np.expm1(log_ratio)) - log_ratio.sum(), m * (
            curvature @ m - b
        ) - 1

    def compute_hessian(log_ratio: Array) -> Array:
        m = start * np.exp(log_ratio)
        return add_diagonal(curvature * m * m[:, None], m * (curvature @ m - b))

    solution = scipy.optimize.minimize(
        compute_objective,
        0 * start,
        jac=True,
        hess=compute_hessian,
        method="trust-exact",
        options={"gtol": 1e-10},
    )
    mean = start * np.exp(solution.x)
    entropy = target.n * scipy.stats.gamma.entropy(shape, scale=1 / shape)
    return MeanField(mean, np.diag(mean**2 / shape), float(entropy - compute_free_energy(mean)))
