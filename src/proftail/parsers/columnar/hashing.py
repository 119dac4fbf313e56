"""Row hashing, and a direct-mapped cache that looks up hashes without sorting."""

import numpy as np

from proftail.parsers.batch import Ints, Mask

_HASH_MULTIPLIER = np.int64(-0x61C8864680B583EB)
_SLOT_BITS = 13


def hash_rows(*columns: Ints) -> Ints:
    """Return a 64-bit hash of each row. Stored state and baselines depend on these values never changing."""
    hashes = np.ones(len(columns[0]), np.int64)
    for column in columns:
        hashes += column
        hashes *= _HASH_MULTIPLIER
        hashes ^= (hashes.view(np.uint64) >> 29).view(np.int64)
    return hashes


class DirectMappedCache:
    """A direct-mapped cache of `width` integers per hash. A new hash evicts the entry in its slot.

    A job repeats a few hundred descriptions millions of times. A lookup here takes a tenth of the time of `np.unique`
    or `np.searchsorted`.
    """

    def __init__(self, width: int) -> None:
        self._slots = np.zeros((1 + width, 1 << _SLOT_BITS), np.int64)
        self._slots[0, 0] = 1  # No key that maps to slot 0 equals 1, so the slot starts empty.

    def get_values(self, keys: Ints) -> tuple[Ints, Mask]:
        """Return the cached values, with one column per key, and a mask of the cache misses."""
        entries = self._slots.take(keys & ((1 << _SLOT_BITS) - 1), axis=1)
        return entries[1:], entries[0] != keys

    def put_values(self, keys: Ints, values: Ints) -> None:
        """Store each column of `values` under its key, evicting the entry that occupies the same slot."""
        slots, first_indexes = np.unique(keys & ((1 << _SLOT_BITS) - 1), return_index=True)
        self._slots[0, slots] = keys[first_indexes]
        self._slots[1:, slots] = values[:, first_indexes]
