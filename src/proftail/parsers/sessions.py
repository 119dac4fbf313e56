"""Identifies the profiling session of a path, so that its raw data and its exports are counted once."""

import re
from functools import lru_cache
from pathlib import PurePath

ROUNDING_NS = 500  # The vendor's exporters round a start time by up to this.
_TIMESTAMP = re.compile(r"\d{14}")  # The timestamp that the profiler puts in a directory name.


def find_capture_directory(path: PurePath) -> PurePath | None:
    """Return the nearest `PROF_*` directory at or above `path`, or None."""
    return next((directory for directory in (path, *path.parents) if re.match(r"PROF_\d+_\d+_", directory.name)), None)


def find_framework_directory(path: PurePath) -> PurePath | None:
    """Return the nearest torch_npu or MindSpore profiler directory at or above `path`, or None."""
    directories = (path, *path.parents)
    return next((directory for directory in directories if directory.name.endswith(("_ascend_pt", "_ascend_ms"))), None)


def parse_worker_name(path: PurePath) -> str:
    """Return WORKER from a `WORKER_PID_TIMESTAMP_ascend_pt` directory at or above `path`, or "".

    The framework's profiler uses the host name, unless the job sets `worker_name`.
    """
    directory = find_framework_directory(path)
    match = directory and re.fullmatch(r"(.+)_\d+_\d{14,}_ascend_(?:pt|ms)", directory.name)
    return match[1] if match else ""


@lru_cache(maxsize=256)  # Called for each of a run's thousands of slices.
def get_session_names(path: PurePath) -> tuple[str, ...]:
    """Return `FileMatch.sessions` for `path`, with the `PROF_*` directory first.

    A directory without a timestamp, such as `rank0_ascend_pt`, is identified by its full path, because unrelated jobs
    share such names.
    """
    directories = filter(None, (find_capture_directory(path), find_framework_directory(path)))
    return tuple(directory.name if _TIMESTAMP.search(directory.name) else str(directory) for directory in directories)
