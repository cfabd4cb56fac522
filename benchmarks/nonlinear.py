"""The step beside nutpie on models that are far from quadratic, in bulk and tail ESS.

Both samplers get the same model, on one core. Pass the names of groups or of models to run only
those, and `--seeds` for the number of simulated data sets.
"""

import argparse
import tempfile
import time

import constrained_models
import harness
import models
import nonlinear_models
import numpy as np
import other_models
from scipy.stats import gmean

GROUPS = {
    "nonlinear": nonlinear_models.MODELS,
    "other": other_models.MODELS,
    "constrained": constrained_models.MODELS,
}
MODELS = {name: model for group in GROUPS.values() for name, model in group.items()}
CHAIN_COUNT, DRAW_COUNT = 2, 1000
# nutpie's low-rank adaptation takes minutes past this many unknowns.
MAX_LOW_RANK_DIMENSION = 100


def prepare_step(model) -> dict:
    return {"ours": models.prepare_step(model, DRAW_COUNT)}


def prepare_nutpie(model) -> dict:
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    settings = {"chains": CHAIN_COUNT, "cores": 1, "seed": 0, "draws": DRAW_COUNT}
    settings |= {"progress_bar": False, "save_warmup": False}
    return {
        name: lambda name=name: nutpie.sample(compiled, adaptation=name, **settings)
        for name in ("diag", "low_rank")[: 1 + (compiled.n_dim <= MAX_LOW_RANK_DIMENSION)]
    }


def measure_model(name: str, seed: int, is_peer: bool) -> dict:
    """Return each sampler's ESS per CPU second, its seconds to an ESS of 1,000, and its means."""
    import nutpie  # noqa: F401  (imports are not timed)
    import pymc as pm
    from arviz_stats.base import array_stats

    began, results = time.process_time(), {}
    with pm.Model() as model:
        judged = MODELS[name](seed)
        samplers = (prepare_nutpie if is_peer else prepare_step)(model)
        setup_seconds = time.process_time() - began
        for sampler, run_sampler in samplers.items():
            (idata, seconds), shape = (
                models.time_sampling(run_sampler),
                (CHAIN_COUNT, DRAW_COUNT, -1),
            )
            draws = np.concatenate([idata.posterior[v].values.reshape(shape) for v in judged], 2)
            bulk = array_stats.ess(draws, 0, 1, method="bulk")
            tail = array_stats.ess(draws, 0, 1, method="tail", prob=(0.05, 0.95))
            results[sampler] = {
                "rates": [bulk.min() / seconds, tail.min() / seconds],
                "wait": setup_seconds + seconds * 1000 / bulk.min(),
                "mean": draws.mean((0, 1)).tolist(),
                "error": (draws.std((0, 1)) / np.sqrt(bulk)).tolist(),
            }
    return results


def measure_seeds(name: str, seed_count: int, is_peer: bool) -> dict:
    return {"runs": [measure_model(name, seed, is_peer) for seed in range(seed_count)]}


def measure_samplers(name: str, seed_count: int) -> list[dict]:
    """Return `measure_model` of all samplers for each seed.

    Each side has a new process, whose cache is empty for the first seed.
    """
    sides = []
    for is_peer in False, True:
        with tempfile.TemporaryDirectory() as cache:
            env = harness.ONE_THREAD | {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
            result = harness.run_isolated(
                measure_seeds, name, seed_count, is_peer, env=env, timeout=240 * seed_count
            )
            sides.append(result.get("runs", [result] * seed_count))
    return [ours | peer for ours, peer in zip(*sides, strict=True)]


def compare_samplers(name: str, seed_count: int) -> float:
    """Print one row of geometric means over the seeds, and return the ratio to nutpie's default."""
    runs = measure_samplers(name, seed_count)
    if failures := [run["failed"] for run in runs if "failed" in run]:
        harness.print_row(name, ", ".join(failures))
        return np.nan

    def collect_values(sampler: str, key: str) -> np.ndarray:
        return np.array([run[sampler][key] for run in runs])

    ratios = (collect_values("ours", "rates") / collect_values("diag", "rates")).min(1)
    gaps = collect_values("ours", "mean") - collect_values("diag", "mean")
    gaps /= np.hypot(collect_values("ours", "error"), collect_values("diag", "error"))
    rates = (
        " / ".join(map(harness.format_number, gmean(collect_values(v, "rates"))))
        if v in runs[0]
        else ""
        for v in ("ours", "diag", "low_rank")
    )
    waits = (runs[0][v]["wait"] for v in ("ours", "diag"))
    harness.print_row(name, *rates, gmean(ratios), ratios.min(), *waits, np.abs(gaps).max())
    return gmean(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GROUPS))
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    columns = "Model", "Bulk / tail ESS/s", "nutpie", "nutpie, `low_rank`", "Ratio", "Worst seed"
    for group in arguments.names:
        harness.print_header(*columns, "Seconds to ESS 1,000", "nutpie", "Largest gap, s.e.")
        ratios = [compare_samplers(v, arguments.seeds) for v in GROUPS.get(group, [group])]
        print(f"\nGeometric mean for {group}: {gmean(ratios):.1f}x")


if __name__ == "__main__":
    main()
