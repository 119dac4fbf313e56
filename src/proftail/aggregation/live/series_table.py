"""A table of counter series whose size is bounded by counting new series under `__other__`."""

from collections.abc import Iterable, Sequence
from operator import add
from typing import NamedTuple

from msgspec import Struct, field

from proftail.aggregation.core.metric_family import Labels


class SeriesRow[T: (int, float)](NamedTuple):
    sums: tuple[T, ...]
    updated_at: float  # Unix time.


class BoundedSeriesTable[T: (int, float)](Struct):
    """Sums by label values. The caller decides the limits, and the meaning of each sum."""

    rows: dict[Labels, SeriesRow[T]] = field(name="rows", default_factory=dict)

    def add_sums(self, candidates: Iterable[tuple[Labels, bool]], sums: Sequence[T], now: float) -> Labels:
        """Add `sums` to the first of `candidates` that exists or may be created, and return its labels.

        Each candidate is a series and whether it may be created. Later ones have more labels replaced by `__other__`,
        and the last must be allowed.
        """
        labels = next(labels for labels, may_create in candidates if may_create or labels in self.rows)
        row = self.rows.get(labels)
        self.rows[labels] = SeriesRow(tuple(map(add, row.sums, sums, strict=True) if row else sums), now)
        return labels

    def expire_rows(self, cutoff: float) -> None:
        """Remove each series that was last updated before the Unix time `cutoff`."""
        self.rows = {labels: row for labels, row in self.rows.items() if row.updated_at >= cutoff}

    def remove_rows(self, series: Iterable[Labels]) -> None:
        for labels in series:
            del self.rows[labels]

    def sort_series(self, sum_index: int) -> list[Labels]:
        """Return all series, in descending order of `sums[sum_index]`."""
        return sorted(self.rows, key=lambda labels: -self.rows[labels].sums[sum_index])
