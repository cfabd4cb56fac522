"""The approximations of log Z in one block, which are fitted before the pilot and along a chain."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from pymc_nnbm.compiler.backend.layout import Layout
from pymc_nnbm.compiler.normalizers.parents import Parents
from pymc_nnbm.compiler.normalizers.substitution import Approximation
from pymc_nnbm.compiler.normalizers.tabulated import InvalidLogZError, TabulatedTerm
from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.transition import Trace
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.mode_detection import ReferenceMode, catch_divergence
from pymc_nnbm.sampling.adaptation.warm_up import warm_up
from pymc_nnbm.sampling.chain import Chain

# Each round moves an anchor by about one standard deviation of a row, or adds a few nodes.
_MAX_ROUNDS = 150
# Exploratory chains start at the extremes of this many prior draws, and run this many rounds.
_PRIOR_DRAW_COUNT, _MAX_EXPLORATORY_ROUNDS = 40, 30


def _maximize_density(density: Density, position: Array) -> Array:
    """Return `position` moved to a local maximum in x and the hyperparameters."""
    evaluator, count = LogDensityEvaluator(density, position), density.dimension
    shape, bounds = (density.rows, density.n), np.outer([-np.inf, np.inf], np.ones(count))
    bounds[:, : density.size] = [np.broadcast_to(v, shape).ravel() for v in density.support.arrays]

    def compute_loss(values: Array) -> tuple[float, Array]:
        point = np.append(values, position[count:])
        loss = min(-evaluator.compute_log_density(point), 1e100)
        return loss, -evaluator.compute_gradients(point[None])[0]

    result = scipy.optimize.minimize(compute_loss, position[:count], jac=True, bounds=bounds.T)
    return np.append(result.x, position[count:])


def _run_short_chain(density: Density, position: Array, rng: Rng) -> Trace:
    schedule, points = warm_up(density, position, rng, False)
    chain = Chain(density, schedule._replace(rounds=4), points[-1], rng)
    return chain.sample_trace(4 * CONFIG.pilot_draws, 5 * CONFIG.pilot_cost)


def _list_exploratory_starts(parents: Parents, reference: ReferenceMode) -> list[Array]:
    """Return values of `parents` in both tails of each one's prior, and outside `reference`."""
    try:
        draws = parents.draw_from_prior(_PRIOR_DRAW_COUNT)
    except NotImplementedError:
        offsets = np.diag(reference.max_offset / 3)
        draws = reference.center + np.r_[offsets, -offsets]
    # Under a vague prior, log Z would not be computable at the extremes.
    draws = reference.center + (draws - reference.center).clip(
        -reference.max_offset, reference.max_offset
    )
    extremes = draws[np.unique([draws.argmin(0), draws.argmax(0)])]
    return [theta for theta in extremes if not reference.contains_any(theta)]


