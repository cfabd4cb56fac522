"""The rules for linear Ops: which inputs an Op is linear in, and its sparse matrix.

`classify_node` assigns a kind, and `build_linear_map` finds the matrix for that kind by evaluating
the Op on indices.
"""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Constant
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor import subtensor
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from scipy import sparse

from pymc_nnbm.compiler.analysis.folding import ConstantFolder, evaluate_node, get_core_op
from pymc_nnbm.density.target import MAX_DENSE
from pymc_nnbm.kernels.runtime.jit import Array

_REARRANGING_OPS = (
    Alloc,
    DimShuffle,
    ExtractDiag,
    Repeat,
    Reshape,
    SpecifyShape,
    Split,
    DeepCopyOp,
)
_SOLVE_OP_NAMES = ("Solve", "SolveTriangular", "CholeskySolve")


def classify_node(node: Any) -> tuple[str, range]:
    """Return the kind of the non-elementwise `node`, and the indices of its linear inputs.

    Its other inputs must be constants. An Op without a rule has the kind "other" and no indices.
    """
    op, name, input_count = get_core_op(node), type(get_core_op(node)).__name__, len(node.inputs)
    if op is node.op:
        is_indexing = isinstance(op, subtensor.Subtensor) or name.startswith("AdvancedSubtensor")
        if is_indexing or isinstance(op, (*_REARRANGING_OPS, ViewOp)):
            return "select", range(1)
        if isinstance(op, Join | MakeVector):
            # Before PyTensor 3, the first input of a Join is its axis.
            return "select", range(isinstance(op, Join) and not node.inputs[0].ndim, input_count)
        if isinstance(op, subtensor.IncSubtensor) or name.startswith("AdvancedIncSubtensor"):
            return "select" if op.set_instead_of_inc else "scatter", range(2)
        if isinstance(op, Sum):
            return "sum", range(1)
        if isinstance(op, CumOp) and op.mode == "add" and op.axis is not None:
            # Its matrix is dense, so a long cumulative sum is treated as non-quadratic.
            is_small = (node.inputs[0].type.shape[op.axis] or 0) <= MAX_DENSE
            return ("along", range(1)) if is_small else ("other", range(0))
    if isinstance(op, Dot):
        return "dot", range(2)
    if name in _SOLVE_OP_NAMES:
        return "along", range(1, 2)
    is_constant = [isinstance(v, Constant) for v in node.inputs[:2]]
    varying = range(1, 2) if is_constant[:1] == [True] else range(1)
    if name in ("Convolve1d", "Convolve2d"):
        return "convolve", varying
    is_sparse = [isinstance(v.type, SparseTensorType) for v in node.inputs]
    if name in ("StructuredDot", "Dot") and is_sparse == is_constant and op is node.op:
        return "sparse_dot", varying
    return "other", range(0)


def make_flat_indices(shape: tuple[int, ...]) -> Array:
    """Return an array of this `shape` in which each entry is its flat index."""
    return np.arange(math.prod(shape)).reshape(shape)


def _rebuild_in_float64(node: Any, input_indices: range) -> Any:
    """Return `node` with float64 inputs at `input_indices`, which represent any index exactly."""
    inputs = [
        pt.tensor(dtype="float64", shape=v.type.shape) if i in input_indices else v
        for i, v in enumerate(node.inputs)
    ]
    return (
        pt.stack(inputs)
        if type(node.op).__name__ == "MakeVector"
        else node.op(*inputs, return_list=True)[0]
    ).owner


def _evaluate_output(node: Any, arrays: dict[int, Array], output: int = 0) -> Array:
    """Return the value of `node.outputs[output]`, given non-constant `arrays` by input index."""
    values = [arrays.get(i, getattr(v, "data", None)) for i, v in enumerate(node.inputs)]
    return np.asarray(evaluate_node(node, values)[output])


def find_source_indices(node: Any, graph: ConstantFolder, index: int, output: int) -> Array:
    """Return the flat index in input `index` of each entry of `output` of a "select" `node`.

    Entries that do not come from that input get -1.
    """
    inputs = classify_node(node)[1]
    arrays = {i: np.zeros(graph.get_shape(node.inputs[i])) for i in inputs}
    arrays[index] = make_flat_indices(arrays[index].shape) + 1.0
    return _evaluate_output(_rebuild_in_float64(node, inputs), arrays, output).astype(np.int64) - 1


