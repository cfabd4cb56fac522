"""Model functions that kernels call through a pointer, on flat arrays."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.kernels.runtime.pointers import Address, create_callback


class Function:
    """Maps flat arguments to `size` results. Kernels call this base class as a Python callback.

    `cost` is the nominal cost of a call. If `smooth` is False, the returned gradient is zero.
    """

    def __init__(
        self, function: Callable[[Array], Array], size: int, cost: float, smooth: bool = True
    ) -> None:
        self.function, self.size, self.cost, self.smooth = function, size, cost, smooth
        self._error: BaseException | None = None

    def link_arrays(self, arguments: Array, results: Array, addresses: Array) -> object:
        """Write the `addresses` with which `call` reads `arguments` and writes `results`.

        Return the object that keeps those addresses valid.
        """

        def write_results() -> None:
            results[:] = self.function(arguments)

        return self._link_callback(write_results, addresses)

    def _link_callback(self, action: Callable[[], None], addresses: Array) -> Address:
        def run_action() -> float:
            # An exception cannot propagate through compiled code, so store it for `raise_error`.
            try:
                action()
            except BaseException as error:
                self._error = error
                return np.nan
            return 0.0

        address = create_callback(run_action)
        addresses[:] = address, 0
        return address

    def raise_error(self, arguments: Array) -> None:
        """Raise the exception of the linked call that failed at `arguments`."""
        error, self._error = self._error, None
        raise error or RuntimeError("The model's log density failed.")


class DeferredFunction(Function):
    """A rarely used function, for which `build_function` runs only at the first call."""

    def __init__(self, build_function: Callable[[], Function], size: int, cost: float) -> None:
        super().__init__(lambda arguments: self._built.function(arguments), size, cost)
        self._build_function = build_function

    @cached_property
    def _built(self) -> Function:
        return self._build_function()

    def link_arrays(self, arguments: Array, results: Array, addresses: Array) -> object:
        owners: list[object] = []

        def evaluate_and_relink() -> None:
            results[:] = self.function(arguments)
            owners.append(self._built.link_arrays(arguments, results, addresses))

        return self._link_callback(evaluate_and_relink, addresses), owners

    def raise_error(self, arguments: Array) -> None:
        if self._error is None:
            self._built.raise_error(arguments)
        super().raise_error(arguments)
