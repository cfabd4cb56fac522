"""A grammar of small random models, and a comparison of their lowered densities with `model.logp`.

To compare the models with seeds 0 to 1999, run `python tests/random_models.py 0 2000`.
"""

import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.compile import Mode
from scipy.optimize import LinearConstraint

import pymc_nnbm as nnbm
from pymc_nnbm.compiler.backend import codegen
from pymc_nnbm.compiler.backend.lowering import lower_partition
from pymc_nnbm.compiler.frontend import block_selection
from pymc_nnbm.compiler.frontend import partition as partitioning
from pymc_nnbm.compiler.frontend import variables as free_variables
from pymc_nnbm.density.buffers import LogDensityEvaluator

UNOPTIMIZED = Mode("py", None)


class ModelGenerator:
    """Declares a random model in the current context. All vectors have `size` entries."""

    def __init__(self, rng):
        self.rng, self.size, self.count = rng, int(rng.integers(2, 5)), 0
        self.location = self.choose(0.0, 0.0, 0.0, 1e3, 1e6)
        self.updates, self.vectors = {}, []

    def choose(self, *options):
        option = options[self.rng.integers(len(options))]
        return option() if callable(option) else option

    def make_name(self):
        self.count += 1
        return f"v{self.count}"

    def make_data(self, draw_values):
        """Return a constant, or `pm.Data` whose value changes later."""
        if self.rng.random() < 0.6:
            return pt.as_tensor(draw_values())
        name = self.make_name()
        self.updates[name] = draw_values()
        # Zeros and ones are the values at which a term can look simpler than it is.
        values = draw_values()
        return pm.Data(name, self.choose(values, values, np.ones_like(values)))

    def make_normal_data(self, *shape):
        return self.make_data(lambda: self.rng.normal(size=shape))

    def make_index(self):
        return pm.DiscreteUniform(self.make_name(), 0, self.size - 1)

    def make_scale(self):
        name = self.make_name()
        return self.choose(
            0.7,
            lambda: self.make_data(lambda: np.array(self.rng.uniform(0.5, 2))),
            lambda: pm.HalfNormal(name),
            lambda: pm.LogNormal(name, 0, 0.5, default_transform=None),
            lambda: pm.Gamma(name, 3, 3) ** -0.5,
            lambda: pm.Uniform(name, 0.5, 2, shape=self.size),
            lambda: pt.exp(pm.Normal(name) * self.make_normal_data(self.size) / 3),
            lambda: 0.5 + pm.Bernoulli(name, 0.5),
        )

    def make_mean(self):
        name = self.make_name()
        return self.choose(
            self.location,
            self.location,
            lambda: self.location + self.make_normal_data(self.size),
            lambda: pm.Normal(name, self.location),
            lambda: pm.StudentT(name, 4, mu=self.location, shape=self.size),
        )

    def make_bound(self):
        name = self.make_name()
        width = self.choose(
            2.0,
            lambda: self.make_data(lambda: np.array(self.rng.uniform(1, 3))),
            lambda: 0.5 + pm.Exponential(name, 1),
            lambda: 1.0 + self.make_index(),
        )
        return self.location + width

    def make_vector(self):
        """Return a new random vector, minus the model's location."""
        name, n, location = self.make_name(), self.size, self.location
        matrix, increasing = np.eye(n) + 0.3, LinearConstraint(np.diff(np.eye(n), axis=0), 0)
        vector = self.choose(
            lambda: pm.Normal(name, self.make_mean(), self.make_scale(), shape=n),
            lambda: pm.Normal(name, self.make_mean(), self.make_scale(), shape=n),
            lambda: location + pm.HalfNormal(name, self.make_scale(), shape=n),
            lambda: location + pm.Exponential(name, self.make_scale(), shape=n),
            lambda: location + pm.Laplace(name, 0, self.make_scale(), shape=n),
            lambda: pm.Uniform(name, location, self.make_bound(), shape=n),
            lambda: pm.TruncatedNormal(
                name, self.make_mean(), self.make_scale(), lower=location, shape=n
            ),
            lambda: pm.MvNormal(
                name, self.make_mean() + np.zeros(n), pt.mean(self.make_scale()) * matrix
            ),
            lambda: nnbm.RectifiedGaussian(
                name,
                mu=self.make_mean(),
                cov=pt.diag(self.make_scale() ** 2 * np.ones(n)),
                lower=location,
                upper=self.choose(np.inf, self.make_bound),
            ),
            lambda: location + nnbm.RectifiedGaussian(name, pt.mean(self.make_scale()) * matrix),
            lambda: location + nnbm.RectifiedGaussian(name, matrix, constraints=increasing),
        )
        self.vectors.append(vector - location)
        return self.vectors[-1]

    def make_expression(self, depth):
        if not depth:
            reuse = self.vectors and self.rng.random() < 0.5
            return self.choose(*self.vectors) if reuse else self.make_vector()
        x, n, rng = self.make_expression(depth - 1), self.size, self.rng
        return self.choose(
            lambda: self.make_normal_data(n, n) @ x,
            lambda: x + self.make_expression(0),
            lambda: x - self.make_normal_data(n),
            lambda: x * self.make_expression(0),
            lambda: x * self.make_scale(),
            lambda: x / self.make_scale(),
            lambda: x[self.make_data(lambda: rng.integers(n, size=n))],
            lambda: x[::-1] - x.mean(),
            lambda: x.cumsum(),
            lambda: pt.concatenate([x[:1], pt.diff(x)]),
            lambda: x[rng.integers(n, size=2)].inc(self.make_expression(0)[:2]),
            lambda: x[0].set(pt.mean(self.make_scale())),
            lambda: pt.outer(x, self.make_expression(0)).sum(rng.integers(2)),
            lambda: pt.where(self.make_normal_data(n) > 0, x, self.make_scale()),
            lambda: pt.where(np.arange(n) <= self.make_index(), x, 0),
            lambda: x + x[self.make_index()],
            lambda: x + x[self.make_index() :].sum(),
            lambda: x * x[x > 0.5].size,
            lambda: x - pt.arange(self.make_index() + 1).size,
            lambda: pt.linalg.solve(np.eye(n) + 0.2, x),
            lambda: self.choose(*map(lambda f: lambda: f(x), (pt.tanh, pt.abs, pt.softplus))),
            lambda: pt.maximum(x, self.make_normal_data(n)),
        )

    def add_likelihood(self):
        name, n, rng = self.make_name(), self.size, self.rng
        x, y = self.make_expression(rng.integers(3)), self.make_normal_data(n)
        counts = self.make_data(lambda: rng.integers(2, size=n))

        def add_partial_term(select):
            normal = pm.Normal.dist(select(x), pt.mean(self.make_scale()))
            distribution = self.choose(normal, pm.Laplace.dist(select(x), 1))
            pm.Potential(name, pm.logp(distribution, select(y)))

        def add_slice_term():
            start = self.make_index()
            add_partial_term(lambda v: v[start:])

        def add_masked_term():
            mask = y > pm.StudentT(self.make_name(), 4)
            add_partial_term(lambda v: v[mask])

        self.choose(
            lambda: pm.Normal(name, x, self.make_scale(), observed=y),
            lambda: pm.Normal(name, x, self.make_scale(), observed=y),
            lambda: pm.MvNormal(name, x, np.eye(n) + pt.mean(self.make_scale()), observed=y),
            lambda: pm.StudentT(name, 4, mu=x, sigma=self.make_scale(), observed=y),
            lambda: pm.Poisson(name, pt.exp(pt.tanh(x)), observed=counts),
            lambda: pm.Poisson(name, x + 0.5, observed=counts),
            lambda: pm.Bernoulli(name, logit_p=pt.tanh(x), observed=counts),
            lambda: pm.Censored(name, pm.Normal.dist(x, 5), upper=1, observed=counts * 1.0),
            lambda: pm.Potential(name, -self.make_scale() * (x - y) ** 2),
            lambda: pm.Potential(name, pt.switch(x.sum() < 3 + y[0], -x.var(), -np.inf)),
            add_slice_term,
            add_masked_term,
        )


