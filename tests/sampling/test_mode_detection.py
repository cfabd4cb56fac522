"""Modes that differ in a hyperparameter, which no search over x alone would show."""

import numpy as np
import pymc as pm
import pytest
import whole_models
from oracles import assert_mean
from stepping import sample_model

import pymc_nnbm as nnbm


def build_bimodal_prior():
    """The data are nearly uninformative, so the modes keep their prior weights."""
    w = pm.NormalMixture("w", [0.3, 0.7], [-3, 3], 0.2)
    pm.Normal("y", pm.Normal("x", w, 0.3, shape=3).sum(), 1000, observed=0)
    return 0, 0.7


def build_unknown_sign(shape=5):
    w = pm.StudentT("w", 5, sigma=2)
    x = pm.TruncatedNormal("x", w**2, 0.2, lower=0, shape=shape)
    pm.Normal("y", x, 0.2, observed=np.full(shape, 4.0))
    return 0, 0.5


def build_unknown_sign_of_many_rows():
    return build_unknown_sign((60, 2))


def build_two_peaks(unit=1.0):
    t, w = np.linspace(0, 10, 60), pm.Normal("w", 5 * unit, 3 * unit)
    y = 2 * np.exp(-4 * (t - 2) ** 2) + 2 * np.exp(-4 * (t - 8) ** 2)
    amplitude = pm.HalfNormal("x", pm.LogNormal("scale", 0, 0.5), shape=1)
    pm.Normal("y", amplitude * pm.math.exp(-4 * (t - w / unit) ** 2), 0.3, observed=y)
    return 5 * unit, 0.5


def build_peaks_in_small_units():
    return build_two_peaks(1e-3)


def build_peaks_in_large_units():
    return build_two_peaks(1e3)


def build_prior_data_conflict():
    x = pm.TruncatedNormal("x", pm.Cauchy("w", 0, 0.05) + 20, 0.1, lower=0, shape=1)
    pm.Cauchy("y", x, 0.05, observed=[30.0])
    return 5, 0.5


def build_modes_in_x_and_w(rows=1):
    """x needs a separate ladder, whose reference density covers only one mode of w."""
    w = pm.StudentT("w", 5, sigma=30, initval=15)
    x = nnbm.RectifiedGaussian("x", [[10, 20], [20, 10]], [10, 10], shape=(rows, 2))
    pm.Normal("y", x.sum(1) + w**2, 0.2, observed=np.full(rows, 901))
    return 0, 0.5


def build_modes_in_several_rows_and_w():
    return build_modes_in_x_and_w(3)


SLOW = (
    build_unknown_sign_of_many_rows,
    build_peaks_in_small_units,
    build_peaks_in_large_units,
    build_prior_data_conflict,
    build_modes_in_several_rows_and_w,
)


@pytest.mark.parametrize(
    "model",
    [build_bimodal_prior, build_unknown_sign, build_two_peaks, build_modes_in_x_and_w]
    + [pytest.param(v, marks=pytest.mark.slow) for v in SLOW],
)
def test_modes_in_a_hyperparameter_get_their_weights(model):
    with pm.Model():
        threshold, probability = model()
        w = sample_model().posterior["w"].values
    assert_mean((w > threshold)[..., None], probability, min_ess=200)


@pytest.mark.parametrize("name", ["regression", "deconvolution", "dose_response"])
def test_one_mode_needs_no_ladder(name):
    with pm.Model():
        getattr(whole_models, name)()
        idata = sample_model(10)
    assert not idata.sample_stats["rungs"].any()


@pytest.mark.parametrize("local", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_neck_of_a_funnel_is_not_a_mode(local):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 15))
    with pm.Model():
        scale = pm.HalfCauchy("tau", 1) * (pm.HalfCauchy("local", 1, shape=15) if local else 1)
        y = X[:, :2] @ [2, 1] * local + rng.normal(size=40)
        pm.Normal("y", X @ pm.HalfNormal("x", scale, shape=15), pm.HalfNormal("s", 2), observed=y)
        assert not sample_model(10).sample_stats["rungs"].any()


@pytest.mark.slow
def test_modes_in_a_factorization_model_are_flagged():
    Y = np.outer(*np.random.default_rng(0).uniform(1, 2, (2, 20)))
    with pm.Model(), pytest.warns(RuntimeWarning, match="may be wrong"):
        product = pm.HalfNormal("W", shape=(20, 1)) @ pm.HalfNormal("H", shape=(1, 20))
        w = pm.StudentT("w", 5, mu=1, sigma=3)
        pm.Normal("square", w**2, 0.3, observed=9)
        pm.Normal("y", product + w**2 - 9, 0.3, observed=Y)
        sample_model(10)


@pytest.mark.slow
def test_modes_in_a_length_scale_with_x_integrated_out():
    t = np.linspace(0, 1, 6)
    with pm.Model():
        w = pm.NormalMixture("w", [0.3, 0.7], [-3, 3], 0.1)
        cov = pm.math.exp(-np.abs(t[:, None] - t) * w**2)
        pm.Normal("y", nnbm.RectifiedGaussian("x", mu=0, cov=cov), 0.3, observed=t)
        step = nnbm.ReflectiveSlice()
        assert step._blocks[0].partition.collapsed
        idata = sample_model(step=step)
    w = idata.posterior["w"].values
    assert (idata.sample_stats["mode"] == -1).all()
    assert_mean((w > 0)[..., None], 0.7, min_ess=200)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_error_under_a_tiny_scale_is_not_a_mode(seed):
    """Far below its bound, a narrow TruncatedNormal's logp is the difference of two huge terms."""
    y = 5 + np.random.default_rng(seed).normal(size=8)
    with pm.Model():
        x = pm.TruncatedNormal("x", pm.Normal("mu", 5), pm.HalfNormal("s"), lower=0, shape=8)
        pm.Normal("y", x, 1, observed=y)
        assert not sample_model(10).sample_stats["rungs"].any()


def declare_unequal_modes(distance, wide_sd):
    w = pm.NormalMixture("w", [0.5, 0.5], [0, distance], [0.001, wide_sd], initval=0.0)
    pm.HalfNormal("x", pm.math.exp(0.6 * w / distance), shape=2)


@pytest.mark.parametrize("start", [0.0, pytest.param(60.0, marks=pytest.mark.slow)])
def test_modes_of_very_different_widths_get_their_weights(start):
    with pm.Model():
        declare_unequal_modes(60, 3)
        draws = sample_model(initvals={"w": start}, random_seed=2).posterior["w"]
    assert_mean(draws > 1, 0.5)


@pytest.mark.slow
def test_a_start_in_a_wide_mode_that_no_search_reaches_is_kept():
    with pm.Model():
        declare_unequal_modes(500, 20)
        idata = sample_model(initvals=[{"w": 0.0}, {"w": 500.0}])
    assert (idata.posterior["w"][1] > 1).any() and not nnbm.diagnose(idata).ok
