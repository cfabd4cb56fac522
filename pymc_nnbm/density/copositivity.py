"""Checks that a target's normalizing constant Z is finite."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
from scipy import linalg, sparse

from pymc_nnbm.density.constraints.equilibration import (
    compute_column_scales,
    multiply_without_residue,
    normalize_rows,
)
from pymc_nnbm.density.constraints.rows import DEPENDENCE_TOLERANCE
from pymc_nnbm.density.definiteness import CURVATURE_TOLERANCE, is_definite, scale_to_unit_diagonal
from pymc_nnbm.density.soft_directions import generate_candidate_directions
from pymc_nnbm.density.support import Support
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array

_NONPOSITIVE_CURVATURE = "x'Ax is not positive, so the density never decays"
_NONNEGATIVE_GRADIENT = "x'Ax is zero and b does not pull x back"


class NotNormalizableError(ValueError):
    """The density's integral is infinite, because it does not decay along `direction`."""

    direction: Array
    reason: str


def make_normalization_error(direction: Array, reason: str) -> NotNormalizableError:
    """Return the error for a density that does not decay along `direction` (n,), for `reason`."""
    direction = direction / np.abs(direction).max()
    nonzero = np.flatnonzero(np.abs(direction) > 1e-9)
    if len(direction) <= 12:
        formatted = "(" + ", ".join(f"{v + 0.0:.3g}" for v in direction) + ")"
    else:
        formatted = ", ".join(f"x[{i}]: {direction[i]:.3g}" for i in nonzero[:12])
        formatted = f"({formatted}{', ...' if len(nonzero) > 12 else ''}; 0 elsewhere)"
    error = NotNormalizableError(
        f"The density cannot be normalized: along the direction {formatted} {reason}. "
        f"Increase the diagonal of A at those coordinates, or "
        f"bound x[{nonzero[0]}] on both sides."
    )
    error.direction, error.reason = direction, reason
    return error


def find_recession_directions(
    A: Array, gradient: Array, lower: Array, upper: Array
) -> Iterator[tuple[Array, float]]:
    """Yield recession directions d of the box with d'Ad <= 0, each with the sign of d'Ad.

    Among several directions of zero curvature, those that maximize `gradient` @ d are included.
    """
    free = np.flatnonzero(np.isinf(lower) & np.isinf(upper))
    half_bounded = np.flatnonzero(np.isinf(lower) != np.isinf(upper))
    n, unbounded = len(lower), np.union1d(free, half_bounded)
    if not unbounded.size or (unbounded.size < n and is_definite(A[unbounded][:, unbounded])):
        return
    signs = np.where(np.isinf(upper[half_bounded]), 1.0, -1.0)
    rays = sparse.csr_array(
        (signs, (half_bounded, np.arange(len(half_bounded)))), shape=(n, len(half_bounded))
    )
    if free.size:
        if sparse.issparse(A):
            raise ValueError(
                "A sparse A must be positive definite when some coordinates have no bound at "
                "all. Pass A as a dense array, or bound those coordinates."
            )
        block, scale = scale_to_unit_diagonal(A[np.ix_(free, free)])
        if not is_definite(block):
            # d and -d are both feasible, so Z diverges along one of them even if d'Ad is zero.
            values, vectors = linalg.eigh(block)
            for k in range(max(int(np.sum(values <= CURVATURE_TOLERANCE)), 1)):
                direction = np.zeros(n)
                direction[free] = scale * vectors[:, k]
                yield direction * np.copysign(1, direction @ gradient), -1.0
            return
        # Set the free coordinates to their conditional mode given the others.
        rays = rays.toarray()
        rays[free] = -scale[:, None] * np.linalg.solve(block, scale[:, None] * (A[free] @ rays))
    if not half_bounded.size:
        return
    cone, scale = scale_to_unit_diagonal(rays.T @ A @ rays)
    cone = sparse.csr_array(cone).sorted_indices() if sparse.issparse(cone) else cone
    for directions in generate_candidate_directions(cone, scale * (gradient @ rays), 1 / scale):
        curvature = np.vecdot(directions @ cone, directions)
        for k in np.argsort(curvature)[: np.count_nonzero(curvature <= CURVATURE_TOLERANCE)]:
            yield rays @ (scale * directions[k]), -float(curvature[k] < -CURVATURE_TOLERANCE)


def _check_shared_matrix(A: Array, b: Array, lower: Array, upper: Array) -> None:
    """Check normalizability for `b` (rows, n), whose rows share A and the bounds (n,)."""
    corner = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0.0))
    width = np.where(np.isfinite(upper - lower), upper - lower, 0.0)
    gradient = b - A @ corner
    for direction, sign in find_recession_directions(A, gradient[0], lower, upper):
        if sign < 0:
            raise make_normalization_error(direction, _NONPOSITIVE_CURVATURE)
        derivative = gradient @ direction + np.maximum(-(A @ direction), 0) @ width
        if (derivative >= -1e-12 * (np.abs(gradient) @ np.abs(direction))).any():
            raise make_normalization_error(direction, _NONNEGATIVE_GRADIENT)


