"""The likelihood of many observed rows, from reweighted draws at one anchor.

With sufficient statistics T(x) and natural parameters eta, the log likelihood of M rows is, up to a
constant, -M log E[exp((eta - eta0)'(T(x) - mean T(data)))] for x drawn at the anchor eta0 (Geyer
and Thompson 1992). Its error grows with M, but so does the concentration of the posterior. Most of
that error is in the draws' mean, which therefore comes from many more draws than are kept.
"""

import logging
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_nnbm.compiler.analysis.folding import MutableArray
from pymc_nnbm.compiler.normalizers.parents import TermEstimator
from pymc_nnbm.density.copositivity import NotNormalizableError
from pymc_nnbm.density.weights import compute_log_mean
from pymc_nnbm.distributions.log_density import Parameters
from pymc_nnbm.distributions.scale import INTERPRETED, get_fixed_value, split_fixed_terms
from pymc_nnbm.distributions.variable import build_draws
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.normalizer.score_matching import match_scores

_KEPT_DRAW_COUNT = 8192
# The mean of this many draws for each row shifts the posterior by 0.07 standard deviations.
_DRAWS_PER_ROW = 200
# Reweighting is trusted up to this variance of the log weights. A penalty starts there.
_MAX_VARIANCE = 1.0
# The anchor moves until the log weights at the posterior mode have less than this variance.
_ANCHOR_VARIANCE = 0.02
# At this many draws far from the anchor, an independent estimate of one row's log likelihood, with
# the first standard error, must be within the second of the reweighted one.
_CHECK_COUNT, _CHECK_ERROR, _MAX_CHECK_GAP = 4, 0.1, 0.6
_MAX_HALVINGS = 10


class Anchor(NamedTuple):
    """The `statistics` (size, count) of draws at `theta` and `eta`, minus those of the data's mean.

    Before any draws they are zero, and `eta` and `covariance` describe a rough fit to the data.
    """

    theta: Array
    eta: Array
    statistics: Array
    covariance: Array
    is_precise: bool = False
    is_checked: bool = False


def build_exponential_family(parameters: Parameters, x: Any) -> tuple[Any, Any]:
    """Return eta (size,) and T (size, rows) for the rows `x`, with log density eta'T - log Z."""
    A, n = parameters.matrix.dense, parameters.size
    b = A @ parameters.location if parameters.centered else parameters.location
    if (terms := split_fixed_terms(A)) is not None:
        eta = pt.stack([scale for scale, _ in terms])
        statistics = pt.stack([-(x * (x @ matrix)).sum(1) / 2 for _, matrix in terms])
    else:
        i, j = np.triu_indices(n)
        eta, statistics = A[i, j], (x[:, i] * x[:, j] * np.where(i == j, -0.5, -1.0)).T
    return pt.concatenate([eta, b]), pt.concatenate([statistics, x.T])


