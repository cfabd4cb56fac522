"""log Z and its accuracy are invariant to a problem's location, units and coordinate order."""

import numpy as np
import problems
import pytest
from normal_oracles import (
    assert_calibrated,
    build_smooth_covariance,
    compute_markov_reference,
    compute_one_factor_reference,
    to_natural_parameters,
)
from oracles import P_LOG_Z, P_MEAN, P

import pymc_nnbm as nnbm
from pymc_nnbm.density.target import Target
from pymc_nnbm.normalizer import tilted
from pymc_nnbm.normalizer.estimate import estimate_smooth_log_z, estimate_smooth_moments


def generate_factor_problem(n, rng):
    lower = rng.normal(-0.5, 0.7, n)
    upper = np.where(rng.random(n) < 0.5, np.inf, lower + rng.uniform(0.5, 3, n))
    cov, log_p = compute_one_factor_reference(rng.uniform(-0.6, 0.97, n), lower, upper)
    return cov, lower, upper, log_p


@pytest.mark.parametrize("shift", [0, 1, -30])
def test_a_nearly_singular_process_is_shift_invariant(shift):
    A, b, untruncated_log_z = to_natural_parameters(shift, build_smooth_covariance())
    result = nnbm.log_normalizer(A, b, lower=shift - 1, upper=shift + 1, random_seed=0)
    assert result.converged
    assert result.value - untruncated_log_z == pytest.approx(-1.465, abs=0.025)


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_smooth_estimate_of_a_nearly_singular_process_is_within_its_stated_accuracy(shuffled):
    order = np.random.default_rng(0).permutation(50) if shuffled else np.arange(50)
    for mu, log_p in {-0.5: -1.685, -0.2: -1.50, 0: -1.465, 0.2: -1.50, 0.5: -1.685}.items():
        A, b, untruncated_log_z = to_natural_parameters(
            mu, build_smooth_covariance()[np.ix_(order, order)]
        )
        assert estimate_smooth_log_z(Target.from_arrays(A, b, -1, 1))[
            0
        ] - untruncated_log_z == pytest.approx(log_p, abs=0.02)


@pytest.mark.parametrize("n", [2, 3, 4, 12, 13, 40])
@pytest.mark.parametrize("seed", range(3))
def test_shifts_scales_and_order_change_nothing(n, seed):
    rng = np.random.default_rng([n, seed])
    cov, lower, upper, log_p = generate_factor_problem(n, rng)
    scale, shift, order = 10 ** rng.uniform(-8, 8, n), rng.normal(0, 1e3, n), rng.permutation(n)
    A, b, untruncated_log_z = to_natural_parameters(shift, cov)
    A, b = (A / scale / scale[:, None])[np.ix_(order, order)], (b / scale)[order]
    lower, upper = (((bound + shift) * scale)[order] for bound in (lower, upper))
    expected = log_p + untruncated_log_z + np.log(scale).sum()
    result = nnbm.log_normalizer(A, b, lower=lower, upper=upper, random_seed=seed)
    assert result.converged and abs(result.value - expected) < 4 * result.stderr + 1e-6
    assert estimate_smooth_log_z(Target.from_arrays(A, b, lower, upper))[0] == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize("copies", [1, 3, 10])
def test_a_billion_deviations_from_zero(copies):
    A, b = np.kron(np.eye(copies), P[0]), np.tile(P[1], copies)
    origin = np.full(2 * copies, 2.0**30)
    result = nnbm.log_normalizer(A, b + A @ origin, lower=origin, random_seed=0)
    expected = copies * P_LOG_Z + origin @ (A @ origin / 2 + b)
    assert result.converged and abs(result.value - expected) <= result.stderr < 1e-14 * expected
    mean = estimate_smooth_moments(Target.from_arrays(A, b + A @ origin, origin, np.inf), 1).mean[0]
    assert mean - origin == pytest.approx(np.tile(P_MEAN, copies), abs=0.02)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.int8, np.float32])
def test_the_dtype_changes_nothing(convert):
    A, b = 3 * np.eye(6) + 1, np.arange(6.0) - 2
    expected = nnbm.log_normalizer(A, b, random_seed=0)
    assert nnbm.log_normalizer(convert(A), convert(b), random_seed=0) == expected


def test_standard_errors_are_calibrated_over_many_problems():
    rng, scores = np.random.default_rng(0), []
    for _ in range(100):
        cov, lower, upper, log_p = generate_factor_problem(rng.integers(4, 60), rng)
        A, b, untruncated_log_z = to_natural_parameters(0, cov)
        result = nnbm.log_normalizer(A, b, lower=lower, upper=upper, random_seed=rng)
        scores.append((result.value - untruncated_log_z - log_p) / result.stderr)
    assert_calibrated(scores)


