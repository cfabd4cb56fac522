"""Random problems of every kind. Set NNBM_PROBLEMS to run thousands instead of the quick subset."""

import os

import numpy as np
import pytest
from oracles import assert_mean, integrate_on_grid, make_quadratic

import pymc_nnbm as nnbm

KINDS = ["definite", "indefinite", "nearly_singular", "far_tail", "any_sign"]


def generate_problem(seed):
    """Return A, b, lower and upper in unit scales, and a random scale for each coordinate."""
    rng = np.random.default_rng(seed)
    n, kind = rng.choice([1, 2, 2, 2, 3, 4, 6, 10, 20, 40]), KINDS[seed % len(KINDS)]
    factor = rng.normal(size=(n, n + 2))
    A, b = factor @ factor.T / (n + 2), rng.normal(size=n) * 10 ** rng.uniform(-1, 0.7)
    noise = rng.normal(size=(n, n))
    if kind == "indefinite":
        A = (A + np.abs(noise + noise.T) * (1 - np.eye(n))) * 10 ** rng.uniform(0, 1.5)
        b = np.sqrt(np.diag(A)) * (rng.uniform(0, 8) + 0.3 * rng.normal(size=n))
    elif kind == "nearly_singular":
        A = factor[:, : n - 1] @ factor[:, : n - 1].T / n + 10 ** rng.uniform(-10, -3) * np.eye(n)
        b = A @ b
    elif kind == "far_tail":
        b = b - 10 ** rng.uniform(1, 6, n) * (rng.random(n) < 0.7)
    elif kind == "any_sign":
        A = (noise + noise.T) * 10 ** rng.uniform(-1, 1) / np.sqrt(n)
    lower, upper = np.zeros(n), np.full(n, np.inf)
    if kind == "any_sign" or rng.random() < 0.4:
        probabilities = [0.05, 0.95, 0, 0] if kind == "any_sign" else [0.4, 0.4, 0.1, 0.1]
        sides = rng.choice(4, n, p=probabilities)
        lower = np.where(sides < 2, rng.normal(size=n), -np.inf)
        upper = np.select(
            [sides == 1, sides == 2], [lower + 10 ** rng.uniform(-2, 0.7, n), 1.0], np.inf
        )
    return A, b, lower, upper, 10 ** rng.uniform(-6, 6, n) if seed % 2 else np.ones(n)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNBM_PROBLEMS", "60"))))
def test_sample_returns_correct_draws_or_a_clear_error(seed):
    A, b, lower, upper, scale = generate_problem(seed)
    scaled = {
        "A": A / np.outer(scale, scale),
        "b": b / scale,
        "lower": lower * scale,
        "upper": upper * scale,
    }
    try:
        idata = nnbm.sample(**scaled, draws=500, random_seed=seed, progressbar=False)
    except ValueError as error:
        assert "cannot be normalized" in str(error)
        assert np.linalg.eigvalsh(A)[0] < 1e-12 and np.isinf(upper - lower).any()
        return
    x = idata.posterior["x"].values
    assert np.isfinite(x).all() and (x >= scaled["lower"]).all() and (x <= scaled["upper"]).all()
    x = x / scale
    result = nnbm.log_normalizer(**scaled, tol=0.03, random_seed=seed)
    assert result.converged

    # The mean is the gradient of log Z in b, which an independent method estimates.
    flat, log_z = x.reshape(-1, len(b)), result.value - np.log(scale).sum()
    perturbation = np.random.default_rng(seed).choice([-1, 1], len(b)) / flat.std(0)
    projections = (
        np.concatenate([flat, nnbm.find_modes(A, b, lower=lower, upper=upper).x]) @ perturbation
    )
    perturbation *= 3 / np.ptp(projections)
    if abs(log_z) < 1e9 and seed % len(KINDS) != KINDS.index("nearly_singular"):
        weight = np.exp((x - flat.mean(0)) @ perturbation)
        perturbed = nnbm.log_normalizer(
            A, b + perturbation, lower=lower, upper=upper, tol=0.03, random_seed=0
        )
        ratio = np.exp(perturbed.value - log_z - flat.mean(0) @ perturbation)
        assert_mean(weight, ratio, min_ess=200, atol=4 * np.hypot(result.stderr, perturbed.stderr))

    if (
        len(b) <= 2
        and np.linalg.cond(np.atleast_2d(np.corrcoef(flat.T))) < 300
        and abs(log_z) < 1e9
    ):
        span = 3 * np.ptp(flat, axis=0)
        box = np.maximum(flat.min(0) - span, lower), np.minimum(flat.max(0) + span, upper)
        reference = integrate_on_grid(make_quadratic(A, b), *box, 80)
        assert_mean(x, reference.mean(), min_ess=300)
        assert log_z == pytest.approx(reference.log_z, abs=0.005)
