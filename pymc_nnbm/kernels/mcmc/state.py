"""A chain's state in the form that moves use, and its cached products with A.

A position is (x, theta, conditioning variables). x has `rows` rows of n coordinates inside the
support, theta holds unbounded hyperparameters, and the conditioning variables are constant. The log
density is

    sum_p weight_p(theta) sum_p(x) + offset(theta) + nonquadratic(Kx + c, theta),

where each quadratic term sum_p is a fixed function. A fixed quadratic target has one such term,
with a weight of 1. Replica r of a tempering ladder has this density to the power beta[r], times a
factorized Gaussian reference to the power 1 - beta[r].
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_nnbm.kernels.linalg.inequalities import PackedInequalities
from pymc_nnbm.kernels.linalg.packed import (
    PackedQuadratic,
    RunLengthCSR,
    add_matrix_row,
    clear_array,
    copy_array,
    dot_matrix_row,
    get_batch_row,
    get_matrix_offset,
    set_field,
)
from pymc_nnbm.kernels.runtime.jit import Array, inlined, internal
from pymc_nnbm.kernels.runtime.pointers import call_by_address

# Indices into `State.counts`. The cost is in nominal nanoseconds, never read from a clock, so that
# the seed determines every decision that depends on it.
COST, REFLECTIONS, ROUND_TRIPS, UNRESOLVED, DIVERGENCES = COUNTERS = range(5)
# Flags in `State.stale`: what has changed since a replica's fields and weights were computed.
X_CHANGED, HYPERPARAMETERS_CHANGED = 1, 2


class GraphCall(NamedTuple):
    """A model's compiled graph, called through the `addresses` of its code and its data.

    It reads `arguments` (its inputs, then the position after x) and writes `results` (its outputs,
    then its gradient). `results` is empty if the model has no such graph. After the graph has
    raised, `failure` holds 1, followed by the arguments of the failed call.
    """

    addresses: Array
    keepalive: int  # An `Address` that keeps the code and the data alive.
    arguments: Array
    results: Array
    failure: Array
    cost: float


class QuadraticTerms(NamedTuple):
    """A weighted sum of quadratic terms. It is absent if `constant` is empty.

    Each term has a field for each coordinate that it involves, and the columns of the packed A
    index all of those fields. Field s belongs to term `term_index[s]` at `coordinate[s]`, where
    that term's diagonal is `term_diagonal[s]`. Coordinate i has the fields
    `fields[first[i]:first[i + 1]]`. b is `linear` @ weights.
    """

    first: Array
    fields: Array
    term_index: Array
    coordinate: Array
    term_diagonal: Array
    linear: RunLengthCSR
    constant: Array


class PackedDensity(NamedTuple):
    """The data of a density. Kernels only read them."""

    problem: PackedQuadratic
    inequalities: PackedInequalities
    terms: QuadraticTerms
    K: RunLengthCSR  # Transposed: one matrix row per coordinate.
    c: Array
    entry_row: Array  # The row of each entry of the non-quadratic term, or `rows` for none.
    is_smooth: int
    product_cost: float


class Workspace(NamedTuple):
    """The inputs and results of the latest evaluation of a density. Any move may overwrite them."""

    # (sums, theta) -> (offset, weights), and the gradient in theta
    scales: GraphCall
    # position -> the log density less the non-quadratic term, and its gradient
    unexpanded: GraphCall
    # (Kx + c, theta) -> entries, and the gradient in both
    nonquadratic: GraphCall
    values: Array  # The log density of each row, then that of the terms in no row.
    gradient: Array
    magnitudes: Array  # For each quadratic term, the magnitude of the summands of its sum.
    nonquadratic_values: Array
    field: Array
    base_values: Array  # `values` at the center of finite differences.
    differences: Array
    mode_offsets: Array  # The offsets from a mode's center, in the order of its proposal.


class State(NamedTuple):
    """The positions of a chain's replicas on `density`, and their caches.

    `refresh_cache` updates the cached arrays of a replica according to its flags in `stale`.
    """

    rows: int
    n: int
    hyperparameter_count: int
    density: PackedDensity
    workspace: Workspace
    position: Array
    field: Array
    weights: Array
    b: Array  # (replicas * rows, n) if `is_weighted`, as is `diagonal`.
    diagonal: Array
    forms: Array  # F x for each row, from `begin_chords` to the end of the move.
    stale: Array
    beta: Array
    mean: Array
    precision: Array
    counts: Array


@inlined
def is_weighted(state: State) -> bool:
    """Return whether A and b are weighted sums of quadratic terms."""
    return state.density.terms.constant.size > 0


@inlined
def is_quadratic(state: State) -> bool:
    """Return whether there is no non-quadratic term, so that the density is quadratic in x."""
    return state.workspace.nonquadratic.results.size == 0


@inlined
def get_row_position(state: State, replica: int, row: int) -> Array:
    """Return a view of the n coordinates of x in one `row` of a `replica`."""
    return state.position[replica, row * state.n : (row + 1) * state.n]


@inlined
def get_bounds(state: State, row: int) -> tuple[Array, Array]:
    """Return the lower and the upper bounds of one `row`."""
    problem = state.density.problem
    return get_batch_row(problem.lower, row), get_batch_row(problem.upper, row)


@inlined
def get_conditional(state: State, replica: int, row: int) -> tuple[Array, Array, Array]:
    """Return the diagonal and b of one `row`, and the fields that its matrix rows of A update."""
    weighted = is_weighted(state)
    index, start = (replica * state.rows + row, 0) if weighted else (row, row * state.n)
    return (
        get_batch_row(state.diagonal, index),
        get_batch_row(state.b, index),
        state.field[replica, start:],
    )


@inlined
def compute_weighted_field(
    terms: QuadraticTerms, weights: Array, field: Array, matrix_row: int
) -> float:
    """Return -(Ax)[matrix_row], as the weighted sum of the fields of the quadratic terms."""
    total, i, fields, term_index = 0.0, np.uint64(matrix_row), terms.fields, terms.term_index
    for k in range(terms.first[i], terms.first[i + np.uint64(1)]):
        total += weights[term_index[fields[k]]] * field[fields[k]]
    return total


@internal
def evaluate_graph(state: State, graph: GraphCall, position: Array) -> None:
    """Evaluate `graph` at `position`. The caller must have written the graph's leading inputs.

    After the graph has raised, its results stay NaN.
    """
    size, arguments, failure = state.rows * state.n, graph.arguments, graph.failure
    copy_array(position[size:], arguments[arguments.size - (position.size - size) :])
    state.counts[COST] += graph.cost
    if not failure[0] and math.isnan(call_by_address(graph.addresses[0], graph.addresses[1])):
        failure[0] = 1
        copy_array(arguments, failure[1:])
        for k in range(graph.results.size):
            graph.results[k] = np.nan


@internal
def set_fields(state: State, position: Array, field: Array) -> None:
    """Write the fields at `position`: b - Ax, or -A_p x for each term p of a weighted sum."""
    n, problem = state.n, state.density.problem
    state.counts[COST] += state.density.product_cost
    if is_weighted(state):
        A = problem.A
        clear_array(field)
        for i in range(state.rows * n):
            add_matrix_row(A, i, -position[i], field)
    else:
        for row in range(state.rows):
            set_field(problem, row, position[row * n :], field[row * n :])


@internal
def refresh_cache(state: State, replica: int) -> None:
    """Recompute the stale fields, weights, diagonal and b of `replica`."""
    position, stale, terms = state.position[replica], state.stale[replica], state.density.terms
    if stale & X_CHANGED:
        set_fields(state, position, state.field[replica])
    if stale & HYPERPARAMETERS_CHANGED and is_weighted(state):
        evaluate_graph(state, state.workspace.scales, position)
        weights, linear = state.weights[replica], terms.linear
        first, fields, term_index, term_diagonal = (
            terms.first,
            terms.fields,
            terms.term_index,
            terms.term_diagonal,
        )
        copy_array(state.workspace.scales.results[1 : 1 + weights.size], weights)
        for row in range(state.rows):
            diagonal, b, _ = get_conditional(state, replica, row)
            for i in range(state.n):
                matrix_row, total = row * state.n + i, 0.0
                for k in range(first[matrix_row], first[matrix_row + 1]):
                    total += weights[term_index[fields[k]]] * term_diagonal[fields[k]]
                diagonal[i], b[i] = total, dot_matrix_row(linear, matrix_row, weights)
        state.counts[COST] += 2 * term_diagonal.size + 3 * linear.column.size
    state.stale[replica] = 0


@internal
def multiply_matrix_vector(state: State, replica: int, row: int, v: Array, out: Array) -> None:
    """Write Av to `out`, for one `row` of a `replica`."""
    A, matrix_offset, n = (
        state.density.problem.A,
        get_matrix_offset(state.density.problem, row),
        state.n,
    )
    if not is_weighted(state):
        for i in range(n):
            out[i] = dot_matrix_row(A, matrix_offset + i, v)
        return
    terms, field, weights = state.density.terms, state.workspace.field, state.weights[replica]
    for k in range(terms.first[matrix_offset], terms.first[matrix_offset + n]):
        field[terms.fields[k]] = 0.0
    for i in range(n):
        add_matrix_row(A, matrix_offset + i, v[i], field)
    for i in range(n):
        out[i] = compute_weighted_field(terms, weights, field, matrix_offset + i)
