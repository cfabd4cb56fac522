"""R-hat and ESS of each scalar, and the limits that they must meet."""

from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtri

from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.sampling.stats import Columns

# The limits of Vehtari et al. (2021), with the ESS per chain.
_MAX_R_HAT, _MIN_ESS = 1.01, 100
# The probability that any R-hat of a converged run exceeds its limit by chance.
_FALSE_POSITIVE_RATE = 0.05


def _find_pinned(idata: Any, name: str, draws: Array, stats: Columns) -> Array:
    """Return a mask of the entries that the model, and not a stuck sampler, holds constant."""
    constant = (draws == draws[0, 0]).all((0, 1)) & np.isfinite(draws[0, 0])
    if f"{name}_unobserved" in idata.posterior:
        # PyMC's imputation joins the observed entries and the sampled ones under `name`.
        imputed_count = np.prod(idata.posterior[f"{name}_unobserved"].shape[2:])
        return constant & (np.count_nonzero(~constant) == imputed_count)
    # A trace does not record bounds. HMC and this package's moves leave no free entry at one value
    # in all chains while its neighbors move. Metropolis, which records `accepted`, can.
    moves_all = {"reflections", "diverging"} & set(stats) and "accepted" not in stats
    may_pin = idata.posterior.attrs.get("equality_count", moves_all) and draws.dtype.kind == "f"
    return constant & bool(may_pin and not constant.all())


def _find_structural_constants(draws: Array) -> Array:
    """Return a mask of a correlation matrix's unit diagonal, or a Cholesky factor's upper zeros."""
    if draws.ndim < 4 or not 1 < draws.shape[-1] == draws.shape[-2]:
        return np.zeros(draws.shape[2:], bool)
    eye = np.eye(draws.shape[-1])
    return np.triu(np.maximum(draws.max((0, 1)) - eye, eye - draws.min((0, 1))) < 1e-12)


def _find_duplicates(idata: Any, name: str, var_names: list[str], draws: Array) -> Array:
    """Return a mask of the visible units of `NNBM.to_pymc`'s joint, if they are checked anyway."""
    is_duplicate, visible_name = np.zeros(draws.shape[2:], bool), name.removesuffix("_joint")
    if visible_name != name and visible_name in var_names and draws.ndim > 2:
        visible = idata.posterior[visible_name].transpose("chain", "draw", ...).values
        count = visible.shape[-1]
        is_duplicate[..., :count] = np.array_equal(draws[..., :count], visible)
    return is_duplicate


def summarize_variables(
    idata: Any, var_names: list[str], stats: Columns
) -> tuple[pd.DataFrame, list[str]]:
    """Return `Diagnosis.summary` and `Diagnosis.pinned`."""
    names, blocks, fixed, pinned = [], [], [], []
    for name in var_names:
        variable = idata.posterior[name].transpose("chain", "draw", ...)
        labels = pd.MultiIndex.from_product(
            [variable[d].values.tolist() for d in variable.dims[2:]] or [[""]]
        )
        names += [
            f"{name}[{', '.join(map(str, k))}]" if variable.ndim > 2 else name for k in labels
        ]
        blocks.append(variable.values.reshape(*variable.shape[:2], -1))
        is_duplicate = _find_duplicates(idata, str(name), var_names, variable.values)
        fixed.append((_find_structural_constants(variable.values) | is_duplicate).ravel())
        pinned.append(_find_pinned(idata, name, variable.values, stats).ravel())
    values = np.concatenate(blocks, axis=2, dtype=float)
    half = values.shape[1] // 2
    # For a single chain, R-hat compares its two halves.
    split = values if len(values) > 1 else values[0, : 2 * half].reshape(2, half, -1)
    draws, halves = (xr.Dataset({"x": (("chain", "draw", "entry"), v)}) for v in (values, split))
    with np.errstate(all="ignore"):
        measures = {
            "r_hat": az.rhat(halves),
            "ess_bulk": az.ess(draws, method="bulk"),
            "ess_tail": az.ess(draws, method="tail", prob=(0.05, 0.95)),
            "mcse_mean": az.mcse(draws, method="mean"),
        }
    table = pd.DataFrame({name: measure["x"].values for name, measure in measures.items()}, names)
    is_fixed, is_pinned = np.concatenate(fixed), np.concatenate(pinned)
    return table[~(is_fixed | is_pinned)], list(table.index[is_pinned & ~is_fixed])


def _compute_r_hat_limits(ess: Array, chains: int) -> Array:
    """Return each value's R-hat limit: `_MAX_R_HAT`, or higher to correct for `len(ess)` tests.

    In chains that mix, the variance between the half chains' means follows a chi-square
    distribution. Each value is tested twice, for its location and for its scale.
    """
    halves = 2 * max(chains, 2)
    excess = chdtri(halves - 1, _FALSE_POSITIVE_RATE / (2 * len(ess))) / (halves - 1) - 1
    return np.maximum(np.sqrt(1 + excess * halves / np.fmax(ess, _MIN_ESS * chains)), _MAX_R_HAT)


def find_mixing_problems(summary: pd.DataFrame, chains: int) -> list[str]:
    """Return a message for each failed check of R-hat and ESS in `summary`."""
    problems, ess = [], summary[["ess_bulk", "ess_tail"]].min(axis=1)
    if summary["r_hat"].isna().all():
        return ["The chains never moved, or are too short to compute R-hat. Take more draws."]
    if summary["r_hat"].isna().any():
        problems.append(
            f"{summary['r_hat'].isna().idxmax()} is NaN or never moved. If it is meant to be "
            "constant, pass var_names to check the rest."
        )
    high = summary["r_hat"][summary["r_hat"] > _compute_r_hat_limits(ess.to_numpy(), chains)]
    if len(high):
        problems.append(f"R-hat is {high.max():.3f} for {high.idxmax()}. Increase tune and draws.")
    if ess.min() < _MIN_ESS * chains:
        problems.append(f"The ESS is only {ess.min():.0f} for {ess.idxmin()}. Take more draws.")
    return problems
