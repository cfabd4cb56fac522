"""Models that are far from quadratic, on which the step falls back on its own NUTS."""

import logging

import nonlinear_models
import numpy as np
import other_models
import pymc as pm
import pytest
from oracles import assert_matches, assert_mean, compute_ess, integrate_on_grid
from scipy import stats
from scipy.special import expit, softmax
from stepping import sample_model

import pymc_nnbm as nnbm
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.mcmc.state import COST, DIVERGENCES
from pymc_nnbm.sampling.adaptation import whole_model
from pymc_nnbm.sampling.adaptation.mass_matrix import fit_mass_matrix
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.nuts import NUTS, MassMatrix


def build_product():
    """Only x * y is identified, so the posterior is a hyperbola with long tails."""
    product = pm.HalfNormal("x", 3) * pm.LogNormal("y", 0, 1)
    pm.Normal("measured", product, 0.02, observed=1)


def test_the_mass_matrix_whitens_a_gaussian():
    rng, scale = np.random.default_rng(0), np.geomspace(1e-4, 1e4, 6)
    covariance = np.outer(scale, scale) * (0.99 + 0.01 * np.eye(6))
    positions = rng.normal(size=(400, 6)) @ np.linalg.cholesky(covariance).T
    gradients = -np.linalg.solve(covariance, positions.T).T
    diagonal, directions, stretch = fit_mass_matrix(positions, gradients)
    factor = diagonal[:, None] * (np.eye(6) + directions.T * stretch @ directions)
    whitened = np.linalg.solve(factor, np.linalg.solve(factor, covariance).T)
    assert np.abs(np.log(np.linalg.eigvalsh(whitened))).max() < np.log(1.6)


def test_trajectories_on_a_standard_normal_stop_within_one_period():
    n, rng = 400, np.random.default_rng(0)
    density = Density.from_target(Target.from_arrays(np.eye(n), np.zeros(n), -np.inf, np.inf))
    identity = MassMatrix(np.ones(n), np.zeros((0, n)), np.zeros(0))

    def measure_cost(step_size, max_depth):
        move = NUTS(identity, np.zeros((2, n), dtype=bool), step_size, max_depth=max_depth)
        return (
            Chain(density, MoveSchedule.from_moves(move), rng.normal(size=n), rng)
            .sample_trace(200)
            .counts[:, COST]
        )

    # With these steps, 16 leaves span about one period, at which the ends alone show no turn.
    assert measure_cost(0.4, 10).max() < 1.1 * measure_cost(0.01, 4).max()


def test_split_steps_enter_the_neck_of_a_funnel_without_divergences():
    with pm.Model():
        pm.Normal("x", 0, pm.math.exp(pm.Normal("log_scale", 0, 1.5)), shape=2)
        density = nnbm.ReflectiveSlice()._blocks[0].density
    identity = MassMatrix(np.ones(3), np.zeros((0, 3)), np.zeros(0))
    move = NUTS(identity, np.zeros((2, 2), dtype=bool), 0.4, step_range=4.0)
    chain = Chain(
        density, MoveSchedule.from_moves(move, rounds=20), np.ones(3), np.random.default_rng(0)
    )
    trace = chain.sample_trace(8000)
    assert_mean(trace.points[None, :, 2] < -3, stats.norm.cdf(-2))
    assert trace.counts[:, DIVERGENCES].sum() < 8


def assert_product_posterior(idata):
    def log_density(points):
        log_y, product = points.T
        x = product / np.exp(log_y)
        return -(x**2) / 18 - log_y**2 / 2 - log_y + stats.norm.logpdf(1, product, 0.02)

    log_y, expected = (
        np.log(idata.posterior["y"].values),
        integrate_on_grid(log_density, [-4, 0.85], [6, 1.15]),
    )
    assert_mean(np.dstack([log_y, log_y**2]), expected.mean(lambda v: v[:, :1] ** [1, 2]))
    assert_mean(log_y > 1.5, expected.mean(lambda v: v[:, 0] > 1.5), atol=0.001)


def test_a_product_of_unknowns_has_its_tails():
    with pm.Model():
        build_product()
        assert_product_posterior(sample_model(2000))


