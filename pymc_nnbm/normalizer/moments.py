"""The mean and covariance of a target, with their standard errors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.centering import center_target
from pymc_nnbm.density.linalg import add_diagonal, limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments
from pymc_nnbm.normalizer import tilted
from pymc_nnbm.normalizer.exact import get_exact_error, integrate_by_quadrature, is_exact
from pymc_nnbm.normalizer.result import COST_LIMIT
from pymc_nnbm.sampling.forward import IndependentSampler

# This module does not count the cost of draws from chains, so it limits their number instead.
_MAX_DRAWN_VALUES, _MAX_DRAWS = 5e7, 4e5


class MeanAndCovariance(NamedTuple):
    """The moments of a truncated density. Each field has the batch's leading axes.

    Attributes
    ----------
    mean, mean_stderr : ndarray of shape (..., n)
    covariance, covariance_stderr : ndarray of shape (..., n, n)
        The standard errors are infinite if the draws come from chains that do not mix.
    converged : bool or ndarray of shape (...)
        Whether every mean's error fell to `tol` standard deviations within the cost limit.
    """

    mean: Array
    covariance: Array
    mean_stderr: Array
    covariance_stderr: Array
    converged: bool | Array


def _average_runs(runs: Iterable[tuple[Array, Array]]) -> tuple[list[Array], float]:
    """Average independent `runs`, each of log weights (size,) and draws (n, size).

    Return [mean, covariance, mean_stderr, covariance_stderr] and the largest error of a mean, in
    standard deviations. Only sums over the runs are stored.
    """
    sums: Array = np.zeros(())
    masses: list[float] = []
    for log_weight, y in runs:
        weight, log_mass = tilted.compute_relative_weights(log_weight)
        weight /= len(weight)
        if not masses:
            center, reference_log_mass = y @ weight, log_mass
        y = y - center[:, None]
        mass, moment = (
            np.exp(log_mass - reference_log_mass),
            np.vstack([y @ weight, (y * weight) @ y.T]),
        )
        sums = sums + np.array([mass * moment, mass**2 * moment, (mass * moment) ** 2])
        masses.append(mass)
    total_mass, squared_mass_sum, run_count = np.sum(masses), np.sum(np.square(masses)), len(masses)
    moment = sums[0] / total_mass
    squared_deviation = np.maximum(sums[2] - 2 * moment * sums[1] + moment**2 * squared_mass_sum, 0)
    stderr = np.sqrt(squared_deviation * run_count / (run_count - 1)) / total_mass
    covariance = moment[1:] - np.outer(moment[0], moment[0])
    max_relative_error = float(np.max(stderr[0] / np.sqrt(np.maximum(np.diag(covariance), 1e-300))))
    symmetric = [(v + v.T) / 2 for v in (covariance, stderr[1:])]
    return [center + moment[0], symmetric[0], stderr[0], symmetric[1]], max_relative_error


def estimate_moments_from_draws(
    target: Target, tol: float, rng: Rng, linear_map: Array | None = None
) -> tuple[list[Array], float]:
    """Estimate the moments of x, or of `linear_map` @ x, from unweighted draws, for any A.

    The result is that of `_average_runs`. A chain that does not mix may have missed a mode, so its
    standard errors are infinite.
    """
    count = min(2 / tol**2, _MAX_DRAWS, _MAX_DRAWN_VALUES / target.n)
    forward, count = IndependentSampler(target), 128 * max(int(count / 128), 16)
    if forward.is_independent:
        draws = forward.draw_independent(count, rng).reshape(128, -1, target.n)
    else:
        draws = forward.draw_correlated(count, COST_LIMIT, rng)
    runs = (run.T if linear_map is None else linear_map @ run.T for run in draws)
    estimates, max_relative_error = _average_runs((np.zeros(run.shape[1]), run) for run in runs)
    if forward.is_independent:
        return estimates, max_relative_error
    return [*estimates[:2], *(np.full_like(stderr, np.inf) for stderr in estimates[2:])], np.inf


def _estimate_sampled_moments(target: Target, tol: float, rng: Rng) -> tuple[list[Array], float]:
    """Like `estimate_moments_from_draws`, but use importance weights if they are light-tailed."""
    choice = tilted.select_proposal(target, rng) if target.is_log_concave else None
    if choice is None or choice.is_heavy_tailed:
        return estimate_moments_from_draws(target, tol, rng)
    errors: list[float] = []
    for count, size in tilted.schedule_rounds(target.n, 128, errors, tol):
        estimates, max_relative_error = _average_runs(
            tilted.draw_replicates(choice.proposal, count, size, rng, False)
        )
        errors.append(max_relative_error)
    estimates[0] += choice.proposal.center
    inverse_order = np.argsort(choice.proposal.order)
    return [
        estimate[np.ix_(*[inverse_order] * estimate.ndim)] for estimate in estimates
    ], max_relative_error


def _compute_exact_mean_and_covariance(target: Target) -> MeanAndCovariance:
    """Compute the moments of a centered `target` in closed form or by quadrature."""
    if target.is_diagonal:
        _, mean, variance = compute_elementwise_moments(
            target.diagonal, target.b, *target.support.arrays
        )
        covariance = add_diagonal(np.zeros((target.n, target.n)), variance)
    else:
        _, mean, second = integrate_by_quadrature(target)
        covariance = second - mean[..., None] * mean[:, None]
    # Quadrature stops once Z is resolved, so the moments are slightly less accurate.
    error, sd = 100 * get_exact_error(target), np.sqrt(np.einsum("rii->ri", covariance))
    sd_product = sd[..., None] * sd[:, None]
    return MeanAndCovariance(
        mean, covariance, error * sd, error * sd_product, np.ones(len(sd), bool)
    )


def estimate_moments(target: Target, tol: float, rng: Rng) -> MeanAndCovariance:
    """Estimate each row's moments until each mean's standard error is `tol` standard deviations."""
    with limit_blas_threads():
        centered_target, origin, _ = center_target(target)
        if is_exact(centered_target):
            result = _compute_exact_mean_and_covariance(centered_target)
        else:
            estimates, max_relative_error = zip(
                *(
                    _estimate_sampled_moments(row, tol, rng)
                    for row in centered_target.iterate_rows()
                ),
                strict=True,
            )
            mean, covariance, *errors = map(np.array, zip(*estimates, strict=True))
            result = MeanAndCovariance(
                mean, covariance, errors[0], errors[1], np.array(max_relative_error) <= tol
            )
    return result._replace(mean=result.mean + origin)
