"""The training data in standard units, with its row weights and its penalty terms."""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng

# The minimum covariance shrinkage of exactly collinear columns, in rows.
_MIN_SHRINKAGE_ROWS = 0.03
# A residual variance below this is exact collinearity, up to rounding error.
_COLLINEAR_VARIANCE = 1e-10
# Below this residual variance, the data are too close to a hyperplane for samplers to move between
# modes, so the fit is kept log-concave. If it cannot be, shrinkage raises it to this value.
DEGENERATE_VARIANCE = 1e-4
# The high power makes the ridge negligible unless over about half of a column is on a bound.
_RIDGE_POWER, _MAX_RIDGE = 4, 30.0
# The margin is at most this fraction of the data's precision, with this floor added to variances.
_MAX_MARGIN, _MARGIN_FLOOR = 0.05, 0.1


def count_parameters(n: int, hidden_count: int = 0) -> int:
    """Return the number of free entries of A and b, for `n` columns and `hidden_count` units."""
    return n * (n + 3) // 2 + hidden_count * (n + 1)


def compute_residual_variances(
    covariance: Array, jitter: float = _COLLINEAR_VARIANCE / 1000
) -> Array:
    """Return each column's variance (n,) given the others, under `covariance` + `jitter` I."""
    return 1 / np.diag(np.linalg.inv(covariance + jitter * np.eye(len(covariance))))


class Units(NamedTuple):
    """The map x = `shift` + `scale` z from standard units z to original units x."""

    shift: Array
    scale: Array

    @classmethod
    def from_data(cls, x: Array, weight: Array) -> "Units":
        """Return the weighted column means and standard deviations of `x`, ignoring NaN."""
        total = weight @ ~np.isnan(x)
        shift = weight @ np.nan_to_num(x) / total
        return cls(shift, np.sqrt(weight @ np.nan_to_num(x - shift) ** 2 / total))

    def to_standard(self, x: Array) -> Array:
        return (x - self.shift) / self.scale

    def to_rounded_standard(self, x: Array) -> Array:
        """Return z rounded to float32, so that it is invariant to rescaling `x`.

        The rounding error is far below any statistical error.
        """
        return self.to_standard(x).astype(np.float32).astype(float)

    def to_original(self, z: Array) -> Array:
        return self.shift + self.scale * z

    def to_standard_model(self, A: Array, b: Array, lower: Array, upper: Array) -> Target:
        """Return the model of z, from `A`, `b` and the bounds of x."""
        A, b = A * np.outer(self.scale, self.scale), (b - A @ self.shift) * self.scale
        return Target.from_arrays(A, b, self.to_standard(lower), self.to_standard(upper))

    def append_hidden_units(self, hidden_count: int) -> "Units":
        """Return a copy extended by `hidden_count` coordinates with shift 0 and scale 1."""
        return Units(
            np.pad(self.shift, (0, hidden_count)), np.append(self.scale, np.ones(hidden_count))
        )

    def to_original_parameters(self, model: Target) -> tuple[Array, Array]:
        """Return A and b for x, from a `model` of z."""
        A = model.A[0] / np.outer(self.scale, self.scale)
        return A, model.b[0] / self.scale + A @ self.shift


