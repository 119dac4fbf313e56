"""Assigns executions to indexed groups, for `report` and `compare`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.aggregation.core.shapes import OperandShapes
from proftail.parsers.batch import Batch, Ints, Keys
from proftail.parsers.tensors import Operands

_MAX_CACHED_OPERANDS = 262_144


class LabelIndex[Label: Hashable]:
    """Assigns consecutive indexes to distinct labels."""

    def __init__(self) -> None:
        self._indexes: dict[Label, int] = {}

    def intern_label(self, label: Label) -> int:
        """Return the index of `label`, which is added if it is new."""
        return self._indexes.setdefault(label, len(self._indexes))

    def merge_labels(self, other: LabelIndex[Label]) -> Ints:
        """Add the labels of `other`, and return the index that each of them has here."""
        return np.array(list(map(self.intern_label, other._indexes)), np.int64)

    @property
    def labels(self) -> list[Label]:
        return list(self._indexes)


class OperandValueCache:
    """Caches a value that is computed from a row's tensors, so that each set of tensors is decoded once."""

    def __init__(self, compute_value: Callable[[Operands], float]) -> None:
        self._compute_value = compute_value
        self._values: dict[int, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cache."""
        return OperandValueCache, (self._compute_value,)

    def get_values(self, batch: Batch, keys: Keys) -> NDArray[Any]:
        """Return the value for each of `keys`, which are operand keys of `batch`."""
        if len(self._values) > _MAX_CACHED_OPERANDS:
            self._values.clear()
        distinct, key_index = np.unique(keys, return_inverse=True)
        distinct_keys = distinct.tolist()
        for key in distinct_keys:
            if key not in self._values:
                self._values[key] = float(self._compute_value(batch.operands(key) if key else ()))
        return np.array([self._values[key] for key in distinct_keys])[key_index]


class KernelGroups[Label: Hashable]:
    """Indexes each distinct label, or with `by_shape` each pair of a label and tensor shapes.

    Shapes are matched by their text, because sources hash them differently.
    """

    def __init__(self, by_shape: bool = False) -> None:
        self._by_shape = by_shape
        self._labels: LabelIndex[Label] = LabelIndex()
        self._shape_texts: LabelIndex[str] = LabelIndex()
        self._shape_indexes = OperandValueCache(self._intern_shape)
        # A label's index in the high 32 bits, a shape's in the low.
        self._pairs: LabelIndex[int] = LabelIndex()

    def assign_rows(self, batch: Batch, rows: Ints, op_labels: Sequence[Label], op: Ints) -> tuple[Ints, Ints]:
        """Return the distinct groups of `rows`, and each row's index into them.

        Row `rows[i]` of `batch` has the label `op_labels[op[i]]`.
        """
        used_ops = np.flatnonzero(np.bincount(op))
        label_indexes = [self._labels.intern_label(op_labels[index]) for index in used_ops.tolist()]
        labels, used_index = np.unique(np.array(label_indexes, np.int64), return_inverse=True)
        index_by_op = np.zeros(len(op_labels), np.int64)
        index_by_op[used_ops] = used_index
        if not self._by_shape:
            return labels, index_by_op[op]
        shape = self._shape_indexes.get_values(batch, batch.operands_key[rows]).astype(np.int64)
        pairs, group_index = np.unique(labels[index_by_op][op] << 32 | shape, return_inverse=True)
        return self._intern_pairs(pairs), group_index

    def merge_groups(self, other: KernelGroups[Label]) -> Ints:
        """Add the groups of `other`, and return the index that each of them has here."""
        labels = self._labels.merge_labels(other._labels)
        if not self._by_shape:
            return labels
        pairs, shapes = np.array(other._pairs.labels, np.int64), self._shape_texts.merge_labels(other._shape_texts)
        return self._intern_pairs(labels[pairs >> 32] << 32 | shapes[pairs & 0xFFFFFFFF])

    def list_labels(self) -> list[Label]:
        return self._labels.labels

    def list_groups(self) -> list[tuple[int, str]]:
        """Return each group's index into `list_labels()` and its shape text, which is empty without `by_shape`."""
        if not self._by_shape:
            return [(index, "") for index in range(len(self._labels.labels))]
        texts = self._shape_texts.labels
        return [(pair >> 32, texts[pair & 0xFFFFFFFF]) for pair in self._pairs.labels]

    def _intern_pairs(self, pairs: Ints) -> Ints:
        return np.array([self._pairs.intern_label(pair) for pair in pairs.tolist()], np.int64)

    def _intern_shape(self, operands: Operands) -> int:
        return self._shape_texts.intern_label(OperandShapes.from_operands(operands).format_inline())
