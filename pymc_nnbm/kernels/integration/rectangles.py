"""Box probabilities of up to three normal variables, as signed sums of orthant probabilities."""

import numpy as np

from pymc_nnbm.kernels.integration.orthants import compute_orthant_probabilities
from pymc_nnbm.kernels.runtime.jit import Array, allocating, kernel

# The quadrature has an absolute error of about 1e-9. A box needs the first probability for an
# accurate log P, and an orthant below the second adds nothing to it.
_MIN_BOX_P, _MIN_ORTHANT_P = 1e-5, 1e-12


@kernel
def _write_corner(lower: Array, upper: Array, corner: int, bounds: Array, sides: Array) -> float:
    """Write the orthant at one `corner` of a box to `bounds` (2, n). Return its sign, or 0 if none.

    Bit i of `corner` selects the bound of an interval that is farther from 0. The orthant extends
    away from 0, so that little cancels. `sides` gets 0 for a lower bound and 1 for an upper.
    """
    sign = 1.0
    for i in range(lower.size):
        is_far = (corner >> i) & 1
        bounds[0, i], bounds[1, i], sides[i] = lower[i], upper[i], upper[i] < np.inf
        if -np.inf < lower[i] < upper[i] < np.inf:
            is_negative = lower[i] + upper[i] < 0
            sides[i], sign = is_far != is_negative, -sign if is_far else sign
            bound = upper[i] if sides[i] else lower[i]
            bounds[0, i], bounds[1, i] = (-np.inf, bound) if is_negative else (bound, np.inf)
        elif is_far:
            return 0.0
    return sign


@allocating
def compute_rectangle_probabilities(
    cov: Array, lower: Array, upper: Array
) -> tuple[Array, Array, Array]:
    """Return log P under N(0, cov) for each row of bounds, and its gradients in the bounds and cov.

    `lower` and `upper` are (rows, n). An unsupported row gets NaN and zero gradients.
    """
    (rows, n), has_interval = lower.shape, False
    for p in range(rows):
        for i in range(n):
            has_interval |= -np.inf < lower[p, i] < upper[p, i] < np.inf
    if not has_interval:
        return compute_orthant_probabilities(cov, lower, upper, _MIN_BOX_P, np.nan)
    bounds, sides = np.empty((2, rows << n, n)), np.empty((rows << n, n), np.int64)
    weights, owners, count = np.empty(rows << n), np.empty(rows << n, np.int64), 0
    for p in range(rows):
        for corner in range(1 << n):
            sign = _write_corner(lower[p], upper[p], corner, bounds[:, count], sides[count])
            weights[count], owners[count], count = sign, p, count + (sign != 0)
    log_p, by_bound, by_cov = compute_orthant_probabilities(
        cov, bounds[0, :count], bounds[1, :count], _MIN_ORTHANT_P, -np.inf
    )
    value, cov_gradient = np.zeros(rows), np.zeros((rows, n, n))
    bound_gradient = np.zeros((2, rows, n))
    for k in range(count):
        weights[k] *= np.exp(log_p[k])
        value[owners[k]] += weights[k]
    for k in range(count):
        p = owners[k]
        for i in range(n if value[p] > _MIN_BOX_P else 0):
            weight = weights[k] / value[p]
            bound_gradient[sides[k, i], p, i] += weight * (by_bound[0, k, i] + by_bound[1, k, i])
            for j in range(n):
                cov_gradient[p, i, j] += weight * by_cov[k, i, j]
    for p in range(rows):
        value[p] = np.log(value[p]) if value[p] > _MIN_BOX_P else np.nan
    return value, bound_gradient, cov_gradient
