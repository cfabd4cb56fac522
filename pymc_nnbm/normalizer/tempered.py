"""log Z of any target, by bridge sampling (Meng and Wong 1996) from tempered draws.

One bridge links adjacent temperatures of the ladder down to its reference density. Another links
the target directly to the mixture of known modes. Both end at a known integral. Two runs, with
independent mode searches and ladders, each report their more precise bridge, and the standard error
accounts for any disagreement between the runs.
"""

import math

import numpy as np
from scipy.special import log_expit

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_log_mean
from pymc_nnbm.kernels.mcmc.state import COST, ROUND_TRIPS
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.special.univariate import compute_elementwise_moments
from pymc_nnbm.normalizer.result import COST_LIMIT, LogNormalizer
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.chain import MoveSchedule
from pymc_nnbm.sampling.moves.tempering import Tempering

# The number of batch means behind a run's standard error, and the scans in each added batch.
_BATCH_COUNT, _SCANS_PER_BATCH = 16, 48
# With fewer round trips, the ladder's temperatures may not be in equilibrium.
_MIN_ROUND_TRIPS = 12


def _combine_batches(batches: list[Array]) -> tuple[float, float]:
    """Return the estimate and its standard error from `batches` of log bridge terms.

    Each batch is (2, bridges): the log numerator and log denominator of each bridge.
    """
    logs = np.array(batches)
    log_means = compute_log_mean(logs)
    if not np.isfinite(log_means).all():
        return math.nan, math.inf
    sides = np.exp(logs - log_means).sum(2)
    batch_means = np.array(
        [group.mean() for group in np.array_split(sides[:, 0] - sides[:, 1], _BATCH_COUNT)]
    )
    # Mode switches can be slower than a batch, so the variance includes the lag-1 autocovariance.
    batch_means -= batch_means.mean()
    variance = (batch_means @ batch_means + 2 * max(batch_means[1:] @ batch_means[:-1], 0)) / (
        _BATCH_COUNT - 1
    )
    return float((log_means[0] - log_means[1]).sum()), math.sqrt(variance / _BATCH_COUNT)


class _TemperedRun:
    """A tuned chain that records its ladder after every round, since means need no thinning."""

    def __init__(self, target: Target, rng: Rng) -> None:
        tuned = tune_chain(target, "auto", rng, min_trips=0)
        (tempering, _), *other_steps = tuned.chain.schedule.steps
        assert isinstance(tempering, Tempering) and tuned.mixture is not None
        self._ladder, self._mixture, self._rng = tempering.ladder, tuned.mixture, rng
        self._chain = tuned.chain.copy_with_schedule(
            MoveSchedule.from_moves(
                tempering._replace(recorded_scan_count=_SCANS_PER_BATCH), *other_steps
            )
        )
        self._evaluator = LogDensityEvaluator(self._chain.density, self._chain.position)
        box = target.support.shift_origin(self._ladder.mean)
        self._reference_log_z = compute_elementwise_moments(
            self._ladder.precision, np.zeros(1), box.lower, box.upper
        )[0].sum()
        self._ladder_batches: list[Array] = []
        self._mixture_batches: list[Array] = []
        self.round_trips = self.cost = 0.0
        self._chain.sample_trace(2 * _SCANS_PER_BATCH)

    def extend_batches(self, batch_count: int) -> None:
        """Add batches until there are `batch_count`, or until the cost budget is exhausted."""
        mixture, half_spacing, rng = self._mixture, np.diff(self._ladder.beta) / 2, self._rng
        weight, mixture_log_mass = (
            mixture.components.weight[0],
            np.logaddexp.reduce(mixture.log_mass[0]),
        )
        while len(self._ladder_batches) < _BATCH_COUNT or (
            len(self._ladder_batches) < batch_count and not self.is_over_budget
        ):
            points, counts, _ = self._chain.sample_trace(_SCANS_PER_BATCH)
            self.round_trips += counts[:, ROUND_TRIPS].sum()
            self.cost += counts[:, COST].sum()
            excess = self._chain.get_settings(Tempering).log_density_ratios[:, 0]
            log_forward, log_backward = (
                compute_log_mean(half_spacing * excess[:, :-1]),
                compute_log_mean(-half_spacing * excess[:, 1:]),
            )
            self._ladder_batches.append(
                np.array([log_forward + self._reference_log_z / len(log_forward), log_backward])
            )
            component_indices = rng.choice(len(weight), size=(_SCANS_PER_BATCH, 1), p=weight)
            proposed, drawn = (
                mixture.compute_log_ratios(self._evaluator, points, v, rng)
                for v in (component_indices, None)
            )
            sides = log_expit(proposed - mixture_log_mass), log_expit(mixture_log_mass - drawn)
            self._mixture_batches.append(
                np.array(
                    [compute_log_mean(sides[0]) + mixture_log_mass, compute_log_mean(sides[1])]
                )
            )

    @property
    def is_over_budget(self) -> bool:
        return self.cost > COST_LIMIT / 2

    def estimate_log_z(self) -> tuple[float, float, str]:
        """Return the value, standard error and method name of the more precise bridge."""
        ladder_estimate = *_combine_batches(self._ladder_batches), "stepping stones"
        mixture_estimate = *_combine_batches(self._mixture_batches), "bridge to the modes"
        # A bridge between densities with little overlap underestimates its standard error.
        return (
            mixture_estimate
            if mixture_estimate[1] < min(ladder_estimate[1], 0.2)
            else ladder_estimate
        )


