"""A quadratic as a weighted sum of fixed terms, whose weights are graphs independent of x."""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from pymc_nnbm.compiler.analysis.polynomial import Entries, Product
from pymc_nnbm.density.matrix import NEGLIGIBLE_FRACTION
from pymc_nnbm.kernels.runtime.jit import Array

# Matrices with at least this fraction of nonzeros are multiplied as dense arrays.
_MIN_DENSE_FRACTION = 0.1
# K'K is not formed if its nonzero count would exceed both _MIN_FILL and _FILL_RATIO * K.nnz.
_MIN_FILL, _FILL_RATIO = 1e6, 8


def _multiply_weights(weights: tuple[Entries, ...], shape: tuple[int, ...]) -> Any:
    """Return the graph of the product of `weights`, which has this `shape` or is a scalar."""
    total = pt.constant(1.0, dtype="float64")
    for source, index, power in weights:
        source = source.astype("float64")
        if all(source.type.broadcastable):
            entries = source.squeeze()
        elif None not in source.type.shape and np.array_equal(
            index.ravel(), np.arange(math.prod(source.type.shape))
        ):
            entries = source if index.shape == source.type.shape else source.reshape(index.shape)
        else:
            entries = source.ravel()[pt.constant(index)]
        total = total * entries if power > 0 else total / entries
    return pt.specify_shape(total, shape) if total.ndim else total


def _index_weights(product: Product) -> tuple[Any, Array, Array]:
    """Return the distinct weights of `product`, and each entry's weight index and coefficient."""
    shape = np.broadcast_shapes((1,), *(v.indices.shape for v in product.weights))
    scalars = (
        v._replace(indices=v.indices.reshape(())) for v in product.weights if v.indices.size == 1
    )
    scalar, array_weights = (
        _multiply_weights(tuple(scalars), ()),
        tuple(v for v in product.weights if v.indices.size > 1),
    )
    if not array_weights:
        return scalar, np.zeros(1, dtype=int), product.coefficient
    affine_shape = np.broadcast_shapes(
        (1,) * len(shape), *(v.indices.shape for v in product.affine)
    )
    coefficient = product.coefficient
    absorbs_coefficient = np.broadcast_shapes(shape, coefficient.shape) == shape
    remaining_shape = (
        affine_shape
        if absorbs_coefficient
        else np.broadcast_shapes(affine_shape, coefficient.shape)
    )
    # Where only the weights change along an axis, the graph sums them, as in H'H for W @ H.T.
    if axes := tuple(k for k, size in enumerate(shape) if size > 1 == remaining_shape[k]):
        weights = _multiply_weights(array_weights, shape)
        if absorbs_coefficient:
            weights, coefficient = weights * coefficient, np.ones(1)
        reduced_shape = tuple(1 if k in axes else size for k, size in enumerate(shape))
        return (
            weights.sum(axes) * scalar,
            np.arange(math.prod(reduced_shape)).reshape(reduced_shape),
            coefficient,
        )
    indices = np.stack([np.broadcast_to(v.indices, shape).ravel() for v in array_weights])
    distinct, weight_index = np.unique(indices, axis=1, return_inverse=True)
    if product.affine:
        # Make weights of the same coordinates adjacent, for long runs in the run-length CSR.
        weight_indices, source_rows = np.broadcast_arrays(
            weight_index.reshape(shape), product.affine[0].indices
        )
        min_source_row = np.full(distinct.shape[1], source_rows.max())
        np.minimum.at(min_source_row, weight_indices, source_rows)
        order = np.argsort(min_source_row, kind="stable")
        distinct, weight_index = distinct[:, order], np.argsort(order)[weight_index]
    weights = tuple(v._replace(indices=k) for v, k in zip(array_weights, distinct, strict=True))
    return (
        _multiply_weights(weights, distinct.shape[1:]) * scalar,
        weight_index.reshape(shape),
        coefficient,
    )


def _multiply_transposed(left: sparse.csr_array, right: sparse.csr_array) -> sparse.coo_array:
    """Return `left.T @ right`."""
    if all(v.nnz >= _MIN_DENSE_FRACTION * math.prod(v.shape) for v in (left, right)):
        return sparse.coo_array(left.toarray().T @ right.toarray())
    return sparse.coo_array(sparse.csr_array(left.T) @ right)


