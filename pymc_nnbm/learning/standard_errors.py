"""Standard errors of A and b that hold whether or not the data come from the model.

With H the Fisher information and s a row's score, a row's influence on the estimate is inv(H) s.
Its covariance is the sandwich estimate (White 1982) over the data, and inv(H) under the model.
Each standard error is the larger of the two. The sandwich is needed when the model is misspecified,
but is too small when a heavy tail is represented by only a few rows.

The score of an incomplete row is a conditional expectation. The square of an average over
imputations would count their noise as information, so every second moment here is a product of two
factors whose imputations are independent given the observed entries.
"""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.learning.fit import FitResult
from pymc_nnbm.learning.hidden import (
    compute_hidden_field,
    compute_hidden_means,
    compute_hidden_moments,
)
from pymc_nnbm.learning.missing import draw_imputations
from pymc_nnbm.learning.table import Table, Units
from pymc_nnbm.learning.updates.basis import BATCH_SIZE, MAX_FOR_FISHER, Basis

# Each factor averages up to this many imputations. Fewer add variance to the errors, but no bias.
_MAX_IMPUTATIONS = 16
# The approximate method inverts no noisy matrix, so it stores only this many for each factor.
_STORED_IMPUTATIONS = 4
# Thinning doubles, up to `_MAX_ROUNDS`, until a quarter of the mean lag between the factors gives
# this fraction of the full lag's mean squared displacement. The full lag then leaves a correlation
# of 0.2^4. A displacement under `_MIN_DISPLACEMENT`, in standard units, is negligible.
_DISPLACEMENT_RATIO, _MIN_DISPLACEMENT, _MAX_ROUNDS = 0.8, 0.01, 64
# More particles than this would change no error by more than a few percent.
_MAX_PARTICLES = 36_000


class _Rows(NamedTuple):
    """Rows `x` (rows, units), their mask `missing` (rows, n), and `variance` as in `Table`."""

    x: Array
    missing: Array
    variance: Array


class _Imputer(NamedTuple):
    """Draws `draw_count` imputations per factor, `rounds` apart, or 0 for complete data."""

    model: Target
    draw_count: int
    rounds: int
    switch_modes: bool
    rng: Rng

    def draw_batches(self, rows: _Rows) -> Iterator[tuple[Array, Array]]:
        """Yield visible units (factors, count, batch_size, n), and the variances of their rows.

        A complete table has one factor with one draw, which serves as both factors.
        """
        model, count, n = self.model, self.draw_count, rows.missing.shape[1]
        for start in range(0, len(rows.x), BATCH_SIZE):
            x, missing, variance = (field[start : start + BATCH_SIZE] for field in rows)
            draws = x[None, None]
            if count:
                unknown = np.pad(missing, ((0, 0), (0, model.n - n)), constant_values=True)
                unknown &= missing.any(1, keepdims=True)
                draws = draw_imputations(
                    model, x, unknown, 3 * count, self.rounds, self.switch_modes, self.rng
                )
                # The middle third of the chain separates the two factors.
                draws = draws.reshape(3, count, *x.shape)[::2]
            yield draws[..., :n], variance

    def select_thinning(self, rows: _Rows) -> "_Imputer":
        """Return an imputer whose two factors are uncorrelated in every column of `rows`."""
        if not self.draw_count:
            return self
        (first, second), _ = next(self.draw_batches(rows))
        lag = self.draw_count // 2
        short_lag_displacement, full_lag_displacement = (
            np.mean(change**2, (0, 1)) for change in (first[lag:] - first[:-lag], second - first)
        )
        if (
            short_lag_displacement > _DISPLACEMENT_RATIO * full_lag_displacement - _MIN_DISPLACEMENT
        ).all():
            return self
        if self.rounds < _MAX_ROUNDS:
            return self._replace(rounds=2 * self.rounds).select_thinning(rows)
        warnings.warn(
            f"A_stderr_ and b_stderr_ may be too small: imputations remain correlated after "
            f"{lag * self.rounds} sweeps. Drop nearly collinear columns that are missing together.",
            RuntimeWarning,
            stacklevel=2,
        )
        return self


