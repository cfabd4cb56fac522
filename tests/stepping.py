"""Helpers that sample a PyMC model with `ReflectiveSlice`."""

import pymc as pm

import pymc_nnbm as nnbm


def sample_model(draws=1000, chains=2, **kwargs):
    kwargs = {"cores": 1, "random_seed": 0, "progressbar": False, **kwargs}
    if "step" not in kwargs:
        kwargs["step"] = nnbm.ReflectiveSlice()
    return pm.sample(draws, chains=chains, compute_convergence_checks=False, **kwargs)


def get_variable_names(step):
    return {v.name.split("_")[0] for v in step.vars}
