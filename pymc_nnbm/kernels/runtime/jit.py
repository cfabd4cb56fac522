"""The shared numba options, the disk cache, and the log message that reports compilation."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

from pymc_nnbm.kernels.runtime.compat import enable_disk_cache

Array = NDArray[Any]
Rng = np.random.Generator
# Numba compiles a callee again for each literal argument, unless the literal is wrapped in these.
to_runtime_int: Any = np.int64
to_runtime_bool: Any = np.bool_
F = TypeVar("F", bound=Callable[..., Any])

# fastmath=True would assume finite values, but bounds and hitting times can be infinite.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "arcp", "nsz"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}
_KERNELS: set[Callable[..., Any]] = set()


def _jit_with_cache(function: F, **options: Any) -> F:
    _KERNELS.add(function)
    return enable_disk_cache(numba.njit(**options, **_OPTIONS)(function), function)


def kernel(function: F) -> F:
    """Compile `function` on first use, and cache it on disk. It must not allocate.

    This avoids atomic reference counting of its arguments, which costs more than a short loop.
    """
    return _jit_with_cache(function, _nrt=False)


def internal(function: F) -> F:
    """Compile a `kernel` that only other kernels call, without a Python entry point."""
    return _jit_with_cache(function, _nrt=False, no_cpython_wrapper=True)


def allocating(function: F) -> F:
    """Compile a `kernel` that may allocate and return arrays."""
    return _jit_with_cache(function, _nrt=True)


def inlined(function: F) -> F:
    """Inline `function` into each caller, for helpers whose call costs more than their body."""
    return _jit_with_cache(function, inline="always")


class _CompilationListener(event.Listener):
    """Logs the first compilation of a kernel. Numba sends the event only on a disk cache miss."""

    has_logged = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.has_logged and compilation.data["dispatcher"].py_func in _KERNELS:
            self.has_logged = True
            logging.getLogger("pymc_nnbm").warning(
                "pymc_nnbm is compiling the kernels that this call needs. "
                "Later runs load them from numba's cache."
            )

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
