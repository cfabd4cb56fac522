"""A sparse A: its input forms, its logp, and what is rejected at the size of an image."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from oracles import assert_mean
from scipy import sparse

import pymc_nnbm as nnbm
from pymc_nnbm.distributions.log_density import MAX_SMALL_SIZE
from pymc_nnbm.distributions.ops import log_z

dist = nnbm.RectifiedGaussian.dist
FAST_COMPILE = {"mode": "FAST_COMPILE"}
# Its inverse has correlation one half, so the quadrant holds a third of the normal's mass.
PAIR = np.array([[2, -1], [-1, 2]])
PAIR_LOG_Z = np.log(2 * np.pi / 3**0.5 / 3)
PAIR_MEAN = (2 / 3) ** 0.5 * 1.5 / (2 * (2 * np.pi) ** 0.5) * 3


def build_pair_precision(n):
    return sparse.csr_matrix(sparse.kron(sparse.identity(n // 2), PAIR), dtype=float)


def build_grid_precision(side):
    step, eye = sparse.diags([-1.0, 1.0], [0, 1], shape=(side - 1, side)), sparse.identity(side)
    laplacian = sparse.kron(step.T @ step, eye) + sparse.kron(eye, step.T @ step)
    return sparse.csr_matrix(laplacian + 0.01 * sparse.identity(side**2))


INPUT_FORMS = {
    "pytensor": lambda t, Q: {"A": t * ps.as_sparse(Q)},
    "scipy": lambda t, Q: {"A": t * Q},
    "integer array": lambda t, Q: {"A": sparse.coo_array(Q).astype(int) * t},
    "float32 columns": lambda t, Q: {"A": t * ps.as_sparse(Q.tocsc().astype("float32"))},
    "shared": lambda t, Q: {"A": t * pytensor.shared(Q)},
    "sum": lambda t, Q: {"A": 3 * t * Q - 2 * t * Q},
    "negated": lambda t, Q: {"A": -t * -Q},
    "tau": lambda t, Q: {"mu": 0, "tau": t * Q},
}


@pytest.mark.parametrize("n", [6, MAX_SMALL_SIZE + 2])
@pytest.mark.parametrize("form", INPUT_FORMS)
def test_every_input_form_gives_the_same_density(form, n):
    Q, t, x = build_pair_precision(n), pt.scalar(), np.random.default_rng(0).random((2, 3, n))
    rv = dist(**INPUT_FORMS[form](t, Q), size=(2, 3))
    total = sum(v.sum() for v in rv.owner.op.build_logp_terms(pt.as_tensor(x), *rv.owner.inputs))
    energy = np.vdot(x, x @ Q.toarray()) / 2
    assert total.eval({t: 3.0}, **FAST_COMPILE) == pytest.approx(3 * n * np.log(3) - 3 * energy)
    assert rv.owner.op.is_definite(rv.owner)


@pytest.mark.parametrize("n", [6, pytest.param(MAX_SMALL_SIZE + 2, marks=pytest.mark.slow)])
def test_an_explicit_logp_is_normalized(n):
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", build_pair_precision(n))
    value = pm.logp(x, np.ones(n)).eval(**FAST_COMPILE)
    assert value == pytest.approx(-n / 2 * (1 + PAIR_LOG_Z), abs=0.05)


def test_blocks_that_share_no_coordinate_may_each_have_a_scale():
    s, t, empty = pt.scalar(), pt.scalar(), sparse.csr_matrix
    first = sparse.block_diag([build_pair_precision(400), empty((200, 200))])
    second = sparse.block_diag([empty((400, 400)), build_pair_precision(200)])
    rv = dist(s * first + t * second)
    total = sum(v.sum() for v in rv.owner.op.build_logp_terms(pt.ones(600), *rv.owner.inputs))
    expected = 200 * (np.log(2) - 2) + 100 * (np.log(5) - 5)
    assert total.eval({s: 2.0, t: 5.0}, **FAST_COMPILE) == pytest.approx(expected)


def test_an_image_needs_no_dense_matrix_and_no_log_z():
    Q, n = build_grid_precision(256), 256**2
    log_z._estimate_precise_log_z.cache_clear()
    tracemalloc.start()
    with pm.Model() as model:
        nnbm.RectifiedGaussian("x", pm.HalfFlat("tau") * Q)
        model.check_start_vals(model.initial_point())
        density = model.compile_fn([model.logp(), model.dlogp()])
    x = np.random.default_rng(0).random(n)
    value, gradient = density({"tau_log__": np.log(3.0), "x_log__": np.log(x)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    energy = 3 * x @ (Q @ x) / 2
    assert value == pytest.approx((n / 2 + 1) * np.log(3) - energy + np.log(x).sum())
    np.testing.assert_allclose(gradient, [n / 2 + 1 - energy, *(1 - 3 * x * (Q @ x))], atol=1e-8)
    assert peak < 5e8
    assert log_z._estimate_precise_log_z.cache_info().misses == 0


def test_unsupported_or_invalid_large_matrices_are_rejected():
    Q, s, t = build_grid_precision(80), pt.scalar(), pt.scalar()
    x, eye = np.ones(6400), sparse.identity(6400)
    with pm.Model() as model:
        free = nnbm.RectifiedGaussian("free", Q)
        pm.Mixture("mixed", [0.5, 0.5], [dist(Q), dist(2 * Q)])
    for build_logp in lambda: pm.logp(free, x), model.logp:
        with pytest.raises(ValueError, match="normalized logp is unavailable"):
            build_logp()
    for rv in dist(s * Q + t * eye), dist(t * Q, b=1):
        with pytest.raises(ValueError, match="log Z depends on the unknown"):
            pm.logp(rv, x)
    for arguments in {"cov": Q}, {"A": ps.as_sparse(Q) * pt.matrix()}:
        with pytest.raises(ValueError, match=r"past the limit of 5000.*as_sparse"):
            dist(**arguments)
    with pytest.raises(ValueError, match="cannot be normalized"):
        dist(t * (Q - 0.01 * eye))
    with pytest.raises(ValueError, match="not symmetric"):
        dist(t * sparse.triu(Q))


def test_a_sparse_diagonal_has_a_closed_form_at_any_size():
    t, n = pt.scalar(), 256**2
    value = pm.logp(dist(mu=0, cov=t * sparse.identity(n)), np.ones(n)).eval(
        {t: 4.0}, **FAST_COMPILE
    )
    assert value == pytest.approx(-n * (1 / 8 + np.log(2 * np.pi) / 2))


def test_forward_draws_follow_the_scale():
    t = pt.scalar()
    draw = pm.compile(
        [t],
        dist(t * build_pair_precision(MAX_SMALL_SIZE + 2), size=4),
        random_seed=0,
        **FAST_COMPILE,
    )
    for value in 0.25, 9.0:
        assert_mean(draw(value).reshape(4, -1, 2), PAIR_MEAN / value**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_nuts_leaves_the_scale_at_its_prior(sampler):
    pytest.importorskip(sampler)
    with pm.Model():
        nnbm.RectifiedGaussian(
            "x", pm.LogNormal("tau", 1, 0.05) * build_pair_precision(MAX_SMALL_SIZE + 2)
        )
        options = {"tune": 300, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
        draws = pm.sample(400, nuts_sampler=sampler, **options).posterior
    assert_mean(np.log(draws["tau"]), 1, min_ess=100)
    assert_mean(draws["x"].mean("x_dim_0") * draws["tau"] ** 0.5, PAIR_MEAN, min_ess=100)
