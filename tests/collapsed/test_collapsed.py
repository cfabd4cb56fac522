"""Hyperparameters sampled with x integrated out, against rejection sampling from the prior."""

import numpy as np
import prior_models
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import assert_mean, compute_ess
from scipy import stats

import pymc_nnbm as nnbm
from pymc_nnbm.collapsed.proposal import Proposal
from pymc_nnbm.compiler.frontend.partition import partition_variables

DISTANCE = np.abs(np.subtract.outer(*[np.linspace(0, 1, 4)] * 2))
Y = np.array([0.1, 0.3, 1.0, 0.8])
COUNTS = np.array([0, 1, 4, 2])


def sample_posterior(draws, **kwargs):
    kwargs = {"chains": 1, "cores": 1, "random_seed": 0, "progressbar": False, **kwargs}
    step = nnbm.ReflectiveSlice()
    return pm.sample(draws, step=step, compute_convergence_checks=False, **kwargs).posterior


def declare_small_process(mean=0.3, upper=np.inf, **kwargs):
    cov = pt.exp(-DISTANCE / pm.LogNormal("length", -0.7, 0.7))
    return nnbm.RectifiedGaussian("f", mu=mean, cov=0.5 * cov, upper=upper, **kwargs)


def draw_prior(length, mean, upper, rng):
    """Draw one f for each entry of `length` and `mean`, by rejection."""
    cholesky_factor = np.linalg.cholesky(0.5 * np.exp(-DISTANCE / length[:, None, None]))
    f, pending = np.empty((len(length), 4)), np.arange(len(length))
    while len(pending):
        f[pending] = mean[pending, None] + np.matvec(
            cholesky_factor[pending], rng.normal(size=(len(pending), 4))
        )
        pending = pending[((f[pending] < 0) | (f[pending] > upper)).any(1)]
    return f


def assert_posterior(draws, prior, log_likelihood, min_ess):
    """Compare the means and second moments of `draws` with those of weighted `prior` draws."""
    weight = np.exp(log_likelihood - log_likelihood.max())
    weight /= weight.sum()
    for power in 1, 2:
        expected = weight @ prior**power
        error = np.sqrt(weight**2 @ (prior**power - expected) ** 2)
        assert_mean(draws**power, expected, min_ess, 3 * error)


@pytest.mark.slow
def test_unknown_length_mean_and_noise_in_a_box():
    with pm.Model():
        f = declare_small_process(pm.Normal("mean", 0.5, 0.3), upper=1.5)
        pm.Normal("y", f, pm.LogNormal("noise", -1, 0.4), observed=Y)
        posterior = sample_posterior(700, tune=200)
    rng, count = np.random.default_rng(0), 200_000
    hyperparameters = rng.normal([-0.7, 0.5, -1], [0.7, 0.3, 0.4], (count, 3))
    f = draw_prior(np.exp(hyperparameters[:, 0]), hyperparameters[:, 1], 1.5, rng)
    log_likelihood = stats.norm.logpdf(Y, f, np.exp(hyperparameters[:, 2:])).sum(1)
    draws = np.dstack(
        [np.log(posterior["length"]), posterior["mean"], np.log(posterior["noise"]), posterior["f"]]
    )
    assert_posterior(draws, np.hstack([hyperparameters, f]), log_likelihood, 200)


@pytest.mark.slow
def test_a_likelihood_that_is_not_gaussian():
    with pm.Model():
        pm.Poisson("y", 3 * declare_small_process(), observed=COUNTS)
        posterior = sample_posterior(1500, tune=300)
    rng = np.random.default_rng(0)
    log_length = rng.normal(-0.7, 0.7, 200_000)
    f = draw_prior(np.exp(log_length), np.full(len(log_length), 0.3), np.inf, rng)
    log_likelihood = stats.poisson.logpmf(COUNTS, 3 * f).sum(1)
    draws = np.dstack([np.log(posterior["length"]), posterior["f"]])
    assert_posterior(draws, np.column_stack([log_length, f]), log_likelihood, 150)


