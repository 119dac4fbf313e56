"""Finds deletion candidates by comparing the files on disk with the daemon's checkpoint."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from proftail.control.prune import delete, writer_detection
from proftail.daemon.tailing.discovery.directory_lister import DirectoryLister, RunKey
from proftail.daemon.tailing.discovery.scanner import DirectoryScanner
from proftail.daemon.tailing.files import FileDiagnostic, is_within
from proftail.daemon.tailing.locations import RunLocation
from proftail.daemon.tailing.run import Run, Status
from proftail.daemon.tailing.run_counts import RunCompleteness
from proftail.daemon.tailing.run_selector import RunSelector
from proftail.parsers.msmonitor.parser import parse_writer_pid

INCLUDE_INCOMPLETE_FLAG, INCLUDE_MSMONITOR_FLAG = "--include-incomplete", "--include-msmonitor"


class DeletionBlocker(NamedTuple):
    """A reason not to delete a candidate."""

    text: str
    flag: str = ""  # The flag that overrides it, or "" if none does.


NOT_READ = DeletionBlocker("not fully read")
NOTHING_COUNTED = DeletionBlocker("read by an earlier release, which counted no kernel in it", INCLUDE_INCOMPLETE_FLAG)


class PruneCandidate(NamedTuple):
    """The unit of deletion: the profiler files in a session's outermost directory, or else the files of one run."""

    path: str
    contents: tuple[str, ...]  # Directories and files.
    size: int
    modified_at: float  # The mtime of its newest profiler file.
    blockers: tuple[DeletionBlocker, ...]
    runs: tuple[Run, ...] = ()

    @property
    def is_unfinished(self) -> bool:
        return any(run.is_raw_data and not run.has_ended for run in self.runs)


