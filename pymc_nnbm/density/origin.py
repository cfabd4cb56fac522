"""The choice of the point from which a density's coordinates are measured."""

import numpy as np

from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.linalg.descent import run_coordinate_descent
from pymc_nnbm.kernels.runtime.jit import Array

# A sum of squares above this would give the log density a rounding error above 1e-7.
_MAX_MAGNITUDE = 1e9
# A coordinate keeps its origin at zero within this many conditional standard deviations of it, and
# a hyperparameter within this distance. A shift would lose precision where a scale tends to 0.
_MIN_DISTANCE = 100.0


def measure_magnitude(density: Density, position: Array) -> float:
    """Return the size of the squares that the expanded log density adds up at `position`."""
    return float(np.sum(np.abs(density.compute_diagonal(position)) * density.get_x(position) ** 2))


def choose_origin(density: Density, position: Array, origin: Array, optimize: bool) -> Array | None:
    """Return a new origin near `position` + `origin`, or None if `origin` loses no precision.

    With `optimize`, x is first moved to its conditional mode, if that is unique.
    """
    position, count = position.copy(), density.dimension
    if (
        optimize
        and density.nonquadratic is None
        and (target := density.build_conditional(position)).is_log_concave
    ):
        run_coordinate_descent(target.packed, density.get_x(position)[:, None], 20, 0.01)
        density.get_x(position)[:] = target.support.project_point(density.get_x(position))
    if measure_magnitude(density, position) < _MAX_MAGNITUDE:
        return None
    length = np.append(density.compute_lengths(position), np.ones(density.hyperparameter_count))
    absolute, new_origin = (position + origin)[:count], np.zeros(len(position))
    new_origin[:count] = np.where(np.abs(absolute) > _MIN_DISTANCE * length, absolute, 0)
    return (
        new_origin if (np.abs(new_origin - origin)[:count] > _MIN_DISTANCE * length).any() else None
    )
