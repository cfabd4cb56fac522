"""Gibbs sampling with overrelaxation (Adler 1981), for coordinates whose conditional is exact.

Given the others, a coordinate has the density exp(-a x^2 / 2 + h x) on an interval. A Gibbs pass
draws from that density. An overrelaxed pass reflects the coordinate about the vertex h / a, unless
the result is outside the support. It conserves the energy, needs no random number, and suppresses
the random walk along strongly correlated directions.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.inequalities import count_inequalities
from pymc_nnbm.kernels.linalg.packed import add_matrix_row, get_batch_row, get_matrix_offset
from pymc_nnbm.kernels.mcmc.coordinates import begin_chords, compute_chord, temper_conditional
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    State,
    compute_weighted_field,
    get_bounds,
    get_conditional,
    get_row_position,
    is_weighted,
    refresh_cache,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal
from pymc_nnbm.kernels.special.univariate import draw_univariate

# The cost per coordinate, excluding the product with its row of A.
GIBBS_COST, OVERRELAXATION_COST = 26, 6


class _Settings(NamedTuple):
    overrelaxation_count: int
    skipped: Array
    order: Array  # The order of the coordinates, or empty if there are no inequalities.
    cost: float


class Sweep(NamedTuple):
    """`overrelaxation_count` overrelaxed passes, then a Gibbs pass.

    Coordinates in the non-quadratic term or in `simplices` are skipped.
    """

    overrelaxation_count: int = 0

    def estimate_cost(self, density: Density) -> float:
        """Return the cost of all passes over `density`, in nominal nanoseconds."""
        return density.estimate_pass_cost(
            GIBBS_COST
        ) + self.overrelaxation_count * density.estimate_pass_cost(OVERRELAXATION_COST)

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        skipped = ~density.is_swept
        cost = self.estimate_cost(density) * (1 - skipped.mean())
        order = buffers.register_array(np.arange(density.n * bool(density.support.inequalities)))
        return _run_sweep, _Settings(
            self.overrelaxation_count, skipped[: len(skipped) * skipped.any()], order, cost
        )


@internal
def _run_sweep(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    refresh_cache(state, replica)
    problem, terms, n, beta = (
        state.density.problem,
        state.density.terms,
        state.n,
        state.beta[replica],
    )
    A, weights, weighted, skipped = (
        problem.A,
        state.weights[replica],
        is_weighted(state),
        move.skipped,
    )
    has_inequalities, order = count_inequalities(state.density.inequalities) > 0, move.order
    if has_inequalities:
        begin_chords(state, replica)
    # Shuffle, since in a fixed order an inequality's slack passes only to adjacent coordinates.
    for k in range(1, order.size):
        swap_index = int(rng.random() * (k + 1))
        order[k], order[swap_index] = order[swap_index], order[k]
    for row in range(state.rows):
        x, line = get_row_position(state, replica, row), get_matrix_offset(problem, row)
        diagonal, b, field = get_conditional(state, replica, row)
        lower, upper = get_bounds(state, row)
        mean, precision = get_batch_row(state.mean, row), get_batch_row(state.precision, row)
        for remaining_passes in range(move.overrelaxation_count, -1, -1):
            for step in range(n):
                k = order[step] if has_inequalities else step
                i = np.uint64(k)
                old = x[i]
                low, high = (
                    compute_chord(state, row, k, old) if has_inequalities else (lower[i], upper[i])
                )
                if low >= high or (skipped.size and skipped[row * n + k]):
                    continue
                h = (
                    b[i] + compute_weighted_field(terms, weights, field, line + k)
                    if weighted
                    else field[i]
                )
                a, h = temper_conditional(
                    diagonal[i], h + diagonal[i] * old, beta, mean, precision, i
                )
                if remaining_passes:
                    new = h * (2 / a) - old
                    if a == 0 or not low <= new <= high:
                        continue
                else:
                    new = draw_univariate(a, h, low, high, rng)
                x[i] = new
                add_matrix_row(A, line + k, old - new, field)
                if has_inequalities:
                    add_matrix_row(
                        state.density.inequalities.columns, k, new - old, state.forms[row]
                    )
    state.counts[COST] += move.cost
    return 1.0