class CandidateFinder:
    """Compares the current files with the runs of a checkpoint written at `saved_at` (Unix seconds)."""

    def __init__(
        self, runs: Iterable[Run], saved_at: float, watched_directories: Collection[str], selection: RunSelector
    ) -> None:
        self._watched_directories, self._selection = watched_directories, selection
        self._runs = {location.run_key: run for run in runs for location in run.locations}
        self._saved_at = saved_at

    def find_candidates(self, roots: Sequence[str]) -> Iterator[PruneCandidate]:
        """Yield a candidate for each run under the canonical `roots` that the daemon has read or will read."""
        locations = [location for run in dict.fromkeys(self._runs.values()) for location in run.locations]
        session_directories = {
            location.session_directory
            for location in locations
            if location.session_directory and self._runs[location.run_key].is_raw_data
        }
        for session_directory in sorted(session_directories):
            if any(is_within(session_directory, root) for root in roots):
                yield from filter(None, [self._inspect_session(session_directory)])
        standalone_keys: dict[str, set[RunKey]] = {}
        for location in locations:
            is_in_session = location.session_directory in session_directories or not session_directories.isdisjoint(
                _iter_parents(location.run_key.path)
            )
            if not is_in_session and any(is_within(location.run_key.path, root) for root in roots):
                standalone_keys.setdefault(_get_run_directory(location.run_key), set()).add(location.run_key)
        for directory, run_keys in sorted(standalone_keys.items()):
            yield from self._inspect_standalone_runs(directory, run_keys)
        yield from self._find_untracked_runs(roots, session_directories)

    def is_unchanged(self, candidate: PruneCandidate) -> bool:
        """Return whether `candidate` still matches the disk. Scanning a large tree is slow, and an export or a job may
        have started since.
        """
        if os.path.isdir(candidate.path):
            return self._inspect_session(candidate.path) == candidate
        with suppress(OSError):
            size = delete.measure_profiler_files(candidate.contents).size
            return size == candidate.size and not writer_detection.detect_writer(None, candidate.contents)
        return False

    def _find_untracked_runs(self, roots: Sequence[str], session_directories: set[str]) -> Iterator[PruneCandidate]:
        """Yield the runs that the checkpoint lacks. They use disk space too, and accumulate while the daemon is
        down.
        """
        pairs = (
            (root, watched_directory)
            for root in roots
            for watched_directory in self._watched_directories
            if is_within(root, watched_directory) or is_within(watched_directory, root)
        )
        locations = {
            location.run_key: location
            for directory in sorted({max(pair, key=len) for pair in pairs})
            for location in self._scan_directory(
                directory, lambda p: p not in session_directories and self._selection.is_directory_included(p)
            )[0]
        }
        for run_key, location in locations.items():
            is_tracked = run_key in self._runs or not session_directories.isdisjoint(_iter_parents(run_key.path))
            if not is_tracked and self._selection.is_run_included(run_key.path):
                files = tuple(sorted(file.path for file in location.iter_files()))
                yield from filter(None, [self._build_candidate(run_key.path, files, [location], [])])

    def _inspect_session(self, session_directory: str) -> PruneCandidate | None:
        """Return the candidate for all runs in `session_directory`, or None if it has no profiler file."""
        locations, has_errors = self._scan_directory(session_directory, should_enter=bool)
        blockers = [NOT_READ] * (has_errors or not any(map(self._is_record, locations)))
        for location in locations:
            if location.run_key.parser_class.SOURCE_KIND is None:
                blockers.append(DeletionBlocker("holding another tool's output"))
        return self._build_candidate(session_directory, (session_directory,), locations, blockers)

    def _inspect_standalone_runs(self, directory: str, run_keys: set[RunKey]) -> Iterator[PruneCandidate]:
        """Yield a candidate for each of `run_keys`, which are runs in `directory` outside any profiler session."""
        is_recursive = any(run_key.path == directory for run_key in run_keys)
        for location in self._scan_directory(directory, lambda _: is_recursive)[0]:
            if location.run_key not in run_keys:
                continue
            kind, path = location.run_key
            files = tuple(sorted(file.path for file in location.iter_files()))
            if not kind.SEPARATE_FILES:
                blocker = DeletionBlocker("a renamed run, an export without raw data or a benchmark's output")
            elif writer_evidence := writer_detection.detect_writer(parse_writer_pid(path), files):
                blocker = DeletionBlocker(f"its writer may be alive ({writer_evidence})")
            else:
                blocker = DeletionBlocker("msMonitor's files", INCLUDE_MSMONITOR_FLAG)
            yield from filter(None, [self._build_candidate(path, files, [location], [blocker])])

    def _build_candidate(
        self, path: str, contents: tuple[str, ...], locations: list[RunLocation], blockers: list[DeletionBlocker]
    ) -> PruneCandidate | None:
        """Return the candidate for `contents` with all its blockers, or None if no profiler file remains there."""
        try:
            size, written_at, changed_at = delete.measure_profiler_files(contents)
        except FileNotFoundError:
            return None
        except OSError as error:
            return PruneCandidate(
                path, (), 0, 0.0, (DeletionBlocker(FileDiagnostic.from_os_error(path, error).message),)
            )
        if not changed_at:
            return None
        for location in locations:
            blockers += self._find_blockers(location, is_unmodified=changed_at <= self._saved_at)
        if written_at > self._saved_at:
            blockers.append(DeletionBlocker("changed since the last checkpoint"))
        modified_at = max((location.modified_at for location in locations), default=written_at)
        runs = tuple(filter(None, (self._runs.get(location.run_key) for location in locations)))
        return PruneCandidate(path, contents, size, modified_at, tuple(blockers), runs)

    def _find_blockers(self, location: RunLocation, is_unmodified: bool) -> list[DeletionBlocker]:
        """Return the reasons not to delete `location`. `is_unmodified` means that no ctime is later than the
        checkpoint.
        """
        run = self._runs.get(location.run_key)
        if run is None:
            return [NOT_READ]
        if run.status is Status.IGNORED:
            return [DeletionBlocker("not read (ignored)")]
        if run.completeness is RunCompleteness.OPEN:
            return [DeletionBlocker("not finished") if run.is_raw_data and not run.has_ended else NOT_READ]
        if run.completeness is RunCompleteness.INCOMPLETE:
            # Some bytes may never be read, but none may have been written since the checkpoint.
            incomplete = DeletionBlocker(
                f"incomplete, as {run.counts.describe_incomplete_reason()}", INCLUDE_INCOMPLETE_FLAG
            )
            return [incomplete] if is_unmodified or run.has_read(location) else [incomplete, NOT_READ]
        # State version 1 has no run counts. Such a run qualifies if every byte was read and kernels were counted.
        is_unproven = run.completeness is RunCompleteness.UNKNOWN and run.is_raw_data and not run.row_count
        return [NOTHING_COUNTED] * is_unproven + [NOT_READ] * (not run.has_read(location))

    def _is_record(self, location: RunLocation) -> bool:
        return location.run_key in self._runs and self._runs[location.run_key].is_raw_data

    def _scan_directory(self, directory: str, should_enter: Callable[[str], bool]) -> tuple[list[RunLocation], bool]:
        """Return the runs in `directory`, and whether the scan had errors. It enters the paths that `should_enter`
        accepts.
        """
        lister = DirectoryLister(follow_links=False, directory_filter=should_enter)
        scan_result = DirectoryScanner(directory, lister).scan_root(self._saved_at)
        locations: dict[RunKey, RunLocation] = {}
        for discovered_file in scan_result.changed_files:
            location = RunLocation(discovered_file.run_key, directory, frozenset(discovered_file.session_names))
            locations.setdefault(discovered_file.run_key, location).add_file(discovered_file)
        runs = [
            location
            for location in locations.values()
            if location.temporary_files or location.run_key.parser_class.is_run(location.files)
        ]
        return runs, bool(scan_result.diagnostics)


def _get_run_directory(run_key: RunKey) -> str:
    return run_key.path if os.path.isdir(run_key.path) else os.path.dirname(run_key.path)


def _iter_parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
