"""Each sampler as a function of (A, b) that returns draws, CPU seconds and set-up seconds."""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import linalg, optimize

SECONDS = 2.0


def _find_interior_mode(A, b):
    cholesky_factor = linalg.cholesky(A)
    return optimize.nnls(cholesky_factor, linalg.solve_triangular(cholesky_factor, b, trans=1))[
        0
    ] + 0.1 / np.sqrt(np.diag(A))


def run_nnbm(A, b):
    """Sample with defaults except for `draws`. The time includes checks, tuning and warm-up."""
    import pymc_nnbm as nnbm

    def time_sampling(draws, **kwargs):
        start_time = time.process_time()
        idata = nnbm.sample(A, b, draws=draws, random_seed=0, progressbar=False, **kwargs)
        return idata.posterior["x"].values, time.process_time() - start_time

    time_sampling(1, tune=0)  # Loads the kernels.
    setup, (draws, elapsed) = time_sampling(1, tune=0)[1], time_sampling(1000)
    while elapsed < 1:
        draws, elapsed = time_sampling(int(draws.shape[1] * 1.25 / elapsed))
    return draws, elapsed, setup


def run_nutpie(A, b):
    """Run the usual workaround in PyMC. Compilation counts as set-up, and warm-up as sampling."""
    import nutpie
    import pymc as pm

    start_time = time.process_time()
    with pm.Model() as model:
        x = pm.HalfFlat("x", shape=len(b))
        pm.Potential("density", pm.math.dot(x, b - pm.math.dot(A, x) / 2))
    compiled, setup_end_time = nutpie.compile_pymc_model(model), time.process_time()
    trace = nutpie.sample(
        compiled, draws=2000, chains=1, seed=0, progress_bar=False, save_warmup=False
    )
    return (
        trace.posterior["x"].values,
        time.process_time() - setup_end_time,
        setup_end_time - start_time,
    )


def run_tmg_hmc(A, b):
    from tmg_hmc import TMGSampler

    start, start_time = _find_interior_mode(A, b), time.process_time()
    covariance = np.linalg.inv(A)
    sampler = TMGSampler(covariance @ b, (covariance + covariance.T) / 2)
    for bound_normal in np.eye(len(b)):
        sampler.add_constraint(f=bound_normal, c=0.0)
    setup_end_time = time.process_time()
    np.random.seed(0)
    draws = [sampler.sample(start, 10, burn_in=2)]
    while time.process_time() - setup_end_time < SECONDS:
        draws.append(sampler.sample(None, 10, burn_in=0, cont=True))
    return (
        np.concatenate(draws)[None],
        time.process_time() - setup_end_time,
        setup_end_time - start_time,
    )


def run_tmvtnorm(storage, A, b):
    """Run R's Gibbs sampler on the precision, from the mode, with rounding noise in A zeroed."""
    scale = np.sqrt(np.diag(A))
    thresholded = A * (np.abs(A) > 1e-13 * np.outer(scale, scale))
    arrays = {
        "A": thresholded,
        "mean": np.linalg.solve(thresholded, b),
        "start": _find_interior_mode(A, b),
    }
    entries = np.count_nonzero(thresholded) if storage == "sparse" else A.size
    count = max(int(SECONDS * 1e9 / (3 * entries + 100 * len(b))), 1000)
    with tempfile.TemporaryDirectory() as directory:
        for name, array in arrays.items():
            array.tofile(Path(directory, name))
        command = [
            "Rscript",
            Path(__file__).with_name("tmvtnorm.R"),
            directory,
            str(len(b)),
            storage,
            str(count),
        ]
        elapsed = float(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
        return np.fromfile(Path(directory, "x")).reshape(1, count, -1), elapsed, 0.0


SAMPLERS = {
    "pymc_nnbm": run_nnbm,
    "nutpie": run_nutpie,
    "tmg_hmc": run_tmg_hmc,
    "tmvtnorm dense": partial(run_tmvtnorm, "dense"),
    "tmvtnorm sparse": partial(run_tmvtnorm, "sparse"),
}
