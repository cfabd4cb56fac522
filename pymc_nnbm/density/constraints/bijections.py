"""Bijections from unconstrained z (..., d) onto the interior of a support. z = 0 is its center.

Each method takes an array module `xp`, so that one formula serves NumPy and PyTensor.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_nnbm.density.linalg import add_diagonal, compute_inverse_cholesky
from pymc_nnbm.density.support import Support
from pymc_nnbm.kernels.runtime.jit import Array

# The slack assigned to a point on the boundary, relative to the center's.
_MIN_SLACK = 2.0**-53
# Measuring w from a bound this many standard deviations away would lose six digits.
_MAX_BOUND_DISTANCE = 1e6


class SoftmaxMap(NamedTuple):
    """A smooth map onto a product of lines, half-lines and simplices, of which intervals are 1-D.

    Where `is_bounded`, w = corner + span exp(z) / total, and elsewhere w = corner + span z.
    `weights` (d, simplices) holds the center's barycentric coordinates, except the last one, which
    is `last_weight`. A simplex's total is last_weight + exp(z) @ weights, and a half-line's is 1.
    The simplices' last facets are `normals` @ w <= `limits`, and the center's slacks are `gaps`.
    """

    corner: Array
    span: Array
    is_bounded: Array
    weights: Array
    last_weight: Array
    normals: Array
    limits: Array
    gaps: Array

    def to_constrained(self, z: Any, xp: Any = np) -> tuple[Any, Any]:
        """Return w (..., d) and the log Jacobian determinant (...) at z (..., d)."""
        exponent, membership = z * self.is_bounded, 1.0 * (self.normals != 0)
        log_total = xp.log(self.last_weight + xp.dot(xp.exp(exponent), self.weights))
        exponent = exponent - xp.dot(log_total, membership)
        ratio = xp.exp(exponent)
        w = self.corner + self.span * xp.where(self.is_bounded, ratio, z)
        if self._ends_at_zero.any():
            # Such a coordinate is its corner times the other barycentric coordinates. Their sum
            # keeps the digits of values near zero, which the difference above loses.
            others = self.weights @ membership * (1 - np.eye(len(self.span))) * self._ends_at_zero
            last = xp.dot(self.last_weight * xp.exp(-log_total), membership)
            w = xp.where(self._ends_at_zero, self.corner * (last + xp.dot(ratio, others)), w)
        constant = np.log(np.abs(self.span)).sum() + np.log(self.last_weight).sum()
        return w, exponent.sum(-1) - log_total.sum(-1) + constant

    @property
    def _ends_at_zero(self) -> Array:
        """A mask of the simplex coordinates whose range extends from their corner to zero."""
        weight = self.weights.sum(1)
        return np.abs(self.corner * weight + self.span) < 1e-14 * np.abs(self.span)

    def to_unconstrained(self, w: Any, xp: Any = np) -> Any:
        """Return the z (..., d) that maps to w (..., d)."""
        ratio = (w - self.corner) / self.span
        last = (self.limits - xp.dot(w, self.normals.T)) / self.gaps
        log_ratio, log_last = (xp.log(xp.where(v <= 0, _MIN_SLACK, v)) for v in (ratio, last))
        log_last = xp.dot(log_last, 1.0 * (self.normals != 0))
        return xp.where(self.is_bounded, log_ratio - log_last, ratio)


class RadialMap(NamedTuple):
    """A piecewise smooth map onto any polyhedron `normals` @ (w - center) <= 1.

    With y = z @ factor and r = max(0, normals @ y), w = center + y (1 - exp(-r)) / r.
    """

    center: Array
    normals: Array
    factor: Array
    inverse_factor: Array

    def _compute_gauge(self, y: Any, xp: Any) -> Any:
        """Return r for y (..., d). Its floor avoids 0 / 0 in the map and its gradient."""
        return xp.maximum(xp.dot(y, self.normals.T).max(-1, keepdims=True), 1e-100)

    def to_constrained(self, z: Any, xp: Any = np) -> tuple[Any, Any]:
        """Return w (..., d) and the log Jacobian determinant (...) at z (..., d)."""
        y = xp.dot(z, self.factor)
        gauge = self._compute_gauge(y, xp)
        shrinkage = -xp.expm1(-gauge) / gauge
        log_jacobian = ((len(self.center) - 1) * xp.log(shrinkage) - gauge).sum(-1)
        return self.center + shrinkage * y, log_jacobian + np.log(self.factor.diagonal()).sum()

    def to_unconstrained(self, w: Any, xp: Any = np) -> Any:
        """Return the z (..., d) that maps to w (..., d)."""
        gauge = self._compute_gauge(w - self.center, xp)
        expansion = -xp.log1p(-xp.minimum(gauge, 1 - _MIN_SLACK)) / gauge
        return expansion * xp.dot(w - self.center, self.inverse_factor)


def build_bijection(support: Support, center: Array, precision: Array) -> SoftmaxMap | RadialMap:
    """Return a map onto a one-row `support`, scaled by `precision` plus a log barrier's Hessian."""
    center = support.project_to_interior(center[None], 4 * np.spacing(np.abs(center)))[0]
    values, (lower, upper) = support.compute_forms(center), (v[0] for v in support.limits)
    hessian = support.add_form_curvature(precision, (values - lower) ** -2 + (upper - values) ** -2)
    factor = compute_inverse_cholesky(add_diagonal(hessian, 1e-12 * hessian.diagonal())[None])[0]
    if softmax := _build_softmax_map(support, center, np.linalg.norm(factor, axis=0)):
        return softmax
    gaps, rows = np.array([lower, upper]) - values, support.compute_forms(np.eye(len(center))).T
    normals = (rows / gaps[..., None])[np.isfinite(gaps)]
    return RadialMap(center, normals, factor, np.linalg.inv(factor))


def _build_softmax_map(support: Support, center: Array, sd: Array) -> SoftmaxMap | None:
    """Return a `SoftmaxMap`, or None unless each inequality cuts a simplex off a box corner.

    The simplices must share no coordinate. `sd` (d,) scales the unbounded coordinates.
    """
    (lower,), (upper,) = support.arrays
    # Floats are densest near the bound of smaller magnitude.
    corner, d = np.where(np.abs(lower) <= np.abs(upper), lower, upper), len(center)
    F, limit = np.zeros((0, d)), np.zeros(0)
    if (inequalities := support.inequalities) is not None:
        limits = np.r_[-inequalities.lower[0], inequalities.upper[0]]
        F = np.vstack([-inequalities.dense, inequalities.dense])[np.isfinite(limits)]
        limit = limits[np.isfinite(limits)]
        corner = np.where(F.any(0), np.where(F.sum(0) > 0, lower, upper), corner)
    is_bounded = np.isfinite(corner)
    if (np.count_nonzero(F, axis=0) > is_bounded).any():
        return None
    is_interval = support.is_bounded[0] & ~F.any(0)
    F = np.vstack([F, np.eye(d)[is_interval]])
    limit = np.r_[limit, np.where(corner == lower, upper, lower)[is_interval]]
    corner, span = np.where(is_bounded, corner, center), np.where(is_bounded, center - corner, sd)
    corner_slack = limit - F @ corner
    weights = (F * span).T / corner_slack
    is_truncated = np.abs(span) / (upper - lower) > weights.sum(1) * (1 + 1e-12)
    if is_truncated.any() or (np.abs(span) > _MAX_BOUND_DISTANCE * sd).any():
        return None
    gaps = limit - F @ center
    return SoftmaxMap(corner, span, is_bounded, weights, gaps / corner_slack, F, limit, gaps)
