"""Migrations of the benchmark results."""

from collections.abc import Sequence
from typing import Any

from proftail.parsers.state import State

_GEMM_LABELS = ("device", "operation", "m", "n", "k", "a", "b", "c", "extra")
# By source: the name of its timestamp metric, and the labels that make up a result's key.
_TIMESTAMP_METRICS = {
    "ttk": ("npu_ttk_case_timestamp_seconds", ("op", "case")),
    "catlass": ("npu_catlass_best_timestamp_seconds", _GEMM_LABELS),
    "pypto": ("npu_pypto_launch_timestamp_seconds", ("program", "simulated", "program_id")),
}


def migrate_to_3(checkpoint: State) -> None:
    """Give each result its file and timestamp, and PyPTO's series an empty `program_id`.

    It reads the runs in the format of version 2, so it must precede their migration.
    """
    old = checkpoint["aggregator"]["results"]
    locations = {run["id"]: run["sites"][0] for run in checkpoint["catalog"]["runs"] if run["sites"]}
    metrics = {row[0]: [*row[:3], _add_program_label(row[0], row[3]), *row[4:]] for row in old["metrics"]}
    records: State = {}
    files = {}
    for source, keys in old["results"].items():
        name, label_names = _TIMESTAMP_METRICS[source]
        metrics[name] = [name, "timestamp", "When the result's file was modified.", [*label_names, "path"], [], []]
        records[source] = {}
        for old_key, entries in keys:
            key = (*old_key, "") if source == "pypto" else tuple(old_key)
            timestamp = {(name, *key): 0.0} if len(key) == 1 + len(label_names) else {}
            records[source][key] = [
                [run_id, read_at, tallies, gauges and _add_program_values(gauges) | timestamp, b""]
                for run_id, read_at, _, tallies, gauges in entries
            ]
            for run_id, read_at, *_ in entries:
                location = locations.get(run_id)
                path = location[0].encode(errors="backslashreplace").decode() if location else ""
                files[run_id] = [location[5] if location else read_at, path]
    checkpoint["aggregator"]["results"] = {
        "metrics": metrics,
        "records": records,
        "files": files,
        "counters": {
            "rows": {
                s: [[total], updated_at] for s, (total, updated_at) in _add_program_values(old["counters"]).items()
            }
        },
        "counted_digests": dict.fromkeys(old["counted"]),
    }


def migrate_published_to_3(families: list[list[Any]]) -> None:
    """Give PyPTO's published counters an empty `program_id`, in place."""
    for family in families:
        name, _, _, label_names, series, *_ = family
        if name.startswith("npu_pypto_"):
            family[3] = [*label_names[:3], "program_id", *label_names[3:]]
            family[4] = [[*labels[:3], "", *labels[3:]] for labels in series]


def _add_program_label(name: str, label_names: Sequence[str]) -> Sequence[str]:
    return [*label_names[:2], "program_id", *label_names[2:]] if name.startswith("npu_pypto_") else label_names


def _add_program_values[T](values: dict[tuple[str, ...], T]) -> dict[tuple[str, ...], T]:
    """The keys of `values` are a metric's name, then its workload, program, `simulated` and other labels."""
    return {(*s[:4], "", *s[4:]) if s[0].startswith("npu_pypto_") else s: value for s, value in values.items()}
