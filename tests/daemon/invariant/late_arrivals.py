"""Determines which files arrived after a timeout, from the file sizes during a delivery and without the daemon."""

import re
from collections import Counter
from typing import NamedTuple

LONG_WAIT_SECONDS, IDLE_SECONDS = 60, 600
_STEP_MARK_FILE = re.compile(r"(.*)/device_(\d+)/data/ts_track\.[^/]*slice_\d+")
_MONITOR_FILE = re.compile(r".*msmonitor_\d+_\d+_(\d+)\.jsonl")


class LateArrivals(NamedTuple):
    """Each field maps the label of an affected device to a name of its run."""

    step_marks: dict[str, str]  # The device's step marks arrived after `LONG_WAIT_SECONDS`.
    earlier_records: dict[str, str]  # msMonitor records arrived `IDLE_SECONDS` after later ones.
    enclosed_records: dict[str, str]  # The same, and earlier ones had arrived too.


def get_file_sizes(directory):
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return {str(path): path.stat().st_size for path in paths}


def find_late_arrivals(snapshots, final_sizes):
    """`snapshots` has the duration in seconds and the file sizes of each pause in the delivery."""
    mark_seconds, earlier_seconds, enclosed_seconds = Counter(), Counter(), Counter()
    monitor_paths = {}
    for path in sorted(final_sizes):
        if match := _MONITOR_FILE.fullmatch(path):
            monitor_paths.setdefault(match[1], []).append(path)
    for seconds, sizes in snapshots:
        incomplete_paths = {path for path, size in final_sizes.items() if sizes.get(path, 0) < size}
        for key in {(match[2], match[1]) for match in map(_STEP_MARK_FILE.fullmatch, incomplete_paths) if match}:
            mark_seconds[key] += seconds
        for device, paths in monitor_paths.items():
            if started_indexes := [index for index, path in enumerate(paths) if sizes.get(path)]:
                first, last = started_indexes[0], started_indexes[-1]
                earlier_seconds[device, device] += seconds * bool(incomplete_paths.intersection(paths[:last]))
                enclosed_seconds[device, device] += seconds * bool(incomplete_paths.intersection(paths[first:last]))
    return LateArrivals(
        _select_late(mark_seconds, LONG_WAIT_SECONDS),
        _select_late(earlier_seconds, IDLE_SECONDS),
        _select_late(enclosed_seconds, IDLE_SECONDS),
    )


def _select_late(delays, timeout_seconds):
    return dict(key for key, seconds in delays.items() if seconds >= timeout_seconds)
