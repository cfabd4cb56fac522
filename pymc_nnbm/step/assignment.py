"""The variables that a plain `pm.sample()` assigns to the step."""

from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from pymc.initial_point import make_initial_point_fn

from pymc_nnbm.compat import find_calling_model, is_external_nuts_requested
from pymc_nnbm.compiler.backend.lowering import is_possibly_multimodal
from pymc_nnbm.compiler.frontend.log_z_methods import find_log_z_parents
from pymc_nnbm.compiler.frontend.partition import partition_variables
from pymc_nnbm.compiler.frontend.variables import Point, has_default_support
from pymc_nnbm.distributions.variable import is_rectified_gaussian

IS_DEFAULT_STEP = ContextVar("is_default_step", default=False)


def _is_step_preferred(rv: Any) -> bool:
    """Return whether `rv` is a `RectifiedGaussian` that may be multimodal or has constraints.

    With constraints, this step is far faster than NUTS.
    """
    return is_rectified_gaussian(rv) and (
        bool(rv.owner.op.region) or not rv.owner.op.is_definite(rv.owner)
    )


def make_initial_point(model: Any) -> Point:
    return make_initial_point_fn(model=model, return_transformed=True)(0)


@lru_cache(maxsize=1)
def _select_variables(model: Any, terms: tuple[Any, ...], is_default_step: bool) -> set[Any]:
    """Return the variables of `model` that `pm.sample()` assigns to this step by default.

    Cached because PyMC calls `competence` once per variable. `terms` only extends the cache key.
    """
    required = {
        rv for rv in model.free_RVs if _is_step_preferred(rv) and has_default_support(model, rv)
    }
    is_whole = required.issuperset(rv for rv in model.free_RVs if "float" in rv.dtype)
    if not (is_default_step or find_log_z_parents(model)) and (is_whole or not required):
        return required
    for partition in partition_variables(model, None, make_initial_point(model), collapse=True):
        group = {v.rv for v in partition.sampled_variables}
        required |= (
            group if is_default_step or partition.log_z_methods or group & required else set()
        )
    return required


def is_assigned(rv: Any) -> bool:
    """Return whether the calling `pm.sample` should give the free variable `rv` to the step."""
    model = find_calling_model(rv)
    if model is None:
        return _is_step_preferred(rv)
    if is_external_nuts_requested() and not any(
        map(is_possibly_multimodal, filter(is_rectified_gaussian, model.free_RVs))
    ):
        return False
    terms = (*model.basic_RVs, *model.potentials)
    return rv in _select_variables(model, terms, IS_DEFAULT_STEP.get())
