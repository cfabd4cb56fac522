"""The lowered densities of random models against `model.logp`."""

import numpy as np
import pytest
from random_models import compare_model

from pymc_nnbm.compiler.analysis import degree, folding, linear_maps, shapes
from pymc_nnbm.compiler.frontend import terms


@pytest.mark.parametrize("first_seed", [0, 12])
def test_random_models_match_their_logp(first_seed):
    assert sum(map(compare_model, range(first_seed, first_seed + 12))) >= 10


def break_cumulative_sum(monkeypatch):
    rule = linear_maps._compute_axis_coefficients

    def reverse_coefficients(*arguments):
        columns, values = rule(*arguments)
        return columns, np.flip(values, 0)

    monkeypatch.setattr(linear_maps, "_compute_axis_coefficients", reverse_coefficients)


def break_shape_proof(monkeypatch):
    for module in degree, folding, shapes, terms:
        for name in "has_static_shape", "is_static_node":
            monkeypatch.setattr(module, name, lambda _: True, raising=False)
    monkeypatch.setattr(shapes, "_ignores_values", lambda _: True)


@pytest.mark.parametrize(
    ("break_rule", "error", "message"),
    [
        pytest.param(break_cumulative_sum, AssertionError, "array", marks=pytest.mark.slow),
        (break_shape_proof, ValueError, "did not return the"),
    ],
)
def test_a_broken_rule_is_detected(break_rule, error, message, monkeypatch):
    break_rule(monkeypatch)
    with pytest.raises(error, match=message):
        for seed in range(200):
            compare_model(seed)
