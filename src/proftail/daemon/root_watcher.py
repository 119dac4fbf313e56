"""The loop of one watched root: scan, read the due runs, and wait."""

import asyncio
import time
from collections.abc import Callable, Collection
from queue import SimpleQueue
from threading import Lock

from proftail.config.settings import Settings
from proftail.daemon.executor import SerialExecutor
from proftail.daemon.logs import log
from proftail.daemon.pipeline import Pipeline
from proftail.daemon.tailing.discovery.directory_lister import DirectoryLister
from proftail.daemon.tailing.discovery.inotify_watcher import InotifyWatcher
from proftail.daemon.tailing.discovery.scanner import DirectoryScanner, ScanResult
from proftail.daemon.tailing.files import FileDiagnostic, read_chunks
from proftail.daemon.tailing.run import Run
from proftail.daemon.tailing.timeouts import MonotonicClock
from proftail.daemon.window_status import WindowStatusReader

ROUND_SECONDS = 0.25  # A backlog is read for this long before the live runs are polled again.
MAX_SCANS_PER_POLL = 4
HUNG_SECONDS = 10.0
CLOCK = MonotonicClock()


def create_scanner(
    root: str,
    settings: Settings,
    pipeline: Pipeline,
    other_roots: Collection[str],
    register_status_directory: Callable[[str], bool] = lambda directory: False,
) -> DirectoryScanner:
    """Return the scanner for `root`. It skips any of `other_roots` nested in it, which have their own scanners and
    labels.
    """
    selection = pipeline.tailer.selector
    lister = DirectoryLister(
        follow_links=False,
        settle_seconds=settings.settle_time,
        directory_filter=lambda path: (
            path not in other_roots and selection.is_directory_included(path) and not register_status_directory(path)
        ),
        run_filter=selection.is_run_included,
        reports_archives=True,
    )
    return DirectoryScanner(root, lister, settings.poll_interval, pipeline.tailer.index.complete_directories.get(root))


