"""The likelihood near the current model, from reweighted particles (Geyer and Thompson 1992).

Its gradient is the paper's learning rule (Eq. 6, 7). A line search along the Newton direction
replaces the learning rate. No array of size rows x n^2 is allocated.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_relative_weights
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.learning.clamped import ClampedData
from pymc_nnbm.learning.hidden import compute_hidden_field, compute_hidden_moments
from pymc_nnbm.learning.updates.cutting_planes import CuttingPlanes, StepConstraints
from pymc_nnbm.learning.updates.metric import Metric

# A step must leave the reweighted particles an effective sample size of this fraction of them.
_MIN_ESS_FRACTION = 0.3
# The line search backtracks by this factor, and does not evaluate steps much above this norm.
_BACKTRACKING_FACTOR, _MAX_STEP_NORM, _MAX_BACKTRACKS = 0.7, 5.0, 40
# The weight, in rows, of the prior on a hidden unit's weights: its field has an sd of about 10.
_HIDDEN_RIDGE = 0.01
# An approximate Newton direction is sufficient, since the gradient is noisy.
_CG_TOLERANCE, _CG_STEPS = 0.1, 12
# Curvature below this multiple of the number of parameters per particle is sampling noise.
_CURVATURE_FLOOR = 0.3


class StepEvaluation(NamedTuple):
    """The particles' log weights after a step, and its changes in log Z and mean log likelihood."""

    log_weight: Array
    log_z_change: float
    gain: float

    @property
    def ess_fraction(self) -> float:
        """The effective sample size of the weights, divided by the number of particles."""
        weight = np.exp(self.log_weight - self.log_weight.max())
        return float(weight.mean() ** 2 / np.mean(weight**2))


