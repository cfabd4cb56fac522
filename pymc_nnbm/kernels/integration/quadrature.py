"""Adaptive quadrature of Z and its moments in two and three dimensions, for any sign of A.

The integral over the last coordinate has a closed form. Each other coordinate is split into panels
at every possible local maximum. The rule includes a panel's endpoints, so it detects a maximum at
an endpoint however narrow it is. Moments are matrices E[(1, x)(1, x)'], padded to 4 x 4 with x at
the last indices.
"""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, allocating, kernel, to_runtime_int
from pymc_nnbm.kernels.special.univariate import compute_moments

_STACK_SIZE, _MAX_PANELS = 1200, 3000
_MAX_LOG_VALUE, _LOG_SCALE, _PANEL_COUNT = range(3)


def _build_clenshaw_curtis_rule(node_count: int) -> tuple[Array, Array]:
    """Return the nodes and weights of the Clenshaw-Curtis rule on [0, 1]."""
    nodes = -np.cos(np.linspace(0, np.pi, node_count))
    integrals = [2 / (1 - k * k) if k % 2 == 0 else 0 for k in range(node_count)]
    weights = np.linalg.solve(
        np.polynomial.chebyshev.chebvander(nodes, node_count - 1).T, integrals
    )
    return (nodes + 1) / 2, weights / 2


_NODES, _FINE_WEIGHTS = _build_clenshaw_curtis_rule(17)
_COARSE_WEIGHTS = _build_clenshaw_curtis_rule(9)[1]


@kernel
def _maximize_on_face(A: Array, b: Array, lower: Array, upper: Array, k: int, face: int) -> float:
    """Return the maximizing x[k] on one `face` of the box, or NaN if there is none.

    The base-3 digits of `face` put each later coordinate at its lower bound (0), at its upper bound
    (1), or leave it free (2).
    """
    # x[1] = u0 + u1 x[0] and x[2] = w0 + w1 x[0] + w2 x[1] along the face.
    side, last = face // 3, face % 3
    w0, w1, w2 = (lower[2] if last == 0 else upper[2]), 0.0, 0.0
    if last == 2:
        if not A[2, 2] > 0:
            return np.nan
        w0, w1, w2 = b[2] / A[2, 2], -A[0, 2] / A[2, 2] if k == 0 else 0.0, -A[1, 2] / A[2, 2]
    a11, b1 = A[1, 1] + A[1, 2] * w2, b[1] - A[1, 2] * w0
    if k == 1:
        x0, x1 = 0.0, min(max(b1 / a11, lower[1]), upper[1])
        curvature, maximizer = a11, x1
    else:
        a01 = A[0, 1] + A[0, 2] * w2
        u0, u1 = (lower[1] if side == 0 else upper[1]), 0.0
        if side == 2:
            if not a11 > 0:
                return np.nan
            u0, u1 = b1 / a11, -a01 / a11
        curvature = A[0, 0] + A[0, 2] * w1 + a01 * u1
        x0 = min(max((b[0] - A[0, 2] * w0 - a01 * u0) / curvature, lower[0]), upper[0])
        x1, maximizer = u0 + u1 * x0, x0
    x2 = w0 + w1 * x0 + w2 * x1
    inside = lower[1] <= x1 <= upper[1] and lower[2] <= x2 <= upper[2]
    return maximizer if curvature > 0 and inside and math.isfinite(x0 + x1 + x2) else np.nan


@kernel
def _initialize_panels(
    A: Array, b: Array, lower: Array, upper: Array, k: int, stack: Array, state: Array, total: Array
) -> int:
    """Reset `state` and `total`, push the first panels of coordinate `k`, and return their count.

    Each panel on `stack` is (start, signed width, is_tail).
    """
    state[_MAX_LOG_VALUE], state[_LOG_SCALE], state[_PANEL_COUNT] = -np.inf, -np.inf, 0
    for i in range(4):
        for j in range(4):
            total[i, j] = 0.0
    breakpoints, count = stack[-1 - 12 : -1, 0], 0
    for face in range(-2, 9 if k == 0 else 3):
        candidate = _maximize_on_face(A, b, lower, upper, k, face) if face >= 0 else lower[k]
        candidate = upper[k] if face == -1 else candidate
        for i in range(count):
            candidate = np.nan if breakpoints[i] == candidate else candidate
        if math.isfinite(candidate):
            index = count
            while index > 0 and breakpoints[index - 1] > candidate:
                breakpoints[index] = breakpoints[index - 1]
                index -= 1
            breakpoints[index], count = candidate, count + 1
    if count == 0:
        breakpoints[0], count = 0.0, 1
    tail_width = 4 / math.sqrt(A[k, k]) if A[k, k] > 0 else 4 / abs(b[k]) if b[k] else 1.0
    top = 0
    if lower[k] == -np.inf:
        top = _push_panel(stack, top, breakpoints[0], -tail_width, 1.0)
    if upper[k] == np.inf:
        top = _push_panel(stack, top, breakpoints[count - 1], tail_width, 1.0)
    for i in range(count - 1):
        top = _push_panel(stack, top, breakpoints[i], breakpoints[i + 1] - breakpoints[i], 0.0)
    return top


@kernel
def _push_panel(stack: Array, top: int, start: float, width: float, is_tail: float) -> int:
    stack[top, 0], stack[top, 1], stack[top, 2] = start, width, is_tail
    return top + 1


