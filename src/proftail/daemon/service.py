"""The running daemon. It connects the stages, and owns the threads, the clock and the signal handlers.

The event loop only dispatches work. Each root has a thread that reads and decodes, one thread takes snapshots and
checkpoints, and one writes the state directory. One lock guards the pipeline.
"""

import asyncio
import dataclasses
import gc
import math
import signal
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from threading import Lock
from typing import Any

import numpy.ma  # noqa: F401  # `np.unique` would load it later, under the lock.

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.aggregation.live.budget import DAEMON_SERIES
from proftail.aggregation.live.snapshot.snapshot_builder import count_series
from proftail.common.errors import UserError, format_internal_error
from proftail.config.settings import Settings
from proftail.daemon import baselines, http_server, logs, reload, systemd, window_status
from proftail.daemon.control_socket import ControlSocket, JsonObject
from proftail.daemon.executor import SerialExecutor
from proftail.daemon.logs import log
from proftail.daemon.resource_usage import collect_process_families
from proftail.daemon.root_group import RootGroup, index_roots_by_path, resolve_root_paths
from proftail.daemon.self_metrics import build_family
from proftail.daemon.state.checkpointer import Checkpointer, PendingWrite
from proftail.daemon.state.default_directory import DaemonIdentity, open_state_directory, write_identity
from proftail.exporters.http.daemon_snapshot import DaemonSnapshot

HEARTBEAT_SECONDS = 5.0
STALLED_SECONDS = 60.0
MIN_SNAPSHOT_CACHE_SECONDS = 0.1  # Requests within this interval share one snapshot.
# An expensive snapshot is cached for longer, so that frequent requests cannot starve the decoder.
SNAPSHOT_CPU_SHARE, MAX_SNAPSHOT_CACHE_SECONDS = 0.15, 0.3
# While the decoder is busy, a request gets the previous snapshot after this timeout.
SNAPSHOT_TIMEOUT_SECONDS = 2.0
RECENT_SNAPSHOT_TIMEOUT_SECONDS = 0.15
SAVE_CHECK_SECONDS = 2.0
SHUTDOWN_TIMEOUT_SECONDS = 20.0

LoopCoroutine = Coroutine[Any, Any, Any]


async def run_daemon(
    settings: Settings,
    *,
    simulated: bool = False,
    on_started: Callable[[str], None] | None = None,
    reset_baselines: Sequence[str] = (),
    reload_settings: Callable[[], Settings] | None = None,
) -> None:
    """Run until SIGTERM or SIGINT. Raises `UserError`.

    `on_started` receives the URL once the port is bound. `reload_settings` is called on each SIGHUP.
    """
    loop, stop, hangup = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop.set)
    if reload_settings:
        loop.add_signal_handler(signal.SIGHUP, hangup.set)
    gc.freeze()  # Each full collection would otherwise spend 60 ms on the imported modules.
    paths = await resolve_root_paths(settings)
    state_directory, checkpointer = _open_state(settings, paths)
    with closing(checkpointer):
        for workload in reset_baselines:
            baselines.reset_baselines(checkpointer.pipeline, workload, time.time())
        service = Service(settings, checkpointer, paths, state_directory)
        loop.add_signal_handler(signal.SIGUSR1, service.reset_baselines)
        async with http_server.serve_http(settings.listen, service.web_config, service, simulated) as url:
            if settings.state_dir is None:
                log.info("using the default state directory", path=state_directory)
            if on_started:
                on_started(url)
            await service.run_until_stopped(
                stop, [service.reload_on_signal(hangup, reload_settings)] if reload_settings else []
            )


def _open_state(settings: Settings, paths: list[str]) -> tuple[Path, Checkpointer]:
    """Lock and load `settings.state_dir`, or the default state directory if that is None."""
    roots = index_roots_by_path(settings, paths)

    def create_checkpointer(directory: Path) -> Checkpointer:
        return Checkpointer(dataclasses.replace(settings, state_dir=directory), roots, time.time())

    if settings.state_dir:
        return settings.state_dir, create_checkpointer(settings.state_dir)
    return open_state_directory(DaemonIdentity.from_settings(settings, roots), create_checkpointer)


