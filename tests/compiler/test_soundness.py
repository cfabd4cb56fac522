"""Models in which something is constant at the initial point only by accident."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import P_MEAN, P, assert_matches, assert_mean, integrate_on_grid
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import special, stats
from stepping import get_variable_names, sample_model

import pymc_nnbm as nnbm
from pymc_nnbm.compiler.analysis import folding
from pymc_nnbm.compiler.backend.codegen import Compiler
from pymc_nnbm.step import assignment

SERIES = np.array([0.1, -0.2, 0.3, 0.6, 0.4, 1.4, 0.7, 1.2, 0.8, 1.0])


@pytest.mark.slow
def test_a_factors_bound_follows_its_parent():
    with pm.Model():
        bound = pm.Exponential("u", 1)
        pm.Normal("measured", bound, 0.05, observed=3)
        W = nnbm.RectifiedGaussian("W", A=np.eye(2), shape=(8, 2))
        H = nnbm.RectifiedGaussian("H", A=np.eye(2), upper=bound, shape=(5, 2))
        pm.Normal("y", W @ H.T, 1e3, observed=np.ones((8, 5)))
        draws = sample_model(600, tune=200).posterior["H"].values
    expected = stats.truncnorm(0, 3)
    assert_mean(np.stack([draws, draws > 1.5], -1), [expected.mean(), expected.sf(1.5)] * 10, 300)


@pytest.mark.slow
def test_a_scale_may_have_a_random_bound():
    with pm.Model():
        width = pm.Uniform("u", 0.5, 2)
        scale = nnbm.RectifiedGaussian("s", A=[[1]], lower=0.1, upper=width + 0.1)
        x = nnbm.RectifiedGaussian("x", mu=0, cov=scale[0] ** 2 * np.eye(3))
        pm.Deterministic("z", x / scale)
        draws = sample_model(1000, tune=200).posterior
    widths = 0.5 + 1.5 * (np.arange(500) + 0.5) / 500
    assert_mean(draws["s"], stats.truncnorm.mean(0.1, widths + 0.1).mean(), 300)
    assert_mean(draws["u"], 1.25, 300)
    assert_mean(draws["z"], stats.halfnorm.mean())


@pytest.mark.parametrize("form", ["slice", pytest.param("mask", marks=pytest.mark.slow)])
def test_a_slice_may_vary_in_length(form):
    with pm.Model():
        k, data = pm.DiscreteUniform("k", 1, 9), pt.as_tensor(SERIES)
        mean, scale = pm.HalfNormal("m", 1), pm.LogNormal("s", -1, 0.5)
        is_early = np.arange(10) < k
        early, late = (data[:k], data[k:]) if form == "slice" else (data[is_early], data[~is_early])
        pm.Potential("early", pm.logp(pm.Normal.dist(0, 0.5), early).sum())
        pm.Potential("late", pm.logp(pm.Normal.dist(mean, scale), late).sum())
        draws = sample_model(3000, tune=200).posterior

    def compute_log_density(points):
        m, s = points.T[..., None]
        early, late = stats.norm.logpdf(SERIES, 0, 0.5), stats.norm.logpdf(SERIES, m, s)
        log_terms = [early[:k].sum() + late[:, k:].sum(1) for k in range(1, 10)]
        prior = stats.lognorm.logpdf(s, 0.5, scale=np.exp(-1)) - m**2 / 2
        return special.logsumexp(log_terms, 0) + prior[:, 0]

    expected = integrate_on_grid(compute_log_density, [0, 0], [4, 3], 20)
    np.testing.assert_allclose(expected.mean(), [0.897, 0.377], atol=1e-3)
    assert_matches(np.stack([draws["m"], draws["s"]], -1), expected)


@pytest.mark.slow
def test_a_long_slice_of_laplace_terms_stays_in_its_buffer():
    series = np.random.default_rng(0).laplace(np.arange(2000) >= 200, 0.5)
    with pm.Model():
        k, data = pm.DiscreteUniform("k", 1, 1999), pt.as_tensor(series)
        pm.Potential("early", pm.logp(pm.Laplace.dist(0, 0.5), data[:k]))
        pm.Potential("late", pm.logp(pm.Laplace.dist(pm.HalfNormal("m", 1), 0.5), data[k:]))
        draws = sample_model(1000, tune=1000, initvals={"k": 300}).posterior["m"]

    def compute_log_density(m):
        late = -2 * np.abs(series - m)
        changes = (-2 * np.abs(series) - late).cumsum(1)[:, :-1]
        return late.sum(1) + special.logsumexp(changes, 1) - m[:, 0] ** 2 / 2

    assert_matches(draws.values[..., None], integrate_on_grid(compute_log_density, [0.85], [1.15]))


def test_a_graph_cannot_write_past_its_results():
    x = pt.vector("x", shape=(4,))
    function = Compiler()([x], [x[x > 0]], x.sum(), [], 2)
    assert list(function.function(np.array([1.0, -1, 2, -1]))) == [1, 2]
    results, addresses = np.zeros(4), np.zeros(2, dtype=np.int64)
    buffers = function.link_arrays(np.ones(4), results[:2], addresses)
    assert np.isnan(function._compiled.entry_point(buffers)) and not results[2:].any()
    with pytest.raises(ValueError, match="did not return the 2 values"):
        function.function(np.ones(4))


@pytest.mark.slow
def test_the_partition_follows_the_data():
    distance, values = np.abs(np.arange(4) - np.arange(4)[:, None]), np.array([0.5, 1.5, 2.5, 3])
    with pm.Model():
        length = pm.LogNormal("length", 0, 0.3)
        f = nnbm.RectifiedGaussian("f", mu=0, cov=4 * pt.exp(-distance / length))
        pm.Censored("y", pm.Normal.dist(f, 0.1), upper=3, observed=pm.Data("data", np.ones(4)))
        step = nnbm.ReflectiveSlice()
        pm.set_data({"data": values})
        draws = sample_model(200, 1, step=step).posterior["f"].values
    np.testing.assert_allclose(draws.mean((0, 1))[:3], values[:3], atol=0.05)
    np.testing.assert_allclose(draws.std((0, 1))[:3], 0.1, rtol=0.3)
    assert draws[..., 3].min() > 2.5


def test_data_may_change_within_a_chain():
    def flip_data(trace, draw):
        if len(trace) == 1000:
            pm.set_data({"b": -P[1]})

    with pm.Model():
        nnbm.RectifiedGaussian("x", P[0], pm.Data("b", P[1]))
        draws = sample_model(2000, 1, tune=0, callback=flip_data).posterior["x"].values
    assert_mean(draws[:, :1000], P_MEAN)
    assert_mean(draws[:, 1000:], P_MEAN[::-1])


class PlaceholderStep(BlockedStep):
    """Draws a variable whose logp in the model is a placeholder, as BART's step does."""

    name = "placeholder"

    def __init__(self, vars, model=None, **kwargs):
        model = pm.modelcontext(model)
        self.vars = [model.rvs_to_values.get(v, v) for v in vars]
        self.rng = np.random.default_rng()

    def step(self, point):
        return point | {"trend": self.rng.normal(0, 1e-3, 2)}, []

    @staticmethod
    def competence(var, has_grad):
        return Competence.IDEAL if var.name == "trend" else Competence.INCOMPATIBLE


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_variable_of_another_step_is_not_assigned(is_registered):
    STEP_METHODS.extend([PlaceholderStep] * is_registered)
    try:
        with pm.Model():
            trend, x = pm.Normal("trend", 0, 100, shape=2), nnbm.RectifiedGaussian("x", np.eye(2))
            pm.Normal("y", trend + x, 0.1, observed=[1, 2])
            steps = [nnbm.ReflectiveSlice()]
            if is_registered:
                assert get_variable_names(steps[0]) == {"x"}
                with pytest.raises(ValueError, match="trend belongs to another"):
                    nnbm.ReflectiveSlice([x, trend])
            else:
                steps.append(PlaceholderStep([trend]))
            assert_mean(
                sample_model(500, step=steps, tune=50).posterior["x"], np.array([1, 2]) / 1.01
            )
    finally:
        STEP_METHODS[:] = [v for v in STEP_METHODS if v is not PlaceholderStep]


