"""Libraries that are built on PyMC, inside `use_reflective_slice`. See `make test-libraries`."""

import re
from pathlib import Path

import library_models
import numpy as np
import pytest
from oracles import compute_ess

import pymc_nnbm as nnbm


def summarize_fit(fit):
    """Return the mean, and its standard error, of each scalar and of its squared deviation."""
    posterior = fit.idata.posterior
    draws = np.dstack([posterior[name].values.reshape(2, 1000, -1) for name in fit.names])
    draws = np.dstack([draws, (draws - draws.mean((0, 1))) ** 2])
    ess = compute_ess(draws)
    assert ess.min() > 100
    return draws.mean((0, 1)), draws.std((0, 1)) / np.sqrt(ess)


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("library", library_models.MODELS)
def test_a_library_fits_its_model_with_the_step(library):
    pytest.importorskip(library)
    with nnbm.use_reflective_slice():
        fit = library_models.MODELS[library]()
    reference = library_models.MODELS[library]()
    assert "reflections" in fit.idata.sample_stats
    assert "reflections" not in reference.idata.sample_stats
    assert fit.idata.sample_stats["diverging"].shape == (2, 1000)
    (actual, error), (expected, reference_error) = map(summarize_fit, (fit, reference))
    assert (np.abs(actual - expected) < 4.5 * np.hypot(error, reference_error)).all()
    fit.run_analyses()


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("library", library_models.MODELS)
def test_the_manual_fits_a_model_with_the_step(library, caplog):
    pytest.importorskip(library)
    page = (Path(__file__).parents[1] / "docs/libraries.md").read_text()
    (code,) = (v for v in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if library in v)
    with caplog.at_level("INFO", "pymc_nnbm"):
        exec(code, {})
    assert "Selected moves" in caplog.text
