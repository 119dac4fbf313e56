"""The JSON API, which the page and `proftail top` read. docs/web.md describes every field."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from proftail.aggregation.live.snapshot.model import KernelDetail
from proftail.aggregation.live.window import MIN_RETENTION_SECONDS
from proftail.exporters.http import conversion, findings, results
from proftail.exporters.http.advice import build_advice_items
from proftail.exporters.http.daemon_snapshot import DaemonSnapshot
from proftail.exporters.http.responses import (
    HistoryResponse,
    KernelJson,
    KernelListResponse,
    KernelResponse,
    RowListResponse,
    StatusResponse,
)
from proftail.exporters.http.search import SearchQuery

Json = dict[str, Any]
Query = Mapping[str, str]

MAX_FINDINGS = 50
MAX_ADVICE = 20
MAX_HOST_CALLS = 100
SORT_KEYS: dict[str, Callable[[KernelJson], Any]] = {
    "share": lambda row: row.share,
    "kernel": lambda row: row.kernel,
    "calls": lambda row: row.calls,
    "seconds": lambda row: row.seconds,
    "avg_seconds": lambda row: row.avg_seconds,
    "p50_seconds": lambda row: row.p50_seconds,
    "p99_seconds": lambda row: row.p99_seconds,
    "max_seconds": lambda row: row.max_seconds,
    "slowdown_ratio": lambda row: row.slowdown_ratio,
    "drift_ratio": lambda row: row.drift_ratio,
    "cube_utilization": lambda row: row.cube_utilization,
    "memory_bound": lambda row: row.memory_bound,
}
_RESULT_ROW_BUILDERS = {
    "ttk": results.build_ttk_rows,
    "catlass": results.build_catlass_rows,
    "pypto": results.build_pypto_rows,
}
_SCOPE_KEYS = ("workload", "device", "devices")


class DaemonInfo(NamedTuple):
    """Static information about the daemon, for `/api/v1/status`."""

    version: str
    host: str
    simulated: bool


@dataclass
class ApiError(Exception):
    """A rejected request, with the HTTP status and the message of its response."""

    status: int
    message: str


class _ShareDenominator(NamedTuple):
    field_name: str  # The name of the `KernelDetail` field that is summed.
    total_seconds: float

    def compute_share(self, group: Sequence[KernelDetail]) -> float | None:
        """Return the fraction of `total_seconds` that `group` accounts for, or None if the total is 0."""
        return sum(getattr(k, self.field_name) for k in group) / self.total_seconds if self.total_seconds else None


class _Latencies(NamedTuple):
    latency_of: str
    avg_seconds: float | None
    p50_seconds: float | None
    p99_seconds: float | None
    max_seconds: float | None
    window_avg_seconds: float | None
    window_p99_seconds: float | None


class ApiHandlers:
    """The request handlers for one `DaemonSnapshot`. Results that several handlers need are cached."""

    def __init__(self, daemon_snapshot: DaemonSnapshot, daemon_info: DaemonInfo) -> None:
        self._daemon_snapshot, self._daemon_info = daemon_snapshot, daemon_info
        self._snapshot = snapshot = daemon_snapshot.snapshot.include_stale_windows()
        self._stale_devices = {source.identity for source in snapshot.stale_snapshots}
        self._devices = {(device.workload, device.device): device for device in snapshot.list_devices()}
        self._kernels = snapshot.list_kernels()
        self._findings = findings.build_findings(daemon_snapshot.snapshot.list_verdicts())
        self._past_findings = findings.build_findings([v for s in snapshot.stale_snapshots for v in s.list_verdicts()])
        self._series = results.SampleIndex(daemon_snapshot.families)

    def get_status(self, query: Query) -> StatusResponse:
        """Return the daemon's findings, advice, devices, watched directories and runs."""
        _validate_parameters(query, ())
        daemon_snapshot = self._daemon_snapshot
        has_data = self._kernels or self._merge_collectives(None, None) or any(self._results.values())
        return StatusResponse(
            version=self._daemon_info.version,
            host=self._daemon_info.host,
            simulated=self._daemon_info.simulated,
            time=daemon_snapshot.time,
            window_seconds=daemon_snapshot.snapshot.window_seconds,
            notice=findings.build_notice(daemon_snapshot, bool(has_data)),
            findings=self._findings[:MAX_FINDINGS],
            finding_count=len(self._findings),
            past_findings=self._past_findings[:MAX_FINDINGS],
            advice=list(map(conversion.convert_advice, self._advice[:MAX_ADVICE])),
            devices=[
                conversion.convert_device(device, key in self._stale_devices) for key, device in self._devices.items()
            ],
            host_calls=list(map(conversion.convert_host_call, daemon_snapshot.snapshot.host_calls[:MAX_HOST_CALLS])),
            roots=list(map(conversion.convert_root, daemon_snapshot.roots)),
            runs=list(map(conversion.convert_run, daemon_snapshot.runs)),
            run_count=daemon_snapshot.run_count,
            incomplete_count=self._series.sum_samples("proftail_run_accounts", verdict="incomplete"),
            windows=list(map(conversion.convert_profiling_windows, daemon_snapshot.windows)),
        )

    def list_kernels(self, query: Query) -> KernelListResponse:
        """Return the kernels that match `query`, merged over devices. Rows without a sort value come last."""
        _validate_parameters(query, ("workload", "device", "search", "sort", "order", "limit"))
        get_sort_key = SORT_KEYS[_parse_choice(query, "sort", list(SORT_KEYS))]
        descending = _parse_choice(query, "order", ("desc", "asc")) == "desc"
        limit, search = _parse_limit(query), SearchQuery(query.get("search", ""))
        workload, device = query.get("workload"), query.get("device")
        groups = [
            selected_kernels
            for (group_workload, _), group in self._kernel_groups.items()
            if not workload or group_workload == workload
            if (selected_kernels := [kernel for kernel in group if not device or kernel.device == device])
        ]
        denominator = self._get_share_denominator([kernel for group in groups for kernel in group])
        rows = [
            self._merge_kernel(group, denominator)
            for group in groups
            if search.is_match(_iter_search_texts(group), group[0].kernel)
        ]
        sortable_rows = [row for row in rows if get_sort_key(row) is not None]
        sortable_rows.sort(key=lambda row: (get_sort_key(row), row.seconds), reverse=descending)
        ordered = sortable_rows + [row for row in rows if get_sort_key(row) is None]
        share_of = "total" if denominator.field_name == "seconds" else "window"
        return KernelListResponse(count=len(rows), share_of=share_of, kernels=ordered[:limit])

    def get_kernel(self, query: Query) -> KernelResponse:
        """Return one kernel's details. The default device is the costliest of those where it is slow, or of all."""
        _validate_parameters(query, ("workload", "id", "device"))
        if not (query.get("workload") and query.get("id")):
            raise ApiError(400, "workload and id are required")
        workload, kernel_id = query["workload"], query["id"]
        group = self._kernel_groups.get((workload, kernel_id), [])
        slow_devices = self._slow_devices.get((workload, kernel_id), [])
        default_kernel = max(group, key=lambda k: (k.device in slow_devices, *_get_cost_key(k)), default=None)
        device = query.get("device") or (default_kernel.device if default_kernel else "")
        detail = self._snapshot.get_kernel_drill_down(workload, device, kernel_id)
        if detail is None:
            raise ApiError(404, "no such kernel series: it may have expired or been merged into __other__")
        denominator = self._get_share_denominator([k for k in self._kernels if k.workload == workload])
        return KernelResponse(
            kernel=self._merge_kernel(group, denominator),
            devices=[self._merge_kernel([kernel], denominator) for kernel in group],
            device=device,
            raw_names=detail.raw_names,
            signatures=list(map(conversion.convert_signature, detail.signatures)),
            signature_count=detail.signature_count,
            counters=list(map(conversion.convert_counter, detail.counters)),
            bound_saturated=detail.bound_saturated,
            history=list(map(conversion.convert_history_point, detail.history)),
        )

    def get_history(self, query: Query) -> HistoryResponse:
        """Return the past windows of one workload and device."""
        _validate_parameters(query, ("workload", "device"))
        identity = query.get("workload", ""), query.get("device", "")
        if identity not in self._devices:
            raise ApiError(404, "no such workload and device: it may have expired")
        return HistoryResponse(
            history=list(map(conversion.convert_history_point, self._snapshot.get_history(*identity)))
        )

    def list_collectives(self, query: Query) -> RowListResponse:
        """Return the collectives that match `query`, merged over devices."""
        _validate_parameters(query, ("workload", "device", "search", "limit"))
        limit, search = _parse_limit(query), SearchQuery(query.get("search", ""))
        all_rows = self._merge_collectives(query.get("workload"), query.get("device"))
        rows = [row for row in all_rows if search.is_match(_iter_strings(row), row["op"])]
        return RowListResponse(count=len(rows), rows=rows[:limit])

    def list_results(self, query: Query, source: str) -> RowListResponse:
        """Return the results of the benchmark tool `source` that match `query`."""
        _validate_parameters(query, ("workload", "search", "limit"))
        limit, search = _parse_limit(query), SearchQuery(query.get("search", ""))
        rows = [
            row
            for row in self._results[source]
            if query.get("workload") in (None, "", row["workload"]) and search.is_match(_iter_strings(row))
        ]
        omitted_count = self._series.sum_samples("proftail_unpublished_results", source=source)
        return RowListResponse(count=len(rows), left_out=omitted_count, rows=rows[:limit])

    @cached_property
    def _kernel_groups(self) -> dict[tuple[str, str], list[KernelDetail]]:
        """The kernels by workload and kernel id, each list in device order."""
        groups = defaultdict(list)
        for kernel in sorted(self._kernels, key=lambda k: (len(k.device), k.device)):
            groups[kernel.workload, kernel.id].append(kernel)
        return dict(groups)

    @cached_property
    def _slow_devices(self) -> dict[tuple[str, str | None], list[str]]:
        """The devices that are or were slower than their baseline, by workload and kernel id."""
        slow_devices: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        for finding in (*self._findings, *self._past_findings):
            if finding.against == "baseline":
                slow_devices[finding.workload, finding.kernel_id] += finding.devices
        return dict(slow_devices)

    @cached_property
    def _drifted_kernels(self) -> set[tuple[str, str, str | None]]:
        verdicts = self._snapshot.list_verdicts()
        return {(v.workload, v.device, v.kernel_id) for v in verdicts if v.against == "reference"}

    @cached_property
    def _advice(self) -> list[Json]:
        """The advice items, excluding workloads whose newest run has implausible data."""
        newest_runs = {run.workload: run for run in sorted(self._daemon_snapshot.runs, key=lambda run: run.changed)}
        implausible = {name for name, run in newest_runs.items() if (run.account or {}).get("reason") == "implausible"}
        devices = [device for device in self._devices.values() if device.workload not in implausible]
        return build_advice_items(devices, self._kernels, self._snapshot.list_verdicts())

    @cached_property
    def _results(self) -> dict[str, list[Json]]:
        return {source: build_rows(self._series) for source, build_rows in _RESULT_ROW_BUILDERS.items()}

    def _merge_collectives(self, workload: str | None, device: str | None) -> list[Json]:
        return results.merge_collectives(self._snapshot, workload or None, device or None)

    def _get_share_denominator(self, kernels: Sequence[KernelDetail]) -> _ShareDenominator:
        """Return the denominator for the shares of `kernels`: window time if any is running, otherwise total time.

        The last window of a stopped job may cover only the newest of many runs.
        """
        if any(map(self._is_running, kernels)):
            return _ShareDenominator("window_seconds", sum(kernel.window_seconds for kernel in kernels))
        return _ShareDenominator("seconds", sum(kernel.seconds for kernel in kernels))

    def _is_running(self, kernel: KernelDetail) -> bool:
        """Return whether `kernel` is in the window of a device that ran within `MIN_RETENTION_SECONDS`."""
        return (
            bool(kernel.window_calls)
            and (self._get_last_kernel_timestamp(kernel) or 0) >= self._daemon_snapshot.time - MIN_RETENTION_SECONDS
        )

    def _merge_latencies(self, group: Sequence[KernelDetail]) -> _Latencies:
        """Return the latency fields of one kernel, which all cover the same calls.

        Those are the windows of the devices where it is running, or all its calls if there are none:
        the last window of an idle device may hold any small part of the totals. Quantiles cannot be
        merged over devices, so the highest is given.
        """
        if running := list(filter(self._is_running, group)):
            means = [(kernel.avg_seconds, kernel.window_calls) for kernel in running]
            maxima = [kernel.max_seconds for kernel in running]
            with_quantiles = running
        else:
            called = [kernel for kernel in group if kernel.calls]
            means = [(kernel.seconds / kernel.calls, kernel.calls) for kernel in called]
            maxima = [kernel.total_max_seconds for kernel in called]
            with_quantiles = called if all(kernel.window_calls == kernel.calls for kernel in called) else []
        return _Latencies(
            latency_of="window" if running else "total",
            avg_seconds=_compute_weighted_mean(means),
            p50_seconds=_reduce_non_null(max, (kernel.p50_seconds for kernel in with_quantiles)),
            p99_seconds=_reduce_non_null(max, (kernel.p99_seconds for kernel in with_quantiles)),
            max_seconds=None if None in maxima else _reduce_non_null(max, maxima),
            window_avg_seconds=_compute_weighted_mean((kernel.avg_seconds, kernel.window_calls) for kernel in group),
            window_p99_seconds=_reduce_non_null(max, (kernel.p99_seconds for kernel in group)),
        )

    def _get_last_kernel_timestamp(self, kernel: KernelDetail) -> float | None:
        return self._devices[kernel.workload, kernel.device].last_kernel_timestamp

    def _merge_kernel(self, group: Sequence[KernelDetail], denominator: _ShareDenominator) -> KernelJson:
        """Return the row of one kernel over its devices."""
        first, costliest = group[0], max(group, key=_get_cost_key)
        slow_kernels = [k for k in group if k.device in self._slow_devices.get((k.workload, k.id), ())]
        drifted_kernels = [k for k in group if (k.workload, k.device, k.id) in self._drifted_kernels]
        window_kernels = [kernel for kernel in group if kernel.window_calls]
        latencies = self._merge_latencies(group)
        newest_first = zip_longest(*(reversed(kernel.trend) for kernel in group))
        return KernelJson(
            id=first.id,
            workload=first.workload,
            kernel=first.kernel,
            op_type=first.op_type,
            task_type=first.task_type,
            devices=[kernel.device for kernel in group],
            calls=sum(kernel.calls for kernel in group),
            seconds=sum(kernel.seconds for kernel in group),
            share=denominator.compute_share(group),
            latency_of=latencies.latency_of,
            avg_seconds=latencies.avg_seconds,
            p50_seconds=latencies.p50_seconds,
            p99_seconds=latencies.p99_seconds,
            max_seconds=latencies.max_seconds,
            window_avg_seconds=latencies.window_avg_seconds,
            window_p99_seconds=latencies.window_p99_seconds,
            slowdown_ratio=findings.merge_slowdown_ratios(slow_kernels or group),
            slow_devices=[kernel.device for kernel in slow_kernels],
            cube_utilization=_compute_weighted_mean((k.cube_utilization, k.window_seconds) for k in group),
            memory_bound=_compute_weighted_mean((k.memory_bound, k.window_seconds) for k in group),
            bound=costliest.bound,
            trend=[_reduce_non_null(fmean, slot) for slot in newest_first][::-1],
            drift_ratio=findings.merge_slowdown_ratios(drifted_kernels or slow_kernels or group, "drift_ratio"),
            role=first.role,
            drifted_devices=[kernel.device for kernel in drifted_kernels],
            bound_level=costliest.bound_level,
            window_calls=sum(kernel.window_calls for kernel in group),
            last_kernel_timestamp=_reduce_non_null(max, map(self._get_last_kernel_timestamp, window_kernels)),
            stale=all((k.workload, k.device) in self._stale_devices for k in window_kernels),
        )


