"""Compilation of a graph and its gradient to a `Function`, which kernels call by pointer."""

import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from numba import literal_unroll
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Constant, equal_computations
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import DenseTensorType

from pymc_nnbm.compiler.analysis.folding import MutableArray, get_core_op, inline_graph
from pymc_nnbm.compiler.backend.vectorization import VECTORIZED, Vectorized
from pymc_nnbm.density.function import Function
from pymc_nnbm.distributions.ops.callbacks import CoreOp
from pymc_nnbm.distributions.scale import INTERPRETED
from pymc_nnbm.kernels.runtime.jit import Array, allocating, to_runtime_int
from pymc_nnbm.kernels.runtime.pointers import get_function_address, to_struct

# The cost, in nominal nanoseconds, of a node that allocates an array: compiled and interpreted.
_NODE_COST, _PYTHON_NODE_COST = 40, 4000
# The cost of an estimate of log Z or of a box probability.
_ESTIMATE_COST = 2e6
# The cost per entry of arithmetic, of a vectorized function, and of a C library call.
_ARITHMETIC_COST, _VECTORIZED_COST, _LIBRARY_COST = 0.15, 1.2, 12
_LIBRARY_OPS = ps.Exp | ps.Expm1 | ps.Log | ps.Log1p | ps.Pow | ps.Sin | ps.Cos | ps.Tan | ps.Tanh


class _Buffers(NamedTuple):
    inputs: tuple[Array, ...]
    results: Array


@allocating
def _write_output(output: Any, results: Array, start: int) -> int:
    """Copy `output` to `results[start:]`, truncated to fit. Return the untruncated end index."""
    if isinstance(output, float):
        if start < results.size:
            results[start] = output
        return start + 1
    flat = np.ravel(output)
    for k in range(min(flat.size, results.size - start)):
        results[start + k] = flat[k]
    return start + flat.size


def _build_entry_point(jit_function: Any) -> Any:
    """Wrap `jit_function` as a kernel on `_Buffers` that returns 0, or NaN on a size mismatch."""

    # The graph inherits the last two options. Where a scale underflows, 1 / 0 is inf and is
    # rejected. A loop vectorizes only if its body is inlined.
    @numba.njit(no_cfunc_wrapper=True, error_model="numpy", forceinline=True)
    def run_graph(buffers: _Buffers) -> float:
        results, k = buffers.results, to_runtime_int(0)
        outputs = jit_function(*buffers.inputs)
        for output in literal_unroll(outputs):
            k = _write_output(output, results, k)
        return 0.0 if k == results.size else np.nan

    return run_graph


@node_rewriter([pt.pow])
def _cast_exponent_to_float(fgraph: Any, node: Any) -> list[Any] | None:
    """Cast an array of integer exponents to the float dtype of the result.

    Under any error model, numba raises for 0.0 to a negative integer, as in the gradient of x**0.
    """
    (base, exponent), dtype = node.inputs, node.outputs[0].dtype
    if dtype.startswith("float") and not exponent.dtype.startswith("float"):
        return None if all(exponent.broadcastable) else [base ** exponent.astype(dtype)]
    return None


def _calls_python(outputs: list[Any]) -> bool:
    """Return whether `outputs` use a `CoreOp`. It runs in Python, so compiling gains nothing."""
    return any(v.owner and isinstance(get_core_op(v.owner), CoreOp) for v in ancestors(outputs))


def _estimate_entry_cost(op: Any) -> float:
    """Return the cost of `op` per array entry, in nominal nanoseconds."""
    op = getattr(op, "scalar_op", op)
    if hasattr(op, "fgraph"):
        return math.fsum(_estimate_entry_cost(node.op) for node in op.fgraph.apply_nodes)
    if isinstance(op, Vectorized):
        return _VECTORIZED_COST
    is_library_call = isinstance(op, _LIBRARY_OPS) or type(op).__module__ == ps.math.__name__
    return _LIBRARY_COST if is_library_call else _ARITHMETIC_COST


def _estimate_node_cost(node: Any, overhead: float) -> float:
    """Return the cost of `node` in nominal nanoseconds, given the `overhead` of an allocation."""
    if isinstance(get_core_op(node), CoreOp):
        return _ESTIMATE_COST
    has_array_output = any(isinstance(v.type, DenseTensorType) for v in node.outputs)
    if node.op.view_map:
        return has_array_output * overhead / 4
    dense = [v for v in (*node.inputs, *node.outputs) if isinstance(v.type, DenseTensorType)]
    shapes = [(), *(v.type.shape for v in dense)]
    entry_count = max(math.prod(length or 1 for length in shape) for shape in shapes)
    return has_array_output * overhead + entry_count * _estimate_entry_cost(node.op)


