"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial selection.

It updates x and the hyperparameters jointly, in an unconstrained space: a coordinate with one
nearby bound as the log of its distance, and one with two as its log-odds. A product of free
variables is a straight line in that space. The tree is built iteratively, and momenta are stored in
whitened coordinates.

A leapfrog step that changes the energy too much is split into shorter ones, much as in
Bou-Rabee, Carpenter, Kleppe and Liu (2025). So a chain can enter and leave the neck of a funnel.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.packed import (
    clear_array,
    copy_array,
    dot,
    is_different,
)
from pymc_nnbm.kernels.mcmc.log_density import evaluate_log_density
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    DIVERGENCES,
    HYPERPARAMETERS_CHANGED,
    X_CHANGED,
    State,
    get_bounds,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_bool, to_runtime_int
from pymc_nnbm.kernels.special.normal import draw_normal

MAX_DEPTH = 10
# A trajectory has diverged once its energy error exceeds this.
_MAX_ENERGY_ERROR = 1000.0
# The step size is still far off in this many trajectories of a window of warm-up.
_TRANSIENT_COUNT = 15
# A step that changes the energy by more than this is split into 2^3 steps, and then into 2^6. With
# levels closer than that, the reverse step would often need another one.
_MAX_STEP_ERROR, _SPLIT_INCREMENT, _MAX_SPLITS = 8.0, 3, 6
# The rows of a phase space point.
_POSITION, _GRADIENT, _MOMENTUM = range(3)


class MassMatrix(NamedTuple):
    """The inverse mass matrix L L', with L = diag(scale) (I + U' diag(corrections) U).

    The rows of U are the orthonormal `directions` (rank, dimension).
    """

    scale: Array
    directions: Array
    corrections: Array


class _Settings(NamedTuple):
    mass_matrix: MassMatrix
    transformed: Array  # (2, size): whether the transform removes the lower and upper bound.
    max_depth: int
    step_range: float
    target_acceptance: float
    # The step size, then counts of its updates and of split trajectories after the transient.
    tuning: Array
    current: Array  # (2, dimension): `cached_position` in unconstrained space, and its gradient.
    cached_position: Array  # The position, followed by its log density in unconstrained space.
    ends: Array  # (2, 3, dimension): the phase space points at both ends of the trajectory.
    end_energies: Array
    step_start: Array  # (3, dimension): the phase space point before a step.
    proposal: Array  # (2, dimension)
    # (3, depth, dimension): for the open subtree of each level, its first momentum, the sum of the
    # preceding momenta, and the last preceding momentum.
    checkpoints: Array
    momentum_sum: Array
    previous_momentum: Array
    derivatives: Array  # Of the position, in the unconstrained coordinates.
    log_jacobian_gradient: Array
    velocity: Array
    trial: Array
    step_cost: float


class NUTS(NamedTuple):
    """`transformed` (2, size) marks the lower and upper bounds that the transform removes.

    Crossing any other bound ends a trajectory. Each trajectory divides `step_size` by a random
    factor of up to `step_range`, so that none is periodic. The step size adapts to any
    `target_acceptance`, which is valid only in warm-up. The kernel returns the mean acceptance.
    """

    mass_matrix: MassMatrix
    transformed: Array
    step_size: float
    target_acceptance: float = 0.0
    max_depth: int = MAX_DEPTH
    step_range: float = 1.5

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        dimension = density.dimension
        length, rank = density.position_length, len(self.mass_matrix.corrections)
        return _run_trajectory, _Settings(
            mass_matrix=self.mass_matrix,
            transformed=self.transformed,
            step_range=self.step_range,
            max_depth=self.max_depth,
            target_acceptance=self.target_acceptance,
            tuning=buffers.register_array([self.step_size, 0.0, 0.0]),
            current=buffers.register_array(np.zeros((2, dimension))),
            cached_position=buffers.register_array(np.full(length + 1, np.nan)),
            ends=np.empty((2, 3, dimension)),
            end_energies=np.empty(2),
            step_start=np.empty((3, dimension)),
            proposal=np.empty((2, dimension)),
            checkpoints=np.empty((3, MAX_DEPTH, dimension)),
            momentum_sum=np.empty(dimension),
            previous_momentum=np.empty(dimension),
            derivatives=np.empty(dimension),
            log_jacobian_gradient=np.empty(dimension),
            velocity=np.empty(dimension),
            trial=np.empty(length),
            step_cost=250 + 12 * rank + dimension * (8 + 0.5 * rank) + 10 * self.transformed.sum(),
        )


