"""`sample`, `find_modes` and `mean_field`, against quadrature and the reference problems."""

import _thread
import signal
import threading

import numpy as np
import pandas as pd
import problems
import pytest
from oracles import (
    P_MEAN,
    UNEQUAL_MODES,
    P,
    assert_matches,
    assert_mean,
    compute_ess,
    compute_rhat,
    integrate_on_grid,
    make_quadratic,
)
from scipy import sparse, special, stats
from scipy.optimize import LinearConstraint

import pymc_nnbm as nnbm
from pymc_nnbm.density.target import Target
from pymc_nnbm.sampling import run
from pymc_nnbm.sampling.forward import IndependentSampler

INF = np.inf
FREE_COV = np.array([[484.0, 1122], [1122, 10404]])
# name: (A, b, lower, upper, a finite box that holds the mass)
TARGETS = {
    "definite": (*P, 0, INF, ([0, 0], [7, 7])),
    "competitive": (*problems.competitive(), 0, INF, ([0, 0], [4, 4])),
    "concave_box": ([[-4, 2], [2, -1]], [-2, 0.5], 0, 1, ([0, 0], [1, 1])),
    "far_tail": (P[0], [-40, -1e6], 0, INF, ([0, 0], [1, 4e-5])),
    "zero_diagonal": ([[0, 1], [1, 0]], [-1, -1], 0, INF, ([0, 0], [30, 30])),
    "semidefinite": ([[1, -1], [-1, 1]], [-1, -1], 0, INF, ([0, 0], [20, 20])),
    "narrow": (np.linalg.inv([[1, 0.999], [0.999, 1]]), [0, 0], 0, INF, ([0, 0], [6, 6])),
    "mixed_bounds": (P[0], [1, 2], [-INF, -INF], [INF, 0.5], ([-6, -7], [6, 0.5])),
}


def draw_samples(A, b, **kwargs):
    return (
        nnbm.sample(A, b, **{"random_seed": 0, "progressbar": False, **kwargs})
        .posterior["x"]
        .values
    )


@pytest.mark.parametrize("moves", ["auto", "billiard", "overrelaxed"])
@pytest.mark.parametrize("name", TARGETS)
def test_draws_match_quadrature(name, moves):
    A, b, lower, upper, box = TARGETS[name]
    x = draw_samples(A, b, lower=lower, upper=upper, moves=moves, draws=2000)
    assert ((x >= lower) & (x <= upper)).all()
    assert_matches(x, integrate_on_grid(make_quadratic(A, b), *box, 80), min_ess=1000)


@pytest.mark.parametrize("name", TARGETS)
def test_forward_draws_match_quadrature_and_are_independent(name):
    A, b, lower, upper, box = TARGETS[name]
    forward, rng = (
        IndependentSampler(Target.from_arrays(A, b, lower, upper)),
        np.random.default_rng(0),
    )
    reference = integrate_on_grid(make_quadratic(A, b), *box, 80)
    assert_matches(forward.draw_independent(4000, rng).swapaxes(0, 1), reference, min_ess=3000)
    one_by_one = np.concatenate([forward.draw_independent(1, rng) for _ in range(1000)], axis=1)
    assert_matches(one_by_one, reference, min_ess=700)


@pytest.mark.parametrize("name", [k for k, v in problems.REFERENCES.items() if v.mean])
def test_reference_means(name):
    reference = problems.REFERENCES[name]
    x = draw_samples(*reference.build())
    assert_mean(x.mean(2), reference.mean, atol=0.001)
    assert compute_ess(x[..., :100]).min() > 1000


