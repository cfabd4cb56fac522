"""The density exp(-a x^2 / 2 + h x) on [lower, upper], for any sign of a.

Far from the mode, x is measured from the nearer bound, to avoid cancellation and underflow.
"""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, Rng, inlined, kernel
from pymc_nnbm.kernels.special.normal import draw_normal

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_SQRT_HALF = math.sqrt(0.5)
_SQRT_2PI = math.sqrt(2 * math.pi)
# Quadrature stops where the log density has decreased by this much.
_MAX_LOG_DECAY = 40.0


@kernel
def _integrate_exponential(rate: float, width: float) -> float:
    """Return the integral of exp(-rate t) over [0, width]."""
    return -math.expm1(-rate * width) / rate if abs(rate * width) > 1e-12 else width


@kernel
def _invert_exponential_cdf(rate: float, width: float, u: float) -> float:
    """Return the quantile `u` of the density proportional to exp(-rate t) on [0, width]."""
    if abs(rate * width) <= 1e-12:
        return u * width
    return -math.log1p(u * math.expm1(-rate * width)) / rate


@kernel
def _draw_convex(a: float, h: float, lower: float, upper: float, rng: Rng) -> float:
    """Draw by rejection for a < 0, under the two chords that meet at the log density's minimum."""
    minimizer = min(max(h / a, lower), upper)
    left_width, right_width = minimizer - lower, upper - minimizer
    left_rate = a * (lower + minimizer) / 2 - h
    right_rate = h - a * (upper + minimizer) / 2
    log_density_ratio = (upper - lower) * (h - a * (upper + lower) / 2)
    left_mass = _integrate_exponential(left_rate, left_width) * math.exp(
        min(-log_density_ratio, 0.0)
    )
    right_mass = _integrate_exponential(right_rate, right_width) * math.exp(
        min(log_density_ratio, 0.0)
    )
    while True:
        on_left = rng.random() * (left_mass + right_mass) < left_mass
        width = left_width if on_left else right_width
        t = _invert_exponential_cdf(left_rate if on_left else right_rate, width, rng.random())
        if not rng.standard_exponential() < -a * t * (width - t) / 2:
            return lower + t if on_left else upper - t


@kernel
def _draw_special_case(a: float, h: float, lower: float, upper: float, rng: Rng) -> float:
    """Draw for a <= 0 or a narrow interval. Return NaN if the density has no finite integral."""
    width = upper - lower
    if a == 0:
        if not (h < 0 and lower > -np.inf) and not (h > 0 and upper < np.inf) and width == np.inf:
            return np.nan
        t = _invert_exponential_cdf(abs(h), width, rng.random())
        return upper - t if h > 0 else lower + t
    if not math.isfinite(width + h + a):
        return np.nan
    if a < 0:
        return _draw_convex(a, h, lower, upper, rng)
    mode = min(max(h / a, lower), upper)
    while True:
        x = lower + width * rng.random()
        if not rng.standard_exponential() < (x - mode) * (a * (x + mode) / 2 - h):
            return x


@inlined
def draw_univariate(a: float, h: float, lower: float, upper: float, rng: Rng) -> float:
    """Return one exact draw by rejection, with an acceptance rate that is bounded below."""
    x = np.nan
    sqrt_a = math.sqrt(max(a, 0.0))
    width = upper - lower
    lower_rate, upper_rate = a * lower - h, h - a * upper
    decay_rate = max(lower_rate, upper_rate)
    if not (a > 0 and width * (sqrt_a + max(decay_rate, 0.0)) > 1.5):
        x = _draw_special_case(a, h, lower, upper, rng)
    elif decay_rate < -0.4 * sqrt_a:
        mean, sd = h / a, 1 / sqrt_a
        while True:
            x = mean + sd * draw_normal(rng)
            if not (x < lower or x > upper):
                break
    else:
        scale = 2 / (decay_rate + math.sqrt(decay_rate * decay_rate + 4 * a))
        while True:
            t = scale * rng.standard_exponential()
            if not (t > width or rng.standard_exponential() < a * (t - scale) ** 2 / 2):
                x = lower + t if lower_rate >= upper_rate else upper - t
                break
    return x


@inlined
def is_gaussian(a: float, h: float, lower: float, upper: float) -> bool:
    """Return whether formulas based on the error function are accurate for these parameters."""
    decay_rate = max(a * lower - h, h - a * upper)
    return (
        (a > 0)
        & ((decay_rate < 0) | (decay_rate * decay_rate < 625 * a))
        & (a * (upper - lower) ** 2 > 1e-3)
    )


@inlined
def _compute_upper_tail(z: float) -> float:
    return 0.0 if z > 38 else 1.0 if z < -8.3 else math.erfc(z * _SQRT_HALF) / 2


