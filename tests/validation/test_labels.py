"""Labels decide which coordinate a value belongs to, whatever the order or the form of a call."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse, stats

import pymc_nnbm as nnbm
from pymc_nnbm.validation import inputs

NAMES = ["a", "b", "c"]
COV = np.array([[1.0, 0.3, -0.2], [0.3, 2.0, 0.5], [-0.2, 0.5, 0.7]])
MU, LOWER, UPPER = np.array([[0.5, -0.4, 1.0], [-1.0, 0.0, -0.5], [1.5, 3.0, 2.0]])
ROWS = np.array([[0.2, 0.0, 1.1], [1.5, 0.7, 0.3]])
SIGNS = np.array([[1.0, 0, 0], [0, 1, np.nan]])
TABLE_TYPES = [pd.DataFrame, pl.DataFrame, pa.table]
SHIFTED = pd.Series({"a": 2.0, "b": -2.0})


def make_vector(values, rng):
    series = pd.Series(values, NAMES).iloc[rng.permutation(3)]
    return series if rng.random() < 0.7 else xr.DataArray(series)


def make_matrix(values, rng):
    """Return a DataFrame whose rows are permuted apart from its columns, and its column order."""
    order = rng.permutation(3)
    return pd.DataFrame(values, NAMES, NAMES).iloc[rng.permutation(3), order], order


def make_table(values, rng, table_type):
    return table_type({NAMES[index]: values[:, index] for index in rng.permutation(3)})


def compute_model_logp(distribution, *args, **kwargs):
    with pm.Model() as model:
        distribution("y", *args, **kwargs)
    return model.compile_logp()({})


@pytest.mark.parametrize("distribution", [nnbm.MvProbit, nnbm.CensoredMvNormal])
def test_positional_arguments_are_aligned_with_observed(distribution):
    observed = pd.DataFrame({"b": [0], "a": [1]})
    first = stats.norm.logcdf(2) if distribution is nnbm.MvProbit else stats.norm.logpdf(1, 2)
    logp = compute_model_logp(distribution, SHIFTED, np.eye(2), observed=observed)
    assert logp == pytest.approx(first + stats.norm.logcdf(2), abs=1e-6)


def test_vectors_are_aligned_when_the_matrix_has_no_labels():
    arguments = {"mu": SHIFTED, "cov": np.eye(2), "upper": pd.Series({"b": 9, "a": 1})}
    log_mass = np.log(stats.norm.cdf([1, 9], SHIFTED) - stats.norm.cdf(0, SHIFTED)).sum()
    assert nnbm.log_probability(**arguments).value == pytest.approx(log_mass)
    logp = pm.logp(nnbm.RectifiedGaussian.dist(**arguments), [0.5, 3.0]).eval()
    assert logp == pytest.approx(stats.norm.logpdf([0.5, 3], SHIFTED).sum() - log_mass)


@pytest.mark.parametrize("seed", range(6))
def test_functions_are_invariant_to_label_order(seed):
    rng, A = np.random.default_rng(seed), np.linalg.inv(COV)
    (matrix, order), b = make_matrix(A, rng), make_vector(A @ MU, rng)
    box = {"lower": make_vector(LOWER, rng), "upper": make_vector(UPPER, rng)}
    unlabeled_box = {"lower": LOWER, "upper": UPPER}

    def call_with_labels(function, **kwargs):
        return function(matrix, b, **kwargs) if seed % 2 else function(b=b, A=matrix, **kwargs)

    for function, field in (nnbm.moments, "mean"), (nnbm.find_modes, "x"):
        expected = getattr(function(A, A @ MU, **unlabeled_box), field)[..., order]
        np.testing.assert_allclose(
            getattr(call_with_labels(function, **box), field), expected, atol=1e-5
        )
    expected = nnbm.mean_field(A, A @ MU).mean[order]
    np.testing.assert_allclose(call_with_labels(nnbm.mean_field).mean, expected, 1e-5)
    expected = nnbm.log_normalizer(A, A @ MU, **unlabeled_box).value
    assert call_with_labels(nnbm.log_normalizer, **box).value == pytest.approx(expected, abs=1e-5)
    result = nnbm.log_probability(mu=make_vector(MU, rng), cov=make_matrix(COV, rng)[0], **box)
    expected = stats.multivariate_normal(MU, COV, seed=0).cdf(UPPER, lower_limit=LOWER)
    assert np.exp(result.value) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "distribution", [nnbm.RectifiedGaussian, nnbm.MvProbit, nnbm.CensoredMvNormal]
)
def test_distributions_are_invariant_to_label_order(distribution, seed):
    rng, is_probit = np.random.default_rng(seed), distribution is nnbm.MvProbit
    rows, box = (SIGNS, {}) if is_probit else (ROWS, {"lower": LOWER, "upper": UPPER})
    unlabeled = {"mu": MU, "cov": COV}
    if distribution is nnbm.RectifiedGaussian:
        unlabeled = {"A": np.linalg.inv(COV), "b": MU}
    expected = compute_model_logp(distribution, **unlabeled, **box, observed=rows)
    arguments = {k: make_vector(v, rng) for k, v in (unlabeled | box).items() if v.ndim == 1}
    matrix_name = "A" if "A" in unlabeled else "cov"
    arguments[matrix_name], order = make_matrix(unlabeled[matrix_name], rng)
    args = [arguments.pop(name) for name in list(unlabeled)[:seed]]
    observed = make_table(rows, rng, TABLE_TYPES[seed])
    logp = compute_model_logp(distribution, *args, **arguments, observed=observed)
    assert logp == pytest.approx(expected, abs=1e-5)
    logp = pm.logp(distribution.dist(*args, **arguments), rows[:, order]).eval()
    assert logp.sum() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["b", "lower", "upper", "initvals"])
def test_sample_keeps_the_labels_of_any_argument(name):
    arguments = {"b": MU, "lower": LOWER, "upper": UPPER, "initvals": ROWS[0]}
    arguments[name] = pd.Series(arguments[name], NAMES)
    idata = nnbm.sample(np.eye(3), **arguments, draws=2, chains=1, progressbar=False)
    assert idata.posterior["x_dim_0"].values.tolist() == NAMES


def test_initial_values_are_aligned():
    lower, start = pd.Series({"a": 0.0, "b": 5.0}), pd.Series({"b": 6.0, "a": 1.0})
    idata = nnbm.sample(np.eye(2), lower=lower, initvals=start, draws=2, progressbar=False)
    assert (idata.posterior["x"].sel(x_dim_0="b") >= 5).all()
    with pm.Model(coords={"k": ["a", "b"]}) as model:
        options = {"initval": start, "default_transform": None}
        nnbm.RectifiedGaussian("x", np.eye(2), SHIFTED, **options)
        nnbm.RectifiedGaussian("z", np.eye(2), dims="k", **options)
    assert [value.tolist() for value in model.initial_point().values()] == [[1, 6]] * 2


def test_bounds_follow_the_coords_of_dims():
    with pm.Model(coords={"k": ["a", "b"]}):
        x = nnbm.RectifiedGaussian("x", np.eye(2), upper=pd.Series({"b": 9, "a": 1}), dims="k")
    assert np.isfinite(pm.logp(x, [[0.5, 3], [3, 0.5]]).eval()).tolist() == [True, False]


def test_rows_are_aligned_by_index():
    mu = pd.DataFrame([[0.0], [1.0]], ["first", "second"])
    upper = pd.DataFrame([[3.0], [0.5]], ["second", "first"])
    result = nnbm.log_probability(mu=mu, cov=[[1]], lower=None, upper=upper)
    np.testing.assert_allclose(result.value, stats.norm.logcdf([0.5, 2]))
    logp = compute_model_logp(nnbm.CensoredMvNormal, mu, [[1]], observed=upper)
    assert logp == pytest.approx(stats.norm.logpdf([0.5, 2]).sum())


@pytest.mark.parametrize("table_type", TABLE_TYPES[1:])
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_nulls_in_any_table_are_imputed(table_type):
    with pm.Model() as model:
        observed = table_type({"b": [None, 1.0], "a": [2.0, 3.0]})
        nnbm.RectifiedGaussian("x", np.eye(2), SHIFTED, observed=observed)
    assert model.rvs_to_values[model["x_observed"]].eval().tolist() == [2, 3, 1]


def test_to_pymc_aligns_every_argument():
    table = pd.DataFrame(np.random.default_rng(0).gamma(2, [1, 5], (100, 2)), columns=["a", "b"])
    estimator = nnbm.NNBM(random_state=0, progressbar=False).fit(table)
    with pm.Model() as model:
        estimator.to_pymc("x", initval=pd.Series({"b": 6.0, "a": 1.0}), default_transform=None)
        y = estimator.to_pymc("y", observed=pl.DataFrame({"b": [6.0], "a": [1.0]}))
        with pytest.raises(ValueError, match=r"observed is labeled \['a', 'z'\]"):
            estimator.to_pymc("z", observed=table.set_axis(["a", "z"], axis=1))
    assert model.initial_point()["x"].tolist() == [1, 6]
    assert model.rvs_to_values[y].eval().tolist() == [[1, 6]]


@pytest.mark.parametrize("matrix_type", [np.array, sparse.csr_array])
def test_problem_follows_the_labels_of_the_draws(matrix_type):
    draws, order = xr.DataArray(np.zeros(3), {"k": ["c", "a", "b"]}), [2, 0, 1]
    target = inputs.parse_target(
        matrix_type(COV), pd.Series(MU, NAMES), LOWER, UPPER, draws=[draws]
    )
    permuted = matrix_type(COV[np.ix_(order, order)])
    assert target == inputs.parse_target(permuted, MU[order], LOWER[order], UPPER[order])


@pytest.mark.parametrize("function", [nnbm.log_probability, nnbm.CensoredMvNormal.dist])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"upper": pd.Series({"a": 1, "z": 2})}, r"upper is labeled .* mu .* \['z', 'b'\]"),
        ({"mu": pd.Series([1, 2], ["a", "a"])}, r"mu has the duplicate labels \['a'\]"),
        ({"cov": pd.DataFrame(np.eye(2), ["a", "z"], ["a", "b"])}, "cov.index is labeled"),
    ],
)
def test_conflicting_labels_are_rejected(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(**{"mu": SHIFTED, "cov": np.eye(2)} | arguments)


def test_coords_that_overlap_in_part_are_rejected():
    with pm.Model(coords={"k": ["b", "z"]}), pytest.raises(ValueError, match="dims is labeled"):
        nnbm.RectifiedGaussian("x", np.eye(2), SHIFTED, dims="k")


def test_default_and_unrelated_labels_are_matched_by_position():
    for matrix in pd.DataFrame(np.eye(2)), pd.DataFrame(np.eye(2), [1, 2], ["a", "b"]):
        with pm.Model(coords={"k": ["first", "second"]}):
            x = nnbm.RectifiedGaussian("x", matrix, SHIFTED, upper=pd.Series([1, 9]), dims="k")
        assert [v.eval().tolist() for v in x.owner.inputs[-3:]] == [[2, -2], [0, 0], [1, 9]]


def test_diagnose_and_plot_draws_follow_the_labels_of_the_draws():
    b = pd.Series({"a": 8.0, "b": 1.0})
    idata = nnbm.sample(np.eye(2), b, random_seed=0, progressbar=False)
    assert nnbm.diagnose(idata, A=np.eye(2), b=b[::-1]).ok
    limits = [nnbm.plot_draws(idata, np.eye(2), vector).axis() for vector in (b, b[::-1])]
    plt.close("all")
    assert limits[0] == limits[1]
