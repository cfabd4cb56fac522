"""The functions under linear constraints, against closed forms, quadrature and rejection."""

import math

import numpy as np
import pytest
from constrained_problems import PROBLEMS, REFERENCES
from harness import compute_bulk_ess
from scipy import integrate, optimize, sparse, stats
from scipy.optimize import LinearConstraint
from scipy.spatial import ConvexHull, HalfspaceIntersection

import pymc_nnbm as nnbm

EYE = np.eye(3)


def make_ordering(n):
    return LinearConstraint(np.diff(np.eye(n), axis=0), 0)


def make_sum_constraint(n, value=1.0):
    return LinearConstraint(np.ones(n), value, value)


def draw_samples(*args, count=4000, **kwargs):
    idata = nnbm.sample(*args, draws=count, chains=1, random_seed=0, progressbar=False, **kwargs)
    return idata.posterior["x"].values


def assert_mean(x, mean, sd, error=0.0):
    """Compare draws `x` (chain, draw, k) with `mean` and `sd`, in standard errors."""
    ess = compute_bulk_ess(x)
    assert ess.min() > 500
    assert (np.abs(x.mean((0, 1)) - mean) < 4.5 * np.hypot(sd / np.sqrt(ess), error)).all()
    np.testing.assert_allclose(x.std((0, 1)), sd, rtol=8 / np.sqrt(ess.min()))


def assert_close(result, expected):
    assert np.all(result.converged)
    assert np.all(np.abs(result.value - expected) <= 4.5 * result.stderr + 1e-9)


@pytest.mark.parametrize("name", PROBLEMS)
def test_reference_problems(name):
    A, b, F, g, _ = PROBLEMS[name]()
    x = draw_samples(A, b, lower=None, constraints=LinearConstraint(F, g), count=2500)
    assert (x @ F.T - g).min() > -1e-11
    assert_mean(x[..., list(REFERENCES[name])], *np.transpose(list(REFERENCES[name].values())))


