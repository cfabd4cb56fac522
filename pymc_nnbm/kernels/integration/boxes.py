"""Batches of low-dimensional normal box probabilities, with their gradients.

With cov = LL' and x = Le, the entries of e are drawn sequentially, each from a normal that is
truncated to keep x in the box (Genz 1992) and shifted by the minimax tilt (Botev 2017). The
gradient is that of this estimate at fixed points and tilt, by one backward pass. An exact entry,
whose bounds are equal, contributes its density. An entry with no finite bound is marginalized.
"""

import math

import numpy as np

from pymc_nnbm.kernels.linalg.cholesky import (
    factorize_cholesky,
    solve_lower,
    solve_lower_transposed,
)
from pymc_nnbm.kernels.runtime.jit import Array, allocating, kernel
from pymc_nnbm.kernels.special.gaussian import LOG_SQRT_2PI, compute_truncated_quantiles, exp
from pymc_nnbm.kernels.special.univariate import (
    compute_exponential_quantile,
    compute_moments,
    is_gaussian,
)

INITIAL_POINT_COUNT, _BLOCK_SIZE = 32, 256
GRID_SIZE = 2**30
_E, _LOW, _HIGH, _U, _LOG_MASS, _ADJOINT = range(6)


@kernel
def _order_coordinates(
    lower: Array, upper: Array, visit_order: Array, order: Array
) -> tuple[int, int, bool]:
    """Write the exact coordinates to `order`, then the other bounded ones, each in `visit_order`.

    Returns the number of exact coordinates, the number written, and whether `order` changed.
    """
    m, exact_count, changed = 0, 0, False
    for is_interval in range(2):
        exact_count = m
        for i in visit_order:
            if (lower[i] != upper[i]) == is_interval and (lower[i] > -np.inf or upper[i] < np.inf):
                changed |= order[m] != i
                order[m], m = i, m + 1
    return exact_count, m, changed


@kernel
def _solve_minimax_tilt(
    G: Array, low: Array, high: Array, m: int, exact_count: int, S: Array, workspace: Array
) -> None:
    """Write the minimax tilt to workspace[0], for unit lower triangular `G` and bounds on Ge.

    With c(t) the mean of a standard normal truncated to [low - t, high - t], Newton's method solves
    t = (GG' - I) c(t). The tilt is then (G' - I) c.
    """
    tilt, t, c, variance = workspace[0], workspace[1], workspace[2], workspace[3]
    newton_residual, step, exact_offset, scale = (
        workspace[4],
        workspace[5],
        workspace[6],
        workspace[7],
    )
    for k in range(m):
        exact_offset[k] = tilt[k] = t[k] = 0.0
        for j in range(min(k, exact_count)):
            exact_offset[k] += G[k, j] * (low[j] - exact_offset[j])
    if m - exact_count < 2:
        return
    min_squared_norm, step_size = np.inf, 1.0
    for _ in range(200):
        for k in range(exact_count, m):
            _, c[k], variance[k] = compute_moments(
                1.0, 0.0, low[k] - exact_offset[k] - t[k], high[k] - exact_offset[k] - t[k]
            )
        _multiply_off_diagonal(G, c, m, exact_count, tilt, newton_residual)
        squared_norm = 0.0
        for k in range(exact_count, m):
            newton_residual[k] -= t[k]
            squared_norm += newton_residual[k] ** 2
        if not squared_norm < min_squared_norm:
            step_size /= 2
            if not (step_size > 1e-9 and min_squared_norm < np.inf):
                return
            for k in range(exact_count, m):
                t[k] -= step_size * step[k]
            continue
        min_squared_norm, step_size = squared_norm, 1.0
        for k in range(m - exact_count):
            scale[k] = math.sqrt(max(1 - variance[exact_count + k], 0.0))
            for j in range(k + 1):
                product = 0.0
                for i in range(exact_count, exact_count + j + 1):
                    product += G[exact_count + k, i] * G[exact_count + j, i]
                S[k, j] = scale[k] * scale[j] * product
            S[k, k] += variance[exact_count + k]
        if not factorize_cholesky(S, m - exact_count):
            return
        for k in range(m - exact_count):
            step[k] = scale[k] * newton_residual[exact_count + k]
        solve_lower(S, step[: m - exact_count])
        solve_lower_transposed(S, step[: m - exact_count])
        for k in range(m - exact_count):
            variance[exact_count + k] = -scale[k] * step[k]  # Reused for the change in c.
        _multiply_off_diagonal(G, variance, m, exact_count, scale, step)
        if squared_norm < 1e-3:
            for k in range(exact_count, m):
                tilt[k] += scale[k]
            return
        for k in range(exact_count, m):
            step[k] += newton_residual[k]
            t[k] += step[k]


