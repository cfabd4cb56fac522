"""The log density of `RectifiedGaussian`, built from the inputs of its node.

x is always expressed relative to an origin c, as y = x - c. The density is then exp(-y'Ay/2 + g'y)
/ Z, where g is the gradient of the log density at c, and Z is the integral over the shifted box.
With c near the mode no term is large, so logp avoids cancellation far from zero.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.target import MAX_DENSE
from pymc_nnbm.distributions.constrained import ConstrainedLogZ, is_feasible
from pymc_nnbm.distributions.matrices import Dense, Diagonal, SymbolicMatrix
from pymc_nnbm.distributions.ops.log_z import Center, LogZ, build_batch_template
from pymc_nnbm.distributions.scale import (
    fold_constants,
    get_constant_entries,
    get_fixed_value,
    is_fixed,
    is_zero,
)
from pymc_nnbm.distributions.signs import is_positive
from pymc_nnbm.distributions.sparse import Sparse
from pymc_nnbm.distributions.univariate import compute_log_mass

# Up to this n, dense algebra is cheap, and log Z takes seconds at most.
MAX_SMALL_SIZE = 500
# The same limit for one unbatched problem with inequalities that do not reduce to a box.
_MAX_SMALL_SIZE_WITH_INEQUALITIES = 20


def _subtract_origin(x: Any, origin: Any) -> TensorVariable:
    return x if origin is None else x - origin


def _get_axis_length(x: Any, axis: int) -> Any:
    """Return the length of `axis`, as an int if static so that it adds no dependency on `x`."""
    return x.type.shape[axis] or x.shape[axis]


def _scale_by_broadcast_count(term: Any, value: Any, ndim: int) -> TensorVariable:
    """Scale `term` so that it sums as if broadcast against the first `ndim` axes of `value`."""
    term = pt.atleast_Nd(term, n=ndim) if ndim else term
    broadcast_axes = [axis for axis in range(ndim) if term.type.broadcastable[axis - ndim]]
    return math.prod((_get_axis_length(value, axis) for axis in broadcast_axes), start=term)


class Parameters(NamedTuple):
    """A node's parameters. `location` is mu if `centered` (A is then definite), and b otherwise."""

    matrix: SymbolicMatrix
    location: TensorVariable
    lower: TensorVariable
    upper: TensorVariable
    centered: bool
    region: Region | None = None

    @property
    def inputs(self) -> tuple[Any, ...]:
        return *self.matrix.inputs, self.location, self.lower, self.upper

    @property
    def origin(self) -> TensorVariable | None:
        """mu, or None if mu is zero or the variable is not `centered`."""
        return self.location if self.centered and not is_zero(self.location) else None

    @property
    def is_fixed(self) -> bool:
        return all(map(is_fixed, self.inputs))

    @property
    def is_cone(self) -> bool:
        """Whether the linear term and the support are invariant to scaling x about `origin`."""
        location, *bounds = (get_constant_entries(v) for v in self.inputs[-3:])
        if location is None or (location.any() and not self.centered):
            return False
        if self.region is not None:
            return self.region.is_cone(location + np.zeros(len(self.region.unit)))
        return all(v is not None and ((v == location) | np.isinf(v)).all() for v in bounds)

    def extract_scales(self) -> "tuple[Parameters, TensorVariable] | None":
        """Return (fixed parameters, log Z minus their log Z) if the free variables only rescale x.

        Otherwise return None. For A = tau Q on a cone the offset is -n log(tau) / 2, so one
        estimate of log Z covers every tau.
        """
        if self.is_fixed:
            return self, pt.constant(0.0, dtype="float64")
        decomposition = self.matrix.extract_scales() if self.is_cone else None
        if decomposition is None or not is_positive(decomposition[0].diagonal):
            return None
        if self.region is not None:
            if len(decomposition[1]) > 1:
                return None
            decomposition = decomposition[0], [(decomposition[1][0][0], self.region.dimension)]
        offsets = [
            pt.switch(s > 0, -count / 2 * pt.log(s), np.inf) for s, count in decomposition[1]
        ]
        return self._replace(matrix=decomposition[0]), pt.add(*offsets)

    @property
    def size(self) -> int:
        """The dimension n, or 0 if it is not known yet."""
        known = get_fixed_value(self.matrix.n)
        return 0 if known is None else int(known)

    @property
    def has_costly_constant(self) -> bool:
        """Whether log Z is a constant that is slow to estimate, plus a closed-form offset."""
        costly = self.size > MAX_SMALL_SIZE and (
            bool(self.region) or not isinstance(self.matrix, Diagonal)
        )
        if self.region is not None and self.region.support.inequalities is not None:
            template = build_batch_template(self.matrix.diagonal[..., None], *self.inputs[-3:])
            costly = self.size > _MAX_SMALL_SIZE_WITH_INEQUALITIES or not all(
                template.type.broadcastable
            )
        return costly and self.extract_scales() is not None

    def compute_gradient(self, origin: Any) -> TensorVariable | None:
        """Return the gradient of the log density at `origin`, or None if it is provably zero."""
        if origin is self.origin:
            return None if self.centered or is_zero(self.location) else self.location
        if self.centered:
            return self.matrix.multiply_vectors(self.location - origin)
        return self.location - self.matrix.multiply_vectors(origin)

    def shift_origin(self, origin: Any) -> tuple[TensorVariable, ...]:
        """Return b, lower and upper of the distribution of x - `origin`."""
        gradient = self.compute_gradient(origin)
        gradient = pt.zeros(self.location.shape[-1:]) if gradient is None else gradient
        return gradient, _subtract_origin(self.lower, origin), _subtract_origin(self.upper, origin)

    def build_exponent_terms(
        self, value: Any, origin: Any, *, by_row: bool = False
    ) -> list[TensorVariable]:
        """Return arrays that sum to the log density at `value` minus the log density at `origin`.

        They have shape (..., n), or are summed over the last axis if `by_row`.
        """
        y, gradient = _subtract_origin(value, origin), self.compute_gradient(origin)
        terms = [
            (-0.5 * scale) * (products.sum(-1) if by_row else products)
            for scale, products in self.matrix.build_quadratic_terms(y)
        ]
        if gradient is not None:
            terms.append((gradient * y).sum(-1) if by_row else gradient * y)
        return terms

    def is_definite(self) -> bool:
        """Return whether A is positive definite for every valid value of the free variables."""
        if self.centered:
            return True
        scale, unscaled = self.matrix.split_signed_scale()
        # Along an unbounded coordinate, Z is finite only if the curvature is positive.
        width = get_fixed_value(self.upper - self.lower)
        is_unbounded = np.zeros(1, bool) if width is None else np.isinf(width)
        if not all(map(is_fixed, unscaled.inputs)):
            if decomposition := self.matrix.extract_scales():
                return (
                    all(is_positive(s) for s, _ in decomposition[1])
                    and decomposition[0].is_definite()
                )
            return isinstance(unscaled, Diagonal) and (
                bool(is_unbounded.all()) or is_positive(self.matrix.diagonal)
            )
        if not unscaled.is_definite():
            return False
        return is_positive(scale) or (not is_fixed(scale) and bool(is_unbounded.any(-1).all()))

    def compute_support_point(self) -> TensorVariable:
        """Return an initial point: each coordinate's mode, about one scale inside the bounds."""
        if self.region is not None:
            return pt.as_tensor(self.region.point)
        curvature = pt.maximum(self.matrix.diagonal, 0)
        lower, upper, location = self.lower, self.upper, self.location
        mode = location if self.centered else pt.switch(curvature > 0, location / curvature, 0)
        nearest = pt.clip(mode, lower, upper)
        gradient = curvature * (mode - nearest) if self.centered else location - curvature * nearest
        rate = pt.sqrt(curvature) + pt.abs(gradient)
        margin = pt.minimum(pt.switch(rate > 0, 1 / rate, 1), (upper - lower) / 2)
        return pt.clip(mode, lower + margin, upper - margin)


