"""Exploratory chains from scattered hyperparameters, which find modes that x alone does not show.

Local optimization would not serve: where a scale can shrink onto x, the density peaks in the neck
of a funnel that holds no mass. An exploratory chain samples instead, and has found a mode if it
stays where there is mass without reaching the reference mode.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.copositivity import NotNormalizableError
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.state import COST
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.mixture import fit_mode_mixture
from pymc_nnbm.modes.search import refine_joint_modes
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.selection import Candidate, select_candidate
from pymc_nnbm.sampling.adaptation.warm_up import fit_whitened_schedule
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.hyperparameter_slice import HyperparameterSlice
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.nuts import NUTS
from pymc_nnbm.sampling.moves.tempering import Tempering


class ReferenceMode(NamedTuple):
    """The means and standard deviations of the hyperparameters in a known mode."""

    center: Array
    sd: Array

    @property
    def max_offset(self) -> Array:
        """How far from `center` an exploratory chain may start."""
        return np.maximum(100 * self.sd, np.maximum(2 * abs(self.center), 10))

    def contains_any(self, theta: Array) -> bool:
        """Return whether any of the hyperparameter values `theta` (..., count) is in this mode."""
        return bool((np.abs(theta - self.center) < CONFIG.mode_radius * self.sd).all(-1).any())

    def draw_offsets(self, offset_count: int, rng: Rng) -> Iterator[Array]:
        """Yield offsets in some hyperparameters or all, from this mode's edge to `max_offset`."""
        count, radius = len(self.center), CONFIG.mode_radius * self.sd
        for k in range(offset_count):
            is_moved = (rng.random(count) < rng.random() ** 2) | (np.arange(count) == k % count)
            distance = radius * (self.max_offset / radius) ** np.sqrt(rng.random())
            yield is_moved * distance * rng.standard_normal(count)


@contextmanager
def catch_divergence(recover: Callable[[], None] = lambda: None) -> Iterator[None]:
    """End one exploratory chain if it overflows or diverges, and let any other exception pass."""
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    except (
        FloatingPointError,
        OverflowError,
        np.linalg.LinAlgError,
        NotNormalizableError,
    ) as error:
        logging.getLogger("pymc_nnbm").info("An exploratory chain diverged: %r", error)
        recover()
    except Exception as error:
        error.add_note(
            "The search for modes evaluates the model far from its posterior. Make the log "
            "density return -inf or NaN where it is not defined."
        )
        raise


class _Explorer:
    """Runs exploratory chains with the moves of `tuned` and `local`, and adds up their `cost`."""

    def __init__(self, tuned: Tuned, local: MoveSchedule) -> None:
        self.chain, self.density, self.cost = tuned.chain, tuned.chain.density, 0.0
        self.position, theta = tuned.points[-1], self.density.get_hyperparameters(tuned.points)
        self.reference = ReferenceMode(theta.mean(0), theta.std(0) + 1e-300)
        self.x_moves = [v for v in local.steps if not isinstance(v[0], HyperparameterSlice)]
        self.create_chains()
        # The precision that the non-quadratic term adds to each coordinate is taken as constant.
        precision = 1 / (self.density.get_x(tuned.points).var(0) + 1e-300)
        self.added = np.maximum(precision - self.density.compute_diagonal(self.position), 0)
        self.min_log_mass = (
            self.evaluator.compute_log_density(self.position) - CONFIG.negligible_log_mass
        )
        self.min_log_mass += (
            self._estimate_log_volume(self.position) - 3 * len(self.position) ** 0.5
        )

    def create_chains(self) -> None:
        """Make new chains, since one whose model has raised an exception cannot be used again."""
        wide = HyperparameterSlice(self.reference.max_offset / 3)
        self.x_chain, self.theta_chain, self.joint_chain = (
            self.chain.copy_with_schedule(MoveSchedule.from_moves(*moves))
            for moves in (self.x_moves, [wide], [*self.x_moves, wide])
        )
        self.local_chain = self._create_local_chain(self.reference.sd)
        self.evaluator = LogDensityEvaluator(self.density, self.position)

    def _create_local_chain(self, widths: Array) -> Chain:
        """Return a chain whose short steps lead out of a funnel, but not across a barrier."""
        # A ladder would exchange the chain for a replica in the reference mode.
        schedule, nuts = self.chain.schedule, self.chain.schedule.find_move(NUTS)
        # Far from the mode that it was fitted to, NUTS would reach its largest depth every time.
        schedule = schedule.replace_move(NUTS, nuts and nuts._replace(max_depth=4))
        moves = [v for v in schedule.steps if not isinstance(v[0], Tempering)]
        moves += [*self.x_moves, (HyperparameterSlice(widths), 1.0)]
        if self.density.rescalings:
            moves.append((HyperparameterSlice(np.maximum(widths, 1), True), 1.0))
        return self.chain.copy_with_schedule(MoveSchedule.from_moves(*moves))

    def _estimate_log_volume(self, position: Array) -> float:
        precision = self.density.compute_diagonal(position) + self.added
        return -np.log(np.maximum(precision, 1e-300)).sum() / 2

    def _run_chain(self, chain: Chain, start: Array, count: int) -> tuple[Array, bool, bool]:
        """Return the last of `count` draws, whether it may hold mass, and whether any draw was in
        the reference mode."""
        chain.position = start
        points, counts, log_density = chain.sample_trace(count)
        theta, end = self.density.get_hyperparameters(points), points[-1]
        self.cost, self.spread = self.cost + counts[:, COST].sum(), theta.std(0)
        if self.reference.contains_any(theta):
            return end, True, True
        has_mass = log_density[-1] + self._estimate_log_volume(end) > self.min_log_mass
        return end, has_mass and is_resolved(self.evaluator, end), False

    def find_mode(self, offset: Array, keeps_x: bool) -> Array | None:
        """Run a chain from the hyperparameters plus `offset`. Return its final position, or None
        if it reaches the reference mode or has negligible mass.

        First x adapts to those hyperparameters, or if it `keeps_x` they adapt to the same x.
        """
        position = self.position.copy()
        self.density.get_hyperparameters(position)[:] += offset
        if not np.isfinite(self.evaluator.compute_log_density(position)):
            return None
        first = self.theta_chain if keeps_x else self.x_chain
        for chain, count in [(first, 3)] + 20 * [(self.joint_chain, 2)]:
            position, has_mass, has_returned = self._run_chain(chain, position, count)
            if has_mass:
                break
        for count in (2**k for k in range(1, 8)):
            if has_returned or not has_mass:
                break
            # On a plateau the steps grow with the chain's own spread, so that it gets across.
            widths = np.maximum(self.reference.sd, CONFIG.slice_span * self.spread)
            chain = self.local_chain if count < 32 else self._create_local_chain(widths)
            position, has_mass, has_returned = self._run_chain(chain, position, count)
        return position if has_mass and not has_returned else None


