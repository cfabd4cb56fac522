"""Benchmark utilities: a new process for each measurement, and Markdown tables."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def run_isolated(
    function: Callable[..., dict], *arguments, timeout: float = 600, env: dict | None = None
) -> dict:
    """Run `function` in a subprocess. Return its result and peak memory, or {"failed": reason}."""
    module = Path(function.__code__.co_filename).stem
    code = (
        f"import harness, {module}; "
        f"harness.print_result({module}.{function.__name__}(*{arguments!r}))"
    )
    path = os.pathsep.join(str(ROOT / directory) for directory in ("benchmarks", "examples", "."))
    environment = os.environ | {"PYTHONPATH": path} | (env or {})
    try:
        process = subprocess.run(
            [sys.executable, "-c", code],
            env=environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return {"failed": f"no answer in {timeout:g} s"}
    if process.returncode:
        print(process.stderr[-600:], file=sys.stderr)
        return {"failed": "error"}
    return json.loads(process.stdout.splitlines()[-1])


def use_cores(count: int) -> None:
    """Pin this process and its children to `count` cores, where the system allows it."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def get_peak_memory() -> float:
    """Return the peak resident memory in MB of this process or its largest child."""
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def print_result(result: dict) -> None:
    print("\n" + json.dumps({"MB": get_peak_memory(), **result}))


def compute_bulk_ess(draws: np.ndarray, method: str = "bulk") -> np.ndarray:
    """Return the effective sample size of each entry of `draws` (chain, draw, ...)."""
    import arviz as az
    import xarray as xr

    flat = np.reshape(draws, (*draws.shape[:2], -1))
    return az.ess(xr.Dataset({"x": (("chain", "draw", "i"), flat)}), method=method)["x"].values


def format_number(value: float | str) -> str:
    """Format a number to three significant digits. Return a string unchanged."""
    if isinstance(value, str):
        return value
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: float | str) -> None:
    print("| " + " | ".join(map(format_number, cells)) + " |", flush=True)
