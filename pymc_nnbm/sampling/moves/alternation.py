"""Updates of another factor: variables that are quadratic only while x is fixed, as in NMF."""

from typing import Any, NamedTuple

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import HYPERPARAMETERS_CHANGED, X_CHANGED, State
from pymc_nnbm.kernels.mcmc.transition import Program, run_round
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_int
from pymc_nnbm.sampling.chain import MoveSchedule

_RECOMPUTE_PROBABILITY = 0.01


class _Settings(NamedTuple):
    factor_state: State
    program: Program
    order: Array


class Alternation(NamedTuple):
    """One round of `schedule` on `density.factors[factor]`."""

    factor: int
    schedule: MoveSchedule

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        factor_density, order = density.factors[self.factor]
        state = buffers.build_state(factor_density, 0.0 * order[None])
        return _update_factor, _Settings(
            state, self.schedule.build_program(factor_density, state, buffers), order
        )


@internal
def _update_factor(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Copy the position to the factor's state, run one round on it, and copy the result back."""
    position, factor_state, order = state.position[replica], move.factor_state, move.order
    for i in range(order.size):
        if factor_state.position[0, i] != position[order[i]]:
            factor_state.position[0, i] = position[order[i]]
            factor_state.stale[0] |= (
                X_CHANGED if i < factor_state.rows * factor_state.n else HYPERPARAMETERS_CHANGED
            )
    # Rounding errors accumulate in the cached fields, so they are occasionally recomputed.
    factor_state.stale[0] |= X_CHANGED * (rng.random() < _RECOMPUTE_PROBABILITY)
    run_round(factor_state, move.program, to_runtime_int(0), rng)
    for i in range(order.size):
        position[order[i]] = factor_state.position[0, i]
    state.stale[replica] |= HYPERPARAMETERS_CHANGED
    return 1.0
