"""The density exp(-x'Ax/2 + b'x) on a support, for one problem or for many independent rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.support import Support, broadcast_to_rows
from pymc_nnbm.kernels.linalg.descent import update_coordinates
from pymc_nnbm.kernels.linalg.packed import PackedQuadratic
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.runtime.pointers import to_struct

# The maximum n for algorithms that take O(n^3) time and store several n x n arrays.
MAX_DENSE = 5000


class Centered(NamedTuple):
    """The `target` of x - `origin`. The original log Z is its log Z plus `log_density_offset`."""

    target: Target
    origin: Array
    log_density_offset: Array


@dataclass(frozen=True, eq=False)
class Target:
    """A batch of densities. `b` is (rows, n); it, `matrix` or `support` may have one shared row.

    Targets compare equal by value.
    """

    matrix: Matrix
    b: Array
    support: Support

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Target)
            and len(self._arrays) == len(other._arrays)
            and all(
                left.shape == right.shape and left.tobytes() == right.tobytes()
                for left, right in zip(self._arrays, other._arrays, strict=True)
            )
        )

    def __hash__(self) -> int:
        return hash((self._arrays[0].flat[:64].tobytes(), self.b.flat[:64].tobytes()))

    @property
    def _arrays(self) -> tuple[Array, ...]:
        entries = (self.A.data, self.A.indices, self.A.indptr) if self.is_sparse else (self.A,)
        inequalities = self.support.inequalities
        inequality_arrays = (
            ()
            if inequalities is None
            else (inequalities.dense, inequalities.lower, inequalities.upper)
        )
        return *entries, self.b, *self.support.arrays, *inequality_arrays

    @classmethod
    def from_arrays(cls, A: Any, b: Array, lower: Array | float, upper: Array | float) -> Target:
        """Build a target from validated arrays, with or without a leading axis of rows."""
        n = np.shape(b)[-1]
        return cls(
            Matrix.from_array(A), broadcast_to_rows(b, n), Support.from_bounds(lower, upper, n)
        )

    def replace_parameters(self, A: Any, b: Array) -> Target:
        """Return a target with the given A and b on the same support."""
        return Target(Matrix.from_array(A), broadcast_to_rows(b, self.n), self.support)

    @property
    def A(self) -> Any:
        """A CSR matrix, or an array (rows, n, n)."""
        return self.matrix.entries

    @property
    def n(self) -> int:
        return self.b.shape[1]

    @cached_property
    def rows(self) -> int:
        return max(len(v) for v in (self.diagonal, self.b, *self.support.limits))

    @property
    def is_sparse(self) -> bool:
        return self.matrix.is_sparse

    @property
    def diagonal(self) -> Array:
        return self.matrix.diagonal

    @property
    def is_diagonal(self) -> bool:
        """Whether the coordinates are independent."""
        return self.matrix.is_diagonal and self.support.inequalities is None

    @property
    def is_log_concave(self) -> bool:
        return self.matrix.is_semidefinite

    def select_rows(self, rows: slice | Array) -> Target:
        """Return the target of the selected `rows`."""
        b = self.b[rows] if len(self.b) > 1 else self.b
        return Target(self.matrix.select_rows(rows), b, self.support.select_rows(rows))

    def iterate_rows(self) -> Iterator[Target]:
        return (self.select_rows(slice(row, row + 1)) for row in range(self.rows))

    def multiply_vectors(self, x: Array) -> Array:
        """Return Ax, for x of shape (..., rows, n)."""
        return self.matrix.multiply_vectors(x)

    def compute_energy(self, x: Array) -> Array:
        """Return x'Ax/2 - b'x, for x of shape (..., rows, n)."""
        return self.matrix.compute_half_quadratic(x) - np.vecdot(x, self.b)

    @cached_property
    def length(self) -> Array:
        """A length scale (rows, n) for each coordinate, which ignores the couplings in A."""
        is_concave = not self.diagonal.all() and self.is_log_concave
        length = estimate_lengths(self.diagonal, self.b, self.support, is_concave)
        return np.broadcast_to(length, (self.rows, self.n))

    @cached_property
    def corner(self) -> Array:
        """A point (rows, n) of the support near the origin. For a box it is the nearest."""
        return self.support.project_point(np.zeros((self.rows, self.n)))

    def shift_origin(self, origin: Array) -> Centered:
        """Return the target of x - `origin`, for an `origin` (rows, n)."""
        if not origin.any():
            return Centered(self, origin, np.zeros(len(origin)))
        # In extended precision, since the terms cancel.
        extended = origin.astype(np.longdouble)
        b = self.b - ((self.A @ extended.T).T if self.is_sparse else np.matvec(self.A, extended))
        shifted = Target(self.matrix, b.astype(float), self.support.shift_origin(origin))
        return Centered(shifted, origin, (np.vecdot(origin, self.b + b) / 2).astype(float))

    def shift_to_corner(self) -> Centered:
        """Shift the origin to `corner` if there may be modes, whose energies need the digits."""
        return self.shift_origin(self.corner * (self.corner.any() and not self.is_log_concave))

    def run_mean_field(self, points: Array, sweeps: int) -> tuple[Array, Array]:
        """Return means and variances after `sweeps` mean-field sweeps from `points`.

        All three arrays have shape (rows, count, n).
        """
        means, variances = np.array(points, order="C"), np.empty(points.shape)
        update_coordinates(self.packed, means, sweeps, 0.0, variances)
        return means, variances

    def condition_on(self, x: Array, unknown: Array) -> Target:
        """Return the conditionals of the entries in the mask `unknown`, given the others in x.

        Both are (rows, n), and each row must have the same number of unknown entries.
        """
        columns = unknown.nonzero()[1].reshape(len(x), -1)
        field = (self.b - self.multiply_vectors(np.where(unknown, 0.0, x)))[unknown].reshape(
            columns.shape
        )
        columns = columns[:1] if (columns == columns[0]).all() else columns
        A = self.A[0][columns[:, :, None], columns[:, None, :]]
        return Target.from_arrays(
            A, field, self.support.lower[0][columns], self.support.upper[0][columns]
        )

    @cached_property
    def packed(self) -> PackedQuadratic:
        vectors = self.diagonal, self.b, *self.support.arrays
        return to_struct(PackedQuadratic(self.matrix.runs, *map(np.ascontiguousarray, vectors)))


@np.errstate(divide="ignore")
def estimate_lengths(diagonal: Array, b: Array, support: Support, is_concave: bool) -> Array:
    """Return a length scale for each coordinate, from `diagonal`, `b` and `support`."""
    scale = np.where(diagonal > 0, 1 / np.sqrt(np.abs(diagonal)), np.inf)
    if is_concave:
        # A coordinate without curvature is exponential, however far away its other bound is.
        scale = np.where(diagonal == 0, 1 / np.abs(b), scale)
    length = np.minimum(scale, support.chord_lengths)
    length = np.where(np.isfinite(length), length, 1 / np.abs(b))
    return np.where(np.isfinite(length), length, 1.0)


def stack_parameters(
    A: Array, b: Array, lower: Array, upper: Array
) -> tuple[Target, tuple[int, ...]]:
    """Return one target from parameters whose leading axes broadcast, and their batch shape."""
    n, ranked_arrays = b.shape[-1], ((A, 2), (b, 1), (lower, 1), (upper, 1))
    if {*A.shape[-2:], lower.shape[-1], upper.shape[-1]} != {n}:
        raise ValueError(f"A has shape {A.shape} and b has shape {b.shape}, which do not match.")
    batch = np.broadcast_shapes(*(v.shape[:-rank] for v, rank in ranked_arrays))
    A, b, lower, upper = (
        v if v.size == n**rank else np.broadcast_to(v, (*batch, *(n,) * rank))
        for v, rank in ranked_arrays
    )
    return Target.from_arrays(A, b, lower, upper), batch
