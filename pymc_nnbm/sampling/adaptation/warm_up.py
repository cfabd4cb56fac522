"""The burn-in of a model's chain, and the settings of its coordinate-wise moves."""

import math
from functools import cache

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import COST
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.chain import Chain, Move, MoveSchedule, get_acceptance_rates
from pymc_nnbm.sampling.moves.alternation import Alternation
from pymc_nnbm.sampling.moves.coordinate_slice import CoordinateSlice
from pymc_nnbm.sampling.moves.hyperparameter_slice import HyperparameterSlice
from pymc_nnbm.sampling.moves.pair_slice import PairSlice
from pymc_nnbm.sampling.moves.simplex_block import SimplexBlock
from pymc_nnbm.sampling.moves.surrogate_sweep import BlockColoring, SurrogateSweep
from pymc_nnbm.sampling.moves.sweep import Sweep
from pymc_nnbm.sampling.moves.whitened_slice import WhitenedSlice


def list_hyperparameter_moves(
    density: Density, points: Array, interweaving_rate: float = 0.0
) -> list[tuple[Move, float]]:
    """Return the moves of everything but x and their rates, with intervals that suit `points`."""
    theta = density.get_hyperparameters(points)
    spread = theta.std(0) * (len(points) > 2)
    widths = CONFIG.slice_span * np.where(spread > 0, spread, 1)
    steps: list[tuple[Move, float]] = []
    for k, (other, order) in enumerate(density.factors):
        schedule = MoveSchedule.from_moves(Sweep(math.isqrt(other.n)))
        if other.nonquadratic is not None:
            schedule = warm_up(other, points[-1, order], np.random.default_rng(0), False)[0]
        steps.append((Alternation(k, schedule), 1.0))
    if density.hyperparameter_count:
        centers = theta.mean(0) if len(points) > CONFIG.burn_in_windows[0] else None
        # Where each evaluation sums over a factor or over the data, updates are less frequent.
        is_costly = density.factors or (
            density.nonquadratic and density.nonquadratic.uses_hyperparameter.any()
        )
        steps.append((HyperparameterSlice(widths, centers=centers), 0.4 if is_costly else 1.0))
    if density.rescalings:
        rate = max(interweaving_rate, CONFIG.min_interweaving_rate)
        steps.append((HyperparameterSlice(widths, interweaves=True), rate))
    return steps


def fit_coordinate_slice(density: Density, points: Array, in_logs: bool = False) -> CoordinateSlice:
    """Return slices that span the prior and `points`. Too wide an interval costs only its log."""
    spread = np.maximum(density.get_x(points).std(0), density.build_conditional(points[-1]).length)
    return CoordinateSlice(CONFIG.slice_span * spread, in_logs)


def fit_whitened_schedule(density: Density, points: Array) -> MoveSchedule | None:
    """Return whitened slices that span `points`, with sweeps, or None if they do not apply."""
    if density.nonquadratic or not density.tempers_hyperparameters:
        return None
    if not density.hyperparameter_count or density.n > CONFIG.max_sliced_coordinates:
        return None
    widths = 2 * np.ptp(density.get_hyperparameters(points), axis=0)
    others = ((move, rate / 2) for move, rate in list_hyperparameter_moves(density, points))
    # An active bound blocks a whitened slice, so the other moves stay.
    return MoveSchedule.from_moves(WhitenedSlice(widths), Sweep(3), *others)