def _compute_log_z_upper_bound(target: Target) -> float:
    """Return an upper bound on log Z, possibly infinite, from a diagonal D with A - D >= 0."""
    box = target.support
    midpoint = np.where(
        box.is_bounded, np.nan_to_num(box.lower / 2) + np.nan_to_num(box.upper / 2), 0
    )
    scale = 1 / target.length[0]
    min_eigenvalue = np.linalg.eigvalsh(target.A[0] / np.outer(scale, scale))[0]
    gradient, box = target.b - target.multiply_vectors(midpoint), box.shift_origin(midpoint)
    log_z = compute_elementwise_moments(min_eigenvalue * scale**2, gradient, box.lower, box.upper)[
        0
    ].sum()
    return float(log_z - target.compute_energy(midpoint)[0])


def estimate_by_tempering(target: Target, tol: float, rng: Rng) -> LogNormalizer:
    """Estimate log Z of a centered, single-row `target` to the standard error `tol`."""
    runs, batch_count = [_TemperedRun(target, child) for child in rng.spawn(2)], _BATCH_COUNT
    while True:
        for run in runs:
            run.extend_batches(batch_count)
        (first, first_error, method), (second, second_error, _) = (
            run.estimate_log_z() for run in runs
        )
        value, stderr = (first + second) / 2, math.hypot(first_error, second_error) / 2
        # A difference far above the standard error means that the runs have missed some mass.
        agree = abs(first - second) < 7 * stderr + 1e-9
        round_trips = min(run.round_trips for run in runs)
        if (agree and stderr <= tol and round_trips >= _MIN_ROUND_TRIPS) or all(
            v.is_over_budget for v in runs
        ):
            break
        growth = max(1.3 * (stderr / tol) ** 2, 1.2 * _MIN_ROUND_TRIPS / (round_trips + 1), 1.3)
        batch_count = math.ceil(batch_count * min(growth, 8))
    if not agree or round_trips < _MIN_ROUND_TRIPS:
        # Only the upper bound that A implies then limits the missed mass.
        value = max(first, second)
        stderr = max(
            (_compute_log_z_upper_bound(target) - value) / 2, abs(first - second), stderr, 2 * tol
        )
    return LogNormalizer(value, stderr, stderr <= tol, method)
