"""A region defined by linear constraints, in coordinates that turn most of them into bounds.

With x = offset + N w, the equalities hold for every w. Each coordinate of w is the left-hand side
of one inequality, or else a coordinate of x, so those inequalities become a box. An ordering
becomes a box of increments, and a simplex a box with one inequality.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from pymc_nnbm.density.constraints import rows as constraint_rows
from pymc_nnbm.density.constraints.bijections import RadialMap, SoftmaxMap, build_bijection
from pymc_nnbm.density.constraints.equilibration import (
    compute_column_scales,
    multiply_without_residue,
)
from pymc_nnbm.density.constraints.feasibility import find_interior_point
from pymc_nnbm.density.constraints.rows import DEPENDENCE_TOLERANCE, ROUNDING_TOLERANCE, Rows
from pymc_nnbm.density.support import Inequalities, Support
from pymc_nnbm.kernels.runtime.jit import Array

# One pivoted QR compares rows down to this fraction of the largest weight, far above rounding.
_MIN_PIVOT = 1e-5
# Each inequality is tested for being implied by one of this many nearest inequalities.
_REDUNDANCY_CANDIDATES = 4
# Pilot runs monitor up to this many evenly spaced coordinates of x.
_MAX_MONITORED = 16
_MIN_REPORTED_SIZE = 1500
# The violation allowed in a user's point, relative to a row's terms, in float64 and float32.
TOLERANCE, SINGLE_TOLERANCE = 1e-9, 1e-5


class Equalities(NamedTuple):
    """Independent rows E x = e, and an orthonormal basis of the null space of E * unit."""

    E: Array
    e: Array
    null_space: Array


@dataclass(frozen=True, eq=False)
class Region:
    """x = `offset` + `N` w, and w = `M` x, for w in `support`. `point` is a strictly interior x.

    An integral over x, with a delta function for each equality, is exp(`log_jacobian`) times the
    integral over w. `box` is the user's bounds, and `unit` equilibrates the columns of `rows`.
    `precision` is the density's A, if that is known and semidefinite. It scales `bijection`.
    """

    rows: Rows
    box: Support
    unit: Array
    point: Array
    offset: Array
    N: Array
    M: Array
    support: Support
    log_jacobian: float
    equalities: Equalities
    precision: Array | None = None

    @classmethod
    def from_constraints(cls, constraints: Any, lower: Array, upper: Array) -> Region | None:
        """Build the region from `constraints` and validated bounds (..., n).

        Return None if there are no constraints and no pinned coordinates.
        """
        if not (constraint_rows.to_constraint_list(constraints) or (lower == upper).any()):
            return None
        n = lower.shape[-1]
        lower, upper = lower.reshape(-1, n), upper.reshape(-1, n)
        if (lower != lower[0]).any() or (upper != upper[0]).any():
            raise ValueError(
                "With constraints or pinned coordinates, all rows of a batch share one region, "
                "but `lower` or `upper` differs between rows. Give one set of bounds, or split "
                "the batch."
            )
        rows = constraint_rows.merge_parallel_rows(
            constraint_rows.collect_rows(constraints, lower[0], upper[0])
        )
        _report_progress(n, "finding an interior point and implied equalities")
        unit = compute_column_scales(rows.C)
        rows, point = find_interior_point(rows, unit)
        _report_progress(n, "removing dependent equalities")
        equalities = _select_equalities(rows.select_rows(rows.lower == rows.upper), unit)
        return _reduce_region(rows, Support(lower[:1], upper[:1]), unit, point, equalities)

    def recenter_box(self, x: Array) -> Region:
        """Return the same region, with the inequalities nearest to x (n,) as its box.

        If x is not strictly interior, return the region unchanged.
        """
        is_inequality = self.rows.lower < self.rows.upper
        if not (self.rows.compute_slack(x)[is_inequality] > 0).all():
            return self
        return _reduce_region(self.rows, self.box, self.unit, x, self.equalities)

    @property
    def dimension(self) -> int:
        return len(self.M)

    @cached_property
    def bijection(self) -> SoftmaxMap | RadialMap:
        """The map from unconstrained space to w. It maps 0 to the w of `point`."""
        A, N = self.precision, self.N
        precision = np.diag(np.abs(N).max(0) ** 2) if A is None else N.T @ A @ N
        return build_bijection(self.support, self.M @ self.point, precision)

    def to_original(self, w: Any, xp: Any = np) -> Any:
        """Return x (..., n) for w (..., dimension), computed with the array module `xp`."""
        return xp.clip(self.offset + w @ self.N.T, self.box.lower[0], self.box.upper[0])

    def to_reduced(self, x: Array) -> Array:
        """Return w for x (rows, n) in the region.

        A point that is on an inequality, up to rounding, is moved inside.
        """
        w, inequalities = x @ self.M.T, self.support.inequalities
        return self.support.project_point(
            w
            if inequalities is None
            else w + ROUNDING_TOLERANCE * (inequalities.interior_point - w)
        )

    def find_violations(self, x: Any, tolerance: float = TOLERANCE, xp: Any = np) -> Any:
        """Return a mask of the `rows` that each point x (..., n) violates by more than `tolerance`.

        `tolerance` is relative to the row's terms, including those from which `to_original`
        computes x. An equality may also have the residual that rounding leaves in `offset` and `N`.
        """
        (C, lower, upper, _), w = self.rows, xp.dot(x, self.M.T)
        terms = abs(x) + np.abs(self.offset) + xp.dot(abs(w), np.abs(self.N.T))
        values, allowed = xp.dot(x, C.T), tolerance * xp.dot(terms, np.abs(C.T))
        if (is_equality := lower == upper).any():
            residual = xp.dot(self.offset + xp.dot(w, self.N.T), C.T) - np.where(
                is_equality, lower, 0
            )
            allowed = allowed + abs(residual) * is_equality
        return ~((values + allowed >= lower) & (values - allowed <= upper))

    def is_cone(self, apex: Array) -> bool:
        """Return whether the region is invariant under scaling about `apex` (..., n)."""
        C, lower, upper, _ = self.rows
        forms, size = apex @ C.T, np.abs(apex) @ np.abs(C.T)
        return all(
            (np.isinf(v) | (np.abs(v - forms) <= ROUNDING_TOLERANCE * size)).all()
            for v in (lower, upper)
        )


def _report_progress(n: int, stage: str) -> None:
    """Log `stage`, at a level that is shown by default if the stages take seconds for this `n`."""
    level = logging.WARNING if n >= _MIN_REPORTED_SIZE else logging.DEBUG
    logging.getLogger("pymc_nnbm").log(level, "Constraints on %d coordinates: %s.", n, stage)


def _select_equalities(rows: Rows, unit: Array) -> Equalities:
    """Return the `rows` that are independent of earlier ones, which define the delta function."""
    scaled = rows.C * unit
    Q, R, order = linalg.qr(scaled.T / np.hypot.reduce(scaled, axis=1), pivoting=True)
    rank = np.count_nonzero(np.abs(R.diagonal()) > DEPENDENCE_TOLERANCE)
    if (np.abs(R.diagonal()[rank:]) > ROUNDING_TOLERANCE).any():
        raise constraint_rows.make_degeneracy_error()
    if rank == len(unit):
        raise ValueError(
            "The constraints and bounds leave only one point, so there is no density. Loosen one."
        )
    # Column k expresses a dependent row in the basis. That row replaces the last one that it uses.
    basis, tableau = order[:rank], linalg.solve_triangular(R[:rank, :rank], R[:rank, rank:])
    for k, row in enumerate(order[rank:]):
        column = tableau[:, k].copy()
        last = np.where(
            np.abs(column) > DEPENDENCE_TOLERANCE * np.abs(column).max(), basis, -1
        ).argmax()
        if basis[last] > row:
            basis[last], pivot_row = row, tableau[last] / column[last]
            tableau -= np.outer(column, pivot_row)
            tableau[last] = pivot_row
    return Equalities(rows.C[np.sort(basis)], rows.lower[np.sort(basis)], Q[:, rank:])


def _select_coordinates(rows: Rows, unit: Array, null: Array, point: Array) -> tuple[Array, Array]:
    """Return the indices of the inequalities and of the coordinates of x that together form w.

    Divided by its slack, a redundant row is a convex combination of other rows. Pivoting selects
    the longest row first, so it selects inequalities near `point` and omits the redundant ones
    (Araujo et al. 2001).
    """
    norms, slack = np.hypot.reduce(rows.C * unit, axis=1), rows.compute_slack(point)
    normals, chosen = rows.C * unit / norms[:, None], np.zeros(0, int)
    # Each pass takes the rows of one scale, and projects them out of the others.
    while (
        varying := np.flatnonzero(np.linalg.norm(normals @ null, axis=1) > DEPENDENCE_TOLERANCE)
    ).size:
        if not (slack[varying] > 0).all():
            raise constraint_rows.make_degeneracy_error()
        distance = slack[varying] / norms[varying]
        weighted = (normals[varying] @ null).T * (distance.min() / distance)
        Q, R, order = linalg.qr(weighted, pivoting=True)
        floor = np.maximum(
            _MIN_PIVOT * abs(R[0, 0]), DEPENDENCE_TOLERANCE * distance.min() / distance[order]
        )
        is_significant = np.abs(R.diagonal()) > floor[: min(R.shape)]
        rank = 1 + int(np.append(is_significant[1:], False).argmin())
        chosen, null = np.r_[chosen, varying[order[:rank]]], null @ Q[:, rank:]
    free = linalg.qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]
    return np.sort(chosen), np.sort(free)


def _reduce_region(
    rows: Rows, box: Support, unit: Array, point: Array, equalities: Equalities
) -> Region:
    """Return the `Region` whose box consists of the inequalities nearest to the interior `point`.

    The inequalities that do not become bounds remain in its support.
    """
    n, inequalities, (E, e, null) = len(unit), rows.select_rows(rows.lower < rows.upper), equalities
    _report_progress(n, f"choosing {null.shape[1]} free coordinates")
    chosen, free = _select_coordinates(inequalities, unit, null, point)
    M, infinite = np.vstack([inequalities.C[chosen], np.eye(n)[free]]), np.full(len(free), np.inf)
    square = np.vstack([E, M]) * unit
    size = np.abs(square).max(1)
    square /= size[:, None]
    inverse = _invert_without_residue(square) * unit[:, None] / size
    offset, N, reduced_point = inverse[:, : len(E)] @ e, inverse[:, len(E) :].copy(), M @ point
    point = offset + N @ reduced_point
    others = inequalities.select_rows(np.setdiff1d(np.arange(len(inequalities.C)), chosen))
    F, shift = multiply_without_residue(others.C, N, ROUNDING_TOLERANCE), others.C @ offset
    support = _build_pruned_support(
        Rows(F, others.lower - shift, others.upper - shift, others.names),
        np.r_[inequalities.lower[chosen], -infinite],
        np.r_[inequalities.upper[chosen], infinite],
        reduced_point,
    )
    combinations = N[np.count_nonzero(N, axis=1) > 1]
    support = replace(
        support, monitored_forms=combinations[:: 1 + len(combinations) // _MAX_MONITORED]
    )
    log_jacobian = float(np.log(unit).sum() - np.log(size).sum() - np.linalg.slogdet(square)[1])
    region = Region(rows, box, unit, point, offset, N, M, support, log_jacobian, equalities)
    if region.find_violations(point).any():
        raise constraint_rows.make_degeneracy_error()
    return region


def _invert_without_residue(matrix: Array) -> Array:
    """Return the inverse of `matrix`, with the entries at rounding level set to zero.

    A Newton step restores those that the product with `matrix` needs.
    """
    inverse, identity = np.linalg.inv(matrix), np.eye(len(matrix))
    inverse[np.abs(inverse) < 1e-14 * np.abs(inverse).max(0)] = 0
    augmented = np.hstack([identity, -matrix])
    residual = multiply_without_residue(
        augmented, np.vstack([identity, inverse]), ROUNDING_TOLERANCE
    )
    return inverse + multiply_without_residue(inverse, residual, ROUNDING_TOLERANCE)


def _is_implied_by_box(F: Array, g: Array, lower: Array, upper: Array) -> Array:
    """Return a mask of the rows of F w >= g that hold for all `lower` <= w <= `upper`."""
    minimum_terms = F * np.where(F > 0, lower, np.where(F < 0, upper, 0))
    return minimum_terms.sum(1) >= g - ROUNDING_TOLERANCE * np.abs(
        np.where(np.isinf(minimum_terms), 0, minimum_terms)
    ).sum(1)


def _build_pruned_support(inequalities: Rows, lower: Array, upper: Array, point: Array) -> Support:
    """Return the support of the box and `inequalities`, with interior point `point`.

    Inequalities in one coordinate become bounds, and those found to be redundant are removed.
    """
    inequalities = inequalities.select_rows(inequalities.C.any(1))
    F, g = (
        np.vstack([inequalities.C, -inequalities.C]),
        np.r_[inequalities.lower, -inequalities.upper],
    )
    F, g = (F / np.abs(F).max(1)[:, None], g / np.abs(F).max(1))
    for k in np.flatnonzero(np.count_nonzero(F, axis=1) == 1):
        lower = np.where(F[k] > 0, np.maximum(lower, g[k]), lower)
        upper = np.where(F[k] < 0, np.minimum(upper, -g[k]), upper)
    needed = np.flatnonzero(np.isfinite(g))
    needed = needed[~_is_implied_by_box(F[needed], g[needed], lower, upper)]
    # Relative to the distances to the box, so that the coordinates' units do not matter.
    distance = np.nan_to_num(np.minimum(point - lower, upper - point), posinf=0)
    proximity = np.arctan2(np.abs(F[needed]) @ distance, F[needed] @ point - g[needed])
    for k in needed[np.argsort(-proximity)[:_REDUNDANCY_CANDIDATES]]:
        if k in needed:
            # Subtract the largest and the smallest multiple of row k that cancels a coefficient.
            for reduce in np.fmax.reduce, np.fmin.reduce:
                rows = F[needed]
                ratios = np.divide(rows, F[k], np.full(rows.shape, np.nan), where=rows * F[k] > 0)
                multiple = np.nan_to_num(reduce(ratios, axis=1))
                change = rows - multiple[:, None] * F[k]
                change[np.abs(change) < ROUNDING_TOLERANCE * np.abs(rows)] = 0
                is_implied = _is_implied_by_box(change, g[needed] - multiple * g[k], lower, upper)
                needed = needed[(needed == k) | ~is_implied]
    if not needed.size:
        return Support(lower[None], upper[None])
    limits = np.full(len(g), -np.inf)
    limits[needed] = g[needed]
    low, high = limits.reshape(2, -1)
    kept = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
    remaining = Inequalities(
        sparse.csr_array(F[kept]), low[None, kept], -high[None, kept], point[None]
    )
    return Support(lower[None], upper[None], remaining)
