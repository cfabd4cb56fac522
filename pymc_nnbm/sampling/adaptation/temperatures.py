"""The ladder and the candidates for a density that may have several modes.

The ladder's reference comes from A, b and the bounds, and known modes can only widen it. So the
ladder can reveal a mode that the search missed, and the search then starts from its replicas.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import Ladder
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import COST
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.mixture import ModeMixture, fit_mode_mixture
from pymc_nnbm.modes.search import Maxima, search_modes
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.log_concave import fits_dense_metric
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.selection import Candidate, select_candidate
from pymc_nnbm.sampling.adaptation.warm_up import fit_coordinate_slice, list_hyperparameter_moves
from pymc_nnbm.sampling.chain import Chain, MoveSchedule, get_acceptance_rates
from pymc_nnbm.sampling.moves.billiard import Billiard
from pymc_nnbm.sampling.moves.cluster_flip import ClusterFlip
from pymc_nnbm.sampling.moves.hyperparameter_slice import HyperparameterSlice
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.surrogate_sweep import BlockColoring, SurrogateSweep
from pymc_nnbm.sampling.moves.sweep import Sweep
from pymc_nnbm.sampling.moves.tempering import Tempering


class TemperingSetup(NamedTuple):
    """A tuned ladder, the `cost` of one scan, the known modes, and where the chain is."""

    tempering: Tempering
    cost: float
    flip: ClusterFlip | None
    mixture: ModeMixture | None
    position: Array


def _fit_reference(
    density: Density, position: Array, maxima: Maxima, mode_locations: Array
) -> tuple[Array, Array]:
    """Return a mean and a precision that span the bounds, conditional modes and known points."""
    target, n = density.build_mode_search_target(position), density.n
    corner, support = target.corner, target.support
    modes = support.project_point(
        corner + (target.b - target.multiply_vectors(corner)) * target.length**2
    )
    # A coordinate that curves upward is as likely at its far bound, and the rest stop short of it.
    is_convex = target.diagonal <= 0
    bounds = [np.where(np.isfinite(v) & is_convex, v, corner) for v in support.arrays[:2]]
    low, extremes = np.array(density.get_groups(position, density.width)), [corner, modes, *bounds]
    # A hyperparameter is usually a logarithm, and gets a standard deviation of 2.
    high, spread = low.copy(), np.full(low.shape, 2.0)
    low[:, :n], high[:, :n], spread[:, :n] = np.min(extremes, 0), np.max(extremes, 0), target.length
    for known in maxima.points, density.get_groups(mode_locations, density.width):
        columns = np.s_[:, : known.shape[2]]
        low[columns] = np.minimum(low[columns], known.min(0, initial=np.inf))
        high[columns] = np.maximum(high[columns], known.max(0, initial=-np.inf))
    return (low + high) / 2, 1 / ((high - low) ** 2 / 4 + spread**2)


def _space_temperatures(tempering: Tempering, replicas: Array, excess: Array) -> Tempering:
    """Return a ladder with about equal rejection rates, started from the nearest of `replicas`.

    `excess` is (scans, rows, temperatures). Rows have one ladder, so the harder ones set it.
    """
    beta, indices = tempering.ladder.beta, np.arange(len(replicas))
    # Pairing different times makes the two replicas independent, as they are at a swap.
    change = np.diff(beta) * (np.roll(excess, len(excess) // 2, 0)[..., :-1] - excess[..., 1:])
    rejection = 1 - np.exp(np.fmin(change, 0)).mean(0)
    rejection = np.minimum(np.quantile(rejection, 0.9, axis=0), 0.98)
    # A rate near one hides how far apart its temperatures are.
    barrier = np.concatenate([[0], np.cumsum(rejection / (1 - rejection**2) ** 0.25 + 1e-6)])
    count = int(np.clip(np.ceil(2 * barrier[-1]) + 1, 3, CONFIG.max_temperatures))
    new_indices, shift = (
        np.interp(np.linspace(0, barrier[-1], count), barrier, indices),
        beta[1] / 4,
    )
    beta = np.exp(np.interp(new_indices, indices, np.log(beta + shift))) - shift
    ladder = tempering.ladder._replace(beta=np.r_[0, beta[1:-1], 1])
    return Tempering(ladder, tempering.schedule, replicas[np.rint(new_indices).astype(int)])


def _list_replica_schedules(
    density: Density, points: Array, mode_locations: Array, flip: ClusterFlip | None
) -> list[MoveSchedule]:
    """Return schedules, the cheapest first. Only the last is sure to move at every temperature."""
    moves: list[Any] = [None if density.in_nonquadratic.all() else Sweep(), flip and (flip, 0.5)]
    # At a high temperature, a hyperparameter moves at the scale that separates its modes.
    widths = np.ptp(density.get_hyperparameters(np.r_[mode_locations, points[-1:]]), axis=0) / 4
    for move, rate in list_hyperparameter_moves(density, points[-1:], 0.5):
        if isinstance(move, HyperparameterSlice) and density.rows == 1:
            moves.append((move._replace(widths=np.maximum(move.widths, widths)), rate))
    if density.nonquadratic is None:
        return [MoveSchedule.from_moves(*moves)]
    zero = np.zeros(len(density.nonquadratic.c))
    sweep = SurrogateSweep(BlockColoring.from_density(density, density.n), zero, zero, 0)
    return [
        MoveSchedule.from_moves(v, *moves) for v in (sweep, fit_coordinate_slice(density, points))
    ]


def _refine_ladder(
    density: Density, setup: TemperingSetup, scans: int, fallback: MoveSchedule, rng: Rng
) -> tuple[TemperingSetup, Array]:
    """Run `scans` scans and space the ladder again. Also returns points that the run visited.

    The replicas switch to the `fallback` schedule if theirs is rejected at some temperature.
    """
    tempering, count = (
        setup.tempering._replace(recorded_scan_count=scans),
        len(setup.tempering.replicas),
    )
    proposal = setup.mixture and IndependenceMetropolis(setup.mixture.components)
    chain = Chain(density, MoveSchedule.from_moves(tempering, proposal), setup.position, rng)
    trace, record = chain.sample_trace(scans), chain.get_settings(Tempering)
    if get_acceptance_rates(record.program)[:, 0].min() < CONFIG.min_acceptance:
        tempering = tempering._replace(schedule=fallback)
    tempering = _space_temperatures(
        tempering, record.ladder.position, record.log_density_ratios[scans // 4 :]
    )
    cost = trace.counts[:, COST].mean() * len(tempering.replicas) / count
    visited = np.r_[trace.points[:: 1 + scans // 12], record.ladder.position[count // 3 :]]
    return setup._replace(tempering=tempering, cost=cost, position=chain.position), visited


def fit_tempering(
    density: Density,
    points: Array,
    maxima: Maxima | None,
    rng: Rng,
    mode_locations: Array | None = None,
    stop_at_one_mode: bool = False,
) -> TemperingSetup:
    """Space a ladder from the draws `points`, and search again for `maxima` from its replicas.

    With `stop_at_one_mode`, the cost of that search is limited, and the spacing is left unfinished
    if one mode holds all the mass.
    """
    position, locations = points[-1], points[:0] if mode_locations is None else mode_locations
    maxima, is_box = (
        maxima or search_modes(density, position, rng),
        not density.support.inequalities,
    )
    flip = (
        ClusterFlip.from_target(density.build_mode_search_target(position), rng) if is_box else None
    )
    schedules = _list_replica_schedules(density, points, locations, flip)
    beta, starts = np.r_[0, np.geomspace(1e-4, 1, 11)], np.tile(position, (len(maxima.points), 1))
    density.get_groups(starts, maxima.points.shape[2])[:] = maxima.points
    ladder = Ladder(beta, *_fit_reference(density, position, maxima, locations))
    tempering = Tempering(ladder, schedules[0], np.tile(position, (len(beta), 1)))
    setup = TemperingSetup(tempering, 0.0, flip, None, position)
    for scans in CONFIG.blind_scans:
        setup, visited = _refine_ladder(density, setup, scans, schedules[-1], rng)
        starts = np.r_[starts, visited]
        if stop_at_one_mode and scans * setup.cost > 5 * CONFIG.pilot_cost:
            break
    position, tempering = setup.position, setup.tempering
    maxima = search_modes(density, position, rng, starts, add_random_starts=False)
    mixture = fit_mode_mixture(density, position, maxima, rng)
    flip = flip and ClusterFlip.from_target(
        density.build_mode_search_target(position), rng, maxima.points[:, 0, : density.n]
    )
    tempering = tempering._replace(
        ladder=Ladder(tempering.ladder.beta, *_fit_reference(density, position, maxima, locations)),
        schedule=tempering.schedule.replace_move(ClusterFlip, flip),
    )
    position = mixture.move_to_dominant_mode(density, position) if mixture else position
    setup = TemperingSetup(tempering, setup.cost, flip, mixture, position)
    for scans in (
        () if stop_at_one_mode and mixture and mixture.has_one_mode else CONFIG.guided_scans
    ):
        count, fallback = (
            len(setup.tempering.replicas),
            schedules[-1].replace_move(ClusterFlip, flip),
        )
        setup = _refine_ladder(density, setup, scans, fallback, rng)[0]
        if abs(len(setup.tempering.replicas) - count) <= 1 + count // 10:
            break
    return setup


def fit_billiard(density: Density, mixture: ModeMixture | None, points: Array) -> Billiard:
    """Return a billiard in the covariance of `points` within the modes of `mixture`, or overall."""
    x = density.get_x(points)
    centers = x.mean(0) if mixture is None else mixture.get_centers(mixture.assign_cells(x))
    return Billiard.from_deviations(x - centers)


def select_tempered_moves(
    density: Density, local: MoveSchedule, setup: TemperingSetup, min_trips: float, rng: Rng
) -> Tuned:
    """Return the best candidate: a scan, then `local` moves, flips and independence proposals."""
    tempering, cost, flip, mixture, position = setup
    target = density.build_conditional(position)
    proposal = mixture and IndependenceMetropolis(mixture.components, 4)
    chain = Chain(density, MoveSchedule.from_moves(proposal, *local.steps, flip), position, rng)
    repeats = 1 + (cost > 3 * chain.sample_trace(16).counts[:, COST].mean())
    if proposal is not None:
        rate = get_acceptance_rates(chain.program)[0, 0] / proposal.proposal_count
        proposal = proposal._replace(
            proposal_count=min(math.ceil(3 / rate), 8) if rate > 0.02 else 1
        )
    # A flip tries one pairing, and a given pair is in few of them.
    flips = flip and (flip, float(min(len(flip.partners), 16)))
    steps = [*((move, rate * repeats) for move, rate in local.steps), flips, proposal]

    def build_with_billiard(points: Array) -> Chain:
        billiard = fit_billiard(density, mixture, points)
        return chain.copy_with_schedule(
            MoveSchedule.from_moves(tempering, billiard, *steps, rounds=2)
        )

    candidates = [Candidate.from_schedule(chain, MoveSchedule.from_moves(tempering, *steps))]
    if not (density.nonquadratic or density.support.inequalities) and fits_dense_metric(target):
        candidates.append(Candidate(build_with_billiard, 30 * cost))
    tuned = select_candidate(
        density,
        candidates,
        position[None],
        lambda v: target.compute_energy(density.get_x(v)),
        min_trips,
    )
    return tuned._replace(mixture=mixture)