def _subtract_noise(total: Array, noise: Array, row_count: int) -> Array:
    """Return `total` - `noise`, floored in each direction at the difference's Monte Carlo error."""
    fraction, axes = linalg.eigh(noise, total)
    axes = total @ axes
    return (axes * np.maximum(1 - fraction, fraction / math.sqrt(row_count))) @ axes.T


def _compute_variances(imputer: _Imputer, particles: _Rows, data: _Rows, units: Units) -> Array:
    """Return the model-based and sandwich variances (2, units + 1, units) of A, with b as last row.

    `particles` are draws from the model, and `data` the imputed table.
    """
    model, n = imputer.model, particles.missing.shape[1]
    basis = Basis(particles.x[:, :n], model.n - n)

    def compute_statistics(visible: Array) -> Array:
        return basis.compute_statistics(
            basis.whiten_rows(visible), compute_hidden_means(model, visible)
        )

    def sum_scores(rows: _Rows, center: Array | float) -> tuple[Array, Array, Array]:
        """Return weighted sums of the scores, their squares, and the squares of their noise."""
        first, (second, noise) = np.zeros(basis.size), np.zeros((2, basis.size, basis.size))
        for draws, variance in imputer.draw_batches(rows):
            weight = np.sqrt(variance)[:, None] / (draws.shape[0] * draws.shape[1])
            score, *others = (sum(map(compute_statistics, factor)) * weight for factor in draws)
            for other in others:
                difference, score = score - other, score + other
                noise += difference.T @ difference
            score -= np.sqrt(variance)[:, None] * center
            first += np.sqrt(variance) @ score
            second += score.T @ score
        return first, second, noise

    mean, fisher, noise = (v / particles.variance.sum() for v in sum_scores(particles, 0.0))
    fisher -= np.outer(mean, mean)
    fisher[np.diag_indices_from(fisher)] += 1e-10 * (1 + np.diag(fisher))
    if imputer.draw_count:
        fisher = _subtract_noise(fisher, noise, len(particles.x))
    inverse_cholesky = linalg.solve_triangular(linalg.cholesky(fisher), np.eye(basis.size))
    score_covariance = np.subtract(*sum_scores(data, mean)[1:])
    # Each column of `inverse_cholesky` is one independent error, with these effects on A and b.
    zero = model.replace_parameters(0 * model.A, 0 * model.b)
    i, j = np.tril_indices(model.n + 1, m=model.n)
    effects = np.array(
        [
            np.vstack(units.to_original_parameters(basis.apply_change(zero, e)))[i, j]
            for e in inverse_cholesky.T
        ]
    )
    influence = inverse_cholesky @ effects
    # The inverse of a covariance from few particles is too large by this factor.
    bias = 1 - basis.size / len(particles.x)
    variances = np.zeros((2, model.n + 1, model.n))
    variances[0, i, j] = bias * (effects**2).sum(0) * data.variance.sum()
    variances[1, i, j] = bias**3 * (influence * (score_covariance @ influence)).sum(0)
    variances[:, :-1] += np.tril(variances[:, :-1], -1).mT
    return variances