@pytest.mark.parametrize("beta", [50, 2000])
def test_modes_have_their_weights_at_any_separation(beta):
    tilt = 1.5 / beta
    x = draw_samples(*problems.competitive(10, beta, tilt), initvals=np.eye(10)[0])
    assert compute_rhat(x).max() < 1.01
    if beta == 50:
        assert_mean(x, problems.compute_competitive_means(10, beta, tilt), min_ess=1000)
    else:
        peak_location = 1 + tilt * np.linspace(0, 1, 10)
        gradients = 2 * peak_location[:, None] - peak_location
        laplace = special.softmax(
            beta * peak_location**2 / 2
            - np.log(gradients / peak_location[:, None]).sum(1)
            - 9 * np.log(peak_location)
        )
        assert_mean(x.argmax(2)[..., None] == np.arange(10), laplace, min_ess=1000, atol=0.001)


def test_chains_leave_the_minor_mode():
    x = draw_samples(*UNEQUAL_MODES, initvals=[0.01, 0.98])
    assert_mean(x[..., 0] > x[..., 1], 0.714, min_ess=1000, atol=0.001)


@pytest.mark.parametrize(
    ("mu", "cov", "bounds", "mean"),
    [
        ([0.2, 0.6], np.diag([0.2, 0.3]), {}, [0.440001, 0.738903]),
        ([0.2, 0.6], np.diag([0.2, 0.3]), {"upper": 1}, [0.397247, 0.524783]),
        ([0, 10], FREE_COV, {"lower": [-INF, 0]}, [8.101903, 85.126733]),
    ],
)
def test_bounded_normals(mu, cov, bounds, mean):
    A = np.linalg.inv(cov)
    assert_mean(draw_samples(A, A @ mu, **bounds), mean)


@pytest.mark.parametrize("jitter", [1e-4, 1e-9])
def test_a_smooth_process_matches_rejection_sampling(jitter):
    t, rng = np.linspace(0, 4, 60), np.random.default_rng(0)
    cholesky_factor = np.linalg.cholesky(np.exp(-((t[:, None] - t) ** 2) / 2) + jitter * np.eye(60))
    whiten, mean = np.linalg.inv(cholesky_factor), 0.5 + 0.1 * rng.normal(size=60)
    exact = mean + rng.normal(size=(400_000, 60)) @ cholesky_factor.T
    exact = exact[(exact > 0).all(1)]
    x = draw_samples(whiten.T @ whiten, whiten.T @ (whiten @ mean))
    for statistic in lambda x: x, lambda x: ((x - mean) @ whiten.T) ** 2:
        assert_mean(statistic(x), statistic(exact).mean(0), min_ess=1000, atol=0.01)


def test_far_tails_keep_their_spread():
    assert_mean(draw_samples([[1]], [-40]), 0.02496885)
    x = draw_samples([[1]], [-1e6])
    assert_mean(np.concatenate([x, (x - 1e-6) ** 2], -1), [1e-6, 1e-12])


@pytest.mark.parametrize("name", ["deconv200", "competitive2"])
def test_a_sparse_matrix_is_never_made_dense(name, monkeypatch):
    A, b = problems.REFERENCES[name].build()
    A = sparse.coo_matrix(A * (np.abs(A) > 1e-12))
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    assert_mean(draw_samples(A, b).mean(2), problems.REFERENCES[name].mean, atol=0.001)


def test_a_seed_fixes_the_draws_for_any_form_of_input():
    x = draw_samples(*P, draws=50)
    assert not np.array_equal(x[0], x[1])
    frame = pd.DataFrame(P[0], columns=["[u]", "$v$"])
    for A in P[0].astype(int).tolist(), P[0].astype("float32"), np.asfortranarray(P[0]), frame:
        assert np.array_equal(draw_samples(A, P[1].astype(int).tolist(), draws=50), x)
    assert np.array_equal(draw_samples(frame, pd.Series(P[1], frame.columns)[::-1], draws=50), x)
    assert list(nnbm.sample(frame, P[1], draws=5).posterior["x_dim_0"]) == ["[u]", "$v$"]


def test_column_scales_do_not_matter():
    scale = np.array([1e-6, 1e6])
    assert_mean(
        draw_samples(P[0] / np.outer(scale, scale), P[1] / scale) / scale, P_MEAN, min_ess=2000
    )


