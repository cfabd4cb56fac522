"""The best-first search among candidates, and the schedule that is frozen after it."""

import logging

import numpy as np
import problems
from oracles import assert_mean

import pymc_nnbm as nnbm
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.target import Target
from pymc_nnbm.sampling.adaptation.freezing import freeze_schedule
from pymc_nnbm.sampling.adaptation.pipeline import tune_chain
from pymc_nnbm.sampling.adaptation.selection import Candidate, select_candidate
from pymc_nnbm.sampling.chain import Chain, MoveSchedule
from pymc_nnbm.sampling.moves.exact_hmc import ExactHMC
from pymc_nnbm.sampling.moves.sweep import Sweep
from pymc_nnbm.sampling.moves.trajectories import Gaussian


def test_the_cheapest_candidate_wins_and_a_hopeless_one_is_not_built(caplog):
    target = Target.from_arrays(
        np.linalg.inv(0.999 + 0.001 * np.eye(10)), np.zeros(10), -np.inf, np.inf
    )
    chain = Chain(
        Density.from_target(target),
        MoveSchedule.from_moves(Sweep()),
        np.zeros(10),
        np.random.default_rng(0),
    )
    built = []
    candidates = [
        Candidate.from_schedule(chain, MoveSchedule.from_moves(Sweep(), Sweep())),
        Candidate(lambda _: None),
        Candidate.from_schedule(
            chain, MoveSchedule.from_moves(ExactHMC(Gaussian.from_target(target))), min_cost=100
        ),
        Candidate(built.append, min_cost=1e6),
    ]
    with caplog.at_level(logging.DEBUG, "pymc_nnbm"):
        tuned = select_candidate(chain.density, candidates, chain.position[None])
    assert tuned.chain.schedule.find_move(ExactHMC) and tuned.is_good()
    assert not built and caplog.text.count("Candidate") == 2


def test_tempering_costs_less_once_it_has_shown_that_no_mode_is_missed():
    A, b = problems.competitive(30, 50, 0.03)
    tuned = tune_chain(Target.from_arrays(A, b, 0, np.inf), "auto", np.random.default_rng(0))
    assert freeze_schedule(tuned).cost < tuned.cost / 2
    idata = nnbm.sample(A, b, draws=8000, chains=2, random_seed=0, progressbar=False)
    assert_mean(
        idata.posterior["x"], problems.compute_competitive_means(30, 50, 0.03), min_ess=4000
    )
    early, *_, late = idata.sample_stats["round_trips"].values.reshape(2, 8, -1).sum((0, 2))
    assert early > 2 * late and nnbm.diagnose(idata).ok
