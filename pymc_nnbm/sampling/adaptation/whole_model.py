"""The candidates for a density with one mode that has hyperparameters or a non-quadratic term."""

import logging
import math
from functools import cached_property

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density, estimate_product_cost
from pymc_nnbm.kernels.mcmc.state import COST
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.mass_matrix import warm_up_nuts
from pymc_nnbm.sampling.adaptation.metric import fit_gaussian
from pymc_nnbm.sampling.adaptation.mixing import estimate_max_correlation
from pymc_nnbm.sampling.adaptation.selection import Candidate
from pymc_nnbm.sampling.adaptation.warm_up import (
    fit_coordinate_slice,
    fit_whitened_schedule,
    list_hyperparameter_moves,
    refit_surrogate,
)
from pymc_nnbm.sampling.chain import Chain, MoveSchedule, get_acceptance_rates
from pymc_nnbm.sampling.moves.hyperparameter_slice import HyperparameterSlice
from pymc_nnbm.sampling.moves.nuts import NUTS
from pymc_nnbm.sampling.moves.split_hmc import SplitHMC
from pymc_nnbm.sampling.moves.surrogate_sweep import SurrogateSweep
from pymc_nnbm.sampling.moves.sweep import OVERRELAXATION_COST, Sweep
from pymc_nnbm.sampling.moves.trajectories import estimate_trajectory_cost


def _set_overrelaxation(schedule: MoveSchedule, count: int) -> MoveSchedule:
    """Return `schedule` with `count` overrelaxed passes in each of its sweeps."""
    for kind in Sweep, SurrogateSweep:
        move = schedule.find_move(kind)
        schedule = schedule.replace_move(kind, move and move._replace(overrelaxation_count=count))
    return schedule


