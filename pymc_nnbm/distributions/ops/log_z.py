"""log Z as a differentiable Op, with an LRU cache of its values."""

import math
import warnings
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_nnbm.density.centering import find_center
from pymc_nnbm.density.copositivity import NotNormalizableError, check_normalizable
from pymc_nnbm.density.target import Target, stack_parameters
from pymc_nnbm.density.units import rescale_narrow_box
from pymc_nnbm.distributions.ops.callbacks import CoreOp
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.normalizer.estimate import estimate_rows, estimate_smooth_moments
from pymc_nnbm.normalizer.exact import is_exact
from pymc_nnbm.validation.inputs import is_asymmetric

# The standard error of a log Z that is neither fixed nor smooth. Only checks of a start use it.
_ROUGH_TOLERANCE = 0.05
# An error in log Z that changes a mixture's weights by 5%.
_WARNING_ERROR_THRESHOLD = 0.05
_PRECISION_MESSAGE = (
    "log Z could not be computed in float64, most likely because cov or A is nearly singular. "
    "Add a little to its diagonal."
)
_NAN_LOGP_MESSAGE = (
    f"{_PRECISION_MESSAGE} logp is NaN at such values of the parameters. That is harmless early in "
    "warm-up, but if it leads to divergences afterwards, the posterior is truncated."
)


def _is_valid(target: Target, definite: bool) -> bool:
    """Return whether `target` has valid parameters and a finite Z.

    Raise `FloatingPointError` if A is `definite` by construction but not after rounding.
    """
    box = target.support
    finite = np.isfinite(target.A).all() and np.isfinite(target.b).all()
    if not (finite and (box.lower < box.upper).all()) or is_asymmetric(target.A).any():
        return False
    if definite and (target.diagonal <= 0).any():
        return False
    if definite and not target.is_log_concave:
        raise FloatingPointError(_PRECISION_MESSAGE)
    try:
        check_normalizable(target)
    except NotNormalizableError:
        if not definite:
            return False
        raise FloatingPointError(_PRECISION_MESSAGE) from None
    return True


@lru_cache(maxsize=16)
def _compute_center(target: Target) -> Array:
    """Return a point (rows, n) near the mass of `target`, or zero where that fails.

    It can fail for invalid parameters, which `LogZ` then reports.
    """
    point = np.zeros((target.rows, target.n))
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        point = find_center(target)
    return np.where(np.isfinite(point), point, 0.0)


@lru_cache(maxsize=16)
def _estimate_precise_log_z(target: Target, tol: float, definite: bool) -> Array:
    """Return log Z of each row, or inf if invalid, and its error, near `tol`, as (2, rows)."""
    if not _is_valid(target, definite):
        if target.rows == 1:
            return np.array([[np.inf], [0.0]])
        rows = target.iterate_rows()
        return np.hstack([_estimate_precise_log_z(row, tol, definite) for row in rows])
    target, unit = rescale_narrow_box(target)
    result = estimate_rows(target, tol, np.random.default_rng(0))
    if not np.isfinite(result.value).all():
        raise FloatingPointError(_PRECISION_MESSAGE)
    return np.array([result.value + np.log(unit).sum(1), result.stderr])


def select_tolerance(row_count: int) -> float:
    """Return the target standard error of a fixed log Z that `row_count` rows share."""
    return 0.08 / 10 ** math.ceil(math.log10(max(row_count, 10)))


def warn_if_imprecise(stderr: Array) -> None:
    if (error := np.max(stderr)) > _WARNING_ERROR_THRESHOLD:
        warnings.warn(
            f"log Z is known only to within {error:.2g}. That shifts logp by a constant, "
            "which matters to mixtures and model comparison but not to sampling.",
            RuntimeWarning,
            stacklevel=2,
        )


