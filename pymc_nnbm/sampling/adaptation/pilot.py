"""Pilot runs, which measure the cost that a schedule needs for one independent draw."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import COST, DIVERGENCES, ROUND_TRIPS
from pymc_nnbm.kernels.mcmc.transition import Trace
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.modes.mixture import ModeMixture
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.mixing import (
    estimate_batch_correlation,
    estimate_max_correlation,
)
from pymc_nnbm.sampling.chain import Chain
from pymc_nnbm.sampling.moves.sweep import Sweep
from pymc_nnbm.sampling.moves.tempering import Tempering

# Maps points (count, len(position)) to further series (count, k) whose mixing is judged.
Statistics = Callable[[Array], Array]


class Tuned(NamedTuple):
    """A chain after a pilot run: its `points`, their largest lag-1 `correlation`, and mean `cost`.

    `trips` is the round trips for each draw and row, or inf without tempering. `divergences` is
    their number for each draw. `mode_locations` are in modes that differ in a hyperparameter.
    """

    chain: Chain
    correlation: float
    cost: float
    points: Array
    trips: float = np.inf
    divergences: float = 0.0
    mixture: ModeMixture | None = None
    mode_locations: Array | None = None

    def __str__(self) -> str:
        moves = (f"{rate:.2g} {type(move).__name__}" for move, rate in self.chain.schedule.steps)
        return (
            f"{self.chain.schedule.rounds} x ({' + '.join(moves)}), lag-1 autocorrelation "
            f"{self.correlation:.2f}, cost {self.effective_cost:.3g} for each independent draw"
        )

    @property
    def effective_cost(self) -> float:
        """The cost for each independent draw, with a penalty for divergences."""
        shortfall = CONFIG.min_round_trips / (self.trips + 1e-6)
        penalty = 1 + self.divergences / self.chain.schedule.rounds / CONFIG.divergence_rate
        return self.cost * max((1 + self.correlation) / (1 - self.correlation), shortfall) * penalty

    def is_good(self, correlation: float = CONFIG.good_correlation) -> bool:
        """Return whether the draws have at most this `correlation`, and enough round trips."""
        return self.correlation <= correlation and self.trips >= 0.7 * CONFIG.min_round_trips

    @property
    def mixes(self) -> bool:
        has_trips = self.trips >= CONFIG.min_round_trips / 4
        return self.correlation < CONFIG.max_correlation and has_trips


def get_cost_limit(density: Density) -> float:
    """Return the largest cost that one draw may have."""
    return max(CONFIG.max_draw_cost, 600 * Sweep().estimate_cost(density))


def _estimate_correlation(density: Density, trace: Trace, extra: Array, is_tempered: bool) -> float:
    """Return the largest lag-1 autocorrelation among the coordinates and the columns of `extra`.

    Their ranks stand for the bulk ESS, and the ranks' distances from the median for the tail ESS.
    """
    series, theta = trace.points[:, : density.dimension], density.get_hyperparameters(trace.points)
    if (watched := density.support.monitored_forms) is not None:
        extra = np.c_[extra, series[:, : density.n] @ watched.T]
    # A series that cannot change, like the energy of a flat prior, says nothing about mixing.
    series = np.c_[extra[:, np.ptp(extra, axis=0) > 0], series]
    if density.factors and not is_tempered:
        # Factors can drift along ridges that change nothing, so the fit to the data is judged.
        series = np.c_[trace.log_density, theta]
    ranks = series.T.copy().argsort().argsort().T - (len(series) - 1) / 2
    # Among many coordinates of x, a slow hyperparameter would pass for noise.
    groups = ranks, np.abs(ranks), ranks[:, -theta.shape[1] :]
    slowest = max(map(estimate_max_correlation, groups))
    return max(slowest, estimate_batch_correlation(series)) if is_tempered else slowest


def run_pilot(chain: Chain, compute_statistics: Statistics | None, min_trips: float) -> Tuned:
    """Run `chain` and measure its mixing. With tempering, wait for `min_trips` round trips."""
    density, limit = chain.density, get_cost_limit(chain.density)
    trace = chain.sample_trace(4, 4 * limit)
    if (cost := trace.counts[:, COST].mean()) > 2 * limit:
        return Tuned(chain, 0.99, cost, trace.points)
    # A model's choice is the noisiest, and its other overheads hide a longer run.
    min_count, factor = CONFIG.pilot_draws, 1 if density.is_fixed_quadratic else 2
    count = np.clip(CONFIG.pilot_cost * factor**2 / 4 / cost, factor * min_count, 4 * min_count)
    trace = chain.sample_trace(int(np.clip(10 * CONFIG.pilot_cost / cost, min_count / 2, count)))
    is_tempered = chain.schedule.find_move(Tempering) is not None
    # A short run can sit in one mode and look perfect, so it waits for round trips.
    max_count = min(max(min_trips, 3) / CONFIG.min_round_trips, 50 * CONFIG.pilot_cost / cost)
    required_count = min(4 * min_count, max_count / 3) * (min_trips > 0)
    while len(trace.points) < max_count * is_tempered and (
        len(trace.points) < required_count
        or trace.counts[:, ROUND_TRIPS].sum() < max(min_trips, 1) * density.rows
    ):
        more = chain.sample_trace(len(trace.points) // 4)
        trace = Trace(*map(np.concatenate, zip(trace, more, strict=True)))
    counts = trace.counts.mean(0)
    extra = compute_statistics(trace.points) if compute_statistics else trace.points[:, :0]
    correlation = _estimate_correlation(density, trace, extra, is_tempered)
    # Slow components show only over several rounds, which are as good as free up to this growth.
    growth = 0 if density.is_fixed_quadratic else int(CONFIG.recording_cost / 2 / counts[COST])
    if growth > 1 and correlation > CONFIG.good_correlation:
        schedule = chain.schedule._replace(rounds=growth * chain.schedule.rounds)
        return run_pilot(chain.copy_with_schedule(schedule), compute_statistics, min_trips)
    return Tuned(
        chain=chain,
        correlation=correlation,
        cost=counts[COST],
        points=trace.points,
        trips=counts[ROUND_TRIPS] / density.rows if is_tempered else np.inf,
        divergences=counts[DIVERGENCES],
    )
