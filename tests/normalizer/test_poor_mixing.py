"""`moments` on a density whose chains do not mix."""

import numpy as np
import pymc as pm
import pytest
from scipy.optimize import LinearConstraint

import pymc_nnbm as nnbm
from pymc_nnbm.sampling.adaptation.config import CONFIG

A, B = 2 - np.eye(5), np.ones(5)
SIMPLEX = {"A": np.zeros((5, 5)), "constraints": LinearConstraint(np.ones(5), 1, 1)}


@pytest.mark.parametrize("arguments", [{"A": A, "b": B}, SIMPLEX], ids=["box", "constraints"])
def test_moments_warn_and_forward_draws_raise(arguments, monkeypatch):
    expected = nnbm.moments(**arguments, tol=0.03, random_seed=1)
    monkeypatch.setitem(vars(CONFIG), "max_correlation", -1)
    with pytest.warns(RuntimeWarning, match="cost limit"):
        result = nnbm.moments(**arguments, tol=0.03, random_seed=0)
    assert expected.converged and not result.converged
    assert np.isinf(result.mean_stderr).all() and np.isinf(result.covariance_stderr).all()
    # These chains do mix, at a lag-one correlation of up to 0.4, so the averages are accurate.
    assert (np.abs(result.mean - expected.mean) < 4 * 2 * expected.mean_stderr).all()
    with pytest.raises(RuntimeError, match="are not available"):
        pm.draw(nnbm.RectifiedGaussian.dist(**arguments))
