"""Exact Hamiltonian Monte Carlo for a fixed quadratic target (Pakman and Paninski 2014).

The target is a Gaussian times one residual factor per coordinate. A slice variable for each
residual factor narrows the box, inside which the Gaussian's trajectories need no Metropolis test.
Without residual factors the Gaussian is the untruncated target. With them it can be shifted away
from the bounds, so that its trajectories need fewer reflections.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.inequalities import set_forms
from pymc_nnbm.kernels.linalg.packed import get_batch_row
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    REFLECTIONS,
    X_CHANGED,
    State,
    get_bounds,
    get_row_position,
)
from pymc_nnbm.kernels.mcmc.trajectory import (
    estimate_reflection_cost,
    get_max_reflections,
    integrate_trajectory,
    slice_box,
)
from pymc_nnbm.kernels.mcmc.velocities import Velocities, draw_velocity
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal
from pymc_nnbm.sampling.moves.trajectories import (
    Gaussian,
    create_velocities,
    estimate_trajectory_cost,
    slice_inequalities,
)


class _Settings(NamedTuple):
    gaussian: Gaussian
    velocities: Velocities
    box: Array
    position: Array
    velocity: Array
    cost: float


class ExactHMC(NamedTuple):
    """Trajectories of `gaussian` for about a quarter period, which decorrelates the position."""

    gaussian: Gaussian

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        source = create_velocities(self.gaussian.covariance_factor, buffers)
        width = self.gaussian.mean.shape[1]
        return _run_trajectory, _Settings(
            gaussian=self.gaussian,
            velocities=source,
            box=np.empty((2, width)),
            position=np.empty(width),
            velocity=np.empty(width),
            cost=estimate_trajectory_cost(width),
        )


@internal
def _run_trajectory(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Simulate one trajectory for each row. Return the fraction within the limit on reflections."""
    n, gaussian, completed_count = state.n, move.gaussian, 0
    box, y, v = move.box, move.position, move.velocity
    for row in range(state.rows):
        x, mean = get_row_position(state, replica, row), get_batch_row(gaussian.mean, row)
        lower, upper = get_bounds(state, row)
        slice_box(
            x,
            mean,
            get_batch_row(gaussian.tau, row),
            get_batch_row(gaussian.nu, row),
            lower,
            upper,
            box,
            rng,
        )
        draw_velocity(move.velocities, row, v[:n], rng)
        if y.size > n:
            slice_inequalities(gaussian, state, row, x, y[n:], box, rng)
            set_forms(state.density.inequalities, v, v[n:])
        for i in range(y.size):
            y[i] = (x[i] if i < n else y[i]) - mean[i]
        reflection_count = integrate_trajectory(
            get_batch_row(gaussian.covariance, row), box, y, v, 1.3 + 0.7 * rng.random()
        )
        if reflection_count < get_max_reflections(y.size):
            completed_count += 1
            for i in range(n):
                x[i] = min(max(y[i] + mean[i], lower[i]), upper[i])
        state.counts[REFLECTIONS] += reflection_count
        state.counts[COST] += move.cost + reflection_count * estimate_reflection_cost(y.size)
    state.stale[replica] |= X_CHANGED
    return completed_count / state.rows