def fit_surrogate(
    density: Density, points: Array, coloring: BlockColoring, rng: Rng, max_count: int = 16
) -> SurrogateSweep:
    """Regress each predictor's gradient on that predictor, at up to `max_count` of `points`."""
    assert density.nonquadratic is not None
    evaluator, m = LogDensityEvaluator(density, points[-1]), len(density.nonquadratic.c)
    graph, start, samples = (
        evaluator.state.workspace.nonquadratic,
        len(density.nonquadratic.entry_row),
        [],
    )
    x = density.get_x(points[:: 1 + (len(points) - 1) // max_count])
    if len(points) < 4:
        x = np.r_[x, x * (1 + 1e-4 * rng.standard_normal(x.shape))]
    for point in density.support.project_point(x):
        evaluator(point[None], True)
        samples.append([graph.arguments[:m].copy(), graph.results[start : start + m].copy()])
    predictor, gradient = np.nan_to_num(samples, nan=0, posinf=0, neginf=0).swapaxes(0, 1)
    anchor = predictor[-1].copy() if density.nonquadratic.uses_hyperparameter.any() else None
    # Beside a bound a gradient can be huge, so an eighth of the points at each end is left out.
    middle = np.argsort(predictor, 0)[len(x) // 8 : len(x) - len(x) // 8]
    predictor, gradient = (np.take_along_axis(v, middle, 0) for v in (predictor, gradient))
    offset = predictor - predictor.mean(0)
    curvature = np.maximum(-(offset * gradient).mean(0) / (offset.var(0) + 1e-300), 0)
    curvature *= offset.std(0) > 1e-12 * np.abs(predictor).max(0)
    gradient = gradient.mean(0) + curvature * predictor.mean(0)
    return SurrogateSweep(coloring, gradient, curvature, reference_predictors=anchor)


def refit_surrogate(
    density: Density, schedule: MoveSchedule, position: Array, rng: Rng
) -> MoveSchedule:
    """Return `schedule` with the surrogate and the block size that suit a chain after burn-in."""
    (sweep, rate), *others = schedule.steps
    if not isinstance(sweep, SurrogateSweep):
        return schedule
    # Among thousands of fits to the few points of burn-in, some are far too narrow.
    points = Chain(density, schedule, position, rng).sample_trace(64).points
    sweep = fit_surrogate(density, points, sweep.coloring, rng, len(points))

    @cache
    def rate_block_size(size: int) -> tuple[float, SurrogateSweep]:
        move = sweep._replace(
            coloring=BlockColoring.from_density(density, size), widening_probability=0.0
        )
        if len(move.coloring.colors) > 3 * CONFIG.max_colors:
            return 0.0, sweep
        chain, cost = (
            Chain(density, MoveSchedule.from_moves(move), points[-1], rng),
            move.estimate_cost(density),
        )
        chain.sample_trace(int(np.clip(CONFIG.pilot_cost / 6 / cost, 6, CONFIG.pilot_draws)))
        # Rejections come in runs, and a surrogate that is seldom wrong seldom needs widening.
        accepted = get_acceptance_rates(chain.program)[0, 0]
        return accepted**3 / cost, move._replace(
            widening_probability=np.clip(2 - 2 * accepted, 0.05, 0.25)
        )

    size = int(np.diff(sweep.coloring.first).max())
    for factor in 3, 1 / 3:
        while (
            rate_block_size(other := int(np.clip(size * factor, 1, density.n)))[0]
            > rate_block_size(size)[0]
        ):
            size = other
    return MoveSchedule.from_moves((rate_block_size(size)[1], rate), *others)


def _fit_local_schedule(
    density: Density, points: Array, coloring: BlockColoring | None, rng: Rng
) -> MoveSchedule:
    """Return exact sweeps where they exist, surrogate sweeps elsewhere, and the other moves."""
    return MoveSchedule.from_moves(
        coloring and fit_surrogate(density, points, coloring, rng),
        *((PairSlice(), SimplexBlock()) if density.simplices else ()),
        Sweep(3) if density.is_swept.any() else None,
        *list_hyperparameter_moves(density, points),
    )


def warm_up(
    density: Density, position: Array, rng: Rng, uses_slices: bool, max_cost: float = np.inf
) -> tuple[MoveSchedule, Array]:
    """Burn in from `position`. Returns coordinate-wise moves, and the last window of draws.

    The non-quadratic term gets surrogate sweeps, and slices too if it `uses_slices`. No window
    starts after one that took more than `max_cost`.
    """
    if density.nonquadratic is None:
        # Hyperparameters would otherwise adapt to an x far from the data, and may not return.
        schedule = MoveSchedule.from_moves(Sweep(), density.simplices and PairSlice(), rounds=20)
        position = Chain(density, schedule, position, rng).sample_trace(1).points[0]
    points, size, level = position[None], density.n, -np.inf
    coloring = BlockColoring.from_density(density, size) if density.nonquadratic else None
    # A slice takes about eight evaluations.
    slice_cost = 8 * density.n * (density.nonquadratic.function.cost if density.nonquadratic else 1)
    slice_rate = np.clip(CONFIG.pilot_cost / CONFIG.pilot_draws / slice_cost, 0.1, 0.5)
    for index, count in enumerate(CONFIG.burn_in_windows):
        moves = [move for move, _ in _fit_local_schedule(density, points, coloring, rng).steps]
        slices = (fit_coordinate_slice(density, points), slice_rate) if uses_slices else None
        chain = Chain(density, MoveSchedule.from_moves(*moves, slices), points[-1], rng)
        points, counts, values = (v[count // 3 :] for v in chain.sample_trace(count))
        is_stationary = abs(values.mean() - level) < 2 * np.diff(values).std() + 2
        level = values.mean()
        can_shrink = coloring and size > 1 and len(coloring.colors) <= CONFIG.max_colors
        if counts[:, COST].sum() > max_cost:
            break
        if can_shrink and get_acceptance_rates(chain.program)[0, 0] < 0.5:
            coloring = BlockColoring.from_density(density, size := max(size // 3, 1))
        elif is_stationary and index > 1:
            break
    return _fit_local_schedule(density, points, coloring, rng), points
