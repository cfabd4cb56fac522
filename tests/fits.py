"""Helpers for the tests of `NNBM.fit`."""

import numpy as np
import problems

import pymc_nnbm as nnbm
from pymc_nnbm.density.target import Target
from pymc_nnbm.sampling.forward import IndependentSampler

PROBLEM_5D = problems.compound(5, 0.5)[0] + 0.3, np.linspace(-0.5, 2, 5)


def draw_rows(A, b, count, seed=0, upper=np.inf):
    return IndependentSampler(Target.from_arrays(A, b, 0, upper)).draw_independent(
        count, np.random.default_rng(seed)
    )[:, 0]


def fit_model(X, **kwargs):
    return nnbm.NNBM(**{"random_state": 0, **kwargs}).fit(X)


def compute_z_scores(model, A, b):
    upper = np.triu_indices(len(b))
    return np.append(
        (model.A_ - A)[upper] / model.A_stderr_[upper], (model.b_ - b) / model.b_stderr_
    )
