"""`vectorize_graph` over a parameter or the value gives what a loop gives."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from scipy import sparse, stats
from scipy.optimize import LinearConstraint
from scipy.special import logsumexp

import pymc_nnbm as nnbm

COV = np.array([[1.0, 0.4], [0.4, 1.5]])
ROWS = np.array([[0.2, 0.9], [0.0, 0.4], [0.6, 2.5]])
BASE = {"mu": ROWS[::-1] - 0.5, "cov": COV, "lower": np.zeros(2), "upper": np.array([3, 2.5])}
INCREASING = LinearConstraint([[-1, 1]], 0, np.inf)
RG = nnbm.RectifiedGaussian.dist
# For each case: the constructor and the values of its arguments.
CASES = {
    "probit": (nnbm.MvProbit.dist, {"mu": BASE["mu"], "cov": COV}),
    "censored": (nnbm.CensoredMvNormal.dist, BASE),
    "dense": (RG, BASE),
    "shared": (RG, {"A": COV, "b": np.array([0.5, -0.5])}),
    "diagonal": (lambda cov, **kw: RG(cov=pt.diag(cov), **kw), BASE | {"cov": np.diag(COV)}),
    "constrained": (
        lambda **kw: RG(**kw, constraints=INCREASING),
        {"mu": BASE["mu"], "cov": COV},
    ),
    "scaled": (
        lambda scale, **kw: RG(scale * COV, constraints=INCREASING, **kw),
        {"scale": np.array(1.5)},
    ),
}
ALL_INPUTS = [
    (case, name) for case, (_, arguments) in CASES.items() for name in [*arguments, "value"]
]
FAST_INPUTS = [("probit", "cov"), ("censored", "cov")]
BATCH_SHAPES = [(2,), (3,), (4,), (2, 3)]


def mark_slow(cases, fast_cases):
    return [c if c in fast_cases else pytest.param(*c, marks=pytest.mark.slow) for c in cases]


def make_inputs(values):
    return {k: pt.tensor(k, shape=v.shape) for k, v in values.items()}


def make_batch(name, value, shape):
    steps = np.arange(np.prod(shape)).reshape(*shape, *(1,) * value.ndim)
    if name == "value":
        return np.stack([np.roll(value, k, 0) for k in steps.flat]).reshape(*shape, *value.shape)
    return value - 0.1 * steps if name == "lower" else value * (1 + 0.3 * steps)


def check_against_loop(case, name, shapes, mode=None):
    constructor, values = CASES[case]
    variables = make_inputs(values)
    x, value = constructor(**variables), pt.tensor("value", shape=ROWS.shape)
    logp = pm.logp(x, value)
    outputs = [logp, *pt.grad(logp.sum(), list(variables.values()))]
    variables["value"] = value
    values = values | {"value": 1.0 * (ROWS > 0.5) if case == "probit" else ROWS}
    single = pytensor.function(list(variables.values()), outputs, mode=mode)
    for ndim in {len(shape) for shape in shapes}:
        batched = pt.tensor(name, shape=(None,) * ndim + values[name].shape)
        vectorized = vectorize_graph(outputs, {variables[name]: batched})
        arguments = list((variables | {name: batched}).values())
        function = pytensor.function(arguments, vectorized, mode=mode)
        for shape in (shape for shape in shapes if len(shape) == ndim):
            batch = make_batch(name, values[name], shape)
            results = function(**values | {name: batch})
            assert results[0].shape == (*shape, len(ROWS)) and np.isfinite(results[0]).all()
            for index in np.ndindex(shape):
                expected = single(**values | {name: batch[index]})
                for result, entry in zip(results, expected, strict=True):
                    result = np.broadcast_to(result, shape + entry.shape)[index]
                    np.testing.assert_allclose(result, entry, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("case", "name"), mark_slow(ALL_INPUTS, FAST_INPUTS))
def test_logp_and_gradient_equal_a_loop(case, name):
    check_against_loop(case, name, BATCH_SHAPES, "FAST_COMPILE")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
@pytest.mark.parametrize("case", ["probit", "shared"])
def test_compiled_backends_equal_a_loop(case, mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    check_against_loop(case, "cov" if case == "probit" else "A", [(3,)], mode)


@pytest.mark.parametrize(("batch_size", "size"), [(3, None), (2, (3,))])
@pytest.mark.parametrize("case", ["probit", "censored", "dense", "diagonal", "constrained"])
def test_draws_use_the_parameters_of_their_batch_entry(case, batch_size, size):
    """Each row's mean is far inside the support, so a draw identifies its mean and its scale."""
    scale, mu = pt.scalar("scale"), np.array([[10.0, 20], [30, 40], [50, 60]])
    if case == "probit":
        mu = mu * [[1, -1], [-1, 1], [1, 1]]
    cov = np.diag(COV) if case == "diagonal" else COV
    x = CASES[case][0](mu=mu, cov=scale**2 * cov, size=size)
    scales = np.array([1e-6, 1e-3, 1.0])[:batch_size]
    draws = pm.draw(vectorize_graph(x, {scale: pt.as_tensor(scales)}), 20, random_seed=0)
    assert draws.shape == (20, batch_size, 3, 2)
    if case == "probit":
        assert (draws == (mu > 0)).all()
        return
    z = (draws - mu) / scales[:, None, None] / np.sqrt(np.diag(COV))
    for entry in z.swapaxes(0, 1):
        assert stats.kstest(entry[..., 0].ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(z[:, 0, :, 0].ravel(), z[:, 1, :, 0].ravel())[0, 1]) < 4 / 60**0.5


