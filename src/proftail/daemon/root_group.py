"""Manages the watched roots of one configuration, and their threads."""

import asyncio
import os
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from threading import Lock
from typing import Any

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.config.settings import Root, Settings
from proftail.daemon import window_status
from proftail.daemon.executor import SerialExecutor
from proftail.daemon.pipeline import Pipeline
from proftail.daemon.resource_usage import DiskUsageMonitor, build_disk_families
from proftail.daemon.root_watcher import RootWatcher, create_scanner
from proftail.daemon.self_metrics import build_family
from proftail.exporters.http.daemon_snapshot import RootStatus, WindowStatus

TIMEOUT_SECONDS = 1.0  # How long start-up waits for a slow root or a long first scan.


async def resolve_root_paths(settings: Settings) -> list[str]:
    """Return the canonical path of each of `settings.dirs`, or its absolute path if resolving it times out. Symbolic
    links are followed only here, not while watching.
    """

    async def resolve_path(root: Root) -> str:
        """Return the real path of `root`, or its absolute path if resolving exceeds `TIMEOUT_SECONDS`."""
        with SerialExecutor("resolve") as worker, suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return str(await worker.run_async(os.path.realpath, root.path))
        return os.path.abspath(root.path)

    return await asyncio.gather(*map(resolve_path, settings.dirs))


def index_roots_by_path(settings: Settings, paths: list[str]) -> dict[str, Root]:
    """Return `settings.dirs` keyed by their canonical `paths`. Of two entries for one directory, the first takes
    precedence.
    """
    return dict(reversed(list(zip(paths, settings.dirs, strict=True))))


class RootGroup:
    """The watcher, reader thread and disk usage monitor of each root. `paths` are canonical."""

    def __init__(self, settings: Settings, paths: list[str], pipeline: Pipeline, lock: Lock) -> None:
        self.settings, self.paths = settings, paths
        self._readers = {path: SerialExecutor("read") for path in paths}
        self._watchers: dict[str, RootWatcher] = {}
        for path, root in index_roots_by_path(settings, paths).items():
            status_reader = window_status.WindowStatusReader(root, pipeline.tailer.selector)
            scanner = create_scanner(path, settings, pipeline, paths, status_reader.register_directory)
            reader = self._readers[path]
            self._watchers[path] = RootWatcher(scanner, status_reader, settings, pipeline, lock, reader)
        self._disk_monitors = [DiskUsageMonitor(path, pipeline.tailer.selector.is_directory_included) for path in paths]

    def create_loops(self) -> list[Coroutine[Any, Any, None]]:
        return [*map(self._watch_root, self._watchers), *(disk.measure_forever() for disk in self._disk_monitors)]

    async def wait_for_first_scan(self) -> None:
        """Wait for each root's first scan and disk measurement, for at most `TIMEOUT_SECONDS`."""
        events = [w.scanned for w in self._watchers.values()] + [d.measured for d in self._disk_monitors]
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                for event in events:
                    await event.wait()

    def request_early_poll(self) -> None:
        """Make the watchers poll their live runs early, because a client has requested data."""
        for watcher in self._watchers.values():
            watcher.poll_requested.set()

    def get_root_statuses(self) -> list[RootStatus]:
        return [RootStatus(path, self._watchers[path].error_message) for path in self.paths]

    def get_window_statuses(self, now: float) -> Sequence[WindowStatus]:
        records = (record for watcher in self._watchers.values() for record in watcher.status_reader.records)
        return window_status.build_statuses(records, now, self.settings.series_expiry)

    def build_families(self) -> list[MetricFamily]:
        up = {str(index): float(not s.problem) for index, s in enumerate(self.get_root_statuses())}
        return [build_family("root_up", up), *build_disk_families(self._disk_monitors)]

    async def _watch_root(self, path: str) -> None:
        with self._readers[path]:
            await self._watchers[path].watch_forever()
