"""PyMC's own constrained variables under the step: `pm.Dirichlet` and the `ordered` transform."""

import numpy as np
import pymc as pm
import pytest
from oracles import assert_mean
from scipy import special, stats
from stepping import sample_model

import pymc_nnbm as nnbm
from pymc_nnbm.compiler.frontend.partition import partition_variables

ordered = pm.distributions.transforms.ordered


def sample_with_step(draws=1500, **kwargs):
    """Return the posterior, and the lowered density of the step's first block."""
    step = nnbm.ReflectiveSlice()
    return sample_model(draws, step=step, **kwargs).posterior, step._blocks[0].density


def assert_uniform(u, min_ess=400):
    """Check the center, the spread and both tails of `u` (chain, draw, ...)."""
    assert_mean(np.stack([u, u**2, u < 0.02, u > 0.98], -1), [1 / 2, 1 / 3, 0.02, 0.02], min_ess)


@pytest.mark.parametrize(
    "concentration",
    [[0.02, 0.02], [0.1] * 4, [1] * 4, [2, 5, 1], [0.3, 1, 8], [[0.5, 2], [1, 0.1]], [3] * 51],
    ids=str,
)
def test_a_dirichlet_prior_has_beta_marginals(concentration):
    a = np.array(concentration)
    with pm.Model():
        pm.Dirichlet("w", concentration)
        w = sample_with_step()[0]["w"].values
    np.testing.assert_allclose(w.sum(-1), 1)
    # The complement of a weight near 1 has its digits in the other weights.
    u = special.betainc(a, a.sum(-1, keepdims=True) - a, w)[..., 0]
    rest = special.betainc(a[..., 1:].sum(-1), a[..., 0], w[..., 1:].sum(-1))
    u = np.where(w[..., 0] < 0.5, u, 1 - rest)
    for row in np.moveaxis(u.reshape(*u.shape[:2], -1), -1, 0):
        assert_uniform(row)


@pytest.mark.parametrize(("concentration", "level"), [(0.1, 0), (0.1, 1e8), (1, 1e8), (5, 0)])
def test_a_regression_on_a_simplex_matches_importance_sampling(concentration, level):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8, 1)) + 0.5 * rng.normal(size=(8, 4))
    y = X @ [0.6, 0.4, 0, 0] + 0.2 * rng.normal(size=8)
    with pm.Model():
        mean = pm.Normal("c", 0, 0.2) + (X + level) @ pm.Dirichlet("w", np.full(4, concentration))
        pm.Normal("y", mean, pm.LogNormal("sigma", -1, 0.3), observed=y + level)
        posterior, density = sample_with_step()
    assert density.hyperparameter_count == 1
    w, c = rng.dirichlet(np.full(4, concentration), 10**6), rng.normal(0, 0.2, (10**6, 1))
    sigma = rng.lognormal(-1, 0.3, (10**6, 1))
    weights = special.softmax(stats.norm.logpdf(y, c + w @ X.T, sigma).sum(1))

    def compute_statistics(w, c, sigma):
        return np.concatenate([w, w**2, np.log(w + 1e-300), c, sigma], -1)

    scalars = (posterior[name].values[..., None] for name in ("c", "sigma"))
    expected = weights @ compute_statistics(w, c, sigma)
    assert_mean(compute_statistics(posterior["w"].values, *scalars), expected)


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [0.2, 2])
def test_a_dirichlet_alone_under_counts_is_conjugate(concentration):
    counts = np.array([7, 0, 2])
    with pm.Model():
        pm.Multinomial("y", 9, pm.Dirichlet("w", np.full(3, concentration)), observed=counts)
        w = sample_with_step()[0]["w"].values
    a = counts + concentration
    assert_uniform(special.betainc(a[1], a.sum() - a[1], w[..., 1]))


