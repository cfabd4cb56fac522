"""The implied equalities of linear constraints, and a point strictly inside the other rows.

A linear program resolves about seven digits of its largest number, so no decision relies on one
solve. A feasible point is refined until each row holds relative to its terms (Gleixner, Steffy
and Wolter 2016). The rows that are active there form a cone, which has no scale, and the implied
equalities are those that no direction in the cone makes slack (Freund, Roundy and Todd 1985).
"""

from typing import Any

import numpy as np
import scipy
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from pymc_nnbm.density.constraints.equilibration import multiply_without_residue, normalize_rows
from pymc_nnbm.density.constraints.rows import (
    DEPENDENCE_TOLERANCE,
    ROUNDING_TOLERANCE,
    Rows,
    make_degeneracy_error,
    make_infeasibility_error,
)
from pymc_nnbm.density.support import Support
from pymc_nnbm.kernels.runtime.jit import Array

# The violation that a feasible point may have, relative to a row's terms. A region whose relative
# width lies between this and `ROUNDING_TOLERANCE` is rejected, since its dimension is ambiguous.
_FEASIBILITY_TOLERANCE = 1e-14
# Each refinement gains about seven digits.
_MAX_REFINEMENTS = 50
# Inequalities that limit a step to within this factor of each other count as one scale.
_SCALE_RATIO = 1e3
# The relative residual up to which the solver's multipliers prove an implied equality.
_CERTIFICATE_TOLERANCE = 1e-6


def find_interior_point(rows: Rows, unit: Array) -> tuple[Rows, Array]:
    """Return `rows` with each implied equality explicit, and a point strictly inside the others.

    `unit` holds the column scales. Blocks of rows that share no coordinate are solved separately.
    """
    C, divisors = normalize_rows(rows.C * unit)
    limits, point = np.array([rows.lower, rows.upper]), np.zeros(len(unit))
    labels = connected_components(sparse.block_array([[None, C], [C.T, None]]))[1]
    row_labels, column_labels = np.split(labels, [len(rows.C)])
    for label in np.unique(row_labels):
        block, columns = np.flatnonzero(row_labels == label), column_labels == label
        lower, upper = limits[:, block] / divisors[block]
        scaled = Rows(C[block][:, columns].toarray(), lower, upper, rows.names[block])
        point[columns], (side, row) = _solve_block(scaled)
        limits[:, block[row]] = limits[side, block[row]]
    # The equalities that were given stay first, since the first ones define the delta function.
    order = np.argsort(rows.lower != rows.upper, kind="stable")
    return Rows(rows.C, limits[0], limits[1], rows.names).select_rows(order), point * unit


def _solve_block(rows: Rows) -> tuple[Array, Any]:
    """Return an interior point, and the side (0 for lower) and row of each implied equality."""
    limits, (row_count, n) = np.array([rows.lower, rows.upper]), rows.C.shape
    if row_count <= n:
        margin = np.maximum(np.abs(np.clip(0, *limits)), 1)
        values = Support(*limits).project_to_interior(np.zeros(1), margin)
        x, _, rank, _ = linalg.lstsq(rows.C, values, DEPENDENCE_TOLERANCE, lapack_driver="gelsy")
        slack = rows.compute_slack(x) - ROUNDING_TOLERANCE * (abs(rows.C) @ np.abs(x))
        if rank == row_count and (slack > 0)[rows.lower < rows.upper].all():
            return x, np.zeros((2, 0), int)
    # F x >= g, in which an equality is two rows.
    side, row = np.nonzero(np.isfinite(limits))
    sign, is_equality = 1.0 - 2 * side, (rows.lower == rows.upper)[row]
    F, g = sparse.diags_array(sign) @ sparse.csr_array(rows.C)[row], sign * limits[side, row]
    x, is_feasible = _refine_point(F, g, np.zeros(n))
    if not is_feasible:
        raise make_infeasibility_error(rows.names[np.unique(row[_find_conflict(F, g, x)])])
    for _ in range(_MAX_REFINEMENTS):
        is_active = is_equality | (F @ x - g <= ROUNDING_TOLERANCE * (abs(F) @ np.abs(x)))
        direction, is_tight, is_proved = _find_inward_direction(F, is_active, is_equality)
        if is_proved or not direction.any():
            break
        # Rows that are slack only through tiny coefficients become inactive after a step.
        x = _refine_point(F, g, _step_inward(F, g, x, direction, is_tight)[0])[0]
    is_implied = is_tight & ~is_equality
    x, is_feasible = _refine_point(sparse.vstack([F, -F[is_implied]]), np.r_[g, -g[is_implied]], x)
    if not (is_feasible and is_proved) or len(np.unique(row[is_implied])) < is_implied.sum():
        raise make_degeneracy_error()
    # A narrow dimension of the region stops the first step early. Later steps leave it unchanged.
    while direction.any():
        x, is_blocking = _step_inward(F, g, x, direction, is_tight)
        if is_active[is_blocking].all():
            break
        is_active |= is_blocking
        direction = _find_inward_direction(F, is_active, is_tight)[0]
    return x, (side[is_implied], row[is_implied])


