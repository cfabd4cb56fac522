"""The density that the step lowers from a model's graph, checked against PyMC's logp."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from oracles import P
from pytensor.tensor.signal import convolve1d
from scipy import sparse

import pymc_nnbm as nnbm
from pymc_nnbm.compiler.analysis import quadratic_terms
from pymc_nnbm.compiler.analysis.folding import inline_graph
from pymc_nnbm.compiler.backend import codegen, lowering
from pymc_nnbm.compiler.backend.codegen import Compiler
from pymc_nnbm.compiler.backend.lowering import lower_partition
from pymc_nnbm.compiler.frontend.partition import partition_variables
from pymc_nnbm.density.buffers import LogDensityEvaluator

K = np.array([[1.0, 0.5], [0.2, 1.5], [1.0, -1.0]])
Y = np.arange(1.0, 10).reshape(3, 3)
SPARSE = ps.as_sparse(sparse.csr_matrix(np.eye(3) + np.eye(3, k=1)))

# name: (the model's other terms, whether they are quadratic in x, whether x's rows are independent)
MODELS = {
    "normal": (lambda x, s: pm.Normal("y", x @ K.T, s, observed=Y), True, True),
    "transposed": (lambda x, s: pm.Normal("y", K @ x.T, tau=s, observed=Y), True, True),
    "lognormal": (lambda x, s: pm.LogNormal("y", s * x[:, :1] + 1, 2, observed=Y), True, True),
    "mvnormal": (
        lambda x, s: pm.MvNormal("y", x @ K.T, cov=s * (np.eye(3) + 0.3), observed=Y),
        True,
        True,
    ),
    "mvnormal_precision": (
        lambda x, s: pm.MvNormal("y", x @ K.T, tau=s * (np.eye(3) + 0.3), observed=Y),
        True,
        True,
    ),
    "unknown_covariance": (
        lambda x, s: pm.MvNormal("y", x @ K.T, cov=s * np.eye(3) + 0.3, observed=Y),
        False,
        True,
    ),
    "einsum": (
        lambda x, s: pm.Normal("y", pt.einsum("ij,rj->ri", K, x), s, observed=Y),
        True,
        True,
    ),
    "grouped": (
        lambda x, s: pm.Normal("y", x[[0, 0, 2]].sum(1), s + np.arange(3), observed=Y[0]),
        True,
        True,
    ),
    "flattened": (lambda x, s: pm.Normal("y", x.ravel(), s, observed=np.ones(6)), True, True),
    "joined": (
        lambda x, s: pm.Normal("y", pt.concatenate([x, s * x[:, :1]], 1), 1, observed=Y),
        True,
        True,
    ),
    "latent_child": (lambda x, s: pm.Normal("z", pm.Deterministic("d", 2 * x), s), True, True),
    "potential": (lambda x, s: pm.Potential("p", -s * (x**2).sum() / 2 + x.sum()), True, True),
    "cumulative": (lambda x, s: pm.Normal("y", x.cumsum(0), s, observed=Y[:, :2]), True, False),
    "differences": (lambda x, s: pm.Potential("p", -s * (x[1:] - x[:-1]) ** 2), True, False),
    "mixed_rows": (lambda x, s: pm.Normal("y", Y @ x, s, observed=K), True, False),
    "poisson": (lambda x, s: pm.Poisson("y", s * x.sum(1), observed=[1, 2, 3]), False, True),
    "logistic": (lambda x, s: pm.Bernoulli("y", logit_p=x, observed=K > 0.6), False, True),
    "laplace": (lambda x, s: pm.Laplace("y", x, s, observed=K), False, True),
    "hinge": (lambda x, s: pm.Potential("p", -(pt.maximum(x - 1, 0) ** 2).sum()), False, True),
    "switch": (lambda x, s: pm.Potential("p", pt.switch(x > 1, -(x**2), 0)), False, True),
    "floor": (lambda x, s: pm.Potential("p", -pt.floor(x)), False, True),
    "integer_cast": (lambda x, s: pm.Potential("p", -1.0 * x.astype("int64")), False, True),
    "zero_grad": (lambda x, s: pm.Potential("p", -pytensor.gradient.zero_grad(x) * x), True, True),
    "cubic": (lambda x, s: pm.Potential("p", -x * x * x), False, True),
    "as_scale": (lambda x, s: pm.Normal("y", 0, x, observed=K), False, True),
    "bounded_child": (
        lambda x, s: pm.Normal("y", pm.Uniform("u", 0, x[0, 0]), observed=1),
        False,
        True,
    ),
    "count": (lambda x, s: pm.Potential("p", -(x > 1).sum()), False, False),
    "diagonal": (
        lambda x, s: pm.MvNormal("y", x, pt.diag(s + np.ones(2)), observed=K),
        False,
        True,
    ),
    "integer_scale": (
        lambda x, s: pm.Normal("y", x, pm.DiscreteUniform("k", 1, 4), observed=K),
        True,
        True,
    ),
    "largest": (lambda x, s: pm.Potential("p", -x.max()), False, False),
    "indicators": (
        lambda x, s: pm.Normal(
            "y", pt.concatenate([np.ones((3, 1)), x > 1], 1) @ [0, 1, 1], 0.2, observed=Y[0]
        ),
        False,
        True,
    ),
    "sparse": (lambda x, s: pm.Normal("y", ps.dot(SPARSE, x), s, observed=K), True, False),
    "sparse_operator": (lambda x, s: pm.Normal("y", SPARSE @ x, s, observed=K), True, False),
    "sparse_counts": (
        lambda x, s: pm.Poisson("y", ps.structured_dot(SPARSE, x), observed=Y[:, :2]),
        False,
        False,
    ),
    "ifelse": (
        lambda x, s: pm.Normal("y", pytensor.ifelse(x.sum() > 6, x, 2 * x), s, observed=K),
        False,
        False,
    ),
    "convolved": (
        lambda x, s: pm.Normal(
            "y", convolve1d(x.ravel(), [1.0, 2, -1], mode="valid"), s, observed=np.ones(4)
        ),
        True,
        False,
    ),
    "scattered": (
        lambda x, s: pm.Normal("y", pt.zeros(2)[[0, 1, 0]].inc(x[:, 1]), s, observed=Y[0, :2]),
        True,
        False,
    ),
    "overwritten": (lambda x, s: pm.Normal("y", x[1:, 0].set(s), 1, observed=K), True, True),
    "masked": (lambda x, s: pm.Normal("y", pt.where(K > 0.6, x, s), 1, observed=K), True, True),
    "noise_by_group": (
        lambda x, s: pm.Normal("y", x, pt.stack([s, 2 * s])[[0, 1, 1]][:, None], observed=K),
        True,
        True,
    ),
    "unknown_matrix": (lambda x, s: pm.Normal("y", x @ pt.exp(s * K.T), 1, observed=Y), True, True),
    "weighted_squares": (lambda x, s: pm.Potential("p", -Y[0] @ (s * x - 1) ** 2), True, True),
}


@pytest.fixture(autouse=True)
def skip_compilation(monkeypatch):
    """Compiling each small graph would take far longer than its test."""
    monkeypatch.setattr(codegen, "_calls_python", lambda outputs: True)


def _lower_model(model, point):
    x = model["x"]
    (partition,) = partition_variables(model, [x], point)
    return lower_partition(partition, point, {}, Compiler())


@pytest.mark.parametrize("name", MODELS)
def test_the_density_is_the_models_logp(name):
    declare, is_quadratic, has_independent_rows = MODELS[name]
    rng = np.random.default_rng(0)
    with pytensor.config.change_flags(mode="FAST_COMPILE"), pm.Model() as model:
        s = pm.HalfNormal("s")
        declare(nnbm.RectifiedGaussian("x", s * P[0], shape=(3, 2), default_transform=None), s)
        point = model.initial_point()
        logp = (
            model.compile_fn(inline_graph([model.logp()])[0], inputs=model.value_vars)
            if name == "sparse_operator"
            else model.compile_logp()
        )
    density, layout = _lower_model(model, point)
    assert (density.nonquadratic is None, density.rows) == (
        is_quadratic,
        3 if has_independent_rows else 1,
    )
    evaluator = LogDensityEvaluator(density, layout.read_position(point))
    for log_s in -1.0, 0.7:
        points = [
            point | {"s_log__": np.array(log_s), "x": x} for x in 0.1 + 2 * rng.random((5, 3, 2))
        ]
        assert (
            np.ptp(
                [evaluator.compute_log_density(layout.read_position(v)) - logp(v) for v in points]
            )
            < 1e-9
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_differences_couple_rows_in_any_dtype(dtype):
    with pytensor.config.change_flags(floatX=dtype, mode="FAST_COMPILE"), pm.Model() as model:
        x = nnbm.RectifiedGaussian("x", [[1.0]], shape=(3, 1))
        steps = pt.diff(pt.concatenate([np.zeros((1, 1)), x]), axis=0)
        pm.Normal("y", steps, 0.5, observed=[[1], [-0.5], [1]])
        target = _lower_model(model, model.initial_point())[0].quadratic
    D = np.eye(3) - np.eye(3, k=-1)
    np.testing.assert_allclose(target.A, [np.eye(3) + 4 * D.T @ D], 1e-6)
    np.testing.assert_allclose(target.b, [4 * D.T @ [1, -0.5, 1]], 1e-6)


def test_an_incorrect_lowering_is_rejected(monkeypatch):
    add = quadratic_terms.QuadraticTermList.add_product
    monkeypatch.setattr(
        quadratic_terms.QuadraticTermList,
        "add_product",
        lambda self, term, *rest: add(self, term.multiply_coefficient(1.001), *rest),
    )
    with pm.Model(), pytest.raises(ValueError, match="differs from the model's own"):
        pm.Normal("y", K @ nnbm.RectifiedGaussian("x", *P), 0.5, observed=Y[0])
        nnbm.ReflectiveSlice()


def test_rows_that_are_not_independent_are_rejected(monkeypatch):
    monkeypatch.setattr(lowering, "find_components", lambda i, j, count: np.arange(count) // 2)
    with pm.Model(), pytest.raises(ValueError, match="differs from the model's own"):
        x = nnbm.RectifiedGaussian("x", *P, shape=(8, 2))
        pm.Potential("p", -pt.abs(x.sum() - 4))
        nnbm.ReflectiveSlice()
