"""`RectifiedGaussian`: logp, its gradients, forward draws and unknown parameters."""

import arviz as az
import numpy as np
import pandas as pd
import problems
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from oracles import (
    P_LOG_Z,
    P_MEAN,
    P_SD,
    P,
    assert_matches,
    assert_mean,
    integrate_on_grid,
    make_quadratic,
)
from pymc import testing
from scipy import special, stats

import pymc_nnbm as nnbm
from pymc_nnbm.distributions.ops import log_z

dist = nnbm.RectifiedGaussian.dist
ROWS = np.array([[1, 0.5], [0, 2], [0.5, 0]])
FAST_COMPILE = {"mode": "FAST_COMPILE"}
SAMPLE_OPTIONS = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False, "tune": 400}


def evaluate_logp(rv, value):
    return pm.logp(rv, value).eval(**FAST_COMPILE)


def test_a_row_outside_the_support_does_not_affect_other_rows():
    values = evaluate_logp(dist(np.eye(2), 0), [[1, 1], [-1, 1], [0, 0]])
    np.testing.assert_allclose(values, [-1.45158271, -np.inf, -0.45158271])


def test_parameterizations_agree():
    cov = np.linalg.inv(P[0])
    expected = make_quadratic(*P)(ROWS) - P_LOG_Z
    for matrix in {"cov": cov}, {"tau": P[0]}, {"chol": np.linalg.cholesky(cov)}:
        np.testing.assert_allclose(
            evaluate_logp(dist(mu=cov @ P[1], **matrix), ROWS), expected, 1e-7
        )
    for A in P[0].astype(int).tolist(), P[0].astype("float32"), pd.DataFrame(P[0]):
        np.testing.assert_allclose(evaluate_logp(dist(A, pd.Series(P[1])), ROWS), expected, 1e-7)


def test_gradient_in_b_is_right_and_repeatable():
    b = pt.vector("b")
    gradient = pytensor.function([b], pt.grad(pm.logp(dist(P[0], b), ROWS).sum(), b))
    np.testing.assert_allclose(gradient(P[1]), [-1.41531615, 0.78055258], atol=1e-7)
    assert np.array_equal(gradient(P[1]), gradient(P[1]))


@pytest.mark.parametrize(("n", "indefinite", "atol"), [(2, 1, 1e-5), (3, 1, 1e-5), (6, 0, 0.01)])
def test_all_gradients_match_finite_differences(n, indefinite, atol):
    rng = np.random.default_rng(n)
    A = problems.competitive(n, 2.0)[0] if indefinite else problems.compound(n, 0.4)[0]
    point = [A, rng.normal(size=(2, n)), -rng.random(n), 1 + rng.random(n), rng.random((500, 2, n))]
    symbols = [pt.tensor(shape=v.shape) for v in point]
    rv = dist(*symbols[:2], lower=symbols[2], upper=symbols[3])
    mean = pm.logp(rv, symbols[4]).mean()
    function = pytensor.function(symbols, [mean, *pt.grad(mean, symbols)], **FAST_COMPILE)
    for index, gradient in enumerate(function(*point)[1:]):
        step = rng.normal(size=gradient.shape)
        step = 1e-5 * (step + step.T if index == 0 else step)
        ends = [
            function(*point[:index], point[index] + s, *point[index + 1 :])[0]
            for s in (step, -step)
        ]
        assert (ends[0] - ends[1]) / 2e-5 == pytest.approx((gradient * step).sum() / 1e-5, abs=atol)


def test_a_negative_scale_and_float32_bounds():
    scale = pt.scalar()
    value = pm.logp(dist(scale * -P[0]), ROWS).eval({scale: -1.0}, **FAST_COMPILE)
    np.testing.assert_allclose(value, evaluate_logp(dist(P[0]), ROWS))
    with pytensor.config.change_flags(floatX="float32", mode="FAST_COMPILE"), pm.Model() as model:
        nnbm.RectifiedGaussian("x", *P, upper=3)
        assert model.initial_point()["x_interval__"].dtype == "float32"


def test_invalid_proposals_give_minus_infinity():
    A, cov = pt.matrix("A"), pt.matrix("cov")
    by_A = pytensor.function([A], pm.logp(dist(A, [1, 1]), ROWS), **FAST_COMPILE)
    for bad in [[1, -2], [-2, 1]], [[1, 0], [1, 1]], [[np.nan, 0], [0, 1]]:
        assert (by_A(bad) == -np.inf).all()
    for name in "cov", "tau":
        value = pm.logp(dist(mu=[0, 0], **{name: cov}), ROWS)
        assert (value.eval({cov: [[1.0, 2], [2, 1]]}, **FAST_COMPILE) == -np.inf).all()


