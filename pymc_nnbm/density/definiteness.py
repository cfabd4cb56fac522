"""Tests of positive definiteness for dense and sparse matrices, invariant to diagonal scaling."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pymc_nnbm.kernels.runtime.jit import Array

# With a unit diagonal, curvature below this is indistinguishable from rounding error.
CURVATURE_TOLERANCE = 1e-13
# Conjugate gradients converge in few steps for a well-conditioned matrix, and are the fallback if
# the band is too wide to factor. The band of a second-order prior on 256 x 256 just fits.
_INITIAL_STEPS, _FALLBACK_STEPS, _MAX_IN_BAND = 300, 20_000, 4e7


def scale_to_unit_diagonal(A: Array) -> tuple[Array, Array]:
    """Return S A S, whose nonzero diagonal entries have magnitude 1, and the diagonal of S."""
    diagonal = np.abs(A.diagonal() if sparse.issparse(A) else np.einsum("...ii->...i", A))
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    return A * scale[..., None, :] * scale[..., :, None], scale


def _run_conjugate_gradients(A: sparse.csr_array, max_steps: int) -> bool:
    """Return whether conjugate gradients converge within `max_steps`, at positive curvature.

    For a random right-hand side, that shows that A is positive definite: the residual's component
    along an eigenvector with a negative eigenvalue could never shrink.
    """
    residual = np.random.default_rng(0).standard_normal(A.shape[0])
    step, squared_norm = residual.copy(), residual @ residual
    for _ in range(min(20 * A.shape[0], max_steps)):
        product = A @ step
        if step @ product <= CURVATURE_TOLERANCE * (step @ step):
            return False
        residual -= squared_norm / (step @ product) * product
        previous, squared_norm = squared_norm, residual @ residual
        if squared_norm < 1e-8:
            return True
        step = residual + squared_norm / previous * step
    return False


def _has_band_cholesky(A: sparse.csr_array, margin: float) -> bool | None:
    """Return whether A - `margin` I has a Cholesky factor, or None if its band is too wide."""
    order = reverse_cuthill_mckee(A, symmetric_mode=True)
    lower = sparse.coo_array(sparse.tril(A[order][:, order]))
    band_index = lower.row - lower.col
    shape = int(band_index.max(initial=0)) + 1, A.shape[0]
    if shape[0] * shape[1] > _MAX_IN_BAND:
        return None
    band = np.full(shape, 1e-30, order="F")
    band[band_index, lower.col] = lower.data
    band[0] -= margin
    return bool(linalg.lapack.dpbtrf(band, lower=True, overwrite_ab=True)[1] == 0)


def _is_sparse_definite(A: sparse.csr_array, margin: float) -> bool:
    scaled = sparse.csr_array(scale_to_unit_diagonal(A)[0])
    if _is_diagonally_dominant(A, margin) or _is_diagonally_dominant(scaled, margin):
        return True
    if _run_conjugate_gradients(scaled, _INITIAL_STEPS):
        return True
    if (has_factor := _has_band_cholesky(scaled, margin)) is not None:
        return has_factor
    return _run_conjugate_gradients(scaled, _FALLBACK_STEPS)


def _is_diagonally_dominant(A: sparse.csr_array, margin: float) -> bool:
    """Return whether Gershgorin's theorem bounds the eigenvalues below by `margin`.

    The eigenvalues are those of A scaled to a unit diagonal.
    """
    diagonal = A.diagonal()
    surplus = 2 * diagonal - abs(A) @ np.ones(len(diagonal))
    return bool((surplus >= margin * diagonal).all() and (margin < 0 or diagonal.all()))


def is_definite(A: Array, margin: float = CURVATURE_TOLERANCE) -> bool:
    """Return whether every eigenvalue of A, scaled to a unit diagonal, exceeds `margin`."""
    if sparse.issparse(A):
        return _is_sparse_definite(sparse.csr_array(A), margin)
    A = scale_to_unit_diagonal(A)[0]
    try:
        # Products of tiny entries are subnormal, which slows the factorization tenfold.
        np.linalg.cholesky(A + (1e-30 - margin * np.eye(A.shape[-1])))
    except np.linalg.LinAlgError:
        return False
    return True
