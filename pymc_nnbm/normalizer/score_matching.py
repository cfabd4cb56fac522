"""Generalized score matching in a box (Yu, Drton and Shojaie 2019), which needs no log Z."""

from collections.abc import Callable

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array


def match_scores(
    compute_statistics: Callable[[Array], Array], data: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Return the natural parameters (size,) that fit `data` (rows, n), and the loss's Hessian.

    `compute_statistics` maps rows to their sufficient statistics (size, rows), which are quadratic.
    """
    center, spread = compute_statistics(data), data.std(0) + 1e-300
    hessian, linear = np.zeros((len(center),) * 2), np.zeros(len(center))
    below, above = (data - lower) / spread, (upper - data) / spread
    weights = np.clip(np.minimum(below, above), 0, 1)
    weight_gradients = np.where(below < above, 1, -1) * (weights < 1)
    for step, weight, gradient in zip(np.diag(spread), weights.T, weight_gradients.T, strict=True):
        forward, backward = compute_statistics(data + step), compute_statistics(data - step)
        first, second = (forward - backward) / 2, forward + backward - 2 * center
        hessian += (first * weight) @ first.T / len(data)
        linear -= (second @ weight + first @ gradient) / len(data)
    scale = 1 / np.sqrt(hessian.diagonal() + 1e-300)
    return scale * np.linalg.lstsq(hessian * np.outer(scale, scale), linear * scale)[0], hessian
