"""The units of a constraint's rows and columns, and bounds that are far away, change no result."""

import math
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytest
from harness import compute_bulk_ess
from scipy import linalg, stats
from scipy.optimize import LinearConstraint

import pymc_nnbm as nnbm
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.copositivity import NotNormalizableError


def draw_samples(**arguments):
    idata = nnbm.sample(**arguments, draws=3000, chains=1, random_seed=0, progressbar=False)
    return idata.posterior["x"].values


def assert_same_distribution(draws, reference):
    """Compare the means, variances and tails of `draws` (1, count, n) with independent ones."""
    mean, sd = reference.mean(0), reference.std(0)
    low, high = np.quantile(reference, [0.05, 0.95], axis=0)

    def compute_statistics(x):
        z = (x - mean) / sd
        return np.concatenate([z, z**2, x < low, x > high], -1)

    actual, expected = compute_statistics(draws), compute_statistics(reference)
    ess = compute_bulk_ess(actual)
    assert ess.min() > 300
    stderr = expected.std(0) * np.sqrt(1 / ess + 1 / len(expected))
    assert (np.abs(actual.mean((0, 1)) - expected.mean(0)) < 4.5 * stderr).all()


def assert_same_integrals(arguments, reference, log_z, log_z_stderr=0.0):
    result = nnbm.log_normalizer(**arguments, tol=0.02, random_seed=0)
    assert result.converged
    assert abs(result.value - log_z) < 4.5 * math.hypot(result.stderr, log_z_stderr) + 1e-9
    moments = nnbm.moments(**arguments, tol=0.03, random_seed=0)
    assert moments.converged
    squares = (reference - reference.mean(0)) ** 2
    for actual, stderr, terms in (
        (moments.mean, moments.mean_stderr, reference),
        (moments.covariance.diagonal(), moments.covariance_stderr.diagonal(), squares),
    ):
        stderr = np.hypot(stderr, stats.sem(terms))
        assert (np.abs(actual - terms.mean(0)) < 4.5 * stderr).all()


def draw_simplex(edges, is_equality=False):
    """Return uniform draws from the simplex with these `edges` along the axes."""
    rng = np.random.default_rng(len(edges))
    return edges * rng.dirichlet(np.ones(len(edges) + 1 - is_equality), 50_000)[:, : len(edges)]


def build_flat_case(name):
    """Return the arguments, independent draws and log volume of a region."""
    simplex, size = draw_simplex([1, 1, 1], is_equality=True), 1e-12
    if name == "small block":
        rows = LinearConstraint([[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]], [1, -np.inf], [1, size])
        return {"constraints": rows}, np.c_[simplex, draw_simplex([size] * 2)], size**2 / 4
    if name == "small coupled part":
        rows = LinearConstraint([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]], [1, -np.inf], [1, 1e-20])
        reference = np.c_[simplex, draw_simplex([1e-20] * 2)]
        return {"constraints": rows, "upper": 1}, reference, 1e-40 / 4
    if name == "small interval":
        rows = LinearConstraint([[1, 1, 1, 0], [0, 0, 0, 1]], [1, -np.inf], [1, 1e-9])
        return {"constraints": rows}, np.c_[simplex, draw_simplex([1e-9])], 1e-9 / 2
    if name == "tiny coefficient":
        rows = LinearConstraint([[1, 1, 1], [0, -1e-24, 1]], [1, -np.inf], [1, 0])
        # A triangle with the vertices (1, 0, 0), (0, 1, 0) and (0, 1, 1e-24).
        reference = simplex @ [[1, 0, 0], [0, 1, 0], [0, 1, 1e-24]]
        return {"constraints": rows}, reference, 1e-24 / 2
    if name == "unequal columns":
        rows = LinearConstraint([1e-8, 1e8], ub=1)
        return {"constraints": rows}, draw_simplex([1e8, 1e-8]), 1 / 2
    arguments = {"constraints": LinearConstraint([1, 1, 1], ub=1), "upper": float(name)}
    return arguments, draw_simplex([1, 1, 1]), 1 / 6


