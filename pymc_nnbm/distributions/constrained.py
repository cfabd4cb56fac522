"""Draws, log Z, transform and support of a variable with linear constraints."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from pymc_nnbm.approximations.reduction import Quadratic, ReducedTarget
from pymc_nnbm.density.constraints.region import SINGLE_TOLERANCE, TOLERANCE, Region
from pymc_nnbm.density.copositivity import NotNormalizableError
from pymc_nnbm.density.target import Target, stack_parameters
from pymc_nnbm.distributions.ops.callbacks import DrawOp
from pymc_nnbm.distributions.ops.log_z import LogZOp
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.normalizer.constrained import estimate_constrained_log_z
from pymc_nnbm.sampling.forward import IndependentSampler, arrange_draws
from pymc_nnbm.validation import inputs

# With inequalities, the cost of an estimate grows as 1 / tolerance^2, hence this lower limit.
_MIN_INEQUALITY_TOLERANCE = 0.002


def to_quadratic(target: Target, centered: bool) -> Quadratic:
    """Validate `target` and return it as a `Quadratic`. If `centered`, `target.b` holds mu."""
    inputs.validate_symmetric("A", target.A)
    return Quadratic(target.matrix, inputs.validate_array("b", target.b), centered)


def _round_matrix(target: Target) -> Target:
    """Return `target` with A rounded to 13 digits, so that rescaled copies share a cache key."""
    fraction, exponent = np.frexp(target.A)
    return target.replace_parameters(np.ldexp(np.round(fraction * 2**44), exponent - 44), target.b)


@lru_cache(maxsize=8)
def _build_forward_sampler(
    target: Target, centered: bool, region: Region
) -> tuple[IndependentSampler, ReducedTarget]:
    """Return a sampler of `target` in the reduced coordinates of `region`, and the reduction."""
    reduced = to_quadratic(target, centered).reduce_to_region(region)
    return IndependentSampler(reduced.target), reduced


@lru_cache(maxsize=16)
def _estimate_log_z(target: Target, centered: bool, region: Region, tol: float) -> Array:
    """Return log Z of each row over `region`, and its standard error, near `tol`, as (2, rows)."""
    result = estimate_constrained_log_z(
        to_quadratic(target, centered), region, tol, np.random.default_rng(0)
    )
    return np.broadcast_to([result.value, result.stderr], (2, target.rows))


class ConstrainedDraw(DrawOp):
    """Independent draws in `region`. Inputs: a shape template, a seed, A, b or mu, and bounds."""

    __props__ = ("region", "centered")

    def __init__(self, region: Region, centered: bool) -> None:
        self.region, self.centered = region, centered

    def compute_outputs(self, *arguments: Array) -> tuple[Array, ...]:
        template, seed, *parameters = arguments
        if not template.size:
            return (template,)
        target, batch_shape = stack_parameters(*parameters)
        apex, scale = target.b * self.centered, np.abs(target.A).max()
        is_rescalable = (
            scale > 0 and (self.centered or not target.b.any()) and self.region.is_cone(apex)
        )
        if is_rescalable:
            # On a cone, draws can be rescaled, so one cached sampler covers every scale of A.
            target = _round_matrix(target.replace_parameters(target.A / scale, target.b))
        sampler, reduced = _build_forward_sampler(target, self.centered, self.region)
        draw_count = template.size // (target.rows * target.n)
        draws = reduced.to_original(
            sampler.draw_independent(draw_count, np.random.default_rng(seed))
        )
        if is_rescalable:
            draws = self.region.box.project_point(apex + (draws - apex) / np.sqrt(scale))
        draws = np.broadcast_to(draws, (draw_count, target.rows, target.n))
        return (arrange_draws(draws, batch_shape, template.shape[:-1]).reshape(template.shape),)


class ConstrainedLogZ(LogZOp):
    """log Z over `region`, without a gradient.

    The unnormalized density equals 1 at mu if `centered`, and at 0 otherwise.
    """

    __props__ = ("region", "centered", "fixed")

    def __init__(self, region: Region, centered: bool, fixed: bool) -> None:
        self.region, self.centered, self.fixed = region, centered, fixed

    def _estimate_target(self, target: Target, tolerance: float) -> Array:
        if self.region.support.inequalities is not None:
            tolerance = max(tolerance, _MIN_INEQUALITY_TOLERANCE)
        if self.fixed:
            return _estimate_log_z(target, self.centered, self.region, tolerance)
        with suppress(NotNormalizableError):
            if np.isfinite(target.A).all() and np.isfinite(target.b).all():
                return _estimate_log_z(target, self.centered, self.region, tolerance)
        return np.outer([np.inf, 0], np.ones(target.rows))

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        raise NotImplementedError(
            "log Z has no gradient under inequalities that no change of variables maps to a box. "
            "Leave its parameters to ReflectiveSlice."
        )


class ConstrainedTransform(Transform):
    """Maps x (..., n) in `region` to unconstrained values (..., region.dimension), in float64."""

    name = "constrained"
    ndim_supp = 1

    def __init__(self, region: Region) -> None:
        self.region = region

    def forward(self, value: Any, *node_inputs: Any) -> Any:
        """Unconstrain `value`. Infeasible rows become NaN, and boundary rows move inside."""
        value = pt.as_tensor(value)
        z = self.region.bijection.to_unconstrained(pt.dot(value, self.region.M.T), pt)
        z = pt.switch(is_feasible(self.region, value)[..., None], z, np.nan)
        return z.astype("float32" if value.dtype == "float32" else "float64")

    def _apply_bijection(self, value: Any) -> tuple[Any, Any]:
        """Return the reduced coordinates of the unconstrained `value`, and the log Jacobian."""
        return self.region.bijection.to_constrained(pt.cast(value, "float64"), pt)

    def backward(self, value: Any, *node_inputs: Any) -> Any:
        return self.region.to_original(self._apply_bijection(value)[0], pt).astype(value.dtype)

    def log_jac_det(self, value: Any, *node_inputs: Any) -> Any:
        return (self._apply_bijection(value)[1] + self.region.log_jacobian).astype(value.dtype)


def get_tolerance(dtype: str) -> float:
    return SINGLE_TOLERANCE if dtype == "float32" else TOLERANCE


def is_feasible(region: Region, value: Any) -> TensorVariable:
    """Return whether each row of `value` (..., n) satisfies every constraint of `region`."""
    return ~pt.any(region.find_violations(value, get_tolerance(value.dtype), pt), axis=-1)
