"""Orthant probabilities of up to three normal variables, for many rows that share a covariance.

The derivative of P in a correlation is a bivariate density times a normal tail (Plackett 1954).
Gauss-Legendre quadrature integrates it along the line from independence to the given correlations,
for all rows at once. The error is absolute, so a small P requires another method.
"""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, allocating, kernel
from pymc_nnbm.kernels.special.gaussian import compute_upper_tails, exp, log

# A rule is chosen for an error of order exp(-2 _DIGITS), or about 1e-4 in log P at P = 1e-5.
_DIGITS = 6.5
_NODE_COUNTS = np.array([5, 6, 8, 12, 16, 24, 32, 48, 64])
_RULES = np.concatenate([np.polynomial.legendre.leggauss(k) for k in _NODE_COUNTS], axis=1)
# A threshold of this many standard deviations is equivalent to no bound.
_MAX_THRESHOLD = 30.0
_SQRT_2PI = math.sqrt(2 * math.pi)


@kernel
def _select_rule(r: Array) -> tuple[int, int]:
    """Return the (start, stop) in `_RULES` of the shortest rule that is accurate enough, or (0, 0).

    The node count depends on the distance from the line t r, 0 <= t <= 1, to a singular matrix.
    """
    rms_correlation = math.sqrt((r[0] ** 2 + r[1] ** 2 + r[2] ** 2) / 3) + 1e-9
    angle = math.acos(min(max(r[0] * r[1] * r[2] / rms_correlation**3, -1.0), 1.0)) / 3
    # The extreme eigenvalues of the correlation matrix, minus 1.
    max_eigenvalue, min_eigenvalue = (
        2 * rms_correlation * math.cos(angle),
        2 * rms_correlation * math.cos(angle + 2 * math.pi / 3),
    )
    distance, start = min(2 / max_eigenvalue + 1, -2 / min_eigenvalue - 1), 0
    for count in _NODE_COUNTS:
        if distance > math.cosh(_DIGITS / count):
            return start, start + count
        start += count
    return 0, 0


@kernel
def _differentiate_correlation(
    r: Array, t: float, k: int, a: Array, side: Array, workspace: Array
) -> tuple[float, ...]:
    """Write dP/dr[k] at correlations t r to workspace[0], and -d2P/dr[k]da[k] to workspace[1].

    r[k] is the correlation of the two variables other than k. Returns t r[k], and the coefficients
    of the regression of variable k on those two.
    """
    i, j = (k + 1) % 3, (k + 2) % 3
    rho, precision = t * r[k], 1 / (1 - (t * r[k]) ** 2)
    coefficient_i, coefficient_j = (
        t * (r[j] - rho * r[i]) * precision,
        t * (r[i] - rho * r[j]) * precision,
    )
    inverse_sd = 1 / math.sqrt(1 - t * (coefficient_i * r[j] + coefficient_j * r[i]))
    x, y, z, derivative, mixed_derivative, density = (
        a[i],
        a[j],
        a[k],
        workspace[0],
        workspace[1],
        workspace[2],
    )
    normalization, sign, signs = math.sqrt(precision) / (2 * math.pi), side[k], side[3]
    for p in range(x.size):
        derivative[p] = sign[p] * (z[p] - coefficient_i * x[p] - coefficient_j * y[p]) * inverse_sd
    for p in range(x.size):
        form = x[p] * x[p] + y[p] * (y[p] - 2 * rho * x[p])
        density[p] = signs[p] * normalization * exp(max(-form * precision / 2, -100.0))
    for p in range(x.size):
        mixed_derivative[p] = (
            density[p] * exp(-derivative[p] * derivative[p] / 2) * inverse_sd / _SQRT_2PI
        )
    compute_upper_tails(derivative)
    for p in range(x.size):
        derivative[p] *= sign[p] * density[p]
    return rho, coefficient_i, coefficient_j


@kernel
def _add_scaled(total: Array, factor: float, values: Array) -> None:
    for p in range(total.size):
        total[p] += factor * values[p]