class Update:
    """Computes and evaluates steps from `model`, given its particles `visible` (particles, n).

    The first `holdout_count` particles, a fifth, evaluate a step and are not in its gradient.
    """

    def __init__(self, model: Target, visible: Array, clamped: ClampedData, metric: Metric) -> None:
        self.model, self.clamped, self.metric, self.holdout_count = (
            model,
            clamped,
            metric,
            len(visible) // 5,
        )
        self.basis = basis = metric.basis
        table = clamped.table
        self.whitened, self.hidden_field = (
            basis.whiten_rows(visible).astype(np.float32),
            compute_hidden_field(model, visible),
        )
        self.hidden_moments = compute_hidden_moments(self.hidden_field)
        training, hidden_means = (
            self.whitened[self.holdout_count :],
            self.hidden_moments[1, self.holdout_count :],
        )
        self.model_statistics = basis.pack_moments(
            (training.T @ training).astype(float), training.T @ hidden_means
        ) / len(training)
        ridge_term = clamped.table.ridge * model.A[0, : basis.n, : basis.n]
        second_moment = np.pad(clamped.covariance + ridge_term + ridge_term.T, (0, 1))
        second_moment += np.outer(*[np.append(clamped.mean, 1)] * 2)
        self.second_moment, cross_moment = (
            basis.whitening.T @ second_moment @ basis.whitening,
            np.empty((basis.n + 1, 0)),
        )
        if basis.hidden_count:
            self.data, self.data_field = (
                basis.whiten_rows(clamped.z),
                compute_hidden_field(model, clamped.z),
            )
            self.data_moments = compute_hidden_moments(self.data_field)
            field_covariance = clamped.covariance @ model.A[0, : basis.n, basis.n :]
            self.prior_gradient = (
                _HIDDEN_RIDGE
                * table.penalty
                / table.effective_rows
                * basis.whitening[:-1].T
                @ field_covariance
            )
            cross_moment = (
                self.data.T @ (self.data_moments[1] * clamped.weight[:, None]) + self.prior_gradient
            )
        self.gradient = self.model_statistics - basis.pack_moments(self.second_moment, cross_moment)

    def compute_newton_direction(self) -> Array:
        """Return the Newton step (size,), by conjugate gradients unless the metric is dense."""
        direction = self.metric.to_step_gradient(self.gradient)
        if self.metric.is_dense:
            return direction
        curvature = LinearOperator((self.basis.size,) * 2, self._multiply_fisher, dtype=float)
        return cg(curvature, direction, rtol=_CG_TOLERANCE, maxiter=_CG_STEPS)[0]

    def _compute_energy_change(self, whitened: Array, V: Array) -> Array:
        """Return u'Vu/2 for each row u of `whitened`."""
        return np.einsum("ij,ij->i", whitened @ V.astype(np.float32), whitened).astype(float) / 2

    def _multiply_fisher(self, step: Array) -> Array:
        """Return the damped Fisher information times `step`, without forming the matrix."""
        change = self.metric.to_change(step)
        (V, H), training, hidden_means = (
            self.basis.unpack_change(change),
            self.whitened[self.holdout_count :],
            self.hidden_moments[1, self.holdout_count :],
        )
        energy_change = self._compute_energy_change(training, V) - np.vecdot(
            training @ H.astype(np.float32), hidden_means
        )
        weighted = training.T * (energy_change - energy_change.mean()).astype(np.float32)
        floor = self.metric.damping_diagonal + _CURVATURE_FLOOR * self.basis.size / len(training)
        second_moment = weighted @ training / len(training) + self.metric.compute_ridge_term(V)
        return self.metric.to_step_gradient(
            self.basis.pack_moments(second_moment, weighted @ hidden_means / len(training))
            + floor * change
        )

    def apply_step(self, step: Array) -> Target:
        """Return the model after `step`, and leave `model` unchanged."""
        return self.basis.apply_change(self.model, self.metric.to_change(step))

    def evaluate_step(self, step: Array, subset: slice) -> StepEvaluation:
        """Return the effect of `step`, with log Z estimated from the particles in `subset`."""
        change = self.metric.to_change(step)
        V, H = self.basis.unpack_change(change)
        log_weight, data_term = (
            -self._compute_energy_change(self.whitened, V),
            -np.sum(V * (self.second_moment + self.metric.compute_ridge_term(V) / 2)) / 2,
        )
        if self.basis.hidden_count:
            log_weight += (
                compute_hidden_moments(self.hidden_field + self.whitened @ H)[0]
                - self.hidden_moments[0]
            ).sum(1)
            hidden_term = (
                compute_hidden_moments(self.data_field + self.data @ H)[0] - self.data_moments[0]
            )
            data_term += self.clamped.weight @ hidden_term.sum(1) + np.sum(self.prior_gradient * H)
        log_mean_weight = compute_relative_weights(log_weight[subset])[1]
        return StepEvaluation(
            log_weight,
            log_mean_weight + self.basis.origin_statistics @ change,
            data_term - log_mean_weight,
        )

    def build_constraints(self, planes: CuttingPlanes, log_z: float) -> StepConstraints:
        """Return `planes` linearized in step coordinates, at the current model and its `log_z`.

        A step may use only half of each slack, since points near a plane's are unconstrained.
        """
        basis, points = self.basis, planes.points
        whitened = basis.whiten_rows(points[:, : basis.n], points[:, -1])
        normals = basis.compute_statistics(whitened, points[:, basis.n : -1]) - np.outer(
            points[:, -1], self.model_statistics
        )
        normals, slack = (
            self.metric.to_step_gradient(normals),
            planes.compute_slack(self.model, log_z),
        )
        norms = np.linalg.norm(normals, axis=1)
        return StepConstraints(normals / norms[:, None], -np.minimum(slack, slack / 2) / norms)

    def select_step_length(
        self, direction: Array, constraints: StepConstraints, max_length: float
    ) -> float:
        """Backtrack from `max_length` to the multiple of `direction` with the highest gain.

        Steps are projected onto `constraints`, and must meet `_MIN_ESS_FRACTION`. If no step does,
        return 0.
        """
        length, best_length, best_gain = max_length, 0.0, -np.inf
        for _ in range(_MAX_BACKTRACKS):
            step = constraints.project_step(length * direction)
            norm = np.linalg.norm(step)
            if norm < 1.2 * _MAX_STEP_NORM:
                evaluation = self.evaluate_step(step, slice(self.holdout_count, None))
                if evaluation.gain < best_gain:
                    break
                if evaluation.ess_fraction >= _MIN_ESS_FRACTION:
                    best_length, best_gain = length, evaluation.gain
            length *= min(_BACKTRACKING_FACTOR, _MAX_STEP_NORM / norm)
        return best_length
