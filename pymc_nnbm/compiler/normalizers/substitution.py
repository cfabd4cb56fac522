"""Replacement of a partition's varying log Z terms by approximations."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_nnbm.compiler.frontend.log_z_methods import Method
from pymc_nnbm.compiler.frontend.partition import VariablePartition
from pymc_nnbm.compiler.frontend.terms import Term, build_parameters
from pymc_nnbm.compiler.normalizers.parents import Parents, TermEstimator
from pymc_nnbm.compiler.normalizers.reweighted import ReweightedTerm
from pymc_nnbm.compiler.normalizers.tabulated import TabulatedTerm
from pymc_nnbm.distributions.constrained import get_tolerance
from pymc_nnbm.distributions.log_density import Parameters, build_logp_terms
from pymc_nnbm.distributions.ops.log_z import find_varying_log_z
from pymc_nnbm.distributions.scale import get_fixed_value
from pymc_nnbm.kernels.runtime.jit import Array

Approximation = TabulatedTerm | ReweightedTerm


def _check_rows(name: str, parameters: Parameters, rows: Array) -> None:
    """Raise `ValueError` if any of the observed `rows` (count, n) is outside the support."""
    lower, upper = (get_fixed_value(v) for v in parameters.inputs[-2:])
    is_outside = ~((rows >= lower) & (rows <= upper) & np.isfinite(rows)).all(1)
    if parameters.region is not None:
        is_outside |= parameters.region.find_violations(rows, get_tolerance(rows.dtype.name)).any(1)
    if is_outside.any():
        raise ValueError(
            f"{name} has observed rows outside its bounds or constraints ({is_outside.sum()} of "
            f"{len(rows)}, the first at index {is_outside.argmax()}). Correct or remove them."
        )


def approximate_log_z(
    model: Any, partition: VariablePartition
) -> tuple[VariablePartition, list[Approximation]]:
    """Return `partition` with its `log_z_methods` applied, and the approximations, not yet fitted.

    The terms of a collapsed partition omit log Z, which its sampler looks up itself.
    """
    terms, variables = partition.terms, partition.sampled_variables + partition.conditioning
    approximations: list[Approximation] = []
    for rv, (method, parent_rvs) in partition.log_z_methods.items():
        own_terms = [term.entries for term in terms if term.owner is rv]
        if rv in model.observed_RVs:
            parameters = build_parameters(model, rv, {v.rv: v for v in variables})
            data = np.asarray(get_fixed_value(model.rvs_to_values[rv]))
            _check_rows(rv.name, parameters, data.reshape(-1, data.shape[-1]))
            data = data.astype(float)
            own_terms = build_logp_terms(parameters, pt.as_tensor(data))
        kept = [v for v in own_terms if method is Method.TABLE and not find_varying_log_z([v])]
        parents = Parents([v for v in variables if v.rv in parent_rvs])
        estimator = TermEstimator(parents, [v for v in own_terms if v not in kept])
        approximations.append(
            TabulatedTerm(estimator)
            if method is Method.TABLE
            else ReweightedTerm(estimator, parameters, data.reshape(-1, data.shape[-1]))
        )
        if not partition.collapsed:
            # The maximum keeps the term whole, so that no summand of it passes for a quadratic.
            kept.append(pt.maximum(approximations[-1].build_graph(), -np.inf))
        terms = [v for v in terms if v.owner is not rv] + [Term(v, rv) for v in kept]
    return partition._replace(terms=terms), approximations