def _count_known_rows(value: Any) -> int:
    """Return the number of rows of `value` (..., n). An axis of unknown length counts as 1."""
    shape: Any = (
        get_fixed_value(value.shape) if is_fixed(value) else [k or 1 for k in value.type.shape]
    )
    return math.prod(map(int, shape[:-1]))


def _count_sharing_rows(inputs: tuple[Any, ...], value: Any) -> TensorVariable:
    """Return how many rows of `value` share each row of the `inputs` A, b, lower and upper."""
    row_count = math.prod(_get_axis_length(value, axis) for axis in range(value.ndim - 1))
    return row_count // pt.maximum(build_batch_template(*inputs).size, 1)


def _build_fixed_log_z(parameters: Parameters, origin: Any, value: Any) -> TensorVariable:
    """Return log Z for fixed `parameters`, relative to `origin`.

    The rows of `value` are counted at graph construction, so that log Z can be constant-folded.
    """
    if parameters.size > MAX_DENSE:
        raise ValueError(
            f"A normalized logp is unavailable at n = {parameters.size}: log Z is estimated up to "
            f"n = {MAX_DENSE}. A free variable with its default transform can still be sampled. "
            "In other cases, write the density up to a constant as a pm.Potential. For "
            "A = tau * Q on x >= 0, that is n log(tau) / 2 - tau x'Qx / 2."
        )
    log_z_op = LogZ(fixed=True, definite=parameters.centered)
    return log_z_op(
        parameters.matrix.dense, *parameters.shift_origin(origin), _count_known_rows(value)
    )


