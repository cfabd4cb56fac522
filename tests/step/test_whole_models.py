"""The step on models in which x is not the only unknown."""

import numpy as np
import pymc as pm
import pytest
import whole_models
from oracles import P, assert_matches, assert_mean, compute_ess, integrate_on_grid, make_quadratic
from scipy import stats
from stepping import get_variable_names, sample_model

import pymc_nnbm as nnbm

B = 50 * np.array([[1.0, 2], [2, 1]]), np.array([50.0, 50])
K, Y = np.array([[1.0, 0.5], [0.2, 1.5], [1.0, 1.0]]), np.array([0.9, 0.7, 1.2])


def test_the_step_selects_coupled_continuous_variables():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *P)
        noise = pm.HalfNormal("sigma") * (1 + pm.Bernoulli("k", 0.5))
        pm.Normal("y", pm.Normal("c") + K @ x, noise, observed=Y)
        pm.Normal("apart")
        assert get_variable_names(nnbm.ReflectiveSlice()) == {"x", "sigma", "c"}
        assert get_variable_names(nnbm.ReflectiveSlice([x])) == {"x"}


# name: (a built-in prior for two coordinates, its log density, a box that holds the mass)
BUILTIN_PRIORS = {
    "HalfNormal": (
        lambda: pm.HalfNormal("x", 2, shape=2),
        make_quadratic(np.eye(2) / 4, [0, 0]),
        0,
        5,
    ),
    "Exponential": (
        lambda: pm.Exponential("x", [1, 2]),
        make_quadratic(0 * np.eye(2), [-1, -2]),
        0,
        5,
    ),
    "Uniform": (lambda: pm.Uniform("x", -1, 0.5, shape=2), lambda x: 0, -1, 0.5),
    "Normal": (lambda: pm.Normal("x", 1, shape=2), make_quadratic(np.eye(2), [1, 1]), -5, 5),
    "MvNormal": (lambda: pm.MvNormal("x", 0, tau=P[0]), make_quadratic(P[0], [0, 0]), -5, 5),
    "TruncatedNormal": (
        lambda: pm.TruncatedNormal("x", 1, 1, upper=0.4, shape=2),
        make_quadratic(np.eye(2), [1, 1]),
        -5,
        0.4,
    ),
}


@pytest.mark.parametrize("name", BUILTIN_PRIORS)
def test_builtin_quadratic_priors_get_exact_moves(name):
    declare, log_prior, low, high = BUILTIN_PRIORS[name]
    with pm.Model():
        pm.Normal("y", K @ declare(), 0.7, observed=Y)
        step = nnbm.ReflectiveSlice()
        draws = sample_model(step=step).posterior["x"]
    assert step._blocks[0].sampler.shared.density.is_fixed_quadratic
    likelihood = make_quadratic(K.T @ K / 0.49, K.T @ Y / 0.49)
    assert_matches(
        draws, integrate_on_grid(lambda x: log_prior(x) + likelihood(x), [low] * 2, [high] * 2)
    )


@pytest.mark.parametrize("likelihood", ["normal", pytest.param("student", marks=pytest.mark.slow)])
def test_an_intercept_and_unknown_noise_match_quadrature(likelihood):
    t, y = np.array([3.0, 4, 5, 6, 7]), np.array([1.0, 0.6, 1.9, 1.5, 2.4])
    with pm.Model():
        mean = pm.Normal("c", 0, 1) + t * nnbm.RectifiedGaussian("x", [[4.0]])
        sigma = pm.LogNormal("sigma", -1, 0.4)
        if likelihood == "normal":
            pm.Normal("y", mean, sigma, observed=y)
        else:
            pm.StudentT("y", nu=4, mu=mean, sigma=sigma, observed=y)
        draws = sample_model().posterior
    noise = stats.norm() if likelihood == "normal" else stats.t(4)

    def compute_log_density(position):
        x, c, log_sigma = position.T[..., None]
        log_terms = noise.logpdf((y - c - t * x) / np.exp(log_sigma)) - log_sigma
        return log_terms.sum(1) - (2 * x**2 + c**2 / 2 + (log_sigma + 1) ** 2 / 0.32)[:, 0]

    position = np.stack([draws["x"][..., 0], draws["c"], np.log(draws["sigma"])], -1)
    assert_matches(
        position, integrate_on_grid(compute_log_density, [0, -3.5, -3], [1.2, 3.5, 1], 10)
    )