@kernel
def _multiply_off_diagonal(
    G: Array, c: Array, m: int, exact_count: int, factor_product: Array, gram_product: Array
) -> None:
    """Set factor_product = (G' - I) c and gram_product = (GG' - I) c, except at exact entries."""
    for k in range(exact_count, m):
        factor_product[k] = 0.0
        for j in range(k + 1, m):
            factor_product[k] += G[j, k] * c[j]
        gram_product[k] = factor_product[k]
        for j in range(exact_count, k):
            gram_product[k] += G[k, j] * (factor_product[j] + c[j])


@kernel
def _run_forward_pass(
    G: Array, bounds: Array, tilt: Array, m: int, exact_count: int, tape: Array, log_weight: Array
) -> None:
    """Draw e minus `tilt` from the uniform points on `tape`, and write each point's `log_weight`.

    Records the intermediate values on `tape` for the backward pass.
    """
    size = log_weight.size
    for p in range(size):
        log_weight[p] = 0.0
    for k in range(m):
        e, low, high = tape[_E, k, :size], tape[_LOW, k, :size], tape[_HIGH, k, :size]
        u, log_mass, shift = tape[_U, k, :size], tape[_LOG_MASS, k, :size], tilt[k]
        lower, upper, center = bounds[0, k], bounds[1, k], shift
        for j in range(k):
            center += G[k, j] * tilt[j]
        for p in range(size):
            e[p] = center
        for j in range(k):
            coefficient, previous_e = G[k, j], tape[_E, j]
            for p in range(size):
                e[p] += coefficient * previous_e[p]
        fallback_count = 0
        for p in range(size):
            low[p], high[p] = lower - e[p], upper - e[p]
            fallback_count += not is_gaussian(1.0, 0.0, low[p], high[p])
        if k < exact_count:
            for p in range(size):
                e[p] = low[p]
                log_weight[p] -= low[p] ** 2 / 2 + LOG_SQRT_2PI
            continue
        compute_truncated_quantiles(low, high, u, e, log_mass, upper - lower < np.inf, k < m - 1)
        for p in range(size if fallback_count else 0):
            if not is_gaussian(1.0, 0.0, low[p], high[p]):
                e[p], log_mass[p] = compute_exponential_quantile(1.0, 0.0, low[p], high[p], u[p])
                if k == m - 1:
                    log_mass[p] = compute_moments(1.0, 0.0, low[p], high[p])[0]
                log_mass[p] -= LOG_SQRT_2PI
        for p in range(size):
            log_weight[p] += log_mass[p] - shift * (e[p] + shift / 2)


