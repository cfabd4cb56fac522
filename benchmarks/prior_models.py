"""Models whose unknown parameters change log Z. Call one inside `pm.Model()`."""

import numpy as np
import problems
import pymc as pm
import pytensor.tensor as pt
from scipy.optimize import LinearConstraint
from scipy.special import expit

import pymc_nnbm as nnbm


def build_matern(t, length):
    distance = np.sqrt(5) * np.abs(t[:, None] - t) / length
    return (1 + distance + distance**2 / 3) * pt.exp(-distance) + 1e-6 * np.eye(len(t))


def declare_process(t, log_size: float, **bounds):
    """A positive Matern 5/2 process with an unknown length and size."""
    length, size = pm.LogNormal("length", -1.5, 0.5), pm.LogNormal("size", log_size, 0.5)
    return nnbm.RectifiedGaussian("f", mu=0, cov=size**2 * build_matern(t, length), **bounds)


def build_normal_process(n: int = 30) -> None:
    t = np.linspace(0, 1, n)
    y = np.maximum(np.sin(7 * t[::2]), 0) + 0.1 * np.random.default_rng(0).normal(size=n // 2)
    pm.Normal("y", declare_process(t, -0.5)[::2], 0.1, observed=y)


def build_poisson_process(n: int = 30) -> None:
    t = np.linspace(0, 1, n)
    y = np.random.default_rng(0).poisson(8 * np.maximum(np.sin(7 * t), 0) + 1)
    pm.Poisson("y", declare_process(t, 1.5), observed=y)


def build_binomial_process(n: int = 30) -> None:
    t = np.linspace(0, 1, n)
    y = np.random.default_rng(0).binomial(20, 0.05 + 0.8 * np.maximum(np.sin(7 * t), 0))
    pm.Binomial("y", 20, declare_process(t, -0.5, upper=1), observed=y)


def build_monotone_process(n: int = 30) -> None:
    """An increasing probability between 0 and 1, with an unknown length."""
    t, increasing = np.linspace(0, 1, n), LinearConstraint(np.diff(np.eye(n), axis=0), 0, np.inf)
    cov = 0.25 * build_matern(t, pm.LogNormal("length", -1, 0.5))
    f = nnbm.RectifiedGaussian("f", mu=0.5, cov=cov, upper=1, constraints=increasing)
    pm.Binomial("y", 20, f, observed=np.random.default_rng(0).binomial(20, expit(10 * t - 5)))


def build_scaled_prior(n: int = 500) -> None:
    """A nonzero mean, so that the scale of the covariance does not drop out of log Z."""
    rng, C = np.random.default_rng(0), np.exp(-np.abs(np.arange(n)[:, None] - np.arange(n)) / 3)
    y = np.abs(1 + np.linalg.cholesky(C) @ rng.normal(size=n)) + 0.5 * rng.normal(size=n)
    x = nnbm.RectifiedGaussian("x", mu=1, cov=pm.LogNormal("tau", 0, 0.5) ** 2 * C)
    pm.Normal("y", x, 0.5, observed=y)


def build_ring(n: int = 25) -> None:
    """300 rows of the paper's ring, at beta = 50 and eps = 4."""
    data = pm.draw(nnbm.RectifiedGaussian.dist(*problems.ring(n), size=300), random_seed=0)
    beta, eps = pm.LogNormal("beta", 3, 1), pm.Uniform("eps", 0, 6)
    cosines = np.cos(2 * np.pi * np.subtract.outer(np.arange(n), np.arange(n)) / n)
    A = beta * (np.eye(n) + 1 / n - eps / n * cosines)
    nnbm.RectifiedGaussian("x", A=A, b=beta * np.ones(n), observed=data)


def build_full_couplings(n: int = 6) -> np.ndarray:
    """All of an indefinite A and b, from 1,000 rows. Returns those rows."""
    truth = nnbm.RectifiedGaussian.dist(*problems.competitive(n, 3, 0.1), size=1000)
    data, (i, j), index = pm.draw(truth, random_seed=0), np.triu_indices(n), np.zeros((n, n), int)
    index[i, j] = index[j, i] = np.arange(len(i))
    A = pm.Normal("entries", np.eye(n)[i, j], 20)[index]
    nnbm.RectifiedGaussian("x", A=A, b=pm.Normal("b", 0, 20, shape=n), observed=data)
    return data
