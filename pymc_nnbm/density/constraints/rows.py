"""Validation of the user's linear constraints, and their merging into one list of rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy import sparse

from pymc_nnbm.kernels.runtime.jit import Array

# Constraints are factorized as dense matrices, in time that grows as rows times n^2.
MAX_COORDINATES, MAX_ENTRIES = 3000, 3e7
# Two numbers whose relative difference is below this are equal up to rounding.
ROUNDING_TOLERANCE = 1e-12
# An equilibrated row within this angle of the span of other rows depends on them.
DEPENDENCE_TOLERANCE = 1e-9
# A limit beyond this counts as infinite, since the square of its slack would overflow.
_MAX_LIMIT = 1e130


class Rows(NamedTuple):
    """lower <= C x <= upper. `names` identifies each row's source for error messages."""

    C: Array
    lower: Array
    upper: Array
    names: Array

    def select_rows(self, rows: Array) -> Rows:
        return Rows(*(v[rows] for v in self))

    def compute_slack(self, x: Array) -> Array:
        """Return each row's distance from C x to its nearer limit, negative if violated."""
        forms = x @ self.C.T
        return np.minimum(forms - self.lower, self.upper - forms)


def to_constraint_list(constraints: Any) -> list[Any]:
    """Return `constraints`, which is None, one constraint or a list or tuple, as a list."""
    if constraints is None:
        return []
    return list(constraints) if isinstance(constraints, list | tuple) else [constraints]


def _check_size(n: int, row_count: int) -> None:
    if n > MAX_COORDINATES or row_count * n > MAX_ENTRIES:
        raise ValueError(
            f"Constraints and pinned coordinates are supported up to n = {MAX_COORDINATES} and "
            f"{MAX_ENTRIES:.0e} coefficients, but there are {row_count} rows and n = {n}. If the "
            "same constraints apply separately to blocks of x, make those blocks a batch."
        )


def _validate_constraint(name: str, constraint: Any, n: int) -> Rows:
    """Return the `LinearConstraint` on n coordinates as `Rows`. Errors refer to it as `name`."""
    C = constraint.A
    C = np.asarray(C.toarray() if sparse.issparse(C) else C, dtype=float)
    if C.shape[1] != n:
        raise ValueError(f"{name} has {C.shape[1]} columns, but x has {n} coordinates.")
    lower, upper = (np.zeros(len(C)) + v for v in (constraint.lb, constraint.ub))
    if (is_invalid := ~np.isfinite(C).all(1) | np.isnan(lower) | np.isnan(upper)).any():
        raise ValueError(
            f"Row {is_invalid.argmax()} of {name} holds NaN or an infinite coefficient. Only its "
            "bounds may be infinite."
        )
    return Rows(C, lower, upper, np.array([f"row {k} of {name}" for k in range(len(C))], object))


def collect_rows(constraints: Any, lower: Array, upper: Array) -> Rows:
    """Return `constraints` and the bounds (n,) as one `Rows`, omitting rows that always hold."""
    n, constraint_list = len(lower), to_constraint_list(constraints)
    for constraint in constraint_list:
        if not isinstance(constraint, scipy.optimize.LinearConstraint):
            raise ValueError(
                "constraints must be a scipy.optimize.LinearConstraint or a list of them, not "
                f"{type(constraint).__name__}. For F x >= g, pass LinearConstraint(F, g, np.inf)."
            )
    _check_size(n, sum(constraint.A.shape[0] for constraint in constraint_list))
    blocks = [
        _validate_constraint(
            f"constraints[{k}]" if len(constraint_list) > 1 else "constraints", constraint, n
        )
        for k, constraint in enumerate(constraint_list)
    ]
    names = np.array([f"the bounds on x[{i}]" for i in range(n)], object)
    rows = Rows(*map(np.concatenate, zip(*blocks, (np.eye(n), lower, upper, names), strict=True)))
    is_nonzero = rows.C.any(1)
    is_infeasible = (rows.lower > rows.upper) | (rows.lower == np.inf) | (rows.upper == -np.inf)
    is_infeasible |= ~is_nonzero & ((rows.lower > 0) | (rows.upper < 0))
    if is_infeasible.any():
        raise make_infeasibility_error(rows.names[is_infeasible][:1])
    is_inequality = rows.lower < rows.upper
    rows.lower[is_inequality & (rows.lower < -_MAX_LIMIT)] = -np.inf
    rows.upper[is_inequality & (rows.upper > _MAX_LIMIT)] = np.inf
    return rows.select_rows(is_nonzero & (np.isfinite(rows.lower) | np.isfinite(rows.upper)))


def make_infeasibility_error(names: Array) -> ValueError:
    """Return the error for an empty region, listing the `names` of the conflicting rows."""
    formatted = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    hint = " Note that lower is 0 unless you pass lower=None." if "bounds" in str(names) else ""
    return ValueError(
        f"The region is empty: no x satisfies {formatted}. Loosen or remove one of these.{hint}"
    )


def merge_parallel_rows(rows: Rows) -> Rows:
    """Return one row for each direction in `rows`, scaled like its first. Equalities come first."""
    rows = rows.select_rows(np.argsort(rows.lower != rows.upper, kind="stable"))
    leading_coefficient = rows.C[np.arange(len(rows.C)), (rows.C != 0).argmax(1)]
    seen: dict[bytes, int] = {}
    # Each coefficient is rounded to 13 significant digits, so the columns' units do not matter.
    fraction, exponent = np.frexp(rows.C / leading_coefficient[:, None])
    keys = np.ldexp(np.round(fraction * 2**43), exponent - 43) + 0.0
    first = np.array([seen.setdefault(key.tobytes(), k) for k, key in enumerate(keys)], dtype=int)
    limits = np.sort(
        np.array([rows.lower, rows.upper]) * (leading_coefficient[first] / leading_coefficient),
        axis=0,
    )
    lower, upper, names = limits[0].copy(), limits[1].copy(), rows.names.copy()
    np.maximum.at(lower, first, limits[0])
    np.minimum.at(upper, first, limits[1])
    for k in np.flatnonzero(first != np.arange(len(first))):
        if (np.isfinite(limits[:, k]) & (limits[:, k] == (lower[first[k]], upper[first[k]]))).any():
            names[first[k]] += f", {names[k]}"
    is_equality = np.abs(upper - lower) <= ROUNDING_TOLERANCE / 1000 * np.minimum(
        np.abs(lower), np.abs(upper)
    )
    is_equality &= np.isfinite(upper - lower)
    if (is_infeasible := (lower > upper) & ~is_equality).any():
        raise make_infeasibility_error(names[is_infeasible][:1])
    return Rows(rows.C, lower, np.where(is_equality, lower, upper), names).select_rows(
        np.unique(first)
    )


def make_degeneracy_error() -> ValueError:
    return ValueError(
        "`constraints` is numerically degenerate: the region is too thin, relative to the terms of "
        "its rows, to distinguish from an empty or a flat one. Write an equality with `lb == ub`, "
        "remove nearly parallel rows, or measure x from a point near the region."
    )
