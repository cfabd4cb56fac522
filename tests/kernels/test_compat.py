"""Each private API of numba. These fail when numba changes one. `test_startup` covers the cache."""

import ast
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

import pymc_nnbm
from pymc_nnbm.kernels.runtime import compat
from pymc_nnbm.kernels.runtime.pointers import call_by_address, get_function_address, to_struct


class Record(NamedTuple):
    index: int
    factor: float
    matrix: np.ndarray


@numba.njit
def read_entry(record, column):
    if column < 0:
        raise ValueError
    return record.factor * record.matrix[record.index, column]


def test_a_call_by_address_reads_a_struct_and_returns_nan_for_an_exception():
    record = to_struct(Record(1, 0.5, np.arange(6.0).reshape(2, 3)))
    address = get_function_address(read_entry, record, 0)
    call = numba.njit(lambda address, data, column: call_by_address(address, data, column))
    assert call(int(address), record.address, 2) == read_entry(record, 2) == 2.5
    assert np.isnan(call(int(address), record.address, -1))


def test_trailing_zeros_are_counted():
    count = compat.count_trailing_zeros
    assert numba.njit(lambda bits: count(bits))(np.uint64(40)) == 3


def test_no_other_module_imports_a_private_module():
    for path in set(Path(pymc_nnbm.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("numba."):
                names = {f"{node.module}.{alias.name}" for alias in node.names}
                assert node.module == "numba.extending" or names == {"numba.core.event"}, path
