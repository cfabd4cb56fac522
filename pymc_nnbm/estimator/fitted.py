"""The methods of a fitted `NNBM`: scoring, sampling, imputation, conditioning and PyMC export."""

import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pymc_nnbm.containers import columns
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.learning import missing
from pymc_nnbm.learning.hidden import compute_visible_energy
from pymc_nnbm.learning.table import Units, count_parameters
from pymc_nnbm.normalizer.estimate import estimate_log_z
from pymc_nnbm.sampling.forward import IndependentSampler
from pymc_nnbm.validation import inputs
from pymc_nnbm.validation.labels import Dimension, align_labels

MAX_UNITS = 400

_get_forward_sampler = lru_cache(maxsize=4)(IndependentSampler)


@lru_cache(maxsize=16)
def _estimate_log_z(model: Target) -> float:
    """Return log Z of `model` from a fixed seed. Warn if its standard error exceeds 0.05."""
    result = estimate_log_z(model, np.clip(model.n / 2000, 0.01, 0.025), np.random.default_rng(0))
    if result.stderr > 0.05:
        message = f"log Z, and so every score, has a standard error of {result.stderr:.2g}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result.value


def create_generator(random_state: Any) -> np.random.Generator:
    """Return a Generator for `random_state`. None seeds it from NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        random_state = check_random_state(random_state).randint(2**31)
    return np.random.default_rng(random_state)


def check_unit_count(n: int, hidden_count: int) -> None:
    if n + hidden_count > MAX_UNITS:
        raise ValueError(
            f"{n} columns and {hidden_count} hidden units exceed the limit of {MAX_UNITS} "
            "in total. Reduce the number of columns first, for example with NMF."
        )


class FittedDensity(DensityMixin, BaseEstimator):
    """The methods that need only the learned parameters and the columns' labels and units."""

    A_: Array
    b_: Array
    lower_: Array
    upper_: Array
    random_state: Any
    _shift: Array
    _scale: Array
    _labels: list[Any] | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "A_")

    @property
    def _column_names(self) -> list[Any]:
        return self._labels or list(range(self.n_features_in_))

    @property
    def _n_features_out(self) -> int:
        return len(self.b_) - self.n_features_in_

    @property
    def _n_parameters(self) -> int:
        return count_parameters(self.n_features_in_, self._n_features_out)

    def _validate_table(self, X: Any, *, reset: bool) -> Array:
        """Return `X` as an array (rows, n). Record its labels if `reset`, or else check them."""
        if sparse.issparse(X):
            check_unit_count(X.shape[-1], 0)
        X = columns.to_numeric(X)
        labels = list(X.columns) if isinstance(X, pd.DataFrame) else None
        if reset:
            self._labels = labels
        values = validate_data(
            self,
            X,
            reset=reset,
            dtype=np.float64,
            order="C",
            ensure_all_finite=False,
            ensure_min_samples=1 + reset,
        )
        # scikit-learn compares only string labels.
        if labels and labels != self._column_names and set(labels) == set(self._column_names):
            raise ValueError(
                f"The columns of X must be in the order of the fit: {self._column_names}."
            )
        columns.check_finite(values, self._column_names)
        return values

    def _validate_rows(self, X: Any) -> Array:
        """Return `X` as an array (rows, n), checked against the fitted columns."""
        check_is_fitted(self)
        values, n = self._validate_table(X, reset=False), self.n_features_in_
        return columns.clip_rounding_errors(values, self.lower_[:n], self.upper_[:n])

    def _align_labels(self, **arguments: Any) -> dict[str, Any]:
        """Return `arguments` with their labels in the order of the fitted columns."""
        return align_labels({"X": pd.DataFrame(columns=self._column_names), **arguments})[0]

    def _parse_bounds(self, lower: Any, upper: Any) -> tuple[Array, Array]:
        """Return `lower` and `upper` as arrays (n,), in the order of the fitted columns."""
        aligned = self._align_labels(lower=lower, upper=upper)
        return inputs.validate_bounds(aligned["lower"], aligned["upper"], self.n_features_in_)

    def _build_standard_model(self) -> tuple[Target, Units]:
        """Return the fitted density in standard units, which is well conditioned, and the units."""
        check_is_fitted(self)
        units = Units(self._shift, self._scale)
        return units.to_standard_model(self.A_, self.b_, self.lower_, self.upper_), units

    def _to_joint_rows(self, values: Array) -> Array:
        """Return `values` (rows, n) in standard units, followed by NaN for each hidden unit."""
        padded = np.pad(values, ((0, 0), (0, self._n_features_out)), constant_values=np.nan)
        return Units(self._shift, self._scale).to_standard(padded)

    def score_samples(self, X: ArrayLike) -> Array:
        """Return the log density (rows,) of each row of `X`, or -inf outside the bounds.

        Missing entries are integrated out.
        """
        values = self._validate_rows(X)
        (model, units), n, z = (
            self._build_standard_model(),
            self.n_features_in_,
            self._to_joint_rows(values),
        )
        inside = ~((values < self.lower_[:n]) | (values > self.upper_[:n])).any(1)
        incomplete = np.isnan(values).any(1) & inside
        scores = -compute_visible_energy(model, np.nan_to_num(z[:, :n]))
        scores[incomplete] = missing.compute_log_marginals(model, z[incomplete])
        scores -= _estimate_log_z(model) + ~np.isnan(values) @ np.log(units.scale[:n])
        return np.where(inside, scores, -np.inf)

    def score(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean log density of the rows of `X`, weighted by `sample_weight`."""
        scores = self.score_samples(X)
        weight = columns.parse_sample_weight(sample_weight, len(scores))
        return float(np.average(scores[weight > 0], weights=weight[weight > 0]))

    def aic(self, X: ArrayLike) -> float:
        """Return the Akaike information criterion on `X`. Lower is better."""
        return float(-2 * self.score_samples(X).sum() + 2 * self._n_parameters)

    def bic(self, X: ArrayLike) -> float:
        """Return the Bayesian information criterion on `X`. Lower is better."""
        scores = self.score_samples(X)
        return float(-2 * scores.sum() + np.log(len(scores)) * self._n_parameters)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Array:
        """Return independent draws (n_samples, n). `random_state` defaults to the estimator's."""
        model, units = self._build_standard_model()
        rng = create_generator(self.random_state if random_state is None else random_state)
        z = _get_forward_sampler(model).draw_independent(
            inputs.validate_count("n_samples", n_samples, 1), rng
        )[:, 0]
        return np.clip(units.to_original(z), self.lower_, self.upper_)[:, : self.n_features_in_]

    def _check_within_bounds(self, values: Array) -> Array:
        n = self.n_features_in_
        columns.check_within_bounds(values, self.lower_[:n], self.upper_[:n], self._column_names)
        return values

    def _impute_units(self, values: Array, draws: int | None, random_state: Any) -> Array:
        """Return `values` and the hidden units imputed: (draws or 1, rows, units). See `impute`."""
        model, units = self._build_standard_model()
        rng = create_generator(self.random_state if random_state is None else random_state)
        z = missing.impute_missing(model, self._to_joint_rows(values), draws, rng)
        return np.clip(units.to_original(z), self.lower_, self.upper_)

    def impute(self, X: ArrayLike, draws: int | None = None, random_state: Any = None) -> Any:
        """Replace each NaN in `X` by its conditional mean given the rest of the row, or by draws.

        Returns a table of the type of `X`. With `draws`, returns an array (draws, rows, n), or,
        if `X` is a pandas DataFrame, a DataFrame with the additional outer index level "draw".
        """
        values = self._check_within_bounds(self._validate_rows(X))
        count = None if draws is None else inputs.validate_count("draws", draws, 1)
        incomplete, imputed = np.isnan(values).any(1), np.repeat(values[None], count or 1, 0)
        drawn = self._impute_units(values[incomplete], count, random_state)[
            ..., : self.n_features_in_
        ]
        imputed[:, incomplete] = np.where(np.isnan(values[incomplete]), drawn, values[incomplete])
        if draws is None:
            return columns.to_container_like(X, imputed[0])
        if not isinstance(X, pd.DataFrame):
            return imputed
        return pd.concat(
            {
                draw: columns.to_container_like(X, imputation)
                for draw, imputation in enumerate(imputed)
            },
            names=["draw"],
        )

    def condition(self, given: Mapping[Any, float]) -> Self:
        """Return the fitted model of the remaining columns, conditional on the values in `given`.

        `given` maps column labels to values. Column indices are also accepted, unless the labels
        are numbers. The result supports `sample`, `score`, `impute` and `to_pymc`. Attributes that
        describe the fit, such as the standard errors, are not copied.
        """
        model, units = self._build_standard_model()
        names, n = self._column_names, self.n_features_in_
        values = np.full((1, n), np.nan)
        try:
            given = dict(given)
        except (TypeError, ValueError):
            raise ValueError(
                f"given must be a dict from columns to values, such as {{{names[0]!r}: 1.0}}, "
                f"not {type(given).__name__}."
            ) from None
        for key, value in given.items():
            if np.size(value) != 1:
                raise ValueError(
                    f"given[{key!r}] has {np.size(value)} values, but must be a scalar. Call "
                    "condition once per value, or put the values in rows with NaN and call impute."
                )
            if key not in names and not (key in range(n) and hasattr(self, "feature_names_in_")):
                raise ValueError(f"given has the unknown column {key!r}. The columns are {names}.")
            values[0, names.index(key) if key in names else int(key)] = inputs.validate_array(
                f"Column {key!r}", value
            ).item()
        self._check_within_bounds(values)
        if not np.isnan(values).any():
            raise ValueError("given contains every column. Omit at least one from it.")
        z = self._to_joint_rows(values)
        remaining = np.isnan(z[0])
        conditional = type(self)(**self.get_params())
        conditional._shift, conditional._scale = units.shift[remaining], units.scale[remaining]
        conditional.A_, conditional.b_ = Units(
            conditional._shift, conditional._scale
        ).to_original_parameters(model.condition_on(z, remaining[None]))
        conditional.lower_, conditional.upper_, conditional.n_features_in_ = (
            self.lower_[remaining],
            self.upper_[remaining],
            int(remaining[:n].sum()),
        )
        conditional.lower, conditional.upper = (
            self.lower_[:n][remaining[:n]],
            self.upper_[:n][remaining[:n]],
        )
        conditional._labels = self._labels and [names[i] for i in np.flatnonzero(remaining[:n])]
        if hasattr(self, "feature_names_in_"):
            conditional.feature_names_in_ = self.feature_names_in_[remaining[:n]]
        return conditional

    def to_pymc(self, name: str, *, size: Any = None, dims: Any = None, **kwargs: Any) -> Any:
        """Declare the fitted density as a prior in the current PyMC model.

        Named columns label the last axis: as the last of `dims` if its coords are their names, or
        else as the dimension "<name>_column". `size` or other `dims` add leading axes, `lower` and
        `upper` tighten the bounds, and other `kwargs` go to `RectifiedGaussian`. With hidden
        units, the joint variable is "<name>_joint", and the returned `name` is its visible units.
        """
        import pymc as pm

        from pymc_nnbm.distribution import RectifiedGaussian

        check_is_fitted(self)
        model, n = pm.modelcontext(None), self.n_features_in_
        leading = (dims,) if isinstance(dims, str) else tuple(dims or ())
        column_dim = f"{name}_column"
        if (
            self._labels
            and leading
            and set(model.coords.get(leading[-1]) or ()) == set(self._column_names)
        ):
            column_dim, leading = leading[-1], leading[:-1]
        labeled = {k: kwargs[k] for k in ("observed", "lower", "upper", "initval") if k in kwargs}
        aligned = self._align_labels(
            dims=Dimension(column_dim, model.coords.get(column_dim)), **labeled
        )
        kwargs |= {key: aligned[key] for key in labeled}
        if "shape" in kwargs:
            *size, width = np.atleast_1d(kwargs.pop("shape")).tolist()
            if width != n:
                raise ValueError(f"shape[-1] is {width}, but must match the model's {n} columns.")
        if size is None:
            observed = kwargs.get("observed")
            size = (
                tuple(model.dim_lengths[dim] for dim in leading)
                if observed is None
                else np.shape(observed)[:-1]
            )
        size = (size,) if np.isscalar(size) else tuple(size)
        dimensions = None
        if leading or self._column_names != list(range(n)):
            model.add_coord(column_dim, self._column_names)
            if not leading:
                leading = tuple(f"{name}_dim_{axis}" for axis in range(len(size)))
                for dim, length in zip(leading, size, strict=True):
                    model.add_coord(dim, length=length)
            dimensions = (*leading, column_dim)
        low, high = self._parse_bounds(kwargs.get("lower"), kwargs.get("upper"))
        lower, upper = self.lower_.copy(), self.upper_.copy()
        lower[:n], upper[:n] = np.maximum(lower[:n], low), np.minimum(upper[:n], high)
        kwargs |= {"lower": lower, "upper": upper}
        if not self._n_features_out:
            return RectifiedGaussian(
                name, self.A_, self.b_, shape=(*size, n), dims=dimensions, **kwargs
            )
        if kwargs.get("observed") is not None:
            raise ValueError("observed is not supported if n_hidden > 0. Use score_samples.")
        if np.shape(start := kwargs.get("initval", ()))[-1:] == (n,):
            kwargs["initval"] = np.insert(np.asarray(start, float), [n] * (len(lower) - n), 0.5, -1)
        if dimensions is not None:
            hidden_labels = (f"hidden unit {k}" for k in range(self._n_features_out))
            model.add_coord(f"{name}_unit", [*map(str, self._column_names), *hidden_labels])
            kwargs["dims"] = *leading, f"{name}_unit"
        joint = RectifiedGaussian(f"{name}_joint", self.A_, self.b_, size=size, **kwargs)
        return pm.Deterministic(name, joint[..., :n], dims=dimensions)
