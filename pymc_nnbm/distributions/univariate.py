"""The log integral of exp(-a x^2/2 + b x) between two bounds, built from standard PyTensor Ops.

Each function is elementwise, and divides the integral by the density at its peak in the interval.
The result therefore stays moderate for an interval arbitrarily far into a tail.

A `switch` propagates NaN gradients from the branch that it does not take, so each branch first
replaces the inputs that it cannot handle.
"""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_nnbm.distributions.scale import get_constant_entries

PeakAndLogMass = tuple[TensorVariable, TensorVariable]

# erfc underflows at 26.5. From 25 on, its asymptotic series is exact to rounding.
_ASYMPTOTIC_THRESHOLD = 25.0
_ASYMPTOTIC_COEFFICIENTS = (-945.0, 105.0, -15.0, 3.0, -1.0)
# If the log density varies by less than this, a series is more accurate than a difference of tails.
_NARROW_THRESHOLD = 1e-3
# Quadrature is truncated where the log density has decreased by _MAX_LOG_DECAY. That range needs
# _NODE_COUNT nodes.
_MAX_LOG_DECAY, _NODE_COUNT = 36.0, 24


def _integrate_half_line(a: Any, decay_rate: Any) -> TensorVariable:
    """Return the log integral of exp(-a t^2/2 - decay_rate t) over t >= 0, relative to its peak.

    Requires a > 0, or a = 0 and `decay_rate` > 0.
    """
    is_asymptotic = (decay_rate > 0) & (decay_rate * decay_rate > 2 * _ASYMPTOTIC_THRESHOLD**2 * a)
    rate, curvature = pt.switch(is_asymptotic, decay_rate, 1.0), pt.switch(is_asymptotic, 1.0, a)
    ratio, series = pt.switch(is_asymptotic, a, 0.0) / rate**2, 0.0
    for coefficient in _ASYMPTOTIC_COEFFICIENTS:
        series = (series + coefficient) * ratio
    z = pt.switch(is_asymptotic, 0.0, decay_rate) / pt.sqrt(2 * curvature)
    closed_form = pt.log(pt.erfc(z)) + pt.switch(z > 0, z * z, 0.0) - pt.log(curvature) / 2
    return pt.switch(
        is_asymptotic, pt.log1p(series) - pt.log(rate), closed_form + math.log(math.pi / 2) / 2
    )


def _integrate_unbounded(
    a: Any, compute_gradient: Any, mode: Any, lower: Any, upper: Any
) -> PeakAndLogMass:
    """Return the peak and the log integral if at most one of `lower` and `upper` is finite."""
    has_lower = ~pt.isinf(lower)
    has_bound = has_lower | ~pt.isinf(upper)
    bound = pt.switch(has_lower, lower, pt.switch(has_bound, upper, 0.0))
    decay_rate = pt.switch(has_lower, -compute_gradient(bound), compute_gradient(bound))
    peaks_at_bound = has_bound & (decay_rate > 0)
    valid = (a > 0) | (peaks_at_bound & pt.eq(a, 0))
    a = pt.switch(valid, a, 1.0)
    log_full_integral = (math.log(2 * math.pi) - pt.log(pt.switch(has_bound, 1.0, a))) / 2
    log_integral = pt.switch(has_bound, _integrate_half_line(a, decay_rate), log_full_integral)
    return pt.switch(peaks_at_bound, bound, mode), pt.switch(valid, log_integral, np.inf)


def _integrate_normal_interval(a: Any, mean: Any, lower: Any, upper: Any) -> PeakAndLogMass:
    """Return the peak and the log integral for finite bounds and a > 0.

    The integral is the tail from the bound nearer to `mean`, minus the tail from the other bound.
    """
    width, midpoint = upper - lower, lower + (upper - lower) / 2
    tilt = a * (mean - midpoint) * width
    is_narrow = pt.abs(tilt) + pt.sqrt(a) * width < _NARROW_THRESHOLD
    series = pt.log(width) + (tilt * tilt - a * width * width) / 24
    width = pt.switch(is_narrow, a**-0.5, width)
    near_rate = a * pt.switch(mean > midpoint, mean - upper, lower - mean)
    far_rate = near_rate + a * width
    log_decay = pt.switch(
        near_rate > 0, width * (near_rate + far_rate) / 2, far_rate * far_rate / (2 * a)
    )
    log_integral = _integrate_half_line(a, near_rate)
    log_integral += pt.log1mexp(_integrate_half_line(a, far_rate) - log_decay - log_integral)
    peak = pt.switch(near_rate > 0, pt.switch(mean > midpoint, upper, lower), mean)
    return pt.switch(is_narrow, midpoint, peak), pt.switch(is_narrow, series, log_integral)


