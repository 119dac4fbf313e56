"""Selects the runs that this daemon counts, and derives their labels."""

import dataclasses
import fnmatch
import re
import socket
from collections.abc import Iterable, Sequence

from proftail.aggregation.core.config import RunOrigin
from proftail.config.settings import Root, Settings
from proftail.daemon.tailing import machine
from proftail.daemon.tailing.locations import RunLocation
from proftail.daemon.tailing.timeouts import MAX_STARTUP_SECONDS
from proftail.parsers.base import BootInfo, ParserOutput
from proftail.parsers.batch import DeviceInfo

THIS_HOST = "self"


class RunSelector:
    """Selects runs by path, host name and age.

    A path pattern matches a path or any of its ancestors, and its `*` also matches `/`.
    """

    def __init__(self, settings: Settings, is_one_shot: bool = False) -> None:
        self._selects_by_machine = not (is_one_shot or settings.include_host)
        self._include = _compile_globs(_build_path_globs(settings.include))
        self._exclude = _compile_globs(_build_path_globs(settings.exclude))
        self._include_host = _compile_globs(include_host := _build_host_globs(settings.include_host))
        self._exclude_host = _compile_globs(settings.exclude_host)
        self._max_age = settings.ignore_older_than
        # A checkpoint's selection decisions are valid only while these values are unchanged.
        self.criteria = [
            *map(list, (settings.include, settings.exclude)),
            *map(list, (include_host, settings.exclude_host)),
            self._max_age,
        ]

    def is_directory_included(self, directory: str) -> bool:
        return not (self._exclude and self._exclude.match(directory))

    def is_run_included(self, run_path: str) -> bool:
        return self.is_directory_included(run_path) and not (self._include and not self._include.match(run_path))

    def get_ignore_reason(self, hostname: str | None, age_seconds: float) -> str:
        """Return why a run is ignored, or an empty string. A run without a `hostname` passes the host filters."""
        if hostname and (
            (self._include_host and not self._include_host.match(hostname))
            or (self._exclude_host and self._exclude_host.match(hostname))
        ):
            return f"it was recorded on {hostname}"
        if self._max_age is not None and age_seconds > self._max_age:
            return "it is older than ignore_older_than"
        return ""

    def is_from_other_machine(self, location: RunLocation, hostname: str, boot: BootInfo | None) -> bool:
        """Return whether a run on a network file system is for another machine's daemon to count.

        `include_host` disables this rule. A run is this machine's if its boot time or its `hostname` is. A copy of a
        run that started before this machine booted is an archived capture, which no other daemon is known to count.
        """
        if not self._selects_by_machine or boot is None:
            return False
        booted_at = machine.get_boot_time()
        is_same_hostname = hostname.partition(".")[0] == socket.gethostname().partition(".")[0]
        if abs(boot.booted_at - booted_at) <= machine.BOOT_TOLERANCE_SECONDS or is_same_hostname:
            return False
        written_at = min((file.changed_ns / 1e9 for file in location.iter_files()), default=0.0)
        is_archived = boot.run_started_at < min(booted_at, written_at - MAX_STARTUP_SECONDS)
        return not is_archived and machine.is_on_network_file_system(location.run_key.path)


def _build_path_globs(patterns: Iterable[str]) -> list[str]:
    anchored = [(pattern if pattern[0] in "/*" else f"*/{pattern}").rstrip("/") for pattern in patterns]
    return anchored + [f"{pattern}/*" for pattern in anchored]


def _build_host_globs(patterns: Iterable[str]) -> list[str]:
    """Expand `THIS_HOST` in `patterns` to this host's name with and without a domain; the profiler records either."""
    short_hostname = socket.gethostname().partition(".")[0]
    return [
        glob
        for pattern in patterns
        for glob in ([short_hostname, f"{short_hostname}.*"] if pattern == THIS_HOST else [pattern])
    ]


def _compile_globs(globs: Sequence[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(map(fnmatch.translate, globs))) if globs else None


def build_origin(run_id: str, path: str, root: Root) -> RunOrigin:
    """Return the origin of the run at `path`, with the labels from `root.path_pattern`."""
    match = root.path_pattern and root.path_pattern.search(path)
    groups = {name: value for name, value in match.groupdict().items() if value} if match else {}
    workload = groups.pop("workload", root.workload)
    return RunOrigin(run_id, workload, tuple(sorted(groups.items())), path)


def map_devices(output: ParserOutput, root: Root) -> None:
    """Replace the device ids in `output` with the host's ids from `root.device_map`."""
    if not (device_ids := dict(root.device_map)):
        return

    def map_device(device: DeviceInfo) -> DeviceInfo:
        return device._replace(id=device_ids.get(device.id, device.id))

    output.batches = [dataclasses.replace(batch, device=map_device(batch.device)) for batch in output.batches]
    output.late_counters = [counters._replace(device=map_device(counters.device)) for counters in output.late_counters]
