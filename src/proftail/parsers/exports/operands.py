"""Parses tensors from the six shape, data type and format columns of an export."""

import re
import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest

import numpy as np

from proftail.parsers.batch import Ints
from proftail.parsers.msprof.enums import DTYPES, get_format_name
from proftail.parsers.msprof.host.operands import RECORD_WORDS, OperandStore
from proftail.parsers.msprof.layouts import TENSOR_BYTES, TENSOR_WORDS, TENSORS_PER_RECORD
from proftail.parsers.tensors import Operands, Tensor

MAX_TEXT_LENGTH = 32_768  # Total length of one row's tensor cells. Longer ones count as unknown.
_MAX_CACHED_LENGTH = 512
_SHAPE = re.compile(r"-?\d{1,18}(,-?\d{1,18}){0,31}", re.ASCII)
_TENSOR = struct.Struct(f"<{TENSOR_WORDS}I")
_DTYPE_CODES = {name: code for code, name in DTYPES.items()}
_FORMAT_CODES = {get_format_name(code): code for code in range(256)}


def parse_operands(cells: tuple[str, ...]) -> Operands:
    """Parse the six operand `cells` of a row. Return no tensors if any shape is invalid."""
    if sum(map(len, cells)) > MAX_TEXT_LENGTH:
        return ()
    tensors = []
    for is_output, (shapes, dtypes, formats) in ((False, cells[:3]), (True, cells[3:])):
        if not shapes and not dtypes:
            continue
        texts = shapes.strip('"').replace(" ", ""), dtypes.upper(), formats
        sides = [text.split(";") for text in texts]
        for shape, dtype, layout in zip_longest(*sides, fillvalue=""):
            if shape and not _SHAPE.fullmatch(shape):
                return ()
            sizes = tuple(map(int, shape.split(","))) if shape else ()
            tensors.append(Tensor(is_output, layout.removeprefix("FORMAT_"), dtype, sizes))
    return tuple(tensors)


def summarize_operands(rows: Sequence[tuple[str, ...]]) -> Ints:
    """Return the operands key, input bytes and output bytes of each of `rows`, as three columns.

    The tensors are re-encoded as profiler records, so a kernel has the same key in an export as in raw data and the two
    can be compared.
    """
    packed = [(_pack_operands if sum(map(len, r)) > _MAX_CACHED_LENGTH else _pack_operands_cached)(r) for r in rows]
    tensor_counts = np.array([len(data) // TENSOR_BYTES for data in packed], np.int64)
    summary = np.zeros((len(rows), 3), np.int64)
    if tensor_counts.any():
        record_counts = -(-tensor_counts[tensor_counts > 0] // TENSORS_PER_RECORD)
        starts = np.cumsum(record_counts) - record_counts
        counts = np.full(record_counts.sum(), TENSORS_PER_RECORD)
        counts[starts + record_counts - 1] = (tensor_counts[tensor_counts > 0] - 1) % TENSORS_PER_RECORD + 1
        records = b"".join(data + bytes(-len(data) % (RECORD_WORDS * 4)) for data in packed)
        store = OperandStore()
        keys, sizes = store.add_pieces(np.frombuffer(records, "<u4").reshape(len(counts), -1), counts)
        sizes = np.add.reduceat(sizes, starts, axis=1)
        summary[tensor_counts > 0] = np.column_stack([store.combine_pieces(keys, starts), *sizes])
    return summary


def _pack_operands(cells: tuple[str, ...]) -> bytes:
    return b"".join(map(_pack_tensor, parse_operands(cells)))


_pack_operands_cached = lru_cache(maxsize=8192)(_pack_operands)


def _pack_tensor(tensor: Tensor) -> bytes:
    """Return `tensor` as `TENSOR_WORDS` words: its direction, format code, data type code and zero-padded shape."""
    words = [
        tensor.is_output,
        _FORMAT_CODES.get(tensor.format, zlib.crc32(tensor.format.encode())),
        _DTYPE_CODES.get(tensor.dtype, zlib.crc32(tensor.dtype.encode())),
        *(size if 0 <= size < 2**32 else 2**32 - 1 for size in tensor.shape),
        *[0] * TENSOR_WORDS,
    ]
    return _TENSOR.pack(*words[:TENSOR_WORDS])
