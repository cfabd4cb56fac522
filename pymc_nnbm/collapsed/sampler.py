"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein 2010).

A smooth x almost determines the hyperparameters theta of its prior, so alternating updates of the
two mix very slowly. If the log density is quadratic in x, integrating x out gives

    p(theta) = exp(the terms without x) Z(A(theta), b(theta)).

Importance sampling gives an unbiased estimate of Z, and x is resampled from its weighted draws. A
chain that keeps each estimate until it accepts another has the exact posterior as its stationary
distribution, whatever the variance of the estimates.
"""

import math
import warnings
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import numpy as np

from pymc_nnbm.collapsed.marginal import UNRESOLVED_MESSAGE, Estimate, Integrator
from pymc_nnbm.collapsed.proposal import Proposal
from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.support import Support
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.normalizer.table import MAX_TABLE_ERROR
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.mode_detection import (
    ReferenceMode,
    catch_divergence,
    is_resolved,
)
from pymc_nnbm.sampling.stats import STATS, Columns, build_unknown_mode_stats, compute_mode_stats

# The number of draws in the pilot run, and those at which it fits the integrator.
_PILOT_DRAW_COUNT, _REFIT_DRAWS = 250, (0, 25, 100)
# Exploratory chains need log Z only to this standard error.
_EXPLORATORY_ERROR = 1.0
# The number of exploratory chains that search for other modes, and of passes over theta in each.
_EXPLORATORY_CHAIN_COUNT, _EXPLORATORY_PASSES = 24, 20
# Two modes are merged unless the log density falls by this much between them.
_MIN_BARRIER = 2.0

LookUp = Callable[[Array, float], float]


class Phase(Enum):
    EXPLORATION, WARM_UP, SAMPLING = range(3)


class Snapshot(NamedTuple):
    """A sampler's complete state, except for its random generator."""

    position: Array
    estimate: Estimate | None
    proposal: Proposal
    integrator: Integrator


