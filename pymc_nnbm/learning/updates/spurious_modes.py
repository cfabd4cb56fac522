"""The search for probability mass that a step would create far from the data.

Particles cover only the regions that already have mass, so a step can create a distant mode or a
recession direction undetected. A small change in A removes either, because the energy changes with
the square of the distance.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.copositivity import NotNormalizableError, find_recession_directions
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.linalg import add_diagonal
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments
from pymc_nnbm.learning.clamped import ClampedData
from pymc_nnbm.learning.updates.cutting_planes import CuttingPlanes
from pymc_nnbm.modes.optimization import (
    choose_start_count,
    draw_random_starts,
    find_local_maxima,
    select_distinct_points,
)

# A distant mode may contribute this fraction of the variance, and exceed it by this log factor.
_MAX_VARIANCE_FRACTION, _MAX_LOG_EXCESS = 0.15, 1.0
# A mode is distant if it lies outside a column's range by this fraction of that range.
_RANGE_PADDING = 0.25
# Modes with a lower log probability are omitted from the independence Metropolis proposal.
_MIN_LOG_MASS = -14
# Each search evaluates twice this many modes, and passes this many to that proposal.
_MAX_MODES = 48
# A search starts from earlier modes, scattered points, this many particles, and their multiples.
_PARTICLE_STARTS, _START_MULTIPLIER = 32, 4
_MAX_RAYS, _MAX_PLANES = 1000, 400
# A plane at a mode becomes stale as the model changes, so each step lowers its bound by this.
_BOUND_DECAY = 3.0
# A mode's curvature is floored at the data covariance's smallest eigenvalue, clipped to this range.
_MIN_CURVATURE_RANGE = 1e-6, 0.03


class ModeSearchResult(NamedTuple):
    """A search's new cutting `planes`, its decision on the model, and the model's main `modes`."""

    planes: CuttingPlanes
    is_acceptable: bool
    modes: Array


def _estimate_log_masses(model: Target, mean: Array, min_curvature: float) -> Array:
    """Return the unnormalized log mass (modes,) of each mode, from its `mean` (modes, units).

    This is the mean-field bound plus the linear-response correction for correlations.
    """
    a = model.diagonal
    h = model.b - model.multiply_vectors(mean) + a * mean
    # Centering on the mean avoids cancellation at distant modes.
    log_z, _, variance = compute_elementwise_moments(
        a, h - a * mean, model.support.lower - mean, model.support.upper - mean
    )
    sd = np.sqrt(variance)
    response = add_diagonal(model.A, 1 / variance - a) * sd[:, None] * sd[:, :, None]
    # At the bifurcation that creates a mode, an eigenvalue vanishes although the mass is finite.
    curvature = np.maximum(np.linalg.eigvalsh(response), min_curvature)
    return log_z.sum(1) - model.compute_energy(mean) - np.log(curvature).sum(1) / 2


class SpuriousModeSearch:
    """Searches each candidate model, starting from the modes of earlier models.

    `planes` constrain the next step, and `latest` is the result for the current model.
    """

    def __init__(self, data: ClampedData, rng: Rng) -> None:
        self.data, self.rng, table = data, rng, data.table
        low, high = np.nanmin(table.z, 0), np.nanmax(table.z, 0)
        self._range = low - _RANGE_PADDING * (high - low), high + _RANGE_PADDING * (high - low)
        self._max_squared_norm = np.nansum(table.z**2, axis=1).max()
        self._min_curvature = np.clip(np.linalg.eigvalsh(data.covariance)[0], *_MIN_CURVATURE_RANGE)
        self._margin = np.pad(table.margin, (0, table.hidden_count))
        self._known_modes = np.zeros((1, len(self._margin)))
        # Unbounded axes are the most common recession directions, so they are always constrained.
        axes = np.eye(table.n, len(self._margin))[np.isinf(table.upper - table.lower)]
        self.planes = self._axis_planes = self._constrain_directions(axes).planes
        self.latest = self._constrain_directions(axes[:0])

    def _constrain_directions(self, directions: Array) -> ModeSearchResult:
        """Return a plane for each of the recession `directions`. Any direction rejects a model."""
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        min_energy = np.vecdot(directions @ self._margin, directions)
        planes = CuttingPlanes(np.pad(directions, ((0, 0), (0, 1))), min_energy)
        return ModeSearchResult(planes, not len(directions), directions[:0])

    def _find_modes(self, model: Target, particles: Array) -> Array:
        """Return the mean-field means (modes, units) of the distinct modes found in `model`."""
        scattered = draw_random_starts(model, choose_start_count(model) // 3 + 8, self.rng)[0]
        subsample = particles[self.rng.integers(len(particles), size=_PARTICLE_STARTS)]
        starts = np.concatenate(
            [self._known_modes, subsample, _START_MULTIPLIER * subsample, scattered]
        )
        maxima = find_local_maxima(
            model, model.support.project_point(starts)[None], 2 * _MAX_MODES
        )[0]
        # A mode's mean can be far from its maximum, especially in a corner of a box.
        return select_distinct_points(
            model, model.run_mean_field(maxima, 8)[0], 2 * _MAX_MODES, 0.5
        )[0][0]

    def _constrain_modes(
        self, modes: Array, model: Target, log_z: float, previous: tuple[Target, float]
    ) -> ModeSearchResult:
        """Return a plane for each distant mode, at the energy that gives it its maximum mass."""
        log_mass = _estimate_log_masses(model, modes, self._min_curvature) - log_z
        modes, log_mass = modes[np.argsort(-log_mass)], -np.sort(-log_mass)
        self._known_modes = np.concatenate([modes, self._known_modes])[: 3 * _MAX_MODES]
        n = self.data.table.n
        z, (low, high) = modes[:, :n], self._range
        squared_norm = np.vecdot(z, z)
        distant = ((z < low) | (z > high)).any(1) | (squared_norm > self._max_squared_norm)
        log_density = -model.compute_energy(modes[distant]) - log_z
        previous_log_mass = (
            log_mass[distant]
            - log_density
            - previous[0].compute_energy(modes[distant])
            - previous[1]
        )
        # Once a mode has particles the likelihood controls its mass, so it may keep growing slowly.
        max_log_mass = np.log(_MAX_VARIANCE_FRACTION * n / np.maximum(squared_norm[distant], n))
        excess = log_mass[distant] - np.maximum(max_log_mass, np.minimum(previous_log_mass + 1, -1))
        points = np.pad(modes[distant], ((0, 0), (0, 1)), constant_values=1)
        main_modes = modes[log_mass > min(log_mass.max(), 0) + _MIN_LOG_MASS][:_MAX_MODES]
        return ModeSearchResult(
            CuttingPlanes(points, excess - log_density),
            (excess <= _MAX_LOG_EXCESS).all(),
            main_modes,
        )

    def search_model(
        self, model: Target, log_z: float, particles: Array, previous: tuple[Target, float]
    ) -> ModeSearchResult:
        """Search the candidate `model`, with its `log_z`, for recession directions and modes.

        `previous` is the model and log Z before the step. `particles` supply starting points.
        """
        reduced_A, box = model.A[0] - self._margin, (model.support.lower[0], model.support.upper[0])
        if self.data.is_degenerate or is_definite(reduced_A):
            curvature, axes = np.linalg.eigh(reduced_A + self._margin / 2)
            return self._constrain_directions(axes.T[curvature < 0])
        rays = [
            ray
            for ray, _ in islice(find_recession_directions(reduced_A, model.b[0], *box), _MAX_RAYS)
        ]
        if rays:
            return self._constrain_directions(_deduplicate_directions(np.array(rays)))
        try:
            return self._constrain_modes(self._find_modes(model, particles), model, log_z, previous)
        except NotNormalizableError as error:
            return self._constrain_directions(error.direction[None])

    def accept_result(self, result: ModeSearchResult, slack: Array) -> None:
        """Store the accepted model's `result`, and keep the planes with the smallest `slack`."""
        axis_count = len(self._axis_planes.min_energy)
        kept = axis_count + np.argsort(slack[axis_count:])[:_MAX_PLANES]
        points = self.planes.points[kept]
        decayed = CuttingPlanes(points, self.planes.min_energy[kept] - _BOUND_DECAY * points[:, -1])
        self.planes, self.latest = (
            self._axis_planes.concatenate_planes(decayed).concatenate_planes(result.planes),
            result,
        )


def _deduplicate_directions(directions: Array) -> Array:
    """Return up to `_MAX_MODES` unit `directions`, omitting any nearly parallel to an earlier."""
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    is_duplicate = np.triu(np.abs(directions @ directions.T) > 0.999, 1).any(0)
    return directions[~is_duplicate][:_MAX_MODES]
