"""Importance weights, given as their logarithms: normalization, means and resampling."""

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, Rng


def compute_log_mean(log_weight: Array) -> Array:
    """Return the log of the mean weight along the first axis. It is -inf if all weights are 0."""
    return np.logaddexp.reduce(log_weight) - np.log(len(log_weight))


def compute_relative_weights(log_weight: Array) -> tuple[Array, float]:
    """Return the weights (count,) divided by their mean, and the log of that mean."""
    max_log_value = log_weight.max()
    weight = np.exp(log_weight - max_log_value)
    mean = weight.mean()
    return weight / mean, float(max_log_value + np.log(mean))


def draw_copy_counts(weight: Array, total_count: int, rng: Rng) -> Array:
    """Return how often each of the `weight`s is kept in a systematic resample of `total_count`."""
    cumulative = np.cumsum(weight)
    ends = np.floor(total_count * (cumulative / cumulative[-1]) + rng.random())
    return np.diff(ends, prepend=0).astype(int)
