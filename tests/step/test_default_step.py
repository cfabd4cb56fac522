"""`use_reflective_slice`, which makes the step PyMC's default."""

import numpy as np
import pymc as pm
import pytest
from oracles import assert_mean
from pymc.model.fgraph import clone_model
from stepping import sample_model

import pymc_nnbm as nnbm


def build_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), observed=[1.0])
    return model


def find_step_names(model):
    steps = pm.sampling.mcmc.assign_step_methods(model)[1]
    return {step.name: [v.name for v in variables] for step, variables in steps.items()}


def test_only_calls_inside_the_block_get_the_step():
    model = build_model()
    with pytest.raises(KeyError), nnbm.use_reflective_slice():
        with nnbm.use_reflective_slice():
            assert find_step_names(model) == {"reflective_slice": ["mean"]}
        assert find_step_names(clone_model(model)) == {"reflective_slice": ["mean"]}
        raise KeyError
    assert find_step_names(model) == {"nuts": ["mean"]}


def test_options_for_nuts_are_accepted_inside_the_block():
    with nnbm.use_reflective_slice():
        idata = sample_model(step=None, model=build_model(), target_accept=0.95)
    assert idata.sample_stats["diverging"].shape == (2, 1000)
    assert "reflections" in idata.sample_stats
    draws = idata.posterior["mean"].values
    assert_mean(np.dstack([draws, draws**2]), [0.5, 0.75])


def test_other_variables_keep_their_steps():
    with nnbm.use_reflective_slice(), build_model() as model:
        pm.Poisson("count", pm.Gamma("rate", 2, 1))
        names = find_step_names(model)
    assert names == {"reflective_slice": ["mean"], "nuts": ["rate_log__"], "metropolis": ["count"]}
