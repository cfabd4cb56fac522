"""The PyMC step method."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pymc.model import modelcontext
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars

from pymc_nnbm.compat import (
    ChainHooks,
    accept_nuts_options,
    find_sibling_steps,
)
from pymc_nnbm.compiler.backend.codegen import Compiler
from pymc_nnbm.compiler.frontend.data_snapshot import DataSnapshot
from pymc_nnbm.compiler.frontend.partition import (
    VariablePartition,
    find_claimed_variables,
    find_unsupported_transforms,
    is_third_party,
    partition_variables,
)
from pymc_nnbm.compiler.frontend.variables import Point
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.sampling.adaptation.pipeline import check_moves
from pymc_nnbm.sampling.stats import STATS
from pymc_nnbm.step.assignment import IS_DEFAULT_STEP, is_assigned, make_initial_point
from pymc_nnbm.step.block import Block, Stats

# A chain that no other step affects converges during the pilot runs, so its warm-up can be short.
_SHORT_TUNE_STEPS = 100


@dataclass_state
class ReflectiveSliceState(StepMethodState):
    tune: bool
    chains: bytes


def _validate_partitions(
    model: Any, requested: list[Any] | None, point: Point, moves: str
) -> list[VariablePartition]:
    """Return the partitions for the `requested` variables, or the default ones for None.

    Raise `ValueError` if this step cannot sample a requested variable, or has none to sample.
    """
    if claimed := find_claimed_variables(model).intersection(requested or ()):
        raise ValueError(
            f"{claimed.pop().name} belongs to another library's step method, so its logp may be a "
            "placeholder. Leave it out of vars."
        )
    for rv in find_unsupported_transforms(model).intersection(requested or model.free_RVs):
        raise ValueError(
            f"{rv.name} has the transform {model.rvs_to_transforms[rv].name!r}, which may "
            "change its support. Remove it, or sample this variable with NUTS."
        )
    partitions = partition_variables(model, requested, point, collapse=moves == "auto")
    sampled = {v.rv for group in partitions for v in group.sampled_variables if v.is_continuous}
    family = (
        "RectifiedGaussian, HalfNormal, TruncatedNormal, Exponential, Uniform, Normal, MvNormal "
        "or Dirichlet"
    )
    if unsupported := [rv.name for rv in requested or () if rv not in sampled]:
        raise ValueError(
            f"{unsupported[0]} is not a {family}, nor a continuous variable that is coupled to "
            "one in vars. Leave it out of vars."
        )
    if not partitions:
        raise ValueError(
            f"The model has no free {family} variable that NUTS would not sample better. "
            "Call pm.sample() without this step."
        )
    return partitions


class ReflectiveSlice(ChainHooks, BlockedStep):
    """Sample `RectifiedGaussian` variables, and the continuous variables that are coupled to them.

    Variables in which the log density is jointly quadratic are updated as one block, with exact
    moves. A non-quadratic likelihood adds a Metropolis test, and a multimodal posterior adds
    tempering and independence proposals. Noise levels, scales and other hyperparameters are updated
    in the same compiled loop. PyMC's `HalfNormal`, `TruncatedNormal`, `Exponential`, `Uniform`,
    `Normal` and `MvNormal` are special cases, so a model needs no `RectifiedGaussian`.
    `Dirichlet` and the `ordered` transform are treated as linear constraints. If the
    likelihood is linear and Gaussian, a few hyperparameters of a prior's covariance or mean, such
    as a length scale, are updated with x integrated out.

    Parameters
    ----------
    vars : list of model variables, optional
        By default, the variables with these distributions and those coupled to them. PyMC assigns
        steps to the rest: discrete variables, and those that NUTS samples more efficiently.
    moves : {"auto", "billiard", "overrelaxed"}
        As for `pymc_nnbm.sample`. The last two need a quadratic conditional.

    Examples
    --------
    >>> import pymc as pm, pymc_nnbm as nnbm
    >>> with pm.Model():
    ...     x = nnbm.RectifiedGaussian("x", A=[[1, 2], [2, 1]], b=[1, 1])
    ...     y = pm.Normal("y", x.sum(), pm.HalfNormal("sigma"), observed=[1.1, 0.8])
    ...     idata = pm.sample(step=nnbm.ReflectiveSlice(), cores=1, progressbar=False)
    """

    name = "reflective_slice"
    stats_dtypes_shapes: Any = {name: (dtype, []) for name, dtype in STATS.items()}  # noqa: RUF012
    _state_class = ReflectiveSliceState

    def __new__(cls, *args: Any, **kwargs: Any) -> "ReflectiveSlice":
        if kwargs.get("blocked") is False:
            raise ValueError("blocked=False is not supported. The step determines the blocks.")
        # The base class treats an explicit None as [None].
        if args[:1] == (None,):
            args = ()
        if kwargs.get("vars", ...) is None:
            del kwargs["vars"]
        return super().__new__(cls, *args, **kwargs)

    def __init__(
        self,
        vars: Any = None,
        moves: str = "auto",
        *,
        model: Any = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: Any = None,
        blocked: bool = True,
    ) -> None:
        check_moves(moves)
        if IS_DEFAULT_STEP.get():
            accept_nuts_options()
        model = modelcontext(model)
        if vars is not None:
            vars = [model.values_to_rvs[v] for v in get_value_vars_from_user_vars(vars, model)]
        self._model, self._moves, self._compiler = model, moves, Compiler()
        point = initial_point or make_initial_point(model)
        self._build_blocks(vars, point)
        self._shapes = {name: np.shape(point[name]) for v in self._blocks for name in v.names}
        self.vars = [v for v in model.value_vars if v.name in self._shapes]
        self._sampled_vars, self.rng = self.vars, get_random_generator(rng)
        if not any(v.partition.conditioning for v in self._blocks):
            self.default_tune_steps = _SHORT_TUNE_STEPS
        self.tune, self._is_outdated = True, False
        # If PyMC's NUTS reported `diverging` too, that statistic would gain a dimension.
        has_nuts = any("float" in v.dtype and v not in self.vars for v in model.value_vars)
        self._diverging_key = "slice_diverging" if has_nuts else "diverging"
        dtypes = {self._diverging_key if k == "diverging" else k: v for k, v in STATS.items()}
        self.stats_dtypes = [dtypes]
        self.stats_dtypes_shapes = {name: (dtype, []) for name, dtype in dtypes.items()}

    def _build_blocks(self, variables: list[Any] | None, point: Point) -> None:
        """Partition `variables`, then lower and compile the model at `point` and its data."""
        partitions = _validate_partitions(self._model, variables, point, self._moves)
        self._data_snapshot = DataSnapshot(
            [term.entries for partition in partitions for term in partition.terms]
            + [
                v.rv
                for partition in partitions
                for v in (*partition.sampled_variables, *partition.conditioning)
            ]
        )
        with limit_blas_threads():
            self._blocks = [
                Block(self._model, partition, point, self._moves, self._compiler)
                for partition in partitions
            ]

    def _rebuild_blocks(self, point: Point) -> None:
        """Rebuild after a change of data or variables. Raise if `point` has different shapes."""
        for name, shape in self._shapes.items():
            if np.shape(point[name]) != shape:
                raise ValueError(
                    f"The shape of {name} has changed from {shape} to {np.shape(point[name])}. "
                    "Create a new ReflectiveSlice."
                )
        # Use the model's initial point, so that the shared pilot does not depend on chain order.
        variables = [self._model.values_to_rvs[v] for v in self._sampled_vars]
        self._build_blocks(variables, make_initial_point(self._model))
        self._is_outdated = False

    def begin_chain(self) -> None:
        """Reset the blocks, and release the variables that a third-party step also samples."""
        others = filter(lambda step: is_third_party(type(step)), find_sibling_steps())
        claimed = {v for step in others if not isinstance(step, ReflectiveSlice) for v in step.vars}
        unclaimed = [v for v in self.vars if v not in claimed]
        self._is_outdated |= unclaimed != self._sampled_vars or not self._data_snapshot.is_current(
            True
        )
        self.tune, self._sampled_vars = True, unclaimed
        for block in self._blocks:
            block.reset_chain()

    @property
    def chains(self) -> bytes:
        """The pickled state of every block between draws, for `sampling_state`."""
        return pickle.dumps({self._get_key(block): block.state for block in self._blocks})

    @chains.setter
    def chains(self, saved: bytes) -> None:
        """The pickled state of every block between draws, for `sampling_state`."""
        states = pickle.loads(saved)
        for block in self._blocks:
            block.reset_chain()
            block.state = states.get(self._get_key(block), block.state)

    def _get_key(self, block: Block) -> tuple[Any, ...]:
        """Return the key of `block`'s state, valid only for the same variables and data."""
        return *block.names, *self._data_snapshot.checksums

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        if self._is_outdated or not self._data_snapshot.is_current(False):
            self._rebuild_blocks(point)
        total: Stats = {}
        for block in self._blocks:
            values, stats = block.get_next_draw(point, self.tune, self.rng)
            point = point | values
            if total:
                sums = {name: stats[name] + total[name] for name in ("slice_energy", "reflections")}
                sums["diverging"] = stats["diverging"] or total["diverging"]
                # The block with the longest ladder is the likeliest to miss a mode.
                stats = (stats if stats["rungs"] > total["rungs"] else total) | sums
            total = stats
        total[self._diverging_key] = total.pop("diverging")
        return point, [total]

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        """Return IDEAL if `var` may be multimodal, has constraints, or is coupled to such a one."""
        return Competence.IDEAL if is_assigned(var) else Competence.INCOMPATIBLE


STEP_METHODS.append(ReflectiveSlice)


@contextmanager
def use_reflective_slice() -> Iterator[None]:
    """Make each `pm.sample()` in the block choose `ReflectiveSlice` for the variables it can take.

    Use it around a library that builds the model and calls `pm.sample` itself. Options for NUTS,
    such as `target_accept`, apply only to any variables that are left to PyMC's NUTS. An explicit
    `step`, or a `nuts_sampler` of nutpie or JAX, takes precedence. Other threads are not affected.

    Examples
    --------
    >>> import pymc as pm, pymc_nnbm as nnbm
    >>> with nnbm.use_reflective_slice(), pm.Model():
    ...     y = pm.Normal("y", pm.HalfNormal("mean"), observed=[1.1, 0.8])
    ...     idata = pm.sample(cores=1, progressbar=False, target_accept=0.95)
    >>> "reflections" in idata.sample_stats
    True
    """
    token = IS_DEFAULT_STEP.set(True)
    try:
        yield
    finally:
        IS_DEFAULT_STEP.reset(token)
