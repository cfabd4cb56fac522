"""The known modes of a density, with a local proposal and an estimated mass for each."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.linalg import add_diagonal, factorize_conditionals
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.mcmc.mixture import MixtureComponents, assign_modes, compute_batch_log_ratios
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.runtime.pointers import to_struct
from pymc_nnbm.modes.search import MAX_ENTRIES, Maxima, search_modes

# This fraction of the proposals is uniform over the modes, in case a mass is underestimated.
_UNIFORM_FRACTION = 0.1
# Modes with less than this fraction of the mass need no ladder.
_NEGLIGIBLE_MASS = 1e-5
# The default number of importance draws for each mode.
_DRAWS_PER_MODE = 48
# Reported weights use more importance draws than proposals do. These are the limits on the draws
# per mode, and on the total number of coordinates in all draws.
_MAX_REPORT_DRAWS, _REPORT_BUDGET = 1024, 2e5


class ModeWeights(NamedTuple):
    """Each mode's fraction of the mass of one `row`, from `draw_count` importance draws per mode.

    `variance` is that of each mode's mass alone. Masses are in units of exp(`log_total`).
    """

    row: int
    weight: Array
    variance: Array
    log_total: float
    draw_count: int


class ModeMixture(NamedTuple):
    """`log_mass` (rows, modes) estimates each cell's integral. `report` is for statistics."""

    components: MixtureComponents
    log_mass: Array
    report: ModeWeights | None = None

    @property
    def mode_count(self) -> int:
        return self.log_mass.shape[1]

    @property
    def mass_fractions(self) -> Array:
        """Each mode's fraction of its row's mass, as (rows, modes)."""
        return softmax(self.log_mass, axis=1)

    @property
    def has_one_mode(self) -> bool:
        """Whether in every row all modes but one have negligible mass."""
        return bool(self.mass_fractions.max(1).min() > 1 - _NEGLIGIBLE_MASS)

    @property
    def width(self) -> int:
        return self.components.center.shape[2]

    def assign_cells(self, points: Array) -> Array:
        """Return the nearest mode's index (count, rows) for `points` (count, rows, width)."""
        cells = np.empty(points.shape[:2], dtype=np.int64)
        assign_modes(to_struct(self.components), np.array(points, dtype=float, order="C"), cells)
        return cells

    def get_centers(self, cell_indices: Array) -> Array:
        """Return the centers (..., rows, width) of the modes in `cell_indices` (..., rows)."""
        return self.components.center[np.arange(len(self.log_mass)), cell_indices]

    def move_to_dominant_mode(self, density: Density, position: Array) -> Array:
        """Return a copy of `position` with each row at the center of its mode of largest mass."""
        position, centers = position.copy(), self.get_centers(self.log_mass.argmax(1))
        density.get_groups(position, self.width)[:] = density.get_group_support(
            self.width
        ).project_point(centers)
        return position

    def compute_log_ratios(
        self, evaluator: LogDensityEvaluator, points: Array, cell_indices: Array | None, rng: Rng
    ) -> Array:
        """Return log(density / mixture), as (count, rows), at the full positions `points`.

        If `cell_indices` (count, rows) is passed, new draws from those modes are used instead.
        """
        out = np.empty((len(points), evaluator.density.rows))
        requested_cells = (
            np.empty((0, 0))
            if cell_indices is None
            else np.array(cell_indices, dtype=float, order="C")
        )
        compute_batch_log_ratios(
            to_struct(self.components),
            evaluator.state,
            np.array(points),
            requested_cells,
            out,
            rng,
        )
        evaluator.raise_failures()
        return out


def _fit_sequential_proposals(
    A: Array | None, diagonal: Array, center: Array, variance: Array, metric: Array
) -> tuple[Array, Array, Array]:
    """Return the order, precisions and couplings of `MixtureComponents`, for each row and mode.

    They come from the linear response of the mean field with `center` and `variance`. The couplings
    are empty if `A` is None or they would exceed `MAX_ENTRIES`.
    """
    n, sd, tau = center.shape[2], np.sqrt(variance), 1 / variance - diagonal
    if A is None or center.size * n > MAX_ENTRIES:
        order = np.broadcast_to(np.arange(n), center.shape)
        return order, np.maximum(diagonal, 0.002 / variance), np.empty((*center.shape[:2], 0, 0))
    response = add_diagonal(A, tau)
    if center.shape[1] > 1:
        # If the modes lie on a flat ridge, limit each proposal to about the extent of its cell.
        offsets = (center[:, :, None] - center[:, None]) * metric[:, None, None]
        distance = np.vecdot(offsets, offsets)
        distance[distance < 1e-12] = np.inf
        nearest_direction = np.take_along_axis(offsets, distance.argmin(2)[..., None, None], 2)[
            :, :, 0
        ]
        nearest_direction *= metric[:, None] / distance.min(2)[..., None]
        response += 4 * nearest_direction[..., None] * nearest_direction[..., None, :]
    scaled = response * sd[..., None] * sd[..., None, :]
    min_eigenvalue = np.linalg.eigvalsh(scaled)[..., :1]
    response = add_diagonal(
        response, np.where(min_eigenvalue < 1e-9, 0.01 - 2 * min_eigenvalue, 0) / variance
    )
    # Coordinates at a bound come last, since their conditionals are almost exactly exponential.
    order = np.argsort(tau * variance, axis=-1)
    response = np.take_along_axis(response, order[..., None], 2)
    d, coupling = factorize_conditionals(np.take_along_axis(response, order[..., None, :], 3))
    return order, np.maximum(d - np.take_along_axis(tau, order, 2), 0.002 * d), coupling


