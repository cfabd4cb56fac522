"""Linear constraints: five problems against hopsy and tmg_hmc, and unmixing against nutpie."""

import sys
import time

import harness
import numpy as np
from constrained_problems import PROBLEMS, REFERENCES
from scipy.optimize import LinearConstraint

import pymc_nnbm as nnbm

SECONDS = 4.0


def ours(A, b, F, g, inside):
    """Sample with defaults except for `draws`. The time includes checks, tuning and warm-up."""

    def time_sampling(draws):
        start_time = time.process_time()
        arguments = {"lower": None, "constraints": LinearConstraint(F, g), "progressbar": False}
        x = nnbm.sample(A, b, draws=draws, random_seed=0, **arguments).posterior["x"].values
        return x, time.process_time() - start_time

    time_sampling(1)  # Loads the kernels.
    draws, elapsed = time_sampling(1000)
    while elapsed < 1:
        draws, elapsed = time_sampling(int(draws.shape[1] * 1.25 / elapsed))
    return draws, elapsed


def _sample_until_timeout(draw_batch):
    """Call `draw_batch` for `SECONDS`. Return the last 90% of the draws and of the time.

    Set-up time is excluded.
    """
    start_time, draws = time.process_time(), []
    while time.process_time() - start_time < SECONDS:
        draws.append(draw_batch())
    draws = np.concatenate(draws)
    return draws[None, len(draws) // 10 :], 0.9 * (time.process_time() - start_time)


def _compute_normal_parameters(A, b, inside):
    """Return a mean and covariance. A singular A gets a ridge far wider than the region."""
    ridge = 1e-2 * (np.linalg.cond(A) > 1e12)
    covariance = np.linalg.inv(A + ridge * np.eye(len(A)))
    return covariance @ (b + ridge * inside), (covariance + covariance.T) / 2


def hopsy(A, b, F, g, inside):
    import hopsy

    problem = hopsy.Problem(-F, -g, hopsy.Gaussian(*_compute_normal_parameters(A, b, inside)))
    chain = hopsy.MarkovChain(problem, hopsy.TruncatedGaussianProposal, starting_point=inside)
    rng = hopsy.RandomNumberGenerator(seed=0)
    return _sample_until_timeout(lambda: hopsy.sample(chain, rng, n_samples=200, thinning=1)[1][0])


def tmg_hmc(A, b, F, g, inside):
    from tmg_hmc import TMGSampler

    sampler = TMGSampler(*_compute_normal_parameters(A, b, inside))
    for f, limit in zip(F, g, strict=True):
        sampler.add_constraint(f=f, c=-limit)
    np.random.seed(0)
    sampler.sample(inside, 1, burn_in=0)
    return _sample_until_timeout(lambda: sampler.sample(None, 1, burn_in=0, cont=True))


def measure_sampler(name: str, sampler: str) -> dict:
    problem = PROBLEMS[name]()
    draws, elapsed = globals()[sampler](*problem)
    if draws.shape[1] < 8:
        return {"failed": f"under 8 draws in {elapsed:.0f} s"}
    ess, reference_indices = harness.compute_bulk_ess(draws), list(REFERENCES[name])
    mean, sd, error = np.transpose(list(REFERENCES[name].values()))
    x = draws[..., reference_indices]
    return {
        "rate": ess.min() / elapsed,
        "gap": np.max(
            np.abs(x.mean((0, 1)) - mean) / np.hypot(error, sd / np.sqrt(ess[reference_indices]))
        ),
        "spread": np.max(np.abs(x.std((0, 1)) / sd - 1)),
    }


def measure_unmixing(sampler: str, pixels: int = 2000, materials: int = 4, bands: int = 30) -> dict:
    """Each pixel's spectrum mixes those of a few materials, with noise of unknown size."""
    import pymc as pm

    rng, band = np.random.default_rng(0), np.linspace(0, 1, bands)
    spectra = np.exp(-0.5 * ((band - np.linspace(0, 1, materials)[:, None]) / 0.25) ** 2)
    y = rng.dirichlet(np.full(materials, 0.5), pixels) @ spectra
    y += 0.05 * rng.normal(size=y.shape)
    with pm.Model() as model:
        if sampler == "ours":
            flat, sum_to_one = (
                np.zeros((materials, materials)),
                LinearConstraint([1] * materials, 1, 1),
            )
            x = nnbm.RectifiedGaussian("x", flat, constraints=sum_to_one, shape=(pixels, materials))
        else:
            x = pm.Dirichlet("x", np.ones(materials), shape=(pixels, materials))
        pm.Normal("y", x @ spectra, pm.HalfNormal("sigma"), observed=y)
    if sampler == "ours":
        # Both timings exclude compilation and include warm-up.
        step, quiet = nnbm.ReflectiveSlice(model=model), {"compute_convergence_checks": False}
        quiet |= {"progressbar": False, "chains": 1, "random_seed": 0, "model": model}
        pm.sample(1, tune=1, step=step, **quiet)
        start_time = time.process_time()
        idata = pm.sample(1000, step=step, **quiet)
    else:
        import nutpie

        compiled, start_time = nutpie.compile_pymc_model(model), time.process_time()
        idata = nutpie.sample(compiled, chains=1, seed=0, progress_bar=False, save_warmup=False)
    elapsed, sigma = time.process_time() - start_time, idata.posterior["sigma"].values
    ess = min(
        harness.compute_bulk_ess(idata.posterior[name].values).min() for name in ("x", "sigma")
    )
    return {"rate": ess / elapsed, "sigma": f"{sigma.mean():.5f} ± {sigma.std():.5f}"}


def main() -> None:
    names = sys.argv[1:] or [*PROBLEMS, "unmixing"]
    harness.print_header(
        "Problem", "ESS/s", "hopsy", "tmg_hmc", "Gap in means, s.e.", "Gap in spreads"
    )
    for name in (name for name in names if name in PROBLEMS):
        package_result, *peers = (
            harness.run_isolated(
                measure_sampler, name, sampler, timeout=timeout, env=harness.ONE_THREAD
            )
            for sampler, timeout in (("ours", 200), ("hopsy", 60), ("tmg_hmc", 25))
        )
        rates = (v.get("failed") or v["rate"] for v in (package_result, *peers))
        harness.print_row(name, *rates, package_result["gap"], f"{package_result['spread']:.1%}")
    if "unmixing" in names:
        harness.print_header("Unmixing 2,000 pixels", "ESS/s", "Noise")
        for sampler in "ours", "nutpie":
            result = harness.run_isolated(measure_unmixing, sampler, env=harness.ONE_THREAD)
            harness.print_row(sampler, result["rate"], result["sigma"])


if __name__ == "__main__":
    main()
