"""The first stage for a density that is not known to be log-concave: find the modes in x."""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.mixture import fit_mode_mixture
from pymc_nnbm.modes.search import Maxima, has_pole, search_modes
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.temperatures import TemperingSetup, fit_tempering
from pymc_nnbm.sampling.adaptation.warm_up import fit_coordinate_slice, warm_up
from pymc_nnbm.sampling.chain import MoveSchedule
from pymc_nnbm.sampling.moves.sweep import Sweep


class Survey(NamedTuple):
    """Coordinate-wise moves, their `points`, any `maxima`, and whether a bound has a pole."""

    local: MoveSchedule
    points: Array
    maxima: Maxima | None
    has_pole: bool


def _replace_low_rows(density: Density, position: Array, maxima: Maxima) -> Array:
    """Return `position` with the rows that lie far below their best maximum moved to it.

    No proposal would be accepted where the gradient is that steep.
    """
    position, best = position.copy(), maxima.points[0]
    rows = density.get_groups(position, best.shape[1])
    current, highest = LogDensityEvaluator(density, position)(np.array([rows, best]))[0]
    rows[:] = np.where((current > highest - 5 - best.shape[1])[:, None], rows, best)
    return position


def survey_density(density: Density, position: Array, known: Array | None, rng: Rng) -> Survey:
    """Search for maxima of a non-quadratic term, and burn in from `position`.

    `known` holds draws (count, len(position)) from a mode that another chain has found, if any.
    """
    maxima, local, points, is_singular = (
        None,
        MoveSchedule.from_moves(Sweep(7)),
        position[None],
        False,
    )
    if density.nonquadratic is not None and not density.nonquadratic.is_concave:
        maxima = search_modes(density, position, rng, known, polish=known is None)
        position = _replace_low_rows(density, position, maxima)
        is_singular = has_pole(density, position)
    if not density.is_fixed_quadratic:
        uses_slices = bool(maxima) and known is None and density.n <= CONFIG.max_sliced_coordinates
        local, points = warm_up(density, position, rng, uses_slices)
    if is_singular:
        slices = (fit_coordinate_slice(density, points, in_logs) for in_logs in (True, False))
        local = MoveSchedule.from_moves(*slices, *local.steps)
    return Survey(local, points, maxima, is_singular)


def detect_modes_in_x(
    density: Density, survey: Survey, is_known: bool, rng: Rng
) -> tuple[Survey, TemperingSetup | None]:
    """Return `survey`, and a ladder if x needs one. If one maximum has all the mass, start there.

    A second maximum, however small, calls for a short ladder run that can reveal further ones,
    unless the density `is_known` from another chain's run.
    """
    position, maxima = survey.points[-1], survey.maxima
    is_concave = density.simplices or density.build_conditional(position).is_log_concave
    if not is_concave or (density.has_multimodal_prior and density.hyperparameter_count):
        return survey, fit_tempering(density, survey.points, maxima, rng)
    if maxima is None or len(maxima.points) == 1:
        return survey, None
    mixture = fit_mode_mixture(density, position, maxima, rng) if is_known else None
    if mixture is None or not mixture.has_one_mode:
        setup = fit_tempering(density, survey.points, maxima, rng, stop_at_one_mode=True)
        if (mixture := setup.mixture) is None or not mixture.has_one_mode:
            return survey, setup
    local, points = warm_up(density, mixture.move_to_dominant_mode(density, position), rng, False)
    return survey._replace(local=local, points=points), None
