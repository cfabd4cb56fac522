"""Sampling, mode search and the mean field for a density given by arrays, without a PyMC model."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pymc_nnbm.approximations.mean_field import MeanField, solve_mean_field
from pymc_nnbm.approximations.reduction import Quadratic, find_constrained_mode
from pymc_nnbm.containers.results import open_progress_bar, to_inference_data
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.support import Support
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.optimization import choose_start_count, draw_random_starts, find_local_maxima
from pymc_nnbm.sampling.adaptation import freezing, pipeline
from pymc_nnbm.sampling.run import SamplingResult, run_chains
from pymc_nnbm.validation import inputs
from pymc_nnbm.validation.inputs import Seed

MAX_VALUES = 10**9


class Modes(NamedTuple):
    """Local maxima `x` of shape (..., k, n) and their `energy` (..., k), lowest energy first."""

    x: Array
    energy: Array


def sample(
    A: Any = None,
    b: ArrayLike | None = None,
    *,
    mu: ArrayLike | None = None,
    cov: Any = None,
    tau: Any = None,
    chol: Any = None,
    draws: int = 1000,
    tune: int = 100,
    chains: int = 4,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    constraints: Any = None,
    moves: str = "auto",
    initvals: ArrayLike | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Any:
    """Sample exp(-x'Ax/2 + b'x) in a box or under linear constraints (Eq. 2).

    Parameters
    ----------
    A : array_like or scipy.sparse matrix of shape (..., n, n)
        Symmetric, of any sign that leaves the integral finite.
    b : array_like of shape (..., n), default 0
    mu, cov, tau, chol : array_like
        Instead of A and b: the untruncated normal, given as for `pm.MvNormal`.
    draws, chains : int
    tune : int
        The number of initial draws that each chain discards. A prior pilot run selects the moves.
    lower, upper : float or array_like of shape (..., n)
        Leading axes of these and of the parameters broadcast, and give a batch of problems.
        Equal bounds fix a coordinate. Labeled arguments are aligned, and x gets their labels.
    constraints : scipy.optimize.LinearConstraint or a list of them, optional
        Applied with the bounds, to every problem of a batch. Equal limits define an equality.
    moves : {"auto", "billiard", "overrelaxed"}
        "auto" aims at nearly independent draws. The others are the paper's reflective slice
        sampler and its Gibbs baseline, each alone, and do not cross high energy barriers.
    initvals : array_like of shape (..., n) or (chains, ..., n), optional
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    xarray.DataTree or arviz.InferenceData
        As from `pm.sample`, with `posterior["x"]` (chains, draws, ..., n) and `sample_stats`.

    Examples
    --------
    >>> idata = sample([[2, -1], [-1, 2]], [1, -1], random_seed=0, progressbar=False)
    >>> idata.posterior["x"].shape
    (4, 1000, 2)
    """
    start_time = time.perf_counter()
    draws, tune = inputs.validate_count("draws", draws, 1), inputs.validate_count("tune", tune, 0)
    chains = inputs.validate_count("chains", chains, 1)
    pipeline.check_moves(moves)
    with limit_blas_threads():
        arguments = inputs.parse_arguments(
            A=A,
            b=b,
            lower=lower,
            upper=upper,
            mu=mu,
            cov=cov,
            tau=tau,
            chol=chol,
            constraints=constraints,
            initvals=initvals,
        )
        rows, n = math.prod(arguments.batch), arguments.vector.shape[1]
        if chains * draws * rows * n > MAX_VALUES:
            raise ValueError(
                f"{chains} chains of {draws} draws of shape {(*arguments.batch, n)} would hold "
                f"more than {MAX_VALUES:.0e} values. Request fewer draws or chains."
            )
        starts = None if initvals is None else _parse_initvals(arguments, chains)
        rng, runs = np.random.default_rng(random_seed), []
        total = rows * chains * (draws + tune)
        with open_progress_bar("Sampling", total, progressbar) as advance:
            for row, problem in enumerate(_iterate_problems(arguments)):
                start = None if starts is None else problem.to_reduced(starts[:, row])
                rngs = rng.spawn(chains + 1)
                run = run_chains(problem.target, moves, draws, tune, rngs, start, advance)
                run.stats["slice_energy"] -= problem.log_density_offset
                runs.append(run._replace(draws=problem.to_original(run.draws)))
                if arguments.batch and runs[-1].draws.shape[:2] != (chains, draws):
                    raise KeyboardInterrupt  # The remaining rows have no draws to return.
    if not all(run.mixes for run in runs):
        freezing.warn_of_poor_mixing()
    run = runs[0] if not arguments.batch else _stack_runs(runs, arguments.batch)
    elapsed = time.perf_counter() - start_time
    attrs = {"sampling_time": elapsed, "tuning_steps": tune, "equality_count": n - problem.target.n}
    return to_inference_data(run, arguments.labels, **attrs)


class _Problem(NamedTuple):
    """One row in its sampling coordinates, the maps from and to x, and its log density offset."""

    target: Target
    to_reduced: Callable[[Array], Array]
    to_original: Callable[[Array], Array]
    log_density_offset: float


def _shift_points(support: Support, origin: Array, points: Array) -> Array:
    """Return `points` + `origin`, projected onto `support` to remove rounding error."""
    return support.project_point(points + origin) if origin.any() else points


def _iterate_problems(arguments: inputs.Arguments) -> Iterator[_Problem]:
    """Yield each row of the batch, centered or reduced to the region of its constraints."""
    if arguments.region is None:
        target, origins, offsets = arguments.build_centered_target()
        for row, row_target in enumerate(target.iterate_rows()):
            origin, box = (
                origins[row % len(origins)],
                arguments.support.select_rows(slice(row, row + 1)),
            )
            coordinate_maps = partial(np.add, -origin), partial(_shift_points, box, origin)
            yield _Problem(row_target, *coordinate_maps, offsets[row % len(offsets)])
        return
    batch_quadratic = Quadratic(*arguments.build_quadratic())
    for row in range(math.prod(arguments.batch)):
        quadratic = batch_quadratic.take_row(row)
        reduced = quadratic.reduce_to_region(arguments.region)
        log_density_offset = (reduced.log_density_offset + quadratic.peak_log_density)[0]
        yield _Problem(reduced.target, reduced.to_reduced, reduced.to_original, log_density_offset)


def _parse_initvals(arguments: inputs.Arguments, chains: int) -> Array:
    """Validate `arguments.initvals` and broadcast it to (chains, rows, n)."""
    starts = inputs.validate_array("initvals", arguments.initvals)
    n = arguments.vector.shape[1]
    shape = (*arguments.batch, n)
    if starts.shape not in ((n,), shape, (chains, *shape)):
        raise ValueError(f"initvals has shape {starts.shape}, not {shape} or {(chains, *shape)}.")
    starts = np.broadcast_to(starts, (chains, *shape)).reshape(chains, -1, n)
    inputs.check_start("x", starts, arguments.support.lower, arguments.support.upper)
    if (
        arguments.region is not None
        and (violated := arguments.region.find_violations(starts).any((0, 1))).any()
    ):
        raise ValueError(
            f"initvals breaks {arguments.region.rows.names[violated][0]}. "
            "Change or remove initvals."
        )
    return starts


def _stack_runs(runs: list[SamplingResult], batch: tuple[int, ...]) -> SamplingResult:
    """Merge one run per row into a single run with arrays (chains, draws, *batch, ...)."""

    def stack_rows(arrays: list[Array]) -> Array:
        return np.stack(arrays, 2).reshape(*arrays[0].shape[:2], *batch, *arrays[0].shape[2:])

    stats = {name: stack_rows([run.stats[name] for run in runs]) for name in runs[0].stats}
    return runs[0]._replace(draws=stack_rows([run.draws for run in runs]), stats=stats)


def find_modes(
    A: Any = None,
    b: ArrayLike | None = None,
    *,
    mu: ArrayLike | None = None,
    cov: Any = None,
    tau: Any = None,
    chol: Any = None,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    constraints: Any = None,
    starts: int | None = None,
    random_seed: Seed = 0,
) -> Modes:
    """Find local maxima of the density by minimizing the energy from many starting points.

    Parameters
    ----------
    A, b, mu, cov, tau, chol, lower, upper, constraints, random_seed
        As for `sample`.
    starts : int, optional
        The number of starting points. A larger number lowers the risk of missing a mode.

    Returns
    -------
    Modes
        The points `x` and their `energy`, x'Ax/2 - b'x. In a batch, a problem with fewer modes
        than the others is padded with NaN points of infinite energy.

    Examples
    --------
    >>> find_modes([[1, 2], [2, 1]], [1, 0.9]).x
    array([[1. , 0. ],
           [0. , 0.9]])
    """
    arguments = inputs.parse_arguments(
        A=A,
        b=b,
        lower=lower,
        upper=upper,
        mu=mu,
        cov=cov,
        tau=tau,
        chol=chol,
        constraints=constraints,
    )
    rng = np.random.default_rng(random_seed)
    starts = None if starts is None else inputs.validate_count("starts", starts, 1)
    results = [_search_modes(problem, starts, rng) for problem in _iterate_problems(arguments)]
    max_mode_count, n = max(modes.x.shape for modes in results)
    x, energy = (
        np.full((max_mode_count, len(results), n), np.nan),
        np.full((max_mode_count, len(results)), np.inf),
    )
    for row, modes in enumerate(results):
        x[: len(modes.x), row], energy[: len(modes.x), row] = modes
    return Modes(
        arguments.restore_batch_shape(x.swapaxes(0, 1)), arguments.restore_batch_shape(energy.T)
    )


def _search_modes(problem: _Problem, starts: int | None, rng: Rng) -> Modes:
    """Return the modes of `problem` in the coordinates of x, from `starts` starting points."""
    target = problem.target
    if target.support.inequalities is not None:
        x = find_constrained_mode(target)
        return Modes(problem.to_original(x), target.compute_energy(x) - problem.log_density_offset)
    count = 1 if is_definite(target.A) else starts or 2 * choose_start_count(target)
    x, energy = find_local_maxima(target, draw_random_starts(target, count, rng), count, exact=True)
    return Modes(problem.to_original(x[0]), energy[0] - problem.log_density_offset)


def mean_field(
    A: Any = None,
    b: ArrayLike | None = None,
    gamma: float = 1,
    *,
    mu: ArrayLike | None = None,
    cov: Any = None,
    tau: Any = None,
    chol: Any = None,
) -> MeanField:
    """Approximate the density on x >= 0 by a product of gamma densities (Eq. 10 to 13).

    Parameters
    ----------
    A, b, mu, cov, tau, chol
        As for `sample`.
    gamma : float
        Each factor is proportional to x**gamma exp(-x / scale). Must exceed -1.

    Returns
    -------
    MeanField
        With `mean`, `covariance` and `log_z_bound`.

    Examples
    --------
    >>> mean_field([[0.0]], [-2.0], gamma=0).mean
    array([0.5])
    """
    if not inputs.validate_array("gamma", gamma) > -1:
        raise ValueError(f"gamma must be greater than -1, not {gamma!r}.")
    arguments = inputs.parse_arguments(
        A=A, b=b, lower=0.0, mu=mu, cov=cov, tau=tau, chol=chol, dense=True
    )
    results = [solve_mean_field(row, gamma) for row in arguments.build_target().iterate_rows()]
    return MeanField(*map(arguments.restore_batch_shape, zip(*results, strict=True)))
