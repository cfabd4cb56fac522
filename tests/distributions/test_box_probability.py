"""Box probabilities in a model: ordinal outcomes, long censored rows, and `log_probability`."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from normal_oracles import compute_one_factor_reference
from oracles import compute_ess
from pymc.distributions.shape_utils import change_dist_size
from scipy import stats
from scipy.optimize import LinearConstraint

import pymc_nnbm as nnbm

MODES = [None, pytest.param("NUMBA", marks=pytest.mark.slow)]


def assert_gradient(logp, inputs, point, mode=None, rel=1e-3):
    """Compare the gradient of `logp.sum()` with a difference in a random direction."""
    evaluate = pytensor.function(inputs, [logp.sum(), *pt.grad(logp.sum(), inputs)], mode=mode)
    steps = [1e-6 * np.random.default_rng(0).normal(size=np.shape(v)) for v in point]
    after, before = (evaluate(*map(f, point, steps))[0] for f in (np.add, np.subtract))
    expected = sum(map(np.vdot, evaluate(*point)[1:], steps))
    assert (after - before) / 2 == pytest.approx(expected, rel=rel)


@pytest.mark.parametrize("mode", MODES)
def test_ordinal_rows_have_the_reference_logp_and_gradient(mode):
    rho, cutpoints = pt.scalar(), pt.vector()
    dist = nnbm.MvProbit.dist(0, [[1, rho], [rho, 1]], cutpoints=cutpoints)
    logp = pm.logp(dist, [[1, 1], [0, 1], [2, 0]])
    outputs = [logp, *pt.grad(logp.sum(), [rho, cutpoints])]
    evaluate = pytensor.function([rho, cutpoints], outputs, mode=mode)
    expected = [-1.30607, -2.14918, -4.39030, -5.76045, 1.40594, -1.13716]
    assert np.hstack(evaluate(0.6, [-0.5, 0.8])) == pytest.approx(expected, abs=2e-5)
    assert (evaluate(0.6, [0.8, -0.5])[0] == -np.inf).all()


@pytest.mark.parametrize("n", [1, 3, 6])
def test_each_outcome_has_its_own_cutpoints(n):
    rng = np.random.default_rng(n)
    cutpoints, mu = np.sort(rng.normal(size=(n, 3))), rng.normal(size=(100, n))
    cutpoints[0, 2] = np.inf
    y = (rng.normal(size=(100, n, 1)) > cutpoints).sum(-1)
    edges = np.c_[np.full(n, -np.inf), cutpoints, np.full(n, np.inf)]
    bounds = (edges[np.arange(n), y + k] - mu for k in (0, 1))
    cov, expected = compute_one_factor_reference(rng.uniform(-0.5, 0.9, n), *bounds)
    actual = pm.logp(nnbm.MvProbit.dist(mu, cov, cutpoints=cutpoints), y).eval()
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.006


def test_ordinal_draws_have_the_probabilities_of_logp():
    dist = nnbm.MvProbit.dist([0.3, -0.2], [[1, 0.6], [0.6, 1]], cutpoints=[-0.5, 0.8])
    outcomes, counts = np.unique(
        pm.draw(change_dist_size(dist, 20_000), random_seed=0), axis=0, return_counts=True
    )
    p = np.exp(pm.logp(dist, outcomes).eval())
    assert p.sum() == pytest.approx(1)
    assert stats.chisquare(counts, 20_000 * p / p.sum()).pvalue > 0.001


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_outcomes_may_have_any_dtype(dtype):
    outcomes = pt.as_tensor(np.array([[1, 0]], dtype))
    logp = pm.logp(nnbm.MvProbit.dist(0, np.eye(2)), outcomes)
    assert logp.eval() == pytest.approx(np.log(0.25))


def test_a_table_of_cutpoints_is_aligned_by_label():
    cutpoints = pd.DataFrame([[1.0, 2.0], [-2.0, -1.0]], index=["b", "a"])
    with pm.Model() as model:
        observed = pd.DataFrame({"a": [2], "b": [0]})
        nnbm.MvProbit("y", cov=np.eye(2), cutpoints=cutpoints, observed=observed)
    assert model.compile_logp()({}) == pytest.approx(2 * stats.norm.logcdf(1))


# Early warm-up can reach parameters at which a row is too improbable for an accurate estimate.
@pytest.mark.filterwarnings("ignore:A row's logp is uncertain")
@pytest.mark.slow
def test_an_ordinal_probit_recovers_its_correlations_and_cutpoints():
    correlations, cutpoints = np.array([0.6, -0.3, 0.2]), np.array([-0.8, 0.1, 1.0])

    def build_cov(r):
        return pt.concatenate([[1.0], r])[np.array([[0, 1, 2], [1, 0, 3], [2, 3, 0]])]

    truth = nnbm.MvProbit.dist(0, build_cov(correlations), cutpoints=cutpoints, size=300)
    with pm.Model():
        cov = pm.LKJCholeskyCov("L", n=3, eta=1, sd_dist=pm.LogNormal.dist(0, 0.1))[1]
        ordered = pm.distributions.transforms.ordered
        c = pm.Normal("c", 0, 2, shape=3, transform=ordered, initval=[-1, 0, 1])
        nnbm.MvProbit("y", cov=cov, cutpoints=c, observed=pm.draw(truth, random_seed=0))
        posterior = pm.sample(600, tune=400, chains=2, cores=1, random_seed=0).posterior
    draws = np.dstack([posterior["L_corr"].values[..., [0, 0, 1], [1, 2, 2]], posterior["c"]])
    sd = draws.std((0, 1))
    assert compute_ess(draws).min() > 300 and sd.max() < 0.08
    assert (np.abs(draws.mean((0, 1)) - np.r_[correlations, cutpoints]) < 3 * sd).all()


def build_series(n):
    t = np.arange(n)
    return np.maximum(np.sin(t / 4) + 0.3 * np.cos(2 * t), 0), 0.9 ** np.abs(t[:, None] - t)


@pytest.mark.parametrize("missing_count", [0, 5])
def test_a_censored_series_has_the_reference_logp(missing_count):
    y, cov = build_series(100 + missing_count)
    y[100:] = np.nan
    logp = pm.logp(nnbm.CensoredMvNormal.dist(0.1, cov), y).eval()
    assert logp == pytest.approx(-38.4795, abs=0.015)


@pytest.mark.parametrize("censored_count", [0, 1, 8])
def test_a_long_row_with_few_censored_values(censored_count):
    """In a Markov chain, isolated censored values are independent given their neighbors."""
    y, cov = build_series(400)
    y, index = y + 0.5, 10 + 20 * np.arange(censored_count)
    y[index] = 0
    exact = np.setdiff1d(np.arange(400), index)
    expected = stats.multivariate_normal(cov=cov[np.ix_(exact, exact)]).logpdf(y[exact])
    mean, sd = 0.9 / 1.81 * (y[index - 1] + y[index + 1]), np.sqrt(0.19 / 1.81)
    expected += stats.norm.logcdf(0, mean, sd).sum()
    mu, matrix = pt.vector(shape=(400,)), pt.matrix()
    logp = pm.logp(nnbm.CensoredMvNormal.dist(mu, (matrix + matrix.T) / 2), [y, y])
    point = np.zeros(400), cov
    assert logp.eval(dict(zip([mu, matrix], point, strict=True))) == pytest.approx([expected] * 2)
    assert_gradient(logp, [mu, matrix], point)
    assert (logp.eval({mu: point[0], matrix: -cov}) == -np.inf).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n", [2, 3, 5])
def test_log_probability_of_variables_is_differentiable(n, mode):
    rng = np.random.default_rng(n)
    means, lower = rng.normal(size=(4, n)), np.r_[-np.inf, rng.uniform(-2, 0, n - 1)]
    cov, expected = compute_one_factor_reference(rng.uniform(0, 0.8, n), lower - means, 1 - means)
    mu, scale, upper = pt.matrix(), pt.scalar(), pt.scalar()
    value = nnbm.log_probability(mu=mu, cov=scale * cov, lower=lower, upper=upper).value
    assert value.eval({mu: means, scale: 1, upper: 1}) == pytest.approx(expected, abs=0.01)
    assert_gradient(value, [mu, scale, upper], [means, 1.0, 1.0], mode, 0.02)


def test_log_probability_of_variables_refuses_constraints():
    with pytest.raises(ValueError, match="takes no constraints"):
        constraint = LinearConstraint([1, 1], 0, 1)
        nnbm.log_probability(mu=pt.vector(), cov=np.eye(2), constraints=constraint)
