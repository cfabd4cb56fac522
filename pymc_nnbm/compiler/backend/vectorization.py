"""A PyTensor mode whose loops call `kernels.special.elementary`, so that they vectorize."""

import math
from typing import Any

import pytensor.scalar as ps
from pytensor.compile.mode import get_mode
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape

from pymc_nnbm.compiler.analysis.folding import get_scalar_op
from pymc_nnbm.kernels.runtime.compat import hash_sources
from pymc_nnbm.kernels.special import elementary

# Shorter loops are as fast with the C library's functions, which compile faster.
_MIN_ENTRIES = 16
# After the rewrites that match PyTensor's built-in Ops, and before loops are fused.
_REWRITE_POSITION = 48.0


class Vectorized(ps.ScalarOp):
    """The scalar Op `original`, computed by the kernel `name`. Inserted after differentiation."""

    def __init__(self, original: Any, name: str) -> None:
        self.original, self.name, self.nin = original, name, original.nin

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def output_types(self, types: Any) -> list[Any]:
        return [ps.float64]

    def impl(self, *inputs: float) -> Any:
        return self.original.impl(*inputs)

    def c_code(self, *arguments: Any) -> str:
        """Return C code, without which PyTensor 2 does not fuse an Op under any backend."""
        return f"/* vectorised */ {self.original.c_code(*arguments)}"


_KERNEL_NAMES = {
    ps.Exp: "exp",
    ps.Expm1: "expm1",
    ps.Tanh: "tanh",
    ps.Pow: "power",
    ps.Log1mexp: "log1mexp",
    ps.Log: "log",
    ps.Log1p: "log1p",
    ps.Sigmoid: "sigmoid",
    ps.Softplus: "softplus",
    ps.GammaLn: "gammaln",
    ps.Psi: "digamma",
}


@register_funcify_and_cache_key(Vectorized)
def _funcify_vectorized(op: Vectorized, **kwargs: Any) -> tuple[Any, str]:
    """Return the numba kernel of `op` and its cache key."""
    return getattr(elementary, op.name), f"pymc_nnbm_{op.name}_{hash_sources():x}"


def _is_vectorizable(node: Any) -> bool:
    """Return whether `node` has a float64 kernel and may have at least `_MIN_ENTRIES` entries."""
    if type(get_scalar_op(node)) not in _KERNEL_NAMES or any(
        v.dtype != "float64" for v in node.inputs
    ):
        return False
    return math.prod(v or _MIN_ENTRIES for v in node.outputs[0].type.shape) >= _MIN_ENTRIES


def _flatten_tensor(x: Any) -> Any:
    """Return `x` as a vector, undoing a preceding reshape if possible."""
    if all(x.type.broadcastable):
        return x.dimshuffle("x")
    is_reshaped = x.owner and isinstance(x.owner.op, Reshape) and x.owner.inputs[0].ndim == 1
    return x.owner.inputs[0] if is_reshaped else x.reshape((math.prod(x.type.shape),))


@node_rewriter([Elemwise, Sum])
def _flatten_node(fgraph: Any, node: Any) -> list[Any] | None:
    """Rewrite `node` on flattened inputs of equal shape, as only the innermost loop vectorizes."""
    shapes = {v.type.shape for v in node.inputs if not all(v.type.broadcastable)}
    if len(shapes) != 1 or len(node.outputs) > 1:
        return None
    (shape,), (output,) = shapes, node.outputs
    if len(shape) < 2 or None in shape or math.prod(shape) < _MIN_ENTRIES:
        return None
    if not any(map(_is_vectorizable, fgraph.apply_nodes)):
        return None
    if isinstance(node.op, Sum):
        return None if output.ndim else [_flatten_tensor(node.inputs[0]).sum(dtype=output.dtype)]
    return [Elemwise(node.op.scalar_op)(*map(_flatten_tensor, node.inputs)).reshape(shape)]


@node_rewriter([Elemwise])
def dispatch_vectorize_node(fgraph: Any, node: Any) -> list[Any] | None:
    """Replace the scalar Op of a one-dimensional `node` with its `Vectorized` equivalent."""
    if not _is_vectorizable(node) or node.inputs[0].ndim > 1:
        return None
    op = node.op.scalar_op
    return [Elemwise(Vectorized(op, _KERNEL_NAMES[type(op)]))(*node.inputs)]


VECTORIZED = get_mode("NUMBA").register(
    (in2out(_flatten_node, name="flatten"), _REWRITE_POSITION),
    (in2out(dispatch_vectorize_node, name="vectorise"), _REWRITE_POSITION + 0.1),
)
