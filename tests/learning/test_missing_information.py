"""Fits and standard errors for tables with most entries missing, against exact answers."""

import numpy as np
import problems
import pytest
from fits import compute_z_scores, draw_rows, fit_model
from information_oracles import (
    compute_gaussian_information,
    integrate_information,
    maximize_gaussian_likelihood,
)

from pymc_nnbm.learning import standard_errors

PRECISION = np.linalg.inv(0.99 ** np.abs(np.subtract.outer(np.arange(4), np.arange(4))))
GAUSSIAN = PRECISION, PRECISION @ np.full(4, 10.0)


def draw_incomplete_table(A, b, seed=0):
    X = draw_rows(A, b, 2000, seed)
    return np.where(np.random.default_rng(1000 + seed).random(X.shape) < 0.55, np.nan, X)


def compute_stderr_ratios(model, X, compute_information):
    expected = np.sqrt(np.diag(np.linalg.inv(compute_information(X, model.A_, model.b_))))
    return np.append(model.A_stderr_[np.triu_indices(4)], model.b_stderr_) / expected


@pytest.fixture(scope="module")
def gaussian_fits():
    tables = [draw_incomplete_table(*GAUSSIAN, seed) for seed in range(3)]
    return [(fit_model(X, random_state=seed), X) for seed, X in enumerate(tables)]


@pytest.mark.slow
def test_fit_reaches_the_maximum_likelihood(gaussian_fits):
    scores = [
        compute_z_scores(m, *maximize_gaussian_likelihood(X, *GAUSSIAN)) for m, X in gaussian_fits
    ]
    # The schedule allows a mean square of 0.1. Over three fits, three times that is rare.
    assert np.mean(np.square(scores)) < 0.3


@pytest.mark.slow
def test_errors_match_the_gaussian_information(gaussian_fits):
    ratios = np.mean(
        [compute_stderr_ratios(*v, compute_gaussian_information) for v in gaussian_fits], 0
    )
    # The Monte Carlo error is about 1%. The maximum with the noisier sandwich only adds.
    assert ratios.min() > 0.97 and ratios.max() < 1.15


@pytest.mark.slow
def test_errors_match_the_information_by_quadrature():
    X = draw_incomplete_table(*problems.competitive(4, 12.0))
    ratios = compute_stderr_ratios(fit_model(X), X, integrate_information)
    assert 0.96 < np.median(ratios) < 1.1


@pytest.mark.slow
def test_approximate_errors_match_the_gaussian_information(monkeypatch):
    monkeypatch.setattr(standard_errors, "MAX_FOR_FISHER", 0)
    X = draw_incomplete_table(*GAUSSIAN)
    ratios = compute_stderr_ratios(fit_model(X), X, compute_gaussian_information)
    assert 0.92 < np.median(ratios[:-4]) < 1.1 and ratios[-4:].min() > 0.92


def test_columns_that_are_never_observed_together_have_no_edge():
    X = 10 + np.random.default_rng(0).normal(size=(400, 2))
    X[::2, 0] = X[1::2, 1] = np.nan
    model = fit_model(X)
    assert 5 * 400**-0.5 < model.A_stderr_[0, 1] < np.inf and model.edges().empty


def test_correlated_imputations_warn(monkeypatch):
    monkeypatch.setattr(standard_errors, "_DISPLACEMENT_RATIO", 2, raising=False)
    monkeypatch.setattr(standard_errors, "_MAX_ROUNDS", 2, raising=False)
    X = np.random.default_rng(0).exponential(size=(200, 2))
    X[::4, 0] = np.nan
    with pytest.warns(RuntimeWarning, match="imputations remain correlated"):
        fit_model(X)
