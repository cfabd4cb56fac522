"""How correlated successive draws are, judged from a short pilot run."""

import numpy as np

from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.descent import run_coordinate_descent
from pymc_nnbm.kernels.linalg.packed import PackedQuadratic
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.kernels.runtime.pointers import to_struct


def find_slow_directions(target: Target, variance: Array, rng: Rng) -> Array:
    """Return directions (3, n) that sweeps are slow to explore, for a log-concave target.

    One can be spread so thinly over the coordinates that none of them shows it in a short run.
    Noiseless sweeps on the local Gaussian damp everything else.
    """
    target = target.select_rows(slice(1))
    A, precision = target.matrix.runs, np.maximum(1 / variance[:1], target.diagonal)
    first, column, offset = (v.astype(np.int64) for v in A[:3])
    line = np.repeat(np.arange(target.n), np.diff(first))
    on_diagonal = (column <= line) & (line < column + np.diff(offset))
    values, zero = A.values.copy(), np.zeros((1, target.n))
    values[(offset[:-1] + line - column)[on_diagonal]] = precision[0, line[on_diagonal]]
    local = PackedQuadratic(
        A._replace(values=values), precision, zero, zero - np.inf, zero + np.inf
    )
    directions = rng.standard_normal((1, 3, target.n)) / np.sqrt(precision)
    run_coordinate_descent(to_struct(local), directions, 25, 1e-20)
    return directions[0] * precision


def _estimate_correlations(series: Array) -> Array:
    """Return each column's lag-1 autocorrelation, or more if lags 2 and 3 show a slower decay."""
    series = series - series.mean(0)
    spread = np.einsum("ti,ti->i", series, series)
    together = np.array([np.einsum("ti,ti->i", series[k:], series[:-k]) for k in (1, 2, 3)])
    lags = np.divide(together, spread, out=np.ones(together.shape), where=spread > 0)
    lags += 1 / len(series)
    total = np.maximum(lags.sum(0), 0)
    # For a geometric decay, total / (1 + total) is a little under the lag-1 value.
    return np.maximum(lags[0], total / (1 + total))


def estimate_max_correlation(series: Array) -> float:
    """Return the largest lag-1 autocorrelation among the columns of `series`, net of noise.

    The largest of many noisy estimates overstates it, so each half of the run picks the slowest
    columns and the other half measures them.
    """
    series = series.reshape(len(series), -1)
    half = len(series) // 2
    early, late, whole = (_estimate_correlations(v) for v in (series[:half], series[half:], series))
    top = 1 + int(np.log2(series.shape[1]) / 2)
    crossed = (late[np.argsort(early)[-top:]].mean() + early[np.argsort(late)[-top:]].mean()) / 2
    noise = np.sqrt(2 * np.log(series.shape[1]) * max(1 - whole.max() ** 2, 0) / len(series))
    return float(np.clip(max(crossed, whole.max() - noise), 0, 0.99))


def estimate_batch_correlation(series: Array, batch_size: int = 16) -> float:
    """Return the lag-1 autocorrelation that explains the spread of batch means, net of noise.

    A ladder delivers its coldest replicas in rotation, so its draws have far more autocorrelation
    than the first few lags show.
    """
    batches = len(series) // batch_size
    means = series[: batches * batch_size].reshape(batches, batch_size, -1).mean(1)
    excess = np.max(batch_size * means.var(0, ddof=1) / (series.var(0) + 1e-300))
    time = excess / (1 + 2 * np.sqrt(np.log(1 + series.shape[1]) / batches))
    return float(max((time - 1) / (time + 1), 0))


def chains_disagree(draws: Array) -> bool:
    """Return whether half chains of `draws` (chains, draws, n) differ more than mixing ones do."""
    half = draws.shape[1] // 2
    if half < 50:
        return False
    halves = draws[:, : 2 * half].reshape(-1, half, draws.shape[2])
    # Mixing draws would give a ratio of about 2 / half. This is an R-hat of 1.05 in a long run.
    return bool((halves.mean(1).var(0, ddof=1) > (0.1 + 40 / half) * halves.var(1).mean(0)).any())