def _approximate_variances(imputer: _Imputer, particles: _Rows, data: _Rows, units: Units) -> Array:
    """Approximate `_compute_variances` in O(n^2) memory.

    The result is exact for complete Gaussian rows and for independent columns.

    With r each column's residual given the others, a row changes A_ij in proportion to r_i r_j.
    `factor` is that product's coefficient on x_i x_j, over its variance under the model. Q is the
    precision of the rows' conditional means, which accounts for the missing information.
    """
    model, n = imputer.model, particles.missing.shape[1]
    stride = max(imputer.draw_count // _STORED_IMPUTATIONS, 1)

    def append_hidden(visible: Array) -> Array:
        hidden = compute_hidden_means(model, visible.reshape(-1, n))
        return np.concatenate([visible, hidden.reshape(*visible.shape[:-1], model.n - n)], -1)

    batches, means = [], []
    for draws, variance in imputer.draw_batches(particles):
        batches.append((draws[:, ::stride].copy(), variance))
        means.append(append_hidden(draws).mean((0, 1)))
    hidden_variance = compute_hidden_moments(compute_hidden_field(model, particles.x[:, :n]))[
        2
    ].mean(0)
    Q = np.linalg.inv(np.cov(np.vstack(means).T) + np.diag(np.pad(hidden_variance, (n, 0))))
    mean, Q_diagonal = np.vstack(means).mean(0), np.diag(Q)
    origin = mean + units.shift / units.scale

    def iterate_residuals(batches: Iterable[tuple[Array, Array]]) -> Iterator[tuple[Array, Array]]:
        """Yield residuals (factors, batch_size, units) for each imputation, and their weights."""
        for draws, variance in batches:
            for visible in draws.swapaxes(0, 1):
                yield (append_hidden(visible) - mean) @ Q, variance / draws.shape[1]

    # `second` is the mean of r_i r_j. r_i^2 also correlates with r_i, and b absorbs that component.
    second, (linear, skew) = np.zeros_like(Q), np.zeros((2, model.n))
    for r, weight in iterate_residuals(batches):
        weight = weight / particles.variance.sum()
        second += (r[0].T * weight) @ r[0]
        linear += weight @ (r[0] * r[-1])
        skew += weight @ (r[0] * r[-1] * r.mean(0))
    skew /= linear

    def sum_products(r: Array, weight: Array) -> Array:
        """Sum the products of the two factors' centered r_i r_j."""
        cross_product = r[0] * r[-1]
        total = (cross_product.T * weight) @ cross_product + second**2 * weight.sum()
        total -= 2 * second * ((r.mT * weight) @ r).mean(0)
        squares = r * (r - skew) - np.diag(second)
        np.fill_diagonal(total, weight @ (squares[0] * squares[-1]))
        return total

    products = sum(sum_products(*pair) for pair in iterate_residuals(batches))
    factor = (np.outer(Q_diagonal, Q_diagonal) + Q**2) / products * data.variance.sum()
    factor[n:, n:] = 0

    def sum_b_moments(r: Array, weight: Array) -> Array:
        """Sum the rows' influence on b, and the product of its two factors."""
        square = np.diag(factor) * r * (r - skew) * (origin + skew / Q_diagonal / 2)
        r = r * Q_diagonal / linear
        b = r * (1 - (r @ origin)[..., None] + r * origin) - square
        return weight @ np.array([b.mean(0), b[0] * b[-1]])

    def compute_variances(products: Any, b_moments: Any) -> Array:
        b = b_moments[1] - b_moments[0] ** 2 / data.variance.sum()
        return np.vstack([factor**2 * products / units.scale[:, None] ** 2, b]) / units.scale**2

    b_moments = sum(sum_b_moments(*pair) for pair in iterate_residuals(batches))
    data_products, data_b_moments = np.zeros_like(Q), np.zeros((2, model.n))
    for r, weight in iterate_residuals(imputer.draw_batches(data)):
        data_products += sum_products(r, weight)
        data_b_moments += sum_b_moments(r, weight)
    return np.array(
        [compute_variances(products, b_moments), compute_variances(data_products, data_b_moments)]
    )


def compute_standard_errors(
    fit: FitResult, table: Table, units: Units, rng: Rng
) -> tuple[Array, Array]:
    """Return the standard errors of A and b in `fit` of `table`, in the original `units`."""
    missing = np.isnan(table.z)
    # These are the odds that a product of two entries is missing. Particles are repeated under
    # new masks, so that each product is observed about once in each of them.
    odds = 1 / (1 - missing.mean()) ** 2 - 1
    size = min(round(len(fit.particles) * (1 + odds)), _MAX_PARTICLES)
    particles = _Rows(
        fit.particles[np.arange(size) % len(fit.particles)],
        missing[table.draw_row_indices(size, rng)],
        np.full(size, 1 / size / table.effective_rows),
    )
    count = min(_STORED_IMPUTATIONS * math.ceil(2 * odds), _MAX_IMPUTATIONS)
    imputer = _Imputer(fit.model, count, 1, fit.is_multimodal, rng).select_thinning(particles)
    method = (
        _compute_variances if table.parameter_count <= MAX_FOR_FISHER else _approximate_variances
    )
    variances = method(imputer, particles, _Rows(fit.imputed_rows, missing, table.variance), units)
    errors = np.sqrt(variances.max(0))
    return errors[:-1], errors[-1]
