"""Renders metric families in the Prometheus text format, and exposes them as a prometheus-client collector."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from proftail.aggregation.core.metric_family import Labels, MetricFamily
from proftail.common.escaping import escape_control_characters

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_NOT_FINITE = {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}


def _format_number(value: float) -> str:
    text = repr(value)
    return _NOT_FINITE.get(text) or text.removesuffix(".0")


def _escape_text(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _list_samples(family: MetricFamily, series: Labels) -> list[tuple[str, dict[str, str]]]:
    """Return the sample name and labels for each value of `series`."""
    labels = dict(zip(family.label_names, map(escape_control_characters, series), strict=True))
    if family.kind != "histogram":
        return [(family.name, labels)]
    bounds = [*map(repr, family.buckets), "+Inf"]
    return [
        *((f"{family.name}_bucket", labels | {"le": bound}) for bound in bounds),
        (f"{family.name}_count", labels),
        (f"{family.name}_sum", labels),
    ]


def _get_sample_values(family: MetricFamily) -> Sequence[float]:
    """Return the value of each sample. A histogram's total count appears twice: as `+Inf` and as `_count`."""
    if family.kind != "histogram":
        return family.values
    count = len(family.buckets)
    table = np.reshape(family.values, (-1, count + 2))
    values: list[float] = np.insert(table, count, table[:, count], axis=1).ravel().tolist()
    return values


def _format_prefix(name: str, labels: dict[str, str]) -> str:
    pairs = ",".join('{}="{}"'.format(key, _escape_text(value).replace('"', r"\"")) for key, value in labels.items())
    return f"{name}{{{pairs}}} " if pairs else f"{name} "


class _FamilyText:
    """The cached text of one family. Formatting dominates the run time, so only changed lines are formatted again."""

    def __init__(self) -> None:
        self._series: list[Labels] = []
        self._prefixes_by_series: dict[Labels, list[str]] = {}
        self._prefixes: list[str] = []
        self._lines: list[str] = []
        self._values = np.empty(0)
        self._text = b""

    def render_family(self, family: MetricFamily) -> bytes:
        """Return `family` in the text format, formatting only the values that changed since the last call."""
        values = np.array(_get_sample_values(family), np.float64)
        if (series := list(family.series)) != self._series:
            self._rebuild_prefixes(family, series)
        changed = np.flatnonzero(values != self._values)
        if len(changed):
            for line, value in zip(changed.tolist(), values[changed].tolist(), strict=True):
                self._lines[line] = self._prefixes[line] + _format_number(value)
            header = f"# HELP {family.name} {_escape_text(family.help)}\n# TYPE {family.name} "
            self._text = "\n".join([header + family.kind, *self._lines, ""]).encode()
            self._values = values
        return self._text

    def _rebuild_prefixes(self, family: MetricFamily, series: list[Labels]) -> None:
        """Rebuild the name and label prefix of each line for `series`, and invalidate all cached values."""
        self._prefixes_by_series = {
            labels: self._prefixes_by_series.get(labels)
            or [_format_prefix(*sample) for sample in _list_samples(family, labels)]
            for labels in series
        }
        self._series = series
        self._prefixes = [prefix for labels in series for prefix in self._prefixes_by_series[labels]]
        self._lines = [""] * len(self._prefixes)
        self._values = np.full(len(self._prefixes), np.nan)


class PrometheusRenderer:
    """Renders successive snapshots, reusing unchanged text. It is not thread-safe."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, Labels], _FamilyText] = {}

    def render_families(self, families: Iterable[MetricFamily]) -> bytes:
        """Return `families` in the text format. Families without series are omitted."""
        non_empty = {(family.name, family.label_names): family for family in families if family.series}
        self._texts = {key: self._texts.get(key) or _FamilyText() for key in non_empty}
        return b"".join(self._texts[key].render_family(family) for key, family in non_empty.items())


def render_families(families: Iterable[MetricFamily]) -> bytes:
    return PrometheusRenderer().render_families(families)


def render_named_samples(families: Iterable[MetricFamily], names: Collection[str]) -> bytes:
    """Render only the samples with these `names`, as other exporters do for `/metrics?name[]=`."""
    # Imported here because it is slow to import and `report` does not need it.
    from prometheus_client import CollectorRegistry, generate_latest

    registry = CollectorRegistry(auto_describe=True)
    requested = [family for family in families if any(name.startswith(family.name) for name in names)]
    registry.register(FamilyCollector(requested))
    return generate_latest(registry.restricted_registry(names))


class FamilyCollector:
    """Provides the samples of `families` to a prometheus-client registry."""

    def __init__(self, families: Sequence[MetricFamily]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        """Yield a prometheus-client `Metric` for each family that has series."""
        from prometheus_client import Metric

        for family in self._families:
            if not family.series:
                continue
            name = family.name.removesuffix("_total") if family.kind == "counter" else family.name
            metric = Metric(name, family.help, family.kind)
            samples = (entry for series in family.series for entry in _list_samples(family, series))
            for (sample, labels), value in zip(samples, _get_sample_values(family), strict=True):
                metric.add_sample(sample, labels, value)
            yield metric
