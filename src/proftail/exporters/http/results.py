"""Builds the JSON rows of collectives, and of the benchmark results published in /metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.aggregation.live.snapshot.model import CollectiveDetail, DeviceDetail, Snapshot

Json = dict[str, Any]

_PROBLEM_LABELS = ("workload", "device", "operation", "m", "n", "k", "a", "b", "c", "extra")
_TILING_LABELS = ("description", "kind", "l1_tile_shape", "l0_tile_shape", "swizzle")
_PROGRAM_LABELS = ("workload", "program", "simulated", "program_id")


class SampleIndex:
    """Looks up the samples of metric families by name."""

    def __init__(self, families: Sequence[MetricFamily]) -> None:
        self._families = {family.name: family for family in families}

    def iter_samples(self, name: str) -> Iterator[tuple[dict[str, str], float]]:
        """Yield the labels and value of each sample of the metric `name`."""
        if family := self._families.get(name):
            for labels, value in zip(family.series, family.values, strict=True):
                yield dict(zip(family.label_names, labels, strict=True)), value

    def sum_samples(self, name: str, **required_labels: str) -> int:
        """Return the rounded sum of the samples of `name` that have `required_labels`."""
        matching_values = (
            value for labels, value in self.iter_samples(name) if required_labels.items() <= labels.items()
        )
        return round(sum(matching_values))

    def build_rows(self, keys: Sequence[str], **metrics: str) -> list[Json]:
        """Return a row per distinct value of the labels `keys`. `metrics` maps each field to the metric it sums."""
        rows: dict[tuple[str, ...], Json] = {}
        for field, name in metrics.items():
            for labels, value in self.iter_samples(name):
                key = tuple(labels[label_name] for label_name in keys)
                row = rows.setdefault(key, dict(zip(keys, key, strict=True)))
                row[field] = row.get(field, 0) + value
        return [row | {field: row.get(field) for field in metrics} for row in rows.values()]

    def add_files(self, rows: list[Json], keys: Sequence[str], name: str) -> None:
        """Set each row's `path` and `timestamp` from the metric `name`, matched by the labels `keys`."""
        files = {
            tuple(labels[key] for key in keys): (labels["path"], value) for labels, value in self.iter_samples(name)
        }
        for row in rows:
            row["path"], row["timestamp"] = files.get(tuple(row[key] for key in keys), (None, None))


def _nest_rows(parents: list[Json], keys: Sequence[str], field: str, children: list[Json]) -> None:
    """Set `field` of each parent to the `children` that match it on `keys`, and remove `keys` from those."""
    by_parent = defaultdict(list)
    for child in children:
        by_parent[tuple(child.pop(key) for key in keys)].append(child)
    for parent in parents:
        parent[field] = by_parent[tuple(parent[key] for key in keys)]


def merge_collectives(snapshot: Snapshot, workload: str | None, device: str | None) -> list[Json]:
    """Return the collectives of `workload` and `device` (None selects all), merged over devices, costliest first."""

    def is_selected(detail: CollectiveDetail | DeviceDetail) -> bool:
        return workload in (None, detail.workload) and device in (None, detail.device)

    profiled_seconds = sum(
        detail.compute_seconds + detail.communication_seconds + detail.idle_seconds
        for detail in filter(is_selected, snapshot.list_devices())
    )
    collectives = snapshot.list_collectives()
    names = {(detail.workload, detail.group): detail.group_name for detail in collectives if detail.group_name}
    groups = defaultdict(list)
    for collective in filter(is_selected, collectives):
        groups[collective.workload, collective.op, collective.group].append(collective)
    rows: list[Json] = [
        {
            "workload": group_workload,
            "op": op,
            "group": group,
            "name": names.get((group_workload, group)),
            "devices": [part.device for part in parts],
            "calls": sum(part.calls for part in parts),
            "seconds": (seconds := sum(part.seconds for part in parts)),
            "bytes": sum(part.payload_bytes or 0 for part in parts) or None,
            "share": seconds / profiled_seconds if profiled_seconds else None,
        }
        for (group_workload, op, group), parts in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["seconds"])