@internal
def _apply_low_rank_factor(mass_matrix: MassMatrix, vector: Array) -> None:
    """Multiply `vector` by I + U' diag(corrections) U, in place."""
    for k in range(mass_matrix.corrections.size):
        direction = mass_matrix.directions[k]
        coefficient = mass_matrix.corrections[k] * dot(direction, vector)
        for i in range(vector.size):
            vector[i] += coefficient * direction[i]


@internal
def _to_unconstrained(move: _Settings, state: State, position: Array, unconstrained: Array) -> None:
    """Transform `position` to the unconstrained space, and write the result to `unconstrained`."""
    copy_array(position[: unconstrained.size], unconstrained)
    has_lower, has_upper = move.transformed[0], move.transformed[1]
    for row in range(state.rows):
        lower, upper = get_bounds(state, row)
        for j in range(state.n):
            i = row * state.n + j
            if has_lower[i] or has_upper[i]:
                lower_distance = position[i] - lower[j] if has_lower[i] else 1.0
                unconstrained[i] = math.log(
                    lower_distance / (upper[j] - position[i] if has_upper[i] else 1.0)
                )


@internal
def _to_constrained(move: _Settings, state: State, unconstrained: Array, position: Array) -> float:
    """Transform `unconstrained` to `position`. Return the log Jacobian, or -inf if out of bounds.

    Also writes `move.derivatives` and `move.log_jacobian_gradient`.
    """
    derivatives, log_jacobian_gradient, total = move.derivatives, move.log_jacobian_gradient, 0.0
    has_lower, has_upper = move.transformed[0], move.transformed[1]
    for i in range(unconstrained.size):
        position[i], derivatives[i], log_jacobian_gradient[i] = unconstrained[i], 1.0, 0.0
    for row in range(state.rows):
        lower, upper = get_bounds(state, row)
        for j in range(state.n):
            i = row * state.n + j
            y = unconstrained[i]
            if has_lower[i] and has_upper[i]:
                fraction = 1 / (1 + math.exp(abs(y)))
                distance = (upper[j] - lower[j]) * fraction
                position[i] = lower[j] + distance if y < 0 else upper[j] - distance
                derivatives[i] = distance * (1 - fraction)
                log_jacobian_gradient[i] = math.copysign(1 - 2 * fraction, -y)
                total += math.log(derivatives[i])
            elif has_lower[i] or has_upper[i]:
                sign = 1.0 if has_lower[i] else -1.0
                derivatives[i], log_jacobian_gradient[i] = math.exp(sign * y), sign
                position[i] = (
                    lower[j] + derivatives[i] if has_lower[i] else upper[j] - derivatives[i]
                )
                total += sign * y
            if not lower[j] <= position[i] <= upper[j]:
                return -np.inf
    return total


@internal
def _evaluate_position(move: _Settings, state: State, point: Array) -> float:
    """Return the log density at the position of `point`, and write its whitened gradient."""
    gradient, scale = point[_GRADIENT], move.mass_matrix.scale
    total = _to_constrained(move, state, point[_POSITION], move.trial)
    if state.hyperparameter_count:
        # Invalidate the cache: an earlier call at the same theta has a stale gradient in theta.
        state.workspace.scales.arguments[-1] = np.nan
    if total > -np.inf:
        total += evaluate_log_density(state, move.trial, to_runtime_bool(True))
    derivatives, log_jacobian_gradient, constrained_gradient = (
        move.derivatives,
        move.log_jacobian_gradient,
        state.workspace.gradient,
    )
    for i in range(gradient.size):
        gradient[i] = scale[i] * (
            constrained_gradient[i] * derivatives[i] + log_jacobian_gradient[i]
        )
    _apply_low_rank_factor(move.mass_matrix, gradient)
    state.counts[COST] += move.step_cost
    return total


