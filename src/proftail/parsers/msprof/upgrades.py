"""Migrates the raw parser's stored state from each released version to the next."""

import numpy as np

from proftail.parsers.state import State


def upgrade_to_2(old_state: State) -> State:
    """Return the version 2 form of the version 1 `old_state`, which is modified and shares its tables with the
    result.
    """
    records = old_state["_host"]["records"]
    newest = records.pop("newest")
    records["calls"] = {"types": b"\n", "waiting": {}, "wanted": True}
    for tasks in (records["tasks"], records["graph_tasks"]):
        tasks.pop("offset", None)
    records["graph_ops"].pop("attributes", None)
    records |= {"graph_origins": {}, "communicators": {}, "scheduled_streams": {}}
    for device in old_state["devices"].values():
        _upgrade_device(device)
    return {
        "shared": {
            "waiting": {"fed": old_state["_patience"]["fed"], "newest": newest},
            "dictionaries": old_state["_dictionaries"],
            "operands": old_state["_operands"],
            "descriptions": {"table": old_state["_catalogue"]["descriptions"]},
            "step_marks": {"traced": {}, "mstx": {}, "exported": {}, "export_columns": []},
            "facts": {"unfinished": {}, "rank": None, "cann_version": "", "group_names": {}},
        },
        "control": old_state["_control"],
        "host": {"records": records, "described_until": old_state["_host"]["described_until"]},
        "reported": old_state["_told"],
        **{key: old_state[key] for key in ("streams", "framers", "devices")},
    }


def upgrade_to_3(state: State) -> State:
    """Upgrade `state` from version 2 to 3 in place, and return it."""
    state["host"]["records"]["uses_v2_tasks"] = False
    for device in state["devices"].values():
        device["pmu"]["stream_end_ticks"] = {}
        device["scheduled"]["group_counts"] = {}
    return state


def _upgrade_device(device: State) -> None:
    """Upgrade the state of one `device` from version 1 to 2, in place."""
    device["pmu"]["records"] = device["pmu"].pop("readings")
    device["frequencies"] |= {"samples": np.zeros(0, np.int64), "stride": 1, "kernel_ticks": 0}
    device["scheduled"] = {"tasks": {}, "kernels": {}, "main_tasks": {"marks": {}, "last_tick": 0}}
    device["steps"] = _upgrade_steps(device.pop("step_pairing")["open"], device["steps"])
    logs = device["log"], device["ai_cpu_log"]
    for log in logs:
        log |= {"unmatched": log.pop("waiting"), "replays": {}, "needs_host": False}
        log["matcher"]["roles"] = -1  # All role flags.
        for table in filter(None, (log["unmatched"], log["pairing"]["open"])):
            table["work"] = table.pop("computes")
    pools = (log["matcher"]["pool"] for log in logs)
    for table in filter(None, (device["rows"], device["collectives"]["open"], *pools)):
        table["collective_id"] = table.pop("launch")
        table.setdefault("time", np.zeros_like(table["key"]))


def _upgrade_steps(begun: State, ended: State) -> State:
    """Convert the step tables of version 1, which paired marks on arrival, back to unpaired marks."""
    sides = ((begun, "tick", 60000), (ended, "start", 60000), (ended, "end", 60001))
    rows = [
        (mark, 0, index, tick)
        for table, column, mark in sides
        if table
        for index, tick in zip(table["key"].tolist(), table[column].tolist(), strict=True)
    ]
    marks = zip(("mark", "model", "index", "tick"), np.array(rows).T.copy(), strict=False)
    return {"marks": dict(marks), "source": 0, "last_number": -1}
