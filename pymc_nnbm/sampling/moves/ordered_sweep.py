"""Ordered overrelaxation (Neal 1998), the baseline of Downs, MacKay and Lee (2000).

Each coordinate is ranked among new draws from its conditional, and takes the value of the opposite
rank. Explicit draws avoid the inverse error function, which the paper found too slow.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.coordinates import compute_partial_derivative, set_coordinate
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    State,
    get_bounds,
    get_conditional,
    get_row_position,
    refresh_cache,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal
from pymc_nnbm.kernels.special.univariate import draw_univariate
from pymc_nnbm.sampling.moves.sweep import GIBBS_COST


class _Settings(NamedTuple):
    sorted_values: Array
    cost: float


class OrderedSweep(NamedTuple):
    """One sweep that ranks each coordinate among `draws` draws from its conditional."""

    draws: int = 15

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        cost = density.estimate_pass_cost(GIBBS_COST * (1 + self.draws))
        return _run_sweep, _Settings(np.empty(self.draws + 1), cost)


@internal
def _run_sweep(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    refresh_cache(state, replica)
    sorted_values = move.sorted_values
    for row in range(state.rows):
        x, diagonal = get_row_position(state, replica, row), get_conditional(state, replica, row)[0]
        lower, upper = get_bounds(state, row)
        for i in range(state.n):
            h, rank = compute_partial_derivative(state, replica, row, i) + diagonal[i] * x[i], 0
            sorted_values[0] = x[i]
            for k in range(1, sorted_values.size):
                new, index = draw_univariate(diagonal[i], h, lower[i], upper[i], rng), k
                rank += new < x[i]
                while index > 0 and sorted_values[index - 1] > new:
                    sorted_values[index] = sorted_values[index - 1]
                    index -= 1
                sorted_values[index] = new
            set_coordinate(state, replica, row, i, sorted_values[sorted_values.size - 1 - rank])
    state.counts[COST] += move.cost
    return 1.0
