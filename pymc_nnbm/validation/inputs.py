"""Argument binding and validation for every public function and distribution."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from pymc_nnbm.density.constraints.region import Region
from pymc_nnbm.density.copositivity import check_normalizable
from pymc_nnbm.density.definiteness import CURVATURE_TOLERANCE, is_definite
from pymc_nnbm.density.linalg import compute_inverse_cholesky
from pymc_nnbm.density.matrix import Matrix
from pymc_nnbm.density.support import Support
from pymc_nnbm.density.target import MAX_DENSE, Centered, Target
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.validation.labels import (
    MATRIX_NAMES,
    Labels,
    align_labels,
    find_permutation,
    get_labels,
)

Seed = int | np.random.Generator | None
# A mean this many standard deviations from zero would lose six digits of the energy.
_MAX_MEAN_DISTANCE = 1e3


def validate_array(name: str, value: Any, *, infinite: bool = False) -> Array:
    """Return `value` as a float64 array without NaN, and finite unless `infinite` is True.

    Errors refer to the argument as `name`.
    """
    try:
        if np.iscomplexobj(value):
            raise TypeError("it is complex")
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    is_invalid = np.isnan(array) if infinite else ~np.isfinite(array)
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        kind = "NaN" if np.isnan(array[index]) else "infinite"
        raise ValueError(
            f"{_format_entry(name, index)} is {kind}. Replace it with a finite number."
        )
    return array


def is_symbolic(value: Any) -> bool:
    """Return whether `value`, which may be a nested list, contains a PyTensor variable."""
    if isinstance(value, list | tuple):
        return any(map(is_symbolic, value))
    return hasattr(type(value), "get_parents")


def _format_entry(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def validate_count(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int. Raise `ValueError` unless it is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_size(n: int) -> None:
    """Raise `ValueError` if `n` exceeds the limit for a dense matrix."""
    if n > MAX_DENSE:
        raise ValueError(
            f"n = {n} is past the limit of {MAX_DENSE} for a dense A. "
            "pymc_nnbm.sample and RectifiedGaussian take larger ones as a scipy.sparse matrix."
        )


def is_asymmetric(A: Any) -> Any:
    """Return a mask of where A and A' differ by more than float32 or inversion rounding error."""
    if sparse.issparse(A):
        scale = np.sqrt(np.abs(A.diagonal()))
        excess = sparse.coo_array(abs(A - A.T) - 1e-5 * abs(A))
        excess.data = excess.data > 1e-5 * scale[excess.row] * scale[excess.col]
        return excess
    scale = np.sqrt(np.abs(np.einsum("...ii->...i", A)))
    return np.abs(A - A.mT) > 1e-5 * (np.abs(A) + scale[..., None] * scale[..., None, :])


def check_square(name: str, shape: tuple[int | None, ...]) -> None:
    """Raise `ValueError` unless `shape` is (..., n, n). None denotes an unknown length."""
    if len(shape) < 2 or len(set(shape[-2:]) - {None}) > 1 or 0 in shape[-2:]:
        raise ValueError(f"{name} must be a square matrix, but its shape is {shape}.")


def check_length(name: str, length: int | None, n: int | None) -> None:
    """Raise `ValueError` unless `length` equals `n`. None denotes an unknown length."""
    if None not in (length, n) and length != n:
        raise ValueError(
            f"{name} has length {length}, but the matrix is {n} x {n}. They must agree."
        )


def validate_symmetric(name: str, value: Any) -> Any:
    """Return `value` as a finite, square, exactly symmetric array (..., n, n) or CSR matrix."""
    if sparse.issparse(value):
        A = sparse.csr_array(value)
        validate_array(f"{name}.data", A.data)
        A = A.astype(float)
    else:
        check_size(max(getattr(value, "shape", ())[-2:], default=0))
        A = validate_array(name, value)
    check_square(name, A.shape)
    asymmetric_indices = is_asymmetric(A).nonzero()
    if len(asymmetric_indices[0]):
        index = tuple(axis[0] for axis in asymmetric_indices)
        transposed = (*index[:-2], index[-1], index[-2])
        raise ValueError(
            f"{name} is not symmetric: {_format_entry(name, index)} is {A[index]:g} but "
            f"{_format_entry(name, transposed)} is {A[transposed]:g}. If that is intended, pass "
            f"({name} + {name}.T) / 2."
        )
    return ((A + A.T) / 2).sorted_indices() if sparse.issparse(A) else (A + A.mT) / 2


