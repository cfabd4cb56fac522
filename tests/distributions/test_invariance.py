"""logp is invariant to a problem's location, units, coordinate order and dtype."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from oracles import P, integrate_on_grid, make_quadratic
from scipy import stats

import pymc_nnbm as nnbm
from pymc_nnbm.distributions.ops import log_z

dist = nnbm.RectifiedGaussian.dist
FAST_COMPILE = {"mode": "FAST_COMPILE"}
COV = np.array([[1, 0.5], [0.5, 1]])


def evaluate_logp(x, is_symbolic=False, **arguments):
    """With `is_symbolic`, every parameter is symbolic."""
    symbols = {name: pt.tensor(shape=np.shape(v)) for name, v in arguments.items() if is_symbolic}
    values = {symbol: np.asarray(arguments[name], float) for name, symbol in symbols.items()}
    return pm.logp(dist(**(symbols or arguments)), x).eval(values, **FAST_COMPILE)


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_mean_far_from_zero(is_symbolic):
    mu, A = np.full(2, 1e9), np.linalg.inv(COV)
    expected = stats.multivariate_normal.logpdf([[0, 0], [1, -2]], cov=COV)
    x = mu + np.array([[0, 0], [1, -2]])
    np.testing.assert_allclose(evaluate_logp(x, is_symbolic, mu=mu, cov=COV), expected, atol=1e-7)
    np.testing.assert_allclose(evaluate_logp(x, is_symbolic, A=A, b=A @ mu), expected, atol=1e-5)


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_mean_far_outside_the_box(is_symbolic):
    """x[0] is exponential with rate 1e9, and x[1] is normal about 0.5e9 with variance 3/4."""
    expected = np.log(1e9) - 2 + stats.norm.logpdf(1, scale=0.75**0.5)
    value = evaluate_logp([2e-9, 0.5e9 + 1], is_symbolic, mu=[-1e9, 0], cov=COV)
    assert value == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("n", "coupled"), [(1, 0), (4, 0), (2, 1), (3, 1), (6, 1)])
def test_shifts_scales_and_order(n, coupled, is_symbolic):
    """Every number is a short binary fraction, so the transformed problem is exactly equivalent."""
    rng = np.random.default_rng(n)
    factor = rng.integers(-4, 5, (n, n)) / 4 * coupled
    tau, mu, x = (
        factor @ factor.T + np.eye(n),
        rng.integers(-8, 8, n) / 4,
        rng.integers(0, 8, n) / 4,
    )
    lower, upper = rng.choice([-np.inf, 0, 0], n), rng.choice([np.inf, 2], n)
    expected = evaluate_logp(x, is_symbolic, mu=mu, tau=tau, lower=lower, upper=upper)
    assert np.isfinite(expected)
    for _ in range(2):
        shift, unit = rng.integers(-(2**30), 2**30, n), 2.0 ** rng.integers(-20, 20, n)
        order = rng.permutation(n)
        y, m, low, high = (((v + shift) * unit)[order] for v in (x, mu, lower, upper))
        A = (tau / np.outer(unit, unit))[np.ix_(order, order)]
        for arguments in {"mu": m, "tau": A}, {"A": A, "b": A @ m}:
            value = (
                evaluate_logp(y, is_symbolic, **arguments, lower=low, upper=high)
                + np.log(unit).sum()
            )
            assert value == pytest.approx(expected, abs=0.02 if n > 3 and coupled else 1e-6)


def test_an_indefinite_box_far_from_zero():
    A, b, x = np.array([[1.0, 4], [4, -2]]), np.array([1.0, -1]), np.array([0.25, 0.5])
    expected, offset = (
        make_quadratic(A, b)(x) - integrate_on_grid(make_quadratic(A, b), [0, 0], [1, 1], 4).log_z,
        2.0**30,
    )
    value = evaluate_logp(x + offset, A=A, b=b + A.sum(1) * offset, lower=offset, upper=offset + 1)
    assert value == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32"])
@pytest.mark.parametrize("matrix", [[[20, 0], [0, 30]], [[20, 0], [7, 30]]])
def test_the_dtype_does_not_matter(dtype, matrix):
    arguments = {"chol": matrix, "mu": [100, -100], "lower": [-100, -100], "upper": [100, 120]}
    x = np.array([-90, 110])
    expected = evaluate_logp(x * 1.0, **{name: np.array(v, float) for name, v in arguments.items()})
    for wrap in np.asarray, pt.as_tensor, pytensor.shared:
        cast = {name: wrap(np.array(v, dtype)) for name, v in arguments.items()}
        assert evaluate_logp(x.astype(dtype), **cast) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("width", [5e-324, 1e-200, 1e-90])
def test_a_tiny_box_is_uniform(width, is_symbolic):
    for arguments in {"A": P[0]}, {"A": np.eye(2)}, {"cov": np.eye(2)}, {"cov": COV}:
        assert evaluate_logp([0, 0], is_symbolic, **arguments, upper=width) == pytest.approx(
            -2 * np.log(width)
        )
    one_side = evaluate_logp([0, 0], is_symbolic, A=P[0], upper=[width, np.inf])
    assert one_side == pytest.approx(-np.log(width) - np.log(np.pi**0.5 / 2))


@pytest.mark.parametrize("failure", [FloatingPointError, np.linalg.LinAlgError])
def test_a_numerical_failure_gives_nan_not_zero_density(monkeypatch, failure):
    def raise_failure(*args):
        raise failure

    monkeypatch.setattr(log_z, "estimate_smooth_moments", raise_failure)
    log_z._estimate_log_z_and_gradient.cache_clear()
    with pytest.warns(RuntimeWarning, match="could not be computed"):
        assert np.isnan(evaluate_logp([1, 1], True, A=P[0], b=[0.125, 7]))


def test_a_numerically_singular_covariance_gives_nan_not_zero_density():
    with pytest.warns(RuntimeWarning, match="could not be computed"):
        assert np.isnan(evaluate_logp([1, 1], True, cov=np.ones((2, 2)) + 1e-15 * np.eye(2)))
