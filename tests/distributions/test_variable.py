"""The random variable with other PyMC features: mixtures, imputation, saved models and JAX."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import P_MEAN, P, assert_mean
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.transforms import _default_transform

import pymc_nnbm as nnbm

dist = nnbm.RectifiedGaussian.dist
LOAD = """
import pickle, sys
model = pickle.load(sys.stdin.buffer)
from pymc.step_methods import STEP_METHODS
print(model.compile_logp(mode="FAST_COMPILE")({"x_log__": [0.0, 0.0]}), STEP_METHODS[-1].name)
"""


def test_a_saved_model_works_in_a_new_process():
    with pm.Model() as model:
        nnbm.RectifiedGaussian("x", [[1, 2], [2, 1]], [1, 1])
    saved = cloudpickle.dumps(model)
    process = subprocess.run(
        [sys.executable, "-c", LOAD], input=saved, capture_output=True, check=True
    )
    value, step = process.stdout.split()
    assert float(value) == pytest.approx(-2.0161, abs=1e-4)
    assert step == b"reflective_slice"


def test_a_mixture_of_mixtures_is_supported_on_the_union_of_the_boxes():
    boxes = [(0, 1), (0.5, 2), (-1, 1), (0, 3)]
    components = [dist(np.zeros((2, 2)), lower=low, upper=high) for low, high in boxes]
    with pm.Model() as model:
        inner_mixtures = [
            pm.Mixture.dist([0.5, 0.5], pair) for pair in (components[:2], components[2:])
        ]
        pm.Mixture("x", [0.5, 0.5], inner_mixtures)
    logp = model.compile_logp(jacobian=False, mode="FAST_COMPILE")
    for x, density in (-0.5, 1 / 4), (0.25, 1 + 1 / 4 + 1 / 9), (2.5, 1 / 9):
        # The log-odds in [-1, 3], relative to those of zero.
        odds = np.full(2, np.log((x + 1) / (3 - x)) - np.log(1 / 3))
        assert logp({"x_interval__": odds}) == pytest.approx(np.log(density / 4))
    assert np.isfinite(logp(model.initial_point()))


def test_a_rectified_gaussian_may_be_the_diagonal_of_another():
    with pm.Model() as model:
        v = nnbm.RectifiedGaussian("v", np.eye(2))
        nnbm.RectifiedGaussian("x", pt.diag(v), lower=1, upper=2)
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))


def test_only_missing_entries_of_a_rectified_gaussian_get_a_transform():
    data = np.array([[1.0, np.nan], [0.3, 0.2]])
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        nnbm.RectifiedGaussian("positive", *P, observed=data)
        nnbm.RectifiedGaussian("boxed", *P, upper=2, observed=data)
        pm.MvNormal("theirs", 0, np.eye(2), observed=data)
    names = ["positive_unobserved_log__", "boxed_unobserved_interval__", "theirs_unobserved"]
    assert list(model.initial_point()) == names
    assert "nnbm" not in _default_transform.dispatch(PartialObservedRV).__module__


@pytest.mark.parametrize("matrix", [np.eye(2), P[0]])
def test_draws_far_from_zero_keep_their_spread(matrix):
    draws = pm.draw(dist(mu=1e9, tau=matrix, size=2000), random_seed=0, mode="FAST_COMPILE")
    assert_mean((draws[None] - 1e9) ** 2, np.diag(np.linalg.inv(matrix)))


def test_draws_in_a_tiny_box_are_uniform():
    draws = pm.draw(dist(*P, upper=1e-200, size=1000), random_seed=0, mode="FAST_COMPILE")
    assert_mean(draws[None] * 1e200, 0.5)


def test_each_row_of_a_batch_is_drawn_with_its_diagonal():
    sd = np.array([1.0, 10, 100])[:, None]
    rv = dist(mu=0, chol=sd[..., None] * np.diag([1, 2]), size=(600, 3))
    draws = pm.draw(rv, random_seed=0, mode="FAST_COMPILE")
    assert_mean(draws[None], sd * [1, 2] * (2 / np.pi) ** 0.5)


@pytest.mark.slow
def test_jax_gradient_matches_pytensor():
    jax = pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_logp

    with pm.Model() as model:
        v, data = pm.Normal("v", shape=2), np.ones((3, 2))
        nnbm.RectifiedGaussian("coupled", mu=v, cov=pt.exp(v[0]) * P[0], observed=data)
        nnbm.RectifiedGaussian("normal", mu=v, cov=np.eye(2), upper=2, observed=data)
        nnbm.RectifiedGaussian("any_sign", pt.diag(v), upper=2, observed=data)
    point = np.array([0.3, -0.2])
    expected = model.compile_dlogp(mode="FAST_COMPILE")({"v": point})
    np.testing.assert_allclose(jax.jit(jax.grad(get_jaxified_logp(model)))([point])[0], expected)


@pytest.mark.slow
@pytest.mark.skipif(pm.__version__.startswith("5."), reason="backend= is new in PyMC 6")
def test_data_parameters_under_the_jax_backend():
    pytest.importorskip("jax")
    with pm.Model():
        nnbm.RectifiedGaussian("x", P[0], pm.Data("b", -P[1]))
        pm.set_data({"b": P[1]})
        options = {"tune": 300, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
        draws = pm.sample(500, backend="jax", nuts_sampler="pymc", **options).posterior["x"]
    assert_mean(draws, P_MEAN, min_ess=200)
