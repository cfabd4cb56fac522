"""Static analysis of whether a model variable is positive."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pytensor.compile.ops import ViewOp
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor import as_tensor
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.subtensor import Subtensor

from pymc_nnbm.compat import dispatch_default_transform
from pymc_nnbm.distributions.scale import get_fixed_value, get_scalar_op


def _has_positive_support(rv: Any) -> bool:
    """Return whether `rv` is positive. PyMC records the support only in the default transform."""
    transform = dispatch_default_transform(rv.owner.op, rv)
    if isinstance(transform, IntervalTransform):
        lower = transform.args_fn(*rv.owner.inputs)[0]
        known = None if lower is None else get_fixed_value(as_tensor(lower))
        return known is not None and bool((known >= 0).all())
    return type(transform) in (LogTransform, LogOddsTransform)


def is_positive(variable: Any) -> bool:
    """Return whether every entry of `variable` is almost surely positive. False means unproven."""
    if (known := get_fixed_value(variable)) is not None:
        return bool(np.all(known > 0))
    if variable.owner is None:
        return False
    op, inputs = get_scalar_op(variable) or variable.owner.op, variable.owner.inputs
    if isinstance(op, MeasurableOp):
        return _has_positive_support(variable)
    if isinstance(op, ps.Exp | ps.Sqr | ps.Abs | ps.Sqrt | Sigmoid | Softplus):
        return True
    if isinstance(op, ps.Mul | ps.TrueDiv | ps.Add):
        return all(map(is_positive, inputs))
    if isinstance(op, ps.Pow):
        power = get_fixed_value(inputs[1])
        return (power is not None and not (power % 2).any()) or is_positive(inputs[0])
    sign_preserving_ops = (
        ps.Cast | ps.Identity | ps.Reciprocal | Alloc | DimShuffle | Subtensor | ViewOp
    )
    return isinstance(op, sign_preserving_ops) and is_positive(inputs[0])
