"""The Gaussian of split HMC: Laplace's approximation, widened where draws show a funnel."""

import numpy as np

from pymc_nnbm.approximations.expectation_propagation import (
    compute_local_sites,
    run_expectation_propagation,
    select_strong_sites,
)
from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.modes.laplace import build_local_targets, estimate_curvatures
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.moves.trajectories import Gaussian


def _fit_laplace(density: Density, points: Array) -> Target:
    """Return the quadratic target with the mean gradient and curvature at some of `points`."""
    width, support = density.width, density.get_group_support(density.width)
    x, length = density.get_groups(points, width), np.ones((density.rows, width))
    evaluator = LogDensityEvaluator(density, points[-1])
    gradient_count = min(600, CONFIG.pilot_cost / 3 / evaluator.measure_cost(True))
    subset = x[:: -max(len(x) // int(np.clip(gradient_count / width, 2, 12)), 1)]
    length[:, : density.n] = density.build_conditional(points[-1]).length
    step = np.where(x.std(0) > 0, x.std(0), 1e-3 * length)
    # A marginal spread can be far wider than the ridge that a coordinate lies in.
    gradient, curvature = estimate_curvatures(evaluator, subset, step / 10)
    target = build_local_targets(subset.mean(0), gradient.mean(0), curvature.mean(0), step, support)
    return Target(target.matrix, target.b, support)


def fit_gaussian(density: Density, points: Array) -> Gaussian:
    """Return a Gaussian near `density` at the draws `points`, with sites in place of its bounds."""
    target, center = (
        _fit_laplace(density, points),
        density.get_groups(points, density.width).mean(0),
    )
    tau, nu = select_strong_sites(
        run_expectation_propagation(target, compute_local_sites(target, center), 12)
    )
    # In a full site's tail, slices barely let a coordinate move, so a quarter of it is kept.
    tau, nu = tau / 4, nu - 0.75 * tau * Gaussian.from_target(target, tau, nu).mean
    gaussian, theta = Gaussian.from_target(target, tau, nu), slice(density.n, density.width)
    if density.width == density.n:
        return gaussian
    # The hyperparameters get the spread of their draws, which in a funnel no curvature shows.
    covariance, change = gaussian.covariance[0, theta, theta], np.zeros(target.A.shape)
    growth = np.maximum(points[:, theta].std(0) / np.sqrt(covariance.diagonal()), 1)
    change[0, theta, theta] = np.linalg.inv(covariance) * (1 / np.outer(growth, growth) - 1)
    change = (change + change.mT) / 2
    b = target.b + np.matvec(change, gaussian.mean[:, : target.n])
    return Gaussian.from_target(
        Target(Matrix.from_array(target.A + change), b, target.support), tau, nu
    )
