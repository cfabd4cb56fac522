"""The time of each public call: the first on a machine, the first in a process, and later ones."""

import itertools
import tempfile
import time
from functools import cache, partial

import harness
import numpy as np
import problems

import pymc_nnbm as nnbm

SIZES = 3, 40, 150
QUIET = {"progressbar": False}


def _make_table(n: int, missing: float = 0.0, rows: int = 1000) -> np.ndarray:
    rng = np.random.default_rng(0)
    X = np.abs(rng.normal(size=(rows, n)) + rng.normal(size=(rows, 1)))
    return np.where(rng.random(X.shape) < missing, np.nan, X)


def _fit_model(n: int) -> "nnbm.NNBM":
    return nnbm.NNBM(random_state=0, **QUIET).fit(_make_table(n))


def _make_gradient_call(compute_logp, start: np.ndarray):
    """Return a call of `logp` and its gradient that compiles once and never repeats a point."""
    import pytensor
    import pytensor.tensor as pt

    compiled, count = [], itertools.count()

    def run_call() -> None:
        if not compiled:
            v = pt.vector(shape=start.shape)
            total = compute_logp(v).sum()
            compiled.append(pytensor.function([v], [total, pt.grad(total, v)]))
        compiled[0](start + 1e-9 * next(count))

    return run_call


def _make_logp(distribution: str, value=None, **parameters):
    import pymc as pm

    def compute_logp(v):
        arguments = {name: v if p is None else p for name, p in parameters.items()}
        return pm.logp(getattr(nnbm, distribution).dist(**arguments), v if value is None else value)

    return compute_logp


def _make_draw_call(A, b):
    import pymc as pm

    draws = nnbm.RectifiedGaussian.dist(A, b, size=1000)
    compiled = cache(lambda: pm.compile([], draws, random_seed=0))
    return lambda: compiled()()


def _make_plot_call(plot, *arguments):
    import matplotlib.pyplot as plt

    def run_call() -> None:
        plot(*arguments)
        plt.gcf().canvas.draw()
        plt.close("all")

    return run_call


def _build_call_factories(n: int) -> dict:
    """Map each table label to a function that prepares the call and returns it."""
    A, b = problems.wishart(n, seed=3)
    ones, m = np.ones(n), min(n, 100)
    cov, signs = (np.eye(m) + 1) / 2, _make_table(m, rows=100) > 1
    sample = partial(nnbm.sample, A, b, random_seed=0, **QUIET)
    sample_ring = partial(nnbm.sample, *problems.ring(max(n, 6)), random_seed=0, **QUIET)
    return {
        "`sample`": lambda: sample,
        "`sample`, a ring of modes": lambda: sample_ring,
        "`log_normalizer`": lambda: partial(nnbm.log_normalizer, A, b),
        "`log_probability`": lambda: partial(nnbm.log_probability, mu=b / n, tau=A),
        "`moments`": lambda: partial(nnbm.moments, A, b),
        "`find_modes`": lambda: partial(nnbm.find_modes, A, b),
        "`mean_field`": lambda: partial(nnbm.mean_field, A, b),
        "`RectifiedGaussian`, logp in x": lambda: _make_gradient_call(
            _make_logp("RectifiedGaussian", A=A, b=b), ones
        ),
        "`RectifiedGaussian`, logp in b": lambda: _make_gradient_call(
            _make_logp("RectifiedGaussian", ones, A=A, b=None), b
        ),
        "`RectifiedGaussian`, 1,000 draws": lambda: _make_draw_call(A, b),
        "`MvProbit`, logp of 100 rows": lambda: _make_gradient_call(
            _make_logp("MvProbit", 1.0 * signs, mu=None, cov=cov), np.zeros(m)
        ),
        "`CensoredMvNormal`, the same": lambda: _make_gradient_call(
            _make_logp("CensoredMvNormal", signs * _make_table(m, rows=100), mu=None, cov=cov),
            np.zeros(m),
        ),
        "`NNBM.fit`, 1,000 rows": lambda: partial(_fit_model, n),
    }


def _build_result_calls(n: int) -> dict:
    """Map labels to calls on a result. Computing that result has loaded their kernels."""
    (A, b), pair = problems.wishart(n, seed=3), problems.wishart(2, seed=3)
    sample = partial(nnbm.sample, random_seed=0, **QUIET)
    idata, modes, model = sample(A, b), sample(*problems.ring(max(n, 6))), _fit_model(n)
    return {
        "`diagnose`, 4,000 draws": partial(nnbm.diagnose, idata),
        "`score_samples`, 1,000 rows": partial(model.score_samples, _make_table(n)),
        "`NNBM.sample`, 1,000 rows": partial(model.sample, 1000),
        "`impute`, 100 rows, 20% missing": partial(model.impute, _make_table(n, 0.2, 100)),
        "`condition`": partial(model.condition, {0: 1.0}),
        "`edges`": model.edges,
        "`plot_draws`, always n = 2": _make_plot_call(nnbm.plot_draws, sample(*pair), *pair),
        "`plot_mode_shares`": _make_plot_call(nnbm.plot_mode_shares, nnbm.diagnose(modes)),
        "`plot_couplings`": _make_plot_call(nnbm.plot_couplings, model),
        "`plot_moments`": _make_plot_call(nnbm.plot_moments, model, _make_table(n)),
    }


def _time_call(run_call) -> float:
    start_time = time.perf_counter()
    run_call()
    return time.perf_counter() - start_time


def measure_first_call(name: str) -> dict:
    return {"seconds": _time_call(_build_call_factories(SIZES[1])[name]())}


def _measure_median_ms(run_call) -> float:
    """Return the median time in ms, excluding a first call that may compile."""
    run_call()
    times = [_time_call(run_call)]
    while sum(times) < 0.2:
        times.append(_time_call(run_call))
    return 1e3 * np.median(times)


def main() -> None:
    sizes = [f"ms, n = {n}" for n in SIZES]
    harness.print_header("Call", "Seconds, first on a machine", "First in a process", *sizes)
    for name in _build_call_factories(SIZES[0]):
        with tempfile.TemporaryDirectory() as directory:
            env = {"NUMBA_CACHE_DIR": directory, "PYTENSOR_FLAGS": f"base_compiledir={directory}"}
            first_call_seconds = [
                harness.run_isolated(measure_first_call, name, env=env)["seconds"] for _ in range(2)
            ]
        harness.print_row(
            name,
            *first_call_seconds,
            *(_measure_median_ms(_build_call_factories(n)[name]()) for n in SIZES),
        )
    harness.print_header("Call on a result", "Seconds, first call", *sizes)
    calls = [_build_result_calls(n) for n in SIZES]
    for name in calls[0]:
        harness.print_row(
            name, _time_call(calls[1][name]), *(_measure_median_ms(v[name]) for v in calls)
        )


if __name__ == "__main__":
    main()