def test_tiny_concentrations_keep_their_proportions():
    concentration = np.array([1, 2, 0.5, 1]) / 1000
    with pm.Model():
        pm.Dirichlet("w", concentration)
        w = sample_with_step(10_000)[0]["w"].values
    assert_mean(w, concentration / concentration.sum(), 5000)


def test_a_sparse_simplex_leaves_another_its_prior():
    with pm.Model():
        w, v = pm.Dirichlet("w", [0.3] * 4), pm.Dirichlet("v", [2, 8, 1, 1])
        pm.Normal("y", w[0] + v[0], 1e3, observed=0)
        posterior = sample_with_step()[0]
    assert_uniform(special.betainc(0.3, 0.9, posterior["w"].values[..., 0]))
    assert_uniform(special.betainc(8, 4, posterior["v"].values[..., 1]))


def test_noise_scales_do_not_rescale_a_sparse_simplex():
    X = np.random.default_rng(0).normal(size=(6, 4))
    with pm.Model():
        sigma = pm.LogNormal("sigma", 8, 0.3, shape=2)[np.arange(6) % 2]
        pm.Normal("y", X @ pm.Dirichlet("w", [0.5] * 4), sigma, observed=np.ones(6))
        w = sample_with_step()[0]["w"].values
    assert_uniform(special.betainc(0.5, 1.5, w[..., 0]))


def test_a_new_concentration_takes_effect():
    with pm.Model():
        pm.Dirichlet("w", pm.Data("a", np.ones(3)))
        step = nnbm.ReflectiveSlice()
        pm.set_data({"a": np.full(3, 0.1)})
        w = sample_model(step=step).posterior["w"].values
    assert_uniform(special.betainc(0.1, 0.2, w[..., 0]))


ORDERINGS = {
    "normal": (lambda **k: pm.Normal("x", 1, 2, **k), stats.norm(1, 2)),
    "half normal": (lambda **k: pm.HalfNormal("x", 2, **k), stats.halfnorm(0, 2)),
    "uniform": (lambda **k: pm.Uniform("x", 0, 5, **k), stats.uniform(0, 5)),
    "rectified": (lambda **k: nnbm.RectifiedGaussian("x", np.eye(4), **k), stats.halfnorm()),
}


@pytest.mark.parametrize("name", ORDERINGS)
def test_an_ordered_prior_gives_order_statistics_by_exact_moves(name):
    declare, distribution = ORDERINGS[name]
    with pm.Model():
        declare(shape=4, transform=ordered, initval=[0.5, 1, 2, 3])
        posterior, density = sample_with_step()
    assert density.is_fixed_quadratic
    for k in 0, 2:
        assert_uniform(
            special.betainc(k + 1, 4 - k, distribution.cdf(posterior["x"].values[..., k]))
        )


@pytest.mark.parametrize("kind", ["descending", "decreasing transform"])
def test_an_ordering_keeps_the_direction_of_its_transform(kind):
    with pm.Model():
        keywords = {"shape": 3, "initval": [0.9, 0.6, 0.3]}
        if kind == "descending":
            pm.Normal("x", transform=type(ordered)(positive=True, ascending=False), **keywords)
            distribution = stats.halfnorm()
        else:
            pm.TruncatedNormal("x", upper=1, transform=ordered, **keywords)
            distribution = stats.truncnorm(-np.inf, 1)
        posterior, density = sample_with_step()
    assert density.is_fixed_quadratic
    assert_uniform(distribution.cdf(posterior["x"].values[..., 0]) ** 3)


def test_short_orderings_and_mixture_weights_stay_with_the_general_kernel():
    with pm.Model() as model:
        means = pm.Normal("means", 0, 5, shape=2, transform=ordered, initval=[-1, 1])
        weights = pm.Dirichlet("weights", np.ones(2))
        pm.NormalMixture("y", weights, means, pm.HalfNormal("sigma"), observed=[-1.0, 0.9, 1.2])
    (partition,) = partition_variables(model, None, model.initial_point())
    assert {v.rv for v in partition.hyperparameters} == {means, weights}