@pytest.mark.parametrize("name", ["compound100", "deconv200", "wishart100", "ring25"])
def test_stats_hold_the_energy_whichever_moves_run(name):
    A, b = problems.REFERENCES[name].build()
    idata = nnbm.sample(A, b, draws=100, progressbar=False, random_seed=0)
    x = idata.posterior["x"].values
    np.testing.assert_allclose(
        idata.sample_stats["slice_energy"], -make_quadratic(A, b)(x), rtol=1e-9
    )


def test_stats_hold_the_energy_and_the_reflections():
    idata = nnbm.sample(*P, moves="billiard", draws=100, progressbar=False, random_seed=0)
    np.testing.assert_allclose(
        idata.sample_stats["slice_energy"], -make_quadratic(*P)(idata.posterior["x"].values)
    )
    assert idata.sample_stats["reflections"].sum() > 100


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"b": [1, 2, 3]}, "must be"),
        ({"b": [1, np.nan]}, r"b\[1\] is NaN"),
        ({"b": ["a", "b"]}, "real numbers"),
        ({"A": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"A": sparse.csr_array([[1, 0.5], [0, 1]])}, "not symmetric"),
        ({"A": [[1, -2], [-2, 1]]}, r"direction \(1, 1\)"),
        ({"A": sparse.csr_array([[1, -2], [-2, 1]])}, r"direction \(1, 1\)"),
        ({"A": [[1, -1], [-1, 1]], "b": [0, 0]}, r"direction \(1, 1\)"),
        ({"A": [[1, 2], [2, 1]], "lower": [0, -INF]}, "cannot be normalized"),
        ({"A": [[0, -1], [-1, -1]], "b": [-0.5, 0], "upper": [INF, 1]}, r"direction \(1, 0\)"),
        ({"A": np.broadcast_to(1.0, (5001, 5001))}, "limit of 5000"),
        ({"lower": 2, "upper": 1}, "crossed"),
        ({"initvals": [-1, 1]}, "outside the support"),
        ({"moves": "nuts"}, "moves must be"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 10**9}, "fewer draws"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(kwargs, message):
    with pytest.raises(ValueError, match=message):
        nnbm.sample(**{"A": P[0], "b": P[1], **kwargs})


def test_a_recession_direction_in_a_large_matrix_is_found():
    A = problems.ring(60)[0] + 3
    submatrix_index = np.ix_([3, 25, 41], [3, 25, 41])
    A[submatrix_index] = np.where(np.eye(3), 50, -25.5)
    with pytest.raises(ValueError, match=r"x\[3\].*x\[25\].*x\[41\]"):
        nnbm.sample(A, np.ones(60))


def test_a_large_smoothness_prior_needs_a_decreasing_linear_term():
    step = sparse.diags_array([-1.0, 1], offsets=[0, 1], shape=(63, 64))
    A = sparse.kronsum(step.T @ step, step.T @ step)
    with pytest.raises(ValueError, match="b does not pull x back"):
        nnbm.sample(A, np.zeros(64**2))


def _build_ill_conditioned_matrix(n, min_eigenvalue, seed):
    """Return a matrix and its eigenvector for `min_eigenvalue`, on a face of the orthant."""
    rng = np.random.default_rng(seed)
    direction = rng.exponential(size=n) * (np.arange(n) % 3 > 0)
    axes = np.linalg.qr(np.column_stack([direction, rng.normal(size=(n, n - 1))]))[0]
    A = (axes * np.append(min_eigenvalue, np.geomspace(abs(min_eigenvalue), 1, n - 1))) @ axes.T
    return (A + A.T) / 2, direction


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("min_eigenvalue", "inhibition", "form"),
    [(1e-6, 0, sparse.csr_array), (1e-6, 0.02, np.array), (1e-10, 0, np.array)],
)
def test_a_recession_direction_of_an_ill_conditioned_matrix_is_found(
    min_eigenvalue, inhibition, form, seed
):
    A, direction = _build_ill_conditioned_matrix(40, -min_eigenvalue, seed)
    # Inhibition off that face adds negative eigenvalues, but no recession direction.
    inhibition = inhibition * ~np.outer(direction > 0, direction > 0)
    assert direction @ (A + inhibition) @ direction < 0
    with pytest.raises(ValueError, match="never decays"):
        nnbm.find_modes(form(A + inhibition), np.ones(40))
    normalizable = _build_ill_conditioned_matrix(40, min_eigenvalue, seed)[0] + inhibition
    assert not nnbm.find_modes(form(normalizable), -np.ones(40)).x.any()