ApiHandler = Callable[[ApiHandlers, Query], msgspec.Struct]
ROUTES: dict[str, ApiHandler] = {
    "/api/v1/status": ApiHandlers.get_status,
    "/api/v1/kernels": ApiHandlers.list_kernels,
    "/api/v1/kernel": ApiHandlers.get_kernel,
    "/api/v1/history": ApiHandlers.get_history,
    "/api/v1/collectives": ApiHandlers.list_collectives,
    **{f"/api/v1/{source}": partial(ApiHandlers.list_results, source=source) for source in _RESULT_ROW_BUILDERS},
}


def _validate_parameters(query: Query, allowed_names: Collection[str]) -> None:
    """Raise `ApiError` if `query` has a parameter that is not in `allowed_names`."""
    for name in query:
        if name not in allowed_names:
            raise ApiError(400, f"unknown parameter {name}")


def _parse_choice(query: Query, name: str, choices: Sequence[str]) -> str:
    """Return the parameter `name`, which must be one of `choices` and defaults to the first."""
    choice = query.get(name) or choices[0]
    if choice not in choices:
        raise ApiError(400, f"{name} must be one of {', '.join(choices)}")
    return choice


def _parse_limit(query: Query) -> int:
    """Return the `limit` query parameter, 50 by default. Raises `ApiError` if it is invalid."""
    limit = query.get("limit") or "50"
    if not (limit.isascii() and limit.isdecimal() and len(limit) < 10):
        raise ApiError(400, f"limit must be an integer from 0 to 999999999, got {limit!r}")
    return int(limit)