def _compute_bound_gradients(
    target: Target, mean: Array, second_moment: Array
) -> tuple[Array, Array]:
    """Return the gradients of log Z in lower and upper, from `mean` and `second_moment`.

    Up to sign they are the marginal densities at the bounds, obtained by integration by parts.
    """
    lower, upper = (
        np.where(np.isfinite(v), v, 0.0) for v in (target.support.lower, target.support.upper)
    )
    mean_gradient = target.b - target.multiply_vectors(mean)
    weighted = 1 + target.b * mean - np.vecdot(second_moment, target.A)
    is_bounded = np.isfinite(target.support.width)
    upper_gradient = (weighted - lower * mean_gradient) / np.where(is_bounded, upper - lower, 1.0)
    upper_gradient = np.where(
        is_bounded, upper_gradient, mean_gradient * np.isfinite(target.support.upper)
    )
    return (mean_gradient - upper_gradient) * np.isfinite(target.support.lower), upper_gradient


def _estimate_smooth_log_z(target: Target, row_count: int) -> tuple[Array, ...]:
    """Return log Z of a valid `target` and its gradients in A, b, lower and upper."""
    target, unit = rescale_narrow_box(target)
    log_z, mean, second_moment = estimate_smooth_moments(target, row_count)
    if not np.isfinite(log_z).all():
        raise FloatingPointError(_PRECISION_MESSAGE)
    with np.errstate(over="ignore"):
        bound_gradients = [
            gradient / unit for gradient in _compute_bound_gradients(target, mean, second_moment)
        ]
    A_gradient = -second_moment / 2 * unit[:, None] * unit[..., None]
    return log_z + np.log(unit).sum(1), A_gradient, mean * unit, *bound_gradients


@lru_cache(maxsize=4)
def _estimate_log_z_and_gradient(
    target: Target, row_count: int, definite: bool
) -> tuple[Array, ...]:
    """Return log Z of each row of `target` and its gradients in A, b, lower and upper.

    An invalid row gives inf. A valid row that cannot be computed in float64 gives NaN and a
    warning: an exception would end the run, and NUTS proposes such values early in warm-up.
    """
    log_z = np.inf
    try:
        if _is_valid(target, definite):
            return _estimate_smooth_log_z(target, row_count)
    except (FloatingPointError, np.linalg.LinAlgError):
        log_z = np.nan
    if target.rows > 1:
        outputs = zip(
            *(
                _estimate_log_z_and_gradient(row, row_count, definite)
                for row in target.iterate_rows()
            ),
            strict=True,
        )
        return tuple(np.concatenate(output) for output in outputs)
    if np.isnan(log_z):
        warnings.warn(_NAN_LOGP_MESSAGE, RuntimeWarning, stacklevel=1)
    return np.full(1, log_z), np.zeros(target.A.shape), *np.zeros((3, 1, target.n))


class ParameterOp(CoreOp):
    """An Op of A, b, lower, upper and optionally a row count.

    Output i has the batch axes, followed by `core_ranks[i]` axes of length n.
    """

    core_ranks: tuple[int, ...]

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(v) for v in inputs]
        batch_shape = build_batch_template(*tensors[:4]).type.shape
        n = tensors[1].type.shape[-1]
        outputs = [
            pt.tensor(dtype="float64", shape=(*batch_shape, *(n,) * k)) for k in self.core_ranks
        ]
        return Apply(self, tensors, outputs)

    def compute_output_shapes(self, node: Any, shapes: Any) -> list[Any]:
        return self._broadcast_output_shapes(
            shapes, partial(pt.broadcast_shape, arrays_are_shapes=True)
        )

    def infer_concrete_shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return self._broadcast_output_shapes(shapes, np.broadcast_shapes)

    def _broadcast_output_shapes(self, shapes: Any, broadcast: Any) -> list[Any]:
        batch_shape = broadcast(shapes[0][:-2], *(shape[:-1] for shape in shapes[1:4]))
        return [(*batch_shape, *(shapes[1][-1],) * k) for k in self.core_ranks]


def build_batch_template(A: Any, b: Any, lower: Any, upper: Any) -> TensorVariable:
    """Return a tensor whose shape is the broadcast batch shape of the four parameters."""
    return A[..., 0, 0] + b[..., 0] + lower[..., 0] + upper[..., 0]


class Center(ParameterOp):
    """An origin (..., n) for x. logp does not depend on the origin, so the Op has no gradient."""

    __props__ = ()
    core_ranks = (1,)

    def compute_outputs(self, *inputs: Array) -> tuple[Array, ...]:
        target, batch_shape = stack_parameters(*inputs)
        return (_compute_center(target).reshape(*batch_shape, target.n),)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[False]] * 4

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        return [DisconnectedType()() for _ in inputs]


