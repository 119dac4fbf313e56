"""Accesses files in directories that a job can write to. It follows no symbolic link and never blocks on a FIFO."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from proftail.common.files import open_directory, open_regular
from proftail.control.windows.trigger import WindowError
from proftail.daemon.window_status import WindowOutcome


def lock_file(descriptor: int) -> None:
    """Lock `descriptor` exclusively until it is closed. Raises `WindowError` if another process holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WindowError(WindowOutcome.BUSY, "another `proftail window` has a window open there") from None
    # For example Lustre without `flock`. An unfinished run still reveals an open window.
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise


def read_bytes(path: Path, size: int = 1 << 20, offset: int = 0) -> bytes:
    """Return up to `size` bytes of `path` from `offset`, or no bytes on `OSError`."""
    with suppress(OSError), open(open_regular(str(path), follow_links=False), "rb") as file:
        file.seek(offset)
        return file.read(size)
    return b""


def list_directory(directory: Path) -> list[str]:
    """Return the sorted entry names of `directory`, or an empty list on `OSError`."""
    with suppress(OSError), open_directory(directory) as descriptor:
        return sorted(os.listdir(descriptor))
    return []


def get_mtime(path: Path) -> float:
    """Return the mtime of `path`, or 0 on `OSError`."""
    with suppress(OSError):
        return path.lstat().st_mtime
    return 0.0


def get_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 on `OSError`."""
    with suppress(OSError):
        return path.lstat().st_size
    return 0
