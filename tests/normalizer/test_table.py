"""The interpolation of log Z, and the score matching that starts a reweighting."""

import numpy as np
import pytest
from scipy import stats

from pymc_nnbm.normalizer.score_matching import match_scores
from pymc_nnbm.normalizer.table import Table


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_table_is_as_accurate_as_it_reports_in_any_unit(unit):
    rng, table = np.random.default_rng(0), Table.from_dimension(2)

    def compute_values(points):
        return 1e3 + 20 * np.exp(points[:, 0] / unit) + np.sin(2 * points[:, 1])

    nodes, points = rng.uniform(-1, 1, (2, 60, 2)) * [unit, 1]
    for node, value in zip(nodes, compute_values(nodes) + 0.02 * rng.normal(size=60), strict=True):
        table = table.add_node(node, value, 0.02)
    values, errors = table.predict_values(points)
    assert np.median(errors) < 0.02 and np.all(abs(values - compute_values(points)) < 4.5 * errors)
    assert table.predict_values(5 * nodes.max(0)[None])[1] > 1
    origin, lengths, centers, weights, slope, constant = table.to_interpolant()
    u = (points - origin) / lengths
    kernels = np.exp(-((u[:, None] - centers) ** 2).sum(2) / 2)
    np.testing.assert_allclose(constant + u @ slope + kernels @ weights, values, atol=1e-3)


def test_score_matching_recovers_a_truncated_normal():
    data = stats.truncnorm(-0.5, 1.5, loc=1, scale=2).rvs((400_000, 1), random_state=0)
    eta, _ = match_scores(
        lambda x: np.vstack([-(x.T**2) / 2, x.T]), data, np.zeros(1), np.full(1, 4)
    )
    np.testing.assert_allclose(eta, [0.25, 0.25], atol=0.02)
