"""Opens one window: checks preconditions, sends the request, waits for the runs and records the outcome. Only a written
run counts as success.
"""

import errno
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from proftail.control.windows import preflight, runs, safe_files, status_store
from proftail.control.windows.control_file import ControlFileTrigger
from proftail.control.windows.dynolog import DynologTrigger
from proftail.control.windows.status_store import LockedStatusFile
from proftail.control.windows.target import DEFAULT_MAX_STEPS, Target
from proftail.control.windows.trigger import InterruptibleClock, ProfilerTrigger, WindowError
from proftail.control.windows.vllm import VllmTrigger
from proftail.daemon.window_status import WindowOutcome, WindowStatusRecord

POLL_SECONDS = 0.25
INITIAL_STEPS = 2  # For a schedule's first window, when the bytes per step are unknown.
_LATE_RANK_SECONDS = 1.0


@dataclass
class WindowResult:
    """The outcome of one window, with the run directories that it produced."""

    outcome: WindowOutcome = WindowOutcome.SUCCESS
    cause: str = ""
    runs: Collection[Path] = ()
    steps: int = 0


class WindowController:
    """Opens a target's windows. `has_kernels` returns whether a finished run contains a kernel."""

    def __init__(self, target: Target, clock: InterruptibleClock, has_kernels: Callable[[Path], bool]) -> None:
        trigger_class = ControlFileTrigger if target.control_dir else DynologTrigger if target.dynolog else VllmTrigger
        self.trigger: ProfilerTrigger = trigger_class(target, clock)
        self.target, self.clock = target, clock
        self.job_has_ended = False  # The job's monitor sets this before it stops the clock.
        self._has_kernels = has_kernels

    def open_window(self) -> WindowResult:
        """Open one window and return its result. Errors become outcomes, which are recorded if the status file can be
        locked.
        """
        window = WindowResult()
        try:
            with status_store.lock_status_file(self.target.output) as status_file:
                triggers_backoff = self._attempt_window(window, status_file)
                self._record_window(window, status_file.status, triggers_backoff)
        except (WindowError, OSError) as error:
            if not window.runs:
                window_error = to_window_error(error)
                window.outcome, window.cause = window_error.outcome, window_error.cause
        return window

    def get_step_count(self, status: WindowStatusRecord) -> int:
        """Return the step count of the next window, reduced to fit `target.max_size` once the bytes per step are
        known.
        """
        target = self.target
        if not status.step_bytes:
            return target.steps or (INITIAL_STEPS if target.every else DEFAULT_MAX_STEPS)
        return int(max(1, min(target.steps or DEFAULT_MAX_STEPS, target.max_size / status.step_bytes)))

    def check_preconditions(self, status: WindowStatusRecord) -> None:
        """Raise `WindowError` if there is not enough free disk space for a window, or if one is already open."""
        target = self.target
        expected_bytes = int(status.step_bytes * self.get_step_count(status)) or target.max_size
        existing = next(path for path in (target.output, *target.output.parents) if path.exists())
        usage = shutil.disk_usage(existing)
        min_free_bytes = target.get_min_free_bytes(usage.total)
        if usage.free < min_free_bytes + expected_bytes:
            raise WindowError(
                WindowOutcome.NO_SPACE,
                f"{target.output} has {decimal(usage.free)} free; a window may take {decimal(expected_bytes)}"
                f" and must leave {decimal(min_free_bytes)}. Prune, or lower --min-free",
            )
        # A killed job's run never ends, so only a recently written run counts as open.
        since = max(status.ended_at, self.clock.get_time() - target.timeout)
        recent_runs = sorted(runs.list_runs(target.output), key=safe_files.get_mtime)[-64:]
        for run in recent_runs:
            if not runs.has_ended(run) and runs.measure_run(run)[1] > since:
                raise WindowError(WindowOutcome.BUSY, f"a window is open already: {run}")

    def _attempt_window(self, window: WindowResult, status_file: LockedStatusFile) -> bool:
        """Run the window and store its outcome in `window`. Return whether it failed in a way that triggers backoff."""
        self.trigger.stall_seconds = 0.0
        try:
            self.trigger.close_abandoned_session(status_file)
            self.check_preconditions(status_file.status)
            if blocking_warning := next(
                (warning for warning in self.trigger.check_preflight() if warning.is_blocking), None
            ):
                raise WindowError(WindowOutcome.REFUSED, str(blocking_warning))
            window.steps = self.get_step_count(status_file.status)
            (self._start_monitor if self.target.monitor else self._capture_trace)(window, status_file)
        except (WindowError, OSError) as error:
            window_error = to_window_error(error)
            window.outcome, window.cause = window_error.outcome, window_error.cause
            if window_error.outcome in (WindowOutcome.TIMEOUT, WindowOutcome.UNFINISHED):
                hints = [str(warning) for warning in self.trigger.check_preflight()]
                if not self.target.vllm:
                    hints.append(preflight.NO_STEPS_HINT)
                window.cause = ". ".join([window_error.cause, *hints[:1]])
            return window_error.triggers_backoff
        return False

    def _capture_trace(self, window: WindowResult, status_file: LockedStatusFile) -> None:
        """Request the window, wait for its runs and store them in `window.runs`. Raises `WindowError` if none has a
        kernel.
        """
        earlier_runs = runs.list_runs(self.target.output)
        try:
            with self.trigger.request_window(window.steps, status_file):
                self._wait_for_runs(earlier_runs, window.steps)
        finally:
            window.runs = sorted(runs.list_runs(self.target.output) - earlier_runs)
        if not any(map(self._has_kernels, window.runs)):
            cause = f"no kernel ran in the window; see `proftail doctor {min(window.runs)}`"
            raise WindowError(WindowOutcome.EMPTY, cause)

    def _wait_for_runs(self, earlier_runs: set[Path], steps: int) -> None:
        """Wait until all runs other than `earlier_runs` have ended and stopped growing. Raises `WindowError`."""
        clock, target = self.clock, self.target
        deadline, is_waiting = clock.get_monotonic_time() + target.timeout, True
        previous_sizes: dict[Path, int] = {}
        stable_at = 0.0
        while True:
            started_runs = runs.list_runs(target.output) - earlier_runs
            unfinished = sorted(run for run in started_runs if not runs.has_ended(run))
            is_last_poll = not is_waiting or clock.get_monotonic_time() >= deadline
            if started_runs and not unfinished:
                if (sizes := {run: runs.measure_run(run)[0] for run in started_runs}) != previous_sizes:
                    # Ranks may start one step apart, so one may start after another has ended.
                    step_seconds = max(runs.read_overhead(run).open_seconds for run in started_runs) / steps
                    previous_sizes, stable_at = (
                        sizes,
                        clock.get_monotonic_time() + _LATE_RANK_SECONDS + 2 * step_seconds,
                    )
                if is_last_poll or clock.get_monotonic_time() >= stable_at:
                    return
            if is_last_poll:
                raise self._build_wait_error(started_runs, unfinished, is_waiting)
            if not started_runs:
                self.trigger.repeat_request()
            is_waiting = clock.sleep_for(POLL_SECONDS)

    def _build_wait_error(self, started_runs: set[Path], unfinished: list[Path], timed_out: bool) -> WindowError:
        """Return the error for a wait that timed out or was interrupted."""
        time_limit = f"within {self.target.timeout:g} s" if timed_out else "before the job did"
        if started_runs and (timed_out or self.job_has_ended):
            cause = f"{len(unfinished)} of {len(started_runs)} runs did not end {time_limit}"
            is_full = shutil.disk_usage(self.target.output).free < 1 << 20
            explanation = "the disk is full" if is_full else "the job died, hangs or is idle"
            return WindowError(WindowOutcome.UNFINISHED, f"{cause}: {explanation}", triggers_backoff=True)
        if not timed_out:
            return WindowError(WindowOutcome.INTERRUPTED, "stopped waiting; an open window closes by itself")
        cause = f"no run began in {self.target.output} {time_limit}"
        explanation = "the job has gone, takes no steps, or cannot write there"
        return WindowError(WindowOutcome.TIMEOUT, f"{cause}: {explanation}", triggers_backoff=True)

    def _start_monitor(self, window: WindowResult, status_file: LockedStatusFile) -> None:
        """Start npu-monitor and wait for a new kernel line in its files, since it writes no runs that end."""
        output, deadline = self.target.output, self.clock.get_monotonic_time() + self.target.timeout

        def get_file_sizes() -> dict[Path, int]:
            logs = (name for name in safe_files.list_directory(output) if name.startswith("msmonitor_"))
            return {output / name: safe_files.get_size(output / name) for name in logs}

        initial_sizes = get_file_sizes()
        with self.trigger.request_window(0, status_file):
            while self.clock.get_monotonic_time() < deadline:
                for path, size in get_file_sizes().items():
                    start = max(initial_sizes.get(path, 0), size - (1 << 20))
                    if size > start and b'"Kernel"' in safe_files.read_bytes(path, offset=start):
                        window.runs = [output]
                        return
                if not self.clock.sleep_for(POLL_SECONDS):
                    raise WindowError(WindowOutcome.INTERRUPTED, "stopped waiting; npu-monitor stays on")
            cause = f"npu-monitor wrote no kernel to {output} within {self.target.timeout:g} s"
            raise WindowError(WindowOutcome.TIMEOUT, cause)

    def _record_window(self, window: WindowResult, status: WindowStatusRecord, triggers_backoff: bool) -> None:
        """Add the outcome, overhead and size of `window` to `status`."""
        status.outcomes[window.outcome] = status.outcomes.get(window.outcome, 0) + 1
        status.outcome, status.cause, status.ended_at = window.outcome, window.cause, self.clock.get_time()
        status.consecutive_failures += triggers_backoff
        if window.outcome is WindowOutcome.SUCCESS:
            status.succeeded_at, status.consecutive_failures = status.ended_at, 0
        if not window.runs or self.target.monitor:
            return
        # Ranks stall simultaneously, so the job's overhead is that of the slowest.
        open_seconds, stall_seconds = map(max, zip(*map(runs.read_overhead, window.runs), strict=True))
        size = sum(runs.measure_run(run)[0] for run in window.runs)
        status.open_seconds += open_seconds
        status.stall_seconds += max(stall_seconds, self.trigger.stall_seconds)
        status.written_bytes += size
        if window.outcome is WindowOutcome.SUCCESS:
            status.step_bytes = size / window.steps
            if status.step_bytes > self.target.max_size and not self.target.vllm:
                status.cause = f"one step takes {decimal(size // window.steps)}, above --max-size"
                window.cause = status.cause


def to_window_error(error: WindowError | OSError) -> WindowError:
    """Return `error` as a `WindowError`. A full disk or quota gives the outcome `NO_SPACE`."""
    if isinstance(error, WindowError):
        return error
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cause = f"{error.filename}: " * bool(error.filename) + str(error.strerror).lower()
    return WindowError(WindowOutcome.NO_SPACE if is_full else WindowOutcome.REFUSED, cause)