class ReweightedTerm:
    """The log likelihood of the rows `data` under `parameters`, as `estimator` estimates it."""

    uses_optimizer = True

    def __init__(self, estimator: TermEstimator, parameters: Parameters, data: Array) -> None:
        self.parents, self._estimator, self._row_count = estimator.parents, estimator, len(data)
        rows, seed = pt.tensor(shape=(None, data.shape[1]), dtype="float64"), pt.lvector()
        self._eta, statistics = build_exponential_family(parameters, rows)
        self._compute_statistics = pytensor.function([rows], statistics, INTERPRETED)
        self._compute_eta = self.parents.compile_function([self._eta])
        draws = build_draws(parameters, pt.zeros((_KEPT_DRAW_COUNT, data.shape[1])), seed)
        self._draw_rows = self.parents.compile_function([draws], (seed,))
        self._data, self._parameters = data, parameters
        self._data_mean = self._compute_statistics(data).mean(1)
        size = len(self._data_mean)
        arrays = np.zeros(size), np.zeros((size, _KEPT_DRAW_COUNT)), np.zeros((size, size))
        self._arrays = [MutableArray(v.copy()) for v in arrays]
        self.fit = Anchor(np.zeros(self.parents.size), *arrays)

    def build_graph(self) -> Any:
        """Return the log likelihood, up to a constant. It is zero until there is an anchor."""
        anchor_eta, statistics, covariance = self._arrays
        change = self._eta - anchor_eta
        log_weight, variance = change @ statistics, change @ covariance @ change
        total = pt.log(pt.exp(pt.minimum(log_weight, 600)).mean() + 1e-300)
        return -self._row_count * (total + pt.maximum(variance - _MAX_VARIANCE, 0) ** 2)

    def _get_eta(self, theta: Array) -> Array:
        return self._compute_eta(*self.parents.to_inputs(theta))[0]

    def load_fit(self, anchor: Anchor) -> None:
        """Make the graph reweight the draws of `anchor`."""
        self.fit = anchor
        for variable, value in zip(self._arrays, anchor[1:], strict=False):
            variable.array[...] = value

    def _draw_anchor(self, theta: Array, batch_count: int) -> Anchor:
        """Return an anchor at `theta`, whose mean is that of `batch_count` batches of draws."""
        logging.getLogger("pymc").info(
            "Drawing %d rows to estimate log Z near %s = %s (unconstrained).",
            batch_count * _KEPT_DRAW_COUNT,
            self.parents.names,
            np.array2string(theta, precision=3, threshold=6),
        )
        inputs = self.parents.to_inputs(theta)
        batches = (
            self._compute_statistics(*self._draw_rows([k], *inputs)) for k in range(batch_count)
        )
        kept = next(batches)
        mean = np.mean([kept.mean(1), *(v.mean(1) for v in batches)], 0)
        statistics = kept + (mean - kept.mean(1) - self._data_mean)[:, None]
        return Anchor(theta, self._get_eta(theta), statistics, np.cov(kept))

    def initialize_fit(self, theta: Array) -> None:
        """Start at the score matching estimate in a box, and otherwise at `theta` (size,).

        From a remote start, the likelihood can rise toward parameters at which Z is infinite.
        """
        if self._parameters.region is not None:
            return self.load_fit(self._draw_anchor(theta, 1))
        lower, upper = map(get_fixed_value, self._parameters.inputs[-2:])
        eta, hessian = match_scores(self._compute_statistics, self._data, lower, upper)  # type: ignore[arg-type]
        return self.load_fit(
            Anchor(theta, eta, 0 * self.fit.statistics, hessian / _ANCHOR_VARIANCE)
        )

    def _move_anchor(self, theta: Array, batch_count: int) -> Anchor:
        """Return an anchor at `theta`, or else nearer to the present one, where Z is finite."""
        for _ in range(_MAX_HALVINGS):
            with suppress(NotNormalizableError):
                return self._draw_anchor(theta, batch_count)
            theta = (theta + self.fit.theta) / 2
        raise self._make_boundary_error()

    def _make_boundary_error(self) -> RuntimeError:
        return RuntimeError(
            f"Near the posterior of {self.parents.names}, Z becomes infinite or moves to modes far "
            "from the data, so it cannot be estimated from draws near them. Give the variable an "
            "upper bound, or these parameters narrower priors."
        )

    def _check_draws(self, theta: Array, changes: Array) -> None:
        """Raise unless independent estimates at `theta` (count, size) confirm the reweighting."""
        tolerance = _CHECK_ERROR * self._row_count
        reference, *totals = (self._estimator(v, tolerance)[0] for v in (self.fit.theta, *theta))
        expected = -compute_log_mean((changes @ self.fit.statistics).T)
        gaps = (np.array(totals) - reference) / self._row_count - expected
        if not (np.abs(gaps) < _MAX_CHECK_GAP).all():
            raise self._make_boundary_error()

    def refine_fit(self, theta: Array, is_final: bool) -> bool:
        """Move the anchor toward the posterior mode `theta` (1, size), and return whether it moved.

        Once it `is_final`, `theta` holds draws instead. Raise if reweighting does not cover them.
        """
        changes = np.array([self._get_eta(v) for v in theta]) - self.fit.eta
        variances = np.vecdot(changes @ self.fit.covariance, changes)
        if not is_final and not self.fit.is_precise:
            is_near = variances.max() < _ANCHOR_VARIANCE + 4 * changes.shape[1] / _KEPT_DRAW_COUNT
            is_near &= self.fit.statistics.any()
            batch_count = math.ceil(_DRAWS_PER_ROW * self._row_count / _KEPT_DRAW_COUNT)
            anchor = self._move_anchor(theta[0], batch_count if is_near else 1)
            self.load_fit(anchor._replace(is_precise=is_near))
            return True
        if is_final and variances.max() > _MAX_VARIANCE:
            raise RuntimeError(
                f"The {self._row_count} observed rows leave {self.parents.names} too uncertain for "
                "log Z to be estimated from draws at one value. Use narrower priors or more rows."
            )
        if is_final and not self.fit.is_checked:
            farthest = np.argsort(variances)[-_CHECK_COUNT:]
            self._check_draws(theta[farthest], changes[farthest])
            self.fit = self.fit._replace(is_checked=True)
        return False
