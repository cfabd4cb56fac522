"""The spreads and 99% quantiles of `media_mix` over 20 sampler seeds, against a long nutpie run."""

import harness
import models
import nonlinear_models
import numpy as np
import nutpie
import pymc as pm
from arviz_stats.base import array_stats

SEED_COUNT, DRAW_COUNT, REFERENCE_DRAW_COUNT = 20, 1000, 25_000


def stack_draws(idata, names: list[str]) -> np.ndarray:
    return np.dstack([idata.posterior[name].values for name in names])


def summarize_tails(draws: np.ndarray) -> np.ndarray:
    """Return the sd and 99% quantile of each entry, then their standard errors, as (2, 2, n)."""
    estimates = draws.std((0, 1)), np.quantile(draws, 0.99, (0, 1))
    sd_error = array_stats.mcse(draws, 0, 1, method="sd")
    quantile_error = array_stats.mcse(draws, 0, 1, method="quantile", prob=0.99)
    return np.array([estimates, (sd_error, quantile_error)])


def main() -> None:
    with pm.Model() as model:
        names = nonlinear_models.build_media_mix()
        run_sampler = models.prepare_step(model, DRAW_COUNT)
        runs = [models.time_sampling(lambda k=k: run_sampler(k)) for k in range(SEED_COUNT)]
    settings = {"adaptation": "low_rank", "target_accept": 0.97, "tune": 2000, "seed": 0}
    reference = nutpie.sample(
        nutpie.compile_pymc_model(model),
        draws=REFERENCE_DRAW_COUNT,
        chains=4,
        cores=1,
        progress_bar=False,
        **settings,
    )
    expected, reference_error = summarize_tails(stack_draws(reference, names))
    draws = [stack_draws(idata, names) for idata, _ in runs]
    estimates, errors = np.swapaxes(list(map(summarize_tails, draws)), 0, 1)
    pooled, pooled_error = summarize_tails(np.concatenate(draws))
    z = (estimates - expected) / np.hypot(errors, reference_error)
    pooled_z = (pooled - expected) / np.hypot(pooled_error, reference_error)
    harness.print_header("Statistic", "RMS z of one run", "Largest z", "Largest z, all runs pooled")
    for k, name in enumerate(["Standard deviation", "99% quantile"]):
        harness.print_row(
            name, np.mean(z[:, k] ** 2) ** 0.5, abs(z[:, k]).max(), abs(pooled_z[k]).max()
        )
    rates = [harness.compute_bulk_ess(v).min() / run[1] for v, run in zip(draws, runs, strict=True)]
    print(f"\nBulk ESS/s runs from {min(rates):.0f} to {max(rates):.0f}.")


if __name__ == "__main__":
    main()
