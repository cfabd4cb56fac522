"""The result types of the estimators, and their cost limit."""

from typing import Any, NamedTuple

from pymc_nnbm.kernels.runtime.jit import Array

# The maximum cost of one estimate, in the nominal nanoseconds that the sampler counts.
COST_LIMIT = 1.5e10


class LogNormalizer(NamedTuple):
    """An estimate of log Z, or of a log probability. For a batch, each field is an array.

    Attributes
    ----------
    value, stderr : float
        The estimate and its standard error.
    converged : bool
        Whether `stderr` reached the tolerance within the cost limit.
    method : str
        The name of the estimator.
    """

    value: Any
    stderr: Any
    converged: Any
    method: Any


class Moments(NamedTuple):
    """log Z, <x> and <xx'> for each row. The gradient of log Z is <x> in b and -<xx'> / 2 in A."""

    log_z: Array
    mean: Array
    second: Array

    def shift_origin(self, origin: Array, log_density_offset: Array) -> "Moments":
        """Return the moments of x + `origin`, with `log_density_offset` added to log Z."""
        if not origin.any():
            return self
        mean = self.mean + origin
        cross = mean[..., None] * origin[:, None] + origin[..., None] * self.mean[:, None]
        return Moments(self.log_z + log_density_offset, mean, self.second + cross)
