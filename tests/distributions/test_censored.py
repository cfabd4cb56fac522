"""`MvProbit` and `CensoredMvNormal`."""

import itertools

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from normal_oracles import compute_one_factor_reference
from oracles import assert_mean
from scipy import stats
from scipy.special import log_ndtr, softmax

import pymc_nnbm as nnbm

COV = np.array([[1, 0.5], [0.5, 1]])


def compute_orthant_bounds(y, mu):
    return np.where(y == 1, -mu, -np.inf), np.where(y == 0, -mu, np.inf)


@pytest.mark.parametrize("n", [1, 2, 3, 5, 20])
def test_probit_with_per_row_means_and_missing_entries(n):
    rng = np.random.default_rng(n)
    mu, y = rng.normal(size=(200, n)), rng.choice([0, 1, np.nan], (200, n), p=[0.4, 0.4, 0.2])
    cov, log_p = compute_one_factor_reference(
        rng.uniform(-0.5, 0.95, n), *compute_orthant_bounds(y, mu)
    )
    errors = pm.logp(nnbm.MvProbit.dist(mu, cov), y).eval() - log_p
    assert np.sqrt(np.mean(errors**2)) < 0.006 and abs(errors.mean()) < 0.001


@pytest.mark.parametrize("shift", [0, 1e9])
def test_censored_rows_match_a_density_times_a_conditional_probability(shift):
    rng = np.random.default_rng(0)
    loadings, scale = np.array([0.9, -0.5, 0.7, 0.6]), np.array([1e-3, 1, 50, 2])
    mu, y = rng.normal(size=(60, 4)), np.clip(rng.normal(size=(60, 4)), -0.5, 0.5)
    y[rng.random(y.shape) < 0.1] = np.nan
    exact, width = np.abs(y) < 0.5, 1e-3
    low = np.where(exact, y - width / 2, np.where(y == 0.5, 0.5, -np.inf))
    high = np.where(exact, y + width / 2, np.where(y == -0.5, -0.5, np.inf))
    cov, log_p = compute_one_factor_reference(loadings, low - mu, high - mu)
    mu, lower, upper, y = ((v + shift) * scale for v in (mu, -0.5, 0.5, y))
    dist = nnbm.CensoredMvNormal.dist(mu, cov * scale * scale[:, None], lower=lower, upper=upper)
    expected = log_p - exact @ np.log(width * scale)
    assert pm.logp(dist, y).eval() == pytest.approx(expected, abs=0.01)


def test_limits_match_pymc_and_scipy():
    y = np.array([[0.0], [0.3], [1.0], [1.2]])
    multivariate = nnbm.CensoredMvNormal.dist([0.2], [[4]], upper=1)
    univariate = pm.Censored.dist(pm.Normal.dist(0.2, 2), 0, 1)
    assert pm.logp(multivariate, y).eval() == pytest.approx(pm.logp(univariate, y[:, 0]).eval())
    for form in {"cov": COV}, {"tau": np.linalg.inv(COV)}, {"chol": np.linalg.cholesky(COV)}:
        uncensored = pm.logp(nnbm.CensoredMvNormal.dist(1, **form, lower=None), [-1, 2]).eval()
        assert uncensored == pytest.approx(stats.multivariate_normal([1, 1], COV).logpdf([-1, 2]))
    tail_logp = pm.logp(nnbm.MvProbit.dist([-1e3, -40], np.eye(2)), [1, 1]).eval()
    assert tail_logp == pytest.approx(log_ndtr([-1e3, -40]).sum(), abs=1e-3)


def test_a_covariance_for_each_row_and_invalid_ones():
    rho = pt.vector()
    cov = pt.switch(np.eye(2), 1, rho[:, None, None])
    logp = pm.logp(nnbm.MvProbit.dist(0, cov), np.array([[1, 1], [1, 0]])[:, None])
    actual = logp.eval({rho: [-0.9, 0.5, 1.5]})
    equal_sign_probability = 0.25 + np.arcsin([-0.9, 0.5]) / (2 * np.pi)
    assert actual[:, :2] == pytest.approx(
        np.log([equal_sign_probability, 0.5 - equal_sign_probability]), abs=1e-3
    )
    assert (actual[:, 2] == -np.inf).all()