@pytest.mark.parametrize(
    "name",
    [
        "small block",
        "small coupled part",
        "small interval",
        "tiny coefficient",
        "unequal columns",
        "1e8",
        "1e300",
    ],
)
def test_flat_regions_of_any_size(name):
    arguments, reference, volume = build_flat_case(name)
    n = reference.shape[1]
    arguments["A"] = np.zeros((n, n))
    assert_same_distribution(draw_samples(**arguments), reference)
    assert_same_integrals(arguments, reference, math.log(volume))
    variable = nnbm.RectifiedGaussian.dist(**arguments, shape=(2000, n))
    assert_same_distribution(pm.draw(variable, random_seed=0)[None], reference)
    # The last coordinate leaves the region, by an amount that is small only in other units.
    values = np.array([reference[0], reference[0] + 2 * reference.max(0) * np.eye(n)[-1]])
    logp = pm.logp(nnbm.RectifiedGaussian.dist(**arguments), values).eval()
    np.testing.assert_allclose(logp, [-math.log(volume), -np.inf], atol=0.05)
    # A normal that is centered inside the region has its mode there.
    normal = {"A": None, "mu": reference[0], "cov": np.diag(reference.var(0))}
    np.testing.assert_allclose(nnbm.find_modes(**arguments | normal).x, reference[:1], rtol=1e-6)


class Problem(NamedTuple):
    """lower <= C x <= upper, x >= 0, in which the first `equality_count` rows are equalities."""

    A: np.ndarray
    b: np.ndarray
    C: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    equality_count: int
    center: np.ndarray


def generate_problem(rng):
    """Return a bounded region with sparse rows, and an A of any rank."""
    n, equality_count = rng.integers(3, 6), rng.integers(2)
    C = rng.normal(size=(n + 1, n)) * (rng.random((n + 1, n)) < 0.6)
    C[0], C[-1] = rng.normal(size=n), rng.uniform(0.5, 1, n)
    center, factor = rng.uniform(0.2, 0.6, n), rng.normal(size=(rng.integers(n + 1), n))
    margins = rng.uniform(0.2, 1, (2, n + 1))
    margins[0, rng.random(n + 1) < 0.6], margins[:, :equality_count] = np.inf, 0
    limits = C @ center + [[-1], [1]] * margins
    return Problem(factor.T @ factor / 2, rng.normal(size=n), C, *limits, equality_count, center)


def rescale_problem(problem, rng):
    """Return the arguments for x * column_scales, those scales, and the change in log Z."""
    rows, columns = (10 ** rng.uniform(-12, 12, size) for size in problem.C.shape)
    C = rows[:, None] * problem.C / columns
    arguments = {
        "A": problem.A / np.outer(columns, columns),
        "b": problem.b / columns,
        "constraints": LinearConstraint(C, rows * problem.lower, rows * problem.upper),
    }
    return arguments, columns, np.log(columns).sum() - np.log(rows[: problem.equality_count]).sum()


