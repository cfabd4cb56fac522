"""log Z of a log-concave target as a continuous function of its parameters, as NUTS requires.

The points and the coordinate order are fixed. The proposal fractions and the point count adapt to
the parameters by continuous interpolation. Only if the weight variance is too high for that is the
order fitted to the parameters, and if necessary the draws are resampled. The estimate may then have
discontinuities of the size of its error, which lower the acceptance rate of NUTS but do not change
its target.
"""

import math
import warnings
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from pymc_nnbm.approximations.tilting import TiltedProposal
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_relative_weights
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.normalizer import points
from pymc_nnbm.normalizer.tilted import (
    MAX_VALUES,
    build_proposals,
    compute_weight_dispersion,
    get_variance_penalties,
)

# The default standard error. Three standard errors are 0.02.
SMOOTH_ERROR = 0.0065
_PILOT_POINTS, _BLOCK_COUNT = 1024, 32
# Above this relative variance, a pilot run cannot measure the tail of the weights.
_MAX_DISPERSION = 8.0


@lru_cache(maxsize=4)
def _get_fixed_points(n: int, count: int) -> Array:
    return points.to_unit_cube(points.get_sobol_points(n, count))


@lru_cache(maxsize=4)
def _get_normal_scores(n: int, count: int) -> tuple[Array, Array, Array]:
    """Return the points' normal scores (n, count), and each half's mean and covariance errors."""
    scores = ndtri(_get_fixed_points(n, count))
    halves = np.array(np.split(scores, 2, axis=1))
    return scores, halves.mean(2), halves @ halves.mT / (count / 2) - np.eye(n)


def _estimate_block_variance(log_weight: Array) -> float:
    """Return the relative variance per point, net of the quasi-random gain within a short block."""
    weight = compute_relative_weights(log_weight)[0]
    return max(
        weight.reshape(_BLOCK_COUNT, -1).mean(1).var(ddof=1) * _PILOT_POINTS / _BLOCK_COUNT,
        weight.var() / 5,
    )


def _compute_weighted_moments(
    y: Array, weight: Array, half_weights: Array | None
) -> tuple[Array, Array]:
    """Return the weighted mean and covariance of the draws `y` (n, count), overwriting `y`.

    `half_weights` (2,) weights the two halves of the points. None disables the control variates.
    """
    mean = y @ weight
    y -= mean[:, None]
    weighted = y * weight
    covariance = weighted @ y.T
    if half_weights is None or len(weight) <= 4 * len(y):
        return mean, covariance
    # The scores have known moments, so their sampling error can be regressed out of y's.
    scores, mean_errors, covariance_errors = _get_normal_scores(*y.shape)
    coefficients = weighted @ scores.T
    covariance_error = np.tensordot(half_weights, covariance_errors, 1)
    return mean - coefficients @ (
        half_weights @ mean_errors
    ), covariance - coefficients @ covariance_error @ coefficients.T


def _estimate_with_proposal(
    proposal: TiltedProposal,
    pilot: tuple[Array, Array],
    required_count: float,
    resample: bool,
    with_moments: bool,
) -> tuple[Array, ...]:
    """Return log Z from about `required_count` points, and <x> and <xx'> if `with_moments`.

    `pilot` holds the draws and log weights of the first `_PILOT_POINTS` points.
    """
    (y, log_weight), n = pilot, len(proposal.order)
    max_count = max(min(points.ceil_power_of_two(2 * MAX_VALUES / n), 2**17), _PILOT_POINTS)
    required_count = min(max(required_count, _PILOT_POINTS), max_count)
    count = points.ceil_power_of_two(required_count)
    if resample:
        y = _get_fixed_points(n, max_count).copy()
        log_weight, count, required_count = (
            proposal.transform(y, np.random.default_rng(0)),
            max_count,
            max_count,
        )
    elif count > _PILOT_POINTS:
        extra_points = _get_fixed_points(n, count)[:, _PILOT_POINTS:].copy()
        log_weight = np.concatenate([log_weight, proposal.transform(extra_points)])
        y = np.concatenate([y, extra_points], axis=1) if with_moments else y
    half_weights = np.array([count / 2, required_count - count / 2]) / required_count
    weight, log_z = compute_relative_weights(log_weight)
    weight *= np.repeat(half_weights, count // 2) / (count // 2)
    log_z, weight = log_z + math.log(weight.sum()), weight / weight.sum()
    if weight @ weight > 0.1:
        warnings.warn(
            "The standard error of log Z exceeds 0.3 at some parameter values. The posterior is "
            "unreliable if this warning recurs after warm-up.",
            RuntimeWarning,
            stacklevel=2,
        )
    if not with_moments:
        return (np.array(log_z),)
    mean, covariance = _compute_weighted_moments(y, weight, None if resample else half_weights)
    mean, inverse_order = mean + proposal.center, np.argsort(proposal.order)
    return (
        np.array(log_z),
        mean[inverse_order],
        (covariance + np.outer(mean, mean))[np.ix_(inverse_order, inverse_order)],
    )


def estimate_smooth_row(
    target: Target, observation_count: int, error: float, with_moments: bool
) -> tuple[Array, ...]:
    """Return log Z of a centered, single-row `target`, and <x> and <xx'> if `with_moments`.

    `error` is the required standard error, and `observation_count` is the number of observations
    that share this log Z.
    """
    for order in points.get_bit_reversed_order(target.n), None:
        candidates = build_proposals(target, order)
        draws = [_get_fixed_points(target.n, _PILOT_POINTS).copy() for _ in candidates]
        log_weights = [proposal.transform(y) for proposal, y in zip(candidates, draws, strict=True)]
        dispersions = compute_weight_dispersion(log_weights)
        if dispersions.min() < _MAX_DISPERSION:
            break
    variances = get_variance_penalties(candidates) * [
        _estimate_block_variance(w) for w in log_weights
    ]
    cost = (
        np.nan_to_num(variances + get_variance_penalties(candidates) * dispersions / 5, nan=1e30)
        + 1e-3
    )
    # A proposal's fraction falls to 0 as its cost rises to 1.3 times the minimum.
    fractions = np.maximum(1.3 - cost / cost.min(), 0)
    fractions /= fractions.sum()
    contributions = [
        [
            fractions[k] * value
            for value in _estimate_with_proposal(
                candidates[k],
                (draws[k], log_weights[k]),
                # The proposals use the same points, so their errors do not average out fully.
                math.sqrt(fractions[k]) * max(variances[k] / error**2, 2 * observation_count),
                dispersions[k] > _MAX_DISPERSION,
                with_moments,
            )
        ]
        for k in np.flatnonzero(fractions)
    ]
    return tuple(np.sum(terms, axis=0) for terms in zip(*contributions, strict=True))
