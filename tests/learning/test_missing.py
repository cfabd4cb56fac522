import numpy as np
import problems
import pytest
from fits import PROBLEM_5D, compute_z_scores, draw_rows, fit_model
from scipy import stats
from scipy.special import logsumexp


@pytest.mark.parametrize("true_parameters", [PROBLEM_5D, problems.competitive(4, 12.0)])
def test_missing_values(true_parameters):
    X = draw_rows(*true_parameters, 3000)
    missing = np.random.default_rng(1).random(X.shape) < 0.2
    incomplete = np.where(missing, np.nan, X)
    model = fit_model(incomplete)
    assert np.abs(compute_z_scores(model, *true_parameters)).max() < 4
    draws = model.impute(incomplete[:600], draws=199)
    low, high = np.sort(draws, 0)[[9, -10]]
    assert draws.min() >= 0
    assert ((low <= X[:600]) & (X[:600] <= high))[missing[:600]].mean() == pytest.approx(
        0.9, abs=0.045
    )


def compute_observed_log_likelihood(X, A, b):
    """Return the log likelihood of `X`, by quadrature over its missing entries on [0, 3]."""
    t, w = np.polynomial.legendre.leggauss(22)
    t, w = 0.75 * (t + 1) ** 2, 1.5 * (t + 1) * w

    def compute_log_masses(rows, is_missing):
        index = (
            np.indices((len(t),) * is_missing.sum())
            .reshape(is_missing.sum(), len(t) ** is_missing.sum())
            .T
        )
        z, x = t[index], rows[:, ~is_missing]
        missing_terms = (
            np.log(w[index]).sum(1)
            + z @ b[is_missing]
            - np.vecdot(z @ A[is_missing][:, is_missing], z) / 2
        )
        observed_terms = x @ b[~is_missing] - np.vecdot(x @ A[~is_missing][:, ~is_missing], x) / 2
        return observed_terms + logsumexp(
            missing_terms - x @ A[~is_missing][:, is_missing] @ z.T, 1
        )

    X = X[~np.isnan(X).all(1)]
    is_missing = np.isnan(X)
    total = sum(
        compute_log_masses(X[(is_missing == v).all(1)], v).sum()
        for v in np.unique(is_missing, axis=0)
    )
    return total - len(X) * compute_log_masses(X[:1], np.ones(len(b), bool))[0]


@pytest.mark.slow
def test_a_mostly_missing_table_is_fitted_to_convergence():
    """A fit that stopped early would gain much likelihood on the line to the true parameters."""
    A, b = problems.competitive(4, 12.0)
    X = draw_rows(A, b, 3000)
    incomplete = np.where(np.random.default_rng(1).random(X.shape) < 0.55, np.nan, X)
    fit = fit_model(incomplete)
    at_fit, *toward_truth = (
        compute_observed_log_likelihood(
            incomplete, fit.A_ + s * (A - fit.A_), fit.b_ + s * (b - fit.b_)
        )
        for s in np.linspace(0, 1, 9)
    )
    # The optimizer's variance is a tenth of the statistical variance, which costs 0.7 nats.
    assert max(toward_truth) - at_fit < 2
    assert 0 < 2 * (at_fit - toward_truth[-1]) < stats.chi2(14).isf(0.001)
