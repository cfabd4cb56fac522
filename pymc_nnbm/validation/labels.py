"""Alignment of labeled arguments: pandas, xarray, polars and pyarrow objects."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw

MATRIX_NAMES = "A", "cov", "tau", "chol"
Labels = list[Any]


class Dimension(NamedTuple):
    """The model dimension of the last axis, and its coords if it has any."""

    name: str | None
    coords: Sequence[Any] | None


def wrap_table(value: Any) -> Any:
    """Return `value` as a narwhals DataFrame if it is a table other than pandas', else None."""
    table = nw.from_native(value, pass_through=True)
    return table if isinstance(table, nw.DataFrame) and not hasattr(value, "axes") else None


def get_labels(value: Any, axis: int = -1) -> Labels | None:
    """Return the labels of the last axis of `value`, or of axis -2, or None if it has none."""
    if (table := wrap_table(value)) is not None:
        return table.columns if axis == -1 else None
    if getattr(value, "ndim", 0) < -axis:
        return None
    if hasattr(value, "indexes"):
        return list(value.indexes.get(value.dims[axis], ())) or None
    return list(value.axes[axis]) if hasattr(value, "axes") else None


def find_permutation(source: Labels | None, labels: Labels | None) -> list[int] | None:
    """Return the indices that put `source` in the order of `labels`, or None.

    The result is None unless both hold the same labels, without duplicates.
    """
    indices = {label: index for index, label in enumerate(source or ())}
    if not source or not labels or indices.keys() != set(labels):
        return None
    return (
        [indices[label] for label in labels] if len(source) == len(indices) == len(labels) else None
    )


def _is_default(labels: Sequence[Any]) -> bool:
    return list(labels) == list(range(len(labels)))


def _get_row_labels(value: Any) -> Labels | None:
    """Return the labels of the rows, unless they are the default 0, 1, 2, ..."""
    labels = get_labels(value, -2)
    return None if labels is None or _is_default(labels) else labels


def _reorder_axis(value: Any, indices: list[int], axis: int) -> Any:
    if (table := wrap_table(value)) is not None:
        return table[:, indices].to_native()
    if hasattr(value, "indexes"):
        return value.isel({value.dims[axis]: indices})
    return value.take(indices, value.ndim + axis)


def _collect_labels(arguments: dict[str, Any]) -> dict[str, Labels]:
    """Return the labels that are used for alignment, by argument, in the order of `arguments`."""
    labels_by_name, optional = {}, {"dims"}
    for name, value in arguments.items():
        labels_by_name[name] = (
            list(value.coords or ()) if name == "dims" else get_labels(value) or []
        )
        if name in MATRIX_NAMES:
            labels_by_name[f"{name}.index"] = _get_row_labels(value) or []
            optional.add(f"{name}.index")
    if not (
        explicit := [
            name for name, axis_labels in labels_by_name.items() if not _is_default(axis_labels)
        ]
    ):
        return {}
    expected = set(labels_by_name[min(explicit, key=optional.__contains__)])
    # A default index carries no labels. Coords or a matrix's index may use unrelated labels.
    labels_by_name = {
        name: axis_labels
        for name, axis_labels in labels_by_name.items()
        if (set(axis_labels) == expected or name in explicit)
        and not (name in optional and expected.isdisjoint(axis_labels))
    }
    return labels_by_name if labels_by_name.keys() - {"dims"} else {}


def align_labels(arguments: dict[str, Any]) -> tuple[dict[str, Any], Labels | None]:
    """Return the arguments with their last axes in one order, and the labels in that order.

    The first labeled argument sets the order, and unlabeled arguments are assumed to follow it.
    The entry "dims" holds a `Dimension`, which cannot be reordered.
    """
    aligned, labels_by_name = dict(arguments), _collect_labels(arguments)
    reference, labels = next(iter(labels_by_name.items()), ("", []))
    for name, axis_labels in labels_by_name.items():
        if duplicates := [label for label, count in Counter(axis_labels).items() if count > 1]:
            raise ValueError(
                f"{name} has the duplicate labels {duplicates[:8]}. Make its labels unique, or "
                "pass a plain array."
            )
        if axis_labels == labels:
            continue
        if (indices := find_permutation(axis_labels, labels)) is None:
            unmatched = [
                label
                for label in axis_labels + labels
                if (label in axis_labels) != (label in labels)
            ]
            raise ValueError(
                f"{name} is labeled {axis_labels[:8]}, but {reference} is labeled {labels[:8]}: "
                f"only one of them has {unmatched[:8]}. Give both the same labels, or pass a plain "
                "array."
            )
        if name == "dims":
            raise ValueError(
                f"{reference} is labeled {labels[:8]}, but the dimension "
                f"{arguments[name].name!r} has the order {axis_labels[:8]}. "
                "Give both the same order."
            )
        name, is_row_axis, _ = name.partition(".index")
        aligned[name] = _reorder_axis(aligned[name], indices, -2 if is_row_axis else -1)
    return _align_rows(aligned), labels or None


def _align_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    """Match rows whose labels are a permutation of those of `observed`, or of the first table."""
    names = sorted((name for name in arguments if name not in MATRIX_NAMES), key="observed".__ne__)
    rows = {name: row_labels for name in names if (row_labels := _get_row_labels(arguments[name]))}
    for name, row_labels in rows.items():
        if indices := find_permutation(row_labels, next(iter(rows.values()))):
            arguments[name] = _reorder_axis(arguments[name], indices, -2)
    return arguments
