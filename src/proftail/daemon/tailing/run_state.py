"""The parts of a run's state. The `name` of each Struct field is its key in a checkpoint, and must not change."""

import math
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, get_origin

import msgspec
import numpy as np
from msgspec import field

from proftail.common.intervals import IntervalSet
from proftail.daemon.tailing.deduplication.coverage import Coverage, merge_coverages
from proftail.daemon.tailing.deduplication.fingerprints import Fingerprint
from proftail.daemon.tailing.locations import FileId
from proftail.daemon.tailing.run_counts import RunCounts
from proftail.parsers.state import State

MAX_BACKOFF_SECONDS = 60.0
MAX_RETRY_DOUBLINGS = 12


class Status(StrEnum):
    """The `state` label of `proftail_runs`."""

    READING = "reading"
    IDLE = "idle"  # Unchanged for the idle timeout, without an end marker.
    FINISHED = "finished"
    DUPLICATE = "duplicate"  # Another run holds the same executions.
    IGNORED = "ignored"  # By host name, machine or age.
    REFUSED = "refused"  # Its chip or format is not supported.
    FAILED = "failed"  # By a bug.


READABLE_STATUSES = frozenset({Status.READING, Status.IDLE, Status.FINISHED})

TRANSITIONS: frozendict[Status, frozenset[Status]] = frozendict(
    {
        Status.READING: frozenset(Status),
        # A read that yields data sets READING before the parser's refusal is checked.
        Status.IDLE: frozenset(Status) - {Status.REFUSED},
        Status.FINISHED: frozenset(Status) - {Status.REFUSED},
        Status.DUPLICATE: frozenset({Status.READING, Status.FAILED}),  # It fills in, or its file was replaced.
        Status.IGNORED: frozenset({Status.READING, Status.FAILED}),  # An old run has resumed.
        Status.REFUSED: frozenset({Status.FAILED}),
        Status.FAILED: frozenset({Status.READING, Status.FAILED}),  # It is retried.
    }
)
"""The statuses that may follow each status."""


class RunLifecycle(msgspec.Struct):
    """The details of a run's status. Only `Run` reads and writes them."""

    note: str = field(default="", name="note")  # Why the run is not read or is empty, or else its latest error.
    has_ended: bool = field(default=False, name="ended")  # Its writer has written the end marker.
    file_system_id: int | None = field(default=None, name="device")  # Of its root, when the run was last seen.
    missing_since: float | None = field(default=None, name="gone_since")
    size_at_timeout: int | None = field(default=None, name="given_up_at")  # When a wait for files first timed out.
    released_reader: bytes | None = field(default=None, name="released")  # Compressed, while there is nothing to read.


class RunIdentity(msgspec.Struct):
    """What identifies a run and its profiling session."""

    hostname: str | None = field(default=None, name="hostname")  # None until it has been read.
    rank: int | None = field(default=None, name="rank")
    # The `Parser.get_identities` of its locations; for a source with separate files, by stream.
    content_ids: dict[str, str] = field(default_factory=dict, name="identities")
    file_id: FileId | None = field(default=None, name="mark")
    session_names: tuple[str, ...] = field(default=(), name="covers")  # Set once it is counted, duplicate or ignored.
    fingerprint: Fingerprint = field(default_factory=dict, name="opening")
    linked_ids: tuple[str, ...] = field(default=(), name="links")  # The runs that hold the same session.
    # An export was overwritten, and has yielded no kernel since.
    is_replaced: bool = field(default=False, name="is_replaced")

    def add_link(self, run_id: str) -> None:
        self.linked_ids = tuple(sorted({*self.linked_ids, run_id}))

    def remove_link(self, run_id: str) -> None:
        self.linked_ids = tuple(other_id for other_id in self.linked_ids if other_id != run_id)


class RunProgress(msgspec.Struct):
    """What a run has contributed to the totals."""

    row_count: int = field(default=0, name="kernels")  # Executions, steps and results that were passed on.
    read_bytes: int = field(default=0, name="read_bytes")
    counts: RunCounts = field(default_factory=RunCounts, name="account")
    coverage: dict[int, Coverage] = field(default_factory=dict, name="coverage")  # By device.
    # The coverage of earlier reads, while the run is read again.
    earlier_coverage: dict[int, Coverage] = field(default_factory=dict, name="earlier")
    is_filling: bool = field(default=False, name="is_filling")  # It counts only what its linked runs have not.
    # Its size plus the bytes read from its sources, when it last began to fill in.
    filled_bytes: int = field(default=0, name="filled_at")
    # The rows counted by removed runs whose coverage this run has inherited.
    inherited_row_count: int = field(default=0, name="inherited_row_count")

    @property
    def has_coverage(self) -> bool:
        return not all(coverage.is_empty for coverage in (*self.coverage.values(), *self.earlier_coverage.values()))

    def get_total_coverage(self) -> dict[int, Coverage]:
        return merge_coverages(self.earlier_coverage, self.coverage)

    def restart_read(self) -> None:
        """Prepare to read the run from its start, without counting any execution twice."""
        self.earlier_coverage, self.coverage, self.read_bytes = self.get_total_coverage(), {}, 0
        self.counts.reset_for_reread()

    def end_read(self) -> None:
        """Merge the coverage of earlier reads into that of the read that has ended."""
        for device, earlier in self.earlier_coverage.items():
            self.coverage.setdefault(device, Coverage()).merge_coverage(earlier)
        self.earlier_coverage = {}


