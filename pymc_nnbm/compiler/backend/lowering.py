"""Lowering of a group of variables from the model's graph, at the current data, to a `Density`."""

import math
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import CircularTransform
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, toposort
from scipy import sparse

from pymc_nnbm.compiler.analysis.degree import compute_degrees
from pymc_nnbm.compiler.analysis.dependencies import (
    compute_row_order,
    find_components,
    find_dependency_components,
)
from pymc_nnbm.compiler.analysis.folding import ConstantFolder, MutableArray, inline_graph
from pymc_nnbm.compiler.analysis.origin_shift import shift_origin
from pymc_nnbm.compiler.analysis.polynomial import Expansion
from pymc_nnbm.compiler.analysis.quadratic_terms import QuadraticTermList, has_excessive_fill
from pymc_nnbm.compiler.analysis.rescalings import find_gain_rescalings, find_rescalings
from pymc_nnbm.compiler.backend.codegen import Compiler
from pymc_nnbm.compiler.backend.layout import (
    Layout,
    build_flat_support,
    build_simplices,
    split_inequalities,
)
from pymc_nnbm.compiler.frontend.partition import VariablePartition, fold_terms
from pymc_nnbm.compiler.frontend.terms import Term
from pymc_nnbm.compiler.frontend.variables import FreeVariable, Point
from pymc_nnbm.density.density import Density, Factor, NonQuadraticTerm, WeightedQuadratic
from pymc_nnbm.density.function import DeferredFunction
from pymc_nnbm.density.matrix import NEGLIGIBLE_FRACTION, Matrix, WeightedSum
from pymc_nnbm.density.target import MAX_DENSE, Target
from pymc_nnbm.distributions.scale import get_fixed_value
from pymc_nnbm.distributions.signs import is_positive
from pymc_nnbm.distributions.variable import is_rectified_gaussian
from pymc_nnbm.kernels.runtime.jit import Array

# Up to this size, a joint move of x and the hyperparameters outperforms updating x row by row.
_MAX_JOINT_SIZE = 100
# Limits on the dense matrices of the rows: the dimension of each, and their total entry count.
_MAX_ROW_SIZE, _MAX_DENSE_ENTRIES = 1000, 5e7


def _find_predictors(
    outputs: list[Any], degrees: dict[Any, float], parameters: list[Any]
) -> list[Any]:
    """Return the nearest ancestors of `outputs` that are affine in x and free of `parameters`."""
    varying = {*parameters, *(v for v in ancestors(outputs) if isinstance(v, MutableArray))}
    for node in toposort(outputs):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    affine = [v for v, degree in degrees.items() if degree == 1 and v not in varying]
    return list(
        dict.fromkeys(
            v for v in ancestors(outputs, affine) if degrees.get(v) == 1 and v not in varying
        )
    )


def is_possibly_multimodal(rv: Any) -> bool:
    """Return whether the `RectifiedGaussian` prior `rv` may have several modes."""
    if rv.owner.op.is_definite(rv.owner):
        return False
    parameters = rv.owner.op.get_parameters(*rv.owner.inputs)
    if parameters.size > MAX_DENSE:
        return False
    scale, unscaled = parameters.matrix.split_scale()
    value = get_fixed_value(unscaled.dense)
    return value is None or not (is_positive(scale) and Matrix.from_array(value).is_semidefinite)


def _prune_negligible_entries(K: Any) -> sparse.csr_array:
    """Return `K` without the entries that are negligible relative to both their row and column."""
    K = sparse.coo_array(K)
    magnitudes = abs(K)
    reference = np.minimum(
        magnitudes.max(1).toarray().ravel()[K.row], magnitudes.max(0).toarray().ravel()[K.col]
    )
    kept = ~(np.abs(K.data) <= NEGLIGIBLE_FRACTION * reference)
    return sparse.csr_array((K.data[kept], (K.row[kept], K.col[kept])), K.shape)


