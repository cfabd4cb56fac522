"""The log probability of a box under N(0, cov), as a differentiable Op."""

import inspect
import math
import warnings
from hashlib import sha256
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import basic as numba_basic

from pymc_nnbm.distributions.ops.callbacks import CoreOp
from pymc_nnbm.kernels.integration import orthants, rectangles
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.special import gaussian
from pymc_nnbm.normalizer.batched import ROW_ERROR, compute_box_probabilities
from pymc_nnbm.normalizer.conditioned import compute_conditioned_probabilities, find_intervals

# Up to about this many intervals in a row, the limit on integration points keeps the error to a few
# hundredths. A longer row is first conditioned on its exact entries.
MAX_INTERVALS = 100
# Each long row has its own gradient in cov.
_MAX_GRADIENT_ENTRIES = 2e8
_WARNING_ERROR_THRESHOLD = 0.1


def check_interval_count(is_interval: Array) -> None:
    """Raise `ValueError` if the mask `is_interval` (..., n) describes too costly an integral."""
    count, n = is_interval.sum(-1).max(initial=0), is_interval.shape[-1]
    if count > MAX_INTERVALS:
        raise ValueError(
            f"A row has {count} outcomes that are censored, bounded or categorical, past the limit "
            f"of {MAX_INTERVALS}. Split it into independent groups, or add latent variables."
        )
    if n > MAX_INTERVALS and is_interval.size * n > _MAX_GRADIENT_ENTRIES:
        raise ValueError(
            f"There are {is_interval.size // n} rows of length n = {n}, and rows x n^2 is limited "
            f"to {_MAX_GRADIENT_ENTRIES:.0e}. Split each row into independent groups."
        )


class BoxProbability(CoreOp):
    """Maps cov, lower and upper to log P and its gradient in each of them, in one pass.

    The bounds have the same shape (..., n), and cov has their batch axes or none. An entry with
    equal bounds contributes its density. Invalid rows give -inf. Each row aims at `error`.
    """

    __props__ = ("error",)
    estimates_logp = True

    def __init__(self, error: float = ROW_ERROR) -> None:
        self.error = error

    def make_node(self, *inputs: Any) -> Apply:
        cov, lower, upper = (pt.as_tensor(v).astype("float64") for v in inputs)
        if cov.ndim > 2 or lower.type.shape != upper.type.shape:
            lower, upper, _ = pt.broadcast_arrays(lower, upper, cov[..., 0])
        if cov.ndim > 2:
            cov = pt.broadcast_arrays(cov, lower[..., None])[0]
        shapes = self.compute_output_shapes(None, [None, lower.type.shape])
        return Apply(
            self, [cov, lower, upper], [pt.tensor(dtype="float64", shape=shape) for shape in shapes]
        )

    def compute_output_shapes(self, node: Any, shapes: Any) -> list[Any]:
        shape = tuple(shapes[1])
        return [shape[:-1], (*shape, shape[-1]), shape, shape]

    def compute_outputs(self, *inputs: Array) -> tuple[Array, ...]:
        cov, lower, upper = (np.array(v, order="C") for v in inputs)
        shape, n = lower.shape, lower.shape[-1]
        if upper.shape != shape or cov.shape not in ((n, n), (*shape, n)):
            raise ValueError(
                f"The rows have shape {shape} and cov has {cov.shape}, which do not match."
            )
        check_interval_count(find_intervals(lower, upper))
        compute = (
            compute_box_probabilities if n <= MAX_INTERVALS else compute_conditioned_probabilities
        )
        boxes = compute(
            cov.reshape(-1, n, n), lower.reshape(-1, n), upper.reshape(-1, n), self.error
        )
        if boxes.error.max(initial=0) > _WARNING_ERROR_THRESHOLD:
            warnings.warn(
                f"A row's logp is uncertain by more than {_WARNING_ERROR_THRESHOLD} at some "
                "parameter values. The posterior is unreliable if this recurs after warm-up.",
                RuntimeWarning,
                stacklevel=2,
            )
        bound_gradients = boxes.bound_gradient.reshape(2, *shape)
        return (
            boxes.log_p.reshape(shape[:-1]),
            boxes.cov_gradient.reshape(*shape, n),
            *bound_gradients,
        )

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        if not all(isinstance(v.type, DisconnectedType) for v in cotangents[1:]):
            raise NotImplementedError("BoxProbability has no second derivative.")
        weight = cotangents[0][..., None]
        cov_gradient = weight[..., None] * outputs[1]
        cov_gradient = cov_gradient.sum(tuple(range(cov_gradient.ndim - inputs[0].ndim)))
        return [cov_gradient, weight * outputs[2], weight * outputs[3]]


@numba_basic.register_funcify_and_cache_key(BoxProbability)
def _funcify_numba(op: BoxProbability, node: Any, **kwargs: Any) -> Any:
    """Return a numba function and its cache key.

    Probits with n <= 3 stay in compiled code, since a Python callback would triple their cost.
    """
    fallback, key = numba_basic.numba_funcify_and_cache_key.dispatch(CoreOp)(
        op, node=node, **kwargs
    )
    if [v.ndim for v in node.inputs] != [2, 2, 2]:
        return fallback, key
    quadrature = rectangles.compute_rectangle_probabilities

    @numba_basic.numba_njit
    def compute_probabilities(cov: Array, lower: Array, upper: Array) -> Any:
        if lower.shape == upper.shape and lower.shape[1] == len(cov) == cov.shape[1] <= 3:
            log_p, bound_gradients, cov_gradient = quadrature(
                cov.copy(), lower.copy(), upper.copy()
            )
            if not math.isnan(log_p.sum()):
                return log_p, cov_gradient, bound_gradients[0], bound_gradients[1]
        return fallback(cov, lower, upper)

    # PyTensor's disk cache holds a copy of the kernel, so its key must depend on the source.
    sources = map(inspect.getsource, (orthants, rectangles, gaussian, _funcify_numba))
    return compute_probabilities, sha256("".join([key, *sources]).encode()).hexdigest()
