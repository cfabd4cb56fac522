"""Detection of changes to a model's `pm.Data`."""

import operator
import zlib
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors
from scipy import sparse


def _compute_checksum(value: Any) -> tuple[Any, ...]:
    """Return the shape and the CRC-32 checksums of the dense or sparse array `value`."""
    arrays = (value.data, value.indices, value.indptr) if sparse.issparse(value) else (value,)
    return np.shape(value), *(zlib.crc32(np.ascontiguousarray(array)) for array in arrays)


class DataSnapshot:
    """The values of the shared variables on which `graphs` depend."""

    def __init__(self, graphs: list[Any]) -> None:
        shared = (v for v in ancestors(graphs) if isinstance(v, SharedVariable))
        self._containers = [v.container for v in shared if hasattr(v.type, "dtype")]
        self._values = [container.storage[0] for container in self._containers]
        self.checksums = list(map(_compute_checksum, self._values))

    def is_current(self, check_contents: bool) -> bool:
        """Return whether the shared variables still have the recorded values.

        `pm.set_data` stores a new array, so an identity test, cheap enough for every draw, detects
        it. An in-place modification is detected only if `check_contents` is true.
        """
        values = [container.storage[0] for container in self._containers]
        if not check_contents and all(map(operator.is_, values, self._values)):
            return True
        if list(map(_compute_checksum, values)) != self.checksums:
            return False
        self._values = values
        return True
