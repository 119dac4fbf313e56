"""Reads and writes this host's window status file for a target. The file is also the target's lock."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from proftail.common.files import open_directory
from proftail.control.windows import safe_files
from proftail.daemon.window_status import STATUS_DIRECTORY_NAME, STATUS_FILE_BYTES, WindowStatusRecord, decode_status

_MAX_CAUSE_CHARACTERS = 500  # Fits the fixed file size even when JSON-escaped.


@dataclass(frozen=True)
class LockedStatusFile:
    """The locked status file of a target, and its decoded content."""

    status: WindowStatusRecord
    descriptor: int

    def write_status(self) -> None:
        """Write `status` in place. Raises `OSError`."""
        self.status.cause = self.status.cause[:_MAX_CAUSE_CHARACTERS].encode(errors="replace").decode()
        os.pwrite(self.descriptor, msgspec.json.encode(self.status).ljust(STATUS_FILE_BYTES), 0)


def read_status(output: Path) -> WindowStatusRecord:
    """Return the status in `output` without locking it, or an empty one if it is missing or invalid."""
    return decode_status(safe_files.read_bytes(_get_status_path(output), STATUS_FILE_BYTES)) or WindowStatusRecord()


def list_other_hosts(output: Path) -> list[str]:
    """Return the other hosts that have a status file in `output`, on shared storage."""
    names = set(safe_files.list_directory(output / STATUS_DIRECTORY_NAME)) - {_get_status_path(output).name}
    return [name.removesuffix(".json") for name in names if name.endswith(".json")]


@contextmanager
def lock_status_file(output: Path) -> Iterator[LockedStatusFile]:
    """Lock the status file in `output` on entry and write it on exit. Raises `OSError`, or `WindowError` if it is
    already locked.

    The file has a fixed size and is rewritten in place, so that a full disk can still be recorded.
    """
    path = _get_status_path(output)
    with open_directory(path.parent, create=True) as directory:
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(path.name, flags, 0o644, dir_fd=directory)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise OSError(errno.EINVAL, "not a regular file with one link", str(path))
        safe_files.lock_file(descriptor)
        status_file = LockedStatusFile(
            decode_status(os.pread(descriptor, STATUS_FILE_BYTES, 0)) or WindowStatusRecord(), descriptor
        )
        if status.st_size < STATUS_FILE_BYTES:
            status_file.write_status()
        yield status_file
        status_file.write_status()
    finally:
        os.close(descriptor)


def _get_status_path(output: Path) -> Path:
    return output / STATUS_DIRECTORY_NAME / f"{socket.gethostname()}.json"
