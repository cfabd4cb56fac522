"""A multistart search for a density's local maxima, from random and explicit starting points.

A quadratic conditional is optimized exactly. With a non-quadratic term, gradient ascent runs first,
and Newton's method then optimizes successive quadratic approximations at each point.
"""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.support import Support
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.laplace import build_local_targets, estimate_curvatures
from pymc_nnbm.modes.optimization import (
    choose_start_count,
    draw_random_starts,
    find_local_maxima,
    select_distinct_points,
)

MAX_MODES = 128
# Each mode may store a matrix. This is the limit on their total number of entries.
MAX_ENTRIES = 2e7
# With a non-quadratic term a mode costs much more, so fewer are kept and the ascent has a budget.
_MAX_NONQUADRATIC_MODES, _ASCENT_COST, _ASCENT_STEPS = 32, 1e7, 30
_MAX_NEWTON_WIDTH = 400
# Two maxima are merged unless the log density falls by this much between them.
_MIN_BARRIER = 0.3


class NoValidStartError(ValueError):
    """The density is zero at every point that the search tried."""


class Maxima(NamedTuple):
    """Local maxima `points` (count, rows, width), highest first.

    Entries that are not `found` (count, rows) are padding. `local_target` is the quadratic
    approximation: one for all points, or one for each point and row, or None if that would be too
    large. `length` is the approximate scale of each coordinate.
    """

    points: Array
    found: Array
    local_target: Target | None
    length: Array


def has_pole(density: Density, position: Array) -> bool:
    """Return whether `density` is unbounded at a bound, like x^-0.5, near the valid `position`."""
    evaluator, x, support = (
        LogDensityEvaluator(density, position),
        density.get_x(position),
        density.support,
    )
    margin = 1e-7 * density.build_conditional(position).length
    for bound, inward in (support.lower, margin), (support.upper, -margin):
        is_finite, gaps = np.isfinite(bound), np.array([inward, 30 * inward])
        value, derivative = evaluator(np.where(is_finite, bound + gaps, x), True)
        near, far = -derivative * gaps * is_finite
        if (np.isfinite(value).all(0)[:, None] & (near > 0.02) & (near > far / 3)).any():
            return True
    return False


class _BarrierEvaluator(LogDensityEvaluator):
    """The density times the distance to each bound, which is finite at a pole of the density."""

    def __call__(self, groups: Array, gradient: bool = False) -> tuple[Array, Array]:
        value, derivative = super().__call__(groups, gradient)
        for bound in self.density.get_group_support(groups.shape[2]).arrays[:2]:
            gap = groups - bound
            value = value + np.log(np.where(np.isinf(gap), 1, np.abs(gap))).sum(-1)
            derivative = derivative + 1 / gap if gradient else derivative
        return value, derivative


def _run_gradient_ascent(
    evaluator: LogDensityEvaluator, x: Array, support: Support, length: Array
) -> tuple[Array, Array]:
    """Return points and log densities after projected gradient ascent from `x`.

    `x` is (count, rows, width). Each start and row has a separate Barzilai-Borwein step size.
    """
    value, gradient = evaluator(x, True)
    step_size = 0.1 / (1e-10 + np.abs(gradient * length).max(-1, keepdims=True))
    for _ in range(_ASCENT_STEPS):
        trial = support.project_to_interior(x + step_size * length**2 * gradient, 1e-6 * length)
        new_value, new_gradient = evaluator(trial, True)
        is_improved = (new_value > value)[..., None]
        curvature = np.vecdot(trial - x, gradient - new_gradient)[..., None]
        squared_distance = (((trial - x) / length) ** 2).sum(-1, keepdims=True)
        secant = np.divide(squared_distance, curvature, out=2 * step_size, where=curvature > 0)
        step_size = np.where(is_improved, np.minimum(secant, 4 * step_size), step_size / 4)
        x, gradient = np.where(is_improved, trial, x), np.where(is_improved, new_gradient, gradient)
        value = np.maximum(value, new_value)
    return x, value


