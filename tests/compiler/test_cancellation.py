"""Large locations and tiny scales, which expanded squares would lose to rounding."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from oracles import assert_mean
from scipy import stats
from scipy.optimize import LinearConstraint
from stepping import sample_model

import pymc_nnbm as nnbm
from pymc_nnbm.distributions.variable import BoxTransform

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SCALE_PRIORS = {
    "half_cauchy": (lambda: pm.HalfCauchy("tau", 5), stats.halfcauchy(0, 5)),
    "half_normal": (lambda: pm.HalfNormal("tau", 1), stats.halfnorm()),
    "vague_log_normal": (lambda: pm.LogNormal("tau", 0, 10), stats.lognorm(10)),
}


def integrate_hierarchy(y, errors, mean_sd, scale_prior):
    """Return the expectations of `summarize_hierarchy`, by quadrature over log tau."""
    log_tau = np.linspace(-70, 12, 8001)
    variance = errors**2 + np.exp(2 * log_tau)[:, None]
    precision, linear = (1 / variance).sum(1) + mean_sd**-2, (y / variance).sum(1)
    log_weight = (
        linear**2 / precision - np.log(precision) - (y**2 / variance + np.log(variance)).sum(1)
    )
    weight = np.exp(log_weight / 2 + log_tau + scale_prior.logpdf(np.exp(log_tau)))
    weight, mean = weight / weight.sum(), linear / precision
    quantiles = np.interp([0.05, 0.95], weight.cumsum() - weight / 2, log_tau)
    first = mean + (y[0] - mean) * np.exp(2 * log_tau) / variance[:, 0]
    moments = weight @ np.c_[mean, mean**2 + 1 / precision, first, log_tau]
    return [*moments, 0.05, 0.95], quantiles


def summarize_hierarchy(draws, offset, quantiles):
    mean, log_tau = draws["mu"].values - offset, np.log(draws["tau"].values)
    columns = mean, mean**2, draws["x"].values[..., 0] - offset, log_tau
    return np.stack([*columns, *(log_tau < v for v in quantiles)], -1)


def check_eight_schools(is_centered, prior, offsets, seeds):
    declare_scale, scale_prior = SCALE_PRIORS[prior]
    expected, quantiles = integrate_hierarchy(EFFECTS, ERRORS, 5, scale_prior)
    with pm.Model():
        offset = pm.Data("offset", 0.0)
        mu, tau = pm.Normal("mu", offset, 5), declare_scale()
        if is_centered:
            x = pm.Normal("x", mu, tau, shape=8)
        else:
            x = pm.Deterministic("x", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", x, ERRORS, observed=pm.Data("data", EFFECTS))
        step = nnbm.ReflectiveSlice()
        for value in offsets:
            pm.set_data({"offset": value, "data": EFFECTS + value})
            for seed in seeds:
                draws = sample_model(step=step, random_seed=seed).posterior
                assert_mean(summarize_hierarchy(draws, value, quantiles), expected, 200)


def test_centered_eight_schools_with_a_vague_scale():
    check_eight_schools(True, "vague_log_normal", [0, 1e8], [0])


@pytest.mark.slow
@pytest.mark.parametrize("prior", SCALE_PRIORS)
@pytest.mark.parametrize("is_centered", [True, False])
def test_eight_schools_at_any_offset(is_centered, prior):
    check_eight_schools(is_centered, prior, [0, 1e4, 1e8], range(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "prior"),
    [(1e3, "half_normal"), (1e9, "vague_log_normal")],
)
def test_a_hyperparameter_as_a_remote_mean(offset, prior):
    y, (declare_scale, scale_prior) = np.array([1, -1, 0.5, 0, -1.1, 0.7]), SCALE_PRIORS[prior]
    expected, quantiles = integrate_hierarchy(y, np.ones(6), 100, scale_prior)
    with pm.Model():
        mu, tau = pm.Normal("mu", offset, 100), declare_scale()
        x = nnbm.RectifiedGaussian("x", mu=mu, cov=tau**2 * np.eye(6))
        pm.Normal("y", x, 1, observed=offset + y)
        step = nnbm.ReflectiveSlice()
        for seed in range(4):
            draws = sample_model(chains=4, step=step, random_seed=seed).posterior
            assert_mean(summarize_hierarchy(draws, offset, quantiles), expected)


@pytest.mark.parametrize("noise", [1e-8, 1e-10])
def test_a_regression_with_tiny_noise(noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 3))
    y = X @ [1, 2, 3] + noise * rng.normal(size=50)
    with pm.Model():
        beta = nnbm.RectifiedGaussian("beta", 0.01 * np.eye(3))
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma"), observed=y)
        draws = sample_model().posterior
    estimate = np.linalg.lstsq(X, y)[0]
    variance = np.sum((y - X @ estimate) ** 2) / 44
    errors = (draws["beta"].values - estimate) / np.sqrt(variance * np.diag(np.linalg.inv(X.T @ X)))
    assert_mean(np.dstack([errors, errors**2, draws["sigma"] ** 2 / variance]), [0] * 3 + [1] * 4)


@pytest.mark.slow
def test_a_scale_below_the_resolution_of_float64_is_rejected():
    with pm.Model(), pytest.raises(FloatingPointError, match="too small for float64"):
        x = pm.Normal("x", pm.Normal("mu", 0, 5), pm.LogNormal("tau", -30, 10), shape=8)
        pm.Normal("y", x, ERRORS, observed=EFFECTS)
        sample_model()


INCREASING = LinearConstraint(np.diff(np.eye(3), axis=0), 0, np.inf)


@pytest.mark.parametrize(
    "arguments",
    [
        {"A": np.zeros((3, 3)), "upper": 1e20, "constraints": INCREASING},
        {"A": np.eye(3), "lower": [-1e20, -1e15, -np.inf], "upper": [1e20, np.inf, 1e12]},
    ],
    ids=["ordering", "box"],
)
def test_a_huge_bound_behaves_like_no_bound(arguments):
    y = np.array([1, 0.5, 2])
    with pm.Model():
        pm.Normal("y", nnbm.RectifiedGaussian("x", **arguments), 1, observed=y)
        draws = sample_model().posterior["x"].values
    variance = 1 / (1 + np.diag(arguments["A"]))
    expected = np.random.default_rng(0).normal(y * variance, variance**0.5, (2_000_000, 3))
    if "constraints" in arguments:
        expected = expected[(np.diff(expected, prepend=0) > 0).all(1)]
    assert_mean(np.dstack([draws, draws**2]), np.c_[expected, expected**2].mean(0), atol=0.01)


def test_a_transform_that_loses_the_posterior_to_rounding_is_rejected():
    with pm.Model(), pytest.raises(ValueError, match="Make a huge bound infinite"):
        pm.Normal("y", pm.Uniform("x", -1e20, 1e20, shape=3), 1, observed=[1, 0.5, 2])
        sample_model()


def test_the_transform_between_bounds_that_straddle_zero_has_the_right_jacobian():
    lower, upper = np.array([-2, -3, -np.inf, 1, -np.inf]), np.array([5, np.inf, 4, 2, np.inf])
    x = nnbm.RectifiedGaussian.dist(np.eye(5), lower=lower, upper=upper)
    transform, y = BoxTransform(), pt.vector("y")
    value = transform.backward(y, *x.owner.inputs)
    outputs = [
        transform.forward(value, *x.owner.inputs) - y,
        transform.log_jac_det(y, *x.owner.inputs) - pt.log(pt.grad(value.sum(), y)).sum(),
    ]
    function = pytensor.function([y], outputs, mode="FAST_COMPILE")
    for point in [np.zeros(5), *np.random.default_rng(0).normal(0, 3, (5, 5))]:
        assert np.abs(np.hstack(function(point))).max() < 1e-9


@pytest.mark.slow
def test_a_positive_mean_that_starts_far_from_the_data():
    y, sigma = np.array([0.3, -1, 0.8, 0.1]), np.linspace(1e-3, 6, 3000)
    variance = 1 + np.outer([1, 2], sigma) ** 2
    weight = np.exp(-(sigma**2) / 2 - 1.5 * np.log(variance) - 2 * y.var() / variance).sum(0)
    with pm.Model():
        noise = pm.HalfNormal("s") * (1 + pm.Bernoulli("k", 0.5))
        x = pm.Normal("x", pm.Gamma("mu", mu=1e9, sigma=1e8), 1, shape=4)
        pm.Normal("y", x, noise, observed=1.1e9 + y)
        draws = sample_model(500, tune=100).posterior
    expected = np.average(sigma, weights=weight), y.mean()
    assert_mean(np.dstack([draws["s"], draws["mu"] - 1.1e9]), expected, 200)