@pytest.mark.parametrize("tune", [100, 900])
def test_nuts_reaches_the_tails_of_a_product(tune, caplog, monkeypatch):
    # Interweaving and whitened slices move along the hyperbola, and would make NUTS unnecessary.
    monkeypatch.setattr(whole_model, "fit_whitened_schedule", lambda *_: None)
    monkeypatch.setattr("pymc_nnbm.compiler.backend.lowering.find_rescalings", lambda *_: ())
    with pm.Model(), caplog.at_level(logging.INFO, "pymc_nnbm"):
        build_product()
        step = nnbm.ReflectiveSlice()
        assert "Selected moves" not in caplog.text
        idata = sample_model(2000, step=step, tune=tune)
    assert "NUTS" in caplog.text.rpartition("Selected moves")[2]
    block = step._blocks[0]
    plans = block.shared.tuning.schedule, block.sampler.snapshot.tuning.schedule
    assert (plans[0].find_move(NUTS).step_size != plans[1].find_move(NUTS).step_size) == (
        tune > 400
    )
    assert_product_posterior(idata)
    assert idata.sample_stats["diverging"].shape == (2, 2000)


@pytest.mark.slow
def test_the_plateau_of_a_growth_curve_has_its_mass_without_a_ladder():
    with pm.Model() as model:
        nonlinear_models.build_growth_curve(1)
        idata = sample_model(30_000)
    rng = np.random.default_rng(1)
    age, y = np.sort(rng.uniform(1, 32, 30)), model.rvs_to_values[model["y"]].data

    def compute_log_marginal(log_odds, log_tau):
        """Integrate out the asymptote and the amplitude, which must be positive."""
        X = np.c_[np.ones(30), -(((1 + expit(log_odds)) / 2) ** age)]
        A, b = np.exp(log_tau) * X.T @ X + 1e-6 * np.eye(2), np.exp(log_tau) * X.T @ y
        mean, total = np.linalg.solve(A, b), stats.logistic.logpdf(log_odds) + 15.001 * log_tau
        total -= np.exp(log_tau) * (((y - X @ mean) ** 2).sum() / 2 + 1e-3) + mean @ mean / 2e6
        positive = stats.norm.logcdf(mean[1] / np.linalg.inv(A)[1, 1] ** 0.5)
        return total + positive - np.linalg.slogdet(A)[1] / 2

    log_odds = np.arange(-3.95, 16, 0.1)
    mass = softmax([[compute_log_marginal(v, w) for w in np.arange(2, 7, 0.2)] for v in log_odds])
    expected = mass[log_odds > 4].sum()
    assert expected > 5e-4 and not idata.sample_stats["rungs"].any()
    assert_mean(idata.posterior["rate"].values > (1 + expit(4)) / 2, expected)


@pytest.mark.slow
def test_pymcs_nuts_keeps_the_name_diverging():
    with pm.Model():
        nnbm.RectifiedGaussian("x", np.eye(2))
        pm.Normal("unrelated")
        statistics = sample_model(10, tune=10).sample_stats
    assert statistics["diverging"].ndim == statistics["slice_diverging"].ndim == 2


@pytest.mark.parametrize("angle", [1.0, pytest.param(np.pi, marks=pytest.mark.slow)])
def test_the_copies_of_an_angle_are_one_mode(angle):
    t = np.linspace(0, 6, 12)
    y = np.cos(t + angle) + 0.5 * np.random.default_rng(0).normal(size=12)
    with pm.Model():
        mean = pm.HalfNormal("amplitude") * pm.math.cos(t + pm.VonMises("phase", 0, 1.0))
        pm.Normal("y", mean, 0.5, observed=y)
        idata = sample_model()

    def log_density(points):
        amplitude, phase = points.T[..., None]
        prior = np.cos(phase) - amplitude**2 / 2
        return prior[:, 0] - 2 * ((y - amplitude * np.cos(t + phase)) ** 2).sum(1)

    draws = np.dstack([idata.posterior["amplitude"], idata.posterior["phase"]])
    assert_matches(draws, integrate_on_grid(log_density, [0, -np.pi], [3, np.pi]))
    assert not idata.sample_stats["rungs"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("growth_curve", 0),
        ("vague_binomial", 2),
        ("local_level", 0),
        ("mixture", 0),
        ("correlated_effects", 0),
    ],
)
def test_models_with_one_mode_mix_without_a_ladder(name, seed):
    with pm.Model():
        judged = (nonlinear_models.MODELS | other_models.MODELS)[name](seed)
        idata = sample_model()
    assert not idata.sample_stats["rungs"].any()
    assert min(compute_ess(idata.posterior[variable]).min() for variable in judged) > 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "x_size", "max_entry_count"),
    [("heteroscedastic", 50, 50), ("poisson_trend", 44, 44), ("varying_slopes", 802, 20_000)],
)
def test_spelling_does_not_change_the_size_of_the_lowered_model(name, x_size, max_entry_count):
    with pm.Model():
        nonlinear_models.MODELS[name]()
        density = nnbm.ReflectiveSlice()._blocks[0].density
    assert density.size == x_size and not density.factors
    assert density.quadratic.matrix.stacked.nnz <= max_entry_count
