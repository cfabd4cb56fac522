"""A chain's mutable arrays, and the kernel `State` that is built from them."""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.density import Density, WeightedQuadratic
from pymc_nnbm.density.function import Function
from pymc_nnbm.kernels.linalg.packed import RunLengthCSR
from pymc_nnbm.kernels.mcmc.log_density import evaluate_log_densities
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    COUNTERS,
    HYPERPARAMETERS_CHANGED,
    X_CHANGED,
    GraphCall,
    PackedDensity,
    QuadraticTerms,
    State,
    Workspace,
)
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.runtime.pointers import Address, to_struct

_NO_VALUES, _NO_INDICES = np.zeros(0), np.zeros(0, dtype=np.uint64)
_NO_RUNS = RunLengthCSR(_NO_INDICES, _NO_INDICES, _NO_INDICES, _NO_VALUES)
_NO_TERMS = QuadraticTerms(
    _NO_INDICES, _NO_INDICES, _NO_INDICES, _NO_INDICES, _NO_VALUES, _NO_RUNS, _NO_VALUES
)
_NO_CALL = to_struct(
    GraphCall(np.zeros(2, dtype=np.int64), 0, _NO_VALUES, _NO_VALUES, _NO_VALUES, 0.0)
)


class Ladder(NamedTuple):
    """A tempering ladder from a reference q to the density p.

    Replica k samples p^beta[k] q^(1 - beta[k]). q is the factorized N(mean, 1 / precision)
    restricted to the support; `mean` and `precision` have shape (rows, width).
    """

    beta: Array
    mean: Array
    precision: Array


