"""Symbolic representations of A: dense, diagonal, or (in `sparse`) a sum of sparse terms.

Each keeps free scalar factors outside its products, so that the compiler can distinguish a rescaled
matrix from a changed one.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import AllocDiag, Eye
from pytensor.tensor.elemwise import DimShuffle

from pymc_nnbm.density.copositivity import check_independent, check_normalizable
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.target import Target, stack_parameters
from pymc_nnbm.distributions.scale import (
    fold_constants,
    get_fixed_value,
    get_scalar_op,
    is_fixed,
    split_fixed_terms,
    split_scale,
)
from pymc_nnbm.distributions.signs import is_positive
from pymc_nnbm.kernels.runtime.jit import Array

# A fixed matrix and (scale, coordinate count) pairs. Each scale multiplies one diagonal block.
ScaleDecomposition = tuple["SymbolicMatrix", list[tuple[TensorVariable, Any]]]


class SymbolicMatrix(ABC):
    """A symmetric matrix, defined by `inputs` of a random variable's node."""

    def __init__(self, *inputs: Any) -> None:
        self.inputs = inputs

    @property
    @abstractmethod
    def signature(self) -> str:
        """The core axes of the inputs, as in a NumPy gufunc."""

    @property
    @abstractmethod
    def diagonal(self) -> TensorVariable: ...

    @property
    @abstractmethod
    def dense(self) -> TensorVariable: ...

    @abstractmethod
    def multiply_vectors(self, x: Any) -> TensorVariable:
        """Return Ax for `x` of shape (..., n)."""

    @abstractmethod
    def split_scale(self) -> tuple[TensorVariable, "SymbolicMatrix"]:
        """Return (c, R) with A = c R, moving every non-fixed scalar factor into the scalar c."""

    @abstractmethod
    def is_definite(self) -> bool:
        """Return whether the current value of a fixed matrix is positive definite."""

    @staticmethod
    @abstractmethod
    def build_target(*values: Array) -> tuple[Target, tuple[int, ...]]:
        """Return a `Target` and its batch shape, from the values of `arrays`, b and the bounds."""

    @staticmethod
    def standardize_values(*values: Array) -> tuple[tuple[Array, ...], float]:
        """Return arguments of `build_target` that hit caches more often, and the scale of x.

        Draws for the returned arguments, times the scale, are draws for `values`.
        """
        return values, 1.0

    @property
    def arrays(self) -> tuple[Any, ...]:
        """The inputs as dense arrays."""
        return self.inputs

    @property
    def n(self) -> TensorVariable:
        diagonal = self.split_scale()[1].diagonal
        return pt.as_tensor(diagonal.type.shape[-1] or diagonal.shape[-1])

    def split_signed_scale(self) -> tuple[TensorVariable, "SymbolicMatrix"]:
        """Return `split_scale()`, with both factors negated if R has a known negative diagonal."""
        scale, unscaled = self.split_scale()
        known = get_fixed_value(unscaled.diagonal)
        return (
            (-scale, unscaled.to_negated())
            if known is not None and (known < 0).all()
            else (scale, unscaled)
        )

    def extract_scales(self) -> ScaleDecomposition | None:
        """Return A as a fixed matrix and its scalar factors, or None if it has no such form."""
        scale, unscaled = self.split_signed_scale()
        return (unscaled, [(scale, unscaled.n)]) if all(map(is_fixed, unscaled.inputs)) else None

    def check_normalizable(self, *values: Array) -> None:
        """Raise if Z is infinite for these values of `arrays`, of b and of the bounds."""
        check_normalizable(self.build_target(*values)[0])

    def to_negated(self) -> "SymbolicMatrix":
        return type(self)(-self.inputs[0])

    def build_quadratic_terms(self, x: Any) -> list[tuple[TensorVariable, TensorVariable]]:
        """Return pairs of a scalar and an array (..., n), whose products sum to x'Ax."""
        scale, unscaled = self.split_scale()
        return [(scale, x * unscaled.multiply_vectors(x))]


