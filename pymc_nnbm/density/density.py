"""The density that chains sample: a quadratic term, a support and a non-quadratic term.

See `kernels.mcmc.state` for the formula and for the layout of a position. `parameters` denotes the
entries of a position after x: theta, then the conditioning variables.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_nnbm.density.function import Function
from pymc_nnbm.density.matrix import WeightedSum, encode_runs
from pymc_nnbm.density.support import Support
from pymc_nnbm.density.target import Target, estimate_lengths
from pymc_nnbm.kernels.linalg.packed import PackedQuadratic, RunLengthCSR
from pymc_nnbm.kernels.mcmc.state import QuadraticTerms
from pymc_nnbm.kernels.runtime.jit import Array


@dataclass(frozen=True, eq=False)
class WeightedQuadratic:
    """sum_p weight_p (constant_p + linear_p'x - x'A_p x / 2), on a support.

    `scales` maps the values of the quadratic terms and the parameters to the log density of the
    terms in theta alone, the weights, and the gradient of the total in theta. `in_prior` marks the
    quadratic terms that are fixed or belong to the prior of x. `unexpanded` maps a position to the
    same log density and its gradient, computed from residuals, for positions at which the sum over
    the terms cancels.
    """

    matrix: WeightedSum
    linear: sparse.csr_array
    constant: Array
    scales: Function
    support: Support
    in_prior: Array
    unexpanded: Function

    def evaluate_scales(self, parameters: Array) -> tuple[float, Array]:
        """Return the log density of the terms in theta alone, and the weights, at `parameters`."""
        term_count = len(self.constant)
        results = self.scales.function(np.append(np.zeros(term_count), parameters))
        return results[0], results[1 : 1 + term_count]

    def compute_weights(self, parameters: Array) -> Array:
        """Return the weight of each quadratic term at `parameters`."""
        return self.evaluate_scales(parameters)[1]

    def build_conditional(self, parameters: Array, term_mask: Array | bool = True) -> Target:
        """Return the target of x given `parameters`, from the terms that `term_mask` selects."""
        return self.build_target(self.compute_weights(parameters) * term_mask)

    def build_target(self, weights: Array) -> Target:
        """Return the target that is the sum of the quadratic terms times the weights."""
        b = (self.linear @ weights).reshape(self.matrix.rows, -1)
        return Target(self.matrix.build_matrix(weights), b, self.support)

    @cached_property
    def runs(self) -> RunLengthCSR:
        return encode_runs(self.matrix.stacked)

    @cached_property
    def terms(self) -> QuadraticTerms:
        """The quadratic terms in the kernels' layout."""
        matrix = self.matrix
        fields: Array = np.argsort(matrix.coordinate, kind="stable")
        first: Array = np.searchsorted(
            matrix.coordinate[fields], np.arange(self.linear.shape[0] + 1)
        )
        first, fields, term_index, coordinate = (
            v.astype(np.uint64) for v in (first, fields, matrix.term_index, matrix.coordinate)
        )
        linear = encode_runs(self.linear)
        return QuadraticTerms(
            first, fields, term_index, coordinate, matrix.term_diagonal, linear, self.constant
        )


@dataclass(frozen=True, eq=False)
class NonQuadraticTerm:
    """The sum of the entries of `function`(Kx + c, theta).

    A dependency component is a set of predictors with the entries that depend on them and on no
    others. `owner` is each entry's row, and `uses_hyperparameter` marks the hyperparameters that
    `function` involves. If `is_concave` (in x), no mode search is needed.
    """

    function: Function
    K: sparse.csc_array
    c: Array
    predictor_component: Array
    entry_component: Array
    entry_row: Array
    uses_hyperparameter: Array
    is_concave: bool = False

    @cached_property
    def runs(self) -> RunLengthCSR:
        return encode_runs(self.K.T)

    @cached_property
    def squared_K(self) -> sparse.csc_array:
        return self.K.power(2)

    @cached_property
    def run_columns(self) -> Array:
        """The predictor to which each of `runs.values` belongs."""
        column, offset = self.runs.column.astype(int), self.runs.offset.astype(int)
        return np.arange(offset[-1]) + np.repeat(column - offset[:-1], np.diff(offset))

    def split_into_rows(self, order: Array, rows: int) -> NonQuadraticTerm:
        """Return the term for x[`order`], split into `rows` rows that share no component."""
        K = sparse.coo_array(self.K[:, order])
        component_row = np.full(
            max(self.predictor_component.max(), self.entry_component.max()) + 1, rows
        )
        component_row[self.predictor_component[K.row]] = K.col // (len(order) // rows)
        return replace(self, K=sparse.csc_array(K), entry_row=component_row[self.entry_component])