def test_a_funnel_without_data_keeps_its_prior():
    steps = np.diff(np.eye(60), axis=0)
    with pm.Model():
        nnbm.RectifiedGaussian(
            "x", pm.LogNormal("tau", 0, 3) * (steps.T @ steps + 0.1 * np.eye(60))
        )
        log_tau = np.log(sample_model().posterior["tau"])
    assert_mean(np.stack([log_tau, log_tau**2, log_tau > 5], -1), [0, 9, stats.norm.sf(5 / 3)])


@pytest.mark.slow
def test_noncentered_eight_schools():
    y, sd = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model():
        effect = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
        pm.Normal("y", effect, sd, observed=y)
        draws = sample_model(2000).posterior

    def compute_log_density(position):
        mu, tau = position[:, :1], np.exp(position[:, 1:])
        prior = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5) + np.log(tau)
        return prior[:, 0] + stats.norm.logpdf(y, mu, np.hypot(sd, tau)).sum(1)

    position = np.stack([draws["mu"], np.log(draws["tau"])], -1)
    assert_matches(position, integrate_on_grid(compute_log_density, [-20, -14], [25, 6]))


@pytest.mark.parametrize("step", [None, "ours"])
def test_modes_that_need_two_variables_to_move(step):
    def draw_x():
        return sample_model(step=step and nnbm.ReflectiveSlice()).posterior["x"].values

    with pm.Model():
        x, v = nnbm.RectifiedGaussian("x", *B), nnbm.RectifiedGaussian("v", *B)
        pm.Normal("y", x - v, 0.1, observed=[0, 0])
        assert_mean(np.diff(draw_x()) < 0, 0.5)
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *B)
        pm.Normal("y", pm.Normal("c") + x[0], 0.1, observed=[0.1] * 4)
        draws = draw_x()
    exact = integrate_on_grid(
        lambda x: make_quadratic(*B)(x) - (x[:, 0] - 0.1) ** 2 / 2.005, [0, 0], [2, 2]
    )
    assert_mean(np.diff(draws) < 0, exact.mean(lambda x: x[:, 0] > x[:, 1]))


def test_a_mode_that_needs_a_hyperparameter_to_move():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *B)
        pm.Normal("y", pm.LogNormal("gain") * (0.2 + x[0]), 0.01, observed=0.6)
        draws = sample_model().posterior["x"].values
    gain = stats.lognorm(1)
    exact = integrate_on_grid(
        lambda x: (
            make_quadratic(*B)(x) + gain.logpdf(0.6 / (0.2 + x[:, 0])) - np.log(0.2 + x[:, 0])
        ),
        [0, 0],
        [2, 2],
    )
    assert_mean(np.diff(draws) < 0, exact.mean(lambda x: x[:, 0] > x[:, 1]))


@pytest.mark.slow
def test_default_sampling_accounts_for_the_sign_of_a_scale():
    with pm.Model():
        A = -pm.LogNormal("s", np.log(40), 0.005) * np.array([[1, 0.9], [0.9, 1]])
        nnbm.RectifiedGaussian("x", A, -38, upper=1)
        x = sample_model(500, step=None, tune=200).posterior["x"].values
    assert_mean(x.sum(-1) > 1, 0.5, min_ess=200)


def test_default_sampling_assigns_the_same_steps_outside_the_model_context():
    with pm.Model() as model:
        nnbm.RectifiedGaussian("x", *B)
        ordered = pm.distributions.transforms.ordered
        nnbm.RectifiedGaussian("v", np.ones((2, 2)), transform=ordered, initval=[0.5, 1])
    steps = pm.sampling.mcmc.assign_step_methods(model)[1]
    assert [v.name for v in steps[nnbm.ReflectiveSlice]] == ["x_log__"]