@pytest.mark.slow
def test_the_positive_process_matches_its_reference():
    with pm.Model():
        prior_models.build_normal_process()
        posterior = sample_posterior(1000)
    logs = np.log(np.dstack([posterior["length"], posterior["size"]]))
    center = np.array([-1.401, -0.654])
    assert_mean(logs, center)
    assert_mean((logs - center) ** 2, np.square([0.257, 0.307]), 250)
    assert compute_ess(posterior["f"]).min() > 400


@pytest.mark.parametrize(
    "add",
    [
        lambda f: pm.Potential("convex", (f**2).sum() / 10),
        lambda f: pm.Normal("y", f + pm.Bernoulli("shifted", 0.5), 0.3, observed=Y),
        lambda f: pm.Normal("y", f, pm.HalfNormal("noise", shape=(4, 4)), observed=[Y] * 4),
    ],
    ids=["a quadratic potential", "another step's variable", "many hyperparameters"],
)
def test_other_groups_keep_x_in_the_chain(add):
    with pm.Model() as model:
        add(declare_small_process())
    (partition,) = partition_variables(model, None, model.initial_point(), collapse=True)
    assert not partition.collapsed
    assert model["length"] in [v.rv for v in partition.hyperparameters]


@pytest.mark.parametrize("form", ["a kernel on pm.Data", "a sum of precisions"])
def test_other_forms_of_the_prior_collapse(form):
    with pm.Model() as model:
        length, t = pm.Uniform("length", 0.1, 2), pm.Data("t", DISTANCE[:, :1])
        if form == "a kernel on pm.Data":
            f = nnbm.RectifiedGaussian("f", mu=0, cov=pm.gp.cov.Matern32(1, length)(t))
        else:
            f = nnbm.RectifiedGaussian("f", tau=length * np.exp(-DISTANCE) + np.eye(4), mu=0)
        pm.Normal("y", f, 0.3, observed=Y)
    (partition,) = partition_variables(model, None, model.initial_point(), collapse=True)
    assert partition.collapsed


def test_sampling_state_replays_a_chain_of_several_rows():
    with pm.Model() as model:
        pm.Normal("y", declare_small_process(shape=(2, 4)), 0.3, observed=[Y, Y[::-1]])
        step = nnbm.ReflectiveSlice(rng=0)
    assert step.vars == model.value_vars

    def run_steps(point):
        return [point := step.step(point)[0] for _ in range(25)]

    start = run_steps(model.initial_point())[-1]
    state, first = step.sampling_state, run_steps(start)
    step.sampling_state = state
    np.testing.assert_equal(run_steps(start), first)


@pytest.mark.parametrize(("size", "seed"), [(1, 0), (3, 1), (8, 2)])
def test_the_proposal_adapts_scales_and_correlations_from_a_distant_start(size, seed):
    rng = np.random.default_rng(seed)
    cholesky_factor = np.geomspace(1e-3, 1e2, size)[:, None] * np.linalg.cholesky(
        0.3 * np.eye(size) + 0.7
    )
    proposal, theta, draws = Proposal.from_size(size), cholesky_factor @ np.full(size, 10.0), []

    def compute_energy(point):
        return np.sum(np.linalg.solve(cholesky_factor, point) ** 2) / 2

    for count in range(2400):
        visited, rates = [], []
        for round_index in range(proposal.rounds):
            new, hastings = proposal.draw_candidate(theta, round_index, count < 400, rng)
            rates.append(np.exp(min(compute_energy(theta) - compute_energy(new) + hastings, 0)))
            visited.append(theta := new if rng.random() < rates[-1] else theta)
        proposal = proposal.adapt_to_draw(visited, rates) if count < 400 else proposal
        draws.append(np.linalg.solve(cholesky_factor, theta))
    z = np.array(draws[400:])[None]
    assert_mean(z, np.zeros(size))
    assert_mean(z**2, np.ones(size))
