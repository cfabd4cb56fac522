"""A sound test of whether a graph is quadratic in x. Any Op without a rule fails the test.

Testing whether the Hessian's graph depends on x is not sound, as it accepts abs and switches.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort

from pymc_nnbm.compiler.analysis.folding import get_scalar_op
from pymc_nnbm.compiler.analysis.linear_maps import classify_node
from pymc_nnbm.compiler.analysis.shapes import is_static_node


def get_exponent(node: Any) -> int | None:
    """Return the exponent if `node` is a square or a constant power of 1 or 2, else None."""
    op = get_scalar_op(node)
    if isinstance(op, ps.Pow) and isinstance(node.inputs[1], Constant):
        powers = np.unique(node.inputs[1].data).tolist()
        return int(powers[0]) if powers in ([1], [2]) else None
    return 2 if isinstance(op, ps.Sqr) else None


def _compute_node_degree(node: Any, degrees: list[float]) -> float:
    """Return the output degree of `node` from its input `degrees`, or inf if not polynomial."""
    op, inputs = get_scalar_op(node), node.inputs
    if not is_static_node(node):
        return math.inf
    if op is None:
        kind, linear = classify_node(node)
        if not linear or any(
            not isinstance(v, Constant) for i, v in enumerate(inputs) if i not in linear
        ):
            return math.inf
        return sum(degrees) if kind == "dot" else max(degrees)
    if isinstance(op, ps.Mul) or (isinstance(op, ps.TrueDiv) and not degrees[1]):
        return sum(degrees)
    if power := get_exponent(node):
        return power * degrees[0]
    is_mask = isinstance(op, ps.Switch | ps.Second) and isinstance(inputs[0], Constant)
    is_float_cast = isinstance(op, ps.Cast) and "float" in node.outputs[0].dtype
    is_additive = isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Identity)
    return max(degrees) if is_mask or is_float_cast or is_additive else math.inf


def compute_degrees(
    x: Collection[Any], outputs: list[Any], hyperparameters: Collection[Any] = ()
) -> dict[Any, float]:
    """Return the polynomial degree in the inputs `x` of each ancestor of `outputs` that uses them.

    A sum of x times arrays that depend on `hyperparameters` gets degree inf, because updating its
    quadratic form costs more than evaluating the graph.
    """
    degrees, hyperparameter_dependents = dict.fromkeys(x, 1.0), set(hyperparameters)
    array_weighted: set[Any] = set()
    for node in toposort(outputs):
        inputs = node.inputs
        if not hyperparameter_dependents.isdisjoint(inputs):
            hyperparameter_dependents.update(node.outputs)
        if any(v in degrees for v in inputs):
            degree = _compute_node_degree(node, [degrees.get(v, 0) for v in inputs])
            is_product = (
                isinstance(get_scalar_op(node), ps.Mul | ps.TrueDiv)
                or classify_node(node)[0] == "dot"
            )
            weights = [
                v
                for v in inputs
                if v in hyperparameter_dependents and v not in degrees and is_product
            ]
            if not array_weighted.isdisjoint(inputs) or any(
                not all(v.type.broadcastable) for v in weights
            ):
                array_weighted.update(node.outputs)
                if (
                    degree == 1
                    and get_scalar_op(node) is None
                    and classify_node(node)[0] != "select"
                ):
                    degree = math.inf
            degrees.update(dict.fromkeys(node.outputs, degree))
    return degrees