def _step_inward(
    F: Any, g: Array, x: Array, direction: Array, is_tight: Array
) -> tuple[Array, Array]:
    """Move x along `direction` halfway to the boundary, by at most max(|x|, 1).

    Return the new x and a mask of the blocking rows.
    """
    rate = multiply_without_residue(F, direction, ROUNDING_TOLERANCE)
    steps = np.divide(F @ x - g, -rate, np.full(len(g), np.inf), where=(rate < 0) & ~is_tight)
    step = min(steps.min() / 2, np.abs(x).max(initial=1) / np.abs(direction).max())
    return x + step * direction, steps / _SCALE_RATIO <= step


def _scale_violations(F: Any, g: Array, x: Array) -> tuple[Array, float]:
    """Return g - F x in units of the worst violation, and that unit, which is 0 if F x >= g."""
    violation, allowed = g - F @ x, _FEASIBILITY_TOLERANCE * (abs(F) @ np.abs(x))
    scale = violation[violation > allowed].max(initial=0)
    # The solver treats 1e20 as infinity.
    return np.maximum(violation - allowed / 2, -1e20 * scale) / (scale or 1), scale


def _refine_point(F: Any, g: Array, x: Array) -> tuple[Array, bool]:
    """Move x toward F x >= g by the shortest steps. Also return whether that succeeded."""
    for _ in range(_MAX_REFINEMENTS):
        required, scale = _scale_violations(F, g, x)
        if not scale:
            return x, True
        result = scipy.optimize.linprog(np.ones(2 * len(x)), sparse.hstack([-F, F]), -required)
        if not result.success:
            break
        step = scale * (result.x[: len(x)] - result.x[len(x) :])
        # Rounding residue would be mistaken for slack. The next refinement restores needed entries.
        x = np.where(np.abs(x + step) > ROUNDING_TOLERANCE * scale * (step != 0), x + step, 0)
    return x, False


def _find_inward_direction(F: Any, is_active: Array, is_tight: Array) -> tuple[Array, Array, bool]:
    """Return d with F d >= 1 in as many active rows as possible, and the rows where F d stays 0.

    `is_tight` marks the rows that are known to stay 0. The third result is whether the multipliers
    prove it for the additional rows.
    """
    cone, is_tight = F[is_active], is_tight.copy()
    row_count, n = cone.shape
    direction, is_feasible = _refine_point(cone, 1.0 * ~is_tight[is_active], np.zeros(n))
    if is_feasible:
        return direction, is_tight, True
    result = scipy.optimize.linprog(
        np.r_[np.zeros(n), -np.ones(row_count)],
        sparse.hstack([-cone, sparse.eye_array(row_count)]),
        np.zeros(row_count),
        bounds=[(None, None)] * n + [(0, 1 - int(v)) for v in is_tight[is_active]],
    )
    if not result.success:
        return np.zeros(n), is_tight, False
    is_tight[is_active] = result.x[n:] < 0.5
    # The solver ignores tiny coefficients, so its results are checked with all of them.
    multipliers = result.ineqlin.marginals * (result.ineqlin.marginals < -DEPENDENCE_TOLERANCE)
    is_proved = not multiply_without_residue(multipliers, cone, _CERTIFICATE_TOLERANCE).any()
    direction, is_feasible = _refine_point(cone, 1.0 * ~is_tight[is_active], np.zeros(n))
    return direction * is_feasible, is_tight, is_proved and is_feasible


def _find_conflict(F: Any, g: Array, x: Array) -> Array:
    """Return the indices of rows of F x >= g that contradict each other, by Farkas's lemma."""
    g = _scale_violations(F, g, x)[0]
    # Rows with more slack than this exceed the solver's precision.
    near = np.flatnonzero(g > -1e9)
    system = sparse.vstack([F[near].T, sparse.csr_array(g[None, near])])
    certificate = scipy.optimize.linprog(
        np.ones(len(near)), A_eq=system, b_eq=np.r_[np.zeros(F.shape[1]), 1]
    )
    if not certificate.success:
        raise make_degeneracy_error()
    return near[certificate.x > 1e-9 * certificate.x.max()]
