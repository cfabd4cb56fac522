"""From a density to a tuned chain: detect modes, warm up, list candidates, and select one."""

import logging

import numpy as np

from pymc_nnbm.approximations.expectation_propagation import (
    compute_local_sites,
    run_expectation_propagation,
)
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.log_concave import (
    build_site_billiard,
    fits_dense_metric,
    select_log_concave_moves,
)
from pymc_nnbm.sampling.adaptation.mode_detection import (
    find_hyperparameter_modes,
    fit_mode_proposal,
    tune_connecting_moves,
)
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.selection import Candidate, select_candidate
from pymc_nnbm.sampling.adaptation.survey import detect_modes_in_x, survey_density
from pymc_nnbm.sampling.adaptation.temperatures import (
    fit_billiard,
    fit_tempering,
    select_tempered_moves,
)
from pymc_nnbm.sampling.adaptation.warm_up import list_hyperparameter_moves
from pymc_nnbm.sampling.adaptation.whole_model import ModelCandidates
from pymc_nnbm.sampling.chain import Chain, Move, MoveSchedule
from pymc_nnbm.sampling.moves.ordered_sweep import OrderedSweep
from pymc_nnbm.sampling.moves.sweep import Sweep

MOVES = ("auto", "billiard", "overrelaxed")


def check_moves(moves: str) -> None:
    """Raise `ValueError` unless `moves` is one of `MOVES`."""
    if moves not in MOVES:
        raise ValueError(f"moves must be one of {', '.join(map(repr, MOVES))}, not {moves!r}.")


def _select_moves(
    density: Density, position: Array, rng: Rng, min_trips: float, locations: Array | None
) -> Tuned:
    """Tune for x from `position`, and then with a ladder if the hyperparameters have modes.

    `locations` are points in such modes, if an earlier run has found them.
    """
    survey = survey_density(density, position, None, rng)
    if locations is None or not density.tempers_hyperparameters:
        (local, points, _, has_pole), setup = detect_modes_in_x(density, survey, False, rng)
        if setup is not None:
            tuned = select_tempered_moves(density, local, setup, min_trips, rng)
        else:
            candidates = ModelCandidates(density, local, points[-1], rng).list_candidates(has_pole)
            tuned = select_candidate(density, candidates, points)
        survey = survey._replace(local=local, points=points)
        if locations is None and density.hyperparameter_count:
            locations = find_hyperparameter_modes(tuned, local, rng)
        if locations is None:
            return tuned
        if setup is None and (connected := tune_connecting_moves(tuned, locations)):
            return connected
        if not density.tempers_hyperparameters:
            # No move crosses between these modes, as with a ladder that makes no round trip.
            return tuned._replace(trips=0.0, mode_locations=locations)
    setup = fit_tempering(density, survey.points, survey.maxima, rng, locations)
    proposal = fit_mode_proposal(density, locations, rng)
    local = MoveSchedule.from_moves(*survey.local.steps, proposal)
    tuned = select_tempered_moves(density, local, setup, min_trips, rng)
    return tuned._replace(mode_locations=locations)


def _tune_named_move(automatic: Tuned, moves: str) -> Tuned:
    """Tune the paper's sampler that `moves` names, from where the `automatic` chain ended."""
    chain, density = automatic.chain, automatic.chain.density
    target = density.build_conditional(chain.position)
    move: Move = OrderedSweep()
    if moves == "billiard" and not fits_dense_metric(target):
        raise ValueError(
            'moves="billiard" keeps a dense n x n metric for each row, which is too large here '
            'or would make a sparse A dense. Use moves="auto".'
        )
    if moves == "billiard" and target.is_log_concave:
        sites = run_expectation_propagation(
            target, compute_local_sites(target, density.get_x(chain.position))
        )
        move = build_site_billiard(target, sites)
    elif moves == "billiard":
        points = chain.sample_trace(max(CONFIG.pilot_draws, min(8 * target.n, 2000))).points
        move = fit_billiard(density, None, points)
    schedule = MoveSchedule.from_moves(move, *list_hyperparameter_moves(density, automatic.points))
    tuned = select_candidate(density, [Candidate.from_schedule(chain, schedule)], automatic.points)
    return tuned._replace(mixture=automatic.mixture)


def tune_chain(
    density: Density | Target,
    moves: str,
    rng: Rng,
    position: Array | None = None,
    min_trips: float = CONFIG.evidence_round_trips,
    mode_locations: Array | None = None,
) -> Tuned:
    """Return the pilot run of the best `moves` for `density`, and log the selection.

    Unless the density is a fixed quadratic, `position` is required as the start. With tempering
    the run waits for `min_trips` round trips, and the ladder spans any `mode_locations`.
    """
    density = Density.from_target(density) if isinstance(density, Target) else density
    if moves != "auto" and (density.support.inequalities or density.simplices):
        raise ValueError(
            f'moves={moves!r} needs a box, and these constraints do not make one. Use moves="auto".'
        )
    target = density.quadratic if density.is_fixed_quadratic else None
    if isinstance(target, Target) and target.is_diagonal:
        chain = Chain(density, MoveSchedule.from_moves(Sweep()), target.corner, rng)
        tuned = Tuned(chain, 0.0, Sweep().estimate_cost(density), chain.sample_trace(1).points)
    elif isinstance(target, Target) and target.is_log_concave:
        tuned = select_log_concave_moves(target, rng)
    else:
        start = target.corner.ravel() if isinstance(target, Target) else np.asarray(position)
        tuned = _select_moves(density, start, rng, min_trips, mode_locations)
    tuned = tuned if moves == "auto" else _tune_named_move(tuned, moves)
    logging.getLogger("pymc_nnbm").info("Selected moves: %s", tuned)
    return tuned
