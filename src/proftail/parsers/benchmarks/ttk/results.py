"""Converts a TTK case to metric samples, table rows, a JSON record and timings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from proftail.common.metrics import MetricSpec
from proftail.common.table import Table, TableColumn
from proftail.parsers.benchmark_result import BenchmarkResult, BenchmarkTiming, MetricSample, ResultRow, create_samples
from proftail.parsers.benchmarks.ttk.cases import TtkCase
from proftail.parsers.benchmarks.ttk.layouts import GRAPH_MODES

SOURCE = "ttk"
_TOOL = "TTK"

_CASE_LABELS = ("op", "case")
_MODE_LABELS = (*_CASE_LABELS, "mode")
_KERNEL_LABELS = (*_MODE_LABELS, "kernel")


def _define_gauge(name: str, labels: tuple[str, ...], help_text: str) -> MetricSpec:
    return MetricSpec(f"npu_ttk_{name}", "gauge", help_text, labels)


_CASES = MetricSpec("npu_ttk_cases", "tally", "TTK cases by their latest status.", ("status",))
_INFO = _define_gauge("case_info", (*_CASE_LABELS, "status", "soc"), "1 for each case, with its latest status.")
_TIMESTAMP = MetricSpec(
    "npu_ttk_case_timestamp_seconds", "timestamp", "When the case's newest file was modified.", (*_CASE_LABELS, "path")
)
_DETERMINISTIC = _define_gauge("deterministic", _CASE_LABELS, "1 if repeated runs gave equal output, else 0.")
_MEMORY = _define_gauge("memory_bytes", _CASE_LABELS, "NPU memory that TTK recorded for the case.")
_PRECISION = _define_gauge("precision_ratio", _MODE_LABELS, "Precision result of the worst output.")
# Each field's table column, whose key also names it in the JSON record, and its metric.
_MODE_FIELDS = {
    TableColumn("device_seconds", "Device us", "microseconds"): _define_gauge(
        "device_time_seconds", _MODE_LABELS, "Device time of one iteration."
    ),
    TableColumn("cpu_seconds", "CPU us", "microseconds"): _define_gauge(
        "cpu_time_seconds", _MODE_LABELS, "Host time, summed over all iterations; for aclnn, of one call."
    ),
    TableColumn("kernel_count", "Kernels", "count"): _define_gauge(
        "kernels", _MODE_LABELS, "Distinct kernels that the case launched."
    ),
    TableColumn("blocks", "Blocks", "count"): _define_gauge(
        "blocks", _MODE_LABELS, "Blocks launched; kernel layout only."
    ),
    TableColumn("compile_seconds", "Compile s", "figure"): _define_gauge(
        "compile_time_seconds", _MODE_LABELS, "Compile time; kernel layout only."
    ),
}
_KERNEL_FIELDS = {
    TableColumn("calls", "Calls", "count"): _define_gauge(
        "kernel_calls", _KERNEL_LABELS, "Launches over all iterations."
    ),
    TableColumn("total_seconds", "Total us", "microseconds"): _define_gauge(
        "kernel_time_seconds", _KERNEL_LABELS, "Device time over all iterations."
    ),
    TableColumn("avg_seconds", "Avg us", "microseconds"): _define_gauge(
        "kernel_latency_avg_seconds", _KERNEL_LABELS, "Mean time of one launch."
    ),
    TableColumn("min_seconds", "Min us", "microseconds"): _define_gauge(
        "kernel_latency_min_seconds", _KERNEL_LABELS, "Time of the fastest launch."
    ),
    TableColumn("max_seconds", "Max us", "microseconds"): _define_gauge(
        "kernel_latency_max_seconds", _KERNEL_LABELS, "Time of the slowest launch."
    ),
}
METRICS = (
    _CASES,
    _INFO,
    _TIMESTAMP,
    _DETERMINISTIC,
    _MEMORY,
    _PRECISION,
    *_MODE_FIELDS.values(),
    *_KERNEL_FIELDS.values(),
)

_MODE_HEADINGS = {
    "eager": "Eager",
    "graph_cst": "Graph cst",
    "graph_dyn": "Graph dyn",
    "graph_aclgraph": "ACL graph",
    "aclnn": "aclnn",
    "dyn": "Dyn",
    "cst": "Cst",
    "bin": "Bin",
    "cst_bin": "Cst bin",
    "dyn_bin": "Dyn bin",
}
_NAME_COLUMNS = (TableColumn("case", "Case"), TableColumn("op"))
_CASE_TABLE = Table(
    _TOOL,
    "ttk_cases",
    "Device time per iteration",
    (
        TableColumn("case", "Case"),
        TableColumn("op", "Op"),
        TableColumn("status", "Status"),
        *(TableColumn(f"{m}_seconds", f"{name} us", "microseconds") for m, name in _MODE_HEADINGS.items()),
        TableColumn("graph_speedup_ratio", "Eager / best graph", "ratio"),
        TableColumn("deterministic_status", "Deterministic"),
        TableColumn("memory_bytes", "Memory bytes", "count"),
        TableColumn("soc"),
    ),
)
_MODE_TABLE = Table(
    _TOOL,
    "ttk_modes",
    "Modes",
    (*_NAME_COLUMNS, TableColumn("mode", "Mode"), TableColumn("precision", "Precision"), *_MODE_FIELDS),
)
_E2E_MODE_TABLE = _MODE_TABLE._replace(note="Device time is for one iteration, CPU time for all together.")
_KERNEL_TABLE = Table(
    _TOOL,
    "ttk_kernels",
    "Kernels, over all iterations",
    (*_NAME_COLUMNS, TableColumn("mode", "Mode"), TableColumn("kernel", "Kernel"), *_KERNEL_FIELDS),
)
_ERROR_TABLE = Table(_TOOL, "ttk_errors", "Errors", (*_NAME_COLUMNS, TableColumn("error", "Last line")))


class CaseResult(BenchmarkResult):
    """A result that computes each part on demand, because a file may have tens of thousands of cases."""

    _read: Callable[[], TtkCase]

    def __init__(self, summary: TtkCase, parse_case: Callable[[], TtkCase]) -> None:
        key = summary.op, summary.case
        vars(self).update(source=SOURCE, key=key, verdict=summary.status, _read=parse_case)

    def split_samples(self) -> tuple[Sequence[MetricSample], Callable[[], Sequence[MetricSample]]]:
        return _build_status_samples(self.verdict), self._get_gauges

    def _get_gauges(self) -> Sequence[MetricSample]:
        return _build_gauges(self._case)

    @cached_property
    def _case(self) -> TtkCase:
        return self._read()

    @property
    def samples(self) -> Sequence[MetricSample]:
        return [*_build_status_samples(self.verdict), *_build_gauges(self._case)]

    @cached_property
    def rows(self) -> Sequence[ResultRow]:
        return list(_build_rows(self._case))

    @property
    def record(self) -> Mapping[str, Any]:
        case = self._case
        modes = {
            name: mode._asdict() | {"kernels": [kernel.to_record() for kernel in mode.kernels]}
            for name, mode in case.modes.items()
        }
        return case._asdict() | {"modes": modes, "graph_speedup_ratio": _compute_graph_speedup(case)}

    @property
    def timings(self) -> Sequence[BenchmarkTiming]:
        case = " ".join(self.key).strip()
        return [
            BenchmarkTiming(case, name, mode.device_seconds, f"{mode.blocks} blocks" if mode.blocks else "")
            for name, mode in self._case.modes.items()
            if mode.device_seconds
        ]


def _compute_graph_speedup(case: TtkCase) -> float | None:
    """Return the eager device time divided by that of the fastest graph mode, or None if either is missing."""
    times = {name: mode.device_seconds for name, mode in case.modes.items() if mode.device_seconds}
    graphs = [times[name] for name in GRAPH_MODES if name in times]
    return times["eager"] / min(graphs) if graphs and "eager" in times else None


@cache
def _build_status_samples(status: str) -> Sequence[MetricSample]:
    """Return the case count samples for `status`. PASS and FAIL are always present, so no failures is 0."""
    return [MetricSample(_CASES, (s,), int(s == status)) for s in sorted({"PASS", "FAIL", status})]


def _build_gauges(case: TtkCase) -> list[MetricSample]:
    """Return the gauge samples of `case`, of each of its modes, and of their kernels."""
    labels = (case.op, case.case)
    deterministic = {"PASS": 1, "FAIL": 0}.get((case.deterministic_status or "").upper())
    samples = create_samples(
        (_INFO, (*labels, case.status, case.soc or ""), 1),
        (_TIMESTAMP, labels, 0),
        (_DETERMINISTIC, labels, deterministic),
        (_MEMORY, labels, case.memory_bytes),
    )
    for name, mode in case.modes.items():
        mode_labels = (*labels, name)
        samples += create_samples((_PRECISION, mode_labels, mode.precision_ratio))
        samples += create_samples(
            *((metric, mode_labels, getattr(mode, column.key)) for column, metric in _MODE_FIELDS.items())
        )
        for kernel in mode.kernels:
            series, record = (*labels, name, kernel.name), kernel.to_record()
            samples += create_samples(
                *((metric, series, record[column.key]) for column, metric in _KERNEL_FIELDS.items())
            )
    return samples


def _build_rows(case: TtkCase) -> Iterator[ResultRow]:
    """Yield the table rows of `case`: its summary, its modes, their kernels, and the last line of its error."""
    names = {"case": case.case, "op": case.op}
    times = {f"{name}_seconds": mode.device_seconds for name, mode in case.modes.items()}
    speedup = {"graph_speedup_ratio": _compute_graph_speedup(case)}
    yield ResultRow(_CASE_TABLE, case._asdict() | times | speedup)
    modes = _E2E_MODE_TABLE if case.layout.startswith("e2e") else _MODE_TABLE
    for name, mode in case.modes.items():
        yield ResultRow(modes, {**names, "mode": name, **mode._asdict()})
        for kernel in mode.kernels:
            yield ResultRow(_KERNEL_TABLE, {**names, "mode": name, **kernel.to_record()})
    if case.error:
        yield ResultRow(_ERROR_TABLE, {**names, "error": case.error.rpartition("\n")[2]})
