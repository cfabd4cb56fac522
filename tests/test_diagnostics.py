import matplotlib.pyplot as plt
import multimodal_problems
import numpy as np
import problems
import pymc as pm
import pytest
import xarray as xr
from stepping import sample_model

import pymc_nnbm as nnbm

SEPARATED_MODES = problems.competitive(2, 400.0)
SAMPLE_OPTIONS = {"random_seed": 0, "progressbar": False}


def test_converged_chains_pass():
    report = nnbm.diagnose(nnbm.sample(*problems.ring(), **SAMPLE_OPTIONS))
    assert report.ok and "no problem found" in str(report)
    assert report.summary["r_hat"].max() < 1.01 and report.summary["ess_bulk"].min() > 1000
    assert report.mode_shares.shape == (25, 5)
    assert report.crossings.min() > 500 and report.round_trips.min() > 10


def test_chains_stuck_in_different_modes_are_flagged():
    report = nnbm.diagnose(nnbm.sample(*SEPARATED_MODES, moves="overrelaxed", **SAMPLE_OPTIONS))
    assert not report.ok and not report.crossings.any()
    assert "R-hat" in str(report) and "changed mode only 0 times" in str(report)


def test_chains_stuck_in_one_mode_are_flagged_despite_a_clean_r_hat():
    idata = nnbm.sample(*SEPARATED_MODES, moves="overrelaxed", initvals=[1, 0], **SAMPLE_OPTIONS)
    external_trace = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": idata.posterior["x"]})})
    assert "Modes were not checked" in str(nnbm.diagnose(external_trace))
    for report in (
        nnbm.diagnose(idata),
        nnbm.diagnose(external_trace, A=SEPARATED_MODES[0], b=SEPARATED_MODES[1]),
    ):
        assert report.summary["r_hat"].max() < 1.01
        assert not report.ok
        assert report.mode_shares["expected"].sum() == pytest.approx(0.5, abs=0.05)
        assert 'moves="auto"' in str(report)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_frozen_or_missing_coordinate_is_flagged(value):
    idata = nnbm.sample(*SEPARATED_MODES, **SAMPLE_OPTIONS)
    idata.posterior["x"].values[..., 0] = value
    assert "x[0] is NaN or never moved" in str(nnbm.diagnose(idata))


def test_the_fixed_entries_of_correlations_and_factors_are_not_flagged():
    cholesky_factor = np.tril(np.random.default_rng(0).uniform(1, 2, (2, 1000, 3, 3)))
    cholesky_factor /= np.linalg.norm(cholesky_factor, axis=-1, keepdims=True)
    dims = "chain", "draw", "row", "column"
    posterior = xr.Dataset(
        {"root": (dims, cholesky_factor), "corr": (dims, cholesky_factor @ cholesky_factor.mT)}
    )
    report = nnbm.diagnose(xr.DataTree.from_dict({"posterior": posterior}))
    assert report.ok and len(report.summary) == 5 + 6
    cholesky_factor[..., 2, 0] = 0
    report = nnbm.diagnose(xr.DataTree.from_dict({"posterior": posterior}))
    assert "root[2, 0] is NaN or never moved" in str(report)


def test_plots_draw_on_the_axes_they_are_given():
    idata = nnbm.sample(*SEPARATED_MODES, draws=100, **SAMPLE_OPTIONS)
    _, (left, right) = plt.subplots(1, 2)
    assert nnbm.plot_draws(idata, *SEPARATED_MODES, ax=left) is left
    np.testing.assert_array_equal(left.collections[-1].get_offsets(), idata.posterior["x"][-1])
    assert nnbm.plot_mode_shares(idata, ax=right) is right
    assert sum(bar.get_height() for bar in right.patches) == pytest.approx(5)
    plt.close("all")


def test_statistics_are_found_under_the_names_of_a_zarr_trace():
    idata = nnbm.sample(*SEPARATED_MODES, moves="overrelaxed", initvals=[1, 0], **SAMPLE_OPTIONS)
    stats = {f"sampler_0__{name}": v for name, v in idata.sample_stats.data_vars.items()}
    groups = {
        "posterior": xr.Dataset({"x": idata.posterior["x"]}),
        "sample_stats": xr.Dataset(stats),
    }
    assert "No chain visited" in str(nnbm.diagnose(xr.DataTree.from_dict(groups)))