class CollapsedSampler:
    """Implements the interface of `Sampler` for a density whose quadratic terms are concave in x.

    The density must have no conditioning variables, since a change would invalidate the estimate.
    `look_up(position, tolerance)` returns the log Z terms that the density omits.
    """

    def __init__(self, density: Density, snapshot: Snapshot, look_up: LookUp) -> None:
        assert not density.has_external_updates
        self._density, self._look_up, self.snapshot = density, look_up, snapshot

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.position, self._estimate, self._proposal, self._integrator)

    @snapshot.setter
    def snapshot(self, saved: Snapshot) -> None:
        self.position, self._estimate, self._proposal, self._integrator = saved

    def _estimate_marginal(self, theta: Array, tolerance: float, rng: Rng) -> Estimate | None:
        """Return the estimate at `theta`, with log Z within `tolerance`, or None if it is zero."""
        if (estimate := self._integrator.estimate_marginal(self._density, theta, rng)) is None:
            return None
        offset = self._look_up(np.append(estimate.x[0], theta), tolerance)
        if np.isnan(offset):
            raise FloatingPointError(UNRESOLVED_MESSAGE)
        log_p, log_density = estimate.log_p + offset, estimate.log_density + offset
        return estimate._replace(log_p=log_p, log_density=log_density) if offset > -np.inf else None

    def _get_current_estimate(self, rng: Rng) -> Estimate:
        """Return the estimate at `position`, which is recomputed only if its theta has changed."""
        theta, cached = self.position[self._density.size :], self._estimate
        if cached is not None and np.array_equal(cached.theta, theta):
            return cached
        if (estimate := self._estimate_marginal(theta, MAX_TABLE_ERROR, rng)) is None:
            raise ValueError(
                f"The log density is not finite at the initial hyperparameters {theta} (on the "
                "unconstrained scale). Call model.debug() to find the term."
            )
        return estimate

    def _evaluate_candidate(self, theta: Array, phase: Phase, rng: Rng) -> Estimate | None:
        """Return the estimate at `theta`, or None if its density is zero or not computable.

        The second case warns once the `phase` is sampling.
        """
        tolerance = _EXPLORATORY_ERROR if phase is Phase.EXPLORATION else MAX_TABLE_ERROR
        try:
            return self._estimate_marginal(theta, tolerance, rng)
        except FloatingPointError:
            if phase is Phase.SAMPLING:
                warnings.warn(UNRESOLVED_MESSAGE, RuntimeWarning, stacklevel=1)
            return None

    def _run_rounds(
        self, current: Estimate, proposal: Proposal, phase: Phase, rng: Rng
    ) -> tuple[Estimate, Proposal]:
        """Run the rounds of one draw. Return the estimate, and `proposal`, adapted in warm-up."""
        visited, rates, warming_up = [], [], phase is not Phase.SAMPLING
        for round_index in range(proposal.rounds):
            theta, log_hastings_ratio = proposal.draw_candidate(
                current.theta, round_index, warming_up, rng
            )
            rate = 0.0
            if (candidate := self._evaluate_candidate(theta, phase, rng)) is not None:
                rate = math.exp(min(candidate.log_p - current.log_p + log_hastings_ratio, 0))
                current = candidate if rng.random() < rate else current
            visited.append(current.theta)
            rates.append(rate)
        return current, proposal.adapt_to_draw(visited, rates) if warming_up else proposal

    def _has_barrier(self, start: Array, end: Array, level: float, rng: Rng) -> bool:
        """Return whether log p falls below `level` on a grid between `start` and `end`."""
        estimates = (
            self._evaluate_candidate(v, Phase.EXPLORATION, rng)
            for v in np.linspace(start, end, 7)[1:-1]
        )
        return any(v is None or v.log_p < level for v in estimates)

    def _run_exploratory_chain(
        self, offset: Array, reference_modes: list[ReferenceMode], reference_log_p: float, rng: Rng
    ) -> Array | None:
        """Run a chain from `offset` relative to the first reference mode. Return its final theta.

        Return None if it reaches one of `reference_modes`, is not separated from them by barriers,
        is not resolved in float64, or has negligible mass relative to `reference_log_p`.
        """
        if (
            current := self._evaluate_candidate(
                reference_modes[0].center + offset, Phase.EXPLORATION, rng
            )
        ) is None:
            return None
        walk = Proposal.from_size(len(offset))._replace(
            steps=np.abs(offset) / 4 + reference_modes[0].sd
        )
        for _ in range(_EXPLORATORY_PASSES):
            current, walk = self._run_rounds(current, walk, Phase.EXPLORATION, rng)
            if any(mode.contains_any(current.theta) for mode in reference_modes):
                return None
        position = np.append(current.x[0], current.theta)
        if not is_resolved(LogDensityEvaluator(self._density, position), position):
            return None
        barriers = (
            self._has_barrier(
                current.theta, v.center, min(current.log_p, reference_log_p) - _MIN_BARRIER, rng
            )
            for v in reference_modes
        )
        return (
            current.theta
            if current.log_p > reference_log_p - CONFIG.negligible_log_mass and all(barriers)
            else None
        )

    def _find_other_modes(self, current: Estimate, fitted: Proposal, rng: Rng) -> list[Array]:
        """Return the centers of the other modes that exploratory chains find around `fitted`."""
        assert fitted.center is not None and fitted.cholesky_factor is not None
        reference_modes = [
            ReferenceMode(fitted.center, np.linalg.norm(fitted.cholesky_factor, axis=1))
        ]
        for offset in reference_modes[0].draw_offsets(_EXPLORATORY_CHAIN_COUNT, rng):
            with catch_divergence():
                if (
                    end := self._run_exploratory_chain(offset, reference_modes, current.log_p, rng)
                ) is not None:
                    reference_modes.append(reference_modes[0]._replace(center=end))
        return [mode.center for mode in reference_modes[1:]]

    def draw_batch(
        self, warming_up: bool, ahead: bool, support: Support, rng: Rng
    ) -> tuple[Array, Columns]:
        """Make one draw from `position`. Return it as (1, len(position)), with its statistics."""
        current, phase = (
            self._get_current_estimate(rng),
            Phase.WARM_UP if warming_up else Phase.SAMPLING,
        )
        current, proposal = self._run_rounds(current, self._proposal, phase, rng)
        if self._proposal.cholesky_factor is None and proposal.cholesky_factor is not None:
            proposal = proposal.add_modes(self._find_other_modes(current, proposal, rng))
        self._proposal = proposal
        draw_index = rng.integers(len(current.x))
        self._estimate, self.position = current, np.append(current.x[draw_index], current.theta)
        stats: Columns = {name: np.zeros(1, dtype) for name, dtype in STATS.items()}
        stats["slice_energy"] = -current.log_density[[draw_index]]
        has_modes = len(proposal.shifts) > 1
        return self.position[None], stats | (
            build_unknown_mode_stats(1)
            if has_modes
            else compute_mode_stats(None, self.position[None])
        )


def run_collapsed_pilot(density: Density, position: Array, look_up: LookUp) -> Snapshot:
    """Return the state after a warm-up from `position` and a fixed seed, which all chains share."""
    rng, proposal = np.random.default_rng(0), Proposal.from_size(density.hyperparameter_count)
    sampler = CollapsedSampler(
        density, Snapshot(position, None, proposal, Integrator(None, [])), look_up
    )
    for index in range(_PILOT_DRAW_COUNT):
        if index in _REFIT_DRAWS:
            integrator = Integrator.from_position(density, sampler.position, rng)
            sampler.snapshot = sampler.snapshot._replace(estimate=None, integrator=integrator)
        sampler.draw_batch(True, False, density.support, rng)
    return sampler.snapshot._replace(estimate=None)
