"""The clamped averages of the learning rule (Eq. 8), with stochastic EM for missing entries."""

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.learning import missing
from pymc_nnbm.learning.hidden import compute_visible_energy
from pymc_nnbm.learning.table import DEGENERATE_VARIANCE, Table, compute_residual_variances

# An incomplete row is imputed up to this many times, to average out the imputation noise.
_MAX_COPIES = 8
# The observed fraction of the information is estimated from about this many rows, each redrawn by
# this many calls of `sweep_unknown_entries`.
_INFORMATION_ROWS, _INFORMATION_SWEEPS = 2000, 3
# A smaller estimate is too noisy to use as a divisor.
_MIN_OBSERVED_FRACTION = 0.1


class ClampedData:
    """Imputed rows `x` (rows, units), their `weight`, and their penalized `mean` and `covariance`.

    Incomplete rows of `table` are replicated, to about `particle_count` copies at most.
    """

    def __init__(self, table: Table, particle_count: int, rng: Rng) -> None:
        self.table, self.rng, hidden_count = table, rng, table.hidden_count
        incomplete_weight = table.weight * np.isnan(table.z).any(1)
        copies_per_weight = min(
            _MAX_COPIES * table.effective_rows,
            particle_count / max(incomplete_weight.sum(), 1 / table.effective_rows),
        )
        copies = np.maximum(np.rint(incomplete_weight * copies_per_weight), 1).astype(int)
        z = np.repeat(table.z, copies, 0)
        self.weight = np.repeat(table.weight / copies, copies)
        self.x = np.pad(table.impute_hot_deck(z, rng), ((0, 0), (0, hidden_count)))
        self._first_copy, self._incomplete = (
            copies.cumsum() - copies,
            np.flatnonzero(np.isnan(z).any(1)),
        )
        self._unknown = np.pad(
            np.isnan(z[self._incomplete]), ((0, 0), (0, hidden_count)), constant_values=1
        )
        self.mean, self.covariance = table.compute_penalized_moments(self.z, self.weight)

    @property
    def z(self) -> Array:
        """The visible columns of `x`."""
        return self.x[:, : self.table.n]

    @property
    def imputed_rows(self) -> Array:
        """One row of `x` for each row of the table."""
        return self.x[self._first_copy]

    @property
    def is_degenerate(self) -> bool:
        """Whether some column is nearly a linear function of the others."""
        return bool(compute_residual_variances(self.covariance).min() < DEGENERATE_VARIANCE / 2)

    def redraw_missing(self, model: Target, switch_modes: bool) -> None:
        """Redraw the missing entries under `model`, and update `mean` and `covariance`.

        If `switch_modes`, independence Metropolis first moves each row between its modes.
        """
        if not len(self._incomplete):
            return
        x = self.x[self._incomplete]
        if switch_modes:
            x = missing.draw_imputations(model, x, self._unknown, 1, 1, True, self.rng)[0]
        self.x[self._incomplete] = missing.sweep_unknown_entries(model, x, self._unknown, self.rng)
        self.mean, self.covariance = self.table.compute_penalized_moments(self.z, self.weight)

    def estimate_observed_fraction(
        self, checkpoint: Target, model: Target, particles: Array
    ) -> float:
        """Return the observed fraction of the Fisher information along `model` - `checkpoint`.

        Imputations are drawn from `model`, so they shorten each step by the missing fraction.
        """
        if not len(self._incomplete):
            return 1.0
        n, stride = self.table.n, 1 + len(self._incomplete) // _INFORMATION_ROWS

        def compute_energy_change(x: Array) -> Array:
            return compute_visible_energy(model, x[:, :n]) - compute_visible_energy(
                checkpoint, x[:, :n]
            )

        current = redrawn = self.x[self._incomplete[::stride]]
        for _ in range(_INFORMATION_SWEEPS):
            redrawn = missing.sweep_unknown_entries(
                model, redrawn, self._unknown[::stride], self.rng
            )
        missing_information = (
            self.weight[self._incomplete].sum()
            * np.var(compute_energy_change(current) - compute_energy_change(redrawn))
            / 2
        )
        return max(
            1
            - missing_information
            / (compute_energy_change(particles[:_INFORMATION_ROWS]).var() + 1e-300),
            _MIN_OBSERVED_FRACTION,
        )
