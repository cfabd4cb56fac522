"""Reference values independent of the package, and comparisons in Monte Carlo standard errors."""

from typing import NamedTuple

import arviz as az
import numpy as np
import xarray as xr
from scipy.special import logsumexp

P = np.array([[2.0, -1], [-1, 2]]), np.array([1.0, -1])
P_LOG_Z, P_MEAN, P_SD = 0.38739204, np.array([0.971772, 0.573149]), np.array([0.595938, 0.445558])
UNEQUAL_MODES = 50 * np.array([[1.0, 2], [2, 1]]), np.array([50.0, 49])


class Grid(NamedTuple):
    x: np.ndarray
    weight: np.ndarray
    log_z: float

    def mean(self, function=lambda x: x):
        return self.weight @ function(self.x)


def integrate_on_grid(log_density, lower, upper, panels=40):
    """Composite Gauss-Legendre quadrature over a finite box."""
    nodes, weights = np.polynomial.legendre.leggauss(8)
    points, masses = [], []
    for low, high in zip(lower, upper, strict=True):
        step = (high - low) / panels
        points.append((low + step * (np.arange(panels)[:, None] + (nodes + 1) / 2)).ravel())
        masses.append(np.log(np.tile(weights, panels) * step / 2))
    x, mass = (np.stack(np.meshgrid(*v), -1).reshape(-1, len(lower)) for v in (points, masses))
    log_weight = log_density(x) + mass.sum(1)
    log_z = logsumexp(log_weight)
    return Grid(x, np.exp(log_weight - log_z), log_z)


def make_quadratic(A, b):
    return lambda x: x @ np.asarray(b, float) - np.vecdot(x @ np.asarray(A, float), x) / 2


def _to_dataset(draws):
    draws = np.asarray(draws, dtype=float)
    return xr.Dataset({"x": (("chain", "draw", "i"), draws.reshape(*draws.shape[:2], -1))})


def compute_ess(draws):
    return az.ess(_to_dataset(draws), method="mean")["x"].values


def compute_rhat(draws):
    return az.rhat(_to_dataset(draws))["x"].values


def assert_mean(draws, expected, min_ess=400, atol=0.0):
    """Check that `draws` (chain, draw, ...) average `expected`, within 4.5 s.e. plus `atol`."""
    values = _to_dataset(draws)["x"].values
    effective_size = compute_ess(draws)
    assert effective_size.min() > min_ess
    error = np.abs(values.mean((0, 1)) - np.ravel(expected)) - atol
    assert (error / values.std((0, 1)) * np.sqrt(effective_size)).max() < 4.5


def assert_matches(draws, reference, min_ess=400):
    """Compare the means and second moments of `draws` (chain, draw, n) with a `Grid`."""
    center = reference.mean()

    def compute_products(x):
        x = x - center
        return (x[..., None] * x[..., None, :]).reshape(*x.shape[:-1], -1)

    assert_mean(draws, center, min_ess)
    assert_mean(compute_products(np.asarray(draws)), reference.mean(compute_products), min_ess / 2)
