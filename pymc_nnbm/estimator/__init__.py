"""The scikit-learn estimator."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from pymc_nnbm.containers import columns
from pymc_nnbm.containers.results import open_progress_bar, to_inference_data
from pymc_nnbm.estimator.fitted import FittedDensity, check_unit_count, create_generator
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.learning.edges import select_edges
from pymc_nnbm.learning.fit import maximize_likelihood
from pymc_nnbm.learning.standard_errors import compute_standard_errors
from pymc_nnbm.learning.table import Table, Units
from pymc_nnbm.sampling.adaptation.pipeline import check_moves
from pymc_nnbm.sampling.run import SamplingResult
from pymc_nnbm.validation import inputs


class NNBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, FittedDensity):
    """The nonnegative Boltzmann machine, fitted by Monte Carlo maximum likelihood (Eq. 5 to 9).

    Parameters
    ----------
    n_hidden : int
        The number of hidden units. Each lies in [0, 1], and is coupled only to the columns.
    lower, upper : float or array_like of shape (n,)
        The bounds of each column.
    penalty : float
        The weight, in rows, of a prior that the columns are independent. It also scales a ridge
        penalty on columns whose values mostly lie exactly on a bound. Must be positive.
    init : {"auto", "mean_field"}
        The initial model: the most likely of several unimodal fits, or the paper's mean field.
    moves : {"auto", "billiard", "overrelaxed"}
        The MCMC moves of the particles that estimate the model's moments. "billiard" is the paper's
        sampler. Every option also moves between modes by independence Metropolis.
    max_iter : int
        The maximum number of optimization steps.
    warm_start : bool
        Whether `fit` starts from the previous fit, if that has a higher likelihood than a new
        initial model. The columns and bounds must be unchanged. `n_hidden` may increase.
    progressbar : bool
        Whether a fit that takes more than a few seconds shows a progress bar.
    random_state : int, Generator or RandomState, optional
        None uses NumPy's global state, which `np.random.seed` sets.

    Attributes
    ----------
    A_, b_, lower_, upper_ : ndarray
        The parameters and bounds of the density, for the columns followed by the hidden units.
    A_stderr_, b_stderr_ : ndarray
        Standard errors, which do not assume that the data come from the model.
    converged_ : bool
        Whether the stopping rule was met and independent chains agree with the fit.
    n_iter_ : int
        The number of steps taken.
    history_ : DataFrame
        One row per step, with columns `log_likelihood`, `gain`, `step`, `particles` and `modes`.
    idata_ : DataTree or InferenceData
        Independent tempered chains on the fitted model, for ArviZ and `diagnose`.

    Examples
    --------
    >>> X = np.random.default_rng(0).exponential(size=(500, 2))
    >>> model = NNBM(random_state=0).fit(X)
    >>> model.sample(3).shape, round(model.score(X))
    ((3, 2), -2)
    """

    warm_start = False  # The default, for a pickled model that lacks the attribute.

    def __init__(
        self,
        n_hidden: int = 0,
        *,
        lower: ArrayLike | None = 0.0,
        upper: ArrayLike | None = np.inf,
        penalty: float = 1.0,
        init: str = "auto",
        moves: str = "auto",
        max_iter: int = 300,
        warm_start: bool = False,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.n_hidden = n_hidden
        self.lower = lower
        self.upper = upper
        self.penalty = penalty
        self.init = init
        self.moves = moves
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.progressbar = progressbar
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.input_tags.positive_only = bool(np.all(np.asarray(self.lower) == 0))
        tags.transformer_tags = tags.transformer_tags if self.n_hidden else None
        return tags

    def _check_settings(self) -> None:
        inputs.validate_count("n_hidden", self.n_hidden, 0)
        inputs.validate_count("max_iter", self.max_iter, 1)
        check_moves(self.moves)
        if self.init not in ("auto", "mean_field"):
            raise ValueError(f"init must be 'auto' or 'mean_field', not {self.init!r}.")
        if not inputs.validate_array("penalty", self.penalty) > 0:
            raise ValueError(f"penalty must be positive, not {self.penalty!r}.")
        check_unit_count(self.n_features_in_, self.n_hidden)

    def _get_warm_start(self, X: Any) -> tuple[Array, ...] | None:
        """Return the fitted A, b and bounds if `warm_start` applies to `X`, and otherwise None."""
        if not (self.warm_start and hasattr(self, "A_")):
            return None
        n, bounds = self._validate_rows(X).shape[1], self._parse_bounds(self.lower, self.upper)
        same_box = np.array_equal(bounds, (self.lower_[:n], self.upper_[:n]))
        if (
            not same_box
            or inputs.validate_count("n_hidden", self.n_hidden, 0) < self._n_features_out
        ):
            raise ValueError(
                f"warm_start needs the lower and upper of the previous fit, and n_hidden >= "
                f"{self._n_features_out}. Set warm_start=False to fit from a new initial model."
            )
        return self.A_, self.b_, self.lower_, self.upper_

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit A and b to `X` (rows, n), and return the estimator. NaN is missing at random.

        If every `sample_weight` is an integer, each is the frequency of its row. Otherwise only
        their ratios matter. `y` is ignored.
        """
        previous_fit = self._get_warm_start(X)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        values = self._validate_table(X, reset=True)
        weight = columns.parse_sample_weight(sample_weight, len(values))
        self._check_settings()
        hidden_count, rng = self.n_hidden, create_generator(self.random_state)
        n, (lower, upper) = self.n_features_in_, self._parse_bounds(self.lower, self.upper)
        values = np.where(
            weight[:, None] > 0, columns.clip_rounding_errors(values, lower, upper), np.nan
        )
        columns.check_within_bounds(values, lower, upper, self._column_names)
        columns.check_nonconstant(values, self._column_names)
        has_observations = ~np.isnan(values).all(1)
        values, weight = values[has_observations], weight[has_observations]
        units = Units.from_data(values, weight)
        table = Table.from_data(
            units.to_rounded_standard(values),
            weight,
            units.to_rounded_standard(lower),
            units.to_rounded_standard(upper),
            hidden_count,
            self.penalty,
        )
        warm_start = (
            units.append_hidden_units(len(previous_fit[1]) - n).to_standard_model(*previous_fit)
            if previous_fit
            else None
        )
        with open_progress_bar("Fitting, step", None, self.progressbar, delay=3) as advance_bar:
            result = maximize_likelihood(
                table, self.init, self.moves, self.max_iter, warm_start, rng, advance_bar
            )

        self.lower_, self.upper_ = (
            np.append(lower, np.zeros(hidden_count)),
            np.append(upper, np.ones(hidden_count)),
        )
        log_scale, units = np.log(units.scale).sum(), units.append_hidden_units(hidden_count)
        self._shift, self._scale = units
        self.A_, self.b_ = units.to_original_parameters(result.model)
        self.A_stderr_, self.b_stderr_ = compute_standard_errors(result, table, units, rng)
        self.converged_, self.n_iter_ = result.converged, len(result.history)
        self.history_ = pd.DataFrame(result.history)
        self.history_["log_likelihood"] -= log_scale
        self._draws = np.clip(units.to_original(result.chains.draws), self.lower_, self.upper_)[
            ..., :n
        ]
        self._stats = result.chains.stats
        if not self.converged_:
            remedy = "Raise max_iter, or raise" if self.n_iter_ == self.max_iter else "Raise"
            warnings.warn(
                f"The fit did not converge in {self.n_iter_} steps (max_iter={self.max_iter}). "
                f"{remedy} penalty (currently {self.penalty}), which regularizes the likelihood.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    @property
    def idata_(self) -> Any:
        check_is_fitted(self, "n_iter_", msg="idata_ is set by `fit`. Call `fit` first.")
        return to_inference_data(
            SamplingResult(self._draws, self._stats), self._column_names, equality_count=0
        )

    def edges(self, fdr: float = 0.05) -> pd.DataFrame:
        """Return the pairs of columns with a significant coupling, in order of increasing p-value.

        Parameters
        ----------
        fdr : float
            The false discovery rate: the expected fraction of the returned pairs whose true
            coupling is zero. At 1, every pair is returned.

        Returns
        -------
        DataFrame
            `source` and `target` hold the columns' labels. `coupling` is their entry of A, which
            is negative if they are positively dependent given the others. `stderr` and `p_value`
            are for that entry, without adjustment for multiple testing.

        Examples
        --------
        >>> X = np.random.default_rng(0).gamma(9, size=(500, 3))
        >>> X[:, 2] += X[:, 0]
        >>> NNBM(random_state=0).fit(X).edges(0.01)[["source", "target"]].values.tolist()
        [[0, 2]]
        """
        i, j, p_value = self._select_edges(fdr)
        names = pd.Index(self._column_names, tupleize_cols=False)
        entries = {"coupling": self.A_[i, j], "stderr": self.A_stderr_[i, j], "p_value": p_value}
        return pd.DataFrame({"source": names[i], "target": names[j], **entries})

    def _select_edges(self, fdr: float) -> tuple[Array, Array, Array]:
        check_is_fitted(
            self, "A_stderr_", msg="Edges need the standard errors A_stderr_. Call `fit` first."
        )
        n = self.n_features_in_
        return select_edges(self.A_[:n, :n], self.A_stderr_[:n, :n], fdr)

    def transform(self, X: ArrayLike) -> Array:
        """Return the hidden units' conditional means (rows, n_hidden) given `X` (rows, n)."""
        return self._impute_units(self._check_within_bounds(self._validate_rows(X)), None, None)[
            0, :, self.n_features_in_ :
        ]

    def fit_transform(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Fit to `X`, and return `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)


# As a decorator, `available_if` would be hidden by the wrapper that `set_output` adds.
for _name in "transform", "fit_transform":
    setattr(NNBM, _name, available_if(lambda self: bool(self.n_hidden))(getattr(NNBM, _name)))
