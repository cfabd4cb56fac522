"""`pymc_nnbm.sample` against other samplers, in smallest bulk ESS per CPU second."""

import shutil
import subprocess
import sys
from functools import partial

import harness
import numpy as np
import peers
import problems

DEFINITE = [
    "compound100",
    "compound1000",
    "ar200",
    "wishart100",
    "tail50",
    "deconv200",
    "deconv1000",
]
HELD_OUT = {
    "compound40": partial(problems.compound, 40, 0.6),
    "ar90": partial(problems.ar1, 90, 0.95, -0.2),
    "wishart60": partial(problems.wishart, 60, 7, 0.5),
    "deconv130": partial(problems.deconvolution, 130, 0.02, 5),
}
MULTIMODAL = {
    "ring25": problems.ring,
    "ring100": partial(problems.ring, 100),
    "competitive50": partial(problems.competitive, 50, 50, 0.03),
}
BUILDERS = {name: problems.REFERENCES[name].build for name in DEFINITE} | HELD_OUT | MULTIMODAL
# The better of R's hdtg and TruncatedNormal: recorded on another machine, never run here.
RECORDED = dict(zip(DEFINITE, [28_000, 500, 17_000, 1200, 5500, 167, 0.3], strict=True))
TIMEOUT = 30


def compute_expected_mean(name: str) -> dict:
    """Return the mean over coordinates and its error, computed without a Markov chain."""
    if name in problems.REFERENCES:
        return {"mean": problems.REFERENCES[name].mean, "error": 0.0003}
    if name == "competitive50":
        return {
            "mean": float(problems.compute_competitive_means(50, 50, 0.03).mean()),
            "error": 1e-5,
        }
    if name == "ring100":
        return {"mean": None, "error": 0}
    from pymc_nnbm.density.target import Target
    from pymc_nnbm.normalizer.estimate import estimate_smooth_moments

    mean = estimate_smooth_moments(
        Target.from_arrays(*BUILDERS[name](), 0, np.inf), 10**5
    ).mean.mean()
    return {"mean": float(mean), "error": 0.001}


def measure_sampler(name: str, sampler: str, mean: float | None, error: float) -> dict:
    harness.use_cores(1)
    draws, elapsed, setup = peers.SAMPLERS[sampler](*BUILDERS[name]())
    peak = harness.get_peak_memory()
    if not np.isfinite(draws).all():
        return {"failed": "not finite"}
    coordinate_mean = draws.mean(2)
    stderr = np.hypot(
        coordinate_mean.std() / np.sqrt(harness.compute_bulk_ess(coordinate_mean)[0]), error
    )
    if mean is not None and abs(coordinate_mean.mean() - mean) > 5 * stderr:
        return {"failed": "wrong mean"}
    return {"rate": harness.compute_bulk_ess(draws).min() / elapsed, "setup": setup, "MB": peak}


def has_tmvtnorm() -> bool:
    check = ["Rscript", "-e", "library(tmvtnorm)"]
    return (
        bool(shutil.which("Rscript")) and not subprocess.run(check, capture_output=True).returncode
    )


def plot_rates(rates: dict[str, dict[str, float]]) -> None:
    import matplotlib.pyplot as plt

    fig, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for sampler, marker in zip(peers.SAMPLERS, "osv^<", strict=True):
        ax.plot(
            [row.get(sampler, np.nan) for row in rates.values()], list(rates), marker, label=sampler
        )
    ax.set(xscale="log", xlabel="smallest bulk ESS per CPU second")
    ax.invert_yaxis()
    ax.grid(alpha=0.3)
    fig.legend(loc="outside upper center", ncols=5, frameon=False, columnspacing=0.8)
    fig.savefig(harness.ROOT / "docs" / "samplers.png", dpi=100)


def main() -> None:
    samplers = [name for name in peers.SAMPLERS if "tmvtnorm" not in name or has_tmvtnorm()]
    results, rates, ratios = {}, {}, {}
    harness.print_header("Problem", *samplers, "Ratio to best run", "Recorded R peer")
    for name in sys.argv[1:] or BUILDERS:
        expected = (
            harness.run_isolated(compute_expected_mean, name)
            if name in HELD_OUT
            else compute_expected_mean(name)
        )
        # The other samplers reject an indefinite A.
        applicable = samplers[: 2 if name == "ring25" else 1] if name in MULTIMODAL else samplers
        results[name] = {
            sampler: harness.run_isolated(
                measure_sampler, name, sampler, expected["mean"], expected["error"],
                timeout=600 if sampler == "pymc_nnbm" else TIMEOUT, env=harness.ONE_THREAD,
            )
            for sampler in applicable
        }  # fmt: skip
        rates[name] = {sampler: v["rate"] for sampler, v in results[name].items() if "rate" in v}
        nnbm_rate, *others = rates[name].values()
        if others:
            ratios[name] = nnbm_rate / max(others)
        cells = [results[name].get(sampler, {}) for sampler in samplers]
        harness.print_row(
            name,
            *(v.get("rate", v.get("failed", "")) for v in cells),
            ratios.get(name, ""),
            RECORDED.get(name, ""),
        )
    if reference_names := [name for name in DEFINITE if name in ratios]:
        ratios_with_recorded = [
            min(ratios[name], rates[name]["pymc_nnbm"] / RECORDED[name]) for name in reference_names
        ]
        means = np.exp(
            np.log([[ratios[name] for name in reference_names], ratios_with_recorded]).mean(1)
        )
        print(
            f"\nGeometric mean on the reference problems: {means[0]:.0f}x the best "
            f"peer run, and {means[1]:.1f}x with the recorded ones."
        )
    harness.print_header("Set-up s / peak MB", *samplers)
    for name, row in results.items():
        cells = [row.get(sampler, {}) for sampler in samplers]
        harness.print_row(
            name, *(f"{v['setup']:.2f} / {v['MB']:.0f}" if "rate" in v else "" for v in cells)
        )
    if not sys.argv[1:]:
        plot_rates(rates)


if __name__ == "__main__":
    main()
