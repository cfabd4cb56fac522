"""Helpers for moves that update one coordinate of a `State` at a time."""

import numpy as np

from pymc_nnbm.kernels.linalg.inequalities import compute_step_bounds, count_inequalities, set_forms
from pymc_nnbm.kernels.linalg.packed import (
    add_matrix_row,
    get_batch_row,
    get_matrix_offset,
)
from pymc_nnbm.kernels.mcmc.state import (
    State,
    compute_weighted_field,
    get_conditional,
    get_row_position,
    is_weighted,
)
from pymc_nnbm.kernels.runtime.jit import Array, inlined, internal


@inlined
def temper_conditional(
    a: float, h: float, beta: float, mean: Array, precision: Array, i: int | np.uint64
) -> tuple[float, float]:
    """Return (a, h) of coordinate i's exp(-a x^2 / 2 + h x), at inverse temperature `beta`.

    `mean` and `precision` define the Gaussian reference.
    """
    if beta < 1:
        a, h = beta * a + (1 - beta) * precision[i], beta * h + (1 - beta) * precision[i] * mean[i]
    return a, h


@internal
def compute_partial_derivative(state: State, replica: int, row: int, i: int) -> float:
    """Return (b - Ax)[i] for one `row` of a `replica` whose cache is up to date."""
    _, b, field = get_conditional(state, replica, row)
    if not is_weighted(state):
        return field[i]
    return b[i] + compute_weighted_field(
        state.density.terms, state.weights[replica], field, row * state.n + i
    )


@internal
def begin_chords(state: State, replica: int) -> None:
    """Set `state.forms` for `compute_chord`, at the start of a coordinate-wise move."""
    for row in range(state.rows if count_inequalities(state.density.inequalities) else 0):
        set_forms(
            state.density.inequalities, get_row_position(state, replica, row), state.forms[row]
        )


@internal
def compute_chord(state: State, row: int, i: int, old: float) -> tuple[float, float]:
    """Return the interval in which coordinate `i`, currently `old`, keeps `row` in the support."""
    low, high = (
        get_batch_row(state.density.problem.lower, row)[i],
        get_batch_row(state.density.problem.upper, row)[i],
    )
    if not count_inequalities(state.density.inequalities):
        return low, high
    min_step, max_step = compute_step_bounds(state.density.inequalities, row, state.forms[row], i)
    return max(low, old + min_step), min(high, old + max_step)


@internal
def set_coordinate(state: State, replica: int, row: int, i: int, new: float) -> None:
    """Set coordinate `i` of one `row` to `new`, and update the cached fields and `state.forms`."""
    x, field = get_row_position(state, replica, row), get_conditional(state, replica, row)[2]
    add_matrix_row(
        state.density.problem.A,
        get_matrix_offset(state.density.problem, row) + i,
        x[i] - new,
        field,
    )
    if count_inequalities(state.density.inequalities):
        add_matrix_row(state.density.inequalities.columns, i, new - x[i], state.forms[row])
    x[i] = new