def validate_bounds(
    lower: ArrayLike | None, upper: ArrayLike | None, n: int, *, allow_pinned: bool = False
) -> tuple[Array, Array]:
    """Return `lower` < `upper` as arrays (..., n). None means unbounded.

    With `allow_pinned`, some but not all coordinates of a row may have equal bounds.
    """
    low = validate_array("lower", -np.inf if lower is None else lower, infinite=True)
    high = validate_array("upper", np.inf if upper is None else upper, infinite=True)
    for name, bound in ("lower", low), ("upper", high):
        if bound.shape[-1:] not in ((), (1,), (n,)):
            raise ValueError(f"{name} has shape {bound.shape}. Give a scalar or {n} values.")
    low, high, _ = np.broadcast_arrays(low, high, np.empty(n))
    is_pinned = (
        allow_pinned & (low == high) & np.isfinite(low) & (low < high).any(-1, keepdims=True)
    )
    if (is_invalid := (low >= high) & ~is_pinned).any():
        index = np.unravel_index(is_invalid.argmax(), low.shape)
        raise ValueError(
            f"The bounds are crossed: {_format_entry('lower', index)} is {low[index]:g} and "
            f"{_format_entry('upper', index)} is {high[index]:g}. "
            "Each lower bound must be below its upper bound."
        )
    return low, high


def validate_tolerance(tol: Any) -> float:
    """Return `tol` as a float. Raise `ValueError` unless it is a positive scalar."""
    if np.ndim(tol) or not validate_array("tol", tol) > 0:
        raise ValueError(f"tol must be positive, not {tol!r}.")
    return float(tol)


def validate_matrix(name: str, value: Any) -> Any:
    """Return A, cov or tau as a symmetric matrix, or chol as a lower triangular array."""
    if name != "chol":
        return validate_symmetric(name, value)
    check_size(max(np.shape(value)[-2:], default=0))
    factor = validate_array(name, value)
    check_square(name, factor.shape)
    if np.triu(factor, 1).any():
        raise ValueError("chol must be lower triangular. Transpose an upper factor.")
    return factor


def check_definite(name: str, matrix: Any) -> None:
    """Raise `ValueError` unless cov, tau or chol gives a positive definite covariance.

    `matrix` is the result of `validate_matrix`.
    """
    square = matrix @ matrix.mT if name == "chol" else matrix
    if not is_definite(square):
        raise make_definiteness_error(name, singular=is_definite(square, -CURVATURE_TOLERANCE))


def make_definiteness_error(name: str, *, singular: bool) -> ValueError:
    if name == "tau":
        return ValueError("tau must be positive definite. For any other matrix, use A= and b=.")
    if singular:
        return ValueError(
            f"{name} must give a positive definite covariance, but it is singular, so x has no "
            "density. Add a little to its diagonal, or declare only the independent coordinates "
            "and compute the others from them."
        )
    return ValueError(
        f"{name} must give a positive definite covariance, but it has a negative eigenvalue. "
        "If rounding caused that, add a little to its diagonal."
    )


class Binding(NamedTuple):
    """The names of the matrix and location that were given, and the aligned arguments by name."""

    matrix_name: str
    location_name: str
    values: dict[str, Any]
    labels: Labels | None


def bind_arguments(arguments: dict[str, Any], *, observed_first: bool = False) -> Binding:
    """Select the parametrization, replace None by its default, and align the labels.

    `arguments` has a key for each matrix that the caller accepts. The order of x is that of the
    first labeled argument among the matrix, the location, dims, observed, the bounds and the
    initial values. With `observed_first`, dims and observed precede the location.
    """
    names = [name for name in MATRIX_NAMES if arguments.get(name) is not None]
    location, excluded = ("b", "mu") if names == ["A"] else ("mu", "b")
    if len(names) != 1 or arguments.get(excluded) is not None:
        alternative = "either A and b, or mu and " if "A" in arguments else ""
        raise ValueError(f"Give {alternative}exactly one of cov, tau and chol.")
    if isinstance(arguments.get("lower"), bool):
        raise ValueError(
            "lower is the lower bound of x, not a flag. chol is always lower triangular."
        )
    order = ["dims", "observed", "lower", "upper", "initval", "initvals"]
    order.insert(2 if observed_first else 0, location)
    values = {location: 0.0, "lower": -np.inf, "upper": np.inf}
    values |= {name: value for name, value in arguments.items() if value is not None}
    labeled = {name: values[name] for name in names + order if name in values}
    # The outcomes are the rows of a table of cutpoints, and not its last axis.
    cutpoints: Any = values.get("cutpoints")
    if is_table := get_labels(cutpoints, -2) is not None:
        labeled["cutpoints"] = cutpoints.T
    aligned, labels = align_labels(labeled)
    if cutpoints is not None:
        aligned["cutpoints"] = aligned["cutpoints"].T if is_table else cutpoints
    return Binding(names[0], location, aligned, labels)


