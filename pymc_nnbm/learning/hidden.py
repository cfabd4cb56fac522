"""Hidden units, which lie in [0, 1] and have no mutual couplings, so they integrate out exactly.

The upper bound makes a unit's mean saturate, which lets it separate clusters. It also keeps Z
finite whenever the Z of the visible block alone is finite.
"""

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments


def compute_hidden_field(model: Target, visible: Array) -> Array:
    """Return the hidden units' linear coefficients (rows, hidden) given `visible` (rows, n)."""
    n = visible.shape[1]
    return model.b[:, n:] - visible @ model.A[0, :n, n:]


def compute_hidden_moments(field: Array) -> Array:
    """Return the log normalizer, mean and variance of exp(`field` h) on [0, 1], on a new axis 0."""
    return compute_elementwise_moments(0.0, field, 0.0, 1.0)


def compute_hidden_means(model: Target, visible: Array) -> Array:
    """Return the hidden units' conditional means (rows, hidden) given `visible` (rows, n)."""
    return compute_hidden_moments(compute_hidden_field(model, visible))[1]


def compute_visible_energy(model: Target, visible: Array) -> Array:
    """Return the negative log unnormalized marginal density (rows,) of `visible` (rows, n)."""
    n = visible.shape[1]
    quadratic = np.vecdot(visible @ model.A[0, :n, :n] / 2 - model.b[:, :n], visible)
    return quadratic - compute_hidden_moments(compute_hidden_field(model, visible))[0].sum(1)
