"""Sparse images, threads, and the first fit on a machine."""

import os
import tempfile
import time

import harness
import numpy as np
import problems


def time_call(function, repeats: int = 1) -> float:
    """Return the mean wall-clock seconds of `repeats` calls, after one untimed call."""
    function()
    start_time = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start_time) / repeats


def measure_image(size: int) -> dict:
    from deblurring import blurred_posterior, telescope_image

    import pymc_nnbm as nnbm
    from pymc_nnbm.density.density import Density
    from pymc_nnbm.density.target import Target
    from pymc_nnbm.sampling.chain import Chain, MoveSchedule
    from pymc_nnbm.sampling.moves.sweep import Sweep

    A, b, _ = blurred_posterior(telescope_image(size))
    target = Target.from_arrays(A, b, 0, np.inf)
    chain = Chain(
        Density.from_target(target),
        MoveSchedule.from_moves(Sweep()),
        target.corner,
        np.random.default_rng(0),
    )
    sweep, start_time = time_call(lambda: chain.sample_trace(10)) / 10, time.perf_counter()
    draws = (
        nnbm.sample(A, b, draws=100, tune=20, chains=2, random_seed=0, progressbar=False)
        .posterior["x"]
        .values
    )
    elapsed, peak = time.perf_counter() - start_time, harness.get_peak_memory()
    return {
        "cells": [
            A.nnz,
            1e3 * sweep,
            elapsed,
            np.median(harness.compute_bulk_ess(draws[..., ::16])),
            peak,
        ]
    }


def measure_image_model(name: str, side: int) -> dict:
    """Two chains on two cores. PyMC holds each draw three times: x, its transform, and a copy."""
    import pymc as pm
    import whole_models

    import pymc_nnbm as nnbm

    start_time = time.perf_counter()
    with pm.Model():
        variable_names, step = getattr(whole_models, name)(side=side), nnbm.ReflectiveSlice()
        peak_before_sampling = harness.get_peak_memory()
        settings = {"random_seed": 0, "progressbar": False, "compute_convergence_checks": False}
        idata = pm.sample(700, step=step, chains=2, cores=2, **settings)
    elapsed, peak = time.perf_counter() - start_time, harness.get_peak_memory()
    x, *scales = (idata.posterior[v].values for v in variable_names)
    ess = harness.compute_bulk_ess(x).min(), min(harness.compute_bulk_ess(v).min() for v in scales)
    return {"cells": [elapsed, *ess, peak_before_sampling, peak, x.nbytes / 2**20]}


def measure_first_fit() -> dict:
    import pymc as pm
    import whole_models

    import pymc_nnbm as nnbm

    start_time = time.perf_counter()
    with pm.Model():
        whole_models.regression()
        pm.sample(step=nnbm.ReflectiveSlice(), chains=2, cores=1, progressbar=False)
    return {"seconds": time.perf_counter() - start_time}


def measure_two_chains(cores: int) -> dict:
    harness.use_cores(cores)
    import pymc_nnbm as nnbm

    A, b = problems.deconvolution()
    return {
        "seconds": time_call(
            lambda: nnbm.sample(A, b, draws=30_000, chains=2, random_seed=0, progressbar=False)
        )
    }


def main() -> None:
    harness.print_header(
        "Image", "Nonzeros", "ms a sweep", "Seconds for 2 x 100 draws", "Median ESS", "Peak MB"
    )
    for size in 64, 256:
        harness.print_row(f"{size} x {size}", *harness.run_isolated(measure_image, size)["cells"])
    columns = "Seconds", "Least ESS, pixels", "Scales", "Peak MB before draws", "After", "MB of x"
    harness.print_header("Model", *columns)
    for name in "image", "photon_image":
        for side in 64, 128, 256:
            cells = harness.run_isolated(measure_image_model, name, side, timeout=900)["cells"]
            harness.print_row(f"{name}, {side} x {side}", *cells)
    if hasattr(os, "sched_setaffinity"):
        one, two = (harness.run_isolated(measure_two_chains, cores)["seconds"] for cores in (1, 2))
        print(f"\nTwo chains run {one / two:.2f}x as fast on two cores as on one.")
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {
            "NUMBA_CACHE_DIR": cache_directory,
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
        }
        first, later = (
            harness.run_isolated(measure_first_fit, env=environment)["seconds"] for _ in range(2)
        )
    print(f"\nThe first regression takes {first:.1f} s on a new machine, and then {later:.1f} s.")


if __name__ == "__main__":
    main()
