"""A basis for parameter changes in which the likelihood is well conditioned."""

from collections.abc import Iterable

import numpy as np
from scipy import linalg

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array

# The largest parameter count with an explicit Fisher information, whose memory is quadratic in it.
MAX_FOR_FISHER = 3000
# The number of rows whose sufficient statistics are in memory at once.
BATCH_SIZE = 2000


class Basis:
    """Represents a parameter change as a vector (size,) that packs two matrices, V and H.

    With u the whitened visible units followed by a constant 1, a change adds u'Vu/2 to the energy
    and u'H to the hidden fields. Under a Gaussian, its entries have unit Fisher information.
    The whitening is estimated from the rows `visible` (rows, n).
    """

    def __init__(self, visible: Array, hidden_count: int) -> None:
        self.n, self.hidden_count = visible.shape[1], hidden_count
        n, subsample = self.n, visible[:20_000]
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(subsample.T)))
        variances = np.maximum(variances, 1e-13 * variances[-1])
        factor = axes / np.sqrt(variances)
        self.whitening = np.block([[factor, np.zeros((n, 1))], [-subsample.mean(0) @ factor, 1]])
        self._i, self._j = (index[:-1] for index in np.triu_indices(n + 1))
        self._entry_scale = np.where(self._i == self._j, 0.5**0.5, 1.0)
        # Each entry's squared effect on A and b in standard units. b has a low weight, because A
        # dominates the energy far from the data.
        precisions = np.append(1 / variances, 0.1)
        self.damping_weights = linalg.block_diag(
            precisions[self._i] * precisions[self._j], np.ones((1, (n + 1) * hidden_count))
        )
        self.axis_precisions = precisions[:n]
        self.size = len(self._i) + (n + 1) * hidden_count

    def whiten_rows(self, z: Array, constant: Array | float = 1.0) -> Array:
        """Return u (rows, n + 1) for `z` (rows, n). `constant` is 1 at points, 0 for directions."""
        return z @ self.whitening[:-1] + np.multiply.outer(constant, self.whitening[-1])

    def unpack_change(self, change: Array) -> tuple[Array, Array]:
        """Return V (n + 1, n + 1) and H (n + 1, hidden_count) for `change` (size,)."""
        upper = np.zeros((self.n + 1, self.n + 1))
        upper[self._i, self._j] = change[: len(self._i)] * self._entry_scale
        return upper + upper.T, 4 * change[len(self._i) :].reshape(self.n + 1, self.hidden_count)

    def pack_moments(self, second_moment: Array, cross_moment: Array) -> Array:
        """Return the energy's gradient (size,) in the change, from the means of uu' and uh'."""
        return np.append(second_moment[self._i, self._j] * self._entry_scale, -4 * cross_moment)

    def compute_statistics(self, whitened: Array, h: Array) -> Array:
        """Return `pack_moments` for each row of `whitened` and hidden units `h`: (rows, size)."""
        whitened, h = np.ascontiguousarray(whitened.T), np.ascontiguousarray(h.T)
        products = (
            whitened[self._i]
            * whitened[self._j]
            * self._entry_scale[:, None].astype(whitened.dtype)
        )
        return np.concatenate(
            [
                products,
                (-4 * whitened[:, None] * h).reshape(len(whitened) * len(h), whitened.shape[1]),
            ]
        ).T

    def locate_entries(self) -> tuple[Array, Array]:
        """Return the index in a change and the scale factor of each entry of V[:n, :n]."""
        indices = np.zeros((self.n + 1, self.n + 1), dtype=int)
        indices[self._i, self._j] = indices[self._j, self._i] = np.arange(len(self._i))
        return indices[:-1, :-1], np.where(np.eye(self.n), 2**0.5, 1.0)

    def apply_change(self, model: Target, change: Array) -> Target:
        """Return a copy of `model` with `change` (size,) added to its A and b."""
        V, H = self.unpack_change(change)
        V, H, n = self.whitening @ V @ self.whitening.T, self.whitening @ H, self.n
        A, b = model.A[0].copy(), model.b[0] + np.append(-V[:n, n], H[n])
        A[:n, :n] += (V[:n, :n] + V[:n, :n].T) / 2
        A[:n, n:] -= H[:n]
        A[n:, :n] -= H[:n].T
        return model.replace_parameters(A, b)

    @property
    def origin_statistics(self) -> Array:
        """The statistics (size,) at z = 0. They give a change's constant, which A and b omit."""
        return self.compute_statistics(self.whitening[-1:], np.zeros((1, self.hidden_count)))[0]


def accumulate_moments(batches: Iterable[Array]) -> tuple[Array, Array]:
    """Return the mean (k,) and covariance (k, k) of the rows in `batches`, each (rows, k)."""
    row_count, total, products = 0, np.zeros(1), np.zeros(1)
    for batch in batches:
        row_count, total = row_count + len(batch), total + batch.sum(0, dtype=float)
        products = products + batch.T @ batch
    return total / row_count, products / row_count - np.outer(total, total) / row_count**2
