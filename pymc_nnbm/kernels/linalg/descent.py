"""Deterministic coordinate updates, to a local minimum of the energy or to a mean field."""

import numpy as np

from pymc_nnbm.kernels.linalg.packed import (
    PackedQuadratic,
    add_matrix_row,
    get_batch_row,
    get_matrix_offset,
    set_field,
)
from pymc_nnbm.kernels.runtime.jit import Array, allocating, kernel
from pymc_nnbm.kernels.special.univariate import compute_moments

# A coordinate of this magnitude has diverged. The value exceeds any mode that float64 can resolve,
# and its square is finite.
DIVERGENCE_LIMIT = 1e100


@kernel
def _maximize_coordinate(a: float, h: float, lower: float, upper: float, old: float) -> float:
    """Return the local maximizer of -a x^2 / 2 + h x on [lower, upper], ascending from `old`."""
    if a > 0:
        return min(max(h / a, lower), upper)
    gradient = h - a * old
    return (
        old
        if gradient == 0
        else min(upper, DIVERGENCE_LIMIT)
        if gradient > 0
        else max(lower, -DIVERGENCE_LIMIT)
    )


@allocating
def update_coordinates(
    problem: PackedQuadratic, points: Array, max_sweeps: int, tolerance: float, variances: Array
) -> None:
    """Sweep up to `max_sweeps` times over each of `points` (rows, starts, n), in place.

    If `variances` (rows, starts, n) is not empty, each coordinate moves to its conditional mean and
    records its variance. Otherwise it moves to its conditional mode, until a sweep lowers the
    energy by at most `tolerance` or a coordinate reaches `DIVERGENCE_LIMIT`.
    """
    A, field = problem.A, np.empty(points.shape[2])
    for row in range(points.shape[0]):
        matrix_offset, diagonal = (
            get_matrix_offset(problem, row),
            get_batch_row(problem.diagonal, row),
        )
        lower, upper = get_batch_row(problem.lower, row), get_batch_row(problem.upper, row)
        for start in range(points.shape[1]):
            x = points[row, start]
            set_field(problem, row, x, field)
            for _sweep in range(max_sweeps):
                energy_decrease = 0.0
                for i in range(x.size):
                    old, a = x[i], diagonal[i]
                    h = field[i] + a * old
                    if variances.size:
                        _, x[i], variances[row, start, i] = compute_moments(
                            a, h, lower[i], upper[i]
                        )
                    else:
                        x[i] = _maximize_coordinate(a, h, lower[i], upper[i], old)
                    if x[i] == old:
                        continue
                    add_matrix_row(A, matrix_offset + i, old - x[i], field)
                    energy_decrease += (x[i] - old) * (h - a * (x[i] + old) / 2)
                    if not variances.size and abs(x[i]) >= DIVERGENCE_LIMIT:
                        energy_decrease = np.nan
                        break
                if not (variances.size or energy_decrease > tolerance):
                    break


def run_coordinate_descent(
    problem: PackedQuadratic, points: Array, max_sweeps: int, tolerance: float
) -> None:
    """Minimize the energy locally from each of `points`, as `update_coordinates` describes."""
    update_coordinates(problem, points, max_sweeps, tolerance, np.empty((0, 0, 0)))
