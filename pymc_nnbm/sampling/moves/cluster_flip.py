"""Cluster flips (Swendsen and Wang 1987), with the embedding of Brower and Tamayo (1989).

Modes often differ in which coordinate of a competing pair is active (away from its bound), or in
which of its two bounds a coordinate is near. Each coordinate is therefore assigned an image: its
partner's value, or its reflection about the midpoint of its interval. The choice between x and its
image, for each pair or single coordinate, is an Ising model. Bonds are drawn at random along the
satisfied couplings, and each cluster flips as a whole, independently of the energy barrier.

Bonds also constrain a pair whose flip alone would enable the flip of the next, as on a tree of
competing pairs. Half of the passes over pairs therefore flip them one at a time.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density
from pymc_nnbm.density.target import Target
from pymc_nnbm.kernels.linalg.packed import copy_array, get_batch_row, get_matrix_offset
from pymc_nnbm.kernels.mcmc.coordinates import compute_partial_derivative, set_coordinate
from pymc_nnbm.kernels.mcmc.log_density import evaluate_nonquadratic, set_predictor
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    State,
    get_bounds,
    get_row_position,
    is_quadratic,
    is_weighted,
    refresh_cache,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, inlined, internal, to_runtime_int

_MAX_PAIRINGS = 32


class _Settings(NamedTuple):
    partners: Array
    bound: Array
    unit: Array
    nontrivial_count: int  # The number of pairings with at least one pair. They come first.
    parent: Array  # The union-find forest of the clusters.
    image: Array
    half_difference: Array  # (x - image) / 2, or 0 if the coordinate must not be flipped.
    coupling_sum: Array
    log_odds: Array
    old_position: Array
    old_values: Array
    cost: float


class ClusterFlip(NamedTuple):
    """Each row of `partners` is a pairing, in which an unpaired coordinate maps to itself.

    Paired coordinates exchange their distances from `bound`, each measured in its `unit`.
    """

    partners: Array
    bound: Array
    unit: Array

    @classmethod
    def from_target(
        cls, target: Target, rng: Rng, modes: Array | None = None
    ) -> "ClusterFlip | None":
        """Return the move for `target`, or None if it has no competing pair or bounded interval.

        Two coordinates compete if they cannot both be active at a maximum. If `modes` (count, n)
        are passed, best first, every second pairing is a maximum matching of one mode's active
        coordinates to their competitors. Modes with equally many active coordinates then differ by
        one flip.
        """
        first, n = target.select_rows(slice(1)), target.n
        lower, upper = target.support.lower, target.support.upper
        bound = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0.0))
        sign = np.where(np.isfinite(lower), 1.0, -1.0 * np.isfinite(upper))
        # The only active coordinate is near its conditional mode, so that is the best unit.
        mode_distance = (
            sign * (target.b - target.multiply_vectors(bound + 0 * target.b)) * target.length**2
        )
        unit = np.minimum(np.maximum(mode_distance, target.length), target.support.width)
        A = sparse.triu(sparse.coo_array(first.A if first.is_sparse else first.A[0]), 1)
        sqrt_diagonal = np.sqrt(np.maximum(first.diagonal[0], 0))
        coupling_threshold = sqrt_diagonal[A.row] * sqrt_diagonal[A.col]
        is_competing = (coupling_threshold > 0) & (
            A.data * sign[0, A.row] * sign[0, A.col] > coupling_threshold
        )
        pairs, strength = (
            np.c_[A.row, A.col][is_competing],
            A.data[is_competing] / coupling_threshold[is_competing],
        )
        count = min(2 * int(np.bincount(pairs.ravel(), minlength=1).max()), _MAX_PAIRINGS)
        partners = np.tile(np.arange(n), (count + int(target.support.is_bounded.any()), 1))
        for k, partner in enumerate(partners[:count]):
            order = np.argsort(rng.exponential(size=len(pairs)) / strength**2)
            if modes is not None and k % 2:
                is_active = np.abs(modes[k // 2 % len(modes)] - bound[0]) > unit[0] / 2
                i, j = _draw_matching(pairs, is_active, rng)
                partner[i], partner[j] = j, i
            for i, j in pairs[order[: 8 * n]].tolist():
                if partner[i] == i and partner[j] == j:
                    partner[i], partner[j] = j, i
        unit = np.ascontiguousarray(np.where(sign < 0, -unit, unit))
        return cls(partners, np.ascontiguousarray(bound), unit) if len(partners) else None

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        A = density.packed.A
        cost = density.estimate_pass_cost(25) + len(A.values) * density.size / (len(A.first) - 1)
        nontrivial_count = int((self.partners != np.arange(density.n)).any(1).sum())
        return _flip_rows, _Settings(
            *self,
            nontrivial_count=nontrivial_count,
            parent=np.empty(density.n, dtype=np.int64),
            image=np.empty(density.n),
            half_difference=np.empty(density.n),
            coupling_sum=np.empty(density.n),
            log_odds=np.empty(density.n),
            old_position=np.empty(density.position_length),
            old_values=np.empty(density.rows + 1),
            cost=cost,
        )


def _draw_matching(pairs: Array, is_active: Array, rng: Rng) -> tuple[Array, Array]:
    """Return a random maximum matching among the `pairs` (count, 2) with one active coordinate.

    The result is the indices of the active coordinates and of their inactive partners.
    """
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    order = rng.permutation(len(is_active))
    edges = np.argsort(order)[pairs[is_active[pairs[:, 0]] & ~is_active[pairs[:, 1]]]].astype(
        np.int32
    )
    graph = sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), (len(is_active),) * 2)
    matched = maximum_bipartite_matching(graph, "column")
    return order[matched >= 0], order[matched[matched >= 0]]


@inlined
def _find_root(parent: Array, i: int) -> int:
    """Return the root of `i` in the union-find forest `parent`, with path halving."""
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


@internal
def _set_images(move: _Settings, state: State, replica: int, row: int, partner: Array) -> None:
    """Write `move.image` and `move.half_difference` for the pairing `partner`."""
    x, image, half_difference = (
        get_row_position(state, replica, row),
        move.image,
        move.half_difference,
    )
    lower, upper = get_bounds(state, row)
    bound, unit = get_batch_row(move.bound, row), get_batch_row(move.unit, row)
    for i in range(state.n):
        j = partner[i]
        swapped = bound[i] + unit[i] * (x[j] - bound[j]) / unit[j]
        image[i] = lower[i] + upper[i] - x[i] if j == i else swapped
    for i in range(state.n):
        j = partner[i]
        valid = lower[i] <= image[i] <= upper[i] and lower[j] <= image[j] <= upper[j]
        half_difference[i] = (x[i] - image[i]) / 2 if valid and abs(image[i]) < np.inf else 0.0


@internal
def _update_coordinate(state: State, replica: int, row: int, i: int, new: float) -> float:
    """Set coordinate `i` of `row` to `new`. Return the change in the replica's log density."""
    old, old_gradient, beta = (
        get_row_position(state, replica, row)[i],
        compute_partial_derivative(state, replica, row, i),
        state.beta[replica],
    )
    set_coordinate(state, replica, row, i, new)
    reference = get_batch_row(state.precision, row)[i] * (
        2 * get_batch_row(state.mean, row)[i] - old - new
    )
    return (
        (new - old)
        * (
            beta * (old_gradient + compute_partial_derivative(state, replica, row, i))
            + (1 - beta) * reference
        )
        / 2
    )


