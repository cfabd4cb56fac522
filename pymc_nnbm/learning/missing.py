"""Imputation and marginalization of missing entries, conditional on the rest of their row."""

from collections.abc import Iterator

import numpy as np

from pymc_nnbm.density.density import Density
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.learning.population import advance_chains
from pymc_nnbm.modes.mixture import fit_target_mixture
from pymc_nnbm.normalizer.estimate import estimate_log_z
from pymc_nnbm.normalizer.exact import compute_exact_moments, is_exact
from pymc_nnbm.sampling.adaptation.freezing import warn_of_poor_mixing
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.forward import IndependentSampler
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.sweep import Sweep

_MEAN_DRAW_COUNT = 400


def iterate_conditionals(
    model: Target, x: Array, unknown: Array
) -> Iterator[tuple[tuple[Array, Array], Target]]:
    """Yield the indices into `x` (rows, n) of `unknown` entries, and their conditional density.

    Each item is a batch of rows with the same number of unknown entries.
    """
    counts = unknown.sum(1)
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        for batch in np.array_split(rows, -(-len(rows) // int(np.clip(2e5 / count**2, 8, 512)))):
            columns = unknown[batch].nonzero()[1].reshape(len(batch), count)
            yield (batch[:, None], columns), model.condition_on(x[batch], unknown[batch])


def _estimate_mean(conditional: Target, rng: Rng) -> Array:
    """Return the mean (rows, n) of `conditional`: exact if possible, and otherwise by MCMC."""
    if is_exact(conditional):
        return compute_exact_moments(conditional).mean
    tuned = tune_chain(conditional, "auto", rng)
    if not tuned.mixes:
        warn_of_poor_mixing()
    return np.mean(
        [tuned.chain.sample_trace(50).points.mean(0) for _ in range(_MEAN_DRAW_COUNT // 50)], 0
    ).reshape(-1, conditional.n)


def impute_missing(model: Target, x: Array, draws: int | None, rng: Rng) -> Array:
    """Return copies (draws, rows, n) of `x` with each NaN drawn from its conditional.

    If `draws` is None, return one copy with conditional means.
    """
    imputed = np.repeat(x[None], draws or 1, 0)
    with limit_blas_threads():
        for (rows, columns), conditional in iterate_conditionals(model, x, np.isnan(x)):
            imputed[:, rows, columns] = (
                _estimate_mean(conditional, rng)
                if draws is None
                else IndependentSampler(conditional).draw_independent(draws, rng)
            )
    return imputed


def compute_log_marginals(model: Target, x: Array) -> Array:
    """Return the log unnormalized marginal density (rows,) of the non-NaN entries of `x`."""
    log_marginal = -model.compute_energy(np.nan_to_num(x))
    for (rows, _), conditional in iterate_conditionals(model, x, np.isnan(x)):
        if is_exact(conditional):
            log_marginal[rows[:, 0]] += compute_exact_moments(conditional).log_z
        else:
            log_marginal[rows[:, 0]] += [
                estimate_log_z(row, 0.02, np.random.default_rng(0)).value
                for row in conditional.iterate_rows()
            ]
    return log_marginal


def sweep_unknown_entries(model: Target, x: Array, unknown: Array, rng: Rng) -> Array:
    """Return `x` after a few sweeps over its `unknown` entries. Equal bounds fix the others."""
    pinned = Target(model.matrix, model.b, model.support.pin_coordinates(x, unknown))
    return advance_chains(pinned, MoveSchedule.from_moves(Sweep(2), rounds=2), x, rng)


def draw_imputations(
    model: Target, x: Array, unknown: Array, count: int, rounds: int, switch_modes: bool, rng: Rng
) -> Array:
    """Return `count` successive states (count, rows, n) of a chain on each row's unknown entries.

    States are `rounds` rounds apart. If `switch_modes`, each round also proposes a move between
    the row's modes by independence Metropolis.
    """
    draws = np.repeat(x[None], count, 0)
    with limit_blas_threads():
        for (rows, columns), conditional in iterate_conditionals(model, x, unknown):
            mixture = (
                fit_target_mixture(conditional, rng, draws=8)
                if switch_modes and conditional.n > 1
                else None
            )
            schedule = MoveSchedule.from_moves(
                Sweep(2), mixture and IndependenceMetropolis(mixture.components, 3), rounds=rounds
            )
            chain = Chain(Density.from_target(conditional), schedule, x[rows, columns], rng)
            draws[:, rows, columns] = chain.sample_trace(count).points.reshape(
                count, -1, conditional.n
            )
    return draws
