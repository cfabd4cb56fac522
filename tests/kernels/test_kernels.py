"""Properties of single kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import integrate_on_grid, make_quadratic
from scipy import stats

from pymc_nnbm.density.density import Density
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.mcmc.trajectory import integrate_trajectory
from pymc_nnbm.kernels.special.normal import fill_normal
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.billiard import Billiard, simulate_trajectory
from pymc_nnbm.sampling.moves.sweep import Sweep

seeded = settings(deadline=None, derandomize=True, max_examples=60, database=None)
seeds = st.integers(0, 2**32)


@seeded
@given(
    st.sampled_from([-30, -1, 0, 1e-6, 1, 30]),
    st.floats(-60, 60),
    st.floats(-2, 2),
    st.floats(-4, 0.7),
)
def test_one_dimension_matches_quadrature(a, h, lower, log_width):
    upper = lower + 10**log_width
    reference = integrate_on_grid(make_quadratic([[a]], [h]), [lower], [upper], 400)
    mean = reference.mean()[0]
    variance = reference.mean(lambda x: (x - mean) ** 2)[0]
    np.testing.assert_allclose(
        compute_elementwise_moments(a, h, lower, upper),
        [reference.log_z, mean, variance],
        1e-6,
        1e-9,
    )
    target = Target.from_arrays([[a]], [h], lower, upper)
    draws = (
        Chain(
            Density.from_target(target),
            MoveSchedule.from_moves(Sweep()),
            target.corner,
            np.random.default_rng(0),
        )
        .sample_trace(2000)
        .points.ravel()
    )
    quantiles = np.interp(
        draws, reference.x[:, 0], reference.weight.cumsum() - reference.weight / 2
    )
    assert stats.kstest(quantiles, "uniform").statistic < 0.05


def test_normal_draws_have_the_right_body_and_tails():
    x = np.empty(10**7)
    fill_normal(x, np.random.default_rng(0))
    edges = np.concatenate([[-np.inf], np.linspace(-4.5, 4.5, 451), [np.inf]])
    expected = len(x) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(x, edges)[0], expected).pvalue > 0.001


def _generate_problem(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 6)
    A, factor = rng.normal(size=(2, n, n))
    covariance = factor @ factor.T + 0.3 * np.eye(n)
    return (
        Target.from_arrays(A + A.T, rng.normal(size=n), 0, 2),
        covariance,
        2 * rng.random(n),
        rng.normal(size=n),
    )


@seeded
@given(seeds, st.floats(0.05, 2))
def test_billiard_stays_in_its_slice_keeps_its_speed_and_reverses(seed, slack):
    target, covariance, start, initial_velocity = _generate_problem(seed)
    schedule = MoveSchedule.from_moves(Billiard.from_precision(np.linalg.inv(covariance)[None]))
    chain, v = (
        Chain(Density.from_target(target), schedule, start, np.random.default_rng(0)),
        initial_velocity.copy(),
    )
    simulate_trajectory(chain.get_settings(Billiard), chain.state, 0, 0, v, slack, 0.7)
    remaining_slack = (
        slack
        - (target.compute_energy(chain.position[None]) - target.compute_energy(start[None]))[0]
    )
    assert remaining_slack > -1e-9 and target.support.contains_point(chain.position)
    assert v @ np.linalg.solve(covariance, v) == pytest.approx(
        initial_velocity @ np.linalg.solve(covariance, initial_velocity)
    )
    simulate_trajectory(chain.get_settings(Billiard), chain.state, 0, 0, -v, remaining_slack, 0.7)
    np.testing.assert_allclose(chain.position, start, atol=1e-6)


@seeded
@given(seeds, st.floats(0.1, 2))
def test_hmc_trajectory_stays_in_its_box_and_is_reversible(seed, angle):
    target, covariance, start, v = _generate_problem(seed)
    box, y = np.concatenate([target.support.lower, target.support.upper]) - 0.5, start - 0.5
    integrate_trajectory(covariance, box, y, v, angle)
    assert (y > box[0] - 1e-9).all() and (y < box[1] + 1e-9).all()
    integrate_trajectory(covariance, box, y, -v, angle)
    np.testing.assert_allclose(y + 0.5, start, atol=1e-6)


@seeded
@given(seeds, st.integers(1, 150))
def test_hmc_trajectory_reflects_at_every_bound(seed, n):
    """With no coupling and bounds at the mean, reflection takes the absolute value."""
    rng = np.random.default_rng(seed)
    side, start, v = rng.choice([-1, 1], n), rng.exponential(size=n), rng.normal(size=n)
    box = np.where(side > 0, [[0], [np.inf]], [[-np.inf], [0]])
    y, free = side * start, start * np.cos(2) + v * np.sin(2)
    assert integrate_trajectory(np.eye(n), box, y, side * v, 2.0) == np.count_nonzero(free < 0)
    np.testing.assert_allclose(y, side * np.abs(free), atol=1e-12)
