"""Maintains the set of runs by matching scan results to the known runs, across moves, copies and deletions."""

import math
from collections import Counter
from collections.abc import Callable, Collection

from proftail.config.tailing_options import TailingOptions
from proftail.daemon.tailing.deduplication.deduplicator import Deduplicator
from proftail.daemon.tailing.discovery.directory_lister import DiscoveredFile, RunKey
from proftail.daemon.tailing.discovery.scanner import ScanResult
from proftail.daemon.tailing.files import is_within
from proftail.daemon.tailing.identity_index import RunIdentityIndex
from proftail.daemon.tailing.locations import RunLocation
from proftail.daemon.tailing.run import Run, RunResult, Status
from proftail.daemon.tailing.run_state import RunSchedule
from proftail.daemon.tailing.timeouts import UNMOUNTED_SECONDS
from proftail.parsers import registry
from proftail.parsers.state import State

ChangedParts = dict[RunLocation, list[tuple[str, int]]]  # The streams and parts that have changed.


def restore_runs(state: State, options: TailingOptions) -> list[Run]:
    """Return the runs in a `state` from `RunIndex.save_state`."""
    parser_classes = {parser_class.SOURCE: parser_class for parser_class in registry.PARSERS}
    return [Run.restore_state(run_state, parser_classes, options) for run_state in state["runs"]]


