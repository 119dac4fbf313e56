"""Inspects the run directories in an output directory: whether each has ended, and its profiling overhead."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from proftail.control.windows import safe_files, status_store

_COLLECTOR_PATTERN = re.compile(r"host|device_\d+")


class WindowOverhead(NamedTuple):
    """How long a window was open, and how long starting and stopping it blocked the job."""

    open_seconds: float = 0.0
    stall_seconds: float = 0.0


def list_runs(output: Path) -> set[Path]:
    """Return this host's runs in `output`, one per rank and window. torch_npu prefixes their names with the host
    name.
    """
    other_host_prefixes = tuple(f"{host}_" for host in status_store.list_other_hosts(output))
    return {
        output / name
        for name in safe_files.list_directory(output)
        if (name.endswith("_ascend_pt") or name.startswith("PROF_")) and not name.startswith(other_host_prefixes)
    }


def find_newest_run(output: Path) -> Path | None:
    return max(list_runs(output), key=safe_files.get_mtime, default=None)


def has_ended(run: Path) -> bool:
    """Return whether `run` has collector directories and each has an `end_info` file."""
    collector_directories = _list_collector_directories(run)
    return bool(collector_directories) and all(
        any(name.startswith("end_info") for name in safe_files.list_directory(collector_directory))
        for collector_directory in collector_directories
    )


def measure_run(run: Path) -> tuple[int, float]:
    """Return the total size of `run` in bytes, and its newest mtime."""
    size, written_at = 0, safe_files.get_mtime(run)
    with suppress(OSError):
        for _, _, files, directory in os.fwalk(run):
            for name in files:
                status = os.stat(name, dir_fd=directory, follow_symlinks=False)
                size, written_at = size + status.st_size, max(written_at, status.st_mtime)
    return size, written_at


def read_overhead(run: Path) -> WindowOverhead:
    """Return the overhead of `run` from the profiler's timestamps, with 0 for a value that they do not provide.

    torch_npu records the time before it starts the profiler, and again after it has stopped it. Between those and the
    profiler's timestamps, the job's thread does nothing else. The device synchronization before the stop is not
    recorded.
    """
    host = next(
        (
            collector_directory
            for collector_directory in _list_collector_directories(run)
            if collector_directory.name == "host"
        ),
        run,
    )
    start_info, end_info, framework_metadata = (
        _read_json(host / "start_info"),
        _read_json(host / "end_info"),
        read_framework_info(run),
    )
    open_seconds = stall_seconds = 0.0
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        ended_us = int(end_info["collectionTimeEnd"])
        open_seconds = (ended_us - int(start_info["collectionTimeBegin"])) / 1e6
        start_stall_ns = int(start_info["clockMonotonicRaw"]) - int(framework_metadata["start_info"]["start_monotonic"])
        stop_stall_ns = int(framework_metadata["end_info"]["collectionTimeEnd"]) - ended_us * 1000
        stall_seconds = (max(start_stall_ns, 0) + max(stop_stall_ns, 0)) / 1e9
    return WindowOverhead(*(seconds if 0 < seconds < 86400 else 0.0 for seconds in (open_seconds, stall_seconds)))


def read_framework_info(run: Path) -> Any:
    """Return the unvalidated content of torch_npu's `profiler_info*.json` in `run`."""
    file_names = (name for name in safe_files.list_directory(run) if re.fullmatch(r"profiler_info.*\.json", name))
    return _read_json(run / next(file_names, ""))


def _list_collector_directories(run: Path) -> list[Path]:
    """Return the collector directories directly under `run` and under its `PROF_*` directories."""
    captures = [run, *(run / name for name in safe_files.list_directory(run) if name.startswith("PROF_"))]
    return [
        capture / entry_name
        for capture in captures
        for entry_name in safe_files.list_directory(capture)
        if _COLLECTOR_PATTERN.fullmatch(entry_name)
    ]


def _read_json(path: Path) -> Any:
    """Return the JSON content of `path`, or an empty dict if it is invalid."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(safe_files.read_bytes(path))
    return {}
