"""Selection of significant couplings by the procedure of Benjamini and Hochberg (1995)."""

from numbers import Real

import numpy as np
from scipy import stats

from pymc_nnbm.kernels.runtime.jit import Array


def select_edges(A: Array, stderr: Array, fdr: float) -> tuple[Array, Array, Array]:
    """Return indices i < j and two-sided p-values of the significant entries of `A`, by p-value.

    `stderr` (n, n) holds the standard errors of `A`, and `fdr` is the false discovery rate.
    """
    if not (isinstance(fdr, Real) and 0 < float(fdr) <= 1):
        raise ValueError(f"fdr must be a number above 0 and at most 1, not {fdr!r}.")
    i, j = np.triu_indices(len(A), 1)
    z = np.abs(A[i, j]) / stderr[i, j]
    order = np.argsort(-z, kind="stable")
    p_value = 2 * stats.norm.sf(z[order])
    significant = stats.false_discovery_control(p_value) <= fdr
    return i[order[significant]], j[order[significant]], p_value[significant]
