"""File operations that follow no symbolic link, and atomic replacement of files."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DIRECTORY_FLAGS = os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def pin_path(path: str | Path, flags: int) -> Iterator[str]:
    """Yield a path in /proc that refers to the inode at `path`, even if `path` is replaced. The file is not opened."""
    descriptor = os.open(path, os.O_PATH | flags)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def open_regular(path: str, follow_links: bool) -> int:
    """Return a descriptor for reading `path`. Raises `OSError` for anything but a regular file.

    Unless `follow_links` is true, `path` must be canonical, and no component of it may be a symbolic link.
    """
    if follow_links:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return descriptor
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", path)
    # The kernel reports the real path of a pinned file. A check before opening would race with the replacement of a
    # parent directory by a link.
    with pin_path(path, os.O_NOFOLLOW) as alias:
        if not stat.S_ISREG(os.stat(alias).st_mode):
            raise OSError(errno.EINVAL, "not a regular file", path)
        if os.readlink(alias) != path:
            raise FileNotFoundError(errno.ENOENT, "moved, or reached through a link", path)
        return os.open(alias, os.O_RDONLY | os.O_NONBLOCK)


@contextmanager
def open_directory(path: str | Path, create: bool = False, access: int = os.O_RDONLY) -> Iterator[int]:
    """Yield a descriptor of the directory at the canonical `path`, following no symbolic link. Raises `OSError`.

    With `create`, missing directories are created. `access` is `os.O_RDONLY`, or `os.O_PATH`, which needs no read
    permission.
    """
    descriptor = os.open("/", os.O_PATH | _DIRECTORY_FLAGS)
    try:
        for name in Path(path).parts[1:]:
            parent, descriptor = descriptor, _open_subdirectory(descriptor, name, create)
            os.close(parent)
        parent, descriptor = descriptor, os.open(".", access | _DIRECTORY_FLAGS, dir_fd=descriptor)
        os.close(parent)
    except OSError as error:
        os.close(descriptor)
        cause = "not a directory, or reached through a link" if error.errno == errno.ENOTDIR else error.strerror
        raise OSError(error.errno, cause, str(path)) from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open_subdirectory(parent: int, name: str, create: bool) -> int:
    """Return a descriptor of directory `name` in `parent`. With `create`, create a missing one with the parent's
    mode.
    """
    try:
        return os.open(name, os.O_PATH | _DIRECTORY_FLAGS, dir_fd=parent)
    except FileNotFoundError:
        if not create:
            raise
    with suppress(FileExistsError):  # Another host has just created it.
        os.mkdir(name, dir_fd=parent)
    descriptor = os.open(name, os.O_RDONLY | _DIRECTORY_FLAGS, dir_fd=parent)
    # A job may run as another user. With the parent's mode, whoever could create the directory can write in it.
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(os.fstat(parent).st_mode))
    return descriptor


@contextmanager
def replace_on_success(path: Path, temporary_path: Path) -> Iterator[None]:
    """Rename `temporary_path` to `path` after the block, which must write it. On an exception, delete it instead."""
    try:
        yield
        os.replace(temporary_path, path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def write_and_sync(path: Path, *chunks: bytes) -> None:
    """Write `chunks` to `path`, which is created with mode 0640, and return once they are on the disk."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
