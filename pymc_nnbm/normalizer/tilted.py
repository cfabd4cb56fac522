"""log Z of a log-concave target, by tilted importance sampling on scrambled Sobol points.

If the weights are heavy-tailed, the draws are resampled as coordinates are added (sequential Monte
Carlo). The variance then grows linearly in n, not exponentially.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_nnbm.approximations.expectation_propagation import fit_converged_sites
from pymc_nnbm.approximations.tilting import (
    TiltedProposal,
    build_tilted_proposal,
    order_by_tightness,
)
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_relative_weights
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.normalizer import points
from pymc_nnbm.normalizer.result import COST_LIMIT, LogNormalizer

REPLICATES = 32
# The maximum array size of one pass, and the minimum at which the call overhead is small.
MAX_VALUES, _MIN_VALUES = 2**22, 2**17
# The fraction of each site's precision that a proposal keeps. At 0 the weights are bounded, which
# suits redundant bounds. Larger fractions suit bounds that each exclude different mass.
_SITE_FRACTIONS = (0.0, 0.2, 0.7)
# Weights whose Pareto shape is above 0.5 have infinite variance (Vehtari et al. 2024).
_MAX_PARETO_SHAPE = 0.5
_PILOT_POINTS = 512


class ProposalChoice(NamedTuple):
    """The selected proposal, its weights' relative variance and tail class, and its sites."""

    proposal: TiltedProposal
    dispersion: float
    is_heavy_tailed: bool
    site_fraction: float


def has_heavy_tail(log_weight: Array) -> bool:
    """Return whether Hill's estimate of the Pareto shape is at least `_MAX_PARETO_SHAPE`."""
    largest = np.sort(log_weight)[-int(2 * math.sqrt(len(log_weight))) :]
    return not np.mean(largest[1:] - largest[0]) < _MAX_PARETO_SHAPE


def build_proposals(
    target: Target,
    order: Array | None = None,
    fractions: tuple[float, ...] = _SITE_FRACTIONS,
    tolerance: float = 0.01,
) -> list[TiltedProposal]:
    """Return a candidate proposal per site fraction, for a centered `target`.

    The default `order` has the most tightly bounded coordinates first. The sites converge to
    within `tolerance`.
    """
    tau, mean, variance = fit_converged_sites(target, tolerance)
    order = order_by_tightness(target, tau, variance) if order is None else order
    near_mean = target.support.project_point(mean)[0]
    is_proper = target.matrix.is_well_conditioned or is_definite(target.A)
    fractions = fractions if is_proper else tuple(filter(None, fractions)) or _SITE_FRACTIONS[1:2]
    return [
        build_tilted_proposal(target, order, fraction * tau, near_mean, minimax=not fraction)
        for fraction in fractions
    ]


def get_variance_penalties(candidates: list[TiltedProposal]) -> Array:
    """Return a multiplier for each candidate's pilot variance.

    With larger sites, more of the variance comes from rare, large weights that a pilot run misses.
    """
    return 1 + 4 * np.square(_SITE_FRACTIONS[-len(candidates) :])


def compute_weight_dispersion(log_weights: list[Array]) -> Array:
    """Return each proposal's relative weight variance, plus a penalty for a low mean weight.

    A proposal that misses most of the mass can have nearly equal weights, but their mean is below
    that of the best proposal.
    """
    weights, means = zip(*map(compute_relative_weights, log_weights), strict=True)
    log_mean_deficit = np.maximum(np.fmax.reduce(means) - np.array(means) - 0.3, 0)
    return np.nan_to_num(
        np.var(weights, axis=1) + np.expm1(np.minimum(log_mean_deficit, 50)), nan=1e30
    )


def select_proposal(target: Target, rng: Rng) -> ProposalChoice:
    """Select the proposal for `target` with the lowest weight dispersion in a pilot run."""
    pilot = points.to_unit_cube(
        points.get_sobol_points(target.n, _PILOT_POINTS)
        ^ points.draw_digital_shifts(rng, target.n, 1)
    )
    candidates = build_proposals(target, fractions=_SITE_FRACTIONS)
    log_weights = [proposal.transform(pilot.copy()) for proposal in candidates]
    dispersions = compute_weight_dispersion(log_weights)
    best = int(np.argmin(dispersions * get_variance_penalties(candidates)))
    fractions = _SITE_FRACTIONS[-len(candidates) :]
    if not has_heavy_tail(log_weights[best]):
        return ProposalChoice(candidates[best], dispersions[best], False, fractions[best])
    # A heavy tail has no measurable variance. But the log of an unbiased estimate is biased low,
    # more so for a worse proposal, even if that proposal's largest weights are never drawn.
    trials = np.array(
        [
            [compute_relative_weights(w)[1] for w, _ in draw_replicates(p, 8, 128, rng, True)]
            for p in candidates
        ]
    )
    best = int(np.argmax(np.fmax(trials.mean(1) - trials.std(1), -np.inf)))
    return ProposalChoice(candidates[best], dispersions[best], True, fractions[best])


