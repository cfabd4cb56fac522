"""The Cholesky factorization and triangular solves, in place, for matrices too small for LAPACK."""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, kernel


@kernel
def factorize_cholesky(S: Array, m: int) -> bool:
    """Overwrite the lower triangle of S[:m, :m] with its Cholesky factor, or return False."""
    for k in range(m):
        for j in range(k + 1):
            residual = S[k, j]
            for i in range(j):
                residual -= S[k, i] * S[j, i]
            if j == k and not 0 < residual < np.inf:
                return False
            S[k, j] = math.sqrt(residual) if j == k else residual / S[j, j]
    return True


@kernel
def solve_lower(L: Array, vector: Array) -> None:
    """Overwrite `vector` with L^-1 `vector`, for the leading block of the lower triangular `L`."""
    for k in range(vector.size):
        residual = vector[k]
        for j in range(k):
            residual -= L[k, j] * vector[j]
        vector[k] = residual / L[k, k]


@kernel
def solve_lower_transposed(L: Array, vector: Array) -> None:
    """Overwrite `vector` with L'^-1 `vector`, for the leading block of the lower triangular `L`."""
    for k in range(vector.size - 1, -1, -1):
        for j in range(k + 1, vector.size):
            vector[k] -= L[j, k] * vector[j]
        vector[k] /= L[k, k]