class RunIndex:
    """All known runs with their locations."""

    def __init__(self, options: TailingOptions) -> None:
        self.runs: dict[str, Run] = {}
        self.active_runs: dict[Run, None] = {}  # The runs that need reading, as an ordered set.
        self.complete_directories: dict[str, dict[str, int]] = {}  # By root, for its `DirectoryScanner`.
        self.deduplicator = Deduplicator(self.runs)
        self.identity_index = RunIdentityIndex()
        self.revision = 0  # Incremented when the checkpoint would change.
        self._options = options
        self._last_run_number = 0
        self._locations: dict[RunKey, RunLocation] = {}
        self._runs_by_location: dict[RunLocation, Run] = {}
        self._locations_by_session: dict[str, list[RunLocation]] = {}
        self._assigned_files: dict[
            str, DiscoveredFile
        ] = {}  # Separate files, as parts of the runs that they belong to.
        self._missing_runs: dict[Run, None] = {}
        self._relocated_runs: dict[Run, None] = {}  # Runs that have gained or lost a location.

    def apply_scan(self, root: str, scan_result: ScanResult) -> None:
        """Apply a scan of `root`: update the locations, assign them to runs, and activate the changed runs."""
        now = scan_result.time
        changed_parts: ChangedParts = {}
        if scan_result.is_first_scan:
            changed_parts = {
                run_location: []
                for run_location in self._runs_by_location
                if run_location.root == root and not run_location.is_marked_complete
            }
        self._update_complete_directories(root, scan_result, changed_parts)
        for discovered_file in scan_result.removed_files:
            self._remove_file(self._assigned_files.pop(discovered_file.file.path, discovered_file), changed_parts, now)
        # The largest set of separate files goes first, so that copies of single files join its run.
        file_counts = Counter(
            discovered_file.run_key
            for discovered_file in scan_result.changed_files
            if discovered_file.run_key.parser_class.SEPARATE_FILES
        )
        for discovered_file in sorted(
            scan_result.changed_files,
            key=lambda discovered_file: (*self._get_sort_key(discovered_file), -file_counts[discovered_file.run_key]),
        ):
            if discovered_file.run_key.parser_class.SEPARATE_FILES and not discovered_file.is_temporary:
                discovered_file = self._assign_separate_file(discovered_file, root, changed_parts, now)
            location = self._get_or_create_location(discovered_file, root)
            if location.is_marked_complete and not is_within(
                discovered_file.file.path, location.session_directory or "/"
            ):
                continue  # The location's other files are not listed, so it would be mistaken for a new run.
            location.add_file(discovered_file)
            changed_parts.setdefault(location, []).append((discovered_file.stream, discovered_file.part))
        for location in filter(None, map(self._locations.get, scan_result.runs_with_entry_changes)):
            if location in self._runs_by_location and not self._runs_by_location[location].schedule.is_settled:
                location.changed_at = now
        # Known locations go first: a hint must not select a run whose content id this scan provides.
        for location in sorted(changed_parts, key=lambda location: location not in self._runs_by_location):
            self._assign_location(location, now)
        changed_runs = {
            self._runs_by_location[run_location]: None
            for run_location in changed_parts
            if run_location in self._runs_by_location
        }
        for run in changed_runs:
            run.set_file_system(scan_result.file_system_id)
        while changed_runs or self._relocated_runs:
            run = changed_runs.popitem()[0] if changed_runs else next(reversed(self._relocated_runs))
            self._refresh_run(run, changed_parts, now)

    def activate_run(self, run: Run) -> None:
        run.schedule.make_due()
        self.active_runs[run] = None

    def may_overlap(self, run: Run, result: RunResult) -> bool:
        """Return whether `result`, from another process's read of `run`, may share executions with another run."""
        candidate = Run(run.id, run.parser_class, run.location, run.locations)
        candidate.apply_result(result)
        return self.deduplicator.may_overlap(candidate)

    def apply_result(self, run: Run, result: RunResult) -> None:
        """Use the `result` of another process for `run`."""
        run.apply_result(result)
        self.deduplicator.add_run(run)
        self.active_runs.pop(run, None)

    def get_runs_in_directory(self, session_directory: str) -> list[Run]:
        return [self._runs_by_location[location] for location in self._locations_by_session.get(session_directory, ())]

    def find_expired_runs(
        self, root: str, scan_result: ScanResult, is_searched: Callable[[str], bool], timeout: float
    ) -> list[Run]:
        """Return the runs of `root` that were deleted over `timeout` seconds ago, or unmounted for a week.

        A forgotten run would be counted again, so one whose path fails `is_searched` is kept: it may still exist.
        """
        expired_runs = []
        unread_discovery_times = [
            candidate.schedule.discovered_at
            for candidate in self.active_runs
            if candidate.status is Status.READING and not candidate.row_count
        ]
        for run in self._missing_runs:
            if not (run.location.root == root or is_within(run.path, root)) or not is_searched(run.path):
                continue
            is_deleted = (
                run.location.root == root
                and run.file_system_id == scan_result.file_system_id
                and not any(is_within(run.path, directory) for directory in scan_result.unreadable_directories)
            )
            missing_since = max(run.missing_since or 0.0, scan_result.available_since)
            # It may have moved to a directory that has not been polled yet.
            is_lost = (
                is_deleted and scan_result.polled_since > missing_since and scan_result.time - missing_since > timeout
            )
            # Or a copy of it may not have been read far enough to be identified.
            is_lost &= not (
                run.row_count
                and run.parser_class.SOURCE_KIND
                and min(unread_discovery_times, default=math.inf) < missing_since + timeout
            )
            if is_lost or scan_result.time - missing_since > UNMOUNTED_SECONDS:
                expired_runs.append(run)
        return expired_runs

    def remove_run(self, run: Run) -> None:
        """Remove `run` from all indexes. Its linked runs inherit its coverage."""
        self.identity_index.remove_run(run)
        self.deduplicator.unlink_run(run)
        self.deduplicator.remove_run(run)
        del self.runs[run.id]
        self.active_runs.pop(run, None)
        self._missing_runs.pop(run, None)
        run.close_reader()
        run.schedule.invalidate_plan()
        self.revision += 1

    def save_state(self) -> State:
        """Return the checkpoint state of the runs and complete directories, omitting open runs without a host name."""
        # A run without a host name has counted nothing, but `prune` needs its counts once they are final.
        stored_runs = (
            candidate
            for candidate in self.runs.values()
            if candidate.identity.hostname is not None or not candidate.counts.is_open
        )
        runs = [run.save_state() for run in stored_runs]
        return {"serial": self._last_run_number, "sealed": self.complete_directories, "runs": runs}

    def restore_state(self, state: State, roots: Collection[str], is_same_selection: bool, now: float) -> None:
        """Invert `save_state`. If `roots` or the selection has changed, every directory is scanned again."""
        is_unchanged = is_same_selection and set(roots) == state["sealed"].keys()
        self._last_run_number, self.complete_directories = state["serial"], state["sealed"] if is_unchanged else {}
        for run in restore_runs(state, self._options):
            if run.status is Status.IGNORED and not is_same_selection:
                continue
            locations = run.locations.copy()
            run.locations.clear()
            self.runs[run.id] = run
            for location in locations if is_unchanged else ():
                location.changed_at = min(location.changed_at, now)
                self._attach_location(location, run)
            self.identity_index.add_run(run)
            self.deduplicator.add_run(run)
            if not run.locations:
                run.mark_missing(now)
                self._missing_runs[run] = None
                run.location.changed_at = min(run.location.changed_at, now)
            if run.reader:
                self.active_runs[run] = None
        self._relocated_runs.clear()

    def _update_complete_directories(self, root: str, scan_result: ScanResult, changed_parts: ChangedParts) -> None:
        """Update the locations in the directories that `scan_result` marked complete or reopened."""
        complete_directories = self.complete_directories.setdefault(root, {})
        for session_directory in scan_result.reopened_directories:
            complete_directories.pop(session_directory, None)
            for location in self._locations_by_session.get(session_directory, ()):
                location.is_marked_complete, location.size, changed_parts[location] = False, 0, []
        for session_directory, newest_ctime in scan_result.complete_directories.items():
            complete_directories[session_directory] = newest_ctime
            for location in self._locations_by_session.get(session_directory, ()):
                location.is_marked_complete, location.files, location.stream_identities = True, {}, {}
        for location in list(self._locations.values()) if scan_result.complete_directories else ():
            if (
                location not in self._runs_by_location
                and location.session_directory in scan_result.complete_directories
            ):
                del self._locations[location.run_key]  # It has no run yet. Reopening discovers its files again.
        self.revision += bool(scan_result.complete_directories or scan_result.reopened_directories)

    def _get_sort_key(self, discovered_file: DiscoveredFile) -> tuple[int, bool]:
        """Return the key by which changed files are applied.

        Slices are in order, or a live run would look like a copy. Known files come first, so that a new file that has
        moved with them joins their run.
        """
        is_new = (
            discovered_file.run_key.parser_class.SEPARATE_FILES
            and discovered_file.file.path not in self._assigned_files
        )
        return discovered_file.part, is_new and not self.identity_index.find_by_file(discovered_file)[0]

    def _get_or_create_location(self, discovered_file: DiscoveredFile, root: str) -> RunLocation:
        if discovered_file.run_key not in self._locations:
            self._locations[discovered_file.run_key] = RunLocation(
                discovered_file.run_key, root, frozenset(discovered_file.session_names)
            )
        return self._locations[discovered_file.run_key]

    def _remove_file(self, discovered_file: DiscoveredFile, changed_parts: ChangedParts, now: float) -> None:
        """Remove the file from its location and record it in `changed_parts`. Open the reader of an unread run
        first.
        """
        if location := self._locations.get(discovered_file.run_key):
            run = self._runs_by_location.get(location)
            if run and run.status is Status.READING and not run.has_read_position:
                run.open_reader(self._options, now)  # The reader records the bytes that are deleted unread.
            location.remove_file(discovered_file)
            changed_parts.setdefault(location, []).append((discovered_file.stream, discovered_file.part))

    def _assign_separate_file(
        self, discovered_file: DiscoveredFile, root: str, changed_parts: ChangedParts, now: float
    ) -> DiscoveredFile:
        """Assign a separate file to the run that it is a copy of, in any directory, and return the updated file."""
        if previous_file := self._assigned_files.get(discovered_file.file.path):
            if previous_file.identity == discovered_file.identity:
                return previous_file._replace(file=discovered_file.file, changed_at=discovered_file.changed_at)
            self._remove_file(previous_file, changed_parts, now)
        owner, stream = self.identity_index.find_by_file(discovered_file)
        location = self._get_or_create_location(discovered_file, root)
        if owner and location.files and self._runs_by_location.get(location, owner) is not owner:
            discovered_file = discovered_file._replace(
                run_key=RunKey(discovered_file.run_key.parser_class, discovered_file.file.path)
            )
            location = self._get_or_create_location(discovered_file, root)
        discovered_file = self._assigned_files[discovered_file.file.path] = discovered_file._replace(stream=stream)
        location.add_file(discovered_file)
        run = owner or self._runs_by_location.get(location) or self._get_or_create_run(location, now)
        self._attach_location(location, run)
        if discovered_file.identity:
            run.add_content_ids({stream: discovered_file.identity})
            self.identity_index.add_run(run)
        return discovered_file

    def _assign_location(self, location: RunLocation, now: float) -> None:
        """Attach `location` to the run whose content it holds, or else to a new run."""
        parser_class, run = location.run_key.parser_class, self._runs_by_location.get(location)
        if not location.files:
            self._detach_location(location)
            if not location.temporary_files:  # A scan reports a temporary file only when it changes.
                del self._locations[location.run_key]
        elif not parser_class.SEPARATE_FILES and (run or parser_class.is_run(location.files)):
            owners = self.identity_index.find_by_content(location)
            if run and not run.counts.is_known and (run in owners or not run.identity.content_ids):
                owners = [run]  # Runs that an earlier version read separately stay separate.
            if owners:
                run = owners[0]
            elif not run or (run.identity.content_ids and not (parser_class.REWRITES and location is run.location)):
                run = self._get_or_create_run(location, now)
            others = [other for other in owners[1:] if other.counts.is_known]
            # Copies of different parts of a run are merged once they overlap.
            for merged_location in (location, *(run_location for other in others for run_location in other.locations)):
                self._attach_location(merged_location, run)
            run.add_content_ids({identity: identity for identity in location.get_content_ids()})
            self.identity_index.add_run(run)

    def _get_or_create_run(self, location: RunLocation, now: float) -> Run:
        """Return the run that has the name or a file id of `location`, or else a new run."""
        if run := self.identity_index.find_by_hint(location):
            return run
        self._last_run_number += 1
        run_id = f"{location.run_key.parser_class.SOURCE}-{self._last_run_number}"
        run = self.runs[run_id] = Run(
            run_id, location.run_key.parser_class, location, schedule=RunSchedule(discovered_at=now)
        )
        run.update_file_id()
        self.identity_index.add_run(run)
        self.deduplicator.add_run(run)
        return run

    def _refresh_run(self, run: Run, changed_parts: ChangedParts, now: float) -> None:
        """Apply `changed_parts` to `run`, and activate it or mark it missing."""
        run.schedule.invalidate_plan()
        for location in self._find_unrelated_locations(run):
            self.identity_index.remove_run(run)  # Otherwise its name would match again.
            self._attach_location(location, unrelated_run := self._get_or_create_run(location, now))
            unrelated_run.set_file_system(run.file_system_id)
        is_relocated = self._relocated_runs.pop(run, False) is None
        if run.locations:
            self._choose_location(run)
            self.deduplicator.add_run(run)
            run.schedule.record_change()
            self.activate_run(run)
        elif run.identity.content_ids or run.row_count or run.location not in self._runs_by_location:
            if run.missing_since is None:
                run.mark_missing(now)
                self._missing_runs[run] = None
                run.location.changed_at = now
                run.schedule.set_due(now)
                self.revision += 1
        else:
            self.remove_run(run)  # Its location belongs to another run.
        # A missing run keeps its reader's files: it may be in a directory that has not been polled yet.
        if run.reader and is_relocated and run.locations:
            run.reader.set_files(run.get_files(), now)
        elif run.reader:
            for stream, part in (
                change for run_location in run.locations for change in changed_parts.get(run_location, ())
            ):
                run.reader.update_file(stream, part, run.get_file(stream, part), now)

    def _choose_location(self, run: Run) -> None:
        """Choose the primary location, which names and labels `run`. It changes only when necessary."""
        primary_location = run.location
        if primary_location not in run.locations or primary_location.is_marked_complete or not run.has_read_position:
            primary_location = max(
                run.locations, key=lambda run_location: (run_location.size, run_location is run.location)
            )
        if primary_location is not run.location or run.missing_since is not None:
            run.move_to(primary_location)
            self._missing_runs.pop(run, None)
            self.revision += 1
        if not (
            primary_location.is_marked_complete
            or run.identity.content_ids
            or primary_location.has_file_id(run.identity.file_id)
        ):
            run.update_file_id()
        self.identity_index.add_run(run)

    def _find_unrelated_locations(self, run: Run) -> list[RunLocation]:
        """Return the locations that reuse the former path of `run` after it was renamed."""
        if run.identity.content_ids or len({location.name for location in run.locations}) < 2:
            return []
        names = {
            run_location.name
            for run_location in run.locations
            if run_location.is_marked_complete or run_location.has_file_id(run.identity.file_id)
        }
        return [location for location in run.locations if names and location.name not in names]

    def _attach_location(self, location: RunLocation, run: Run) -> None:
        """Make `location` a location of `run`, detaching it from any other run, and mark both runs as relocated."""
        if self._runs_by_location.get(location) is run:
            return
        self._detach_location(location)
        self._locations[location.run_key], self._runs_by_location[location] = location, run
        run.locations.append(location)
        self._relocated_runs[run] = None
        if location.session_directory:
            self._locations_by_session.setdefault(location.session_directory, []).append(location)

    def _detach_location(self, location: RunLocation) -> None:
        """Remove `location` from its run and from the session index, and mark the run as relocated."""
        if run := self._runs_by_location.pop(location, None):
            run.locations.remove(location)
            self._relocated_runs[run] = None
            if location.session_directory:
                self._locations_by_session[location.session_directory].remove(location)
                if not self._locations_by_session[location.session_directory]:
                    del self._locations_by_session[location.session_directory]
