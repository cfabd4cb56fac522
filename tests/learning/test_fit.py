import itertools

import numpy as np
import problems
import pytest
from fits import PROBLEM_5D, compute_z_scores, draw_rows, fit_model
from oracles import P, integrate_on_grid, make_quadratic
from scipy import optimize, stats
from sklearn import datasets

import pymc_nnbm as nnbm


@pytest.mark.parametrize(
    ("A", "b", "upper"),
    [(*P, np.inf), (*problems.competitive(), np.inf), ([[-4, 2], [2, -1]], [-2, 0.5], 1)],
)
def test_fit_is_the_maximum_that_quadrature_finds(A, b, upper):
    X = draw_rows(A, b, 2000, upper=upper)
    model, box = fit_model(X, upper=upper), ([0, 0], [min(upper, 7)] * 2)

    def compute_loss(p):
        log_density = make_quadratic([p[:2], p[1:3]], p[3:])
        return integrate_on_grid(log_density, *box, 12).log_z - log_density(X).mean()

    parameters = [*model.A_[np.triu_indices(2)], *model.b_]
    assert model.converged_
    assert model.score(X) == pytest.approx(-compute_loss(parameters), abs=1e-6)
    # One unit of this difference is half a squared standard error in one of five parameters.
    assert (
        len(X) * (compute_loss(parameters) - optimize.minimize(compute_loss, parameters).fun) < 1.5
    )
    assert np.abs(compute_z_scores(model, np.array(A), b)).max() < 4


@pytest.mark.slow
@pytest.mark.parametrize("init", ["auto", "mean_field"])
def test_the_ring_is_recovered(init):
    A, b = problems.ring()
    model = fit_model(draw_rows(A, b, 10_000), init=init)
    assert np.linalg.norm(model.A_ - A) / np.linalg.norm(A) <= 0.085
    assert np.linalg.norm(model.b_ - b) / np.linalg.norm(b) <= 0.07
    angle = np.angle(model.sample(2000) @ np.exp(2j * np.pi * np.arange(25) / 25))
    assert np.abs(np.histogram(angle, 5, (-np.pi, np.pi))[0] / 2000 - 0.2).max() < 0.04


@pytest.mark.parametrize("moves", ["billiard", "overrelaxed"])
def test_fit_works_with_the_samplers_of_the_paper(moves):
    frame = draw_rows(*PROBLEM_5D, 3000)
    assert (
        np.abs(
            compute_z_scores(fit_model(frame, moves=moves, init="mean_field"), *PROBLEM_5D)
        ).max()
        < 4
    )


def test_a_maximum_on_the_parameter_boundary_is_approached():
    X = datasets.load_breast_cancer().data[:, [13]]
    model = fit_model(X)
    assert model.score(X) == pytest.approx(-4.697271, abs=0.003)
    assert 0 < model.A_[0, 0] < 1e-5 and model.b_[0] == pytest.approx(-1 / 40.337079, rel=0.06)


def _build_difficult_table(name):
    rng = np.random.default_rng(0)
    X = rng.gamma(2, size=(300, 4))
    return {
        "duplicate": np.column_stack([X, X[:, 0]]),
        "exclusive": X * (rng.integers(4, size=(300, 1)) == np.arange(4)),
        "heavy": rng.pareto(1.5, size=(300, 4)),
        "few_rows": rng.gamma(2, size=(6, 10)),
        "wine": datasets.load_wine().data,
        "cancer": datasets.load_breast_cancer().data,
    }[name]


def _assert_draws_have_the_means(model, X):
    draws = nnbm.sample(model.A_, model.b_, random_seed=0, progressbar=False).posterior["x"]
    assert np.abs((draws.mean(("chain", "draw")) - X.mean(0)) / X.std(0)).max() < 0.15


@pytest.mark.parametrize(
    "name",
    [
        "duplicate",
        "exclusive",
        "heavy",
        "few_rows",
        "wine",
        pytest.param("cancer", marks=pytest.mark.slow),
    ],
)
def test_fit_converges_on_difficult_tables(name):
    X = _build_difficult_table(name)
    model = fit_model(X)
    assert model.converged_ and np.isfinite(model.A_stderr_).all()
    assert model.score(X) > stats.norm(X.mean(0), X.std(0)).logpdf(X).sum(1).mean()
    _assert_draws_have_the_means(model, X)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_nearly_collinear_columns_fit_for_any_seed(seed):
    X = np.random.default_rng(0).permutation(datasets.load_breast_cancer().data)[:455]
    X = X / X.std(0)
    model = fit_model(X, random_state=seed)
    assert model.converged_ and np.isfinite(model.A_stderr_).all()
    assert model.score(X) > stats.multivariate_normal(X.mean(0), np.cov(X.T)).logpdf(X).mean()
    _assert_draws_have_the_means(model, X)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_fit_of_summands_and_their_total_is_copositive(seed):
    summands = np.random.default_rng(seed).exponential(5, size=(600, 12))
    X = np.column_stack([summands, summands.sum(1).round(1)])
    A = fit_model(X, random_state=seed).A_
    # Kaplan (2000): each positive eigenvector of a principal submatrix has a positive eigenvalue.
    for size in range(1, 14):
        faces = np.array(list(itertools.combinations(range(13), size)))
        values, vectors = np.linalg.eigh(A[faces[:, :, None], faces[:, None, :]])
        assert values[(vectors > 0).all(1) | (vectors < 0).all(1)].min(initial=1) > 0


def _fit_and_check_means(X, upper):
    model = fit_model(X, upper=upper)
    assert model.converged_
    draws = model.idata_.posterior["x"].mean(("chain", "draw"))
    assert np.abs((draws - X.mean(0)) / X.std(0)).max() < 0.15
    return model


@pytest.mark.parametrize("upper", [np.inf, 16])
def test_columns_that_are_nearly_always_zero(upper):
    X = datasets.load_digits().data[:, [*range(6, 12), 24, 56]]
    model = _fit_and_check_means(X, upper)
    assert model.history_["log_likelihood"].iloc[-1] == pytest.approx(model.score(X), abs=0.4)


@pytest.mark.slow
def test_the_digits_fit_in_their_box():
    X = datasets.load_digits().data
    _fit_and_check_means(X[:, X.std(0) > 0], 16)


def test_the_penalty_preserves_a_strong_correlation_at_the_bounds():
    A = np.linalg.inv([[1, 0.99999], [0.99999, 1]])
    model = fit_model(draw_rows(A, np.zeros(2), 2000))
    assert model.converged_ and np.abs(compute_z_scores(model, A, np.zeros(2))).max() < 3


@pytest.mark.parametrize(("rho", "missing"), [(0.9999, 0), (0.999999, 0), (0.9999, 0.1)])
def test_the_penalty_preserves_a_strong_correlation(rho, missing):
    rng, covariance = np.random.default_rng(0), np.array([[1, rho], [rho, 1]])
    X = rng.multivariate_normal([20, 20], covariance, 2000)
    X[rng.random(X.shape) < missing] = np.nan
    model, X = fit_model(X), X[~np.isnan(X).any(1)]
    # The bounds are 20 standard deviations away, so the maximum is the Gaussian's, known to 3%.
    assert model.converged_
    assert model.A_[0, 1] == pytest.approx(np.linalg.inv(np.cov(X.T))[0, 1], rel=0.04)
    assert abs(model.A_[0, 1] + rho / (1 - rho**2)) < 3 * model.A_stderr_[0, 1]