@pytest.mark.parametrize("fault", ["density", "support"])
def test_verification_follows_the_conditioning_variables(fault, monkeypatch):
    """A compiler that freezes `k` at its initial value of 0 is correct until `k` changes."""
    fold_node = folding.ConstantFolder._fold_node

    def freeze_comparison(self, node, inputs):
        if type(folding.get_scalar_op(node)).__name__ == "EQ" and "k" in map(
            str, inputs[0].owner.inputs if inputs[0].owner else ()
        ):
            return [pt.constant(False)]
        return fold_node(self, node, inputs)

    monkeypatch.setattr(folding.ConstantFolder, "_fold_node", freeze_comparison)
    with pm.Model():
        k, x = pm.Bernoulli("k", 0.5, initval=0), nnbm.RectifiedGaussian("x", *P)
        term = -x[0] if fault == "density" else pt.switch(x[0] < 0.5, 0, -np.inf)
        pm.Potential("p", pt.switch(pt.eq(k, 1), term, 0))
        step = nnbm.ReflectiveSlice()
        with pytest.raises(ValueError, match="differs from the model's own"):
            sample_model(1000, 4, step=step, tune=100)


def test_chains_start_from_their_initvals():
    A = 100 * np.array([[1, -0.9999], [-0.9999, 1]])
    with pm.Model():
        nnbm.RectifiedGaussian("x", A)
        step, initvals = nnbm.ReflectiveSlice(), [{"x": [0.5, 0.5]}, {"x": [20.0, 20.0]}]
        draws = [
            sample_model(1, 1, step=step, tune=0, initvals=v).posterior["x"].values
            for v in initvals
        ]
        assert not np.array_equal(*draws)
        remote = sample_model(step=step, initvals={"x": [1e9, 1.0]}).posterior["x"]
    assert_mean(remote[..., 0], 50**0.5 * (2 / np.pi) ** 0.5, atol=0.1)


