"""Caches the tensor descriptions of the costliest signatures. Decoding tensors is slow, so the cache is small."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.names import NamedOps, sanitize_label
from proftail.aggregation.core.shapes import OperandShapes
from proftail.aggregation.core.signatures import SIGNATURE_SKETCH
from proftail.parsers.batch import Batch, Ints, Keys, Mask

CAPACITY = 2048
_NEW_PER_BATCH = 256
_NEW_PER_BATCH_WHEN_FULL = 24
_MIN_SHARE_WHEN_FULL = 0.001


class SignatureDescription(NamedTuple):
    """The kernel name, label, block count and tensors of one signature."""

    kernel: str
    label: str
    blocks: int
    inputs: str  # One tensor per line.
    outputs: str
    formats: str  # Of each tensor, such as `ND,FRACTAL_NZ,ND`. Empty where unknown.

    def list_differences(self, current: SignatureDescription) -> list[tuple[str, str, str]]:
        """Return (field, old value, new value) for each field that is known on both sides and differs in `current`."""
        pairs = {"block count": (self.blocks, current.blocks), "formats": (self.formats, current.formats)}
        return [(field_name, str(a), str(b)) for field_name, (a, b) in pairs.items() if a and b and a != b]


def find_replaced_signatures(
    entries: Mapping[int, SignatureDescription], observed: GroupedSums, expected: GroupedSums
) -> dict[int, int]:
    """Map each new signature in `observed` to the signature in `expected` that it replaces.

    After an upgrade, a kernel may run on the same tensors with other blocks or formats. That is a new signature, which
    would otherwise have no baseline just when a regression is likely.
    """

    def find_unmatched_rows(table: GroupedSums, other: GroupedSums) -> Mask:
        has_shapes: Mask = table["key"] & 1 == 1
        return has_shapes & ~groupby.locate_keys(other["key"], table["key"])[1]

    def group_by_shape(table: GroupedSums, rows: Mask) -> dict[tuple[int, str, str], list[int]]:
        keys_by_shape = defaultdict(list)
        for key, kernel in zip(*(table[c][rows].tolist() for c in ("key", "kernel")), strict=True):
            if entry := entries.get(key):
                keys_by_shape[kernel, entry.inputs, entry.outputs].append(key)
        return keys_by_shape

    if (
        not (is_added := find_unmatched_rows(observed, expected)).any()
        or not (is_removed := find_unmatched_rows(expected, observed)).any()
    ):
        return {}
    added = group_by_shape(observed, is_added & np.isin(observed["kernel"], expected["kernel"][is_removed]))
    removed = group_by_shape(expected, is_removed) if added else {}
    return {
        keys[0]: old[0]
        for shape, keys in added.items()
        if len(keys) == len(old := removed.get(shape, [])) == 1 and entries[old[0]].list_differences(entries[keys[0]])
    }


class SignatureCache(Struct, dict=True, eq=False):
    """Descriptions by signature key. `entries` is copy-on-write, so a snapshot can share it."""

    entries: dict[int, SignatureDescription] = field(name="entries", default_factory=dict)

    def __post_init__(self) -> None:
        self._set_entries(self.entries)

    def _set_entries(self, entries: dict[int, SignatureDescription]) -> None:
        self.entries = entries
        self._keys = np.sort(np.fromiter(entries, np.uint64))

    def add_signatures(
        self, batch: Batch, named_ops: NamedOps, rows: Ints, signature: Keys, cells: GroupedSums
    ) -> None:
        """Describe the costliest uncached signatures among `rows`, which `cells` summarizes."""
        keys, _, group_index = SIGNATURE_SKETCH.find_groups(cells)
        time = np.bincount(group_index, cells["time"])
        is_full = max(len(self.entries), len(keys)) >= CAPACITY
        candidates = np.flatnonzero(time >= is_full * _MIN_SHARE_WHEN_FULL * time.sum())
        uncached = candidates[~groupby.locate_keys(self._keys, keys[candidates])[1]]
        if not len(uncached):
            return
        limit = _NEW_PER_BATCH_WHEN_FULL if is_full else _NEW_PER_BATCH
        entries = dict(self.entries)
        for key in keys[uncached[np.argsort(-time[uncached])[:limit]]]:
            row = rows[np.argmax(signature == key)]
            tensors_key, blocks = int(batch.operands_key[row]), int(batch.blocks[row])
            operands = batch.operands(tensors_key) if tensors_key else ()
            shape, formats = OperandShapes.from_operands(operands), sanitize_label(",".join(t.format for t in operands))
            kernel = named_ops.names[named_ops.index[row]].kernel
            inputs, outputs = shape.format_tensor_lists()
            name = shape.compute_signature_label(kernel, blocks)
            entries[int(key)] = SignatureDescription(kernel, name, blocks, inputs, outputs, formats)
        self._set_entries(entries)

    @property
    def is_over_capacity(self) -> bool:
        return len(self.entries) > 2 * CAPACITY

    def keep_costliest(self, times: GroupedSums) -> None:
        """Shrink the cache to the `CAPACITY` signatures with the largest `time` in `times`."""
        order = np.argsort(-groupby.lookup_values(times, "time", self._keys, 0))
        self._set_entries({key: self.entries[key] for key in self._keys[order[:CAPACITY]].tolist()})
