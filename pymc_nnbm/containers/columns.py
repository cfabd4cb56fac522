"""Conversion and validation of input tables, with errors that name the invalid column."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.validation import inputs
from pymc_nnbm.validation.labels import wrap_table


def convert_table(X: Any) -> Any:
    """Return a polars, pyarrow or similar table as a pandas DataFrame, and other `X` unchanged."""
    if (table := wrap_table(X)) is None:
        return X
    return pd.DataFrame({column.name: column.to_numpy() for column in table.iter_columns()})


def to_container_like(X: Any, values: Array) -> Any:
    """Return `values` (rows, n) in the container type of `X`, with the labels of `X`."""
    if (frame := wrap_table(X)) is not None:
        return nw.from_numpy(values, frame.columns, backend=frame.implementation).to_native()
    return pd.DataFrame(values, X.index, X.columns) if isinstance(X, pd.DataFrame) else values


def parse_sample_weight(sample_weight: Any, row_count: int) -> Array:
    """Validate `sample_weight` and return it as an array (row_count,). Labels are ignored."""
    if sample_weight is None:
        return np.ones(row_count)
    weight = inputs.validate_array("sample_weight", np.asarray(sample_weight))
    if weight.shape not in ((), (row_count,)):
        raise ValueError(
            f"sample_weight has shape {weight.shape}, but X has {row_count} rows. "
            "Pass one weight per row."
        )
    if (weight < 0).any():
        raise ValueError(
            f"sample_weight is negative in row {np.argmax(weight < 0)}. Weights must be >= 0."
        )
    if not weight.any():
        raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
    return weight + np.zeros(row_count)


def to_numeric(X: Any) -> Any:
    """Return `X` as an array or a pandas DataFrame, with every type of missing value as NaN.

    Raise ValueError for a non-numeric column. The other checks are left to scikit-learn.
    """
    if sparse.issparse(X):
        return X.toarray()
    X = convert_table(X)
    if not isinstance(X, pd.DataFrame):
        array = np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else np.asarray(X)
        if array.dtype.kind not in "OUS" or array.ndim != 2:
            return array if np.ma.isMaskedArray(X) else X
        return to_numeric(pd.DataFrame(array)).to_numpy()
    columns = []
    for name, column in X.items():
        try:
            if column.dtype.kind in "Mmc":
                raise ValueError(f"its dtype is {column.dtype}")
            columns.append(column.to_numpy(dtype=float, na_value=np.nan))
        except ValueError as error:
            raise ValueError(
                f"Column {name!r} is not numeric ({error}). Drop or encode it."
            ) from None
    return pd.DataFrame(np.reshape(columns, X.shape[::-1]).T, X.index, X.columns)


def _find_first_invalid(invalid: Array) -> tuple[int, int]:
    """Return the row and column of the first True in the mask `invalid`, in column-major order."""
    column = int(invalid.any(0).argmax())
    return int(invalid[:, column].argmax()), column


def check_finite(X: Array, names: Sequence[Any]) -> None:
    """Raise ValueError if `X` has an infinite value. `names` are the column labels."""
    if np.isinf(X).any():
        row, column = _find_first_invalid(np.isinf(X))
        raise ValueError(
            f"Column {names[column]!r} is infinite in row {row}. Drop the row, or mark the value "
            "as missing with NaN."
        )


def clip_rounding_errors(X: Array, lower: Array, upper: Array) -> Array:
    """Return `X` with values clipped that exceed a finite range by at most 1e-6 of its width.

    A scaler's rounding error can produce such values.
    """
    width, clipped = upper - lower, np.clip(X, lower, upper)
    return np.where(np.abs(X - clipped) <= 1e-6 * np.where(width < np.inf, width, 0), clipped, X)


def check_within_bounds(X: Array, lower: Array, upper: Array, names: Sequence[Any]) -> None:
    """Raise ValueError if `X` has a value outside [`lower`, `upper`]."""
    outside = (lower > X) | (upper < X)
    if outside.any():
        row, column = _find_first_invalid(outside)
        negative = X[row, column] < 0 == lower[column]
        raise ValueError(
            f"{'Negative values in data' if negative else 'Values outside the bounds'}: column "
            f"{names[column]!r} is {X[row, column]:.15g} in row {row}, outside "
            f"[{lower[column]:.15g}, {upper[column]:.15g}]. Correct it, or change lower and upper."
        )


def check_nonconstant(X: Array, names: Sequence[Any]) -> None:
    """Raise ValueError if a column of `X` is constant or entirely NaN."""
    low, high = np.fmin.reduce(X), np.fmax.reduce(X)
    constant = np.flatnonzero(~(high - low > 1e-13 * np.abs(high)))
    if constant.size:
        listed = ", ".join(repr(names[column]) for column in constant[:20])
        raise ValueError(
            f"{'Column' if constant.size == 1 else 'Columns'} {listed}: constant or entirely "
            "missing, so no density can be fitted. Drop such columns from X."
        )
