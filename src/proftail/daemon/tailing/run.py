"""One run: its locations, its reader, and the operations that change its state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from proftail.config.tailing_options import TailingOptions
from proftail.daemon.state.codec import decompress_state
from proftail.daemon.tailing.deduplication.coverage import merge_coverages
from proftail.daemon.tailing.deduplication.fingerprints import Fingerprint
from proftail.daemon.tailing.deduplication.host_call_ledger import HostCallLedger
from proftail.daemon.tailing.discovery.directory_lister import RunKey
from proftail.daemon.tailing.files import FileMetadata
from proftail.daemon.tailing.locations import RunLocation
from proftail.daemon.tailing.reader import RunStreamReader, StreamFiles
from proftail.daemon.tailing.run_counts import RunCompleteness, RunCounts
from proftail.daemon.tailing.run_state import (
    READABLE_STATUSES,
    TRANSITIONS,
    RunIdentity,
    RunLifecycle,
    RunProgress,
    RunSchedule,
    StoredLocation,
    StoredRunHeader,
    decode_part,
    encode_parts,
)
from proftail.daemon.tailing.run_state import Status as Status
from proftail.parsers.base import Parser, SourceKind
from proftail.parsers.state import State

MAX_REWRITE_IDS = 16  # Content ids that are kept for a source that overwrites its files.


class RunResult(NamedTuple):
    """The state of a run that has been read to its end, for transfer between processes."""

    status: Status
    lifecycle: RunLifecycle
    identity: RunIdentity
    progress: RunProgress
    host_calls: HostCallLedger


@dataclass(eq=False)
class Run:
    """One profiler output at one or more locations. Other classes change its fields only through methods."""

    id: str
    parser_class: type[Parser]
    location: RunLocation  # The primary location, which names and labels the run, or did last.
    locations: list[RunLocation] = field(default_factory=list)  # Empty while the run is missing.
    status: Status = Status.READING  # It changes as `TRANSITIONS` allows.
    identity: RunIdentity = field(default_factory=RunIdentity)
    progress: RunProgress = field(default_factory=RunProgress)
    schedule: RunSchedule = field(default_factory=RunSchedule)
    host_calls: HostCallLedger = field(default_factory=HostCallLedger)
    reader: RunStreamReader | None = None
    is_foreign: bool = False  # Another machine recorded it. After a restart its control files are read again.
    _lifecycle: RunLifecycle = field(default_factory=RunLifecycle)

    @property
    def linked_ids(self) -> tuple[str, ...]:
        return self.identity.linked_ids

    @property
    def note(self) -> str:
        return self._lifecycle.note

    @property
    def has_ended(self) -> bool:
        return self._lifecycle.has_ended

    @property
    def file_system_id(self) -> int | None:
        return self._lifecycle.file_system_id

    @property
    def missing_since(self) -> float | None:
        return self._lifecycle.missing_since

    @property
    def row_count(self) -> int:
        return self.progress.row_count

    @property
    def counts(self) -> RunCounts:
        return self.progress.counts

    @property
    def completeness(self) -> RunCompleteness:
        """Whether the run's counts are open, incomplete or complete. It is unknown for an ignored run or unknown
        counts.
        """
        if self.status is Status.IGNORED:
            return RunCompleteness.UNKNOWN
        if self.counts.is_open:
            return RunCompleteness.OPEN
        if self.counts.incomplete_reason:
            return RunCompleteness.INCOMPLETE
        return RunCompleteness.COMPLETE if self.counts.is_known else RunCompleteness.UNKNOWN

    @property
    def incomplete_reason(self) -> str:
        return self.counts.incomplete_reason if self.completeness is RunCompleteness.INCOMPLETE else ""

    @property
    def size(self) -> int:
        return max((location.size for location in self.locations), default=0)

    @property
    def changed_at(self) -> float:
        return max(location.changed_at for location in self.locations or [self.location])

    @property
    def path(self) -> str:
        return self.location.run_key.path

    @property
    def is_raw_data(self) -> bool:
        return self.parser_class.SOURCE_KIND is SourceKind.RECORD

    @property
    def is_export(self) -> bool:
        return self.parser_class.SOURCE_KIND is SourceKind.EXPORT

    @property
    def is_unclassified(self) -> bool:
        """Whether the run has neither counted anything nor been found to fill in for another."""
        return not (self.row_count or self.progress.is_filling)

    @property
    def has_read_position(self) -> bool:
        return self.reader is not None or self._lifecycle.released_reader is not None

    @property
    def has_grown_since_timeout(self) -> bool:
        return self._lifecycle.size_at_timeout is not None and self.size > self._lifecycle.size_at_timeout

    @property
    def backlog_bytes(self) -> int:
        """The number of unread bytes."""
        is_unopened = self.status is Status.READING and not self.has_read_position
        return self.reader.backlog_bytes if self.reader else self.location.size * is_unopened

    @property
    def has_deferred_input(self) -> bool:
        """Whether the reader has unread bytes that it will decode after a finite timeout at the latest."""
        return (
            self.reader is not None
            and self.reader.backlog_bytes > 0
            and not self.reader.timeout_policy.is_awaiting_files
        )

    @property
    def may_retry(self) -> bool:
        """Whether a failed run has changed since its failure, and can resume without counting twice."""
        can_resume = self.has_read_position or not self.row_count
        return can_resume and bool(self.locations) and self.changed_at > self.schedule.failed_at

    # Files and locations.

    def get_file(self, stream: str, part: int) -> FileMetadata | None:
        """Return the largest copy of a part; or for a source that overwrites its files, the primary location's."""
        primary_file = self.location.files.get(stream, {}).get(part)
        if self.parser_class.REWRITES:
            return primary_file if self.locations else None
        copies = filter(None, (location.files.get(stream, {}).get(part) for location in self.locations))
        return max(copies, key=lambda file: (file.size, file is primary_file), default=None)

    def get_files(self) -> StreamFiles:
        """Return the run's files from all of its locations, by stream and ascending part number."""
        parts = {
            (stream, part)
            for location in self.locations
            for stream in location.files
            for part in location.files[stream]
        }
        files: dict[str, dict[int, FileMetadata]] = {}
        for stream, part in sorted(parts):
            if file := self.get_file(stream, part):
                files.setdefault(stream, {})[part] = file
        return files

    def has_read(self, location: RunLocation) -> bool:
        """Return whether every byte of the freshly scanned `location` has been read, or need not be."""
        if self.status is Status.DUPLICATE:
            return not location.temporary_files
        reader = self.open_reader(TailingOptions(), 0.0)
        reader.set_files(location.files, 0.0)
        return not (reader.backlog_bytes or reader.has_late_bytes or location.temporary_files)

    def set_file_system(self, file_system_id: int | None) -> None:
        self._lifecycle.file_system_id = file_system_id

    def move_to(self, location: RunLocation) -> None:
        """Make `location` the primary location. The run is no longer missing."""
        self.location, self._lifecycle.missing_since = location, None
        if self.identity.session_names and self.status in READABLE_STATUSES:
            self.record_session_names()
        if self.reader:
            self.reader.path = self.path

    def mark_missing(self, now: float) -> None:
        self._lifecycle.missing_since = now

    def update_file_id(self) -> None:
        """Identify the run by the current files of its primary location. A duplicate export is compared again."""
        self.identity.file_id = self.location.get_stable_file_id()
        if self.status is Status.DUPLICATE and self.is_export:
            self._set_status(Status.READING, "")

    # Identity.

    def set_hostname(self, hostname: str) -> None:
        self.identity.hostname = hostname

    def set_foreign(self, is_foreign: bool) -> None:
        self.is_foreign = is_foreign

    def add_content_ids(self, content_ids: Mapping[str, str]) -> None:
        """Add `content_ids` to the run's identity. A file that is rewritten keeps only the last `MAX_REWRITE_IDS`."""
        merged = self.identity.content_ids | dict(content_ids)
        is_bounded = self.parser_class.REWRITES and not self.parser_class.SEPARATE_FILES
        self.identity.content_ids = dict(list(merged.items())[-MAX_REWRITE_IDS:]) if is_bounded else merged

    def remove_content_ids(self, streams: Iterable[str]) -> None:
        for stream in streams:
            self.identity.content_ids.pop(stream, None)

    def record_session_names(self) -> None:
        """Record the session names of the primary location, which outlast its deletion."""
        self.identity.session_names = tuple(sorted(self.location.session_names))

    def mark_replaced(self) -> None:
        self.identity.is_replaced = True

    def set_fingerprint(self, fingerprint: Fingerprint, rank: int | None) -> None:
        self.identity.fingerprint, self.identity.rank, self.identity.is_replaced = fingerprint, rank, False

    def start_filling(self) -> None:
        """From now on, count only what the linked runs have not counted."""
        self.progress.is_filling = True

    def inherit_coverage(self, other: Run) -> None:
        """Unlink `other`, and treat the executions that it has counted as counted by this run."""
        progress, inherited = self.progress, other.progress.get_total_coverage()
        self.identity.remove_link(other.id)
        self.counts.is_known &= other.counts.is_known or not other.row_count
        progress.inherited_row_count += other.row_count + other.progress.inherited_row_count
        if progress.is_filling and (self.reader or self.status is Status.READING):
            progress.earlier_coverage = merge_coverages(progress.earlier_coverage, inherited)
        elif not self.reader:
            progress.coverage = merge_coverages(progress.coverage, inherited)

    def leave_session(self) -> None:
        """Drop the links and the coverage, which the linked runs have inherited."""
        self.identity.linked_ids = ()
        self.progress.coverage, self.progress.earlier_coverage, self.progress.is_filling = {}, {}, False
        self.progress.inherited_row_count = 0

    # Reading.

    def open_reader(self, options: TailingOptions, now: float, is_one_shot: bool = False) -> RunStreamReader:
        """Return the reader, which is created or decompressed if necessary."""
        if self.reader is None:
            reader = RunStreamReader(self.parser_class, self.path, options, is_one_shot)
            if self._lifecycle.released_reader is not None:
                reader.restore_state(decompress_state(self._lifecycle.released_reader))
            reader.set_files(self.get_files(), now)
            self.reader, self._lifecycle.released_reader = reader, None
        self.reader.timeout_policy.changed_at = self.changed_at
        self.reader.timeout_policy.has_temporary_file = any(
            (file := self.get_file(temporary_file.stream, temporary_file.part)) is None
            or file.size < temporary_file.file.size
            for location in self.locations
            for temporary_file in location.temporary_files.values()
        )
        return self.reader

    def close_reader(self, keep_position: bool = False) -> None:
        """Free the reader. With `keep_position`, a later `open_reader` resumes where it stopped."""
        if self.reader and keep_position:
            self._lifecycle.released_reader = self.reader.release_state(keep_parser=not self.has_ended)
        self.reader, self.schedule.is_settled = None, True

    def set_note(self, note: str) -> None:
        self._lifecycle.note = note

    def add_read_bytes(self, byte_count: int) -> None:
        self.progress.read_bytes += byte_count

    def add_rows(self, row_count: int) -> None:
        self.progress.row_count += row_count

    # Status transitions.

    def record_parse(self, has_ended: bool, has_timed_out: bool) -> None:
        """Record a step of the parser. `has_timed_out` means that it has stopped waiting for missing files."""
        self._set_status(Status.READING, self.note)
        self._lifecycle.has_ended = has_ended
        if has_timed_out and self._lifecycle.size_at_timeout is None:
            self._lifecycle.size_at_timeout = self.size

    def finish_reading(self) -> None:
        """Record that all available data has been read."""
        self._set_status(Status.FINISHED if self.has_ended else Status.IDLE, self.note)

    def restart_read(self) -> None:
        """Read from the start, and count only what has not been counted."""
        self._set_status(Status.READING, "")
        self.progress.restart_read()
        self.host_calls.start_pass()
        self._lifecycle.has_ended, self._lifecycle.size_at_timeout = False, None
        self._discard_reader()

    def reread_to_fill(self, total_bytes: int) -> None:
        """Read a duplicate again to count what its sources lack. `total_bytes` is its size plus theirs."""
        self.restart_read()
        self.progress.is_filling, self.progress.filled_bytes, self.identity.fingerprint = True, total_bytes, {}

    def mark_duplicate(self, original: Run, note: str) -> None:
        """Stop reading, because the first kernels of this run agree with those of `original`."""
        self.set_fingerprint(original.identity.fingerprint, original.identity.rank)
        self.record_session_names()
        self.progress.row_count = 0
        self.stop_reading(Status.DUPLICATE, note)

    def resume_ignored(self) -> None:
        self._set_status(Status.READING, "")
        self.identity.session_names = ()

    def stop_reading(self, status: Status, note: str) -> None:
        """Stop reading with `status`, and discard the read position."""
        self._set_status(status, note)
        self.identity.hostname = self.identity.hostname or ""
        self._lifecycle.has_ended &= status is Status.DUPLICATE
        self.progress.is_filling &= status is Status.FAILED
        self._discard_reader()

    def mark_failed(self, note: str, now: float) -> None:
        """Stop reading after an exception, and keep the position before the failed step."""
        released_reader = self.reader.roll_back_and_release() if self.reader else self._lifecycle.released_reader
        self.stop_reading(Status.FAILED, note)
        self._lifecycle.released_reader, self.schedule.failed_at = released_reader, now
        self.schedule.failure_count += 1

    def resume_failed(self) -> None:
        """Resume a failed run; from its start where that cannot count an execution twice."""
        self._set_status(Status.READING, "")
        self.counts.set_open(True)
        if not self.row_count:
            self.identity.hostname = None
        if (self.is_raw_data and self.counts.is_known) or not self.row_count:
            self.restart_read()

    def _set_status(self, status: Status, note: str) -> None:
        """Set `status` and `note`. Raises `RuntimeError` if `TRANSITIONS` does not allow the change."""
        if status not in TRANSITIONS[self.status]:
            raise RuntimeError(f"run {self.id} cannot change from status {self.status} to {status}")
        self.status, self._lifecycle.note = status, note

    def _discard_reader(self) -> None:
        self.reader = self._lifecycle.released_reader = None
        self.schedule.set_due(0.0)

    # Transfer and storage.

    def get_result(self) -> RunResult:
        return RunResult(self.status, self._lifecycle, self.identity, self.progress, self.host_calls)

    def apply_result(self, result: RunResult) -> None:
        """Take the state that another process has reached by reading this run."""
        self.status, self._lifecycle, self.identity, self.progress, self.host_calls = result

    def save_state(self) -> State:
        """Return the checkpoint state of the run: its locations, lifecycle, identity, progress, reader and host
        calls.
        """
        locations = [
            StoredLocation(
                location.run_key.path,
                location.root,
                sorted(location.session_names),
                location.is_marked_complete,
                location.changed_at,
                location.modified_at,
            )
            for location in dict.fromkeys([self.location, *self.locations])
        ]
        header = StoredRunHeader(self.id, self.parser_class.SOURCE, self.status, locations)
        return encode_parts(header, self._lifecycle, self.identity, self.progress) | {
            "reader": self.reader and self.reader.save_state(),
            "host_calls": self.host_calls.save_state(),
        }

    @classmethod
    def restore_state(cls, state: State, parser_classes: Mapping[str, type[Parser]], options: TailingOptions) -> Run:
        """Invert `save_state`. `parser_classes` is keyed by source. The locations have no files until a scan."""
        header = decode_part(state, StoredRunHeader)
        parser_class = parser_classes[header.source]
        locations = [
            RunLocation(
                RunKey(parser_class, stored.path),
                stored.root,
                frozenset(stored.session_names),
                changed_at=stored.changed_at,
                modified_at=stored.modified_at,
                is_marked_complete=stored.is_sealed,
            )
            for stored in header.locations
        ]
        run = cls(header.run_id, parser_class, locations[0], status=header.status)
        run._lifecycle = decode_part(state, RunLifecycle)
        run.identity, run.progress = decode_part(state, RunIdentity), decode_part(state, RunProgress)
        run.host_calls = msgspec.convert(state["host_calls"], HostCallLedger)
        run.locations = locations if run.missing_since is None else []
        run.location.size = run.progress.read_bytes * run.location.is_marked_complete
        if state["reader"] is not None:
            run.reader = RunStreamReader(parser_class, run.path, options, is_one_shot=False)
            run.reader.restore_state(state["reader"])
        return run