def test_draws_follow_a_size_that_is_read_from_a_batched_parameter():
    mu = pt.matrix("mu", shape=(None, 2))
    x = nnbm.CensoredMvNormal.dist(mu, 1e-12 * COV, shape=mu.shape)
    batch = make_batch("mu", ROWS + 1, (4,))
    draws = pm.draw(vectorize_graph(x, {mu: pt.as_tensor(batch)}), random_seed=0)
    np.testing.assert_allclose(draws, batch, atol=1e-4)


def test_draws_over_the_scale_of_a_sparse_matrix_are_rejected():
    scale, Q = pt.scalar("scale"), sparse.diags([-1.0, 3, -1], [-1, 0, 1], (501, 501))
    x = RG(scale * Q)
    with pytest.raises(NotImplementedError, match="sparse"):
        vectorize_graph(x, {scale: pt.vector()})


def test_marginalizing_a_discrete_variable_matches_enumeration():
    """This is how pymc-extras marginalizes: the model's logp, vectorized over the categories."""
    weights, correlations = np.array([0.2, 0.3, 0.5]), np.array([-0.8, 0.1, 0.7])
    signs = np.array([[1, 1], [1, 0], [1, 1]])
    with pm.Model() as model:
        k = pm.Categorical("k", weights)
        rho = pt.as_tensor(correlations)[k]
        nnbm.MvProbit("y", cov=[[1, rho], [rho, 1]], observed=signs)
    joint = vectorize_graph(model.logp(), {model.rvs_to_values[k]: pt.arange(3)})
    agree = 1 / 4 + np.arcsin(correlations) / (2 * np.pi)
    expected = logsumexp(2 * np.log(agree) + np.log(0.5 - agree), b=weights)
    assert pt.logsumexp(joint).eval() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("case", ["probit", pytest.param("dense", marks=pytest.mark.slow)])
def test_gradient_of_a_vectorized_logp_equals_a_loop(case):
    """NUTS differentiates after marginalization. The number of rows is not static in this test."""
    scale, mu, value = pt.scalar("scale"), pt.matrix("mu"), pt.matrix("value")
    logp = pm.logp(CASES[case][0](mu=mu, cov=COV + scale * np.eye(2)), value)
    scales = pt.vector("scales")
    vectorized = vectorize_graph(logp, {scale: scales})
    values = {"mu": BASE["mu"], "value": 1.0 * (ROWS > 0.5)}
    outputs = [vectorized.shape, *pt.grad(vectorized.sum(), [scales, mu])]
    shape, by_scale, by_mu = pytensor.function([scales, mu, value], outputs)([0.0, 1, 2], **values)
    single = pytensor.function([scale, mu, value], pt.grad(logp.sum(), [scale, mu]))
    expected = list(zip(*(single(entry, **values) for entry in (0.0, 1.0, 2.0)), strict=True))
    assert shape.tolist() == [3, 3]
    np.testing.assert_allclose(by_scale, expected[0], 1e-8)
    np.testing.assert_allclose(by_mu, sum(expected[1]), 1e-8)
