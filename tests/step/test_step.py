"""`ReflectiveSlice` against quadrature, in models of every kind that it supports."""

import pickle

import cloudpickle
import numpy as np
import problems
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import (
    P_MEAN,
    UNEQUAL_MODES,
    P,
    assert_matches,
    assert_mean,
    compute_rhat,
    integrate_on_grid,
    make_quadratic,
)
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import special, stats
from stepping import sample_model

import pymc_nnbm as nnbm

BIMODAL = 20 * np.array([[1.0, 2], [2, 1]]), np.array([20.0, 19.5])
PRIORS = {"definite": P, "bimodal": BIMODAL}
K = np.array([[1.0, 0.5], [0.2, 1.5], [1.0, 1.0]])
Y = np.array([0.9, 0.7, 1.2])
COUNTS = np.array([3, 0, 5])


def mark_slow_except(names, *fast_names):
    return [
        name if name in fast_names else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


class BlackBox(Op):
    """A log likelihood with no gradient."""

    __props__ = ()
    gufunc_signature = "(n)->()"

    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-3 * abs(inputs[0].sum() - 1))


# name: (how to add it to a model, the same log likelihood in NumPy)
LIKELIHOODS = {
    "normal": (
        lambda x: pm.Normal("y", K @ x, 0.7, observed=Y),
        lambda x: stats.norm.logpdf(Y, x @ K.T, 0.7).sum(1),
    ),
    "poisson": (
        lambda x: pm.Poisson("y", 2 * K @ x, observed=COUNTS),
        lambda x: stats.poisson.logpmf(COUNTS, 2 * x @ K.T).sum(1),
    ),
    "student": (
        lambda x: pm.StudentT("y", nu=3, mu=K @ x, sigma=0.3, observed=Y),
        lambda x: stats.t.logpdf(Y, 3, x @ K.T, 0.3).sum(1),
    ),
    "laplace": (
        lambda x: pm.Laplace("y", K @ x, 0.4, observed=Y),
        lambda x: stats.laplace.logpdf(Y, x @ K.T, 0.4).sum(1),
    ),
    "logistic": (
        lambda x: pm.Bernoulli("y", logit_p=3 * K @ x - 2, observed=[1, 0, 1]),
        lambda x: special.log_expit((3 * x @ K.T - 2) * [1, -1, 1]).sum(1),
    ),
    "two_roots": (
        lambda x: pm.Normal("y", (x[0] - 0.7) ** 2, 0.02, observed=0.3),
        lambda x: stats.norm.logpdf(0.3, (x[:, 0] - 0.7) ** 2, 0.02),
    ),
    "forbidden": (
        lambda x: pm.Potential("y", pt.switch(x[0] > 1.2, -np.inf, pt.log(1.2 - x[1]))),
        lambda x: np.where((x < 1.2).all(1), np.log(np.abs(1.2 - x[:, 1])), -np.inf),
    ),
    "hard_constraints": (
        lambda x: pm.Potential("y", pt.switch((x[0] < 0.3) & (x[1] > 0.9), -pt.log(x[1]), -np.inf)),
        lambda x: np.where((x[:, 0] < 0.3) & (x[:, 1] > 0.9), -np.log(x[:, 1]), -np.inf),
    ),
    "black_box": (
        lambda x: pm.Potential("y", BlackBox()(x)),
        lambda x: -3 * np.abs(x.sum(1) - 1),
    ),
}


@pytest.mark.filterwarnings("ignore:Numba will use object mode to run BlackBox")
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("likelihood", mark_slow_except(LIKELIHOODS, "normal", "student"))
def test_posterior_matches_quadrature(prior, likelihood):
    declare, log_likelihood = LIKELIHOODS[likelihood]
    with pm.Model():
        declare(nnbm.RectifiedGaussian("x", *PRIORS[prior]))
        draws = sample_model().posterior["x"]
    reference = integrate_on_grid(
        lambda x: make_quadratic(*PRIORS[prior])(x) + log_likelihood(x), [0, 0], [6, 6], 80
    )
    assert_matches(draws, reference)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("likelihood", mark_slow_except(["normal", "student"], "normal"))
