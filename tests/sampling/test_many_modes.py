"""Targets with very many modes, against transfer matrices, quadrature and symmetry."""

import multimodal_problems
import numpy as np
import pymc as pm
import pytest
from oracles import assert_mean, compute_ess

import pymc_nnbm as nnbm
from pymc_nnbm.normalizer import tempered
from pymc_nnbm.sampling.adaptation.config import CONFIG

RUN = {"random_seed": 0, "progressbar": False}
STEP = RUN | {"chains": 2, "cores": 1, "compute_convergence_checks": False}


@pytest.mark.parametrize(
    ("family", "seed"),
    [("glass", 0), ("competing_tree", 0), ("hopfield", 0)]
    + [pytest.param("glass", seed, marks=pytest.mark.slow) for seed in range(1, 6)],
)
def test_draws_and_log_z_are_right_in_any_order_and_scale(family, seed):
    arguments, log_z, mean, _ = multimodal_problems.permute_and_rescale(
        getattr(multimodal_problems, family)(seed), np.random.default_rng(seed)
    )
    idata = nnbm.sample(**arguments, **RUN)
    assert_mean(idata.posterior["x"], mean, min_ess=1000)
    assert nnbm.diagnose(idata).ok
    result = nnbm.log_normalizer(**arguments, tol=0.03, random_seed=seed)
    assert result.converged and abs(result.value - log_z) < 4 * result.stderr


@pytest.mark.parametrize(("shift", "dtype"), [(0, "float32"), (1e6, "float64")])
def test_a_basin_that_a_search_misses_is_found_wherever_it_sits(shift, dtype):
    A, b = (v.astype(dtype) for v in multimodal_problems.glass_chain(30, 100, 1))
    idata = nnbm.sample(A, b + A.sum(1) * shift, lower=shift, upper=shift + 1, **RUN)
    assert_mean(
        idata.posterior["x"] - shift,
        multimodal_problems.compute_chain_reference(A, b)[1],
        min_ess=1000,
    )


def test_log_z_counts_both_basins():
    result = nnbm.log_normalizer(
        *multimodal_problems.glass_chain(30, 100, 3), upper=1, random_seed=0
    )
    assert result.converged and abs(result.value - 444.23976) < 4 * result.stderr


def test_forward_draws_are_right_and_independent():
    A, b = multimodal_problems.glass_chain(60, 40, 2)
    x = pm.draw(nnbm.RectifiedGaussian.dist(A, b, upper=1, size=1000), random_seed=0)[None]
    assert_mean(x, multimodal_problems.compute_chain_reference(A, b)[1], min_ess=700)


@pytest.mark.parametrize(
    "pairs", [15, *(pytest.param(k, marks=pytest.mark.slow) for k in (25, 40))]
)
def test_linked_pairs_share_evenly(pairs):
    x = nnbm.sample(*multimodal_problems.linked_pairs(pairs), **RUN).posterior["x"].values
    assert_mean(x[..., ::2] > x[..., 1::2], 0.5, min_ess=1000)


@pytest.mark.parametrize("sigma", [3.0, pytest.param(0.7, marks=pytest.mark.slow)])
def test_a_glass_under_a_student_likelihood(sigma):
    A, b = multimodal_problems.glass_chain(40, 100, 5)
    y = np.random.default_rng(0).uniform(0.35, 0.65, 40)
    with pm.Model():
        pm.StudentT(
            "y", nu=3, mu=nnbm.RectifiedGaussian("x", A, b, upper=1), sigma=sigma, observed=y
        )
        x = pm.sample(step=nnbm.ReflectiveSlice(), **STEP).posterior["x"]
    mean = multimodal_problems.compute_chain_reference(
        A, b, lambda t: -2 * np.log1p(((y[:, None] - t) / sigma) ** 2 / 3)
    )[1]
    assert_mean(x, mean)


@pytest.mark.slow
def test_linked_pairs_under_a_poisson_likelihood():
    with pm.Model():
        x = nnbm.RectifiedGaussian("x", *multimodal_problems.linked_pairs(25))
        pm.Poisson("y", 3 * x.reshape((25, 2)).sum(1), observed=np.arange(25) % 5)
        x = pm.sample(step=nnbm.ReflectiveSlice(), **STEP).posterior["x"].values
    assert_mean(x[..., ::2] > x[..., 1::2], 0.5)


def test_diagnose_finds_a_missed_basin_by_its_own_run():
    A, b = multimodal_problems.glass_chain(30, 100, 1)
    idata = nnbm.sample(A, b, upper=1, **RUN)
    x = idata.posterior["x"].values
    flat = x.reshape(-1, 30)
    x[:] = np.resize(flat[flat[:, 9] < 0.5], x.shape)
    assert compute_ess(x).min() > 400
    assert "a fresh tempered run gives" in str(nnbm.diagnose(idata, A=A, b=b, upper=1))


@pytest.mark.slow
def test_what_bounded_work_cannot_reach_is_flagged_everywhere(monkeypatch):
    """With four rungs and little work, this glass is as hard as a far larger one."""
    monkeypatch.setitem(vars(CONFIG), "max_temperatures", 4)
    monkeypatch.setitem(vars(CONFIG), "max_draw_cost", 1e5)
    monkeypatch.setattr(tempered, "COST_LIMIT", 1e8)
    A, b = multimodal_problems.glass_chain(50, 120, 7)
    with pytest.warns(RuntimeWarning, match="may be wrong"):
        idata = nnbm.sample(A, b, upper=1, **RUN)
    assert "crossed the tempering ladder" in str(nnbm.diagnose(idata))
    with pytest.warns(RuntimeWarning, match="cost limit"):
        result = nnbm.log_normalizer(A, b, upper=1, random_seed=0)
    assert not result.converged
    assert (
        abs(result.value - multimodal_problems.compute_chain_reference(A, b)[0])
        < 2 * result.stderr
        < np.inf
    )
    with pytest.raises(RuntimeError, match="are not available"):
        pm.draw(nnbm.RectifiedGaussian.dist(A, b, upper=1))
    with pm.Model(), pytest.warns(RuntimeWarning, match="may be wrong"):
        nnbm.RectifiedGaussian("x", A, b, upper=1)
        pm.sample(20, step=nnbm.ReflectiveSlice(), **STEP)