@kernel
def _accumulate_or_split(
    stack: Array, top: int, log_f: Array, inner_moments: Array, k: int, state: Array, total: Array
) -> int:
    """Add the evaluated panel `stack[top]` to `total`, or split it. Return the new stack size.

    `log_f` (17,) and `inner_moments` (17, 4, 4) hold the log integrand and moments at its nodes.
    """
    start, width, is_tail = stack[top, 0], stack[top, 1], stack[top, 2]
    max_log_f = -np.inf
    for j in range(17):
        max_log_f = log_f[j] if not log_f[j] <= max_log_f else max_log_f
    state[_PANEL_COUNT] += 1
    if not max_log_f < np.inf or state[_PANEL_COUNT] > _MAX_PANELS or top > _STACK_SIZE - 20:
        state[_LOG_SCALE] = np.nan
        return 0
    state[_MAX_LOG_VALUE] = max(state[_MAX_LOG_VALUE], max_log_f)
    if max_log_f < state[_MAX_LOG_VALUE] - 36:
        return top
    if is_tail and log_f[16] > state[_MAX_LOG_VALUE] - 24:
        top = _push_panel(stack, top, start + width, 1.5 * width, 1.0)
    fine = coarse = 0.0
    for j in range(17):
        log_f[j] = math.exp(log_f[j] - max_log_f)
        fine += _FINE_WEIGHTS[j] * log_f[j]
        coarse += 0.0 if j % 2 else _COARSE_WEIGHTS[j // 2] * log_f[j]
    scale = max_log_f + math.log(abs(width))
    accumulated_mass = total[0, 0] * math.exp(min(state[_LOG_SCALE] - scale, 700.0))
    if abs(fine - coarse) > (3e-5 + 1e-14 * abs(max_log_f)) * (fine + accumulated_mass):
        # Process the half with more mass first, so that it loosens the other half's tolerance.
        first, second = (
            (start + width / 2, start) if log_f[0] > log_f[16] else (start, start + width / 2)
        )
        return _push_panel(
            stack, _push_panel(stack, top, first, width / 2, 0.0), second, width / 2, 0.0
        )
    old_factor, new_factor = (
        math.exp(min(state[_LOG_SCALE] - scale, 0.0)),
        math.exp(min(scale - state[_LOG_SCALE], 0.0)),
    )
    state[_LOG_SCALE] = max(state[_LOG_SCALE], scale)
    for j in range(17):
        x = start + width * _NODES[j]
        for i in range(4):
            inner_moments[j, k + 1, i] = inner_moments[j, i, k + 1] = x * inner_moments[j, 0, i]
        inner_moments[j, k + 1, k + 1] = x * x
    for i in range(4):
        for m in range(4):
            panel_sum = 0.0
            for j in range(17):
                panel_sum += _FINE_WEIGHTS[j] * log_f[j] * inner_moments[j, i, m]
            total[i, m] = old_factor * total[i, m] + new_factor * panel_sum
    return top


@kernel
def _normalize_moments(state: Array, total: Array) -> float:
    """Divide the moments in `total` by their mass, and return log Z."""
    mass = total[0, 0]
    for i in range(4):
        for j in range(4):
            total[i, j] /= mass
    return state[_LOG_SCALE] + math.log(mass)


@allocating
def integrate_2d(A: Array, b: Array, lower: Array, upper: Array, total: Array) -> float:
    """Return log Z over coordinates 1 and 2 of arrays padded to three, or NaN if unresolved.

    Writes the moments to `total` (4, 4).
    """
    stack, state = np.empty((_STACK_SIZE, 3)), np.empty(3)
    log_f, inner_moments = np.empty(17), np.zeros((17, 4, 4))
    top = _initialize_panels(A, b, lower, upper, to_runtime_int(1), stack, state, total)
    while top:
        top -= 1
        for j in range(17):
            x = stack[top, 0] + stack[top, 1] * _NODES[j]
            log_z, mean, variance = compute_moments(A[2, 2], b[2] - A[1, 2] * x, lower[2], upper[2])
            log_f[j] = log_z + x * (b[1] - A[1, 1] * x / 2)
            inner_moments[j, 0, 0], inner_moments[j, 3, 3] = 1.0, variance + mean * mean
            inner_moments[j, 0, 3] = inner_moments[j, 3, 0] = mean
        top = _accumulate_or_split(
            stack, top, log_f, inner_moments, to_runtime_int(1), state, total
        )
    return _normalize_moments(state, total)


@allocating
def integrate_3d(A: Array, b: Array, lower: Array, upper: Array, total: Array) -> float:
    """Return log Z over three coordinates, or NaN if unresolved. Write the moments to `total`."""
    stack, state, field = np.empty((_STACK_SIZE, 3)), np.empty(3), np.empty(3)
    log_f, inner_moments = np.empty(17), np.zeros((17, 4, 4))
    top = _initialize_panels(A, b, lower, upper, to_runtime_int(0), stack, state, total)
    while top:
        top -= 1
        for j in range(17):
            x = stack[top, 0] + stack[top, 1] * _NODES[j]
            for i in range(3):
                field[i] = b[i] - A[0, i] * x
            log_f[j] = integrate_2d(A, field, lower, upper, inner_moments[j]) + x * (
                b[0] - A[0, 0] * x / 2
            )
        top = _accumulate_or_split(
            stack, top, log_f, inner_moments, to_runtime_int(0), state, total
        )
    return _normalize_moments(state, total)