def _select_separated_points(
    evaluator: LogDensityEvaluator, x: Array, value: Array
) -> tuple[Array, Array]:
    """Return the highest points of `x` with barriers between them, and their log densities.

    `value` (count, rows) is the log density at `x`. In the result, -inf marks padding.
    """
    rows, remaining_values, kept_values = np.arange(x.shape[1]), value.copy(), []
    kept: list[Array] = []
    fractions = np.array([0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None, None]
    while len(kept) < _MAX_NONQUADRATIC_MODES and np.isfinite(remaining_values).any():
        best = remaining_values.argmax(0)
        kept_values.append(remaining_values[best, rows])
        kept.append(x[best, rows])
        remaining_values[best, rows] = -np.inf
        candidates = np.flatnonzero(np.isfinite(remaining_values).any(1))
        intermediate_points = (x[candidates] + fractions * (kept[-1] - x[candidates])).reshape(
            -1, *x.shape[1:]
        )
        min_value = (
            evaluator(intermediate_points)[0]
            .reshape(len(fractions), len(candidates), len(rows))
            .min(0)
        )
        remaining_values[candidates] = np.where(
            min_value > value[candidates] - _MIN_BARRIER, -np.inf, remaining_values[candidates]
        )
    return np.where(np.isfinite(kept_values)[..., None], kept, kept[0]), np.array(kept_values)


def _run_newton(
    evaluator: LogDensityEvaluator, x: Array, value: Array, support: Support, length: Array
) -> tuple[Array, Array, Target]:
    """Return `x` and its log density `value` after Newton's method within `support`.

    The third result is the local targets. The finite-difference step adapts to each mode's scale.
    """
    step, step_fractions = (
        np.broadcast_to(1e-3 * length, x.shape),
        0.25 ** np.arange(5)[:, None, None, None],
    )
    for iteration in range(30):
        local = build_local_targets(x, *estimate_curvatures(evaluator, x, step), step, support)
        points = x.reshape(-1, 1, x.shape[2])
        sd = np.sqrt(local.run_mean_field(points, 2)[1]).reshape(x.shape)
        has_scale_converged = np.abs(np.log(sd / step)).max() < 1
        step = sd if iteration < 3 else np.sqrt(sd * step)
        trials = x + step_fractions * (find_local_maxima(local, points, 1)[0].reshape(x.shape) - x)
        trials = support.project_to_interior(trials, 1e-6 * step)
        values = evaluator(trials.reshape(-1, *x.shape[1:]))[0].reshape(trials.shape[:-1])
        is_improved = np.isfinite(value) & (values.max(0) > value)
        improvement = np.subtract(
            values.max(0), value, out=np.zeros(value.shape), where=is_improved
        )
        best = np.take_along_axis(trials, values.argmax(0)[None, ..., None], 0)[0]
        x, value = np.where(is_improved[..., None], best, x), value + improvement
        if improvement.max() < 0.1 and (has_scale_converged or iteration > 5):
            break
    return x, value, local


def _search_nonquadratic(
    density: Density, position: Array, explicit_starts: Array, rng: Rng, polish: bool
) -> Maxima:
    """Implement `search_modes` for a `density` that has a non-quadratic term."""
    target, n = density.build_conditional(position), density.n
    nonquadratic = density.nonquadratic
    assert nonquadratic is not None
    # If a scale can shrink together with x, or x can fit every observation, the joint density is
    # maximal in the neck of a funnel. That has negligible mass, so the hyperparameters stay fixed.
    has_funnel = density.rescalings or density.size >= len(nonquadratic.c)
    width = density.width if nonquadratic.uses_hyperparameter.any() and not has_funnel else n
    evaluator = (_BarrierEvaluator if has_pole(density, position) else LogDensityEvaluator)(
        density, position
    )
    support, current = density.get_group_support(width), density.get_groups(position, width)
    length = np.ones((density.rows, width))
    length[:, :n] = target.length
    count = int(
        np.clip(_ASCENT_COST / _ASCENT_STEPS / evaluator.measure_cost(True), 3, 16 + 4 * width)
    )

    # Evaluating many more starts than are optimized finds narrow basins and feasible regions.
    pool = current + 1.5 * rng.standard_normal((8 * count, *current.shape))
    pool[..., :n] = draw_random_starts(target, len(pool), rng).swapaxes(0, 1)
    pool[::2, :, :n] = target.corner + 2 * target.length * rng.standard_normal(
        pool[::2, :, :n].shape
    )
    pool = support.project_to_interior(2 * support.project_point(pool) - pool, 1e-6 * length)
    best = np.argsort(-evaluator(pool)[0], axis=0)[: count // 3, :, None]
    starts = [
        current[None],
        density.get_groups(explicit_starts, width),
        np.take_along_axis(pool, best, 0),
    ]
    starts.append(pool[: count - len(best)])
    points, value = _run_gradient_ascent(evaluator, np.concatenate(starts), support, length)
    if not np.isfinite(value.max(0)).all():
        raise NoValidStartError(
            "The likelihood is -inf or NaN at the initial point and at every other point tried. "
            "Check the data, or give the variable an initval at which the likelihood is finite."
        )
    points, value = _select_separated_points(evaluator, points, value)
    local = None
    while width <= _MAX_NEWTON_WIDTH and local is None and (polish or len(points) > 1):
        # Gradient ascent converges slowly on a narrow ridge, so points may still belong to one
        # mode.
        points, value, local = _run_newton(evaluator, points, value, support, length)
        if len((merged := _select_separated_points(evaluator, points, value))[0]) < len(points):
            (points, value), local = merged, None
    best = np.argsort(-value, axis=0)
    if local is not None:
        local = local.select_rows((best * density.rows + np.arange(density.rows)).ravel())
    found = np.take_along_axis(np.isfinite(value), best, 0)
    return Maxima(np.take_along_axis(points, best[..., None], 0), found, local, length)


@np.errstate(all="ignore")
def refine_joint_modes(density: Density, locations: Array) -> Maxima:
    """Return the maxima in x and the hyperparameters near `locations` (count, len(position))."""
    position, points = locations[-1], density.get_groups(locations, density.width)
    evaluator, length = LogDensityEvaluator(density, position), np.ones(points.shape[1:])
    length[:, : density.n] = density.compute_lengths(position)
    points, value = _select_separated_points(evaluator, points, evaluator(points)[0])
    local, support = None, density.get_group_support(density.width)
    if density.width <= _MAX_NEWTON_WIDTH:
        points, value, local = _run_newton(evaluator, points, value, support, length)
    return Maxima(points, np.isfinite(value), local, length)


def search_modes(
    density: Density,
    position: Array,
    rng: Rng,
    starts: Array | None = None,
    add_random_starts: bool = True,
    polish: bool = True,
) -> Maxima:
    """Return the maxima found from `starts` (count, len(position)).

    Random starts are added if `add_random_starts`. Hyperparameters keep their values in `position`,
    unless the non-quadratic term involves some that form no funnel. Unless `polish`, a single
    maximum is not refined after gradient ascent.
    """
    explicit_starts = np.empty((0, len(position))) if starts is None else starts
    if density.nonquadratic is not None:
        with np.errstate(all="ignore"):
            return _search_nonquadratic(density, position, explicit_starts, rng, polish)
    target = density.build_conditional(position)
    points = density.get_x(explicit_starts).swapaxes(0, 1)
    if add_random_starts:
        points = np.concatenate(
            [points, draw_random_starts(target, choose_start_count(target), rng)], 1
        )
    max_count = int(np.clip(MAX_ENTRIES / (target.rows * target.n**2), 8, MAX_MODES))
    maxima = find_local_maxima(target, points, max_count)[0]
    # A mode's mean can be far from its maximum, and shallow maxima may have the same mean.
    maxima, energies = select_distinct_points(
        target, target.run_mean_field(maxima, 4)[0], max_count, 0.5
    )
    return Maxima(maxima.swapaxes(0, 1), np.isfinite(energies).T, target, target.length)
