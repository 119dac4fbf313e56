"""The interface that every profiler trigger implements."""

import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from proftail.control.windows.target import Target
from proftail.daemon.window_status import WindowOutcome
lazy from proftail.control.windows.status_store import LockedStatusFile


class WindowError(Exception):
    """A window that produced no usable run. `triggers_backoff` is true if the attempt may have stalled or harmed the
    job.
    """

    def __init__(self, outcome: WindowOutcome, cause: str, triggers_backoff: bool = False) -> None:
        super().__init__(cause)
        self.outcome, self.cause, self.triggers_backoff = outcome, cause, triggers_backoff


class PreflightWarning(NamedTuple):
    """A condition that may make a window fail, and how to fix it."""

    text: str
    fix: str
    is_blocking: bool = False  # True if a window would do harm, not merely fail.

    def __str__(self) -> str:
        return f"{self.text} {self.fix}"


class InterruptibleClock:
    """A time source whose sleeps can be interrupted by setting `stopped`."""

    def __init__(self) -> None:
        self.stopped = threading.Event()

    def get_time(self) -> float:
        return time.time()

    def get_monotonic_time(self) -> float:
        return time.monotonic()

    def stop_on_signal(self, signal_number: int) -> None:
        """Set `stopped` on `signal_number`. A thread does so, because a handler may interrupt `sleep_for` while that
        holds the event's lock.
        """
        signal.signal(signal_number, lambda *_: threading.Thread(target=self.stopped.set).start())

    def sleep_for(self, seconds: float) -> bool:
        """Sleep for `seconds` and return True, or return False as soon as `stopped` is set."""
        return not self.stopped.wait(seconds)


class ProfilerTrigger(ABC):
    """A mechanism that makes a running job profile itself."""

    def __init__(self, target: Target, clock: InterruptibleClock) -> None:
        self.target, self.clock = target, clock
        self.stall_seconds = 0.0  # How long the last window blocked the job, if measurable.

    @abstractmethod
    def request_window(self, steps: int, status_file: LockedStatusFile) -> AbstractContextManager[None]:
        """Request one window of `steps` steps. The caller waits for its runs inside the context. Raises
        `WindowError`.
        """

    @abstractmethod
    def probe_job(self) -> str:
        """Return a description of the job's state, without opening a window. Raises `WindowError`."""

    def close_abandoned_session(self, status_file: LockedStatusFile) -> None:  # noqa: B027
        """Stop the session that `status_file` records as possibly open, if there is one. Raises `WindowError`."""

    def repeat_request(self) -> None:  # noqa: B027
        """Repeat the request if the job may have missed it. Called on each poll until a run has started."""

    def get_job_environment(self) -> dict[str, str | None]:
        """Return the variables that the job must be started with. None means that the variable must be unset."""
        return {}

    def check_preflight(self) -> Iterator[PreflightWarning]:
        """Yield the detectable conditions that may make a window fail."""
        return iter(())

    def get_attach_time(self) -> float:
        """Return the Unix time at which a job last attached, or 0 if none has or this trigger cannot tell."""
        return 0.0
