"""Bridge sampling of log Z for a log-concave target with inequalities.

The initial density has only the bounds, with a Gaussian factor from expectation propagation in
place of each inequality, so the box estimators give its log Z. In the intermediate densities, from
level t = 0 to 1, the factors decay and the relaxed inequalities tighten. Chains at adjacent levels
give the ratio of their integrals by Bennett's acceptance ratio (Meng and Wong 1996), whose terms
are bounded and so have no heavy tail.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pymc_nnbm.approximations.barrier import find_barrier_optimum
from pymc_nnbm.approximations.expectation_propagation import (
    compute_local_sites,
    run_expectation_propagation,
)
from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.support import Inequalities
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_log_mean, compute_relative_weights
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.normalizer.result import COST_LIMIT, LogNormalizer
from pymc_nnbm.sampling.adaptation.pilot import Tuned
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.moves.trajectories import Gaussian

# Standard errors use batch means. A batch is far longer than a tuned chain's autocorrelation time.
_BATCH_SIZE, _MIN_BATCHES = 64, 32
# The next level is the largest at which this fraction of the current pilot draws is effective.
_MIN_EFFECTIVE_FRACTION, _PILOT_DRAWS = 0.2, 256
# Each factor keeps this fraction of its marginal precision, so that the initial density is proper.
_MIN_SITE_FRACTION = 1e-3
_MAX_VALUES = 2**22


class _Bridge(NamedTuple):
    """The intermediate densities between a box-only density (t = 0) and `target` (t = 1).

    The factor for each inequality is exp(gradient y - tau y^2 / 2), where y = F x - mean has the
    standard deviation `sd`.
    """

    target: Target
    inequalities: Inequalities
    mean: Array
    sd: Array
    gradient: Array
    tau: Array

    @classmethod
    def from_target(cls, target: Target, inequalities: Inequalities) -> "_Bridge":
        """Fit the Gaussian factors for `inequalities` by expectation propagation."""
        sites = run_expectation_propagation(
            target, compute_local_sites(target, find_barrier_optimum(target)[0])
        )
        mean = Gaussian.from_target(target, sites.tau, sites.nu).mean
        tau, nu, variance, mean = (v[0, target.n :] for v in (*sites, mean))
        # Half the site precision keeps the factor wide enough for the tail on the feasible side.
        reduced_tau = np.maximum(tau / 2, _MIN_SITE_FRACTION / variance)
        return cls(target, inequalities, mean, np.sqrt(variance), nu - tau * mean, reduced_tau)

    def _relax_inequalities(self, t: float) -> Inequalities:
        """Return the inequalities with their limits widened by -sd log(`t`)."""
        margin = -self.sd * math.log(t)
        return replace(
            self.inequalities,
            lower=self.inequalities.lower - margin,
            upper=self.inequalities.upper + margin,
        )

    def build_intermediate_target(self, t: float) -> Target:
        """Return the intermediate density at level `t` in [0, 1]."""
        target, F = self.target, self.inequalities.dense
        A = target.A + (1 - t) * (F.T * self.tau) @ F
        b = target.b + (1 - t) * (self.gradient + self.tau * self.mean) @ F
        support = replace(target.support, inequalities=self._relax_inequalities(t) if t else None)
        return Target(Matrix.from_array((A + A.mT) / 2), b, support)

    def compute_log_ratio(self, forms: Array, t: float, next_t: float) -> Array:
        """Return the log density ratio of level `next_t` to `t`, at points with F x = `forms`."""
        y, inequalities = forms - self.mean, self._relax_inequalities(next_t)
        inside = ((forms >= inequalities.lower) & (forms <= inequalities.upper)).all(1)
        return np.where(inside, (t - next_t) * (y @ self.gradient - y**2 @ self.tau / 2), -np.inf)

    @property
    def log_constant(self) -> float:
        """The log of the factors at x = 0, which `build_intermediate_target` omits."""
        return -float(self.mean @ (self.gradient + self.tau * self.mean / 2))

    def select_next_level(self, t: float, forms: Array) -> float:
        """Return the largest level that overlaps level `t`, whose draws have F x = `forms`."""
        for next_t in 1 - (1 - t) * (1 - 0.85 ** np.arange(60)):
            ratio = self.compute_log_ratio(forms, t, next_t)
            if (
                ratio.max() > -np.inf
                and np.mean(compute_relative_weights(ratio)[0] ** 2) < 1 / _MIN_EFFECTIVE_FRACTION
            ):
                break
        return float(next_t)


def compute_simplex_log_volume(target: Target) -> float | None:
    """Return the log volume if `target` is uniform on a simplex, and otherwise None.

    The simplex is a corner of the box, cut off by a single one-sided inequality.
    """
    support, inequalities = target.support, target.support.inequalities
    if inequalities is None or support.inequality_count > 1 or target.A.any() or target.b.any():
        return None
    if np.isfinite(inequalities.lower) == np.isfinite(inequalities.upper):
        return None
    sign = 1 if np.isfinite(inequalities.upper) else -1
    f, limit = (
        sign * inequalities.dense[0],
        min(inequalities.upper[0, 0], -inequalities.lower[0, 0]),
    )
    corner = np.where(f > 0, support.lower[0], support.upper[0])
    if not (f.all() and np.isfinite(corner).all()):
        return None
    edges = (limit - f @ corner) / np.abs(f)
    if (edges > support.width[0] * (1 + 1e-12)).any():
        return None
    return float(np.log(edges).sum() - math.lgamma(target.n + 1))


def _compute_bridge_terms(
    bridge: _Bridge, levels: list[float], pilot_log_ratios: list[float], k: int, forms: Array
) -> Array:
    """Return batch means (2, batches) of level `k`'s terms in the ratios to levels k + 1, k - 1."""
    terms = np.ones((2, len(forms)))
    if k + 1 < len(levels):
        terms[0] = expit(
            bridge.compute_log_ratio(forms, levels[k], levels[k + 1]) - pilot_log_ratios[k]
        )
    if k:
        terms[1] = expit(
            pilot_log_ratios[k - 1] - bridge.compute_log_ratio(forms, levels[k - 1], levels[k])
        )
    return terms.reshape(2, -1, _BATCH_SIZE).mean(2)


