"""Measures the daemon's process resources and the disk usage of the watched roots."""

import asyncio
import os
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from prometheus_client import ProcessCollector

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.daemon.executor import SerialExecutor
from proftail.daemon.self_metrics import build_family

POLL_SECONDS = 5.0
WALK_CPU_SHARE = 0.0004

_DISK_METRIC_NAMES = ("root_bytes", "root_free_bytes", "root_capacity_bytes")
_process_collector = ProcessCollector(registry=None)


def collect_process_families() -> list[MetricFamily]:
    """Return the standard `process_*` metrics of Prometheus clients."""
    return [
        MetricFamily(name, "counter" if metric.type == "counter" else "gauge", metric.documentation, (), [()], [value])
        for metric in _process_collector.collect()
        for name, _, value, *_ in metric.samples
    ]


def build_disk_families(roots: Sequence[DiskUsageMonitor]) -> list[MetricFamily]:
    """Return the disk metrics of `roots`. An unknown value has no series."""
    values_by_root = {str(index): root.values for index, root in enumerate(roots)}
    return [
        build_family(name, {key: values[name] for key, values in values_by_root.items() if name in values})
        for name in _DISK_METRIC_NAMES
    ]


class DiskUsageMonitor:
    """Measures one root on a dedicated thread, since walking a large tree takes seconds."""

    def __init__(self, root: str, should_enter: Callable[[str], bool]) -> None:
        self.values: dict[str, float] = {}
        self.measured = asyncio.Event()
        self._root, self._should_enter = root, should_enter
        self._bytes = 0
        self._next_walk_at = 0.0

    async def measure_forever(self) -> None:
        """Measure the root in a worker thread every `POLL_SECONDS`, store the result in `values`, and set
        `measured`.
        """
        with SerialExecutor("disk") as worker:
            while True:
                self.values = await worker.run_async(self._measure_root)
                self.measured.set()
                await asyncio.sleep(POLL_SECONDS)

    def _measure_root(self) -> dict[str, float]:
        """Return the values by metric name, or none on `OSError`. The tree walk is limited to `WALK_CPU_SHARE` of a
        core.
        """
        try:
            space, root_status = os.statvfs(self._root), os.lstat(self._root)
        except OSError:
            return {}
        if time.monotonic() >= self._next_walk_at:
            cpu_start = time.thread_time()
            self._bytes = (
                self._sum_file_sizes(root_status.st_dev) if stat.S_ISDIR(root_status.st_mode) else root_status.st_size
            )
            self._next_walk_at = time.monotonic() + (time.thread_time() - cpu_start) / WALK_CPU_SHARE
        free, capacity = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
        return dict(zip(_DISK_METRIC_NAMES, (self._bytes, free, capacity), strict=True))

    def _sum_file_sizes(self, device: int) -> int:
        """Return the total size of the root's files, skipping symbolic links, excluded directories and file systems
        other than `device`.
        """
        size, directories = 0, [self._root]
        while directories:
            with suppress(OSError), os.scandir(directories.pop()) as listing:
                for entry in listing:
                    with suppress(OSError):
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_ISREG(status.st_mode):
                            size += status.st_size
                        elif stat.S_ISDIR(status.st_mode) and status.st_dev == device:
                            directories += filter(self._should_enter, [entry.path])
        return size
