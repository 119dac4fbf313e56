"""Runs window schedules: in threads of this process, or in a helper process beside a job that is started here."""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from proftail.common.files import open_directory
from proftail.control.windows import launcher, preflight, schedule
from proftail.control.windows.controller import WindowController, WindowResult, to_window_error
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import WindowError
from proftail.daemon.logs import log
from proftail.daemon.window_status import STATUS_DIRECTORY_NAME, WindowOutcome

type WindowCallback = Callable[[Target, WindowResult], object]

_HELPER_LEASE_SECONDS = 60.0  # A helper is often killed with its job, which should not raise an alert.
_POLL_SECONDS = 1.0


def log_window(target: Target, window: WindowResult) -> None:
    """Log the outcome of `window`, as a warning if it has a cause."""
    if window.cause:
        log.warning("window", outcome=window.outcome.value, output=target.output, cause=window.cause)
    else:
        log.info("window", outcome=window.outcome.value, output=target.output)


def run_schedules(
    controllers: Sequence[WindowController],
    on_window: WindowCallback = log_window,
    lease_seconds: float = schedule.DEFAULT_LEASE_SECONDS,
) -> None:
    """Run each controller's schedule in its own thread, until the clocks are stopped.

    If this process is killed, the daemon expects further windows for `lease_seconds` past the next one.
    """
    with futures.ThreadPoolExecutor(len(controllers), "window") as executor:
        schedules = [executor.submit(_run_schedule, controller, on_window, lease_seconds) for controller in controllers]
        # The timeout also lets this thread run the handler of a signal that another thread received.
        while futures.wait(schedules, _POLL_SECONDS).not_done:
            # A restarted job takes seconds to import torch_npu, and must not find its predecessor's segment.
            for shm_dir in {controller.target.shm_dir for controller in controllers if not controller.target.vllm}:
                for path in preflight.remove_stale_segments(shm_dir):
                    log.info("removed the shared memory segment of a killed job", path=path)
    for future in schedules:
        future.result()


def get_default_control_dir(output_directory: Path) -> Path:
    """Return the control directory for a job that `run_job` starts on this host."""
    return output_directory / STATUS_DIRECTORY_NAME / f"{socket.gethostname()}.control"


def run_job(controller: WindowController, command: Sequence[str], warn: Callable[[str], object]) -> NoReturn:
    """Start the helper process, and replace this process with `command`. Raises `OSError` if the exec fails.

    If windows cannot be set up, `warn` gets the cause and the job runs without them.
    """
    target = controller.target
    environment = preflight.read_environment("self")  # Python and proftail have modified `os.environ`.

    def handle_job_exit() -> None:
        controller.job_has_ended = True
        controller.clock.stopped.set()

    try:
        for directory in filter(None, (target.output, target.control_dir)):
            directory.mkdir(parents=True, exist_ok=True)
            with open_directory(directory):  # Refuses a symbolic link.
                pass
        if not target.vllm:
            preflight.remove_stale_segments(target.shm_dir)
            for warning in preflight.check_new_job(target, command, environment):
                if warning.is_blocking:
                    raise WindowError(WindowOutcome.REFUSED, str(warning))
                warn(f"windows may fail. {warning}")
        launcher.start_helper(partial(_run_helper, controller), handle_job_exit)
        job_environment = {**environment, **controller.trigger.get_job_environment()}
        environment = {name: value for name, value in job_environment.items() if value is not None}
    except Exception as error:
        cause = to_window_error(error).cause if isinstance(error, WindowError | OSError) else repr(error)
        warn(f"the job runs without windows: {cause}")
    launcher.exec_job(command, environment)


def _run_schedule(controller: WindowController, on_window: WindowCallback, lease_seconds: float) -> None:
    """Run the schedule of `controller`, logging its first window time and any exception that ends it."""
    target, now = controller.target, controller.clock.get_time()
    delay_seconds = schedule.get_next_window_time(target, now) - now
    log.info("windows are scheduled", output=target.output, first_in=f"{delay_seconds:.0f}s", pid=os.getpid())
    try:
        schedule.run_schedule(controller, partial(on_window, target), lease_seconds)
    except Exception:
        log.exception("this target's windows have ended", output=target.output)
        raise


def _run_helper(controller: WindowController) -> None:
    """Run the target's schedule, or open one window as soon as the job can be reached."""
    clock = controller.clock
    clock.stop_on_signal(signal.SIGTERM)
    if controller.target.every:
        run_schedules([controller], log_window, _HELPER_LEASE_SECONDS)
        return
    # A request in the control file is repeated until the job attaches, but a server must be listening first.
    deadline = clock.get_monotonic_time() + controller.target.timeout
    while not controller.target.control_dir and clock.get_monotonic_time() < deadline and clock.sleep_for(1):
        with suppress(WindowError):
            controller.trigger.probe_job()
            break
    if not clock.stopped.is_set():
        log_window(controller.target, controller.open_window())
