"""logp under a diagonal A, whose log Z is built from ordinary Ops."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import pymc_nnbm as nnbm

INF = np.inf
BOXES = [(0, INF), (-INF, 0), (-INF, INF), (0, 1), (-3, 40), (0, 1e-7), (0, 9e-4), (0, 2e-3)]


def integrate_reference(a, b, lower, upper):
    """Return the mode, its logp and the first two moments about it, by adaptive quadrature."""
    critical_points = [
        v for v in (lower, upper, b / a if a else lower) if lower <= v <= upper and abs(v) < INF
    ]
    peak = max(critical_points, key=lambda x: x * (b - a * x / 2))
    breakpoints = {lower, upper, *critical_points}
    for point, step in itertools.product(critical_points, [-200, -30, -5, -1, 1, 5, 30, 200]):
        breakpoints.add(point + step / (abs(a) ** 0.5 + abs(b - a * point) + 1e-9))
    breakpoints = sorted({np.clip(v, lower, upper) - peak for v in breakpoints} - {INF, -INF})

    def integrate_moment(k):
        def compute_integrand(t):
            return t**k * np.exp(t * (b - a * peak - a * t / 2))

        pairs = itertools.pairwise(breakpoints)
        return sum(
            integrate.quad(compute_integrand, *ends, epsabs=1e-40, full_output=1)[0]
            for ends in pairs
        )

    return (
        peak,
        -np.log(integrate_moment(0)),
        integrate_moment(1) / integrate_moment(0),
        integrate_moment(2) / integrate_moment(0),
    )


@pytest.mark.parametrize("backend", ["FAST_COMPILE", pytest.param("NUMBA", marks=pytest.mark.slow)])
@pytest.mark.parametrize("centered", [False, True])
def test_logp_and_its_gradient_match_quadrature(centered, backend):
    curvatures = [1e-4, 1, 50] if centered else [-50, -1, -1e-9, 0, 1e-4, 1, 50]
    gradients = [-1e9, -36, -35, -2, -0.3, 0, 0.4, 8, 1e4]
    cases = np.array(
        [
            (a, b, *box)
            for a, b, box in itertools.product(curvatures, gradients, BOXES)
            if a > 0 or all(abs(end) < INF or (a == 0 and np.sign(end) * b < 0) for end in box)
        ]
    )
    peak, expected, mean, square = np.array([integrate_reference(*case) for case in cases]).T
    a, b, lower, upper = cases.T
    symbols = d, v, low, high, x = [pt.matrix(shape=(None, 1)) for _ in range(5)]
    matrix = d[..., None] * np.eye(1)
    arguments = {"tau": matrix, "mu": v} if centered else {"A": matrix, "b": v}
    logp = pm.logp(nnbm.RectifiedGaussian.dist(**arguments, lower=low, upper=high), x)
    function = pytensor.function(symbols, [logp, *pt.grad(logp.sum(), symbols)], mode=backend)
    location = b / a if centered else b
    with np.errstate(all="ignore"):
        value, *gradients = function(*(u[:, None] for u in (a, location, lower, upper, peak)))
    assert np.isfinite(gradients).all()
    np.testing.assert_allclose(value, expected, atol=1e-8)
    spread = np.sqrt(square)
    b_gradient = gradients[1][:, 0] / (a if centered else 1)
    assert (np.abs(b_gradient + mean) < 1e-5 * spread + 1e-14 * np.abs(peak)).all()
    peak_offset = peak - location * centered
    error = np.abs(gradients[0][:, 0] - square / 2 - peak_offset * mean)
    assert (error < 1e-5 * spread * (spread + np.abs(peak_offset)) + 1e-14 * peak_offset**2).all()


@pytest.mark.parametrize(("a", "b"), [(-1, -5), (0, 0), (0, 1)])
def test_an_infinite_integral_gives_minus_infinity_or_is_rejected(a, b):
    d = pt.vector(shape=(2,))
    logp = pm.logp(nnbm.RectifiedGaussian.dist(pt.diag(d), b), [1, 1])
    assert logp.eval({d: np.array([1.0, a])}, mode="FAST_COMPILE") == -INF
    with pytest.raises(ValueError, match=r"direction \(0, 1\)"):
        nnbm.RectifiedGaussian.dist(np.diag([1, a]), b)


@pytest.mark.parametrize("bounds", [(0, np.inf), (1, np.inf), (0, 1), (-np.inf, np.inf)])
@pytest.mark.parametrize("matrix", ["A", "cov"])
def test_a_location_of_zero_has_a_gradient_in_the_scale(matrix, bounds):
    """The graph contains 0 / x, on which PyMC 5's rewrites can loop forever."""
    with pm.Model() as model:
        s, x = pm.Flat("s", initval=0.7), np.clip([0.3, 0.6], *bounds)
        arguments = {matrix: np.eye(2) * s ** (2 if matrix == "cov" else -2)}
        nnbm.RectifiedGaussian("x", **arguments, lower=bounds[0], upper=bounds[1], observed=x)
    logp = [stats.truncnorm(*np.divide(bounds, s), 0, s).logpdf(x).sum() for s in (0.6999, 0.7001)]
    assert model.compile_dlogp()({"s": 0.7}) == pytest.approx(np.diff(logp) / 2e-4, rel=1e-5)
