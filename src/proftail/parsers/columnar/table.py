"""A columnar table of 64-bit integers, which all joins operate on."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from proftail.parsers.batch import Ints, Mask
from proftail.parsers.state import State, Stateful


class IntColumn:
    """Declares a column of a `ColumnTable`, or with a width, a block of them.

    The column is stored under its attribute name. Pass the old name as `stored_key` when renaming the attribute.
    """

    def __init__(self, width: int | None = None, stored_key: str = "") -> None:
        self._width, self._stored_key = width, stored_key

    def __set_name__(self, owner: type[ColumnTable], name: str) -> None:
        first, self._name = owner.WIDTH, name
        self._index = first if self._width is None else slice(first, first + self._width)
        owner.WIDTH = first + (self._width or 1)
        owner.COLUMN_INDEXES = {**owner.COLUMN_INDEXES, name: self._index}
        owner.STORED_KEYS = {**owner.STORED_KEYS, name: self._stored_key or name}

    def __get__(self, table: ColumnTable, owner: type[ColumnTable]) -> Ints:
        column: Ints = table.data[self._index]
        vars(table)[self._name] = column  # From now on it is a plain attribute.
        return column


class ColumnTable(Stateful):
    """A table whose columns share one array, so that selecting or concatenating rows is one NumPy call.

    Unsigned 64-bit values such as hashes are stored as signed values with the same bits. Concatenation is lazy and
    shares memory: do not modify a table after adding it to another.
    """

    WIDTH: ClassVar[int] = 0
    COLUMN_INDEXES: ClassVar[dict[str, int | slice]] = {}
    STORED_KEYS: ClassVar[dict[str, str]] = {}  # By attribute name.

    def __init__(self, *parts: Ints) -> None:
        self._parts = list(parts)
        self._row_count: int = sum([part.shape[1] for part in parts])

    @property
    def data(self) -> Ints:
        """The array of all columns. Parts are concatenated on first access, so that each is copied once."""
        if len(self._parts) != 1:
            self._parts = [np.concatenate([np.empty((self.WIDTH, 0), np.int64), *self._parts], 1)]
        return self._parts[0]

    @classmethod
    def from_columns(cls, row_count: int, **columns: ArrayLike) -> Self:
        """Return a table of `row_count` rows. Columns that are not in `columns` are 0."""
        data = np.empty((cls.WIDTH, row_count), np.int64)
        for name, index in cls.COLUMN_INDEXES.items():
            data[index] = columns.pop(name, 0)
        assert not columns, f"{cls.__name__} has no columns {[*columns]}"
        return cls(data)

    @classmethod
    def concatenate_tables(cls, tables: Sequence[Self]) -> Self:
        return cls(*(part for table in tables if len(table) for part in table._parts))

    @property
    def nbytes(self) -> int:
        return self._row_count * self.WIDTH * 8

    def __len__(self) -> int:
        return self._row_count

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data,)

    def __add__(self, other: Self) -> Self:
        return self.concatenate_tables([self, other]) if other._row_count else self

    def __getitem__(self, rows: Ints | Mask | slice) -> Self:
        """Return the selected rows. With a mask or a slice, the result may share this table's memory."""
        if not self._row_count:
            return self
        if isinstance(rows, slice):
            part = self.data[:, rows]
            if part.shape == self.data.shape:
                return self
            # Copy a small slice, so that it does not keep a large array alive.
            return type(self)(part if 2 * part.strides[1] * part.shape[1] > part.strides[0] else part.copy())
        if rows.dtype == np.bool_:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
            if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
                return self[rows[0] : rows[-1] + 1]
        return self.select_between(type(self)(), rows.astype(np.int64, copy=False), type(self)())

    def select_between(self, before: Self, rows: Ints, after: Self) -> Self:
        """Return `before + self[rows] + after`, copying each row once."""
        if not len(before) + len(after) and self.data.flags.c_contiguous:
            return type(self)(self.data.take(rows, axis=1))
        data = np.empty((self.WIDTH, len(before) + len(rows) + len(after)), np.int64)
        first, stop = len(before), len(before) + len(rows)
        data[:, :first], data[:, stop:] = before.data, after.data
        self.take_into(rows, data[:, first:stop])
        return type(self)(data)

    def take_into(self, rows: Ints, columns: Ints) -> None:
        """Copy the leading columns of `rows` into the array `columns`."""
        for source, target in zip(self.data, columns, strict=False):
            source.take(rows, out=target, mode="wrap")

    def save_state(self) -> State:
        return {key: getattr(self, name) for name, key in self.STORED_KEYS.items()} if len(self) else {}

    def restore_state(self, state: State) -> None:
        if state:
            names = {key: name for name, key in self.STORED_KEYS.items()}
            columns = {names[key]: column for key, column in state.items()}
            self.__dict__ = vars(self.from_columns(next(iter(state.values())).shape[-1], **columns))
