"""The linear inequalities of a support, other than the bounds of its box."""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.kernels.linalg.packed import RunLengthCSR, dot_matrix_row, get_batch_row
from pymc_nnbm.kernels.runtime.jit import Array, inlined, internal


class PackedInequalities(NamedTuple):
    """lower <= F x <= upper in every row. Bounds are (rows, m) or (1, m), and a box has m = 0."""

    F: RunLengthCSR
    columns: RunLengthCSR  # F transposed: one matrix row per coordinate.
    lower: Array
    upper: Array


@inlined
def count_inequalities(inequalities: PackedInequalities) -> int:
    return inequalities.lower.shape[1]


@internal
def set_forms(inequalities: PackedInequalities, x: Array, forms: Array) -> None:
    """Write the linear forms F x to `forms`."""
    F = inequalities.F
    for j in range(count_inequalities(inequalities)):
        forms[j] = dot_matrix_row(F, j, x)


@internal
def is_inside(inequalities: PackedInequalities, row: int, x: Array) -> bool:
    """Return whether `x` satisfies the inequalities of batch row `row`."""
    F, lower, upper, inside = (
        inequalities.F,
        get_batch_row(inequalities.lower, row),
        get_batch_row(inequalities.upper, row),
        True,
    )
    for j in range(lower.size):
        inside &= lower[j] <= dot_matrix_row(F, j, x) <= upper[j]
    return inside


@inlined
def narrow_interval(
    low: float, high: float, value: float, rate: float, lower: float, upper: float
) -> tuple[float, float]:
    """Return the interval of t in [low, high] with lower <= value + t rate <= upper.

    Rounding error in `value` never excludes t = 0.
    """
    if rate == 0:
        return low, high
    lower_step, upper_step = min(lower - value, 0.0) / rate, max(upper - value, 0.0) / rate
    return max(low, min(lower_step, upper_step)), min(high, max(lower_step, upper_step))


@internal
def compute_step_bounds(
    inequalities: PackedInequalities, row: int, forms: Array, coordinate: int
) -> tuple[float, float]:
    """Return the minimum and maximum feasible step of `coordinate`, where F x = `forms`."""
    lower, upper, columns = (
        get_batch_row(inequalities.lower, row),
        get_batch_row(inequalities.upper, row),
        inequalities.columns,
    )
    i, low, high = np.uint64(coordinate), -np.inf, np.inf
    for r in range(columns.first[i], columns.first[i + np.uint64(1)]):
        first_inequality, offset = columns.column[r], columns.offset[r]
        for k in range(np.uint64(columns.offset[r + np.uint64(1)] - offset)):
            j = first_inequality + k
            low, high = narrow_interval(
                low, high, forms[j], columns.values[offset + k], lower[j], upper[j]
            )
    return low, high
