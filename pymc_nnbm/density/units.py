"""A change of units for boxes that are too narrow for float64."""

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array

# The square of a width below this is close to underflow.
_MIN_WIDTH = 1e-100


def rescale_narrow_box(target: Target) -> tuple[Target, Array]:
    """Return the target of x / unit, and unit (rows, n), which scales each tiny width to 1."""
    box = target.support
    unit = np.where(box.width < _MIN_WIDTH, box.width, 1.0)
    if (unit == 1).all() or target.is_sparse:
        return target, np.ones(unit.shape)
    A = target.A * unit[:, None] * unit[..., None]
    return Target.from_arrays(A, target.b * unit, box.lower / unit, box.upper / unit), unit