def _build_smooth_log_z(parameters: Parameters, origin: Any, value: Any) -> TensorVariable:
    """Return a differentiable log Z, accurate enough for the rows of `value` that share it."""
    if isinstance(parameters.matrix, Sparse):
        raise ValueError(
            "log Z depends on the unknown parameters, which for a sparse A is supported up to "
            f"n = {MAX_SMALL_SIZE}, not {parameters.size}. For larger n, the only free variable "
            "may be one scale of the whole matrix, as in tau * (Q1 + 0.1 * Q2), or one for each "
            "of several blocks that share no coordinate. b must then be 0 and the bounds 0 or "
            "infinite."
        )
    inputs = parameters.matrix.dense, *parameters.shift_origin(origin)
    log_z_op = LogZ(fixed=False, definite=parameters.centered)
    return log_z_op(*inputs, _count_sharing_rows(inputs, value))


def _build_constrained_log_z(
    parameters: Parameters, region: Region, value: Any
) -> tuple[Any, TensorVariable]:
    """Return an origin and log Z over `region`, as `_build_normalizer` without its last axis."""
    if (decomposition := parameters.extract_scales()) is not None:
        log_z_op = ConstrainedLogZ(region, parameters.centered, fixed=True)
        log_z = log_z_op(
            decomposition[0].matrix.dense, *parameters.inputs[-3:], _count_known_rows(value)
        )
        return parameters.origin, log_z + decomposition[1]
    if region.support.inequalities is not None:
        inputs = parameters.matrix.dense, *parameters.inputs[-3:]
        log_z_op = ConstrainedLogZ(region, parameters.centered, fixed=False)
        return parameters.origin, log_z_op(*inputs, _count_sharing_rows(inputs, value))
    origin, (scale, unscaled) = pt.as_tensor(region.point), parameters.matrix.split_scale()
    A = fold_constants(region.N.T @ unscaled.dense @ region.N)
    box = region.support.shift_origin(region.point[None] @ region.M.T)
    b, (lower, upper) = (
        pt.dot(parameters.compute_gradient(origin), region.N),
        (pt.as_tensor(v[0]) for v in box.arrays),
    )
    reduced = Parameters(Dense(scale * fold_constants((A + A.mT) / 2)), b, lower, upper, False)
    return origin, _build_smooth_log_z(reduced, None, value) + region.log_jacobian


