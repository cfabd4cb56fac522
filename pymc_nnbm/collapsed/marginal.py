"""An unbiased estimate of the density of the hyperparameters, with x integrated out.

Particles come from the quadratic terms times a Gaussian surrogate of any non-quadratic term, inside
the bounds. Their weights correct for the surrogate, and are zero where an inequality is violated.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.centering import center_target
from pymc_nnbm.density.density import Density, WeightedQuadratic
from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.target import Target
from pymc_nnbm.density.weights import compute_relative_weights
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.normalizer.tilted import build_proposals, draw_replicates, select_proposal
from pymc_nnbm.sampling.adaptation.survey import detect_modes_in_x, survey_density
from pymc_nnbm.sampling.adaptation.warm_up import fit_surrogate
from pymc_nnbm.sampling.chain import Chain
from pymc_nnbm.sampling.moves.surrogate_sweep import BlockColoring

# This gives an error in log Z of about 0.1, which barely lowers the acceptance rate.
_PARTICLE_COUNT = 512
# With fewer effective particles than this, a chain would stick at overestimates.
_MIN_EFFECTIVE_COUNT = 8.0
# The draws of x stored with an estimate, so that x changes even if theta does not.
_STORED_DRAW_COUNT = 16
# log Z cancels the terms without x. Above this magnitude, only their rounding error would remain.
_MAX_TERM_MAGNITUDE = 1e14
_SURROGATE_DRAW_COUNT = 128
# An estimate is unbiased for any sites, and need not be smooth.
_SITE_TOLERANCE = 0.1
UNRESOLVED_MESSAGE = (
    "The posterior could not be computed in float64 at some values of the hyperparameters, which "
    "were rejected. If this recurs, add a small constant to the diagonal of cov or A."
)


class Estimate(NamedTuple):
    """An estimate of log p(`theta`), draws `x` (count, size), and their joint `log_density`.

    `effective_count` is the smallest effective number of particles in any row.
    """

    theta: Array
    log_p: float
    x: Array
    log_density: Array
    effective_count: float


@lru_cache(maxsize=4)
def _get_evaluator(density: Density) -> LogDensityEvaluator:
    return LogDensityEvaluator(density, np.zeros(density.position_length))


class Integrator(NamedTuple):
    """The settings of an estimate, which `from_theta` fits to the conditional at one theta.

    `correction` is the log density that the particles' target lacks: the non-quadratic term minus
    its surrogate, under the inequalities. `proposals` has each row's site fraction, and whether
    its particles are resampled.
    """

    correction: Density | None
    proposals: list[tuple[float, bool]]

    @classmethod
    def from_position(cls, density: Density, position: Array, rng: Rng) -> "Integrator":
        """Return the integrator that suits the hyperparameters in `position`."""
        correction = None
        if density.nonquadratic or density.support.inequalities:
            conditional = fix_hyperparameters(density, position)
            surrogate = _fit_quadratic_surrogate(conditional, position, rng)
            correction = replace(conditional, quadratic=surrogate)
        rows = cls(correction, [])._build_particle_target(density.build_conditional(position))
        choices = (select_proposal(center_target(v).target, rng) for v in rows.iterate_rows())
        return cls(correction, [(v.site_fraction, v.is_heavy_tailed) for v in choices])

    def _build_particle_target(self, target: Target) -> Target:
        if self.correction is None:
            return target
        negated, box = self.correction.quadratic, replace(target.support, inequalities=None)
        assert isinstance(negated, Target)
        A = target.A.toarray() if target.is_sparse else target.A
        return Target(Matrix.from_array(A - negated.A), target.b - negated.b, box)

    def _integrate_row(
        self, target: Target, row: int, theta: Array, rng: Rng
    ) -> tuple[float, Array, Array, float]:
        """Return log Z of one `row`, resampled draws, their corrections and effective count."""
        if not target.is_log_concave:
            raise FloatingPointError(UNRESOLVED_MESSAGE)
        (centered, origin, offset), (fraction, resample) = (
            center_target(target),
            self.proposals[row],
        )
        (proposal,) = build_proposals(centered, fractions=(fraction,), tolerance=_SITE_TOLERANCE)
        ((log_weight, y),) = draw_replicates(proposal, 1, _PARTICLE_COUNT, rng, resample)
        x = target.support.project_point(
            origin + (y.T + proposal.center)[:, np.argsort(proposal.order)]
        )
        correction = np.zeros(_PARTICLE_COUNT)
        if self.correction is not None:
            evaluator = _get_evaluator(self.correction)
            evaluator.position[target.n :] = theta
            correction = evaluator(x[:, None])[0][:, 0]
        if correction.max() == -np.inf:
            return -np.inf, x[:_STORED_DRAW_COUNT], correction[:_STORED_DRAW_COUNT], 0.0
        weight, log_z = compute_relative_weights(log_weight + correction)
        if not np.isfinite(log_z):
            raise FloatingPointError(UNRESOLVED_MESSAGE)
        kept = rng.choice(_PARTICLE_COUNT, _STORED_DRAW_COUNT, p=weight / _PARTICLE_COUNT)
        return log_z + offset[0], x[kept], correction[kept], _PARTICLE_COUNT / np.mean(weight**2)

    def estimate_marginal(self, density: Density, theta: Array, rng: Rng) -> Estimate | None:
        """Return the `Estimate` at `theta`, or None if it is zero.

        Raise `FloatingPointError` if it cannot be computed in float64.
        """
        quadratic = density.quadratic
        assert isinstance(quadratic, WeightedQuadratic)
        try:
            with np.errstate(all="ignore"):
                base_value, weights = quadratic.evaluate_scales(theta)
                constant_terms = base_value + weights @ quadratic.constant
                if not np.isfinite(constant_terms):
                    return None
                if abs(constant_terms) > _MAX_TERM_MAGNITUDE:
                    raise FloatingPointError(UNRESOLVED_MESSAGE)
                target = self._build_particle_target(quadratic.build_target(weights))
                rows = enumerate(target.iterate_rows())
                results = [self._integrate_row(v, row, theta, rng) for row, v in rows]
        except np.linalg.LinAlgError:
            raise FloatingPointError(UNRESOLVED_MESSAGE) from None
        log_z, draws, corrections, counts = zip(*results, strict=True)
        x, log_p = np.stack(draws, axis=1), constant_terms + sum(log_z)
        log_density = constant_terms + sum(corrections) - target.compute_energy(x).sum(1)
        estimate = Estimate(theta, log_p, x.reshape(len(x), -1), log_density, min(counts))
        return estimate if log_p > -np.inf else None


def fix_hyperparameters(density: Density, position: Array) -> Density:
    """Return the density of x alone, with the hyperparameters as conditioning variables."""
    return Density(
        quadratic=density.build_conditional(position),
        rows=density.rows,
        conditioning_count=density.hyperparameter_count,
        nonquadratic=density.nonquadratic,
    )


def _fit_quadratic_surrogate(conditional: Density, position: Array, rng: Rng) -> Target:
    """Return minus a Gaussian fit to the non-quadratic term of `conditional`, or zero for none."""
    A, b = np.zeros((conditional.n, conditional.n)), np.zeros(conditional.n)
    if (term := conditional.nonquadratic) is not None:
        survey = survey_density(conditional, position, position[None], rng)
        chain = Chain(conditional, survey.local._replace(rounds=4), survey.points[-1], rng)
        points = chain.sample_trace(_SURROGATE_DRAW_COUNT).points
        coloring = BlockColoring.from_density(conditional, conditional.n)
        sweep = fit_surrogate(conditional, points, coloring, rng, len(points))
        A = (term.K.T @ sparse.diags_array(sweep.curvature) @ term.K).toarray()
        b = term.K.T @ (sweep.linear_term - sweep.curvature * term.c)
    return Target(Matrix.from_array(-(A + A.T) / 2), -b[None], conditional.support)


def can_integrate(density: Density, position: Array) -> bool:
    """Return whether x has one mode at `position`, in which enough particles are effective."""
    if not (density.nonquadratic or density.support.inequalities):
        return True
    rng, conditional = np.random.default_rng(0), fix_hyperparameters(density, position)
    if density.nonquadratic:
        survey = survey_density(conditional, position, None, rng)
        survey, ladder = detect_modes_in_x(conditional, survey, False, rng)
        if ladder is not None or survey.has_pole:
            return False
    integrator, theta = Integrator.from_position(density, position, rng), position[density.size :]
    estimates = [integrator.estimate_marginal(density, theta, rng) for _ in range(5)]
    return np.median([v.effective_count if v else 0 for v in estimates]) > _MIN_EFFECTIVE_COUNT
