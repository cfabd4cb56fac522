"""Elementary functions without calls or tables, so that loops over them use vector instructions.

Numba's versions call the C library for one scalar at a time, which dominates a likelihood's cost.
These are accurate to a few ulp. Near their zeros, `gammaln` and `digamma` have an absolute error of
about 1e-14. The compiler looks up each public function by the name of its PyTensor Op.
"""

import math
from typing import Any

import numba
import numpy as np
from scipy import special

# ln 2 as a sum. The high term has enough trailing zero bits to multiply by any exponent exactly.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
# Adding this rounds a float to an integer, and leaves the integer in the lowest bits.
_ROUNDER = 1.5 * 2.0**52
_ROUNDER_BITS, _SQRT_HALF_BITS = np.array([_ROUNDER, 0.5**0.5]).view(np.int64).tolist()
_MIN_NORMAL = float(np.finfo(float).tiny)

# Taylor and Stirling series, from the highest power down.
_EXP = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_EXPM1 = _EXP[:-1]
_ATANH = tuple(2 / k for k in range(21, 0, -2))
_SINE = tuple((-1) ** (k // 2) * math.pi**k / math.factorial(k) for k in range(21, 0, -2))
_BERNOULLI = {k: float(special.bernoulli(k)[k]) for k in range(14, 0, -2)}
_GAMMALN = tuple(b / (k * (k - 1)) for k, b in _BERNOULLI.items())
_DIGAMMA = tuple(b / k for k, b in _BERNOULLI.items())
# The minimum argument of the Stirling series. Smaller arguments are shifted up by this value.
_SHIFT = 8.0

# Reassociating would undo the rounding and the two-part constants.
_jit_without_reassociation: Any = numba.njit(
    fastmath={"contract"}, error_model="numpy", forceinline=True
)


@_jit_without_reassociation
def _to_bits(x: float) -> Any:
    return np.float64(x).view(np.int64)


@_jit_without_reassociation
def _from_bits(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@_jit_without_reassociation
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Return the polynomial at `x` by Horner's rule. `coefficients` start at the highest power."""
    total = coefficients[0]
    for c in coefficients[1:]:
        total = total * x + c
    return total


@_jit_without_reassociation
def exp(x: float) -> float:
    x = -750.0 if x < -750.0 else 710.0 if x > 710.0 else x
    rounded = x * (1 / math.log(2)) + _ROUNDER
    k, power = rounded - _ROUNDER, _to_bits(rounded) - _ROUNDER_BITS
    mantissa, half = _evaluate_polynomial(_EXP, x - k * _LN2_HIGH - k * _LN2_LOW), power >> 1
    # Two factors, since 2^power itself may be out of range.
    return mantissa * _from_bits((half + 1023) << 52) * _from_bits((power - half + 1023) << 52)


@_jit_without_reassociation
def _compute_log(x: float, residual: float) -> float:
    """Return log(x + residual), where `residual` is smaller than the rounding error of `x`."""
    is_tiny = x < _MIN_NORMAL
    bits = _to_bits(x * 2.0**54 if is_tiny else x)
    power = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = _from_bits(bits - (power << 52))
    k = _from_bits(power + _ROUNDER_BITS) - _ROUNDER - (54.0 if is_tiny else 0.0)
    s = (mantissa - 1 + (residual if power == 0 else 0.0)) / (mantissa + 1)
    value = k * _LN2_HIGH + (s * _evaluate_polynomial(_ATANH, s * s) + k * _LN2_LOW)
    value = value if x < np.inf else x
    return value if x > 0 else -np.inf if x == 0 else np.nan


@_jit_without_reassociation
def log(x: float) -> float:
    return _compute_log(x, 0.0)


@_jit_without_reassociation
def log1p(x: float) -> float:
    return _compute_log(1 + x, x - ((1 + x) - 1))


@_jit_without_reassociation
def sigmoid(x: float) -> float:
    exponential = exp(-abs(x))
    return (1.0 if x >= 0 else exponential) / (1 + exponential)


@_jit_without_reassociation
def softplus(x: float) -> float:
    return (x if x > 0 else 0.0) + log1p(exp(-abs(x)))


@_jit_without_reassociation
def expm1(x: float) -> float:
    return x * _evaluate_polynomial(_EXPM1, x) if abs(x) < 0.35 else exp(x) - 1


@_jit_without_reassociation
def tanh(x: float) -> float:
    exponential_minus_one = expm1(-2 * abs(x))
    return math.copysign(exponential_minus_one / (exponential_minus_one + 2), x)


@_jit_without_reassociation
def log1mexp(x: float) -> float:
    """Return log(1 - exp(x)), for x <= 0."""
    return log1p(-exp(x)) if x < -math.log(2) else log(-expm1(x))


@_jit_without_reassociation
def power(x: float, y: float) -> float:
    """Return x ** y, with a relative error of about |y log x| ulp."""
    magnitude = 1.0 if y == 0 or abs(x) == 1 else exp(y * log(abs(x)))
    sign = np.nan if y != np.floor(y) else 1.0 if y / 2 == np.floor(y / 2) else -1.0
    return magnitude * sign if x < 0 else magnitude


@_jit_without_reassociation
def _shift_gamma_argument(x: float) -> tuple[float, float, float]:
    """Return z >= `_SHIFT`, the ratio Gamma(z) / Gamma(y), and the ratio's derivative in y.

    y is x if x > 0, and otherwise 1 - x.
    """
    y = x if x > 0 else 1 - x
    product, derivative = y, 1.0
    for k in range(1, int(_SHIFT)):
        product, derivative = product * (y + k), derivative * (y + k) + product
    is_small = y < _SHIFT
    return (
        y + _SHIFT if is_small else y,
        product if is_small else 1.0,
        derivative if is_small else 0.0,
    )


@_jit_without_reassociation
def _sin_pi(r: float) -> float:
    """Return sin(pi r), for |r| <= 1/2."""
    return r * _evaluate_polynomial(_SINE, r * r)


@_jit_without_reassociation
def gammaln(x: float) -> float:
    z, product, _ = _shift_gamma_argument(x)
    inverse = 1 / z
    value = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    value += inverse * _evaluate_polynomial(_GAMMALN, inverse * inverse)
    # Euler's reflection formula covers x <= 0.
    value -= log(product if x > 0 else product * math.pi / abs(_sin_pi(x - np.rint(x))))
    return x if x == np.inf else value if x > 0 else -value


@_jit_without_reassociation
def digamma(x: float) -> float:
    z, product, derivative = _shift_gamma_argument(x)
    inverse, r = 1 / z, x - np.rint(x)
    value = log(z) - inverse * (0.5 + inverse * _evaluate_polynomial(_DIGAMMA, inverse * inverse))
    reflection = math.pi * _sin_pi(0.5 - abs(r)) / _sin_pi(r)
    return value - derivative / product - (0.0 if x > 0 else reflection)
