import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special

from pymc_nnbm.compiler.backend.vectorization import VECTORIZED

RNG = np.random.default_rng(0)
SIZES = np.r_[10 ** RNG.uniform(-323, 305, 3000), 10 ** RNG.uniform(-3, 3, 6000)]
EDGES = [0, 1, 2, 8, 0.5, 709.78, 709.79, 745, 746, 5e-324, np.inf, np.nan]
POINTS = np.r_[SIZES, EDGES, 1 + 10 ** RNG.uniform(-16, 0, 500)] * np.c_[[1, -1]]
FUNCTIONS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
    "log": np.log,
    "log1p": np.log1p,
    "sigmoid": lambda x: np.exp(special.log_expit(x.astype(float))),
    "softplus": lambda x: np.logaddexp(0, x),
    "gammaln": special.gammaln,
    "psi": special.psi,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vectorized_functions_match_the_c_library(name):
    x, points = pt.vector(dtype="float64"), POINTS.ravel()
    function = pytensor.function([x], getattr(pt, name)(x), mode=VECTORIZED)
    assert "Vectorized" in {
        type(getattr(v.op, "scalar_op", None)).__name__ for v in function.maker.fgraph.apply_nodes
    }
    if name in ("gammaln", "psi"):
        # At a pole any result that is not finite will do, and SciPy loses digits beside one.
        assert not np.isfinite(function(-np.arange(20.0))).any()
        points = points[np.isfinite(points)]
        points = points[(points > 1e-300) | (np.abs(points - np.rint(points)) > 1e-3)]
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](points)
    tolerance = {"gammaln": (1e-14, 2e-14), "psi": (1e-12, 1e-12), "sigmoid": (1e-14, 1e-322)}
    np.testing.assert_allclose(function(points), expected, *tolerance.get(name, (1e-15, 1e-322)))


def test_vectorized_powers_and_log1mexp_match_the_c_library():
    special_values = np.array([0, 0.5, 1, 2, 3, 1e-5, 40, np.nan])
    values = np.r_[special_values, -special_values[1:], RNG.normal(0, 5, 50)]
    bases, exponents = (v.ravel() for v in np.meshgrid(np.r_[values, np.inf], values))
    x, y = pt.vectors("x", "y")
    function = pytensor.function([x, y], [x**y, pt.log1mexp(y)], mode=VECTORIZED)
    with np.errstate(all="ignore"):
        expected = bases**exponents, np.log(-np.expm1(exponents.astype(np.longdouble)))
    for pair in zip(function(bases, exponents), expected, strict=True):
        np.testing.assert_allclose(*pair, 2e-13, 1e-17 * (pair[1].dtype != float))


@pytest.mark.parametrize("shape", [(40, 3), (2, 1, 30), (3, 2)])
def test_arrays_of_any_shape_and_layout_keep_their_values(shape):
    x, row = pt.tensor(dtype="float64", shape=shape), RNG.random(shape[-1])
    y = pt.log(pt.exp(x) + x.sum() ** 2) * pt.sigmoid(x * row) + pt.gammaln(x.T + 9).T
    outputs, point = [y, y.sum(), y.sum(0), pytensor.grad(y.sum(), x)], RNG.normal(size=shape)
    with pytensor.config.change_flags(on_opt_error="raise"):
        actual = pytensor.function([x], outputs, mode=VECTORIZED)(point)
    expected = pytensor.function([x], outputs, mode="FAST_COMPILE")(point)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-11)