@kernel
def _integrate_moments(a: float, decay_rate: float, width: float) -> tuple[float, float, float]:
    """Return the mass, mean and variance of exp(-decay_rate t - a t^2 / 2) on [0, width].

    Uses Gauss-Legendre quadrature.
    """
    discriminant = decay_rate * decay_rate + 2 * a * _MAX_LOG_DECAY
    if discriminant > 0 and decay_rate + math.sqrt(discriminant) > 0:
        width = min(width, 2 * _MAX_LOG_DECAY / (decay_rate + math.sqrt(discriminant)))
    mass = first_moment = second_moment = 0.0
    for k in range(_NODES.size):
        t = width * (_NODES[k] + 1) / 2
        weight = _WEIGHTS[k] * math.exp(-t * (decay_rate + a * t / 2))
        mass += weight
        first_moment += weight * t
        second_moment += weight * t * t
    return mass * width / 2, first_moment / mass, second_moment / mass - (first_moment / mass) ** 2


@kernel
def compute_moments(a: float, h: float, lower: float, upper: float) -> tuple[float, float, float]:
    """Return the log of the integral, the mean and the variance, or (inf, NaN, NaN) if infinite."""
    if is_gaussian(a, h, lower, upper):
        mean, sd = h / a, 1 / math.sqrt(a)
        low, high = (lower - mean) / sd, (upper - mean) / sd
        near, far = (low, high) if low > -high else (-high, -low)
        mass = (_compute_upper_tail(near) - _compute_upper_tail(far)) * _SQRT_2PI
        shift, second_moment = 0.0, 1.0
        if low > -38:
            bound_density = math.exp(-low * low / 2) / mass
            shift, second_moment = bound_density, second_moment + low * bound_density
        if high < 38:
            bound_density = math.exp(-high * high / 2) / mass
            shift, second_moment = shift - bound_density, second_moment - high * bound_density
        return h * mean / 2 + math.log(mass * sd), mean + sd * shift, (second_moment - shift**2) / a
    width = upper - lower
    is_increasing = lower == -np.inf or (upper < np.inf and h > a * (lower + upper) / 2)
    bound, sign = (upper, -1.0) if is_increasing else (lower, 1.0)
    decay_rate, log_offset = sign * (a * bound - h), bound * (h - a * bound / 2)
    if width == np.inf and not (a >= 0 and decay_rate > 0 and abs(bound) < np.inf):
        return np.inf, np.nan, np.nan
    if a == 0 and decay_rate * width > 0.01:
        truncation_shift = (
            width / math.expm1(decay_rate * width) if decay_rate * width < 700 else 0.0
        )
        variance = 1 / decay_rate**2 - (
            truncation_shift * (truncation_shift + width) if truncation_shift > 0 else 0.0
        )
        mean = bound + sign * (1 / decay_rate - truncation_shift)
        return log_offset + math.log(_integrate_exponential(decay_rate, width)), mean, variance
    first_width = -decay_rate / a if a < 0 and 0 < -decay_rate / a < width else width
    mass, mean, variance = _integrate_moments(a, decay_rate, first_width)
    if first_width < width:
        other_mass, other_mean, other_variance = _integrate_moments(
            a, -decay_rate - a * width, width - first_width
        )
        other_mass *= math.exp(-width * (decay_rate + a * width / 2))
        fraction, mean_difference = other_mass / (mass + other_mass), width - other_mean - mean
        variance += fraction * (
            other_variance - variance + (1 - fraction) * mean_difference * mean_difference
        )
        mass, mean = mass + other_mass, mean + fraction * mean_difference
    return log_offset + math.log(mass), bound + sign * mean, variance


@kernel
def _fill_moments(a: Array, h: Array, lower: Array, upper: Array, out: Array) -> None:
    for i in range(a.size):
        out[0, i], out[1, i], out[2, i] = compute_moments(a[i], h[i], lower[i], upper[i])


def compute_elementwise_moments(
    a: Array | float, h: Array, lower: Array | float, upper: Array | float
) -> Array:
    """Return `compute_moments` for the broadcast arguments, stacked along a new first axis."""
    shape = np.broadcast(a, h, lower, upper).shape
    inputs, out = np.empty((4, *shape)), np.empty((3, *shape))
    inputs[0], inputs[1], inputs[2], inputs[3] = a, h, lower, upper
    a, h, lower, upper = inputs.reshape(4, -1)
    _fill_moments(a, h, lower, upper, out.reshape(3, -1))
    return out


@kernel
def compute_exponential_quantile(
    a: float, h: float, lower: float, upper: float, u: float
) -> tuple[float, float]:
    """Map a uniform `u` to x and its log importance weight, in a far tail or a narrow interval.

    In those cases the density is nearly exponential, and the weight corrects for the difference.
    """
    is_increasing = h > a * (lower + upper) / 2
    bound, sign, v = (upper, -1.0, 1 - u) if is_increasing else (lower, 1.0, u)
    decay_rate = sign * (a * bound - h)
    t = _invert_exponential_cdf(decay_rate, upper - lower, v)
    log_weight = bound * (h - a * bound / 2) - a * t * t / 2
    x = min(max(bound + sign * t, lower), upper)
    return x, log_weight + math.log(_integrate_exponential(decay_rate, upper - lower))
