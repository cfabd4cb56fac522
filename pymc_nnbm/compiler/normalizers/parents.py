"""The free variables on which a log Z depends, and estimates of the terms that contain it."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pymc_nnbm.compat import lower_xtensors
from pymc_nnbm.compiler.analysis.folding import get_core_op, inline_graph
from pymc_nnbm.compiler.backend.layout import Layout
from pymc_nnbm.compiler.frontend.variables import FreeVariable
from pymc_nnbm.distributions.ops.log_z import find_varying_log_z
from pymc_nnbm.distributions.scale import INTERPRETED
from pymc_nnbm.kernels.runtime.jit import Array


class Parents:
    """The `variables` as one vector theta, in the unconstrained space."""

    def __init__(self, variables: list[FreeVariable]) -> None:
        self.variables, self.size = variables, sum(v.size for v in variables)
        self.names = ", ".join(v.rv.name for v in variables)

    def read_values(self, layout: Layout, positions: Array) -> Array:
        """Return theta (count, size) at `positions` (count, position_size)."""
        values, columns = layout.split_positions(positions), []
        for v in self.variables:
            is_unconstrained = layout.is_unconstrained[layout.variables.index(v)]
            batch = values[v].reshape(-1, *v.shape)
            columns.append(v.convert_values({}, batch, is_unconstrained, True).reshape(-1, v.size))
        return np.hstack(columns)

    def write_values(self, layout: Layout, position: Array, theta: Array) -> Array:
        """Return a copy of `position` in which these variables have the values `theta` (size,)."""
        values = layout.split_positions(position[None])
        for v, batch in self._split_values(theta):
            is_unconstrained = layout.is_unconstrained[layout.variables.index(v)]
            values[v] = v.convert_values({}, batch, True, is_unconstrained).reshape(1, -1)
        return layout.to_position(np.hstack(list(values.values()))[0])

    def _split_values(self, theta: Array) -> list[tuple[FreeVariable, Array]]:
        parts = np.split(theta, np.cumsum([v.size for v in self.variables])[:-1])
        return [(v, w.reshape(1, *v.shape)) for v, w in zip(self.variables, parts, strict=True)]

    def build_graph(self) -> Any:
        """Return theta as a graph of each variable's `sampler_input`."""
        vectors = (
            v.bound_transform.forward(v.sampler_input, *v.rv.owner.inputs)
            if v.is_boxed and v.bound_transform
            else v.sampler_input
            for v in self.variables
        )
        return pt.concatenate([v.ravel() for v in vectors])

    def draw_from_prior(self, count: int) -> Array:
        """Return theta (count, size) from a fixed seed. Raise `NotImplementedError` if improper."""
        rvs = lower_xtensors([v.rv for v in self.variables])
        vectors = (
            v.bound_transform.forward(rv, *v.rv.owner.inputs) if v.bound_transform else rv
            for v, rv in zip(self.variables, rvs, strict=True)
        )
        theta = pt.concatenate([v.ravel() for v in vectors])
        with np.errstate(all="ignore"):
            return pm.draw(theta, count, random_seed=0, mode=INTERPRETED)

    def to_inputs(self, theta: Array) -> list[Array]:
        """Return the value of each variable's `sampler_input` at `theta` (size,)."""
        return [v.convert_values({}, w, True, False)[0, ...] for v, w in self._split_values(theta)]

    def compile_function(self, outputs: list[Any], other_inputs: tuple[Any, ...] = ()) -> Any:
        """Return an interpreted function of `other_inputs`, then of the result of `to_inputs`."""
        inputs = [*other_inputs, *(v.sampler_input for v in self.variables)]
        return pytensor.function(inputs, outputs, INTERPRETED, on_unused_input="ignore")


class TermEstimator:
    """Estimates the sum of the log density `terms`, which depend only on the `parents`."""

    def __init__(self, parents: Parents, terms: list[Any]) -> None:
        total = pt.add(*(v.sum() for v in inline_graph(terms)))
        outputs = find_varying_log_z([total])
        placeholders = {v: v.type() for v in outputs}
        self.parents, self._ops = parents, [get_core_op(v.owner) for v in outputs]
        self._compute_inputs = [parents.compile_function(v.owner.inputs) for v in outputs]
        self._compute_total = parents.compile_function(
            inline_graph([total], placeholders), tuple(placeholders.values())
        )

    @np.errstate(all="ignore")
    def __call__(self, theta: Array, tolerance: float) -> tuple[float, float]:
        """Return the sum at `theta` and its standard error, which aims at `tolerance`.

        The sum is not finite if the parameters are invalid or beyond the precision of float64.
        """
        values, estimates = self.parents.to_inputs(theta), []
        for op, compute_inputs in zip(self._ops, self._compute_inputs, strict=True):
            inputs = compute_inputs(*values)
            estimates.append(
                op.estimate_rows(inputs, tolerance / inputs[-1].max() / len(self._ops))
            )
        # The sum is linear in each log Z, whose errors are taken to be fully correlated.
        (total,), (shifted,) = (
            self._compute_total(*(np.asarray(v[0] + k * v[1]) for v in estimates), *values)
            for k in (0, 1)
        )
        return float(total), float(abs(shifted - total))
