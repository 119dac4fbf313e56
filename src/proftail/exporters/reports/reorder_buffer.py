"""Sorts a stream of rows by start time in bounded memory."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np

from proftail.parsers.batch import END_OF_TIME, Ints

MAX_BUFFERED_ROWS = 100_000  # Per device. About 50 MB of CSV text.


class RowTable(Protocol):
    """A NumPy array or an Arrow table."""

    def take(self, indices: Any, /) -> Self: ...


class ReorderBuffer[Rows: RowTable]:
    """Buffers the rows of one device until no earlier row can arrive. Equal starts keep their arrival order."""

    def __init__(self, empty: Rows, concatenate: Callable[[list[Rows]], Rows]) -> None:
        self._rows = empty
        self._start_ns: Ints = np.empty(0, np.int64)
        self._concatenate = concatenate

    def add_rows(self, rows: Rows, start_ns: Ints) -> None:
        self._rows = self._concatenate([self._rows, rows])
        self._start_ns = np.append(self._start_ns, start_ns)

    def release_rows(self, horizon_ns: int = END_OF_TIME) -> Rows:
        """Remove and return, sorted, the rows that start before `horizon_ns` or exceed `MAX_BUFFERED_ROWS`."""
        rows, start_ns = self._rows, self._start_ns
        count = max(int(np.count_nonzero(start_ns < horizon_ns)), len(start_ns) - MAX_BUFFERED_ROWS)
        order = np.argsort(start_ns, kind="stable")
        if count:
            self._rows, self._start_ns = rows.take(order[count:]), start_ns[order[count:]]
        return rows.take(order[:count])