@allocating
def compute_orthant_probabilities(
    cov: Array, lower: Array, upper: Array, min_p: float, fill_value: float
) -> tuple[Array, Array, Array]:
    """Return log P under N(0, cov) for each row of bounds, and its gradients in the bounds and cov.

    `lower` and `upper` are (rows, n). An unsupported row gets NaN, and one whose P is below `min_p`
    gets `fill_value`. Both have zero gradients.
    """
    rows, n = lower.shape
    value, bound_gradient, cov_gradient = (
        np.full(rows, np.nan),
        np.zeros((2, rows, n)),
        np.zeros((rows, n, n)),
    )
    scale, r = np.ones(3), np.zeros(3)
    for i in range(n):
        scale[i] = 1 / math.sqrt(cov[i, i]) if cov[i, i] > 0 else np.nan
        for j in range(i):
            r[3 - i - j] = cov[i, j] * scale[i] * scale[j]
    start, stop = _select_rule(r)
    if start == stop or math.isnan(scale[0] + r[0] + r[1] + r[2]):
        return value, bound_gradient, cov_gradient
    # The event is side (x - a) > 0. The last row of `side` is the product of the others.
    a, side, usable = (
        np.full((3, rows), -_MAX_THRESHOLD),
        np.ones((4, rows)),
        np.ones(rows, np.bool_),
    )
    for p in range(rows):
        for i in range(n):
            is_lower_bound = upper[p, i] == np.inf
            bound = lower[p, i] if is_lower_bound else upper[p, i]
            usable[p] &= (is_lower_bound | (lower[p, i] == -np.inf)) & (bound == bound)
            a[i, p], side[i, p] = (
                min(max(bound * scale[i], -_MAX_THRESHOLD), _MAX_THRESHOLD),
                2.0 * is_lower_bound - 1,
            )
        side[3, p] = side[0, p] * side[1, p] * side[2, p]
    workspace, a_gradient, total = np.empty((3, rows)), np.empty((3, rows)), np.empty(rows)
    for i in range(3):
        for p in range(rows):
            workspace[i, p] = side[i, p] * a[i, p]
        compute_upper_tails(workspace[i])
    for i in range(3):
        x, sign, second, third, out = (
            a[i],
            side[i],
            workspace[(i + 1) % 3],
            workspace[(i + 2) % 3],
            a_gradient[i],
        )
        for p in range(rows):
            out[p] = -sign[p] * exp(-x[p] * x[p] / 2) / _SQRT_2PI * second[p] * third[p]
    for p in range(rows):
        total[p] = workspace[0, p] * workspace[1, p] * workspace[2, p]
    for k in range(3):
        for node in range(start, stop if r[k] else start):
            rho, coefficient_i, coefficient_j = _differentiate_correlation(
                r, (_RULES[0, node] + 1) / 2, k, a, side, workspace
            )
            weight, derivative, mixed_derivative = (
                r[k] * _RULES[1, node] / 2,
                workspace[0],
                workspace[1],
            )
            _add_scaled(total, weight, derivative)
            _add_scaled(a_gradient[k], -weight, mixed_derivative)
            for step, coefficient in (1, coefficient_i), (2, coefficient_j):
                x, y, out = a[(k + step) % 3], a[(k + 3 - step) % 3], a_gradient[(k + step) % 3]
                for p in range(rows):
                    out[p] += weight * (
                        coefficient * mixed_derivative[p]
                        - derivative[p] * (x[p] - rho * y[p]) / (1 - rho**2)
                    )
    for p in range(rows):
        is_supported = usable[p] & (total[p] > min_p)
        default = fill_value if usable[p] else np.nan
        value[p], total[p] = (log(total[p]), 1 / total[p]) if is_supported else (default, 0.0)
        for i in range(n if is_supported else 0):
            bound_gradient[int(side[i, p] < 0), p, i] = a_gradient[i, p] * total[p] * scale[i]
            cov_gradient[p, i, i] = -a_gradient[i, p] * total[p] * a[i, p] * scale[i] ** 2 / 2
    for i in range(n):
        for j in range(i):
            _differentiate_correlation(r, 1.0, 3 - i - j, a, side, workspace)
            for p in range(rows):
                half = workspace[0, p] * total[p] / 2 if total[p] else 0.0
                cov_gradient[p, i, j] = cov_gradient[p, j, i] = half * scale[i] * scale[j]
                cov_gradient[p, i, i] -= half * r[3 - i - j] * scale[i] ** 2
                cov_gradient[p, j, j] -= half * r[3 - i - j] * scale[j] ** 2
    return value, bound_gradient, cov_gradient
