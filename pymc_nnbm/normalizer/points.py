"""Quasi-random points in the unit cube, and an order for assigning their coordinates."""

from functools import lru_cache

import numpy as np
import scipy  # Loads scipy.stats, which is slow to import, on first use.

from pymc_nnbm.kernels.integration.boxes import GRID_SIZE
from pymc_nnbm.kernels.runtime.jit import Array, Rng


@lru_cache(maxsize=16)
def get_sobol_points(n: int, count: int) -> Array:
    """Return the first `count` scrambled Sobol points, as integers (n, count) below `GRID_SIZE`."""
    points = scipy.stats.qmc.Sobol(n, rng=0).random(count)
    return np.ascontiguousarray(points.T * GRID_SIZE, dtype=np.int32)


def draw_digital_shifts(rng: Rng, *shape: int) -> Array:
    """Draw XOR shifts, which make each point uniform and preserve the low discrepancy."""
    return rng.integers(GRID_SIZE, size=shape, dtype=np.int32)


def to_unit_cube(grid_points: Array) -> Array:
    """Map integers below `GRID_SIZE` to the centers of their cells in (0, 1)."""
    return (grid_points + 0.5) / GRID_SIZE


@lru_cache(maxsize=16)
def get_bit_reversed_order(n: int) -> Array:
    """Return 0 to n - 1 in bit-reversed order, so that a process is drawn from coarse to fine."""
    return np.argsort([f"{i:032b}"[::-1] for i in range(n)])


def ceil_power_of_two(value: float) -> int:
    """Return the smallest power of two that is at least `value` and at least 1."""
    return 1 << (max(int(np.ceil(value)), 1) - 1).bit_length()
