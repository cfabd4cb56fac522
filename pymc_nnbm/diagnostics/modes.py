"""Checks that the draws reach every mode, and in the right proportions."""

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.target import Target
from pymc_nnbm.diagnostics.report import describe_row
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.stats import Columns, compute_mode_stats

# The length of the independent tempered run that is compared with the draws, given A and b.
_REFERENCE_DRAWS = 1000
# A mode's frequency contradicts its weight if they differ by this many combined standard errors,
# and by this fraction of the mass, which is also the maximum mass of unvisited modes.
_MAX_MODE_Z_SCORE, _NEGLIGIBLE_MASS = 5, 0.03
_REMEDY = 'Sample with ReflectiveSlice or pymc_nnbm.sample and moves="auto", or take more draws.'


def find_mode_problems(fractions: pd.DataFrame, crossings: Array) -> list[str]:
    """Return messages for unvisited modes, and for a chain with too few `crossings`."""
    expected, observed = fractions["expected"], fractions.drop(columns="expected")
    problems = []
    if expected.sum() < 1 - _NEGLIGIBLE_MASS:
        problems.append(
            f"No chain visited modes that hold about {1 - expected.sum():.0%} of the mass. "
            + _REMEDY
        )
    minor_mode_mass = 1 - max(expected.max(), 0) if len(fractions) > 1 else 0
    if (
        minor_mode_mass > _NEGLIGIBLE_MASS or 1 - observed.min(axis=1).max() > 0.1
    ) and crossings.min() < 10:
        problems.append(
            f"Chain {crossings.argmin()} changed mode only {crossings.min()} times, "
            f"too few to estimate the mode weights. {_REMEDY}"
        )
    return problems


def tabulate_modes(stats: Columns) -> tuple[pd.DataFrame, pd.Series | None]:
    """Return `Diagnosis.mode_shares` and `Diagnosis.mode_weight_stderr`."""
    mode = stats["mode"]
    visited_modes, first, index = np.unique(mode.ravel(), return_index=True, return_inverse=True)
    weight, labels = stats["mode_weight"].ravel()[first], pd.Index(visited_modes, name="mode")
    by_chain = {
        f"chain {k}": np.bincount(indices, minlength=len(visited_modes)) / len(indices)
        for k, indices in enumerate(index.reshape(mode.shape))
    }
    fractions = pd.DataFrame({"expected": weight, **by_chain}, labels)
    fractions = fractions.sort_values("expected", ascending=False)
    if "mode_weight_stderr" not in stats:
        return fractions, None
    variance = np.bincount(index, stats["mode_weight_stderr"].ravel() ** 2) / np.bincount(index)
    # An error in one mode's mass changes every weight, since they sum to 1.
    stderr = np.sqrt((np.eye(len(visited_modes)) - weight[:, None]) ** 2 @ variance)
    return fractions, pd.Series(np.minimum(stderr, 1), labels)[fractions.index]


def compare_mode_weights(
    mode: Array, expected: pd.Series, stderr: pd.Series, row: int | None
) -> list[str]:
    """Return a problem if a mode's frequency and weight differ by more than their errors."""
    frequency, error = _compute_mean_and_mcse(
        (mode[..., None] == expected.index.to_numpy()).astype(float)
    )
    gap = (expected - frequency).abs()
    gap = gap[gap > np.maximum(_MAX_MODE_Z_SCORE * np.hypot(error, stderr), _NEGLIGIBLE_MASS)]
    if gap.empty:
        return []
    k = gap.idxmax()
    return [
        f"Mode {k}{describe_row(row)} holds {np.mean(mode == k):.3f} of the draws, but an "
        f"estimated {expected[k]:.3f} +/- {stderr[k]:.3f} of the mass. {_REMEDY}"
    ]


def find_ladder_problems(stats: Columns) -> list[str]:
    """Return a message if tempering was used and completed too few round trips."""
    if "rungs" not in stats or not stats["rungs"].any():
        return []
    round_trips = stats["round_trips"].reshape(len(stats["rungs"]), -1)
    # The required count is capped, since a long run needs no more evidence than a short one.
    if round_trips.sum() >= np.clip(CONFIG.min_round_trips / 4 * stats["rungs"].size, 4, 8):
        return []
    return [
        f"Only {round_trips.sum()} replicas crossed the tempering ladder, too few to show that "
        "every mode was reached. Take more draws. If the count stays at 0, tempering cannot "
        "mix on this target."
    ]


def _compute_mean_and_mcse(draws: Array) -> tuple[Array, Array]:
    """Return the mean of `draws` (chain, draw, entry) and its MCSE, each (entry,)."""
    error = az.mcse(xr.Dataset({"x": (("chain", "draw", "entry"), draws)}), method="mean")
    return draws.mean((0, 1)), np.nan_to_num(error["x"].values)


def compare_with_reference_run(target: Target, draws: Array, rng: Rng) -> tuple[Columns, list[str]]:
    """Compare `draws` (chain, draw, n) with a tempered run that has a new mode search and ladder.

    Return the mode statistics of `draws`, and a message for each problem found.
    """
    target, origin, _ = target.shift_to_corner()
    draws, mixture, density, problems = draws - origin, None, None, []
    if not target.is_log_concave:
        with limit_blas_threads():
            tuned = tune_chain(target, "auto", rng)
            reference, mixture = (
                tuned.chain.sample_trace(_REFERENCE_DRAWS).points[None],
                tuned.mixture,
            )
        density = tuned.chain.density
        (mean, error), (reference_mean, reference_error) = (
            _compute_mean_and_mcse(draws),
            _compute_mean_and_mcse(reference),
        )
        # With a rare mode, a short run underestimates its error, so the difference must also
        # exceed 0.1 standard deviations.
        gap = (
            np.abs(mean - reference_mean)
            - 5 * np.hypot(error, reference_error)
            - 0.1 * draws.std((0, 1))
        )
        if not tuned.mixes:
            problems.append(
                "Tempering does not mix on this density within its cost limit, so it cannot verify "
                "that the draws cover every mode."
            )
        elif gap.max() > 0:
            i = gap.argmax()
            problems.append(
                f"Coordinate {i} has a mean of {mean[i] + origin[0, i]:.4g}, but a fresh tempered "
                f"run gives {reference_mean[i] + origin[0, i]:.4g}. {_REMEDY}"
            )
    labels = compute_mode_stats(mixture, draws.reshape(-1, target.n), density)
    return {name: v.reshape(draws.shape[:2]) for name, v in labels.items()}, problems
