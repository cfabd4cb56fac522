"""The `RectifiedGaussian` random variable: its Op, forward sampling and transforms."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.shape_utils import maybe_resize, rv_size_is_none
from pymc.logprob.transform_value import TransformedValue
from pymc.logprob.transforms import LogTransform
from pymc.pytensorf import floatX, normalize_rng_param
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_nnbm.compat import (
    dispatch_default_transform,
    dispatch_logprob,
    dispatch_support_point,
    dispatch_vectorize_node,
    draw_seed,
)
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.copositivity import check_normalizable
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.units import rescale_narrow_box
from pymc_nnbm.distributions import log_density
from pymc_nnbm.distributions.constrained import ConstrainedDraw, ConstrainedTransform
from pymc_nnbm.distributions.log_density import Parameters
from pymc_nnbm.distributions.matrices import Dense, Diagonal, SymbolicMatrix
from pymc_nnbm.distributions.ops.batching import vectorize_random_variable
from pymc_nnbm.distributions.ops.callbacks import DrawOp
from pymc_nnbm.distributions.scale import get_constant_entries
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.sampling.forward import IndependentSampler, arrange_draws
from pymc_nnbm.validation import inputs


@lru_cache(maxsize=8)
def _build_forward_sampler(unvalidated: Target) -> tuple[IndependentSampler, Array]:
    """Validate the target. Return a sampler of it, and the `unit` that scales its draws to x."""
    bounds = inputs.validate_bounds(
        unvalidated.support.lower, unvalidated.support.upper, unvalidated.n
    )
    target = Target.from_arrays(
        inputs.validate_symmetric("A", unvalidated.A),
        inputs.validate_array("b", unvalidated.b),
        *bounds,
    )
    check_normalizable(target)
    target, unit = rescale_narrow_box(target)
    return IndependentSampler(target), unit


class Draw(DrawOp):
    """Independent draws in one call. Inputs: a shape template, a seed, A's arrays, b and bounds."""

    __props__ = ("storage",)

    def __init__(self, storage: type[SymbolicMatrix]) -> None:
        self.storage = storage

    def compute_outputs(self, *arguments: Array) -> tuple[Array, ...]:
        template, seed, *parameters = arguments
        if not template.size:
            return (template,)
        values, scale = self.storage.standardize_values(*parameters)
        target, batch_shape = self.storage.build_target(*values)
        # Each distinct row of parameters is set up once, however often `template` repeats it.
        row_shape = template.shape if self.storage is Diagonal else template.shape[:-1]
        sampler, unit = _build_forward_sampler(target)
        draws = unit * sampler.draw_independent(
            template.size // (target.rows * target.n), np.random.default_rng(seed)
        )
        return (scale * arrange_draws(draws, batch_shape, row_shape).reshape(template.shape),)


def build_draws(parameters: Parameters, template: Any, seed: Any) -> TensorVariable:
    """Return symbolic draws for `parameters`, with the shape of `template`."""
    matrix, origin = parameters.matrix, parameters.origin
    if (region := parameters.region) is not None:
        draw_op = ConstrainedDraw(region, parameters.centered)
        return floatX(draw_op(template, seed, matrix.dense, *parameters.inputs[-3:]))
    if parameters.centered:
        origin = pt.clip(parameters.location, parameters.lower, parameters.upper)
    draws = Draw(type(matrix))(template, seed, *matrix.arrays, *parameters.shift_origin(origin))
    if origin is not None:
        draws = pt.clip(origin + draws, parameters.lower, parameters.upper)
    return floatX(draws)


