"""`RectifiedGaussian` under linear constraints, in models."""

import math

import numpy as np
import pymc as pm
import pytest
from harness import compute_bulk_ess
from scipy import stats
from scipy.optimize import LinearConstraint

from pymc_nnbm import RectifiedGaussian, ReflectiveSlice


def make_ordering(n):
    return LinearConstraint(np.diff(np.eye(n), axis=0), 0)


def make_simplex_arguments(n):
    return {"A": np.zeros((n, n)), "constraints": LinearConstraint(np.ones(n), 1, 1)}


def sample_posterior(draws=2500, **kwargs):
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    idata = pm.sample(draws, tune=100, chains=1, random_seed=0, **quiet, **kwargs)
    assert "reflections" in idata.sample_stats
    return {name: v.values for name, v in idata.posterior.data_vars.items()}


def assert_matches(x, prior, log_weight):
    """Compare `x` (chain, draw, k) with `prior` draws (count, k) weighted by `log_weight`."""
    weight = np.exp(log_weight - log_weight.max())
    mean, ess = np.average(prior, 0, weight), compute_bulk_ess(x)
    sd = np.average((prior - mean) ** 2, 0, weight) ** 0.5
    error = np.sqrt(1 / ess + (weight**2).sum() / weight.sum() ** 2)
    assert ess.min() > 300
    assert (np.abs(x.mean((0, 1)) - mean) < 4.5 * sd * error).all()
    np.testing.assert_allclose(x.std((0, 1)), sd, rtol=7 * error.max())


def test_the_simplex_is_the_flat_dirichlet():
    x = RectifiedGaussian.dist(**make_simplex_arguments(5))
    values = [np.full(5, 0.2), [1, 0, 0, 0, 0], np.full(5, 0.21), [1.1, -0.1, 0, 0, 0]]
    logp = pm.logp(x, np.array(values)).eval()
    np.testing.assert_allclose(logp, [math.log(24)] * 2 + [-np.inf] * 2)
    draws = pm.draw(
        RectifiedGaussian.dist(**make_simplex_arguments(5), shape=(2000, 5)), random_seed=0
    )
    np.testing.assert_allclose(draws.sum(1), 1, rtol=1e-14)
    assert min(stats.kstest(v, stats.beta(1, 4).cdf).pvalue for v in draws.T) > 1e-4


def test_ordered_values_in_a_box():
    with pm.Model():
        x = RectifiedGaussian("x", np.zeros((2, 2)), upper=0.5, constraints=make_ordering(2))
        pm.Normal("y", x.sum(), 1, observed=np.full(10, 0.25))
        prior = pm.draw(x, 2000, random_seed=0)
        draws = sample_posterior()["x"]
    assert np.abs(prior.mean(0) - [1 / 6, 1 / 3]).max() < 4.5 * 0.118 / 2000**0.5
    error = draws.std((0, 1)) / np.sqrt(compute_bulk_ess(draws))
    assert (np.abs(draws.mean((0, 1)) - [0.124753, 0.297212]) < 4.5 * error).all()
    assert error.max() < 0.005 and (np.diff(draws) >= 0).all()


def test_each_row_is_drawn_with_its_parameters():
    mu = np.array([[0.0, 5, 0], [5, 0, 0]])
    arguments = {
        "mu": mu,
        "cov": 0.1 * np.eye(3),
        "constraints": make_simplex_arguments(3)["constraints"],
    }
    draws = pm.draw(RectifiedGaussian.dist(**arguments, shape=(50, 2, 3)), random_seed=0)
    assert (draws.argmax(-1) == [1, 0]).all()


LIKELIHOODS = {
    "normal": (lambda m, y: pm.Normal("y", m, 0.5, observed=y), lambda m, y: -2 * (y - m) ** 2),
    "poisson": (
        lambda m, y: pm.Poisson("y", m, observed=y),
        lambda m, y: stats.poisson.logpmf(y, m),
    ),
    "two modes": (
        lambda m, y: pm.Normal("y", (m - 2.5) ** 2, 0.15, observed=y / 2),
        lambda m, y: stats.norm.logpdf(y / 2, (m - 2.5) ** 2, 0.15),
    ),
}


@pytest.mark.parametrize(
    "kind", ["normal", "poisson", pytest.param("two modes", marks=pytest.mark.slow)]
)
def test_any_likelihood_on_rows_of_simplices(kind):
    (observe, log_likelihood), gain, y = LIKELIHOODS[kind], np.array([0.5, 2, 5]), np.array([1, 3])
    with pm.Model():
        observe(RectifiedGaussian("x", **make_simplex_arguments(3), shape=(2, 3)) @ gain, y)
        x = sample_posterior()["x"]
    np.testing.assert_allclose(x.sum(-1), 1, rtol=1e-14)
    prior = np.random.default_rng(0).dirichlet(np.ones(3), 400_000)
    for row in range(2):
        assert_matches(x[:, :, row], prior, log_likelihood(prior @ gain, y[row]))


