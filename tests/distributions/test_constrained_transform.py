"""The transform of a constrained `RectifiedGaussian`, and PyMC's tools that rely on it."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from harness import compute_bulk_ess
from scipy import optimize, stats
from scipy.optimize import LinearConstraint

from pymc_nnbm import RectifiedGaussian, ReflectiveSlice
from pymc_nnbm.density.constraints.bijections import RadialMap, SoftmaxMap

ORDERING = LinearConstraint(np.diff(np.eye(3), axis=0), 0)
SIMPLEX = LinearConstraint(np.ones(3), 1, 1)
POLYTOPE = LinearConstraint([[1, 1, 1], [1, -1, 0], [-1, 2, 1]], ub=[1.5, 0.3, 1])
OBSERVED, NOISE = np.array([0.6, 0.1, 0.4]), 0.25
QUIET = {"progressbar": False, "random_seed": 0}
SAMPLING = QUIET | {"chains": 1, "compute_convergence_checks": False}
CONSTRAINTS = {"ordering": ORDERING, "simplex": SIMPLEX, "polytope": POLYTOPE}
each_region = pytest.mark.parametrize("name", CONSTRAINTS)


def build_model(name, **kwargs):
    with pm.Model() as model:
        x = RectifiedGaussian("x", np.eye(3), constraints=CONSTRAINTS[name], **kwargs)
        pm.Normal("y", x, NOISE, observed=OBSERVED)
    return model


def is_feasible(name, x, tolerance=1e-12):
    rows, values = CONSTRAINTS[name], x @ CONSTRAINTS[name].A.T
    satisfied = (values >= rows.lb - tolerance) & (values <= rows.ub + tolerance)
    return satisfied.all(-1) & (x >= 0).all(-1)


def draw_reference(name):
    """Return independent posterior draws, by rejection from the untruncated posterior."""
    precision = 1 + NOISE**-2
    x = np.random.default_rng(0).normal(
        OBSERVED / NOISE**2 / precision, precision**-0.5, (10**6, 3)
    )
    if name == "simplex":
        x += (1 - x.sum(1, keepdims=True)) / 3
    return x[is_feasible(name, x)]


def assert_matches_reference(name, draws, ess=None, tolerance=1e-12):
    reference, ess = draw_reference(name), compute_bulk_ess(draws).min() if ess is None else ess
    assert is_feasible(name, draws, tolerance).all() and ess > 200
    low, high = np.quantile(reference, [0.05, 0.95], axis=0)
    actual, expected = (
        np.concatenate([x, (x - reference.mean(0)) ** 2, x < low, x > high], -1)
        for x in (draws.reshape(-1, 3), reference)
    )
    assert (np.abs(actual.mean(0) - expected.mean(0)) < 4.5 * expected.std(0) / ess**0.5).all()


REGIONS = {
    "ordering": ({"constraints": ORDERING, "lower": None}, SoftmaxMap),
    "bounded ordering": ({"constraints": ORDERING, "lower": -1, "upper": 2}, SoftmaxMap),
    "simplex": ({"constraints": SIMPLEX}, SoftmaxMap),
    "pinned": ({"lower": [-3, 1, -np.inf], "upper": [-1, 1, 2]}, SoftmaxMap),
    "product": ({"constraints": LinearConstraint([2, 1, 0], ub=1), "upper": 3}, SoftmaxMap),
    "truncated simplex": ({"constraints": SIMPLEX, "upper": 0.6}, RadialMap),
    "polytope": ({"constraints": POLYTOPE}, RadialMap),
    "far bounds": ({"constraints": ORDERING, "lower": -1e20, "upper": 1e20}, RadialMap),
}


@pytest.mark.parametrize("name", REGIONS)
def test_transform_is_a_bijection_with_the_right_jacobian(name):
    arguments, map_type = REGIONS[name]
    with pm.Model() as model:
        variable = RectifiedGaussian("x", np.eye(3), **arguments)
    transform, z = model.rvs_to_transforms[variable], pt.matrix()
    assert isinstance(transform.region.bijection, map_type)
    x = transform.backward(z)
    evaluate = pytensor.function([z], [x, transform.forward(x), transform.log_jac_det(z)])
    dimension = 2 if "simplex" in name or name == "pinned" else 3
    assert model.initial_point()["x_constrained__"].shape == (dimension,)
    points = np.random.default_rng(0).normal(0, 2, (20, dimension))
    _, recovered, log_jacobian = evaluate(points)
    np.testing.assert_allclose(recovered, points, atol=1e-8)
    steps = 1e-6 * np.eye(dimension)
    J = np.stack([evaluate(points + h)[0] - evaluate(points - h)[0] for h in steps], 1) / 2e-6
    # The delta function divides the surface measure by the norm of the equality's coefficients.
    expected = np.linalg.slogdet(J @ J.mT)[1] / 2 - np.log(3) / 2 * ("simplex" in name)
    np.testing.assert_allclose(log_jacobian, expected, atol=1e-5)


def test_values_near_a_bound_keep_their_precision():
    model = build_model("simplex")
    transform = model.rvs_to_transforms[model["x"]]
    x = np.array([0.5, 0.5, 0.5])
    x[np.abs(transform.region.M).argmax(1)[0]] = 1e-200
    np.testing.assert_allclose(transform.backward(transform.forward(x)).eval(), x, rtol=1e-12)


def test_find_map_pools_adjacent_violators():
    with pm.Model():
        x = RectifiedGaussian("x", 0.01 * np.eye(3), constraints=ORDERING)
        pm.Normal("y", x, 0.1, observed=[2, 1, 5])
        np.testing.assert_allclose(pm.find_MAP(progressbar=False)["x"], [1.5, 1.5, 5], atol=2e-3)


@each_region
def test_find_map(name):
    expected = optimize.minimize(
        lambda x: x @ x + np.sum((x - OBSERVED) ** 2) / NOISE**2,
        np.full(3, 1 / 3),
        bounds=[(0, None)] * 3,
        constraints=CONSTRAINTS[name],
        tol=1e-12,
    )
    actual = pm.find_MAP(model=build_model(name), progressbar=False)["x"]
    np.testing.assert_allclose(actual, expected.x, atol=0.01 * NOISE)


@each_region
@pytest.mark.parametrize("kwargs", [{}, {"default_transform": None}])
def test_default_sampling_uses_the_step(name, kwargs):
    model = cloudpickle.loads(cloudpickle.dumps(build_model(name, **kwargs)))
    idata = pm.sample(1500, tune=100, model=model, **SAMPLING)
    assert "reflections" in idata.sample_stats
    assert_matches_reference(name, idata.posterior["x"].values)


@each_region
def test_float32(name):
    with pytensor.config.change_flags(floatX="float32"), build_model(name):
        draws = pm.sample(1500, tune=100, **SAMPLING).posterior["x"].values
    assert draws.dtype == "float32"
    assert_matches_reference(name, draws, tolerance=1e-6)


@each_region
def test_an_initial_value_may_be_a_vertex_but_not_infeasible(name):
    with build_model(name, initval=np.array([0.0, 0, 1])) as model:
        assert np.isfinite(model.compile_logp()(model.initial_point()))
        ReflectiveSlice()
    with (
        build_model(name, initval=np.array([2.0, 1, 0])),
        pytest.raises(ValueError, match="outside the support"),
    ):
        ReflectiveSlice()


@pytest.mark.slow
@each_region
def test_nuts(name):
    with build_model(name):
        idata = pm.sample(2000, tune=500, step=pm.NUTS(target_accept=0.9), **SAMPLING)
    assert_matches_reference(name, idata.posterior["x"].values)


@pytest.mark.slow
@each_region
def test_nutpie(name):
    pytest.importorskip("nutpie")
    idata = pm.sample(4000, model=build_model(name), nuts_sampler="nutpie", **SAMPLING)
    assert "reflections" not in idata.sample_stats
    assert_matches_reference(name, idata.posterior["x"].values)


@pytest.mark.slow
@each_region
def test_smc(name):
    idata = pm.sample_smc(1000, model=build_model(name), cores=1, **SAMPLING)
    draws = idata.posterior["x"].values
    distinct_count = len(np.unique(draws[0], axis=0))
    assert distinct_count > 800
    assert_matches_reference(name, draws, ess=distinct_count / 2)


@pytest.mark.slow
@each_region
def test_advi(name):
    with build_model(name):
        approximation = pm.fit(5000, obj_optimizer=pm.adam(learning_rate=0.005), **QUIET)
        draws = approximation.sample(2000, random_seed=0).posterior["x"].values[0]
    reference = draw_reference(name)
    assert is_feasible(name, draws).all()
    # A mean-field approximation is biased, so these limits are in posterior standard deviations.
    assert (np.abs(draws.mean(0) - reference.mean(0)) < 0.3 * reference.std(0)).all()
    np.testing.assert_allclose(draws.std(0), reference.std(0), rtol=0.35)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs"), [("simplex", {}), ("polytope", {"default_transform": None})]
)
def test_a_constrained_variable_can_scale_another(name, kwargs):
    with build_model(name, **kwargs) as model:
        scale = 0.5 + model["x"][0]
        RectifiedGaussian("child", cov=scale**2 * np.eye(4))
        posterior = pm.sample(4000, tune=200, step=ReflectiveSlice(), **SAMPLING).posterior
    # The child has no data, so it leaves the posterior of x as it is.
    x, child = posterior["x"].values, posterior["child"].values
    assert_matches_reference(name, x)
    standardized = child / (0.5 + x[..., :1])
    stderr = stats.halfnorm.std() / np.sqrt(compute_bulk_ess(standardized))
    assert (np.abs(standardized.mean((0, 1)) - stats.halfnorm.mean()) < 4.5 * stderr).all()
