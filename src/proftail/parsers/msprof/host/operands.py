"""Reduces tensor records to a hash and two sizes, and stores each distinct tensor list once."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from proftail.common.arrays import enumerate_runs, group_rows
from proftail.parsers.batch import Ints
from proftail.parsers.columnar.hashing import DirectMappedCache, hash_rows
from proftail.parsers.msprof.enums import DTYPES, get_format_name
from proftail.parsers.msprof.layouts import TENSOR_BYTES, TENSOR_WORDS, TENSORS_PER_RECORD
from proftail.parsers.state import Stateful
from proftail.parsers.tensors import Operands, Tensor, get_element_bits

Words = NDArray[np.uint32]

RECORD_WORDS = TENSORS_PER_RECORD * TENSOR_WORDS
MAX_PIECES = 1024  # The maximum number of tensor records for one operator.
MAX_TENSOR_BYTES = 1 << 40
_SPARE_LISTS = 65_536

_WORD_WEIGHTS = hash_rows(np.arange(RECORD_WORDS), np.arange(RECORD_WORDS)) | 1
_BYTES_PER_ELEMENT = np.array([get_element_bits(DTYPES.get(n, "")) / 8 for n in range(256)])


class OperandStore(Stateful):
    """Stores tensor lists by hash. A list arrives in pieces of up to five tensors, which have their own keys."""

    SAVED = ("lists",)

    def __init__(self) -> None:
        self.lists: dict[int, bytes] = {}
        self._sizes = DirectMappedCache(2)
        self._live_count = 0

    def add_pieces(self, words: Words, counts: Ints) -> tuple[Ints, Ints]:
        """Store the tensor records, and return their keys and a two-row array of input and output bytes."""
        keys = hash_rows(_compute_weighted_sums(words, counts), counts)
        sizes, missing = self._sizes.get_values(keys)
        if missing.any():
            rows = np.flatnonzero(missing)
            new, first, inverse = np.unique(keys[rows], return_index=True, return_inverse=True)
            words, counts = words[rows[first]], counts[rows[first]]
            new_sizes = _compute_sizes(words, counts)
            sizes[:, rows] = new_sizes[:, inverse]
            self._sizes.put_values(new, new_sizes)
            lists, packed, step = self.lists, words.tobytes(), RECORD_WORDS * 4
            for row, (key, count) in enumerate(zip(new.tolist(), counts.tolist(), strict=True)):
                if key not in lists:
                    lists[key] = packed[row * step : row * step + count * TENSOR_BYTES]
        return keys, sizes

    def combine_pieces(self, piece_keys: Ints, starts: Ints) -> Ints:
        """Return the key of each operator's list, whose `piece_keys` extend from one of `starts` to the next."""
        keys = piece_keys[starts]
        pieces = np.diff(starts, append=len(piece_keys))
        multi_piece_rows = np.flatnonzero(pieces > 1)
        if not len(multi_piece_rows):
            return keys
        starts, pieces = starts[multi_piece_rows], np.minimum(pieces[multi_piece_rows], MAX_PIECES)
        piece_indexes = enumerate_runs(pieces)
        piece_hashes = hash_rows(piece_keys[np.repeat(starts, pieces) + piece_indexes], piece_indexes)
        keys[multi_piece_rows] = np.add.reduceat(piece_hashes, np.cumsum(pieces) - pieces)
        new, first = np.unique(keys[multi_piece_rows], return_index=True)
        for key, row in zip(new.tolist(), first.tolist(), strict=True):
            if key not in self.lists:
                parts = piece_keys[starts[row] : starts[row] + pieces[row]].tolist()
                self.lists[key] = b"".join(self.lists[part] for part in parts)
        return keys

    def get_tensors(self, key: int) -> Operands:
        """Return the tensors for `key`, which may be signed or unsigned."""
        packed = self.lists.get(key - (1 << 64) if key >= 1 << 63 else key, b"")
        rows = np.frombuffer(packed, "<u4").reshape(-1, TENSOR_WORDS).tolist()
        return tuple(
            Tensor(side == 1, get_format_name(layout), DTYPES.get(dtype, "UNDEFINED"), tuple(filter(None, dimensions)))
            for side, layout, dtype, *dimensions in rows
            if side <= 1
        )

    @property
    def needs_pruning(self) -> bool:
        return len(self.lists) > 2 * self._live_count + _SPARE_LISTS

    def retain_keys(self, key_columns: Iterable[Ints]) -> None:
        """Discard the tensor lists whose keys are not in `key_columns`, and clear the size cache."""
        live_keys = set(np.concatenate(list(key_columns)).tolist())
        self.lists = {key: packed for key, packed in self.lists.items() if key in live_keys}
        self._sizes = DirectMappedCache(2)
        self._live_count = len(self.lists)


def _compute_weighted_sums(words: Words, counts: Ints) -> Ints:
    """Return a weighted sum of each record's used words. Unused words contain garbage, and are the majority."""
    sums = np.zeros(len(counts), np.int64)
    for count, rows in group_rows(counts):
        used = count * TENSOR_WORDS
        sums[rows] = np.einsum("ij,j->i", words[rows, :used], _WORD_WEIGHTS[:used])
    return sums


def _compute_sizes(words: Words, counts: Ints) -> Ints:
    """Return the input and output bytes of each record as two rows. A tensor of unknown size counts as 0."""
    used = np.arange(TENSORS_PER_RECORD) < counts[:, None]
    tensors = words.reshape(-1, TENSOR_WORDS)[used.ravel()].T
    dtypes = np.minimum(tensors[2], 255)
    size = _BYTES_PER_ELEMENT[dtypes]
    for dimension in tensors[3:]:
        size *= np.maximum(dimension, 1)
    # A dimension that is not known yet is written as -1.
    size[(size > MAX_TENSOR_BYTES) | (tensors[3:] >= 1 << 31).any(axis=0) | (tensors[0] > 1)] = 0
    slot = np.repeat(np.arange(len(counts)), counts) + len(counts) * (tensors[0] == 1)
    return np.bincount(slot, np.ceil(size), 2 * len(counts)).astype(np.int64).reshape(2, -1)
