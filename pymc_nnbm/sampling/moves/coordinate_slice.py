"""Slice sampling with shrinkage (Neal 2003), one coordinate at a time, in all rows at once.

It needs neither a gradient nor a Gaussian approximation, so it applies where those are unreliable:
at the boundary of a region of zero likelihood, at a pole on a bound, and between modes that are too
many to enumerate.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.packed import get_batch_row
from pymc_nnbm.kernels.mcmc.coordinates import (
    begin_chords,
    compute_chord,
    compute_partial_derivative,
    set_coordinate,
    temper_conditional,
)
from pymc_nnbm.kernels.mcmc.log_density import evaluate_nonquadratic, set_predictor
from pymc_nnbm.kernels.mcmc.state import COST, State, get_conditional, refresh_cache
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal

# After this many tries the interval is below the rounding error, and the value is left unchanged.
MAX_TRIES = 100
# The initial width of an interval in the log of the distance to a bound.
_LOG_WIDTH = 20.0


class _Settings(NamedTuple):
    widths: Array
    uses_log_scale: int
    coordinates: Array
    # The remaining arrays have an entry for each row, and one more.
    current_values: Array
    old: Array
    left: Array
    right: Array
    level: Array
    trial_offset: Array
    bound: Array


class CoordinateSlice(NamedTuple):
    """Slice updates of the coordinates in the non-quadratic term, with `widths` (rows, n).

    If `uses_log_scale`, the intervals are instead in the log of the distance to a bound, if finite.
    """

    widths: Array
    uses_log_scale: bool = False

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        involved = density.in_nonquadratic.reshape(density.rows, -1).any(0)
        widths, vectors = np.ascontiguousarray(self.widths), np.empty((7, density.rows + 1))
        coordinates = np.flatnonzero(involved)
        return _update_coordinates, _Settings(widths, self.uses_log_scale, coordinates, *vectors)


@internal
def _update_coordinates(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    refresh_cache(state, replica)
    begin_chords(state, replica)
    position, n, rows, beta = state.position[replica], state.n, state.rows, state.beta[replica]
    old, left, right, level, bound = move.old, move.left, move.right, move.level, move.bound
    current_values, trial_values = move.current_values, state.workspace.values
    trial_offset = move.trial_offset
    set_predictor(state, position)
    evaluate_nonquadratic(state, position, current_values)
    for i in move.coordinates:
        side = state.density.problem.lower if rng.random() < 0.5 else state.density.problem.upper
        for row in range(rows):
            bound[row] = get_batch_row(side, row)[i] if move.uses_log_scale else np.inf
            width = get_batch_row(move.widths, row)[i]
            if beta < 1:
                width = max(
                    width,
                    3 / math.sqrt(beta * 9 / width**2 + get_batch_row(state.precision, row)[i]),
                )
            width = _LOG_WIDTH if abs(bound[row]) < np.inf else width
            old[row], level[row] = position[row * n + i], -rng.standard_exponential()
            left[row] = -width * rng.random()
            right[row] = left[row] + width
        pending_count, try_count = rows, 0
        while pending_count:
            try_count += 1
            # A level of NaN marks a row whose update is complete.
            for row in range(rows):
                low, high = compute_chord(state, row, i, old[row])
                while not math.isnan(level[row]):
                    t = trial_offset[row] = left[row] + (right[row] - left[row]) * rng.random()
                    t *= try_count < MAX_TRIES
                    step = (
                        (old[row] - bound[row]) * math.expm1(t) if abs(bound[row]) < np.inf else t
                    )
                    position[row * n + i] = old[row] + step
                    left[row], right[row] = (t, right[row]) if t < 0 else (left[row], t)
                    if low <= position[row * n + i] <= high or t == 0:
                        break
            set_predictor(state, position)
            evaluate_nonquadratic(state, position, trial_values)
            for row in range(rows):
                if math.isnan(level[row]):
                    continue
                new, a = position[row * n + i], get_conditional(state, replica, row)[0][i]
                h = compute_partial_derivative(state, replica, row, i) + a * old[row]
                a, h = temper_conditional(
                    a,
                    h,
                    beta,
                    get_batch_row(state.mean, row),
                    get_batch_row(state.precision, row),
                    i,
                )
                log_ratio = (new - old[row]) * (h - a * (new + old[row]) / 2)
                log_ratio += trial_offset[row] if abs(bound[row]) < np.inf else 0.0
                # Points of zero likelihood are rejected at every temperature, even beta = 0.
                log_ratio += (
                    beta * (trial_values[row] - current_values[row])
                    if abs(current_values[row]) < np.inf
                    else np.inf
                )
                if (
                    log_ratio > level[row] and abs(trial_values[row]) < np.inf
                ) or try_count == MAX_TRIES:
                    position[row * n + i], current_values[row], level[row] = (
                        old[row],
                        trial_values[row],
                        np.nan,
                    )
                    set_coordinate(state, replica, row, i, new)
                    pending_count -= 1
            state.counts[COST] += 40 * rows
    return 1.0
