"""The step on models with many observations or many unknowns."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from oracles import P, assert_matches, assert_mean, compute_ess, integrate_on_grid, make_quadratic
from scipy import sparse
from stepping import sample_model

import pymc_nnbm as nnbm


def test_memory_for_many_observations_is_proportional_to_the_data():
    rng = np.random.default_rng(0)
    group, y = rng.integers(2000, size=200_000), 5 + rng.normal(size=200_000)
    with pm.Model():
        pm.Normal("y", nnbm.RectifiedGaussian("x", np.eye(2000))[group], 1, observed=y)
        tracemalloc.start()
        step = nnbm.ReflectiveSlice()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        draws = sample_model(200, step=step).posterior["x"][..., :20]
    assert peak < 200e6
    assert_mean(draws, (np.bincount(group, y) / (np.bincount(group) + 1))[:20], min_ess=200)


@pytest.mark.slow
def test_a_sparse_prior_above_the_size_limit_of_log_z():
    Q = sparse.diags([-0.4, 1, -0.4], [-1, 0, 1], (6000, 6000), format="csr")
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", pm.LogNormal("tau", 0, 0.5) * ps.as_sparse(Q))
        pm.Normal("y", x[:3], 1e6, observed=np.ones(3))
        log_tau = np.log(sample_model(150).posterior["tau"])
    assert_mean(np.stack([log_tau, log_tau**2], -1), [0, 0.25], min_ess=60)


def test_an_image_through_a_reshape_and_differences():
    rng = np.random.default_rng(0)
    y, D = (
        10 + rng.normal(size=(40, 40)),
        sparse.diags_array([-1.0, 1], offsets=[0, 1], shape=(39, 40)),
    )
    with pm.Model():
        image = pm.HalfFlat("x", shape=1600).reshape((40, 40))
        pm.Potential(
            "p", -(pt.diff(image, axis=0) ** 2).sum() - (pt.diff(image, axis=1) ** 2).sum()
        )
        pm.Normal("y", image, 1, observed=y)
        step = nnbm.ReflectiveSlice()
        draws = sample_model(300, step=step).posterior["x"][..., ::50]
    assert step._blocks[0].sampler.shared.density.quadratic.is_sparse
    A = 2 * sparse.kronsum(D.T @ D, D.T @ D) + sparse.eye_array(1600)
    assert_mean(draws, sparse.linalg.spsolve(A.tocsc(), y.ravel())[::50], min_ess=150)


@pytest.mark.slow
def test_projections_that_join_every_pair_of_pixels_stay_as_residuals():
    rng = np.random.default_rng(0)
    rays = sparse.random_array((100, 1500), density=0.1, rng=rng, format="csr")
    y = rays @ rng.normal(20, 1, 1500) + 5 * rng.normal(size=100)
    with pm.Model():
        mean = ps.dot(
            ps.as_sparse(sparse.csr_matrix(rays)),
            pm.TruncatedNormal("x", 20, 1, lower=0, shape=1500),
        )
        pm.Normal("y", mean, pm.LogNormal("sigma", 1.5, 0.5), observed=y)
        step = nnbm.ReflectiveSlice()
        draws = sample_model(1000, step=step).posterior["sigma"]
    assert step._blocks[0].sampler.shared.density.nonquadratic.is_concave
    values, vectors = np.linalg.eigh((rays @ rays.T).toarray())
    residual = (y - 20 * rays.sum(1)) @ vectors

    def compute_log_density(t):
        variance = values + np.exp(2 * t)
        return -(np.log(variance) + residual**2 / variance).sum(1) / 2 - 2 * (t[:, 0] - 1.5) ** 2

    assert_matches(
        np.log(draws.values)[..., None],
        integrate_on_grid(compute_log_density, [-2], [4]),
        min_ess=200,
    )


def test_a_count_likelihood_past_thirty_two_coordinates():
    y = np.random.default_rng(0).poisson(3, 80)
    with pm.Model():
        pm.Poisson("y", nnbm.RectifiedGaussian("x", np.kron(np.eye(40), P[0])), observed=y)
        pm.Potential("tie", -1e-9 * pm.math.abs(pm.modelcontext(None)["x"].sum()))
        draws = sample_model().posterior["x"].values
    for k in 0, 38, 78:
        exact = integrate_on_grid(
            lambda x, k=k: make_quadratic(P[0], [-1, -1])(x) + np.log(x) @ y[k : k + 2],
            [0, 0],
            [8, 8],
        )
        assert_matches(draws[..., k : k + 2], exact)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_thousands_of_independent_counts_all_mix(seed):
    y = np.random.default_rng(seed).geometric(0.25, 2000) - 1
    with pm.Model():
        pm.Poisson("y", pm.Exponential("x", 0.3, shape=2000), observed=y)
        draws = sample_model(random_seed=seed).posterior["x"].values
    effective_size, mean, sd = compute_ess(draws), (y + 1) / 1.3, np.sqrt(y + 1) / 1.3
    errors = (draws.mean((0, 1)) - mean) / sd * np.sqrt(effective_size)
    assert effective_size.min() > 200
    assert abs(errors.mean()) < 0.1 and errors.std() < 1.1 and np.abs(errors).max() < 5
