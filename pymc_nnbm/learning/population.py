"""Persistent particles that track the model as it changes, and estimate the averages of Eq. 9."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pymc_nnbm.density.density import Density
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_relative_weights, draw_copy_counts
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.mixture import fit_target_mixture
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.billiard import Billiard
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.ordered_sweep import OrderedSweep
from pymc_nnbm.sampling.moves.sweep import Sweep

# A constant, so that the result does not depend on the number of cores.
_MAX_CHUNKS = 8
_MAX_OVERRELAXATION_COUNT, _MAX_ROUNDS = 12, 3
# Billiard trajectories help with strong correlations. With many modes they only add cost.
_MAX_MODES_FOR_BILLIARD = 4
# The autocorrelations at which, in order: one round is enough, the move count decreases, the move
# count increases, and sweeps are replaced by billiard trajectories.
_NEGLIGIBLE_CORRELATION, _LOW_CORRELATION, _HIGH_CORRELATION, _STALL_CORRELATION = (
    0.15,
    0.3,
    0.6,
    0.85,
)


def advance_chains(model: Target, schedule: MoveSchedule, x: Array, rng: Rng) -> Array:
    """Return `x` (rows, n) after one draw of `schedule`, with each row as a separate chain."""

    def advance_chunk(rows: slice, rng: Rng) -> Array:
        density = Density.from_target(model.select_rows(rows), len(x[rows]))
        return density.get_x(Chain(density, schedule, x[rows], rng).sample_trace(1).points[0])

    chunk_size = max(-(-len(x) // _MAX_CHUNKS), 20_000 // x.shape[1])
    chunks = [slice(start, start + chunk_size) for start in range(0, len(x), chunk_size)]
    with limit_blas_threads(), ThreadPoolExecutor(min(len(chunks), os.cpu_count() or 1)) as pool:
        return np.concatenate(list(pool.map(advance_chunk, chunks, rng.spawn(len(chunks)))))


def _compute_autocorrelation(before: Array, after: Array) -> float:
    """Return the largest correlation of `before` with `after`, over columns and principal axes."""
    before, after = (v[:4000] - v[:4000].mean(0) for v in (before, after))
    axes = np.linalg.eigh(before.T @ before / np.outer(before.std(0), before.std(0)))[1]
    directions = np.hstack([np.eye(len(axes)), axes / before.std(0)[:, None]])
    # Without clipping, one outlier would dominate the correlation.
    before, after = (
        np.clip(v / v.std(0), -3, 3) for v in (before @ directions, after @ directions)
    )
    before, after = before - before.mean(0), after - after.mean(0)
    return float(((before * after).mean(0) / (before.std(0) * after.std(0))).max())


class Population:
    """Particles `x` (particles, units), with moves that adapt to their `autocorrelation`."""

    def __init__(self, x: Array, moves: str, rng: Rng) -> None:
        self.x, self.moves, self.rng = x, moves, rng
        self.autocorrelation, self._move_count, self._uses_billiard = 1.0, 1, moves == "billiard"

    def reset_particles(self, draws: Array, particle_count: int) -> None:
        """Replace the particles by `particle_count` of `draws` (chains, draws, units)."""
        self.x = np.concatenate(draws)
        self.resample_particles(np.zeros(len(self.x)), particle_count)

    def resample_particles(self, log_weight: Array, particle_count: int) -> None:
        """Resample `particle_count` particles systematically by `log_weight`, and shuffle them."""
        copies = draw_copy_counts(compute_relative_weights(log_weight)[0], particle_count, self.rng)
        self.x = self.x[self.rng.permutation(np.repeat(np.arange(len(copies)), copies))]

    def _build_schedule(self, model: Target, modes: Array) -> MoveSchedule:
        """Return the moves for the next draw from `model`, whose known modes are `modes`."""
        move_count, is_auto = self._move_count, self.moves == "auto"
        # Local moves alone cannot maintain the mode weights, so every value of `moves` also uses
        # independence Metropolis.
        mixture = fit_target_mixture(model, self.rng, modes, draws=16) if len(modes) > 1 else None
        mode_move = mixture and IndependenceMetropolis(mixture.components)
        if self.moves == "overrelaxed":
            return MoveSchedule.from_moves(OrderedSweep(), mode_move, rounds=move_count)
        if not self._uses_billiard:
            rounds = (
                1 if mode_move is None and self.autocorrelation < _NEGLIGIBLE_CORRELATION else 2
            )
            # Only Gibbs draws, not overrelaxation, decorrelate a hidden unit from its narrow peak.
            sweeps = (
                [Sweep(move_count)] if model.diagonal.all() else [Sweep(1)] * -(-move_count // 2)
            )
            return MoveSchedule.from_moves(*sweeps, mode_move, rounds=rounds)
        # The metric is the within-mode covariance, since a trajectory rarely leaves its mode.
        subsample = self.x[: 20 * model.n + 500, None]
        centers = (
            subsample.mean(0)
            if mixture is None
            else mixture.get_centers(mixture.assign_cells(subsample))
        )
        billiard = Billiard.from_deviations(subsample - centers)
        return MoveSchedule.from_moves(
            billiard, Sweep(2) if is_auto else None, mode_move, rounds=move_count
        )

    def move_particles(self, model: Target, modes: Array) -> None:
        """Move every particle under `model`, and adapt the next moves to the autocorrelation."""
        before = self.x
        self.x = advance_chains(model, self._build_schedule(model, modes), before, self.rng)
        self.autocorrelation = _compute_autocorrelation(before, self.x)
        if self.moves == "auto":
            is_stalled = (
                self._move_count >= _MAX_OVERRELAXATION_COUNT
                and self.autocorrelation > _STALL_CORRELATION
            )
            uses_billiard = (self._uses_billiard or is_stalled) and len(
                modes
            ) <= _MAX_MODES_FOR_BILLIARD
            if uses_billiard != self._uses_billiard:
                self._uses_billiard, self._move_count = uses_billiard, 1
                return
        if self.autocorrelation < _LOW_CORRELATION:
            self._move_count = max(self._move_count * 2 // 3, 1)
        elif self.autocorrelation > _HIGH_CORRELATION:
            max_count = (
                _MAX_OVERRELAXATION_COUNT
                if self.moves == "auto" and not self._uses_billiard
                else _MAX_ROUNDS
            )
            self._move_count = min(2 * self._move_count, max_count)
