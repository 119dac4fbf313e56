"""Migrations of the runs and their read positions."""

import re
from pathlib import PurePath

from proftail.daemon.state.codec import compress_state, decompress_state
from proftail.parsers.state import State


def migrate_to_2(checkpoint: State) -> None:
    """Upgrade the runs of `checkpoint` from state version 1 to 2, in place."""
    runs = checkpoint["catalog"]["runs"]
    checkpoint["parsers"] = {run["source"]: 1 for run in runs}
    # Directories marked complete are listed once more, so that their runs get their identities.
    checkpoint["catalog"]["sealed"] = {root: {} for root in checkpoint["catalog"]["sealed"]}
    for run in runs:
        run["sites"] = [[*site[:3], False, *site[4:]] for site in run["sites"]]
        run |= {"rank": None, "coverage": {}, "earlier": {}, "links": [], "is_filling": False}
        run |= {"filled_at": 0, "given_up_at": None, "account": _build_unknown_counts(run)}
        run["identities"] = _build_file_identities(run)
        if run["reader"]:
            run["reader"] = _migrate_reader_to_2(run["reader"])
        if run["released"]:
            run["released"] = compress_state(_migrate_reader_to_2(decompress_state(run["released"])))


def _build_unknown_counts(run: State) -> State:
    """Return stored run counts for a version 1 `run`, which has only a kernel count. They are marked as not known."""
    zeros = ("counted_elsewhere", "unattributed", "lost_slices", "vanished_bytes", "checksum")
    return dict.fromkeys((*zeros, "unconfirmed"), 0) | {
        "counted": run["kernels"],
        "dropped": {},
        "skipped_bytes": {},
        "shortfall": run["status"] if run["status"] in ("refused", "failed") else "",
        "open": run["status"] == "reading",
        "known": False,
    }


def _build_file_identities(run: State) -> dict[str, str]:
    """Return the identities of the run's msMonitor files. Until its content is read, a file's name is its identity."""
    reader = run["reader"] or (run["released"] and decompress_state(run["released"]))
    streams = reader["streams"] if reader and run["source"] == "msmonitor" else ()
    return {name: name for name in streams if re.fullmatch(r"msmonitor_\d+_\d+_-?\d+\.jsonl", name)}


def _migrate_reader_to_2(reader: State) -> State:
    """Return the version 2 form of a version 1 `reader` state, with its parser states tagged as version 1."""
    parser, compressed_parser = reader["parser"], reader["kept_parser"]
    return {
        "streams": {name: [*stream, {}] for name, stream in reader["streams"].items()},
        "packed_pending": None,
        "was_cut": False,
        "parser": None if parser is None else {"version": 1, "state": parser},
        "kept_parser": compressed_parser
        and compress_state({"version": 1, "state": decompress_state(compressed_parser)}),
    }


def migrate_to_3(checkpoint: State) -> None:
    """Convert `checkpoint["catalog"]` from version 2 to version 3, in place."""
    for run in checkpoint["catalog"]["runs"]:
        _add_plausibility(run["account"])
        run["inherited_row_count"] = 0
        # Version 2 did not record which host calls a run had counted. Only these two sources have any.
        has_host_calls = run["source"] in ("msprof", "database") and run["read_bytes"] > 0
        run["host_calls"] = {"counted": None if has_host_calls else {}, "read": {}}
    _reset_unverified_duplicates(checkpoint["catalog"])


def _reset_unverified_duplicates(catalog: State) -> None:
    """Version 2 marked an export as a duplicate by its directory name alone. Compare it with its source again."""
    runs = {run["id"]: run for run in catalog["runs"]}
    for run in runs.values():
        sources = [runs[run_id] for run_id in run["links"] if run_id in runs and runs[run_id]["kernels"]]
        is_unverified = run["status"] == "duplicate" and run["source"] != "msprof" and not run["opening"]
        if is_unverified and sources and not run["coverage"] and all(source["account"]["known"] for source in sources):
            run["status"], run["note"], run["account"]["open"] = "reading", "", True
            for site in run["sites"]:
                site[3] = False  # The location is no longer marked complete.
                for directory in PurePath(site[0]).parents:
                    catalog["sealed"].get(site[1], {}).pop(str(directory), None)
    for site in (site for run in runs.values() for site in run["sites"] if site[3]):
        complete_directories = catalog["sealed"].get(site[1], {})
        site[3] = any(str(path) in complete_directories for path in (PurePath(site[0]), *PurePath(site[0]).parents))


def _add_plausibility(run_counts: State) -> None:
    """Version 2 stored no durations, so every task that it read is given the same weight."""
    unattributed_count = run_counts["unattributed"]
    task_count = unattributed_count + run_counts["counted"] + run_counts["counted_elsewhere"]
    run_counts["plausibility"] = {
        "task_count": task_count,
        "task_ns": float(task_count),
        "unattributed_count": unattributed_count,
        "unattributed_ns": float(unattributed_count),
        "placeholder_count": 0,
        "placeholder_ns": 0.0,
        "placeholder_name": "",
        "invalid_duration_count": 0,
        "before_start_count": 0,
        "device_spans": {},
        "rejection": "",
    }
    if 2 * unattributed_count > task_count and not run_counts["open"]:
        run_counts["shortfall"] = run_counts["shortfall"] or "implausible"
