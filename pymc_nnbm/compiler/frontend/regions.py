"""PyMC's own constrained variables as regions: `pm.Dirichlet`, and the `ordered` transform."""

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import Dirichlet
from pymc.distributions.transforms import Ordered
from pymc.logprob.transforms import ChainedTransform, SimplexTransform
from scipy.optimize import LinearConstraint

from pymc_nnbm.compat import dispatch_default_transform
from pymc_nnbm.compiler.analysis.folding import Limited
from pymc_nnbm.compiler.frontend.variables import BOX_TRANSFORMS, FreeVariable, Point, PointFunction
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.constraints.rows import MAX_COORDINATES
from pymc_nnbm.distributions.scale import get_fixed_value
from pymc_nnbm.distributions.variable import is_rectified_gaussian
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.sampling.moves.pair_slice import MIN_WEIGHT

# Under a Dirichlet prior that is not flat, pairs of more weights than this outrun trajectories.
_MAX_CURVED_SIZE = 50


class Constraint(NamedTuple):
    """Rows between two bounds, that increase (`sign` 1), decrease (-1) or sum to one (0)."""

    lower: float
    upper: float
    sign: int


@lru_cache(maxsize=8)
def _build_region(constraint: Constraint, n: int) -> Region | None:
    rows = (
        LinearConstraint(constraint.sign * np.diff(np.eye(n), axis=0), 0, np.inf)
        if constraint.sign
        else LinearConstraint(np.ones(n), 1, 1)
    )
    return Region.from_constraints(rows, np.full(n, constraint.lower), np.full(n, constraint.upper))


def _find_bounds(rv: Any, transform: Any) -> list[Array | None]:
    """Return the bounds of `rv`, then the values to which the box `transform` maps 0 and 1."""
    ends = [pt.constant(v) for v in (-np.inf, np.inf, 0.0, 1.0)]
    ends = [transform.backward(v, *rv.owner.inputs) for v in ends] if transform else ends
    ends[:2] = rv.owner.inputs[-2:] if is_rectified_gaussian(rv) else ends[:2]
    with np.errstate(all="ignore"):
        return list(map(get_fixed_value, ends))


def find_constraint(model: Any, rv: Any) -> Constraint | None:
    """Return the constraint that the transform of `rv` imposes, or None if it is not supported.

    Its bounds and any concentration must be fixed, and the bounds must be equal for all entries.
    """
    op, transform = rv.owner.op, model.rvs_to_transforms[rv]
    if isinstance(op, Dirichlet.rv_type) and type(transform) is SimplexTransform:
        return None if get_fixed_value(rv.owner.inputs[-1]) is None else Constraint(0, np.inf, 0)
    *inner, outer = transform.transform_list if type(transform) is ChainedTransform else [transform]
    if type(outer) is not Ordered or inner[1:] or getattr(op, "region", None):
        return None
    default = dispatch_default_transform(op, rv)
    if not isinstance(default, BOX_TRANSFORMS | None) or (inner and outer.positive):
        return None
    if inner and type(inner[0]) is not type(default):
        return None
    ends: list[Any] = _find_bounds(rv, inner[0] if inner else default)
    if any(v is None or (v != v.flat[0]).any() for v in ends):
        return None
    first, second, at_zero, at_one = (float(v.flat[0]) for v in ends)
    lower = max(min(first, second), 0 if outer.positive else -np.inf)
    is_reversed = bool(inner) and at_one < at_zero
    return Constraint(lower, max(first, second), -1 if is_reversed == outer.ascending else 1)


def _needs_pairs(concentration: Array) -> bool:
    """Return whether a Dirichlet prior with this `concentration` (..., n) suits no region."""
    is_long = concentration.shape[-1] > _MAX_CURVED_SIZE
    return concentration.min() < 1 or (is_long and concentration.max() > 1)