class DensityBuilder:
    """Lowers `partition.blocks[block]` as x, conditional on the other blocks."""

    def __init__(
        self,
        partition: VariablePartition,
        block: int,
        point: Point,
        origins: dict[FreeVariable, Array],
        compiler: Compiler,
    ) -> None:
        self.block_variables, self.point, self.compiler = partition.blocks[block], point, compiler
        self.hyperparameters = [] if block else partition.hyperparameters
        all_variables = [*partition.sampled_variables, *partition.conditioning]
        parameters = [
            *self.hyperparameters,
            *(v for v in all_variables if v not in self.block_variables + self.hyperparameters),
        ]
        variables, self.size = (
            self.block_variables + parameters,
            sum(v.size for v in self.block_variables),
        )
        origin = np.concatenate([origins.get(v, np.zeros(v.size)) for v in variables])
        self.layout = Layout(
            variables,
            [v in partition.hyperparameters for v in variables],
            origin,
            np.arange(len(origin)),
        )

        self.graph, terms = fold_terms(partition.terms, all_variables, point)
        # After the shift, each `sampler_input` represents its offset from the origin.
        shifts = {v.sampler_input: origins[v].reshape(v.shape) for v in variables if v in origins}
        entries = shift_origin([term.entries for term in terms], shifts, self.graph)
        terms = [Term(v, term.owner) for v, term in zip(entries, terms, strict=True)]
        self.graph.values |= {v: self.graph.values[v] - shift for v, shift in shifts.items()}
        self.inputs, substitutes, jacobians = [], {}, []
        for v in parameters:
            parameter_input, substitutes[v.sampler_input], jacobian = (
                v.build_unconstrained_input()
                if v in partition.hyperparameters
                else (v.sampler_input.type(),) * 3
            )
            jacobians += [jacobian] if v in self.hyperparameters else []
            self.inputs.append(parameter_input)
        self._substitutes = dict(
            zip(substitutes, ConstantFolder({}, {})(list(substitutes.values())), strict=True)
        )
        self._hyperprior_terms: list[Any] = ConstantFolder({}, {})(jacobians)
        self._parameter_inputs = [v.sampler_input for v in parameters]
        self._hyperparameter_inputs = (
            [] if partition.collapsed else [v.sampler_input for v in self.hyperparameters]
        )
        self._is_concave, self._is_joint, self._is_collapsed = (
            True,
            partition.joint,
            partition.collapsed,
        )
        self.simplices = build_simplices(self.block_variables)
        self._classify_terms(terms)

    def _classify_terms(self, terms: list[Term]) -> None:
        """Expand the quadratic `terms`, and collect the non-quadratic and hyperprior terms."""
        x, hyperparameters = (
            [v.sampler_input for v in self.block_variables],
            [v.sampler_input for v in self.hyperparameters],
        )
        self.degrees = compute_degrees(
            x, [term.entries for term in terms], self._hyperparameter_inputs
        )
        self.expand_polynomial = Expansion(self.graph, x, self.size, self.degrees)
        self._expanded_entries: list[Any] = []
        self.quadratic_terms, nonquadratic = QuadraticTermList(self.size), {}  # type: QuadraticTermList, dict[Any, Any]
        dirichlet_rvs = [v.rv for v in self.block_variables if v.concentration is not None]
        for entries, owner in terms:
            degree, shape = self.degrees.get(entries, 0), self.graph.get_shape(entries)
            is_too_dense = (
                degree == 2
                and self.simplices is None
                and any(map(has_excessive_fill, self.expand_polynomial(entries)))
            )
            if degree > 2 or is_too_dense:
                self._is_concave &= is_too_dense or owner in dirichlet_rvs
                # Recombine the summands of one likelihood, so that one loop computes them.
                key = owner, shape
                nonquadratic[key] = nonquadratic[key] + entries if key in nonquadratic else entries
            elif degree and math.prod(shape):
                self._expanded_entries.append(entries)
                for term in self.expand_polynomial(entries):
                    self.quadratic_terms.add_product(term, shape, owner)
            elif isinstance(entries, Constant) or not set(hyperparameters).isdisjoint(
                ancestors([entries])
            ):
                self._hyperprior_terms += inline_graph([entries], self._substitutes)
        self.nonquadratic_entries = list(nonquadratic.values())

    def _build_nonquadratic_term(self) -> NonQuadraticTerm:
        """Return the non-quadratic term, for x in its original order, as a single row."""
        graph, hyperparameter_count = self.graph, sum(v.size for v in self.hyperparameters)
        predictors = _find_predictors(
            self.nonquadratic_entries, self.degrees, self._parameter_inputs
        )
        blocks = [
            v.to_matrix(graph.get_shape(w), self.size)
            for w in predictors
            for v in self.expand_polynomial(w)
        ]
        affine_map = sparse.csr_array(sparse.vstack(blocks))
        inputs = [pt.tensor(dtype="float64", shape=graph.get_shape(v)) for v in predictors]
        replacements = {v: new.astype(v.dtype) for v, new in zip(predictors, inputs, strict=True)}
        outputs = inline_graph(self.nonquadratic_entries, self._substitutes | replacements)
        predictor_component, entry_component = find_dependency_components(
            graph, predictors, self.nonquadratic_entries
        )
        hyperparameter_inputs = self.inputs[: len(self.hyperparameters)]
        objective = pt.add(*(v.sum() for v in outputs))
        function = self.compiler(
            inputs + self.inputs,
            outputs,
            objective,
            inputs + hyperparameter_inputs,
            len(entry_component),
        )
        used = set(ancestors(outputs))
        uses_hyperparameter: Any = (
            np.repeat(
                [v in used for v in hyperparameter_inputs], [v.size for v in self.hyperparameters]
            )
            if hyperparameter_count
            else []
        )
        K, c = (
            sparse.csc_array(_prune_negligible_entries(affine_map[:, :-1])),
            affine_map[:, [-1]].toarray().ravel(),
        )
        return NonQuadraticTerm(
            function,
            K,
            c,
            predictor_component,
            entry_component,
            entry_component,
            np.array(uses_hyperparameter, dtype=bool),
            self._is_concave,
        )

    def _compile_weights(self) -> Any:
        """Compile the hyperprior's log density, the term weights and the hyperparameter gradient.

        The arguments are the unweighted values of the quadratic terms, then the position after x.
        """
        weights = inline_graph(self.quadratic_terms.weights, self._substitutes)
        term_values = [
            pt.tensor(dtype="float64", shape=self.graph.get_shape(v))
            for v in self.quadratic_terms.weights
        ]
        log_hyperprior = pt.add(
            pt.constant(0.0, dtype="float64"), *(v.sum() for v in self._hyperprior_terms)
        )
        objective = pt.add(
            log_hyperprior, *((v * w).sum() for v, w in zip(term_values, weights, strict=True))
        )
        hyperparameter_inputs, output_size = (
            self.inputs[: len(self.hyperparameters)],
            1 + len(self.quadratic_terms.owners),
        )
        if self._is_collapsed:
            # The collapsed sampler uses no gradient, so a constant objective suffices.
            objective = pt.constant(0.0, dtype="float64")
        return self.compiler(
            term_values + self.inputs,
            [log_hyperprior, *weights],
            objective,
            hyperparameter_inputs,
            output_size,
            self._is_collapsed,
        )

    def _defer_unexpanded(self, order: Array, cost: float) -> DeferredFunction:
        """Return the unexpanded quadratic as a lazily compiled function, with x in this `order`."""
        x = pt.tensor(dtype="float64", shape=(self.size,))
        indices = np.split(
            np.argsort(order), np.cumsum([v.size for v in self.block_variables])[:-1]
        )
        replacements = {
            v.sampler_input: x[index].reshape(v.shape)
            for v, index in zip(self.block_variables, indices, strict=True)
        }
        terms = (
            inline_graph(self._expanded_entries, self._substitutes | replacements)
            + self._hyperprior_terms
        )
        total = pt.add(pt.constant(0.0, dtype="float64"), *(v.sum() for v in terms))
        variables = [x, *self.inputs[: len(self.hyperparameters)]]
        build = partial(self.compiler, [x, *self.inputs], [total], total, variables, 1)
        return DeferredFunction(
            build, 1 + self.size + sum(v.size for v in self.hyperparameters), cost
        )

    def _partition_rows(
        self, i: Array, j: Array, nonquadratic: NonQuadraticTerm | None
    ) -> tuple[Array, int]:
        """Return a permutation of x and the number of independent rows that it forms.

        Coordinates are coupled by the entries (`i`, `j`) of A, by the dependency components of
        `nonquadratic`, and by the inequalities.
        """
        is_definite = all(
            v.rv.owner.op.is_definite(v.rv.owner)
            for v in self.block_variables
            if is_rectified_gaussian(v.rv)
        )
        if self._is_joint or (
            self.hyperparameters and is_definite and len(self.layout.order) <= _MAX_JOINT_SIZE
        ):
            return np.arange(self.size), 1
        vertex_count = self.size
        if nonquadratic is not None:
            K = sparse.coo_array(nonquadratic.K)
            i, j = (
                np.append(i, K.col),
                np.append(j, vertex_count + nonquadratic.predictor_component[K.row]),
            )
            vertex_count += nonquadratic.predictor_component.max() + 1
        if (
            inequalities := build_flat_support(self.block_variables, self.point).inequalities
        ) is not None:
            F = inequalities.F.tocoo()
            i, j, vertex_count = (
                np.append(i, F.col),
                np.append(j, vertex_count + F.row),
                vertex_count + F.shape[0],
            )
        order, row_count = compute_row_order(
            np.unique(find_components(i, j, vertex_count)[: self.size], return_inverse=True)[1]
        )
        n = self.size // row_count
        # Multiple rows each store a dense matrix, whereas a single row may stay sparse.
        is_too_large = n > _MAX_ROW_SIZE or row_count * n * n > _MAX_DENSE_ENTRIES
        if is_too_large or (
            inequalities is not None and split_inequalities(inequalities, order, row_count) is None
        ):
            return np.arange(self.size), 1
        return order, row_count

    def build_density(
        self, is_conditional: bool, factors: tuple[tuple[Density, Layout], ...] = ()
    ) -> tuple[Density, Layout]:
        """Return the block's density, linked to the lowered `factors`, and its layout.

        `is_conditional` means that other steps change the conditioning values or the bounds.
        """
        nonquadratic, size = (
            self._build_nonquadratic_term() if self.nonquadratic_entries else None,
            self.size,
        )
        (term_index, i, j, values), (linear, constant) = (
            self.quadratic_terms.pop_matrix_entries(),
            self.quadratic_terms.build_linear_coefficients(),
        )
        order, row_count = self._partition_rows(i, j, nonquadratic)
        inverse_order = np.argsort(order).astype(np.int32)
        layout = self.layout._replace(order=np.append(order, self.layout.order[size:]))
        matrix = WeightedSum.from_entries(
            term_index, inverse_order[i], inverse_order[j], values, size, row_count
        )
        del term_index, i, j, values
        support, linear = layout.build_support(self.point, row_count, size), linear[order]
        if nonquadratic is not None:
            nonquadratic = nonquadratic.split_into_rows(order, row_count)
        hyperparameter_count, parameters = (
            sum(v.size for v in self.hyperparameters),
            layout.read_position(self.point)[size:],
        )
        quadratic: Target | WeightedQuadratic
        rescalings: Any = ()
        if len(constant) == 1 and not self._hyperprior_terms:
            b = linear.toarray().reshape(row_count, -1)
            quadratic = Target(matrix.build_matrix(np.ones(1)), b, support)
        else:
            prior_owners = {None, *(v.rv for v in self.block_variables)}
            in_prior = np.array([owner in prior_owners for owner in self.quadratic_terms.owners])
            weight_function = self._compile_weights()
            unexpanded = self._defer_unexpanded(
                order, 2 * weight_function.cost + matrix.stacked.nnz
            )
            quadratic = WeightedQuadratic(
                matrix, linear, constant, weight_function, support, in_prior, unexpanded
            )
            ends = np.cumsum([v.size for v in self.block_variables])
            coordinates_by_rv = {
                v.rv: inverse_order[end - v.size : end]
                for v, end in zip(self.block_variables, ends, strict=True)
            }
            rescalings = (
                find_rescalings(
                    quadratic,
                    parameters,
                    hyperparameter_count,
                    self.quadratic_terms.owners,
                    coordinates_by_rv,
                )
                if hyperparameter_count
                else ()
            )
            if self.simplices is not None:
                weights = self.simplices.concentrations
                rescalings = tuple(v for v in rescalings if not weights[v.coordinates].any())
            if nonquadratic is not None and nonquadratic.uses_hyperparameter.any():
                position = layout.read_position(self.point)
                rescalings += find_gain_rescalings(
                    nonquadratic, position, hyperparameter_count, list(coordinates_by_rv.values())
                )
        position_indices = layout._replace(origin=0 * layout.origin).split_positions(
            np.arange(len(layout.order))[None]
        )
        linked_factors = tuple(
            Factor(
                factor_density,
                np.hstack([position_indices[v][0] for v in factor_layout.variables]).astype(int)[
                    factor_layout.order
                ],
            )
            for factor_density, factor_layout in factors
        )
        has_multimodal_prior = any(
            is_possibly_multimodal(v.rv)
            for v in self.block_variables
            if is_rectified_gaussian(v.rv)
        )
        density = Density(
            quadratic,
            row_count,
            hyperparameter_count,
            len(parameters) - hyperparameter_count,
            nonquadratic,
            rescalings,
            linked_factors,
            is_conditional,
            has_multimodal_prior,
            tuple(
                int(index)
                for v in self.hyperparameters
                if isinstance(v.transform, CircularTransform)
                for index in position_indices[v][0]
            ),
            self.simplices,
        )
        return density, layout


def lower_partition(
    partition: VariablePartition,
    point: Point,
    origins: dict[FreeVariable, Array],
    compiler: Compiler,
) -> tuple[Density, Layout]:
    """Return the density of the quadratic block, which contains the factors, and its layout.

    Each variable in `origins` is represented as its offset from that origin.
    """
    blocks = range(1, len(partition.blocks))
    # Non-finite data are reported after lowering.
    with np.errstate(all="ignore"):
        factors = tuple(
            DensityBuilder(partition, k, point, origins, compiler).build_density(False)
            for k in blocks
        )
        return DensityBuilder(partition, 0, point, origins, compiler).build_density(
            bool(partition.conditioning), factors
        )
