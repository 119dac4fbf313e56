"""Lists one directory, matches its files to parsers, and detects which matched files have changed."""

import errno
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple, Protocol

from proftail.daemon.tailing.discovery.done_files import (
    DONE_SUFFIX,
    MissingFileEvidence,
    detect_missing_files,
    find_unpaired_files,
)
from proftail.daemon.tailing.files import FileDiagnostic, FileMetadata, read_head
from proftail.parsers import registry
from proftail.parsers.base import HEAD_BYTES, FileMatch, Parser
from proftail.parsers.sessions import get_session_names

# Some file systems store whole seconds, so a change within this period may leave the ctime unchanged.
COARSE_CLOCK_SECONDS = 2.0
CLOCK_SKEW_SECONDS = 60.0
MAX_SMALL_DIRECTORY_FILES = 16  # In a larger directory, a partial scan checks only the files that are likely to grow.
# The temporary names that rsync, browsers and SFTP clients give a file during its transfer.
_TEMPORARY_NAME = re.compile(r"\.(.+)\.[A-Za-z0-9]{6}|(.+)\.(?:part|partial|filepart|crdownload|tmp)")
_ARCHIVED_RUN_MESSAGE = (
    "the daemon does not read archives, so this run may be missing from the metrics; "
    "remove use_gzip=True from the job's tensorboard_trace_handler"
)
_TEMPORARY_DIRECTORIES = (".~tmp~", ".rsync-partial")
# Appended to a file name, it forms the key of a second entry, for a run in a sibling directory.
_SIBLING_SUFFIX = "/"


class RunKey(NamedTuple):
    """The parser class and the path of a run."""

    parser_class: type[Parser]
    path: str


class DiscoveredFile(NamedTuple):
    """A file that a parser has matched, with the run, stream and part that it belongs to."""

    run_key: RunKey
    stream: str
    part: int
    session_names: tuple[str, ...]
    file: FileMetadata
    changed_at: float  # The time of its last change, by `MonotonicClock`.
    is_matched_by_content: bool  # Its name alone did not match.
    identity: str = ""
    is_temporary: bool = False  # Such a file is never read; it indicates that the part is being copied.


class ScanChanges(Protocol):
    """The fields of a scan result that `DirectoryLister` reads and updates."""

    time: float
    clock_skew: float
    is_first_scan: bool
    changed_files: list[DiscoveredFile]
    removed_files: list[DiscoveredFile]
    diagnostics: list[FileDiagnostic]


@dataclass
class DirectoryState:
    """The cached listing of one directory."""

    path: str
    single_file_name: str | None  # The name of the root, if the root is a single file.
    depth: int
    subdirectories: set[str] = field(default_factory=set)
    matched_files: dict[str, DiscoveredFile] = field(default_factory=dict)
    # Unmatched files that may match after a change.
    unmatched_files: dict[str, FileMetadata | None] = field(default_factory=dict)
    entry_names: set[str] = field(default_factory=set)  # All entries, while the directory is changing.
    recently_changed_names: set[str] = field(default_factory=set)
    unpaired_names: set[str] = field(default_factory=set)
    missing_files: MissingFileEvidence = MissingFileEvidence.NONE
    newest_parts: dict[tuple[RunKey, str], tuple[int, str]] = field(default_factory=dict)
    change_stamp: tuple[int, int] | None = None
    relist_until: float | None = None
    listed_at: float = 0.0
    changed_at: float = 0.0
    file_changed_at: float = 0.0
    error_message: str = ""

    def remove_subdirectory(self, name: str) -> None:
        """Remove the subdirectory `name`, so that the next listing treats it as new."""
        self.subdirectories.discard(name)
        self.entry_names.discard(name)
        self.relist_until = 0.0


