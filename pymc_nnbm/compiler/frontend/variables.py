"""A model's free variables: shapes, bounds, and conversion to and from PyMC's values."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pytensor.graph.traversal import ancestors

from pymc_nnbm.compat import copy_dims, dispatch_default_transform
from pymc_nnbm.compiler.analysis.folding import inline_graph
from pymc_nnbm.compiler.analysis.shapes import find_shape_queries
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.distributions.constrained import ConstrainedTransform, get_tolerance
from pymc_nnbm.distributions.scale import INTERPRETED, is_fixed
from pymc_nnbm.distributions.variable import BoxTransform, PositiveTransform, is_rectified_gaussian
from pymc_nnbm.kernels.runtime.jit import Array

Point = dict[str, Array]
BOX_TRANSFORMS = LogTransform | LogOddsTransform | IntervalTransform


def has_default_support(model: Any, rv: Any) -> bool:
    """Return whether the transform of the `RectifiedGaussian` `rv` preserves its support.

    Other transforms, such as `ordered`, change the support.
    """
    return isinstance(
        model.rvs_to_transforms.get(rv),
        PositiveTransform | BoxTransform | ConstrainedTransform | None,
    )


def _get_region(model: Any, rv: Any) -> Region | None:
    """Return the constraint region of `rv`, or None if it has none or its transform changes it."""
    return (
        rv.owner.op.region if is_rectified_gaussian(rv) and has_default_support(model, rv) else None
    )


class PointFunction:
    """An interpreted function of `explicit` inputs that reads other variables from a point."""

    def __init__(self, model: Any, explicit: list[Any], outputs: list[Any]) -> None:
        outputs = model.replace_rvs_by_values(outputs)
        point_inputs = [
            v for v in ancestors(outputs) if v in model.values_to_rvs and v in model.value_vars
        ]
        self._point_inputs = [(v.name, v.dtype) for v in point_inputs]
        self._function = pytensor.function(
            [*explicit, *point_inputs],
            outputs,
            INTERPRETED,
            on_unused_input="ignore",
            trust_input=True,
        )

    def __call__(self, point: Point, *explicit: Array) -> list[Array]:
        with np.errstate(all="ignore"):
            return self._function(
                *explicit, *[np.asarray(point[k], t) for k, t in self._point_inputs]
            )


class FreeVariable:
    """A free variable, as the float64 `sampler_input`: x if it `is_boxed`, else PyMC's value.

    A boxed variable has no transform except the one that enforces its bounds, which are constant
    unless it is a `RectifiedGaussian`. If it has a `region`, the region's coordinates w replace x
    in `sampler_input`, `shape`, `compute_bounds` and `read_value`.
    """

    concentration: Array | None = None

    def __init__(self, model: Any, rv: Any, shape: tuple[int, ...]) -> None:
        self.region = _get_region(model, rv)
        shape = shape if self.region is None else (*shape[:-1], self.region.dimension)
        self.model, self.rv, self.value, self.shape = model, rv, model.rvs_to_values[rv], shape
        self.name = self.value.name
        self.is_continuous = "float" in self.value.dtype
        self.sampler_input = pt.TensorType("float64", shape)(rv.name)
        self.transform = model.rvs_to_transforms[rv]
        self.is_boxed = self.is_continuous
        self.bound_transform: Any = self.transform or (
            self.is_boxed and dispatch_default_transform(rv.owner.op, rv)
        )
        self.bound_transform = self.bound_transform if self.region is None else None
        if not isinstance(rv.type, pt.TensorType):
            # `pymc.dims` defines separate transforms. These two have unlabeled equivalents.
            equivalents = {"LogTransform": LogTransform(), "LogOddsTransform": LogOddsTransform()}
            self.bound_transform = equivalents.get(
                type(self.bound_transform).__name__, self.bound_transform
            )
        if self.is_boxed and self.bound_transform:
            self.is_boxed = isinstance(self.bound_transform, BOX_TRANSFORMS) and (
                is_rectified_gaussian(rv) or all(map(is_fixed, self._bound_graphs))
            )
        self.is_boxed &= not is_rectified_gaussian(rv) or has_default_support(model, rv)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_in_simplices(self) -> bool:
        """Whether it is a Dirichlet variable with a coordinate for each weight."""
        return self.concentration is not None and self.region is None

    def build_prior_terms(self) -> list[Any] | None:
        """Return the terms in `placeholder` that replace PyMC's logp, or None to keep that."""
        return None

    @cached_property
    def placeholder(self) -> Any:
        """The input that represents this variable while PyMC builds the log density."""
        placeholder = (self.rv if self.is_boxed else self.value).type()
        # The sampler needs no additive constant, such as an expensive fixed log Z.
        placeholder.tag.for_sampler = True
        return placeholder

    @property
    def placeholder_graph(self) -> Any:
        """The graph of `sampler_input` that replaces `placeholder` in the log density."""
        x = self.sampler_input
        if self.region is not None:
            x = pt.dot(x, self.region.N.T) + self.region.offset
        return copy_dims(self.placeholder, x.astype(self.placeholder.dtype))

    @cached_property
    def _bound_graphs(self) -> list[Any]:
        """The two symbolic bounds. A decreasing transform yields the upper bound first."""
        if self.region is not None:
            return [pt.constant(v[0], dtype="float64") for v in self.region.support.arrays]
        if is_rectified_gaussian(self.rv):
            return self.rv.owner.inputs[-2:]
        infinities = [pt.constant(np.full(self.shape, v)) for v in (-np.inf, np.inf)]
        return (
            [self.bound_transform.backward(v, *self.rv.owner.inputs) for v in infinities]
            if self.bound_transform
            else infinities
        )

    @property
    def has_fixed_transform(self) -> bool:
        """Whether it has no `region`, and a transform that depends on no other variable."""
        reads_bounds = isinstance(self.bound_transform, IntervalTransform | BoxTransform)
        return self.region is None and (not reads_bounds or all(map(is_fixed, self._bound_graphs)))

    @property
    def bound_parents(self) -> set[Any]:
        """The free variables on which the bounds depend."""
        free_rvs = self.model.free_RVs
        bound_graphs = self._bound_graphs if self.is_boxed else []
        return set(free_rvs).intersection(
            ancestors(bound_graphs, [*free_rvs, *find_shape_queries(bound_graphs)])
        )

    @cached_property
    def _bounds_function(self) -> PointFunction:
        return PointFunction(self.model, [], self._bound_graphs)

    def compute_bounds(self, point: Point) -> tuple[Array, Array]:
        """Return the lower and upper bounds at `point`, each of shape `self.shape`."""
        if not self.is_boxed:
            return np.full(self.shape, -np.inf), np.full(self.shape, np.inf)
        first, second = (
            np.broadcast_to(v, self.shape).astype(float) for v in self._bounds_function(point)
        )
        return (
            (first, second)
            if is_rectified_gaussian(self.rv)
            else (np.fmin(first, second), np.fmax(first, second))
        )

    def clip_to_interior(self, point: Point, values: Array) -> Array:
        """Clip `values` (..., size) to lie strictly within the bounds at `point`.

        A value on a bound would transform to inf and invalidate logp.
        """
        lower, upper = (v.ravel() for v in self.compute_bounds(point))
        return np.clip(values, np.nextafter(lower, np.inf), np.nextafter(upper, -np.inf))

    def build_unconstrained_input(self) -> tuple[Any, Any, Any]:
        """Return a new unconstrained input, `sampler_input` as its graph, and the log Jacobian."""
        unconstrained = self.sampler_input.type(self.name)
        if self.region is not None:
            constrained, jacobian = self.region.bijection.to_constrained(unconstrained, pt)
            return unconstrained, pt.specify_shape(constrained, self.shape), jacobian
        if not (self.is_boxed and self.bound_transform):
            return unconstrained, unconstrained, pt.constant(0.0)
        methods = self.bound_transform.backward, self.bound_transform.log_jac_det
        constrained, jacobian = inline_graph(
            [method(unconstrained, *self.rv.owner.inputs) for method in methods]
        )
        return unconstrained, pt.specify_shape(constrained.astype("float64"), self.shape), jacobian

    @cached_property
    def _transform_functions(self) -> list[PointFunction]:
        """The backward and forward transforms, for batches of shape (count, *shape)."""
        batch, inputs = pt.tensor(dtype="float64", shape=(None, *self.shape)), self.rv.owner.inputs
        methods = self.bound_transform.backward, self.bound_transform.forward
        return [PointFunction(self.model, [batch], [method(batch, *inputs)]) for method in methods]

    def convert_values(
        self, point: Point, values: Array, from_unconstrained: bool, to_unconstrained: bool
    ) -> Array:
        """Convert `values` (count, *shape) between the constrained and unconstrained spaces."""
        if from_unconstrained != to_unconstrained and self.region is not None:
            bijection, rows = self.region.bijection, values.reshape(-1, self.region.dimension)
            if to_unconstrained:
                return bijection.to_unconstrained(rows).reshape(values.shape)
            return self.region.support.project_point(bijection.to_constrained(rows)[0]).reshape(
                values.shape
            )
        if from_unconstrained == to_unconstrained or not (self.is_boxed and self.bound_transform):
            return values
        return self._transform_functions[to_unconstrained](
            point, np.ascontiguousarray(values, dtype=float)
        )[0]

    def read_value(self, point: Point, unconstrained: bool) -> Array:
        """Return the value (size,) at `point`, in the `unconstrained` space or else as x.

        Untransformed rows that violate the constraints of `region` are NaN.
        """
        value = np.array(point[self.name], dtype=float)[None]
        if self.region is not None and self.transform is None:
            x = value.reshape(-1, value.shape[-1])
            violated = self.region.find_violations(x, get_tolerance(self.value.dtype))
            value = np.where(violated.any(1)[:, None], np.nan, self.region.to_reduced(x))
        return self.convert_values(point, value, self.transform is not None, unconstrained).ravel()

    def to_model_values(self, point: Point, values: Array, unconstrained: bool) -> Array:
        """Convert `values` (count, size), `unconstrained` or else x, to PyMC's value variable."""
        values = values.reshape(len(values), *self.shape)
        values = self.convert_values(point, values, unconstrained, self.transform is not None)
        if self.region is not None and self.transform is None:
            values = self.region.to_original(values)
        return values.astype(self.value.dtype)
