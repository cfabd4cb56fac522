"""The private APIs of numba: its disk cache, its code generation and its calling convention."""

import hashlib
import zlib
from contextlib import suppress
from functools import cache, reduce
from inspect import getfile
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

count_trailing_zeros = trailing_zeros
_WORD = ir.IntType(64)


@cache
def hash_sources(directory: Path = Path(__file__).parents[1]) -> int:
    """Return a checksum of the Python files under `directory`, by default that of `kernels/`."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py"))))


class _ChecksumCacheImpl(caching.CompileResultCacheImpl):
    """Names cache files with a checksum of the sources of every possible callee of a kernel.

    Numba checks only the file that defines the kernel. A kernel calls only functions in the same
    directory and in `kernels/`, which a test enforces.
    """

    def __init__(self, function: Any) -> None:
        self._checksum = f"{hash_sources():x}{hash_sources(Path(getfile(function)).parent):x}"
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self._checksum}"


class _ChecksumCache(caching.Cache):
    _impl_class = _ChecksumCacheImpl


def enable_disk_cache(dispatcher: Any, function: Any) -> Any:
    """Return the `dispatcher` of `function`, with a cache that an edit of a callee clears."""
    # Numba raises if it can write to neither the package nor the user's cache directory.
    with suppress(RuntimeError):
        dispatcher._cache = _ChecksumCache(function)
    return dispatcher


def get_code_address(dispatcher: Any, signature: tuple[types.Type, ...]) -> int:
    """Compile or load `dispatcher` for the argument types `signature`. Return its address."""
    if signature not in dispatcher.overloads:
        dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    assert compiled.signature.return_type == types.float64
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _count_words(value_type: types.Type) -> int:
    if isinstance(value_type, types.BaseTuple):
        return sum(map(_count_words, value_type))
    return 1 + getattr(value_type, "ndim", 0)


class StructType(types.Type):
    """The numba type of a pointer to 64-bit words that hold the named `fields`."""

    def __init__(self, fields: tuple[tuple[str, types.Type], ...]) -> None:
        self.fields = fields
        super().__init__(f"Struct({', '.join(f'{k}: {v.name}' for k, v in fields)})")

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return f"Struct{hashlib.sha1(self.name.encode()).hexdigest()[:12]}", ()


register_model(StructType)(models.OpaqueModel)


@unbox(StructType)
def _unbox_struct(value_type: StructType, value: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(value, "address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, value_type: StructType, name: str) -> types.Type | None:
        return dict(value_type.fields).get(name)


def _load_value(context: Any, builder: Any, value_type: types.Type, words: Any, start: int) -> Any:
    """Emit code that loads a value of `value_type` from `words`, beginning at index `start`."""

    def load_word(k: int, as_type: Any) -> Any:
        element_pointer = builder.gep(words, [_WORD(start + k)])
        return builder.load(builder.bitcast(element_pointer, as_type.as_pointer()))

    if isinstance(value_type, types.BaseTuple):
        starts = np.cumsum([start, *map(_count_words, value_type)]).tolist()
        elements = [
            _load_value(context, builder, v, words, k)
            for v, k in zip(value_type, starts, strict=False)
        ]
        return context.make_tuple(builder, value_type, elements)
    if not isinstance(value_type, types.Array):
        return load_word(0, context.get_value_type(value_type))
    element = context.get_data_type(value_type.dtype)
    shape = [load_word(1 + k, _WORD) for k in range(value_type.ndim)]
    strides: list[Any] = []
    stride = itemsize = _WORD(context.get_abi_sizeof(element))
    for length in reversed(shape):
        strides.insert(0, stride)
        stride = builder.mul(stride, length)
    fields = {
        "nitems": reduce(builder.mul, shape, _WORD(1)),
        "itemsize": itemsize,
        "data": load_word(0, element.as_pointer()),
        "shape": cgutils.pack_array(builder, shape, _WORD),
        "strides": cgutils.pack_array(builder, strides, _WORD),
    }
    # Numba's own `populate_array` goes through memory, which slows a first fit by 10%.
    view, model = context.get_value_type(value_type)(None), context.data_model_manager[value_type]
    for name, value in fields.items():
        view = builder.insert_value(view, value, model.get_field_position(name))
    return view


@lower_getattr_generic(StructType)
def _load_field(context: Any, builder: Any, value_type: StructType, pointer: Any, name: str) -> Any:
    """Emit code that loads the field `name` of the struct at `pointer`."""
    index = [field for field, _ in value_type.fields].index(name)
    start = sum(_count_words(field_type) for _, field_type in value_type.fields[:index])
    words = builder.bitcast(pointer, _WORD.as_pointer())
    return _load_value(context, builder, value_type.fields[index][1], words, start)


@intrinsic
def emit_indirect_call(typer: Any, address: Any, data: Any, arguments: Any) -> Any:
    """Call the code at `address` with the struct at `data` and `arguments`. NaN if it raises."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        argument_types = (types.voidptr, *arguments)
        pointer = context.call_conv.get_function_type(types.float64, argument_types).as_pointer()
        struct_pointer = builder.inttoptr(values[1], cgutils.voidptr_t)
        status, result = context.call_conv.call_function(
            builder,
            builder.inttoptr(values[0], pointer),
            types.float64,
            argument_types,
            [struct_pointer, *cgutils.unpack_tuple(builder, values[2], len(arguments))],
        )
        return builder.select(status.is_error, ir.DoubleType()(np.nan), result)

    return types.float64(types.int64, types.int64, arguments), generate_code