def _average_decaying_density(a: Any, gradient: Any, length: Any) -> TensorVariable:
    """Return the mean of exp(gradient t - a t^2/2) from t = 0 to `length`, where it must decay."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    p, q = -gradient * length, a * length * length / 2
    steepness = (p + pt.sqrt(pt.maximum(p * p + 4 * _MAX_LOG_DECAY * q, 1e-300))) / (
        2 * _MAX_LOG_DECAY
    )
    cutoff_fraction = disconnected_grad(1 / pt.maximum(steepness, 1.0))
    t = cutoff_fraction[..., None] * ((nodes + 1) / 2)
    return cutoff_fraction * (pt.exp(-t * (p[..., None] + q[..., None] * t)) * (weights / 2)).sum(
        -1
    )


def _integrate_finite_interval(a: Any, b: Any, lower: Any, upper: Any) -> PeakAndLogMass:
    """Return the peak and the log integral for finite bounds and `a` of any sign.

    Uses Gauss-Legendre quadrature on each side of the vertex, because the closed form for a < 0
    needs Dawson's function, which PyTensor lacks.
    """
    lower_gradient, upper_gradient = b - a * lower, b - a * upper
    is_upper_denser = lower_gradient + upper_gradient > 0
    denser_bound, other_bound = (
        pt.switch(is_upper_denser, upper, lower),
        pt.switch(is_upper_denser, lower, upper),
    )
    has_maximum, has_minimum = (
        (lower_gradient > 0) & (upper_gradient < 0),
        (lower_gradient < 0) & (upper_gradient > 0),
    )
    vertex = pt.switch(
        has_maximum | has_minimum, b / pt.switch(has_maximum | has_minimum, a, 1.0), other_bound
    )
    peak, second_start = (
        pt.switch(has_maximum, vertex, denser_bound),
        pt.switch(has_maximum, vertex, other_bound),
    )
    length = pt.switch(has_maximum, other_bound, vertex) - peak
    second_length = pt.switch(has_maximum, denser_bound, vertex) - second_start
    gradient, distance = b - a * peak, second_start - peak
    second_weight = pt.exp(distance * (gradient - a * distance / 2)) * pt.abs(
        second_length / length
    )
    total = _average_decaying_density(
        a, gradient, length
    ) + second_weight * _average_decaying_density(a, b - a * second_start, second_length)
    return peak, pt.log(pt.abs(length)) + pt.log(total)


def compute_log_mass(
    a: Any, location: Any, lower: Any, upper: Any, *, centered: bool
) -> PeakAndLogMass:
    """Return the peak x* and log(integral / density(x*)), which is inf for invalid parameters.

    `location` is the mean of the untruncated normal if `centered`, and b otherwise.
    """
    valid = (lower < upper) & (a > 0) if centered else lower < upper
    is_bounded = valid & ~pt.isinf(lower) & ~pt.isinf(upper)
    if centered:
        a = pt.switch(a > 0, a, 1.0)

    def compute_gradient(x: Any) -> Any:
        return a * (location - x) if centered else location - a * x

    mode = location if centered else location / pt.switch(a > 0, a, 1.0)
    peak, log_integral = _integrate_unbounded(a, compute_gradient, mode, lower, upper)
    bound_values = [get_constant_entries(v) for v in (lower, upper)]
    if not any(bound is not None and np.isinf(bound).all() for bound in bound_values):
        integrate_interval = _integrate_normal_interval if centered else _integrate_finite_interval
        bounded_result = integrate_interval(
            a, location, pt.switch(is_bounded, lower, 0.0), pt.switch(is_bounded, upper, 1.0)
        )
        peak, log_integral = (
            pt.switch(is_bounded, bounded_result[0], peak),
            pt.switch(is_bounded, bounded_result[1], log_integral),
        )
    return peak, pt.switch(valid, log_integral, np.inf)
