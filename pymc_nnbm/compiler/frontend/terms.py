"""A model's log density as a list of tensors, the sum of whose entries equals it."""

import math
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import SpecifyShape

from pymc_nnbm.compat import lower_xtensors
from pymc_nnbm.compiler.analysis.folding import (
    ConstantFolder,
    get_scalar_op,
    inline_graph,
    is_random,
)
from pymc_nnbm.compiler.analysis.shapes import has_static_shape, is_static_node
from pymc_nnbm.compiler.frontend.variables import FreeVariable
from pymc_nnbm.distributions.log_density import Parameters
from pymc_nnbm.distributions.variable import is_rectified_gaussian


class Term(NamedTuple):
    """A tensor of summands of the log density of `owner`, a random variable or a potential."""

    entries: Any
    owner: Any


def find_parents(model: Any, owner: Any) -> set[Any]:
    """Return the free variables in the log density of `owner`, a random variable or a potential.

    These include the variables on which a parent's transform depends, as for `Uniform(0, x)`.
    """
    variables, free_rvs = set(model.basic_RVs), set(model.free_RVs)
    graphs = [owner, *owner.owner.inputs] if owner in variables else [owner]
    found: set[Any] = set()
    while new := free_rvs.intersection(ancestors(graphs, blockers=variables)) - found:
        found |= new
        graphs = [
            transform.backward(model.rvs_to_values[rv], *rv.owner.inputs)
            for rv in new
            if (transform := model.rvs_to_transforms[rv]) is not None
        ]
    return found


def _map_to_placeholders(model: Any, variables: dict[Any, FreeVariable]) -> dict[str, Any]:
    """Return the arguments with which PyMC replaces each of `variables` by its `placeholder`."""
    boxed = dict.fromkeys(rv for rv, v in variables.items() if v.is_boxed)
    return {
        "rvs_to_values": model.rvs_to_values | {rv: v.placeholder for rv, v in variables.items()},
        "rvs_to_transforms": model.rvs_to_transforms | boxed,
    }


def _replace_placeholders(graphs: list[Any], variables: dict[Any, FreeVariable]) -> list[Any]:
    replacements = {v.placeholder: v.placeholder_graph for v in variables.values()}
    return lower_xtensors(inline_graph(lower_xtensors(graphs), replacements))


def build_parameters(model: Any, rv: Any, variables: dict[Any, FreeVariable]) -> Parameters:
    """Return the parameters of the `RectifiedGaussian` `rv`, as graphs of each `sampler_input`."""
    graphs = replace_rvs_by_values(rv.owner.inputs[2:], **_map_to_placeholders(model, variables))
    return rv.owner.op.get_parameters(None, None, *_replace_placeholders(graphs, variables))


def build_terms(model: Any, owners: list[Any], variables: dict[Any, FreeVariable]) -> list[Term]:
    """Return the log densities of `owners`, as graphs of each `sampler_input` of `variables`.

    Only variables that are not boxed keep their transform and Jacobian. Raises `ValueError` if a
    graph contains a random generator.
    """
    mappings = _map_to_placeholders(model, variables)
    rectified = [
        v for v in owners if v in variables and is_rectified_gaussian(v) and variables[v].is_boxed
    ]
    replaced = {v: w for v in owners if v in variables and (w := variables[v].build_prior_terms())}
    others = [v for v in owners if v in model.basic_RVs and v not in (*rectified, *replaced)]
    potentials = [v for v in owners if v not in model.basic_RVs]
    graphs = transformed_conditional_logp(others, **mappings) if others else []
    graphs += replace_rvs_by_values(potentials, **mappings)
    terms = list(map(Term, graphs, others + potentials))
    terms += [Term(v, rv) for rv, own_terms in replaced.items() for v in own_terms]
    for rv in rectified:
        inputs = [*rv.owner.inputs[:2], *replace_rvs_by_values(rv.owner.inputs[2:], **mappings)]
        own_terms = rv.owner.op.build_logp_terms(variables[rv].placeholder, *inputs)
        terms += [Term(v, rv) for v in own_terms]
    graphs = _replace_placeholders([term.entries for term in terms], variables)
    if is_random(graphs):
        raise ValueError(
            "The likelihood is itself random, as with pm.Minibatch or pm.Simulator, so a Markov "
            "chain cannot target it. Use the whole data, or pm.fit or pm.sample_smc."
        )
    return [Term(graph, term.owner) for graph, term in zip(graphs, terms, strict=True)]