class Arguments(NamedTuple):
    """Validated arguments, with the axes of shape `batch` flattened into one axis of rows.

    `matrix` is the argument called `name`, and `vector` is b or mu. Each has one row if it is
    shared. If `region` is set, it replaces `support`, and `matrix` is dense.
    """

    name: str
    matrix: Any
    vector: Array
    support: Support
    batch: tuple[int, ...]
    labels: Any
    region: Region | None = None
    initvals: Any = None

    def restore_batch_shape(self, rows: Any) -> Any:
        """Reshape the leading axis of `rows` to `batch`. A 0-d result becomes a Python scalar."""
        result = np.reshape(rows, (*self.batch, *np.shape(rows)[1:]))
        return result if result.ndim else result.item()

    @property
    def origin(self) -> Array:
        """The projection (rows, n) of mu onto the support where it is far from 0, and else 0."""
        projected = self.support.project_point(self.vector)
        if self.name == "A":
            return np.zeros(projected.shape)
        if self.name == "chol":
            scale = 1 / np.linalg.norm(self.matrix, axis=-1)
        else:
            scale = Matrix.from_array(self.matrix).diagonal ** (0.5 if self.name == "tau" else -0.5)
        return np.where(np.abs(projected) * scale > _MAX_MEAN_DISTANCE, projected, 0.0)

    def build_centered_target(self) -> Centered:
        """Return the normalizable target of x - `origin`. A large mean is subtracted first."""
        if self.name == "A":
            target = Target(Matrix.from_array(self.matrix), self.vector, self.support)
            check_normalizable(target)
            return Centered(target, np.zeros((1, target.n)), np.zeros(1))
        matrix, origin = Matrix.from_array(self._compute_precision()), self.origin
        origin = origin if origin.any() else origin[:1]
        b = matrix.multiply_vectors(self.vector - origin + np.zeros((len(matrix.diagonal), 1)))
        log_density_offset = np.vecdot(origin, b) + matrix.compute_half_quadratic(
            origin + np.zeros((len(b), 1))
        )
        return Centered(
            Target(matrix, b, self.support.shift_origin(origin)), origin, log_density_offset
        )

    def build_target(self) -> Target:
        """Return the normalizable target of x, without a shift of the origin."""
        target, origin, _ = self.build_centered_target()
        return (
            Target(target.matrix, target.b + target.multiply_vectors(origin), self.support)
            if origin.any()
            else target
        )

    def build_quadratic(self) -> tuple[Matrix, Array, bool]:
        """Return A, the vector b or mu, and whether that vector is mu."""
        is_mean = self.name != "A"
        vector = self.vector + np.zeros((len(self.support.lower), 1))
        return (
            Matrix.from_array(self._compute_precision() if is_mean else self.matrix),
            vector,
            is_mean,
        )

    def _compute_precision(self) -> Any:
        check_definite(self.name, self.matrix)
        if self.name == "tau":
            return self.matrix
        factor = (
            np.linalg.inv(self.matrix)
            if self.name == "chol"
            else compute_inverse_cholesky(self.matrix)
        )
        return factor.mT @ factor

    def compute_covariance(self) -> Array:
        """Return the covariance (rows, n, n) of the untruncated normal, which may be singular."""
        if self.name == "chol":
            return self.matrix @ self.matrix.mT
        if self.name == "tau":
            factor = compute_inverse_cholesky(self._compute_precision())
            return factor.mT @ factor
        is_constant = np.einsum("rii->ri", self.matrix) <= 0
        if self.matrix[is_constant].any() or not is_definite(
            self.matrix, -1e-6 * self.matrix.shape[-1] ** 0.5
        ):
            raise ValueError(
                "cov must be positive semidefinite, but it gives some direction a negative "
                "variance. Check its entries, or set its negative eigenvalues to zero."
            )
        return self.matrix


