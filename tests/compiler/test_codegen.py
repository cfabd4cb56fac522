"""Likelihoods that are difficult to compile."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from oracles import P, assert_matches, assert_mean, integrate_on_grid, make_quadratic
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import sparse, stats
from stepping import sample_model

import pymc_nnbm as nnbm
from pymc_nnbm.compiler.backend.codegen import Compiler

K, Y = np.array([[1.0, 0.5], [0.2, 1.5], [1.0, 1.0]]), np.array([0.9, 0.7, 1.2])


@pytest.mark.parametrize("form", ["sparse", "ifelse", "dims"])
def test_likelihoods_that_do_not_vectorize(form):
    counts = np.array([3, 0, 5])
    with pm.Model(coords={"part": range(2), "row": range(3)}):
        x = nnbm.RectifiedGaussian("x", *P, dims="part")
        if form == "sparse":
            rate = ps.structured_dot(ps.as_sparse(sparse.csr_matrix(K)), x[:, None] ** 2)[:, 0]
            pm.Poisson("y", rate, observed=counts)
        elif form == "ifelse":
            pm.Poisson("y", K @ pytensor.ifelse(x[0] > 50, x, x**2), observed=counts)
        else:
            pmd = pytest.importorskip("pymc.dims")
            rate = (
                pmd.as_xtensor(K, dims=("row", "part")) * pmd.as_xtensor(x, dims=("part",)) ** 2
            ).sum("part")
            pmd.Potential("y", pmd.as_xtensor(counts, dims=("row",)) * pmd.math.log(rate) - rate)
        draws = sample_model().posterior["x"]
    rates = lambda x: x**2 @ K.T  # noqa: E731
    assert_matches(
        draws,
        integrate_on_grid(
            lambda x: make_quadratic(*P)(x) + stats.poisson.logpmf(counts, rates(x)).sum(1),
            [0, 0],
            [5, 5],
        ),
    )


def test_variables_of_pymc_dims():
    pmd = pytest.importorskip("pymc.dims")
    with pm.Model(coords={"part": range(2), "row": range(3)}):
        x = pmd.as_xtensor(nnbm.RectifiedGaussian("x", *P), dims=("part",))
        mean = (pmd.as_xtensor(K, dims=("row", "part")) * x).sum("part") + pmd.Normal("c")
        pmd.Normal("y", mean, 0.7, observed=pmd.as_xtensor(Y, dims=("row",)))
        draws = sample_model().posterior["x"]
    noise = np.linalg.inv(0.49 * np.eye(3) + 1)
    assert_matches(
        draws,
        integrate_on_grid(
            make_quadratic(P[0] + K.T @ noise @ K, P[1] + K.T @ noise @ Y), [0, 0], [6, 6]
        ),
    )


def test_a_quadratic_block_variable_from_pymc_dims():
    pmd = pytest.importorskip("pymc.dims")
    with pm.Model(coords={"part": range(2)}):
        pmd.Normal("y", pmd.HalfNormal("x", dims="part").sum("part"), 1, observed=1.0)
        draws = sample_model().posterior["x"]
    assert_matches(draws, integrate_on_grid(make_quadratic(np.eye(2) + 1, [1, 1]), [0, 0], [6, 6]))


class RaisingOp(Op):
    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        if 1.5 < inputs[0][0] < 2:
            raise ZeroDivisionError("the user's own fault")
        outputs[0][0] = np.array(0.0)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_exception_in_a_likelihood_propagates(compiled):
    with pm.Model(), pytest.raises((ZeroDivisionError, AssertionError), match="user's own fault"):
        x = nnbm.RectifiedGaussian("x", *P)
        check = pytensor.raise_op.Assert("the user's own fault")(-x[0], abs(x[0] - 1.75) > 0.25)
        pm.Potential("p", check if compiled else RaisingOp()(x))
        sample_model()


def test_a_power_of_a_base_that_underflows_does_not_raise():
    t = pt.vector("t", shape=(1,))
    cost = (pt.sigmoid(t) ** np.arange(40)).sum()
    function = Compiler()([t], [cost], cost, [t], 1)
    assert function._evaluate_graph(np.array([-1000.0]))[0] == 1


@pytest.mark.slow
def test_a_switch_on_a_hyperparameter_keeps_each_branchs_constant():
    with pm.Model():
        x, w = pm.HalfNormal("x", shape=3), pm.StudentT("w", 5, sigma=1)
        pm.Potential("p", pt.switch(w > 0, np.log(3) / 3 - x, -x))
        draws = sample_model().posterior["w"].values
    assert_mean((draws > 0)[..., None], 0.75)


def test_new_data_reuse_the_compiled_graph():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *P)
        pm.Normal("y", K @ x, pm.LogNormal("sigma", 1, 2), observed=pm.Data("data", Y))
        step = nnbm.ReflectiveSlice()
        pm.set_data({"data": 2 * Y})
        sample_model(10, 1, step=step)
    assert len(step._compiler._cache) == 1