def _split_conjunction(condition: Any) -> list[Any]:
    """Return the tensors whose entries must all be true for `condition` to be true."""
    wrappers = All | DimShuffle | MakeVector | ScalarFromTensor | TensorFromScalar
    node = condition.owner
    if node is None or not (
        isinstance(node.op, wrappers) or isinstance(get_scalar_op(node), ps.AND)
    ):
        return [condition]
    return [operand for v in node.inputs for operand in _split_conjunction(v)]


def _is_negative_infinity(variable: Any) -> bool:
    return isinstance(variable, Constant) and bool((variable.data == -np.inf).all())


def split_summands(term: Any, graph: ConstantFolder) -> list[Any]:
    """Split `term` at its outer sums, into tensors that sum to it up to a finite constant."""
    summands = (
        v if has_static_shape(v) else v.sum() for v in _split_scaled_summands(term, graph, 1.0)
    )
    return [v for v in summands if not (isinstance(v, Constant) and np.isfinite(v.data).all())]


def _split_scaled_summands(term: Any, graph: ConstantFolder, factor: float) -> list[Any]:
    """Return float64 tensors whose entries sum to `factor * term.sum()`."""
    if isinstance(term, Constant):
        return [pt.constant(factor * np.sum(term.data, dtype=float), dtype="float64")]
    node, op = term.owner, get_scalar_op(term.owner)

    def split_input(variable: Any, multiplier: Any = 1.0) -> list[Any]:
        """Split `multiplier * variable`, an input that is broadcast to the shape of `term`."""
        repeat_count = math.prod(graph.get_shape(term)) / max(
            math.prod(graph.get_shape(variable)), 1
        )
        return _split_scaled_summands(variable, graph, factor * multiplier * repeat_count)

    if node is not None and "float" in term.dtype and is_static_node(node):
        first, *rest = node.inputs
        if isinstance(op, ps.Switch) and _is_negative_infinity(rest[1]):
            # Check elementwise, so that one invalid row does not reject proposals for the others.
            conditions = [
                v
                for v in _split_conjunction(first)
                if not (isinstance(v, Constant) and v.data.all())
            ]
            return split_input(rest[0]) + [
                pt.switch(condition, 0.0, -np.inf) for condition in conditions
            ]
        if isinstance(op, ps.Switch) and all(first.type.broadcastable):
            # A scalar condition selects the branch, as for a negative binomial's Poisson limit.
            condition = first.squeeze()
            return [pt.switch(condition, v, 0.0) for v in split_input(rest[0])] + [
                pt.switch(condition, 0.0, v) for v in split_input(rest[1])
            ]
        if isinstance(node.op, Sum | DimShuffle | SpecifyShape | ViewOp):
            return _split_scaled_summands(first, graph, factor)
        if isinstance(node.op, Alloc) or isinstance(op, ps.Identity | ps.Cast):
            return split_input(first)
        if isinstance(op, ps.Add | ps.Sub | ps.Neg):
            signs = {ps.Sub: [1, -1], ps.Neg: [-1]}.get(type(op), [1] * len(node.inputs))
            return [v for pair in zip(node.inputs, signs, strict=True) for v in split_input(*pair)]
        if isinstance(op, ps.Mul | ps.TrueDiv):
            # One input is split further if the others are constant scalars.
            varying = [v for v in node.inputs if not (isinstance(v, Constant) and v.data.size == 1)]
            if len(varying) == 1 and (isinstance(op, ps.Mul) or varying[0] is first):
                scale = math.prod(v.data.item() for v in node.inputs if v is not varying[0])
                if 0 < abs(scale) < np.inf:
                    return split_input(varying[0], scale if isinstance(op, ps.Mul) else 1 / scale)
    term = term.astype("float64")
    return [term if factor == 1 else term * pt.constant(np.full((1,) * term.ndim, factor))]
