"""A table of -log Z as a graph, which is extended and refined wherever the chain goes."""

import logging
from itertools import combinations
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_nnbm.compiler.analysis.folding import MutableArray
from pymc_nnbm.compiler.normalizers.parents import TermEstimator
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.normalizer.table import MAX_NODE_COUNT, MAX_TABLE_ERROR, Table

# The first nodes lie within this distance of the start, in each unconstrained parameter. It
# shrinks, at most _MAX_SHRINK_COUNT times, until the second difference is under _MAX_CURVATURE.
_INITIAL_SPAN, _MAX_SHRINK_COUNT, _MAX_CURVATURE = 0.2, 12, 4.0
# Past the outermost nodes the density is zero, from the largest of these fractions of their span
# at which the error is under _MAX_EDGE_ERROR. Otherwise a chain could run away on an extrapolation.
_MARGINS, _MAX_EDGE_ERROR = 0.6 * 0.7 ** np.arange(16), 1.5
# The largest error in log density at any one draw, and that above which draws are made again.
_MAX_TAIL_ERROR, _MAX_KEPT_ERROR = 4 * MAX_TABLE_ERROR, 10 * MAX_TABLE_ERROR
# A chain cannot show that it would pass the limits, so they must cover draws this much wider.
_PROBE_INFLATION, _MAX_PROBE_ERROR = 1.5, 0.5
# Parameters at which log Z is infinite or not computable are skipped this often in one refinement.
_MAX_INVALID_COUNT = 8
# A remote value, whose prediction has a larger error than this, would spoil the kernel's fit.
_MAX_REMOTE_ERROR = 30.0
_COARSE_NODE_ERROR, _PROGRESS_PERIOD = 0.2, 10


class InvalidLogZError(ValueError):
    """log Z is infinite, or not computable, at parameters that a chain reaches."""


def _needs_node(errors: Array) -> bool:
    """Return whether the `errors` at some draws are too large, in the mean square or at one."""
    return bool(errors.max() > _MAX_TAIL_ERROR or np.mean(errors**2) > MAX_TABLE_ERROR**2)


def _find_limits(table: Table) -> tuple[Array, Array]:
    """Return `normals` (size, size**2), and the limits (2, size**2) on `theta @ normals` within
    which a chain may use `table`. A box would let it into corners that are far from every node."""
    axes, spans = np.eye(table.nodes.shape[1]), np.ptp(table.nodes, axis=0)
    diagonals = [u + sign * v for u, v in combinations(axes, 2) for sign in (1, -1)]
    directions = np.array([*axes, *diagonals])
    normals, limits = (directions / spans).T, np.empty((2, len(directions)))
    for side, k in np.ndindex(limits.shape):
        sign, projections = 2 * side - 1, table.nodes @ normals[:, k]
        step = sign * np.ptp(projections) * spans * directions[k] / np.abs(directions[k]).sum()
        points = table.nodes[(sign * projections).argmax()] + _MARGINS[:, None] * step
        rejected_count = np.sum(table.predict_values(points[:-1])[1] > _MAX_EDGE_ERROR)
        limits[side, k] = points[rejected_count] @ normals[:, k]
    return normals, limits