class DirectoryLister:
    """Updates `DirectoryState` objects. `directory_filter` and `run_filter` select directories and runs by path."""

    def __init__(
        self,
        follow_links: bool,
        settle_seconds: float = 0.0,
        directory_filter: Callable[[str], bool] = bool,
        run_filter: Callable[[str], bool] = bool,
        reports_archives: bool = False,
    ) -> None:
        self.follow_links = follow_links
        self.settle_seconds = settle_seconds
        self._directory_filter = directory_filter
        self._run_filter = run_filter
        self._reports_archives = reports_archives
        self._paths_by_inode: dict[tuple[int, int], str] = {}

    def stat_path(self, path: str) -> os.stat_result:
        return os.stat(path, follow_symlinks=self.follow_links)

    def refresh_directory(
        self, directory: DirectoryState, is_full_scan: bool, hinted_names: Iterable[str], changes: ScanChanges
    ) -> None:
        """Add the changes in `directory` to `changes`. Raises `OSError` if it cannot be listed."""
        now = changes.time
        new_names = (
            {directory.single_file_name}
            if directory.single_file_name
            else self._list_new_files(directory, is_full_scan, hinted_names, changes)
        )
        if is_full_scan or len(directory.matched_files) <= MAX_SMALL_DIRECTORY_FILES:
            names = {*directory.matched_files, *(directory.unmatched_files if is_full_scan else ())}
        else:
            names = directory.recently_changed_names.union(name for _, name in directory.newest_parts.values())
        for name in names | new_names:
            if not name.endswith(DONE_SUFFIX):  # Half of a run's files; each is read with its slice.
                self._check_file(directory, name, changes)
        recent_since = now - self.settle_seconds
        directory.recently_changed_names = {
            name
            for name in directory.recently_changed_names
            if (matched_file := directory.matched_files.get(name)) and matched_file.changed_at > recent_since
        }

    def _list_new_files(
        self, directory: DirectoryState, is_full_scan: bool, hinted_names: Iterable[str], changes: ScanChanges
    ) -> set[str]:
        """List `directory` if it may have changed, and return the names of the files that are new or in
        `hinted_names`.
        """
        now, status = changes.time, self.stat_path(directory.path)
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "not a directory")
        if self.follow_links:
            first_path = self._paths_by_inode.setdefault((status.st_dev, status.st_ino), directory.path)
            if first_path != directory.path:
                return set()
        change_stamp = (status.st_ino, status.st_ctime_ns)
        if change_stamp != directory.change_stamp:
            directory.changed_at = now if directory.change_stamp else min(now, status.st_ctime - changes.clock_skew)
            is_old = directory.changed_at < now - CLOCK_SKEW_SECONDS
            directory.change_stamp, directory.relist_until = change_stamp, 0.0 if is_old else now + COARSE_CLOCK_SECONDS
        files = {name for name in hinted_names if name not in directory.subdirectories}
        # A long run has thousands of slices. Hints name the new ones, so the listing can be deferred.
        relist_interval = min(len(directory.entry_names) / 200, self.settle_seconds / 2)
        is_listing_deferred = now - directory.file_changed_at < 1.0 and 0 <= now - directory.listed_at < relist_interval
        if directory.relist_until is None or (
            is_listing_deferred and not is_full_scan and len(directory.entry_names) > 64
        ):
            return files
        with os.scandir(directory.path) as listing:
            entries = {entry.name: entry for entry in listing}
        for name in (directory.matched_files.keys() | directory.unmatched_files.keys()) - entries.keys():
            if name.removesuffix(_SIBLING_SUFFIX) not in entries:
                self._remove_file(directory, name, changes)
        directory.subdirectories = {
            name for name in directory.subdirectories if name in entries and self._is_directory(entries[name])
        }
        for name in entries.keys() - directory.entry_names - directory.subdirectories:
            if not self._is_directory(entries[name]):
                files.add(name)
            elif self._directory_filter(entries[name].path):
                directory.subdirectories.add(name)
        directory.unpaired_names = find_unpaired_files(directory.unpaired_names | files, entries)
        directory.missing_files = detect_missing_files(
            directory.path, directory.unpaired_names, entries
        ) | _detect_temporary_done_file(entries)
        directory.entry_names, directory.listed_at = entries.keys() - directory.subdirectories, now
        if now >= directory.relist_until:
            directory.relist_until, directory.entry_names = None, set()
        return files - directory.subdirectories

    def _is_directory(self, entry: os.DirEntry[str]) -> bool:
        with suppress(OSError):  # A symbolic link loop.
            return entry.is_dir(follow_symlinks=self.follow_links)
        return False

    def _check_file(self, directory: DirectoryState, name: str, changes: ScanChanges) -> None:
        """Add the entry `name` to `changes` if it is new, has changed or was removed."""
        path = f"{directory.path.rstrip('/')}/{name.removesuffix(_SIBLING_SUFFIX)}"
        previous_match = directory.matched_files.get(name)
        try:
            if previous_match and name.endswith(_SIBLING_SUFFIX) and not os.path.isdir(previous_match.run_key.path):
                self._remove_file(directory, name, changes)
                previous_match = None
            if previous_match is None and name not in directory.unmatched_files:
                self._match_file(directory, name, path, changes)
                return
            file = self._get_file_metadata(path)
            previous_metadata = previous_match.file if previous_match else directory.unmatched_files[name]
            if file == previous_metadata:
                return
            is_append = (
                previous_metadata is not None
                and HEAD_BYTES <= previous_metadata.size < file.size
                and previous_metadata.inode == file.inode
            )
            if previous_match:
                self._update_file(directory, name, previous_match._replace(file=file, changed_at=changes.time), changes)
            else:
                directory.unmatched_files[name] = file
            if not is_append and (previous_match is None or previous_match.is_matched_by_content):
                self._match_file(directory, name, path, changes)
        except FileNotFoundError:
            self._remove_file(directory, name, changes)
        except OSError as error:
            if name not in directory.unmatched_files or directory.unmatched_files[name] is not None:
                changes.diagnostics.append(FileDiagnostic.from_os_error(path, error))
            self._remove_file(directory, name, changes)
            directory.unmatched_files[name] = None

    def _get_file_metadata(self, path: str) -> FileMetadata:
        """Return the size, times and inode of `path`. Raises `OSError` unless it is a regular file."""
        status = self.stat_path(path)
        if stat.S_ISLNK(status.st_mode):
            raise OSError(errno.ELOOP, "a symbolic link, which the daemon does not follow")
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        return FileMetadata(path, status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)

    def _match_file(self, directory: DirectoryState, name: str, path: str, changes: ScanChanges) -> None:
        """Find the parser that matches the file at `path`, and record the match."""
        if self._reports_archives and name.endswith("_ascend_pt.tar.gz"):
            run_directory = path.removesuffix(".tar.gz")
            if (
                name not in directory.unmatched_files
                and self._run_filter(run_directory)
                and not os.path.isdir(run_directory)
            ):
                directory.unmatched_files[name] = self._get_file_metadata(path)
                changes.diagnostics.append(FileDiagnostic(path, "archived_run", _ARCHIVED_RUN_MESSAGE))
            return
        head_cache: list[tuple[FileMetadata, bytes]] = []

        def get_head() -> bytes:
            """Return the file's first bytes, reading them and its metadata only once."""
            if not head_cache:
                if not stat.S_ISREG(self.stat_path(path).st_mode):
                    return b""  # A link or FIFO is reported only if its name matches a parser.
                head_cache.append((self._get_file_metadata(path), read_head(path, self.follow_links)))
            return head_cache[0][1]

        try:
            parser_matches = _find_parser_matches(PurePath(_get_final_path(path)), get_head)
        except OSError:
            raise
        except Exception as error:  # A bug in a parser must not stop the scan.
            changes.diagnostics.append(FileDiagnostic(path, "parser_bug", f"file matching failed: {error!r}"))
            return
        is_sibling_entry = name.endswith(_SIBLING_SUFFIX)
        if True in parser_matches and not is_sibling_entry and name + _SIBLING_SUFFIX not in directory.matched_files:
            self._check_file(directory, name + _SIBLING_SUFFIX, changes)
        self._record_match(directory, name, path, parser_matches.get(is_sibling_entry), head_cache, changes)

    def _record_match(
        self,
        directory: DirectoryState,
        name: str,
        path: str,
        parser_match: tuple[type[Parser], FileMatch] | None,
        head_cache: list[tuple[FileMetadata, bytes]],
        changes: ScanChanges,
    ) -> None:
        """Record `parser_match` for the entry `name`. `head_cache` has its metadata and first bytes, if they were
        read.
        """
        previous_match = directory.matched_files.get(name)
        if parser_match is None or not self._run_filter(str(parser_match[1].run)):
            if head_cache and previous_match is None:
                directory.unmatched_files[name] = head_cache[0][0]
            return
        parser_class, file_match = parser_match
        if name.endswith(_SIBLING_SUFFIX) and not (file_match := _resolve_run_glob(file_match)).sessions:
            directory.unmatched_files[name] = None  # The run's directory may be created later.
            return
        run_key = RunKey(parser_class, str(file_match.run))
        if previous_match and previous_match[:3] == (run_key, file_match.stream, file_match.part):
            if previous_match.identity != file_match.identity:
                self._update_file(
                    directory, name, directory.matched_files[name]._replace(identity=file_match.identity), changes
                )
            return
        file = head_cache[0][0] if head_cache else self._get_file_metadata(path)
        # The file may have been moved here, or have a timestamp from a file server whose clock is behind.
        changed_at = file.changed_ns / 1e9 - changes.clock_skew
        is_old = changes.is_first_scan and changed_at < changes.time - CLOCK_SKEW_SECONDS
        observed_change_at = changed_at if is_old else changes.time
        self._remove_file(directory, name, changes)
        optional_fields = bool(head_cache), file_match.identity, _get_final_path(path) != path
        discovered_file = DiscoveredFile(
            run_key, file_match.stream, file_match.part, file_match.sessions, file, observed_change_at, *optional_fields
        )
        self._update_file(directory, name, discovered_file, changes)

    def _update_file(
        self, directory: DirectoryState, name: str, discovered_file: DiscoveredFile, changes: ScanChanges
    ) -> None:
        """Store a new or changed file in `directory`, update its change times and newest part, and report it in
        `changes`.
        """
        directory.matched_files[name] = discovered_file
        directory.recently_changed_names.add(name)
        directory.file_changed_at = max(directory.file_changed_at, discovered_file.changed_at)
        directory.changed_at = max(directory.changed_at, discovered_file.changed_at)
        stream = (discovered_file.run_key, discovered_file.stream)
        directory.newest_parts[stream] = max((discovered_file.part, name), directory.newest_parts.get(stream, (0, "")))
        changes.changed_files.append(discovered_file)

    def _remove_file(self, directory: DirectoryState, name: str, changes: ScanChanges) -> None:
        """Remove `name` from `directory`, and report it in `changes` if it was a matched file."""
        directory.unmatched_files.pop(name, None)
        directory.entry_names.discard(name)
        if discovered_file := directory.matched_files.pop(name, None):
            stream = (discovered_file.run_key, discovered_file.stream)
            if directory.newest_parts.get(stream) == (discovered_file.part, name):
                del directory.newest_parts[stream]
            changes.removed_files.append(discovered_file)


