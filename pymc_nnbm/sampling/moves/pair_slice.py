"""Slice updates that move mass between two weights of a simplex, under a Dirichlet prior.

With a concentration below 1, a weight ranges over dozens of orders of magnitude. So every weight is
a coordinate of x, where one that followed from their sum would keep no digits. Each weight i is
paired with a weight j that is drawn in proportion to its value, since two tiny weights have no mass
to exchange. The probability of that choice is a factor of the density that is sliced.
"""

import math
from typing import Any, NamedTuple

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.coordinates import compute_partial_derivative, set_coordinate
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    State,
    get_conditional,
    get_row_position,
    refresh_cache,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_int
from pymc_nnbm.sampling.moves.coordinate_slice import MAX_TRIES

# A smaller weight is stored as this, so that its log is finite.
MIN_WEIGHT = 1e-300


class _Settings(NamedTuple):
    ranges: Array
    concentrations: Array
    cost: float


class PairSlice(NamedTuple):
    """One update of each weight in the `simplices` of a density with one row."""

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        assert density.simplices is not None and density.rows == 1
        ranges, concentrations = density.simplices
        lengths = ranges[:, 1] - ranges[:, 0]
        cost = 3 * density.estimate_pass_cost(0) + float(lengths @ (350 + lengths))
        return _update_pairs, _Settings(ranges, concentrations, cost)


@internal
def _draw_partner(x: Array, start: int, stop: int, i: int, rng: Rng) -> tuple[int, float]:
    """Return j != i with a probability proportional to x[j], and the sum of the other weights."""
    total = 0.0
    for k in range(start, stop):
        total += x[k] * (k != i)
    remaining, j = total * rng.random(), i
    for k in range(start, stop):
        if k != i and (remaining > 0 or j == i):
            remaining, j = remaining - x[k], k
    total = 0.0
    for k in range(start, stop):
        total += x[k] * ((k != i) & (k != j))
    return j, total


@internal
def _split_mass(
    angle: float, mass: float, rest: float, first: float, second: float
) -> tuple[float, float, float]:
    """Return the two weights at `angle`, and the log density of `angle` without the quadratic term.

    `first` and `second` are their concentrations. An `angle` below 1 makes the first weight the
    smaller, and one from 1 to 2 the second. A power of the smaller weight is uniform in `angle`.
    """
    is_first = angle < 1
    power = min(first if is_first else second, 1.0)
    log_uniform = math.log(max(angle if is_first else 2 - angle, MIN_WEIGHT))
    log_small = math.log(mass / 2) + log_uniform / power
    small = max(math.exp(log_small), MIN_WEIGHT)
    large = max(mass - small, MIN_WEIGHT)
    log_large = math.log(large)
    log_first, log_second = (log_small, log_large) if is_first else (log_large, log_small)
    x_first, x_second = (small, large) if is_first else (large, small)
    # The Jacobian, and the probability of this partner, which is drawn by the stored weights.
    log_factor = log_small - log_uniform + math.log(x_second / (rest + x_second) / power)
    return x_first, x_second, (first - 1) * log_first + (second - 1) * log_second + log_factor


@internal
def _update_pair(
    move: _Settings, state: State, replica: int, i: int, j: int, rest: float, rng: Rng
) -> None:
    row = to_runtime_int(0)
    x, diagonal = get_row_position(state, replica, row), get_conditional(state, replica, row)[0]
    old, mass, first, second = x[i], x[i] + x[j], move.concentrations[i], move.concentrations[j]
    is_first = x[i] < x[j]
    uniform = (2 * max(min(x[i], x[j]), MIN_WEIGHT) / mass) ** min(first if is_first else second, 1)
    # `MIN_WEIGHT` stands for any smaller weight.
    uniform *= rng.random() if min(x[i], x[j]) <= MIN_WEIGHT else 1.0
    angle = uniform if is_first else 2 - uniform
    partner_gradient = compute_partial_derivative(state, replica, row, j)
    gradient = compute_partial_derivative(state, replica, row, i) - partner_gradient
    # A trial change of x[i] reveals A[i, j], however A is stored.
    set_coordinate(state, replica, row, i, old + mass)
    coupling = partner_gradient - compute_partial_derivative(state, replica, row, j)
    curvature = (diagonal[i] + diagonal[j]) * mass - 2 * coupling
    level = _split_mass(angle, mass, rest, first, second)[2] - rng.standard_exponential()
    right = 2 * rng.random()
    left, new_first, new_second = right - 2, old, x[j]
    for _ in range(MAX_TRIES):
        offset = left + (right - left) * rng.random()
        x_first, x_second, value = _split_mass((angle + offset) % 2, mass, rest, first, second)
        step = x_first - old
        if value + step * (gradient - curvature * (step / mass) / 2) > level:
            new_first, new_second = x_first, x_second
            break
        left, right = (offset, right) if offset < 0 else (left, offset)
    set_coordinate(state, replica, row, i, new_first)
    set_coordinate(state, replica, row, j, new_second)


@internal
def _update_pairs(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    refresh_cache(state, replica)
    for k in range(len(move.ranges)):
        start, stop = move.ranges[k, 0], move.ranges[k, 1]
        for i in range(start, stop):
            j, rest = _draw_partner(state.position[replica], start, stop, i, rng)
            _update_pair(move, state, replica, i, j, rest, rng)
    state.counts[COST] += move.cost
    return 1.0
