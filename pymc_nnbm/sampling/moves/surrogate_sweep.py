"""Sweeps as Metropolis proposals, for the coordinates in the non-quadratic term.

That term is replaced by the surrogate linear_term'e - sum(curvature e^2) / 2 in the predictors
e = Kx + c. Under the surrogate a sweep is exact, and it is reversible if its direction is random.
The Metropolis test then involves only the surrogate's error. That error grows with the number of
coordinates, so they are divided into blocks, which are tested separately. Blocks of one color have
no term in common, so one evaluation of the non-quadratic term tests them all.

The surrogate is rescaled as the hyperparameters change, so that it stays exact for a Gaussian
likelihood with an unknown noise level.

With `widening_probability` a sweep widens the surrogate by a heavy-tailed random factor, which lets
a block return from a heavy tail of the density.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_nnbm.density.buffers import ChainBuffers
from pymc_nnbm.density.density import Density, NonQuadraticTerm, estimate_product_cost
from pymc_nnbm.kernels.linalg.inequalities import count_inequalities
from pymc_nnbm.kernels.linalg.packed import (
    RunLengthCSR,
    add_matrix_row,
    clear_array,
    copy_array,
    dot_matrix_row,
    get_batch_row,
    is_different,
)
from pymc_nnbm.kernels.mcmc.coordinates import (
    begin_chords,
    compute_chord,
    compute_partial_derivative,
    set_coordinate,
    temper_conditional,
)
from pymc_nnbm.kernels.mcmc.log_density import set_predictor
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    State,
    evaluate_graph,
    get_bounds,
    get_conditional,
    refresh_cache,
)
from pymc_nnbm.kernels.runtime.jit import Array, Rng, internal
from pymc_nnbm.kernels.special.univariate import draw_univariate
from pymc_nnbm.sampling.moves.sweep import Sweep


class BlockColoring(NamedTuple):
    """Blocks of coordinates, grouped by color. Color c has blocks `colors[c]` to `colors[c + 1]`.

    Block t has the `coordinates` from `first[t]` to `first[t + 1]`. Its dependency `components` of
    the non-quadratic term are those from `first_component[t]` to `first_component[t + 1]`.
    """

    colors: Array
    first: Array
    coordinates: Array
    first_component: Array
    components: Array

    @classmethod
    def from_density(cls, density: Density, size: int) -> "BlockColoring":
        """Return a greedy coloring of blocks of up to `size` adjacent coordinates of one row."""
        nonquadratic, involved = (
            _get_nonquadratic_term(density),
            np.flatnonzero(density.in_nonquadratic),
        )
        row, column = np.divmod(involved, density.n)
        block = np.unique(row * density.n + column // size, return_inverse=True)[1]
        membership = _build_incidence_matrix(block, involved, density.size)
        predictor_component = nonquadratic.predictor_component
        components = (
            membership
            @ abs(nonquadratic.K.T)
            @ _build_incidence_matrix(
                np.arange(len(predictor_component)),
                predictor_component,
                predictor_component.max() + 1,
            )
        )
        conflicts = sparse.csr_array(
            components @ components.T + membership @ density.couplings @ membership.T
        )
        color = np.full(membership.shape[0], -1)
        for t, neighbors in enumerate(np.split(conflicts.indices, conflicts.indptr[1:-1])):
            color[t] = np.isin(np.arange(len(neighbors) + 1), color[neighbors]).argmin()
        order = np.argsort(color, kind="stable")
        membership, components = membership[order], sparse.csr_array(components)[order]
        colors = np.searchsorted(color[order], np.arange(color.max() + 2))
        arrays = (
            colors,
            membership.indptr,
            membership.indices,
            components.indptr,
            components.indices,
        )
        return cls(*(v.astype(np.int64) for v in arrays))


def _get_nonquadratic_term(density: Density) -> NonQuadraticTerm:
    assert density.nonquadratic is not None
    return density.nonquadratic


def _build_incidence_matrix(rows: Array, columns: Array, width: int) -> sparse.csr_array:
    """Return a matrix of `width` columns with ones at (`rows`, `columns`)."""
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (rows.max() + 1, width))


class _Settings(NamedTuple):
    coloring: BlockColoring
    overrelaxation_count: int
    linear_term: Array
    curvature: Array
    weighted_K: RunLengthCSR  # K', with each column multiplied by its curvature.
    surrogate_diagonal: Array  # The diagonal of the surrogate's precision in x.
    predictor_component: Array
    entry_component: Array
    surrogate_gradient: Array
    cached_position: Array  # The position at which `current_values` were computed.
    current_values: Array
    trial_values: Array
    reference_predictors: Array  # Those at which the surrogate is rescaled, or empty.
    old_x: Array
    cost: float
    widening_probability: float


class SurrogateSweep(NamedTuple):
    """A sweep over the blocks of `coloring`. `linear_term` and `curvature` are per predictor.

    The surrogate follows the hyperparameters only if `reference_predictors` is passed.
    """

    coloring: BlockColoring
    linear_term: Array
    curvature: Array
    overrelaxation_count: int = 3
    reference_predictors: Array | None = None
    widening_probability: float = 0.25

    def estimate_cost(self, density: Density) -> float:
        """Return the cost of one sweep over `density`, in nominal nanoseconds."""
        nonquadratic = _get_nonquadratic_term(density)
        test_cost = (
            nonquadratic.function.cost + len(self.linear_term) + len(nonquadratic.entry_component)
        )
        cost = (
            1.3
            * Sweep(self.overrelaxation_count).estimate_cost(density)
            * density.in_nonquadratic.mean()
        )
        cost += (2 * self.overrelaxation_count + 3) * estimate_product_cost(nonquadratic.runs)
        return cost + (len(self.coloring.colors) - 1) * test_cost

    def bind_kernel(self, density: Density, buffers: ChainBuffers) -> tuple[Any, Any]:
        nonquadratic = _get_nonquadratic_term(density)
        components = np.append(nonquadratic.predictor_component, nonquadratic.entry_component)
        K, component_count = nonquadratic.runs, components.max() + 1
        weighted_values = K.values * self.curvature[nonquadratic.run_columns]
        # The non-quadratic term adds its cost to the counters whenever it is evaluated.
        cost = (
            self.estimate_cost(density)
            - (len(self.coloring.colors) - 1) * nonquadratic.function.cost
        )
        reference = self.reference_predictors
        return _run_sweep, _Settings(
            coloring=self.coloring,
            overrelaxation_count=self.overrelaxation_count,
            linear_term=self.linear_term,
            curvature=self.curvature,
            weighted_K=K._replace(values=weighted_values),
            surrogate_diagonal=nonquadratic.squared_K.T @ self.curvature,
            predictor_component=nonquadratic.predictor_component.astype(np.uint64),
            entry_component=nonquadratic.entry_component.astype(np.uint64),
            surrogate_gradient=np.empty(len(self.linear_term)),
            cached_position=buffers.register_array(np.full(density.position_length, np.nan)),
            current_values=buffers.register_array(np.zeros((2, component_count))),
            trial_values=np.empty((2, component_count)),
            reference_predictors=np.zeros(0) if reference is None else reference,
            old_x=np.empty(density.size),
            cost=cost,
            widening_probability=self.widening_probability,
        )


@internal
def _estimate_surrogate_scale(move: _Settings, state: State, position: Array) -> float:
    """Return the factor that matches the surrogate's gradient to the non-quadratic term's.

    It is the least-squares fit at `move.reference_predictors`, or 1 if not positive and finite.
    """
    copy_array(move.reference_predictors, state.workspace.nonquadratic.arguments)
    evaluate_graph(state, state.workspace.nonquadratic, position)
    gradient, inner_product, squared_norm = (
        state.workspace.nonquadratic.results[move.entry_component.size :],
        0.0,
        0.0,
    )
    for j in range(move.reference_predictors.size):
        surrogate_gradient = move.linear_term[j] - move.curvature[j] * move.reference_predictors[j]
        inner_product += surrogate_gradient * gradient[j]
        squared_norm += surrogate_gradient * surrogate_gradient
    return inner_product / squared_norm if 0 < inner_product / squared_norm < np.inf else 1.0


@internal
def _evaluate_components(move: _Settings, state: State, position: Array, out: Array) -> None:
    """Write the non-quadratic term and the unscaled surrogate to `out` (2, component count)."""
    evaluate_graph(state, state.workspace.nonquadratic, position)
    predictor, entries = (
        state.workspace.nonquadratic.arguments,
        state.workspace.nonquadratic.results,
    )
    linear_term, curvature, predictor_component = (
        move.linear_term,
        move.curvature,
        move.predictor_component,
    )
    entry_component, nonquadratic, surrogate = move.entry_component, out[0], out[1]
    clear_array(nonquadratic)
    clear_array(surrogate)
    for j in range(predictor_component.size):
        surrogate[predictor_component[j]] += predictor[j] * (
            linear_term[j] - curvature[j] * predictor[j] / 2
        )
    for k in range(entry_component.size):
        nonquadratic[entry_component[k]] += entries[k]


@internal
def _propose_block(
    move: _Settings, state: State, replica: int, block: Array, scale: float, rng: Rng
) -> None:
    """Update the coordinates in `block`, in place, under `scale` times the surrogate."""
    position, n, K, weighted_K, surrogate_gradient, surrogate_diagonal = (
        state.position[replica],
        state.n,
        state.density.K,
        move.weighted_K,
        move.surrogate_gradient,
        move.surrogate_diagonal,
    )
    row, backward, beta = block[0] // n, rng.random() < 0.5, state.beta[replica]
    diagonal, mean = get_conditional(state, replica, row)[0], get_batch_row(state.mean, row)
    lower, upper = get_bounds(state, row)
    has_inequalities = count_inequalities(state.density.inequalities) > 0
    for pass_index in range(move.overrelaxation_count + 1):
        is_overrelaxed = pass_index > 0 if backward else pass_index < move.overrelaxation_count
        for k in range(block.size):
            index = block[block.size - 1 - k if backward else k]
            i, old = index - row * n, position[index]
            low, high = (
                compute_chord(state, row, i, old) if has_inequalities else (lower[i], upper[i])
            )
            if low >= high:
                continue
            a = diagonal[i] + scale * surrogate_diagonal[index]
            h = (
                compute_partial_derivative(state, replica, row, i)
                + scale * dot_matrix_row(K, index, surrogate_gradient)
                + a * old
            )
            a, h = temper_conditional(a, h, beta, mean, get_batch_row(state.precision, row), i)
            new = h * (2 / a) - old if is_overrelaxed else draw_univariate(a, h, low, high, rng)
            if low <= new <= high and abs(new) < np.inf:
                set_coordinate(state, replica, row, i, new)
                add_matrix_row(weighted_K, index, old - new, surrogate_gradient)


@internal
def _run_sweep(move: _Settings, state: State, replica: int, rng: Rng) -> float:
    """Propose and test each block, color by color. Return the fraction that were accepted."""
    refresh_cache(state, replica)
    begin_chords(state, replica)
    position, n, K, coloring, old = (
        state.position[replica],
        state.n,
        state.density.K,
        move.coloring,
        move.old_x,
    )
    predictor, current_values, trial_values = (
        state.workspace.nonquadratic.arguments,
        move.current_values,
        move.trial_values,
    )
    scale = (
        _estimate_surrogate_scale(move, state, position) if move.reference_predictors.size else 1.0
    )
    if rng.random() < move.widening_probability:
        scale /= 1 + 1 / np.sqrt(coloring.first[-1] / coloring.colors[-1]) / (1 - rng.random())
    set_predictor(state, position)
    if is_different(position, move.cached_position):
        _evaluate_components(move, state, position, current_values)
    for j in range(move.surrogate_gradient.size):
        move.surrogate_gradient[j] = move.linear_term[j] - move.curvature[j] * predictor[j]
    accepted_count = 0
    for color in range(coloring.colors.size - 1):
        blocks = range(coloring.colors[color], coloring.colors[color + 1])
        for t in blocks:
            block = coloring.coordinates[coloring.first[t] : coloring.first[t + 1]]
            for index in block:
                old[index] = position[index]
            _propose_block(move, state, replica, block, scale, rng)
            for index in block:
                add_matrix_row(K, index, position[index] - old[index], predictor)
        _evaluate_components(move, state, position, trial_values)
        for t in blocks:
            components, log_ratio = (
                coloring.components[coloring.first_component[t] : coloring.first_component[t + 1]],
                0.0,
            )
            for component in components:
                log_ratio += (
                    trial_values[0, component]
                    - current_values[0, component]
                    - scale * (trial_values[1, component] - current_values[1, component])
                )
            if (
                abs(log_ratio) < np.inf
                and rng.standard_exponential() > -state.beta[replica] * log_ratio
            ):
                accepted_count += 1
                for component in components:
                    current_values[0, component], current_values[1, component] = (
                        trial_values[0, component],
                        trial_values[1, component],
                    )
                continue
            for index in coloring.coordinates[coloring.first[t] : coloring.first[t + 1]]:
                add_matrix_row(K, index, old[index] - position[index], predictor)
                add_matrix_row(
                    move.weighted_K, index, position[index] - old[index], move.surrogate_gradient
                )
                set_coordinate(state, replica, index // n, index % n, old[index])
    copy_array(position, move.cached_position)
    state.counts[COST] += move.cost
    return accepted_count / coloring.colors[-1]
