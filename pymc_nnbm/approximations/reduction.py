"""A density under linear constraints, as a target in the coordinates of its region."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_nnbm.approximations.barrier import find_barrier_optimum
from pymc_nnbm.density.constraints.equilibration import multiply_without_residue
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.constraints.rows import ROUNDING_TOLERANCE
from pymc_nnbm.density.copositivity import (
    NotNormalizableError,
    check_normalizable,
    make_normalization_error,
)
from pymc_nnbm.density.linalg import add_diagonal, cholesky
from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array

# A peak this many standard deviations from the origin loses six digits of the energy.
_MAX_ORIGIN_DISTANCE = 1e3
# A step toward the mode is damped by this fraction of the barrier's curvature at its optimum.
_DAMPING, _MAX_STEPS = 1e-7, 30


class ReducedTarget(NamedTuple):
    """A normalizable `target` in w - `origin`, where w is the coordinate vector of `region`.

    The log density of x is that of `target` plus `log_density_offset`.
    """

    region: Region
    target: Target
    origin: Array
    log_density_offset: Array

    def to_reduced(self, x: Array) -> Array:
        """Map `x` to the nearest point in the support of `target`."""
        return self.target.support.project_point(self.region.to_reduced(x) - self.origin)

    def to_original(self, points: Array) -> Array:
        """Map `points` (..., rows, dimension) of `target` to x."""
        return self.region.to_original(points + self.origin)


class Quadratic(NamedTuple):
    """The log density b'x - x'Ax/2, or -(x - mu)'A(x - mu)/2 if it is `centered`.

    A is dense, and `vector` (rows, n) is b or mu.
    """

    matrix: Matrix
    vector: Array
    centered: bool

    @property
    def rows(self) -> int:
        return max(len(self.vector), len(self.matrix.entries))

    @property
    def peak_log_density(self) -> Array:
        """b'x - x'Ax/2 minus this log density, (rows,): mu'A mu / 2 if `centered`, otherwise 0."""
        vector = self.vector + np.zeros((self.rows, 1))
        return self.matrix.compute_half_quadratic(vector) if self.centered else np.zeros(self.rows)

    def take_row(self, k: int) -> "Quadratic":
        """Return row `k` as a batch of one."""
        vector = self.vector[k : k + 1] if len(self.vector) > 1 else self.vector
        return Quadratic(self.matrix.select_rows(slice(k, k + 1)), vector, self.centered)

    def _reduce_at_origin(self, region: Region, matrix: Matrix, origin: Array) -> ReducedTarget:
        """Return the target in w - `origin`, given its quadratic coefficient `matrix`."""
        x = region.offset + origin @ region.N.T + np.zeros((self.rows, 1))
        if self.centered:
            gradient, log_density_offset = (
                self.matrix.multiply_vectors(self.vector - x),
                -self.matrix.compute_half_quadratic(x - self.vector),
            )
        else:
            gradient = self.vector - self.matrix.multiply_vectors(x)
            log_density_offset = np.vecdot(x, self.vector + gradient) / 2
        target = Target(matrix, gradient @ region.N, region.support.shift_origin(origin))
        return ReducedTarget(region, target, origin, log_density_offset)

    def _change_coordinates(self, region: Region) -> ReducedTarget:
        """Return the target in the coordinates of `region`, with its origin at zero."""
        A, N = self.matrix.entries, region.N
        reduced_A = N.T @ A @ N
        # Rounding must not give a flat direction a small curvature of either sign.
        terms = np.einsum("rij,ij->rj", np.abs(A) @ np.abs(N), np.abs(N))
        flat = np.abs(reduced_A) <= 1e-15 * np.sqrt(terms[:, None] * terms[..., None])
        curved = ~flat.all(1)
        matrix = Matrix.from_array(
            (reduced_A + reduced_A.mT) / 2 * curved[:, None] * curved[..., None]
        )
        return self._reduce_at_origin(region, matrix, np.zeros((1, region.dimension)))

    def check_normalizable(self, region: Region) -> ReducedTarget:
        """Return the target on `region`, or raise with a recession direction in x."""
        reduced = self._change_coordinates(region)
        try:
            check_normalizable(reduced.target)
        except NotNormalizableError as error:
            direction = multiply_without_residue(region.N, error.direction, ROUNDING_TOLERANCE)
            raise make_normalization_error(direction, error.reason) from None
        return reduced

    def reduce_to_region(self, region: Region) -> ReducedTarget:
        """Return the normalizable target on `region`, with its origin moved to a distant peak.

        A single row gets the coordinates in which its nearest constraints are the bounds of the
        box.
        """
        reduced = self.check_normalizable(region)
        if not reduced.target.is_log_concave:
            return reduced
        peak = find_barrier_optimum(reduced.target)[0]
        x = region.offset + peak @ region.N.T
        if self.rows == 1 and region.support.inequalities is not None:
            region = region.recenter_box(x[0])
            candidate, candidate_peak = self._change_coordinates(region), x @ region.M.T
            if candidate.target.is_log_concave:
                reduced, peak = candidate, candidate_peak
        annotated_region = replace(reduced.region, point=x[0], precision=self.matrix.entries[0])
        reduced = reduced._replace(region=annotated_region)
        is_distant = np.abs(peak) > _MAX_ORIGIN_DISTANCE * reduced.target.length
        return (
            self._reduce_at_origin(reduced.region, reduced.target.matrix, peak)
            if is_distant.any()
            else reduced
        )


def find_constrained_mode(target: Target) -> Array:
    """Return the mode (1, n) of a log-concave, single-row `target` with inequalities.

    Each step of this proximal point method is a least-distance problem, which nonnegative least
    squares solves exactly (Lawson and Hanson 1974). The damping allows a singular A.
    """
    support, (x, tau) = target.support, find_barrier_optimum(target)
    precision = support.add_form_curvature(
        add_diagonal(target.A, 1e-14 * target.diagonal), _DAMPING * tau
    )
    inverse_factor = scipy.linalg.solve_triangular(
        cholesky(precision[0]), np.eye(target.n), lower=True
    )
    sign, limits = np.array([[1.0], [-1.0]]), np.concatenate(support.limits)
    finite = np.isfinite(limits)
    normals: Any = (sign[..., None] * support.compute_forms(inverse_factor).T)[finite]
    normal_lengths = np.linalg.norm(normals, axis=1)
    for _ in range(_MAX_STEPS):
        gradient = inverse_factor @ (target.b - target.multiply_vectors(x))[0]
        # The step is inverse_factor' (gradient + y), for the shortest y that keeps x feasible.
        violation = (
            (sign * (limits - support.compute_forms(x)))[finite] - normals @ gradient
        ) / normal_lengths
        gradient_norm = max(np.linalg.norm(gradient), 1e-300)
        system = np.vstack([normals.T / normal_lengths, np.maximum(violation / gradient_norm, -10)])
        active = (
            scipy.optimize.nnls(system, np.eye(len(system))[-1], maxiter=50 * len(normal_lengths))[
                0
            ]
            > 0
        )
        step = gradient @ inverse_factor
        # A solve and one refinement satisfy the active constraints to within rounding error.
        for _ in range(2 * active.any()):
            gap = (sign * (limits - support.compute_forms(x + step)))[finite] / normal_lengths
            correction = np.linalg.lstsq(system[:-1, active].T, gap[active], rcond=1e-12)[0]
            step = step + correction @ inverse_factor
        x = np.clip(x + step, support.lower, support.upper)
        if (np.abs(step) <= 1e-11 * target.length + 1e-14 * np.abs(x)).all():
            break
    return x
