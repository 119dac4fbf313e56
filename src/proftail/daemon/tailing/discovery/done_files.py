"""Detects the missing files of a directory from its `.done` files.

The profiler writes a slice's `.done` file after that slice and before the next one.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import ClassVar

DONE_SUFFIX = ".done"
_SLICE_PATTERN = re.compile(r"(.*\D)(\d{1,9})")


@dataclass(frozen=True)
class MissingFileEvidence:
    """Evidence of an unfinished copy or a deleted file. The profiler leaves none of it, even if it is killed."""

    NONE: ClassVar[MissingFileEvidence]

    absent_slices: frozenset[str] = frozenset()  # Paths with a `.done` file, but no such slice and no later one.
    has_absent_done_file: bool = False  # A slice has a successor, but no `.done` file.
    has_temporary_done_file: bool = False

    def __bool__(self) -> bool:
        return self != MissingFileEvidence.NONE

    def __or__(self, other: MissingFileEvidence) -> MissingFileEvidence:
        return MissingFileEvidence(
            self.absent_slices | other.absent_slices,
            self.has_absent_done_file or other.has_absent_done_file,
            self.has_temporary_done_file or other.has_temporary_done_file,
        )


MissingFileEvidence.NONE = MissingFileEvidence()


def find_unpaired_files(names: Iterable[str], entries: Collection[str]) -> set[str]:
    """Return the `names` that are slices without a `.done` file in `entries`, or `.done` files without a slice."""
    return {
        name
        for name in names
        if (name.removesuffix(DONE_SUFFIX) if name.endswith(DONE_SUFFIX) else name + DONE_SUFFIX) not in entries
        and name.removesuffix(DONE_SUFFIX)[-1:].isdigit()
        and name in entries
    }


def detect_missing_files(directory: str, unpaired: Collection[str], entries: Collection[str]) -> MissingFileEvidence:
    """Return the evidence of missing files in `directory`, from its `entries` and the result of
    `find_unpaired_files`.
    """
    if not unpaired or not any(name.endswith(DONE_SUFFIX) for name in entries):
        return MissingFileEvidence.NONE
    last_closed_slices = dict(
        sorted(_parse_slices(name.removesuffix(DONE_SUFFIX) for name in unpaired if name.endswith(DONE_SUFFIX)))
    )
    last_present_slices = dict(sorted(_parse_slices(entries))) if last_closed_slices else {}
    absent_paths = (
        f"{directory}/{stem}{number}"
        for stem, number in last_closed_slices.items()
        if number > last_present_slices.get(stem, -1)
    )
    return MissingFileEvidence(
        frozenset(absent_paths), any(f"{stem}{number + 1}" in entries for stem, number in _parse_slices(unpaired))
    )


def _parse_slices(names: Iterable[str]) -> list[tuple[str, int]]:
    return [(match[1], int(match[2])) for match in map(_SLICE_PATTERN.fullmatch, names) if match]
