"""Interpolation of a costly, noisy function of a few parameters, with an error at every point.

It is Gaussian process regression, with a linear trend and a squared exponential kernel whose
lengths and amplitude are fitted to the values. A log Z is smooth, so few nodes suffice.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from pymc_nnbm.kernels.runtime.jit import Array

# The limits on the parameters and the nodes of a table.
MAX_TABLE_DIMENSION, MAX_NODE_COUNT = 4, 320
# The standard error of a node, and the largest one of an interpolated value, in log density.
NODE_ERROR, MAX_TABLE_ERROR = 0.02, 0.03
# The prior standard deviation of the trend's coefficients.
_TREND_SCALE = 1e3
# The logs of each length, relative to the nodes' span, and of the amplitude: limits, then medians.
# The limits keep a table with few nodes from overstating its accuracy.
_LOG_LENGTH_RANGE, _LOG_AMPLITUDE_RANGE = np.log([0.002, 3.0]), np.log([1.0, 1e5])
_LOG_LENGTH, _LOG_AMPLITUDE = 0.0, np.log(10.0)
# The kernel is fitted again whenever the number of nodes has grown by this factor.
_REFIT_GROWTH = 1.15


class Interpolant(NamedTuple):
    """The function `constant + slope'u + sum_j weights[j] exp(-|u - centers[j]|^2 / 2)`.

    Here u = (theta - origin) / lengths.
    """

    origin: Array
    lengths: Array
    centers: Array
    weights: Array
    slope: Array
    constant: float


class Table(NamedTuple):
    """`values` with standard `errors` at `nodes` (count, dimension), and the kernel that fits them.

    `log_scales` holds the logs of its lengths and amplitude, fitted to `fitted_count` nodes.
    `factor` is the Cholesky factor of the values' covariance, or None while the nodes are too few.
    `node_error` is the standard error at which further values aim.
    """

    nodes: Array
    values: Array
    errors: Array
    log_scales: Array
    fitted_count: int = 0
    factor: Array | None = None
    node_error: float = NODE_ERROR

    @classmethod
    def from_dimension(cls, dimension: int) -> Table:
        """Return the table without nodes."""
        return cls(np.zeros((0, dimension)), np.zeros(0), np.zeros(0), np.zeros(dimension + 1))

    def _compute_covariance(self, points: Array) -> Array:
        """Return the prior covariance (count, nodes) of the values at `points` and at the nodes."""
        u, v = ((w - self.nodes[0]) / np.exp(self.log_scales[:-1]) for w in (points, self.nodes))
        distances = scipy.spatial.distance.cdist(u, v, "sqeuclidean")
        return np.exp(2 * self.log_scales[-1] - distances / 2) + _TREND_SCALE**2 * (1 + u @ v.T)

    def _factorize_covariance(self, log_scales: Array) -> Table:
        table = self._replace(log_scales=log_scales)
        covariance = table._compute_covariance(self.nodes)
        noise = self.errors**2 + 1e-13 * covariance.diagonal().max()
        return table._replace(factor=np.linalg.cholesky(covariance + np.diag(noise)))

    def _whiten_vectors(self, vectors: Array) -> Array:
        return scipy.linalg.solve_triangular(self.factor, vectors, lower=True, check_finite=False)

    def _fit_kernel(self) -> Table:
        """Return the table with the lengths and the amplitude of the largest posterior density."""
        offsets = np.append(np.log(np.ptp(self.nodes, axis=0)), 0)
        dimension = len(offsets) - 1
        medians = offsets + np.append(np.full(dimension, _LOG_LENGTH), _LOG_AMPLITUDE)
        bounds = offsets[:, None] + [*[_LOG_LENGTH_RANGE] * dimension, _LOG_AMPLITUDE_RANGE]

        def compute_loss(log_scales: Array) -> float:
            table = self._factorize_covariance(log_scales)
            residuals = np.append(
                table._whiten_vectors(self.values - self.values[0]), log_scales - medians
            )
            return residuals @ residuals / 2 + np.log(np.diagonal(table.factor)).sum()  # type: ignore[arg-type]

        start = np.clip(self.log_scales if self.fitted_count else medians, *bounds.T)
        options = {"eps": 1e-2, "ftol": 1e-3, "maxiter": 20}
        result = scipy.optimize.minimize(compute_loss, start, bounds=bounds, options=options)
        return self._factorize_covariance(result.x)._replace(fitted_count=len(self.values))

    def add_node(self, node: Array, value: float, error: float) -> Table:
        """Return the table with one more `node`, whose `value` has the standard `error`."""
        nodes, count = np.vstack([self.nodes, node]), len(self.nodes) + 1
        table = self._replace(
            nodes=nodes, values=np.append(self.values, value), errors=np.append(self.errors, error)
        )
        if count <= 2 * len(node) or not np.ptp(nodes, axis=0).all():
            return table
        (prediction,), (prediction_error,) = self.predict_values(node[None])
        is_mispredicted = abs(value - prediction) > 3 * np.hypot(error, prediction_error)
        if is_mispredicted or count > _REFIT_GROWTH * self.fitted_count:
            return table._fit_kernel()
        return table._factorize_covariance(self.log_scales)

    def predict_values(self, points: Array) -> tuple[Array, Array]:
        """Return the values at `points` (count, dimension), and their standard errors."""
        if self.factor is None:
            return np.zeros(len(points)), np.full(len(points), np.inf)
        whitened = self._whiten_vectors(self._compute_covariance(points).T)
        u = (points - self.nodes[0]) / np.exp(self.log_scales[:-1])
        variance = np.exp(2 * self.log_scales[-1]) + _TREND_SCALE**2 * (1 + np.vecdot(u, u))
        errors = np.sqrt(np.maximum(variance - (whitened**2).sum(0), 0))
        changes = self._whiten_vectors(self.values - self.values[0]) @ whitened
        return self.values[0] + changes, errors

    def to_interpolant(self) -> Interpolant:
        """Return the coefficients of the function whose values `predict_values` returns."""
        lengths = np.exp(self.log_scales[:-1])
        centers = (self.nodes - self.nodes[0]) / lengths
        weights = scipy.linalg.cho_solve((self.factor, True), self.values - self.values[0])
        return Interpolant(
            origin=self.nodes[0],
            lengths=lengths,
            centers=centers,
            weights=np.exp(2 * self.log_scales[-1]) * weights,
            slope=_TREND_SCALE**2 * weights @ centers,
            constant=self.values[0] + _TREND_SCALE**2 * weights.sum(),
        )
