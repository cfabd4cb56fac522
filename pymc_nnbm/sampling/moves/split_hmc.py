"""Hamiltonian Monte Carlo for any density, split around a Gaussian (Shahbaba et al. 2014).

A trajectory alternates the Gaussian's exact dynamics, which reflect at the bounds, with velocity
updates from the gradient of the residual log density. It ends with a Metropolis test. The more
accurate the Gaussian, the fewer steps a quarter period needs. Sites narrow the box as in
`exact_hmc`.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.inequalities import set_forms
from pymc_nnbm.kernels.linalg.packed import copy_array, dot, get_batch_row, is_different
from pymc_nnbm.kernels.mcmc.log_density import evaluate_log_density
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    HYPERPARAMETERS_CHANGED,
    REFLECTIONS,
    X_CHANGED,
    State,
    get_bounds,
)
from pymc_nnbm.kernels.mcmc.trajectory import (
    estimate_reflection_cost,
    get_max_reflections,
    integrate_trajectory,
    slice_box,
)
from pymc_nnbm.kernels.mcmc.velocities import Velocities, draw_velocity
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal, to_runtime_bool
from pymc_nnbm.sampling.moves.trajectories import (
    Gaussian,
    create_velocities,
    estimate_trajectory_cost,
    slice_inequalities,
)

_QUARTER_PERIOD = 1.6
# The probability that a trajectory takes much shorter steps, which let a chain leave a region of
# large gradients.
_SHORT_STEP_PROBABILITY = 0.05


class _Settings(NamedTuple):
    gaussian: Gaussian
    whitening: Array
    velocities: Velocities
    steps: int
    angle: float
    boxes: Array
    # These three have an entry for each coordinate, and then for each inequality.
    extended_position: Array
    extended_velocity: Array
    extended_force: Array
    cached_position: Array  # The position at which `values` and `gradient` were computed.
    values: Array
    gradient: Array
    trial: Array
    velocity: Array
    initial_energy: Array
    cost: float


class SplitHMC(NamedTuple):
    """Trajectories of `steps` steps over `integration_time` quarter periods.

    `gaussian` may cover the hyperparameters as well as x.
    """

    gaussian: Gaussian
    steps: int
    integration_time: float = 1.0

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        gaussian, rows, width = (
            self.gaussian,
            density.rows,
            self.gaussian.covariance_factor.shape[1],
        )
        extended_width = gaussian.mean.shape[1]
        kick_cost = (self.steps + 3) * (40 + 8 * extended_width + 0.12 * width * extended_width)
        return _run_trajectory, _Settings(
            gaussian=gaussian,
            whitening=np.ascontiguousarray(np.linalg.inv(gaussian.covariance_factor).mT),
            velocities=create_velocities(gaussian.covariance_factor, buffers),
            steps=self.steps,
            angle=_QUARTER_PERIOD * self.integration_time / self.steps,
            boxes=np.empty((rows, 2, extended_width)),
            extended_position=np.empty(extended_width),
            extended_velocity=np.empty(extended_width),
            extended_force=np.empty(extended_width),
            cached_position=buffers.register_array(np.full(density.position_length, np.nan)),
            values=buffers.register_array(np.zeros(rows)),
            gradient=buffers.register_array(np.zeros(rows * width)),
            trial=np.empty(density.position_length),
            velocity=np.empty(rows * width),
            initial_energy=np.empty(rows),
            cost=rows * (estimate_trajectory_cost(extended_width) + kick_cost),
        )


@internal
def _extend_vector(state: State, x: Array, buffer: Array) -> Array:
    """Return `x` followed by F x, in `buffer`. Without inequalities, return `x` itself."""
    if buffer.size == x.size:
        return x
    copy_array(x, buffer)
    set_forms(state.density.inequalities, x, buffer[x.size :])
    return buffer


@internal
def _compute_energy(
    move: _Settings, state: State, row: int, x: Array, v: Array, log_density: float
) -> float:
    """Return minus the log density of (`x`, `v`), excluding the sliced residual factors."""
    whitening, total = get_batch_row(move.whitening, row), -log_density
    tau, nu = get_batch_row(move.gaussian.tau, row), get_batch_row(move.gaussian.nu, row)
    z = _extend_vector(state, x, move.extended_position)
    for i in range(x.size):
        total += dot(whitening[i], v) ** 2 / 2
    for i in range(z.size):
        total += z[i] * (tau[i] * z[i] / 2 - nu[i])
    return total


@internal
def _update_velocity(
    move: _Settings, state: State, row: int, x: Array, v: Array, gradient: Array, step_size: float
) -> None:
    """Add `step_size` times the residual acceleration at `x` to `v`, in place.

    `gradient` is that of the full log density, from which the Gaussian and its sites are removed.
    """
    gaussian, z, force = (
        move.gaussian,
        _extend_vector(state, x, move.extended_position),
        move.extended_force,
    )
    covariance, mean = get_batch_row(gaussian.covariance, row), get_batch_row(gaussian.mean, row)
    tau, nu = get_batch_row(gaussian.tau, row), get_batch_row(gaussian.nu, row)
    for i in range(z.size):
        force[i] = (gradient[i] if i < x.size else 0.0) + nu[i] - tau[i] * z[i]
    for i in range(x.size):
        v[i] += step_size * (x[i] - mean[i] + dot(covariance[i], force))


@internal
def _run_trajectory(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Simulate and test one trajectory for each row. Return the mean acceptance probability."""
    position, gaussian, rows, width = (
        state.position[replica],
        move.gaussian,
        state.rows,
        move.whitening.shape[2],
    )
    trial, velocity, initial_energy = (
        move.trial,
        move.velocity,
        move.initial_energy,
    )
    extended_width = move.extended_position.size
    if is_different(position, move.cached_position):
        evaluate_log_density(state, position, to_runtime_bool(True))
        copy_array(state.workspace.values[:rows], move.values)
        copy_array(state.workspace.gradient[: rows * width], move.gradient)
    copy_array(position, trial)
    angle = move.angle * (0.7 + 0.5 * rng.random())
    angle *= 0.01 ** rng.random() if rng.random() < _SHORT_STEP_PROBABILITY else 1.0
    for step in range(move.steps):
        gradient = state.workspace.gradient if step else move.gradient
        for row in range(rows):
            x, v = trial[row * width : (row + 1) * width], velocity[row * width : (row + 1) * width]
            mean, (low, high) = get_batch_row(gaussian.mean, row), get_bounds(state, row)
            if not step:
                tau, nu = get_batch_row(gaussian.tau, row), get_batch_row(gaussian.nu, row)
                slice_box(x, mean, tau, nu, low, high, move.boxes[row], rng)
                if extended_width > width:
                    slice_inequalities(
                        gaussian,
                        state,
                        row,
                        x,
                        move.extended_position[width:],
                        move.boxes[row],
                        rng,
                    )
                draw_velocity(move.velocities, row, v, rng)
                initial_energy[row] = _compute_energy(move, state, row, x, v, move.values[row])
            # A trajectory through a point of zero density is rejected, as is its reverse.
            elif state.workspace.values[row] == -np.inf:
                initial_energy[row] = np.nan
            if np.isnan(initial_energy[row]):
                continue
            _update_velocity(
                move, state, row, x, v, gradient[row * width :], angle if step else angle / 2
            )
            y, extended_velocity = (
                _extend_vector(state, x, move.extended_position),
                _extend_vector(state, v, move.extended_velocity),
            )
            for i in range(extended_width):
                y[i] -= mean[i]
            reflection_count = integrate_trajectory(
                get_batch_row(gaussian.covariance, row),
                move.boxes[row],
                y,
                extended_velocity,
                angle,
            )
            for i in range(width):
                x[i], v[i] = min(max(y[i] + mean[i], low[i]), high[i]), extended_velocity[i]
            if reflection_count == get_max_reflections(extended_width) or not dot(x, x) < 1e300:
                initial_energy[row] = np.nan
                copy_array(position[row * width : (row + 1) * width], x)
            state.counts[REFLECTIONS] += reflection_count
            state.counts[COST] += reflection_count * estimate_reflection_cost(extended_width)
        evaluate_log_density(state, trial, to_runtime_bool(True))
    acceptance_sum = 0.0
    for row in range(rows):
        x, v = trial[row * width : (row + 1) * width], velocity[row * width : (row + 1) * width]
        gradient = state.workspace.gradient[row * width : (row + 1) * width]
        _update_velocity(move, state, row, x, v, gradient, angle / 2)
        log_ratio = initial_energy[row] - _compute_energy(
            move, state, row, x, v, state.workspace.values[row]
        )
        acceptance_sum += np.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0
        if rng.standard_exponential() > -log_ratio:
            copy_array(x, position[row * width :])
            copy_array(gradient, move.gradient[row * width :])
            move.values[row] = state.workspace.values[row]
    copy_array(position, move.cached_position)
    state.stale[replica] |= X_CHANGED | HYPERPARAMETERS_CHANGED * (width > state.n)
    state.counts[COST] += move.cost
    return acceptance_sum / rows
