"""Priors whose unknown parameters change log Z, under default settings.

Pass the names of models to run only those.
"""

import sys
import tempfile
import time

import harness
import numpy as np
import prior_models
import pymc as pm

SIZES = {
    "normal_process": (30, 100),
    "poisson_process": (30, 200),
    "binomial_process": (30,),
    "monotone_process": (30,),
    "scaled_prior": (500,),
    "ring": (25,),
    "full_couplings": (6,),
}


def measure_sampling(name: str, n: int) -> dict:
    """The seconds include lowering and compiling the model, fitting log Z, and warm-up."""
    with pm.Model() as model:
        getattr(prior_models, f"build_{name}")(n)
        start_time = time.process_time()
        posterior = pm.sample(chains=2, cores=1, random_seed=0, progressbar=False).posterior
    seconds = time.process_time() - start_time
    draws = {rv.name: posterior[rv.name].values for rv in model.free_RVs}
    ess = min(harness.compute_bulk_ess(v).min() for v in draws.values())
    scalars = (f"{k} {np.mean(v):.4g} ({np.std(v):.2g})" for k, v in draws.items() if v.ndim == 2)
    return {"cells": [seconds, ess, ", ".join(scalars)]}


if __name__ == "__main__":
    harness.print_header("Model", "n", "CPU seconds", "Smallest ESS", "Mean (sd)")
    for name in sys.argv[1:] or SIZES:
        for n in SIZES[name]:
            with tempfile.TemporaryDirectory() as cache:
                env = harness.ONE_THREAD | {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
                result = harness.run_isolated(measure_sampling, name, n, env=env)
            harness.print_row(name, n, *result.get("cells") or [result["failed"], "", ""])
