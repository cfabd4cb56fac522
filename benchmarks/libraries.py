"""Libraries that are built on PyMC, inside `use_reflective_slice` and with their own samplers.

It measures those that are installed: run it once with the extra `libraries`, and once with
`causalpy`. Each fit has a new process and an empty PyTensor cache.
"""

import contextlib
import importlib.util
import tempfile
import time
from unittest import mock

import harness
import library_models
import numpy as np


def measure_fit(library: str, sampler: str) -> dict:
    """Return the CPU seconds that `pm.sample` needs for an ESS of 1,000, with its compilation."""
    import nutpie  # noqa: F401  (imports are not timed)
    import pymc as pm

    import pymc_nnbm as nnbm

    sample, durations = pm.sample, []

    def sample_timed(*args, **kwargs):
        began = time.process_time()
        idata = sample(*args, **kwargs)
        durations.append(time.process_time() - began)
        return idata

    context = nnbm.use_reflective_slice if sampler == "ours" else contextlib.nullcontext
    settings = {} if sampler == "ours" else {"nuts_sampler": sampler}
    with context(), mock.patch.object(pm, "sample", sample_timed):
        idata, names, _ = library_models.MODELS[library](**settings)
    draws = np.dstack([idata.posterior[name].values.reshape(2, 1000, -1) for name in names])
    attributes = idata.posterior.attrs | idata.sample_stats.attrs
    ess, sampling = harness.compute_bulk_ess(draws).min(), attributes["sampling_time"]
    # A run with a surplus gets no credit for it, since part of its sampling time is fixed.
    return {"ess": ess, "wait": sum(durations) + sampling * max(1000 / ess - 1, 0)}


def main() -> None:
    columns = "Seconds to ESS 1,000", "PyMC's NUTS", "nutpie", "ESS", "PyMC's NUTS", "nutpie"
    harness.print_header("Library", *columns)
    for library in filter(importlib.util.find_spec, library_models.MODELS):
        runs = []
        for sampler in "ours", "pymc", "nutpie":
            with tempfile.TemporaryDirectory() as cache:
                env = harness.ONE_THREAD | {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
                runs.append(harness.run_isolated(measure_fit, library, sampler, env=env))
        harness.print_row(
            library, *(v.get(k) or v["failed"] for k in ("wait", "ess") for v in runs)
        )


if __name__ == "__main__":
    main()
