"""The order of a model's values in a position, and the support of x in that order."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_nnbm.compiler.frontend.variables import FreeVariable, Point
from pymc_nnbm.density.density import Simplices
from pymc_nnbm.density.support import Inequalities, Support
from pymc_nnbm.kernels.runtime.jit import Array


class Layout(NamedTuple):
    """Defines position = (flat - origin)[order], where `flat` concatenates the `variables`.

    `is_unconstrained` marks the hyperparameters, which are stored in the unconstrained space.
    """

    variables: list[FreeVariable]
    is_unconstrained: list[bool]
    origin: Array
    order: Array

    def read_position(self, point: Point) -> Array:
        """Return the position that corresponds to PyMC's `point`."""
        flat = [
            v.read_value(point, unconstrained)
            for v, unconstrained in zip(self.variables, self.is_unconstrained, strict=True)
        ]
        return self.to_position(np.concatenate(flat))

    def to_position(self, flat: Array) -> Array:
        """Return the position for `flat`, the concatenated values of the variables."""
        return (flat - self.origin)[self.order]

    def to_flat_values(self, positions: Array) -> Array:
        """Return the concatenated values of the variables at `positions` (..., position_size)."""
        return positions[..., np.argsort(self.order)] + self.origin

    def split_positions(self, positions: Array) -> dict[FreeVariable, Array]:
        """Return each variable's values (count, size) at `positions` (count, position_size)."""
        flat = self.to_flat_values(positions)
        ends = np.cumsum([v.size for v in self.variables])[:-1]
        return dict(zip(self.variables, np.split(flat, ends, axis=1), strict=True))

    def build_support(self, point: Point, row_count: int, size: int) -> Support:
        """Return the support of x (size,) at `point`, in `row_count` rows that must share one F."""
        block_variables = self.variables[
            : np.searchsorted(np.cumsum([v.size for v in self.variables]), size) + 1
        ]
        order, flat_support = self.order[:size], build_flat_support(block_variables, point)
        flat_support = flat_support.shift_origin(self.origin[None, :size])
        lower, upper = (v[0, order].reshape(row_count, -1) for v in flat_support.arrays)
        inequalities = flat_support.inequalities and split_inequalities(
            flat_support.inequalities, order, row_count
        )
        return Support(
            lower,
            upper,
            inequalities,
            _build_monitored_forms(block_variables, order[: size // row_count]),
        )


def _build_monitored_forms(block_variables: list[FreeVariable], order: Array) -> Array | None:
    """Return the linear forms (k, len(order)) whose mixing the regions monitor, or None.

    `order` holds the flat indices of the first row of x.
    """
    forms, start = [], 0
    for v in block_variables:
        if v.region is not None and (region_forms := v.region.support.monitored_forms) is not None:
            index = order - start
            in_region = (index >= 0) & (index < v.region.dimension)
            forms.append(region_forms[:, index * in_region] * in_region)
        start += v.size
    return np.vstack(forms) if forms else None


def build_flat_support(block_variables: list[FreeVariable], point: Point) -> Support:
    """Return the support at `point` of the concatenated `block_variables`, as one row."""
    boxes = [
        Support.from_bounds(low.ravel(), high.ravel(), low.size)
        for low, high in (v.compute_bounds(point) for v in block_variables)
    ]
    lower, upper = map(np.hstack, zip(*(box.arrays for box in boxes), strict=True))
    region_inequalities = [
        v.region.support.inequalities if v.region else None for v in block_variables
    ]
    if not any(region_inequalities):
        return Support(lower, upper)
    blocks, arrays = [], []
    for v, box, inequalities in zip(block_variables, boxes, region_inequalities, strict=True):
        empty = sparse.csr_array((0, v.size)), np.zeros((1, 0)), np.zeros((1, 0))
        inequalities = inequalities or Inequalities(
            *empty, box.project_to_interior(np.zeros(1), np.ones(1))
        )
        repeat_count = v.size // inequalities.F.shape[1]
        blocks.append(sparse.kron(sparse.eye_array(repeat_count), inequalities.F, "csr"))
        arrays.append([np.tile(array, repeat_count) for array in inequalities.arrays])
    F = sparse.csr_array(sparse.block_diag(blocks))
    return Support(lower, upper, Inequalities(F, *map(np.hstack, zip(*arrays, strict=True))))


def build_simplices(block_variables: list[FreeVariable]) -> Simplices | None:
    """Return the `Simplices` of the concatenated `block_variables`, or None."""
    ranges, concentrations, start = [], np.zeros(sum(v.size for v in block_variables)), 0
    for v in block_variables:
        if v.is_in_simplices:
            ranges += [(k, k + v.shape[-1]) for k in range(start, start + v.size, v.shape[-1])]
            concentrations[start : start + v.size] = np.ravel(v.concentration)  # type: ignore[arg-type]
        start += v.size
    return Simplices(np.array(ranges), concentrations) if ranges else None


def split_inequalities(
    inequalities: Inequalities, order: Array, row_count: int
) -> Inequalities | None:
    """Return `inequalities` for x[order] in `row_count` rows, or None unless they share one F."""
    F, (count_per_row, leftover_count) = (
        inequalities.F[:, order],
        divmod(inequalities.F.shape[0], row_count),
    )
    inequality_order = np.argsort(
        F.indices[F.indptr[:-1]] // (len(order) // row_count), kind="stable"
    )
    F = F[inequality_order]
    first_block = F[:count_per_row, : len(order) // row_count]
    if (
        leftover_count
        or (F - sparse.kron(sparse.eye_array(row_count), first_block)).count_nonzero()
    ):
        return None
    lower, upper = (
        v[0, inequality_order].reshape(row_count, -1)
        for v in (inequalities.lower, inequalities.upper)
    )
    return Inequalities(
        first_block, lower, upper, inequalities.interior_point[0, order].reshape(row_count, -1)
    )