@pytest.mark.parametrize("prior", [P, B])
def test_sampling_state_replays_a_chain(prior):
    with pm.Model() as model:
        x = nnbm.RectifiedGaussian("x", *prior)
        pm.Normal("y", K @ x, pm.HalfNormal("sigma"), observed=Y)
        step = nnbm.ReflectiveSlice(rng=1)

    def run_steps(point, count):
        for _ in range(count):
            point = step.step(point)[0]
        return point

    start = run_steps(model.initial_point(), 40)
    saved = step.sampling_state
    first = run_steps(start, 300)
    step.sampling_state = saved
    np.testing.assert_equal(run_steps(start, 300), first)


def test_a_mean_far_from_zero_keeps_its_precision():
    y = 1e9 + np.random.default_rng(0).normal(size=50)
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", mu=[1e9], cov=[[1e6]])
        pm.Normal("y", x, pm.HalfFlat("sigma"), observed=y)
        draws = sample_model().posterior
    assert_mean(draws["x"] - 1e9, (y - 1e9).mean())
    assert_mean(draws["sigma"] ** 2, 50 * y.var() / 46)


@pytest.mark.slow
@pytest.mark.parametrize("name", whole_models.WHOLE)
def test_whole_models_agree_with_nutpie(name):
    nutpie = pytest.importorskip("nutpie")
    with pm.Model():
        variable_names = whole_models.WHOLE[name]()
        actual = sample_model(2000).posterior
    with pm.Model() as model:
        whole_models.WHOLE[name](stock=True)
    settings = {"draws": 3000, "chains": 2, "cores": 1, "seed": 0, "progress_bar": False}
    expected = nutpie.sample(nutpie.compile_pymc_model(model), **settings).posterior
    for variable in variable_names:
        center = expected[variable].values.mean((0, 1))
        for statistic in lambda x: x, np.abs:
            deviations = [statistic(v[variable].values - center) for v in (actual, expected)]
            error = np.hypot(*(v.std((0, 1)).ravel() / np.sqrt(compute_ess(v)) for v in deviations))
            assert compute_ess(deviations[0]).min() > 800
            assert (
                np.abs(deviations[0].mean((0, 1)) - deviations[1].mean((0, 1))).ravel() / error
            ).max() < 4.5


def test_data_that_are_fitted_exactly_are_rejected_with_the_cause():
    X = 2 + np.random.default_rng(0).normal(size=(60, 4))
    with pm.Model():
        beta = nnbm.RectifiedGaussian("beta", np.eye(4) / pm.LogNormal("scale", -0.5, 1) ** 2)
        pm.Normal("y", pm.Normal("c", 0, 3) + X @ beta, pm.HalfNormal("sigma"), observed=[0] * 60)
        with pytest.raises(ValueError, match="fits the data exactly"):
            sample_model(100, 1)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 60])
@pytest.mark.parametrize("kind", ["regression", "hierarchy"])
def test_simulation_based_calibration(kind, rows):
    """The true value's rank among posterior draws is uniform when data come from the prior."""
    rng = np.random.default_rng(0)
    X, group = 2 + rng.normal(size=(rows, 4)), np.arange(rows) % 3
    with pm.Model() as model:
        scale = pm.LogNormal("scale", -0.5, 1)
        if kind == "regression":
            mean = X @ nnbm.RectifiedGaussian("beta", np.eye(4) / scale**2)
        else:
            mu = pm.Normal("mu", 0.3, 0.5, shape=4)
            beta = nnbm.RectifiedGaussian("beta", mu=mu, cov=scale**2 * np.eye(4), shape=(3, 4))
            mean = (X * beta[group]).sum(1)
        y = pm.Normal(
            "y",
            pm.Normal("c", 0, 3) + mean,
            pm.HalfNormal("sigma"),
            observed=pm.Data("data", np.zeros(rows)),
        )
        *truths, data = pm.draw([*model.free_RVs, y], draws=80, random_seed=1)
        pm.set_data({"data": data[0]})
        step, ranks = nnbm.ReflectiveSlice(), []
        for k in range(80):
            pm.set_data({"data": data[k]})
            posterior = sample_model(57, 1, step=step, random_seed=k).posterior
            ranks.append(
                [
                    (posterior[rv.name].values.reshape(57, -1)[::3, 0] < expected[k].flat[0]).sum()
                    for rv, expected in zip(model.free_RVs, truths, strict=True)
                ]
            )
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 4, minlength=5)).pvalue > 0.001
