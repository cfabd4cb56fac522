"""The move protocol, a schedule of moves, and the chain that runs a schedule."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.copositivity import NotNormalizableError, make_normalization_error
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import COST, HYPERPARAMETERS_CHANGED, X_CHANGED, State
from pymc_nnbm.kernels.mcmc.transition import Program, Trace, advance_chain
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.runtime.pointers import Address, get_function_address, to_struct

# The cost limit of one kernel call. It keeps the latency of Ctrl-C to a few hundredths of a second.
COST_PER_CALL = 3e7
_PLACEHOLDER_RNG = np.random.default_rng(0)


class Move(Protocol):
    """An immutable named tuple of parameters. Adaptation creates new moves."""

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        """Return the move's kernel for `density`, and the named tuple that is its first argument.

        `kernel(settings, state, replica, rng)` leaves the replica's density invariant, adds its
        cost to `state.counts`, and returns its acceptance rate. Arrays that persist between calls
        are allocated from `buffers`.
        """


class MoveSchedule(NamedTuple):
    """`steps` are (move, mean number of calls per round). One draw consists of `rounds` rounds."""

    steps: tuple[tuple[Move, float], ...]
    rounds: int = 1

    @classmethod
    def from_moves(cls, *moves: Move | tuple[Move, float] | None, rounds: int = 1) -> MoveSchedule:
        """Return the schedule of `moves`. A move without a rate has rate 1, and None is omitted."""
        steps: Any = ((v, 1.0) if hasattr(v, "bind_kernel") else v for v in moves if v is not None)
        return cls(tuple(steps), rounds)

    def find_move(self, move_type: type) -> Any:
        """Return the first move of `move_type`, or None."""
        return next((move for move, _ in self.steps if isinstance(move, move_type)), None)

    def replace_move(self, move_type: type, new: Any) -> MoveSchedule:
        """Return this schedule with `new` in place of each move of `move_type`, at its rate."""
        steps = ((new if isinstance(v, move_type) else v, rate) for v, rate in self.steps)
        return self._replace(steps=tuple(steps))

    def build_program(self, density: Density, state: State, buffers: ChainBuffers) -> Program:
        """Bind each move to `density`, and return the `Program` that runs them on `state`."""
        kernels, settings = [], []
        for move, _ in self.steps:
            kernel, move_settings = move.bind_kernel(density, buffers)
            settings.append(to_struct(move_settings))
            kernels.append(get_function_address(kernel, settings[-1], state, 0, _PLACEHOLDER_RNG))
        program = Program(
            np.array(kernels, dtype=np.int64),
            np.array([v.address for v in settings], dtype=np.int64),
            np.array([rate for _, rate in self.steps], dtype=float),
            np.zeros((len(state.position), len(self.steps), 2)),
            Address(0, settings),
        )
        return to_struct(program)


def get_acceptance_rates(program: Program) -> Array:
    """Return the mean acceptance rates that `program` has recorded, as (replicas, moves)."""
    return program.acceptance_totals[..., 0] / np.maximum(program.acceptance_totals[..., 1], 1)


class Chain:
    """One chain over all rows of `density`.

    `start` is a position. It may have the shape (rows, n) if the position consists of x alone.
    """

    def __init__(self, density: Density, schedule: MoveSchedule, start: Array, rng: Rng) -> None:
        self.density, self.schedule, self.rng, self.buffers = density, schedule, rng, ChainBuffers()
        self.state = self.buffers.build_state(density, np.reshape(start, (1, -1)))
        self.program = schedule.build_program(density, self.state, self.buffers)

    @property
    def position(self) -> Array:
        return self.state.position[0].copy()

    @position.setter
    def position(self, point: Array) -> None:
        self.state.position[0], self.state.stale[0] = point, X_CHANGED | HYPERPARAMETERS_CHANGED

    def copy_with_schedule(self, schedule: MoveSchedule) -> Chain:
        """Return a new chain with `schedule` and this chain's position and generator."""
        return Chain(self.density, schedule, self.position, self.rng)

    def get_settings(self, move_type: type) -> Any:
        """Return the kernel settings, with any recorded data, of the first move of `move_type`."""
        index = [isinstance(move, move_type) for move, _ in self.schedule.steps].index(True)
        return self.program.keepalive.owner[index]  # type: ignore[attr-defined]

    def sample_trace(self, count: int, max_cost: float = np.inf) -> Trace:
        """Return a trace of `count` draws. It ends early at about `max_cost`, but never empty."""
        points, rounds = np.empty((count, self.state.position.shape[1])), self.schedule.rounds
        trace = Trace(points, np.zeros((count, len(self.state.counts))), np.empty(count))
        # Rounding errors accumulate in the cached fields, so they are recomputed.
        self.state.stale[0] |= X_CHANGED * (count > 1)
        completed_rounds, pointer = 0, to_struct(trace)
        while completed_rounds < count * rounds:
            remaining_cost = max_cost - trace.counts[: completed_rounds // rounds + 1, COST].sum()
            if remaining_cost <= 0 and completed_rounds >= rounds:
                trace = Trace(*(array[: completed_rounds // rounds] for array in trace))
                break
            cost = min(remaining_cost, COST_PER_CALL) if remaining_cost > 0 else COST_PER_CALL / 100
            completed_rounds = advance_chain(
                self.state, self.program, rounds, pointer, completed_rounds, cost, self.rng
            )
            self.buffers.raise_failures()
            self._check_divergence()
        if angles := list(self.density.angles):
            # Wrap the angles, so that periodic images do not count as variance or as modes.
            for values in trace.points, self.state.position:
                values[:, angles] = (values[:, angles] + np.pi) % (2 * np.pi) - np.pi
        return trace

    def _check_divergence(self) -> None:
        """Raise `NotNormalizableError` if x contains NaN or a magnitude of at least 1e150."""
        x = self.density.get_x(self.state.position[0])
        if self.density.hyperparameter_count and np.isnan(x).any():
            raise NotNormalizableError(
                "The posterior cannot be normalized: a chain diverged, and x contains NaN. If the "
                "model fits the data exactly, as with placeholder zeros, an unknown noise scale "
                "converges to zero. Set the real data before you create the step method, or give "
                "that scale a positive lower bound."
            )
        if not np.abs(x).max() < 1e150:
            divergent_row = x[~(np.abs(x) < 1e150).all(-1)][0].clip(-1e150, 1e150)
            raise make_normalization_error(
                np.nan_to_num(divergent_row, nan=1e150), "a chain diverged"
            )
