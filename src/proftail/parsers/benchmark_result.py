"""The output of benchmark parsers: finished results instead of a stream of executions.

A result carries its own metric and table declarations, so later stages contain no tool-specific code.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from proftail.common.metrics import MetricSpec
from proftail.common.table import Table

CSV_SUFFIXES = (".csv", ".tsv", ".txt")  # Suffixes that a spreadsheet may give a result file.
TEXT_CHUNK_BYTES = 256 << 10  # The read size for text, which limits parsing to a few MB of objects.

Cell = str | int | float | None  # None is "not measured".


class MetricSample(NamedTuple):
    """One metric sample. A newer result replaces gauges and adds to counters. The `workload` label is added later."""

    metric: MetricSpec
    labels: tuple[str, ...]
    value: float


class ResultRow(NamedTuple):
    table: Table
    cells: Mapping[str, Cell]
    section: str = ""  # Text output has one table per section, with this in its title.


class BenchmarkTiming(NamedTuple):
    """A duration to compare with that of the same source, `name` and `variant` in another input."""

    name: str
    variant: str
    seconds: float
    detail: str = ""  # A setting that may differ between matched timings, such as the fastest tiling.


@dataclass(frozen=True)
class BenchmarkResult:
    """The latest result for one key, such as a test case. For an empty key, see `create_retraction`."""

    source: str
    key: tuple[str, ...]  # Identifies the measured item, independently of the file.
    samples: Sequence[MetricSample] = ()
    rows: Sequence[ResultRow] = ()
    record: Mapping[str, Any] = field(default_factory=dict)  # For the JSON report.
    timings: Sequence[BenchmarkTiming] = ()
    notes: Sequence[str] = ()  # Caveats to print above the rows.
    # An append-only digest of the measurements. If two results have the same key and one digest is a prefix of the
    # other, they describe the same run, which is counted once.
    measurement_digest: bytes = b""
    verdict: str = ""  # Such as PASS, if the result is a test case.
    measurements: bytes = b""  # In the source's own encoding, if the results of several files are merged.

    def split_samples(self) -> tuple[Sequence[MetricSample], Callable[[], Sequence[MetricSample]]]:
        """Return the summed samples, and a function that returns the gauges. Few gauges are ever published."""
        gauges = [sample for sample in self.samples if sample.metric.kind in ("gauge", "timestamp")]
        return [sample for sample in self.samples if sample.metric.kind in ("tally", "counter")], gauges.copy


def create_retraction(source: str) -> BenchmarkResult:
    """Return a result that retracts all earlier results of the run, except their counter increments."""
    return BenchmarkResult(source, ())


def is_digest_prefix(digest: bytes, other_digest: bytes) -> bool:
    """Return whether `digest` is a non-empty prefix of `other_digest`."""
    return bool(digest) and other_digest.startswith(digest)


def create_samples(*samples: tuple[MetricSpec, tuple[str, ...], float | None]) -> list[MetricSample]:
    """Return a `MetricSample` for each of `samples` whose value is not None. Unmeasured values are omitted, not 0."""
    return [MetricSample(metric, labels, value) for metric, labels, value in samples if value is not None]


def microseconds_to_seconds(microseconds: float | None) -> float | None:
    # Round to 12 digits: plain division would turn 18.16 into 1.8160000000000002e-05.
    return None if microseconds is None else float(f"{microseconds / 1e6:.12g}")


def replace_surrogates(text: str) -> str:
    """Return `text` with lone surrogates replaced. JSON escapes can express them, but UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
