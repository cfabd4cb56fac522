"""Regressions whose weights are PyMC's own constrained variables, on simulated data.

Call one inside `pm.Model()`. Each returns the variable names to judge ESS on.
"""

from functools import partial

import numpy as np
import pymc as pm


def build_dirichlet_regression(concentration: float, n: int, seed=0):
    """A weighted mean of n series that share three factors, as in a synthetic control."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 3)) @ rng.normal(size=(3, n)) + rng.normal(size=(200, n))
    y = X @ rng.dirichlet(np.full(n, concentration)) + 0.3 * rng.normal(size=200)
    weights = pm.Dirichlet("weights", np.full(n, concentration))
    pm.Normal("y", X @ weights, pm.HalfNormal("sigma"), observed=y)
    return ["weights", "sigma"]


def build_monotone_regression(n: int, seed=0):
    """An increasing mean for each of n doses."""
    rng = np.random.default_rng(seed)
    dose = rng.integers(n, size=200)
    y = np.tanh(6 * dose / n - 3) + 0.3 * rng.normal(size=200)
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("means", 0, 2, shape=n, transform=ordered, initval=np.linspace(-1, 1, n))
    pm.Normal("y", means[dose], pm.HalfNormal("sigma"), observed=y)
    return ["means", "sigma"]


MODELS = {
    f"dirichlet{n}_{concentration}": partial(build_dirichlet_regression, concentration, n)
    for concentration in (0.1, 1, 5)
    for n in (10, 100)
} | {f"monotone{n}": partial(build_monotone_regression, n) for n in (10, 50)}
