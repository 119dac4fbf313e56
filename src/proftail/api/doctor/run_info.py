"""The properties of one run, which `proftail doctor` prints and checks."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from proftail.aggregation.core.consumer import Consumer
from proftail.api.run_reader import RunReader
from proftail.daemon.tailing import drop_reasons
from proftail.exporters.reports.result_tables import ResultSet
from proftail.exporters.reports.tables import format_quantity
from proftail.exporters.reports.top_columns import format_time_span
from proftail.parsers.batch import Batch, DeviceInfo, ExecutionKind
from proftail.parsers.exports.counters import find_dump_only_groups
from proftail.parsers.msprof.parser import RawParser

FORMAT_NAMES = {
    "msprof": "raw profiler capture",
    "op_summary": "op_summary export",
    "kernel_details": "torch_npu export",
    "database": "profiler database",
    "msprof_op": "msprof op output",
    "msmonitor": "msMonitor log",
    "ttk": "TTK results",
    "catlass": "CATLASS tuner results",
    "pypto": "PyPTO run",
    "pypto_jit": "PyPTO JIT run",
}
_RESULT_NOUNS = {"ttk": "case", "catlass": "problem", "pypto": "program", "pypto_jit": "program"}


class RunInfo(Consumer):
    """The contents and metadata of one run. The constructor reads the whole run."""

    def __init__(self, run: RunReader, now: float) -> None:
        self.run = run
        self.age_seconds = now - run.modified_at
        self.call_counts: Counter[ExecutionKind] = Counter()
        self.devices: dict[int, DeviceInfo] = {}  # The devices that have executions, by id.
        self.calls_with_shapes = 0  # Kernel executions with shapes.
        self.counter_families: set[str] = set()
        self._normalizer = run.catalog.settings.create_name_normalizer()
        results = ResultSet()
        run.read_all(self, results)
        self.results = results.list_results_with_rows()
        self.raw_metadata = run.parser.get_metadata() if isinstance(run.parser, RawParser) else None
        # The counter groups enabled in the profiler's configuration, whether or not any were recorded.
        self.counter_groups = (
            _join_unique(setup.counter_group for setup in self.raw_metadata.devices) if self.raw_metadata else ""
        )

    def format_properties(self) -> dict[str, str]:
        """Return the run's properties as text, by heading. Those that the format does not record are omitted."""
        run, devices = self.run, self.devices.values()
        content_counts = {
            "kernel execution": self.call_counts[ExecutionKind.KERNEL],
            "collective": self.call_counts[ExecutionKind.COLLECTIVE],
            "step": self.call_counts[ExecutionKind.STEP],
            _RESULT_NOUNS.get(run.source, "result"): len(self.results),
        }
        properties = {
            "Format": FORMAT_NAMES.get(run.source, run.source),
            "Host": (run.parser and run.parser.hostname) or "",
            "Chip": _join_unique(device.chip for device in devices),
            "CANN": _join_unique(device.cann_version for device in devices),
            "Devices": ", ".join(map(str, sorted(self.devices))),
            "Level": "",
            "Holds": ", ".join(format_quantity(count, noun) for noun, count in content_counts.items() if count)
            or "no kernels",
            **self._describe_shapes_and_counters(),
            "Written": _format_size(run.size),
            "State": f"last written {format_time_span(self.age_seconds)} ago",
            "Left out": self.describe_losses(drop_reasons.WINDOW_BOUNDARY_REASONS + drop_reasons.COUNTER_REASONS),
            "Account": self._describe_counts(),
        }
        if raw := self.raw_metadata:
            host_bytes = sum(size for name, size in raw.stream_bytes.items() if name.startswith("host/"))
            device_bytes = sum(raw.stream_bytes.values()) - host_bytes
            properties |= {
                "Chip": raw.chip,
                "CANN": _join_unique(setup.device.cann_version for setup in raw.devices),
                "Devices": ", ".join(str(setup.device.id) for setup in raw.devices),
                "Level": "" if raw.level is None else str(raw.level),
                "Written": f"{_format_size(host_bytes)} by the host, {_format_size(device_bytes)} by devices",
                "State": f"{'ended' if raw.ended else 'not ended'}, {properties['State']}",
            }
        return {heading: text for heading, text in properties.items() if text}

    def describe_losses(self, reasons: Iterable[str]) -> str:
        """Return a description of the records dropped and the bytes skipped for `reasons`."""
        kinds = (("record", self.run.dropped_records), ("byte", self.run.skipped_bytes))
        return ", ".join(
            f"{format_quantity(counts[reason], noun)} ({reason.replace('_', ' ')})"
            for reason in reasons
            for noun, counts in kinds
            if counts[reason]
        )

    def _describe_counts(self) -> str:
        """Return whether the run is complete, with its execution counts by outcome."""
        run_counts = self.run.counts
        counts_by_outcome = {
            "counted": run_counts.counted,
            "counted from another form": run_counts.counted_elsewhere,
            "unattributed": run_counts.unattributed,
            "dropped": run_counts.dropped.total(),
        }
        parts = ", ".join(f"{count:,} {outcome}" for outcome, count in counts_by_outcome.items() if count)
        completeness = (
            f"incomplete, as {run_counts.describe_incomplete_reason()}" if run_counts.incomplete_reason else "complete"
        )
        return f"{completeness}: {parts}" if parts else completeness

    def add_batch(self, batch: Batch) -> None:
        """Record the device and counter families of `batch`, and count its calls by kind and its kernels with
        shapes.
        """
        counters = (batch.counters or {}).items()
        self.counter_families |= {counter_key.family for counter_key, (_, denominator) in counters if denominator.any()}
        if len(batch.op):
            self.devices[batch.device.id] = batch.device
            named = self._normalizer.normalize_batch(batch)
            kinds = named.kinds[named.index]
            self.call_counts.update(dict(zip(ExecutionKind, np.bincount(kinds).tolist(), strict=False)))
            self.calls_with_shapes += int(np.count_nonzero(batch.operands_key[kinds == ExecutionKind.KERNEL]))

    def _describe_shapes_and_counters(self) -> dict[str, str]:
        """Return the "Shapes" and "Counters" properties, or none if the run has no kernel executions."""
        if not (call_count := self.call_counts[ExecutionKind.KERNEL]):
            return {}
        counters = _join_unique(family.replace("_", " ") for family in self.counter_families)
        if counters and self.counter_groups:
            counters += f" (from {self.counter_groups})"
        if dump_only_groups := find_dump_only_groups((self.run.parser and self.run.parser.columns) or ()):
            dump_only_note = f"{' and '.join(dump_only_groups)}, which only `proftail dump` shows"
            counters = f"{counters}; {dump_only_note}" if counters else dump_only_note
        return {
            "Shapes": f"for {self.calls_with_shapes:,} of {call_count:,}" if self.calls_with_shapes else "none",
            "Counters": counters or "none",
        }


def _format_size(byte_count: int) -> str:
    if byte_count < 1000:
        return format_quantity(byte_count, "byte")
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:,.0f} kB"


def _join_unique(texts: Iterable[str]) -> str:
    return ", ".join(sorted(set(texts) - {""}))
