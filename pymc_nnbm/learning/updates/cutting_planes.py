"""Linear constraints on A and b, each of which limits the mass at one mode or along one direction.

The energy at a point is linear in A and b, so a lower bound on it is a half-space. A step is
projected onto the half-spaces found so far, as in a cutting-plane method (Kelley 1960).
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array


class CuttingPlanes(NamedTuple):
    """The constraints z'Az/2 - t b'z + t log Z >= `min_energy`, for each row (z, t) of `points`.

    t is 1 if z is a mode, and 0 if z is a direction.
    """

    points: Array
    min_energy: Array

    def compute_slack(self, model: Target, log_z: float) -> Array:
        """Return each constraint's slack under `model` and its `log_z`: negative if violated."""
        z, t = self.points[:, :-1], self.points[:, -1]
        return np.vecdot(z @ model.A[0], z) / 2 - t * (z @ model.b[0] - log_z) - self.min_energy

    def concatenate_planes(self, other: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))


class StepConstraints(NamedTuple):
    """Cutting planes in step coordinates: `normals` @ step >= `bounds`, with unit normals."""

    normals: Array
    bounds: Array

    def compute_slack(self, step: Array) -> Array:
        """Return each constraint's slack at `step`: negative if violated."""
        return self.normals @ step - self.bounds

    def concatenate_planes(self, other: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))

    def project_step(self, step: Array) -> Array:
        """Return the feasible step nearest to `step`, by growing an active set of constraints."""
        violation, projected = -self.compute_slack(step), step
        active = np.zeros(len(violation), dtype=bool)
        while (violated := (self.compute_slack(projected) < -1e-9) & ~active).any():
            active |= violated
            normals = self.normals[active]
            cholesky = np.linalg.cholesky(normals @ normals.T + 1e-10 * np.eye(len(normals)))
            rhs = linalg.solve_triangular(cholesky, violation[active], lower=True)
            projected = step + optimize.nnls(cholesky.T, rhs, maxiter=100 * len(rhs))[0] @ normals
        return projected
