"""Row and column scales that remove the user's units from a matrix of constraint coefficients."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from pymc_nnbm.kernels.runtime.jit import Array

_MAX_SWEEPS, _SWEEP_TOLERANCE = 1000, 0.01
# Up to this fraction of nonzero entries, a sparse product is faster than BLAS.
_MAX_SPARSE_FILL = 0.05


def compute_column_scales(matrix: Any) -> Array:
    """Return powers of two that balance the columns of `matrix`, whatever its rows' scales.

    Sinkhorn's iteration gives the nonzero entries of each row and column a mean magnitude of 1.
    Its limit is unique, and tiny entries barely affect it. It converges slowly along a chain of
    rows, so a weighted least squares fit of the log magnitudes (Curtis and Reid 1972) finishes it.
    """
    magnitudes = abs(sparse.csr_array(matrix))
    magnitudes.eliminate_zeros()
    magnitudes = magnitudes[np.diff(magnitudes.indptr) > 1]
    scales, used = np.ones(matrix.shape[1]), np.unique(magnitudes.indices)
    if not used.size:
        return scales
    magnitudes = magnitudes[:, used]
    entries, column_scales = magnitudes.tocoo(), scales[used]
    row_counts, column_counts = np.bincount(entries.row), np.bincount(entries.col)
    for _ in range(_MAX_SWEEPS):
        row_scales = row_counts / (magnitudes @ column_scales)
        previous, column_scales = column_scales, column_counts / (row_scales @ magnitudes)
        if np.abs(np.log(column_scales / previous)).max() < _SWEEP_TOLERANCE:
            break
    weights = np.sqrt(entries.data * row_scales[entries.row] * column_scales[entries.col]) + 1e-300
    indices = np.tile(np.arange(entries.nnz), 2), np.r_[entries.col, len(used) + entries.row]
    design = sparse.csr_array((np.tile(weights, 2), indices))
    correction = lsqr(design, -2 * weights * np.log2(weights))[0][: len(used)]
    exponents = np.log2(column_scales) + correction
    scales[used] = np.exp2(np.round(exponents - np.median(exponents)))
    return scales


def normalize_rows(matrix: Any) -> tuple[sparse.csr_array, Array]:
    """Return `matrix` with a largest magnitude of 1 in each nonzero row, and the rows' divisors."""
    matrix = sparse.csr_array(matrix)
    divisors = abs(matrix).max(1).toarray().ravel()
    divisors[divisors == 0] = 1
    return sparse.diags_array(1 / divisors) @ matrix, divisors


def _compress_matrix(matrix: Any) -> Any:
    """Return `matrix` as a sparse array if it is a large, dense one that is mostly zero."""
    is_large = isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.size > 1e5
    is_sparse = is_large and np.count_nonzero(matrix) < _MAX_SPARSE_FILL * matrix.size
    return sparse.csr_array(matrix) if is_sparse else matrix


def multiply_without_residue(left: Any, right: Any, tolerance: float) -> Any:
    """Return `left @ right`, with 0 where the terms cancel to within the relative `tolerance`."""
    left, right = _compress_matrix(left), _compress_matrix(right)
    product = left @ right
    product = product * (abs(product) > tolerance * (abs(left) @ abs(right)))
    return product.toarray() if sparse.issparse(product) else product