class RootWatcher:
    """Watches one root on its own thread, which never holds the lock during I/O, so that a hung mount blocks no other
    root.

    The thread that reads bytes also decodes them. Passing them to another thread costs 20% more CPU, in wake-ups and
    cache misses.
    """

    def __init__(
        self,
        scanner: DirectoryScanner,
        status_reader: WindowStatusReader,
        settings: Settings,
        pipeline: Pipeline,
        lock: Lock,
        worker: SerialExecutor,
    ) -> None:
        self.root = scanner.root
        self.scanned = asyncio.Event()
        self.poll_requested = asyncio.Event()  # Set if a client has requested data since the last scan.
        self.status_reader = status_reader
        self._scanner = scanner
        self._poll_seconds = settings.poll_interval
        self._pipeline = pipeline
        self._lock = lock
        self._worker = worker
        self._diagnostics: SimpleQueue[FileDiagnostic] = SimpleQueue()
        self._waker = InotifyWatcher(self._report_watch_failure)
        scanner.on_open, scanner.on_close = self._waker.add_watch, self._waker.remove_watch
        self._error_message = ""
        self._io_started_at: float | None = None
        self._completed_directories: list[str] = []
        self._is_stopped = False

    @property
    def error_message(self) -> str:
        """Why the root cannot be read, or "" if it can."""
        if (since := self._io_started_at) is not None:
            blocked_seconds = time.monotonic() - max(since, self._scanner.active_at)
            if blocked_seconds > HUNG_SECONDS:
                return "the file system does not respond"
        return self._error_message

    async def watch_forever(self) -> None:
        """Scan the root and read its due runs in the worker thread, waiting between polls, until the task is
        cancelled.
        """
        try:
            while True:
                started, hints = time.monotonic(), self._waker.pop_hints()
                self.poll_requested.clear()
                scan_result, was_due, is_done = await self._worker.run_async(self._scan_and_read, hints)
                self._log_root_status(scan_result)
                self.scanned.set()
                if is_done:
                    await self._wait_for_next_poll(started, bool(hints), scan_result.has_active_directories or was_due)
        finally:
            self._is_stopped = True
            self._waker.close()

    async def _wait_for_next_poll(self, started: float, was_woken: bool, is_live: bool) -> None:
        """Wait for the next poll. Each scan has a fixed cost and a live run changes constantly, so while one exists
        only a client request ends the wait early, not a file event.
        """
        if is_live or was_woken:
            min_interval = self._poll_seconds / MAX_SCANS_PER_POLL
            await asyncio.sleep(started + min_interval - time.monotonic())
        wake_event = self.poll_requested if is_live else self._waker.hints_available
        remaining_seconds = started + self._poll_seconds - time.monotonic()
        timer = asyncio.get_running_loop().call_later(remaining_seconds, wake_event.set)
        await wake_event.wait()
        timer.cancel()

    def _scan_and_read(self, hints: Collection[str]) -> tuple[ScanResult, bool, bool]:
        """Scan and read. Return the scan result, whether any run was due, and whether all due runs were read."""
        started, now = time.monotonic(), CLOCK.get_time()
        scan_result = self._call_io(self._scanner.scan_root, now, hints, self._completed_directories, time.time() - now)
        self._call_io(self.status_reader.refresh_records, started)
        while not self._diagnostics.empty():
            scan_result.diagnostics.append(self._diagnostics.get())
        due_runs = self._call_locked(self._apply_scan, scan_result)
        # However long a scan takes, most of the time must remain for reading.
        scan_seconds = 0.0 if scan_result.is_first_scan else time.monotonic() - started
        deadline = time.monotonic() + max(ROUND_SECONDS, 2 * scan_seconds)
        return scan_result, bool(due_runs), not due_runs or self._read_runs(due_runs, scan_result.time, deadline)

    def _apply_scan(self, scan_result: ScanResult) -> list[Run]:
        """Apply `scan_result` to the pipeline and return the due runs. Store the directories that have become idle."""
        due_runs = self._pipeline.apply_scan(self.root, scan_result)
        self._completed_directories = self._pipeline.tailer.pop_idle_directories(self.root)
        return due_runs

    def _read_runs(self, due_runs: list[Run], now: float, deadline: float) -> bool:
        """Read `due_runs` until none has more data and return True, or return False at `deadline`."""
        for run in due_runs:
            read_plan = self._call_locked(self._pipeline.tailer.plan_reads, run, now)
            while read_plan:
                chunks = self._call_io(read_chunks, read_plan.requests, False)
                read_plan = self._call_locked(self._pipeline.ingest_chunks, read_plan, chunks, now)
                if time.monotonic() > deadline:
                    return False
        self._call_locked(self._pipeline.mark_caught_up, self.root)
        return True

    def _call_io[T](self, function: Callable[..., T], *args: object) -> T:
        """Call `function`, and record its start time so that a hung file system can be detected."""
        self._io_started_at = time.monotonic()
        try:
            return function(*args)
        finally:
            self._io_started_at = None

    def _call_locked[T](self, function: Callable[..., T], *args: object) -> T | None:
        """Call `function` under the pipeline lock. Once stopped, return None instead, since the final checkpoint may
        have begun.
        """
        with self._lock:
            return None if self._is_stopped else function(*args)

    def _log_root_status(self, scan_result: ScanResult) -> None:
        """Log a new root error, or that the root is readable at the first scan or after an error."""
        if scan_result.root_error and scan_result.root_error != self._error_message:
            log.warning("cannot read directory; will keep trying", path=self.root, cause=scan_result.root_error)
        elif not scan_result.root_error and (self._error_message or scan_result.is_first_scan):
            log.info("watching", path=self.root)
        self._error_message = scan_result.root_error

    def _report_watch_failure(self, cause: str) -> None:
        message = f"no file events ({cause}); falling back to polling"
        self._diagnostics.put(FileDiagnostic(self.root, "watch_failed", message))
