"""Laplace approximations: quadratic targets that match a density's gradient and curvature."""

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.support import Support
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array


def estimate_curvatures(
    evaluator: LogDensityEvaluator, x: Array, step: Array
) -> tuple[Array, Array]:
    """Return the gradient and the negative Hessian at `x` (count, rows, width).

    The Hessian is a finite difference of gradients. With a `step` of about one standard deviation,
    it also captures discontinuities of the gradient as curvature.
    """
    width, support = x.shape[-1], evaluator.density.get_group_support(x.shape[-1])
    backward_step, forward_step = (
        np.minimum(step, 0.9 * gap) for gap in (x - support.lower, support.upper - x)
    )
    endpoints, center_gradient = (
        np.array([x - backward_step, x + forward_step]),
        evaluator(x, True)[1],
    )
    out, chunk_size = np.empty((*x.shape, width)), max(200_000 // x.size, 1)
    for start in range(0, width, chunk_size):
        axes = np.arange(start, min(start + chunk_size, width))
        points = np.where((axes[:, None] == np.arange(width))[:, None, None, None], endpoints, x)
        value, gradient = evaluator(points.reshape(-1, *x.shape[1:]), True)
        # If the density is zero at one endpoint, use a one-sided difference from the center.
        is_valid = np.isfinite(value).reshape(*points.shape[:-1], 1)
        span = (np.abs(points - x) * is_valid).sum((1, -1))[..., None] + 1e-300
        gradient_change = np.diff(
            np.where(is_valid, gradient.reshape(points.shape), center_gradient), axis=1
        )[:, 0]
        out[..., axes] = np.moveaxis(-gradient_change / span, 0, -1)
    return center_gradient, (out + out.mT) / 2


def build_local_targets(
    x: Array, gradient: Array, curvature: Array, step: Array, support: Support
) -> Target:
    """Return a log-concave target for each point and row of `x`, with that `gradient` at `x`.

    Its precision is `curvature`, made positive definite in units of `step`.
    """
    units = step[..., None] * step[..., None, :]
    scaled = curvature * units
    if not is_definite(scaled, 1e-9):
        values, vectors = np.linalg.eigh(scaled)
        floor = np.maximum(np.maximum(-values, 0.1), 1e-9 * values[..., -1:])
        values = np.where(values > 1e-9 * values[..., -1:], values, floor)
        scaled = (vectors * values[..., None, :]) @ vectors.mT
    precision = scaled / units
    lower, upper = (np.broadcast_to(v, x.shape) for v in (support.lower, support.upper))
    return Target.from_arrays(precision, gradient + np.matvec(precision, x), lower, upper)
