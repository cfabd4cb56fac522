"""A sparse A: a sum of fixed sparse matrices, each times a scalar that may be free."""

import operator
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.sparse as pts
import pytensor.tensor as pt
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_nnbm.compat import to_sparse_constant
from pymc_nnbm.density.definiteness import is_definite
from pymc_nnbm.density.target import Target
from pymc_nnbm.distributions.matrices import ScaleDecomposition, SymbolicMatrix
from pymc_nnbm.distributions.scale import (
    fold_constants,
    get_constant_value,
    get_fixed_value,
    get_scalar_op,
    is_fixed,
    is_scalar,
)
from pymc_nnbm.kernels.runtime.jit import Array

Term = tuple[TensorVariable, Any]

# PyTensor 2 and 3 name these Ops differently.
_SPARSE_MULTIPLY_OP = type((pts.csr_matrix() * pt.scalar()).owner.op)
_SPARSE_ADD_OP = type((pts.csr_matrix() + pts.csr_matrix()).owner.op)


def _make_unit_scale() -> TensorVariable:
    return pt.constant(1.0, dtype="float64")


def is_sparse(variable: Any) -> bool:
    return isinstance(variable.type, pts.SparseTensorType)


def _sum_operands(operands: Any) -> Any:
    return reduce(operator.add, operands)


def _extract_diagonal(matrix: Any) -> TensorVariable:
    """Return the diagonal (n,) of the symbolic sparse `matrix`."""
    data, columns, indptr, shape = pts.csm_properties(matrix)
    rows = pt.repeat(pt.arange(shape[0]), pt.diff(indptr))
    return fold_constants(pt.zeros((shape[0],), "float64")[rows].inc(data * pt.eq(rows, columns)))


def _multiply_sparse(matrix: Any, x: Any) -> TensorVariable:
    """Return the sparse `matrix` times each row of `x` (..., n)."""
    x = x.astype("float64")
    if x.ndim == 1:
        return pts.structured_dot(matrix, x[:, None])[:, 0]
    if x.ndim == 2:
        return pts.structured_dot(matrix, x.T).T
    return _multiply_sparse(matrix, x.reshape((-1, x.shape[-1]))).reshape(x.shape)


class Sparse(SymbolicMatrix):
    """A sum of terms. `inputs` alternates each term's scalar and its symmetric sparse matrix."""

    @classmethod
    def from_terms(cls, terms: list[Term]) -> "Sparse":
        return cls(*(factor for term in terms for factor in term))

    @property
    def terms(self) -> list[Term]:
        return list(zip(self.inputs[::2], self.inputs[1::2], strict=True))

    @property
    def signature(self) -> str:
        return ",".join(["(),(n,n)"] * len(self.terms))

    @property
    def arrays(self) -> tuple[Any, ...]:
        return tuple(v for scale, Q in self.terms for v in (scale, *pts.csm_properties(Q)[:3]))

    @property
    def n(self) -> TensorVariable:
        return fold_constants(pts.csm_properties(self.inputs[1])[3][0].astype("int64"))

    @property
    def diagonal(self) -> TensorVariable:
        return _sum_operands(scale * _extract_diagonal(Q) for scale, Q in self.terms)

    @property
    def dense(self) -> TensorVariable:
        return _sum_operands(
            scale * fold_constants(pts.dense_from_sparse(Q)) for scale, Q in self.terms
        )

    def multiply_vectors(self, x: Any) -> TensorVariable:
        return _sum_operands(scale * _multiply_sparse(Q, x) for scale, Q in self.terms)

    def build_quadratic_terms(self, x: Any) -> list[Term]:
        return [(scale, x * _multiply_sparse(Q, x)) for scale, Q in self.terms]

    def split_scale(self) -> tuple[TensorVariable, SymbolicMatrix]:
        (scale, Q), *others = self.terms
        return (
            (_make_unit_scale(), self)
            if others or is_fixed(scale)
            else (scale, Sparse(_make_unit_scale(), Q))
        )

    def to_negated(self) -> SymbolicMatrix:
        return Sparse.from_terms([(-scale, Q) for scale, Q in self.terms])

    def extract_scales(self) -> ScaleDecomposition | None:
        """Return the unscaled sum and each term's scale, or None if terms share a coordinate.

        With several terms, every matrix must also be constant.
        """
        if len(self.terms) == 1:
            return super().extract_scales()
        matrices: list[Any] = [get_constant_value(Q) for _, Q in self.terms]
        if any(Q is None for Q in matrices):
            return None
        is_nonzero_row = np.array([abs(Q) @ np.ones(Q.shape[0]) > 0 for Q in matrices])
        if is_nonzero_row.sum(0).max() > 1:
            return None
        unscaled = Sparse(_make_unit_scale(), to_sparse_constant(_sum_operands(matrices)))
        return unscaled, list(zip(self.inputs[::2], is_nonzero_row.sum(1).tolist(), strict=True))

    def is_definite(self) -> bool:
        return is_definite(_assemble_csr(*map(get_fixed_value, self.arrays)))

    @staticmethod
    def build_target(*values: Array) -> tuple[Target, tuple[int, ...]]:
        A, vectors = _assemble_csr(*values[:-3]), values[-3:]
        if {v.shape[-1] for v in vectors} != {A.shape[0]}:
            raise ValueError(f"A has shape {A.shape}, which b and the bounds do not match.")
        shape = np.broadcast_shapes(*(v.shape for v in vectors))
        b, lower, upper = (v if v.size == shape[-1] else np.broadcast_to(v, shape) for v in vectors)
        return Target.from_arrays(A, b, lower, upper), shape[:-1]

    @staticmethod
    def standardize_values(*values: Array) -> tuple[tuple[Array, ...], float]:
        scale, *other_values = values
        is_cone = all(((v == 0) | np.isinf(v)).all() for v in values[-3:])
        if len(values) == 7 and is_cone and 0 < scale < np.inf:
            return (np.ones(()), *other_values), float(scale) ** -0.5
        return values, 1.0


