"""The choice of how the step handles each log Z that depends on free variables."""

import math
from collections.abc import Collection
from enum import Enum
from typing import Any, NamedTuple

from pytensor.graph.traversal import ancestors

from pymc_nnbm.compiler.frontend.variables import FreeVariable, has_default_support
from pymc_nnbm.distributions.ops.log_z import find_varying_log_z
from pymc_nnbm.distributions.scale import get_fixed_value, is_fixed, split_fixed_terms
from pymc_nnbm.distributions.variable import is_rectified_gaussian
from pymc_nnbm.normalizer.exact import MAX_EXACT_DIMENSION
from pymc_nnbm.normalizer.table import MAX_TABLE_DIMENSION

# Reweighting needs a narrow posterior: this many rows in all, and for each parameter. The draws
# that it makes grow with the rows, and the cost of an evaluation with the sufficient statistics.
MIN_ROWS, MIN_ROWS_PER_PARAMETER, MAX_ROWS, MAX_STATISTICS = 30, 5, 20_000, 250
LIMITS_MESSAGE = (
    f"ReflectiveSlice supports up to {MAX_TABLE_DIMENSION} such parameters. It supports more for "
    f"{MIN_ROWS} to {MAX_ROWS} observed rows that share them, at {MIN_ROWS_PER_PARAMETER} rows for "
    "each. They must be continuous, have fixed bounds, set none, and be sampled by that step."
)


class Method(Enum):
    TABLE = "table"
    REWEIGHTING = "reweighting"


class LogZMethod(NamedTuple):
    """The approximation of one variable's log Z, a function of the random variables `parents`."""

    method: Method
    parents: set[Any]


def find_log_z_parents(model: Any) -> dict[Any, set[Any]]:
    """Return the free variables on which each `RectifiedGaussian`'s estimated log Z depends."""
    parents = {}
    for rv in filter(is_rectified_gaussian, model.basic_RVs):
        terms = rv.owner.op.build_logp_terms(rv.type(), *rv.owner.inputs)
        if find_varying_log_z(terms, model.basic_RVs):
            parents[rv] = set(model.free_RVs).intersection(ancestors(terms, model.basic_RVs))
    return parents


def _can_reweight(model: Any, rv: Any, parameter_count: int) -> bool:
    """Return whether `rv` has enough observed rows, which share their parameters."""
    parameters = rv.owner.op.get_parameters(*rv.owner.inputs)
    if rv not in model.observed_RVs:
        return False
    A, n = parameters.matrix.dense, parameters.size
    row_count = _count_rows(model, rv)
    statistic_count = n + (len(split_fixed_terms(A) or ()) or n * (n + 1) // 2)
    return (
        max(A.ndim - 1, *(v.ndim for v in parameters.inputs[-3:])) == 1
        and max(MIN_ROWS, MIN_ROWS_PER_PARAMETER * parameter_count) <= row_count <= MAX_ROWS
        and statistic_count <= MAX_STATISTICS
    )


def select_log_z_methods(
    model: Any, parents: dict[Any, set[Any]], available: Collection[FreeVariable]
) -> dict[Any, LogZMethod]:
    """Return a method for each variable in `parents` whose log Z the step can approximate.

    The step can sample the `available` variables. Any other log Z is estimated at each evaluation.
    Raise `NotImplementedError` if that is known to be impossible.
    """
    sizes, methods = {v.rv: v.size for v in available if v.has_fixed_transform}, {}
    for rv, parent_rvs in parents.items():
        parameters = rv.owner.op.get_parameters(*rv.owner.inputs)
        region, size = parameters.region, sum(sizes.get(v, math.inf) for v in parent_rvs)
        is_box = not (region and region.support.inequalities)
        is_exact = (region.dimension if region else parameters.size) <= MAX_EXACT_DIMENSION
        is_observed = rv in model.observed_RVs
        if is_box and (is_exact or (is_observed and parameters.is_definite())):
            continue
        if is_observed and not all(map(is_fixed, parameters.inputs[-2:])):
            # Neither approximation keeps the condition that the rows lie within unknown bounds.
            size = math.inf
        if size < math.inf and _can_reweight(model, rv, int(size)):
            methods[rv] = LogZMethod(Method.REWEIGHTING, parent_rvs)
        elif size <= MAX_TABLE_DIMENSION and (
            _count_rows(model, rv) < MIN_ROWS if is_observed else has_default_support(model, rv)
        ):
            methods[rv] = LogZMethod(Method.TABLE, parent_rvs)
        elif not is_box:
            names = ", ".join(sorted(v.name for v in parent_rvs))
            raise NotImplementedError(
                f"log Z of {rv.name} depends on {names}, and under its inequalities no estimate is "
                f"fast enough for every evaluation. {LIMITS_MESSAGE}"
            )
    return methods


def _count_rows(model: Any, rv: Any) -> int:
    """Return the number of rows of the observed `rv`."""
    shape: Any = get_fixed_value(model.rvs_to_values[rv].shape)
    return math.prod(shape[:-1])
