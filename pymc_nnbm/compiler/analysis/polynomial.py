"""Tensors that are polynomials in x, stored as sparse matrices at a cost linear in the nonzeros.

A polynomial is a list of `Product`s to be summed. Each has the tensor's axes and a trailing
summation axis. Its arrays are broadcast lazily, so an outer product stays small.
"""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from scipy import sparse

from pymc_nnbm.compiler.analysis.degree import get_exponent
from pymc_nnbm.compiler.analysis.folding import ConstantFolder, get_scalar_op
from pymc_nnbm.compiler.analysis.linear_maps import (
    build_linear_map,
    classify_node,
    find_source_indices,
    make_flat_indices,
)
from pymc_nnbm.compiler.analysis.shapes import is_static_node
from pymc_nnbm.kernels.runtime.jit import Array


class Entries(NamedTuple):
    """The entries at `indices` of the flattened `source`, raised to `power`.

    `source` is a sparse matrix that multiplies (x, 1), or a variable that does not depend on x.
    """

    source: Any
    indices: Array
    power: int = 1


class Product(NamedTuple):
    """The product of `coefficient`, the `affine` functions of x, and the `weights`."""

    coefficient: Array
    affine: tuple[Entries, ...] = ()
    weights: tuple[Entries, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        indices = (v.indices.shape for v in (*self.affine, *self.weights))
        return np.broadcast_shapes(self.coefficient.shape, *indices)

    def map_arrays(self, transform: Callable[[Array], Array]) -> "Product":
        """Return the product with `transform` applied to its coefficient and index arrays."""
        affine, weights = (
            tuple(v._replace(indices=transform(v.indices)) for v in factors) for factors in self[1:]
        )
        return Product(transform(self.coefficient), affine, weights)

    def multiply_coefficient(self, factor: Any) -> "Product":
        return self._replace(coefficient=self.coefficient * factor)

    @property
    def is_simple(self) -> bool:
        """Whether the product has at most one affine factor, and only scalar weights."""
        return len(self.affine) <= 1 and all(v.indices.size == 1 for v in self.weights)

    def to_matrix(self, shape: tuple[int, ...], size: int) -> sparse.csr_array:
        """Return the matrix (prod(shape), size + 1) of a simple product, without its weights."""
        unit = Entries(sparse.csr_array(([1.0], ([0], [size])), (1, size + 1)), np.zeros(1, int))
        source, index, _ = self.affine[0] if self.affine else unit
        arrays = np.broadcast_arrays(self.coefficient, make_flat_indices(shape)[..., None], index)
        kept = arrays[0] != 0
        values, rows, columns = (v[kept] for v in arrays)
        return (
            sparse.csr_array((values, (rows, columns)), (math.prod(shape), source.shape[0]))
            @ source
        )


Polynomial = list[Product]


def _make_affine_product(
    matrix: Any, shape: tuple[int, ...], weights: tuple[Entries, ...] = ()
) -> Product:
    """Return `matrix @ (x, 1)` as a product of this `shape`, times the scalar `weights`."""
    one = np.ones((1,) * (len(shape) + 1))
    weights = tuple(v._replace(indices=v.indices.reshape(one.shape)) for v in weights)
    return Product(one, (Entries(matrix, make_flat_indices(shape)[..., None]),), weights)


def _multiply_products(left: Product, right: Product) -> Product:
    """Return `left * right`. The summation axes form an outer product, as in (a + b)(c + d)."""
    sizes = left.shape[-1], right.shape[-1]

    def expand_summation_axis(array: Array, axis: int) -> Array:
        if array.shape[-1] == 1:
            return array
        array = np.expand_dims(array, axis)
        return np.broadcast_to(array, (*array.shape[:-2], *sizes)).reshape(*array.shape[:-2], -1)

    left, right = (
        left.map_arrays(lambda v: expand_summation_axis(v, -1)),
        right.map_arrays(lambda v: expand_summation_axis(v, -2)),
    )
    coefficient = left.coefficient * right.coefficient
    return Product(coefficient, left.affine + right.affine, left.weights + right.weights)


def _sum_axes(term: Product, shape: tuple[int, ...], axes: tuple[int, ...]) -> Product:
    """Return `term`, broadcast to `shape`, with `axes` moved into its summation axis."""
    term_shape, kept = term.shape, [k for k in range(len(shape)) if k not in axes]
    repeat_count = math.prod(shape[k] for k in axes if term_shape[k] == 1)
    summed_shape = [term_shape[k] for k in (*axes, -1)]

    def move_axes(array: Array) -> Array:
        array = array.transpose(*kept, *axes, -1)
        outer = array.shape[: len(kept)]
        if array.size > math.prod(outer):
            array = np.broadcast_to(array, (*outer, *summed_shape))
        return array.reshape(*outer, -1)

    return term.map_arrays(move_axes).multiply_coefficient(repeat_count)


class Expansion:
    """Expands the variables of a graph whose `degrees` in x are at most 2 into polynomials."""

    def __init__(self, graph: ConstantFolder, inputs: list[Any], size: int, degrees: Any) -> None:
        """Define x (size,) as the concatenation of the flattened `inputs`."""
        self.graph, self.size, self._degrees, start = graph, size, degrees, 0
        identity = sparse.eye_array(size, size + 1, format="csr")
        self._cache: dict[Any, Polynomial] = {}
        for variable in inputs:
            count = math.prod(graph.get_shape(variable))
            self._cache[variable] = [
                _make_affine_product(identity[start : start + count], graph.get_shape(variable))
            ]
            start += count

    def __call__(self, variable: Any) -> Polynomial:
        if isinstance(variable, Constant):
            return [Product(np.asarray(variable.data, dtype=float)[..., None])]
        if variable not in self._degrees:
            weight = self._trace_weight(variable)
            return [Product(np.ones((1,) * weight.indices.ndim), (), (weight,))]
        for node in toposort([variable], blockers=list(self._cache)):
            for k, output in enumerate(node.outputs if node.outputs[0] in self._degrees else ()):
                terms = (
                    self._expand_elementwise(node)
                    if get_scalar_op(node)
                    else self._expand_linear(node, k)
                )
                self._cache[output] = self._merge_products(terms)
        return self._cache[variable]

    def _trace_weight(self, variable: Any) -> Entries:
        """Return `variable` as entries of its source before indexing, which identifies repeats."""
        node = variable.owner
        is_selection = node is not None and classify_node(node) == ("select", range(1))
        is_selection = is_selection and is_static_node(node)
        if not (is_selection and all(isinstance(v, Constant) for v in node.inputs[1:])):
            return Entries(variable, make_flat_indices(self.graph.get_shape(variable))[..., None])
        source, source_indices, _ = self._trace_weight(node.inputs[0])
        source_indices = np.broadcast_to(
            source_indices[..., 0], self.graph.get_shape(node.inputs[0])
        ).ravel()
        selected = find_source_indices(node, self.graph, 0, variable.index)
        return Entries(source, _compact_constant_axes(source_indices[selected][..., None]))

    def _merge_products(self, terms: Polynomial) -> Polynomial:
        """Return `terms` with simple products of equal weights summed, as in a residual y - Kx."""
        groups: dict[Any, Polynomial] = {}
        for k, term in enumerate(terms):
            key = (
                tuple((v.source, v.indices.item(), v.power) for v in term.weights)
                if term.is_simple
                else k
            )
            groups.setdefault(key, []).append(term)
        merged = []
        for first, *others in groups.values():
            if others or (first.is_simple and first.shape[-1] > 1):
                shape = np.broadcast_shapes(*(v.shape[:-1] for v in (first, *others)))
                matrix = sum(
                    (v.to_matrix(shape, self.size) for v in others),
                    first.to_matrix(shape, self.size),
                )
                first = _make_affine_product(matrix, shape, first.weights)
            merged.append(first)
        return merged

    def _expand_elementwise(self, node: Any) -> Polynomial:
        op, (first, *rest) = get_scalar_op(node), map(self, node.inputs)
        if get_exponent(node) == 2:
            pairs = combinations_with_replacement(first, 2)
            return [
                _multiply_products(left, right).multiply_coefficient(1 + (left is not right))
                for left, right in pairs
            ]
        if isinstance(op, ps.TrueDiv):
            ((divisor,),) = rest
            weights = tuple(v._replace(power=-v.power) for v in divisor.weights)
            rest = [[Product(1 / divisor.coefficient, (), weights)]]
        if isinstance(op, ps.Mul | ps.TrueDiv):
            for factor in rest:
                first = [_multiply_products(*pair) for pair in product(first, factor)]
            return first
        if isinstance(op, ps.Switch):
            mask = first[0].coefficient != 0
            return [
                term._replace(coefficient=np.where(branch_mask, term.coefficient, 0.0))
                for branch, branch_mask in zip(rest, (mask, ~mask), strict=True)
                for term in branch
            ]
        if isinstance(op, ps.Sub | ps.Neg):
            return (first if rest else []) + [
                term.multiply_coefficient(-1) for term in (rest or [first])[0]
            ]
        if isinstance(op, ps.Add):
            return [term for polynomial in (first, *rest) for term in polynomial]
        return rest[0] if isinstance(op, ps.Second) else first

    def _expand_linear(self, node: Any, output: int) -> Polynomial:
        """Return the polynomial of output number `output` of the non-elementwise `node`."""
        (kind, inputs), shapes = (
            classify_node(node),
            [self.graph.get_shape(v) for v in node.inputs[:2]],
        )
        if isinstance(node.op, DimShuffle):
            order = [k for k in node.op.new_order if k != "x"]
            order += [k for k in range(len(shapes[0])) if k not in order]

            def shuffle_axes(array: Array) -> Array:
                shape = [1 if k == "x" else array.shape[k] for k in node.op.new_order]
                return array.transpose(*order, -1).reshape(*shape, array.shape[-1])

            return [term.map_arrays(shuffle_axes) for term in self(node.inputs[0])]
        if kind == "sum":
            axes = range(len(shapes[0])) if node.op.axis is None else node.op.axis
            return [_sum_axes(term, shapes[0], tuple(axes)) for term in self(node.inputs[0])]
        if kind == "dot":
            return self._expand_dot(node)
        terms = []
        for index in inputs:
            matrix, shape = (
                build_linear_map(node, self.graph, index, output),
                self.graph.get_shape(node.inputs[index]),
            )
            output_shape = self.graph.get_shape(node.outputs[output])
            terms += [
                self._apply_linear_map(matrix, v, shape, output_shape)
                for v in self(node.inputs[index])
            ]
        return terms

    def _expand_dot(self, node: Any) -> Polynomial:
        """Expand a dot as a product over (..., i, k, j), summed over k. A vector lacks i or j."""
        (left_shape, right_shape), (left, right) = (
            map(self.graph.get_shape, node.inputs),
            map(self, node.inputs),
        )
        if len(right_shape) > 1:
            left, left_shape = (
                [v.map_arrays(lambda a: np.expand_dims(a, -2)) for v in left],
                (*left_shape, 1),
            )
        if len(left_shape) > 1 + (len(right_shape) > 1):
            axis = -2 - min(len(right_shape), 2)
            right = [v.map_arrays(lambda a: np.expand_dims(a, axis)) for v in right]
            right_shape = np.expand_dims(np.empty((*right_shape, 0)), axis).shape[:-1]
        shape = np.broadcast_shapes(left_shape, right_shape)
        axes = (len(shape) - min(node.inputs[1].ndim, 2),)
        return [_sum_axes(_multiply_products(*pair), shape, axes) for pair in product(left, right)]

    def _apply_linear_map(
        self,
        matrix: sparse.csr_array,
        term: Product,
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
    ) -> Product:
        """Return `matrix` applied to `term`, which is flattened from `input_shape`.

        If `term` is not simple, the nonzeros of each row of `matrix` extend its summation axis.
        """
        if term.is_simple:
            return _make_affine_product(
                matrix @ term.to_matrix(input_shape, self.size), output_shape, term.weights
            )
        counts = np.diff(matrix.indptr)
        is_stored = np.arange(max(counts.max(), 1)) < counts[:, None]
        columns, values = np.zeros(is_stored.shape, dtype=int), np.zeros(is_stored.shape)
        columns[is_stored], values[is_stored], summation_size = (
            matrix.indices,
            matrix.data,
            term.shape[-1],
        )

        def gather_entries(array: Array) -> Array:
            if array.size == 1:
                return array.reshape((1,) * (len(output_shape) + 1))
            full = np.broadcast_to(array, (*input_shape, summation_size)).reshape(
                -1, summation_size
            )
            return full[columns].reshape(*output_shape, -1)

        return term.map_arrays(gather_entries).multiply_coefficient(
            values.repeat(summation_size, 1).reshape(*output_shape, -1)
        )


def _compact_constant_axes(array: Array) -> Array:
    """Return `array` with length 1 along each axis on which it is constant."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array
