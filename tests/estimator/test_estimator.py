import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import problems
import pymc as pm
import pytest
from fits import PROBLEM_5D, compute_z_scores, draw_rows, fit_model
from oracles import assert_matches, assert_mean, integrate_on_grid, make_quadratic
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pymc_nnbm as nnbm


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(
        draw_rows(*PROBLEM_5D, 3000), columns=["a", "b", "$c$", "[d]", "e"], index=range(7, 3007)
    )


@pytest.fixture(scope="module")
def model(frame):
    return fit_model(frame)


def test_rescaling_a_column_only_rescales_the_parameters(frame, model):
    scale = np.array([1e-3, 7, 1, 1e5, 0.3])
    other = fit_model(frame.values * scale)
    np.testing.assert_allclose(other.A_ * np.outer(scale, scale), model.A_, 1e-8)
    np.testing.assert_allclose(other.b_ * scale, model.b_, 1e-8)


@pytest.mark.parametrize(
    ("value", "message"),
    [(-1, "Negative"), (np.inf, "infinite"), ("n/a", "not numeric"), (None, "constant")],
)
def test_errors_name_the_invalid_column(frame, value, message):
    broken = frame.assign(b=2.0 if value is None else [value, *frame["b"][1:]])
    with pytest.raises(ValueError, match=message) as caught:
        fit_model(broken)
    assert "'b'" in str(caught.value)


def test_an_unconverged_fit_warns(frame):
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        model = fit_model(frame, max_iter=2)
    assert not model.converged_ and model.n_iter_ == len(model.history_) == 2


def test_fitted_model_pickles_reports_and_plots(frame, model):
    restored = pickle.loads(pickle.dumps(model))
    assert restored.score(frame) == model.score(frame)
    assert model.score_samples(-frame[:1])[0] == -np.inf
    assert list(nnbm.diagnose(restored.idata_).summary.index) == [f"x[{c}]" for c in frame]
    assert_mean(model.sample(3000)[None], frame.mean(), atol=0.01)
    assert nnbm.plot_couplings(model).images[0].get_array().shape == (5, 5)
    moments = nnbm.plot_moments(model, frame).collections[0].get_offsets()
    np.testing.assert_allclose(*moments.T, rtol=0.1)
    plt.close("all")


def test_to_pymc_labels_the_prior(frame, model):
    with pm.Model(coords={"row": [0, 1, 2]}) as context:
        x, many = model.to_pymc("x"), model.to_pymc("many", dims="row")
        model.to_pymc("sized", size=4)
    assert context.coords["x_column"] == tuple(frame)
    assert context.named_vars_to_dims["many"] == ("row", "many_column")
    assert many.shape.eval(mode="FAST_COMPILE").tolist() == [3, 5]
    logp = pm.logp(x, frame.values[:3]).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(logp, model.score_samples(frame[:3]), atol=0.02)


def test_columns_are_matched_by_label_not_position(frame):
    table = frame.iloc[:300, :3].set_axis([2, 1, 0], axis=1)
    model = fit_model(table, upper=pd.Series({0: 300, 1: 200, 2: 100}))
    assert model.upper_.tolist() == [100, 200, 300]
    np.testing.assert_allclose(model.condition({0: 1.0}).A_, model.A_[:2, :2])
    with pytest.raises(ValueError, match="order of the fit"):
        model.score(table[[0, 1, 2]])
    with pytest.raises(ValueError, match="upper is labeled"):
        fit_model(table, upper=pd.Series({"a": 300, "b": 200, "c": 100}))


def test_rounding_past_a_bound_is_tolerated():
    X = np.random.default_rng(0).random((200, 2))
    X[:2, 0] = -1e-9, 1 + 1e-9
    assert fit_model(X, upper=1).score(X) == pytest.approx(0, abs=0.05)


def test_a_rejected_fit_leaves_no_model(frame, model):
    restored = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="Negative"):
        restored.fit(-frame.values[:, :2])
    with pytest.raises(NotFittedError):
        restored.sample()


def test_impute_names_the_invalid_row(frame, model):
    table = frame[:9].copy()
    table.iloc[7, :2] = -1, np.nan
    with pytest.raises(ValueError, match="row 7"):
        model.impute(table)


def test_to_pymc_narrows_the_box(model):
    with pm.Model():
        x = model.to_pymc("x", lower=-5, upper=0.5, size=200)
        with pytest.raises(ValueError, match="5 columns"):
            model.to_pymc("y", shape=(4, 7))
    draws = pm.draw(x, mode="FAST_COMPILE", random_seed=0)
    assert draws.min() >= 0 and 0.49 < draws.max() <= 0.5