def test_unknown_noise_matches_quadrature(prior, likelihood):
    levels = np.array([0.15, 0.4, 1.5])
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *PRIORS[prior])
        sigma = pt.as_tensor(levels)[pm.Categorical("level", np.ones(3) / 3)]
        if likelihood == "normal":
            pm.Normal("y", K @ x, sigma, observed=Y)
        else:
            pm.StudentT("y", nu=4, mu=K @ x, sigma=sigma, observed=Y)
        draws = sample_model(2000, tune=400).posterior["x"]
    noise = stats.norm() if likelihood == "normal" else stats.t(4)

    def compute_log_density(x):
        log_terms = [(noise.logpdf((Y - x @ K.T) / s) - np.log(s)).sum(1) for s in levels]
        return make_quadratic(*PRIORS[prior])(x) + special.logsumexp(log_terms, axis=0)

    assert_matches(draws, integrate_on_grid(compute_log_density, [0, 0], [6, 6]))


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("likelihood", mark_slow_except(["normal", "poisson"], "normal"))
def test_independent_rows_are_sampled_one_by_one(prior, likelihood):
    data = np.array([[3, 0, 5], [0, 2, 1], [1, 1, 1]])
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *PRIORS[prior], shape=(3, 2))
        if likelihood == "normal":
            pm.Normal("y", x @ K.T, 2.0, observed=data)
        else:
            pm.Poisson("y", x @ K.T, observed=data)
        step = nnbm.ReflectiveSlice()
        draws = sample_model(step=step).posterior["x"].values
    assert step._blocks[0].sampler.shared.density.n == 2
    for row, y in enumerate(data):

        def compute_log_density(x, y=y):
            rate = x @ K.T
            log_terms = (
                stats.norm.logpdf(y, rate, 2) if likelihood == "normal" else y * np.log(rate) - rate
            )
            return make_quadratic(*PRIORS[prior])(x) + log_terms.sum(1)

        assert_matches(draws[:, :, row], integrate_on_grid(compute_log_density, [0, 0], [7, 7]))


@pytest.mark.slow
def test_an_invalid_row_does_not_block_the_others():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *P, shape=(12, 2))
        pm.Poisson("y", x - 1, observed=np.zeros((12, 2), int))
        draws = sample_model(1000, 1, initvals={"x": np.full((12, 2), 2.0)}).posterior["x"].values
    assert_matches(
        draws[0].swapaxes(0, 1), integrate_on_grid(make_quadratic(P[0], P[1] - 1), [1, 1], [7, 7])
    )


@pytest.mark.slow
def test_an_ordering_constraint_gives_order_statistics():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", A=np.eye(8), initval=np.linspace(0.1, 2, 8))
        pm.Potential("ordered", pt.switch(pt.all(pt.diff(x) > 0), 0, -np.inf))
        draws = sample_model().posterior["x"]
    quantile_levels = (np.arange(20_000) + 0.5) / 20_000
    ranks = stats.beta.pdf(quantile_levels[:, None], np.arange(1, 9), np.arange(8, 0, -1))
    assert_mean(
        draws, stats.halfnorm.ppf(quantile_levels) @ ranks / len(quantile_levels), min_ess=200
    )


@pytest.mark.slow
def test_more_modes_than_can_be_listed_keep_their_weights():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", A=np.eye(10) / 4)
        pm.Normal("y", (x - 2) ** 2, 0.1, observed=np.ones(10))
        draws = sample_model().posterior["x"].values
    marginal = integrate_on_grid(
        lambda x: -(x[:, 0] ** 2) / 8 - 50 * ((x[:, 0] - 2) ** 2 - 1) ** 2, [0], [4], 400
    )
    assert_mean(draws > 2, marginal.mean(lambda x: x > 2), min_ess=200)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["decays", "peaks"])
