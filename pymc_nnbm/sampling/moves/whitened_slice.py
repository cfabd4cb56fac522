"""Slice sampling of each hyperparameter, while x keeps its standardized residual.

Given the hyperparameters, let A = L L'. The residual z = L'x - L^-1 b would be standard normal but
for the bounds. So an update at fixed z behaves as if x were integrated out, and follows a ridge of
any shape, such as that between a rate of decay and its amplitude. Each try factorizes A, which
suits a single row of few coordinates without a non-quadratic term.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.cholesky import (
    factorize_cholesky,
    solve_lower,
    solve_lower_transposed,
)
from pymc_nnbm.kernels.linalg.packed import (
    add_matrix_row,
    clear_array,
    copy_array,
    dot_matrix_row,
)
from pymc_nnbm.kernels.mcmc.log_density import evaluate_log_density
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    HYPERPARAMETERS_CHANGED,
    X_CHANGED,
    State,
    compute_weighted_field,
    evaluate_graph,
    get_bounds,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_bool
from pymc_nnbm.sampling.moves.coordinate_slice import MAX_TRIES


class _Settings(NamedTuple):
    widths: Array
    factor: Array  # L, in the lower triangle.
    whitened_mean: Array  # L^-1 b
    residual: Array
    trial: Array


class WhitenedSlice(NamedTuple):
    """Slice updates with one of `widths` per hyperparameter. It does nothing at an indefinite A."""

    widths: Array

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        n, trial = density.n, np.empty(density.position_length)
        return _update_hyperparameters, _Settings(
            self.widths, np.empty((n, n)), np.empty(n), np.empty(n), trial
        )


@internal
def _factorize_conditional(move: _Settings, state: State) -> float:
    """Write L and L^-1 b at `move.trial`. Return log det L, or NaN if A is not definite."""
    evaluate_graph(state, state.workspace.scales, move.trial)
    weights, field, factor = state.workspace.scales.results[1:], state.workspace.field, move.factor
    state.counts[COST] += state.n * (3 * field.size + state.n * (5 + state.n / 6))
    A, terms, log_determinant = state.density.problem.A, state.density.terms, 0.0
    for i in range(state.n):
        clear_array(field)
        add_matrix_row(A, i, 1.0, field)
        move.whitened_mean[i] = dot_matrix_row(terms.linear, i, weights)
        for j in range(i + 1):
            factor[i, j] = compute_weighted_field(terms, weights, field, j)
    if not factorize_cholesky(factor, state.n):
        return np.nan
    solve_lower(factor, move.whitened_mean)
    for i in range(state.n):
        log_determinant += math.log(factor[i, i])
    return log_determinant


@internal
def _evaluate_trial(move: _Settings, state: State) -> float:
    """Set x in `move.trial` from the residual. Return the log density with its Jacobian."""
    trial, (lower, upper) = move.trial, get_bounds(state, 0)
    log_determinant = _factorize_conditional(move, state)
    for i in range(state.n):
        trial[i] = move.residual[i] + move.whitened_mean[i]
    solve_lower_transposed(move.factor, trial[: state.n])
    for i in range(state.n):
        if math.isnan(log_determinant) or not lower[i] <= trial[i] <= upper[i]:
            return -np.inf
    return evaluate_log_density(state, trial, to_runtime_bool(False)) - log_determinant


@internal
def _update_hyperparameters(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    position, trial, n = state.position[replica], move.trial, state.n
    copy_array(position, trial)
    log_determinant = _factorize_conditional(move, state)
    value = evaluate_log_density(state, trial, to_runtime_bool(False)) - log_determinant
    if not value > -np.inf:
        return 0.0
    for i in range(n):
        move.residual[i] = -move.whitened_mean[i]
        for j in range(i, n):
            move.residual[i] += move.factor[j, i] * position[j]
    for k in range(state.hyperparameter_count):
        level, left = value - rng.standard_exponential(), -move.widths[k] * rng.random()
        right = left + move.widths[k]
        for _ in range(MAX_TRIES):
            step = left + (right - left) * rng.random()
            trial[n + k] = position[n + k] + step
            trial_value = _evaluate_trial(move, state)
            if trial_value > level:
                copy_array(trial, position)
                value = trial_value
                break
            left, right = (step, right) if step < 0 else (left, step)
        copy_array(position, trial)
    state.stale[replica] |= X_CHANGED | HYPERPARAMETERS_CHANGED
    return 1.0
