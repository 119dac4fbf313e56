"""Measures and deletes profiler files. It follows no symbolic link and enters no other file system."""

import errno
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from proftail.common.files import open_directory
from proftail.control.prune.profiler_files import is_profiler_directory, is_profiler_file


class FileTotals(NamedTuple):
    """The total size in bytes and the newest timestamps of a set of files."""

    size: int = 0
    written_at: float = 0.0  # The newest mtime of its files.
    changed_at: float = 0.0  # The newest ctime, which a copy cannot preserve.


class _Entry(NamedTuple):
    path: str
    parent_descriptor: int
    status: os.stat_result
    is_profiler_output: bool

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


def measure_profiler_files(paths: Iterable[str]) -> FileTotals:
    """Return the total size and newest times of the profiler files at and below `paths`. Raises `OSError`."""
    files = [entry.status for entry in _walk_entries(paths) if entry.is_profiler_output and not entry.is_directory]
    return FileTotals(
        sum(file.st_size for file in files),
        max((file.st_mtime for file in files), default=0.0),
        max((file.st_ctime for file in files), default=0.0),
    )


def delete_profiler_output(paths: Iterable[str], watched_directories: Collection[str], dry_run: bool) -> list[str]:
    """Delete the profiler's files at and below `paths`, and its directories that become empty. Raises `OSError`.

    Returns the paths of the other files, and of the other empty directories, which all remain. No directory in
    `watched_directories` is removed. With `dry_run`, nothing is deleted and the result is the same.
    """
    remaining_paths: list[str] = []
    nonempty_directories: set[str] = set()
    for entry in _walk_entries(paths):
        parent, name = os.path.split(entry.path)
        if entry.path in nonempty_directories:
            nonempty_directories.add(parent)
        elif not entry.is_profiler_output or (entry.is_directory and entry.path in watched_directories):
            nonempty_directories.add(parent)
            remaining_paths.append(entry.path)
        elif not dry_run:
            (os.rmdir if entry.is_directory else os.unlink)(name, dir_fd=entry.parent_descriptor)
    return sorted(remaining_paths)


def _walk_entries(paths: Iterable[str]) -> Iterator[_Entry]:
    """Yield every entry at and below `paths`, each directory after its content.

    An item of `paths` that is a regular file was recognised by a parser, and so counts as profiler output.
    """
    for path in paths:
        parent, name = os.path.split(path)
        with open_directory(parent, access=os.O_PATH) as parent_descriptor:
            top = _stat_entry(path, parent_descriptor)
            if stat.S_ISLNK(top.status.st_mode):
                raise OSError(errno.ELOOP, "a symbolic link")
            if not top.is_directory:
                yield top._replace(is_profiler_output=stat.S_ISREG(top.status.st_mode))
                continue
            for directory, subdirectories, files, descriptor in os.fwalk(
                name, False, _raise_error, dir_fd=parent_descriptor
            ):
                if os.fstat(descriptor).st_dev != top.status.st_dev:
                    raise OSError(errno.EXDEV, "another file system is mounted inside it")
                for child in (*files, *subdirectories):
                    yield _stat_entry(os.path.join(parent, directory, child), descriptor)
            yield top


def _stat_entry(path: str, parent_descriptor: int) -> _Entry:
    """Return the entry for `path`, with its link status and whether the profiler wrote it."""
    status = os.stat(os.path.basename(path), dir_fd=parent_descriptor, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        return _Entry(path, parent_descriptor, status, is_profiler_directory(path))
    return _Entry(path, parent_descriptor, status, stat.S_ISREG(status.st_mode) and is_profiler_file(path))


def _raise_error(error: OSError) -> None:
    raise error
