"""Types and functions that the trajectory-based moves have in common."""

from typing import NamedTuple

import numpy as np

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.linalg import compute_inverse_cholesky
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.inequalities import set_forms
from pymc_nnbm.kernels.linalg.packed import get_batch_row
from pymc_nnbm.kernels.mcmc.state import State
from pymc_nnbm.kernels.mcmc.trajectory import slice_box
from pymc_nnbm.kernels.mcmc.velocities import Velocities
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal

_VELOCITY_BUFFER_SIZE = 256


class Gaussian(NamedTuple):
    """A Gaussian for each row, with `covariance` C = (A + diag(tau))^-1 and `mean` C (b + nu).

    `covariance_factor` is the lower triangular R with R'R = C. The target is this Gaussian times
    exp(tau x^2 / 2 - nu x) for each coordinate. Each inequality in F x is one more coordinate of
    all fields except R, so that the support is a box again.
    """

    covariance: Array
    covariance_factor: Array
    mean: Array
    tau: Array
    nu: Array

    @classmethod
    def from_target(
        cls, target: Target, tau: Array | float = 0.0, nu: Array | float = 0.0
    ) -> "Gaussian":
        """Return the Gaussian for `target` with site precisions `tau` and linear terms `nu`."""
        support = target.support
        tau, nu = (np.add(v, np.zeros((1, target.n + support.inequality_count))) for v in (tau, nu))
        covariance_factor = compute_inverse_cholesky(support.add_form_curvature(target.A, tau))
        extended_factor = support.compute_forms(covariance_factor)
        # A product with the covariance would lose the stiff directions to rounding.
        mean = np.vecmat(
            np.matvec(covariance_factor, target.b + support.compute_form_gradient(nu)),
            extended_factor,
        )
        return cls(
            *map(
                np.ascontiguousarray,
                (extended_factor.mT @ extended_factor, covariance_factor, mean, tau, nu),
            )
        )


def create_velocities(covariance_factor: Array, buffers: ChainBuffers) -> Velocities:
    """Return a source of draws from N(0, R'R), where R is `covariance_factor` (rows, n, n)."""
    buffer = buffers.register_array(
        np.zeros(
            (_VELOCITY_BUFFER_SIZE * (len(covariance_factor) == 1), covariance_factor.shape[-1])
        )
    )
    return Velocities(
        covariance_factor, buffer, np.empty(buffer.shape), buffers.register_array([0, 4])
    )


@internal
def slice_inequalities(
    gaussian: Gaussian, state: State, row: int, x: Array, forms: Array, box: Array, rng: Rng
) -> None:
    """Set `forms` to F `x`, and write the inequalities' slice intervals to `box[:, x.size:]`."""
    n, inequalities = x.size, state.density.inequalities
    mean, tau, nu = (
        get_batch_row(gaussian.mean, row),
        get_batch_row(gaussian.tau, row),
        get_batch_row(gaussian.nu, row),
    )
    set_forms(inequalities, x, forms)
    lower, upper = get_batch_row(inequalities.lower, row), get_batch_row(inequalities.upper, row)
    slice_box(forms, mean[n:], tau[n:], nu[n:], lower, upper, box[:, n:], rng)


def estimate_trajectory_cost(n: int) -> float:
    """Return the cost of a trajectory in `n` dimensions, excluding reflections."""
    return 100 + 14 * n + 0.03 * n * n