def has_excessive_fill(product: Product) -> bool:
    """Return whether `product` is -|Kx - y|^2 and its expansion has far more nonzeros than K.

    K'K fills in for tomography, and a weight per row of K needs a matrix per row. Such a product is
    cheaper to evaluate from its residuals, in the non-quadratic term.
    """
    if len(product.affine) < 2 or product.affine[0].source is not product.affine[1].source:
        return False
    K = sparse.csr_array(product.affine[0].source[:, :-1])
    if (product.coefficient > 0).any():
        return False
    weight_count = max((len(np.unique(v.indices)) for v in product.weights), default=1)
    weighted_fill = np.sum(np.diff(K.indptr) ** 2.0) * min(weight_count / K.shape[0], 1)
    if weight_count > 1 and weighted_fill > max(_MIN_FILL / 100, _FILL_RATIO * K.nnz):
        return True
    if K.shape[1] ** 2 < _MIN_FILL:
        return False
    stride = max(K.shape[1] // 50, 1)
    fill = stride * (abs(K[:, ::stride]).T @ abs(K)).nnz
    return fill > max(_MIN_FILL, _FILL_RATIO * K.nnz)


class QuadraticTermList:
    """Accumulates terms weight_p (constant_p + linear_p'x - x'A_p x / 2). Term 0 has weight 1.

    `weights` are graphs whose flattened entries concatenate to the weights. `owners[p]` is the
    random variable or potential whose log density contains term p.
    """

    def __init__(self, size: int) -> None:
        self.size, self.weights, self.owners = size, [pt.constant(1.0, dtype="float64")], [None]
        empty = np.zeros(0, dtype=np.int32)
        self._A, self._linear = [(empty, empty, empty, np.zeros(0))], [(empty, empty, np.zeros(0))]

    def add_product(self, product: Product, shape: tuple[int, ...], owner: Any) -> None:
        """Add the sum of the entries of `product`, broadcast to `shape`, as terms of `owner`."""
        repeat_count = math.prod(shape) / max(math.prod(product.shape[:-1]), 1)
        weights, term_index, coefficient = _index_weights(product)
        first_index = len(self.owners) if product.weights else 0
        if product.weights:
            self.weights.append(weights)
            self.owners += [owner] * (term_index.max() + 1)
        unit = sparse.csr_array(([1.0], ([0], [self.size])), (1, self.size + 1))
        left_factor, right_factor = (*product.affine, *[Entries(unit, np.zeros(1, int))] * 2)[:2]
        arrays = np.broadcast_arrays(
            coefficient * repeat_count,
            term_index + first_index,
            left_factor.indices,
            right_factor.indices,
        )
        kept = arrays[0] != 0
        values, term_index, i, j = (v[kept] for v in arrays)
        if not len(values):
            return
        left, right = sparse.diags_array(values) @ left_factor.source[i], right_factor.source[j]
        # Split each column of `left` by term, so that one product gives the entries of all terms.
        term_columns = np.repeat(term_index, np.diff(left.indptr)) * (self.size + 1) + left.indices
        keys, column = np.unique(term_columns, return_inverse=True)
        V = _multiply_transposed(
            sparse.csr_array((left.data, column, left.indptr), (len(i), len(keys))), right
        )
        term_index, row = (v.astype(np.int32)[V.row] for v in np.divmod(keys, self.size + 1))
        symmetric = left_factor.source is right_factor.source and np.array_equal(i, j)
        self._record_entries(term_index, row, V.col, V.data, symmetric)

    def _record_entries(
        self, term_index: Array, i: Array, j: Array, values: Array, symmetric: bool
    ) -> None:
        """Add sum(values * z[i] * z[j]), where z = (x, 1), to the terms at `term_index`."""
        is_linear = np.maximum(i, j) == self.size
        self._linear.append((term_index[is_linear], np.minimum(i, j)[is_linear], values[is_linear]))
        kept = ~is_linear
        if not np.diff(term_index).any():
            diagonal = kept & (i == j)
            sqrt_diagonal = np.sqrt(
                np.abs(np.bincount(i[diagonal], values[diagonal], self.size + 1))
            )
            kept &= ~(np.abs(values) <= NEGLIGIBLE_FRACTION * sqrt_diagonal[i] * sqrt_diagonal[j])
        term_index, i, j, values = term_index[kept], i[kept], j[kept], values[kept]
        entries = (
            [(term_index, i, j, -2 * values)]
            if symmetric
            else [(term_index, i, j, -values), (term_index, j, i, -values)]
        )
        self._A += entries

    def pop_matrix_entries(self) -> tuple[Array, ...]:
        """Return the arrays (p, i, j, value) of the entries A_p[i, j], and release them."""
        entries, self._A = tuple(map(np.concatenate, zip(*self._A, strict=True))), []
        return entries

    def build_linear_coefficients(self) -> tuple[sparse.csr_array, Array]:
        """Return the linear coefficients (size, term_count) and the constants (term_count,)."""
        term_index, i, values = map(np.concatenate, zip(*self._linear, strict=True))
        coefficients = sparse.csr_array(
            (values, (i, term_index)), (self.size + 1, len(self.owners))
        )
        return coefficients[:-1], coefficients[[-1]].toarray()[0]