class ModelCandidates:
    """The candidates for `density`, whose coordinate-wise moves `local` burned in to `position`.

    Each `build_` method takes draws (count, len(position)), and returns a chain or None.
    """

    def __init__(self, density: Density, local: MoveSchedule, position: Array, rng: Rng) -> None:
        self.density, self.local, self.position, self.rng = density, local, position, rng
        self.nuts: NUTS | None = None
        self.gradient_cost = LogDensityEvaluator(density, position).measure_cost(True)
        trajectory_cost = density.rows * estimate_trajectory_cost(density.width)
        self.step_cost = self.gradient_cost + 3 * trajectory_cost

    @cached_property
    def move_costs(self) -> list[float]:
        """The cost of one call of each local move."""
        chains = (
            Chain(self.density, MoveSchedule.from_moves(v), self.position, self.rng)
            for v, _ in self.local.steps
        )
        return [chain.sample_trace(4).counts[:, COST].mean() for chain in chains]

    def list_candidates(self, has_pole: bool) -> list[Candidate]:
        """Return the candidates that apply. Only slices serve if a bound `has_pole`."""
        density, width, length = self.density, self.density.width, len(self.position)
        inequalities = density.support.inequality_count
        if has_pole:
            return [Candidate(lambda points: self._start_chain(self.local, points))]
        if density.factors:
            return [Candidate(self.build_alternation)]
        if density.simplices:
            return [Candidate(self.build_sweeps)]
        sweep_cost = np.dot(self.move_costs, [rate for _, rate in self.local.steps])
        # Among many inequalities, sweeps can have a slow component that a pilot run misses. Among
        # many rows, some surrogate is likely to fit a tail badly.
        discount = CONFIG.surrogate_discount / (1 + math.log10(density.rows) / 2)
        discount = (discount if density.nonquadratic else 1) / max(inequalities, 1)
        candidates = [Candidate(self.build_sweeps, sweep_cost, discount)]
        nuts_cost = 8 * length**0.25 * (self.gradient_cost + 10 * length + 300)
        if not inequalities and (density.rows == 1 or density.is_smooth):
            candidates += [Candidate(self.build_nuts, nuts_cost, is_fitted=True)]
        is_narrow = width <= CONFIG.max_dense_width or inequalities
        if is_narrow and density.rows * width**2 <= CONFIG.max_dense_entries:
            # Fitting a Gaussian takes dozens of factorizations.
            cost = 3 * self.step_cost + density.rows * width**3 / 100
            candidates += [Candidate(self.build_split_hmc, cost, CONFIG.gaussian_discount, True)]
        if fit_whitened_schedule(density, self.position[None]):
            # It sticks where A is too ill-conditioned to factorize, as in the neck of a funnel.
            cost = sweep_cost + 10 * density.hyperparameter_count * (
                self.gradient_cost + density.n**3
            )
            candidates += [
                Candidate(self.build_whitened_slices, cost, CONFIG.gaussian_discount, True)
            ]
        if density.nonquadratic:
            cost = 8 * density.n * self.gradient_cost * (1 if density.rows > 1 else 10)
            candidates += [Candidate(self.build_slices, sweep_cost + cost)]
        return candidates

    def _start_chain(self, schedule: MoveSchedule, points: Array) -> Chain:
        return Chain(self.density, schedule, points[-1], self.rng)

    def _refit_local(self, points: Array) -> MoveSchedule:
        return refit_surrogate(self.density, self.local, points[-1], self.rng)

    def build_alternation(self, points: Array) -> Chain:
        """A pilot run does not judge the products of factors, so a draw has three rounds."""
        schedule = _set_overrelaxation(self._refit_local(points), math.isqrt(self.density.n))
        return self._start_chain(schedule._replace(rounds=3), points)

    def build_sweeps(self, points: Array) -> Chain:
        """Overrelaxation pays for about the square root of the passes that Gibbs sampling needs."""
        density, schedule = self.density, _set_overrelaxation(self._refit_local(points), 0)
        points = self._start_chain(schedule, points).sample_trace(CONFIG.pilot_draws).points
        correlation = estimate_max_correlation(points[:, : density.size])
        count = ((1 + correlation) / (1 - correlation)) ** 0.5 / 1.4
        if (term := density.nonquadratic) is not None:
            # A few passes that cost less than the Metropolis test after them are as good as free.
            one_pass = density.estimate_pass_cost(OVERRELAXATION_COST) + 2 * estimate_product_cost(
                term.runs
            )
            count = max(count, min(term.function.cost / one_pass, 5))
        # A slow hyperparameter may be in a funnel.
        rate = estimate_max_correlation(points[:, density.size - 1 : density.dimension]) ** 2
        moves = [v for v in schedule.steps if not isinstance(v[0], HyperparameterSlice)]
        moves += list_hyperparameter_moves(density, points, rate)
        return self._start_chain(
            _set_overrelaxation(MoveSchedule.from_moves(*moves), round(count)), points
        )

    def build_slices(self, points: Array) -> Chain:
        slices = fit_coordinate_slice(self.density, points)
        return self._start_chain(MoveSchedule.from_moves(slices, *self.local.steps), points)

    def build_whitened_slices(self, points: Array) -> Chain | None:
        schedule = fit_whitened_schedule(self.density, points)
        return schedule and self._start_chain(schedule, points)

    def _build_backups(self, cost: float) -> MoveSchedule:
        """Return the local moves at rates that suit backups for a trajectory with this `cost`."""
        # The next trajectory has to evaluate its first gradient again.
        rates = cost / np.add(self.move_costs, self.gradient_cost)
        steps = [
            (move, min(max(rate * ratio, 0.5) * CONFIG.backup_fraction, 1.0))
            for (move, rate), ratio in zip(self.local.steps, rates, strict=True)
        ]
        return MoveSchedule.from_moves(*steps)

    def build_nuts(self, points: Array) -> Chain:
        backups = self._build_backups(10 * self.gradient_cost)
        # Draws that have not mixed understate the scales, so all windows are run again.
        has_mixed = (
            self.nuts
            and estimate_max_correlation(points[:, : self.density.dimension])
            < CONFIG.max_correlation
        )
        earlier = self.nuts if has_mixed else None
        self.nuts, trace = warm_up_nuts(self.density, points, backups, self.rng, earlier)
        backups = self._build_backups(trace.counts[:, COST].mean())
        schedule = MoveSchedule.from_moves(self.nuts, *backups.steps)
        return self._start_chain(schedule, trace.points)

    def build_split_hmc(self, points: Array) -> Chain | None:
        density, steps = self.density, 2
        try:
            gaussian = fit_gaussian(density, points)
        except np.linalg.LinAlgError as error:
            logging.getLogger("pymc_nnbm").debug("No Gaussian fits the draws: %r", error)
            return None
        # A Gaussian that needs more steps fits badly, and the chain would stick in the tails.
        while steps <= (64 if density.support.inequalities else 12):
            # A little more than a quarter period makes up for rejections.
            move = SplitHMC(gaussian, steps, 1.2)
            chain = self._start_chain(MoveSchedule.from_moves(move), points)
            points = chain.sample_trace(CONFIG.pilot_draws // 2, 50 * CONFIG.pilot_cost).points
            if (excess := (1 - get_acceptance_rates(chain.program)[0, 0]) / 0.22) < 1:
                break
            # The rejection rate falls with the square of the step size.
            steps = math.ceil(steps * max(excess**0.5, 1.2))
        else:
            return None
        cost = steps * self.step_cost
        others = list(self._build_backups(cost + CONFIG.recording_cost / 2).steps)
        if density.rows > 1:
            others[1:] = list_hyperparameter_moves(density, points)
        return self._start_chain(MoveSchedule.from_moves(move, *others), points)
