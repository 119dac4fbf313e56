"""Keeps counters from decreasing after a crash, which Prometheus would interpret as a reset.

A checkpoint is too expensive to write for every scrape, so only the counters are saved before they are published. After
a restart, each counter is the maximum of its saved and its recomputed value.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from proftail.aggregation.core.metric_family import Labels, MetricFamily

SeriesRows = dict[Labels, Sequence[float]]


def _get_rows(family: MetricFamily) -> SeriesRows:
    """Return the values of `family` by series: one each, or the buckets and totals of a histogram."""
    width = len(family.buckets) + 2 if family.kind == "histogram" else 1
    values = family.values
    return {key: values[i * width : (i + 1) * width] for i, key in enumerate(family.series)}


def _replace_rows(family: MetricFamily, rows: SeriesRows) -> MetricFamily:
    return family._replace(series=list(rows), values=[v for row in rows.values() for v in row])


def _get_family_key(family: MetricFamily) -> tuple[object, ...]:
    return family.name, family.label_names, family.buckets


class HighWaterMarks:
    """The counter values published before a restart. Each is kept until the recomputed counter reaches it."""

    def __init__(self, saved: Iterable[Sequence[Any]] = ()) -> None:
        self._marks_by_family: dict[tuple[object, ...], tuple[MetricFamily, SeriesRows]] = {}
        for name, kind, help, labels, series, values, buckets in saved:
            keys = [tuple(key) for key in series]
            family = MetricFamily(name, kind, help, tuple(labels), keys, values, tuple(buckets))
            self._marks_by_family.setdefault(_get_family_key(family), (family, {}))[1].update(_get_rows(family))

    def apply_marks(self, families: Sequence[MetricFamily], catching_up: bool) -> list[MetricFamily]:
        """Return `families` with each value raised to its mark. If `catching_up`, add series not yet recomputed."""
        current = {_get_family_key(family): family for family in families}
        for key, (saved, marks) in list(self._marks_by_family.items()):
            rows = _get_rows(current[key]) if key in current else {}
            for series, mark in list(marks.items()):
                if series in rows:
                    raised = list(map(max, rows[series], mark, strict=False))
                    if raised == list(rows[series]):
                        del marks[series]
                    rows[series] = raised
                elif catching_up:
                    rows[series] = mark
            current[key] = _replace_rows(current.get(key, saved), rows)
            if not marks:
                del self._marks_by_family[key]
        return list(current.values())

    def drop_absent(self, families: Sequence[MetricFamily]) -> None:
        """Drop the marks of the series missing from `families`. One that reappears starts from zero."""
        current = {_get_family_key(family): family.series for family in families}
        for key, (_, marks) in self._marks_by_family.items():
            for series in marks.keys() - current.get(key, ()):
                del marks[series]

    def save_state(self, published: Sequence[MetricFamily]) -> list[MetricFamily]:
        """Return the lower bounds for a later process: the remaining marks and the `published` counters."""
        mark_families = [_replace_rows(family, marks) for family, marks in self._marks_by_family.values()]
        return mark_families + [family for family in published if family.kind != "gauge" and family.series]