def test_modes_of_the_ring_and_of_a_box():
    ring = nnbm.find_modes(*problems.ring())
    angles = np.sort(np.angle(ring.x @ np.exp(2j * np.pi * np.arange(25) / 25)))
    np.testing.assert_allclose(np.diff(angles), np.full(24, 2 * np.pi / 25))
    assert np.ptp(ring.energy) < 1e-8
    corners = nnbm.find_modes(-np.eye(2), [0, 0], lower=-1, upper=[2, 3])
    assert corners.x.tolist() == [[2, 3], [-1, 3], [2, -1], [-1, -1]]
    np.testing.assert_allclose(corners.energy, [-6.5, -5, -2.5, -1])


@pytest.mark.parametrize("gamma", [0, 1, 3])
def test_mean_field_solves_its_equation_and_bounds_log_z(gamma):
    for name in "ring25", "competitive2", "ar200":
        A, b = problems.REFERENCES[name].build()
        m, covariance, bound = nnbm.mean_field(A, b, gamma)
        np.testing.assert_allclose(np.diag(A) * m, (gamma + 1) * (b - A @ m + 1 / m), 1e-5)
        assert bound < problems.REFERENCES[name].log_z
        factors = stats.gamma(gamma + 1, scale=m / (gamma + 1))
        np.testing.assert_allclose(np.diag(covariance), factors.var())
        energy = -make_quadratic(A, b)(m) + np.diag(A) @ factors.var() / 2
        assert bound == pytest.approx(factors.entropy().sum() - energy)


def test_interrupt_returns_the_draws_so_far(monkeypatch, request):
    # A job that a shell starts in the background ignores the signal.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    original, calls = run.compute_trace_stats, []

    def interrupt_third_call(*args):
        calls.append(None)
        if len(calls) == 3:
            _thread.interrupt_main()
        return original(*args)

    monkeypatch.setattr(run, "compute_trace_stats", interrupt_third_call)
    x = draw_samples(*P, draws=10**7, chains=1)
    assert 4000 < x.shape[1] < 10**7
    assert_mean(x[:, :8000], P_MEAN)


def test_an_internal_run_propagates_an_interrupt(monkeypatch):
    def run_and_interrupt(task, count):
        task(0, threading.Event())
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "_run_in_threads", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.run_chains(
            Target.from_arrays(*P, 0, INF), "auto", 50, 0, np.random.default_rng(0).spawn(3)
        )


@pytest.mark.parametrize(
    ("mu", "constraints"),
    [
        ([1.0, 2], LinearConstraint([[1, 1]], 1, 1)),
        ([[1.0, 2], [3, 1]], LinearConstraint([[1, -1]], 0.5, INF)),
        ([1e4, 2e4], None),
        ([[1e4, 2e4], [1, 2]], None),
    ],
)
@pytest.mark.parametrize("matrix_name", ["A", "tau"])
def test_slice_energy_is_the_energy_of_x(mu, constraints, matrix_name):
    A, b = P[0], mu @ P[0]
    arguments = {"A": A, "b": b} if matrix_name == "A" else {"tau": A, "mu": mu}
    idata = nnbm.sample(
        **arguments, constraints=constraints, draws=5, random_seed=0, progressbar=False
    )
    x = idata.posterior["x"].values
    expected = np.vecdot(x, x @ A / 2 - b)
    np.testing.assert_allclose(idata.sample_stats["slice_energy"], expected, 1e-12, 1e-12)
