"""One test for every move: a step from exact draws leaves them exact.

A new move needs one line in `MOVES`. Exact draws come from rejection sampling. The scenarios are:

- plain: a fixed, definite A and b
- rows: two independent rows, each like that with its own b
- weighted: an indefinite A, times a function of one hyperparameter
- nonquadratic: that, with a term that is not quadratic
- definite: a definite A, and a b, that both depend on one hyperparameter
- nonquadratic-rows: two independent rows, with a fixed indefinite A and such a term
- factors: quadratic in x and in a second variable, but not in both at once
- simplex: a Dirichlet prior with concentrations on both sides of 1, times a Gaussian
"""

import pkgutil
from dataclasses import replace
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse

from pymc_nnbm.compiler.backend.codegen import Compiler
from pymc_nnbm.compiler.backend.lowering import lower_partition
from pymc_nnbm.compiler.frontend import block_selection
from pymc_nnbm.compiler.frontend import partition as partitioning
from pymc_nnbm.density.buffers import Ladder
from pymc_nnbm.density.support import Inequalities
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.mcmc.state import refresh_cache
from pymc_nnbm.kernels.runtime.jit import kernel, to_runtime_int
from pymc_nnbm.modes.mixture import fit_mode_mixture
from pymc_nnbm.modes.search import search_modes
from pymc_nnbm.sampling import moves
from pymc_nnbm.sampling.adaptation.mass_matrix import fit_nuts
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.alternation import Alternation
from pymc_nnbm.sampling.moves.billiard import Billiard
from pymc_nnbm.sampling.moves.cluster_flip import ClusterFlip
from pymc_nnbm.sampling.moves.coordinate_slice import CoordinateSlice
from pymc_nnbm.sampling.moves.exact_hmc import ExactHMC
from pymc_nnbm.sampling.moves.hyperparameter_slice import HyperparameterSlice
from pymc_nnbm.sampling.moves.independence_metropolis import IndependenceMetropolis
from pymc_nnbm.sampling.moves.nuts import NUTS, MassMatrix
from pymc_nnbm.sampling.moves.ordered_sweep import OrderedSweep
from pymc_nnbm.sampling.moves.pair_slice import PairSlice
from pymc_nnbm.sampling.moves.simplex_block import SimplexBlock
from pymc_nnbm.sampling.moves.split_hmc import SplitHMC
from pymc_nnbm.sampling.moves.surrogate_sweep import BlockColoring, SurrogateSweep
from pymc_nnbm.sampling.moves.sweep import Sweep
from pymc_nnbm.sampling.moves.tempering import Tempering
from pymc_nnbm.sampling.moves.trajectories import Gaussian
from pymc_nnbm.sampling.moves.whitened_slice import WhitenedSlice

INDEFINITE = np.array([[2.0, 4, -1], [4, 3, 1], [-1, 1, -1]])
DEFINITE = np.array([[2.0, -1, 0.5], [-1, 2, 0], [0.5, 0, 1]])
B = np.array([2.0, 2.5, -2])
COUNT = 8000
INEQUALITIES = Inequalities(
    sparse.csr_array([[1.0, 1, 1], [1, -2, 0], [0, 1, -1]]),
    np.array([[0.5, -np.inf, -1.2]]),
    np.array([[3.2, 1.0, np.inf]]),
    np.full((1, 3), 0.5),
)


def _compute_log_density(kind, x, t, math):
    """Three coordinates in [0, 2] and one more, t, written for NumPy and PyTensor alike."""
    A = DEFINITE if kind in ("plain", "definite") else INDEFINITE
    form = sum(A[i, j] * x[i] * x[j] for i in range(3) for j in range(3)) / 2
    total = sum(B[i] * x[i] for i in range(3))
    if kind == "plain":
        return total - form
    if kind == "factors":
        return total - form - (x[0] * t - 1) ** 2
    total = total - (1.5 / (1 + math.exp(-t)) + 0.3) * form - t**2
    if kind == "definite":
        total = (total - t**2 - (x[0] - math.tanh(t) * (x[1] + 1)) ** 2) / 2
    if kind == "nonquadratic":
        total = total - math.log1p((x[0] - x[1] + t) ** 2) - 2 * abs(x[2] - 1)
    return total


def _build_two_row_scenario(has_nonquadratic):
    def compute_log_density(x, shift, math):
        total = _compute_log_density("nonquadratic" if has_nonquadratic else "plain", x, 0.0, math)
        return total + shift * (x[0] - x[2])

    shifts, rng, accepted = np.array([0.0, -1.5]), np.random.default_rng(0), []
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 2, shape=(2, 3))
        pm.Potential("p", compute_log_density([x[:, i] for i in range(3)], shifts, pt))
        point = model.initial_point()
        density, _ = lower_partition(
            *partitioning.partition_variables(model, None, point), point, {}, Compiler()
        )
    for shift in shifts:
        position = rng.uniform(0, 2, (4_000_000, 3))
        value = compute_log_density(position.T, shift, np)
        accepted.append(
            position[value > value.max() - rng.exponential(size=len(position))][: 8 * COUNT]
        )
    assert density.rows == 2
    return density, np.hstack(accepted)