def check_independent(diagonal: Array, b: Array, lower: Array, upper: Array) -> None:
    """`check_normalizable` for a diagonal A, from arrays that broadcast to (..., n)."""
    diagonal, b, lower, upper = np.broadcast_arrays(diagonal, b, lower, upper)
    for sign, bound in (1.0, upper), (-1.0, lower):
        diverges = np.isinf(bound) & ((diagonal < 0) | ((diagonal == 0) & (sign * b >= 0)))
        if diverges.any():
            index = np.unravel_index(diverges.argmax(), diverges.shape)
            direction = sign * np.eye(1, b.shape[-1], index[-1])[0]
            raise make_normalization_error(
                direction, _NONPOSITIVE_CURVATURE if diagonal[index] else _NONNEGATIVE_GRADIENT
            )


def _find_unbounded_direction(target: Target, span: Any, b: Array) -> Array | None:
    """Return a recession direction d = `span` @ c of the support with b'd >= 0, or None.

    d must have a nonzero component in a coordinate that has a finite bound.
    """
    assert target.support.inequalities is not None
    n, span = target.n, sparse.csr_array(span)
    forms = sparse.vstack(
        [sparse.eye_array(n), target.support.inequalities.F, sparse.csr_array(b[None])]
    )
    forms = multiply_without_residue(sparse.csr_array(forms), span, DEPENDENCE_TOLERANCE)
    # The recession cone depends on the coefficients alone, so no bound enters its scaling.
    scales = compute_column_scales(forms)
    forms = normalize_rows(forms * scales)[0]
    has_lower, has_upper = (np.isfinite(v[0]) for v in target.support.limits)
    result = scipy.optimize.linprog(
        np.zeros(span.shape[1]),
        sparse.vstack([-forms[np.append(has_lower, True)], forms[np.append(has_upper, False)]]),
        np.zeros(has_lower.sum() + 1 + has_upper.sum()),
        ((1.0 * has_lower - has_upper)[:n] @ forms[:n])[None],
        [1],
        (None, None),
    )
    return span @ (scales * result.x) if result.success else None


def _check_with_inequalities(target: Target) -> None:
    """Check the normalizability of a `target` whose support has inequalities.

    Inequalities involve only coordinates that have a bound, so the others are checked separately.
    """
    if not target.is_log_concave:
        raise ValueError(
            "A is indefinite, and that is supported only under constraints that a change of "
            "variables turns into a box, such as an ordering. `constraints` has more inequalities "
            "than a box can represent. "
            "Make A positive semidefinite, or write the constraints as a pm.Potential."
        )
    if target.matrix.is_well_conditioned or is_definite(target.A):
        return
    box = target.support
    half_width = np.where(np.isinf(box.lower) & np.isinf(box.upper), np.inf, 1.0)
    check_normalizable(Target(target.matrix, target.b, Support(-half_width, half_width)))
    if _find_unbounded_direction(target, sparse.eye_array(target.n), np.zeros(target.n)) is None:
        return
    for row in target.iterate_rows():
        A, scale = scale_to_unit_diagonal(row.A.toarray() if row.is_sparse else row.A[0])
        # Coordinates without curvature have no scale, so no basis vector may mix them with others.
        values, vectors, has_curvature = np.zeros(row.n), np.eye(row.n), A.any(0)
        values[has_curvature], vectors[np.ix_(has_curvature, has_curvature)] = linalg.eigh(
            A[np.ix_(has_curvature, has_curvature)]
        )
        null = vectors[:, values <= 2 * CURVATURE_TOLERANCE * values.max()]
        null = scale[:, None] * null * (np.abs(null) > DEPENDENCE_TOLERANCE)
        if null.size and (direction := _find_unbounded_direction(row, null, row.b[0])) is not None:
            raise make_normalization_error(direction, _NONNEGATIVE_GRADIENT)


def check_normalizable(target: Target) -> None:
    """Raise `NotNormalizableError` with a direction of divergence if Z of `target` is infinite."""
    if target.support.inequalities is not None:
        return _check_with_inequalities(target)
    is_bounded = np.isfinite(target.support.width).all()
    if is_bounded or target.matrix.is_well_conditioned or is_definite(target.A):
        return
    # A semidefinite A vanishes on its flat directions, so it suffices that b opposes them all.
    has_no_upper, has_no_lower = np.isinf(target.support.upper), np.isinf(target.support.lower)
    if (
        not ((has_no_upper & (target.b >= 0)) | (has_no_lower & (target.b <= 0))).any()
        and target.is_log_concave
    ):
        return
    if (
        target.is_sparse
        or max(len(target.A), len(target.support.lower), len(target.support.upper)) == 1
    ):
        A = target.A if target.is_sparse else target.A[0]
        _check_shared_matrix(A, target.b, target.support.lower[0], target.support.upper[0])
    else:
        for row in target.iterate_rows():
            check_normalizable(row)
