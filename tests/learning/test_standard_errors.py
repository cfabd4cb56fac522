import edges
import numpy as np
import problems
import pytest
from fits import PROBLEM_5D, compute_z_scores, draw_rows, fit_model
from scipy import stats

from pymc_nnbm.learning import standard_errors


def test_intervals_cover_the_truth():
    scores = np.array(
        [
            compute_z_scores(
                fit_model(draw_rows(*PROBLEM_5D, 1000, seed), random_state=seed), *PROBLEM_5D
            )
            for seed in range(20)
        ]
    )
    assert 0.91 < np.mean(np.abs(scores) < 1.96) < 0.985


@pytest.fixture(params=["exact", "approximate"])
def stderr_method(request, monkeypatch):
    if request.param == "approximate":
        monkeypatch.setattr(standard_errors, "MAX_FOR_FISHER", 0)


@pytest.mark.slow
@pytest.mark.usefixtures("stderr_method")
def test_intervals_cover_the_truth_with_missing_values():
    scores = []
    for seed in range(20):
        X = draw_rows(*PROBLEM_5D, 1000, seed)
        X[np.random.default_rng(seed).random(X.shape) < 0.3] = np.nan
        scores.append(compute_z_scores(fit_model(X, random_state=seed), *PROBLEM_5D))
    assert 0.91 < np.mean(np.abs(scores) < 1.96) < 0.985


@pytest.mark.slow
def test_intervals_cover_the_truth_past_3000_parameters():
    A, b = problems.sparse_model(80)
    scores = compute_z_scores(fit_model(draw_rows(A, b, 4000)), A, b)
    assert 0.93 < np.mean(np.abs(scores) < 1.96) < 0.975


@pytest.mark.usefixtures("stderr_method")
def test_errors_match_the_closed_form_for_a_scale_mixture():
    rng = np.random.default_rng(0)
    X = 30 + rng.normal(size=(5000, 4)) * np.sqrt(rng.choice([0.1, 1.9], (5000, 1)))
    # Far from the bounds, A_ij varies as x_i x_j does. The Gaussian's variance for that is 1.
    errors = fit_model(X).A_stderr_[np.triu_indices(4, 1)]
    np.testing.assert_allclose(errors, np.sqrt((0.1**2 + 1.9**2) / 2 / 5000), rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", edges.INDEPENDENT)
def test_independent_columns_give_few_false_positives(name):
    assert np.mean([edges.measure_false_positives(name, seed)[0] for seed in range(4)]) < 0.06


@pytest.mark.usefixtures("stderr_method")
def test_columns_with_many_zeros_have_no_edges():
    assert edges.measure_false_positives("lognormal, 60% zeros", 0)[0] < 0.06


def test_edges_keep_their_false_discovery_rate():
    false_discovery_rates, recalls = [], []
    for seed in range(8):
        A, b = problems.sparse_model(10, 0.3, seed)
        graph = fit_model(draw_rows(A, b, 3000, seed), random_state=seed).edges(0.1)
        is_true_edge = A[graph["source"], graph["target"]] != 0
        false_discovery_rates.append(1 - is_true_edge.mean())
        recalls.append(is_true_edge.sum() / np.count_nonzero(np.triu(A, 1)))
    assert (
        np.mean(false_discovery_rates) < 0.1 + 2 * stats.sem(false_discovery_rates)
        and np.mean(recalls) > 0.5
    )