class LogZFitter:
    """Keeps the `approximations` accurate at the positions that a chain visits."""

    def __init__(self, approximations: list[Approximation]) -> None:
        self.approximations = approximations
        self._tables = [v for v in approximations if isinstance(v, TabulatedTerm)]

    @property
    def fits(self) -> list[Any]:
        """The immutable state of each approximation."""
        return [v.fit for v in self.approximations]

    @fits.setter
    def fits(self, fits: list[Any]) -> None:
        for approximation, fit in zip(self.approximations, fits, strict=True):
            approximation.load_fit(fit)

    def approach_posterior(self, density: Density, layout: Layout, position: Array) -> Array:
        """Fit the approximations from `position` on, and at any further modes of a table's parents.

        Return a position (count, position_size) in each mode, with that of `position` last.
        """
        rng = np.random.default_rng(0)
        for v in self.approximations:
            v.initialize_fit(v.parents.read_values(layout, position[None])[0])
        positions = [self._refine_along_chain(density, layout, position, rng)]
        if not self._tables:
            return np.array(positions)
        parents = Parents(list({v: 0 for w in self._tables for v in w.parents.variables}))
        trace, references = _run_short_chain(density, positions[0], rng), []

        def add_reference(points: Array) -> None:
            theta = parents.read_values(layout, points)
            references.append(ReferenceMode(theta.mean(0), theta.std(0)))

        def is_known(points: Array) -> bool:
            return any(v.contains_any(parents.read_values(layout, points)) for v in references)

        add_reference(trace.points)
        min_log_mass = self._estimate_log_mass(trace) - CONFIG.negligible_log_mass
        for theta in _list_exploratory_starts(parents, references[0]):
            start, fits, points = (
                parents.write_values(layout, positions[-1], theta),
                self.fits,
                None,
            )
            try:
                with catch_divergence():
                    points = self._explore_from(density, layout, start, is_known, min_log_mass, rng)
            except InvalidLogZError:
                logging.getLogger("pymc_nnbm").info("log Z is not computable near %s.", theta)
            self.fits = fits
            if points is not None:
                self.refine_fits(layout, points)
                positions.insert(0, self._refine_along_chain(density, layout, points[-1], rng))
                add_reference(points)
        return np.array(positions)

    def _refine_along_chain(
        self, density: Density, layout: Layout, position: Array, rng: Rng
    ) -> Array:
        """Alternate short runs with refinements until none is needed. Return the final position."""
        # Anchors come first, since a table would follow the chain all the way to them.
        for approximation in sorted(self.approximations, key=lambda v: not v.uses_optimizer):
            for _ in range(_MAX_ROUNDS):
                if approximation.uses_optimizer:
                    points = _maximize_density(density, position)[None]
                else:
                    points = _run_short_chain(density, position, rng).points
                position, theta = points[-1], approximation.parents.read_values(layout, points)
                if not approximation.refine_fit(theta, False):
                    break
            else:
                raise RuntimeError(
                    f"The estimate of log Z did not converge in {_MAX_ROUNDS} rounds. Give "
                    f"{approximation.parents.names} an initval nearer to the posterior, or check "
                    "that the posterior is proper."
                )
        return position

    def _estimate_log_mass(self, trace: Trace) -> float:
        """Return the rough log mass of the mode that `trace` is in, with the tables' constants."""
        spread, constants = trace.points.std(0), (v.fit.to_interpolant() for v in self._tables)
        log_volume = np.log(spread[spread > 0]).sum()
        return trace.log_density.mean() + log_volume + sum(v.constant for v in constants)

    def _explore_from(
        self,
        density: Density,
        layout: Layout,
        position: Array,
        is_known: Callable[[Array], bool],
        min_log_mass: float,
        rng: Rng,
    ) -> Array | None:
        """Follow a chain from `position` with new, coarse tables, which replace `fits`.

        Return its draws if they stay in a mode that has `min_log_mass` and is not `is_known`.
        """
        for v in self._tables:
            v.restart_coarse_fit(v.parents.read_values(layout, position[None])[0])
        if not np.isfinite(LogDensityEvaluator(density, position).compute_log_density(position)):
            return None
        for _ in range(_MAX_EXPLORATORY_ROUNDS):
            trace = _run_short_chain(density, position, rng)
            position, points = trace.points[-1], trace.points
            if is_known(points):
                break
            extended = [
                v.extend_coarse_fit(v.parents.read_values(layout, points)) for v in self._tables
            ]
            if not any(extended):
                return points if self._estimate_log_mass(trace) > min_log_mass else None
        return None

    def look_up_terms(self, layout: Layout, position: Array, tolerance: float) -> float:
        """Return the sum of the tabulated terms at `position`, each to within `tolerance`."""
        return sum(
            v.look_up_value(v.parents.read_values(layout, position[None])[0], tolerance)
            for v in self._tables
        )

    def refine_fits(self, layout: Layout, positions: Array) -> bool:
        """Refine at the draws `positions`. Return whether they are too inaccurate to keep."""
        verdicts = [
            v.refine_fit(v.parents.read_values(layout, positions), True)
            for v in self.approximations
        ]
        return any(verdicts)
