"""The base of Ops that call the numerical core, for the Python, C, numba and JAX backends."""

from importlib import import_module
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.link.numba.dispatch import basic as numba_basic
from pytensor.tensor.blockwise import Blockwise

from pymc_nnbm.compat import PortableOp
from pymc_nnbm.kernels.runtime.jit import Array


class CoreOp(PortableOp):
    """Returns float64 arrays from `compute_outputs`, which broadcasts over leading axes itself.

    `vectorize_graph` must still wrap it in `Blockwise`, as it does by default. The inputs differ in
    their numbers of leading axes, so broadcasting would pair a new batch axis with the rows.
    """

    def compute_outputs(self, *inputs: Array) -> tuple[Array, ...]:
        raise NotImplementedError

    def infer_concrete_shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Return the output shapes for integer input `shapes`. JAX needs them before the call."""
        return self.compute_output_shapes(None, shapes)

    def compute_float_outputs(self, inputs: Any) -> tuple[Array, ...]:
        """Return `compute_outputs(*inputs)` as C-contiguous float64 arrays."""
        outputs = self.compute_outputs(*(np.asarray(v) for v in inputs))
        return tuple(np.array(v, dtype=float, order="C") for v in outputs)

    def perform(self, node: Any, inputs: Any, storage: Any) -> None:
        for cell, value in zip(storage, self.compute_float_outputs(inputs), strict=True):
            cell[0] = value


class DrawOp(CoreOp):
    """An Op whose one output has the shape of its first input."""

    def make_node(self, *arguments: Any) -> Apply:
        return Apply(self, arguments, [pt.tensor(dtype="float64", shape=arguments[0].type.shape)])

    def compute_output_shapes(self, node: Any, shapes: Any) -> list[Any]:
        return [shapes[0]]


@node_rewriter([CoreOp, Blockwise])
def _load_jax_ops(fgraph: Any, node: Any) -> None:
    """Import the JAX dispatch rules, and rewrite nothing. JAX is optional and slow to import."""
    import_module("pymc_nnbm.distributions.ops.jax_ops")


optdb.register("nnbm_load_jax_ops", out2in(_load_jax_ops), "jax", position=100)


@numba_basic.register_funcify_and_cache_key(CoreOp)
def _funcify_numba(op: CoreOp, node: Any, **kwargs: Any) -> Any:
    """Return a numba function that calls `op` in object mode, and its cache key.

    The Python code selects a method and runs kernels that are already compiled.
    """
    ranks = [output.ndim for output in node.outputs]
    types = numba.types.Tuple([numba.types.Array(numba.float64, rank, "C") for rank in ranks])

    def call_op(inputs: Any) -> tuple[Array, ...]:
        return op.compute_float_outputs(inputs)

    @numba_basic.numba_njit
    def compute_tuple(*inputs: Any) -> Any:
        with numba.objmode(outputs=types):
            outputs = call_op(inputs)
        return outputs

    @numba_basic.numba_njit
    def compute_single(*inputs: Any) -> Any:
        return compute_tuple(*inputs)[0]

    # The cache key does not cover this function's source. Increment `version` when that changes.
    key = numba_basic.default_hash_key_from_props(op, ranks=tuple(ranks), version=4)
    return (compute_single if len(ranks) == 1 else compute_tuple), key