def test_heavy_tailed_weights_are_resampled(monkeypatch):
    """A poor proposal on a long chain substitutes for a problem too large to test."""
    monkeypatch.setattr(tilted, "_SITE_FRACTIONS", (0.0,))
    cov, log_p = compute_markov_reference(200, 0.9, -1, 1)
    A, b, untruncated_log_z = to_natural_parameters(0, cov)
    results = [
        nnbm.log_normalizer(A, b, lower=-1, upper=1, tol=0.1, random_seed=seed)
        for seed in range(40)
    ]
    assert all(r.converged and r.method == "tilting with resampling" for r in results)
    assert_calibrated([(r.value - untruncated_log_z - log_p) / r.stderr for r in results])
    assert estimate_smooth_log_z(Target.from_arrays(A, b, -1, 1))[
        0
    ] - untruncated_log_z == pytest.approx(log_p, abs=0.1)


@pytest.mark.parametrize("n", [6, 30])
def test_the_smooth_estimate_is_continuous_and_has_its_gradient(n):
    """Across this range the proposal and the number of points both change."""
    A, b_values = problems.ar1(n, 0.8)[0], np.linspace(-1, 0.5, 151)
    actual = [
        estimate_smooth_moments(Target.from_arrays(A, np.full(n, b), 0, 2), 1) for b in b_values
    ]
    log_z, gradient = np.array([(m.log_z[0], m.mean.sum()) for m in actual]).T
    steps = np.diff(log_z) - (gradient[1:] + gradient[:-1]) / 2 * np.diff(b_values)
    assert np.abs(steps).max() < 0.004
    assert estimate_smooth_log_z(
        Target.from_arrays(A, np.full(n, b_values[0]), 0, 2)
    ) == pytest.approx(log_z[0])


@pytest.mark.parametrize("n", [4, 13])
def test_rows_that_share_a_matrix_match_independent_blocks(n):
    """One row lies in a far tail."""
    A, b = np.eye(n), np.random.default_rng(0).normal(size=(20, n))
    A[:2, :2], b[:, :2], b[0, 2:] = *P, -1e4
    actual = estimate_smooth_moments(Target.from_arrays(A, b, 0, np.inf), 1)
    rest = estimate_smooth_moments(Target.from_arrays(A[2:, 2:], b[:, 2:], 0, np.inf), 1)
    assert actual.log_z == pytest.approx(P_LOG_Z + rest.log_z, abs=0.02)
    assert actual.mean[:, :2] == pytest.approx(np.tile(P_MEAN, (20, 1)), abs=0.03)
    assert actual.second[:, 2:, 2:] == pytest.approx(rest.second, rel=0.1)


def test_a_nearly_singular_process_hundreds_of_deviations_into_its_tail():
    """No closed form is known, so estimates with different orders and proposals are compared."""
    rng, cov = np.random.default_rng(0), build_smooth_covariance(25, 1e-8, 0.05)
    realization = 100 * rng.multivariate_normal(np.zeros(25), cov)
    lower, upper = realization - rng.exponential(size=25), realization + rng.exponential(size=25)
    A = to_natural_parameters(0, cov)[0]
    result = nnbm.log_normalizer(A, 0, lower=lower, upper=upper, random_seed=0)
    assert result.converged
    reversed_target = Target.from_arrays(A[::-1, ::-1], np.zeros(25), lower[::-1], upper[::-1])
    assert estimate_smooth_log_z(reversed_target)[0] == pytest.approx(result.value, abs=0.02)


@pytest.mark.parametrize("shift", [0, -7, 2.0**20])
def test_a_singular_matrix_is_shift_invariant(shift):
    A = np.kron(np.eye(3), [[1, -1], [-1, 1]])
    result = nnbm.log_normalizer(A, -1, lower=shift, random_seed=0)
    assert abs(result.value + 6 * shift + 3 * 0.42208311) < 4 * result.stderr
    smooth = estimate_smooth_log_z(Target.from_arrays(A, -np.ones(6), shift, np.inf))[0]
    assert smooth + 6 * shift == pytest.approx(-3 * 0.42208311, abs=0.02)


def test_a_steep_singular_matrix_of_negative_curvature():
    """All the mass is at the far corner, where the density falls off at the rate 2e4."""
    value = nnbm.log_normalizer(np.full((2, 2), -1e4), 0, upper=1).value
    assert value == pytest.approx(2e4 - 2 * np.log(2e4), abs=1e-3)
