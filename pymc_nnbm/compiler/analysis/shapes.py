"""A proof that a variable's shape is the same for every value of the graph's inputs."""

from typing import Any
from weakref import WeakKeyDictionary

import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import Shape, Shape_i

from pymc_nnbm.compat import infer_output_shapes

_proofs: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def find_shape_queries(outputs: list[Any]) -> list[Any]:
    """Return the ancestors of `outputs` that read only the shape of their input."""
    return [v for v in ancestors(outputs) if v.owner and isinstance(v.owner.op, Shape | Shape_i)]


def has_static_shape(variable: Any) -> bool:
    """Return whether `variable`, in a constant-folded graph, provably has a constant shape.

    `data[:k]` and `x[x > 0]`, for example, do not.
    """
    if variable.owner is None or None not in getattr(variable.type, "shape", ()):
        return True
    if variable not in _proofs:
        node = variable.owner
        _proofs[variable] = all(map(has_static_shape, node.inputs)) and (
            isinstance(node.op, Elemwise | DimShuffle | CAReduce) or _ignores_values(variable)
        )
    return _proofs[variable]


def is_static_node(node: Any) -> bool:
    """Return whether all inputs and outputs of `node` have static shapes."""
    return all(map(has_static_shape, (*node.inputs, *node.outputs)))


def _ignores_values(variable: Any) -> bool:
    """Return whether the shape rule for `variable` depends only on constants and input shapes."""
    node = variable.owner
    input_shapes = [tuple(v.shape) if hasattr(v.type, "ndim") else None for v in node.inputs]
    try:
        shape = infer_output_shapes(node, input_shapes)[variable.index]
    except (ShapeError, NotImplementedError):
        return False
    if shape is None or any(length is None for length in shape):
        return False
    lengths = [pt.as_tensor(length) for length in shape]
    queries = {
        query
        for query in find_shape_queries(lengths)
        if query.owner.inputs[0] not in node.outputs and has_static_shape(query.owner.inputs[0])
    }
    return all(v.owner or isinstance(v, Constant) for v in ancestors(lengths, queries))
