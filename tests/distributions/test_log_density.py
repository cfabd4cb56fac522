"""The terms of logp that the compiler lowers, and the inferred definiteness of A."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import ancestors

import pymc_nnbm as nnbm
from pymc_nnbm.distributions.ops.callbacks import CoreOp
from pymc_nnbm.distributions.scale import get_scalar_op

dist = nnbm.RectifiedGaussian.dist
Q = np.array([[2.0, -1, 0.3], [-1, 2, 0.1], [0.3, 0.1, 1]])
EYE = np.eye(3)
DIAGONAL = {
    "scaled": lambda s, v: {"A": s * EYE},
    "scaled, with b": lambda s, v: {"A": s * np.diag([1.0, 2, 3]), "b": v},
    "any sign": lambda s, v: {"A": pt.diag(v - 1), "b": s, "upper": 2},
    "cov": lambda s, v: {"mu": v, "cov": s**2 * EYE},
    "tau": lambda s, v: {"mu": -s, "tau": v * pt.eye(3), "upper": [2, np.inf, 3]},
    "chol": lambda s, v: {"mu": 0.5, "chol": EYE * v[:, None] / s},
    "sum": lambda s, v: {"mu": v * np.arange(4)[:, None], "cov": pt.diag(v) + s * EYE},
}
COUPLED = {
    "fixed": lambda s, v: {"A": Q, "b": 1},
    "cone": lambda s, v: {"A": s * Q},
    "cone about mu": lambda s, v: {"mu": -1, "lower": -1, "cov": s * Q},
    "b": lambda s, v: {"A": s * Q, "b": v},
    "mu": lambda s, v: {"mu": v * np.arange(4)[:, None], "chol": s * np.tril(Q), "upper": 1 + s},
    "far mu": lambda s, v: {"mu": -300 * v, "tau": Q},
}


@pytest.mark.parametrize("name", [*DIAGONAL, *COUPLED])
def test_the_terms_sum_to_logp_up_to_a_constant(name):
    s, v, x = pt.scalar(), pt.vector(shape=(3,)), pt.matrix(shape=(4, 3))
    rv = dist(**(DIAGONAL | COUPLED)[name](s, v), size=4)
    terms = rv.owner.op.build_logp_terms(x, *rv.owner.inputs)
    difference = pm.logp(rv, x).sum() - sum(term.sum() for term in terms)
    function = pytensor.function(
        [s, v, x], difference, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    rng = np.random.default_rng(0)
    differences = [
        function(0.5 + rng.random(), 0.5 + rng.random(3), rng.random((4, 3))) for _ in range(3)
    ]
    assert np.isfinite(differences).all()
    assert np.ptp(differences) < 1e-7
    in_x = [u for u in ancestors(terms) if x in set(ancestors([u]))]
    assert not any(isinstance(get_scalar_op(u), pytensor.scalar.Switch) for u in in_x)
    if name in DIAGONAL or name in ("fixed", "cone", "cone about mu"):
        used = ancestors([difference] if name in DIAGONAL else terms)
        assert not any(u.owner and isinstance(u.owner.op, CoreOp) for u in used)


@pytest.mark.parametrize("name", ["scaled", "scaled, with b", "cone", "cone about mu", "b"])
def test_the_last_term_is_not_finite_for_invalid_parameters(name):
    s = pt.scalar()
    rv = dist(**(DIAGONAL | COUPLED)[name](s, pt.ones(3)))
    last = rv.owner.op.build_logp_terms(pt.ones(3), *rv.owner.inputs)[-1]
    assert not np.isfinite(last.sum().eval({s: -1.0}, mode="FAST_COMPILE"))


def test_definiteness_depends_on_the_sign_of_a_scale():
    def is_known_definite(**kwargs):
        rv = dist(**kwargs)
        return rv.owner.op.is_definite(rv.owner)

    with pm.Model():
        s, free, v = pm.LogNormal("s"), pm.Normal("free"), pm.Normal("v", shape=3)
        for positive in s, 1 / s**2, pt.exp(free), free**2, pm.Uniform("u", 0, 2):
            for matrix in Q, EYE:
                assert is_known_definite(A=positive * matrix, upper=1)
                assert not is_known_definite(A=-positive * matrix, upper=1)
                assert not is_known_definite(A=-(positive * matrix), upper=1)
                assert not is_known_definite(A=positive * -matrix, upper=1)
        assert not is_known_definite(A=free * Q, upper=1)
        assert is_known_definite(A=free * Q)
        assert not is_known_definite(A=pt.diag(v), upper=1)
        assert is_known_definite(A=pt.diag(pt.exp(v)), upper=1)
        assert is_known_definite(tau=Q + pt.diag(v))
        assert not is_known_definite(A=s * np.array([[1, 2], [2, 1]]))
        assert not is_known_definite(A=-Q, upper=1)
