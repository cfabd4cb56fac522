"""Dense linear algebra on stacks of positive definite matrices, on one thread."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

from pymc_nnbm.kernels.runtime.jit import Array


@dataclass(eq=False)
class _Library:
    """Accessors of a BLAS library's thread count, and whether a forked child may call them."""

    get_count: Callable[[], int | None]
    set_count: Callable[[int], Any]
    is_fork_safe: bool = False
    is_thread_local: bool = False


@cache
def _find_libraries() -> list[_Library]:
    """Return the loaded libraries.

    OpenBLAS on its own thread pool, which it rebuilds after a fork, is called directly, because
    threadpoolctl 3.8 ignores every thread but the first that set its count. Other libraries may
    use an OpenMP runtime, which can crash when it is called in a forked child.
    """
    libraries = []
    for controller in ThreadpoolController().select(user_api="blas").lib_controllers:
        if controller.internal_api == "openblas" and controller.threading_layer == "pthreads":
            get_count, set_count = (
                controller._get_symbol(f"openblas_{v}_num_threads") for v in ("get", "set")
            )
            libraries.append(_Library(get_count, set_count, is_fork_safe=True))
        else:
            libraries.append(_Library(controller.get_num_threads, controller.set_num_threads))
    return libraries


def _limit_libraries(libraries: list[_Library]) -> dict[_Library, int]:
    """Set each library to one thread. Return the previous counts of those that had more."""
    saved = {library: n for library in libraries if (n := library.get_count() or 1) > 1}
    for library in saved:
        library.set_count(1)
    return saved


class _ThreadState(threading.local):
    """A thread's nesting depth in the limit, and the thread counts that it replaced."""

    depth = 0
    saved: dict[_Library, int]


class _SharedLimit(AbstractContextManager[None]):
    """The first thread to enter sets a process-wide count, and the last to exit restores it.

    MKL and OpenMP keep a count for each thread. That shows as a count above 1 while another thread
    holds the limit, and each thread then restores its count.
    """

    def __init__(self) -> None:
        self._lock, self._state, self._holder_count = threading.Lock(), _ThreadState(), 0
        self._deferred: dict[_Library, int] = {}
        self._is_used = self._is_forked = False

    def __enter__(self) -> None:
        if not self._state.depth:
            with self._lock:
                self._is_used = True
                self._state.saved = _limit_libraries(
                    [v for v in _find_libraries() if v.is_fork_safe or not self._is_forked]
                )
                for library in self._state.saved:
                    library.is_thread_local |= self._holder_count > 0 and not library.is_fork_safe
                self._holder_count += 1
        self._state.depth += 1

    def __exit__(self, *error: Any) -> None:
        self._state.depth -= 1
        if not self._state.depth:
            with self._lock:
                self._holder_count -= 1
                self._deferred |= self._state.saved
                for library in list(self._deferred):
                    is_due = library.is_thread_local or not self._holder_count
                    if is_due and (library.is_fork_safe or not self._is_forked):
                        library.set_count(self._deferred.pop(library))

    def prepare_fork(self) -> None:
        """Limit each library that is not fork-safe to one thread, for the child to inherit."""
        self._lock.acquire()
        libraries = _find_libraries() if self._is_used and not self._is_forked else []
        self._before_fork = _limit_libraries([v for v in libraries if not v.is_fork_safe])

    def resume_parent(self) -> None:
        for library, count in self._before_fork.items():
            library.set_count(count)
        self._lock.release()

    def resume_child(self) -> None:
        """Discard the holders on other threads, which do not exist in the child process."""
        self._is_forked, self._holder_count = True, min(self._state.depth, 1)
        self._lock.release()


_shared_limit = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_shared_limit.prepare_fork,
        after_in_parent=_shared_limit.resume_parent,
        after_in_child=_shared_limit.resume_child,
    )


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread.

    BLAS rounding depends on the thread count, and chains amplify rounding differences.
    """
    return _shared_limit


def add_diagonal(A: Array, extra: Array) -> Array:
    """Return A + diag(`extra`), broadcast over the leading axes."""
    out = np.empty(np.broadcast_shapes(A.shape, (*extra.shape, 1)))
    out[...] = A
    np.einsum("...ii->...i", out)[...] += extra
    return out


def cholesky(A: Array) -> Array:
    """Return the lower Cholesky factor of A (..., n, n).

    A perturbation far below rounding error avoids subnormal numbers, which are slow.
    """
    perturbation = 1e-15 * np.sqrt(np.abs(np.einsum("...ii->...i", A)))
    return np.linalg.cholesky(A + perturbation[..., None] * perturbation[..., None, :])


def compute_inverse_cholesky(A: Array) -> Array:
    """Return the lower triangular R with R'R = inv(A), for A of shape (rows, n, n)."""
    factor = cholesky(A)
    if A.shape[-1] < 16:
        return np.linalg.inv(factor)
    return np.array([lapack.dtrtri(row_factor.T, overwrite_c=True)[0].T for row_factor in factor])


def factorize_conditionals(Q: Array) -> tuple[Array, Array]:
    """Return (d, G), with G strictly lower triangular and y'Qy = sum_k (d_k y_k + G_k y)^2 / d_k.

    Under N(0, inv(Q)), y_k given the earlier entries has precision d_k and linear term -G_k y.
    """
    factor = cholesky(Q[..., ::-1, ::-1])[..., ::-1, ::-1].mT
    diagonal = np.einsum("...ii->...i", factor)
    return np.ascontiguousarray(diagonal**2), np.ascontiguousarray(
        np.tril(factor, -1) * diagonal[..., None]
    )