def sample_by_rejection(problem, rng):
    """Return independent draws, log Z and its standard error."""
    k, count = problem.equality_count, 1_000_000
    E, null_space = problem.C[:k], linalg.null_space(problem.C[:k])
    z = rng.standard_t(4, (count, null_space.shape[1]))
    x = problem.center + 0.5 * z @ null_space.T
    values = x @ problem.C[k:].T
    inside = (x >= 0).all(1) & ((values >= problem.lower[k:]) & (values <= problem.upper[k:])).all(
        1
    )
    x, log_proposal = x[inside], stats.t.logpdf(0.5 * z[inside], 4, scale=0.5).sum(1)
    weights = np.exp(x @ problem.b - np.vecdot(x @ problem.A, x) / 2 - log_proposal)
    log_z = math.log(weights.sum() / count) - np.linalg.slogdet(E @ E.T)[1] / 2
    stderr = np.linalg.norm(weights) / weights.sum()
    return x[rng.random(len(x)) * weights.max() < weights], log_z, stderr


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 16))]
)
def test_rescaling_changes_only_the_jacobian(seed):
    rng = np.random.default_rng(seed)
    problem = generate_problem(rng)
    arguments, scales, log_jacobian = rescale_problem(problem, rng)
    reference, log_z, stderr = sample_by_rejection(problem, rng)
    assert_same_distribution(draw_samples(**arguments), reference * scales)
    assert_same_integrals(arguments, reference * scales, log_z + log_jacobian, stderr)
    constraints = LinearConstraint(problem.C, problem.lower, problem.upper)
    expected = nnbm.find_modes(problem.A, problem.b, constraints=constraints).x
    np.testing.assert_allclose(nnbm.find_modes(**arguments).x / scales, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_rescaling_preserves_implied_equalities_and_conflicts(seed):
    rng = np.random.default_rng(seed)
    problem = generate_problem(rng)
    n = len(problem.b)
    # Three inequalities that sum to 0 >= 0 imply two equalities.
    cycle = rng.normal(size=(2, n + 2))
    cycle = np.vstack([cycle, -cycle.sum(0)])
    C, limit = (
        np.vstack([np.pad(problem.C, [(0, 0), (0, 2)]), cycle]),
        cycle[:, :n] @ problem.center,
    )
    rows, columns = (10 ** rng.uniform(-12, 12, size) for size in C.shape)

    def build_region(offset):
        lower, upper = np.r_[problem.lower, limit + offset], np.r_[problem.upper, [np.inf] * 3]
        constraints = LinearConstraint(rows[:, None] * C / columns, rows * lower, rows * upper)
        return Region.from_constraints(
            constraints, np.r_[np.zeros(n), -columns[n:]], np.full(n + 2, np.inf)
        )

    assert build_region(0).dimension == n - problem.equality_count
    assert build_region(-1e-9).dimension == n + 2 - problem.equality_count
    with pytest.raises(ValueError, match="empty: no x"):
        build_region(1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_rescaling_preserves_normalizability(seed):
    rng, C = np.random.default_rng(seed), np.array([[1, -1, 0], [-1, 2, 0], [1, 1, -1], [1, 0, 1]])

    def find_mode(A, b):
        problem = Problem(A, np.array(b), C, np.array([0, 0, 0, 1]), np.full(4, np.inf), 0, None)
        arguments, scales, _ = rescale_problem(problem, rng)
        return nnbm.find_modes(**arguments).x[0] / scales

    np.testing.assert_allclose(find_mode(np.diag([0, 0, 1]), [-1, 0.5, 0]), 0.5, atol=1e-6)
    with pytest.raises(NotNormalizableError):
        find_mode(np.diag([0, 0, 1]), [-1, 1.5, 0])


@pytest.mark.parametrize("bound", [1e8, 1e100, 1e300])
def test_a_large_bound_behaves_like_no_bound(bound):
    rng, ordering = np.random.default_rng(0), LinearConstraint(np.diff(np.eye(4), axis=0), 0)
    normal = {"A": np.eye(4), "lower": -bound}, rng.normal(size=(50_000, 4)), (2 * np.pi) ** 2
    exponential = {"A": np.zeros((4, 4)), "b": -np.ones(4)}, rng.exponential(size=(50_000, 4)), 1
    for arguments, unordered, z in normal, exponential:
        arguments |= {"upper": bound, "constraints": ordering}
        assert_same_distribution(draw_samples(**arguments), np.sort(unordered))
        assert_same_integrals(arguments, np.sort(unordered), math.log(z / 24))


@pytest.mark.parametrize("width", [0.03, 0.1, 0.3])
def test_rows_whose_coefficients_span_many_decades(width):
    basis = np.exp(-((np.linspace(0, 1, 60)[:, None] - np.linspace(0, 1, 15)) ** 2) / 2 / width**2)
    region = Region.from_constraints(
        LinearConstraint(basis, 0, 1), np.full(15, -np.inf), np.full(15, np.inf)
    )
    assert region.dimension == 15
    assert (np.abs(basis @ region.point - 0.5) < 0.5).all()


def test_the_first_equalities_define_the_delta_function():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(4, 12)), rng.normal(size=(3, 12))
    E = np.vstack([first, second])
    C = np.vstack([first, rng.normal(size=(9, 4)) @ first, second, rng.normal(size=(20, 7)) @ E])
    constraints = LinearConstraint(C, C.sum(1), C.sum(1))
    result = nnbm.log_probability(cov=np.eye(12), lower=None, constraints=constraints)
    assert result.value == pytest.approx(stats.multivariate_normal.logpdf(E.sum(1), cov=E @ E.T))


def test_a_region_narrower_than_its_rounding_is_rejected():
    constraints = LinearConstraint([[1, 1, 0], [1, 1, 1]], ub=[2e12 + 0.5, 3e12])
    with pytest.raises(ValueError, match="numerically degenerate"):
        nnbm.log_normalizer(np.zeros((3, 3)), lower=[1e12, 1e12, 0], constraints=constraints)
