"""The transition kernel of every sampler: a list of moves, called by address."""

from typing import NamedTuple

from pymc_nnbm.kernels.linalg.packed import copy_array
from pymc_nnbm.kernels.mcmc.log_density import evaluate_draw
from pymc_nnbm.kernels.mcmc.state import COST, State
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, kernel, to_runtime_int
from pymc_nnbm.kernels.runtime.pointers import call_by_address


class Program(NamedTuple):
    """The addresses of each move's kernel and settings, and its mean number of calls per round.

    `acceptance_totals` (replicas, moves, 2) accumulates each move's acceptance rate and call count.
    """

    kernels: Array
    settings: Array
    rates: Array
    acceptance_totals: Array
    keepalive: int  # An `Address` whose owner is the list of settings.


class Trace(NamedTuple):
    """The position, `counts` and log density of each draw.

    The log density is NaN where it would require an extra product with A.
    """

    points: Array
    counts: Array
    log_density: Array


@internal
def run_round(state: State, program: Program, replica: int, rng: Rng) -> None:
    """Apply each move of `program` to `replica`, `program.rates` times on average."""
    for k in range(program.rates.size):
        rate = program.rates[k]
        call_count = int(rate) if rate == int(rate) else int(rate + rng.random())
        for _ in range(call_count):
            acceptance_rate = call_by_address(
                program.kernels[k], program.settings[k], state, replica, rng
            )
            program.acceptance_totals[replica, k, 0] += acceptance_rate
            program.acceptance_totals[replica, k, 1] += 1


@kernel
def advance_chain(
    state: State,
    program: Program,
    rounds_per_draw: int,
    trace: Trace,
    completed_rounds: int,
    cost_budget: float,
    rng: Rng,
) -> int:
    """Fill `trace`, resuming after `completed_rounds`, and return the new number of rounds.

    Returns early once `cost_budget` is spent, so that Python can handle a KeyboardInterrupt.
    """
    counts, replica = state.counts, to_runtime_int(0)
    while completed_rounds < rounds_per_draw * len(trace.points) and cost_budget > 0:
        run_round(state, program, replica, rng)
        index, completed_rounds = completed_rounds // rounds_per_draw, completed_rounds + 1
        cost_budget -= counts[COST] + 20
        for k in range(counts.size):
            trace.counts[index, k] += counts[k]
            counts[k] = 0
        if completed_rounds % rounds_per_draw == 0:
            copy_array(state.position[0], trace.points[index])
            trace.log_density[index] = evaluate_draw(state)
    return completed_rounds
