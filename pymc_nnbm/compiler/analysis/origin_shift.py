"""A pass that shifts the origin of a graph's inputs, so that large constants cancel once.

With x = u + c and m = v + d, the graph `x - m` becomes `(u - v) + (c - d)`.
"""

from functools import cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort

from pymc_nnbm.compiler.analysis.folding import (
    ConstantFolder,
    evaluate_node,
    get_scalar_op,
    rebuild_node,
)
from pymc_nnbm.compiler.analysis.linear_maps import classify_node
from pymc_nnbm.compiler.analysis.shapes import is_static_node
from pymc_nnbm.kernels.runtime.jit import Array


def _find_linear_inputs(node: Any) -> list[int]:
    """Return the indices of the inputs in which `node` is jointly linear, if the rest are fixed."""
    scalar_op, (kind, indices) = get_scalar_op(node), classify_node(node)
    varying = [index for index, v in enumerate(node.inputs) if not isinstance(v, Constant)]
    if isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Identity):
        linear = list(range(len(node.inputs)))
    elif isinstance(scalar_op, ps.Mul) or kind == "dot":
        linear = varying[:1]
    else:
        linear = [0] if isinstance(scalar_op, ps.TrueDiv) else list(indices)
    is_float64 = all(getattr(v, "dtype", None) == "float64" for v in node.outputs)
    return linear if is_float64 and set(varying) <= set(linear) and is_static_node(node) else []


def shift_origin(outputs: list[Any], origins: dict[Any, Array], graph: ConstantFolder) -> list[Any]:
    """Return `outputs`, with each input in `origins` redefined as its offset from that origin."""
    # A variable maps to a pair (constant, offset) that sums to it, or else to its new graph.
    decompositions = {v: (origin, v) for v, origin in origins.items()}
    replacements: dict[Any, Any] = {}

    @cache
    def recombine_variable(variable: Any) -> Any:
        if variable not in decompositions:
            return replacements.get(variable, variable)
        constant, offset = decompositions[variable]
        return offset + pt.constant(constant, dtype="float64") if np.any(constant) else offset

    def decompose_variable(variable: Any) -> tuple[Array, Any]:
        zeros = np.zeros(graph.get_shape(variable), variable.dtype)
        if isinstance(variable, Constant):
            return variable.data, pt.constant(zeros)
        return decompositions.get(variable) or (zeros, recombine_variable(variable))

    for node in toposort(outputs) if origins else ():
        linear = _find_linear_inputs(node)
        if any(node.inputs[index] in decompositions for index in linear):
            pairs = [
                decompose_variable(v) if index in linear else (v.data, v)
                for index, v in enumerate(node.inputs)
            ]
            constants, offsets = map(list, zip(*pairs, strict=True))
            results = zip(evaluate_node(node, constants), rebuild_node(node, offsets), strict=True)
            decompositions.update(zip(node.outputs, results, strict=True))
        else:
            new_outputs = rebuild_node(node, list(map(recombine_variable, node.inputs)))
            replacements.update(zip(node.outputs, new_outputs, strict=True))
    return list(map(recombine_variable, outputs))
