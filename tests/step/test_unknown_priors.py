"""Unknown parameters that change log Z, through a table or reweighted draws."""

import logging
import pickle

import cloudpickle
import numpy as np
import prior_models
import problems
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import assert_mean, compute_ess, integrate_on_grid
from scipy import special, stats
from scipy.optimize import LinearConstraint
from stepping import sample_model

import pymc_nnbm as nnbm
from pymc_nnbm.compiler.frontend.partition import partition_variables
from pymc_nnbm.compiler.normalizers import tabulated


def assert_normal(draws, mean, sd, min_ess=400):
    """Check the center, the spread and both tails of `draws` (chain, draw)."""
    z = (draws - mean) / sd
    assert_mean(np.dstack([z, z**2]), [0, 1], min_ess)
    assert_mean(np.dstack([z < -1.645, z > 1.645]), [0.05, 0.05], min_ess)


def declare_box(scale, n=20):
    C = np.exp(-np.abs(np.subtract.outer(np.arange(n), np.arange(n))) / 3)
    return nnbm.RectifiedGaussian("x", mu=1, cov=scale**2 * C, upper=2)


def declare_simplex(scale, n=20, **kwargs):
    D, total = np.diff(np.eye(n), 2, axis=0), LinearConstraint(np.ones(n), 1, 1)
    return nnbm.RectifiedGaussian("x", A=20 * scale**2 * (D.T @ D), constraints=total, **kwargs)


def declare_ordering(scale, n=20):
    t, increasing = np.linspace(0, 1, n), LinearConstraint(np.diff(np.eye(n), axis=0), 0, np.inf)
    cov = 0.09 * pt.exp(-3 * np.abs(t[:, None] - t) / scale)
    return nnbm.RectifiedGaussian("x", mu=t, cov=cov, upper=1, constraints=increasing)


def declare_indefinite(scale, n=20):
    A, b = problems.ring(n, 5, 4)
    return nnbm.RectifiedGaussian("x", A=scale * A, b=scale * b)


@pytest.mark.parametrize(
    "declare",
    [declare_box]
    + [
        pytest.param(v, marks=pytest.mark.slow)
        for v in (declare_simplex, declare_ordering, declare_indefinite)
    ],
)
def test_without_data_a_hyperparameter_keeps_its_prior(declare, caplog):
    with pm.Model(), caplog.at_level(logging.INFO, "pymc"):
        declare(pm.LogNormal("scale", 0, 0.5))
        idata = sample_model(step=None)
    assert_normal(np.log(idata.posterior["scale"].values), 0, 0.5)
    assert "table of log Z for scale" in caplog.text