class RectifiedGaussianRV(SymbolicRandomVariable):
    """Inputs: the generator, the size, A as represented by `storage`, b, lower and upper.

    If `centered`, mu replaces b. `named` is true for a variable of a model, which cannot be a
    component of another distribution. `region` holds any linear constraints.
    """

    name = "RectifiedGaussian"
    extended_signature = "[rng],[size],(n,n),(n),(n),(n)->[rng],(n)"
    _print_name = ("RectifiedGaussian", r"\operatorname{RectifiedGaussian}")

    storage: type[SymbolicMatrix]
    centered: bool
    named: bool
    region: Region | None = None

    @classmethod
    def rv_op(
        cls,
        *parameters: Any,
        storage: type[SymbolicMatrix] = Dense,
        centered: bool = False,
        named: bool = False,
        region: Region | None = None,
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        outer = [pt.as_tensor(v) for v in parameters]
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        inner_rng, inner_size, *inner = (v.type() for v in (rng, size, *outer))
        matrix, (location, lower, upper) = storage(*inner[:-3]), inner[-3:]
        if rv_size_is_none(size):
            template = pt.zeros_like(matrix.diagonal + location + lower + upper)
        else:
            static_shape = pt.zeros((*size, outer[-3].shape[-1])).type.shape
            template = pt.specify_shape(pt.zeros((*inner_size, location.shape[-1])), static_shape)
        next_rng, seed = draw_seed(inner_rng)
        op = cls(
            inputs=[inner_rng, inner_size, *inner],
            outputs=[
                next_rng,
                build_draws(
                    Parameters(matrix, location, lower, upper, centered, region), template, seed
                ),
            ],
            extended_signature=f"[rng],[size],{matrix.signature},(n),(n),(n)->[rng],(n)",
        )
        op.storage, op.centered, op.named, op.region = storage, centered, named, region
        return op(rng, size, *outer)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(
            *args,
            storage=self.storage,
            centered=self.centered,
            named=self.named,
            region=self.region,
            **kwargs,
        )

    def get_parameters(self, *node_inputs: Any) -> Parameters:
        *matrix, location, lower, upper = node_inputs[2:]
        return Parameters(self.storage(*matrix), location, lower, upper, self.centered, self.region)

    def build_logp_terms(self, value: Any, *node_inputs: Any) -> list[TensorVariable]:
        """Return arrays whose entries sum to logp, for an in-box `value` of the variable's shape.

        A constant that depends on no free variable is omitted. The terms in `value` use only sums
        and products. If any parameter is free, the last array holds -log Z, which is infinite or
        NaN where the parameters are invalid.
        """
        return log_density.build_logp_terms(self.get_parameters(*node_inputs), value)

    def is_definite(self, node: Apply) -> bool:
        """Return whether the A of `node` is provably positive definite."""
        return self.get_parameters(*node.inputs).is_definite()


dispatch_vectorize_node.register(RectifiedGaussianRV, vectorize_random_variable)


@dispatch_logprob.register(RectifiedGaussianRV)
def _compute_logp(op: RectifiedGaussianRV, values: Any, *node_inputs: Any, **kwargs: Any) -> Any:
    (value,) = values
    # Only the joint density of a model, in the unconstrained space, transforms a value.
    transformed = bool(value.owner) and isinstance(value.owner.op, TransformedValue)
    for_sampler = op.named and (transformed or getattr(value.tag, "for_sampler", False))
    logp = log_density.compute_logp(op.get_parameters(*node_inputs), value, for_sampler=for_sampler)
    return maybe_resize(logp, node_inputs[1])


@dispatch_support_point.register(RectifiedGaussianRV)
def _compute_support_point(op: RectifiedGaussianRV, rv: Any, *node_inputs: Any) -> Any:
    return pt.broadcast_to(
        op.get_parameters(*node_inputs).compute_support_point(), rv.shape
    ).astype(rv.dtype)


def is_rectified_gaussian(variable: Any) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RectifiedGaussianRV)


def _is_mixture_component(variable: Any) -> bool:
    return is_rectified_gaussian(variable) or (
        bool(variable.owner) and isinstance(variable.owner.op, MixtureRV)
    )