def test_steps_are_assigned_from_one_analysis(monkeypatch):
    calls, partition_variables = [], assignment.partition_variables
    monkeypatch.setattr(
        assignment,
        "partition_variables",
        lambda *a, **k: calls.append(1) or partition_variables(*a, **k),
    )
    with pm.Model() as model:
        x = nnbm.RectifiedGaussian("x", [[1, 2], [2, 1]], [1, 1])
        pm.Normal("y", x[0] + sum(pm.Normal(f"c{k}") for k in range(5)), observed=1)
    assert len(pm.sampling.mcmc.assign_step_methods(model)[1][nnbm.ReflectiveSlice]) == 6
    assert len(calls) == 1


class NarrowDomain(Op):
    """Zero, with an error for arguments that only the search for modes reaches."""

    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        if abs(inputs[0]) > 150:
            raise KeyError("outside the table")
        outputs[0][0] = np.array(0.0)


def test_the_search_for_modes_reports_a_models_exception():
    with pm.Model(), pytest.raises(KeyError, match="outside the table"):
        w = pm.Logistic("w", 100, 0.1)
        pm.Potential("p", NarrowDomain()(w))
        pm.Normal("y", pm.HalfNormal("x") + w, 100, observed=100)
        sample_model(10, 1)


@pytest.mark.slow
def test_a_seed_fixes_the_draws_on_any_cores_after_a_change_of_data():
    draws = []
    for cores in 1, 2:
        with pm.Model():
            x, scale = pm.HalfNormal("x", shape=2), pm.HalfNormal("s")
            pm.Normal("y", x, scale, observed=pm.Data("data", np.ones(2)))
            step = nnbm.ReflectiveSlice()
            pm.set_data({"data": [2.0, 3]})
            idata = sample_model(50, step=step, cores=cores, initvals=[{"s": 0.5}, {"s": 2.0}])
        draws.append(idata.posterior["s"].values)
    assert np.array_equal(*draws)