def declare_unknown_mean(mean, unit=1, **kwargs):
    return nnbm.RectifiedGaussian("x", mu=mean, cov=unit**2 * (1 + np.eye(5)) / 2, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(("sd", "unit"), [(1e-3, 1e-3), (1e5, 1e5), (10, 1)])
def test_a_table_covers_a_prior_of_any_width(sd, unit):
    with pm.Model():
        declare_unknown_mean(pm.Normal("mean", 0, sd), unit)
        assert_normal(sample_model(20_000).posterior["mean"].values, 0, sd)


@pytest.mark.slow
def test_a_chain_does_not_escape_into_the_corners_of_a_table():
    with pm.Model():
        declare_unknown_mean(pm.Normal("mean", 0, 10), pm.LogNormal("unit", 0, 0.15))
        posterior = sample_model(8000).posterior
    assert_normal(posterior["mean"].values, 0, 10)
    assert_normal(np.log(posterior["unit"].values), 0, 0.15)


@pytest.mark.slow
@pytest.mark.parametrize("has_second_parameter", [False, True])
def test_a_table_reaches_a_second_mode_of_its_parameters(has_second_parameter):
    with pm.Model():
        mean = pm.Normal("mean", 0, 3, initval=2.5)
        declare_unknown_mean(mean, pm.LogNormal("unit", 0, 0.1) if has_second_parameter else 1)
        pm.Normal("y", (mean - 0.5) ** 2, 0.3, observed=4)
        draws = sample_model(3000).posterior["mean"].values
    reference = integrate_on_grid(
        lambda v: -(v[:, 0] ** 2) / 18 - ((v[:, 0] - 0.5) ** 2 - 4) ** 2 / 0.18, [-4], [4]
    )
    assert_mean(draws > 0.5, reference.mean(lambda v: v[:, 0] > 0.5), 200)


def test_a_full_table_is_refused(monkeypatch):
    monkeypatch.setattr(tabulated, "MAX_NODE_COUNT", 4)
    with pm.Model(), pytest.raises(RuntimeError, match="does not cover the posterior of mean"):
        declare_unknown_mean(pm.Normal("mean"))
        sample_model()


def test_a_parameter_with_a_random_bound_gets_no_table():
    with pm.Model() as model:
        bound = pm.Uniform("bound", 1, 2)
        declare_unknown_mean(pm.Uniform("mean", -bound, bound))
    partitions = partition_variables(model, None, model.initial_point())
    assert [v.log_z_methods for v in partitions] == [{}]


def test_observed_rows_under_an_unknown_bound_get_no_table():
    with pm.Model() as model:
        declare_separable_pairs(2.0, upper=pm.Uniform("bound", 2, 3), observed=np.ones((3, 4)))
    partitions = partition_variables(model, None, model.initial_point())
    assert not any(v.log_z_methods for v in partitions)


def test_an_observed_row_outside_the_support_is_named():
    data = np.ones((60, 4))
    data[7, 0] = -1
    with pm.Model(), pytest.raises(ValueError, match=r"1 of 60, the first at index 7"):
        declare_separable_pairs(pm.LogNormal("coupling"), observed=data)
        nnbm.ReflectiveSlice()


@pytest.mark.slow
def test_a_sum_of_two_precisions_and_a_mean_keep_their_priors():
    D = np.diff(np.eye(6), axis=0)
    with pm.Model():
        weights = pm.LogNormal("weights", 0, 0.5, shape=2)
        A = weights[0] * (D.T @ D) + weights[1] * np.eye(6)
        nnbm.RectifiedGaussian("x", A=A, b=pm.Normal("b", 0, 0.5) * np.ones(6))
        posterior = sample_model(2000).posterior
    for draws in *np.log(posterior["weights"].values).transpose(2, 0, 1), posterior["b"].values:
        assert_normal(draws, 0, 0.5)


@pytest.mark.slow
def test_a_process_under_counts_matches_its_reference():
    with pm.Model():
        prior_models.build_poisson_process()
        posterior = sample_model(700).posterior
    logs = np.log(np.dstack([posterior["length"], posterior["size"]])) - [-1.67, 1.53]
    # The reference has two digits.
    assert_mean(logs, [0, 0], atol=0.01)
    assert_mean(logs**2, np.square([0.32, 0.28]), 250, 0.005)


@pytest.mark.slow
def test_a_multimodal_likelihood_keeps_x_in_the_chain():
    distance = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    with pm.Model():
        cov = 4 * pt.exp(-distance / pm.LogNormal("length", 0, 0.5))
        x = nnbm.RectifiedGaussian("x", mu=3, cov=cov, upper=6)
        pm.Normal("y", (x[0] - 3) ** 2, 0.3, observed=4)
        step = nnbm.ReflectiveSlice()
        posterior = sample_model(step=step).posterior
    assert not step._blocks[0].partition.collapsed
    assert_mean(posterior["x"].values[..., 0] > 3, 0.5, 200)


@pytest.mark.slow
def test_simulation_based_calibration_with_a_table():
    with pm.Model():
        scale = pm.LogNormal("scale", 0, 0.5)
        x = declare_box(scale, 6)
        y = pm.Normal("y", x, 0.2, observed=pm.Data("data", np.ones(6)))
        scales, data = pm.draw([scale, y], draws=40, random_seed=0)
        step, ranks = nnbm.ReflectiveSlice(), []
        for k, (expected, values) in enumerate(zip(scales, data, strict=True)):
            pm.set_data({"data": values})
            draws = sample_model(57, 1, step=step, random_seed=k).posterior["scale"].values[0, ::3]
            ranks.append((draws < expected).sum())
    assert stats.chisquare(np.bincount(np.array(ranks) // 5, minlength=4)).pvalue > 0.001


def test_a_table_survives_pickling_and_replays_with_its_chain():
    with pm.Model() as model:
        declare_box(pm.LogNormal("scale", 0, 0.5))
        step = pickle.loads(cloudpickle.dumps(nnbm.ReflectiveSlice(rng=0)))

    def run_steps(point):
        return [point := step.step(point)[0] for _ in range(600)]

    start = step.step(model.initial_point())[0]
    state, first = step.sampling_state, run_steps(start)
    step.sampling_state = state
    np.testing.assert_equal(run_steps(start), first)


def declare_separable_pairs(coupling, **kwargs):
    """Two independent pairs, so that quadrature gives log Z at n = 4."""
    A = np.eye(4) + coupling * np.kron(np.eye(2), 1 - np.eye(2))
    return nnbm.RectifiedGaussian("x", A=A, b=2 * np.ones(4), **kwargs)


@pytest.mark.parametrize("row_count", [pytest.param(3, marks=pytest.mark.slow), 200])
def test_observed_rows_of_an_indefinite_model_match_quadrature(row_count):
    with pm.Model():
        data = pm.draw(declare_separable_pairs(2.0, size=row_count), random_seed=0)
    with pm.Model():
        declare_separable_pairs(pm.LogNormal("coupling", 0.7, 0.3), observed=data)
        draws = np.log(sample_model(step=None).posterior["coupling"].values)

    def compute_log_posterior(points):
        coupling, t = np.exp(points), np.linspace(0, 12, 2401)
        field = 2 - coupling * t
        inner = 2 * t - t**2 / 2 + field**2 / 2 + special.log_ndtr(field)
        log_z = np.log(np.trapezoid(np.exp(inner), t))
        products = (data[:, ::2] * data[:, 1::2]).sum()
        return -coupling[:, 0] * products - 2 * row_count * log_z - (points[:, 0] - 0.7) ** 2 / 0.18

    reference = integrate_on_grid(compute_log_posterior, [-1], [2.5])
    mean = reference.mean(lambda v: v[:, 0])
    variance = reference.mean(lambda v: (v[:, 0] - mean) ** 2)
    # The estimate of log Z has an error of 0.07 standard deviations, by design.
    assert_mean(draws, mean, atol=0.2 * variance**0.5)
    assert_mean((draws - mean) ** 2, variance, atol=0.04 * variance)


@pytest.mark.slow
def test_the_ring_has_the_reference_spreads():
    with pm.Model():
        prior_models.build_ring()
        posterior = sample_model(step=None).posterior
    draws = np.dstack([posterior["beta"], posterior["eps"]])
    assert compute_ess(draws).min() > 400
    np.testing.assert_allclose(draws.std((0, 1)), [0.69, 0.003], 0.2)
    assert np.all(abs(draws.mean((0, 1)) - [50, 4]) < 3 * draws.std((0, 1)))


@pytest.mark.slow
def test_a_full_matrix_agrees_with_maximum_likelihood():
    with pm.Model():
        data = prior_models.build_full_couplings()
        posterior = sample_model(step=None).posterior
    fit, upper = nnbm.NNBM(penalty=1e-6, random_state=0).fit(data), np.triu_indices(6)
    draws = np.dstack([posterior["entries"], posterior["b"]])
    errors = np.append(fit.A_stderr_[upper], fit.b_stderr_)
    assert np.abs((draws.mean((0, 1)) - np.append(fit.A_[upper], fit.b_)) / errors).max() < 0.75
    np.testing.assert_allclose(draws.std((0, 1)), errors, 0.25)


def test_too_many_parameters_under_inequalities_are_refused_at_once():
    with pm.Model(), pytest.raises(NotImplementedError, match="up to 4 such parameters"):
        simplex = LinearConstraint(np.ones(5), 1, 1)
        nnbm.RectifiedGaussian("x", A=np.eye(5), b=pm.Normal("b", shape=5), constraints=simplex)
        pm.sample()


@pytest.mark.slow
def test_a_prior_that_reaches_an_infinite_z_is_refused():
    with pm.Model(), pytest.raises(ValueError, match=r"infinite|cannot be normalized"):
        A = np.eye(4) + pm.Uniform("coupling", -2, 2) * np.kron(np.eye(2), 1 - np.eye(2))
        nnbm.RectifiedGaussian("x", A=A, b=np.ones(4))
        sample_model()