def compute_point_cost(n: int) -> float:
    """Return the cost of one draw of `n` coordinates, in nominal nanoseconds."""
    return 12 * n + 0.02 * n * n


def draw_replicates(
    proposal: TiltedProposal, count: int, size: int, rng: Rng, resample: bool
) -> Iterator[tuple[Array, Array]]:
    """Yield `count` independent runs, each of log weights (size,) and draws (n, size)."""
    n = len(proposal.order)
    runs_per_pass = 1 if resample else max(_MIN_VALUES // (n * size), 1)
    for start in range(0, count, runs_per_pass):
        run_count = min(runs_per_pass, count - start)
        y = points.to_unit_cube(
            points.get_sobol_points(n, size)[:, None]
            ^ points.draw_digital_shifts(rng, n, run_count, 1)
        )
        log_weight = proposal.transform(y.reshape(n, -1), rng if resample else None)
        yield from zip(log_weight.reshape(run_count, size), y.swapaxes(0, 1), strict=True)


def schedule_rounds(
    n: int, initial_size: float, errors: list[float], tol: float
) -> Iterator[tuple[int, int]]:
    """Yield (run count, run size) for growing rounds, until `errors[-1]` is at most `tol`.

    The caller appends each round's error to `errors`. The last round uses the remainder of
    `COST_LIMIT`.
    """
    remaining_points, required_points = (
        COST_LIMIT / compute_point_cost(n),
        REPLICATES * initial_size,
    )
    max_size = points.ceil_power_of_two(MAX_VALUES / n / 2)
    while True:
        size = min(
            points.ceil_power_of_two(min(required_points, remaining_points / 2) / REPLICATES / 1.5),
            max_size,
        )
        size = max(size, 32)
        count = max(int(min(required_points, remaining_points) / size), REPLICATES)
        yield count, size
        remaining_points -= count * size
        if errors[-1] <= tol or remaining_points < 2 * count * size:
            return
        required_points = count * size * min(max(1.3 * (errors[-1] / tol) ** 2, 2), 16)


def pool_estimates(log_means: Array) -> tuple[Array, Array]:
    """Return the log mean of independent estimates along the last axis, and its standard error."""
    max_log_value = log_means.max(-1)
    relative = np.exp(log_means - max_log_value[..., None])
    mean = relative.mean(-1)
    stderr = relative.std(-1, ddof=1) / mean / math.sqrt(log_means.shape[-1])
    # If one estimate dominates, `stderr` stays below 1 however much the estimates differ.
    max_minus_median = max_log_value - np.median(log_means, axis=-1)
    return max_log_value + np.log(mean), np.where(
        stderr > 0.4, np.maximum(stderr, max_minus_median), stderr
    )


def estimate_by_tilting(target: Target, tol: float, rng: Rng) -> LogNormalizer:
    """Estimate log Z of a centered, single-row `target` to the standard error `tol`.

    The rounds are independent, and only the last one determines the result.
    """
    proposal, dispersion, is_heavy_tailed, _ = select_proposal(target, rng)
    errors: list[float] = []
    initial_size = np.clip(
        min(dispersion, 10) / 2 / tol**2 / REPLICATES, 256 if is_heavy_tailed else 64, 512
    )
    for count, size in schedule_rounds(target.n, initial_size, errors, tol):
        method = "tilting with resampling" if is_heavy_tailed else "tilting"
        runs = [w for w, _ in draw_replicates(proposal, count, size, rng, is_heavy_tailed)]
        value, stderr = pool_estimates(np.array([compute_relative_weights(w)[1] for w in runs]))
        found_heavy_tail = not is_heavy_tailed and has_heavy_tail(np.concatenate(runs[:REPLICATES]))
        errors.append(max(float(stderr), 1.01 * tol) if found_heavy_tail else float(stderr))
        is_heavy_tailed |= found_heavy_tail
    return LogNormalizer(float(value), errors[-1], errors[-1] <= tol, method)
