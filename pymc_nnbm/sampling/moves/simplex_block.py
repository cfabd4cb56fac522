"""A joint update of the largest weights of a simplex, for correlations that pairs cannot follow.

A slice variable for each factor of the Dirichlet prior confines its weight to an interval. Given
those, the weights are a Gaussian on a polytope. Gibbs steps then follow the axes of that Gaussian,
with its variances limited by the intervals. The block and its axes depend only on the slice
variables and on the block's sum, so the update is exact.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.cholesky import factorize_cholesky, solve_lower_transposed
from pymc_nnbm.kernels.linalg.packed import clear_array, dot
from pymc_nnbm.kernels.mcmc.coordinates import compute_partial_derivative, set_coordinate
from pymc_nnbm.kernels.mcmc.state import COST, State, refresh_cache
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_int
from pymc_nnbm.kernels.special.univariate import draw_univariate
from pymc_nnbm.sampling.moves.pair_slice import MIN_WEIGHT

# A block has up to this many weights, whose intervals are at least this wide.
_MAX_BLOCK_SIZE, _MIN_WIDTH = 32, 1e-4


class _Settings(NamedTuple):
    ranges: Array
    concentrations: Array
    intervals: Array  # (2, size)
    # The remaining arrays are for the block, whose first weight has the widest interval.
    indices: Array
    values: Array
    gradient: Array
    A: Array
    factor: Array
    direction: Array
    product: Array
    row_cost: float


class SimplexBlock(NamedTuple):
    """One update of a block in each of the `simplices` of a density with one row."""

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        assert density.simplices is not None and density.rows == 1
        size = _MAX_BLOCK_SIZE
        return _update_blocks, _Settings(
            ranges=density.simplices.ranges,
            concentrations=density.simplices.concentrations,
            intervals=np.empty((2, density.size)),
            indices=np.empty(size + 1, np.int64),
            values=np.empty(size),
            gradient=np.empty(size),
            A=np.empty((size, size)),
            factor=np.empty((size, size)),
            direction=np.empty(size),
            product=np.empty(size),
            row_cost=density.estimate_pass_cost(0) / density.size,
        )


@internal
def _select_block(move: _Settings, x: Array, start: int, stop: int, rng: Rng) -> int:
    """Draw the `intervals`, write the `indices` of the widest in order, and return their count."""
    low, high, indices, count = move.intervals[0], move.intervals[1], move.indices, 0
    for i in range(start, stop):
        exponent = move.concentrations[i] - 1
        bound = x[i] * math.exp(-rng.standard_exponential() / exponent) if exponent else 0.0
        low[i], high[i] = (0.0, min(bound, 1.0)) if exponent < 0 else (bound, 1.0)
        if high[i] - low[i] >= _MIN_WIDTH:
            k = count
            while k and high[indices[k - 1]] - low[indices[k - 1]] < high[i] - low[i]:
                indices[k], k = indices[k - 1], k - 1
            indices[k], count = i, min(count + 1, _MAX_BLOCK_SIZE)
    return count


@internal
def _factorize_block(move: _Settings, state: State, replica: int, count: int) -> bool:
    """Read the block's `values`, `gradient` and `A`, and factorize the precision of all but its
    first weight, which balances the others. Return whether that precision is positive definite."""
    indices, A, row = move.indices, move.A, to_runtime_int(0)
    for k in range(count):
        move.values[k] = state.position[replica, indices[k]]
        move.gradient[k] = compute_partial_derivative(state, replica, row, indices[k])
    for k in range(count):
        set_coordinate(state, replica, row, indices[k], move.values[k] + 1)
        for m in range(k + 1):
            derivative = compute_partial_derivative(state, replica, row, indices[m])
            A[k, m] = A[m, k] = move.gradient[m] - derivative
        set_coordinate(state, replica, row, indices[k], move.values[k])
    # A weight is about uniform in its interval, or exponential with its part of the block's slack.
    precision, low, high, slack = move.product, move.intervals[0], move.intervals[1], 0.0
    for k in range(count):
        slack += move.values[k] - low[indices[k]]
    for k in range(count):
        width = high[indices[k]] - low[indices[k]]
        precision[k] = (count / slack) ** 2 if low[indices[k]] else 12 / width**2
    for k in range(1, count):
        for m in range(1, k + 1):
            move.factor[k - 1, m - 1] = A[k, m] - A[k, 0] - A[0, m] + A[0, 0] + precision[0]
        move.factor[k - 1, k - 1] += precision[k]
    return factorize_cholesky(move.factor, count - 1)


@internal
def _update_along_axis(move: _Settings, count: int, axis: int, rng: Rng) -> None:
    """Take a Gibbs step along `axis`, in which only the weights up to that index change."""
    direction, product = move.direction[: axis + 1], move.product
    clear_array(direction)
    direction[axis] = 1.0
    solve_lower_transposed(move.factor, direction[1:])
    min_step, max_step = -np.inf, np.inf
    for k in range(axis, -1, -1):
        direction[0] -= direction[k] * (k > 0)
        if direction[k]:
            first = (move.intervals[0, move.indices[k]] - move.values[k]) / direction[k]
            second = (move.intervals[1, move.indices[k]] - move.values[k]) / direction[k]
            min_step = max(min_step, min(first, second))
            max_step = min(max_step, max(first, second))
    if min_step < max_step:
        for k in range(count):
            product[k] = dot(direction, move.A[k])
        curvature, slope = dot(direction, product), dot(direction, move.gradient)
        step = draw_univariate(curvature, slope, min_step, max_step, rng)
        for k in range(count):
            move.gradient[k] -= step * product[k]
            move.values[k] += step * direction[k] if k <= axis else 0.0


@internal
def _update_blocks(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    refresh_cache(state, replica)
    for simplex in range(len(move.ranges)):
        start, stop = move.ranges[simplex, 0], move.ranges[simplex, 1]
        count = _select_block(move, state.position[replica], start, stop, rng)
        if count > 1 and _factorize_block(move, state, replica, count):
            for axis in range(1, count):
                _update_along_axis(move, count, axis, rng)
            for k in range(count):
                value = max(move.values[k], MIN_WEIGHT)
                set_coordinate(state, replica, to_runtime_int(0), move.indices[k], value)
        per_weight = 80 + 3 * move.row_cost + count * (10 + 0.2 * count)
        state.counts[COST] += 30 * (stop - start) + count * per_weight
    return 1.0
