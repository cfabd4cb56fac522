"""The one rule for choosing moves: the least cost for an independent draw.

It is a best-first search. Each candidate has a bound on its cost, at first from a formula and then
from its last pilot run. The candidate with the lowest bound gets the next run, with longer draws,
until its draws are good. So no candidate costs many times more than the winner does.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.pilot import Statistics, Tuned, get_cost_limit, run_pilot
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.split_hmc import SplitHMC
from pymc_nnbm.sampling.moves.surrogate_sweep import SurrogateSweep
from pymc_nnbm.sampling.moves.sweep import Sweep


class Candidate(NamedTuple):
    """`build_chain` makes a chain from draws (count, len(position)), or else returns None.

    `min_cost` is about the least cost that it can have for an independent draw, set-up included.
    Its cost is divided by `discount`. If it `is_fitted` to the
    draws, it is built again after a poor first run, and after any that does not mix.
    """

    build_chain: Callable[[Array], Chain | None]
    min_cost: float = 0.0
    discount: float = 1.0
    is_fitted: bool = False

    @classmethod
    def from_schedule(
        cls, chain: Chain, schedule: MoveSchedule, min_cost: float = 0.0
    ) -> "Candidate":
        """Return a candidate that follows `schedule` from where `chain` is."""
        return cls(lambda _: chain.copy_with_schedule(schedule), min_cost)


def _lengthen_schedule(tuned: Tuned, max_growth: float) -> MoveSchedule:
    """Return the schedule of `tuned` with the cost in each draw that should make its draws good."""
    growth = math.log(CONFIG.good_correlation / 2) / math.log(max(tuned.correlation, 0.01))
    growth = min(max(growth, CONFIG.min_round_trips / (tuned.trips + 1e-6)), 4, max_growth)
    ((first, _), *others), rounds = tuned.chain.schedule
    # A long trajectory or overrelaxed run travels steadily, and so gains more than its length.
    # Beside other moves, which may be what is slow, a run grows only if it is long already.
    if isinstance(first, SplitHMC) and growth > 3 and first.integration_time < 4:
        first = first._replace(steps=2 * first.steps, integration_time=2 * first.integration_time)
        return MoveSchedule.from_moves(first, *others, rounds=rounds)
    if isinstance(first, Sweep | SurrogateSweep) and (
        first.overrelaxation_count >= 8 or (isinstance(first, Sweep) and not others)
    ):
        passes = math.ceil(rounds * (1 + first.overrelaxation_count) * growth**0.7 + 0.5)
        rounds = round(passes**0.5 / 2.5) or 1
        first = first._replace(overrelaxation_count=math.ceil(passes / rounds) - 1)
        return MoveSchedule.from_moves(first, *others, rounds=rounds)
    return tuned.chain.schedule._replace(rounds=math.ceil(rounds * growth))


def _bound_cost(tuned: Tuned, discount: float, limit: float) -> float:
    """Return about the least cost, divided by `discount`, that lengthening `tuned` could reach."""
    schedule = tuned.chain.schedule
    is_sweep = len(schedule.steps) == 1 and schedule.find_move(Sweep)
    if is_sweep and not tuned.is_good() and tuned.cost < limit / 2:
        # With more overrelaxed passes, the cost grows only as the root of the correlation time.
        return 1.5 * math.sqrt(tuned.effective_cost * tuned.cost) / discount
    return tuned.effective_cost / discount


def _prepare_next_run(candidate: Candidate, history: list[Tuned], points: Array) -> Chain | None:
    """Return the chain for the pilot run of `candidate` that follows those in its `history`."""
    if not history:
        return candidate.build_chain(points)
    last = history[-1]
    max_growth = get_cost_limit(last.chain.density) / last.cost
    is_refit_due = candidate.is_fitted and (len(history) == 1 or not last.mixes)
    if is_refit_due and (chain := candidate.build_chain(points)):
        rounds = last.chain.schedule.rounds * (min(max_growth, 4) if history[1:] else 1)
        return chain.copy_with_schedule(chain.schedule._replace(rounds=math.ceil(rounds)))
    schedule = _lengthen_schedule(last, max_growth)
    return Chain(last.chain.density, schedule, points[-1], last.chain.rng)


def select_candidate(
    density: Density,
    candidates: Sequence[Candidate],
    points: Array,
    compute_statistics: Statistics | None = None,
    min_trips: float = 0,
) -> Tuned:
    """Return the last pilot run of the cheapest of `candidates`, of which one must build a chain.

    They are built from the draws `points`, and later from those of the run that has mixed best.
    While none has mixed, the chain may still be burning in, so the latest run counts.
    """
    limit, min_correlation = get_cost_limit(density), 1.0
    # A model's pilot run has a fixed cost too, and its draws are thinned further afterwards.
    overhead = 0 if density.is_fixed_quadratic else CONFIG.recording_cost / 2
    target = CONFIG.good_correlation if density.is_fixed_quadratic else CONFIG.resolved_correlation
    initial_bounds = [v.min_cost / v.discount + overhead for v in candidates]
    bounds = initial_bounds.copy()
    histories: list[list[Tuned]] = [[] for _ in candidates]
    while True:
        index = int(np.argmin(bounds))
        candidate, history = candidates[index], histories[index]
        is_first_fit = candidate.is_fitted and len(history) == 1
        if history and (
            history[-1].is_good(CONFIG.good_correlation if is_first_fit else target)
            or 1.3 * history[-1].cost > limit
        ):
            return history[-1]
        bounds[index] = np.inf
        if chain := _prepare_next_run(candidate, history, points):
            history.append(tuned := run_pilot(chain, compute_statistics, min_trips))
            logging.getLogger("pymc_nnbm").debug("Candidate: %s", tuned)
            bounds[index] = _bound_cost(tuned, candidate.discount, limit)
            if tuned.correlation < min_correlation and tuned.cost < 2 * limit:
                points = tuned.points
                # A first fit may have failed only because the chain was still burning in.
                for k, runs in enumerate(histories if tuned.mixes else ()):
                    if candidates[k].is_fitted and len(runs) == 1 and not runs[0].mixes:
                        bounds[k] = initial_bounds[k]
                min_correlation = tuned.correlation if tuned.mixes else 1.0
