"""Initial velocities of trajectories: draws from N(0, R'R), for lower triangular R."""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.kernels.linalg.packed import clear_array, copy_array
from pymc_nnbm.kernels.runtime.jit import Array, Rng, allocating, internal
from pymc_nnbm.kernels.special.normal import draw_normal, fill_normal


class Velocities(NamedTuple):
    """A source of velocities. `factor` is R, as (rows, n, n), or (1, n, n) if the rows share it.

    A shared factor fills a `pool` of velocities with one matrix product, which is far faster than
    one product per velocity. `noise` has the same shape. `pool_sizes` holds the number that
    remain and the size of the last refill, which doubles each time because a short run needs few.
    """

    factor: Array
    pool: Array
    noise: Array
    pool_sizes: Array


@allocating
def _fill_pool(pool: Array, noise: Array, factor: Array, rng: Rng) -> None:
    for k in range(len(noise)):
        fill_normal(noise[k], rng)
    np.dot(noise, factor, pool)


@internal
def draw_velocity(source: Velocities, row: int, v: Array, rng: Rng) -> None:
    """Write a velocity for batch row `row` to `v`."""
    if len(source.factor) > 1:
        factor = source.factor[row]
        clear_array(v)
        for k in range(v.size):
            noise = draw_normal(rng)
            for i in range(k + 1):
                v[i] += noise * factor[k, i]
        return
    pool_sizes = source.pool_sizes
    if not pool_sizes[0]:
        pool_sizes[0] = pool_sizes[1] = min(2 * pool_sizes[1], len(source.pool))
        _fill_pool(
            source.pool[: pool_sizes[0]], source.noise[: pool_sizes[0]], source.factor[0], rng
        )
    pool_sizes[0] -= 1
    copy_array(source.pool[pool_sizes[0]], v)