class _CompiledGraph:
    """Computes `outputs[:-1]`, then the gradient of `outputs[-1]` with respect to `variables`.

    Numba runs it through `entry_point` if it supports every Op, and otherwise Python runs
    `function`. If an Op has no gradient, the gradient is zero.
    """

    def __init__(
        self, inputs: list[Any], outputs: list[Any], variables: list[Any], is_interpreted: bool
    ) -> None:
        outputs = rewrite_pregrad(outputs)
        *outputs, objective = rewrite_graph(
            outputs, include=(), custom_rewrite=in2out(_cast_exponent_to_float)
        )
        try:
            gradients = (
                pytensor.grad(objective, variables, disconnected_inputs="ignore")
                if variables
                else []
            )
            self.smooth = True
        except (NotImplementedError, NullTypeGradError):
            gradients, self.smooth = [pt.zeros_like(v) for v in variables], False
        outputs = [v.astype("float64") for v in (*outputs, *gradients)]
        self.entry_point, settings = None, {"on_unused_input": "ignore", "trust_input": True}
        if not (is_interpreted or _calls_python(outputs)):
            # Allocating the results would take longer than a few hyperparameters' arithmetic.
            borrowed = [
                pytensor.Out(v if v.ndim else pt.scalar_from_tensor(v), borrow=True)
                for v in outputs
            ]
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Numba will use object mode")
                try:
                    self.function = pytensor.function(inputs, borrowed, mode=VECTORIZED, **settings)
                    self.entry_point = _build_entry_point(self.function.vm.jit_fn)
                except UserWarning:
                    logging.getLogger("pymc_nnbm").info(
                        "Numba does not support an Op, so the graph is evaluated in Python."
                    )
        if self.entry_point is None:
            self.function = pytensor.function(inputs, outputs, mode=INTERPRETED, **settings)
        overhead = _PYTHON_NODE_COST if self.entry_point is None else _NODE_COST
        self.cost = math.fsum(
            _estimate_node_cost(v, overhead) for v in self.function.maker.fgraph.apply_nodes
        )
        if self.entry_point is not None:
            del self.function


class GraphFunction(Function):
    """A compiled graph whose inputs are argument slices with these `shapes`, then `data`."""

    def __init__(
        self, compiled: _CompiledGraph, shapes: list[tuple[int, ...]], data: list[Array], size: int
    ) -> None:
        self._compiled, self._shapes, self._data = compiled, shapes, data
        # Intermediate shapes may be unknown, so also count the input and result entries.
        entry_count = size + sum(map(math.prod, shapes)) + sum(v.size for v in data)
        super().__init__(
            self._evaluate_graph, size, compiled.cost + entry_count / 4, compiled.smooth
        )

    def _iterate_inputs(self, arguments: Array) -> Iterator[Array]:
        """Yield the graph's inputs: views of the flat `arguments`, then the data arrays."""
        start = 0
        for shape in self._shapes:
            yield arguments[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        yield from self._data

    def _evaluate_graph(self, arguments: Array) -> Array:
        """Return the results (size,) at `arguments`. Raises `ValueError` on a size mismatch."""
        inputs = tuple(self._iterate_inputs(np.array(arguments, dtype=float)))
        results = np.empty(self.size)
        if self._compiled.entry_point is None:
            with np.errstate(all="ignore"):
                results = np.concatenate([np.ravel(v) for v in self._compiled.function(*inputs)])
            has_declared_size = len(results) == self.size
        else:
            has_declared_size = (
                self._compiled.entry_point(to_struct(_Buffers(inputs, results))) == 0
            )
        if not has_declared_size:
            raise ValueError(
                f"The model's log density did not return the {self.size} values that its Ops "
                "declare. Correct the output type or infer_shape of any custom Op."
            )
        return results

    def link_arrays(self, arguments: Array, results: Array, addresses: Array) -> object:
        if self._compiled.entry_point is None:
            return super().link_arrays(arguments, results, addresses)
        buffers = to_struct(_Buffers(tuple(self._iterate_inputs(arguments)), results))
        addresses[:] = get_function_address(self._compiled.entry_point, buffers), buffers.address
        return buffers

    def raise_error(self, arguments: Array) -> None:
        if self._compiled.entry_point is not None:
            self._evaluate_graph(arguments)
        super().raise_error(arguments)


class Compiler:
    """Compiles and caches graphs. Data arrays become inputs, so `pm.set_data` reuses the code."""

    def __init__(self) -> None:
        self._cache: list[tuple[list[Any], list[Any], _CompiledGraph]] = []

    def __call__(
        self,
        inputs: list[Any],
        outputs: list[Any],
        objective: Any,
        variables: list[Any],
        size: int,
        is_interpreted: bool = False,
    ) -> GraphFunction:
        """Return a function of `inputs` that computes `outputs`, then a gradient.

        `outputs` have `size` entries in total. The gradient is that of `objective` with respect to
        `variables`. A function that `is_interpreted` is called too seldom to repay compilation.
        """
        arrays = [v for v in ancestors([*outputs, objective]) if _is_data(v)]
        data_inputs = {v: v.type() for v in arrays}
        outputs, all_inputs = (
            inline_graph([*outputs, objective], data_inputs),
            [*inputs, *data_inputs.values()],
        )
        for cached_inputs, cached_outputs, compiled in self._cache:  # noqa: B007
            if [v.type for v in cached_inputs] == [v.type for v in all_inputs] and (
                len(cached_outputs) == len(outputs)
                and equal_computations(cached_outputs, outputs, cached_inputs, all_inputs)
            ):
                break
        else:
            # Compile a copy: rewrites modify a graph in place, which would break cache lookups.
            compiled = _CompiledGraph(
                all_inputs, inline_graph(outputs, {}), variables, is_interpreted
            )
            self._cache.append((all_inputs, outputs, compiled))
        size += sum(math.prod(v.type.shape) for v in variables)
        data = [
            v.array if isinstance(v, MutableArray) else np.array(v.data, order="C") for v in arrays
        ]
        return GraphFunction(compiled, [v.type.shape for v in inputs], data, size)


def _is_data(variable: Any) -> bool:
    """Return whether `variable` becomes an input. A short integer vector may be a static shape."""
    if not (isinstance(variable, Constant) and isinstance(variable.type, DenseTensorType)):
        return isinstance(variable, MutableArray)
    return variable.data.size > (1 if "float" in variable.type.dtype else 8)