def _build_simplex_scenario():
    concentration, rng = [0.2, 0.6, 1, 3], np.random.default_rng(0)
    with pm.Model() as model:
        x = pm.Dirichlet("x", concentration)
        pm.Potential("p", 3 * _compute_log_density("plain", x, None, pt))
        point = model.initial_point()
        density, _ = lower_partition(
            *partitioning.partition_variables(model, None, point), point, {}, Compiler()
        )
    position = rng.dirichlet(concentration, 4_000_000)
    value = 3 * _compute_log_density("plain", position.T, None, np)
    return density, position[value > value.max() - rng.exponential(size=len(position))]


@cache
def build_scenario(kind):
    """Return the density of scenario `kind`, and exact draws of its position."""
    if kind.startswith("constrained-"):
        density, draws = build_scenario(kind.removeprefix("constrained-"))
        support = replace(density.support, inequalities=INEQUALITIES)
        return density.replace_support(support), draws[support.contains_point(draws[:, :3])]
    if kind == "simplex":
        return _build_simplex_scenario()
    if kind.endswith("rows"):
        return _build_two_row_scenario(kind != "rows")
    with pm.Model() as model, pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_selection, "_MIN_FACTOR_SIZE", 1)
        x, t = pm.Uniform("x", 0, 2, shape=3), None
        if kind != "plain":
            t = pm.Uniform("t", 0, 2) if kind == "factors" else pm.Flat("t")
        pm.Potential("p", _compute_log_density(kind, x, t, pt))
        point = model.initial_point()
        density, _ = lower_partition(
            *partitioning.partition_variables(model, None, point), point, {}, Compiler()
        )
    rng, width = np.random.default_rng(0), 3 + (kind != "plain")
    low, high = (0, 2) if kind == "factors" else (-3.5, 3.5)
    position = rng.uniform([0, 0, 0, low], [2, 2, 2, high], (4_000_000, 4))
    value = _compute_log_density(kind, position.T, position[:, 3], np)
    accepted = position[value > value.max() - rng.exponential(size=len(position)), :width]
    assert len(accepted) > 4 * COUNT
    return density, accepted


def _fit_gaussian(density, draws, sites):
    rows = draws.reshape(len(draws), density.rows, -1).swapaxes(0, 1)
    A = np.linalg.inv([np.cov(row.T) for row in rows])
    target = Target.from_arrays(A, np.vecdot(A, rows.mean(1)[:, None]), -np.inf, np.inf)
    return Gaussian.from_target(
        replace(target, support=density.get_group_support(target.n)), sites, sites / 2
    )


def _create_independence_metropolis(density, draws, rng):
    maxima = search_modes(density, draws[0], rng)
    return IndependenceMetropolis(fit_mode_mixture(density, draws[0], maxima, rng).components, 6)


def _create_surrogate_sweep(density, size):
    m = len(density.nonquadratic.c)
    return SurrogateSweep(
        BlockColoring.from_density(density, size), np.full(m, 0.3), np.full(m, 0.5), 2, -np.ones(m)
    )


def _create_nuts(density, draws, rng):
    return fit_nuts(density, draws[:200], 0.6)


def _create_untransformed_nuts(density, draws, rng):
    """Only the lower bound of x[0] and the upper bound of x[1] are transformed away."""
    dimension = draws.shape[1]
    mass_matrix = MassMatrix(np.full(dimension, 0.5), np.eye(1, dimension), np.ones(1))
    return NUTS(mass_matrix, np.eye(2, density.size, dtype=bool), 0.3)


def _create_tempering(density, draws, rng):
    ladder = Ladder(np.array([0, 0.4, 1]), np.ones((1, 4)), np.full((1, 4), 0.5))
    schedule = MoveSchedule.from_moves(
        CoordinateSlice(np.ones((1, 3))),
        _create_surrogate_sweep(density, 3),
        HyperparameterSlice(np.ones(1)),
        HyperparameterSlice(np.ones(1), interweaves=True),
        None
        if density.support.inequalities
        else ClusterFlip.from_target(density.build_conditional(draws[0]), rng),
    )
    return Tempering(ladder, schedule, draws[:3])


