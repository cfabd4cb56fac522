"""A chain that a host drives draw by draw, and that adapts in windows of the host's warm-up.

Other steps may change the conditioning variables between draws. Whatever is carried from one draw
to the next then belongs to a density that was frozen in warm-up, or the posterior would be biased.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.support import Support
from pymc_nnbm.kernels.mcmc.state import ROUND_TRIPS, UNRESOLVED
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.mixture import ModeMixture, fit_mode_mixture
from pymc_nnbm.modes.search import search_modes
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.freezing import (
    FrozenSchedule,
    burn_in,
    freeze_schedule,
    warn_of_poor_mixing,
)
from pymc_nnbm.sampling.adaptation.mass_matrix import warm_up_nuts
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.chain import COST_PER_CALL, Chain, MoveSchedule, get_acceptance_rates
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.nuts import NUTS
from pymc_nnbm.sampling.moves.tempering import Tempering
from pymc_nnbm.sampling.stats import Columns, build_unknown_mode_stats, compute_trace_stats

# The cost of the host's other steps for one draw.
_OTHER_STEPS_COST = 3e5
# Tuning and burn-in cost about this fraction of a typical run.
_TUNING_FRACTION = 0.4
# The first window of warm-up has this many draws, and each later one ends this many times later.
_FIRST_WINDOW, _WINDOW_GROWTH = 25, 3
# Sampling is refused once this many draws, and this fraction of all, are barely resolved.
_MIN_UNRESOLVED_COUNT, _MAX_UNRESOLVED_FRACTION = 20, 0.01
# Burn-in may not make up a deficit in log density of more than this for each coordinate.
_MAX_START_DEFICIT = 1e6
# The mass matrix of NUTS is fitted again after this many draws of warm-up, and at each doubling.
_REFIT_DRAWS = 400
# Draws are made ahead in batches of up to this many.
_MAX_BATCH_SIZE = 256
# Under this rate of replica exchanges, a frozen ladder no longer resembles the conditional. Above
# it, the conditional is searched for modes only once in this many draws.
_MIN_EXCHANGE_RATE, _SEARCH_PERIOD = 0.2, 8


class SharedTuning:
    """What a pilot run from a fixed seed gives all the chains on one density.

    They label their draws by its `modes`. With one mode they take its `tuning`, after their own
    burn-in. Their ladders span its `mode_locations`. The run went from `start` to `draw`.
    """

    def __init__(self, density: Density, moves: str) -> None:
        self.density, self.moves, self.start = density, moves, np.zeros(0)
        self.tuning: FrozenSchedule | None = None
        self.modes: ModeMixture | None = None
        self.mode_locations: Array | None = None
        self.draw: Array | None = None

    def run_pilot(self, position: Array) -> Array:
        """Tune from `position` and a fixed seed, and return some of the draws."""
        density = self.density
        rng, locations = np.random.default_rng(0), self.mode_locations
        tuned = tune_chain(density, self.moves, rng, position, mode_locations=locations)
        tuning, mixture = _freeze_for_host(tuned), tuned.mixture
        # Modes that were found at fixed hyperparameters say nothing of their weights.
        is_conditional = mixture and density.hyperparameter_count and mixture.width == density.n
        self.modes, self.mode_locations = None if is_conditional else mixture, tuned.mode_locations
        self.tuning = None if tuning.has_modes or density.has_external_updates else tuning
        self.start, self.draw = position.copy(), tuning.draws[-1]
        return tuning.draws

    def replace_remote_start(self, density: Density, position: Array) -> Array:
        """Return `position`, or the pilot's draw if burn-in could not get from one to the other."""
        if self.draw is None:
            return position
        draw = np.append(self.draw[: density.dimension], position[density.dimension :])
        density.get_x(draw)[:] = density.support.project_point(density.get_x(draw))
        given, typical = map(
            LogDensityEvaluator(density, position).compute_log_density, (position, draw)
        )
        return draw if given < typical - _MAX_START_DEFICIT * density.dimension else position


def _freeze_for_host(tuned: Tuned) -> FrozenSchedule:
    """Return the schedule for `tuned`, given the host's and the tuning's cost for each draw."""
    has_other_steps = tuned.chain.density.has_external_updates
    overhead = _OTHER_STEPS_COST if has_other_steps else 2 * CONFIG.recording_cost
    return freeze_schedule(tuned, overhead + _TUNING_FRACTION * tuned.cost)


