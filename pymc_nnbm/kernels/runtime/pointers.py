"""Named tuples that kernels read through one pointer, and kernels that are called by address.

Together they let one compiled loop run any list of moves, and any model's compiled graph. Each
callee is compiled separately, once, and only if it is used.
"""

from __future__ import annotations

import array
import ctypes
import struct
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from pymc_nnbm.kernels.runtime.compat import StructType, emit_indirect_call, get_code_address


class Address(int):
    """An address that keeps its `owner` alive. Kernels type it as an integer, for any pointee."""

    owner: Any

    def __new__(cls, address: int, owner: Any = None) -> Address:
        self = super().__new__(cls, address)
        self.owner = owner
        return self


class Struct:
    """A named tuple serialized to 64-bit words.

    Its fields are integers, floats, C-contiguous arrays, other structs, or tuples of those. Arrays
    are passed by reference, so kernels can modify them.
    """

    def __init__(self, value: Any) -> None:
        words: list[int] = []
        self.__dict__.update(value._asdict())
        self.value, self.layout = value, _serialize_value(value, words)
        self._words = array.array("q", words)
        self.address = self._words.buffer_info()[0]
        self._numba_type_ = _get_struct_type(self.layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Struct, (self.value,)


def to_struct(value: Any) -> Any:
    """Return `Struct(value)`, which has the same attributes as the named tuple `value`."""
    return Struct(value)


def _serialize_value(value: Any, words: list[int]) -> Any:
    """Append `value` to `words`. Return its layout, a cache key for its costly numba type."""
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        words += (value.ctypes.data, *value.shape)
        return np.ndarray, value.dtype, value.ndim
    if isinstance(value, Struct):
        words.append(value.address)
        return Struct, value.layout
    if isinstance(value, tuple):
        return type(value), *[_serialize_value(v, words) for v in value]
    is_float = isinstance(value, float)
    words += struct.unpack("q", struct.pack("d", value)) if is_float else (int(value),)
    return (float if is_float else int,)


def _get_numba_type(layout: Any) -> types.Type:
    """Return the numba type for a `layout` from `_serialize_value`."""
    value_type, *parameters = layout
    if value_type is np.ndarray:
        return types.Array(numba.from_dtype(parameters[0]), parameters[1], "C")
    if value_type is Struct:
        return _get_struct_type(parameters[0])
    if value_type in (float, int):
        return types.float64 if value_type is float else types.int64
    return types.BaseTuple.from_types([_get_numba_type(v) for v in parameters], value_type)


@cache
def _get_struct_type(layout: Any) -> StructType:
    return StructType(tuple(zip(layout[0]._fields, map(_get_numba_type, layout[1:]), strict=True)))


_INTERPRETED: dict[int, Any] = {}


def get_function_address(function: Any, *arguments: Any) -> Address:
    """Return the address of `function` for `call_by_address`, typed for these `arguments`.

    The function is compiled or loaded from the cache if necessary, and must return a float64.
    """
    if numba.config.DISABLE_JIT:
        _INTERPRETED[id(function)] = function, _INTERPRETED.get(id(function), (None, {}))[1]
        _INTERPRETED[id(function)][1].update({getattr(v, "address", 0): v for v in arguments})
        return Address(id(function))
    signature = tuple(getattr(v, "_numba_type_", None) or numba.typeof(v) for v in arguments)
    return Address(get_code_address(function, signature))


def call_by_address(address: int, data: int, *arguments: Any) -> float:
    """Return function(struct, *arguments), for the function at `address` and the struct at `data`.

    Compiled code returns NaN if the function raised. This body runs only if the JIT is disabled.
    """
    function, structs = _INTERPRETED[address]
    return function(structs[data], *arguments)


@overload(call_by_address, jit_options={"_nrt": False})
def _overload_call(address, data, *arguments):  # type: ignore[no-untyped-def]
    return lambda address, data, *arguments: emit_indirect_call(address, data, arguments)


def create_callback(function: Any) -> Address:
    """Return an address for `call_by_address` of a Python `function` with signature () -> float."""
    if numba.config.DISABLE_JIT:
        _INTERPRETED[id(function)] = lambda _: function(), {0: None}
        return Address(id(function), function)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_double), *[ctypes.c_void_p] * 2)
    def run_callback(result: Any, error: Any, data: Any) -> int:
        result[0] = function()
        return 0

    return Address(ctypes.cast(run_callback, ctypes.c_void_p).value or 0, run_callback)
