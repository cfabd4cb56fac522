"""Unimodal initial models, and the initial weights of hidden units."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.vq import kmeans

from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments
from pymc_nnbm.learning.clamped import ClampedData
from pymc_nnbm.learning.hidden import compute_hidden_field, compute_hidden_moments
from pymc_nnbm.learning.table import Table
from pymc_nnbm.normalizer.estimate import estimate_log_z

# Initial models whose log likelihoods differ by less than this are equally good.
_LOG_Z_TOLERANCE = 0.1
# Fractions of the truncation's effect to remove from the Gaussian fit. The first that leaves A
# positive definite with a margin is used.
_TRUNCATION_CORRECTIONS = 1, 0.8, 0.5, 0.2, 0
_CLUSTERING_ROWS = 5000
# The initial standard deviation of a cluster unit's field, and the limit on its norm over units.
# The noise separates duplicate centers, and keeps the weights out of low-variance directions.
_FIELD_SD, _MAX_TOTAL_SD, _CLUSTER_NOISE = 2.5, 6.0, 0.05
# A bound gets a hidden unit if the fraction of its column on it is in this range. Above the range,
# the ridge penalty dominates.
_BOUND_FRACTION_RANGE = 0.2, 0.8
# That unit's initial weight, and its field at the bound. The field is 0 at a distance of 0.25 sd.
_BOUND_WEIGHT, _BOUND_FIELD = 8.0, 2.0


def _fit_marginals(table: Table, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return each column's maximum likelihood (a, h) for exp(-a z^2 / 2 + h z) within its bounds.

    Nested bisection matches `mean` and `variance` (n,), with h on an asinh scale.
    """
    is_bounded = np.isfinite(table.upper - table.lower)
    low, high = np.where(is_bounded, -4.0, 3 * np.diag(table.margin)), np.full(len(mean), 4.0)
    for _ in range(14):
        a, left, right = (low + high) / 2, np.full(len(mean), -20.0), np.full(len(mean), 20.0)
        for _ in range(26):
            middle = (left + right) / 2
            _, model_mean, model_variance = compute_elementwise_moments(
                a, np.sinh(middle), table.lower, table.upper
            )
            left, right = (
                np.where(model_mean < mean, middle, left),
                np.where(model_mean < mean, right, middle),
            )
        is_too_wide = model_variance > variance + 2 * table.ridge * a
        low, high = np.where(is_too_wide, a, low), np.where(is_too_wide, high, a)
    return a, np.sinh(middle)


def _generate_candidates(data: ClampedData) -> Iterator[tuple[Array, Array]]:
    """Yield (A, b) for independent columns, then for a Gaussian fit corrected for truncation."""
    table, mean, covariance = data.table, data.mean, data.covariance
    variance = np.diag(covariance)
    a, h = _fit_marginals(table, mean, variance)
    yield np.diag(a), h
    precision, tau = np.linalg.inv(covariance), np.maximum(1 / variance - a, 0)
    for fraction in _TRUNCATION_CORRECTIONS:
        A = (precision + precision.T) / 2 - fraction * np.diag(tau)
        if is_definite(A - 1.5 * table.margin):
            yield A, precision @ mean + fraction * (h - mean / variance)
            break


def _fit_mean_field(data: ClampedData) -> tuple[Array, Array]:
    """Return a diagonal A and a b whose mean field (Eq. 12, gamma = 1) has the means of `data`."""
    table, mean, covariance = data.table, data.mean, data.covariance
    a = 1 / np.diag(covariance)
    distance = np.where(np.isfinite(table.lower), mean - table.lower, 0)
    inverse_distance = np.divide(1, distance, out=np.zeros(len(a)), where=distance > 0)
    return np.diag(a), a * (mean + distance / 2) - inverse_distance


