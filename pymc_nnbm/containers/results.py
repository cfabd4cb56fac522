"""Conversion of draws to the installed ArviZ version's container, and the progress bar."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from pymc_nnbm.sampling.run import SamplingResult


def _to_netcdf_labels(labels: Sequence[Any]) -> Any:
    """Return `labels` as netCDF can store them: numbers and times unchanged, others as strings."""
    index = pd.Index(list(labels), tupleize_cols=False)
    storable = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufMm"
    return index.to_numpy() if storable else [str(label) for label in index]


def to_inference_data(
    run: SamplingResult, labels: Sequence[Any] | None = None, **attrs: Any
) -> Any:
    """Return `run` as a DataTree under ArviZ 1, or as an InferenceData under earlier versions.

    `labels` are the coordinates of the last axis of x, and `attrs` are set on both groups.
    """
    chains, draws, *shape = run.draws.shape
    coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
    attrs["inference_library"] = "pymc_nnbm"
    columns: dict[str, Any] = {f"x_dim_{k}": np.arange(size) for k, size in enumerate(shape)}
    *dims, last_dim = *coords, *columns
    if labels is not None:
        columns[last_dim] = _to_netcdf_labels(labels)
    groups = {
        "posterior": xr.Dataset({"x": ((*dims, last_dim), run.draws)}, coords | columns, attrs),
        "sample_stats": xr.Dataset(
            {name: (dims, values) for name, values in run.stats.items()},
            {name: (coords | columns)[name] for name in dims},
            attrs,
        ),
    }
    if version("arviz").startswith("0."):
        import arviz

        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


@contextmanager
def open_progress_bar(
    label: str, total: int | None, enabled: bool, delay: float = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar, shown after `delay` seconds if `enabled`."""
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    bar, display_time = Progress(*columns, console=Console(stderr=True)), time.monotonic() + delay
    task = bar.add_task(label, total=total)

    def advance_bar(step_count: int) -> None:
        bar.advance(task, step_count)
        if enabled and time.monotonic() >= display_time:
            bar.start()

    try:
        advance_bar(0)
        yield advance_bar
    finally:
        if bar.live.is_started:
            bar.stop()