def draw_point(model, generator, rng):
    """Return a value for each free variable, in PyMC's transformed space."""
    point = generator.start

    def perturb(rv, value):
        if "int" in rv.dtype:
            return rng.integers(generator.size if "uniform" in rv.owner.op.name else 2)
        noise = rng.uniform(-0.8, 0.8, np.shape(value))
        is_untransformed_scale = "lognormal" in rv.owner.op.name
        return value * np.exp(noise) if is_untransformed_scale else value + noise

    return {
        value.name: np.asarray(perturb(model.values_to_rvs[value], point[value.name]), value.dtype)
        for value in model.value_vars
    }


def compile_expected(model, partition):
    """Return the model's logp as a function of a point, in the space that the sampler uses."""
    bounded = [v.rv for v in partition.sampled_variables if v not in partition.hyperparameters]
    others = [v for v in (*model.basic_RVs, *model.potentials) if v not in bounded]
    logp = model.logp(bounded, jacobian=False) + model.logp(others)
    logp += sum(
        pt.log(v.value) for v in partition.hyperparameters if "lognormal" in v.rv.owner.op.name
    )
    function = pytensor.function(model.value_vars, logp, UNOPTIMIZED, on_unused_input="ignore")

    def evaluate_logp(point):
        try:
            return float(function(**point))
        except ParameterValueError:
            return -np.inf

    return evaluate_logp


