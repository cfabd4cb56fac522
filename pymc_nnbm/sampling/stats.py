"""The sample statistics that are recorded with each draw."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import DIVERGENCES, REFLECTIONS, ROUND_TRIPS
from pymc_nnbm.kernels.mcmc.transition import Trace
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.modes.mixture import ModeMixture
from pymc_nnbm.sampling.chain import Chain
from pymc_nnbm.sampling.moves.tempering import Tempering

Columns = dict[str, Array]

# Keeps the sum of many importance ratios finite.
_MAX_LOG_RATIO = 600

STATS = {
    "slice_energy": np.float64,
    "reflections": np.int64,
    "diverging": np.bool_,
    "rungs": np.int64,
    "round_trips": np.int64,
    "mode": np.int64,
    "mode_weight": np.float64,
    "mode_weight_stderr": np.float64,
    "mode_row": np.int64,
}


def _build_mode_columns(mode: Array, weight: ArrayLike, stderr: ArrayLike, row: int) -> Columns:
    return {
        "mode": mode,
        "mode_weight": np.full(len(mode), weight),
        "mode_weight_stderr": np.full(len(mode), stderr),
        "mode_row": np.full(len(mode), row),
    }


def build_unknown_mode_stats(count: int) -> Columns:
    """Return mode statistics that mark `count` draws as unlabeled.

    They apply if the modes depend on other variables, or are too many to enumerate.
    """
    return _build_mode_columns(np.full(count, -1), np.nan, np.nan, -1)


def compute_mode_stats(
    mixture: ModeMixture | None, points: Array, density: Density | None = None
) -> Columns:
    """Return the mode of each of the positions `points`, and that mode's estimated mass fraction.

    With several rows, only the most evenly split one is reported, and `mode_row` is its index. With
    one row it is -1. A `mixture` requires the `density` that it was fitted to.
    """
    if mixture is None:
        return _build_mode_columns(np.zeros(len(points), dtype=np.int64), 1.0, 0.0, -1)
    if mixture.report is None or density is None or density.has_external_updates:
        return build_unknown_mode_stats(len(points))
    report, rows, width = mixture.report, len(mixture.log_mass), mixture.width
    row = report.row
    cells = mixture.assign_cells(points[:, : rows * width].reshape(len(points), -1, width))[:, row]
    # Importance draws underestimate the variance from mass that their proposal misses. Draws from
    # the density include it: the variance is mass * (their mean ratio - mass) / draw_count.
    ratio = mixture.compute_log_ratios(
        LogDensityEvaluator(density, points[0]), points, None, np.random.default_rng(0)
    )
    ratio = np.exp(np.minimum(ratio[:, row] - report.log_total, _MAX_LOG_RATIO))
    weight, ratio = report.weight[cells], ratio * mixture.components.weight[row, cells]
    variance = np.fmax(report.variance[cells], weight * (ratio - weight) / report.draw_count)
    return _build_mode_columns(cells, weight, np.sqrt(variance), row if rows > 1 else -1)


def compute_trace_stats(chain: Chain, mixture: ModeMixture | None, trace: Trace) -> Columns:
    """Return each of `STATS` for the draws in `trace`. `mixture` labels their modes."""
    density, tempering, energy = (
        chain.density,
        chain.schedule.find_move(Tempering),
        -trace.log_density,
    )
    if np.isnan(energy).any():
        energy = (
            density.build_conditional(chain.position)
            .compute_energy(density.get_x(trace.points))
            .sum(1)
        )
    return {
        "slice_energy": energy,
        "reflections": trace.counts[:, REFLECTIONS].astype(np.int64),
        "diverging": trace.counts[:, DIVERGENCES] > 0,
        "rungs": np.full(len(energy), 0 if tempering is None else len(tempering.replicas)),
        "round_trips": trace.counts[:, ROUND_TRIPS].astype(np.int64),
        **compute_mode_stats(mixture, trace.points, density),
    }