@kernel
def _run_backward_pass(
    G: Array,
    bounds: Array,
    tilt: Array,
    m: int,
    exact_count: int,
    tape: Array,
    weight: Array,
    gradients: Array,
) -> None:
    """Add the weights' gradient to `gradients`: in G[k, j] at [k, j], in the bounds at [k, -2:]."""
    size = weight.size
    for k in range(m):
        adjoint, shift = tape[_ADJOINT, k], tilt[k]
        for p in range(size):
            adjoint[p] = -shift * weight[p]
    for k in range(m - 1, -1, -1):
        e, u, log_mass = tape[_E, k], tape[_U, k], tape[_LOG_MASS, k]
        adjoint, total = tape[_ADJOINT, k], tape[_ADJOINT, -1]
        for p in range(size):
            total[p] = 0.0
        for side in range(1 if k < exact_count else 2):
            if abs(bounds[side, k]) == np.inf:
                continue
            bound, sign, partial_sum = tape[_LOW + side, k], 2.0 * side - 1, 0.0
            if k < exact_count:
                for p in range(size):
                    total[p] = adjoint[p] - weight[p] * e[p]
                    partial_sum += total[p]
            else:
                for p in range(size):
                    half_square = bound[p] * bound[p] / 2
                    derivative = sign * weight[p] * exp(-half_square - log_mass[p] - LOG_SQRT_2PI)
                    total[p] += derivative
                    partial_sum += derivative
                for p in range(size if k < m - 1 else 0):
                    ratio = exp((e[p] - bound[p]) * (e[p] + bound[p]) / 2)
                    derivative = adjoint[p] * (1 - side + sign * u[p]) * ratio
                    total[p] += derivative
                    partial_sum += derivative
            gradients[k, side - 2] += partial_sum
        for j in range(k):
            previous_e, previous_adjoint, coefficient, shift, partial_sum = (
                tape[_E, j],
                tape[_ADJOINT, j],
                G[k, j],
                tilt[j],
                0.0,
            )
            for p in range(size):
                partial_sum += total[p] * (previous_e[p] + shift)
                previous_adjoint[p] -= coefficient * total[p]
            gradients[k, j] -= partial_sum


@kernel
def _to_covariance_gradient(
    G: Array, bounds: Array, m: int, exact_count: int, gradients: Array, S: Array
) -> None:
    """Write the gradient in GG' to `S`, from the `gradients` in G and the bounds.

    The gradient in G[k, k] follows from the others, since G[k, k] divides row k and its bounds.
    """
    for k in range(m):
        diagonal_gradient = -1.0 if k < exact_count else 0.0
        for side in range(2):
            diagonal_gradient -= (
                gradients[k, side - 2] * bounds[side, k] if abs(bounds[side, k]) < np.inf else 0.0
            )
        for j in range(k):
            diagonal_gradient -= gradients[k, j] * G[k, j]
        gradients[k, k] = diagonal_gradient
    for k in range(m):
        for j in range(k + 1):
            product = 0.0
            for i in range(k, m):
                product += G[i, k] * gradients[i, j]
            S[k, j] = S[j, k] = product / 2
    for k in range(m - 1, 0, -1):
        for j in range(k):
            for i in range(m):
                S[j, i] -= G[k, j] * S[k, i]
    for i in range(m):
        for k in range(m - 1, 0, -1):
            for j in range(k):
                S[i, j] -= G[k, j] * S[i, k]


@kernel
def _estimate_relative_variance(second_moment: float, rate: float) -> float:
    """Return the weights' relative variance v, inflated if v > 1.

    In that case only about one point in v samples the maximum weight.
    """
    variance = max(second_moment - 1, 0.0)
    return variance ** (2 * rate) if variance > 1 else variance


