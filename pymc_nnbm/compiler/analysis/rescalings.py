"""Detection of interweaving moves, which rescale x jointly with a scale hyperparameter."""

from typing import Any

import numpy as np
from scipy import sparse

from pymc_nnbm.density.density import NonQuadraticTerm, Rescaling, WeightedQuadratic
from pymc_nnbm.kernels.runtime.jit import Array

# The mode of a correlated prior needs a dense solve, which is limited to this size.
_MAX_SOLVE_SIZE = 500
# The step size of finite differences.
_DIFFERENCE_STEP = 0.01


def _build_centering_map(
    A: sparse.csr_array, coupling: sparse.csr_array, b: Array, coordinates: Array
) -> tuple[sparse.csr_array, Array] | None:
    """Return (M, shift) such that `M @ position + shift` is x[coordinates] minus its mode.

    The mode is conditional, under exp(-x'Ax/2 + x'(b + coupling @ position[len(x):])). Returns None
    if the diagonal of A is not positive at `coordinates` or the solve exceeds `_MAX_SOLVE_SIZE`.
    """
    block, rows = (
        A[coordinates][:, coordinates],
        sparse.csr_array(sparse.hstack([A[coordinates], -coupling[coordinates]])),
    )
    if not (block.diagonal() > 0).all():
        return None
    if block.nnz == len(coordinates):
        return sparse.diags_array(1 / block.diagonal()) @ rows, -b[coordinates] / block.diagonal()
    if rows.nnz > block.nnz or b[coordinates].any():
        if len(coordinates) > _MAX_SOLVE_SIZE:
            return None
        inverse, off_block = np.linalg.pinv(block.toarray(), hermitian=True), rows.toarray()
        off_block[:, coordinates] = 0
        return _build_selection_matrix(coordinates, rows.shape[1]) + sparse.csr_array(
            inverse @ off_block
        ), -inverse @ b[coordinates]
    return _build_selection_matrix(coordinates, rows.shape[1]), np.zeros(len(coordinates))


def _build_selection_matrix(indices: Array, length: int) -> sparse.csr_array:
    """Return the matrix that selects `indices` from a vector of this `length`."""
    return sparse.eye_array(length, format="csr")[indices]


def find_rescalings(
    quadratic: WeightedQuadratic,
    parameters: Array,
    hyperparameter_count: int,
    owners: list[Any],
    coordinates_by_rv: dict[Any, Array],
) -> tuple[Rescaling, ...]:
    """Return rescalings for the terms whose weight is exponential in one hyperparameter.

    `parameters` is the position after x, and `owners` has the owner of each term. A prior's terms
    rescale its variable, at `coordinates_by_rv` in x, about the prior's mode. Other terms, such as
    those with a gain, rescale all their coordinates. Any rescaling is a valid move, so this
    heuristic affects only efficiency.
    """
    matrix = quadratic.matrix
    weights = quadratic.compute_weights(parameters)
    perturbed_weights = np.array(
        [
            quadratic.compute_weights(parameters + _DIFFERENCE_STEP * unit)
            for unit in np.eye(hyperparameter_count, len(parameters))
        ]
    )
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(
            np.log(perturbed_weights / weights) / _DIFFERENCE_STEP, posinf=0, neginf=0
        )
    index_by_owner = {owner: k for k, owner in enumerate(dict.fromkeys(owners))}
    owner_indices, rescalings = np.array([index_by_owner[v] for v in owners]), []
    for index in range(hyperparameter_count):
        scaled_columns = (np.abs(growth[index, matrix.term_index]) > 0.1) & (
            matrix.term_diagonal * weights[matrix.term_index] > 0
        )
        for k in np.unique(owner_indices[matrix.term_index[scaled_columns]]):
            owner_columns, owner = (
                scaled_columns & (owner_indices[matrix.term_index] == k),
                list(index_by_owner)[k],
            )
            rate, term_mask = (
                -np.median(growth[index, matrix.term_index[owner_columns]]) / 2,
                owner_indices == k,
            )
            coordinates = np.unique(matrix.coordinate[owner_columns])
            if owner in coordinates_by_rv:
                coordinates = np.intersect1d(coordinates, coordinates_by_rv[owner])
            elif np.ptp(growth[index, term_mask]) < 0.1 and quadratic.linear[:, term_mask].nnz:
                continue  # A noise level, which scales the residuals and not x.
            else:
                term_mask &= np.abs(growth[index] + 2 * rate) < 0.1
            jacobian = (perturbed_weights - weights).T * term_mask[:, None] / _DIFFERENCE_STEP
            jacobian[:, index] = 0
            jacobian = np.pad(
                jacobian * (owner in coordinates_by_rv),
                ((0, 0), (0, len(parameters) - hyperparameter_count)),
            )
            coupling = sparse.csr_array(quadratic.linear @ jacobian)
            b = quadratic.linear @ (weights * term_mask) - coupling @ parameters
            centering = (
                _build_centering_map(
                    matrix.compute_sparse_sum(weights * term_mask), coupling, b, coordinates
                )
                if len(coordinates)
                else None
            )
            if centering is not None:
                rescalings.append(Rescaling(index, float(rate), coordinates, *centering))
    return tuple(rescalings)


def find_gain_rescalings(
    nonquadratic: NonQuadraticTerm, position: Array, hyperparameter_count: int, indices: list[Array]
) -> tuple[Rescaling, ...]:
    """Return the rescalings that leave `nonquadratic` invariant, as for `scale * z` under a link.

    `indices` holds the coordinates in x of each variable that may be rescaled.
    """
    size = nonquadratic.K.shape[1]
    # At zero, where many variables start, a gain would have no effect.
    position = position + np.pad(
        _DIFFERENCE_STEP * np.random.default_rng(0).random(size), (0, len(position) - size)
    )

    def evaluate_entries(point: Array) -> Array:
        arguments = np.append(nonquadratic.K @ point[:size] + nonquadratic.c, point[size:])
        return nonquadratic.function.function(arguments)[: len(nonquadratic.entry_row)]

    def compute_central_difference(direction: Array) -> Array:
        return evaluate_entries(position + _DIFFERENCE_STEP * direction) - evaluate_entries(
            position - _DIFFERENCE_STEP * direction
        )

    scale_differences = [
        compute_central_difference(position * np.isin(np.arange(len(position)), coordinates))
        for coordinates in indices
    ]
    rescalings = []
    for index in np.flatnonzero(nonquadratic.uses_hyperparameter[:hyperparameter_count]):
        hyperparameter_difference = compute_central_difference(
            np.eye(1, len(position), size + index)[0]
        )
        for coordinates, difference in zip(indices, scale_differences, strict=True):
            rate = -(hyperparameter_difference @ difference) / (difference @ difference)
            if np.linalg.norm(
                hyperparameter_difference + rate * difference
            ) < _DIFFERENCE_STEP * np.linalg.norm(hyperparameter_difference):
                centering = (
                    _build_selection_matrix(coordinates, len(position)),
                    np.zeros(len(coordinates)),
                )
                rescalings.append(Rescaling(int(index), float(rate), coordinates, *centering))
    return tuple(rescalings)