def _find_parser_matches(path: PurePath, get_head: Callable[[], bytes]) -> dict[bool, tuple[type[Parser], FileMatch]]:
    """Return the parser matches of `path`, keyed by whether the matched run is in a sibling directory."""
    parser_match = registry.match_file(path, get_head)
    if parser_match is None or not parser_match[1].run.name.endswith("*"):
        return {False: parser_match} if parser_match else {}
    remaining_parsers = registry.PARSERS[registry.PARSERS.index(parser_match[0]) + 1 :]
    direct_match = next(
        (
            (parser_class, file_match)
            for parser_class in remaining_parsers
            if (file_match := parser_class.match_file(path, get_head))
        ),
        None,
    )
    return {True: parser_match, False: direct_match} if direct_match else {True: parser_match}


def _get_final_path(path: str) -> str:
    """Return the path that the file at `path` will have when its copy is complete."""
    directory, name = os.path.split(path)
    if os.path.basename(directory) in _TEMPORARY_DIRECTORIES:
        directory = os.path.dirname(directory)
    temporary_match = _TEMPORARY_NAME.fullmatch(name)
    return os.path.join(directory, temporary_match[1] or temporary_match[2] if temporary_match else name)


def _detect_temporary_done_file(names: Collection[str]) -> MissingFileEvidence:
    """Return whether a `.done` file in `names` exists only under a temporary name, as evidence."""
    final_names = (_get_final_path(name) for name in names if f"{DONE_SUFFIX}." in name)
    return MissingFileEvidence(has_temporary_done_file=not all(name in names for name in final_names))


def _resolve_run_glob(file_match: FileMatch) -> FileMatch:
    """Replace the glob in `file_match.run` with the first matching directory. Without one, clear its session names."""
    run = min(filter(Path.is_dir, Path(file_match.run.parent).glob(file_match.run.name)), default=None)
    return file_match._replace(run=run or file_match.run, sessions=get_session_names(run) if run else ())