def build_ttk_rows(sample_index: SampleIndex) -> list[Json]:
    """Return a row per TTK case, with its modes and kernels. Cases that did not pass come first."""
    key = ("workload", "op", "case")
    cases: list[Json] = [labels for labels, _ in sample_index.iter_samples("npu_ttk_case_info")]
    modes = sample_index.build_rows(
        (*key, "mode"),
        seconds="npu_ttk_device_time_seconds",
        host_seconds="npu_ttk_cpu_time_seconds",
        compile_seconds="npu_ttk_compile_time_seconds",
        precision_ratio="npu_ttk_precision_ratio",
    )
    kernels = sample_index.build_rows((*key, "mode", "kernel"), avg_seconds="npu_ttk_kernel_latency_avg_seconds")
    _nest_rows(modes, (*key, "mode"), "kernels", kernels)
    _nest_rows(cases, key, "modes", sorted(modes, key=lambda mode: mode["mode"]))
    sample_index.add_files(cases, key, "npu_ttk_case_timestamp_seconds")
    return sorted(cases, key=lambda case: case["status"] == "PASS")


def build_catlass_rows(sample_index: SampleIndex) -> list[Json]:
    """Return a row per CATLASS problem, with its best tilings, fastest first."""
    problems = sample_index.build_rows(
        _PROBLEM_LABELS,
        candidates="npu_catlass_candidates",
        failed="npu_catlass_failed_candidates",
        median_seconds="npu_catlass_median_duration_seconds",
    )
    tilings = sample_index.build_rows(
        _PROBLEM_LABELS + _TILING_LABELS,
        seconds="npu_catlass_duration_seconds",
        flops_per_second="npu_catlass_flops_per_second",
    )
    _nest_rows(problems, _PROBLEM_LABELS, "tilings", sorted(tilings, key=lambda tiling: tiling["seconds"]))
    sample_index.add_files(problems, _PROBLEM_LABELS, "npu_catlass_best_timestamp_seconds")
    return problems


def build_pypto_rows(sample_index: SampleIndex) -> list[Json]:
    """Return a row per PyPTO program, label and core type, costliest first. The label defaults to the function."""
    programs = sample_index.build_rows(
        _PROGRAM_LABELS,
        seconds="npu_pypto_time_seconds_total",
        launches="npu_pypto_launches_total",
        span_seconds="npu_pypto_span_seconds",
        core_utilization="npu_pypto_core_utilization_ratio",
    )
    sample_index.add_files(programs, _PROGRAM_LABELS, "npu_pypto_launch_timestamp_seconds")
    by_key = {tuple(program[key] for key in _PROGRAM_LABELS): program for program in programs}
    groups = defaultdict(list)
    for row in sample_index.build_rows(
        (*_PROGRAM_LABELS, "label", "function", "core_type"),
        calls="npu_pypto_tasks_total",
        seconds="npu_pypto_time_seconds_total",
    ):
        program_key = tuple(row[key] for key in _PROGRAM_LABELS)
        groups[program_key, row["label"] or row["function"], row["core_type"]].append(row)
    rows = []
    for (program_key, label, core_type), task_rows in groups.items():
        program, seconds = by_key[program_key], sum(row["seconds"] or 0 for row in task_rows)
        rows.append(
            program
            | {
                "simulated": program["simulated"] == "true",
                "label": label,
                "core_type": core_type,
                "functions": [row["function"] for row in task_rows],
                "calls": sum(row["calls"] or 0 for row in task_rows),
                "seconds": seconds if program["seconds"] is not None else None,  # None: the tick rate is unknown.
                "share": seconds / program["seconds"] if program["seconds"] else None,
            }
        )
    return sorted(rows, key=lambda row: -(row["seconds"] or 0))