@pytest.mark.parametrize("offset", [0, 30])
def test_the_gradient_matches_finite_differences(offset):
    y = np.array([[0, 0, 0.4, 1], [0.2, np.nan, 0, 0], [1, 1, 0, 1], [0.1, 0.2, 0.3, 0.4]])
    theta, weight = pt.vector(shape=(20,)), np.array([1, -2, 0.5, 3])
    factor = theta[4:].reshape((4, 4))
    dist = nnbm.CensoredMvNormal.dist(theta[:4], factor @ factor.T + np.eye(4), upper=1)
    total = pm.logp(dist, y) @ weight
    logp_and_gradient = pytensor.function([theta], [total, pt.grad(total, theta)])
    point = np.random.default_rng(0).normal(size=20) + offset * (np.arange(20) < 4)
    steps = [
        (logp_and_gradient(point + h)[0] - logp_and_gradient(point - h)[0]) / 2e-5
        for h in 1e-5 * np.eye(20)
    ]
    assert logp_and_gradient(point)[1] == pytest.approx(steps, abs=0.01)
    with pytest.raises(NotImplementedError, match="second derivative"):
        pt.grad(pt.grad(total, theta)[0], theta)


def test_draws_follow_logp():
    mu, cov = [0.3, -0.5, 0], [[1, 0.6, -0.3], [0.6, 1, 0], [-0.3, 0, 1]]
    patterns = np.array(list(itertools.product([0, 1], repeat=3)))
    p = np.exp(pm.logp(nnbm.MvProbit.dist(mu, cov), patterns).eval())
    assert p.sum() == pytest.approx(1, abs=1e-3)
    for kind in nnbm.MvProbit, nnbm.CensoredMvNormal:
        draws = pm.draw(kind.dist(mu, cov, size=(4, 5000)), random_seed=0)
        assert draws.min() == 0
        assert_mean(((draws[:, :, None] > 0) == patterns).all(-1), p)
    assert pm.draw(nnbm.CensoredMvNormal.dist(0, COV, upper=np.ones((3, 2)))).shape == (3, 2)


def compute_model_logp(kind, observed, **parameters):
    with pm.Model() as model:
        kind("y", **{"cov": COV} | parameters, observed=observed)
    return model.compile_logp()({})


def test_observed_accepts_common_containers_and_dtypes():
    expected = compute_model_logp(nnbm.MvProbit, np.array([[1, 0], [np.nan, 1]]), mu=[1, 0])
    assert expected == pytest.approx(
        compute_one_factor_reference(np.sqrt([0.5, 0.5]), [-1, -np.inf], [np.inf, 0])[1]
        - np.log(2),
        abs=1e-3,
    )
    frame = pd.DataFrame({"a": [True, None], "b": [False, True]}, dtype="boolean")
    for observed in frame, [[1, 0], [None, 1]], np.ma.masked_equal([[1, 0], [9, 1]], 9):
        assert compute_model_logp(nnbm.MvProbit, observed, mu=[1, 0]) == expected
    assert compute_model_logp(nnbm.MvProbit, frame, mu=pd.Series({"b": 0, "a": 1})) == expected
    y = np.array([[0.1, 0.5], [0.7, 0.1]])
    single, double = (
        compute_model_logp(nnbm.CensoredMvNormal, v, lower=0.1, upper=0.7)
        for v in (np.float32(y), y)
    )
    assert single == double