def _select_origin(parameters: Parameters) -> TensorVariable | None:
    """Return an origin near the mode, or None for zero."""
    origin = parameters.origin
    if parameters.is_cone or parameters.region is not None:
        return origin
    if isinstance(parameters.matrix, Sparse):
        return pt.clip(0.0 if origin is None else origin, parameters.lower, parameters.upper)
    point = Center()(parameters.matrix.dense, *parameters.shift_origin(origin))
    if origin is None:
        return point
    return disconnected_grad(pt.clip(origin + point, parameters.lower, parameters.upper))


def _build_normalizer(parameters: Parameters, value: Any) -> tuple[Any, TensorVariable]:
    """Return an origin near the mode, and log Z relative to that origin.

    The last axis of log Z has length n if A is diagonal and there is no region, and 1 otherwise.
    """
    if parameters.region is not None:
        origin, log_z = _build_constrained_log_z(parameters, parameters.region, value)
        return origin, log_z[..., None]
    if isinstance(parameters.matrix, Diagonal):
        return compute_log_mass(*parameters.inputs, centered=parameters.centered)
    origin = _select_origin(parameters)
    if (decomposition := parameters.extract_scales()) is None:
        return origin, _build_smooth_log_z(parameters, origin, value)[..., None]
    return origin, (_build_fixed_log_z(decomposition[0], origin, value) + decomposition[1])[
        ..., None
    ]


def build_logp_terms(parameters: Parameters, value: Any) -> list[TensorVariable]:
    """Return arrays whose entries sum to logp of a `value` in the box, up to a constant.

    The last array is -log Z. It is omitted if `parameters` are fixed.
    """
    terms = parameters.build_exponent_terms(value, parameters.origin)
    if parameters.is_fixed:
        return terms
    if (decomposition := parameters.extract_scales()) is not None:
        return [*terms, _scale_by_broadcast_count(-decomposition[1], value, value.ndim - 1)]
    mode, log_z = _build_normalizer(parameters, value)
    offset_terms = (
        []
        if mode is parameters.origin
        else parameters.build_exponent_terms(mode, parameters.origin)
    )
    if isinstance(parameters.matrix, Diagonal) and parameters.region is None:
        return [*terms, _scale_by_broadcast_count(-sum(offset_terms, log_z), value, value.ndim)]
    log_z = sum((term.sum(-1) for term in offset_terms), log_z[..., 0])
    return [*terms, _scale_by_broadcast_count(-log_z, value, value.ndim - 1)]


def compute_logp(parameters: Parameters, value: Any, *, for_sampler: bool) -> TensorVariable:
    """Return logp of each row of `value` (..., n): -inf off the support or for invalid parameters.

    If `for_sampler`, an expensive constant term of log Z is omitted, since sampling does not need
    it.
    """
    n = parameters.location.type.shape[-1]
    if not value.ndim or (None not in (n, value.type.shape[-1]) and value.type.shape[-1] != n):
        raise ValueError(f"The value has shape {value.type.shape}, but b has length {n}.")
    value = pt.specify_shape(value, (*value.type.shape[:-1], n or parameters.location.shape[-1]))
    if (
        for_sampler
        and parameters.has_costly_constant
        and (decomposition := parameters.extract_scales())
    ):
        origin, log_z = _select_origin(parameters), decomposition[1][None]
    else:
        origin, log_z = _build_normalizer(parameters, value)
    density = pt.add(*parameters.build_exponent_terms(value, origin, by_row=True)) - log_z.sum(-1)
    inside = (value >= parameters.lower) & (value <= parameters.upper) & ~pt.isinf(value)
    if parameters.region is not None:
        inside &= is_feasible(parameters.region, value)[..., None]
    return pt.switch(pt.all(inside & pt.neq(log_z, np.inf), axis=-1), density, -np.inf)
