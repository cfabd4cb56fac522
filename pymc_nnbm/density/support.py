"""The region in which a density is positive."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pymc_nnbm.density.linalg import add_diagonal
from pymc_nnbm.density.matrix import encode_runs
from pymc_nnbm.kernels.linalg.inequalities import PackedInequalities
from pymc_nnbm.kernels.runtime.jit import Array

# A point that is moved inside an inequality keeps this fraction of the interior point's slack, so
# that rounding cannot make it infeasible again.
_MIN_SLACK_FRACTION = 1e-9
_EMPTY_MATRIX = encode_runs(sparse.csr_array((0, 0)))
_NO_INEQUALITIES = PackedInequalities(
    _EMPTY_MATRIX, _EMPTY_MATRIX, np.zeros((1, 0)), np.zeros((1, 0))
)


@dataclass(frozen=True, eq=False)
class Inequalities:
    """lower <= F x <= upper. `interior_point` strictly satisfies both these and the box.

    All rows share F (m, n). The other arrays have a leading axis of length rows or 1.
    """

    F: sparse.csr_array
    lower: Array
    upper: Array
    interior_point: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.lower, self.upper, self.interior_point

    @cached_property
    def dense(self) -> Array:
        return self.F.toarray()

    def multiply_vectors(self, x: Array) -> Array:
        """Return F x (..., m), for x of shape (..., n)."""
        if 10 * self.F.nnz > np.prod(self.F.shape):
            return x @ self.dense.T
        return (self.F @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], -1)

    def move_inside(self, x: Array, scale: Array) -> Array:
        """Return x moved toward `interior_point` until it is about `scale` inside each inequality.

        `scale` is a distance for each coordinate, and broadcasts against x.
        """
        values, center = self.multiply_vectors(x), self.multiply_vectors(self.interior_point)
        slack = np.where(values < center, center - self.lower, self.upper - center)
        margin = np.sqrt(
            replace(self, F=self.F**2).multiply_vectors(np.broadcast_to(scale, x.shape) ** 2)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            allowed = slack - np.clip(margin, _MIN_SLACK_FRACTION * slack, slack / 4)
            fraction = np.fmin.reduce(
                allowed / np.abs(values - center), -1, keepdims=True, initial=1
            )
        return np.where(fraction < 1, self.interior_point + fraction * (x - self.interior_point), x)


@dataclass(frozen=True, eq=False)
class Support:
    """The box lower <= x <= upper, intersected with any `inequalities`.

    Bounds are (rows, n), or (1, n) if all rows share them. A bound may be infinite, and a
    coordinate whose bounds are equal is fixed. The *forms* of x are its coordinates followed by F
    x, so the support is the set in which every form lies between its `limits`.

    If x reparametrizes other coordinates, such as increments for a curve, `monitored_forms` (k, n)
    gives some of those up to a constant. They can mix slowly even if no coordinate of x does.
    """

    lower: Array
    upper: Array
    inequalities: Inequalities | None = None
    monitored_forms: Array | None = None

    @classmethod
    def from_bounds(cls, lower: Array | float, upper: Array | float, n: int) -> Support:
        """Return the box with bounds `lower` and `upper`, each broadcast to (rows, n)."""
        return cls(broadcast_to_rows(lower, n), broadcast_to_rows(upper, n))

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The lower and upper bounds of the box."""
        return self.lower, self.upper

    @property
    def width(self) -> Array:
        return self.upper - self.lower

    @property
    def chord_lengths(self) -> Array:
        """The support's extent along each axis, through the interior point of any inequalities."""
        if (inequalities := self.inequalities) is None:
            return self.width
        F, values = (
            inequalities.F.tocoo(),
            inequalities.multiply_vectors(inequalities.interior_point),
        )
        gaps = np.array(
            np.broadcast_arrays(values - inequalities.lower, inequalities.upper - values)
        )
        steps = np.where(F.data > 0, gaps[..., F.row], gaps[::-1, :, F.row]) / np.abs(F.data)
        ends = (
            inequalities.interior_point - self.lower,
            self.upper - inequalities.interior_point,
            steps[0, :, :1],
        )
        distances = np.array(np.broadcast_arrays(*ends)[:2])
        np.minimum.at(distances.T, F.col, steps.T)
        return distances.sum(0)

    @property
    def is_bounded(self) -> Array:
        """A mask of the coordinates whose lower and upper bounds are both finite."""
        return np.isfinite(self.width)

    @property
    def inequality_count(self) -> int:
        return 0 if self.inequalities is None else self.inequalities.F.shape[0]

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """The lower and upper limits of the forms, each of shape (rows, n + m)."""
        if self.inequalities is None:
            return self.lower, self.upper
        return _concatenate_columns(self.lower, self.inequalities.lower), _concatenate_columns(
            self.upper, self.inequalities.upper
        )

    def compute_forms(self, x: Array) -> Array:
        """Return x (..., n) concatenated with F x, of shape (..., n + m)."""
        return (
            x
            if self.inequalities is None
            else np.concatenate([x, self.inequalities.multiply_vectors(x)], -1)
        )

    def compute_form_gradient(self, nu: Array) -> Array:
        """Return the gradient (..., n) in x of nu'forms(x), for `nu` of shape (..., n + m)."""
        n = self.lower.shape[1]
        return (
            nu if self.inequalities is None else nu[..., :n] + nu[..., n:] @ self.inequalities.dense
        )

    def add_form_curvature(self, A: Array, tau: Array) -> Array:
        """Return A plus the Hessian in x of sum(tau forms(x)^2) / 2, for `tau` (..., n + m)."""
        if self.inequalities is None:
            return add_diagonal(A, tau)
        n, F = self.lower.shape[1], self.inequalities.dense
        return add_diagonal(A, tau[..., :n]) + (F.T * tau[..., None, n:]) @ F

    @cached_property
    def packed_inequalities(self) -> PackedInequalities:
        if (inequalities := self.inequalities) is None:
            return _NO_INEQUALITIES
        bounds = map(np.ascontiguousarray, (inequalities.lower, inequalities.upper))
        return PackedInequalities(
            encode_runs(inequalities.F), encode_runs(inequalities.F.T), *bounds
        )

    def select_rows(self, rows: slice | Array) -> Support:
        """Return the support of the selected `rows`. Arrays that all rows share are unchanged."""

        def select_arrays(arrays: tuple[Array, ...]) -> list[Any]:
            return [v[rows] if len(v) > 1 else v for v in arrays]

        inequalities = self.inequalities and Inequalities(
            self.inequalities.F, *select_arrays(self.inequalities.arrays)
        )
        lower, upper = select_arrays(self.arrays)
        return Support(lower, upper, inequalities, self.monitored_forms)

    def contains_point(self, x: Array) -> Array:
        """Return whether each point of x (..., rows, n) lies in the support."""
        forms, (lower, upper) = self.compute_forms(x), self.limits
        return ((forms >= lower) & (forms <= upper)).all(-1)

    def project_point(self, x: Array) -> Array:
        """Return a point of the support near x (..., rows, n). For a box it is the nearest."""
        x = np.clip(x, self.lower, self.upper)
        return x if self.inequalities is None else self.inequalities.move_inside(x, np.zeros(1))

    def project_to_interior(self, x: Array, scale: Array) -> Array:
        """Like `project_point`, but stay about `scale` inside the boundary.

        A likelihood may be singular on the boundary.
        """
        margin = np.minimum(scale, self.width / 4)
        x = np.clip(x, self.lower + margin, self.upper - margin)
        return x if self.inequalities is None else self.inequalities.move_inside(x, margin)

    def shift_origin(self, origin: Array) -> Support:
        """Return the support of x - `origin`."""
        if (inequalities := self.inequalities) is not None:
            forms = inequalities.multiply_vectors(origin)
            inequalities = Inequalities(
                inequalities.F,
                inequalities.lower - forms,
                inequalities.upper - forms,
                inequalities.interior_point - origin,
            )
        return Support(self.lower - origin, self.upper - origin, inequalities, self.monitored_forms)

    def append_coordinates(self, count: int) -> Support:
        """Return the support with `count` unbounded coordinates appended."""
        infinite = np.full((1, count), np.inf)
        if (inequalities := self.inequalities) is not None:
            F = sparse.hstack(
                [inequalities.F, sparse.csr_array((self.inequality_count, count))], "csr"
            )
            inequalities = replace(
                inequalities,
                F=F,
                interior_point=_concatenate_columns(
                    inequalities.interior_point, np.zeros((1, count))
                ),
            )
        return Support(
            _concatenate_columns(self.lower, -infinite),
            _concatenate_columns(self.upper, infinite),
            inequalities,
        )

    def pin_coordinates(self, x: Array, free: Array) -> Support:
        """Return the box with the coordinates outside the mask `free` fixed at their values in x.

        Inequalities are dropped.
        """
        return Support(np.where(free, self.lower, x), np.where(free, self.upper, x))


def _concatenate_columns(left: Array, right: Array) -> Array:
    """Concatenate two 2-D arrays along their columns, broadcasting their rows."""
    rows = max(len(left), len(right))
    return np.hstack([np.broadcast_to(v, (rows, v.shape[1])) for v in (left, right)])


def broadcast_to_rows(values: Array | float, n: int) -> Array:
    """Return a scalar, vector or stack of vectors as a new float64 array (rows, n)."""
    return np.ascontiguousarray(np.add(values, np.zeros(n)).reshape(-1, n))
