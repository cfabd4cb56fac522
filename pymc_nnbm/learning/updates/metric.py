"""The metric for parameter steps: the Fisher information plus the ridge penalty and damping."""

import numpy as np
from scipy import linalg

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.learning.hidden import compute_hidden_means
from pymc_nnbm.learning.updates.basis import BATCH_SIZE, MAX_FOR_FISHER, Basis, accumulate_moments

# Above this parameter count the Fisher information dominates the cost, so it uses float32.
_MAX_FOR_FLOAT64 = 1500
# Keeps the metric definite where particles carry no information, as for a unit that is always 0.
_MIN_DAMPING = 1e-6


class Metric:
    """Maps a step, whose squared norm is about twice its KL divergence, to a change in `basis`.

    The Fisher information is estimated from the particles `visible` (particles, n), so it is valid
    only near them, and only for small changes in hidden units. `set_damping` adds multiples of the
    squared norms of the change in A, which determines the energy far from the particles, and of the
    change in the hidden fields. Unless `is_dense`, the metric is a diagonal preconditioner.
    """

    def __init__(self, model: Target, visible: Array, ridge: Array) -> None:
        self.basis = basis = Basis(visible, model.n - visible.shape[1])
        self.is_dense = basis.size <= MAX_FOR_FISHER
        whitening = basis.whitening[:-1, :-1]
        self._ridge, self._ridge_diagonal = (whitening.T * ridge) @ whitening, np.zeros(basis.size)
        dtype = np.float64 if basis.size <= _MAX_FOR_FLOAT64 else np.float32
        self._relative_jitter = 1e-9 if dtype is np.float64 else 1e-5
        if self.is_dense:
            visible = visible[: max(6 * basis.size, 10_000)]
            whitened, h = basis.whiten_rows(visible), compute_hidden_means(model, visible)
            whitened, h = whitened.astype(dtype), h.astype(dtype)
            batches = (
                basis.compute_statistics(whitened[i : i + BATCH_SIZE], h[i : i + BATCH_SIZE])
                for i in range(0, len(whitened), BATCH_SIZE)
            )
            self._fisher = accumulate_moments(batches)[1]
        for precision, indices, factor in zip(
            basis.axis_precisions, *basis.locate_entries(), strict=True
        ):
            block = precision * self._ridge * np.outer(factor, factor)
            if self.is_dense:
                self._fisher[np.ix_(indices, indices)] += block
            else:
                self._ridge_diagonal[indices] += np.diag(block)
        self._damping = (np.nan, np.nan)

    def compute_ridge_term(self, V: Array) -> Array:
        """Return the ridge's addition to the data's mean of uu' when the energy gains u'Vu/2."""
        half = np.pad((self._ridge @ V[:-1, :-1]) * self.basis.axis_precisions, (0, 1))
        return half + half.T

    def set_damping(self, damping: tuple[float, float]) -> None:
        """Set the `damping` of the visible and hidden parameters, and refactorize if it changed."""
        if damping == self._damping:
            return
        self._damping, self.damping_diagonal = (
            damping,
            np.array(damping) @ self.basis.damping_weights + _MIN_DAMPING,
        )
        self._scale = np.sqrt(1 + self.damping_diagonal + self._ridge_diagonal)
        if self.is_dense:
            damped = self._fisher + np.diag(
                self.damping_diagonal + self._relative_jitter * np.diag(self._fisher)
            )
            self._cholesky = linalg.cholesky(
                damped, lower=True, overwrite_a=True, check_finite=False
            )

    def to_change(self, step: Array) -> Array:
        """Return the change (size,) in `basis` that corresponds to `step` (size,)."""
        if not self.is_dense:
            return step / self._scale
        return linalg.solve_triangular(
            self._cholesky, step, trans=1, lower=True, check_finite=False
        )

    def to_step_gradient(self, gradient: Array) -> Array:
        """Convert `gradient` (..., size) from change coordinates to step coordinates."""
        if not self.is_dense:
            return gradient / self._scale
        return linalg.solve_triangular(self._cholesky, gradient.T, lower=True, check_finite=False).T
