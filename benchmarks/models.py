"""`pm.sample(step=ReflectiveSlice())` beside nutpie, on one core.

nutpie gets each model in PyMC's own distributions. Each run has a new process and an empty
PyTensor cache. Pass the names of groups or of models to run only those.
"""

import sys
import tempfile
import time
from unittest import mock

import harness
import numpy as np
import whole_models

GROUPS = {
    "whole": whole_models.WHOLE,
    "unseen": whole_models.UNSEEN,
    "images": whole_models.IMAGES,
    "fixed": whole_models.FIXED,
}
MODELS = {name: model for group in GROUPS.values() for name, model in group.items()}
# Those that need no `Potential` are also run in PyMC's own distributions under the step.
ALSO_STOCK = {"regression", "logistic", "hierarchy", "factorisation"}
# A shared machine's speed wanders, so each sampler's seeded run is repeated for this long.
SECONDS = 5


def time_sampling(run_sampler) -> tuple:
    """Return the result of `run_sampler()`, and its CPU seconds apart from compilation.

    Each call of `pm.sample` compiles its functions for the initial point and the trace again.
    """
    import pytensor

    compile_function, began = pytensor.function, time.process_time()

    def compile_untimed(*args, **kwargs):
        nonlocal began
        paused = time.process_time()
        function = compile_function(*args, **kwargs)
        began += time.process_time() - paused
        return function

    with mock.patch.object(pytensor, "function", compile_untimed):
        return run_sampler(), time.process_time() - began


def prepare_step(model, draws: int):
    import pymc as pm

    import pymc_nnbm as nnbm

    step = nnbm.ReflectiveSlice()
    settings = {"cores": 1, "progressbar": False, "compute_convergence_checks": False}
    pm.sample(1, tune=0, step=step, chains=1, **settings)
    point = model.initial_point()

    def run_sampler(seed: int = 0):
        # The first run of a step selects the moves for all later ones. That counts, so it is
        # repeated here.
        for block in step._blocks:
            block._pilot_start = point
        return pm.sample(draws, step=step, chains=2, random_seed=seed, **settings)

    return run_sampler


def prepare_nutpie(model, draws: int):
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    settings = {"chains": 2, "cores": 1, "seed": 0, "progress_bar": False, "save_warmup": False}
    return lambda: nutpie.sample(compiled, draws=draws, **settings)


def measure_model(name: str, sampler: str, stock: bool) -> dict:
    harness.use_cores(1)
    import nutpie  # noqa: F401  (imports are not timed)
    import pymc as pm

    draws, began = 1000 if name in whole_models.IMAGES else 5000, time.process_time()
    with pm.Model() as model:
        judged = MODELS[name](stock=stock)
        run = {"ours": prepare_step, "nutpie": prepare_nutpie}[sampler](model, draws)
        setup_seconds, durations = time.process_time() - began, []
        while sum(durations) < SECONDS:
            idata, seconds = time_sampling(run)
            durations.append(seconds)
    sampling = np.mean(durations)
    values = np.concatenate([idata.posterior[v].values.reshape(2, draws, -1) for v in judged], 2)
    ess = harness.compute_bulk_ess(values)
    return {
        "rate": ess.min() / sampling,
        "wait": setup_seconds + sampling * 1000 / ess.min(),
        "mean": values.mean((0, 1)).tolist(),
        "error": (values.std((0, 1)) / np.sqrt(ess)).tolist(),
    }


def _measure_in_subprocess(*arguments) -> dict:
    with tempfile.TemporaryDirectory() as cache:
        env = harness.ONE_THREAD | {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
        return harness.run_isolated(measure_model, *arguments, env=env)


def compare_samplers(name: str) -> float:
    """Print a model's rows, and return its ratio of rates."""
    peer, ratios = _measure_in_subprocess(name, "nutpie", True), []
    for stock in (False, True)[: 1 + (name in ALSO_STOCK)]:
        ours = _measure_in_subprocess(name, "ours", stock)
        gaps = np.subtract(ours["mean"], peer["mean"]) / np.hypot(ours["error"], peer["error"])
        ratios.append(ours["rate"] / peer["rate"])
        cells = ours["rate"], peer["rate"], ratios[-1], ours["wait"], peer["wait"]
        harness.print_row(name + ", stock" * stock, *cells, np.abs(gaps).max())
    return ratios[0]


def main() -> None:
    for name in sys.argv[1:] or GROUPS:
        harness.print_header(
            "Model",
            "ESS/s",
            "nutpie",
            "Ratio",
            "Seconds to ESS 1,000",
            "nutpie",
            "Largest gap, s.e.",
        )
        ratios = [compare_samplers(model) for model in GROUPS.get(name, [name])]
        print(f"\nGeometric mean for {name}: {np.exp(np.log(ratios).mean()):.1f}x")


if __name__ == "__main__":
    main()