def _assemble_csr(*values: Any) -> sparse.csr_array:
    """Return A from the `values` of `Sparse.arrays`. By symmetry, CSC data can be read as CSR."""
    terms = (values[i : i + 4] for i in range(0, len(values), 4))
    return _sum_operands(
        sparse.csr_array((scale * data, columns, indptr), shape=(len(indptr) - 1,) * 2)
        for scale, data, columns, indptr in terms
    )


def _scale_terms(terms: list[Term] | None, factor: Any) -> list[Term] | None:
    return terms and [(scale * factor, Q) for scale, Q in terms]


def _match_negation(node: Any) -> Any:
    """Return M if `node` is PyTensor's graph for -M (same pattern, negated data), else None."""
    if isinstance(node.op, pts.CSM) and isinstance(get_scalar_op(node.inputs[0]), ps.Neg):
        properties = node.inputs[0].owner.inputs[0].owner
        if (
            properties
            and isinstance(properties.op, pts.CSMProperties)
            and properties.outputs[1:] == node.inputs[1:]
        ):
            return properties.inputs[0]
    return None


def _parse_terms(matrix: Any) -> list[Term] | None:
    """Return `matrix` as (scalar, fixed sparse matrix) terms, or None if it is not such a sum."""
    if is_sparse(matrix) and is_fixed(matrix):
        return [(_make_unit_scale(), matrix)]
    if matrix.owner is None:
        return None
    op, inputs = get_scalar_op(matrix) or matrix.owner.op, matrix.owner.inputs
    if isinstance(op, pts.DenseFromSparse | pts.Cast | pts.Transpose | ps.Cast):
        return _parse_terms(inputs[0])
    if isinstance(op, _SPARSE_ADD_OP | ps.Add):
        term_lists = [_parse_terms(v) for v in inputs]
        return [term for terms in term_lists for term in terms or ()] if all(term_lists) else None
    if (negated := _match_negation(matrix.owner)) is not None:
        return _scale_terms(_parse_terms(negated), -1.0)
    if isinstance(op, _SPARSE_MULTIPLY_OP | ps.Mul | ps.TrueDiv):
        first, *factors = inputs if isinstance(op, ps.TrueDiv) else sorted(inputs, key=is_scalar)
        if all(map(is_scalar, factors)):
            factor = pt.mul(*(v.squeeze().astype("float64") for v in factors))
            return _scale_terms(
                _parse_terms(first), 1 / factor if isinstance(op, ps.TrueDiv) else factor
            )
    return None


def _split_coefficient(scale: Any) -> tuple[float, Any]:
    """Return (c, t) with `scale` = c t, for a float c. t is None if `scale` is constant."""
    if (known := get_constant_value(scale)) is not None:
        return float(known), None
    op = get_scalar_op(scale)
    if isinstance(op, ps.Mul):
        coefficients, symbolic_factors = zip(
            *map(_split_coefficient, scale.owner.inputs), strict=True
        )
        return float(np.prod(coefficients)), reduce(
            operator.mul, [v for v in symbolic_factors if v is not None]
        )
    return 1.0, scale


def extract_sparse_terms(matrix: Any) -> list[Term] | None:
    """Return `matrix` as terms with distinct scalars, or None if it is not such a sum."""
    if (terms := _parse_terms(matrix)) is None:
        return None
    merged: list[Term] = []
    for scale, Q in terms:
        coefficient, scale = _split_coefficient(scale)
        scale, Q = _make_unit_scale() if scale is None else scale, Q.astype("float64")
        Q = Q if coefficient == 1 else Q * pt.constant(coefficient, dtype="float64")
        matches = [i for i, (other, _) in enumerate(merged) if equal_computations([scale], [other])]
        merged.append((scale, Q + merged.pop(matches[0])[1] if matches else Q))
    return merged


def get_max_sparse_size(variable: Any) -> int:
    """Return the largest min(shape) of the fixed sparse inputs of `variable`, or 0 if none."""
    leaves: list[Any] = [v for v in ancestors([variable]) if is_sparse(v) and not v.owner]
    return max((min(Q.shape) for v in leaves if (Q := get_fixed_value(v)) is not None), default=0)
