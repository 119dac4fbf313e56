"""Counts a run's executions by outcome, and determines whether the run is complete."""

from collections import Counter
from enum import StrEnum

import msgspec
from msgspec import field

from proftail.daemon.tailing.drop_reasons import HARMLESS_REASONS
from proftail.daemon.tailing.plausibility import Plausibility
from proftail.daemon.tailing.streams import StreamReadResult

# The reasons why a run is incomplete: the value of the `reason` label, and its description.
INCOMPLETE_REASONS = {
    "failed": "a bug in proftail stopped it",
    "refused": "its chip or format is not supported",
    "unreadable": "some of its files cannot be read",
    "deleted": "some of its files were deleted before they were read",
    "missing_files": "some of its files never arrived",
    "lost_slices": "slices are missing or truncated",
    "came_late": "data arrived after a timeout, so some names, counts or times may be wrong",
    "limit": "it exceeds a limit",
    "damaged": "some of its records are damaged",
    "implausible": "its results are implausible",
}
_LIMIT_REASONS = {"pending_limit", "dictionary_limit", "line_too_long"}


class RunCompleteness(StrEnum):
    """Whether all executions of a run have been counted."""

    COMPLETE = "complete"  # All its bytes were read, and its output equals that of `report`.
    INCOMPLETE = "incomplete"
    OPEN = "open"  # It is being read, or files are still expected.
    UNKNOWN = "unknown"  # It is ignored, or an earlier version read part of it.


class RunCounts(msgspec.Struct):
    """The counts of one run. Executions read = counted + counted_elsewhere + unattributed + dropped."""

    counted: int = field(default=0, name="counted")  # Kernels and collectives, or benchmark results.
    # Counted from another form of the same session.
    counted_elsewhere: int = field(default=0, name="counted_elsewhere")
    unattributed: int = field(default=0, name="unattributed")
    dropped: Counter[str] = field(default_factory=Counter, name="dropped")  # Records, by reason.
    skipped_bytes: Counter[str] = field(default_factory=Counter, name="skipped_bytes")
    lost_slices: int = field(default=0, name="lost_slices")
    # Discovered by a scan, and deleted before they were read.
    vanished_bytes: int = field(default=0, name="vanished_bytes")
    # A key of `INCOMPLETE_REASONS`, set by the latest `finalize_counts`.
    incomplete_reason: str = field(default="", name="shortfall")
    is_open: bool = field(default=True, name="open")
    is_known: bool = field(default=True, name="known")
    # Of the names and durations of the counted executions that the current read has encountered.
    checksum: int = field(default=0, name="checksum")
    # The checksum of earlier reads, minus what was read again.
    unconfirmed_checksum: int = field(default=0, name="unconfirmed")
    plausibility: Plausibility = field(default_factory=Plausibility, name="plausibility")

    @property
    def has_implausible_rows(self) -> bool:
        """Whether the run is implausible and some of its tasks were counted nevertheless."""
        return bool((self.counted or self.unattributed) and self.plausibility.get_evidence())

    @property
    def may_have_missing_records(self) -> bool:
        """Whether the run is incomplete, unless only because a reread without losses changed names or times."""
        if self.incomplete_reason == "came_late":
            return bool(self._get_loss_reasons())
        return bool(self.incomplete_reason)

    def describe_incomplete_reason(self) -> str:
        """Return why the run is incomplete, with the evidence if it is implausible; empty if it is complete."""
        evidence = self.incomplete_reason and self.plausibility.get_evidence()
        return INCOMPLETE_REASONS.get(self.incomplete_reason, "") + f" ({evidence})" * bool(evidence)

    def add_result(self, result: StreamReadResult) -> None:
        """Add the losses in `result`, and reopen the counts if the read made progress."""
        self.dropped += result.output.dropped_records
        self.skipped_bytes += result.output.skipped_bytes
        self.lost_slices += result.lost_slices
        self.is_open |= result.has_progress or result.has_rows

    def reset_for_reread(self) -> None:
        """Prepare for a read from the start. `counted` is kept; losses are reset, and recur if they persist."""
        self.unconfirmed_checksum, self.checksum = self.unconfirmed_checksum + self.checksum, 0
        self.dropped, self.skipped_bytes = +Counter(failed=self.dropped["failed"]), Counter()
        self.lost_slices = self.vanished_bytes = self.unattributed = self.counted_elsewhere = 0
        self.plausibility = Plausibility()
        self.is_open = True

    def finalize_counts(self, extra_reason: str = "") -> None:
        """Close the counts and set `incomplete_reason`. `extra_reason` is a reason that the counts do not show."""
        loss_reasons = self._get_loss_reasons()
        if self.unconfirmed_checksum:
            loss_reasons.add("came_late")
        reasons = {
            "limit" if reason in _LIMIT_REASONS else reason if reason in INCOMPLETE_REASONS else "damaged"
            for reason in loss_reasons
        }
        self.incomplete_reason = next(
            (reason for reason in INCOMPLETE_REASONS if reason in reasons or reason == extra_reason), ""
        )
        self.is_open = False

    def _get_loss_reasons(self) -> set[str]:
        """Return the reasons for which records of the current read were not counted."""
        loss_reasons = {*self.dropped, *self.skipped_bytes} - {*HARMLESS_REASONS}
        if self.vanished_bytes:
            loss_reasons.add("deleted")
        if self.lost_slices:
            loss_reasons.add("lost_slices")
        if self.plausibility.get_evidence():
            loss_reasons.add("implausible")
        return loss_reasons

    def mark_complete_as_duplicate(self, is_source_known: bool) -> None:
        """Record that other runs have counted all of this run's executions."""
        self.is_known &= is_source_known
        self.incomplete_reason = ""

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open

    def set_vanished_bytes(self, byte_count: int) -> None:
        self.vanished_bytes = byte_count

    def to_dict(self) -> dict[str, object]:
        """Return the counts as fields for the log and the JSON API."""
        return {
            "counted": self.counted,
            "counted_elsewhere": self.counted_elsewhere,
            "unattributed": self.unattributed,
            "dropped": _sort_counts(self.dropped),
            "skipped_bytes": _sort_counts(self.skipped_bytes),
            "lost_slices": self.lost_slices,
            "vanished_bytes": self.vanished_bytes,
        }


def _sort_counts(counts: Counter[str]) -> dict[str, int]:
    return {reason: int(count) for reason, count in sorted(counts.items())}
