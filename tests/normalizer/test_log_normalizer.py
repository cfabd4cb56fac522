import numpy as np
import problems
import pytest
from oracles import P_LOG_Z, UNEQUAL_MODES, P, integrate_on_grid, make_quadratic
from scipy import linalg

import pymc_nnbm as nnbm
from pymc_nnbm.normalizer import tilted

DIAGONAL = np.diag([5, 1 / 0.3])
FREE = np.linalg.inv([[484.0, 1122], [1122, 10404]])


@pytest.mark.parametrize(
    ("A", "b", "bounds", "log_z"),
    [
        (*P, {}, P_LOG_Z),
        (DIAGONAL, [1, 2], {}, 0.58767841),
        (DIAGONAL, [1, 2], {"upper": 1}, 0.21746276),
        (FREE, FREE @ [0, 10], {"lower": [-np.inf, 0]}, 8.79851107),
        ([[1, 2], [2, 1]], [1, 1], {}, 1.01605903),
        ([[1]], [-40], {}, -3.68950348),
        ([[1]], [-1e6], {}, -13.81551056),
        (*UNEQUAL_MODES, {}, 20.43792686),
        ([[0, 1], [1, 0]], [-1, -1], {}, -0.51693196),
        ([[1, -1], [-1, 1]], [-1, -1], {}, -0.42208311),
    ],
)
def test_small_cases(A, b, bounds, log_z):
    assert nnbm.log_normalizer(A, b, **bounds).value == pytest.approx(log_z, abs=2e-8)


@pytest.mark.parametrize("name", problems.REFERENCES)
def test_references(name):
    reference = problems.REFERENCES[name]
    A, b = reference.build()
    result = nnbm.log_normalizer(A, b, random_seed=0)
    assert result.converged and result.stderr <= 0.01
    assert result.value == pytest.approx(reference.log_z, abs=0.03 if len(b) <= 200 else 0.3)


@pytest.mark.parametrize(
    "name", ["compound100", pytest.param("competitive10", marks=pytest.mark.slow)]
)
def test_standard_errors_are_calibrated(name):
    reference = problems.REFERENCES[name]
    results = [
        nnbm.log_normalizer(*reference.build(), tol=0.02, random_seed=seed) for seed in range(80)
    ]
    scores = np.array([(r.value - reference.log_z) / r.stderr for r in results])
    assert np.mean(np.abs(scores) < 2) >= 0.88
    assert 0.7 < scores.std() < 1.3


@pytest.mark.parametrize("seed", range(4))
def test_boxes_of_any_curvature_match_a_grid(seed):
    """Two independent blocks of three: exact alone, and tempered together."""
    rng = np.random.default_rng(seed)
    A, b = rng.normal(scale=3, size=(3, 3)), rng.normal(scale=3, size=3)
    A += A.T
    expected = integrate_on_grid(make_quadratic(A, b), [-1] * 3, [1] * 3, 6).log_z
    assert nnbm.log_normalizer(A, b, lower=-1, upper=1).value == pytest.approx(expected, abs=1e-7)
    joint = nnbm.log_normalizer(linalg.block_diag(A, A), [*b, *b], lower=-1, upper=1, random_seed=0)
    assert abs(joint.value - 2 * expected) < 4 * joint.stderr


def test_far_tails_and_flat_directions_in_many_dimensions():
    tail = nnbm.log_normalizer(problems.compound(10)[0], np.full(10, -1e6), random_seed=0)
    assert tail.value == pytest.approx(-10 * np.log(1e6), abs=1e-6)
    flat = nnbm.log_normalizer(np.kron(np.eye(3), [[1, -1], [-1, 1]]), -1, random_seed=0)
    assert abs(flat.value + 3 * 0.42208311) < 4 * flat.stderr


def test_an_unreachable_tolerance_is_reported(monkeypatch):
    monkeypatch.setattr(tilted, "COST_LIMIT", 1e7)
    with pytest.warns(RuntimeWarning, match="cost limit"):
        result = nnbm.log_normalizer(*problems.wishart(20), tol=1e-9)
    assert not result.converged and result.stderr > 1e-9
