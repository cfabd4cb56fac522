"""Independence Metropolis proposals from a mixture that is fitted to the known modes."""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.packed import copy_array, get_batch_row
from pymc_nnbm.kernels.mcmc.mixture import MixtureComponents, compute_log_ratios
from pymc_nnbm.kernels.mcmc.state import HYPERPARAMETERS_CHANGED, X_CHANGED, State
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_bool
from pymc_nnbm.kernels.runtime.pointers import to_struct


class _Settings(NamedTuple):
    components: MixtureComponents
    proposal_count: int
    cells: Array
    current_ratios: Array
    trial_ratios: Array
    trial: Array


class IndependenceMetropolis(NamedTuple):
    """`proposal_count` proposals per row. The kernel returns the mean number accepted per row."""

    components: MixtureComponents
    proposal_count: int = 1

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        return _run_proposals, _Settings(
            components=to_struct(self.components),
            proposal_count=self.proposal_count,
            cells=np.empty(density.rows),
            current_ratios=np.empty(density.rows),
            trial_ratios=np.empty(density.rows),
            trial=np.empty(density.position_length),
        )


@internal
def _run_proposals(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    position, components, trial = state.position[replica], move.components, move.trial
    cells, current_ratios, trial_ratios = move.cells, move.current_ratios, move.trial_ratios
    width, accepted_count = components.center.shape[2], 0
    compute_log_ratios(
        components, state, position, cells, to_runtime_bool(False), current_ratios, rng
    )
    copy_array(position, trial)
    for _ in range(move.proposal_count):
        for row in range(state.rows):
            weight = get_batch_row(components.weight, row)
            mode, residual = np.int64(0), rng.random() - weight[0]
            while residual > 0 and mode + 1 < weight.size and weight[mode + 1] > 0:
                mode += 1
                residual -= weight[mode]
            cells[row] = mode
        compute_log_ratios(
            components, state, trial, cells, to_runtime_bool(True), trial_ratios, rng
        )
        for row in range(state.rows):
            if rng.standard_exponential() > current_ratios[row] - trial_ratios[row]:
                copy_array(trial[row * width : (row + 1) * width], position[row * width :])
                current_ratios[row], accepted_count = trial_ratios[row], accepted_count + 1
                state.stale[replica] |= X_CHANGED | HYPERPARAMETERS_CHANGED * (width > state.n)
    return accepted_count / state.rows