def _fit_components(maxima: Maxima, local: Target) -> MixtureComponents:
    """Return a proposal for each of `maxima`, from the mean field of its target in `local`."""
    count, rows, width = maxima.points.shape

    def move_rows_first(array: Array) -> Array:
        return array.reshape(-1, rows if len(array) > 1 else 1, *array.shape[1:]).swapaxes(0, 1)

    starts = maxima.points.reshape(-1, local.rows, width).swapaxes(0, 1)
    center, variance = (v.swapaxes(0, 1) for v in local.run_mean_field(starts, 3))
    gradient = local.b - local.multiply_vectors(center)
    center, variance, gradient = (
        v.reshape(count, rows, width).swapaxes(0, 1) for v in (center, variance, gradient)
    )
    A, metric = None if local.is_sparse else move_rows_first(local.A), 1 / maxima.length
    order, precision, coupling = _fit_sequential_proposals(
        A, move_rows_first(local.diagonal), center, variance, metric
    )
    gradient = np.take_along_axis(gradient, order, 2)
    arrays = maxima.found.T * 1.0, center, metric, order, precision, gradient, coupling
    return MixtureComponents(*(np.array(v, order="C") for v in arrays))


def _draw_importance_weights(
    mixture: ModeMixture, density: Density, position: Array, draws: int, rng: Rng
) -> tuple[Array, Array]:
    """Return scaled importance weights (rows, modes, draws), and their log scale (rows, 1)."""
    cells = np.repeat(np.arange(mixture.mode_count), draws)[:, None].repeat(density.rows, 1)
    ratio = mixture.compute_log_ratios(
        LogDensityEvaluator(density, position), np.tile(position, (len(cells), 1)), cells, rng
    )
    ratio = np.nan_to_num(ratio.T, nan=-np.inf, neginf=-np.inf).reshape(
        -1, mixture.mode_count, draws
    )
    log_scale = ratio.max((1, 2))[:, None]
    log_scale = np.where(np.isfinite(log_scale), log_scale, 0.0)
    return np.exp(ratio - log_scale[..., None]), log_scale


def _estimate_mode_weights(mixture: ModeMixture, density: Density, position: Array) -> ModeWeights:
    """Select the most evenly split row, and estimate its weights from independent draws.

    The selection favors rows whose `log_mass` is in error, so those estimates are not reused.
    """
    row = int(mixture.mass_fractions.max(1).argmin())
    draws = int(
        np.clip(_REPORT_BUDGET / mixture.components.center.size, _DRAWS_PER_MODE, _MAX_REPORT_DRAWS)
    )
    # A separate generator keeps the chain's draws independent of the reported statistics.
    ratio, log_scale = _draw_importance_weights(
        mixture, density, position, draws, np.random.default_rng(0)
    )
    ratio = (ratio[row] + 1e-300) * mixture.components.weight[row, :, None]
    total = ratio.mean(1).sum()
    return ModeWeights(
        row=row,
        weight=ratio.mean(1) / total,
        variance=(ratio / total).var(1, ddof=1) / draws,
        log_total=log_scale[row, 0] + np.log(total),
        draw_count=draws,
    )


def fit_mode_mixture(
    density: Density, position: Array, maxima: Maxima, rng: Rng, draws: int | None = None
) -> ModeMixture | None:
    """Fit proposals to `maxima`, and estimate each mode's mass from `draws` importance draws.

    Return None if `maxima` has no local target. `report` is computed only if `draws` is None, so a
    caller that needs only proposals passes a small `draws`.
    """
    if maxima.local_target is None:
        return None
    components, found = _fit_components(maxima, maxima.local_target), maxima.found.T
    mixture = ModeMixture(components, 0.0 * found)
    ratio, log_scale = _draw_importance_weights(
        mixture, density, position, draws or _DRAWS_PER_MODE, rng
    )
    # A cell must keep a positive proposal weight even if all its importance draws fell outside it.
    mass = ratio.mean(2) + 1e-300
    weight = (1 - _UNIFORM_FRACTION) * mass / mass.sum(1, keepdims=True)
    weight = (weight + _UNIFORM_FRACTION / found.sum(1, keepdims=True)) * found
    components.weight[:] = weight / weight.sum(1, keepdims=True)
    mixture = mixture._replace(log_mass=np.where(found, log_scale + np.log(mass), -np.inf))
    return mixture._replace(
        report=None if draws else _estimate_mode_weights(mixture, density, position)
    )


def fit_target_mixture(
    target: Target, rng: Rng, starts: Array | None = None, draws: int = _DRAWS_PER_MODE
) -> ModeMixture:
    """Return the mixture for the maxima of `target`, from `draws` importance draws per mode.

    The search begins at `starts` (count, rows * n), or at random points if that is None.
    """
    density, position = Density.from_target(target), target.corner.ravel()
    maxima = search_modes(density, position, rng, starts, add_random_starts=starts is None)
    mixture = fit_mode_mixture(density, position, maxima, rng, draws)
    assert mixture is not None
    return mixture
