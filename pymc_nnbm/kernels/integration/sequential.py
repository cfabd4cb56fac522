"""Importance sampling of Z, one coordinate at a time, from given uniform points."""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, allocating, to_runtime_bool
from pymc_nnbm.kernels.special.gaussian import LOG_SQRT_2PI, compute_truncated_quantiles
from pymc_nnbm.kernels.special.univariate import compute_exponential_quantile, is_gaussian

_BLOCK_SIZE = 256


@allocating
def draw_weighted_points(
    factors: Array, coupling: Array, coupling_sums: Array, points: Array, log_weight: Array
) -> None:
    """Overwrite uniform `points` (m, count) with m more coordinates y, and add to `log_weight`.

    Row k of `factors` is (d, precision, linear, lower, upper). The integrand is exp(linear'y -
    y'Ay/2), where (d, coupling) factorizes A + diag(d - precision) into sequential conditionals.
    `coupling_sums` (m, count) holds the coupling to the coordinates drawn earlier, and is
    overwritten.
    """
    m, count = points.shape
    workspace = np.empty((4, _BLOCK_SIZE))
    for start in range(0, count, _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, count - start)
        low, high, z, log_mass = (
            workspace[0, :size],
            workspace[1, :size],
            workspace[2, :size],
            workspace[3, :size],
        )
        total = log_weight[start : start + size]
        for k in range(m):
            d, a, linear = factors[k, 0], factors[k, 1], factors[k, 2]
            lower, upper = factors[k, 3], factors[k, 4]
            coupling_sum, y = (
                coupling_sums[k, start : start + size],
                points[k, start : start + size],
            )
            for j in range(k):
                coefficient, previous_y = coupling[k, j], points[j, start : start + size]
                if coefficient * coefficient > 1e-28 * d * factors[j, 0]:
                    for p in range(size):
                        coupling_sum[p] += coefficient * previous_y[p]
            sqrt_a, variance, fallback_count = math.sqrt(a), 1 / a, 0
            for p in range(size):
                mean = (linear - coupling_sum[p]) * variance
                low[p], high[p] = (lower - mean) * sqrt_a, (upper - mean) * sqrt_a
                fallback_count += not is_gaussian(a, linear - coupling_sum[p], lower, upper)
            compute_truncated_quantiles(
                low, high, y, z, log_mass, upper - lower < np.inf, to_runtime_bool(True)
            )
            sd, constant = 1 / sqrt_a, LOG_SQRT_2PI - math.log(sqrt_a)
            for p in range(size):
                h = linear - coupling_sum[p]
                z[p] = min(max(h * variance + z[p] * sd, lower), upper)
                log_mass[p] += h * h * variance / 2 + constant
            for p in range(size if fallback_count else 0):
                if not is_gaussian(a, linear - coupling_sum[p], lower, upper):
                    z[p], log_mass[p] = compute_exponential_quantile(
                        a, linear - coupling_sum[p], lower, upper, y[p]
                    )
            for p in range(size):
                y[p] = z[p]
                total[p] += log_mass[p] - coupling_sum[p] ** 2 / (2 * d)