@pytest.mark.parametrize("n", [6, pytest.param(1000, marks=pytest.mark.slow)])
def test_ordered_uniforms_are_order_statistics(n):
    x = draw_samples(np.zeros((n, n)), upper=1, constraints=make_ordering(n), count=2000)
    assert np.diff(x).min() > -1e-13 and x.min() >= 0 and x.max() <= 1
    k = np.array([0, n // 2, n - 1])
    assert_mean(x[..., k], stats.beta.mean(k + 1, n - k), stats.beta.std(k + 1, n - k))


@pytest.mark.parametrize("n", [3, 12, 50])
def test_log_z_of_orderings(n):
    arguments = {"cov": np.eye(n), "constraints": make_ordering(n), "random_seed": 0}
    for lower, upper in (-np.inf, np.inf), (0, np.inf), (-0.5, 1):
        expected = n * math.log(stats.norm.cdf(upper) - stats.norm.cdf(lower)) - math.lgamma(n + 1)
        assert_close(
            nnbm.log_probability(lower=lower, upper=upper, tol=0.02, **arguments), expected
        )


@pytest.mark.parametrize("n", [2, 5, 50])
def test_log_z_of_simplices(n):
    A, arguments = np.zeros((n, n)), {"constraints": make_sum_constraint(n), "random_seed": 0}
    assert nnbm.log_normalizer(A, **arguments).value == pytest.approx(-math.lgamma(n), abs=1e-9)
    # A divided difference of exp, at equally spaced points.
    expected = (n - 1) * math.log(math.expm1(0.7) / 0.7) - math.lgamma(n)
    assert_close(nnbm.log_normalizer(A, 0.7 * np.arange(n), **arguments), expected)


def generate_polygon(seed):
    rng = np.random.default_rng(seed)
    angle = (np.arange(6) + rng.random(6)) * np.pi / 3
    F, inside, factor = (
        np.c_[np.cos(angle), np.sin(angle)],
        rng.normal(size=2),
        rng.normal(size=(2, 2)),
    )
    factor[: seed % 3] = 0
    return (
        factor.T @ factor,
        3 * rng.normal(size=2),
        F,
        F @ inside - rng.uniform(0.2, 1.5, 6),
        inside,
    )


def integrate_over_polygon(function, F, g, inside):
    corners = HalfspaceIntersection(np.c_[-F, g], inside).intersections
    corners, (t, weight) = (
        corners[ConvexHull(corners).vertices],
        np.polynomial.legendre.leggauss(40),
    )
    s, t, weight = (t[:, None] + 1) / 2, (t + 1) / 2, np.outer(weight, weight) / 4
    result = 0
    for vertex, previous_vertex in zip(
        corners - inside, np.roll(corners - inside, 1, 0), strict=True
    ):
        x = inside + s[..., None] * (vertex + t[:, None] * (previous_vertex - vertex))
        result += np.tensordot(weight * s, function(x)) * abs(
            np.linalg.det([vertex, previous_vertex])
        )
    return result


@pytest.mark.parametrize("seed", range(6))
def test_polygons_match_quadrature(seed):
    A, b, F, g, inside = generate_polygon(seed)
    arguments = {"lower": None, "constraints": LinearConstraint(F, g), "random_seed": seed}

    def compute_integrand(x):
        return np.exp(x @ b - np.vecdot(x @ A, x) / 2)[..., None] * np.insert(x, 0, 1, -1)

    mass, *first = integrate_over_polygon(compute_integrand, F, g, inside)
    assert_close(nnbm.log_normalizer(A, b, **arguments), math.log(mass))
    moments = nnbm.moments(A, b, **arguments)
    assert moments.converged
    assert (np.abs(moments.mean - np.array(first) / mass) < 4.5 * moments.mean_stderr).all()
    energy = lambda x: x @ A @ x / 2 - b @ x  # noqa: E731
    best = optimize.minimize(energy, inside, constraints=arguments["constraints"], tol=1e-13)
    mode = nnbm.find_modes(A, b, **arguments)
    np.testing.assert_allclose(mode.x, [best.x], atol=1e-5)
    assert mode.energy[0] == pytest.approx(energy(mode.x[0]))


def test_an_equality_gives_the_density_of_its_left_side():
    mu, cov, f = np.array([1, -2, 0.5]), np.eye(3) + 0.5, np.array([2, -1, 3])
    arguments = {"mu": mu, "cov": cov, "lower": None, "constraints": LinearConstraint(f, 4, 4)}
    assert_close(
        nnbm.log_probability(**arguments), stats.norm.logpdf(4, f @ mu, (f @ cov @ f) ** 0.5)
    )
    gain, moments = cov @ f / (f @ cov @ f), nnbm.moments(**arguments)
    np.testing.assert_allclose(moments.mean, mu + gain * (4 - f @ mu), atol=1e-6)
    np.testing.assert_allclose(moments.covariance, cov - np.outer(gain, f @ cov), atol=1e-6)


def test_equal_bounds_pin_a_coordinate():
    arguments = {"tau": np.eye(6), "lower": [0, 2, 0, 0, 0, 0], "upper": [np.inf, 2, *[np.inf] * 4]}
    assert (draw_samples(**arguments)[..., 1] == 2).all()
    assert_close(nnbm.log_probability(**arguments), stats.norm.logpdf(2) - 5 * math.log(2))
    np.testing.assert_allclose(nnbm.moments(**arguments).mean[:2], [(2 / np.pi) ** 0.5, 2])


ONES = np.ones(4)
SAME_SIMPLEX = {
    "two inequalities": [LinearConstraint(ONES, 1), LinearConstraint(-3 * ONES, -3)],
    "repeated": [
        make_sum_constraint(4),
        make_sum_constraint(4),
        LinearConstraint(np.eye(4)[[0, 0, 1]] * 2, 0, 9),
    ],
    "redundant": [
        make_sum_constraint(4),
        LinearConstraint([[1, 1, 0, 0], [1, 2, 3, 4], [0, 0, 0, 0]], -1, 5),
    ],
    "sparse": LinearConstraint(sparse.csr_array(ONES[None].astype(int)), 1, 1),
}


@pytest.mark.parametrize("name", SAME_SIMPLEX)
def test_equivalent_constraints_give_the_same_result(name):
    arguments = {"A": np.zeros((4, 4)), "constraints": SAME_SIMPLEX[name]}
    assert_close(nnbm.log_normalizer(**arguments, random_seed=0), -math.log(6))
    assert_mean(draw_samples(**arguments), 0.25, stats.beta.std(1, 3))


def test_a_cycle_of_inequalities_is_a_set_of_equalities():
    x = draw_samples(EYE, constraints=LinearConstraint(EYE - np.roll(EYE, 1, 1), 0))
    assert np.ptp(x, axis=-1).max() < 1e-14
    assert_mean(x, stats.halfnorm.mean(0, 3**-0.5), stats.halfnorm.std(0, 3**-0.5))


@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e-9), (0, [1e-6, 1, 1e7, 1e-2])])
def test_shifts_and_units_do_not_matter(shift, scale):
    scale, mu = scale * ONES, np.array([0.5, 0.4, -0.3, 0.1])
    x = np.random.default_rng(0).dirichlet(ONES, 400_000)
    weight = stats.norm.pdf(x, mu, 0.3).prod(1)
    mean = np.average(x, 0, weight)
    sd = np.average((x - mean) ** 2, 0, weight) ** 0.5
    sum_constraint = LinearConstraint(1 / scale, 1 + 4 * shift, 1 + 4 * shift)
    arguments = {"mu": shift + mu * scale, "cov": np.diag(0.3 * scale) ** 2, "lower": shift}
    assert_mean(
        (draw_samples(**arguments, constraints=sum_constraint) - shift) / scale, mean, sd, 5e-4
    )
    result = nnbm.log_probability(**arguments, constraints=sum_constraint, random_seed=0)
    assert_close(result, math.log(weight.mean() / 6))


