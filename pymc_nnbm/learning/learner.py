"""The state of a fit and its iteration: move the particles, find a feasible step, and apply it."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.learning.clamped import ClampedData
from pymc_nnbm.learning.hidden import compute_visible_energy
from pymc_nnbm.learning.population import Population
from pymc_nnbm.learning.starts import select_initial_model
from pymc_nnbm.learning.table import Table
from pymc_nnbm.learning.updates.local_likelihood import Update
from pymc_nnbm.learning.updates.metric import Metric
from pymc_nnbm.learning.updates.spurious_modes import ModeSearchResult, SpuriousModeSearch
from pymc_nnbm.sampling.run import SamplingResult, run_chains

# The ratio is particles per parameter in the initial population, and per row in the final one.
_PARTICLE_RATIO, _MIN_PARTICLES, _MAX_PARTICLES = 6, 2000, 100_000
# The limit on particles times units.
_MAX_VALUES = 8e6
# A step that the mode search rejects is constrained and retried. Attempts beyond the target count
# increase the damping.
_TARGET_ATTEMPTS, _MAX_ATTEMPTS = 3, 15
_INITIAL_DAMPING, _DAMPING_FACTOR, _MAX_DAMPING = 1e-3, 4, 100
# Damping of the hidden weights increases after a step whose `relative_length` is below this.
# Undamped, they take values at which reweighting is unreliable, and the fit of the faces fails.
_SHORT_STEP, _HIDDEN_DAMPING, _HIDDEN_DAMPING_RANGE = 0.4, 0.01, (1e-5, 1.0)
# The metric's age sums the standard deviation of each step's log weights, plus an increment. It is
# rebuilt past the maximum age, or earlier if it has few parameters and so is cheap. A stale metric
# shortens the steps, which would be mistaken for convergence.
_MAX_METRIC_AGE, _METRIC_AGE_INCREMENT, _MAX_AGE_PER_PARAMETER = 2.0, 0.3, 1 / 400
# Imputations switch modes only once in this many steps, since that costs a mode search per row.
_MODE_SWITCH_INTERVAL = 8
# Step cosines and likelihoods are estimated from up to this many rows.
_SUBSAMPLE_SIZE = 20_000
# The settings of `run_independent_chains`.
_CHAIN_COUNT, DRAW_COUNT, _WARM_UP_DRAWS = 4, 500, 20


class StepInfo(NamedTuple):
    """Statistics of one step, from which `RateSchedule` adapts.

    `gain` is the increase in mean log likelihood, and `gain_stderr` its standard error.
    `divergence` approximates the KL divergence between the old and new models, and `cosine` is
    the cosine with the previous step. `relative_length` is the step length divided by the rate.
    `observed_fraction` is the fraction of the distance to the maximum that a full step covers,
    which is below 1 if entries are missing.
    """

    gain: float
    gain_stderr: float
    divergence: float
    cosine: float
    relative_length: float
    observed_fraction: float


def run_independent_chains(model: Target, draw_count: int, rng: Rng) -> SamplingResult:
    """Return newly tuned chains on `model`, of `draw_count` draws each, that use no particles."""
    return run_chains(model, "auto", draw_count, _WARM_UP_DRAWS, rng.spawn(1 + _CHAIN_COUNT))


def _select_population_sizes(table: Table) -> tuple[int, int]:
    """Return the initial particle count, for the step direction, and the final, for low noise."""
    max_size = _MAX_VALUES / (table.n + table.hidden_count)
    initial_size = max(_PARTICLE_RATIO * table.parameter_count, _MIN_PARTICLES)
    final_size = max(min(_PARTICLE_RATIO * table.effective_rows, _MAX_PARTICLES), 2 * initial_size)
    return int(min(initial_size, max_size)), int(min(final_size, max_size))


class Learner:
    """The current model and its running log Z, with its particles, imputations and mode search."""

    def __init__(
        self, table: Table, init: str, moves: str, warm_start: Target | None, rng: Rng
    ) -> None:
        self.table, self.population_sizes = table, _select_population_sizes(table)
        self.clamped = ClampedData(table, self.population_sizes[1], rng)
        self.model, self.log_z = select_initial_model(self.clamped, init, warm_start, rng)
        self.population = Population(np.empty(0), moves, rng)
        self.population.reset_particles(
            run_independent_chains(self.model, DRAW_COUNT, rng).draws, self.population_sizes[0]
        )
        self.search = SpuriousModeSearch(self.clamped, rng)
        self.search.accept_result(self._search_model(self.model, self.log_z), np.empty(0))
        self.history: list[dict[str, Any]] = []
        self._previous_model, self._checkpoints = self.model, deque([self.model], maxlen=2)
        self._metric: Metric
        self._metric_age, self._damping, self._hidden_damping = np.inf, 0.0, _HIDDEN_DAMPING

    def take_step(self, rate: float, particle_count: int) -> StepInfo:
        """Take at most `rate` times a Newton step, then resample to `particle_count` particles."""
        self.refresh_samples()
        visible = self.population.x[:, : self.table.n]
        update = Update(self.model, visible, self.clamped, self._refresh_metric(visible))
        step, length = self._find_feasible_step(update, rate)
        log_weight, log_z_change, gain = update.evaluate_step(step, slice(update.holdout_count))
        cosine = self._compute_step_cosine(visible, log_weight)
        self._previous_model = self.model
        # The older checkpoint spans at least half of the steps. Over that interval, the drift in
        # the slowest direction dominates the noise in the others.
        if len(self.history).bit_count() == 1:
            self._checkpoints.append(self.model)
        self.model, self.log_z = update.apply_step(step), self.log_z + log_z_change
        self.population.resample_particles(log_weight, particle_count)
        self._metric_age += log_weight.std() + _METRIC_AGE_INCREMENT
        # These keywords are public column names of `NNBM.history_`.
        self._append_history(gain=gain, step=length, particles=len(log_weight))
        gain_stderr = log_weight.std() / math.sqrt(update.holdout_count)
        observed_fraction = self.clamped.estimate_observed_fraction(
            self._checkpoints[0], self.model, self.population.x
        )
        return StepInfo(
            gain, gain_stderr, log_weight.var() / 2, cosine, length / rate, observed_fraction
        )

    def refresh_samples(self) -> None:
        """Move the particles and redraw the missing entries under the current model."""
        modes = self.search.latest.modes
        self.population.move_particles(self.model, modes)
        self.clamped.redraw_missing(
            self.model, len(modes) > 1 and len(self.history) % _MODE_SWITCH_INTERVAL == 0
        )

    def _refresh_metric(self, visible: Array) -> Metric:
        """Return the metric with the current damping, rebuilt from `visible` if it is stale."""
        if self._metric_age > min(
            _MAX_METRIC_AGE, _MAX_AGE_PER_PARAMETER * self.table.parameter_count
        ):
            self._metric, self._metric_age = Metric(self.model, visible, self.table.ridge), 0.0
        self._metric.set_damping((self._damping, self._hidden_damping))
        return self._metric

    def _search_model(self, model: Target, log_z: float) -> ModeSearchResult:
        return self.search.search_model(model, log_z, self.population.x, (self.model, self.log_z))

    def _find_feasible_step(self, update: Update, rate: float) -> tuple[Array, float]:
        """Return a step that creates no spurious mass, and its length: zero if none is found."""
        search, direction = self.search, update.compute_newton_direction()
        constraints = update.build_constraints(search.planes, self.log_z)
        length = update.select_step_length(direction, constraints, rate)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            step = constraints.project_step(length * direction)
            log_z = (
                self.log_z + update.evaluate_step(step, slice(update.holdout_count)).log_z_change
            )
            result = self._search_model(update.apply_step(step), log_z)
            if result.is_acceptable:
                break
            search.planes = search.planes.concatenate_planes(result.planes)
            constraints = constraints.concatenate_planes(
                update.build_constraints(result.planes, self.log_z)
            )
            length *= 1 if attempt < _TARGET_ATTEMPTS else 0.5
        else:
            step, length, result = 0 * step, 0.0, search.latest
        search.accept_result(result, constraints.compute_slack(step))
        self._adapt_damping(attempt, length / rate)
        return step, length

    def _adapt_damping(self, attempt_count: int, relative_length: float) -> None:
        """Increase the damping after many attempts or a short step (Levenberg and Marquardt)."""
        if attempt_count > _TARGET_ATTEMPTS:
            self._damping = np.clip(_DAMPING_FACTOR * self._damping, _INITIAL_DAMPING, _MAX_DAMPING)
        elif attempt_count < _TARGET_ATTEMPTS:
            self._damping /= _DAMPING_FACTOR
        if self.table.hidden_count:
            factor = _DAMPING_FACTOR if relative_length < _SHORT_STEP else 0.5
            self._hidden_damping = np.clip(factor * self._hidden_damping, *_HIDDEN_DAMPING_RANGE)

    def _compute_step_cosine(self, visible: Array, log_weight: Array) -> float:
        """Return the correlation of a step's `log_weight` with the previous step's on `visible`."""
        visible, log_weight = visible[:_SUBSAMPLE_SIZE], log_weight[:_SUBSAMPLE_SIZE]
        previous = compute_visible_energy(self._previous_model, visible) - compute_visible_energy(
            self.model, visible
        )
        return (
            np.corrcoef(previous, log_weight)[0, 1] if previous.any() and log_weight.any() else 0.0
        )

    def _append_history(self, **row: float) -> None:
        """Append `row`, the log likelihood and the mode count as one row of `NNBM.history_`."""
        subsample = slice(None, None, 1 + len(self.clamped.z) // _SUBSAMPLE_SIZE)
        energy = compute_visible_energy(self.model, self.clamped.z[subsample])
        log_likelihood = -np.average(energy, weights=self.clamped.weight[subsample]) - self.log_z
        mode_count = max(len(self.search.latest.modes), 1)
        self.history.append({"log_likelihood": log_likelihood, **row, "modes": mode_count})
