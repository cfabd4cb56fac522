"""Non-reversible parallel tempering (Syed et al. 2022).

A ladder of temperatures leads from a broad factorized reference to the density. Each replica makes
local moves and proposes exchanges with its neighbors. Even and odd pairs alternate, so a replica
traverses the ladder ballistically. A round trip is counted when a replica arrives at the density
from the reference.

The chain exchanges its position with the last replica. The ladder keeps the values of the
conditioning variables that it was built with, and with several rows those of the hyperparameters
too, since replicas that tracked them would bias the result. A Metropolis test on the exchange
corrects for the difference.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers, Ladder
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.packed import clear_array, copy_array
from pymc_nnbm.kernels.mcmc.log_density import (
    evaluate_from_fields,
    evaluate_log_density,
    evaluate_log_reference,
)
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    HYPERPARAMETERS_CHANGED,
    ROUND_TRIPS,
    X_CHANGED,
    State,
    get_bounds,
    is_weighted,
)
from pymc_nnbm.kernels.mcmc.transition import Program, run_round
from pymc_nnbm.kernels.runtime.jit import Array, Rng, inlined, internal, to_runtime_bool
from pymc_nnbm.sampling.chain import MoveSchedule


class _Settings(NamedTuple):
    ladder: State
    program: Program
    is_frozen: int
    from_reference: Array
    log_density_ratios: Array
    scan_count: Array
    full_rate_scans: float
    trial: Array
    exchange_log_ratios: Array


class Tempering(NamedTuple):
    """A ladder whose initial positions are the rows of `replicas`. Each replica runs `schedule`.

    The log density minus the reference's is stored for the last `recorded_scan_count` scans, as
    `log_density_ratios` (scans, rows, replicas). After `full_rate_scans` scans, 90% of the calls
    are skipped. The kernel returns the acceptance rate of the exchanges between chain and ladder.
    """

    ladder: Ladder
    schedule: MoveSchedule
    replicas: Array
    recorded_scan_count: int = 1
    full_rate_scans: float = np.inf

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        state = buffers.build_state(density, self.replicas, self.ladder)
        shape = density.rows, len(self.replicas)
        length = density.position_length
        return _run_scan, _Settings(
            ladder=state,
            program=self.schedule.build_program(density, state, buffers),
            is_frozen=density.has_external_updates or density.rows * density.width < length,
            from_reference=buffers.register_array(np.zeros(shape, dtype=bool)),
            log_density_ratios=np.empty((self.recorded_scan_count, *shape)),
            scan_count=buffers.register_array([0]),
            full_rate_scans=self.full_rate_scans,
            trial=np.empty(length),
            exchange_log_ratios=np.empty(density.rows),
        )


@inlined
def _swap_range(first: Array, second: Array, start: int, count: int) -> None:
    for i in range(start, start + count):
        first[i], second[i] = second[i], first[i]


@internal
def _add_log_densities(
    move: _Settings, state: State, position: Array, groups: Array, sign: float
) -> None:
    """Add `sign` times each row's log density to its exchange's log ratio, or NaN if out of bounds.

    The density is evaluated at `position`, with the tempered entries replaced by those of `groups`.
    """
    trial, totals, width = move.trial, move.exchange_log_ratios, state.mean.shape[1]
    copy_array(position, trial)
    copy_array(groups[: state.rows * width], trial)
    evaluate_log_density(state, trial, to_runtime_bool(False))
    for row in range(state.rows):
        totals[row] += sign * state.workspace.values[row]
        lower, upper = get_bounds(state, row)
        for i in range(width):
            if not lower[i] <= trial[row * width + i] <= upper[i]:
                totals[row] = np.nan


@internal
def _exchange_with_ladder(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Propose to exchange each row with the last replica's. Return the fraction accepted."""
    ladder, log_ratio, accepted_count = move.ladder, move.exchange_log_ratios, 0
    chain_position, ladder_position, width = (
        state.position[replica],
        ladder.position[-1],
        ladder.mean.shape[1],
    )
    clear_array(log_ratio)
    if move.is_frozen:
        _add_log_densities(move, state, chain_position, ladder_position, np.float64(1))
        _add_log_densities(move, ladder, ladder_position, chain_position, np.float64(1))
        _add_log_densities(move, state, chain_position, chain_position, np.float64(-1))
        _add_log_densities(move, ladder, ladder_position, ladder_position, np.float64(-1))
    for row in range(state.rows):
        if log_ratio[row] >= 0 or rng.standard_exponential() > -log_ratio[row]:
            _swap_range(chain_position, ladder_position, row * width, width)
            accepted_count += 1
    state.stale[replica] = ladder.stale[-1] = X_CHANGED | HYPERPARAMETERS_CHANGED
    return accepted_count / state.rows


@internal
def _run_scan(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Run local moves and exchanges for even and then odd pairs, between two chain exchanges."""
    if move.scan_count[0] > move.full_rate_scans and rng.random() > 0.1:
        return 1.0
    ladder, ratios = (
        move.ladder,
        move.log_density_ratios[move.scan_count[0] % len(move.log_density_ratios)],
    )
    position, beta, width = ladder.position, ladder.beta, ladder.mean.shape[1]
    first_acceptance = _exchange_with_ladder(move, state, replica, rng)
    for parity in range(2):
        for k in range(beta.size):
            run_round(ladder, move.program, k, rng)
            evaluate_from_fields(ladder, k)
            for row in range(state.rows):
                x = position[k, row * width : (row + 1) * width]
                ratios[row, k] = ladder.workspace.values[row] - evaluate_log_reference(
                    ladder, row, x
                )
        for row in range(state.rows):
            row_ratios, from_reference = ratios[row], move.from_reference[row]
            for k in range(parity, beta.size - 1, 2):
                if rng.standard_exponential() > (beta[k + 1] - beta[k]) * (
                    row_ratios[k + 1] - row_ratios[k]
                ):
                    _swap_range(position[k], position[k + 1], row * width, width)
                    if is_weighted(ladder):
                        ladder.stale[k] = ladder.stale[k + 1] = X_CHANGED | HYPERPARAMETERS_CHANGED
                    else:
                        _swap_range(ladder.field[k], ladder.field[k + 1], row * width, width)
                    row_ratios[k], row_ratios[k + 1] = row_ratios[k + 1], row_ratios[k]
                    from_reference[k], from_reference[k + 1] = (
                        from_reference[k + 1],
                        from_reference[k],
                    )
            state.counts[ROUND_TRIPS] += from_reference[-1]
            from_reference[0], from_reference[-1] = True, False
    move.scan_count[0] += 1
    state.counts[COST] += beta.size * state.rows * (100 + 5 * width)
    return (first_acceptance + _exchange_with_ladder(move, state, replica, rng)) / 2
