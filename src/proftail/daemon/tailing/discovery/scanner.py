"""Scans a root for the files that belong to runs, and reports the changes since the previous scan.

The polling frequency depends on a directory's state. *Active* directories, of runs that are being written, are checked
in every scan. Other open directories are polled in round-robin order within a CPU budget. The directory of a finished
run is *marked complete*: only its newest ctime is kept, and is polled within a smaller budget.
"""

import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from proftail.daemon.tailing.discovery.directory_lister import DirectoryLister, DirectoryState, DiscoveredFile, RunKey
from proftail.daemon.tailing.discovery.done_files import MissingFileEvidence
from proftail.daemon.tailing.discovery.poll_scheduler import PollScheduler
from proftail.daemon.tailing.files import FileDiagnostic

MAX_DEPTH = 64
OPEN_CPU_SHARE = 0.0012
COMPLETE_CPU_SHARE = 0.0004


@dataclass
class ScanResult:
    """The changes that one scan detected."""

    time: float  # By `MonotonicClock`, like all times here except file timestamps.
    clock_skew: float = 0.0  # The seconds by which the system clock is ahead of `time`.
    is_first_scan: bool = False
    changed_files: list[DiscoveredFile] = field(default_factory=list)
    removed_files: list[DiscoveredFile] = field(default_factory=list)
    runs_with_entry_changes: set[RunKey] = field(default_factory=set)  # Runs in which any entry was created or removed.
    complete_directories: dict[str, int] = field(default_factory=dict)
    reopened_directories: list[str] = field(default_factory=list)  # Their remaining files are in `changed_files`.
    diagnostics: list[FileDiagnostic] = field(default_factory=list)
    unreadable_directories: frozenset[str] = frozenset()  # Directories whose content is unknown.
    missing_files: dict[str, MissingFileEvidence] = field(
        default_factory=dict
    )  # By directory; only those with evidence.
    file_system_id: int | None = None  # The id of the root's file system.
    root_error: str = ""  # Why the root cannot be read.
    has_active_directories: bool = False
    available_since: float = 0.0  # When the directory now at the root's path was first scanned.
    polled_since: float = 0.0  # Every open directory has been polled since this time.