def test_an_unknown_indefinite_model_has_a_logp_but_no_gradient_past_three_dimensions():
    A, b = problems.competitive(4)[0], pt.vector()
    logp = pm.logp(dist(A, b), np.ones(4))
    expected = 4 - A.sum() / 2 - nnbm.log_normalizer(A, np.ones(4), random_seed=0).value
    assert logp.eval({b: np.ones(4)}, **FAST_COMPILE) == pytest.approx(expected, abs=0.2)
    with pytest.raises(NotImplementedError, match="no gradient"):
        pt.grad(logp, b).eval({b: np.ones(4)}, **FAST_COMPILE)


def test_fixed_and_rescaled_parameters_cost_one_estimate():
    Q, x = problems.ar1(12, 0.8)[0], np.ones(12)
    log_z._estimate_precise_log_z.cache_clear()
    tau = pt.scalar("tau")
    scaled = pytensor.function([tau], pm.logp(dist(tau * pytensor.shared(Q)), x), **FAST_COMPILE)
    base = evaluate_logp(dist(Q), x) + x @ Q @ x / 2
    for value in 0.5, 3.0:
        assert scaled(value) == pytest.approx(base - value * x @ Q @ x / 2 + 6 * np.log(value))
    assert log_z._estimate_precise_log_z.cache_info().misses == 1