class LogZGradient(ParameterOp):
    """The gradients of log Z. Not differentiable, so a Hessian raises instead of being zero."""

    __props__ = ("definite",)
    core_ranks = (2, 1, 1, 1)

    def __init__(self, definite: bool) -> None:
        self.definite = definite

    def compute_outputs(self, *inputs: Array) -> tuple[Array, ...]:
        target, batch_shape = stack_parameters(*inputs[:4])
        gradients = _estimate_log_z_and_gradient(target, int(inputs[4].max()), self.definite)[1:]
        return tuple(gradient.reshape(*batch_shape, *gradient.shape[1:]) for gradient in gradients)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        raise NotImplementedError("log Z has no second derivative in A, b or the bounds.")


class LogZOp(ParameterOp):
    """log Z, or inf for invalid parameters, which are `fixed` or else depend on free variables."""

    core_ranks = (0,)
    fixed: bool

    def _estimate_target(self, target: Target, tolerance: float) -> Array:
        """Return log Z of each row of `target`, and its standard error, as (2, rows)."""
        raise NotImplementedError

    def estimate_rows(self, inputs: list[Array], tolerance: float) -> Array:
        """Return log Z and its standard error, near `tolerance`, as (2, *batch_shape).

        Both are NaN if float64 is not precise enough.
        """
        target, batch_shape = stack_parameters(*inputs[:4])
        try:
            return self._estimate_target(target, tolerance).reshape(2, *batch_shape)
        except (FloatingPointError, np.linalg.LinAlgError):
            return np.full((2, *batch_shape), np.nan)

    def compute_outputs(self, *inputs: Array) -> tuple[Array, ...]:
        target, batch_shape = stack_parameters(*inputs[:4])
        tolerance = select_tolerance(int(inputs[4].max())) if self.fixed else _ROUGH_TOLERANCE
        log_z, stderr = self._estimate_target(target, tolerance)
        if self.fixed:
            warn_if_imprecise(stderr)
        return (log_z.reshape(batch_shape),)


def find_varying_log_z(outputs: list[Any], blockers: Any = ()) -> list[Any]:
    """Return the outputs of each `LogZOp` in the graph of `outputs` that is not fixed."""
    ops = {v: v.owner.op for v in ancestors(outputs, blockers) if v.owner}
    ops = {v: getattr(op, "core_op", op) for v, op in ops.items()}
    return [v for v, op in ops.items() if isinstance(op, LogZOp) and not op.fixed]


class LogZ(LogZOp):
    """log Z over a box. Unless `fixed`, it is smooth in the parameters wherever A is definite."""

    __props__ = ("fixed", "definite")

    def __init__(self, fixed: bool, definite: bool) -> None:
        self.fixed, self.definite = fixed, definite

    def _estimate_target(self, target: Target, tolerance: float) -> Array:
        return _estimate_precise_log_z(target, tolerance, self.definite)

    def compute_outputs(self, *inputs: Array) -> tuple[Array, ...]:
        (target, batch_shape), row_count = stack_parameters(*inputs[:4]), int(inputs[4].max())
        is_smooth = self.definite or is_exact(target) or not np.isfinite(target.A).all()
        if self.fixed or not (is_smooth or target.is_log_concave):
            return super().compute_outputs(*inputs)
        log_z = _estimate_log_z_and_gradient(target, row_count, self.definite)[0]
        return (log_z.reshape(batch_shape),)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True]] * 4 + [[False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        gradients = []
        for parameter, gradient in zip(inputs, LogZGradient(self.definite)(*inputs), strict=False):
            total = pt.shape_padright(cotangents[0], gradient.ndim - outputs[0].ndim) * gradient
            total = total.sum(tuple(range(total.ndim - parameter.ndim)))
            broadcast_axes = [i for i, flag in enumerate(parameter.type.broadcastable) if flag]
            gradients.append(total.sum(broadcast_axes, keepdims=True).astype(parameter.dtype))
        return [*gradients, DisconnectedType()()]
