"""Proposals from a mixture with one component for each known mode."""

import math
from typing import NamedTuple

import numpy as np

from pymc_nnbm.kernels.linalg.packed import dot, get_batch_row
from pymc_nnbm.kernels.mcmc.log_density import evaluate_log_density
from pymc_nnbm.kernels.mcmc.state import COST, State, get_bounds
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, kernel, to_runtime_bool
from pymc_nnbm.kernels.special.univariate import compute_moments, draw_univariate


class MixtureComponents(NamedTuple):
    """For each row and mode, a sequence of conditional truncated normals for y = x - center.

    Coordinate `order[k]` has precision `precision[k]` and linear term `linear[k] - coupling[k, :k]
    @ y[:k]`. A mode's Voronoi cell is the set of points nearest to its center, in units of 1 /
    `metric`. Modes of weight 0 are padding.
    """

    weight: Array
    center: Array
    metric: Array
    order: Array
    precision: Array
    linear: Array
    coupling: Array


@internal
def _find_nearest_mode(components: MixtureComponents, row: int, x: Array) -> int:
    """Return the index of the mode whose Voronoi cell contains `x`."""
    weight, center = get_batch_row(components.weight, row), get_batch_row(components.center, row)
    metric, min_distance, nearest_mode = get_batch_row(components.metric, row), np.inf, 0
    for mode in range(weight.size):
        if weight[mode] > 0:
            distance = 0.0
            for i in range(x.size):
                distance += ((x[i] - center[mode, i]) * metric[i]) ** 2
            if distance < min_distance:
                min_distance, nearest_mode = distance, mode
    return nearest_mode


@kernel
def assign_modes(components: MixtureComponents, points: Array, mode_indices: Array) -> None:
    """Write the mode nearest to `points` (count, rows, width) to `mode_indices` (count, rows)."""
    for k in range(mode_indices.shape[0]):
        for row in range(mode_indices.shape[1]):
            mode_indices[k, row] = _find_nearest_mode(components, row, points[k, row])


@internal
def _evaluate_log_proposal(
    components: MixtureComponents,
    state: State,
    row: int,
    mode: int,
    x: Array,
    should_draw: bool,
    rng: Rng,
) -> float:
    """Return the log weight plus log density of component `mode` at `x`.

    If `should_draw`, `x` is first overwritten with a draw from that component.
    """
    lower, upper = get_bounds(state, row)
    coupling, order = (
        get_batch_row(components.coupling, row)[mode],
        get_batch_row(components.order, row)[mode],
    )
    center, linear = (
        get_batch_row(components.center, row)[mode],
        get_batch_row(components.linear, row)[mode],
    )
    precision, y = get_batch_row(components.precision, row)[mode], state.workspace.mode_offsets
    total = math.log(get_batch_row(components.weight, row)[mode])
    for k in range(x.size):
        i, a, h = order[k], precision[k], linear[k]
        if coupling.size:
            h -= dot(y[:k], coupling[k])
        low, high = lower[i] - center[i], upper[i] - center[i]
        if should_draw:
            x[i] = min(max(center[i] + draw_univariate(a, h, low, high, rng), lower[i]), upper[i])
        y[k] = x[i] - center[i]
        total += y[k] * (h - a * y[k] / 2) - compute_moments(a, h, low, high)[0]
    return total


@internal
def compute_log_ratios(
    components: MixtureComponents,
    state: State,
    position: Array,
    mode_indices: Array,
    should_draw: bool,
    out: Array,
    rng: Rng,
) -> None:
    """Write each row's log(density / proposal) at `position` to `out`.

    If `should_draw`, `position` is first drawn from the components `mode_indices`, and a draw
    outside its mode's Voronoi cell gets -inf.
    """
    width = components.center.shape[2]
    for row in range(state.rows):
        x = position[row * width : (row + 1) * width]
        mode = int(mode_indices[row]) if should_draw else _find_nearest_mode(components, row, x)
        out[row] = -np.inf
        if get_batch_row(components.weight, row)[mode] > 0:
            log_proposal = _evaluate_log_proposal(components, state, row, mode, x, should_draw, rng)
            if not should_draw or _find_nearest_mode(components, row, x) == mode:
                out[row] = -log_proposal
    evaluate_log_density(state, position, to_runtime_bool(False))
    for row in range(state.rows):
        out[row] += state.workspace.values[row]
    row_cost = width * (55 + 0.1 * width + 0.2 * components.weight.shape[1])
    state.counts[COST] += state.rows * row_cost


@kernel
def compute_batch_log_ratios(
    components: MixtureComponents,
    state: State,
    points: Array,
    mode_indices: Array,
    out: Array,
    rng: Rng,
) -> None:
    """Write `compute_log_ratios` at each of `points` to `out` (count, rows).

    Unless `mode_indices` is empty, `points` are first overwritten with draws from those modes.
    """
    for k in range(len(points)):
        point_modes = mode_indices[k] if mode_indices.size else out[k]
        compute_log_ratios(
            components, state, points[k], point_modes, mode_indices.size > 0, out[k], rng
        )
