"""Normal probabilities against SciPy and R's mvtnorm, and a probit against latent variables."""

import logging
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.stats import multivariate_normal

import pymc_nnbm as nnbm
from pymc_nnbm.density.linalg import limit_blas_threads


def time_call(function, *arguments, **keywords):
    start_time = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start_time


def benchmark_field() -> None:
    """Matern 3/2 with range 0.1 and a nugget of 0.01, on a 30 x 30 grid in the unit square."""
    sites = np.stack(np.meshgrid(*[np.linspace(0, 1, 30)] * 2), -1).reshape(-1, 2)
    distance = np.linalg.norm(sites[:, None] - sites, axis=-1) / 0.1
    cov = (1 + distance) * np.exp(-distance) + 0.01 * np.eye(900)
    nnbm.log_probability(cov=cov[:20, :20])
    harness.print_header("Box", "log P", "Stated s.e.", "Seconds", "SciPy's log P", "SciPy seconds")
    for name, lower, upper in ("x >= 0", 0, np.inf), ("[-1, 1]", -1, 1):
        result, seconds = time_call(
            nnbm.log_probability, cov=cov, lower=lower, upper=upper, random_seed=0
        )
        box = {"x": np.full(900, upper), "lower_limit": np.full(900, lower)}
        with limit_blas_threads(), np.errstate(divide="ignore"):
            log_p, scipy_seconds = time_call(
                multivariate_normal.logcdf, **box, cov=cov, maxpts=20_000
            )
        harness.print_row(
            name,
            f"{result.value:.3f}",
            f"{result.stderr:.3f}",
            seconds,
            f"{log_p:.3f}",
            scipy_seconds,
        )


def generate_probit_data(rows: int, n: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    cov = 0.6 ** np.abs(np.arange(n)[:, None] - np.arange(n))
    design = np.column_stack([np.ones(rows), rng.normal(size=rows)])
    mu = design @ rng.normal(0, 0.5, (2, n))
    return design, mu, cov, mu + rng.multivariate_normal(np.zeros(n), cov, rows) > 0


def run_mvtnorm(mu: np.ndarray, cov: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return one row per point count: that count, the seconds, and log P of each row of `y`."""
    with tempfile.TemporaryDirectory() as directory:
        for name, values in {"mu": mu, "cov": cov, "y": y}.items():
            np.savetxt(Path(directory, name), values)
        script = Path(__file__).with_name("mvtnorm.R")
        process = subprocess.run(["Rscript", script, directory], capture_output=True, text=True)
    return np.array([line.split() for line in process.stdout.splitlines()], dtype=float)


def benchmark_rows() -> None:
    _, mu, cov, y = generate_probit_data(500, 5)
    box = {"lower": np.where(y, 0, -np.inf), "upper": np.where(y, np.inf, 0)}
    expected = nnbm.log_probability(mu=mu, cov=cov, **box, tol=1e-4, random_seed=0).value
    mean, chol = pt.matrix(shape=mu.shape), pt.matrix(shape=cov.shape)
    logp = pm.logp(nnbm.MvProbit.dist(mean, chol=chol), y)
    logp_and_gradient = pytensor.function([mean, chol], [logp, *pt.grad(logp.sum(), [mean, chol])])
    value = logp_and_gradient(mu, np.linalg.cholesky(cov))[0]
    nnbm_seconds = (
        time_call(lambda: [logp_and_gradient(mu, np.linalg.cholesky(cov)) for _ in range(100)])[1]
        / 100
    )
    harness.print_header("500 rows of 5 outcomes", "RMS error of a row", "ms", "Ratio")
    harness.print_row("MvProbit", np.sqrt(np.mean((value - expected) ** 2)), 1e3 * nnbm_seconds, 1)
    results = run_mvtnorm(mu, cov, y) if shutil.which("Rscript") else []
    for points, seconds, *log_p in results:
        error = np.sqrt(np.mean((log_p - expected) ** 2))
        harness.print_row(
            f"slpmvnorm, {points:.0f} points", error, 1e3 * seconds, seconds / nnbm_seconds
        )
    if not len(results):
        harness.print_row("slpmvnorm", "needs Rscript with mvtnorm", "", "")


def probit_model(latent: bool) -> pm.Model:
    design, _, _, y = generate_probit_data(200, 3)
    with pm.Model() as model:
        mu = design @ pm.Normal("beta", 0, 2, shape=(2, 3))
        corr = pm.LKJCholeskyCov("packed", n=3, eta=2, sd_dist=pm.LogNormal.dist(0, 0.5))[1]
        pm.Deterministic("rho", corr[np.triu_indices(3, 1)])
        if latent:
            size = pm.HalfFlat("size", shape=y.shape)
            pm.Potential("x", pm.logp(pm.MvNormal.dist(mu, corr), np.where(y, 1, -1) * size))
        else:
            nnbm.MvProbit("y", mu, corr, observed=y)
    return model


def benchmark_probit() -> None:
    harness.print_header(
        "Probit, 200 rows of 3", "Least ESS", "Seconds", "Seconds to an ESS of 1,000"
    )
    means, variances = [], []
    for name, latent, draws in ("MvProbit", False, 1000), ("Latent variables", True, 4000):
        compiled = nutpie.compile_pymc_model(probit_model(latent), var_names=["beta", "rho"])
        options = {"chains": 2, "cores": 1, "seed": 0, "progress_bar": False, "tune": 400}
        nutpie.sample(compiled, draws=2, **options | {"tune": 20})
        warm_up = time_call(nutpie.sample, compiled, draws=2, **options)[1]
        idata, seconds = time_call(nutpie.sample, compiled, draws=draws, **options)
        arrays = [idata.posterior[v].values.reshape(2, draws, -1) for v in ("beta", "rho")]
        x = np.concatenate(arrays, axis=2)
        ess = harness.compute_bulk_ess(x)
        harness.print_row(
            name, ess.min(), seconds, warm_up + (seconds - warm_up) * 1000 / ess.min()
        )
        means.append(x.mean((0, 1)))
        variances.append(x.var((0, 1)) / ess)
    scores = np.abs(means[0] - means[1]) / np.sqrt(sum(variances))
    print(f"\nThe nine posterior means differ by at most {scores.max():.1f} standard errors.")


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    benchmark_field()
    benchmark_rows()
    benchmark_probit()
