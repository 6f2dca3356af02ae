"""The `.params` file: a list of arrays, then a list of their names. All is little-endian."""

import math
import struct
from pathlib import Path

import numpy as np

from quaver.errors import ModelError
from quaver.ir import Array, limits

_LIST = 0x112
# An array starts with one of these. In the oldest files it starts with its rank instead.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?"]))


class _Cursor:
    """Reads onwards. No declared size is believed before the bytes are seen to be there."""

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise ModelError(f"it is cut short: {count} bytes are due and {len(self.rest)} remain")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0])


def read_params(path: Path) -> dict[str, Array]:
    """The arrays by name, without the "arg:" and "aux:" prefixes."""
    cursor = _Cursor(path.read_bytes())
    try:
        if cursor.number("Q") != _LIST:
            raise ModelError("it does not start as one")
        cursor.number("Q")  # reserved
        arrays = [_array(cursor) for _ in range(cursor.number("Q"))]
        if cursor.number("Q") != len(arrays):
            raise ModelError("it does not name each of its arrays")
        names = [str(cursor.take(cursor.number("Q")), "utf-8", "replace") for _ in arrays]
    except ModelError as error:
        raise ModelError(f"{path} is not a readable MXNet parameter file: {error}") from None
    return {
        name[4:] if name.startswith(("arg:", "aux:")) else name: array
        for name, array in zip(names, arrays)
        if array is not None
    }


def _array(cursor: _Cursor) -> Array | None:
    first = cursor.number("I")
    if first in (_V2, _V3) and cursor.number("i") != 0:
        raise ModelError("it holds a sparse array; save it after `.tostype('default')`")
    rank, size_code = (cursor.number("i"), "q") if first in (_V1, _V2, _V3) else (first, "I")
    if rank == (-1 if first == _V3 else 0):
        return None  # never initialised; only the newest header has true scalars
    if not 0 <= rank <= limits.LARGEST_RANK:
        raise ModelError(f"an array has {rank} axes")
    shape = [cursor.number(size_code) for _ in range(rank)]
    if any(size < 1 for size in shape):
        raise ModelError(f"an array has the shape {shape}")
    cursor.take(8)  # the device that it was saved from
    if (code := cursor.number("i")) not in _DTYPES:
        raise ModelError(f"an array has the unknown element type {code}")
    dtype = np.dtype(_DTYPES[code])
    data = cursor.take(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()  # the file does not align them
