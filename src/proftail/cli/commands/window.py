"""Open a profiling window in a running job, wait until every rank has finished it, and print the run directories. Exits
1 if no run was written. With a COMMAND, run that job and profile it.
"""

import argparse
import os
import signal
from contextlib import suppress
from pathlib import Path

from proftail.api.kernel_check import has_kernels
from proftail.cli import target_arguments
from proftail.common.errors import UserError
from proftail.common.escaping import escape_unprintable
from proftail.control.windows import runner, vllm
from proftail.control.windows.controller import WindowController, WindowResult
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import InterruptibleClock
from proftail.daemon import logs
from proftail.daemon.window_status import WindowOutcome
from proftail.exporters.reports.tables import format_quantity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="only check the flags or the schedule")
    target_arguments.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Open one window, run the schedules, or start `args.job` with windows. Return the exit status: 0 for success, 1
    for a failed window, 130 if interrupted, and 126 or 127 if the job cannot be started.
    """
    if args.job and args.schedule:
        raise UserError("COMMAND cannot be combined with --schedule; describe its target with flags")
    if args.job and args.output and not (args.control_dir or args.dynolog or args.vllm):
        args.control_dir = runner.get_default_control_dir(Path(args.output))
    loaded_targets = target_arguments.load_targets(args)
    for target in loaded_targets:
        if target.vllm:
            _print_warning(vllm.format_warning(target))
    if args.check:
        print(f"{format_quantity(len(loaded_targets), 'target')}, no error.")
        return 0
    clock = InterruptibleClock()
    controllers = [WindowController(target, clock, has_kernels) for target in loaded_targets]
    if args.job:
        try:
            runner.run_job(controllers[0], args.job, _print_warning)
        except OSError as error:
            _print_warning(f"{args.job[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
    logs.configure_logging()
    # A signal only interrupts the wait, so that an open vLLM session is still stopped.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            clock.stop_on_signal(signal_number)
    if loaded_targets[0].every:
        runner.run_schedules(controllers, runner.log_window if args.schedule else _log_and_print_window)
        return 0
    window = controllers[0].open_window()
    print(_format_run_paths(window), end="", flush=True)
    if window.cause:
        _print_warning(f"{window.outcome.value}: {window.cause}")
    return {WindowOutcome.SUCCESS: 0, WindowOutcome.INTERRUPTED: 130}.get(window.outcome, 1)


def _print_warning(text: str) -> None:
    with suppress(OSError):  # A full disk under the job's log must not prevent the job from starting.
        os.write(2, f"proftail: {escape_unprintable(text)}\n".encode(errors="backslashreplace"))


def _log_and_print_window(target: Target, window: WindowResult) -> None:
    runner.log_window(target, window)
    try:
        os.write(1, _format_run_paths(window).encode(errors="backslashreplace"))  # Unbuffered: no retry at exit.
    except OSError as error:
        logs.log.warning("cannot write the run paths to standard output", cause=error.strerror)


def _format_run_paths(window: WindowResult) -> str:
    """Return the run paths of a successful `window`, one per line, or else an empty string."""
    return "".join(
        f"{escape_unprintable(str(run))}\n" for run in window.runs if window.outcome is WindowOutcome.SUCCESS
    )