def select_initial_model(
    data: ClampedData, init: str, warm_start: Target | None, rng: Rng
) -> tuple[Target, float]:
    """Return the most likely of `warm_start` and the candidates for `init`, and its log Z.

    Hidden units that the selected model lacks are added to it.
    """
    table, n, hidden_count = data.table, data.table.n, data.table.hidden_count
    candidates = [_fit_mean_field(data)] if init == "mean_field" else _generate_candidates(data)
    models = [Target.from_arrays(A, b, table.lower, table.upper) for A, b in candidates]
    scored = []
    for model in models if warm_start is None else [*models, warm_start]:
        log_z, A = estimate_log_z(model, _LOG_Z_TOLERANCE, rng).value, model.A[0, :n, :n]
        loss = np.sum(A * (data.covariance + np.outer(data.mean, data.mean) + table.ridge * A)) / 2
        loss -= model.b[0, :n] @ data.mean
        loss -= data.weight @ compute_hidden_moments(compute_hidden_field(model, data.z))[0].sum(1)
        scored.append((loss + log_z, model, log_z))
    _, model, log_z = min(scored, key=lambda option: option[0])
    if model.n < n + hidden_count:
        model = _add_hidden_units(model, data, rng)
        log_z = estimate_log_z(model, _LOG_Z_TOLERANCE, rng).value
    return model, log_z


def _initialize_bound_units(table: Table, existing_count: int) -> tuple[Array, Array]:
    """Return weights (n, k) and biases (k,) of units that activate at the most frequent bounds.

    The first `existing_count` bounds are skipped, since the model already has that many units.
    """
    min_fraction, max_fraction = _BOUND_FRACTION_RANGE
    fraction = (table.bound_fraction * (table.bound_fraction < max_fraction)).ravel()
    ranked = np.argsort(-fraction, kind="stable")[existing_count : table.hidden_count]
    side, column = np.divmod(ranked[fraction[ranked] > min_fraction], table.n)
    weight = np.where(side, _BOUND_WEIGHT, -_BOUND_WEIGHT)
    bound = np.where(side, table.upper[column], table.lower[column])
    return np.eye(table.n)[:, column] * weight, _BOUND_FIELD - weight * bound


def _initialize_cluster_units(z: Array, count: int, rng: Rng) -> tuple[Array, Array]:
    """Return weights (n, count) and biases of units that each activate at a cluster of rows `z`."""
    n, covariance = z.shape[1], z.T @ z / len(z)
    centers = np.resize(kmeans(z, count + (count < 3), iter=3, rng=rng)[0], (count, n))
    centers += _CLUSTER_NOISE * rng.standard_normal((count, n))
    weights = np.linalg.solve(covariance + _CLUSTER_NOISE * np.eye(n), centers.T)
    field_sd = min(_FIELD_SD, _MAX_TOTAL_SD / np.sqrt(max(count, 1)))
    return weights * field_sd / (z @ weights).std(0), -np.ones(count)


def _add_hidden_units(model: Target, data: ClampedData, rng: Rng) -> Target:
    """Return `model` with the units that it lacks: at bounds, which gain most, then at clusters.

    The weights start nonzero because the likelihood is flat at zero. The visible block cancels the
    linear effect of the cluster units, so the marginal density changes little.
    """
    n, count = data.table.n, data.x.shape[1] - model.n
    z = data.z[rng.choice(len(data.z), _CLUSTERING_ROWS, p=data.weight)]
    bound_units = _initialize_bound_units(data.table, model.n - n)
    cluster_units = _initialize_cluster_units(z, count - len(bound_units[1]), rng)
    weights, bias = map(np.hstack, zip(bound_units, cluster_units, strict=True))
    _, hidden_mean, hidden_variance = compute_hidden_moments(
        z @ cluster_units[0] + cluster_units[1]
    ).mean(1)
    A, b = np.pad(model.A[0], (0, count)), np.append(model.b, bias)
    A[:n, model.n :], A[model.n :, :n] = -weights, -weights.T
    A[:n, :n] += (cluster_units[0] * hidden_variance) @ cluster_units[0].T
    b[:n] -= cluster_units[0] @ hidden_mean
    lower, upper = model.support.lower, model.support.upper
    return Target.from_arrays(
        A, b, np.append(lower, np.zeros(count)), np.append(upper, np.ones(count))
    )
