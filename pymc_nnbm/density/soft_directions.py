"""Search for nonnegative directions of minimum curvature of a matrix with a unit diagonal."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import scipy
from scipy import linalg, sparse

from pymc_nnbm.density.definiteness import CURVATURE_TOLERANCE, is_definite
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.descent import run_coordinate_descent
from pymc_nnbm.kernels.runtime.jit import Array, Rng

_MAX_EXACT_SIZE = 10
_MAX_PROJECTION_SIZE, _MAX_PROJECTIONS = 500, 12


def _run_coordinate_descent(A: Array, start_count: int, rng: Rng) -> Array:
    """Return local minimizers (start_count, n) of d'Ad over unit d >= 0.

    The diagonal of A must be positive.
    """
    n = A.shape[0]
    points = rng.exponential(size=(start_count, n))
    points *= rng.random((start_count, n)) < np.geomspace(1 / n, 1, start_count)[:, None]
    points[np.arange(start_count), np.arange(start_count) % n] += 1
    # Minimizing x'Ax/2 - sum(x) tends to the direction of minimum curvature, and diverges along it
    # if that is negative.
    run_coordinate_descent(
        Target.from_arrays(A, np.ones(n), 0, np.inf).packed, points[None], 300, 1e-9
    )
    points /= points.max(1, keepdims=True)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def _refine_direction(A: Any, start: Array) -> Array:
    """Return the local minimizer of d'Ad over unit d >= 0 that L-BFGS-B finds from `start`.

    Coordinate descent needs about as many sweeps as the condition number, and L-BFGS about its
    square root.
    """

    def compute_curvature(d: Array) -> tuple[float, Array]:
        product, squared_norm = A @ d, d @ d + 1e-300
        value = d @ product / squared_norm
        return value, 2 * (product - value * d) / squared_norm

    max_steps = int(np.clip(5e8 / (A.size + 100 * len(start)), 50, 3000))
    d = scipy.optimize.minimize(
        compute_curvature,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(0, np.inf),
        options={"maxiter": max_steps, "ftol": 0, "gtol": CURVATURE_TOLERANCE / 100},
    ).x
    return d / np.linalg.norm(d) if d.any() else start


def _compute_lowest_eigenvectors(A: Array, supports: Array) -> Array:
    """Return the lowest eigenvector of each principal submatrix, clipped to the orthant.

    `supports` (count, size) holds the indices of each submatrix. The result is (count, n).
    """
    vectors = np.linalg.eigh(A[supports[:, :, None], supports[:, None, :]])[1][:, :, 0]
    directions = np.zeros((len(supports), len(A)))
    vectors *= np.where(vectors.sum(1, keepdims=True) < 0, -1, 1)
    np.put_along_axis(directions, supports, np.maximum(vectors, 0), 1)
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _run_alternating_projections(A: Array, rng: Rng) -> Iterator[Array]:
    """Yield directions d >= 0 that locally minimize the angle to the negative eigenspace of A.

    In the metric |A|, d'Ad is negative exactly when that angle is below 45 degrees. Alternating
    projections onto the orthant and the eigenspace reduce it, at a rate that does not depend on the
    condition number. With one negative eigenvalue, the first two starts are conclusive.
    """
    values, vectors = linalg.eigh(A)
    factor, is_negative, n = (vectors * np.sqrt(np.abs(values))).T, values < 0, len(A)
    starts = rng.standard_normal((int(np.clip(2e5 / n**2, 1, 48)) if is_negative[1] else 1, n))
    for projection in np.concatenate([starts, -starts]) * is_negative:
        d = np.zeros(n)
        for _ in range(_MAX_PROJECTIONS):
            previous, d = d, scipy.optimize.nnls(factor, projection, maxiter=100 * n)[0]
            if not d.any():
                break
            d /= np.linalg.norm(d)
            if d @ previous > 1 - 1e-5:
                break
            projection = factor @ d * is_negative
        if d.any():
            yield d[None]


def _find_steepest_null_direction(A: Array, gradient: Array) -> Iterator[Array]:
    """Yield the d >= 0 in the null space of semidefinite A that maximizes `gradient` @ d, if any.

    The maximum is over sum(d) = 1, and d is then scaled to unit norm.
    """
    values, vectors = linalg.eigh(A)
    null = vectors[:, values < 2 * CURVATURE_TOLERANCE]
    if not null.size:
        return
    result = scipy.optimize.linprog(
        -gradient @ null, -null, np.zeros(len(A)), null.sum(0)[None], [1], bounds=(None, None)
    )
    if result.success:
        direction = np.maximum(null @ result.x, 0)
        yield direction[None] / np.linalg.norm(direction)


def generate_candidate_directions(A: Any, gradient: Array, uniform: Array) -> Iterator[Array]:
    """Yield batches (count, n) of unit directions d >= 0 along which d'Ad may not be positive.

    The search is complete for a dense A that is small, or semidefinite, or of moderate size with
    one negative eigenvalue. Otherwise the problem is NP-hard, and the search is heuristic. It
    starts with `uniform`, which increases all coordinates equally in the user's units, and so has
    zero curvature under a smoothness prior. `gradient` selects among directions of zero curvature.
    """
    n = A.shape[0]
    diagonal = A.diagonal()
    for i in np.flatnonzero(diagonal <= 0):
        yield np.eye(1, n, i)
    if (diagonal < 0).any():
        return
    negative_part = A.minimum(0) if sparse.issparse(A) else np.minimum(A, 0)
    positive_indices = np.flatnonzero(diagonal > 0)
    if negative_part.min() == 0 or (
        len(positive_indices) == n and is_definite(negative_part + sparse.eye_array(n))
    ):
        return
    if n <= _MAX_EXACT_SIZE and not sparse.issparse(A):
        for size in range(2, n + 1):
            yield _compute_lowest_eigenvectors(A, np.array(list(combinations(range(n), size))))
        return
    uniform = uniform / np.linalg.norm(uniform)
    yield uniform[None]
    start_count = int(np.clip(2e6 / A.size, 32, 512))
    ridge = sparse.diags_array(np.where(diagonal > 0, 0.0, 1e-9))
    rng = np.random.default_rng(0)
    minimizers = _run_coordinate_descent(A + ridge, start_count, rng)
    yield minimizers
    lowest = minimizers[
        np.argsort(np.vecdot(minimizers @ A, minimizers))[: max(4, start_count // 8)]
    ]
    is_semidefinite = not sparse.issparse(A) and is_definite(A, -CURVATURE_TOLERANCE)
    if not is_semidefinite:
        with limit_blas_threads():
            refined = np.array([_refine_direction(A, start) for start in (uniform, lowest[0])])
        yield refined
        lowest = np.concatenate([lowest, refined])
    if sparse.issparse(A):
        return
    for support in np.unique(lowest > 0, axis=0):
        yield _compute_lowest_eigenvectors(A, np.flatnonzero(support)[None])
    if is_semidefinite:
        yield from _find_steepest_null_direction(A, gradient)
    elif n <= _MAX_PROJECTION_SIZE:
        yield from _run_alternating_projections(A, rng)