def _merge_duplicate_rows(z: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Return the distinct rows of `z` in a canonical order, `Table.weight` and `Table.variance`."""
    is_frequency, total = (weight == np.rint(weight)).all(), weight.sum()
    z = np.ascontiguousarray(np.where(np.isnan(z), np.nan, z))
    _, first_index, group = np.unique(z.view(f"V{z[0].nbytes}")[:, 0], True, True)
    fraction = np.bincount(group, weight) / total
    return (
        z[first_index],
        fraction,
        fraction / total if is_frequency else np.bincount(group, (weight / total) ** 2),
    )


class Table(NamedTuple):
    """Distinct rows `z` (rows, n) with NaN for missing values, their bounds, and the fit settings.

    `weight` sums to 1, and a weighted mean of f has the variance `variance` @ (f - mean)^2.
    `bound_fraction` (2, n) is the fraction of each column exactly on its lower and upper bound.

    The penalty has three terms, each of which vanishes as the row count grows. `compute_shrinkage`
    shrinks the covariances between columns. The log likelihood per row is reduced by
    sum_ij `ridge`_i A_ij^2 / 2. A - `margin` must be normalizable, which keeps the fit away from
    the boundary where Z diverges.
    """

    z: Array
    weight: Array
    variance: Array
    lower: Array
    upper: Array
    hidden_count: int
    penalty: float
    bound_fraction: Array
    margin: Array
    ridge: Array

    @classmethod
    def from_data(
        cls, z: Array, weight: Array, lower: Array, upper: Array, hidden_count: int, penalty: float
    ) -> "Table":
        """Build a table from rows `z`. `weight` is a frequency if all integer, or else relative."""
        z, weight, variance = _merge_duplicate_rows(z, weight)
        filled, n, row_count = np.nan_to_num(z), z.shape[1], 1 / variance.sum()
        margin = np.linalg.inv((filled.T * weight) @ filled + _MARGIN_FLOOR * np.eye(n))
        margin = (margin + margin.T) / 2 * min(n / row_count / 2, _MAX_MARGIN)
        # No density has a point mass on a bound. Without the ridge, a column that is nearly always
        # on its bound is fitted by a narrow peak plus a distant mode too rare for any sample.
        bound_fraction = weight @ np.array([z == lower, z == upper]) / (weight @ ~np.isnan(z))
        odds = bound_fraction.max(0) / np.maximum(1 - bound_fraction.max(0), 1 / row_count)
        ridge = np.minimum(penalty * odds**_RIDGE_POWER / row_count, _MAX_RIDGE)
        return cls(
            z, weight, variance, lower, upper, hidden_count, penalty, bound_fraction, margin, ridge
        )

    @property
    def n(self) -> int:
        return self.z.shape[1]

    @property
    def parameter_count(self) -> int:
        return count_parameters(self.n, self.hidden_count)

    @property
    def effective_rows(self) -> float:
        """The effective sample size, in rows of equal weight (Kish 1965)."""
        return float(1 / self.variance.sum())

    def compute_shrinkage(self, covariance: Array) -> Array:
        """Return for each column the probability that a value is treated as an independent draw.

        The shrinkage keeps the moments of duplicate or mutually exclusive columns attainable. It
        amounts to about one row: more if parameters outnumber rows, and less for a column that the
        others predict well under `covariance`, where a little noise would mask the dependence.
        """
        n, row_count, parameters_per_row = (
            self.n,
            self.effective_rows,
            count_parameters(self.n) / self.effective_rows,
        )
        shuffled_rows = np.clip(
            compute_residual_variances(covariance, 1 / row_count) + parameters_per_row / n,
            _MIN_SHRINKAGE_ROWS,
            1,
        )
        shuffled_rows *= 1 + parameters_per_row + parameters_per_row**2
        # Maximum likelihood inflates A by a fraction of about n / row_count. This cap limits the
        # shrinkage to what cancels that bias, however strong a dependence is.
        residual = compute_residual_variances(covariance)
        max_rows = n / 2 * np.where(residual > _COLLINEAR_VARIANCE, residual * (1 + residual), 1)
        shuffled_rows = self.penalty * np.minimum(shuffled_rows, max_rows)
        needs_floor = residual < (DEGENERATE_VARIANCE if self.hidden_count else _COLLINEAR_VARIANCE)
        return np.maximum(
            shuffled_rows / (row_count + 2 * shuffled_rows), DEGENERATE_VARIANCE / 2 * needs_floor
        )

    def compute_penalized_moments(self, z: Array, weight: Array) -> tuple[Array, Array]:
        """Return the mean and the shrunk covariance of complete rows `z`, weighted by `weight`."""
        mean = weight @ z
        covariance = (z.T * weight) @ z - np.outer(mean, mean)
        retained = 1 - self.compute_shrinkage(covariance)
        # No density attains the variance of a column whose values all lie on its two bounds.
        variance = np.diag(covariance) * np.where(np.isfinite(self.upper - self.lower), retained, 1)
        covariance *= np.outer(retained, retained)
        np.fill_diagonal(covariance, variance)
        return mean, covariance

    def draw_row_indices(self, count: int, rng: Rng) -> Array:
        """Return `count` row indices, drawn with replacement with probabilities `weight`."""
        return rng.choice(len(self.z), count, p=self.weight)

    def impute_hot_deck(self, z: Array, rng: Rng) -> Array:
        """Return a copy of `z` with each NaN replaced by a random observed value of its column."""
        z = z.copy()
        for column, source in zip(z.T, self.z.T, strict=True):
            is_missing, source_weight = np.isnan(column), self.weight * ~np.isnan(source)
            column[is_missing] = rng.choice(
                source, is_missing.sum(), p=source_weight / source_weight.sum()
            )
        return z