def test_a_trace_from_version_0_1_is_still_diagnosed():
    idata = nnbm.sample(*SEPARATED_MODES, **SAMPLE_OPTIONS)
    stats = xr.Dataset(dict(idata.sample_stats.data_vars)).drop_vars("rungs")
    groups = {"posterior": xr.Dataset({"x": idata.posterior["x"]})}
    groups["sample_stats"] = stats.rename(slice_energy="energy")
    report = nnbm.diagnose(xr.DataTree.from_dict(groups))
    assert report.ok and len(report.mode_shares) == 2


def test_no_statistic_is_named_energy():
    assert "energy" not in nnbm.sample(*SEPARATED_MODES, draws=10, **SAMPLE_OPTIONS).sample_stats


def test_a_density_may_be_given_by_its_mean_and_covariance():
    normal = {"mu": [1, 0], "cov": [[1, 0.5], [0.5, 2]]}
    idata = nnbm.sample(**normal, **SAMPLE_OPTIONS)
    assert nnbm.diagnose(idata, **normal).ok
    assert len(nnbm.plot_draws(idata, **normal).collections) == 5
    plt.close("all")


@pytest.mark.slow
def test_r_hat_allows_for_the_number_of_values():
    runs = [np.random.default_rng(seed).normal(size=(2, 500, 1500)) for seed in range(8)]

    def diagnose_draws(draws):
        posterior = xr.Dataset({"x": (("chain", "draw", "k"), draws)})
        return nnbm.diagnose(xr.DataTree.from_dict({"posterior": posterior}))

    reports = [diagnose_draws(draws) for draws in runs]
    assert sum(report.summary["r_hat"].max() > 1.01 for report in reports) >= 5
    # The nominal false positive rate is one run in twenty.
    assert sum(not report.ok for report in reports) <= 1
    runs[1][0, :, 7] += 0.7
    assert any(
        "R-hat" in problem and "x[7]" in problem for problem in diagnose_draws(runs[1]).problems
    )


PINNED = {"A": np.eye(3) + 0.3, "b": [1, 1, 1], "lower": [0, 1, 0], "upper": [9, 1, 9]}


def build_trace(posterior, **stats):
    """Return a trace of arrays (chain, draw, ...)."""

    def build_dataset(arrays):
        return xr.Dataset(
            {
                name: (("chain", "draw", *(f"{name}_{k}" for k in range(2, v.ndim))), v)
                for name, v in arrays.items()
            }
        )

    groups = {"posterior": build_dataset(posterior), "sample_stats": build_dataset(stats)}
    return xr.DataTree.from_dict(groups)


def draw_noise(*shape):
    return np.random.default_rng(0).normal(size=(2, 1000, *shape))


def test_a_pinned_coordinate_is_not_flagged():
    with pm.Model():
        nnbm.RectifiedGaussian("x", **PINNED)
        modeled = sample_model()
    for idata in nnbm.sample(**PINNED, **SAMPLE_OPTIONS), modeled:
        report = nnbm.diagnose(idata)
        assert report.ok and report.pinned == ["x[1]"] and "pinned" in str(report)
        x = idata.posterior["x"].values
        x[0, :, 0] = 0.5
        assert not nnbm.diagnose(idata).ok
        x[1:, :, 0] = 0.6
        assert not nnbm.diagnose(idata).ok
        x[:] = x[0, 0]
        assert "never moved" in str(nnbm.diagnose(idata))


def test_an_entry_that_metropolis_never_moved_is_flagged():
    x, flags = draw_noise(2), np.zeros((2, 1000), bool)
    x[..., 0] = 1
    assert not nnbm.diagnose(build_trace({"x": x}, diverging=flags, accepted=flags)).ok


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_observed_entries_beside_imputed_ones_are_not_flagged():
    with pm.Model():
        pm.Normal("y", observed=np.array([1, np.nan, np.nan]))
        idata = sample_model(400, step=pm.Slice(), tune=20)
    assert nnbm.diagnose(idata).ok and nnbm.diagnose(idata, "y").pinned == ["y[0]"]
    idata.posterior["y"].values[..., 1] = 0
    assert "never moved" in str(nnbm.diagnose(idata, "y"))


