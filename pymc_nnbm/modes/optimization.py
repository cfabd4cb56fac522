"""Starting points for a multistart search, and local optimization of a quadratic target."""

import numpy as np

from pymc_nnbm.density.copositivity import make_normalization_error
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.descent import DIVERGENCE_LIMIT, run_coordinate_descent
from pymc_nnbm.kernels.runtime.jit import Array, Rng

# The relative difference below which two energies are equal up to rounding.
_TIE_TOLERANCE = 1e-13
# A gradient or a curvature below this, in units of `target.length`, is treated as zero.
_ZERO_TOLERANCE = 1e-9


def draw_random_starts(target: Target, count: int, rng: Rng) -> Array:
    """Return random points (rows, count, n) at many distances from `target.corner`.

    The number of active coordinates, which differ from the corner, ranges from 1 to n.
    """
    shape = (target.rows, count, target.n)
    lower, upper, corner = (
        target.support.lower[:, None],
        target.support.upper[:, None],
        target.corner[:, None],
    )
    gradient_magnitude = np.abs(target.b - target.multiply_vectors(target.corner))
    typical_distance = (target.length * (1 + gradient_magnitude * target.length))[:, None]
    active = rng.random(shape) < target.n ** -rng.random((count, 1))
    singleton_indices = np.arange(min(count // 2, target.n))
    active[:, singleton_indices] = rng.permutation(target.n)[singleton_indices, None] == np.arange(
        target.n
    )
    distances = (
        typical_distance * rng.exponential(size=shape) * 10 ** rng.uniform(-0.5, 1.5, (count, 1))
    )
    signs = np.where(corner == lower, 1, np.where(corner == upper, -1, rng.choice([-1, 1], shape)))
    is_bounded = np.isfinite(upper - lower)
    box_offsets = np.where(is_bounded, upper - lower, 0) * active * rng.beta(0.6, 0.3, shape)
    return np.clip(
        np.where(is_bounded, lower + box_offsets, corner + signs * active * distances), lower, upper
    )


def _compute_inward_signs(target: Target, points: Array) -> Array:
    """Return 1 where `points` are at a lower bound, -1 at an upper bound, and 0 elsewhere."""
    lower, upper = target.support.lower[:, None], target.support.upper[:, None]
    return 1.0 * (points <= lower) - (points >= upper)


def _compute_face_hessians(target: Target, free: Array) -> Array:
    """Return A in units of `target.length` on each point's `free` coordinates, and I elsewhere."""
    scale = free * target.length[:, None]
    hessian = target.A[:, None] * scale[..., None] * scale[..., None, :]
    return hessian + np.eye(target.n) * np.where(free, 1e-12, 1.0)[..., None]


def _detect_saddles(target: Target, points: Array) -> Array:
    """Return whether each of `points` (rows, count, n) has negative curvature of the energy.

    The directions tested lie within the point's face, or leave bounds at which the gradient is
    zero.
    """
    inward = _compute_inward_signs(target, points)
    is_saddle = (
        np.linalg.eigvalsh(_compute_face_hessians(target, inward == 0))[..., 0] < -_ZERO_TOLERANCE
    )
    gradient = (target.b - target.multiply_vectors(points.swapaxes(0, 1))) * target.length
    is_weakly_active = (inward != 0) & (np.abs(gradient.swapaxes(0, 1)) < _ZERO_TOLERANCE)
    if is_weakly_active.any():
        values, vectors = np.linalg.eigh(
            _compute_face_hessians(target, (inward == 0) | is_weakly_active)
        )
        inward_direction = vectors[..., 0] * inward
        is_saddle |= (values[..., 0] < -_ZERO_TOLERANCE) & (
            (inward_direction.min(-1) > -_ZERO_TOLERANCE)
            | (inward_direction.max(-1) < _ZERO_TOLERANCE)
        )
    return is_saddle


def _take_newton_step(target: Target, points: Array) -> Array:
    """Return `points` after a Newton step within each one's face, unless it raises the energy."""
    lower, upper = target.support.lower[:, None], target.support.upper[:, None]
    x, length, free = (
        points.swapaxes(0, 1),
        target.length[:, None],
        _compute_inward_signs(target, points) == 0,
    )
    gradient = (target.b - target.multiply_vectors(x)).swapaxes(0, 1) * free * length
    step = (
        length * np.linalg.solve(_compute_face_hessians(target, free), gradient[..., None])[..., 0]
    )
    # A step that raises the energy indicates a saddle, so reverse it. Stop at the first bound.
    step *= np.where(np.vecdot(step, gradient / length) < 0, -1, 1)[..., None]
    with np.errstate(divide="ignore", invalid="ignore"):
        max_step = np.where(step == 0, np.inf, (np.where(step < 0, lower, upper) - points) / step)
    moved = np.clip(points + np.minimum(max_step.min(-1, keepdims=True), 1) * step, lower, upper)
    is_improved = target.compute_energy(moved.swapaxes(0, 1)) <= target.compute_energy(x)
    return np.where(is_improved.T[..., None], moved, points)


def _run_coordinate_descent(
    target: Target, points: Array, max_sweeps: int, tolerance: float
) -> Array:
    """Return `points` after coordinate descent. Raise `NotNormalizableError` if one diverges."""
    points = np.array(points, order="C")
    run_coordinate_descent(target.packed, points, max_sweeps, tolerance)
    if not (np.abs(points) < DIVERGENCE_LIMIT).all():
        divergent_point = np.nan_to_num(points[~(np.abs(points) < DIVERGENCE_LIMIT).all(-1)][0])
        raise make_normalization_error(divergent_point, "it is unbounded")
    return points


def select_distinct_points(
    target: Target, points: Array, max_count: int, min_distance: float
) -> tuple[Array, Array]:
    """Return up to `max_count` of `points` (rows, count, n), lowest first, and their energies.

    They are over `min_distance` apart, in units of `target.length`, and an energy of inf marks
    padding. Ties go to the point farthest from those selected, which covers a ridge of modes
    evenly.
    """
    energies = target.compute_energy(points.swapaxes(0, 1)).T.copy()
    scaled, rows = points / target.length[:, None], np.arange(len(points))
    kept: list[Array] = []
    kept_energies, squared_distance = [], np.full(energies.shape, np.inf)
    while len(kept) < max_count and np.isfinite(energies).any():
        min_energy = energies.min(1, keepdims=True)
        best = np.where(
            energies <= min_energy + _TIE_TOLERANCE * np.abs(min_energy), squared_distance, -1
        ).argmax(1)
        kept.append(points[rows, best])
        kept_energies.append(energies[rows, best])
        offsets = scaled - scaled[rows, best][:, None]
        squared_distance = np.minimum(squared_distance, np.vecdot(offsets, offsets))
        energies[squared_distance <= min_distance**2] = np.inf
    return np.stack(kept, 1), np.stack(kept_energies, 1)


def find_local_maxima(
    target: Target, starts: Array, max_count: int, *, exact: bool = False
) -> tuple[Array, Array]:
    """Return up to `max_count` distinct local maxima (rows, k, n) and their energies, ascending.

    The optimization begins at `starts` (rows, count, n). Unless `exact`, maxima within a
    conditional standard deviation of each other are merged.
    """
    min_distance = 1e-4 if exact else 0.5
    points, energies = select_distinct_points(
        target, _run_coordinate_descent(target, starts, 200, 1e-5), 2 * max_count, min_distance
    )
    for _ in range(50 if exact else 4):
        # Coordinate descent converges slowly on an ill-conditioned face, unlike Newton's method.
        if uses_newton := not target.is_sparse and (exact or points.size * target.n**2 < 1e9):
            points = _take_newton_step(target, points)
        previous = energies
        points = _run_coordinate_descent(
            target, points, 1000 if exact else 50, 1e-22 if exact else 1e-7
        )
        points, energies = select_distinct_points(target, points, 2 * max_count, min_distance)
        if previous.shape == energies.shape and np.allclose(previous, energies, 1e-13, 1e-9):
            break
    if uses_newton and points.shape[1] > 1:
        # A symmetric start can converge to a saddle, which is replaced by the lowest point.
        is_saddle = _detect_saddles(target, points)[..., None]
        points, energies = select_distinct_points(
            target, np.where(is_saddle, points[:, :1], points), max_count, min_distance
        )
    return points[:, :max_count], energies[:, :max_count]


def choose_start_count(target: Target) -> int:
    """Return the number of starts that can be optimized on `target` in a fraction of a second."""
    entry_count = len(target.matrix.runs.values) * (target.rows if target.matrix.is_shared else 1)
    affordable_count = 3e6 / (target.rows * 20 * target.n + entry_count)
    return int(np.clip(affordable_count, 24, 16 + 16 * target.n))
