"""Convergence diagnostics: those of ArviZ, and checks of mixing between modes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_nnbm.diagnostics.convergence import find_mixing_problems, summarize_variables
from pymc_nnbm.diagnostics.modes import (
    compare_mode_weights,
    compare_with_reference_run,
    find_ladder_problems,
    find_mode_problems,
    tabulate_modes,
)
from pymc_nnbm.diagnostics.report import Diagnosis
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.stats import Columns
from pymc_nnbm.validation import inputs


def _read_sample_stats(idata: Any) -> Columns:
    """Return the sampler statistics as (chain, draw, ...), without the prefix of a `ZarrTrace`.

    `diverging` is (chain, draw), and true if any step method diverged.
    """
    stats: Columns = {}
    for label, variable in getattr(idata, "sample_stats", {}).items():
        name, values = str(label).rpartition("__")[2], variable.values
        if name in ("diverging", "slice_diverging"):
            name = "diverging"
            values = values.reshape(*values.shape[:2], -1).any(-1) | stats.get(name, False)
        stats[name] = values
    return stats


def _select_variables(posterior: Any, var_names: str | Sequence[str] | None) -> list[str]:
    """Return the names that `var_names` selects. As in ArviZ, "~name" selects all but that one."""
    available = list(posterior.data_vars)
    if var_names is None:
        return available
    names = list(dict.fromkeys([var_names] if isinstance(var_names, str) else var_names))
    excluded = [name[1:] for name in names if name not in available and str(name).startswith("~")]
    for name in excluded or names:
        if name not in available:
            raise ValueError(f"The posterior has no {name!r}, only {available}.")
    selected = [name for name in available if name not in excluded] if excluded else names
    if not selected:
        raise ValueError(f"var_names={var_names!r} selects none of {available}.")
    return selected


def _select_draws(posterior: Any, var_names: list[str], n: int) -> Array:
    """Return the draws (chain, draw, n) of the only variable in `var_names` that has length `n`."""
    candidates = [name for name, v in posterior.data_vars.items() if v.shape[2:] == (n,)]
    selected = [name for name in var_names if name in candidates]
    if len(selected) != 1:
        raise ValueError(f"var_name must name a variable of length {n}: one of {candidates}.")
    return posterior[selected[0]].values


def diagnose(
    idata: Any,
    var_name: str | Sequence[str] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    A: Any = None,
    b: ArrayLike | None = None,
    mu: ArrayLike | None = None,
    cov: ArrayLike | None = None,
    tau: Any = None,
    chol: ArrayLike | None = None,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    random_seed: int | Rng | None = 0,
) -> Diagnosis:
    """Check that chains have mixed, within modes and between them.

    R-hat does not detect chains that all stay in one mode. This package's samplers record each
    draw's mode and that mode's estimated mass, so unvisited modes are detected too. They also
    record the tempering ladder's round trips, which are independent of the mode search.

    Parameters
    ----------
    idata : DataTree or InferenceData
    var_name, var_names : str or list of str, optional
        Two names for one argument: the variables to check, by default all in the posterior. As in
        ArviZ, "~name" selects all but that one.
    A, b, mu, cov, tau, chol, lower, upper : optional
        The density that was sampled. If it may have several modes, the draws are compared with a
        new tempered run that is independent of the sampler that produced them.
    random_seed : int or Generator, optional
        The seed of that run.

    Returns
    -------
    Diagnosis

    Examples
    --------
    >>> from pymc_nnbm import sample
    >>> diagnose(sample([[1, 2], [2, 1]], [1, 1], random_seed=0, progressbar=False)).ok
    True
    """
    if not hasattr(idata, "posterior"):
        raise ValueError(
            "idata has no posterior. Pass the result of pm.sample or pymc_nnbm.sample."
        )
    if var_name is not None and var_names is not None:
        raise ValueError(f"Pass var_name={var_name!r} or var_names={var_names!r}, not both.")
    names = _select_variables(idata.posterior, var_name if var_names is None else var_names)
    stats = _read_sample_stats(idata)
    summary, pinned = summarize_variables(idata, names, stats)
    problems = find_mixing_problems(summary, idata.posterior.sizes["chain"])
    problems += find_ladder_problems(stats)
    if any(v is not None for v in (A, cov, tau, chol)):
        b = 0.0 if b is None and A is not None else b
        selected = [idata.posterior[name] for name in names]
        target = inputs.parse_target(
            A, b, lower, upper, mu=mu, cov=cov, tau=tau, chol=chol, draws=selected
        )
        draws = _select_draws(idata.posterior, names, target.n)
        labels, new_problems = compare_with_reference_run(
            target, draws, np.random.default_rng(random_seed)
        )
        stats, problems = stats | labels, problems + new_problems
    if "diverging" in stats and stats["diverging"].any():
        problems.append(
            f"The sampler diverged in {stats['diverging'].sum()} draws. Reparameterize the model, "
            "tighten its priors, or raise tune. With PyMC's own NUTS, raise target_accept."
        )
    fractions = stderr = row = crossings = round_trips = None
    if "mode_weight" in stats and stats["mode"].ndim == 2 and (stats["mode"] >= 0).all():
        fractions, stderr = tabulate_modes(stats)
        if "mode_row" in stats and stats["mode_row"].max() >= 0:
            row = int(stats["mode_row"].max())
        crossings = np.count_nonzero(np.diff(stats["mode"]), axis=1)
        new_problems = find_mode_problems(fractions, crossings)
        # Frequencies have valid errors only if the chains move between the modes.
        if not new_problems and stderr is not None and len(fractions) > 1:
            new_problems = compare_mode_weights(stats["mode"], fractions["expected"], stderr, row)
        problems += new_problems
    if "round_trips" in stats:
        counts = stats["round_trips"]
        round_trips = counts.reshape(len(counts), -1).sum(1)
    return Diagnosis(summary, fractions, crossings, round_trips, problems, stderr, row, pinned)
