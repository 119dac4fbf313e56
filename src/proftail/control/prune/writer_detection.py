"""Detects whether the process that wrote some files may still be running. An inconclusive check counts as running."""

import fcntl
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from proftail.common.files import open_regular

_KERNEL_THREAD_FLAG = 0x200000  # PF_KTHREAD, in the flags of /proc/PID/stat.


def detect_writer(pid: int | None, paths: Iterable[str]) -> str:
    """Return the evidence that process `pid`, or another writer of `paths`, may be running, or "" if there is none."""
    if pid is not None and _is_user_process(pid):
        return "a process has its id"
    try:
        for path in paths:
            _probe_read_lease(path)
    except BlockingIOError:
        return "a file is open for writing"
    except OSError as error:
        return f"cannot tell whether a file is open: {str(error.strerror).lower()}"
    return ""


def _is_user_process(pid: int) -> bool:
    """Return whether `pid` is a user process. A container's low PIDs belong to kernel threads on its host."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError, OverflowError:
        return False
    except PermissionError:
        pass
    with suppress(OSError):
        flags = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6]
        return not int(flags) & _KERNEL_THREAD_FLAG
    return True


def _probe_read_lease(path: str) -> None:
    """Acquire and release a read lease on `path`. Raises `BlockingIOError` if a process in any container has it open
    for writing.
    """
    descriptor = open_regular(path, follow_links=False)
    try:
        # A concurrent open would break the lease, and the default SIGIO would terminate this process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    finally:
        os.close(descriptor)
