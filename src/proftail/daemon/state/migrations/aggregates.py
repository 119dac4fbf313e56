"""Migrations of the totals, windows and baselines."""

from typing import Any

import numpy as np

from proftail.parsers.state import State

_NO_SHAPES = 2  # An evidence level that triggers no page. The next window replaces it.
_EMPTY_PROVENANCE: State = {"kernels": {}, "runs": {}}


def migrate_to_2(checkpoint: State) -> None:
    """Convert `checkpoint["aggregator"]` from version 1 to version 2, in place."""
    aggregator = checkpoint["aggregator"] = _strip_underscores(checkpoint["aggregator"])
    host, publisher = aggregator["host"], aggregator["publisher"]
    signatures = {"shown": publisher["_shown_signatures"]}
    aggregator["publisher"] = {"holders": publisher["_holders"], "signatures": signatures}
    entries = host.pop("catalog")["entries"]
    host["descriptions"] = {"entries": {key: [*entry, ""] for key, entry in entries.items()}}
    host["baselines"] = {"pools": _convert_baseline_groups(host["baselines"]["learners"], host["devices"])}
    host["devices"] = {key: _convert_device(_strip_underscores(device)) for key, device in host["devices"].items()}
    host.setdefault("shortened_calls", 0)
    host["host_calls"] = {"totals": {}}
    for entry in checkpoint["aggregator"]["timelines"].values():
        entry[0] = _convert_timeline(entry[0])


def _strip_underscores(record: State) -> State:
    return {key.removeprefix("_"): value for key, value in record.items()}


def _add_role_column(cells: State) -> State:
    """Return `cells` with a `role` column. Every kernel counts as steady until it runs again."""
    return cells | {"role": np.zeros(len(cells["calls"]), np.uint8)}


def _convert_baseline_groups(
    estimators: dict[Any, Any], devices: dict[Any, State]
) -> dict[tuple[str, str, str], State]:
    """Return the estimators as baseline groups. Version 1 stored neither run metadata nor the chip variant."""
    groups: dict[tuple[str, str, str], State] = {}
    for (workload, chip, device), (cells, clock, latest, missed) in estimators.items():
        empty: State = {"learners": {}, "reference": None, "accepted": _EMPTY_PROVENANCE, "names": {}}
        group = groups.setdefault((workload, chip, ""), empty)
        times = {"clock": clock, "latest": latest, "missed": missed, "votes": None}
        group["learners"][device] = times | {"cells": _add_role_column(cells), "healthy": _EMPTY_PROVENANCE}
        if saved := devices.get((workload, device)):
            group["names"] |= saved["kernels"]["names"]
    return groups


def _convert_device(old: State) -> State:
    """Return the device in version 2. Its window and slowdowns go to one physical device with an unknown host."""
    run, run_id, window = old["run"], old["run_id"], _strip_underscores(old["window"])
    for slot in window["slots"].values():
        slot |= {"cells": _add_role_column(slot["cells"]), "run_id": run_id}
    slowdowns = {
        "baseline": old["slow_kernels"]["streaks"] | old["slow_device"]["streaks"],
        "reference": {},
        "peers": old["straggling"]["streaks"],
    }
    owner = [run.get(name, "") for name in ("namespace", "job_id", "pod", "chip")]
    physical_device = {
        "place": ["", *owner, ""],
        "window": window,
        "streaks": {
            against: {"streaks": {key: [*slowdown, _NO_SHAPES, 0.0, 0.0] for key, slowdown in slow.items()}}
            for against, slow in slowdowns.items()
        },
        "history": [],
        "runs": {run_id: [run, "", "", 0.0]},
        "run_id": run_id,
        "first_ns": 0,
        "last_ns": max(old["run_end_ns"], 0),
        "hertz": 0.0,
        "late": _add_role_column(old["late"]),
        "late_slot": old["late_slot"],
        "late_run_id": run_id,
    }
    copied_keys = ("created", "totals", "collectives", "last_kernel_ns", "learn_from_ns")
    kernels = old["kernels"] | {"roles": {}}
    return {key: old[key] for key in copied_keys} | {"kernels": kernels, "cards": [physical_device], "group_names": {}}


def _convert_timeline(timeline: State) -> State:
    """Return `timeline` as a run analyzer's state. It has no launch times, so its idle time has an unknown cause."""
    copied_keys = ("compute", "busy", "settled_ns", "first_ns", "last_ns")
    clocks = {"rows": {}, "anchor_ns": 0, "envelope_ns": 2**63 - 1}
    counts = ("skip", "failures", "number", "open_ns", "end_ns", "kernels", "since_step")
    finder = {"held": {}, "looked": False, "cycle": None, "named": False, "previous_kernels": 0}
    return {
        "timeline": {key: timeline[f"_{key}"] for key in copied_keys} | clocks,
        "finder": finder | dict.fromkeys(counts, 0),
        "marks": 0,
        "marked": False,
        "inferred_until_ns": 0,
    }


def migrate_to_3(checkpoint: State) -> None:
    """Convert `checkpoint["aggregator"]` from version 2 to version 3, in place."""
    checkpoint["aggregator"]["ended_timelines"] = {}
    host = checkpoint["aggregator"]["host"]
    for device in host["devices"].values():
        device["owners"] = []
        device["collectives"] = _convert_series_table(device["collectives"])
        kernels = device["kernels"]
        names, totals = kernels["names"], kernels["totals"]
        totals["max"] = np.full(len(totals["key"]), 2**63 - 1)  # Unknown.
        kernels["names"] = {key: names[key] for key in sorted(totals["key"].tolist(), key=names.get)}
        kernels["folded_names"] = {key: names[key] for key in kernels["waiting"]["key"].tolist()}
    host["host_calls"] = _convert_series_table(host["host_calls"]["totals"])
    rows, updated_at = host["histograms"]["rows"], host["histograms"]["seen"]
    host["histograms"] = _convert_series_table({key: [*row.tolist(), updated_at[key]] for key, row in rows.items()})
    no_votes: State = dict.fromkeys(("key", "kernel"), np.empty(0, np.uint64))
    no_votes |= dict.fromkeys(("calls", "level", "spread", "fast", "since"), np.empty(0, np.int64))
    for group in host["baselines"]["pools"].values():
        group["reference"] = group["reference"] or {}
        for estimator in group["learners"].values():
            estimator["votes"] = estimator["votes"] or no_votes


def _convert_series_table(rows: dict[Any, list[float]]) -> State:
    """Return `rows` as a series table. Each row has its sums, and then the time of its last update."""
    return {"rows": {labels: [row[:-1], row[-1]] for labels, row in rows.items()}}