@internal
def _take_leapfrog_steps(
    move: _Settings, state: State, point: Array, time: float, splits: int
) -> float:
    """Advance the phase space `point` by `time`, in 2^`splits` steps. Return its energy."""
    unconstrained, gradient, momentum = point[_POSITION], point[_GRADIENT], point[_MOMENTUM]
    velocity, scale, step = move.velocity, move.mass_matrix.scale, time / (1 << splits)
    value = 0.0
    for _ in range(1 << splits):
        for i in range(unconstrained.size):
            momentum[i] += step / 2 * gradient[i]
            velocity[i] = momentum[i]
        _apply_low_rank_factor(move.mass_matrix, velocity)
        for i in range(unconstrained.size):
            unconstrained[i] += step * scale[i] * velocity[i]
        value = _evaluate_position(move, state, point)
        if not value > -np.inf:
            return np.inf
        for i in range(unconstrained.size):
            momentum[i] += step / 2 * gradient[i]
    return dot(momentum, momentum) / 2 - value


@internal
def _copy_rows(source: Array, destination: Array, row_count: int) -> None:
    for row in range(row_count):
        copy_array(source[row], destination[row])


@internal
def _extend_trajectory(move: _Settings, state: State, side: int, step: float) -> int:
    """Advance the end `side` by `step`, split as needed, and update its energy.

    Returns the number of splits, or -1 if the reverse step would need fewer. Such a step is not
    reversible, so the trajectory must end before it.
    """
    end, start, energies = move.ends[side], move.step_start, move.end_energies
    start_energy, row_count, splits = energies[side], len(end), 0
    _copy_rows(end, start, row_count)
    for splits in range(0, _MAX_SPLITS + 1, _SPLIT_INCREMENT):
        if splits:
            _copy_rows(start, end, row_count)
        energies[side] = _take_leapfrog_steps(move, state, end, step, splits)
        if abs(energies[side] - start_energy) < _MAX_STEP_ERROR:
            break
    for fewer in range(0, splits if energies[side] < np.inf else 0, _SPLIT_INCREMENT):
        _copy_rows(end, start, row_count)
        energy = _take_leapfrog_steps(move, state, start, -step, fewer)
        if abs(energy - energies[side]) < _MAX_STEP_ERROR:
            return -1
    return splits


@internal
def _has_u_turn(
    first: Array, last: Array, end_sum: Array, start_sum: Array, extra_side: int
) -> bool:
    """Return whether the segment with the end momenta `first` and `last` has made a U-turn.

    Its momenta sum to `end_sum - start_sum`, plus `first` if `extra_side` is -1 or `last` if 1.
    """
    first_projection, last_projection = 0.0, 0.0
    for i in range(first.size):
        total = end_sum[i] - start_sum[i] + (extra_side < 0) * first[i] + (extra_side > 0) * last[i]
        first_projection += total * first[i]
        last_projection += total * last[i]
    return first_projection < 0 or last_projection < 0


@internal
def _find_u_turn(move: _Settings, momentum: Array, index: int, depth: int) -> int:
    """Add leaf `index` to the tree. Return the lowest level at which it completes a U-turn, or -1.

    Each half of a subtree is also tested with the nearest leaf of the other half. Otherwise a
    trajectory whose halves are about one period long would keep doubling.
    """
    checkpoints, total = move.checkpoints, move.momentum_sum
    first, preceding_sum, last = checkpoints[0], checkpoints[1], checkpoints[2]
    for level in range(depth):
        if index % (2 << level):
            break
        copy_array(momentum, first[level])
        copy_array(total, preceding_sum[level])
        copy_array(move.previous_momentum, last[level])
    for i in range(total.size):
        total[i] += momentum[i]
    for level in range(depth + 1):
        if (index + 1) % (2 << level):
            break
        half = level - 1
        if _has_u_turn(first[level], momentum, total, preceding_sum[level], to_runtime_int(0)) or (
            level > 0
            and (
                _has_u_turn(
                    first[level],
                    first[half],
                    preceding_sum[half],
                    preceding_sum[level],
                    to_runtime_int(1),
                )
                or _has_u_turn(last[half], momentum, total, preceding_sum[half], to_runtime_int(-1))
            )
        ):
            return level
    return -1