def parse_arguments(
    *, dense: bool = False, constraints: Any = False, **arguments: Any
) -> Arguments:
    """Bind and validate the numerical arguments that define a density or a batch of them.

    With `dense`, a sparse matrix is converted. A caller that supports neither constraints nor
    pinned coordinates leaves `constraints` False.
    """
    name, vector_name, values, labels = bind_arguments(arguments)
    matrix = values[name]
    if sparse.issparse(matrix) and (dense or name in ("cov", "chol")):
        check_size(matrix.shape[0])
        matrix = matrix.toarray()
    matrix, vector = validate_matrix(name, matrix), validate_array(vector_name, values[vector_name])
    n = matrix.shape[-1]
    if vector.shape[-1:] not in ((), (n,)):
        raise ValueError(
            f"{name} has shape {matrix.shape} and {vector_name} has shape {vector.shape}. "
            "They must be (n, n) and (n,), after any leading batch axes."
        )
    low, high = validate_bounds(
        values["lower"], values["upper"], n, allow_pinned=constraints is not False
    )
    leading = matrix.shape[:-2], vector.shape[:-1], low.shape[:-1]
    try:
        batch = np.broadcast_shapes(*leading)
    except ValueError:
        raise ValueError(
            f"The batch axes of {name}, {vector_name} and the bounds are {leading[0]}, "
            f"{leading[1]} and {leading[2]}, which do not broadcast."
        ) from None
    if 0 in batch:
        raise ValueError(f"The batch has shape {batch}, which is empty. Pass at least one density.")

    def flatten_batch(values: Array, *core: int) -> Array:
        is_shared = np.prod(values.shape[: -len(core)]) == 1
        broadcast = (
            values + np.zeros(core) if is_shared else np.broadcast_to(values, (*batch, *core))
        )
        return np.ascontiguousarray(broadcast.reshape(-1, *core))

    region = None if constraints is False else Region.from_constraints(constraints, low, high)
    matrix = matrix.toarray() if region and sparse.issparse(matrix) else matrix
    matrix = matrix if sparse.issparse(matrix) else flatten_batch(matrix, n, n)
    support, initvals = (
        Support(flatten_batch(low, n), flatten_batch(high, n)),
        values.get("initvals"),
    )
    return Arguments(
        name, matrix, flatten_batch(vector, n), support, batch, labels, region, initvals
    )


def parse_target(
    A: Any,
    b: ArrayLike | None,
    lower: ArrayLike | None,
    upper: ArrayLike | None,
    *,
    draws: Iterable[Any] = (),
    **arguments: Any,
) -> Target:
    """Return one normalizable target, ordered like the first of `draws` that has its labels."""
    parsed = parse_arguments(A=A, b=b, lower=lower, upper=upper, **arguments)
    if parsed.batch:
        raise ValueError(f"Give one density, not a batch of shape {parsed.batch}.")
    target = parsed.build_target()
    orders = (find_permutation(parsed.labels, get_labels(variable)) for variable in draws)
    if (order := next(filter(None, orders), None)) is None:
        return target
    vectors = (v[:, order] for v in (target.b, target.support.lower, target.support.upper))
    return Target.from_arrays(
        validate_symmetric("A", target.A[..., order, :][..., order]), *vectors
    )


def check_start(name: str, x: Array, lower: Array, upper: Array) -> None:
    """Raise `ValueError` unless the initial value x of `name` is finite and within its bounds."""
    x, lower, upper = np.broadcast_arrays(x, lower, upper)
    outside = ~((x >= lower) & (x <= upper) & np.isfinite(x))
    if outside.any():
        index = np.unravel_index(outside.argmax(), x.shape)
        raise ValueError(
            f"The start is outside the support: {name}[{index[-1]}] is {x[index]:g}, but its "
            f"bounds are [{lower[index]:g}, {upper[index]:g}]. Change or remove its initval."
        )