def test_unknown_noise_and_a_second_quadratic_variable():
    rng, y = np.random.default_rng(0), np.array([0.9, 0.5, 0.1, 0.2])
    with pm.Model():
        x = RectifiedGaussian("x", **make_simplex_arguments(4))
        pm.Normal("y", x + pm.Normal("c", 0, 0.3), pm.LogNormal("s", -1.5, 0.4), observed=y)
        draws = sample_posterior()
    prior = np.c_[rng.dirichlet(np.ones(4), 10**6), rng.normal([0, -1.5], [0.3, 0.4], (10**6, 2))]
    weight = stats.norm.logpdf(y, prior[:, :4] + prior[:, 4:5], np.exp(prior[:, 5:])).sum(1)
    assert_matches(np.dstack([draws["x"], draws["c"], np.log(draws["s"])]), prior, weight)


# The second has four inequalities in three dimensions, so it is not a box.
CONES = {
    "ordered": np.diff(np.eye(3), axis=0),
    "pyramid": [[1, 0, 1], [-1, 0, 1], [0, 1, 1], [0, -1, 1]],
}


@pytest.mark.parametrize("cone", CONES)
def test_an_unknown_scale_on_a_cone(cone):
    rng, F, y = np.random.default_rng(0), np.array(CONES[cone]), np.array([0.5, -0.5, 2])
    with pm.Model():
        s = pm.LogNormal("s", 0, 0.6)
        arguments = {"cov": s**2 * np.eye(3), "lower": None, "constraints": LinearConstraint(F, 0)}
        x = RectifiedGaussian("x", **arguments)
        pm.Normal("y", x, 1, observed=y)
        forward, draws = pm.draw(x / s, 600, random_seed=0), sample_posterior()
    z = rng.normal(size=(2 * 10**6, 3))
    z = z[(z @ F.T >= 0).all(1)]
    assert_matches(forward[None], z, np.zeros(len(z)))
    log_s = rng.normal(0, 0.6, (len(z), 1))
    prior = np.c_[z * np.exp(log_s), log_s]
    weight = stats.norm.logpdf(y, prior[:, :3]).sum(1)
    assert_matches(np.dstack([draws["x"], np.log(draws["s"])]), prior, weight)


def test_a_convex_curve_mixes():
    t = np.linspace(0, 1, 50)
    convex = LinearConstraint(np.diff(np.eye(50), 2, axis=0), 0)
    with pm.Model():
        x = RectifiedGaussian("x", cov=100 * np.exp(-abs(t[:, None] - t)), constraints=convex)
        pm.Poisson("y", x, observed=np.random.default_rng(0).poisson(1 + 60 * (t - 0.5) ** 2))
        x = sample_posterior(1000)["x"]
    assert compute_bulk_ess(x).min() > 250 and np.diff(x, 2).min() > -1e-11


def test_a_product_of_two_simplex_variables():
    with pm.Model():
        first, second = (RectifiedGaussian(name, **make_simplex_arguments(3)) for name in "ab")
        pm.Normal("y", (first * second) @ np.array([1, 0.5, 0]), 0.2, observed=0.6)
        draws = sample_posterior()
    a, b = np.random.default_rng(0).dirichlet(np.ones(3), (2, 400_000))
    weight = stats.norm.logpdf(0.6, (a * b) @ [1, 0.5, 0], 0.2)
    assert_matches(np.dstack([draws["a"], draws["b"]]), np.c_[a, b], weight)


def test_logp_follows_an_unknown_mean_under_an_ordering():
    with pm.Model() as model:
        mu, x = pm.Flat("mu", shape=2), np.array([0.2, 0.9])
        RectifiedGaussian(
            "x", mu=mu, cov=np.eye(2), lower=None, constraints=make_ordering(2), observed=x
        )
    mu = np.array([1.0, -0.5])
    expected = stats.norm.logpdf(x, mu).sum() - stats.norm.logcdf((mu[1] - mu[0]) / 2**0.5)
    assert model.compile_logp()({"mu": mu}) == pytest.approx(expected, abs=1e-6)


def test_an_unknown_scale_on_a_simplex_has_no_gradient():
    with pm.Model() as model, pytest.raises(NotImplementedError, match="no gradient"):
        arguments = make_simplex_arguments(3) | {"A": pm.HalfNormal("tau") * np.eye(3)}
        RectifiedGaussian("x", **arguments)
        model.dlogp()


def test_a_pinned_coordinate_is_constant():
    with pm.Model():
        RectifiedGaussian("x", cov=np.eye(2) + 1, lower=[1, -np.inf], upper=[1, np.inf])
        x = sample_posterior()["x"]
    assert (x[..., 0] == 1).all()
    assert_matches(
        x[..., 1:], np.random.default_rng(0).normal(0.5, 1.5**0.5, (10**5, 1)), np.zeros(10**5)
    )


def test_an_initial_value_outside_the_support_is_rejected():
    with pm.Model(), pytest.raises(ValueError, match="outside the support"):
        RectifiedGaussian("x", **make_simplex_arguments(3), initval=np.ones(3))
        ReflectiveSlice()