def _get_cost_key(kernel: KernelDetail) -> tuple[float, float]:
    return kernel.window_seconds, kernel.seconds


def _iter_search_texts(group: Sequence[KernelDetail]) -> Iterator[str]:
    for kernel in group:
        yield from (kernel.kernel, kernel.op_type, kernel.task_type, *kernel.raw_names)


def _iter_strings(value: object) -> Iterator[str]:
    """Yield every string nested in `value`, except under `_SCOPE_KEYS`."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _SCOPE_KEYS]
    if isinstance(value, list):
        yield from (text for item in value for text in _iter_strings(item))
    elif isinstance(value, str):
        yield value


def _reduce_non_null(reduce: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """Return `reduce` of the `values` that are not None, or None if there are none."""
    non_null_values = [value for value in values if value is not None]
    return reduce(non_null_values) if non_null_values else None


def _compute_weighted_mean(pairs: Iterable[tuple[float | None, float]]) -> float | None:
    """Return the weighted mean of the (value, weight) `pairs` that have a value, or None if their weight is 0."""
    non_null_pairs = [(value, weight) for value, weight in pairs if value is not None]
    total_weight = sum(weight for _, weight in non_null_pairs)
    return sum(value * weight for value, weight in non_null_pairs) / total_weight if total_weight else None
