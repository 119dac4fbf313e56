"""The declaration of a metric. `python -m deploy.generator.reference` writes docs/metrics.md from these."""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class MetricSpec(NamedTuple):
    """A metric's name, type, help text and labels.

    Two kinds are for benchmark results, and are published as gauges. A `tally` is summed over the
    current results, and has few label values. A `timestamp` is the modification time of the
    result's file: its last label is `path`, which a sample omits, and a sample's value is ignored.
    """

    name: str
    kind: Literal["counter", "gauge", "histogram", "tally", "timestamp"]
    help: str
    label_names: tuple[str, ...] = ()
    # A benchmark counter with too many series first replaces the values of its `detail_labels` with `__other__`, and
    # then those of all labels except `retained_labels`, which have low cardinality.
    detail_labels: tuple[str, ...] = ()
    retained_labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()  # A histogram's upper bounds.


def declare_metrics(help_by_labels: Mapping[tuple[str, ...], Mapping[str, str]]) -> dict[str, MetricSpec]:
    """Return specs by metric name, from help texts by label names and metric name. `*_total` names are counters."""
    return {
        name: MetricSpec(name, "counter" if name.endswith("_total") else "gauge", text, label_names)
        for label_names, texts in help_by_labels.items()
        for name, text in texts.items()
    }