class RegionVariable(FreeVariable):
    """A variable under a `constraint`, which must be part of x. `shape` is that of its value.

    A Dirichlet variable has a `concentration`. If that needs pair moves, or is not flat and another
    variable `uses_pairs`, it has no `region` and becomes one of the density's `simplices`.
    """

    def __init__(
        self, model: Any, rv: Any, shape: tuple[int, ...], constraint: Constraint, uses_pairs: bool
    ) -> None:
        super().__init__(model, rv, shape)
        self.constraint, n = constraint, shape[-1] + (not constraint.sign)
        if not constraint.sign:
            concentration: Any = get_fixed_value(rv.owner.inputs[-1])
            self.concentration = np.broadcast_to(concentration.astype(float), (*shape[:-1], n))
        if self.concentration is not None and (
            _needs_pairs(self.concentration) or (uses_pairs and self.concentration.max() > 1)
        ):
            self.shape, self._bound_graphs = (*shape[:-1], n), [pt.zeros(()), pt.ones(())]
        else:
            self.region = _build_region(constraint, n)
        self.is_boxed, self.bound_transform = True, None
        self.sampler_input = pt.TensorType("float64", self.shape)(rv.name)

    def build_prior_terms(self) -> list[Any] | None:
        if self.concentration is None:
            return None
        has_terms = self.region is not None and (self.concentration > 1).any()
        return [(self.concentration - 1) * pt.log(self.placeholder) if has_terms else pt.zeros(())]

    @property
    def placeholder_graph(self) -> Any:
        x = super().placeholder_graph
        if self.region is None:
            # A level that all columns of a design share then cancels before a square is expanded.
            x = pt.concatenate([1 - x[..., 1:].sum(-1, keepdims=True), x[..., 1:]], -1)
        return Limited(*self.constraint[:2])(x)

    @cached_property
    def _value_functions(self) -> list[PointFunction]:
        """PyMC's backward and forward transforms, for batches of values."""
        batch = pt.tensor(dtype="float64", shape=(None,) * (len(self.shape) + 1))
        methods = self.transform.backward, self.transform.forward
        return [
            PointFunction(self.model, [batch], [method(batch, *self.rv.owner.inputs)])
            for method in methods
        ]

    def read_value(self, point: Point, unconstrained: bool) -> Array:
        x = self._value_functions[0](point, np.array(point[self.name], dtype=float)[None])[0]
        if self.region is None:
            return np.maximum(x, MIN_WEIGHT).ravel()
        return self.region.to_reduced(x.reshape(-1, x.shape[-1])).ravel()

    def to_model_values(self, point: Point, values: Array, unconstrained: bool) -> Array:
        x = values.reshape(len(values), *self.shape)
        x = x if self.region is None else self.region.to_original(x)
        # Rounding can put a value on a bound or reverse a tie, which would transform to NaN.
        lower, upper, sign = self.constraint
        x = x.clip(np.nextafter(lower + MIN_WEIGHT, np.inf), np.nextafter(upper, -np.inf))
        x = sign * np.maximum.accumulate(sign * x, axis=-1) if sign else x
        return self._value_functions[1](point, x)[0].astype(self.value.dtype)


def create_variables(
    model: Any, point: Point, regions: Collection[Any] = ()
) -> dict[Any, FreeVariable]:
    """Return the `FreeVariable` of each free variable: a `RegionVariable` for any of `regions`
    that can be one."""

    def create_variable(rv: Any, uses_pairs: bool) -> FreeVariable:
        shape = np.shape(point[model.rvs_to_values[rv].name])
        constraint = find_constraint(model, rv) if rv in regions and shape and all(shape) else None
        if constraint is None or not 1 < shape[-1] + (not constraint.sign) <= MAX_COORDINATES:
            return FreeVariable(model, rv, shape)
        return RegionVariable(model, rv, shape, constraint, uses_pairs)

    variables = {rv: create_variable(rv, False) for rv in model.free_RVs}
    # Pair moves allow no non-quadratic term, which the prior of another Dirichlet region would be.
    if any(v.is_in_simplices for v in variables.values()):
        variables |= {rv: create_variable(rv, True) for rv in regions}
    return variables
