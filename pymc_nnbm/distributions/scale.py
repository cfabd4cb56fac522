"""Evaluation of fixed graphs, and extraction of scalar factors from a graph."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile import Mode, SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MissingInputError
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle

from pymc_nnbm.kernels.runtime.jit import Array

# A sum of more scaled matrices than this is cheaper to form than to keep apart.
_MAX_TERMS = 8
# For graphs that run once or are tiny: a backend's compile time would dominate their cost.
INTERPRETED = Mode(linker="py", optimizer="fast_compile").including(
    "local_batched_matmul_to_core_matmul"
)


def is_fixed(variable: Any, leaf_types: Any = (Constant, SharedVariable)) -> bool:
    """Return whether `variable` depends only on `leaf_types` (default: constants, `pm.Data`)."""
    return all(
        not isinstance(v.owner.op, MeasurableOp) if v.owner else isinstance(v, leaf_types)
        for v in ancestors([variable])
    )


def get_fixed_value(variable: Any) -> Array | None:
    """Return the current value of `variable`, or None if it is not fixed."""
    if isinstance(variable, Constant):
        return variable.data
    if not is_fixed(variable):
        return None
    return pytensor.function([], variable, mode=INTERPRETED)()


def draw_from_prior(variable: Any) -> Array | None:
    """Return one prior draw of `variable`, or None if a prior is improper or the draw fails."""
    with suppress(MissingInputError, NotImplementedError, ValueError), np.errstate(all="ignore"):
        return pytensor.function([], variable, mode=INTERPRETED)()
    return None


def get_constant_value(variable: Any) -> Array | None:
    """Return the value of `variable` if it depends only on constants (no `pm.Data`), else None."""
    return get_fixed_value(variable) if is_fixed(variable, Constant) else None


def fold_constants(variable: Any) -> Any:
    """Return `variable` as one constant if it depends only on constants, else unchanged."""
    known = get_constant_value(variable)
    return variable if known is None else pt.as_tensor(known)


def get_constant_entries(variable: Any) -> Array | None:
    """Like `get_constant_value`, but also return a constant that `Alloc` repeats to any length."""
    is_alloc = variable.owner is not None and isinstance(variable.owner.op, Alloc)
    return get_constant_value(variable.owner.inputs[0] if is_alloc else variable)


def is_zero(variable: Any) -> bool:
    entries = get_constant_entries(variable)
    return entries is not None and not entries.any()


def get_scalar_op(variable: Any) -> Any:
    """Return the scalar Op of the `Elemwise` that computes `variable`, or None."""
    return getattr(variable.owner.op, "scalar_op", None) if variable.owner else None


def is_scalar(variable: TensorVariable) -> bool:
    return all(variable.type.broadcastable)


def split_scale(
    variable: TensorVariable, fixed: Callable[[Any], bool] = is_fixed
) -> tuple[TensorVariable, TensorVariable]:
    """Return (c, t) with `variable` = c t, moving scalar factors that are not `fixed` into c."""
    one, op = pt.constant(1.0, dtype="float64"), get_scalar_op(variable)
    if fixed(variable):
        return one, variable
    if is_scalar(variable):
        return variable.squeeze().astype("float64"), pt.ones((1,) * variable.ndim)
    if variable.owner and (
        isinstance(variable.owner.op, DimShuffle) or isinstance(op, ps.Cast | ps.Neg)
    ):
        scale, unscaled = split_scale(variable.owner.inputs[0], fixed)
        return scale, variable.owner.op(unscaled)
    if isinstance(op, ps.Second) and fixed(variable.owner.inputs[0]):
        # PyMC's rewrites substitute `Second` for a product with ones, as in sigma^2 I.
        scale, unscaled = split_scale(variable.owner.inputs[1], fixed)
        return scale, variable.owner.op(variable.owner.inputs[0], unscaled)
    if isinstance(op, ps.Mul | ps.TrueDiv):
        scales, unscaled_inputs = zip(
            *(split_scale(v, fixed) for v in variable.owner.inputs), strict=True
        )
        return variable.owner.op(*scales), variable.owner.op(*unscaled_inputs)
    return one, variable


def _expand_terms(variable: TensorVariable) -> list[tuple[Any, Any]] | None:
    """Implement `split_fixed_terms`, with arrays that only broadcast to the shape of `variable`."""
    scale, unscaled = split_scale(variable)
    if is_fixed(unscaled):
        return [(scale, unscaled)]
    op = get_scalar_op(variable)
    if not isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Cast | ps.Mul | ps.TrueDiv):
        return None
    operands: list[Any] = list(map(_expand_terms, variable.owner.inputs))
    if not all(operands) or (isinstance(op, ps.TrueDiv) and len(operands[1]) > 1):
        return None
    if isinstance(op, ps.Mul | ps.TrueDiv):
        combinations = (zip(*factors, strict=True) for factors in product(*operands))
        return [(variable.owner.op(*c), variable.owner.op(*t)) for c, t in combinations]
    signs = {ps.Sub: [1, -1], ps.Neg: [-1]}.get(type(op), [1] * len(operands))
    return [(sign * c, t) for sign, terms in zip(signs, operands, strict=True) for c, t in terms]


def split_fixed_terms(matrix: TensorVariable) -> list[tuple[Any, Any]] | None:
    """Return a few pairs of a scalar and a fixed matrix whose products sum to `matrix`, or None."""
    terms = _expand_terms(matrix) if matrix.ndim == 2 else None
    if terms is None or len(terms) > _MAX_TERMS:
        return None
    zeros = pt.zeros_like(pt.add(*(array for _, array in terms)), dtype="float64")
    return [(scale, fold_constants(array + zeros + zeros.T)) for scale, array in terms]
