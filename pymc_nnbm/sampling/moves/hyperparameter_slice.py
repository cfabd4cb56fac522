"""Slice sampling of each hyperparameter, which depends on x only through the terms' sums.

With weak data, a scale and the x that it governs form a funnel, in which neither can move far
alone. An interweaving update therefore rescales x together with its scale (Yu and Meng 2011). The
sums of the quadratic terms are quadratic along that line, so a try costs no more than with x fixed.

Overrelaxation reflects a hyperparameter about its conditional mode, with a Metropolis test. This
suppresses the random walk that independent conditional draws of it and x would make.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.inequalities import count_inequalities, narrow_interval
from pymc_nnbm.kernels.linalg.packed import (
    RunLengthCSR,
    add_matrix_row,
    clear_array,
    copy_array,
    dot,
    dot_matrix_row,
    get_batch_row,
)
from pymc_nnbm.kernels.mcmc.log_density import (
    estimate_rounding_error,
    evaluate_log_reference,
    evaluate_nonquadratic,
    evaluate_unexpanded,
    is_accurate,
    set_predictor,
    set_sums,
)
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    HYPERPARAMETERS_CHANGED,
    X_CHANGED,
    State,
    evaluate_graph,
    refresh_cache,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_int
from pymc_nnbm.sampling.moves.coordinate_slice import MAX_TRIES

# The probability and the width factor of a wide interval, which covers a hyperparameter's tails or
# another mode.
_WIDE_INTERVAL_PROBABILITY, _WIDE_INTERVAL_FACTOR = 0.1, 8.0
# The limit on the log of the factor that rescales x in one update. Beyond it, the sums along the
# line suffer catastrophic cancellation.
_MAX_LOG_RESCALING = 7.0
# The probability that an update is overrelaxed, if the move has `centers`.
_OVERRELAXATION_PROBABILITY = 0.65


class _Settings(NamedTuple):
    """Update k changes the hyperparameter `hyperparameter_index[k]`.

    It also rescales the `coordinates` from `first[k]` to `first[k + 1]`.
    """

    hyperparameter_index: Array
    width: Array
    center: Array
    in_nonquadratic: Array
    rate: Array
    first: Array
    coordinates: Array
    offsets: RunLengthCSR
    shift: Array
    sums: Array  # (3, terms): each sum's value, derivative and curvature along the line.
    trial: Array
    direction: Array


class HyperparameterSlice(NamedTuple):
    """Slice updates with one of `widths` per hyperparameter. x is fixed unless `interweaves`.

    If typical values are passed as `centers`, most updates are overrelaxed instead.
    """

    widths: Array
    interweaves: bool = False
    centers: Array | None = None

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        rescalings = density.rescalings if self.interweaves else ()
        indices = np.array(
            [v.theta for v in rescalings] if rescalings else range(density.hyperparameter_count)
        )
        involved = np.zeros(len(indices), dtype=bool)
        if density.nonquadratic is not None:
            rescales_nonquadratic = [
                density.in_nonquadratic[v.coordinates].any() for v in rescalings
            ] or False
            involved = density.nonquadratic.uses_hyperparameter[indices] | rescales_nonquadratic
        rescaled_counts = [len(v.shift) for v in rescalings] or 0 * indices
        return _update_hyperparameters, _Settings(
            hyperparameter_index=indices,
            width=self.widths[indices],
            center=np.zeros(0) if self.centers is None or rescalings else self.centers,
            in_nonquadratic=involved,
            rate=np.array([v.rate for v in rescalings] or 0.0 * indices),
            first=np.cumsum([0, *rescaled_counts]),
            coordinates=np.concatenate([indices[:0], *(v.coordinates for v in rescalings)]),
            offsets=density.rescaling_offsets,
            shift=np.concatenate([[], *(v.shift for v in rescalings)]),
            sums=np.zeros((3, len(density.quadratic.constant))),  # type: ignore[union-attr]
            trial=np.empty(density.position_length),
            direction=np.empty(density.size),
        )


@internal
def _set_search_line(
    move: _Settings, state: State, replica: int, k: int, direction: Array
) -> tuple[float, float]:
    """Write the `direction` of update `k` and the sums along the line x + t `direction`.

    Return the chord, as the lower and upper limits on t.
    """
    position, terms, A_direction, field = (
        state.position[replica],
        state.density.terms,
        state.workspace.field,
        state.field[replica],
    )
    derivatives, curvatures, low, high = move.sums[1], move.sums[2], -np.inf, np.inf
    clear_array(direction)
    clear_array(A_direction)
    for line in range(move.first[k], move.first[k + 1]):
        i = move.coordinates[line]
        d = direction[i] = dot_matrix_row(move.offsets, line, position) + move.shift[line]
        add_matrix_row(state.density.problem.A, i, d, A_direction)
        add_matrix_row(terms.linear, i, d, derivatives)
        if d != 0:
            row, j = divmod(i, state.n)
            lower_limit = (get_batch_row(state.density.problem.lower, row)[j] - position[i]) / d
            upper_limit = (get_batch_row(state.density.problem.upper, row)[j] - position[i]) / d
            low, high = (
                max(low, min(lower_limit, upper_limit)),
                min(high, max(lower_limit, upper_limit)),
            )
    inequalities = state.density.inequalities
    for row in range(state.rows if count_inequalities(inequalities) else 0):
        x, rates = position[row * state.n :], direction[row * state.n :]
        lower, upper = (
            get_batch_row(inequalities.lower, row),
            get_batch_row(inequalities.upper, row),
        )
        for j in range(lower.size):
            value, rate = (
                dot_matrix_row(inequalities.F, j, x),
                dot_matrix_row(inequalities.F, j, rates),
            )
            low, high = narrow_interval(low, high, value, rate, lower[j], upper[j])
    for s in range(field.size):
        derivatives[terms.term_index[s]] += field[s] * direction[terms.coordinate[s]]
        curvatures[terms.term_index[s]] += A_direction[s] * direction[terms.coordinate[s]]
    state.counts[COST] += state.density.product_cost + 2 * field.size
    return low, high


@internal
def _evaluate_trial(
    move: _Settings, state: State, replica: int, k: int, trial: Array, direction: Array, t: float
) -> float:
    """Return the replica's log density at the hyperparameters of `trial` and x + `t` `direction`.

    The x of `trial` is updated only if the evaluation needs it.
    """
    position, sums, results, beta = (
        state.position[replica],
        move.sums,
        state.workspace.scales.results,
        state.beta[replica],
    )
    rescales_x = move.first[k + 1] > move.first[k]
    evaluate_graph(state, state.workspace.scales, trial)
    total, weights = results[0], results[1 : 1 + sums.shape[1]]
    total += dot(weights, sums[0])
    if rescales_x:
        total += t * (dot(weights, sums[1]) - t * dot(weights, sums[2]) / 2)
    is_expanded = is_accurate(total, estimate_rounding_error(state))
    if rescales_x and (move.in_nonquadratic[k] or beta < 1 or not is_expanded):
        for i in move.coordinates[move.first[k] : move.first[k + 1]]:
            trial[i] = position[i] + t * direction[i]
    if not is_expanded:
        total = evaluate_unexpanded(state, trial)
        # The rounding errors accumulated in the cached fields are then significant too.
        state.stale[replica] |= X_CHANGED
    if move.in_nonquadratic[k]:
        if rescales_x:
            set_predictor(state, trial)
        evaluate_nonquadratic(state, trial, state.workspace.values)
        for value in state.workspace.values:
            total += value
    if not abs(total) < np.inf:
        return -np.inf
    if beta < 1:
        reference = evaluate_log_reference(
            state, to_runtime_int(0), trial[: state.n + state.hyperparameter_count]
        )
        total = beta * total + (1 - beta) * reference
    return total


@internal
def _estimate_conditional_mode(move: _Settings, state: State, k: int, trial: Array) -> float:
    """Return the approximate conditional mode for update `k`, by the secant method.

    The iteration starts at `move.center[k]`, so the result is independent of the current value.
    """
    index, width = move.hyperparameter_index[k], move.width[k]
    previous, previous_gradient, theta = 0.0, 0.0, move.center[k]
    for step in range(3):
        trial[state.rows * state.n + index] = theta
        evaluate_graph(state, state.workspace.scales, trial)
        gradient = state.workspace.scales.results[index - state.hyperparameter_count]
        if move.in_nonquadratic[k]:
            evaluate_graph(state, state.workspace.nonquadratic, trial)
            gradient += state.workspace.nonquadratic.results[index - state.hyperparameter_count]
        if step and gradient == previous_gradient:
            break
        change = (
            gradient * (theta - previous) / (previous_gradient - gradient) if step else width / 8
        )
        previous, previous_gradient = theta, gradient
        theta += min(max(change, -width), width) if step else math.copysign(change, gradient)
    return theta


@internal
def _update_hyperparameters(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    position, size, sums = state.position[replica], state.rows * state.n, move.sums
    trial, direction = move.trial, move.direction
    state.stale[replica] &= X_CHANGED  # Skip the weights, which the update changes anyway.
    refresh_cache(state, replica)
    set_sums(state, position, state.field[replica])
    copy_array(state.workspace.scales.arguments[: sums.shape[1]], sums[0])
    copy_array(position, trial)
    current_value, is_predictor_set = np.nan, False
    for k in range(move.hyperparameter_index.size):
        index, rescaled_count = (
            size + move.hyperparameter_index[k],
            move.first[k + 1] - move.first[k],
        )
        low, high = -np.inf, np.inf
        if rescaled_count:
            clear_array(sums[1])
            clear_array(sums[2])
            low, high = _set_search_line(move, state, replica, k, direction)
        elif move.in_nonquadratic[k] and not is_predictor_set:
            set_predictor(state, position)
            is_predictor_set = True
        if k == 0 or move.in_nonquadratic[k] != move.in_nonquadratic[k - 1]:
            current_value = _evaluate_trial(
                move, state, replica, k, trial, direction, np.float64(0)
            )
        if move.center.size and rng.random() < _OVERRELAXATION_PROBABILITY:
            trial[index] = 2 * _estimate_conditional_mode(move, state, k, trial) - position[index]
            trial_value = _evaluate_trial(move, state, replica, k, trial, direction, np.float64(0))
            if rng.standard_exponential() > current_value - trial_value:
                position[index], current_value = trial[index], trial_value
            trial[index] = position[index]
            continue
        width = move.width[k] * (
            _WIDE_INTERVAL_FACTOR if rng.random() < _WIDE_INTERVAL_PROBABILITY else 1.0
        )
        width /= math.sqrt(max(state.beta[replica], 0.01))
        width = min(width, _MAX_LOG_RESCALING / abs(move.rate[k]))
        level, left = current_value - rng.standard_exponential(), -width * rng.random()
        right, step, t = left + width, 0.0, 0.0
        for try_count in range(MAX_TRIES + 1):
            step = (left + (right - left) * rng.random()) * (try_count < MAX_TRIES)
            trial[index], t = position[index] + step, math.expm1(move.rate[k] * step)
            if low < t < high or step == 0:
                current_value = _evaluate_trial(move, state, replica, k, trial, direction, t)
                if current_value + rescaled_count * move.rate[k] * step > level:
                    break
            left, right = (step, right) if step < 0 else (left, step)
        position[index] = trial[index]
        if rescaled_count:
            field, A_direction = state.field[replica], state.workspace.field
            for i in move.coordinates[move.first[k] : move.first[k + 1]]:
                trial[i] = position[i] = position[i] + t * direction[i]
            for s in range(field.size):
                field[s] -= t * A_direction[s]
            for p in range(sums.shape[1]):
                sums[0, p] += t * (sums[1, p] - t * sums[2, p] / 2)
            # A large rescaling would amplify the rounding errors in the cached fields.
            state.stale[replica] |= X_CHANGED * (not -0.9 < t < 9)
    state.stale[replica] |= HYPERPARAMETERS_CHANGED
    return 1.0