@dataclass
class RunSchedule:
    """When a run is next read. It is not stored: after a restart every run is due."""

    discovered_at: float = 0.0
    due_at: float = 0.0
    planned_at: float = 0.0
    backoff_seconds: float = 0.0
    round_count: int = 0  # Rounds that it has used up since it last had nothing to read.
    failure_count: int = 0
    failed_at: float = -math.inf
    is_settled: bool = False  # Its files have stopped changing, and the last step yielded nothing more.
    generation: int = 0  # Incremented to invalidate a pending `ReadPlan`.

    def make_due(self) -> None:
        self.due_at = self.backoff_seconds = 0.0

    def set_due(self, due_at: float) -> None:
        self.due_at = due_at

    def increase_backoff(self, now: float, initial_seconds: float) -> float:
        """Double the backoff, and return the time at which it ends."""
        self.backoff_seconds = min(self.backoff_seconds * 2 or initial_seconds, MAX_BACKOFF_SECONDS)
        return now + self.backoff_seconds

    def get_retry_time(self, initial_seconds: float) -> float:
        return self.failed_at + initial_seconds * 2.0 ** min(self.failure_count, MAX_RETRY_DOUBLINGS)

    def record_plan(self, now: float) -> None:
        self.planned_at = now

    def record_step(self, has_more: bool, is_settled: bool) -> None:
        """Record one read: with `has_more` the run is due at once, and otherwise its round count is reset."""
        self.is_settled = is_settled and not has_more
        if has_more:
            self.due_at = 0.0
        else:
            self.round_count = 0

    def record_used_round(self) -> None:
        self.round_count += 1

    def record_change(self) -> None:
        self.is_settled = False

    def invalidate_plan(self) -> None:
        self.generation += 1


class StoredLocation(msgspec.Struct, array_like=True):
    """A `RunLocation` without its files. The order of the fields is the stored format."""

    path: str
    root: str
    session_names: list[str]
    is_sealed: bool
    changed_at: float
    modified_at: float


class StoredRunHeader(msgspec.Struct):
    run_id: str = field(name="id")
    source: str = field(name="source")
    status: Status = field(name="status")
    locations: list[StoredLocation] = field(name="sites")  # The primary location is first.


def encode_parts(*parts: msgspec.Struct) -> State:
    """Return the fields of all `parts` as one record."""
    records = (msgspec.to_builtins(part, builtin_types=(bytes,), enc_hook=_encode_value) for part in parts)
    return {key: value for record in records for key, value in record.items()}


def decode_part[T: msgspec.Struct](state: State, part_type: type[T]) -> T:
    """Return one part of a record from `encode_parts`. Raises `ValueError` if a key is missing or has a wrong type."""
    _require_keys(state, part_type, "/catalog/runs/*")
    if part_type is RunProgress:
        _require_keys(state["account"], RunCounts, "/catalog/runs/*/account")
    return msgspec.convert(state, part_type, strict=False, builtin_types=(bytes,), dec_hook=_decode_value)


def _require_keys(state: State, struct_type: type[msgspec.Struct], path: str) -> None:
    """Raise `ValueError` for a missing key, which `msgspec.convert` would replace with the field's default."""
    for key in struct_type.__struct_encode_fields__:
        if key not in state:
            raise ValueError(f"{path}/{key} is missing")


def _encode_value(value: object) -> object:
    """Convert an array or interval set to little-endian int64 bytes, or a NumPy scalar to a Python value."""
    match value:
        case IntervalSet(bounds=rows) | (np.ndarray() as rows):
            return rows.astype("<i8", copy=False).tobytes()
        case np.generic():
            return value.item()
    raise TypeError(f"a stored run cannot hold a value of type {type(value).__name__}")


def _decode_value(value_type: Any, value: Any) -> object:
    """Every array of a run has two int64 columns."""
    if get_origin(value_type) is Counter:
        return Counter(value)
    rows = np.frombuffer(value, "<i8").reshape(-1, 2)
    return IntervalSet(rows) if value_type is IntervalSet else rows
