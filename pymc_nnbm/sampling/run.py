"""Runs several chains on a fixed quadratic target, in threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.freezing import freeze_schedule
from pymc_nnbm.sampling.adaptation.mixing import chains_disagree
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.chain import COST_PER_CALL, Chain
from pymc_nnbm.sampling.stats import STATS, Columns, compute_trace_stats


class SamplingResult(NamedTuple):
    """`draws` (chains, draws, n), each of `STATS` as (chains, draws), and whether chains mix."""

    draws: Array
    stats: Columns
    mixes: bool = True


def _run_in_threads(task: Callable[[int, Event], None], count: int) -> None:
    """Call `task(index, stop)` for `count` indices in a thread pool. An exception sets `stop`."""
    stop = Event()
    with ThreadPoolExecutor(min(count, os.cpu_count() or 1)) as pool:
        try:
            pending = {pool.submit(task, index, stop) for index in range(count)}
            while pending:
                # On some platforms, Ctrl-C does not interrupt a wait without a timeout.
                finished, pending = wait(pending, timeout=0.1)
                for future in finished:
                    future.result()
        finally:
            stop.set()


def _select_starts(tuned: Tuned, count: int) -> Array:
    """Return `count` starts: the known modes in rotation, or else the final position of tuning."""
    if tuned.mixture is None:
        return np.tile(tuned.chain.position, (count, 1))
    mass_fractions = tuned.mixture.mass_fractions[0]
    modes = np.argsort(-mass_fractions)[: np.count_nonzero(mass_fractions > 1e-3)]
    return tuned.mixture.components.center[0, np.resize(modes, count)]


def run_chains(
    target: Target,
    moves: str,
    draws: int,
    burn_in_draws: int,
    rngs: list[Rng],
    starts: Array | None = None,
    progress: Callable[[int], None] | None = None,
) -> SamplingResult:
    """Tune with `rngs[0]`, and run one chain on `target` with each of the other generators.

    Each chain discards `burn_in_draws` draws and records `draws`. `progress` is called with the
    size of each batch. If it is passed, the run is interactive, and Ctrl-C returns the completed
    draws.
    """
    (pilot_rng, *rngs), (centered, origin, _) = rngs, target.shift_to_corner()
    out, draw_counts = np.empty((len(rngs), draws, target.n)), [0] * len(rngs)
    stats: Columns = {name: np.empty((len(rngs), draws), dtype) for name, dtype in STATS.items()}

    def run_chain(index: int, stop: Event) -> None:
        chain = Chain(tuned.chain.density, frozen.schedule, initial_positions[index], rngs[index])
        batch_size, draw_index = int(np.clip(COST_PER_CALL / frozen.cost, 1, 4096)), -burn_in_draws
        while draw_index < draws and not stop.is_set():
            size = min(batch_size, -draw_index if draw_index < 0 else draws - draw_index)
            trace = chain.sample_trace(size)
            if draw_index >= 0:
                out[index, draw_index : draw_index + size] = trace.points
                for name, values in compute_trace_stats(chain, tuned.mixture, trace).items():
                    stats[name][index, draw_index : draw_index + size] = values
                draw_counts[index] = draw_index + size
            draw_index += size
            if progress is not None:
                progress(size)

    with limit_blas_threads():
        frozen = freeze_schedule(tuned := tune_chain(centered, moves, pilot_rng))
        initial_positions = _select_starts(tuned, len(rngs)) if starts is None else starts - origin
        try:
            _run_in_threads(run_chain, len(rngs))
        except KeyboardInterrupt:
            if progress is None or not any(draw_counts):
                raise
    if min(draw_counts) < draws:
        # As PyMC does, keep the chains and the common length that give the most draws.
        lengths = np.array(draw_counts)
        length = max(draw_counts, key=lambda size: size * np.count_nonzero(lengths >= size))
        is_kept = lengths >= length
        out, stats = out[is_kept, :length], {name: v[is_kept, :length] for name, v in stats.items()}
    if origin.any():
        out = target.support.project_point(out + origin)
        stats["slice_energy"] += target.compute_energy(origin)
    return SamplingResult(
        out, stats, tuned.mixes and (tuned.trips == np.inf or not chains_disagree(out))
    )
