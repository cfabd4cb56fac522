"""Uniform fluxes of the metabolic network iJO1366, beside hopsy with its rounding.

The network (Orth et al. 2011) comes from the cobra package. It has 2,583 reactions under S v = 0.
Pass "ours" or "hopsy" to run only that sampler.
"""

import sys
import time

import harness
import numpy as np

DRAW_COUNT, TIMEOUT = 1000, 900


def load_network() -> tuple:
    """Return the stoichiometric matrix S, and the lower and upper bounds of the fluxes."""
    import cobra

    model = cobra.io.load_model("iJO1366")
    bounds = np.array([reaction.bounds for reaction in model.reactions])
    return cobra.util.create_stoichiometric_matrix(model), *bounds.T


def summarize_run(draws, setup_seconds: float, sampling_seconds: float) -> dict:
    ess = harness.compute_bulk_ess(draws[..., np.ptp(draws, axis=(0, 1)) > 0]).min()
    return {
        "setup": setup_seconds,
        "ess": ess,
        "wait": setup_seconds + sampling_seconds * 200 / ess,
    }


def measure_ours() -> dict:
    """Set-up, which includes the selection of moves, is timed as a call that makes one draw."""
    from scipy import sparse
    from scipy.optimize import LinearConstraint

    import pymc_nnbm as nnbm

    S, lower, upper = load_network()
    settings = {"lower": lower, "upper": upper, "chains": 2, "random_seed": 0, "progressbar": False}
    settings["constraints"] = LinearConstraint(sparse.csr_array(S), 0, 0)
    durations = []
    for draw_count in 1, DRAW_COUNT:
        began = time.process_time()
        idata = nnbm.sample(sparse.csr_array((len(lower),) * 2), draws=draw_count, **settings)
        durations.append(time.process_time() - began)
    return summarize_run(idata.posterior["x"].values, durations[0], durations[1] - durations[0])


def measure_hopsy() -> dict:
    """Coordinate hit-and-run with rounding, thinned as Jadebeck et al. (2023) advise."""
    import hopsy

    (S, lower, upper), began = load_network(), time.process_time()
    identity = np.eye(len(lower))
    problem = hopsy.Problem(np.r_[identity, -identity], np.r_[upper, -lower])
    problem = hopsy.round(hopsy.add_equality_constraints(problem, S, np.zeros(len(S))))
    start, proposal = (
        hopsy.compute_chebyshev_center(problem),
        hopsy.UniformCoordinateHitAndRunProposal,
    )
    chains = [hopsy.MarkovChain(problem, proposal, starting_point=start) for _ in range(2)]
    rngs, setup_seconds = [*map(hopsy.RandomNumberGenerator, (0, 1))], time.process_time() - began
    draws = hopsy.sample(chains, rngs, DRAW_COUNT, thinning=problem.A.shape[1] ** 2 // 6)[1]
    return summarize_run(draws, setup_seconds, time.process_time() - began - setup_seconds)


def main() -> None:
    harness.use_cores(1)
    harness.print_header("Sampler", "Set-up, seconds", "Smallest ESS", "Seconds to ESS 200")
    for name in sys.argv[1:] or ["ours", "hopsy"]:
        measure = {"ours": measure_ours, "hopsy": measure_hopsy}[name]
        result = harness.run_isolated(measure, env=harness.ONE_THREAD, timeout=TIMEOUT)
        harness.print_row(
            name, *(result.get(k, result.get("failed")) for k in ("setup", "ess", "wait"))
        )


if __name__ == "__main__":
    main()
