"""How often the defaults are accurate on highly multimodal targets, and how often they warn."""

import sys
import time
import warnings

import harness
import multimodal_problems
import numpy as np
import pymc as pm

import pymc_nnbm as nnbm

FAMILIES = {"glass": 30, "competing_tree": 50, "hopfield": 50}


def _is_accurate(x: np.ndarray, mean: np.ndarray, sd: np.ndarray, ess: np.ndarray | int) -> bool:
    """Return whether each mean is within five standard errors.

    A mode with an expected count below one draw is either missed or overweighted, even by
    independent draws. So the error uses the larger of `sd` and the sample standard deviation.
    """
    error = np.maximum(sd, x.std((0, 1))) / np.sqrt(ess)
    return bool((np.abs(x.mean((0, 1)) - mean) < 5 * error).all())


def evaluate_problem(name: str, seed: int) -> tuple[str, str, float, float]:
    """Return the verdicts on the draws and on log Z, the error of log Z and its standard error.

    For the "glass" family, forward draws must also be accurate.
    """
    arguments, log_z, mean, sd = multimodal_problems.permute_and_rescale(
        getattr(multimodal_problems, name)(seed), np.random.default_rng(seed)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = nnbm.sample(**arguments, random_seed=seed, progressbar=False).posterior["x"].values
        warned = bool(caught)
        result = nnbm.log_normalizer(**arguments, tol=0.03, random_seed=seed)
    is_accurate = _is_accurate(x, mean, sd, harness.compute_bulk_ess(x, "mean"))
    if name == "glass":
        x = pm.draw(
            nnbm.RectifiedGaussian.dist(**arguments, size=500),
            random_seed=seed,
            mode="FAST_COMPILE",
        )
        is_accurate &= _is_accurate(x[None], mean, sd, 500)
    error = result.value - log_z
    covered = abs(error) < 4.5 * result.stderr
    return (
        "flagged" if warned else "right" if is_accurate else "wrong",
        "wrong" if not covered else "right" if result.converged else "flagged",
        error,
        result.stderr,
    )


def main() -> None:
    verdicts = "right", "flagged", "wrong"
    harness.print_header(
        "Family",
        "Draws right / flagged / wrong",
        "log Z right / flagged / wrong",
        "Largest error in log Z",
        "Within 2 s.e.",
        "CPU seconds each",
    )
    for name in sys.argv[1:] or FAMILIES:
        start_time = time.process_time()
        draws, log_z, error, stderr = map(
            np.array,
            zip(*(evaluate_problem(name, seed) for seed in range(FAMILIES[name])), strict=True),
        )
        harness.print_row(
            name,
            *(" / ".join(str(np.sum(v == k)) for k in verdicts) for v in (draws, log_z)),
            np.abs(error[log_z != "flagged"]).max(),
            f"{np.mean(np.abs(error) < 2 * stderr):.0%}",
            (time.process_time() - start_time) / len(draws),
        )


if __name__ == "__main__":
    main()