class ChainBuffers:
    """Registers every array that persists between draws, so a copy of `arrays` replays a draw."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.counts = self.register_array(np.zeros(len(COUNTERS)))
        self._failures: list[tuple[Function, Array]] = []

    def register_array(self, initial: Any) -> Array:
        """Return a C-contiguous copy of `initial`, and register it in `arrays`."""
        self.arrays.append(np.array(initial, order="C"))
        return self.arrays[-1]

    def raise_failures(self) -> None:
        """Re-raise any exception that a model function raised inside the kernels."""
        for function, failure in self._failures:
            if failure[0]:
                function.raise_error(failure[1:])

    def _build_call(self, function: Function | None, argument_count: int) -> GraphCall:
        """Allocate the arrays for `function` of `argument_count` values, and link it to them."""
        if function is None:
            return _NO_CALL
        results, failure = np.zeros(function.size), np.zeros(argument_count + 1)
        arguments = np.full(argument_count, np.nan)
        self._failures.append((function, failure))
        addresses = np.zeros(2, dtype=np.int64)
        address_owner = Address(0, function.link_arrays(arguments, results, addresses))
        return to_struct(
            GraphCall(addresses, address_owner, arguments, results, failure, function.cost)
        )

    def _pack_density(self, density: Density) -> PackedDensity:
        packed, nonquadratic = density.packed, density.nonquadratic
        if density.has_external_updates:
            lower, upper = map(self.register_array, (packed.lower, packed.upper))
            packed = packed._replace(lower=lower, upper=upper)
        return PackedDensity(
            problem=to_struct(packed),
            inequalities=to_struct(density.support.packed_inequalities),
            terms=to_struct(getattr(density.quadratic, "terms", _NO_TERMS)),
            K=nonquadratic.runs if nonquadratic else _NO_RUNS,
            c=nonquadratic.c if nonquadratic else _NO_VALUES,
            entry_row=nonquadratic.entry_row.astype(np.uint64) if nonquadratic else _NO_INDICES,
            is_smooth=density.is_smooth,
            product_cost=density.estimate_pass_cost(2),
        )

    def _build_workspace(self, density: Density, packed: PackedDensity) -> Workspace:
        (scales, function), length = density.functions, density.position_length
        term_count, parameter_count = len(packed.terms.constant), length - density.size
        return Workspace(
            scales=self._build_call(scales, term_count + parameter_count),
            unexpanded=self._build_call(getattr(density.quadratic, "unexpanded", None), length),
            nonquadratic=self._build_call(function, len(packed.c) + parameter_count),
            values=np.zeros(density.rows + 1),
            gradient=np.zeros(density.dimension),
            magnitudes=np.zeros(term_count),
            nonquadratic_values=np.zeros(density.rows + 1),
            field=np.zeros(len(packed.terms.term_index) if term_count else density.size),
            base_values=np.empty(density.rows + 1),
            differences=np.empty(density.dimension),
            mode_offsets=np.empty(density.width),
        )

    def build_state(self, density: Density, points: Array, ladder: Ladder | None = None) -> State:
        """Return the kernel `State` for `density`, with one row of `points` for each replica."""
        packed, replica_count = self._pack_density(density), len(points)
        workspace = self._build_workspace(density, packed)
        b, diagonal = packed.problem.b, packed.problem.diagonal
        if isinstance(density.quadratic, WeightedQuadratic):
            shape = 2, replica_count * density.rows, density.n
            b, diagonal = self.register_array(np.zeros(shape))
        ladder = ladder or Ladder(np.ones(1), *np.zeros((2, 1, density.width)))
        beta, mean, precision = map(np.ascontiguousarray, ladder)
        state = State(
            rows=density.rows,
            n=density.n,
            hyperparameter_count=density.hyperparameter_count,
            density=to_struct(packed),
            workspace=to_struct(workspace),
            position=self.register_array(np.asarray(points, dtype=float)),
            field=self.register_array(np.zeros((replica_count, len(workspace.field)))),
            weights=self.register_array(np.zeros((replica_count, len(workspace.magnitudes)))),
            b=b,
            diagonal=diagonal,
            forms=np.zeros((density.rows, density.support.inequality_count)),
            stale=self.register_array(np.full(replica_count, X_CHANGED | HYPERPARAMETERS_CHANGED)),
            beta=beta,
            mean=mean,
            precision=precision,
            counts=self.counts,
        )
        return to_struct(state)


class LogDensityEvaluator:
    """Evaluates `density` from Python. Entries that a call omits are taken from `position`."""

    def __init__(self, density: Density, position: Array) -> None:
        self.density, self.position, self._buffers = density, position.copy(), ChainBuffers()
        self.state = self._buffers.build_state(density, position[None])

    def _evaluate_positions(self, points: Array, with_gradient: bool) -> tuple[Array, Array]:
        """Return each row's log density and then the total, and any gradients, at `points`."""
        values = np.empty((len(points), self.density.rows + 1))
        gradients = np.empty((len(points) * with_gradient, self.density.dimension))
        evaluate_log_densities(self.state, points, values, gradients)
        self.raise_failures()
        return values, gradients

    def __call__(self, groups: Array, gradient: bool = False) -> tuple[Array, Array]:
        """Return the log density (count, rows) and gradient at the groups (count, rows, width).

        The gradient has the shape of the input if `gradient` is True, and is empty otherwise.
        """
        points = np.tile(self.position, (len(groups), 1))
        self.density.get_groups(points, groups.shape[2])[:] = groups
        values, gradients = self._evaluate_positions(points, gradient)
        return values[:, :-1], self.density.get_groups(gradients, groups.shape[2])

    def compute_gradients(self, points: Array) -> Array:
        """Return the gradient in x and theta at each full position in `points`."""
        return self._evaluate_positions(points.copy(), True)[1]

    def compute_log_density(self, position: Array) -> float:
        """Return the joint log density at the full `position`."""
        return float(self._evaluate_positions(position[None].copy(), False)[0][0, -1])

    def raise_failures(self) -> None:
        self._buffers.raise_failures()

    def measure_cost(self, gradient: bool) -> float:
        """Return the nominal cost of one evaluation, which includes the gradient if `gradient`."""
        self.state.counts[COST] = 0
        self(self.density.get_x(self.position)[None], gradient)
        return float(self.state.counts[COST])
