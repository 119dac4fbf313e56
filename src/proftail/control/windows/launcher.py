"""Launches a job together with a helper process.

This process execs the job, so the job keeps the signals, the terminal and the exit status, and no failure of the helper
can affect it.
"""

import errno
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from proftail.daemon import logs

_POLL_SECONDS = 0.1


def exec_job(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with `command`. Raises `OSError` if the exec fails."""
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which exec would inherit.
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        script = shutil.which(command[0], path=environment.get("PATH", os.defpath))
        if error.errno != errno.ENOEXEC or not script:
            raise
    os.execve("/bin/sh", ["/bin/sh", script, *command[1:]], environment)  # As execvp(3) does without a `#!` line.


def start_helper(run_helper: Callable[[], object], on_job_exit: Callable[[], object]) -> None:
    """Call `run_helper` in a detached process, and `on_job_exit` there once the calling process has exited.

    The helper is not a child of the job, which might wait for it, and is not in the job's process group.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    with open(f"/proc/{os.getpid()}/stat", "rb", buffering=0) as stat_file:
        if child := os.fork():
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _close_inherited_descriptors(stat_file.fileno())
                logs.configure_logging()  # After the fork, which its thread would not survive.
                threading.Thread(target=_wait_for_job_exit, args=(stat_file.fileno(), on_job_exit), daemon=True).start()
                try:
                    run_helper()
                finally:
                    logs.flush_logs()
        except Exception:
            with suppress(OSError):
                traceback.print_exc()
        finally:
            os._exit(0)


def _close_inherited_descriptors(retained_descriptor: int) -> None:
    """Close the job's descriptors, except standard error and `retained_descriptor`: a reader may be waiting for EOF on
    one.
    """
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1} - {retained_descriptor}:
        os.dup2(null_descriptor, descriptor)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, retained_descriptor}:
        with suppress(OSError):
            os.close(descriptor)


def _wait_for_job_exit(stat_descriptor: int, on_job_exit: Callable[[], object]) -> None:
    """Call `on_job_exit` once the job has exited or is a zombie. `stat_descriptor`, its open /proc/PID/stat, is
    unaffected by PID reuse.
    """
    with suppress(OSError):
        while os.pread(stat_descriptor, 512, 0).rpartition(b") ")[2][:1] not in (b"Z", b"X", b""):
            time.sleep(_POLL_SECONDS)
    on_job_exit()
