"""A comparison of a lowered density with the model's logp."""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import Mode
from pytensor.graph.traversal import ancestors

from pymc_nnbm.compat import lower_xtensors
from pymc_nnbm.compiler.analysis.folding import get_core_op, inline_graph
from pymc_nnbm.compiler.backend.layout import Layout
from pymc_nnbm.compiler.frontend.partition import VariablePartition
from pymc_nnbm.compiler.frontend.variables import Point
from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.distributions.ops.log_z import LogZOp
from pymc_nnbm.distributions.scale import is_fixed
from pymc_nnbm.distributions.variable import is_rectified_gaussian
from pymc_nnbm.kernels.mcmc.log_density import MAX_ERROR
from pymc_nnbm.kernels.runtime.jit import Array, Rng

# Relative to the magnitude of the terms, for a graph in float64 and in float32.
_TOLERANCES = 1e-7, 2e-3
# The relative error of a value after PyMC's forward and backward transforms.
_TRANSFORM_ERROR = 1e-14
# A finite log density this far below the chain's is negligible in float64, and counts as -inf.
_UNDERFLOW_GAP = 500.0
# The maximum perturbation of each hyperparameter in `_perturb_position`.
_HYPERPARAMETER_STEP = 0.2


def _drop_log_z(term: Any, is_approximated: bool) -> Any:
    """Return a prior's `term` without its log Z, if that is fixed or `is_approximated`."""
    ops = {v: get_core_op(v.owner) for v in ancestors([term]) if v.owner}
    zeros = {
        v: pt.zeros([length or 1 for length in v.type.shape])
        for v, op in ops.items()
        if isinstance(op, LogZOp) and (is_approximated or (op.fixed and is_fixed(v) and not v.ndim))
    }
    return inline_graph([term], zeros)[0]


def _perturb_position(density: Density, position: Array, rng: Rng) -> Array:
    """Return a random point in the support near `position`, with the same conditioning values."""
    perturbed, length = position.copy(), density.compute_lengths(position)
    x = density.get_x(perturbed)
    x[:] = density.support.project_to_interior(
        x + length * rng.uniform(-1, 1, x.shape), 0.01 * length
    )
    for start, stop in density.simplices.ranges if density.simplices else ():
        perturbed[start:stop] /= perturbed[start:stop].sum()
    steps = rng.uniform(-_HYPERPARAMETER_STEP, _HYPERPARAMETER_STEP, density.hyperparameter_count)
    perturbed[density.size : density.dimension] += steps
    return perturbed


