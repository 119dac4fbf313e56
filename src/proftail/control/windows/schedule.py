"""Repeats a target's windows, with exponential backoff after failures."""

import hashlib
import socket
from collections.abc import Callable
from contextlib import suppress

from proftail.control.windows import runs, status_store
from proftail.control.windows.controller import WindowController, WindowResult, to_window_error
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import WindowError
from proftail.daemon.logs import log
from proftail.daemon.window_status import WindowOutcome, WindowStatusRecord

MAX_CONSECUTIVE_FAILURES = 4
DEFAULT_LEASE_SECONDS = 86400.0  # How long the daemon still expects windows from a killed scheduler.
_MAX_SLEEP_SECONDS = 60.0  # Bounded, because the wall clock may be adjusted during a sleep.


def get_next_window_time(target: Target, now: float) -> float:
    """Return the Unix time of the first window after `now`.

    It is a multiple of the period, so that the hosts of one job stall together. Replicas must not, and get an offset
    that is hashed from the host name and output directory.
    """
    period, offset = target.every or 1.0, 0.0
    if target.spread or target.vllm:
        name = f"{socket.gethostname()} {target.output}".encode(errors="replace")
        offset = int.from_bytes(hashlib.sha256(name).digest()[:4], "big") / 2**32 * period
    return ((now - offset) // period + 1) * period + offset


def run_schedule(
    controller: WindowController,
    on_window: Callable[[WindowResult], object],
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
) -> None:
    """Open windows until the clock is stopped, and pass each to `on_window`. The status file marks the schedule as
    active for `lease_seconds` past each window's timeout.
    """
    target, clock = controller.target, controller.clock
    is_suspended = False
    if status_store.read_status(
        target.output
    ).session_started_at:  # A failure is reported by the first window, which retries.
        with suppress(WindowError, OSError), status_store.lock_status_file(target.output) as status_file:
            controller.trigger.close_abandoned_session(status_file)
    try:
        while True:
            due_at = get_next_window_time(target, clock.get_time())
            _renew_lease(controller, due_at + target.timeout + lease_seconds)
            while 0 < (wait_seconds := due_at - clock.get_time()) <= (target.every or 0):
                if not clock.sleep_for(min(wait_seconds, _MAX_SLEEP_SECONDS)):
                    return
            status = status_store.read_status(target.output)
            if status.consecutive_failures and _should_reset_backoff(controller, status):
                status.consecutive_failures = 0
                _renew_lease(controller, due_at + target.timeout + lease_seconds, reset_backoff=True)
            if status.consecutive_failures >= MAX_CONSECUTIVE_FAILURES and not is_suspended:
                event = "the schedule is suspended after repeated failures; open a window manually to resume"
                log.error(event, output=target.output, cause=status.cause)
            is_suspended = status.consecutive_failures >= MAX_CONSECUTIVE_FAILURES
            backoff_seconds = (target.every or 0) * (
                2 ** min(status.consecutive_failures, MAX_CONSECUTIVE_FAILURES) - 1
            )
            if not is_suspended and not 0 <= clock.get_time() - status.ended_at < backoff_seconds:
                on_window(controller.open_window())
            if clock.stopped.is_set():
                return
    finally:
        if clock.stopped.is_set():
            _renew_lease(controller, 0.0)


def _should_reset_backoff(controller: WindowController, status: WindowStatusRecord) -> bool:
    """Return whether a run has completed since the last failure, or a new job has replaced one that timed out.

    Restarting a job that died during a window does not reset the backoff, since the window may have killed it.
    """
    if status.outcome is WindowOutcome.TIMEOUT and controller.trigger.get_attach_time() > status.ended_at:
        return True
    last_run = runs.find_newest_run(controller.target.output)
    return bool(last_run and runs.has_ended(last_run) and runs.measure_run(last_run)[1] > status.ended_at)


def _renew_lease(controller: WindowController, expires_at: float, reset_backoff: bool = False) -> None:
    """Record in the status file that the schedule is active until `expires_at` (Unix seconds)."""
    target, now = controller.target, controller.clock.get_time()
    try:
        with status_store.lock_status_file(target.output) as status_file:
            status = status_file.status
            if now >= status.scheduled_until:
                status.scheduled_at = now
            status.every, status.scheduled_until = target.every or 0.0, expires_at
            status.consecutive_failures *= not reset_backoff
    except (WindowError, OSError) as error:
        if (window_error := to_window_error(error)).outcome is not WindowOutcome.BUSY:
            log.warning("cannot record the schedule in the status file", cause=window_error.cause)
