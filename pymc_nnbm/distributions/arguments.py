"""Conversion of distribution arguments to tensors. `validation.inputs` checks known values."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.sparse as pts
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, convert_shape
from pymc.logprob.abstract import MeasurableOp
from pymc.model import modelcontext
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_nnbm.approximations.reduction import Quadratic
from pymc_nnbm.compat import to_sparse_constant
from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.constraints.rows import to_constraint_list
from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.target import MAX_DENSE, stack_parameters
from pymc_nnbm.distributions.log_density import MAX_SMALL_SIZE, Parameters
from pymc_nnbm.distributions.matrices import Dense, Diagonal, SymbolicMatrix, extract_diagonal
from pymc_nnbm.distributions.scale import (
    draw_from_prior,
    fold_constants,
    get_constant_value,
    get_fixed_value,
    split_scale,
)
from pymc_nnbm.distributions.sparse import (
    Sparse,
    Term,
    extract_sparse_terms,
    get_max_sparse_size,
    is_sparse,
)
from pymc_nnbm.validation import inputs
from pymc_nnbm.validation.labels import Dimension

# For a diagonal matrix argument, A = argument ** exponent.
_PRECISION_EXPONENTS = {"A": 1, "tau": 1, "cov": -1, "chol": -2}
_DENSE_LIMIT_MESSAGE = (
    f"This {{name}} would need a dense matrix with n = {{n}}, past the limit of {MAX_DENSE}. "
    "To keep it sparse, pass A= or tau= as a sum of fixed sparse matrices, each times a scalar, "
    "such as tau * pytensor.sparse.as_sparse(Q)."
)


def to_tensor(name: str, value: Any, *, infinite: bool = False) -> Any:
    """Convert `value` to a float64 tensor. `infinite` allows inf, and `name` labels errors."""
    if sparse.issparse(value):
        value = value.toarray()
    if isinstance(value, list | tuple) and inputs.is_symbolic(value):
        value = pt.stack([to_tensor(name, element, infinite=infinite) for element in value])
    if not isinstance(value, Variable):
        return pt.as_tensor(inputs.validate_array(name, value, infinite=infinite))
    return value.astype("float64")


def _validate_known_matrix(name: str, value: Any, matrix: Any) -> Any:
    """Validate and return `matrix`, the tensor of `value`. A numeric `value` is symmetrized."""
    if (known := get_fixed_value(matrix)) is None:
        _check_random_matrix(name, matrix)
        return matrix
    validated = inputs.validate_matrix(name, known)
    if name != "A":
        inputs.check_definite(name, validated)
    return matrix if isinstance(value, Variable) else pt.as_tensor(validated)


def _check_random_matrix(name: str, matrix: Any) -> None:
    """Raise `ValueError` if a prior draw of `matrix` is triangular and `name` is not "chol".

    A Cholesky factor passed instead of a matrix would silently define a different matrix.
    """
    random_variables = (
        v for v in ancestors([matrix]) if isinstance(v.owner and v.owner.op, MeasurableOp)
    )
    if name == "chol" or not any(getattr(v, "ndim", 0) for v in random_variables):
        return
    draw = draw_from_prior(matrix)
    if draw is not None and np.triu(draw, 1).any() != np.tril(draw, -1).any():
        raise ValueError(
            f"{name} is not symmetric: a draw from its prior is triangular. If it is a Cholesky "
            "factor L, as pm.LKJCorr may return, pass L @ L.T, or chol=L for a covariance."
        )


def bind_call(
    dist: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, observed_first: bool = False
) -> dict[str, Any]:
    """Bind `args` and `kwargs` to the signature of `dist`. Return keywords with aligned labels."""
    call = inspect.signature(dist).bind(*args, **kwargs)
    call.apply_defaults()
    keywords = call.arguments.pop("kwargs") | call.arguments
    name = (convert_dims(keywords.get("dims")) or [None])[-1]
    dimension = Dimension(name, name and modelcontext(None).coords.get(name))
    binding = inputs.bind_arguments(keywords | {"dims": dimension}, observed_first=observed_first)
    return {k: v if k == "dims" else binding.values.get(k, v) for k, v in keywords.items()}


def parse_tensors(
    to_matrix: Callable[[str, Any], SymbolicMatrix], shape: Any, **keywords: Any
) -> tuple[Any, ...]:
    """Return the result of `to_matrix`, then the location, lower and upper of shape (..., n)."""
    name, location_name, values, _ = inputs.bind_arguments(keywords)
    matrix, vectors = to_matrix(name, values[name]), []
    n = get_known_length(matrix.n)
    for vector_name in location_name, "lower", "upper":
        vector = to_checked_tensor(
            vector_name, values[vector_name], infinite=vector_name != location_name
        )
        if vector.ndim:
            inputs.check_length(
                vector_name, get_known_length(vector.type.shape[-1] or vector.shape[-1]), n
            )
        vectors.append(vector if vector.ndim else fold_constants(pt.alloc(vector, matrix.n)))
    if (shape := convert_shape(shape)) is not None:
        length = get_known_length(shape[-1]) if len(shape) else 0
        inputs.check_length("The last axis of shape, dims or observed", length, n)
    return matrix, *vectors


def to_covariance(name: str, value: Any) -> Dense:
    """Return the covariance defined by `value`, where `name` is "cov", "tau" or "chol"."""
    matrix = to_tensor(name, value)
    inputs.check_square(name, matrix.type.shape)
    inputs.check_size(get_known_length(Dense(matrix).n) or 0)
    matrix = _validate_known_matrix(name, value, matrix)
    if name != "cov":
        matrix = matrix @ matrix.mT if name == "chol" else pt.linalg.inv(matrix)
    return Dense(fold_constants(matrix))


def to_precision(name: str, value: Any) -> SymbolicMatrix:
    """Return the A defined by `value`, where `name` is "A", "cov", "tau" or "chol"."""
    if isinstance(value, np.ndarray):
        inputs.check_size(max(value.shape[-2:], default=0))
    if sparse.issparse(value):
        value = to_sparse_constant(
            inputs.validate_symmetric(name, value) if name != "chol" else value
        )
    if isinstance(value, Variable) and (sparse_size := get_max_sparse_size(value)):
        terms = extract_sparse_terms(value)
        if (
            terms is not None
            and (sparse_precision := _build_sparse_precision(name, terms)) is not None
        ):
            return sparse_precision
        if sparse_size > MAX_DENSE:
            raise ValueError(_DENSE_LIMIT_MESSAGE.format(name=name, n=sparse_size))
        value = _to_dense(value) if terms is None else Sparse.from_terms(terms).dense
    matrix = to_tensor(name, value)
    inputs.check_square(name, matrix.type.shape)
    if (diagonal := extract_diagonal(matrix)) is not None:
        return _build_diagonal_precision(name, diagonal)
    matrix = _validate_known_matrix(name, value, matrix)
    return Dense(matrix) if name == "A" else _build_dense_precision(name, matrix)


def _to_dense(matrix: Any) -> Any:
    return pts.dense_from_sparse(matrix) if is_sparse(matrix) else matrix


def _build_sparse_precision(name: str, terms: list[Term]) -> SymbolicMatrix | None:
    """Return A from the sparse `terms` of the argument `name`, as `Diagonal` or `Sparse`.

    Return None if the matrix is not diagonal and either n <= `MAX_SMALL_SIZE` or A requires its
    inverse, which is dense.
    """
    constants: list[Any] = [get_constant_value(Q) for _, Q in terms]
    if all(Q is not None and Q.shape[0] == Q.shape[1] and Matrix(Q).is_diagonal for Q in constants):
        diagonals = [scale * Q.diagonal() for (scale, _), Q in zip(terms, constants, strict=True)]
        return _build_diagonal_precision(name, sum(diagonals[1:], diagonals[0]))
    known: list[Any] = [get_fixed_value(Q) for _, Q in terms]
    if _PRECISION_EXPONENTS[name] != 1 or known[0].shape[0] <= MAX_SMALL_SIZE:
        return None
    symmetrized = [inputs.validate_symmetric(name, Q) for Q in known]
    matrix = Sparse.from_terms(
        [
            (scale, Q if constant is None else to_sparse_constant(symmetric))
            for (scale, Q), constant, symmetric in zip(terms, constants, symmetrized, strict=True)
        ]
    )
    if (
        name == "tau"
        and (decomposition := matrix.extract_scales())
        and not decomposition[0].is_definite()
    ):
        raise inputs.make_definiteness_error(name, singular=False)
    return matrix


def _build_diagonal_precision(name: str, diagonal: Any) -> Diagonal:
    """Return A from the `diagonal` (..., n) of the argument `name`, validated if it is known."""
    if (known := get_fixed_value(diagonal)) is not None:
        known = inputs.validate_array(f"The diagonal of {name}", known) ** (
            2 if name == "chol" else 1
        )
        if name != "A" and (known <= 0).any():
            raise inputs.make_definiteness_error(name, singular=not (known < 0).any())
    if _PRECISION_EXPONENTS[name] == 1:
        return Diagonal(fold_constants(diagonal))
    scale, unscaled = split_scale(diagonal)
    entries = fold_constants(unscaled ** _PRECISION_EXPONENTS[name])
    return Diagonal(
        entries if unscaled is diagonal else entries * scale ** _PRECISION_EXPONENTS[name]
    )


def _build_dense_precision(name: str, matrix: Any) -> Dense:
    """Return A from `matrix`, where `name` is "cov", "tau" or "chol". A is NaN if it is invalid.

    A free scalar factor stays outside the factorization.
    """
    scale, factored = Dense(matrix).split_signed_scale()
    unscaled = factored.dense
    if name == "tau":
        valid = pt.all(Dense(pt.linalg.cholesky(unscaled)).diagonal > 0, axis=-1)
        A = pt.switch(valid[..., None, None], unscaled, np.nan)
    else:
        factor = unscaled if name == "chol" else pt.linalg.cholesky(unscaled)
        inverse = pt.linalg.solve_triangular(
            factor, pt.eye(unscaled.shape[-1]), lower=True, check_finite=False
        )
        A = inverse.mT @ inverse
    return Dense(
        fold_constants(A)
        if unscaled is matrix
        else fold_constants(A) * scale ** _PRECISION_EXPONENTS[name]
    )


def get_known_length(length: Any) -> int | None:
    """Return the current value of the symbolic `length`, or None if it is not fixed."""
    known = get_fixed_value(pt.as_tensor(length))
    return None if known is None else int(known)


def to_checked_tensor(name: str, value: Any, *, infinite: bool = False) -> Any:
    """Return `to_tensor(name, value)`, and also validate the value of a fixed symbolic input."""
    variable = to_tensor(name, value, infinite=infinite)
    if (known := get_fixed_value(variable)) is not None:
        inputs.validate_array(name, known, infinite=infinite)
    return variable


def build_region(constraints: Any, lower: Any, upper: Any) -> Region | None:
    """Return the `Region`, or None for a box in which no constant bounds fix a coordinate."""
    lower_value, upper_value = get_constant_value(lower), get_constant_value(upper)
    if lower_value is not None and upper_value is not None:
        return Region.from_constraints(
            constraints,
            *inputs.validate_bounds(
                lower_value, upper_value, lower_value.shape[-1], allow_pinned=True
            ),
        )
    if to_constraint_list(constraints):
        raise ValueError(
            "With constraints, lower, upper and the size of the matrix must be constants, not "
            "pm.Data or random variables. For variable bounds, shift or scale the variable."
        )
    return None


def set_initial_point(parameters: Parameters, region: Region) -> Region:
    """Return `region` with its `point` near the probability mass, and check that Z is finite.

    Return `region` unchanged if A (up to a scale) or the location is not known.
    """
    if decomposition := parameters.extract_scales():
        parameters = decomposition[0]
    A, location = get_fixed_value(parameters.matrix.dense), get_fixed_value(parameters.location)
    if A is None or location is None:
        return region
    target = stack_parameters(A, location, region.box.lower[0], region.box.upper[0])[0]
    quadratic = Quadratic(target.matrix, target.b, parameters.centered)
    if quadratic.rows > 1:
        quadratic.check_normalizable(region)
    return quadratic.take_row(0).reduce_to_region(region).region


def check_fixed_parameters(parameters: Parameters) -> None:
    """Raise if the fixed values in `parameters` imply invalid bounds or an infinite Z."""
    if decomposition := parameters.extract_scales():
        parameters = decomposition[0]
    known: list[Any] = [
        get_fixed_value(v) for v in (*parameters.matrix.arrays, *parameters.inputs[-3:])
    ]
    *matrix, b, lower, upper = known
    if lower is None or upper is None:
        return
    lower, upper = inputs.validate_bounds(lower, upper, lower.shape[-1])
    if not parameters.centered and all(v is not None for v in matrix):
        if b is None:
            b = np.where(np.isinf(upper), -1e100, 1e100)
        parameters.matrix.check_normalizable(*matrix, b, lower, upper)
