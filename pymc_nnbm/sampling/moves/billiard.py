"""The reflective slice sampler of Downs, MacKay and Lee (2000), for a quadratic conditional.

A slice level is drawn under the density. x moves in a straight line and reflects at the bounds and
at the boundary of the slice. The paper reflects in the identity metric, but a metric close to the
covariance is much faster.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.linalg import compute_inverse_cholesky
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.packed import copy_array, dot, get_batch_row
from pymc_nnbm.kernels.mcmc.coordinates import compute_partial_derivative, set_coordinate
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    REFLECTIONS,
    State,
    get_bounds,
    get_row_position,
    multiply_matrix_vector,
    refresh_cache,
)
from pymc_nnbm.kernels.mcmc.trajectory import estimate_reflection_cost, get_max_reflections
from pymc_nnbm.kernels.mcmc.velocities import Velocities, draw_velocity
from pymc_nnbm.kernels.runtime.jit import Array, Rng, inlined, internal, kernel
from pymc_nnbm.sampling.moves.trajectories import create_velocities, estimate_trajectory_cost


class _Settings(NamedTuple):
    covariance: Array
    response: Array  # `covariance` @ A, or empty if A is not fixed.
    velocities: Velocities
    cost: float
    position: Array
    velocity: Array
    gradient: Array
    A_velocity: Array
    normal: Array


class Billiard(NamedTuple):
    """The metric is R'R, where R is the lower triangular `covariance_factor` (rows, n, n)."""

    covariance_factor: Array

    @classmethod
    def from_precision(cls, precision: Array) -> "Billiard":
        """Return the move whose metric is the inverse of `precision` (rows, n, n)."""
        return cls(np.ascontiguousarray(compute_inverse_cholesky(precision)))

    @classmethod
    def from_deviations(cls, deviations: Array) -> "Billiard":
        """Return the move whose metric is the covariance of `deviations` (count, rows, n).

        The covariance is shrunk toward its diagonal if count is small relative to n.
        """
        count, _, n = deviations.shape
        covariance = deviations.transpose(1, 2, 0) @ deviations.swapaxes(0, 1) / count
        np.einsum("rii->ri", covariance)[:] *= 1 + min(n / count, 1) ** 2 + 1e-9
        inverse_factor = compute_inverse_cholesky(covariance)
        return cls.from_precision(inverse_factor.mT @ inverse_factor)

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        covariance, quadratic = (
            self.covariance_factor.mT @ self.covariance_factor,
            density.quadratic,
        )
        response = covariance @ quadratic.A if isinstance(quadratic, Target) else covariance[:, :0]
        cost = (
            estimate_trajectory_cost(density.n) + 2 * density.estimate_pass_cost(2) / density.rows
        )
        velocities = create_velocities(self.covariance_factor, buffers)
        vectors = np.empty((5, density.n))
        return _run_billiard, _Settings(covariance, response, velocities, cost, *vectors)


@inlined
def _compute_slice_exit_time(slack: float, rate: float, curvature: float) -> float:
    """Return the first t >= 0 at which `rate` t + `curvature` t^2 / 2 exceeds `slack`, or inf."""
    discriminant = rate * rate + 2 * curvature * slack
    if rate > 0 and discriminant >= 0:
        return 2 * slack / (rate + math.sqrt(discriminant))
    return (math.sqrt(discriminant) - rate) / curvature if curvature > 0 else np.inf


@kernel
def simulate_trajectory(
    move: _Settings, state: State, replica: int, row: int, v: Array, slack: float, duration: float
) -> bool:
    """Advance one `row` and its velocity `v` for `duration`. Return whether the row was updated.

    The energy stays within `slack` above its initial value. At the limit on reflections the row is
    left unchanged, since a truncated trajectory would break reversibility.
    """
    n, x = state.n, get_row_position(state, replica, row)
    y, gradient, A_v, normal = move.position, move.gradient, move.A_velocity, move.normal
    lower, upper = get_bounds(state, row)
    covariance, response = get_batch_row(move.covariance, row), get_batch_row(move.response, row)
    refresh_cache(state, replica)
    copy_array(x, y)
    for i in range(n):
        gradient[i] = compute_partial_derivative(state, replica, row, i)
    multiply_matrix_vector(state, replica, row, v, A_v)
    for _ in range(get_max_reflections(n)):
        rate, curvature = -dot(gradient, v), dot(v, A_v)
        time, bound_index = min(duration, _compute_slice_exit_time(slack, rate, curvature)), -1
        for i in range(n):
            endpoint = y[i] + time * v[i]
            if endpoint < lower[i] or endpoint > upper[i]:
                time, bound_index = (
                    max(((lower[i] if v[i] < 0 else upper[i]) - y[i]) / v[i], 0.0),
                    i,
                )
        for i in range(n):
            y[i] += time * v[i]
            gradient[i] -= time * A_v[i]
        slack = max(slack - time * (rate + time * curvature / 2), 0.0)
        duration -= time
        if duration <= 0:
            for i in range(n):
                set_coordinate(state, replica, row, i, min(max(y[i], lower[i]), upper[i]))
            return True
        state.counts[REFLECTIONS] += 1
        if bound_index >= 0:
            impulse, direction = (
                2 * v[bound_index] / covariance[bound_index, bound_index],
                covariance[bound_index],
            )
        else:
            for i in range(n):
                normal[i] = dot(covariance[i], gradient)
            impulse, direction = 2 * dot(gradient, v) / dot(gradient, normal), normal
        for i in range(n):
            v[i] -= impulse * direction[i]
        if bound_index >= 0 and response.size:
            for i in range(n):
                A_v[i] -= impulse * response[bound_index, i]
            state.counts[COST] += 2.2 * estimate_reflection_cost(n)
        else:
            multiply_matrix_vector(state, replica, row, v, A_v)
            state.counts[COST] += 40 + 0.3 * n * n
    return False


@internal
def _run_billiard(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Simulate one trajectory for each row. Return the fraction that completed."""
    v, completed_count = move.velocity, 0
    for row in range(state.rows):
        draw_velocity(move.velocities, row, v, rng)
        completed_count += simulate_trajectory(
            move, state, replica, row, v, rng.standard_exponential(), 1 + rng.random()
        )
    state.counts[COST] += state.rows * move.cost
    return completed_count / state.rows