class Dense(SymbolicMatrix):
    """A stored as one input of shape (..., n, n)."""

    signature = "(n,n)"

    @property
    def diagonal(self) -> TensorVariable:
        return pt.diagonal(self.dense, axis1=-2, axis2=-1)

    @property
    def dense(self) -> TensorVariable:
        return self.inputs[0]

    def multiply_vectors(self, x: Any) -> TensorVariable:
        A = self.dense
        if all(A.type.broadcastable[:-2]):
            product = pt.dot(x, A.squeeze(tuple(range(A.ndim - 2))))
            return pt.atleast_Nd(product, n=A.ndim - 1)
        return (x[..., None] * A).sum(-2)

    def split_scale(self) -> tuple[TensorVariable, SymbolicMatrix]:
        scale, unscaled = split_scale(self.dense)
        return scale, Dense(unscaled)

    def build_quadratic_terms(self, x: Any) -> list[tuple[TensorVariable, TensorVariable]]:
        if len(terms := split_fixed_terms(self.dense) or []) > 1:
            return [(scale, x * pt.dot(x, matrix)) for scale, matrix in terms]
        return super().build_quadratic_terms(x)

    def is_definite(self) -> bool:
        known = get_fixed_value(self.dense)
        return known is not None and is_definite(known)

    @staticmethod
    def build_target(*values: Array) -> tuple[Target, tuple[int, ...]]:
        return stack_parameters(*values)


class Diagonal(SymbolicMatrix):
    """A stored as its diagonal, one input of shape (..., n)."""

    signature = "(n)"

    @property
    def diagonal(self) -> TensorVariable:
        return self.inputs[0]

    @property
    def dense(self) -> TensorVariable:
        return self.diagonal[..., None] * pt.eye(self.n)

    def multiply_vectors(self, x: Any) -> TensorVariable:
        return self.diagonal * x

    def split_scale(self) -> tuple[TensorVariable, SymbolicMatrix]:
        scale, unscaled = split_scale(self.diagonal)
        return scale, Diagonal(unscaled)

    def is_definite(self) -> bool:
        return is_positive(self.diagonal)

    def check_normalizable(self, *values: Array) -> None:
        check_independent(*values)

    @staticmethod
    def build_target(*values: Array) -> tuple[Target, tuple[int, ...]]:
        """Return one row with one coordinate for each entry, so n becomes a batch axis."""
        if len({v.shape[-1] for v in values}) > 1:
            shapes = [v.shape for v in values]
            raise ValueError(f"A's diagonal, b and the bounds have unequal lengths: {shapes}.")
        return stack_parameters(values[0][..., None, None], *(v[..., None] for v in values[1:]))


def _get_broadcast_diagonal(factor: Any) -> TensorVariable:
    """Return the diagonal of `factor`, an array that broadcasts against a matrix."""
    if any(factor.type.broadcastable[-2:]):
        return factor.squeeze(-2 if factor.type.broadcastable[-2] else -1)
    return fold_constants(pt.diagonal(factor, axis1=-2, axis2=-1))


def extract_diagonal(matrix: Any) -> TensorVariable | None:
    """Return the diagonal (..., n) of `matrix` if it is provably diagonal, and None otherwise."""
    if matrix.type.shape[-2:] == (1, 1):
        return matrix.squeeze(-1)
    if isinstance(matrix, Constant):
        entries = np.einsum("...ii->...i", matrix.data)
        is_diagonal = np.count_nonzero(entries) == np.count_nonzero(matrix.data)
        return pt.as_tensor(entries.copy()) if is_diagonal else None
    if matrix.owner is None:
        return None
    op, inputs = get_scalar_op(matrix) or matrix.owner.op, matrix.owner.inputs
    last_two = (matrix.ndim - 2, matrix.ndim - 1)
    if isinstance(op, AllocDiag) and (op.offset, op.axis1, op.axis2) == (0, *last_two):
        return inputs[0]
    if isinstance(op, Eye) and get_fixed_value(inputs[2]) == 0:
        return fold_constants(pt.ones((inputs[0],)))
    if isinstance(op, DimShuffle) and op.is_left_expand_dims and inputs[0].ndim > 1:
        inner = extract_diagonal(inputs[0])
        return None if inner is None else pt.atleast_Nd(inner, n=matrix.ndim - 1)
    if not isinstance(op, ps.Mul | ps.TrueDiv | ps.Add | ps.Sub | ps.Neg | ps.Cast | ps.Identity):
        return None
    diagonals = [None if any(v.type.broadcastable[-2:]) else extract_diagonal(v) for v in inputs]
    has_diagonal = [diagonal is not None for diagonal in diagonals]
    required = has_diagonal[:1] if isinstance(op, ps.TrueDiv) else has_diagonal
    if not (any(has_diagonal) if isinstance(op, ps.Mul) else all(required)):
        return None
    pairs = zip(inputs, diagonals, strict=True)
    return matrix.owner.op(
        *(_get_broadcast_diagonal(v) if diagonal is None else diagonal for v, diagonal in pairs)
    )