@allocating
def estimate_box_probabilities(
    cov: Array,
    lower: Array,
    upper: Array,
    visit_order: Array,
    grid_points: Array,
    shifts: Array,
    min_points: int,
    target_error: float,
    with_gradient: bool,
) -> tuple[Array, Array, Array, Array]:
    """Return log P for each row of bounds, a rough error, and the gradients in the bounds and cov.

    `cov` is (rows, n, n) or (1, n, n), and the mean is zero. `grid_points` (n, max_points) are
    integers below `GRID_SIZE`, and `shifts` holds a digital shift for each row. A row uses at least
    `min_points`, and adds more with continuously increasing weight until it meets `target_error`.
    An invalid row gives -inf.
    """
    rows, n = lower.shape
    value, estimated_error = np.empty(rows), np.zeros(rows)
    bound_gradient, cov_gradient = (
        np.zeros((2, rows, n)),
        np.zeros((rows if with_gradient else 0, n, n)),
    )
    G, S, gradients = np.empty((n, n)), np.empty((n, n)), np.empty((n, n + 2))
    order, sd, bounds = np.zeros(n, np.int64), np.empty(n), np.empty((2, n))
    tape, workspace, weights = (
        np.empty((6, n + 1, _BLOCK_SIZE + 8)),
        np.empty((8, n)),
        np.empty(_BLOCK_SIZE),
    )
    tilt, factored_size = workspace[0], -1
    for row in range(rows):
        exact_count, m, changed = _order_coordinates(lower[row], upper[row], visit_order, order)
        if changed or m > factored_size or len(cov) > 1:
            for k in range(m):
                for j in range(k + 1):
                    G[k, j] = cov[row if len(cov) > 1 else 0, order[k], order[j]]
            factored_size = m if factorize_cholesky(G, m) else -1
            for k in range(m):
                sd[k] = G[k, k]
                for j in range(k + 1):
                    G[k, j] /= sd[k]
        valid = factored_size >= 0
        for i in range(n):
            valid &= lower[row, i] <= upper[row, i]
        value[row] = -np.inf
        if not valid:
            continue
        for k in range(m):
            bounds[0, k], bounds[1, k] = lower[row, order[k]] / sd[k], upper[row, order[k]] / sd[k]
            for j in range(n + 2):
                gradients[k, j] = 0.0
        _solve_minimax_tilt(G, bounds[0], bounds[1], m, exact_count, S, workspace)
        # The error of N such points falls about as N^-rate, faster in few dimensions.
        rate = 0.5 + 1 / max(m - exact_count, 2)
        point_count, required_count = 0, 1.0 if m - exact_count < 2 else float(INITIAL_POINT_COUNT)
        max_log_weight, total, sum_of_squares, weighted_count = -np.inf, 0.0, 0.0, 0.0
        while point_count < required_count:
            size = min(max(point_count, min(INITIAL_POINT_COUNT, int(required_count))), _BLOCK_SIZE)
            power_of_two = 2.0 ** math.floor(math.log2(point_count)) if point_count else 0.0
            fraction, weight = (
                min(required_count / power_of_two - 1, 1.0) if point_count else 1.0,
                weights[:size],
            )
            for k in range(exact_count, m):
                u, grid_coordinates, shift = (
                    tape[_U, k],
                    grid_points[k - exact_count, point_count:],
                    shifts[row, k - exact_count],
                )
                for p in range(size):
                    u[p] = (np.int32(grid_coordinates[p] ^ shift) + 0.5) / GRID_SIZE
            _run_forward_pass(G, bounds, tilt, m, exact_count, tape, weight)
            new_max = max_log_weight
            for p in range(size):
                new_max = weight[p] if weight[p] > new_max else new_max
            rescaling, max_log_weight = exp(max_log_weight - new_max), new_max
            total, sum_of_squares = total * rescaling, sum_of_squares * rescaling * rescaling
            for p in range(size):
                weight[p] = fraction * exp(weight[p] - max_log_weight)
                total += weight[p]
                sum_of_squares += weight[p] * weight[p] / fraction
            if with_gradient:
                for k in range(m if point_count and rescaling < 1 else 0):
                    for j in range(n + 2):
                        gradients[k, j] *= rescaling
                _run_backward_pass(G, bounds, tilt, m, exact_count, tape, weight, gradients)
            point_count, weighted_count = point_count + size, weighted_count + fraction * size
            if point_count == max(min_points, INITIAL_POINT_COUNT):
                variance_ratio = (
                    _estimate_relative_variance(sum_of_squares * weighted_count / total**2, rate)
                    / target_error**2
                )
                required_count = min(
                    max(variance_ratio ** (0.5 / rate), point_count), grid_points.shape[1]
                )
            elif point_count == INITIAL_POINT_COUNT:
                required_count = min_points
        estimate = max_log_weight + math.log(total / weighted_count)
        if not math.isfinite(estimate):
            continue
        for k in range(exact_count):
            estimate -= math.log(sd[k])
        value[row] = estimate
        estimated_error[row] = (
            math.sqrt(_estimate_relative_variance(sum_of_squares * weighted_count / total**2, rate))
            / weighted_count**rate
        )
        if with_gradient:
            for k in range(m):
                for j in range(n + 2):
                    gradients[k, j] /= total
            _to_covariance_gradient(G, bounds, m, exact_count, gradients, S)
            for k in range(m):
                for side in range(2):
                    bound_gradient[side, row, order[k]] = gradients[k, side - 2] / sd[k]
                for j in range(m):
                    cov_gradient[row, order[k], order[j]] = S[k, j] / (sd[k] * sd[j])
    return value, estimated_error, bound_gradient, cov_gradient
