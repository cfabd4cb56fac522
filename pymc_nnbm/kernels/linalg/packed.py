"""The kernels' representation of a quadratic form, for dense, banded and sparse matrices alike.

Throughout the kernels, `row` indexes a batch of independent problems, and `matrix_row` a matrix.
The field is the local field b - Ax of a Boltzmann machine.
"""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, inlined, internal


class RunLengthCSR(NamedTuple):
    """A matrix stored as runs of adjacent columns, so that inner loops vectorize.

    Matrix row i has the runs `first[i]` to `first[i + 1]`. Run r starts at `column[r]`, and holds
    `values[offset[r]:offset[r + 1]]`. Indices are unsigned, to avoid numba's wraparound check.
    """

    first: Array
    column: Array
    offset: Array
    values: Array


class PackedQuadratic(NamedTuple):
    """A batch of independent problems of size n. Arrays are (rows, n), or (1, n) to broadcast.

    `A` has n matrix rows if it is shared by the batch, and otherwise n for each problem, stacked.
    """

    A: RunLengthCSR
    diagonal: Array
    b: Array
    lower: Array
    upper: Array


@inlined
def get_batch_row(array: Array, row: int) -> Array:
    """Return `array[row]`, broadcasting a leading axis of length 1."""
    return array[row if array.shape[0] > 1 else 0]


@inlined
def get_matrix_offset(problem: PackedQuadratic, row: int) -> int:
    """Return the index of the first matrix row of `problem.A` that belongs to batch row `row`."""
    n = problem.b.shape[1]
    return row * n if problem.A.first.size > n + 1 else 0


@inlined
def add_matrix_row(A: RunLengthCSR, matrix_row: int, factor: float, out: Array) -> None:
    """Add factor * A[matrix_row] to `out`."""
    i = np.uint64(matrix_row)
    for r in range(A.first[i], A.first[i + np.uint64(1)]):
        column, offset = A.column[r], A.offset[r]
        for k in range(np.uint64(A.offset[r + np.uint64(1)] - offset)):
            out[column + k] += factor * A.values[offset + k]


@inlined
def dot_matrix_row(A: RunLengthCSR, matrix_row: int, x: Array) -> float:
    """Return A[matrix_row] @ x."""
    i, total = np.uint64(matrix_row), 0.0
    for r in range(A.first[i], A.first[i + np.uint64(1)]):
        column, offset = A.column[r], A.offset[r]
        for k in range(np.uint64(A.offset[r + np.uint64(1)] - offset)):
            total += A.values[offset + k] * x[column + k]
    return total


@internal
def dot(u: Array, v: Array) -> float:
    total = 0.0
    for i in range(u.size):
        total += u[i] * v[i]
    return total


@internal
def copy_array(source: Array, destination: Array) -> None:
    """Copy `source` to the start of `destination`. Slice assignment takes seconds to compile."""
    for i in range(source.size):
        destination[i] = source[i]


@internal
def is_different(first: Array, second: Array) -> bool:
    """Return whether any element of `first` differs from the same element of `second`."""
    found = False
    for i in range(first.size):
        found |= first[i] != second[i]
    return found


@internal
def clear_array(values: Array) -> None:
    """Set every element of `values` to zero."""
    for i in range(values.size):
        values[i] = 0.0


@internal
def set_field(problem: PackedQuadratic, row: int, x: Array, field: Array) -> None:
    """Write b - Ax, the gradient of the log density of batch row `row`, to `field`."""
    A, matrix_offset, b = problem.A, get_matrix_offset(problem, row), get_batch_row(problem.b, row)
    for i in range(b.size):
        field[i] = b[i] - dot_matrix_row(A, matrix_offset + i, x)
