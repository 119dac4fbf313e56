"""The daemon's metrics about itself, named `proftail_*`."""

from collections.abc import Iterable, Mapping

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.common.metrics import MetricSpec
from proftail.common.version import get_version
from proftail.daemon.tailing.files import FileDiagnostic
from proftail.daemon.tailing.run import Status
from proftail.daemon.tailing.streams import StreamReadResult
from proftail.parsers.state import State, Stateful

METRICS = (
    MetricSpec("proftail_build_info", "gauge", "Always 1.", ("version",)),
    MetricSpec("proftail_config_last_reload_successful", "gauge", "0 after a bad reload of the configuration."),
    MetricSpec(
        "proftail_root_up",
        "gauge",
        "Whether a watched directory can be read. `root` is its position, from 0.",
        ("root",),
    ),
    MetricSpec(
        "proftail_root_bytes", "gauge", "Bytes under a watched directory, without excluded directories.", ("root",)
    ),
    MetricSpec("proftail_root_free_bytes", "gauge", "Free space on a watched directory's file system.", ("root",)),
    MetricSpec("proftail_root_capacity_bytes", "gauge", "Size of a watched directory's file system.", ("root",)),
    MetricSpec(
        "proftail_runs", "gauge", f"Runs by state: {', '.join(f'`{status.value}`' for status in Status)}.", ("state",)
    ),
    MetricSpec("proftail_run_accounts", "gauge", "Runs by whether all of each was counted.", ("verdict",)),
    MetricSpec("proftail_backlog_bytes", "gauge", "Bytes on disk still to be read."),
    MetricSpec("proftail_pending_joins", "gauge", "Records that wait for other records."),
    MetricSpec(
        "proftail_checkpoint_age_seconds",
        "gauge",
        "How long the oldest change has waited for a checkpoint. Needs a state directory.",
    ),
    MetricSpec("proftail_read_bytes_total", "counter", "Bytes read from profiler files.", ("source",)),
    MetricSpec("proftail_records_total", "counter", "Records, rows and lines decoded.", ("source",)),
    MetricSpec(
        "proftail_errors_total", "counter", "Troubles with files and runs. The log names each once.", ("reason",)
    ),
    MetricSpec("proftail_dropped_records_total", "counter", "Records decoded but not used.", ("reason",)),
    MetricSpec("proftail_skipped_bytes_total", "counter", "Bytes not decoded, or deleted unread.", ("reason",)),
    MetricSpec("proftail_lost_slices_total", "counter", "Slices that were missing or cut short when their turn came."),
    MetricSpec("proftail_incomplete_runs_total", "counter", "Runs that could not be counted whole.", ("reason",)),
    MetricSpec("proftail_checkpoint_failures_total", "counter", "Failed writes to the state directory."),
    MetricSpec("proftail_dropped_log_lines_total", "counter", "Log lines lost to a full disk or blocked pipe."),
)
# Without the prefix and the suffix. A counter's short name is its stored key.
_BY_SHORT_NAME = {spec.name.removeprefix("proftail_").removesuffix("_total"): spec for spec in METRICS}
_COUNTERS = {name: spec for name, spec in _BY_SHORT_NAME.items() if spec.kind == "counter"}


def build_family(name: str, values: Mapping[str, float]) -> MetricFamily:
    """Return the family with the short `name`. `values` are by its one label, or under "" if it has none."""
    spec = _BY_SHORT_NAME[name]
    return MetricFamily.from_mapping(spec, {(key,) if spec.label_names else (): values[key] for key in sorted(values)})


class SelfMetrics(Stateful):
    """The `proftail_*` counters, by short name and label value. They are stored in the checkpoint."""

    SAVED = ("counts",)

    def __init__(self) -> None:
        self.counts: dict[str, dict[str, int]] = {
            name: {} if spec.label_names else {"": 0} for name, spec in _COUNTERS.items()
        }

    def restore_state(self, state: State) -> None:
        """Restore the counters. One that `state` lacks is new in this release, and starts at 0."""
        self.counts |= state["counts"]

    def increment_counter(self, counter: str, amount: int = 1, label: str = "") -> None:
        if amount:
            self.counts[counter][label] = self.counts[counter].get(label, 0) + amount

    def count_diagnostics(self, diagnostics: Iterable[FileDiagnostic]) -> None:
        for diagnostic in diagnostics:
            self.increment_counter("errors", label=diagnostic.reason)

    def count_read_result(self, source: str, read_result: StreamReadResult) -> None:
        """Add the bytes, records, losses and diagnostics of `read_result` to the counters. `source` labels the first
        two.
        """
        self.increment_counter("read_bytes", read_result.read_bytes, source)
        self.increment_counter("records", read_result.output.record_count, source)
        self.increment_counter("lost_slices", read_result.lost_slices)
        for reason, records in read_result.output.dropped_records.items():
            self.increment_counter("dropped_records", int(records), reason)
        for reason, size in read_result.output.skipped_bytes.items():
            self.increment_counter("skipped_bytes", int(size), reason)
        self.count_diagnostics(read_result.diagnostics)

    def build_families(self) -> list[MetricFamily]:
        counters = (build_family(name, self.counts[name]) for name in _COUNTERS)
        return [build_family("build_info", {get_version(): 1}), *counters]