class TabulatedTerm:
    """The terms that `estimator` estimates, interpolated in the table `fit`."""

    uses_optimizer = False

    def __init__(self, estimator: TermEstimator) -> None:
        self.parents, self._estimator, size = estimator.parents, estimator, estimator.parents.size
        self._arrays = {
            "origin": MutableArray(np.zeros(size)),
            "lengths": MutableArray(np.ones(size)),
            "centers": MutableArray(np.zeros((size, MAX_NODE_COUNT))),
            "weights": MutableArray(np.zeros(MAX_NODE_COUNT)),
            "slope": MutableArray(np.zeros(size)),
            "normals": MutableArray(np.zeros((size, size**2))),
            "limits": MutableArray(np.outer([-np.inf, np.inf], np.ones(size**2))),
        }
        self.fit = self._loaded_fit = Table.from_dimension(size)

    def build_graph(self) -> Any:
        """Return the term, up to a constant. It is zero until the table has nodes."""
        origin, lengths, centers, weights, slope, normals, limits = self._arrays.values()
        theta = self.parents.build_graph()
        u = (theta - origin) / lengths
        distances = pt.add(*((u[k] - centers[k]) ** 2 for k in range(self.parents.size)))
        value = (weights * pt.exp(-distances / 2)).sum() + (slope * u).sum()
        projections = pt.add(*(theta[k] * normals[k] for k in range(self.parents.size)))
        is_inside = pt.all((projections > limits[0]) & (projections < limits[1]))
        return pt.switch(is_inside, value, -np.inf)

    def load_fit(self, table: Table) -> None:
        """Make the graph evaluate `table`."""
        self.fit, count = table, len(table.nodes)
        if table.factor is not None and table is not self._loaded_fit:
            self._loaded_fit = table
            values = table.to_interpolant()._asdict()
            values["centers"] = np.pad(values["centers"].T, [(0, 0), (0, MAX_NODE_COUNT - count)])
            values["weights"] = np.pad(values["weights"], (0, MAX_NODE_COUNT - count))
            values["normals"], values["limits"] = _find_limits(table)
            for name, variable in self._arrays.items():
                variable.array[...] = values[name]

    def _add_node(self, theta: Array) -> float:
        """Return an estimate at `theta`, and make it a node if it is finite."""
        count = len(self.fit.nodes)
        if count == MAX_NODE_COUNT:
            raise RuntimeError(
                f"A table of {count} values of log Z does not cover the posterior of "
                f"{self.parents.names} to within {MAX_TABLE_ERROR}. Give these parameters narrower "
                "priors, or fix some of them. With a definite A in a box, step=pm.NUTS() needs no "
                "table."
            )
        if count % _PROGRESS_PERIOD == 0:
            logging.getLogger("pymc").info(
                "Building a table of log Z for %s: %d values so far.", self.parents.names, count
            )
        value, error = self._estimator(theta, self.fit.node_error)
        if np.isfinite(value + error):
            self.fit = self.fit.add_node(theta, value, error)
        return value if np.isfinite(error) or np.isinf(value) else np.nan

    def look_up_value(self, theta: Array, tolerance: float) -> float:
        """Return the term at `theta` to within `tolerance`, by interpolation or a new estimate.

        An accurate estimate becomes a node if it is near the others and the table has room.
        """
        (value,), (error,) = self.fit.predict_values(theta[None])
        if error <= tolerance:
            return value
        is_near = error < _MAX_REMOTE_ERROR or self.fit.factor is None
        if is_near and tolerance <= MAX_TABLE_ERROR and len(self.fit.nodes) < MAX_NODE_COUNT:
            return self._add_node(theta)
        return self._estimator(theta, tolerance / 2)[0]

    def _make_invalid_error(self) -> InvalidLogZError:
        return InvalidLogZError(
            f"log Z is infinite, or beyond the precision of float64, at or near values of "
            f"{self.parents.names} that the chain reaches. Restrict their priors to values at "
            "which Z is finite, give x an upper bound, or add a little to the diagonal of cov."
        )

    def _add_axis_nodes(self, theta: Array, center_value: float, offset: Array) -> None:
        """Add nodes at `theta` plus and minus `offset`, shrunk to suit the curvature of log Z."""
        for _ in range(_MAX_SHRINK_COUNT):
            before = self.fit
            total = self._add_node(theta + offset) + self._add_node(theta - offset)
            if (curvature := abs(total - 2 * center_value)) < _MAX_CURVATURE:
                return
            self.fit = before
            offset = offset / (np.sqrt(curvature) if np.isfinite(curvature) else 16)
        raise self._make_invalid_error()

    def initialize_fit(self, theta: Array) -> None:
        """Place the first nodes around the start `theta` (size,)."""
        if not np.isfinite(center_value := self._add_node(theta)):
            raise self._make_invalid_error()
        for offset in _INITIAL_SPAN * np.eye(len(theta)):
            self._add_axis_nodes(theta, center_value, offset)
        self.load_fit(self.fit)

    def restart_coarse_fit(self, theta: Array) -> None:
        """Replace `fit` by a table around `theta` (size,) with cheap, imprecise nodes."""
        self.fit = Table.from_dimension(len(theta))._replace(node_error=_COARSE_NODE_ERROR)
        self.initialize_fit(theta)

    def extend_coarse_fit(self, theta: Array) -> bool:
        """Add nodes at and beyond the draws `theta` (count, size). Return whether they were due."""
        if is_due := self._measure_errors(theta).max() > _MAX_PROBE_ERROR:
            self._cover_draws(theta, False)
            self.load_fit(self.fit)
        return is_due

    def _cover_draws(self, theta: Array, is_final: bool) -> None:
        """Add nodes until the table is accurate at the draws `theta` (count, size)."""
        invalid_count = 0
        # While the chain is still on its way, a few nodes at the frontier suffice.
        max_count = np.inf if is_final else len(self.fit.nodes) + 2 * theta.shape[1]
        while len(self.fit.nodes) <= max_count and _needs_node(
            errors := self._measure_errors(theta)
        ):
            if not np.isfinite(self._add_node(theta[errors.argmax()])):
                theta, invalid_count = np.delete(theta, errors.argmax(), 0), invalid_count + 1
                if is_final or invalid_count > _MAX_INVALID_COUNT or not len(theta):
                    raise self._make_invalid_error()

    def _extend_limits(self, theta: Array) -> bool:
        """Add nodes beyond the draws `theta` (count, size). Return whether any was needed."""
        before, center = self.fit, theta.mean(0)
        offsets = _PROBE_INFLATION * (theta - center)
        for _ in range(min(2 * len(center), MAX_NODE_COUNT - len(before.nodes))):
            self.load_fit(self.fit)
            normals, (lower, upper) = (self._arrays[k].array for k in ("normals", "limits"))
            probes = center + offsets
            errors, projections = self.fit.predict_values(probes)[1], probes @ normals
            errors += _MAX_EDGE_ERROR * ((projections <= lower) | (projections >= upper)).any(1)
            if errors.max(initial=0) < _MAX_PROBE_ERROR:
                break
            if not np.isfinite(self._add_node(probes[index := errors.argmax()])):
                offsets = offsets[offsets @ (offsets[index] / np.ptp(before.nodes, 0) ** 2) < 0]
        return self.fit is not before

    def _is_mispredicted(self, theta: Array) -> bool:
        """Add a node at `theta` (size,), and return whether it contradicts the prediction."""
        (prediction,), _ = self.fit.predict_values(theta[None])
        return not abs(self._add_node(theta) - prediction) < _MAX_TAIL_ERROR

    def refine_fit(self, theta: Array, is_final: bool) -> bool:
        """Add nodes at and beyond the draws `theta` (count, size). Return whether they are too
        inaccurate to keep, as any draws are that need a node before the table `is_final`."""
        errors = self._measure_errors(theta)
        self._cover_draws(theta, is_final)
        # Draws at large errors may lie where only the extrapolation is dense.
        is_extended = errors.max() < _MAX_EDGE_ERROR and self._extend_limits(theta)
        if is_final:
            must_repeat = errors.max() > _MAX_KEPT_ERROR
        else:
            must_repeat = (
                is_extended or _needs_node(errors) or self._is_mispredicted(theta[errors.argmax()])
            )
        self.load_fit(self.fit)
        return must_repeat

    def _measure_errors(self, theta: Array) -> Array:
        """Return the errors at `theta` (count, size). Near a limit, they are above the maximum."""
        nodes, errors = self.fit.nodes, self.fit.predict_values(theta)[1]
        excess = (np.maximum(theta - nodes.max(0), nodes.min(0) - theta) / np.ptp(nodes, 0)).max(1)
        return np.maximum(errors, _MAX_KEPT_ERROR * excess / (_MARGINS[0] / 2))
