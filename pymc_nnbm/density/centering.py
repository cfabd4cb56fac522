"""Shifts of the origin to a point near a density's mode, to avoid cancellation."""

import numpy as np

from pymc_nnbm.density.definiteness import CURVATURE_TOLERANCE
from pymc_nnbm.density.linalg import add_diagonal
from pymc_nnbm.density.target import Centered, Target
from pymc_nnbm.kernels.runtime.jit import Array

# The active-set method usually converges in 2 or 3 iterations, and an approximation suffices.
_MAX_ITERATIONS = 8
# Up to this energy, the rounding error is below 1e-12, so the search is skipped.
_MAX_UNSHIFTED_ENERGY = 1e4


def _solve_active_set(A: Array, b: Array, lower: Array, upper: Array) -> Array:
    """Approximately minimize x'Ax/2 - b'x in a box that contains 0, for positive definite A.

    Uses the primal-dual active-set method of Hintermueller, Ito and Kunisch (2002).
    """
    x, diagonal = np.zeros_like(b), np.abs(np.einsum("rii->ri", A))
    for _ in range(_MAX_ITERATIONS):
        unclipped = x + (b - np.matvec(A, x)) / diagonal
        clipped = np.clip(unclipped, lower, upper)
        is_free = clipped == unclipped
        system = np.where(is_free[..., None], A, np.eye(b.shape[1]))
        previous, x = x, np.linalg.solve(system, np.where(is_free, b, clipped)[..., None])[..., 0]
        if np.array_equal(x, previous):
            break
    return np.clip(x, lower, upper)


def find_center(target: Target) -> Array:
    """Return a point (rows, n) of the support, near the mode if A is dense and semidefinite."""
    corner = target.corner
    if target.is_sparse:
        return corner
    gradient, box = target.b - target.multiply_vectors(corner), target.support.shift_origin(corner)
    A, length = target.A, target.length
    if not target.matrix.is_well_conditioned:
        # A small ridge makes A invertible, and moves x to its bounds along flat directions.
        A = add_diagonal(
            A, CURVATURE_TOLERANCE * (np.matvec(np.abs(A), length) + 1 / length) / length
        )
    step = (
        np.linalg.solve(A[0], gradient.T).T
        if len(A) == 1
        else np.linalg.solve(A, gradient[..., None])[..., 0]
    )
    is_far = np.abs(np.vecdot(step, gradient)) > _MAX_UNSHIFTED_ENERGY
    if not is_far.any():
        return corner
    step[~is_far] = 0
    step[is_far] = _solve_active_set(
        A[is_far] if len(A) > 1 else A, gradient[is_far], *box.select_rows(is_far).arrays
    )
    gain = np.vecdot(step, gradient - target.multiply_vectors(step) / 2)
    return target.support.project_point(corner + np.where(gain[:, None] > 0, step, 0))


def center_target(target: Target) -> Centered:
    """Return the dense `target` with its origin shifted to the point from `find_center`."""
    if target.is_diagonal and (target.diagonal > 0).all():
        return target.shift_origin(target.support.project_point(target.b / target.diagonal))
    return target.shift_origin(find_center(target))