def test_interchangeable_components_switch_labels(shape):
    t = np.linspace(0, 8, 80)

    def compute_curve(x, exp):
        component = (
            (lambda c: exp(-c * t)) if shape == "decays" else (lambda c: exp(-10 * (t - c) ** 2))
        )
        return x[0] * component(x[1]) + x[2] * component(x[3])

    y = compute_curve([3, 0.6, 2, 5], np.exp) + 0.02 * np.random.default_rng(0).normal(size=80)
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", A=np.eye(4) / 25)
        pm.Normal("y", compute_curve(x, pt.exp), 0.02, observed=y)
        draws = sample_model(500).posterior["x"].values
    assert_mean(draws[..., 1] > draws[..., 3], 0.5)


@pytest.mark.slow
def test_a_pole_at_the_bound_is_sampled_in_proportion():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", A=np.eye(3))
        pm.Potential("sparse", -0.7 * pt.log(x))
        draws = sample_model().posterior["x"].values
    assert_mean(draws, stats.chi(0.3).mean())
    assert_mean(draws < 1e-4, stats.chi(0.3).cdf(1e-4))


def test_coupled_rows_are_sampled_jointly():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", A=[[1.0]], b=[0.5], shape=(2, 1))
        pm.Normal("y", x.sum(), 0.2, observed=1.0)
        draws = sample_model().posterior["x"][..., 0]
    assert_matches(
        draws, integrate_on_grid(make_quadratic(np.eye(2) + 25, [25.5, 25.5]), [0, 0], [3, 3])
    )


def test_two_factors_match_quadrature():
    with pm.Model():
        w = nnbm.RectifiedGaussian("w", A=[[1.0]], b=[0.0])
        h = nnbm.RectifiedGaussian("h", A=[[2.0]], b=[1.0])
        pm.Normal("y", w * h, 0.5, observed=[1.0])
        posterior = sample_model(3000, tune=100).posterior
    prior = make_quadratic(np.diag([1, 2]), [0, 1])
    reference = integrate_on_grid(lambda x: prior(x) - 2 * (x.prod(1) - 1) ** 2, [0, 0], [6, 6])
    assert_matches(np.concatenate([posterior["w"], posterior["h"]], -1), reference)


def test_mixed_bounds_match_quadrature():
    A = np.array([[-3.0, 1], [1, 2]])
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", A, [0.2, 1], lower=[-1, -np.inf], upper=[1, 0.5])
        pm.Normal("y", x[0], 1, observed=0.3)
        draws = sample_model().posterior["x"]
    assert_matches(
        draws, integrate_on_grid(make_quadratic(A + np.diag([1, 0]), [0.5, 1]), [-1, -6], [1, 0.5])
    )


def test_default_sampling_recovers_mode_weights_from_the_minor_mode():
    with pm.Model():
        nnbm.RectifiedGaussian("x", *UNEQUAL_MODES, initval=[0.01, 0.98])
        idata = sample_model(chains=4, step=None)
    x = idata.posterior["x"].values
    assert_mean(x[..., 0] > x[..., 1], 0.714, min_ess=1000, atol=0.001)
    assert compute_rhat(x).max() < 1.01
    assert {"reflections", "slice_energy"} <= set(idata.sample_stats)


@pytest.mark.parametrize("name", ["ring25", "competitive10"])
def test_reference_modes_mix(name):
    reference = problems.REFERENCES[name]
    with pm.Model():
        nnbm.RectifiedGaussian("x", *reference.build())
        x = sample_model(chains=4).posterior["x"].values
    assert compute_rhat(x).max() < 1.01
    assert_mean(
        x, reference.mean or problems.compute_competitive_means(10, 50, 0.03), 1000, atol=0.001
    )


def test_definite_priors_are_left_to_pymc():
    with pm.Model():
        definite = nnbm.RectifiedGaussian("a", *P)
        by_scale = nnbm.RectifiedGaussian("b", A=pm.HalfNormal("tau") * P[0])
        by_covariance = nnbm.RectifiedGaussian(
            "c", mu=0, cov=pt.diag(pm.HalfNormal("s", shape=2)), size=2
        )
        bimodal = nnbm.RectifiedGaussian("d", *BIMODAL)
        is_competent = [
            bool(nnbm.ReflectiveSlice.competence(rv, True))
            for rv in (definite, by_scale, by_covariance, bimodal)
        ]
    assert is_competent == [False, False, False, True]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_seed_fixes_the_draws_in_any_process(context):
    with pm.Model() as model:
        nnbm.RectifiedGaussian("x", P[0], pm.Data("b", P[1]))
        step = nnbm.ReflectiveSlice()
        serial = sample_model(step=step).posterior["x"].values
        parallel = sample_model(step=step, cores=2, mp_ctx=context).posterior["x"].values
    assert np.array_equal(serial, parallel)
    assert not np.array_equal(*serial)
    assert_mean(serial, P_MEAN)
    model, step = pickle.loads(cloudpickle.dumps((model, step)))
    with model:
        pm.set_data({"b": -P[1]})
        assert_mean(sample_model(step=step).posterior["x"], P_MEAN[::-1])


