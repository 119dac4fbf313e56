"""Encodes `State` as bytes and decodes it: msgpack, with NumPy arrays as an extension type."""

import zlib
from typing import Any

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_ARRAY_EXT_TYPE = 1
_TEXT_ERRORS = "surrogatepass"  # File names need not be UTF-8.


def pack_state(state: object) -> bytes:
    packed: bytes = msgpack.packb(state, default=_pack_numpy, unicode_errors=_TEXT_ERRORS)
    return packed


def unpack_state(packed: bytes | memoryview) -> Any:
    """Decode `packed`. Tuples are returned as lists, except as dict keys. Arrays are writable."""
    return msgpack.unpackb(
        packed,
        ext_hook=_unpack_array,
        object_pairs_hook=lambda pairs: {_make_hashable(key): value for key, value in pairs},
        strict_map_key=False,
        unicode_errors=_TEXT_ERRORS,
    )


def compress_state(state: object) -> bytes:
    return zlib.compress(pack_state(state), 1)


def decompress_state(compressed: bytes) -> Any:
    return unpack_state(zlib.decompress(compressed))


def _make_hashable(key: Any) -> Any:
    return tuple(map(_make_hashable, key)) if isinstance(key, list) else key


def _pack_numpy(value: object) -> object:
    """Convert an array to a msgpack extension, or a NumPy scalar to a Python value. Raises `TypeError` otherwise."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        layout = dtype_to_descr(value.dtype)
        return msgpack.ExtType(_ARRAY_EXT_TYPE, msgpack.packb((layout, value.shape, value.tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a checkpoint cannot hold {type(value).__name__}")


def _unpack_array(code: int, packed: bytes) -> object:
    if code != _ARRAY_EXT_TYPE:
        return msgpack.ExtType(code, packed)
    layout, shape, data = msgpack.unpackb(packed)
    return np.frombuffer(bytearray(data), descr_to_dtype(layout)).reshape(shape)
