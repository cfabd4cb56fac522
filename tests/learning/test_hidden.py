import numpy as np
import pandas as pd
import pymc as pm
import pytest
from fits import fit_model
from oracles import assert_matches, integrate_on_grid, make_quadratic
from stepping import sample_model

import pymc_nnbm as nnbm


def test_hidden_units_separate_clusters():
    rng = np.random.default_rng(0)
    X = np.array([[3, 3], [9, 4], [5, 9]])[rng.integers(3, size=1500)] + 0.5 * rng.normal(
        size=(1500, 2)
    )
    visible_only, model = fit_model(X[:1000]), fit_model(X[:1000], n_hidden=2)
    assert model.score(X[1000:]) > visible_only.score(X[1000:]) + 1
    reference = integrate_on_grid(model.score_samples, [0, 0], [16, 16])
    assert reference.log_z == pytest.approx(0, abs=0.03)
    assert_matches(model.sample(3000)[None], reference)
    field = model.b_[2] - X[0] @ model.A_[:2, 2]
    assert model.transform(X[:1])[0, 0] == pytest.approx(
        integrate_on_grid(make_quadratic([[0]], [field]), [0], [1], 200).mean()[0]
    )
    with pm.Model() as context:
        assert pm.draw(model.to_pymc("x", initval=[3, 4]), mode="FAST_COMPILE").shape == (2,)
    assert context.rvs_to_initial_values[context["x_joint"]].tolist() == [3, 4, 0.5, 0.5]


def test_hidden_units_are_labeled_and_diagnosed_without_duplicates():
    table = pd.DataFrame(np.random.default_rng(0).gamma(3, size=(200, 2)), columns=["a", "b"])
    with pm.Model():
        fit_model(table, n_hidden=1).to_pymc("x")
        diagnosis = nnbm.diagnose(sample_model(200))
    assert set(diagnosis.summary.index) == {"x[a]", "x[b]", "x_joint[hidden unit 0]"}


@pytest.mark.slow
def test_hidden_units_find_the_columns_with_most_zeros_for_any_seed():
    rng = np.random.default_rng(0)
    X = rng.gamma(2, size=(1500, 5)) * (rng.random((1500, 5)) > [0, 0.5, 0.1, 0, 0.4])
    models = [fit_model(X[:1000], n_hidden=2, random_state=seed) for seed in range(3)]
    for model in models:
        assert model.converged_ and np.abs(model.A_[5:, :5]).argmax(1).tolist() == [1, 4]
    scores = [model.score(X[1000:]) for model in models]
    assert np.ptp(scores) < 0.1 and min(scores) > fit_model(X[:1000]).score(X[1000:]) + 1