def test_conditioning_and_imputation_match_quadrature(frame, model):
    conditioning = {"a": 0.5, "$c$": 1.0, 4: 2.0}
    conditional = model.condition(conditioning)
    assert list(conditional.feature_names_in_) == ["b", "[d]"]
    joint = make_quadratic(model.A_, model.b_)
    reference = integrate_on_grid(
        lambda x: joint(x @ np.eye(5)[[1, 3]] + [0.5, 0, 1, 0, 2]), [0, 0], [8, 8]
    )
    assert_matches(conditional.sample(4000)[None], reference)
    row = pd.DataFrame([[0.5, np.nan, 1, pd.NA, 2]], ["r"], frame.columns)
    np.testing.assert_allclose(model.impute(row).loc["r", ["b", "[d]"]], reference.mean(), 1e-6)
    assert_matches(model.impute(row, draws=1000)[["b", "[d]"]].values[None], reference)
    complete = row.fillna(0.3)
    conditional_score = model.score(complete) - model.score(row)
    assert conditional.score(complete[["b", "[d]"]]) == pytest.approx(conditional_score, abs=1e-6)


@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
def test_pipeline_and_grid_search(frame):
    pipeline = make_pipeline(NMF(2, random_state=0), nnbm.NNBM(random_state=0))
    search = GridSearchCV(pipeline, {"nnbm__penalty": [1, 1000]}, cv=2).fit(frame[:400])
    assert search.best_params_ == {"nnbm__penalty": 1}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks([nnbm.NNBM(random_state=0), nnbm.NNBM(1, random_state=0)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("version", "scores", "hidden_means"),
    [
        ("0.1.0", [-2.41835292, -1.29421086, -3.96555852], [0.53374302, 0.55017804, 0.41347602]),
        ("0.2.0", [-3.12030656, -2.01870771, -3.65110354], [0.09382774, 0.32759873, 0.06845156]),
    ],
)
def test_a_model_stored_by_a_release_scores_the_same(version, scores, hidden_means):
    model = pickle.loads((Path(__file__).parent / f"nnbm_{version}.pickle").read_bytes())
    rows = pd.DataFrame([[1, 2], [0.5, np.nan], [4, 3]], columns=["a", "b"])
    np.testing.assert_allclose(model.score_samples(rows), scores)
    np.testing.assert_allclose(model.transform(rows)[:, 0], hidden_means)
    assert model.get_params()["warm_start"] is False and repr(model).startswith("NNBM(")
    assert model.idata_.posterior["x"].shape == (4, 20, 2) and len(model.history_) == model.n_iter_
    assert model.sample(2).shape == (2, 2) and len(model.edges(1)) == 1


def test_edges_are_a_labeled_graph():
    X = pd.DataFrame(np.random.default_rng(0).gamma(9, size=(800, 4)), columns=list("abcd"))
    X["c"] += X["a"]
    model = fit_model(X)
    edges = model.edges(0.01)
    assert list(edges) == ["source", "target", "coupling", "stderr", "p_value"]
    graph = nx.from_pandas_edgelist(edges, edge_attr=True)
    assert list(graph.edges) == [("a", "c")] and graph["a"]["c"]["coupling"] == model.A_[0, 2] < 0
    assert fit_model(X.values).edges(0.01)[["source", "target"]].values.tolist() == [[0, 2]]
    assert len(model.edges(1)) == 6 and model.edges(1e-300).empty
    image = nnbm.plot_couplings(model, fdr=0.01).images[0].get_array()
    assert np.argwhere(~image.mask).tolist() == [[0, 2], [2, 0]]
    plt.close("all")
    with pytest.raises(ValueError, match="fdr must be"):
        model.edges(5)
    with pytest.raises(NotFittedError, match="standard errors"):
        model.condition({"a": 9}).edges()


def test_integer_weights_equal_repeated_rows(frame):
    X, rng = frame.values[:200].copy(), np.random.default_rng(0)
    X[::9, 1] = np.nan
    weight = rng.integers(4, size=200)
    repeated = rng.permutation(X.repeat(weight, 0))
    X[weight == 0] = -1
    model, other = nnbm.NNBM(random_state=0).fit(X, sample_weight=weight), fit_model(repeated)
    np.testing.assert_allclose([model.A_, model.A_stderr_], [other.A_, other.A_stderr_], 1e-8)
    assert model.score(X, sample_weight=weight) == pytest.approx(model.score(repeated))


def test_noninteger_weights_are_relative(frame):
    # Weighting by exp(-x_0) lowers b_0 by 1.
    weight = np.exp(-frame["a"])
    small, large = (
        nnbm.NNBM(random_state=0).fit(frame, sample_weight=weight * scale) for scale in (2**-20, 64)
    )
    np.testing.assert_allclose([small.A_, small.A_stderr_], [large.A_, large.A_stderr_], 1e-8)
    assert np.abs(compute_z_scores(small, PROBLEM_5D[0], PROBLEM_5D[1] - np.eye(5)[0])).max() < 4


@pytest.mark.parametrize(
    ("weight", "message"), [([1, 2], "shape"), (-1, "negative"), (0, "zero"), (np.nan, "NaN")]
)
def test_invalid_weights_are_rejected(frame, weight, message):
    with pytest.raises(ValueError, match=message):
        nnbm.NNBM().fit(frame, sample_weight=weight)


def test_warm_start_resumes_from_the_last_fit():
    X = draw_rows(*problems.competitive(3, 30.0), 500)
    model = fit_model(X, warm_start=True)
    first, best = model.history_["log_likelihood"].iloc[0], model.score(X)
    assert first < best - 0.2
    assert model.fit(X).history_["log_likelihood"].iloc[0] == pytest.approx(best, abs=0.05)
    assert model.set_params(n_hidden=1).fit(X).score(X) > best - 0.02
    with pytest.raises(ValueError, match="warm_start needs"):
        model.set_params(n_hidden=0).fit(X)
    with pytest.raises(ValueError, match="expecting 3 features"):
        model.fit(X[:, :2])
    # A start that does not suit the new rows is dropped.
    assert model.set_params(n_hidden=1).fit(100 * X + 50).converged_


def test_set_output_labels_the_hidden_units(frame):
    pipeline = make_pipeline(MinMaxScaler(), nnbm.NNBM(1, upper=1, random_state=0))
    table = frame.iloc[:100, :2]
    hidden = pipeline.set_output(transform="pandas").fit_transform(table)
    assert list(hidden) == ["nnbm0"] and hidden.index.equals(table.index)
    assert hidden.equals(pipeline.transform(table))
    assert not hasattr(nnbm.NNBM(), "transform") and not hasattr(nnbm.NNBM(), "fit_transform")


@pytest.mark.parametrize(("library", "kind"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_other_tables_keep_their_names(library, kind):
    build, rng = getattr(pytest.importorskip(library), kind), np.random.default_rng(0)
    data = {"u": [None, *rng.poisson(9, 99).tolist()], "v": rng.gamma(2, size=100).tolist()}
    model = fit_model(build(data))
    np.testing.assert_array_equal(model.A_, fit_model(pd.DataFrame(data)).A_)
    assert list(model.condition({"u": 3}).feature_names_in_) == ["v"]
    filled = model.impute(build(data))
    assert type(filled) is type(build(data)) and np.asarray(filled["u"])[0] > 0
    with pm.Model() as context:
        model.to_pymc("x")
    assert context.coords["x_column"] == ("u", "v")
    with pytest.raises(ValueError, match="'w' is not numeric"):
        fit_model(build(data | {"w": ["text"] * 100}))


def test_a_sparse_table_gives_the_same_fit_as_a_dense_one(frame):
    X = frame.values[:200] * (frame.values[:200] > 0.2)
    np.testing.assert_array_equal(fit_model(sparse.csr_array(X)).A_, fit_model(X).A_)
    with pytest.raises(ValueError, match="limit of 400"):
        fit_model(sparse.coo_array((10**6, 10**6)))


def test_no_seed_means_numpys_global_state(frame):
    def draw_samples(seed):
        np.random.seed(seed)
        return nnbm.NNBM().fit(frame[:100]).sample(2)

    assert (draw_samples(0) == draw_samples(0)).all() and (draw_samples(0) != draw_samples(1)).all()


def test_information_criteria_count_the_parameters(frame, model):
    deviance = -2 * 3000 * model.score(frame)
    assert model.aic(frame) == pytest.approx(deviance + 2 * 20)
    assert model.bic(frame) == pytest.approx(deviance + np.log(3000) * 20)


@pytest.mark.parametrize(
    ("conditioning", "message"), [([1, 2], "a dict"), ({"a": [1, 2]}, "2 values")]
)
def test_condition_rejects_lists(model, conditioning, message):
    with pytest.raises(ValueError, match=message):
        model.condition(conditioning)


def test_to_pymc_matches_dims_and_observed_rows_by_their_labels():
    table = pd.DataFrame(np.random.default_rng(0).gamma(2, [1, 5], (200, 2)), columns=["a", "b"])
    estimator = nnbm.NNBM(random_state=0, progressbar=False).fit(table)
    with pm.Model(coords={"k": ["a", "b"], "back": ["b", "a"]}):
        assert estimator.to_pymc("x", dims="k").shape.eval().tolist() == [2]
        with pytest.raises(ValueError, match="order"):
            estimator.to_pymc("y", dims="back")
    with pm.Model() as model:
        estimator.to_pymc("x", observed=table[["b", "a"]])
    assert model.compile_logp()({}) == pytest.approx(estimator.score_samples(table).sum(), abs=1)
