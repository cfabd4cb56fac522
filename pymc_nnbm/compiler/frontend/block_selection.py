"""The choice of the variables that form x, and of those that multiply it as factors."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pymc_nnbm.compiler.analysis.degree import compute_degrees
from pymc_nnbm.compiler.analysis.folding import get_scalar_op
from pymc_nnbm.compiler.frontend.terms import Term
from pymc_nnbm.compiler.frontend.variables import FreeVariable, Point
from pymc_nnbm.distributions.variable import is_rectified_gaussian

# A smaller variable that multiplies x is sampled more efficiently as a hyperparameter.
_MIN_FACTOR_SIZE = 9


def _is_coefficient(degrees: dict[Any, float]) -> bool:
    """Return whether the scalar with these `degrees` multiplies a column of data."""
    nodes = (v.owner for v, degree in degrees.items() if degree == 1 and v.owner)
    return any(
        isinstance(get_scalar_op(node), ps.Mul)
        and any(isinstance(v, Constant) and v.data.size > 1 for v in node.inputs)
        for node in nodes
    )


def select_blocks(
    candidates: list[FreeVariable], terms: list[Term], point: Point
) -> list[list[FreeVariable]]:
    """Greedily select the quadratic block and then the factors from `candidates`.

    Returns an empty list if no candidate has a quadratic prior log density.
    """
    graphs, candidate_rvs = [term.entries for term in terms], {v.rv for v in candidates}

    def find_nonquadratic_terms(block: list[FreeVariable]) -> tuple[set[int], dict[Any, float]]:
        """Return the indices of the terms of degree > 2 in `block`, and each variable's degree."""
        degrees = compute_degrees([v.sampler_input for v in block], graphs)
        return {k for k, v in enumerate(graphs) if degrees.get(v, 0) > 2}, degrees

    individual = {v: find_nonquadratic_terms([v]) for v in candidates if v.is_boxed}
    # A variable is eligible if its prior log density is quadratic within its bounds.
    eligible = [
        v
        for v, (term_indices, _) in individual.items()
        if all(terms[k].owner is not v.rv for k in term_indices)
    ]
    is_bounded = {v: np.isfinite(v.compute_bounds(point)).any() for v in eligible}
    eligible.sort(
        key=lambda v: (
            not is_rectified_gaussian(v.rv),
            bool(individual[v][0]),
            -v.size,
            not is_bounded[v],
        )
    )
    quadratic_block: list[FreeVariable] = []
    factors = []
    for v in eligible:
        (before, block_degrees), (after, joint_degrees) = (
            find_nonquadratic_terms(quadratic_block),
            find_nonquadratic_terms([*quadratic_block, v]),
        )
        added = after - before
        products = [
            w
            for w, d in joint_degrees.items()
            if d == 2 and block_degrees.get(w) == individual[v][1].get(w) == 1
        ]
        multiplies_block = not set(products).isdisjoint(ancestors([graphs[k] for k in after]))
        if multiplies_block and (v.size >= _MIN_FACTOR_SIZE or v.region):
            factors.append([v])
            continue
        breaks_quadratic_term = any(graphs[k] in block_degrees for k in added)
        # A scale, or a parameter of another variable's prior, mixes better in log space.
        is_scale_or_prior_parameter = any(terms[k].owner in candidate_rvs for k in added) or (
            added and is_bounded[v] and v.size == 1 and not _is_coefficient(individual[v][1])
        )
        if not breaks_quadratic_term and (
            is_rectified_gaussian(v.rv) or not (is_scale_or_prior_parameter or multiplies_block)
        ):
            quadratic_block.append(v)
    return [quadratic_block or eligible[:1], *factors] if eligible else []