def test_an_indefinite_matrix_works_under_an_ordering():
    # The density is symmetric, so the ordered region holds half of it.
    A, b = [[1, 2], [2, 1]], [1, 1]
    assert_close(
        nnbm.log_normalizer(A, b, constraints=make_ordering(2)),
        nnbm.log_normalizer(A, b).value - math.log(2),
    )
    # The saddle between the two modes lies on the constraint's boundary.
    for seed in range(10):
        modes = nnbm.find_modes(A, b, constraints=make_ordering(2), random_seed=seed)
        np.testing.assert_allclose(modes.x, [[0, 1]])


def test_rows_of_a_batch_share_the_constraints():
    b = np.array([[0.0, 0], [0, 3]])
    x = draw_samples(np.zeros((2, 2)), b, constraints=make_sum_constraint(2))
    first = integrate.quad(lambda t: t * np.exp(3 * t), 0, 1)[0] / (math.expm1(3) / 3)
    np.testing.assert_allclose(x[..., 1].mean((0, 1)), [0.5, first], atol=0.02)
    result = nnbm.log_normalizer(np.zeros((2, 2)), b, constraints=make_sum_constraint(2))
    assert_close(result, [0, math.log(math.expm1(3) / 3)])


@pytest.mark.parametrize(("lower", "upper"), [(0, 1e20), (1e-14, 1), (0, [1, 1, 1, 1e-7])])
def test_bounds_of_very_different_sizes(lower, upper):
    x = draw_samples(
        np.zeros((4, 4)), lower=lower, upper=upper, constraints=make_sum_constraint(4)
    )[..., :3]
    others = 3 - np.ndim(upper)
    assert_mean(x, stats.beta.mean(1, others), stats.beta.std(1, others))


def test_an_initial_value_may_be_a_vertex():
    x = draw_samples(np.zeros((3, 3)), constraints=make_sum_constraint(3), initvals=[0, 0, 1])
    assert_mean(x, 1 / 3, stats.beta.std(1, 2))


WEDGE = LinearConstraint([[1, -1, 0], [-1, 2, 0], [1, 1, -1], [1, 0, 1]], [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"constraints": make_sum_constraint(3, -1)},
            "empty.*row 0 of constraints.*x.2.*lower=None",
        ),
        (
            {"constraints": [make_sum_constraint(3), make_sum_constraint(3, 2)]},
            r"empty.*constraints.0.*constraints.1",
        ),
        ({"constraints": LinearConstraint(EYE - np.roll(EYE, 1, 1), 1)}, "row 0.*row 1.*row 2"),
        ({"constraints": LinearConstraint(EYE, 1, 1)}, "only one point"),
        ({"constraints": make_sum_constraint(4)}, "4 columns"),
        ({"constraints": LinearConstraint([1, np.nan, 0], 0)}, "NaN"),
        ({"constraints": (EYE, 0)}, "must be a scipy.optimize.LinearConstraint"),
        ({"constraints": make_sum_constraint(3), "lower": [[0], [0.1]]}, "share one region"),
        ({"constraints": make_sum_constraint(3), "initvals": [1, 1, 1]}, "breaks row 0"),
        ({"constraints": make_sum_constraint(3), "moves": "billiard"}, "needs a box"),
        ({"constraints": make_sum_constraint(3), "A": -EYE}, "indefinite"),
        (
            {"constraints": make_ordering(3), "A": 0 * EYE, "b": [-1, -1, 1]},
            r"direction \(0, [\d.]+, 1\)",
        ),
        ({"constraints": WEDGE, "A": np.diag([0, 0, 1])}, r"direction \(1, [\d.]+, 0\)"),
    ],
)
def test_invalid_constraints_raise_descriptive_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        draw_samples(**{"A": EYE} | arguments)
