"""The candidates for a fixed, log-concave target."""

from functools import cache

import numpy as np

from pymc_nnbm.approximations.barrier import find_barrier_optimum
from pymc_nnbm.approximations.expectation_propagation import (
    Sites,
    compute_local_sites,
    run_expectation_propagation,
    select_strong_sites,
)
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.linalg import add_diagonal
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.descent import run_coordinate_descent
from pymc_nnbm.kernels.mcmc.trajectory import estimate_reflection_cost
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.mixing import find_slow_directions
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.selection import Candidate, select_candidate
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.billiard import Billiard
from pymc_nnbm.sampling.moves.exact_hmc import ExactHMC
from pymc_nnbm.sampling.moves.sweep import Sweep
from pymc_nnbm.sampling.moves.trajectories import Gaussian, estimate_trajectory_cost


def fits_dense_metric(target: Target) -> bool:
    """Return whether a dense n x n metric for each row is affordable."""
    return not target.is_sparse and target.rows * target.n**2 <= 3e7


def approach_typical_set(density: Density, start: Array, draw: Array) -> Array:
    """Return `start`, or the first point on the line to a typical `draw` within 10 sd of it.

    From farther out a trajectory would need too many reflections, and the chain would not move.
    """
    points = draw + np.append(0.5 ** np.arange(60), 0)[:, None] * (start - draw)
    energy = density.build_conditional(draw).compute_energy(density.get_x(points)).sum(1)
    return points[np.argmax(energy <= energy[-1] + 10**2 / 2 * len(draw))]


def build_site_billiard(target: Target, sites: Sites) -> Billiard:
    """Return a billiard in the metric of `target` with `sites` in place of its bounds."""
    return Billiard.from_precision(add_diagonal(target.A, sites.tau))


def _list_candidates(target: Target, chain: Chain, x: Array) -> list[Candidate]:
    """Return sweeps and the trajectories that apply. Sites are fitted from the point x."""
    n, rows, is_box = target.n, target.rows, target.support.inequalities is None
    sweep_cost = Sweep(2).estimate_cost(chain.density)
    sweeps = Candidate.from_schedule(chain, MoveSchedule.from_moves(Sweep(2)), 2 * sweep_cost)
    if not fits_dense_metric(target):
        return [sweeps]
    fit_sites = cache(lambda: run_expectation_propagation(target, compute_local_sites(target, x)))

    def build_untruncated_hmc(_: Array) -> Chain | None:
        has_inverse = target.matrix.is_well_conditioned or is_definite(target.A, 1e-12)
        return (
            chain.copy_with_schedule(
                MoveSchedule.from_moves(ExactHMC(Gaussian.from_target(target)))
            )
            if has_inverse
            else None
        )

    def build_site_hmc(_: Array) -> Chain:
        kept = (
            select_strong_sites(fit_sites())
            if target.matrix.is_well_conditioned
            else fit_sites()[:2]
        )
        # A sliced site can split a coordinate's range in two, and a sweep joins the halves.
        sweep = (Sweep(4) if is_box else (Sweep(), 0.2)) if np.any(kept) else None
        return chain.copy_with_schedule(
            MoveSchedule.from_moves(ExactHMC(Gaussian.from_target(target, *kept)), sweep)
        )

    def build_billiard(_: Array) -> Chain:
        return chain.copy_with_schedule(
            MoveSchedule.from_moves(build_site_billiard(target, fit_sites()), Sweep(4))
        )

    # A trajectory with sites meets about n bounds. Set-up is spread over a few thousand draws.
    untruncated_cost = rows * (estimate_trajectory_cost(n) + n**3 / 5e4)
    site_cost = sweep_cost + rows * (
        estimate_trajectory_cost(n) + n * estimate_reflection_cost(n) + n**3 / 2000
    )
    return [
        sweeps,
        Candidate(
            build_untruncated_hmc,
            untruncated_cost if 1.5 * untruncated_cost < sweep_cost else 3 * site_cost,
        ),
        Candidate(build_site_hmc, 2.4 * site_cost),
        Candidate(build_billiard, 3 * site_cost if is_box else np.inf),
    ]


def select_log_concave_moves(target: Target, rng: Rng) -> Tuned:
    """Return the pilot run of the best candidate, from a start near the mode."""
    x, inequalities, density = (
        target.corner.copy(),
        target.support.inequalities,
        Density.from_target(target),
    )
    if inequalities is None:
        run_coordinate_descent(target.packed, x[:, None], 100, 0.01)
    else:
        x = (
            find_barrier_optimum(target)[0]
            if fits_dense_metric(target)
            else x * 0 + inequalities.interior_point
        )
    chain = Chain(density, MoveSchedule.from_moves(Sweep(3), rounds=10), x, rng)
    if inequalities is None or not fits_dense_metric(target):
        x = density.get_x(chain.sample_trace(1).points[0])
    directions = find_slow_directions(
        target, compute_local_sites(target, x).variance[:, : target.n], rng
    )

    def project_points(points: Array) -> Array:
        return (points.reshape(-1, target.n) @ directions.T).reshape(len(points), -1)

    return select_candidate(density, _list_candidates(target, chain, x), x, project_points)
