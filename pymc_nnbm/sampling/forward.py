"""Independent draws: exact if that is affordable, and otherwise from heavily thinned chains."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_nnbm.approximations.tilting import (
    TiltedProposal,
    build_tilted_proposal,
    compute_proposal_inputs,
)
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_log_mean
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.sweep import Sweep

_MIN_ACCEPTANCE = 0.01
_MAX_BATCH_ROWS = 512
# The autocorrelation after thinning, and the round trips of the pilot run. A long pilot run also
# measures the slow transitions out of rare modes.
_MAX_AUTOCORRELATION, _PILOT_ROUND_TRIPS = 0.005, 30
# Every call starts at the same position, so it discards this many draws.
_BURN_IN_DRAWS = 3


def _draw_uniforms(rng: Rng, shape: tuple[int, ...]) -> Array:
    """Return uniform draws of `shape`, bounded away from 0 so that their quantiles are finite."""
    return np.maximum(rng.random(shape), 1e-17)


def arrange_draws(draws: Array, batch: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Return `draws` (count, rows, n) as (count * rows, n), in the C order of `shape`.

    `batch` is the shape of the rows, and broadcasts to `shape`.
    """
    row_index = np.broadcast_to(np.arange(draws.shape[1]).reshape(batch), shape).ravel()
    out = np.empty((len(row_index), draws.shape[2]))
    out[np.argsort(row_index, kind="stable")] = draws.swapaxes(0, 1).reshape(out.shape)
    return out


class _Tuning(NamedTuple):
    """A tuned chain whose x is relative to `origin`, and the `cost` of one unthinned draw.

    `thinning` is the interval between independent draws, or None if the chain does not mix.
    """

    density: Density
    schedule: MoveSchedule
    start: Array
    origin: Array
    cost: float
    thinning: int | None


class IndependentSampler:
    """Draws from `target`. Its cached setup uses a fixed seed, so they depend only on `rng`."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @cached_property
    def _rejection_proposal(self) -> tuple[TiltedProposal, float] | None:
        """The proposal for rejection sampling and its acceptance rate, or None if unusable."""
        target = self.target
        if target.rows > 1 or target.is_sparse or not target.matrix.is_well_conditioned:
            return None
        if target.support.inequalities is not None:
            return None
        initial_point, order = target.corner[0], np.arange(target.n)
        if target.n > 5:
            initial_point, _, order = compute_proposal_inputs(target)
        proposal = build_tilted_proposal(target, order, np.zeros(target.n), initial_point)
        log_acceptance = proposal.transform(
            _draw_uniforms(np.random.default_rng(0), (target.n, 128))
        )
        log_acceptance -= proposal.center_log_weight
        rate = math.exp(compute_log_mean(log_acceptance))
        is_usable = proposal.converged and rate > _MIN_ACCEPTANCE and log_acceptance.max() < 1e-4
        return (proposal, rate) if is_usable else None

    @cached_property
    def _tuning(self) -> _Tuning:
        centered, origin, _ = self.target.shift_to_corner()
        tuned = tune_chain(centered, "auto", np.random.default_rng(0), min_trips=_PILOT_ROUND_TRIPS)
        chain = tuned.chain
        thinning = math.ceil(
            math.log(_MAX_AUTOCORRELATION) / math.log(max(tuned.correlation, 0.25))
        )
        return _Tuning(
            density=chain.density,
            schedule=chain.schedule,
            start=chain.position,
            origin=origin,
            cost=tuned.cost,
            thinning=thinning if tuned.mixes else None,
        )

    @property
    def is_independent(self) -> bool:
        """Whether independent draws are available. If not, `draw_independent` raises."""
        if self.target.is_diagonal or self._rejection_proposal is not None:
            return True
        return self._tuning.thinning is not None

    @cached_property
    def _batch_samplers(self) -> list["IndependentSampler"]:
        """One sampler per batch of rows, which bounds the memory of the pilot runs."""
        starts = range(0, self.target.rows, _MAX_BATCH_ROWS)
        return [
            IndependentSampler(self.target.select_rows(slice(i, i + _MAX_BATCH_ROWS)))
            for i in starts
        ]

    def _draw_by_rejection(
        self, proposal: TiltedProposal, rate: float, count: int, rng: Rng
    ) -> Array:
        """Return `count` exact draws (count, 1, n). `rate` is the acceptance rate of `proposal`."""
        target, out = self.target, np.empty((count, self.target.n))
        accepted_count = 0
        while accepted_count < count:
            size = int(min(1.2 * (count - accepted_count) / rate + 2, 1 + 1e6 / target.n))
            points = _draw_uniforms(rng, (target.n, size))
            is_accepted = proposal.center_log_weight - proposal.transform(
                points
            ) < rng.standard_exponential(size)
            accepted = points.T[is_accepted][: count - accepted_count] + proposal.center
            out[accepted_count : accepted_count + len(accepted), proposal.order] = accepted
            accepted_count += len(accepted)
        return np.clip(out, target.support.lower, target.support.upper)[:, None]

    def draw_independent(self, count: int, rng: Rng) -> Array:
        """Return independent draws (count, rows, n). Raise `RuntimeError` if chains do not mix."""
        target = self.target
        if target.is_diagonal:
            density, schedule = Density.from_target(target), MoveSchedule.from_moves(Sweep())
            return density.get_x(
                Chain(density, schedule, target.corner, rng).sample_trace(count).points
            )
        if target.rows > _MAX_BATCH_ROWS:
            return np.concatenate(
                [sampler.draw_independent(count, rng) for sampler in self._batch_samplers], axis=1
            )
        with limit_blas_threads():
            if self._rejection_proposal is not None:
                return self._draw_by_rejection(*self._rejection_proposal, count, rng)
            if self._tuning.thinning is None:
                raise RuntimeError(
                    "Independent draws are not available: chains on this density do not mix within "
                    "the cost limit. Call pymc_nnbm.sample with a larger `draws`, and check the "
                    "result with `diagnose`."
                )
            return self._run_chain(count, self._tuning.thinning, rng)

    def draw_correlated(self, max_count: int, max_cost: float, rng: Rng) -> Array:
        """Return unthinned draws (count, rows, n) within `max_count` and `max_cost`, 2 or more."""
        with limit_blas_threads():
            return self._run_chain(int(np.clip(max_cost / self._tuning.cost, 2, max_count)), 1, rng)

    def _run_chain(self, count: int, thinning: int, rng: Rng) -> Array:
        density, schedule, start, origin, *_ = self._tuning
        schedule = schedule._replace(rounds=schedule.rounds * thinning)
        points = Chain(density, schedule, start, rng).sample_trace(count + _BURN_IN_DRAWS).points
        return self.target.support.project_point(density.get_x(points[_BURN_IN_DRAWS:]) + origin)
