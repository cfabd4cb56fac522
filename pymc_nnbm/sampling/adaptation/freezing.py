"""The last stage: a schedule for a long run, and the start of each chain that follows it."""

import warnings
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.support import Support
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.search import MAX_MODES
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.log_concave import approach_typical_set
from pymc_nnbm.sampling.adaptation.pilot import Tuned, get_cost_limit, run_pilot
from pymc_nnbm.sampling.adaptation.survey import detect_modes_in_x, survey_density
from pymc_nnbm.sampling.adaptation.warm_up import warm_up
from pymc_nnbm.sampling.chain import Chain, MoveSchedule, get_acceptance_rates
from pymc_nnbm.sampling.moves.cluster_flip import ClusterFlip
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.tempering import Tempering


class FrozenSchedule(NamedTuple):
    """A schedule, the `support` that it is for, some pilot `draws`, and the `cost` of one draw."""

    schedule: MoveSchedule
    support: Support
    draws: Array
    cost: float
    mixes: bool
    has_modes: bool


def warn_of_poor_mixing() -> None:
    warnings.warn(
        "These draws may be wrong. Within the cost limit of one draw, the lag-1 autocorrelation "
        f"stays above {CONFIG.max_correlation}, or tempering makes too few round trips to show "
        "that every mode is reached. Run pymc_nnbm.diagnose, and take more draws if it says so.",
        RuntimeWarning,
        stacklevel=3,
    )


def _reduce_tempering(tuned: Tuned) -> Tuned:
    """Return `tuned` with only the scans that its round trips need, if the known modes suffice.

    They do if the list of modes is not cut off, independence proposals are accepted from the points
    that the ladder delivers, and a schedule without the ladder makes good draws.
    """
    chain, mixture, schedule = tuned.chain, tuned.mixture, tuned.chain.schedule
    tempering, proposal = schedule.find_move(Tempering), schedule.find_move(IndependenceMetropolis)
    is_listed = mixture and mixture.mode_count < MAX_MODES and tuned.mode_locations is None
    if not (proposal and is_listed and tuned.is_good()) or chain.density.has_external_updates:
        return tuned
    moves = [v for v, _ in schedule.steps if not isinstance(v, Tempering | ClusterFlip)]
    is_accepted = (
        get_acceptance_rates(chain.program)[0, -1] > CONFIG.min_acceptance * proposal.proposal_count
    )
    light = is_accepted and run_pilot(
        chain.copy_with_schedule(MoveSchedule.from_moves(*moves)), None, 0
    )
    if not (light and light.is_good()):
        return tuned
    trips_per_scan, scan_cost = tuned.trips / schedule.rounds, tuned.cost / schedule.rounds
    # The rate leaves a margin for noise in the pilot run. A cheap ladder is reduced no further than
    # to the cost of the other moves, or to that of recording a draw.
    min_rate = max(light.cost, CONFIG.recording_cost) / scan_cost
    rate = min(max(1.3 * CONFIG.min_round_trips / trips_per_scan, min_rate), 1.0)
    steps = (v for v in tempering.schedule.steps if not isinstance(v[0], ClusterFlip))
    tempering = tempering._replace(
        schedule=MoveSchedule.from_moves(*steps),
        full_rate_scans=rate * CONFIG.evidence_round_trips / CONFIG.min_round_trips,
    )
    return light._replace(
        chain=chain.copy_with_schedule(MoveSchedule.from_moves((tempering, rate), *moves)),
        cost=light.cost + rate * scan_cost,
        trips=rate * trips_per_scan,
        mixture=mixture,
    )


def _select_round_count(tuned: Tuned, overhead: float) -> int:
    """Return the rounds in a draw that make good draws most cheaply, within the cost limit."""
    density, count = tuned.chain.density, tuned.chain.schedule.rounds
    max_growth = max(get_cost_limit(density) / tuned.cost, 1)
    # Noise in a pilot run may have lengthened a model's draws too far. A ladder needs its trips.
    min_count = count if tuned.trips < np.inf or density.is_fixed_quadratic else 1
    if tuned.mode_locations is not None:
        required_growth = CONFIG.hyperparameter_round_trips / tuned.trips
        min_count = max(count, int(count * min(required_growth, max_growth, 4)))
    counts = np.arange(min_count, int(count * min(max_growth, 8)) + 1)
    growth = counts / count
    # A pilot run cannot tell a small correlation from none.
    correlation = max(tuned.correlation, 0.1) ** growth
    costs = (growth * tuned.cost + overhead) * (1 + correlation) / (1 - correlation)
    is_good = correlation <= CONFIG.good_correlation * np.where(growth < 1, 0.7, 1)
    return int(counts[np.where(is_good, costs, np.inf).argmin() if is_good.any() else -1])


def freeze_schedule(tuned: Tuned, overhead: float = 0.0) -> FrozenSchedule:
    """Return the schedule for a long run, in which recording a draw costs `overhead`."""
    tuned = _reduce_tempering(tuned)
    schedule = tuned.chain.schedule
    rounds = _select_round_count(tuned, overhead) if tuned.mixes else schedule.rounds
    return FrozenSchedule(
        schedule=schedule._replace(rounds=rounds),
        support=tuned.chain.density.support,
        draws=np.vstack([tuned.points[:: 1 + len(tuned.points) // 16], tuned.chain.position]),
        cost=tuned.cost * rounds / schedule.rounds,
        mixes=tuned.mixes,
        has_modes=tuned.mixture is not None or tuned.trips < np.inf,
    )


def burn_in(
    density: Density, position: Array, frozen: FrozenSchedule, is_new_start: bool, rng: Rng
) -> Array | None:
    """Return a start, from `position`, for a chain whose `frozen` schedule knows of one mode.

    If that `is_new_start`, from which no pilot run has searched, the result is None if a search
    finds another mode in x, or if the schedule does not move the chain.
    """
    if density.is_fixed_quadratic:
        return approach_typical_set(density, position, frozen.draws[-1])
    if is_new_start:
        survey = survey_density(density, position, frozen.draws[-1:], rng)
        (_, points, *_), setup = detect_modes_in_x(density, survey, True, rng)
        if setup is not None:
            return None
    else:
        points = warm_up(density, position, rng, False, CONFIG.pilot_draws / 4 * frozen.cost)[1]
    # A burn-in can end on a remote ridge that holds no mass, or where the fitted moves stick.
    chain = Chain(density, frozen.schedule._replace(rounds=1), points[-1], rng)
    end = chain.sample_trace(16).points[-1]
    *levels, level = map(
        LogDensityEvaluator(density, end).compute_log_density, [*frozen.draws, end]
    )
    is_stuck = get_acceptance_rates(chain.program)[0, 0] < CONFIG.min_acceptance
    # A start of the user's may lie in a mode that is wider than the known one, and so lower.
    if not level > min(levels) - np.ptp(levels) - is_new_start * CONFIG.negligible_log_mass:
        return frozen.draws[-1]
    return end if not is_stuck else None if is_new_start else frozen.draws[-1]
