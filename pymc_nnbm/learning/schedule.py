"""The schedule of the step rate and the population size, and the stopping rule.

A reversal is a step that has no gain or that opposes the previous step. It shows that noise
dominates the drift. Each reversal lowers the rate, which averages out the noise (Kesten 1958).
Missing entries scale the drift by `observed_fraction`, so a reversal counts as that fraction.
The gains then also fall below the noise while the maximum is still 1 / `observed_fraction` steps
away, so the rate stays at 1 for a delay of further reversals.
"""

import numpy as np

from pymc_nnbm.learning.learner import StepInfo
from pymc_nnbm.learning.table import Table

# The Monte Carlo variance of the fit, as a fraction of its statistical variance.
_TOLERANCE = 0.1
# The reversals required to converge, without and with distant modes, and the count that aborts.
_MIN_REVERSALS, _MIN_REVERSALS_WITH_DISTANT_MODES, _MAX_REVERSALS = 5, 9, 40
# The delay, as a multiple of log(1 / observed_fraction). It exceeds 1 because imputations lag the
# model, so the slowest direction contracts at only about half of the estimated rate.
_DELAY_FACTOR = 3
# A fit that failed validation resumes at a reduced rate, or new noise would undo the correction.
_REVERSALS_ON_RESUME = 2
# The stopping rule averages this many steps. Below this relative length, they count as blocked.
_WINDOW_SIZE, _MIN_RELATIVE_LENGTH = 4, 0.1
# A step with a gain counts as drift, and cancels a reversal, if its cosine exceeds this. Undoing
# the previous step's noise also gains, at a cosine near -0.5. Drift along a curve is near 0.
_MIN_DRIFT_COSINE = -0.2
# While the gain per step is at least this, the small initial population is sufficient.
_LARGE_GAIN = 0.3


class RateSchedule:
    """Provides the `rate` and `particle_count` of the next step, from the recorded steps.

    `population_sizes` is the initial and final particle count. `resumed` means that the fit
    continues after a failed validation.
    """

    def __init__(self, table: Table, population_sizes: tuple[int, int], resumed: bool) -> None:
        self.particle_count, self._final_count = population_sizes[resumed], population_sizes[1]
        self._max_error = _TOLERANCE * table.parameter_count / (2 * table.effective_rows)
        # A table with many rows needs averaging over more than one population.
        self._max_reversals = _MAX_REVERSALS * (1 + table.effective_rows / self._final_count)
        self._reversals, self._monte_carlo_error = float(resumed * _REVERSALS_ON_RESUME), np.inf
        self._steps: list[StepInfo] = []
        self._resumed, self._delay = resumed, 0.0

    @property
    def rate(self) -> float:
        """The maximum length of the next step, as a fraction of a Newton step."""
        return 1 / (1 + max(self._reversals - self._delay, 0) / 2)

    def record_step(self, step: StepInfo) -> None:
        """Update the reversal count, the error estimate and `particle_count` from `step`."""
        self._steps = [*self._steps, step][-_WINDOW_SIZE:]
        self._monte_carlo_error = self._window_mean.divergence / self.rate / 2
        self._delay = (
            0.0 if self._resumed else -_DELAY_FACTOR * np.log(self._window_mean.observed_fraction)
        )
        if not step.divergence:
            return
        has_gain = step.gain > self._max_error / 2 + 2 * step.gain_stderr
        if has_gain and step.cosine > _MIN_DRIFT_COSINE:
            self._reversals = max(self._reversals - 1, 0)
        elif not has_gain or step.gain < 2 * step.divergence:
            self._reversals += step.observed_fraction
        if self._reversals > 1.5 * step.observed_fraction and step.gain < _LARGE_GAIN:
            self.particle_count = self._final_count

    @property
    def _window_mean(self) -> StepInfo:
        return StepInfo(*np.mean(self._steps, 0))

    def has_converged(self, has_distant_modes: bool) -> bool:
        """Return whether the Monte Carlo error is small relative to the statistical error."""
        return (
            self._reversals - self._delay
            >= (_MIN_REVERSALS_WITH_DISTANT_MODES if has_distant_modes else _MIN_REVERSALS)
            and self._window_mean.gain < self._max_error / 2 + self._window_mean.gain_stderr
            and self._monte_carlo_error < self._max_error
            and self._window_mean.relative_length > _MIN_RELATIVE_LENGTH
        )

    @property
    def is_stalled(self) -> bool:
        """Whether every step in the window was zero, or the reversal limit is reached."""
        is_blocked = len(self._steps) == _WINDOW_SIZE and not self._window_mean.divergence
        return is_blocked or self._reversals >= self._max_reversals