class Verifier:
    """Compares a lowered density with the terms of `model.logp` that involve `partition`."""

    def __init__(self, model: Any, partition: VariablePartition) -> None:
        # Block variables are sampled in the constrained space, so they have no Jacobian.
        self._partition = partition
        boxed = [v.rv for block in partition.blocks for v in block if v.is_boxed]
        others = [v for v in (*model.basic_RVs, *model.potentials) if v not in boxed]
        # The prior of its `simplices` is no part of the density.
        omitted = [v.rv for v in partition.blocks[0] if v.is_in_simplices]
        graphs = model.logp(boxed, jacobian=False, sum=False) if boxed else []
        graphs += model.logp(others, sum=False) if others else []
        sampled_values = {v.value for v in partition.sampled_variables}
        terms = [
            _drop_log_z(graph, owner in partition.log_z_methods)
            if is_rectified_gaussian(owner)
            else graph
            for owner, graph in zip(boxed + others, lower_xtensors(graphs), strict=True)
            if owner not in omitted and not sampled_values.isdisjoint(ancestors([graph]))
        ]
        # The sampler transforms a bounded hyperparameter even if the model does not.
        self._untransformed = {
            v: v.build_unconstrained_input()
            for v in partition.hyperparameters
            if v.transform is None
        }
        terms += [jacobian for _, _, jacobian in self._untransformed.values()]
        used = set(ancestors(terms))
        self._values = [v for v in model.value_vars if v in used]
        terms = rewrite_pregrad(inline_graph(terms))
        is_float32 = any(
            getattr(v, "dtype", "") == "float32" and v.owner and not is_fixed(v)
            for v in ancestors(terms)
        )
        self._tolerance = _TOLERANCES[is_float32]
        inputs = [
            *self._values,
            *(unconstrained for unconstrained, _, _ in self._untransformed.values()),
        ]
        self._function = pytensor.function(
            inputs, terms, Mode("py", None), on_unused_input="ignore", trust_input=True
        )

    def evaluate_model(self, layout: Layout, point: Point, position: Array) -> tuple[float, float]:
        """Return the model's log density at `position`, and sum(abs(finite terms))."""
        values = layout.split_positions(position[None])
        point = point | {
            v.name: v.to_model_values(point, values[v], v in self._partition.hyperparameters)[0]
            for v in self._partition.sampled_variables
        }
        inputs = [np.asarray(point[v.name], v.dtype) for v in self._values]
        terms = self._function(*inputs, *(values[v].reshape(v.shape) for v in self._untransformed))
        entries = np.concatenate([[], *map(np.ravel, terms)], dtype=float)
        return entries.sum(), np.abs(entries[np.isfinite(entries)]).sum()

    @np.errstate(all="ignore")
    def verify_density(
        self,
        density: Density,
        layout: Layout,
        point: Point,
        position: Array,
        previous: Array | None,
    ) -> None:
        """Raise `ValueError` unless `density` and its factors match the model near `position`.

        They must have the model's support, and differ from its logp by a constant. The second test
        point is `previous`, an earlier position of the chain, or a random perturbation if that is
        None. The conditioning variables keep their values in `point`, and the parents of an
        approximated log Z keep theirs in `position`.
        """
        rng, reference = np.random.default_rng(0), self.evaluate_model(layout, point, position)
        parents = {rv for v in self._partition.log_z_methods.values() for rv in v.parents}
        variables = layout.variables
        is_parent = np.repeat([v.rv in parents for v in variables], [v.size for v in variables])
        is_parent = is_parent[layout.order]
        for block_density, order in [(density, np.arange(len(position))), *density.factors]:
            start, full_position = position[order], position.copy()
            if previous is None:
                comparison = _perturb_position(block_density, start, rng)
            else:
                count = block_density.dimension
                comparison = np.append(previous[order[:count]], start[count:])
                block_density.get_x(comparison)[:] = block_density.support.project_point(
                    block_density.get_x(comparison)
                )
            comparison = np.where(is_parent[order], start, comparison)
            full_position[order] = comparison
            expected, magnitudes = zip(
                reference, self.evaluate_model(layout, point, full_position), strict=True
            )
            evaluator, points = (
                LogDensityEvaluator(block_density, start),
                np.array([start, comparison]),
            )
            actual = np.array([evaluator.compute_log_density(v) for v in points])
            error = _measure_mismatch(actual, np.array(expected))
            if block_density.rows > 1:
                error = max(
                    error, _measure_row_coupling(evaluator, block_density.get_x(points), rng)
                )
            tolerance = self._tolerance * (max(magnitudes) + 1)
            if error <= tolerance:
                continue
            origin = layout.origin[layout.order][order]
            rounding = sum(_estimate_rounding(block_density, v, origin) for v in points)
            # Where the rounding error exceeds 1, the sampler itself may truncate the support.
            if error > tolerance + rounding and not (error == np.inf and rounding > 1):
                names = ", ".join(v.rv.name for v in self._partition.sampled_variables)
                raise ValueError(
                    f"The log density that ReflectiveSlice derived for {names} differs from the "
                    f"model's own by {error:.3g} (tolerance {tolerance + rounding:.3g}). Either "
                    "float64 cannot represent this model, or this is a bug in pymc_nnbm. Make a "
                    "huge bound infinite or pass default_transform=None, write a nearly exact "
                    "relation with constraints=, or sample these variables with NUTS."
                )


def _estimate_rounding(density: Density, position: Array, origin: Array) -> float:
    """Return the log density mismatch at `position` that rounding error can explain.

    The model receives `position + origin`, rounded. A weighted sum of quadratic terms limits its
    rounding error to `MAX_ERROR`.
    """
    x, diagonal = density.get_x(position), np.abs(density.compute_diagonal(position))
    error = _TRANSFORM_ERROR * np.abs(density.get_x(position + origin))
    gradient = LogDensityEvaluator(density, position)(x[None], True)[1][0]
    expansion_error = min(_TRANSFORM_ERROR * np.sum(diagonal * x**2), MAX_ERROR)
    return float(expansion_error + np.sum(error * (np.abs(gradient) + error * diagonal)))


def _measure_mismatch(actual: Array, expected: Array) -> float:
    """Return the range of `actual - expected`, or inf if their supports disagree."""
    is_finite = np.isfinite([actual, expected])
    if is_finite.all():
        return float(np.ptp(actual - expected))
    values = np.where(is_finite, [actual, expected], -np.inf)
    is_positive = values > values.max(1, keepdims=True) - _UNDERFLOW_GAP
    return np.inf if (is_positive & ~is_finite[::-1]).any() else 0.0


def _measure_row_coupling(evaluator: LogDensityEvaluator, x: Array, rng: Rng) -> float:
    """Return the maximum change in a row's log density as others switch between x[0] and x[1]."""
    uses_first = rng.random((2, evaluator.density.rows, 1)) < 0.5
    separate, mixed = evaluator(x)[0], evaluator(np.where(uses_first, x[0], x[1]))[0]
    changes = np.where(uses_first[..., 0], separate[0], separate[1]) - mixed
    return float(np.abs(changes[np.isfinite(changes)]).max(initial=0))
