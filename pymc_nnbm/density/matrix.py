"""The symmetric matrix of a quadratic form: dense or sparse, fixed or a weighted sum of terms."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pymc_nnbm.density.definiteness import CURVATURE_TOLERANCE, is_definite
from pymc_nnbm.kernels.linalg.packed import RunLengthCSR
from pymc_nnbm.kernels.runtime.jit import Array

# Entries below this fraction of the diagonal are lost in rounding, so the kernels omit them.
NEGLIGIBLE_FRACTION = 1e-17
# Multiplying by this many zeros costs less than starting a new run of columns.
_MAX_GAP = 8
# Up to this n, a weighted sum is stored dense, so that moves that factorize it can be tried.
_MAX_ALWAYS_DENSE = 1000


@dataclass(frozen=True, eq=False)
class Matrix:
    """`entries` is a CSR matrix, or an array (rows, n, n), or (1, n, n) if all rows share it."""

    entries: Any

    @classmethod
    def from_array(cls, A: Any) -> Matrix:
        """Wrap a sparse A, or copy a dense A (..., n, n) to a float64 array (rows, n, n)."""
        if sparse.issparse(A):
            return cls(A)
        return cls(np.array(A, dtype=float, order="C").reshape(-1, *np.shape(A)[-2:]))

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.entries, np.ndarray)

    @property
    def is_shared(self) -> bool:
        return self.is_sparse or len(self.entries) == 1

    @cached_property
    def diagonal(self) -> Array:
        if self.is_sparse:
            return self.entries.diagonal()[None]
        return np.einsum("rii->ri", self.entries).copy()

    @cached_property
    def is_diagonal(self) -> bool:
        values = self.entries.data if self.is_sparse else self.entries
        return np.count_nonzero(values) == np.count_nonzero(self.diagonal)

    @cached_property
    def is_well_conditioned(self) -> bool:
        """Whether the eigenvalues at a unit diagonal exceed 1e-9, so that the inverse is usable."""
        return is_definite(self.entries, 1e-9)

    @cached_property
    def is_semidefinite(self) -> bool:
        if (self.diagonal < 0).any():
            return False
        return self.is_well_conditioned or is_definite(self.entries, -CURVATURE_TOLERANCE)

    def select_rows(self, rows: slice | Array) -> Matrix:
        return self if self.is_shared else Matrix(self.entries[rows])

    def multiply_vectors(self, x: Array) -> Array:
        """Return Ax, for x of shape (..., rows, n)."""
        if self.is_sparse:
            return (self.entries @ x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape)
        if self.is_shared:
            return (x.reshape(-1, x.shape[-1]) @ self.entries[0]).reshape(x.shape)
        return np.einsum("rij,...rj->...ri", self.entries, x)

    def compute_half_quadratic(self, x: Array) -> Array:
        """Return x'Ax/2, for x of shape (..., rows, n)."""
        return np.einsum("...i,...i->...", self.multiply_vectors(x), x) / 2

    @cached_property
    def runs(self) -> RunLengthCSR:
        """The matrices of all rows, stacked vertically, in run-length CSR format."""
        if self.is_sparse:
            return encode_runs(self.entries)
        n, scale = self.entries.shape[-1], np.sqrt(np.abs(self.diagonal))
        matrix_rows = self.entries.reshape(-1, n)
        if n > 4 * _MAX_GAP:
            is_kept = (
                np.abs(self.entries) > (NEGLIGIBLE_FRACTION * scale)[:, None] * scale[..., None]
            )
            if 4 * np.count_nonzero(is_kept) < 3 * is_kept.size:
                row, column = np.nonzero(is_kept.reshape(-1, n))
                return encode_runs(
                    sparse.csr_array((matrix_rows[row, column], (row, column)), matrix_rows.shape)
                )
        row_pointers = np.arange(len(matrix_rows) + 1, dtype=np.uint64)
        return RunLengthCSR(
            row_pointers,
            0 * row_pointers[1:],
            n * row_pointers,
            np.ascontiguousarray(matrix_rows).ravel(),
        )


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """sum_p weights[p] A_p, over `rows` blocks of coordinates that no term couples.

    `stacked` concatenates the terms horizontally, each with only the columns that it involves. Its
    column s is column `coordinate[s]` of term `part[s]`.
    """

    stacked: sparse.csr_array
    term_index: Array
    coordinate: Array
    rows: int

    @classmethod
    def from_entries(
        cls, term_index: Array, i: Array, j: Array, values: Array, size: int, rows: int
    ) -> WeightedSum:
        """Build the sum from the entries A_p[i, j] = `values`, with p = `term_index`.

        Duplicate entries are added. `size` is the length of x.
        """
        keys, column = np.unique(term_index * np.int64(size) + j, return_inverse=True)
        stacked = sparse.csr_array((values, (i, column)), (size, len(keys)))
        return cls(stacked, keys // size, keys % size, rows)

    @cached_property
    def term_diagonal(self) -> Array:
        """For each column of `stacked`, the entry that lies on its term's diagonal."""
        columns = np.arange(len(self.term_index))
        return self.stacked[self.coordinate, columns] if len(columns) else np.zeros(0)

    def compute_sparse_sum(self, weights: Array) -> sparse.csr_array:
        """Return the sum with these `weights` as a CSR matrix (size, size)."""
        stacked, size = self.stacked, self.stacked.shape[0]
        values = stacked.data * weights[self.term_index][stacked.indices]
        A = sparse.csr_array(
            (values, self.coordinate[stacked.indices], stacked.indptr.copy()), (size, size)
        )
        A.sum_duplicates()
        A.eliminate_zeros()
        return A

    def build_matrix(self, weights: Array) -> Matrix:
        """Return the sum with these `weights`: dense unless it is one large, sparse block."""
        A, size = self.compute_sparse_sum(weights), self.stacked.shape[0]
        n = size // self.rows
        if self.rows == 1 and n > _MAX_ALWAYS_DENSE and 8 * A.nnz < n * n:
            return Matrix(A)
        dense = sparse.csr_array((A.data, A.indices % n, A.indptr), (size, n)).toarray()
        dense = dense.reshape(self.rows, n, n)
        return Matrix(dense[:1].copy() if (dense == dense[:1]).all() else dense)


def encode_runs(matrix: Any) -> RunLengthCSR:
    """Return the sparse `matrix` in the kernels' run-length CSR format."""
    A = sparse.csr_array(matrix)
    A.sum_duplicates()
    stride = np.diff(A.indices, prepend=0)
    starts_run = np.append(stride > _MAX_GAP, True)
    starts_run[A.indptr] = True
    value_index = np.cumsum(np.append(np.where(starts_run[:-1], 1, stride), 1)) - 1
    values = np.zeros(value_index[-1])
    values[value_index[:-1]] = A.data
    starts = np.flatnonzero(starts_run)
    layout = np.searchsorted(starts, A.indptr), A.indices[starts[:-1]], value_index[starts]
    first, column, offset = (np.array(v, dtype=np.uint64) for v in layout)
    return RunLengthCSR(first, column, offset, values)
