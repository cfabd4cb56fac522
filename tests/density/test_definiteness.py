"""Whether a sparse matrix is definite, and whether it leaves Z finite."""

import numpy as np
import pytest
from scipy import sparse

from pymc_nnbm.density import definiteness
from pymc_nnbm.density.copositivity import NotNormalizableError, check_normalizable
from pymc_nnbm.density.target import Target


def build_laplacian(n):
    step = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(n - 1, n))
    return sparse.csr_array(step.T @ step)


@pytest.mark.parametrize(("n", "ridge", "band"), [(2000, 1e-10, 4e7), (60, 1e-3, 0)])
@pytest.mark.parametrize("power", [1, 2])
def test_the_sign_of_a_small_ridge_determines_definiteness(monkeypatch, power, n, ridge, band):
    monkeypatch.setattr(definiteness, "_MAX_IN_BAND", band)
    rng = np.random.default_rng(0)
    mixing = sparse.diags_array(np.exp(rng.normal(size=n))).tocsr()[rng.permutation(n)]
    for sign in 1, -1:
        A = sparse.linalg.matrix_power(build_laplacian(n), power) + sign * ridge * sparse.eye_array(
            n
        )
        assert definiteness.is_definite(mixing @ A @ mixing.T) == (sign > 0)


def test_a_flat_direction_needs_a_decreasing_linear_term():
    A, b = build_laplacian(50), np.full(50, -0.1)
    check_normalizable(Target.from_arrays(A, b, 0, np.inf))
    for target in Target.from_arrays(A, 0 * b, 0, np.inf), Target.from_arrays(A, b, -np.inf, 0):
        with pytest.raises(NotNormalizableError):
            check_normalizable(target)