@pytest.mark.parametrize("known", [True, False])
def test_accuracy_follows_the_number_of_rows(known):
    A, b = problems.compound(5, 0.5)
    symbol = pt.vector("b", shape=(5,))
    total = pm.logp(dist(A, b if known else symbol), np.zeros((5000, 5))).sum()
    # With equal correlations of one half, the orthant has probability 1 / (n + 1).
    exact = np.log(1 / 6) + 2.5 * np.log(2 * np.pi) - np.linalg.slogdet(A)[1] / 2
    assert total.eval({} if known else {symbol: b}, **FAST_COMPILE) == pytest.approx(
        -5000 * exact, abs=0.3
    )


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"A": np.eye(2), "b": [1, 2, 3]}, "b has length 3"),
        ({"A": np.eye(3), "shape": (5,)}, "length 5"),
        ({"A": np.ones((2, 3))}, "square"),
        ({"A": [[1, np.nan], [0, 1]]}, r"A\[0, 1\] is NaN"),
        ({"A": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"A": np.eye(2), "lower": 1, "upper": [2, 0]}, "crossed"),
        ({"A": [[1, -2], [-2, 1]]}, r"direction \(1, 1\)"),
        ({"mu": 0, "cov": [[1, 2], [2, 1]]}, "positive definite"),
        ({"cov": np.ones((2, 2))}, "singular.*Add a little to its diagonal"),
        ({"cov": np.diag([1, 0])}, "singular.*Add a little to its diagonal"),
        ({"chol": [[1, 0.9], [0, 0.4]]}, "lower triangular"),
        ({"chol": np.eye(2), "lower": True}, "lower bound"),
        ({"A": np.eye(2), "mu": [0, 0]}, "either A and b"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(kwargs, message):
    with pytest.raises(ValueError, match=message):
        dist(**kwargs)


def test_observed_and_dims_must_have_the_right_width():
    with pm.Model(coords={"three": list("abc")}):
        for kwargs in {"observed": np.ones((4, 1))}, {"dims": "three"}:
            with pytest.raises(ValueError, match="must agree"):
                nnbm.RectifiedGaussian("x", *P, **kwargs)


def test_repeated_draws_are_independent_and_seeded():
    draws = pm.draw(dist(*P), draws=3000, random_seed=0)
    assert_mean(draws[None], P_MEAN, min_ess=2400)
    assert_mean((draws[None] - P_MEAN) ** 2, P_SD**2)
    assert np.array_equal(pm.draw(dist(*P), draws=5, random_seed=0), draws[:5])


def test_predictive_draws_are_in_the_support():
    with pm.Model():
        nnbm.RectifiedGaussian("x", [[1, 2], [2, 1]], [1, 1])
        draws = pm.sample_prior_predictive(2000, random_seed=0).prior["x"]
    assert draws.min() >= 0
    assert_mean(draws, 0.752919, min_ess=1500)


def test_a_size_equal_to_the_dimension_is_not_confused_with_it():
    b = np.array([10.0, 20, 30])
    for rv, mean in (
        (dist(np.eye(3), b, size=3), b),
        (dist(np.eye(3), np.outer(b, b), size=(2, 3)), np.outer(b, b)),
    ):
        assert np.abs(pm.draw(rv, random_seed=0, **FAST_COMPILE) - mean).max() < 6


def test_pymc_checks_logp_and_the_support_point():
    def compute_reference_logp(value, A, b):
        sd = np.diag(A) ** -0.5
        mean = np.asarray(b) * sd**2
        return stats.truncnorm.logpdf(value, -mean / sd, np.inf, mean, sd).sum()

    matrices = testing.Domain([np.eye(2), np.diag([0.5, 4.0])], edges=(None, None))
    domains = {"A": matrices, "b": testing.Vector(testing.R, 2)}
    testing.check_logp(
        nnbm.RectifiedGaussian, testing.Vector(testing.Rplus, 2), domains, compute_reference_logp
    )
    with pm.Model() as model:
        nnbm.RectifiedGaussian("x", np.eye(2), [5, -3], size=3)
    testing.assert_support_point_is_expected(model, np.tile([5, 0.25], (3, 1)))


class TestRandomSizes(testing.BaseTestDistributionRandom):
    pymc_dist = nnbm.RectifiedGaussian
    pymc_dist_params = {"A": P[0], "b": P[1], "lower": np.zeros(2), "upper": np.ones(2)}  # noqa: RUF012
    expected_rv_op_params = pymc_dist_params
    sizes_to_check = (None, (), 1, (4, 2))
    sizes_expected = ((2,), (2,), (1, 2), (4, 2, 2))
    checks_to_run = ("check_pymc_params_match_rv_op", "check_rv_size")


@pytest.mark.slow
def test_nuts_samples_through_the_box_transform():
    A = np.array([[2.0, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 1]])
    with pm.Model():
        nnbm.RectifiedGaussian("x", A, 0.3, lower=[-1, -np.inf, -np.inf], upper=[1, 0.5, np.inf])
        draws = pm.sample(nuts_sampler="pymc", **SAMPLE_OPTIONS).posterior["x"]
    assert_matches(
        draws, integrate_on_grid(make_quadratic(A, [0.3] * 3), [-1, -7, -7], [1, 0.5, 7], 8)
    )


@pytest.mark.slow
@pytest.mark.parametrize("sign", [-0.5, 2.0])
def test_unknown_parameters_match_a_quadrature_grid(sign):
    """A is definite for one sign of the coupling, and indefinite for the other."""
    data = pm.draw(dist([[1, sign], [sign, 1]], 1.0, size=60), random_seed=0, **FAST_COMPILE)
    with pm.Model():
        coupling, bias = pm.Uniform("c", sign - 0.4, sign + 0.4), pm.Uniform("b", 0, 2)
        nnbm.RectifiedGaussian("x", [[1, coupling], [coupling, 1]], bias, observed=data)
        posterior = pm.sample(nuts_sampler="pymc", **SAMPLE_OPTIONS).posterior
    inner = integrate_on_grid(lambda x: 0 * x[:, 0], [0], [40], 60)

    def compute_log_posterior(parameters):
        (c, b), t = parameters.T[:, :, None], inner.x[:, 0]
        log_inner_integral = (b - c * t) ** 2 / 2 + special.log_ndtr(b - c * t)
        normalizer = special.logsumexp(
            b * t - t * t / 2 + log_inner_integral, b=inner.weight, axis=1
        )
        return b[:, 0] * data.sum() - c[:, 0] * data.prod(1).sum() - len(data) * normalizer

    reference = integrate_on_grid(compute_log_posterior, [sign - 0.4, 0], [sign + 0.4, 2], 8)
    assert_matches(np.stack([posterior["c"], posterior["b"]], -1), reference, min_ess=150)


@pytest.mark.slow
def test_map_recovers_the_true_hyperparameters():
    """Dropping Z would give (0.90, 0.63, 0.27)."""
    normal = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 150_000)
    with pm.Model():
        sd, rho = pm.HalfNormal("sd", 5), pm.Uniform("rho", -0.95, 0.95)
        cov = sd**2 * (rho + (1 - rho) * np.eye(2))
        rows = normal[(normal > 0).all(1)]
        nnbm.RectifiedGaussian("x", mu=pm.Normal("mu", 0, 5), cov=cov, observed=rows)
        best = pm.find_MAP(progressbar=False)
    np.testing.assert_allclose([best["mu"], best["sd"], best["rho"]], [0, 1, 0.5], atol=0.08)