@pytest.mark.slow
def test_sampling_with_other_steps_and_a_progress_bar():
    with pm.Model():
        nnbm.RectifiedGaussian("u", *P)
        nnbm.RectifiedGaussian("v", *P, default_transform=None)
        pm.Normal("z")
        pm.Poisson("k", 3)
        idata = sample_model(2000, tune=300, progressbar=True)
    for name, mean in {"u": P_MEAN, "v": P_MEAN, "z": 0, "k": 3}.items():
        assert_mean(idata.posterior[name], mean)
    assert idata.sample_stats["energy"].ndim == idata.sample_stats["slice_energy"].ndim == 2


def test_interrupt_keeps_the_draws_so_far():
    def raise_interrupt(trace, draw):
        if len(trace) == 150:
            raise KeyboardInterrupt

    with pm.Model():
        nnbm.RectifiedGaussian("x", *P)
        assert (
            sample_model(chains=1, tune=100, callback=raise_interrupt).posterior.sizes["draw"] == 50
        )


def test_invalid_models_raise_descriptive_errors_before_sampling():
    with pm.Model():
        z = pm.StudentT("z", nu=3)
        with pytest.raises(ValueError, match="no free RectifiedGaussian"):
            nnbm.ReflectiveSlice()
        with pytest.raises(ValueError, match="z is not a RectifiedGaussian"):
            nnbm.ReflectiveSlice([z])
    with pm.Model(), pytest.raises(ValueError, match="outside the support"):
        nnbm.RectifiedGaussian("x", *P, initval=[-1, 1])
        nnbm.ReflectiveSlice()
    with pm.Model(), pytest.raises(ValueError, match="simplex"):
        nnbm.RectifiedGaussian("x", *P, default_transform=pm.distributions.transforms.simplex)
        nnbm.ReflectiveSlice()
    with pm.Model(), pytest.raises(ValueError, match="not finite"):
        pm.Normal("y", nnbm.RectifiedGaussian("x", *P), 1, observed=[1, np.inf])
        nnbm.ReflectiveSlice()
    with pm.Model(), pytest.raises(ValueError, match="cannot be normalized"):
        pm.Potential("y", 5 * nnbm.RectifiedGaussian("x", *P).sum() ** 2)
        nnbm.ReflectiveSlice()


@pytest.mark.slow
def test_simulation_based_calibration_of_a_hierarchy():
    """The true value's rank among posterior draws is uniform when data come from the prior."""
    Q = np.array([[2.0, -1, 0], [-1, 2, -1], [0, -1, 2]])
    with pm.Model():
        tau = pm.Gamma("tau", 4, 4)
        x = nnbm.RectifiedGaussian("x", A=tau * Q)
        y = pm.Data("y", np.zeros(3, dtype=int))
        pm.Poisson("counts", 4 * x, observed=y)
        prior = pm.draw([tau, x], draws=100, random_seed=1)
        steps = [nnbm.ReflectiveSlice(), pm.Slice([tau])]
        ranks, rng = [], np.random.default_rng(2)
        for seed, true_values in enumerate(np.column_stack(prior)):
            pm.set_data({"y": rng.poisson(4 * true_values[1:])})
            posterior = sample_model(95, 1, step=steps, tune=60, random_seed=seed).posterior
            draws = np.column_stack([posterior["tau"][0], posterior["x"][0]])[::5]
            ranks.append((draws < true_values).sum(0))
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 4, minlength=5)).pvalue > 0.002