def _build_sparse_matrix(
    rows: Any, columns: Any, values: Any, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return a CSR matrix from broadcast triplets, omitting zeros and negative `columns`."""
    rows, columns, values = (v.ravel() for v in np.broadcast_arrays(rows, columns, values))
    kept = (columns >= 0) & (values != 0)
    return sparse.csr_array((values[kept], (rows[kept], columns[kept])), shape)


def _find_scatter_indices(node: Any, graph: ConstantFolder) -> tuple[Array, Array]:
    """Return flat indices (in the output, in the increment) for a "scatter" `node`."""
    destination, increment, *indices = node.inputs
    index_input = pt.tensor(dtype="float64", shape=destination.type.shape)
    name = type(node.op).__name__.replace("Inc", "")
    op_arguments = [node.op.idx_list] if hasattr(node.op, "idx_list") and "1" not in name else []
    gather_node = getattr(pt.subtensor, name)(*op_arguments)(index_input, *indices).owner
    rows = _evaluate_output(
        gather_node, {0: 1.0 * make_flat_indices(graph.get_shape(destination))}
    ).astype(np.int64)
    return rows, make_flat_indices(graph.get_shape(increment))


def _compute_axis_coefficients(node: Any, graph: ConstantFolder, index: int) -> tuple[Array, Array]:
    """Return the columns and values (n, *output_shape) of a solve or cumulative sum on one axis."""
    op, shape = get_core_op(node), graph.get_shape(node.inputs[index])
    axis, flat_indices = -op.b_ndim if index else op.axis, make_flat_indices(shape)
    float_node, output_shape = (
        _rebuild_in_float64(node, range(index, index + 1)),
        graph.get_shape(node.outputs[0]),
    )
    columns = [np.take(flat_indices, [k], axis) for k in range(shape[axis])]
    values = [
        _evaluate_output(float_node, {index: 1.0 * (flat_indices == column)}) for column in columns
    ]
    return np.array([np.broadcast_to(v, output_shape) for v in columns]), np.array(values)


def _compute_convolution_coefficients(
    node: Any, graph: ConstantFolder, index: int
) -> tuple[Array, Array]:
    """Return the columns and values (taps, *output_shape) of a convolution of input `index`."""
    taps, float_node = node.inputs[1 - index].data, _rebuild_in_float64(node, range(2))
    flat_indices = make_flat_indices(graph.get_shape(node.inputs[index])) + 1.0
    rank = 1 if "1d" in type(get_core_op(node)).__name__ else 2
    columns, values = [], []
    for tap in np.ndindex(taps.shape[-rank:]):
        unit = np.zeros(taps.shape)
        unit[(..., *tap)] = 1
        columns.append(
            np.rint(_evaluate_output(float_node, {index: flat_indices, 1 - index: unit})) - 1
        )
        values.append(taps[(..., *tap, *[None] * rank)] + 0 * columns[-1])
    return np.array(columns, dtype=np.int64), np.array(values)


def build_linear_map(node: Any, graph: ConstantFolder, index: int, output: int) -> sparse.csr_array:
    """Return the matrix that maps the flattened input `index` of `node` to its flat `output`."""
    kind, input_shape = classify_node(node)[0], graph.get_shape(node.inputs[index])
    rows = make_flat_indices(graph.get_shape(node.outputs[output]))
    shape = rows.size, math.prod(input_shape)
    if kind == "select":
        return _build_sparse_matrix(
            rows, find_source_indices(node, graph, index, output), 1.0, shape
        )
    if kind == "scatter":
        return _build_sparse_matrix(
            *(_find_scatter_indices(node, graph) if index else (rows, rows)), 1.0, shape
        )
    if kind == "sparse_dot":
        sparse_input = node.inputs[1 - index]
        assert isinstance(sparse_input, Constant)
        identity = sparse.eye_array(1 if len(input_shape) == 1 else input_shape[index])
        factors = (sparse_input.data, identity) if index else (identity, sparse_input.data.T)
        return sparse.csr_array(sparse.kron(*factors, format="csr"), dtype=float)
    return _build_sparse_matrix(
        rows,
        *(_compute_axis_coefficients if kind == "along" else _compute_convolution_coefficients)(
            node, graph, index
        ),
        shape,
    )