def test_variables_are_selected_as_in_arviz():
    idata = build_trace(dict.fromkeys("abc", draw_noise()))
    for selection, expected in ("b", "b"), (["a", "c"], "ac"), ("~a", "bc"), (("~a", "~b"), "c"):
        for keyword in "var_name", "var_names":
            assert "".join(nnbm.diagnose(idata, **{keyword: selection}).summary.index) == expected
    for selection, message in (["a", "d"], "no 'd'"), ("~d", "no 'd'"), ([], "selects none"):
        with pytest.raises(ValueError, match=message):
            nnbm.diagnose(idata, selection)
    with pytest.raises(ValueError, match="not both"):
        nnbm.diagnose(idata, "a", var_names="b")


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_divergences_are_counted_by_draw(shape):
    diverging = np.zeros((2, 1000, *shape), bool)
    assert nnbm.diagnose(build_trace({"x": draw_noise()}, diverging=diverging)).ok
    diverging[0, :3] = True
    stats = {"sampler_0__diverging": diverging, "sampler_1__diverging": diverging & False}
    assert "diverged in 3 draws" in str(nnbm.diagnose(build_trace({"x": draw_noise()}, **stats)))


def test_frequencies_that_contradict_the_weights_are_flagged():
    x = nnbm.sample(*SEPARATED_MODES, **SAMPLE_OPTIONS).posterior["x"].values
    first, second = x[x[..., 0] > x[..., 1]], x[x[..., 0] < x[..., 1]]
    biased = np.random.default_rng(0).permutation(np.r_[first[:1600], second[:400]])
    report = nnbm.diagnose(
        build_trace({"x": biased.reshape(2, 1000, 2)}), A=SEPARATED_MODES[0], b=SEPARATED_MODES[1]
    )
    assert any("of the draws, but an estimated" in problem for problem in report.problems)
    # By symmetry, each mode holds half of the mass.
    stderr = report.mode_weight_stderr
    assert (abs(report.mode_shares["expected"] - 0.5) < 4 * stderr).all() and stderr.max() < 0.02


def test_weights_of_poor_proposals_have_large_errors():
    report = nnbm.diagnose(
        nnbm.sample(*multimodal_problems.glass_chain(12, 15, 0), upper=1, **SAMPLE_OPTIONS)
    )
    difference = report.mode_shares["expected"] - report.mode_shares.drop(columns="expected").mean(
        axis=1
    )
    assert report.ok and (difference.abs() < 4 * np.hypot(report.mode_weight_stderr, 0.01)).all()


@pytest.mark.slow
def test_the_mode_table_names_its_row():
    b = np.tile([50.0, 47.0], (6, 1))
    b[4] = 50
    with pm.Model():
        nnbm.RectifiedGaussian("x", problems.competitive(2, 50.0)[0], b)
        report = nnbm.diagnose(sample_model())
    assert report.ok and report.mode_row == 4 and "visited in row 4" in str(report)
    assert (abs(report.mode_shares["expected"] - 0.5) < 4 * report.mode_weight_stderr).all()


@pytest.mark.parametrize("names", [["energy"], ["slice_energy", "rungs"]], ids=["0.1.0", "0.2.0"])
def test_traces_of_earlier_releases_are_diagnosed(names):
    idata = nnbm.sample(*SEPARATED_MODES, **SAMPLE_OPTIONS)
    recorded = {name: v.values for name, v in idata.sample_stats.items()}
    recorded["energy"] = recorded["slice_energy"]
    names = [*names, "reflections", "round_trips", "mode", "mode_weight"]
    trace = build_trace({"x": idata.posterior["x"].values}, **{v: recorded[v] for v in names})
    report = nnbm.diagnose(trace)
    assert report.ok and report.mode_weight_stderr is None and "unknown" in str(report)
