"""Normal probabilities at any n that reduce to integrals in one dimension."""

import numpy as np
from scipy.special import log_ndtr, logsumexp


def compute_log_interval(low, high):
    low, high = np.minimum(low, -high), np.minimum(high, -low)
    return log_ndtr(high) + np.log1p(-np.exp(log_ndtr(low) - log_ndtr(high)))


def compute_one_factor_reference(loadings, lower, upper):
    """Return the correlation of x = loadings z + noise, and log P of boxes (..., n) under it."""
    z, noise_sd = np.linspace(-40, 40, 3201), np.sqrt(1 - loadings**2)
    center = z[:, None] * loadings
    low, high = (np.atleast_1d(bound)[..., None, :] for bound in (lower, upper))
    terms = (
        compute_log_interval((low - center) / noise_sd, (high - center) / noise_sd).sum(-1)
        - z**2 / 2
    )
    log_p = logsumexp(terms, axis=-1) + np.log((z[1] - z[0]) / np.sqrt(2 * np.pi))
    return np.outer(loadings, loadings) + np.diag(noise_sd**2), log_p


def compute_markov_reference(n, rho, lower, upper):
    """Return the correlation rho^distance, and log P of a finite box, by a transfer matrix."""
    nodes, weights = np.polynomial.legendre.leggauss(200)
    x, weights = lower + (upper - lower) * (nodes + 1) / 2, weights * (upper - lower) / 2
    variance = 1 - rho**2
    step = np.exp(-((x - rho * x[:, None]) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
    state, log_p = weights * np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi), 0.0
    for _ in range(n):
        log_p += np.log(state.sum())
        state = state / state.sum() @ step * weights
    return rho ** np.abs(np.arange(n)[:, None] - np.arange(n)), log_p


def build_smooth_covariance(n=50, jitter=1e-6, width=0.18):
    t = np.linspace(0, 1, n)
    return np.exp(-((t[:, None] - t) ** 2) / width) + jitter * np.eye(n)


def to_natural_parameters(mu, cov):
    """Return A, b and the log Z of the untruncated normal."""
    A = np.linalg.inv(cov)
    A, mu = (A + A.T) / 2, mu + np.zeros(len(A))
    b = mu @ A
    return A, b, (np.vecdot(b, mu) + len(A) * np.log(2 * np.pi) - np.linalg.slogdet(A)[1]) / 2


def assert_calibrated(scores):
    """Check that `scores`, errors divided by their standard errors, are about standard normal."""
    assert np.mean(np.abs(scores) < 2) >= 0.88
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.3
