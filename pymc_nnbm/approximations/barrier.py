"""The maximum of a log-concave density times the slacks of its bounds and inequalities.

This is the point of the central path with barrier weight 1, found by a primal-dual interior point
method. Its distance from the boundary is about that of the mass, however far in a tail the support
lies.
"""

import numpy as np
from scipy.linalg import lapack

from pymc_nnbm.density.linalg import cholesky
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array

_MAX_ITERATIONS = 100


def find_barrier_optimum(target: Target) -> tuple[Array, Array]:
    """Return the maximizer (rows, n), and the barrier's curvature at it in each linear form."""
    sign, length, support = np.array([1.0, -1.0])[:, None, None], target.length, target.support
    limits = np.array(np.broadcast_arrays(*support.limits))
    x = support.project_to_interior(target.corner, length)
    # Large initial slacks and multipliers allow long first steps.
    gradient_scale = np.abs((target.b - target.multiply_vectors(x)) * length).max(
        1, keepdims=True, initial=1
    )
    x = support.project_to_interior(x, gradient_scale * length)
    slack = sign * (support.compute_forms(x) - limits)
    multiplier, finite = gradient_scale**2 / slack, np.isfinite(slack)
    for _ in range(_MAX_ITERATIONS):
        products = multiplier * np.where(finite, slack, 0)
        weight = np.maximum(0.1 * products.sum((0, 2)) / np.maximum(finite.sum((0, 2)), 1), 1)
        barrier_gradient, curvature = weight[:, None] / slack, multiplier / slack
        gradient = (
            target.b
            - target.multiply_vectors(x)
            + support.compute_form_gradient((sign * barrier_gradient).sum(0))
        )
        factors = cholesky(support.add_form_curvature(target.A, curvature.sum(0)))
        step = np.array([lapack.dpotrs(L.T, v)[0] for L, v in zip(factors, gradient, strict=True)])
        slack_step = sign * support.compute_forms(step)
        multiplier_step = barrier_gradient - multiplier - curvature * slack_step
        relative_decrease = np.maximum(
            -slack_step / slack, -multiplier_step / np.where(finite, multiplier, 1)
        )
        step_size = 0.95 / relative_decrease.max((0, 2), initial=0.95)[:, None]
        x, slack, multiplier = (
            x + step_size * step,
            slack + step_size * slack_step,
            multiplier + step_size * multiplier_step,
        )
        if (step_size == 1).all() and np.abs(products[finite] - 1).max(initial=0) < 0.1:
            break
    return x, (multiplier / slack).sum(0)