def estimate_by_bridging(
    target: Target,
    tol: float,
    rng: Rng,
    box_estimator: Callable[[Target, float, Rng], LogNormalizer],
) -> LogNormalizer:
    """Estimate log Z of a single-row `target` with inequalities, to the standard error `tol`.

    `box_estimator` estimates log Z of a target that has only bounds.
    """
    if (log_volume := compute_simplex_log_volume(target)) is not None:
        return LogNormalizer(log_volume, 1e-14 * (target.n + abs(log_volume)), True, "closed form")
    inequalities = target.support.inequalities
    assert inequalities is not None
    bridge, levels, pilot_log_ratios = _Bridge.from_target(target, inequalities), [0.0], []
    tuned: list[Tuned] = [tune_chain(bridge.build_intermediate_target(0), "auto", rng)]
    while levels[-1] < 1:
        forms = inequalities.multiply_vectors(tuned[-1].chain.sample_trace(_PILOT_DRAWS).points)
        levels.append(bridge.select_next_level(levels[-1], forms))
        pilot_log_ratios.append(
            float(compute_log_mean(bridge.compute_log_ratio(forms, *levels[-2:])))
        )
        tuned.append(tune_chain(bridge.build_intermediate_target(levels[-1]), "auto", rng))
    initial = box_estimator(bridge.build_intermediate_target(0), tol / 2, rng)
    max_batches = COST_LIMIT / _BATCH_SIZE / sum(v.cost + 100 for v in tuned)
    batches_per_pass = max(_MAX_VALUES // (_BATCH_SIZE * (target.n + len(bridge.sd))), 1)
    terms, required_batches = np.empty((len(levels), 2, 0)), float(_MIN_BATCHES)
    while terms.shape[2] < required_batches:
        count = _BATCH_SIZE * min(math.ceil(required_batches - terms.shape[2]), batches_per_pass)
        new_terms = [
            _compute_bridge_terms(
                bridge,
                levels,
                pilot_log_ratios,
                k,
                inequalities.multiply_vectors(level_tuning.chain.sample_trace(count).points),
            )
            for k, level_tuning in enumerate(tuned)
        ]
        terms = np.concatenate([terms, new_terms], 2)
        if (batch_count := terms.shape[2]) >= required_batches:
            relative_terms = terms / terms.mean(2, keepdims=True)
            variance = (relative_terms[:, 0] - relative_terms[:, 1]).var(
                1, ddof=1
            ).sum() / batch_count
            max_variance = max(tol**2 - initial.stderr**2, tol**2 / 2)
            required_batches = min(1.2 * batch_count * variance / max_variance, max_batches) * (
                variance > max_variance
            )
    log_forward, log_backward = np.log(terms.mean(2)).sum(0)
    value = (
        initial.value
        + bridge.log_constant
        + sum(pilot_log_ratios)
        + float(log_forward - log_backward)
    )
    stderr = math.sqrt(variance + initial.stderr**2)
    return LogNormalizer(value, stderr, stderr <= tol and all(v.mixes for v in tuned), "bridging")
