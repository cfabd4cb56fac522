"""The maximum likelihood loop: iterate to convergence, then validate with independent chains."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.learning.learner import DRAW_COUNT, Learner, run_independent_chains
from pymc_nnbm.learning.schedule import RateSchedule
from pymc_nnbm.learning.table import Table
from pymc_nnbm.normalizer.estimate import estimate_log_z
from pymc_nnbm.sampling.run import SamplingResult

# The tolerance between moments of the particles, the data and the validation draws, in standard
# deviations.
_MAX_MISMATCH = 0.08
# A mismatch of up to this many standard errors of the validation draws is attributed to noise.
_NOISE_STANDARD_ERRORS = 5
# A floor on the scale, since a column that is nearly always on its bound is narrower in the model
# than in the data.
_MIN_SCALE = 0.3
# A fit that fails validation resumes from the validation draws, for up to this many attempts.
_MAX_ATTEMPTS = 5


class FitResult(NamedTuple):
    """The model, its particles, the imputed table, the validation chains, and a record per step."""

    model: Target
    particles: Array
    imputed_rows: Array
    is_multimodal: bool
    chains: SamplingResult
    converged: bool
    history: list[dict[str, Any]]


def _compute_mean_mismatch(learner: Learner, x: Array) -> float:
    """Return the largest difference between the column means of `x` and of the data.

    The means are not penalized, so they agree at the maximum.
    """
    return float(np.abs(x[:, : learner.table.n].mean(0) - learner.clamped.mean).max())


def _run_until_converged(learner: Learner, max_iter: int, progress: Callable[[int], None]) -> bool:
    """Step until convergence, a stall or `max_iter` steps in total. Return whether it converged."""
    schedule = RateSchedule(learner.table, learner.population_sizes, resumed=bool(learner.history))
    while len(learner.history) < max_iter and not schedule.is_stalled:
        schedule.record_step(learner.take_step(schedule.rate, schedule.particle_count))
        progress(1)
        converged = schedule.has_converged(
            has_distant_modes=len(learner.search.latest.planes.min_energy) > 0
        )
        if converged and _compute_mean_mismatch(learner, learner.population.x) < _MAX_MISMATCH:
            return True
    return False


def _compute_mismatch(learner: Learner, chains: SamplingResult) -> float:
    """Return the largest error of `chains` in the data's means or particles' means and spreads."""
    particles, draws = learner.population.x, np.concatenate(chains.draws)
    center, scale = particles.mean(0), np.maximum(particles.std(0), _MIN_SCALE)
    scaled_particles, scaled_draws = ((x - center) / scale for x in (particles, draws))
    spread_errors = np.abs(scaled_draws).mean(0) - np.abs(scaled_particles).mean(0)
    return max(
        _compute_mean_mismatch(learner, draws),
        float(np.abs([scaled_draws.mean(0), spread_errors]).max()),
    )


def _compute_noise_tolerance(chains: SamplingResult) -> float:
    """Return the mismatch that Monte Carlo error in `chains` can explain."""
    return _NOISE_STANDARD_ERRORS / math.sqrt(chains.draws[..., 0].size)


def _run_validation(learner: Learner, converged: bool, rng: Rng) -> tuple[SamplingResult, float]:
    """Return independent chains and their mismatch, rerun longer if noise may explain a failure."""
    chains = run_independent_chains(learner.model, DRAW_COUNT, rng)
    if converged and 0 < _compute_mismatch(
        learner, chains
    ) - _MAX_MISMATCH < _compute_noise_tolerance(chains):
        chains = run_independent_chains(learner.model, 4 * DRAW_COUNT, rng)
    return chains, _compute_mismatch(learner, chains)


def _correct_history(learner: Learner, rng: Rng) -> list[dict[str, Any]]:
    """Return `learner.history` with "log_likelihood" corrected for drift in the running log Z.

    Log Z is estimated at the first and last models. The drift is distributed over the steps in
    proportion to their gains.
    """
    drift = estimate_log_z(learner.model, 0.1, rng).value - learner.log_z
    cumulative_gain = np.cumsum([abs(row["gain"]) + 1e-12 for row in learner.history])
    return [
        row | {"log_likelihood": row["log_likelihood"] - drift * fraction}
        for row, fraction in zip(
            learner.history, cumulative_gain / cumulative_gain[-1], strict=True
        )
    ]


def maximize_likelihood(
    table: Table,
    init: str,
    moves: str,
    max_iter: int,
    warm_start: Target | None,
    rng: Rng,
    progress: Callable[[int], None],
) -> FitResult:
    """Fit a model to `table`. It counts as converged only if independent tempered chains agree.

    `init`, `moves` and `max_iter` are as in `NNBM`. `warm_start` is a further candidate for the
    initial model, and `progress(1)` is called after each step.
    """
    learner = Learner(table, init, moves, warm_start, rng)
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        converged = _run_until_converged(learner, max_iter, progress)
        learner.refresh_samples()
        chains, mismatch = _run_validation(learner, converged, rng)
        if mismatch < _MAX_MISMATCH or not converged or not attempts_left:
            break
        learner.population.reset_particles(chains.draws, learner.population_sizes[1])
    validated = mismatch < _MAX_MISMATCH + _compute_noise_tolerance(chains)
    state = learner.model, learner.population.x, learner.clamped.imputed_rows
    is_multimodal = len(learner.search.latest.modes) > 1
    return FitResult(
        *state, is_multimodal, chains, converged and validated, _correct_history(learner, rng)
    )