@internal
def _flip_pairs(
    move: _Settings, state: State, replica: int, row: int, partner: Array, rng: Rng
) -> None:
    """Flip the pairs of `partner` one at a time, in a random direction for reversibility."""
    x, image, half_difference, n = (
        get_row_position(state, replica, row),
        move.image,
        move.half_difference,
        state.n,
    )
    backward = rng.random() < 0.5
    for k in range(n):
        i = n - 1 - k if backward else k
        j = partner[i]
        if j > i and half_difference[i]:
            old_i, old_j = x[i], x[j]
            log_ratio = _update_coordinate(state, replica, row, i, image[i])
            log_ratio += _update_coordinate(state, replica, row, j, image[j])
            if not rng.random() * (1 + math.exp(-log_ratio)) < 1:
                set_coordinate(state, replica, row, i, old_i)
                set_coordinate(state, replica, row, j, old_j)


@internal
def _flip_clusters(
    move: _Settings, state: State, replica: int, row: int, partner: Array, rng: Rng
) -> None:
    """Draw bonds between the coordinates of `row`, and flip each cluster by a Gibbs update."""
    x, n, beta, parent = (
        get_row_position(state, replica, row),
        state.n,
        state.beta[replica],
        move.parent,
    )
    mean, precision = get_batch_row(state.mean, row), get_batch_row(state.precision, row)
    image, half_difference, coupling_sum, log_odds = (
        move.image,
        move.half_difference,
        move.coupling_sum,
        move.log_odds,
    )
    for i in range(n):
        parent[i], log_odds[i] = min(i, partner[i]), 0.0
    A, line, weighted = (
        state.density.problem.A,
        get_matrix_offset(state.density.problem, row),
        is_weighted(state),
    )
    terms, weights = state.density.terms, state.weights[replica]
    # Bonds are a Poisson process over the couplings, so most couplings need no random number.
    time_to_bond = rng.standard_exponential()
    for i in range(n):
        coupling_sum[i] = 0.0
        for r in range(A.first[line + i], A.first[line + i + (half_difference[i] != 0)]):
            for k in range(np.int64(A.offset[r + np.uint64(1)] - A.offset[r])):
                j, value = to_runtime_int(A.column[r]) + k, A.values[np.int64(A.offset[r]) + k]
                if weighted and value:
                    j, value = (
                        to_runtime_int(terms.coordinate[j]) - line,
                        value * weights[terms.term_index[j]],
                    )
                value = value * half_difference[j] if value else 0.0
                coupling_sum[i] += value
                if j < i and value * half_difference[i] < 0:
                    time_to_bond += 2 * beta * value * half_difference[i]
                    if time_to_bond < 0:
                        parent[_find_root(parent, i)] = _find_root(parent, j)
                        time_to_bond = rng.standard_exponential()
    for i in range(n):
        if half_difference[i]:
            midpoint_gradient = beta * (
                compute_partial_derivative(state, replica, row, i) + coupling_sum[i]
            )
            midpoint_gradient -= (1 - beta) * precision[i] * (x[i] - half_difference[i] - mean[i])
            log_odds[_find_root(parent, i)] -= 2 * half_difference[i] * midpoint_gradient
    for i in range(n):
        if parent[i] == i:
            log_odds[i] = rng.random() * (1 + math.exp(-log_odds[i])) < 1
    for i in range(n):
        if half_difference[i] and log_odds[_find_root(parent, i)]:
            set_coordinate(state, replica, row, i, image[i])


