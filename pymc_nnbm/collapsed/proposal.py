"""A Metropolis proposal for a few expensive hyperparameters, and its adaptation in warm-up.

It starts as a random walk in one coordinate at a time, which adapts to widely different scales. It
then mixes independent draws from a Student t, fitted to the chain's history, with a random walk of
the same shape (Giordani and Kohn 2010). Each additional mode has a shifted copy of the t.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, Rng

# The passes over the coordinates before the first fit, and the proposals per coordinate between
# fits.
_INITIAL_PASSES, _FIT_PERIOD = 40, 10
_INITIAL_STEP_SIZE = 0.3
# The log step size changes by the gain times the acceptance rate's excess over the target.
_ADAPTATION_GAIN, _TARGET_ACCEPTANCE = 0.8, 0.4
# The t must have heavier tails than the posterior of a log scale.
_DEGREES_OF_FREEDOM = 6
# The random walk crosses regions in which the t has too little density. Its probability is higher
# in warm-up, since a t that is too narrow would be refitted to its own narrow draws.
_WALK_PROBABILITY, _WARM_UP_WALK_PROBABILITY = 0.15, 0.5
# This fraction of the draws from the t is uniform over the modes.
_UNIFORM_FRACTION = 0.2


class Proposal(NamedTuple):
    """`steps` are per-coordinate step sizes. `cholesky_factor` is None until the t is fitted.

    Row k of `shifts` is the offset of mode k from the first mode, and `weight[k]` its probability.
    """

    steps: Array
    shifts: Array
    weight: Array
    history: tuple[Array, ...] = ()
    center: Array | None = None
    cholesky_factor: Array | None = None

    @classmethod
    def from_size(cls, size: int) -> Proposal:
        """Return the unfitted proposal for `size` hyperparameters."""
        return cls(np.full(size, _INITIAL_STEP_SIZE), np.zeros((1, size)), np.ones(1))

    @property
    def rounds(self) -> int:
        """The number of proposals per draw. It grows with the dimension, as acceptance falls."""
        size = len(self.steps)
        return size if self.cholesky_factor is None else math.ceil(size**1.5 / 3)

    def _compute_squared_distances(self, theta: Array) -> Array:
        """Return the squared Mahalanobis distances from `theta` (..., size) to each mode."""
        assert self.cholesky_factor is not None
        z = (theta[..., None, :] - self.center - self.shifts) @ np.linalg.inv(
            self.cholesky_factor
        ).T
        return np.vecdot(z, z)

    def add_modes(self, centers: list[Array]) -> Proposal:
        """Return a copy with additional modes at `centers`, and equal weights for all modes."""
        shifts = np.array([*self.shifts, *(v - self.center for v in centers)])
        return self._replace(shifts=shifts, weight=np.full(len(shifts), 1 / len(shifts)))

    def _compute_log_density(self, theta: Array) -> float:
        """Return the log density of the t mixture at `theta`, up to a constant."""
        log_densities = (
            -(_DEGREES_OF_FREEDOM + len(theta))
            / 2
            * np.log1p(self._compute_squared_distances(theta) / _DEGREES_OF_FREEDOM)
        )
        return float(np.logaddexp.reduce(log_densities + np.log(self.weight)))

    def draw_candidate(
        self, theta: Array, round_index: int, warming_up: bool, rng: Rng
    ) -> tuple[Array, float]:
        """Return a candidate from `theta` for `round_index`, and its log Hastings ratio."""
        z = rng.standard_normal(len(theta))
        if self.cholesky_factor is None:
            return theta + z * self.steps * (np.arange(len(z)) == round_index), 0.0
        if rng.random() < (_WARM_UP_WALK_PROBABILITY if warming_up else _WALK_PROBABILITY):
            return theta + self.cholesky_factor @ z * (2 / math.sqrt(len(z))), 0.0
        assert self.center is not None
        candidate = self.center + self.cholesky_factor @ z * math.sqrt(
            _DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM)
        )
        candidate += rng.choice(self.shifts, p=self.weight)
        return candidate, self._compute_log_density(theta) - self._compute_log_density(candidate)

    def adapt_to_draw(self, visited: list[Array], rates: list[float]) -> Proposal:
        """Return a copy adapted to one draw's `visited` points and acceptance `rates`, by round."""
        steps, history, size = self.steps, (*self.history, *visited), len(self.steps)
        if self.cholesky_factor is None:
            steps = steps * np.exp(_ADAPTATION_GAIN * (np.array(rates) - _TARGET_ACCEPTANCE))
        period = _FIT_PERIOD * size
        if len(history) < _INITIAL_PASSES * size or len(history) % period >= len(visited):
            return self._replace(steps=steps, history=history)
        # Discard the first half of the history as burn-in.
        recent = np.array(history[len(history) // 2 :])
        mode = (
            np.zeros(len(recent), int)
            if self.cholesky_factor is None
            else self._compute_squared_distances(recent).argmin(1)
        )
        recent -= self.shifts[mode]
        weight = np.bincount(mode, minlength=len(self.shifts)) / len(mode) * (1 - _UNIFORM_FRACTION)
        weight += _UNIFORM_FRACTION / len(weight)
        # A tuned step is 2 to 3 conditional standard deviations. It regularizes the covariance.
        cov = np.cov(recent.T) + np.diag(steps**2) * size / len(recent)
        return Proposal(
            steps, self.shifts, weight, history, recent.mean(0), np.linalg.cholesky(cov)
        )