class DirectoryScanner:
    """Tracks the files under one root, which is a directory or a file. It is not thread-safe."""

    def __init__(
        self,
        root: str,
        lister: DirectoryLister,
        poll_seconds: float = 1.0,
        complete_directories: Mapping[str, int] | None = None,
    ) -> None:
        self.root = root
        self._lister = lister
        self._directories: dict[str, DirectoryState] = {}
        self._active_until: dict[str, float] = {}  # The time until which each is active.
        self._complete_directories = dict(complete_directories or {})
        self._unreadable_directories: set[str] = set()
        self._missing_files: dict[str, MissingFileEvidence] = {}
        self._open_scheduler = PollScheduler(OPEN_CPU_SHARE, poll_seconds)
        self._complete_scheduler = PollScheduler(COMPLETE_CPU_SHARE, poll_seconds, reversed(self._complete_directories))
        self._root_identity: tuple[int, int] | None = None
        self._visited_paths: set[str] = set()
        self._result = ScanResult(0.0)
        self._has_scanned = False
        self._available_since = 0.0
        self.on_open: Callable[[str], object] = len  # Called before a directory is first listed.
        self.on_close: Callable[[str], object] = len  # Called when it is removed or marked complete.
        self.active_at = 0.0  # Monotonic time. Distinguishes a long scan from a hung one.

    def scan_root(
        self, now: float, hints: Iterable[str] = (), mark_complete: Iterable[str] = (), clock_skew: float = 0.0
    ) -> ScanResult:
        """Scan the root and return the changes.

        `hints` are paths that may have changed. Each of `mark_complete` is marked complete if it is unchanged.
        """
        result = self._result = ScanResult(now, clock_skew, is_first_scan=not self._has_scanned)
        self._visited_paths = set()
        if self._check_root():
            self._visit_hints(hints)
            for path in list(self._active_until):
                # A visit may remove or activate other directories, so each is looked up again.
                if is_expired := self._active_until.get(path, math.inf) <= now:
                    del self._active_until[path]  # This last visit confirms that its runs are unchanged.
                self._visit_directory(path, is_full_scan=is_expired)
            for path in self._open_scheduler.iter_due_paths(now, self._directories):
                self._visit_directory(path, is_full_scan=True)
            for path in self._complete_scheduler.iter_due_paths(now, self._complete_directories):
                self._reopen_if_changed(path)
            self._activate_changed_runs()
            for path in mark_complete:
                self._mark_complete(path)
            if result.is_first_scan:
                self._remove_missing_complete_directories()
        self._has_scanned = True
        result.unreadable_directories, result.has_active_directories = (
            frozenset(self._unreadable_directories),
            bool(self._active_until),
        )
        result.missing_files = dict(self._missing_files)
        result.available_since, result.polled_since = self._available_since, self._open_scheduler.oldest_poll_time
        self._result = ScanResult(now)
        return result

    def _check_root(self) -> bool:
        """Visit the root, and return whether it exists. A replaced root is scanned from scratch."""
        result = self._result
        try:
            status = self._lister.stat_path(self.root)
            if not self._lister.follow_links and os.path.realpath(self.root) != self.root:
                raise OSError(0, "its path has become a symbolic link; restart to follow that")
            if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
                raise OSError(0, "not a directory or a regular file")
        except OSError as error:
            result.root_error = FileDiagnostic.from_os_error(self.root, error).message
            self._root_identity = None
            self._remove_directory(self.root)
            self._remove_missing_complete_directories()
            return False
        result.file_system_id = status.st_dev
        is_single_file = stat.S_ISREG(status.st_mode)
        identity = (status.st_dev, -1 if is_single_file else status.st_ino)
        if identity != self._root_identity:
            self._remove_directory(self.root)
            self._root_identity, self._available_since = identity, result.time
            self._add_directory(self.root, 0, is_single_file)
        self._visit_directory(self.root, is_full_scan=False)
        if self.root in self._unreadable_directories:
            result.root_error = self._directories[self.root].error_message
        return True

    def _visit_hints(self, hints: Iterable[str]) -> None:
        """Visit the nearest tracked ancestor directory of each path in `hints`."""
        names_by_directory: dict[str, set[str]] = {}
        for hint in hints:
            path, name = hint, ""
            while path not in self._directories and path not in self._complete_directories and len(path) > 1:
                path, name = os.path.split(path)
            names_by_directory.setdefault(path, set()).update([name] if name else [])
            if path == hint:  # The directory itself may have been removed or replaced.
                names_by_directory.setdefault(os.path.dirname(path), set())
        for path, names in names_by_directory.items():
            if path in self._complete_directories:
                self._reopen_if_changed(path)
            else:
                self._visit_directory(path, is_full_scan=False, names=names)

    def _add_directory(self, path: str, depth: int, is_single_file: bool = False) -> None:
        """Start tracking `path` and scan it, unless it is known or complete. Report a diagnostic beyond `MAX_DEPTH`."""
        if path in self._complete_directories or path in self._directories:
            return
        if depth > MAX_DEPTH:
            message = f"not searched: more than {MAX_DEPTH} directories deep"
            self._result.diagnostics.append(FileDiagnostic(path, "too_deep", message))
            return
        directory = DirectoryState(*os.path.split(path), depth) if is_single_file else DirectoryState(path, None, depth)
        self._directories[path] = directory
        self._open_scheduler.add_path(path)
        self._visited_paths.discard(path)
        self.on_open(path)
        self._visit_directory(path, is_full_scan=True)

    def _visit_directory(self, path: str, is_full_scan: bool, names: Iterable[str] = ()) -> None:
        """Refresh the tracked directory `path`, then add and remove its subdirectories to match. Stop tracking it if it
        has vanished, and report an unreadable one once.
        """
        directory, result = self._directories.get(path), self._result
        if directory is None or (path in self._visited_paths and not is_full_scan and not names):
            return
        self._visited_paths.add(path)
        self.active_at = time.monotonic()
        previous_subdirectories, change_stamp = (
            directory.subdirectories,
            directory.change_stamp,
        )  # A listing creates a new set.
        try:
            self._lister.refresh_directory(directory, is_full_scan, names, result)
        except FileNotFoundError, NotADirectoryError:
            self._remove_directory(path)
            if parent := self._directories.get(os.path.dirname(path)):
                parent.remove_subdirectory(os.path.basename(path))
            if path == self.root:
                self._root_identity = None
            return
        except OSError as error:
            diagnostic = FileDiagnostic.from_os_error(path, error)
            if path not in self._unreadable_directories:
                result.diagnostics.append(diagnostic)
            self._unreadable_directories.add(path)
            directory.error_message = diagnostic.message
            return
        self._unreadable_directories.discard(path)
        self._missing_files.pop(path, None)
        if directory.missing_files:
            self._missing_files[path] = directory.missing_files
        self._activate_directory(path, directory.changed_at)
        if directory.change_stamp != change_stamp and not result.is_first_scan:
            self._record_entry_change(directory)
        if previous_subdirectories is not directory.subdirectories:
            for name in previous_subdirectories - directory.subdirectories:
                self._remove_directory(os.path.join(path, name))
            for name in sorted(directory.subdirectories - previous_subdirectories):
                self._add_directory(os.path.join(path, name), directory.depth + 1)

    def _record_entry_change(self, directory: DirectoryState) -> None:
        """Mark the runs in `directory` and its parent as changed.

        A copy is still in progress while it creates files that are never read, such as `.done` files.
        """
        for candidate in filter(None, (directory, self._directories.get(os.path.dirname(directory.path)))):
            discovered_file = next(iter(candidate.matched_files.values()), None)
            if discovered_file and discovered_file.run_key.parser_class.NUMBERED_PARTS:
                self._result.runs_with_entry_changes.add(discovered_file.run_key)

    def _activate_directory(self, path: str, changed_at: float) -> None:
        """Keep `path` active until `settle_seconds` after `changed_at`, unless that has passed or it is active for
        longer.
        """
        active_until = changed_at + self._lister.settle_seconds
        if active_until > max(self._result.time, self._active_until.get(path, 0.0)):
            self._active_until[path] = active_until

    def _activate_changed_runs(self) -> None:
        """Activate all directories of each changed run, because a run is unchanged only if all of them are."""
        changed_at_by_run: dict[str, float] = {}
        for discovered_file in self._result.changed_files:
            changed_at_by_run[discovered_file.run_key.path] = max(
                discovered_file.changed_at, changed_at_by_run.get(discovered_file.run_key.path, 0.0)
            )
        for run_key in self._result.runs_with_entry_changes:
            changed_at_by_run[run_key.path] = self._result.time
        for run, changed_at in changed_at_by_run.items():
            for path in self._iter_subtree(run):
                self._activate_directory(path, changed_at)

    def _iter_subtree(self, path: str) -> Iterator[str]:
        if directory := self._directories.get(path):
            yield path
            for name in directory.subdirectories:
                yield from self._iter_subtree(os.path.join(path, name))

    def _remove_directory(self, path: str, report_removal: bool = True) -> None:
        """Stop tracking `path` and its subdirectories. With `report_removal`, report their matched files as removed."""
        if self._complete_directories.pop(path, None) is not None:
            self._result.reopened_directories.append(path)
        if directory := self._directories.pop(path, None):
            self.on_close(path)
            self._active_until.pop(path, None)
            self._unreadable_directories.discard(path)
            self._missing_files.pop(path, None)
            if report_removal:
                self._result.removed_files.extend(directory.matched_files.values())
            for name in directory.subdirectories:
                self._remove_directory(os.path.join(path, name), report_removal)

    def _mark_complete(self, path: str) -> None:
        """Replace the state of the subtree at `path` with its newest ctime, if it is readable, unchanged and one
        session.
        """
        if path == self.root or path not in self._directories:
            return
        change_stamp = get_newest_ctime(path)  # Taken first, so the visits below detect every change that it covers.
        for subdirectory in list(self._iter_subtree(path)):
            self._visit_directory(subdirectory, is_full_scan=True)
        name, subtree = os.path.basename(path), list(self._iter_subtree(path))
        changed_files = (*self._result.changed_files, *self._result.removed_files)
        if (
            change_stamp is not None
            and not self._unreadable_directories.intersection(subtree)
            and not any(name in discovered_file.session_names for discovered_file in changed_files)
            and all(
                name in matched_file.session_names
                for subtree_path in subtree
                for matched_file in self._directories[subtree_path].matched_files.values()
            )
        ):
            self._remove_directory(path, report_removal=False)
            self._complete_directories[path] = self._result.complete_directories[path] = change_stamp
            self._complete_scheduler.add_path(path)

    def _reopen_if_changed(self, path: str) -> None:
        """Reopen the complete directory `path` if its newest ctime has changed."""
        parent = self._directories.get(os.path.dirname(path))
        if parent and path in self._complete_directories and get_newest_ctime(path) != self._complete_directories[path]:
            self._remove_directory(path)
            self._add_directory(path, parent.depth + 1)

    def _remove_missing_complete_directories(self) -> None:
        """Stop tracking the complete directories that their parents no longer list."""
        for path in list(self._complete_directories):
            parent, name = os.path.split(path)
            if parent not in self._directories or name not in self._directories[parent].subdirectories:
                self._remove_directory(path)


def get_newest_ctime(path: str, depth: int = 0) -> int | None:
    """Return the newest ctime in the subtree at `path`, in nanoseconds, or None if any of it cannot be read."""
    try:
        status = os.lstat(path)
        newest_ctime = status.st_ctime_ns
        if not stat.S_ISDIR(status.st_mode) or depth > MAX_DEPTH:
            return None
        with os.scandir(path) as listing:
            entries = list(listing)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                newest_ctime = max(newest_ctime, entry.stat(follow_symlinks=False).st_ctime_ns)
            elif (subtree_ctime := get_newest_ctime(entry.path, depth + 1)) is None:
                return None
            else:
                newest_ctime = max(newest_ctime, subtree_ctime)
    except OSError:
        return None
    return newest_ctime