@internal
def _flip_rows(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Flip each row under a random pairing. Return the fraction of rows that were accepted.

    The flips are reversible under the quadratic terms, so the Metropolis test involves only the
    non-quadratic term.
    """
    refresh_cache(state, replica)
    position, old, old_values, accepted_count = (
        state.position[replica],
        move.old_position,
        move.old_values,
        state.rows,
    )
    if not is_quadratic(state):
        copy_array(position, old)
        set_predictor(state, position)
        evaluate_nonquadratic(state, position, old_values)
    for row in range(state.rows):
        choice = int(rng.random() * len(move.partners))
        partner = move.partners[choice]
        _set_images(move, state, replica, row, partner)
        if choice < move.nontrivial_count and rng.random() < 0.5:
            _flip_pairs(move, state, replica, row, partner, rng)
        else:
            _flip_clusters(move, state, replica, row, partner, rng)
    if not is_quadratic(state):
        set_predictor(state, position)
        evaluate_nonquadratic(state, position, state.workspace.values)
        for row in range(state.rows):
            log_ratio = state.workspace.values[row] - old_values[row]
            if not (
                abs(log_ratio) < np.inf
                and rng.standard_exponential() > -state.beta[replica] * log_ratio
            ):
                accepted_count -= 1
                for i in range(state.n):
                    set_coordinate(state, replica, row, i, old[row * state.n + i])
    state.counts[COST] += move.cost
    return accepted_count / state.rows