@dataclass
class Counters:
    """What a sampler has counted. `history` holds the draws of warm-up, if NUTS needs them."""

    draw_count: int = 0
    batch_size: int = 1
    round_trip_count: int = 0
    unresolved_count: int = 0
    exchange_rate: float = 1.0
    has_warned: bool = False
    history: list[Array] = field(default_factory=list)


class Snapshot(NamedTuple):
    """All of a sampler's state, apart from its generator."""

    position: Array
    counters: Counters
    tuning: FrozenSchedule | None
    buffers: list[Array]


class Sampler:
    """One chain on `shared.density`. The host may set `position` between draws."""

    def __init__(self, shared: SharedTuning, position: Array) -> None:
        self.shared, self.position, self._counters = shared, position, Counters()
        self._tuning: FrozenSchedule | None = None
        self._chain: Chain | None = None

    @property
    def snapshot(self) -> Snapshot:
        buffers = [] if self._chain is None else self._chain.buffers.arrays
        return Snapshot(self.position, self._counters, self._tuning, buffers)

    @snapshot.setter
    def snapshot(self, saved: Snapshot) -> None:
        self.position, self._counters = saved.position, replace(saved.counters)
        self._set_tuning(saved.tuning)
        for destination, source in zip(self.snapshot.buffers, saved.buffers, strict=True):
            destination[...] = source

    def _get_density(self, support: Support) -> Density:
        density = self.shared.density
        return density if support is density.support else density.replace_support(support)

    def _set_tuning(self, tuning: FrozenSchedule | None) -> None:
        self._tuning, self._chain = tuning, None
        if tuning is not None:
            density, rng = self._get_density(tuning.support), np.random.default_rng(0)
            self._chain = Chain(density, tuning.schedule, self.position, rng)

    def restart_chain(self, position: Array) -> None:
        """Continue from `position` without any cached value, since the density has changed."""
        self.position = position
        self._set_tuning(self._tuning)

    def _is_adaptation_due(self, warming_up: bool) -> bool:
        """Return whether to tune now: at first, and then after each window of warm-up if the
        density changes or the chain has not mixed."""
        tuning, density = self._tuning, self.shared.density
        if tuning is None:
            return True
        index = np.log(max(self._counters.draw_count, 1) / _FIRST_WINDOW) / np.log(_WINDOW_GROWTH)
        ends_window = warming_up and index > -0.5 and abs(index - round(index)) < 1e-9
        is_final = tuning.mixes or tuning.has_modes or density.is_fixed_quadratic
        return ends_window and (density.has_external_updates or not is_final)

    def _adapt_chain(self, support: Support, rng: Rng) -> None:
        """Burn in under the shared tuning if there is one, and otherwise tune this chain."""
        shared, density, position = self.shared, self._get_density(support), self.position
        tuning = shared.tuning if self._tuning is None else None
        if self._tuning is None and not density.is_fixed_quadratic:
            position = shared.replace_remote_start(density, position)
        is_new_start = not np.array_equal(position, shared.start)
        start = tuning and burn_in(density, position, tuning, is_new_start, rng)
        if start is None:
            tuned = tune_chain(
                density, shared.moves, rng, position, mode_locations=shared.mode_locations
            )
            tuning = _freeze_for_host(tuned)
            start = tuning.draws[-1]
        self.position, self._counters.history = start.copy(), []
        self._set_tuning(tuning)

    def _refit_nuts(self, tuning: FrozenSchedule, points: Array, rng: Rng) -> None:
        """Record `points`, and refit NUTS to the later draws whenever their number has doubled."""
        history, schedule = self._counters.history, tuning.schedule
        window = (len(history) // _REFIT_DRAWS).bit_length()
        history += list(points)
        if (len(history) // _REFIT_DRAWS).bit_length() > window:
            others = MoveSchedule.from_moves(
                *(v for v in schedule.steps if not isinstance(v[0], NUTS))
            )
            points = np.array(history[len(history) // 4 :])
            move = warm_up_nuts(self.shared.density, points, others, rng, schedule.find_move(NUTS))[
                0
            ]
            self._set_tuning(tuning._replace(schedule=schedule.replace_move(NUTS, move)))

    def _propose_current_modes(self, support: Support, has_ladder: bool, rng: Rng) -> bool:
        """Search a changed conditional now and then, and propose its modes.

        Returns whether it may have several.
        """
        density, counters, position = self.shared.density, self._counters, self.position
        period = 1 if counters.exchange_rate < _MIN_EXCHANGE_RATE else _SEARCH_PERIOD
        is_due = counters.draw_count % (period * (1 + density.size // 200)) == 0
        if density.nonquadratic or self.shared.moves != "auto" or not is_due:
            return density.nonquadratic is not None
        density = density.replace_support(support)
        if density.build_conditional(position).is_log_concave:
            return False
        mixture = fit_mode_mixture(density, position, search_modes(density, position, rng), rng, 16)
        assert mixture is not None
        counters.exchange_rate *= has_ladder
        schedule = MoveSchedule.from_moves(IndependenceMetropolis(mixture.components, 8))
        self.position = Chain(density, schedule, position, rng).sample_trace(1).points[0]
        return True

    def _check_draws(self, tuning: FrozenSchedule) -> None:
        """Warn once if the chain does not mix, and raise if float64 cannot resolve its draws."""
        counters, count = self._counters, self._counters.draw_count
        is_stalled = (
            not counters.round_trip_count
            and count > CONFIG.evidence_round_trips / CONFIG.min_round_trips
            and tuning.schedule.find_move(Tempering)
        )
        if not counters.has_warned and (is_stalled or not tuning.mixes):
            counters.has_warned = True
            warn_of_poor_mixing()
        if counters.unresolved_count > max(_MIN_UNRESOLVED_COUNT, _MAX_UNRESOLVED_FRACTION * count):
            raise FloatingPointError(
                f"In {counters.unresolved_count} of {count} draws a scale was too small for "
                "float64 to resolve the values that it governs. Give that scale a prior with less "
                "mass near zero, or write those values as mean + scale * z."
            )

    def draw_batch(
        self, warming_up: bool, ahead: bool, support: Support, rng: Rng
    ) -> tuple[Array, Columns]:
        """Return the next draws and their statistics. There is one, unless it may run `ahead`."""
        if self._is_adaptation_due(warming_up):
            self._adapt_chain(support, rng)
        chain, tuning, counters = self._chain, self._tuning, self._counters
        assert chain is not None and tuning is not None
        density = self.shared.density
        has_unknown_modes = tuning.has_modes != (self.shared.modes is not None)
        if density.has_external_updates:
            has_unknown_modes |= self._propose_current_modes(support, tuning.has_modes, rng)
            has_unknown_modes |= tuning.has_modes or counters.exchange_rate < _MIN_EXCHANGE_RATE
            bounds = support.append_coordinates(density.width - density.n)
            chain.state.density.problem.lower[:], chain.state.density.problem.upper[:] = (
                bounds.lower,
                bounds.upper,
            )
        max_size = np.clip(COST_PER_CALL // tuning.cost, 1, _MAX_BATCH_SIZE)
        is_batched = ahead and (tuning.mixes or not warming_up)
        size = counters.batch_size = (
            int(min(2 * counters.batch_size, max_size)) if is_batched else 1
        )
        chain.position, chain.rng = self.position, rng
        chain.program.acceptance_totals[:] = 0
        trace = chain.sample_trace(size)
        self.position, totals = trace.points[-1].copy(), trace.counts.sum(0)
        counters.draw_count += size
        counters.round_trip_count += int(totals[ROUND_TRIPS])
        if not warming_up:
            counters.unresolved_count += int(totals[UNRESOLVED])
            self._check_draws(tuning)
        elif density.has_external_updates and chain.schedule.find_move(Tempering):
            counters.exchange_rate += (
                get_acceptance_rates(chain.program)[0, 0] - counters.exchange_rate
            ) / 50
        elif chain.schedule.find_move(NUTS) and not density.has_external_updates:
            self._refit_nuts(tuning, trace.points, rng)
        stats = compute_trace_stats(chain, self.shared.modes, trace)
        return trace.points, stats | build_unknown_mode_stats(size) if has_unknown_modes else stats
