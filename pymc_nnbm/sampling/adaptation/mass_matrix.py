"""The warm-up of NUTS: its transform, its mass matrix and its step size.

The inverse mass matrix is the geometric mean of the draws' covariance and the inverse of the
gradients' covariance, which minimizes the Fisher divergence from a standard normal.
"""

import numpy as np

from pymc_nnbm.density.buffers import LogDensityEvaluator
from pymc_nnbm.density.density import Density
from pymc_nnbm.kernels.mcmc.transition import Trace
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.sampling.adaptation.config import CONFIG
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.nuts import NUTS, MassMatrix


def _compute_power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-12) ** exponent @ vectors.T


def fit_mass_matrix(positions: Array, gradients: Array) -> MassMatrix:
    """Return the mass matrix for `positions` (count, dimension) and the `gradients` there."""
    count, dimension = positions.shape
    scale = np.sqrt(positions.std(0) / gradients.std(0))
    fallback = 1 / np.clip(np.abs(gradients).mean(0), 1, None)
    scale = np.where((scale > 0) & (scale < np.inf), scale, fallback)
    samples = np.array([positions / scale, gradients * scale])
    samples -= samples.mean(1, keepdims=True)
    basis = np.linalg.qr(np.concatenate(samples).T)[0]
    # Few draws for each dimension give noisy covariances, which are shrunk to the identity.
    shrinkage = 1e-5 + dimension**2 / (2 * count * (count + dimension))
    projected = samples @ basis
    covariance, precision = projected.mT @ projected / count + shrinkage * np.eye(basis.shape[1])
    root, inverse_root = _compute_power(precision, 0.5), _compute_power(precision, -0.5)
    mean = inverse_root @ _compute_power(root @ covariance @ root, 0.5) @ inverse_root
    variances, directions = np.linalg.eigh(mean)
    mismatch = np.abs(np.log(variances))
    min_ratio = CONFIG.min_variance_ratio * (1 + min(dimension / count, 1) ** 0.5)
    rank = min(np.sum(mismatch > np.log(min_ratio)), CONFIG.max_rank)
    kept = np.argsort(-mismatch)[:rank]
    directions = np.ascontiguousarray((basis @ directions[:, kept]).T)
    return MassMatrix(scale, directions, np.sqrt(variances[kept]) - 1)


@np.errstate(all="ignore")
def fit_nuts(density: Density, points: Array, step_size: float) -> NUTS:
    """Return NUTS with the transform and the mass matrix that suit the draws `points`."""
    size, x = density.size, density.get_x(points)
    distances = np.array([x - density.support.lower, density.support.upper - x])
    distances = distances.reshape(2, len(points), size)
    spread = np.maximum(x.std(0), density.compute_lengths(points[-1])).ravel()
    transformed = distances.min(1) < CONFIG.max_bound_distance * spread
    above, below = np.where(transformed[:, None], np.maximum(distances, 1e-300), 1)
    has_lower, has_upper = transformed
    width = np.where(has_lower & has_upper, above + below, 1)
    positions = points[:, : density.dimension].copy()
    positions[:, :size] = np.where(transformed.any(0), np.log(above / below), positions[:, :size])
    gradients = LogDensityEvaluator(density, points[-1]).compute_gradients(points)
    gradients[:, :size] *= above * below / width
    gradients[:, :size] += (has_lower * below - has_upper * above) / width
    return NUTS(fit_mass_matrix(positions, np.nan_to_num(gradients)), transformed, step_size)


def warm_up_nuts(
    density: Density, points: Array, others: MoveSchedule, rng: Rng, earlier: NUTS | None = None
) -> tuple[NUTS, Trace]:
    """Adapt NUTS in growing windows, from `points` on, in turn with the moves of `others`.

    Given an `earlier` move, `points` are taken to be a long window, and only the last one is run.
    Returns the move and its last window of draws.
    """
    step_size = earlier.step_size if earlier else density.dimension**-0.25
    split_counts = []
    for count, max_depth in CONFIG.nuts_windows[-1 if earlier else 0 :]:
        move = fit_nuts(density, points, step_size)._replace(
            target_acceptance=CONFIG.target_acceptance, max_depth=max_depth
        )
        chain = Chain(density, MoveSchedule.from_moves(move, *others.steps), points[-1], rng)
        trace = chain.sample_trace(count)
        points, (step_size, _, split_count) = trace.points, chain.get_settings(NUTS).tuning.tolist()
        split_counts.append(split_count)
    # Splits show that some region needs short steps, which a chain would be slow to cross.
    step_range = earlier.step_range if earlier else move.step_range
    step_range = CONFIG.wide_step_range if sum(split_counts[-2:]) > 1 else step_range
    return move._replace(step_size=step_size, target_acceptance=0.0, step_range=step_range), trace
