"""Plotting functions. Each draws on `ax`, or on new axes if it is None, and returns the axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pymc_nnbm.containers import columns
from pymc_nnbm.diagnostics import Diagnosis, diagnose
from pymc_nnbm.modes.mixture import fit_target_mixture
from pymc_nnbm.validation import inputs

if TYPE_CHECKING:
    from pymc_nnbm.estimator import NNBM


def _get_axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plot_draws(
    draws: Any,
    A: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    mu: ArrayLike | None = None,
    cov: ArrayLike | None = None,
    tau: Any = None,
    chol: ArrayLike | None = None,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    var_name: str = "x",
    ax: Axes | None = None,
) -> Axes:
    """Plot `draws` of a two-dimensional density over its contours, with one color per chain.

    `draws` is a sampler's result, or an array of shape (draws, 2) or (chains, draws, 2). The
    density is given as for `sample`.
    """
    draws = draws.posterior[var_name] if hasattr(draws, "posterior") else draws
    target = inputs.parse_target(
        A, b, lower, upper, mu=mu, cov=cov, tau=tau, chol=chol, draws=[draws]
    )
    x = inputs.validate_array("draws", draws)
    if target.n != 2 or x.shape[-1:] != (2,):
        raise ValueError(
            f"plot_draws requires two dimensions, but n = {target.n} and draws has shape {x.shape}."
        )
    x, ax = x.reshape(-1, *np.atleast_2d(x).shape[-2:]), _get_axes(ax)
    # The axis limits include every mode, so that a mode without draws is visible.
    mode_locations = fit_target_mixture(target, np.random.default_rng(0)).components.center[0]
    low, high = (f(np.concatenate([x.reshape(-1, 2), mode_locations]), 0) for f in (np.min, np.max))
    pad = 0.1 * (high - low).max()
    grid = np.linspace(
        np.maximum(low - pad, target.support.lower[0]),
        np.minimum(high + pad, target.support.upper[0]),
        200,
    )
    mesh = np.stack(np.meshgrid(*grid.T), -1)
    energy = target.compute_energy(mesh)
    ax.contour(
        *grid.T, energy - energy.min(), levels=[0.5, 1, 2, 3, 4, 6], colors="0.3", linewidths=0.8
    )
    for chain in x:
        ax.scatter(chain[:, 0], chain[:, 1], s=5, alpha=0.5, linewidths=0)
    ax.set(xlabel="x[0]", ylabel="x[1]")
    return ax


def plot_mode_shares(result: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the fraction of each chain's draws in each mode, beside the expected fractions.

    `result` is a sampler's result, or the `Diagnosis` that `diagnose` returns for it.
    """
    report = result if isinstance(result, Diagnosis) else diagnose(result)
    fractions = report.mode_shares
    if fractions is None:
        raise ValueError("result has no modes recorded. Pass diagnose(idata, A=A, b=b).")
    ax = _get_axes(ax)
    fractions.T.plot.bar(ax=ax, stacked=True, rot=0, legend=len(fractions) <= 10, edgecolor="white")
    ax.set(ylabel="fraction of draws", ylim=(0, 1))
    if report.mode_row is not None:
        ax.set_title(f"row {report.mode_row}")
    return ax


def plot_couplings(
    model: NNBM | ArrayLike, *, fdr: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the A of a fitted `model`, or any matrix, on a color scale centered at zero.

    With `fdr`, only the entries of `model.edges(fdr)` are drawn.
    """
    A = inputs.validate_array("A", getattr(model, "A_", model))
    shown = np.full(A.shape, fdr is None)
    if fdr is not None:
        if not hasattr(model, "_select_edges"):
            raise ValueError(
                "fdr requires standard errors. Pass the fitted NNBM as model, not its A."
            )
        i, j, _ = model._select_edges(fdr)
        shown[i, j] = shown[j, i] = True
    max_magnitude, ax = np.abs(A[shown]).max(initial=0) or 1.0, _get_axes(ax)
    image = ax.imshow(
        np.ma.array(A, mask=~shown), cmap="RdBu_r", vmin=-max_magnitude, vmax=max_magnitude
    )
    ax.figure.colorbar(image, ax=ax, shrink=0.8)
    names = getattr(model, "feature_names_in_", ())
    if 0 < len(names) <= 40:
        ax.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        ax.set_yticks(range(len(names)), names, parse_math=False)
    return ax


def plot_moments(model: NNBM, X: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the means and second moments of `model` against those of `X` (rows, n).

    A fit makes them equal, except for tails heavier than an exponential's, which no A can match.
    Columns are divided by their standard deviations in X, so that they have a common scale.
    """
    data = np.ma.masked_invalid(np.asarray(columns.to_numeric(X), dtype=float))
    if data.shape[1:] != (model.n_features_in_,):
        raise ValueError(f"X has shape {data.shape}, not (rows, {model.n_features_in_}).")
    scale, ax = np.where(data.std(0) > 0, data.std(0), 1), _get_axes(ax)
    data, draws = data / scale, model.sample(4000) / scale
    observed = (~np.ma.getmaskarray(data)).astype(float)
    pairs = np.triu_indices(data.shape[1])
    second = (
        data.filled(0).T
        @ data.filled(0)
        / np.where(observed.T @ observed > 0, observed.T @ observed, np.nan)
    )
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    ax.scatter(second[pairs], (draws.T @ draws / len(draws))[pairs], s=6, label="second moments")
    ax.scatter(data.mean(0), draws.mean(0), s=12, label="means")
    ax.set(xlabel="data", ylabel="model")
    ax.legend()
    return ax