def _get_bounds(node_inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Return lower and upper of a `RectifiedGaussian`, its imputed entries or a nested mixture.

    A transform receives `node_inputs` but not the Op, so the case is inferred from the inputs.
    """
    if len(node_inputs) == 2:
        full_rv, mask = node_inputs
        return tuple(pt.broadcast_to(v, full_rv.shape)[mask] for v in full_rv.owner.inputs[-2:])
    if not all(map(_is_mixture_component, node_inputs[2:])):
        return node_inputs[-2], node_inputs[-1]
    component_bounds = zip(
        *(_get_bounds(component.owner.inputs) for component in node_inputs[2:]), strict=True
    )
    lower, upper = (
        pt.concatenate([v.reshape((-1, v.shape[-1])) for v in bounds])
        for bounds in component_bounds
    )
    return lower.min(0), upper.max(0)


class PositiveTransform(LogTransform):
    """log x, with the Jacobian summed over a row. `pm.Mixture` keeps subclasses of this base."""

    ndim_supp = 1

    def log_jac_det(self, value: Any, *node_inputs: Any) -> Any:
        return value.sum(-1)


class BoxTransform(LogTransform):
    """For each coordinate: log-odds for two finite bounds, log distance for one, or the identity.

    If zero lies strictly between the bounds, the result is shifted so that zero maps to zero.
    Values near zero then keep their precision, however distant the bounds are.
    """

    name = "interval"
    ndim_supp = 1

    @staticmethod
    def _classify_bounds(node_inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return (has_lower, has_upper, lower, upper, width) for each coordinate.

        Infinite values are replaced, because untaken branches would propagate NaN gradients.
        """
        lower, upper = (floatX(v) for v in _get_bounds(node_inputs))
        has_lower, has_upper = ~pt.isinf(lower), ~pt.isinf(upper)
        lower, upper = pt.switch(has_lower, lower, 0), pt.switch(has_upper, upper, 0)
        return (
            has_lower,
            has_upper,
            lower,
            upper,
            pt.switch(has_lower & has_upper, upper - lower, 1),
        )

    @staticmethod
    def _find_straddling_bounds(node_inputs: tuple[Any, ...]) -> tuple[Any, Any, Any] | None:
        """Return where constant bounds straddle zero, and 1 / |lower| and 1 / |upper|, or None.

        Variable bounds always use the unshifted formula, so the transform is continuous in them.
        """
        lower, upper = map(get_constant_entries, _get_bounds(node_inputs))
        if lower is None or upper is None:
            return None
        straddles = (lower < 0) & (upper > 0) & (np.isfinite(lower) | np.isfinite(upper))
        rates = [floatX(1 / np.where(straddles, np.abs(v), 1)) for v in (lower, upper)]
        return (straddles, rates[0], rates[1]) if straddles.any() else None

    def forward(self, value: Any, *node_inputs: Any) -> Any:
        has_lower, has_upper, lower, upper, _ = self._classify_bounds(node_inputs)
        odds = pt.switch(has_lower, value - lower, 1) / pt.switch(has_upper, upper - value, 1)
        result = pt.switch(has_lower | has_upper, pt.log(odds), value)
        if straddling := self._find_straddling_bounds(node_inputs):
            straddles, lower_rate, upper_rate = straddling
            x = pt.switch(straddles, value, 0)
            return pt.switch(
                straddles, pt.log1p(x * lower_rate) - pt.log1p(-x * upper_rate), result
            )
        return result

    def backward(self, value: Any, *node_inputs: Any) -> Any:
        has_lower, has_upper, lower, upper, width = self._classify_bounds(node_inputs)
        distance = pt.exp(pt.switch(has_lower ^ has_upper, pt.switch(has_lower, value, -value), 0))
        two_sided = pt.switch(
            value < 0, lower + width * pt.sigmoid(value), upper - width * pt.sigmoid(-value)
        )
        result = pt.switch(
            has_lower,
            pt.switch(has_upper, two_sided, lower + distance),
            pt.switch(has_upper, upper - distance, value),
        )
        if straddling := self._find_straddling_bounds(node_inputs):
            straddles, lower_rate, upper_rate = straddling
            negative_value, negated_positive_value = (
                pt.switch(value < 0, value, 0),
                pt.switch(value < 0, 0, -value),
            )
            scale = lower_rate * pt.exp(negated_positive_value) + upper_rate * pt.exp(
                negative_value
            )
            x = (pt.expm1(negative_value) - pt.expm1(negated_positive_value)) / scale
            return pt.switch(straddles, pt.clip(x, *map(floatX, _get_bounds(node_inputs))), result)
        return result

    def log_jac_det(self, value: Any, *node_inputs: Any) -> Any:
        has_lower, has_upper, _, _, width = self._classify_bounds(node_inputs)
        if straddling := self._find_straddling_bounds(node_inputs):
            lower_rate, upper_rate = (np.where(v > 0, v, 1) for v in straddling[1:])
            value = value + np.log(upper_rate) - np.log(lower_rate)
        two_sided = pt.log(width) - pt.softplus(value) - pt.softplus(-value)
        return pt.switch(
            has_lower, pt.switch(has_upper, two_sided, value), pt.switch(has_upper, -value, 0)
        ).sum(-1)


def select_box_transform(lower: Any, upper: Any) -> LogTransform:
    """Return `PositiveTransform` if the bounds are constant 0 and inf, else `BoxTransform`."""
    lower, upper = get_constant_entries(lower), get_constant_entries(upper)
    is_orthant = np.all(lower == 0) and np.all(upper == np.inf)
    return PositiveTransform() if is_orthant else BoxTransform()


@dispatch_default_transform.register(RectifiedGaussianRV)
def _select_default_transform(op: Any, rv: Any) -> Any:
    return (
        ConstrainedTransform(op.region)
        if op.region
        else select_box_transform(*rv.owner.inputs[-2:])
    )