def compare_partition(model, partition, generator, rng, expected_logp):
    origins = {}
    if rng.random() < 0.5:
        # Any origin must give the same density.
        unbounded = [
            v
            for v in partition.hyperparameters
            if not (v.region or (v.is_boxed and v.bound_transform))
        ]
        for v in partition.blocks[0] + unbounded:
            origins[v] = v.read_value(generator.start, v in unbounded) + rng.normal(size=v.size)
    density, layout = lower_partition(partition, generator.start, origins, codegen.Compiler())
    blocks = [[*partition.blocks[0], *partition.hyperparameters], *partition.blocks[1:]]
    factors = [(density, np.arange(len(layout.order))), *density.factors]
    for variables, (block_density, order) in zip(blocks, factors, strict=True):
        for _ in range(2):
            # A chain conditions only on values at which the model's logp is finite.
            candidates = (draw_point(model, generator, rng) for _ in range(5))
            conditioning = next((v for v in candidates if np.isfinite(expected_logp(v))), None)
            if conditioning is None:
                return False
            support = block_density.support
            if block_density is density:
                support = layout.build_support(conditioning, density.rows, density.size)
            evaluator, pairs = (
                LogDensityEvaluator(block_density, layout.read_position(conditioning)[order]),
                [],
            )
            for _ in range(3):
                values = draw_point(model, generator, rng)
                point = conditioning | {v.name: values[v.name] for v in variables}
                position = layout.read_position(point)[order]
                assert support.contains_point(block_density.get_x(position)).all(), (
                    "The supports differ."
                )
                pairs.append((evaluator.compute_log_density(position), expected_logp(point)))
            actual, expected = np.transpose(pairs)
            is_finite = np.isfinite(expected)
            assert (np.isfinite(actual) == is_finite).all(), (actual, expected)
            if is_finite.any():
                # Expanded squares are used until their rounding error reaches 1e-3.
                tolerance = 1e-8 * (1 + np.abs(expected[is_finite]).max())
                tolerance += min(
                    1e-13 * generator.location**2, 2e-3 if block_density.functions[0] else 1
                )
                assert np.ptp((actual - expected)[is_finite]) < tolerance, (actual, expected)
    return True


@contextmanager
def skip_compilation():
    """Interpret graphs and leave out gradients, which would take most of the time."""
    with (
        mock.patch.object(codegen, "_calls_python", lambda outputs: True),
        mock.patch.object(codegen, "INTERPRETED", UNOPTIMIZED),
        mock.patch.object(free_variables, "INTERPRETED", UNOPTIMIZED),
        mock.patch.object(codegen.pytensor, "grad", side_effect=NotImplementedError),
        mock.patch.object(block_selection, "_MIN_FACTOR_SIZE", 3),
        pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""),
        np.errstate(all="ignore"),
    ):
        yield


def compare_model(seed):
    """Raise `AssertionError` on a mismatch. Returns the number of densities that were compared."""
    rng, count = np.random.default_rng(seed), 0
    with skip_compilation(), pm.Model() as model:
        generator = ModelGenerator(rng)
        for _ in range(1 + (rng.random() < 0.3)):
            generator.add_likelihood()
        generator.start = model.initial_point(0)
        if rng.random() < 0.5:
            pm.set_data(generator.updates)
        for partition in partitioning.partition_variables(model, None, generator.start):
            expected_logp = compile_expected(model, partition)
            count += compare_partition(model, partition, generator, rng, expected_logp)
    return count


if __name__ == "__main__":
    import traceback

    compared_count = 0
    for seed in range(*map(int, sys.argv[1:])):
        print(f"Seed {seed}", end="\r", file=sys.stderr)
        try:
            compared_count += bool(compare_model(seed))
        except Exception:
            print(f"Seed {seed} failed: {traceback.format_exc(-2)}", flush=True)
    print(f"{compared_count} models had a density to compare, and agreed.")
