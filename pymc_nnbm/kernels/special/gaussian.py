"""The standard normal's tail probability and quantile, written so that loops over them vectorize.

A call into the C library prevents vectorization. These use only arithmetic, with errors of 1e-13.
The full precision of exp and log in `elementary` would slow box probabilities by about a fifth.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from pymc_nnbm.kernels.runtime.jit import Array, inlined, kernel

LOG_SQRT_2PI = math.log(2 * math.pi) / 2
_LOG_2 = math.log(2)
_EXP = np.array([1 / math.factorial(k) for k in range(12)])
_LOG = 2 / np.arange(1, 20, 2)


def _compute_scaled_mills_ratio(t: Any) -> Any:
    """Return P(Z > z) exp(z^2 / 2) (z + 4), nearly a polynomial in t = (z - 4) / (z + 4)."""
    z = 4 * (1 + t) / (1 - t)
    return erfcx(z / math.sqrt(2)) * (z + 4) / 2


_MILLS = chebyshev.cheb2poly(chebyshev.chebinterpolate(_compute_scaled_mills_ratio, 19))

# Wichura's rational approximations to the normal quantile (Applied Statistics algorithm 241).
# fmt: off
_CENTER = (
    (2.5090809287301226727e3, 3.3430575583588128105e4, 6.7265770927008700853e4,
     4.5921953931549871457e4, 1.3731693765509461125e4, 1.9715909503065514427e3,
     1.3314166789178437745e2, 3.3871328727963666080),
    (5.2264952788528545610e3, 2.8729085735721942674e4, 3.9307895800092710610e4,
     2.1213794301586595867e4, 5.3941960214247511077e3, 6.8718700749205790830e2,
     4.2313330701600911252e1, 1.0),
)
_TAIL = (
    (7.7454501427834140764e-4, 2.2723844989269184583e-2, 2.4178072517745061177e-1,
     1.2704582524523683826, 3.6478483247632046050, 5.7694972214606914055,
     4.6303378461565452959, 1.4234371107496835773),
    (1.0507500716444168432e-9, 5.4759380849953449460e-4, 1.5198666563616457197e-2,
     1.4810397642748007459e-1, 6.8976733498510000455e-1, 1.6763848301838038494,
     2.0531916266377588219, 1.0),
)
_FAR_TAIL = (
    (2.0103343992922881327e-7, 2.7115555687434875782e-5, 1.2426609473880784386e-3,
     2.6532189526576123093e-2, 2.9656057182850489123e-1, 1.7848265399172913358,
     5.4637849111641143699, 6.6579046435011037772),
    (2.0442631033899397856e-15, 1.4215117583164458887e-7, 1.8463183175100546818e-5,
     7.8686913114561325910e-4, 1.4875361290850614853e-2, 1.3692988092273580531e-1,
     5.9983220655588793769e-1, 1.0),
)
# fmt: on


@inlined
def _evaluate_polynomial(coefficients: Array, x: float) -> float:
    """Return the polynomial at `x`, from an even number of `coefficients`, the constant first."""
    even = odd = 0.0
    for k in range(len(coefficients) - 2, -1, -2):
        even, odd = even * (x * x) + coefficients[k], odd * (x * x) + coefficients[k + 1]
    return even + odd * x


@inlined
def exp(x: float) -> float:
    """Return exp(x), or 0 for x <= -600, to avoid slow subnormal numbers in later products."""
    clipped = min(max(x, -600.0), 700.0)
    power = np.floor(clipped / _LOG_2 + 0.5)
    scale = np.int64((np.int32(power) + 1023) << 52).view(np.float64)
    return _evaluate_polynomial(_EXP, clipped - power * _LOG_2) * scale * (x > -600.0)


@inlined
def log(x: float) -> float:
    """Return log(x), for `x` positive and not subnormal."""
    bits = np.float64(x).view(np.int64)
    power = (bits - 0x3FE6A09E667F3BCD) >> 52  # The bits of sqrt(1/2).
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    return np.int32(power) * _LOG_2 + ratio * _evaluate_polynomial(_LOG, ratio * ratio)


@kernel
def compute_upper_tails(z: Array) -> None:
    """Overwrite each element of `z` with P(Z > z)."""
    for p in range(z.size):
        magnitude = min(abs(z[p]), 40.0)
        inverse = 1 / (magnitude + 4)
        tail = (
            exp(-magnitude * magnitude / 2)
            * inverse
            * _evaluate_polynomial(_MILLS, (magnitude - 4) * inverse)
        )
        z[p] = tail if z[p] > 0 else 1 - tail


@kernel
def _compute_upper_quantiles(tails: Array) -> None:
    """Overwrite each probability in `tails` with the z at which P(Z > z) equals it."""
    for p in range(tails.size):
        q = 0.5 - tails[p]
        r = math.sqrt(-log(max(min(tails[p], 1 - tails[p]), 1e-300)))
        central, near = abs(q) <= 0.425, r <= 5
        x = 0.180625 - q * q if central else r - 1.6 if near else r - 5
        numerator = denominator = 0.0
        for k in range(8):
            numerator = numerator * x + (
                _CENTER[0][k] if central else _TAIL[0][k] if near else _FAR_TAIL[0][k]
            )
            denominator = denominator * x + (
                _CENTER[1][k] if central else _TAIL[1][k] if near else _FAR_TAIL[1][k]
            )
        tails[p] = (q if central else math.copysign(1.0, q)) * numerator / denominator


@kernel
def compute_truncated_quantiles(
    low: Array,
    high: Array,
    u: Array,
    x: Array,
    log_mass: Array,
    two_sided: bool,
    with_quantiles: bool,
) -> None:
    """Write log P(low < Z < high) to `log_mass` and, if `with_quantiles`, quantile `u` to `x`.

    Intervals must satisfy `univariate.is_gaussian`, and have an infinite end unless `two_sided`.
    Each is reflected to the upper tail, where small probabilities retain their precision.
    """
    for p in range(u.size):
        log_mass[p] = max(low[p], -high[p])
        x[p] = max(high[p], -low[p]) if two_sided else 0.0
    compute_upper_tails(log_mass)
    if two_sided:
        compute_upper_tails(x)
    for p in range(u.size):
        mass = log_mass[p] - x[p]
        x[p] += mass * (1 - u[p] if low[p] > -high[p] else u[p])
        log_mass[p] = log(mass)
    if with_quantiles:
        _compute_upper_quantiles(x)
        for p in range(u.size):
            x[p] = min(max(x[p] if low[p] > -high[p] else -x[p], low[p]), high[p])