def test_missing_entries_are_imputed_inside_the_support():
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):
        nnbm.RectifiedGaussian("x", *P, observed=np.array([[1.0, np.nan], [0.3, 0.2]]))
        idata = pm.sample(nuts_sampler="pymc", target_accept=0.95, **SAMPLE_OPTIONS)
    assert not idata.sample_stats["diverging"].any()
    assert_mean(idata.posterior["x_unobserved"], np.pi**-0.5)


@pytest.mark.slow
def test_mixture_loo_and_advi():
    components = [dist(np.eye(2) * 4, [4, 0]), dist(*P, upper=np.inf)]
    data = np.concatenate([pm.draw(component, 100, random_seed=0) for component in components])
    with pm.Model():
        shift = pm.Normal("shift", 0, 2)
        pm.Mixture(
            "x", [0.5, 0.5], [dist(np.eye(2) * 4, [4 + shift, 0]), components[1]], observed=data
        )
        pm.Mixture("latent", [0.5, 0.5], [dist(*P, upper=1), dist(*P, upper=2)])
        idata = pm.sample(300, nuts_sampler="pymc", **SAMPLE_OPTIONS)
        pm.compute_log_likelihood(idata, progressbar=False)
        approximation = pm.fit(
            3000, obj_optimizer=pm.adam(learning_rate=0.02), random_seed=0, progressbar=False
        )
    draws = idata.posterior["shift"]
    assert abs(draws.mean()) < 3 * draws.std()
    assert abs(approximation.sample(200).posterior["shift"].mean() - draws.mean()) < draws.std()
    assert 1 < idata.posterior["latent"].max() < 2
    loo = az.loo(idata)
    assert 0.3 < (loo.p if hasattr(loo, "p") else loo.p_loo) < 3


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["nutpie", "numpyro"])
def test_external_samplers(sampler):
    pytest.importorskip(sampler)
    with pm.Model(coords={"part": ["a", "b"]}):
        nnbm.RectifiedGaussian("x", P[0], pm.Data("b", P[1]), dims="part")
        if sampler == "nutpie":
            nnbm.RectifiedGaussian("y", P[0], pm.Normal("bias", shape=2), observed=ROWS)
        draws = pm.sample(nuts_sampler=sampler, **SAMPLE_OPTIONS).posterior["x"]
    assert_mean(draws, P_MEAN)


@pytest.mark.parametrize("declare", [nnbm.RectifiedGaussian, nnbm.MvProbit, nnbm.CensoredMvNormal])
def test_an_unknown_factor_is_rejected_as_a_covariance(declare):
    with pm.Model():
        chol, correlation, _ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.LogNormal.dist())
        with pytest.raises(ValueError, match="cov is not symmetric"):
            declare("y", mu=0, cov=chol, observed=np.ones((2, 3)))
        declare("y", mu=0, cov=correlation, observed=np.ones((2, 3)))
        flat = pm.Flat("flat", shape=3)
        declare("z", mu=0, cov=np.eye(3) + flat[:, None] * flat, observed=np.ones((2, 3)))


def test_labels_in_another_order_are_matched_or_rejected():
    names = ["a", "b", "c"]
    mu, cov = pd.Series([1.0, 2, 3], names), pd.DataFrame(np.diag([1.0, 4, 9]), names, names)
    rows = pd.DataFrame([[0.5, 2, 6]], columns=names)
    with pm.Model(coords={"k": names[::-1]}) as model:
        with pytest.raises(ValueError, match="dimension 'k' has the order"):
            nnbm.RectifiedGaussian("x", mu=mu, cov=cov, dims="k")
        nnbm.RectifiedGaussian("x", mu=mu, cov=cov, observed=rows[names[::-1]])
    sd = np.array([1, 2, 3])
    exact = stats.truncnorm(-mu / sd, np.inf, mu, sd).logpdf(rows).sum()
    assert model.compile_logp()({}) == pytest.approx(exact)
