"""Twelve families that PyMC users fit, written after the sampler had been tuned on other models.

Call one inside `pm.Model()`. All use PyMC's own distributions and simulated data. Each returns the
variable names to judge ESS on.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import BSpline
from scipy.special import expit


def build_autoregression(seed=0):
    rng, y = np.random.default_rng(seed), np.zeros(300)
    for t in range(2, 300):
        y[t] = 0.5 + 0.6 * y[t - 1] + 0.25 * y[t - 2] + 0.4 * rng.normal()
    rho, initial = pm.Normal("rho", shape=3), pm.Normal.dist(0, 10)
    pm.AR("y", rho, pm.HalfNormal("sigma"), constant=True, init_dist=initial, observed=y)
    return ["rho", "sigma"]


def build_local_level(seed=0):
    rng = np.random.default_rng(seed)
    y = 10 + np.cumsum(0.2 * rng.normal(size=200)) + rng.normal(size=200)
    steps = pm.HalfNormal("drift") * pm.Normal("innovation", shape=200)
    level = pm.Normal("start", 0, 20) + steps.cumsum()
    pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y)
    return ["drift", "innovation", "start", "sigma"]


def build_stochastic_volatility(seed=0):
    rng = np.random.default_rng(seed)
    y = np.exp(np.cumsum(0.1 * rng.normal(size=400)) - 1) * rng.standard_t(8, 400)
    initial = pm.Normal.dist(0, 3)
    level = pm.GaussianRandomWalk(
        "level", sigma=pm.Exponential("drift", 10), init_dist=initial, shape=400
    )
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=pt.exp(level), observed=y)
    return ["level", "drift", "nu"]


def build_mixture(seed=0):
    rng = np.random.default_rng(seed)
    y = np.array([-3, 0, 4])[rng.choice(3, 400, p=[0.3, 0.5, 0.2])] + 0.8 * rng.normal(size=400)
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("mu", 0, 5, shape=3, transform=ordered, initval=[-2, 0, 2])
    weights = pm.Dirichlet("weights", np.ones(3))
    pm.NormalMixture("y", weights, means, pm.HalfNormal("sigma", 2, shape=3), observed=y)
    return ["mu", "weights", "sigma"]


def build_survival(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(500, 6))
    y = np.minimum(np.exp(1 + X @ rng.normal(0, 0.3, 6)) * rng.weibull(1.5, 500), 4)
    scale = pt.exp(pm.Normal("intercept", 0, 2) + X @ pm.Normal("beta", shape=6))
    pm.Censored("y", pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale), upper=4, observed=y)
    return ["intercept", "beta", "shape"]


def build_horseshoe(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100, 30))
    y = X[:, :3] @ [2, -1.5, 1] + rng.normal(size=100)
    scale = pm.HalfStudentT("tau", 3, 0.1) * pm.HalfStudentT("local", 3, 1, shape=30)
    beta = pm.Deterministic("beta", scale * pm.Normal("z", shape=30))
    pm.Normal("y", X @ beta, pm.HalfNormal("sigma", 2), observed=y)
    return ["beta", "tau", "sigma"]


def build_distributional_spline(seed=0):
    rng, t = np.random.default_rng(seed), np.linspace(0, 1, 300)
    basis = BSpline.design_matrix(t, np.r_[[0] * 3, np.linspace(0, 1, 9), [1] * 3], 3).toarray()
    y = np.sin(6 * t) + np.exp(np.cos(4 * t) - 1.5) * rng.normal(size=300)
    mean = basis @ pm.Normal("mean", 0, pm.HalfNormal("scale", 2), shape=11)
    pm.Normal("y", mean, pt.exp(basis @ pm.Normal("spread", -1, 1, shape=11)), observed=y)
    return ["mean", "scale", "spread"]


def build_latent_process(seed=0):
    """Counts under a Gaussian process in the Hilbert space approximation."""
    rng, t = np.random.default_rng(seed), np.linspace(0, 10, 150)
    y = rng.poisson(np.exp(1.5 + np.sin(t)))
    kernel = pm.HalfNormal("size") ** 2 * pm.gp.cov.Matern52(1, pm.InverseGamma("length", 5, 8))
    f = pm.gp.HSGP(m=[30], c=1.5, cov_func=kernel).prior("f", t[:, None])
    pm.Poisson("y", pt.exp(pm.Normal("intercept", 0, 2) + f), observed=y)
    return ["f", "size", "length", "intercept"]


def build_ordinal(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(600, 5))
    y = np.searchsorted([-1.5, 0, 1.2], X @ rng.normal(0, 0.6, 5) + rng.logistic(size=600))
    ordered = pm.distributions.transforms.ordered
    cutpoints = pm.Normal("cutpoints", 0, 2, shape=3, transform=ordered, initval=[-1, 0, 1])
    eta = X @ pm.Normal("beta", shape=5)
    pm.OrderedLogistic("y", eta, cutpoints, compute_p=False, observed=y)
    return ["cutpoints", "beta"]


def build_zero_inflated(seed=0):
    rng = np.random.default_rng(seed)
    X, group = rng.normal(size=(500, 3)), rng.integers(20, size=500)
    mean = np.exp(1 + X @ [0.4, -0.3, 0] + rng.normal(0, 0.4, 20)[group])
    y = rng.negative_binomial(4, 4 / (4 + mean)) * (rng.random(500) < 0.7)
    effect = pm.HalfNormal("scale") * pm.Normal("z", shape=20)
    mu = pt.exp(pm.Normal("intercept", 0, 2) + X @ pm.Normal("beta", shape=3) + effect[group])
    psi, alpha = pm.Beta("psi", 2, 2), pm.Gamma("alpha", 2, 0.5)
    pm.ZeroInflatedNegativeBinomial("y", psi=psi, mu=mu, alpha=alpha, observed=y)
    return ["scale", "z", "intercept", "beta", "psi", "alpha"]


def build_correlated_effects(seed=0):
    rng = np.random.default_rng(seed)
    group, x = np.repeat(np.arange(30), 10), np.tile(np.linspace(0, 1, 10), 30)
    truth = rng.multivariate_normal([2, 1], [[0.5, 0.2], [0.2, 0.3]], 30)
    y = truth[group, 0] + truth[group, 1] * x + 0.4 * rng.normal(size=300)
    factor, *_ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    effect = pm.Normal("mu", 0, 5, shape=2) + pm.Normal("z", shape=(30, 2)) @ factor.T
    pm.Normal("y", effect[group, 0] + effect[group, 1] * x, pm.HalfNormal("sigma"), observed=y)
    return ["factor", "mu", "z", "sigma"]


def build_paired_comparisons(seed=0):
    rng = np.random.default_rng(seed)
    pairs = np.array([rng.choice(40, 2, replace=False) for _ in range(800)]).T
    truth = rng.normal(0, 0.8, 40)
    y = rng.random(800) < expit(0.2 + truth[pairs[0]] - truth[pairs[1]])
    skill = pm.Normal("skill", 0, pm.HalfNormal("scale"), shape=40)
    logit = pm.Normal("advantage") + skill[pairs[0]] - skill[pairs[1]]
    pm.Bernoulli("y", logit_p=logit, observed=y)
    return ["skill", "scale", "advantage"]


MODELS = {
    name.removeprefix("build_"): build
    for name, build in globals().copy().items()
    if name.startswith("build_")
}
