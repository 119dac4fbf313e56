"""Metric families as plain data, which every stage publishes and the exporters render."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from proftail.common.metrics import MetricSpec

Labels = tuple[str, ...]
type FamilyKind = Literal["counter", "gauge", "histogram"]

_PUBLISHED_KINDS: dict[str, FamilyKind] = {"counter": "counter", "histogram": "histogram"}


class MetricFamily(NamedTuple):
    """All series of one metric name, which for a counter ends in `_total`.

    For a histogram, `values` concatenates `len(buckets) + 2` values for each series: the cumulative count at each
    bound, the total count, and the sum.
    """

    name: str
    kind: FamilyKind
    help: str
    label_names: Labels
    series: Sequence[Labels]
    values: Sequence[float]
    buckets: tuple[float, ...] = ()

    @classmethod
    def from_columns(cls, spec: MetricSpec, series: Sequence[Labels], values: Sequence[float]) -> MetricFamily:
        kind = _PUBLISHED_KINDS.get(spec.kind, "gauge")
        return cls(spec.name, kind, spec.help, spec.label_names, series, values, spec.buckets)

    @classmethod
    def from_mapping(cls, spec: MetricSpec, values: Mapping[Labels, float]) -> MetricFamily:
        return cls.from_columns(spec, list(values), list(values.values()))