# name: (the scenarios, a function that creates the move from the density, draws and a generator)
MOVES = {
    "sweep": ("plain rows weighted", lambda *_: Sweep(3)),
    "ordered_sweep": ("plain rows weighted", lambda *_: OrderedSweep(5)),
    "exact_hmc": (
        "rows plain",
        lambda d, *_: ExactHMC(Gaussian.from_target(d.quadratic, 1.0, 0.5)),
    ),
    "billiard": ("plain rows weighted", lambda *_: Billiard.from_precision(DEFINITE[None])),
    "split_hmc": (
        "nonquadratic-rows weighted nonquadratic",
        lambda d, draws, _: SplitHMC(_fit_gaussian(d, draws, 0.5), 3),
    ),
    "nuts": ("plain nonquadratic-rows weighted nonquadratic", _create_nuts),
    "nuts with split steps": ("weighted", lambda d, draws, _: fit_nuts(d, draws[:200], 3.0)),
    "nuts inside bounds": ("weighted", _create_untransformed_nuts),
    "coordinate_slice": (
        "nonquadratic-rows nonquadratic",
        lambda d, *_: CoordinateSlice(np.full((d.rows, 3), 3.0)),
    ),
    "coordinate_slice in logs": ("nonquadratic", lambda *_: CoordinateSlice(np.ones((1, 3)), True)),
    "hyperparameter_slice": (
        "weighted nonquadratic",
        lambda *_: HyperparameterSlice(np.full(1, 3.0)),
    ),
    "hyperparameter_slice overrelaxed": (
        "weighted nonquadratic",
        lambda *_: HyperparameterSlice(np.full(1, 3.0), False, np.zeros(1)),
    ),
    "hyperparameter_slice interweaved": (
        "weighted nonquadratic",
        lambda *_: HyperparameterSlice(np.full(1, 3.0), True),
    ),
    "surrogate_sweep": (
        "nonquadratic-rows nonquadratic",
        lambda d, *_: _create_surrogate_sweep(d, 3),
    ),
    "surrogate_sweep in blocks": ("nonquadratic", lambda d, *_: _create_surrogate_sweep(d, 1)),
    "cluster_flip": (
        "plain rows nonquadratic-rows weighted nonquadratic",
        lambda d, draws, r: ClusterFlip.from_target(d.build_conditional(draws[0]), r),
    ),
    "independence_metropolis": (
        "plain rows nonquadratic-rows weighted nonquadratic",
        _create_independence_metropolis,
    ),
    "whitened_slice": ("definite", lambda *_: WhitenedSlice(np.full(1, 3.0))),
    "pair_slice": ("simplex", lambda *_: PairSlice()),
    "simplex_block": ("simplex", lambda *_: SimplexBlock()),
    "tempering": ("nonquadratic", _create_tempering),
    "alternation": ("factors", lambda *_: Alternation(0, MoveSchedule.from_moves(Sweep(1)))),
}


def compute_max_error(kind, create_move, density=None):
    """Return the largest z-score of the means and products of exact draws after five steps."""
    (scenario_density, exact), rng = build_scenario(kind), np.random.default_rng(1)
    density = density or scenario_density
    chain = Chain(
        density, MoveSchedule.from_moves(create_move(density, exact, rng), rounds=5), exact[0], rng
    )
    moved = np.empty_like(exact[:COUNT])
    for k in range(COUNT):
        chain.position = exact[k]
        moved[k] = chain.sample_trace(1).points[0]
    assert np.mean((moved != exact[:COUNT]).any(1)) > 0.3
    center = exact.mean(0)
    actual, expected = (
        np.c_[
            position - center,
            ((position - center)[:, :, None] * (position - center)[:, None]).reshape(
                len(position), -1
            ),
        ]
        for position in (moved, exact[COUNT:])
    )
    return (np.abs(actual.mean(0) - expected.mean(0)) / expected.std(0)).max() * (
        1 / COUNT + 1 / len(expected)
    ) ** -0.5


CASES = [(name, kind) for name, (kinds, _) in MOVES.items() for kind in kinds.split()]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_step_from_exact_draws_leaves_them_exact(name, kind):
    assert compute_max_error(kind, MOVES[name][1]) < 4.5


@kernel
def _refresh_caches(state):
    refresh_cache(state, to_runtime_int(0))


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_step_keeps_the_caches_valid_or_marks_them_stale(name, kind):
    (density, exact), rng = build_scenario(kind), np.random.default_rng(1)
    chain = Chain(
        density, MoveSchedule.from_moves(MOVES[name][1](density, exact, rng)), exact[0], rng
    )
    state = chain.state
    for _ in range(30):
        chain.sample_trace(1)
        _refresh_caches(state)
        cached = np.r_[state.field[0], state.weights[0]]
        chain.position = chain.position
        _refresh_caches(state)
        np.testing.assert_allclose(cached, np.r_[state.field[0], state.weights[0]], atol=1e-9)


BOX_ONLY = "ordered_sweep", "billiard", "cluster_flip", "alternation", "pair_slice", "simplex_block"


@pytest.mark.parametrize("name", [name for name in MOVES if name not in BOX_ONLY])
def test_a_step_leaves_draws_exact_under_inequalities(name):
    kinds, create_move = MOVES[name]
    assert compute_max_error(f"constrained-{kinds.split()[-1]}", create_move) < 4.5


def test_every_move_is_listed():
    files = {module.name for module in pkgutil.iter_modules(moves.__path__)} - {"trajectories"}
    assert files == {name.split()[0] for name in MOVES}


def test_a_biased_move_fails():
    density = build_scenario("plain")[0]
    biased = density.from_target(density.quadratic.replace_parameters(DEFINITE, B + 0.2))
    assert compute_max_error("plain", MOVES["sweep"][1], biased) > 4.5