def is_resolved(evaluator: LogDensityEvaluator, position: Array) -> bool:
    """Return whether the log density at `position` is more than rounding error.

    Under a tiny scale huge terms cancel, and what is left could pass for a mode.
    """
    factors = 1 + np.outer([0, 1e-14, -3e-14, 1e-13], np.cos(np.arange(len(position))))
    return bool(np.ptp([evaluator.compute_log_density(position * v) for v in factors]) < 0.01)


def find_hyperparameter_modes(tuned: Tuned, local: MoveSchedule, rng: Rng) -> Array | None:
    """Return positions in each mode that was found, or None if there is only that of `tuned`.

    `local` holds the coordinate-wise moves.
    """
    explorer, found = _Explorer(tuned, local), []
    for k, offset in enumerate(explorer.reference.draw_offsets(CONFIG.exploratory_chains, rng)):
        if explorer.cost > max(CONFIG.pilot_cost, CONFIG.pilot_draws * tuned.cost):
            break
        with catch_divergence(explorer.create_chains):
            if (end := explorer.find_mode(offset, k % 3 == 1)) is not None:
                found.append(end)
    return np.array([*found, explorer.position]) if found else None


def tune_connecting_moves(tuned: Tuned, locations: Array) -> Tuned | None:
    """Return a pilot run of whitened slices if they lead from all `locations` to `tuned.points`.

    Those are then in a tail of one mode, along a ridge that the other moves could not follow.
    """
    density, theta = tuned.chain.density, tuned.chain.density.get_hyperparameters(tuned.points)
    if (schedule := fit_whitened_schedule(density, np.r_[locations, tuned.points])) is None:
        return None
    chain = tuned.chain.copy_with_schedule(schedule)
    reference = ReferenceMode(theta.mean(0), theta.std(0))
    for chain.position in locations:
        points = chain.sample_trace(CONFIG.pilot_draws // 3).points
        if not reference.contains_any(density.get_hyperparameters(points)):
            return None
    return select_candidate(density, [Candidate.from_schedule(chain, schedule)], tuned.points)


def fit_mode_proposal(
    density: Density, locations: Array, rng: Rng
) -> IndependenceMetropolis | None:
    """Return a move between the modes at `locations`, or None if no Gaussians fit them.

    A replica enters or leaves a very narrow mode too rarely for a ladder alone to weigh it.
    """
    mixture = None
    with catch_divergence():
        maxima = refine_joint_modes(density, locations)
        mixture = fit_mode_mixture(density, locations[-1], maxima, rng, CONFIG.pilot_draws)
    return mixture and IndependenceMetropolis(mixture.components, 2)