def test_new_data_may_have_more_rows():
    with pm.Model() as model:
        nnbm.MvProbit("y", cov=COV, observed=pm.Data("data", np.ones((1, 2))))
        logp = model.compile_logp()
        pm.set_data({"data": np.ones((3, 2))})
    assert logp({}) == pytest.approx(3 * np.log(1 / 3), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "observed", "parameters", "message"),
    [
        (nnbm.MvProbit, [[1, -1]], {}, r"observed\[0, 1\] is -1"),
        (nnbm.MvProbit, [[1, 0, 1]], {}, "must agree"),
        (nnbm.MvProbit, [[1, 0]], {"mu": [0, 0, 0]}, "mu has length 3"),
        (nnbm.MvProbit, [[1, 0]], {"cov": np.ones((2, 2))}, "singular"),
        (nnbm.MvProbit, [[1, 0]], {"tau": COV}, "exactly one"),
        (nnbm.MvProbit, np.ones(101), {"cov": np.eye(101)}, "limit of 100"),
        (
            nnbm.MvProbit,
            [[1, 3]],
            {"cutpoints": [0, 1]},
            "is 3, but must be an integer from 0 to 2",
        ),
        (nnbm.MvProbit, [[1, 0]], {"cutpoints": [1, 1]}, "cutpoints must increase"),
        (nnbm.MvProbit, [[1, 0]], {"cutpoints": np.zeros((3, 1))}, "cutpoints has length 3"),
        (nnbm.CensoredMvNormal, np.zeros(101), {"cov": np.eye(101)}, "101 outcomes"),
        (nnbm.CensoredMvNormal, [[1, -1]], {}, "beyond lower"),
        (nnbm.CensoredMvNormal, [[1, 1]], {"lower": 1, "upper": 1}, "crossed"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(kind, observed, parameters, message):
    with pytest.raises(ValueError, match=message):
        compute_model_logp(kind, observed, **parameters)


def test_an_unobserved_variable_gives_draws_but_no_posterior():
    with pm.Model() as model:
        nnbm.CensoredMvNormal("y", cov=COV)
        assert pm.sample_prior_predictive(5).prior["y"].shape == (1, 5, 2)
    with pytest.raises(NotImplementedError, match="need observed"):
        model.logp()
    assert pm.observe(model, {"y": [0, 0]}).compile_logp()({}) == pytest.approx(
        -np.log(3), abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sampler"), [(nnbm.MvProbit, "nutpie"), (nnbm.CensoredMvNormal, "pymc")]
)
def test_a_posterior_matches_a_grid_and_supports_predictions_and_loo(kind, sampler):
    """Signs alone, or rows that are censored twice or not at all, have closed forms."""
    if sampler == "nutpie":
        pytest.importorskip("nutpie")
    y = pm.draw(kind.dist(0, COV, size=120), random_seed=0)
    rho = np.linspace(-0.999, 0.999, 2001)[:, None]
    signs = np.where((y[:, 0] > 0) == (y[:, 1] > 0), 1, -1)
    terms = np.log(0.25 + signs * np.arcsin(rho) / (2 * np.pi))
    if kind is nnbm.CensoredMvNormal:
        high, low, sd = y.max(1), y.min(1), np.sqrt(1 - rho**2)
        other = np.where(
            low > 0, stats.norm.logpdf(low, rho * high, sd), log_ndtr(-rho * high / sd)
        )
        terms = np.where(high > 0, other, terms)
    with pm.Model(coords={"row": range(125), "outcome": ["a", "b"]}):
        r = pm.Uniform("rho", -1, 1)
        observed = np.vstack([y, [[0, np.nan]] * 5])
        kind("y", cov=[[1, r], [r, 1]], observed=observed, dims=("row", "outcome"))
        idata = pm.sample(
            700, tune=300, chains=2, cores=1, nuts_sampler=sampler, random_seed=0, progressbar=False
        )
        pm.compute_log_likelihood(idata, progressbar=False)
        predicted = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
    assert_mean(idata.posterior["rho"].values, softmax(terms.sum(1)) @ rho, min_ess=300)
    assert predicted.posterior_predictive["y"].shape == (2, 700, 125, 2)
    assert idata.log_likelihood["y"].shape == (2, 700, 125)
    # ArviZ refuses rows whose likelihood is the same in every draw, as the last five are.
    assert (az.loo(idata.isel(row=slice(120)), pointwise=True).pareto_k < 0.7).all()


@pytest.mark.parametrize("mode", [None, pytest.param("NUMBA", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tail_offset", [0, 6], ids=["quadrature alone", "some rows in a tail"])
def test_small_probits_are_nearly_exact_with_their_gradient(mode, tail_offset):
    rng = np.random.default_rng(tail_offset)
    mu, y = rng.normal(0, 0.3, (30, 3)), rng.choice([0, 1, np.nan], (30, 3))
    mu[0] += tail_offset * np.where(y[0] == 1, -1, 1)
    cov, log_p = compute_one_factor_reference(
        np.array([0.9, -0.6, 0.8]), *compute_orthant_bounds(y, mu)
    )
    scale = np.array([0.5, 1, 3])
    inputs, point = [pt.matrix(), pt.matrix()], [mu * scale, cov * scale * scale[:, None]]
    logp = pm.logp(nnbm.MvProbit.dist(inputs[0], (inputs[1] + inputs[1].T) / 2), y)
    evaluate = pytensor.function(inputs, [logp, *pt.grad(logp[1:].sum(), inputs)], mode=mode)
    value, *gradients = evaluate(*point)
    assert value[1:] == pytest.approx(log_p[1:], abs=1e-5)
    assert value[0] == pytest.approx(log_p[0], abs=0.01)
    steps = [1e-7 * rng.normal(size=v.shape) for v in point]
    change = (evaluate(*map(np.add, point, steps))[0] - value)[1:].sum()
    assert change == pytest.approx(sum(map(np.vdot, gradients, steps)), rel=1e-3)


@pytest.mark.slow
def test_jax_gradient_matches_pytensor():
    jax = pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_logp

    with pm.Model() as model:
        mu, rho = pm.Normal("mu", shape=2), pm.Uniform("rho", -1, 1)
        nnbm.CensoredMvNormal("y", mu, [[1, rho], [rho, 1]], observed=[[0, 0], [1, 0], [0, np.nan]])
    point = {"mu": np.array([0.3, -0.2]), "rho_interval__": np.array(0.4)}
    actual = jax.grad(get_jaxified_logp(model))(list(point.values()))
    assert np.hstack(actual) == pytest.approx(model.compile_dlogp()(point))
