"""The dependency components of the non-quadratic term, and the partition of x into rows."""

from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_nnbm.compiler.analysis.folding import ConstantFolder, get_scalar_op
from pymc_nnbm.compiler.analysis.linear_maps import (
    classify_node,
    find_source_indices,
    make_flat_indices,
)
from pymc_nnbm.compiler.analysis.shapes import has_static_shape, is_static_node
from pymc_nnbm.kernels.runtime.jit import Array


def find_components(sources: Array, targets: Array, vertex_count: int) -> Array:
    """Return each vertex's connected component, for the edges from `sources` to `targets`."""
    edges = sparse.coo_array(
        (np.ones(len(sources), dtype=bool), (sources, targets)), (vertex_count, vertex_count)
    )
    return connected_components(edges, directed=False)[1]


def find_dependency_components(
    graph: ConstantFolder, predictors: list[Any], outputs: list[Any]
) -> tuple[Array, Array]:
    """Return the dependency component of each entry of `predictors`, and of each of `outputs`.

    Every entry in the graph is labeled with one predictor entry that it depends on, or with -1.
    Labels on which one entry depends are merged. An Op without a rule merges all its input labels.
    """
    labels, label_count, edges = {}, 0, [np.zeros((2, 0), dtype=int)]
    for variable in predictors:
        labels[variable] = label_count + make_flat_indices(graph.get_shape(variable))
        label_count += labels[variable].size

    def merge_labels(arrays: list[Array], axes: Any = ()) -> Array:
        """Connect the labels of `arrays`, elementwise and along `axes`. Return their maximum."""
        representative = reduce(
            np.maximum, (v.max(axes, keepdims=True, initial=-1) for v in arrays)
        )
        for array in arrays:
            pairs = np.reshape(np.broadcast_arrays(array, representative), (2, -1))
            edges.append(pairs[:, (pairs[0] >= 0) & (pairs[0] != pairs[1])])
        return representative

    def compute_label(node: Any, output: int) -> Array:
        input_labels = {i: labels[v] for i, v in enumerate(node.inputs) if v in labels}
        (kind, linear_indices), rank = classify_node(node), node.outputs[output].type.ndim
        others = [v for i, v in enumerate(node.inputs) if i not in linear_indices]
        if get_scalar_op(node):
            return merge_labels(list(input_labels.values()))
        if kind == "select" and all(isinstance(v, Constant) for v in others):
            selected = (
                np.append(v, -1)[find_source_indices(node, graph, i, output)]
                for i, v in input_labels.items()
            )
            return reduce(np.maximum, selected)
        if isinstance(node.op, CAReduce):
            return merge_labels([input_labels[0]], node.op.axis).reshape(
                graph.get_shape(node.outputs[0])
            )
        if kind == "dot" and min(v.ndim for v in node.inputs) >= 2:
            return merge_labels([merge_labels([v], -1 - i) for i, v in input_labels.items()])
        batch = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
        representatives = [
            merge_labels([v], tuple(range(batch, v.ndim))) for v in input_labels.values()
        ]
        return merge_labels(
            [v.reshape(v.shape[:batch] + (1,) * (rank - batch)) for v in representatives]
        )

    for node in toposort(outputs, blockers=predictors):
        if not any(v in labels for v in node.inputs):
            continue
        is_tracked = is_static_node(node) and all(hasattr(v.type, "ndim") for v in node.outputs)
        for k, output in enumerate(node.outputs):
            if is_tracked:
                label = compute_label(node, k)
            else:
                label = merge_labels([labels[v].ravel() for v in node.inputs if v in labels], 0)[0]
            shape = graph.get_shape(output) if has_static_shape(output) else ()
            labels[output] = np.broadcast_to(label, shape)
    sources, targets = np.concatenate(edges, 1)
    component = find_components(sources, targets, label_count)
    entry_labels = np.concatenate([labels[v].ravel() for v in outputs])
    return component, np.append(component, component.max() + 1)[entry_labels]


def compute_row_order(component: Array) -> tuple[Array, int]:
    """Return a permutation of x and the maximum count of equal-sized rows that split no component.

    `component` (size,) is the connected component of each coordinate.
    """
    sizes = np.bincount(component)
    row_count = int(np.gcd.reduce(np.bincount(sizes)[1:]))
    row = np.empty(len(sizes), dtype=int)
    row[np.argsort(-sizes, kind="stable")] = np.arange(len(sizes)) % row_count
    return np.argsort(row[component], kind="stable"), row_count