class Rescaling(NamedTuple):
    """A joint move that adds d to the hyperparameter at index `theta` and rescales x.

    `offsets` @ x + `shift`, the deviations of the `coordinates` from their prior's center, are
    multiplied by exp(`rate` d).
    """

    theta: int
    rate: float
    coordinates: Array
    offsets: sparse.csr_array
    shift: Array


class Factor(NamedTuple):
    """The same model as a `density` of other variables, at position[`order`]."""

    density: Density
    order: Array


class Simplices(NamedTuple):
    """`ranges` (count, 2) of x that each sum to one, and the Dirichlet prior's `concentrations`.

    Those have the length of x, and are 0 outside the ranges. Neither the sums nor that prior are in
    the support or the log density, so only `PairSlice` and `SimplexBlock` may change them.
    """

    ranges: Array
    concentrations: Array


@dataclass(frozen=True, eq=False)
class Density:
    """A log density over `rows` rows of x and any hyperparameters.

    `rows` may exceed the row count of a fixed `Target`, which is then broadcast.
    `has_external_updates` is True if code outside the chain sets the conditioning variables or the
    bounds. With `has_multimodal_prior`, theta and x jointly may have modes that x given any one
    theta does not.
    """

    quadratic: Target | WeightedQuadratic
    rows: int
    hyperparameter_count: int = 0
    conditioning_count: int = 0
    nonquadratic: NonQuadraticTerm | None = None
    rescalings: tuple[Rescaling, ...] = ()
    factors: tuple[Factor, ...] = ()
    has_external_updates: bool = False
    has_multimodal_prior: bool = False
    angles: tuple[int, ...] = ()  # Indices in a position of the hyperparameters with period 2 pi.
    simplices: Simplices | None = None

    def __post_init__(self) -> None:
        # The moves for any of these would change a weight alone, or ignore a term.
        if self.simplices is not None:
            assert self.nonquadratic is None and not (self.factors or self.has_external_updates)
            assert not any(
                self.simplices.concentrations[v.coordinates].any() for v in self.rescalings
            )

    @classmethod
    def from_target(cls, target: Target, rows: int | None = None) -> Density:
        return cls(target, rows or target.rows)

    @property
    def support(self) -> Support:
        return self.quadratic.support

    def replace_support(self, support: Support) -> Density:
        return replace(self, quadratic=replace(self.quadratic, support=support))

    @property
    def n(self) -> int:
        return self.support.lower.shape[1]

    @property
    def size(self) -> int:
        """The length of x."""
        return self.rows * self.n

    @property
    def dimension(self) -> int:
        """The length of x and the hyperparameters, which are what a chain moves."""
        return self.size + self.hyperparameter_count

    @property
    def position_length(self) -> int:
        return self.dimension + self.conditioning_count

    @property
    def width(self) -> int:
        """The coordinate count of a joint move in each row. It includes theta if `rows` is 1."""
        return self.n + self.hyperparameter_count * (self.rows == 1)

    @property
    def tempers_hyperparameters(self) -> bool:
        """Whether tempering can move theta between modes. It fixes all but the row's variables."""
        return self.rows == 1 and not (self.factors or self.simplices)

    @property
    def is_fixed_quadratic(self) -> bool:
        """Whether the density is a constant `Target` with no non-quadratic term."""
        return (
            isinstance(self.quadratic, Target)
            and self.nonquadratic is None
            and not (self.has_external_updates or self.simplices)
        )

    @property
    def functions(self) -> tuple[Function | None, Function | None]:
        """The model functions of the weights and of the non-quadratic term, or None if absent."""
        return getattr(self.quadratic, "scales", None), getattr(self.nonquadratic, "function", None)

    @property
    def is_smooth(self) -> bool:
        """Whether the model's functions have gradients."""
        return all(function is None or function.smooth for function in self.functions)

    @cached_property
    def in_nonquadratic(self) -> Array:
        """A mask (size,) of the coordinates of x that the non-quadratic term involves."""
        if self.nonquadratic is None:
            return np.zeros(self.size, dtype=bool)
        return np.diff(self.nonquadratic.K.indptr) > 0

    @property
    def is_swept(self) -> Array:
        """A mask (size,) of the coordinates of x that have an exact conditional."""
        return (
            ~self.in_nonquadratic if self.simplices is None else self.simplices.concentrations == 0
        )

    @cached_property
    def rescaling_offsets(self) -> RunLengthCSR:
        """The `offsets` of all `rescalings`, stacked."""
        empty = sparse.csr_array((0, self.position_length))
        return encode_runs(sparse.vstack([empty, *(v.offsets for v in self.rescalings)]))

    @cached_property
    def couplings(self) -> sparse.csr_array:
        """A matrix (size, size), positive where A or an inequality couples two coordinates."""
        if (inequalities := self.support.inequalities) is None:
            return self._build_sparsity_pattern()
        inequality_pattern = sparse.kron(
            sparse.eye_array(self.rows), abs(inequalities.F.T) @ abs(inequalities.F)
        )
        return sparse.csr_array(self._build_sparsity_pattern() + inequality_pattern)

    def _build_sparsity_pattern(self) -> sparse.csr_array:
        """Return a matrix (size, size) that is positive where A has an entry."""
        matrix = self.quadratic.matrix
        if isinstance(matrix, WeightedSum):
            S = matrix.stacked
            pattern = np.ones(S.nnz), matrix.coordinate[S.indices], S.indptr.copy()
            return sparse.csr_array(pattern, (self.size, self.size))
        blocks = [matrix.entries] if matrix.is_sparse else map(sparse.csr_array, matrix.entries)
        A = abs(sparse.block_diag(list(blocks), "csr"))
        return sparse.csr_array(sparse.kron(sparse.eye_array(self.size // A.shape[0]), A))

    def get_x(self, points: Array) -> Array:
        """Return a view (..., rows, n) of x in the positions `points` (..., length)."""
        return self.get_groups(points, self.n)

    def get_hyperparameters(self, points: Array) -> Array:
        """Return a view (..., hyperparameter_count) of the hyperparameters in `points`."""
        return points[..., self.size : self.dimension]

    def get_groups(self, points: Array, width: int) -> Array:
        """Return a view (..., rows, width) of the leading entries of `points` (..., length)."""
        return points[..., : self.rows * width].reshape(*points.shape[:-1], self.rows, width)

    def get_group_support(self, width: int) -> Support:
        """Return the support of the first `width` coordinates of each row."""
        return self.support.append_coordinates(width - self.n)

    def build_conditional(self, position: Array) -> Target:
        """Return the quadratic term as a target of x, at the parameters in `position`."""
        quadratic = self.quadratic
        return (
            quadratic
            if isinstance(quadratic, Target)
            else quadratic.build_conditional(position[self.size :])
        )

    def compute_diagonal(self, position: Array) -> Array:
        """Return the diagonal (rows, n) of the conditional's A at `position`, without forming A."""
        quadratic = self.quadratic
        if isinstance(quadratic, Target):
            return np.broadcast_to(quadratic.diagonal, (self.rows, self.n))
        matrix, weights = quadratic.matrix, quadratic.compute_weights(position[self.size :])
        return self.get_x(
            np.bincount(
                matrix.coordinate, matrix.term_diagonal * weights[matrix.term_index], self.size
            )
        )

    def compute_lengths(self, position: Array) -> Array:
        """Return `Target.length` (rows, n) of the conditional at `position`, without forming A."""
        quadratic = self.quadratic
        if isinstance(quadratic, Target):
            return np.broadcast_to(quadratic.length, (self.rows, self.n))
        b = self.get_x(quadratic.linear @ quadratic.compute_weights(position[self.size :]))
        return estimate_lengths(self.compute_diagonal(position), b, self.support, False)

    def build_mode_search_target(self, position: Array) -> Target:
        """Return the target whose modes indicate where the density's may lie, for any theta.

        That is the prior's terms if the prior is multimodal, and otherwise the conditional at
        `position`.
        """
        quadratic = self.quadratic
        if isinstance(quadratic, Target) or not (
            self.has_multimodal_prior and self.hyperparameter_count
        ):
            return self.build_conditional(position)
        return quadratic.build_conditional(position[self.size :], quadratic.in_prior)

    @cached_property
    def packed(self) -> PackedQuadratic:
        quadratic, bounds = self.quadratic, self.get_group_support(self.width).arrays
        if isinstance(quadratic, Target):
            diagonal, b = map(np.ascontiguousarray, (quadratic.diagonal, quadratic.b))
            return PackedQuadratic(quadratic.matrix.runs, diagonal, b, *bounds)
        return PackedQuadratic(
            quadratic.runs, np.zeros((1, self.n)), np.zeros((1, self.n)), *bounds
        )

    def estimate_pass_cost(self, per_coordinate: float) -> float:
        """Return the cost of a pass over x that adds each coordinate's row of A to the fields.

        `per_coordinate` is the additional cost of each coordinate's update.
        """
        A = self.packed.A
        matrix_cost = estimate_product_cost(A) * self.size / (len(A.first) - 1)
        if (inequalities := self.support.inequalities) is not None:
            matrix_cost += self.rows * (1.5 * inequalities.F.nnz + 12 * self.n)
        return (
            per_coordinate + 3 * (not isinstance(self.quadratic, Target))
        ) * self.size + matrix_cost


def estimate_product_cost(A: RunLengthCSR | Any) -> float:
    """Return the nominal cost of a matrix-vector product with the run-length CSR matrix A."""
    return 0.12 * len(A.values) + 3.0 * len(A.column)
