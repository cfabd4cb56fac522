"""Constant folding of a graph at the current data, including its static shapes."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor import sparse
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType

from pymc_nnbm.compiler.analysis.shapes import find_shape_queries, has_static_shape
from pymc_nnbm.distributions.scale import split_scale
from pymc_nnbm.kernels.runtime.jit import Array

# The open interval in which an elementwise function's values lie.
_RANGES = {"Sigmoid": (0.0, 1.0), "Exp": (0.0, np.inf), "Softplus": (0.0, np.inf)}
# The exponent p for which an Op f satisfies f(cM) = c^p f(M).
_HOMOGENEITY_DEGREES = {
    "Cholesky": 0.5,
    "MatrixInverse": -1,
    "SolveTriangular": -1,
    "ExtractDiag": 1,
}


class MutableArray(TensorVariable):
    """An input whose value, `array`, may change in place after its graph has been compiled."""

    def __init__(self, array: Array) -> None:
        super().__init__(pt.TensorType("float64", array.shape), None)
        self.array = array

    def clone(self, **kwargs: Any) -> Any:
        return MutableArray(self.array)


class Limited(ViewOp):
    """The identity, which tells `ConstantFolder` that its input lies between two limits."""

    __props__ = ("limits",)

    def __init__(self, lower: float, upper: float) -> None:
        self.limits = lower, upper


def get_core_op(node: Any) -> Any:
    """Return the Op of `node`, unwrapped if it is a `Blockwise`."""
    return getattr(node.op, "core_op", node.op)


def get_scalar_op(node: Any) -> Any:
    """Return the scalar Op of `node`, or None if `node` is None or not elementwise."""
    return node.op.scalar_op if node is not None and isinstance(node.op, Elemwise) else None


def evaluate_node(node: Any, values: list[Any]) -> list[Any]:
    """Return the output values of `node` for the input `values`, computed in Python."""
    storage = {v: [value] for v, value in zip(node.inputs, values, strict=True)}
    storage |= {v: [None] for v in node.outputs}
    computed = {v: [v in node.inputs] for v in storage}
    with np.errstate(all="ignore"):
        node.op.make_thunk(node, storage, computed, [], impl="py")()
    return [storage[v][0] for v in node.outputs]


def _find_sparse_source(matrix: Any) -> Any:
    """Return `matrix` as a sparse variable, undoing densification and transposition, or None."""
    op = matrix.owner and matrix.owner.op
    if isinstance(op, DimShuffle) and op.new_order == (1, 0):
        inner = _find_sparse_source(matrix.owner.inputs[0])
        return None if inner is None else inner.T
    if isinstance(op, sparse.DenseFromSparse):
        return matrix.owner.inputs[0]
    return matrix if isinstance(matrix.type, sparse.SparseTensorType) else None


def _build_sparse_product(op: Any, inputs: list[Any]) -> Any:
    """Return `op(*inputs)` as a sparse product, or None unless it is a dot with one sparse input.

    PyTensor builds `K @ x` as a dense product even if K is sparse.
    """
    if not isinstance(getattr(op, "core_op", op), Dot) or any(v.ndim != 2 for v in inputs):
        return None
    left, right = map(_find_sparse_source, inputs)
    if (left is None) == (right is None):
        return None
    if right is None:
        return sparse.structured_dot(left, inputs[1])
    return sparse.structured_dot(right.T, inputs[0].T).T


def inline_graph(outputs: list[Any], replacements: dict[Any, Any] | None = None) -> list[Any]:
    """Return `outputs` with inner graphs inlined and parameter checks converted to switches.

    If `replacements` is not None, they are substituted and every node is copied.
    """
    new = dict(replacements or {})
    for node in toposort(outputs, blockers=list(new)):
        inputs, op = [new.get(v, v) for v in node.inputs], node.op
        if isinstance(op, OpFromGraph):
            results = inline_graph(
                op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True))
            )
        elif isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
            results = [pt.switch(pt.all([pt.as_tensor(v) for v in inputs[1:]]), inputs[0], -np.inf)]
        elif (product := _build_sparse_product(op, inputs)) is not None:
            results = [product]
        elif replacements is not None or inputs != list(node.inputs):
            results = rebuild_node(node, inputs)
        else:
            continue
        new |= {k: v for k, v in zip(node.outputs, results, strict=True) if k not in new}
    return [new.get(v, v) for v in outputs]


def rebuild_node(node: Any, inputs: list[Any]) -> list[Any]:
    """Return the outputs of the Op of `node` on `inputs`, re-inferring static shapes."""
    return node.op.make_node(*inputs).outputs


def is_random(outputs: list[Any]) -> bool:
    """Return whether the values of `outputs` depend on a random generator."""
    return any(
        isinstance(v.type, RandomType) for v in ancestors(outputs, find_shape_queries(outputs))
    )


class ConstantFolder:
    """Folds the constants of graphs, and caches the `values` of their variables at one point.

    `limits` maps inputs to open intervals that contain all their values. A comparison that these
    determine is also folded, which removes the checks that a variable lies in its support.
    """

    def __init__(self, values: dict[Any, Array], limits: dict[Any, tuple[Any, Any]]) -> None:
        self.values, self._limits = dict(values), dict(limits)

    def get_value(self, variable: Any) -> Any:
        """Return the value of `variable`, evaluating and caching its ancestors if necessary."""
        if isinstance(variable, Constant):
            return variable.data
        if isinstance(variable, MutableArray):
            return variable.array
        if isinstance(variable, SharedVariable):
            return variable.get_value(borrow=True)
        if variable not in self.values:
            known = [v for v in ancestors([variable]) if v in self.values]
            for node in toposort([variable], blockers=known):
                results = evaluate_node(node, [self.get_value(v) for v in node.inputs])
                self.values.update(zip(node.outputs, results, strict=True))
        return self.values[variable]

    def get_shape(self, variable: Any) -> tuple[int, ...]:
        """Return the shape of `variable`, which must satisfy `has_static_shape`."""
        assert has_static_shape(variable)
        static = getattr(variable.type, "shape", ())
        return static if None not in static else np.shape(self.get_value(variable))

    def __call__(self, outputs: list[Any]) -> list[Any]:
        """Return `outputs` with shared variables and constant subgraphs replaced by constants."""
        shared = (v for v in ancestors(outputs) if isinstance(v, SharedVariable))
        new = {v: _make_constant(v, self.get_value(v)) for v in shared}
        for node in toposort(outputs):
            results = self._fold_node(node, [new.get(v, v) for v in node.inputs])
            new.update(zip(node.outputs, results, strict=True))
        return [new.get(v, v) for v in outputs]

    def _fold_node(self, node: Any, inputs: list[Any]) -> list[Any]:
        """Return the folded outputs of `node` on the folded `inputs`, and propagate limits."""
        op, scalar_op = node.op, get_scalar_op(node)
        is_constant = [isinstance(v, Constant) for v in inputs]
        if isinstance(op, Limited):
            self._limits[inputs[0]] = op.limits
            return inputs
        if not all(map(has_static_shape, inputs)):
            return rebuild_node(node, inputs)
        if isinstance(op, Shape | Shape_i):
            shape = self.get_shape(inputs[0])
            return [
                _make_constant(node.outputs[0], shape[op.i] if isinstance(op, Shape_i) else shape)
            ]
        if isinstance(scalar_op, ps.Second):
            inputs, is_constant[0] = (
                [pt.constant(np.zeros(self.get_shape(inputs[0]), bool)), inputs[1]],
                True,
            )
        if all(is_constant) and not any(isinstance(v.type, RandomType) for v in inputs):
            values = evaluate_node(rebuild_node(node, inputs)[0].owner, [v.data for v in inputs])
            return [_make_constant(*pair) for pair in zip(node.outputs, values, strict=True)]
        if (
            isinstance(op, CheckAndRaise)
            and all(is_constant[1:])
            and all(v.data for v in inputs[1:])
        ):
            return inputs[:1]
        if isinstance(scalar_op, ps.GT | ps.GE | ps.LT | ps.LE) and any(is_constant):
            comparison = self._fold_comparison(scalar_op, *inputs)
            if comparison is not None:
                return [pt.constant(comparison)]
        if (factored := self._factor_out_scale(node, inputs)) is not None:
            return [factored]
        results = rebuild_node(node, inputs)
        result = results[0]
        if (
            isinstance(scalar_op, ps.Switch)
            and is_constant[0]
            and np.ptp(inputs[0].data * 1.0) == 0
        ):
            branch, shape = inputs[1 if inputs[0].data.all() else 2], self.get_shape(result)
            if isinstance(branch, Constant):
                return [_make_constant(result, np.broadcast_to(branch.data, shape))]
            branch = branch.astype(result.dtype)
            return [branch if self.get_shape(branch) == shape else pt.alloc(branch, *shape)]
        if isinstance(op, DimShuffle) and inputs[0] in self._limits:
            shape = self.get_shape(inputs[0])
            limits = (
                np.broadcast_to(v, shape).astype(inputs[0].dtype) for v in self._limits[inputs[0]]
            )
            self._limits[result] = tuple(evaluate_node(result.owner, [v])[0] for v in limits)
        elif (
            isinstance(scalar_op, ps.Cast) and inputs[0] in self._limits and "float" in result.dtype
        ):
            self._limits[result] = self._limits[inputs[0]]
        elif type(scalar_op).__name__ in _RANGES:
            self._limits[result] = _RANGES[type(scalar_op).__name__]
        return results

    def _factor_out_scale(self, node: Any, inputs: list[Any]) -> Any:
        """Return f(cM) as c^p f(M) if M is a constant matrix, as in cov = sigma^2 C, else None."""
        power = _HOMOGENEITY_DEGREES.get(type(get_core_op(node)).__name__)
        if power is None or isinstance(inputs[0], Constant):
            return None
        scale, matrix = split_scale(inputs[0], lambda v: isinstance(v, Constant))
        if not isinstance(matrix := self([matrix])[0], Constant):
            return None
        (result,) = self._fold_node(node, [matrix, *inputs[1:]])
        return result * self([scale**power])[0]

    def _fold_comparison(self, comparison: Any, left: Any, right: Any) -> Array | None:
        """Return `comparison(left, right)` if the limits of the varying operand determine it.

        One operand must be a constant. Returns None if any entry is undetermined.
        """
        varying, bound = (right, left.data) if isinstance(left, Constant) else (left, right.data)
        if varying not in self._limits:
            return None
        low, high = self._limits[varying]
        above, below = np.asarray(low >= bound), np.asarray(high <= bound)
        if not (above | below).all():
            return None
        greater = isinstance(comparison, ps.GT | ps.GE) == (varying is left)
        shape = np.broadcast_shapes(self.get_shape(varying), bound.shape)
        return np.broadcast_to(above if greater else below, shape).copy()


def _make_constant(template: Any, value: Any) -> Any:
    """Return `value` as a constant with the dtype, or the non-dense type, of `template`."""
    if isinstance(template.type, DenseTensorType):
        return pt.constant(np.asarray(value, dtype=template.dtype))
    return template.type.make_constant(value)