@internal
def _copy_position(source: Array, destination: Array) -> None:
    _copy_rows(source, destination, to_runtime_int(_MOMENTUM))


@internal
def _run_trajectory(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    position, current, ends = state.position[replica], move.current, move.ends
    cached_position, total_momentum = move.cached_position, move.momentum_sum
    copy_array(position, move.trial)
    if is_different(position, cached_position):
        _to_unconstrained(move, state, position, current[_POSITION])
        cached_position[-1] = _evaluate_position(move, state, current)
    if not cached_position[-1] > -np.inf:
        cached_position[0] = np.nan
        return 0.0
    for i in range(total_momentum.size):
        total_momentum[i] = ends[0, _MOMENTUM, i] = ends[1, _MOMENTUM, i] = draw_normal(rng)
    _copy_position(current, ends[0])
    _copy_position(current, ends[1])
    energies = move.end_energies
    initial_energy = dot(total_momentum, total_momentum) / 2 - cached_position[-1]
    energies[0] = energies[1] = initial_energy
    step_size = move.tuning[0] / move.step_range ** (rng.random() ** 2)
    weight, acceptance, step_count, has_moved = 1.0, 0.0, 0, False
    # Too many substeps within a tree end it, as a U-turn does.
    tree_length, max_length = 0, 1 << move.max_depth
    for depth in range(move.max_depth):
        side = int(rng.random() < 0.5)
        end, step = ends[side], step_size * (2 * side - 1)
        subtree_weight, proposed_value, level = 0.0, 0.0, to_runtime_int(-1)
        subtree_length = 0
        copy_array(ends[1 - side, _MOMENTUM], move.checkpoints[0, depth])
        clear_array(move.checkpoints[1, depth])
        for index in range(1 << depth, 2 << depth):
            copy_array(end[_MOMENTUM], move.previous_momentum)
            splits, step_count = _extend_trajectory(move, state, side, step), step_count + 1
            energy_error, substep_count = energies[side] - initial_energy, 1 << max(splits, 0)
            tree_length += substep_count
            subtree_length += substep_count * (index > 1 << depth)
            has_diverged = splits >= 0 and not energy_error < _MAX_ENERGY_ERROR
            if splits < 0 or has_diverged or subtree_length > max_length:
                state.counts[DIVERGENCES] += has_diverged
                level = -2
                break
            leaf_weight = math.exp(min(-energy_error, 600.0))
            acceptance += 0.0 if splits else min(leaf_weight, 1.0)
            subtree_weight += leaf_weight
            if rng.random() * subtree_weight < leaf_weight:
                _copy_position(end, move.proposal)
                proposed_value = dot(end[_MOMENTUM], end[_MOMENTUM]) / 2 - energies[side]
            level = _find_u_turn(move, end[_MOMENTUM], index, depth)
            if level >= 0:
                break
        # A divergence or a U-turn within the new subtree excludes its points.
        if level != -1 and level != depth:
            break
        if rng.random() * weight < subtree_weight:
            _copy_position(move.proposal, current)
            cached_position[-1], has_moved = proposed_value, True
        weight += subtree_weight
        if level == depth or tree_length > max_length:
            break
    if has_moved:
        _to_constrained(move, state, current[_POSITION], position)
        state.stale[replica] |= X_CHANGED | HYPERPARAMETERS_CHANGED
    copy_array(position, cached_position)
    acceptance /= step_count
    if move.target_acceptance:
        # A Robbins-Monro update, whose rate decays so that the step size converges.
        move.tuning[1] += 1
        rate = 2 / (move.tuning[1] + 2) ** 0.7
        # A split counts against the step size, which therefore adapts until few are needed.
        excess = acceptance - (tree_length > step_count) - move.target_acceptance
        move.tuning[0] *= math.exp(rate * excess)
        move.tuning[2] += tree_length > step_count and move.tuning[1] > _TRANSIENT_COUNT
    return acceptance