class Service:
    """Runs the daemon's loops, and implements the HTTP server's backend."""

    def __init__(self, settings: Settings, checkpointer: Checkpointer, paths: list[str], state_directory: Path) -> None:
        self.web_config = http_server.open_web_config(settings.web_config_file)
        self._checkpointer = checkpointer
        self._state_directory = state_directory
        self._lock = Lock()
        self._pipeline_worker = SerialExecutor("view", self._lock)
        self._state_writer = SerialExecutor("save")
        self._roots = RootGroup(settings, paths, checkpointer.pipeline, self._lock)
        self._root_tasks: list[asyncio.Task[None]] = []
        self._finished_tasks: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        self._is_ready = False
        self._is_config_valid = True
        self._heartbeat_at = time.monotonic()
        self._snapshot: DaemonSnapshot | None = None
        self._snapshot_cache_seconds = MIN_SNAPSHOT_CACHE_SECONDS
        self._snapshot_task: asyncio.Task[None] | None = None

    def is_healthy(self) -> bool:
        return time.monotonic() - self._heartbeat_at < STALLED_SECONDS

    def is_ready(self) -> bool:
        return self._is_ready

    async def get_snapshot(self) -> DaemonSnapshot | None:
        """Return a cached or new snapshot, the previous one if building it times out, or None if there is none yet."""
        self._roots.request_early_poll()
        age = time.time() - self._snapshot.time if self._snapshot else math.inf
        if not 0 <= age < self._snapshot_cache_seconds:
            if self._snapshot_task is None or self._snapshot_task.done():
                self._snapshot_task = asyncio.create_task(self._refresh_snapshot())
            task = self._snapshot_task
            is_recent = 0 <= age < SNAPSHOT_TIMEOUT_SECONDS
            timeout = RECENT_SNAPSHOT_TIMEOUT_SECONDS if is_recent else SNAPSHOT_TIMEOUT_SECONDS
            await asyncio.wait([task], timeout=timeout if self._snapshot else STALLED_SECONDS)
            if task.done():
                task.result()
        return self._snapshot

    def reset_baselines(self) -> None:
        self._pipeline_worker.submit(lambda: baselines.reset_baselines(self._checkpointer.pipeline, None, time.time()))

    async def reload_on_signal(self, hangup: asyncio.Event, reload_settings: Callable[[], Settings]) -> None:
        """Reload the configuration each time `hangup` is set. An invalid one leaves the previous one in effect."""
        while await hangup.wait():
            hangup.clear()
            try:
                await self._reload_config(reload_settings)
            except Exception as error:
                cause = str(error) if isinstance(error, UserError) else format_internal_error(error)
                self._is_config_valid = False
                log.error("keeping the previous configuration", cause=cause)
            else:
                self._is_config_valid = True
                log.info("configuration reloaded")

    async def run_until_stopped(self, stop: asyncio.Event, extra_loops: Iterable[LoopCoroutine]) -> None:
        """Run all loops until `stop` is set, and then write a final checkpoint. An exception in a loop is a bug: it
        ends the process without a checkpoint.
        """
        await self._save_identity()
        control = ControlSocket(
            self._state_directory, self._checkpointer.lock_directory, self._state_writer, self._handle_control_request
        )
        await control.ensure_listening()
        self._root_tasks = self._start_tasks(self._roots.create_loops())
        tasks = self._start_tasks(
            [stop.wait(), self._run_heartbeat(), self._run_checkpoint_loop(), control.serve_forever(), *extra_loops]
        )
        readiness_task = asyncio.create_task(self._notify_when_ready())
        while (finished_task := await self._finished_tasks.get()).cancelled():
            pass
        for task in (*tasks, *self._root_tasks, readiness_task):
            task.cancel()
        finished_task.result()
        self._is_ready = False
        systemd.send_notification("STOPPING=1")
        try:
            async with asyncio.timeout(SHUTDOWN_TIMEOUT_SECONDS):
                await self._write_checkpoint(force=True)
        except TimeoutError:
            log.warning("the last checkpoint took too long; the next start will read again")
        log.info("stopped")

    def _start_tasks(self, loops: Iterable[LoopCoroutine]) -> list[asyncio.Task[Any]]:
        """Start and return a task for each of `loops`. Each is put in `_finished_tasks` when it ends."""
        tasks = [asyncio.create_task(loop) for loop in loops]
        for task in tasks:
            task.add_done_callback(self._finished_tasks.put_nowait)
        return tasks

    async def _reload_config(self, reload_settings: Callable[[], Settings]) -> None:
        """Reload and validate the settings, and reload the web configuration. If the settings or root paths changed,
        replace the pipeline and restart the root watchers.
        """
        previous_roots = self._roots
        with SerialExecutor("reload") as worker:
            settings = await worker.run_async(reload_settings)
            await worker.run_async(reload.check_reload, previous_roots.settings, settings)
        self.web_config.reload_from(settings.web_config_file)
        paths = await resolve_root_paths(settings)
        if (settings, paths) == (previous_roots.settings, previous_roots.paths):
            return
        # From here on, the old roots' threads feed a pipeline that nothing reads.
        roots = index_roots_by_path(settings, paths)
        await self._pipeline_worker.run_async(self._checkpointer.apply_settings, settings, roots, time.time())
        for task in self._root_tasks:
            task.cancel()
        logs.configure_logging(settings.log_level, settings.log_format)
        self._roots = RootGroup(settings, paths, self._checkpointer.pipeline, self._lock)
        self._root_tasks = self._start_tasks(self._roots.create_loops())
        await self._save_identity()

    async def _save_identity(self) -> None:
        """Mark a default state directory as this daemon's. A start that fails to bind its port never gets here."""
        settings = self._roots.settings
        if settings.state_dir is None:
            identity = DaemonIdentity.from_settings(settings, index_roots_by_path(settings, self._roots.paths))
            await self._state_writer.run_async(write_identity, self._state_directory, identity)

    async def _handle_control_request(self, request: JsonObject) -> object:
        """Handle a control socket `request`. A change is checkpointed before success is reported."""
        response = await self._pipeline_worker.run_async(
            lambda: baselines.handle_request(self._checkpointer.pipeline, request, time.time())
        )
        if request["action"] in baselines.MUTATING_ACTIONS and not await self._write_checkpoint(force=True):
            raise UserError("the change is applied, but the checkpoint failed; a restart may undo it")
        return response

    async def _notify_when_ready(self) -> None:
        """Wait for the first scan, then mark the daemon as ready and notify systemd."""
        await self._roots.wait_for_first_scan()
        self._is_ready = True
        systemd.send_notification("READY=1")
        log.info("ready")

    async def _run_heartbeat(self) -> None:
        """Run maintenance and notify the watchdog. Each heartbeat passes through the event loop, the lock and the state
        writer, so a stall of any of them stops it.

        A hung mount does not: a restart would not help, and would interrupt the other roots.
        """
        watchdog = systemd.get_watchdog_timeout()
        while True:
            await self._pipeline_worker.run_async(lambda: self._checkpointer.pipeline.run_maintenance(time.time()))
            await self._state_writer.run_async(self._checkpointer.write_files, ())
            self._heartbeat_at = time.monotonic()
            if watchdog:
                systemd.send_notification("WATCHDOG=1")
            await asyncio.sleep(min(watchdog / 4, HEARTBEAT_SECONDS) if watchdog else HEARTBEAT_SECONDS)

    async def _run_checkpoint_loop(self) -> None:
        while True:
            await asyncio.sleep(min(self._roots.settings.checkpoint_interval, SAVE_CHECK_SECONDS))
            await self._write_checkpoint()

    async def _write_checkpoint(self, force: bool = False) -> bool:
        """Write a checkpoint if one is due or `force` is set. Return False if the write failed."""
        if writes := await self._pipeline_worker.run_async(self._checkpointer.prepare_checkpoint, time.time(), force):
            await self._state_writer.run_async(self._checkpointer.write_files, writes)
        return self._checkpointer.has_saved(writes)

    async def _refresh_snapshot(self) -> None:
        """Build a snapshot, write any pending state files, and only then publish the snapshot."""
        reload_family = build_family("config_last_reload_successful", {"": self._is_config_valid})
        snapshot, writes = await self._pipeline_worker.run_async(
            self._build_snapshot, self._roots, [reload_family, *collect_process_families()]
        )
        if writes:
            await self._state_writer.run_async(self._checkpointer.write_files, writes)
        self._snapshot = snapshot

    def _build_snapshot(
        self, roots: RootGroup, daemon_families: list[MetricFamily]
    ) -> tuple[DaemonSnapshot, list[PendingWrite]]:
        """Return a snapshot, and the state writes that must complete before it is served."""
        now, cpu_start, pipeline = time.time(), time.thread_time(), self._checkpointer.pipeline
        window_statuses = roots.get_window_statuses(now)
        daemon_families, window_families = (
            [*roots.build_families(), *daemon_families],
            window_status.build_families(window_statuses),
        )
        excess_series_count = max(count_series([*daemon_families, *pipeline.build_families()]) - DAEMON_SERIES, 0)
        snapshot = pipeline.aggregator.build_snapshot(now, excess_series_count + count_series(window_families))
        families, writes = self._checkpointer.prepare_publication(snapshot.families, now)
        families += [*daemon_families, *window_families]
        cpu_seconds = time.thread_time() - cpu_start
        self._snapshot_cache_seconds = min(
            max(MIN_SNAPSHOT_CACHE_SECONDS, cpu_seconds / SNAPSHOT_CPU_SHARE), MAX_SNAPSHOT_CACHE_SECONDS
        )
        return DaemonSnapshot(
            now, families, snapshot, roots.get_root_statuses(), *pipeline.get_run_statuses(), window_statuses
        ), writes
