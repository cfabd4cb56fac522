"""Exact Hamiltonian trajectories of a Gaussian inside a box (Pakman and Paninski 2014).

Under N(0, C), a point y with velocity v follows the ellipse y cos t + v sin t. The time at which it
hits a bound has a closed form, and at that time it reflects in the metric C.
"""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.compat import count_trailing_zeros
from pymc_nnbm.kernels.runtime.jit import Array, Rng, inlined, internal, kernel, to_runtime_int


@inlined
def get_max_reflections(n: int) -> int:
    """Return the reflection count at which a trajectory is rejected, to guarantee termination."""
    return 1000 + 50 * n


@inlined
def estimate_reflection_cost(n: int) -> float:
    """Return the cost of one reflection in `n` dimensions, in nominal nanoseconds."""
    return 80 + 1.1 * n


@internal
def slice_box(
    x: Array, mean: Array, tau: Array, nu: Array, lower: Array, upper: Array, box: Array, rng: Rng
) -> None:
    """Narrow the bounds by slicing each coordinate's factor exp(tau x^2 / 2 - nu x).

    Writes the interval that contains `x` to box[0] and box[1], relative to `mean`.
    """
    for i in range(x.size):
        low, high = lower[i], upper[i]
        if tau[i] > 0:
            slack = rng.standard_exponential()
            gradient = tau[i] * x[i] - nu[i]
            discriminant = gradient * gradient - 2 * tau[i] * slack
            if discriminant > 0:
                distance = 2 * slack / (abs(gradient) + math.sqrt(discriminant))
                if gradient > 0:
                    low = max(low, x[i] - distance)
                else:
                    high = min(high, x[i] + distance)
        box[0, i], box[1, i] = low - mean[i], high - mean[i]


@inlined
def _compute_hit_cotangent(y: float, v: float, bound: float) -> float:
    """Return cot(t / 2) for the first t at which y cos t + v sin t falls to `bound`, or else 0."""
    distance = max(y - bound, 0.0)
    discriminant = v * v + distance * (y + bound)
    root_sum = math.sqrt(abs(discriminant)) + abs(v)
    cotangent = (root_sum if v < 0 else y + bound) / (distance if v < 0 else root_sum)
    return cotangent if (discriminant > 0) & (cotangent > 0) else 0.0


@inlined
def _is_bound_hit(y: float, v: float, bound: float, u: float) -> bool:
    """Return whether `bound` is hit while tan(t / 2) <= u, without a square root or division."""
    distance, y_plus_bound = y - bound, y + bound
    has_interior_crossing = (v < 0) & (v > u * y_plus_bound) & (v * v + distance * y_plus_bound > 0)
    return has_interior_crossing | (distance + u * (2 * v - u * y_plus_bound) < 0)


@inlined
def _find_first_hit(
    y: Array, v: Array, low: Array, high: Array, has_upper_bound: bool, horizon: float
) -> tuple[float, int]:
    """Return tan(t / 2) at the first hit and its coordinate, or (`horizon`, -1) if none is sooner.

    A vectorized pass builds a bit mask of the few candidates, and only those are solved for.
    """
    max_cotangent, hit_index = 1 / horizon, -1
    for start in range(0, y.size, 64):
        candidate_mask, first, size = (
            np.uint64(0),
            np.uint64(start),
            np.uint64(min(64, y.size - start)),
        )
        for k in range(size):
            i = first + k
            candidate_mask |= np.uint64(_is_bound_hit(y[i], v[i], low[i], horizon)) << k
        if has_upper_bound:
            for k in range(size):
                i = first + k
                candidate_mask |= np.uint64(_is_bound_hit(-y[i], -v[i], -high[i], horizon)) << k
        while candidate_mask:
            i = first + count_trailing_zeros(candidate_mask)
            candidate_mask &= candidate_mask - np.uint64(1)
            cotangent = _compute_hit_cotangent(y[i], v[i], low[i])
            if has_upper_bound:
                cotangent = max(cotangent, _compute_hit_cotangent(-y[i], -v[i], -high[i]))
            hit_index = to_runtime_int(i) if cotangent > max_cotangent else hit_index
            max_cotangent = max(max_cotangent, cotangent)
        horizon = 1 / max_cotangent
    return horizon, hit_index


@kernel
def integrate_trajectory(
    covariance: Array, box: Array, y: Array, v: Array, integration_time: float
) -> int:
    """Advance (y, v) in place by `integration_time` < pi, reflecting at the bounds in `box` (2, n).

    Returns the number of reflections. A result of `get_max_reflections(n)` means that the
    trajectory is incomplete and must be rejected.
    """
    n, low, high = y.size, box[0], box[1]
    has_upper_bound = False
    for i in range(n):
        has_upper_bound |= high[i] < np.inf
    remaining = horizon = math.tan(integration_time / 2)
    reflection_count = 0
    while reflection_count < get_max_reflections(n):
        u, hit_index = _find_first_hit(y, v, low, high, has_upper_bound, min(horizon, remaining))
        if hit_index < 0 and horizon < remaining:
            horizon = 4 * horizon + 1e-9
            continue
        u = remaining if hit_index < 0 else u
        cos, sin = (1 - u * u) / (1 + u * u), 2 * u / (1 + u * u)
        impulse = (
            0.0
            if hit_index < 0
            else 2 * (v[hit_index] * cos - y[hit_index] * sin) / covariance[hit_index, hit_index]
        )
        normal = covariance[hit_index]
        for i in range(n):
            y[i], v[i] = y[i] * cos + v[i] * sin, v[i] * cos - y[i] * sin - impulse * normal[i]
        if hit_index < 0:
            break
        # Keep the horizon at a small multiple of the recent intervals between reflections.
        horizon = 0.7 * horizon + 0.6 * u if reflection_count else 3 * u
        remaining, reflection_count = (
            max(remaining - u, 0.0) / (1 + remaining * u),
            reflection_count + 1,
        )
    return reflection_count
