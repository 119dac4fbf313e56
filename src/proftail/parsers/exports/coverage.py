"""Prevents a run's executions from being counted again when the run is exported again."""

import re

from proftail.common.intervals import IntervalSet
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.sessions import ROUNDING_NS
from proftail.parsers.state import Stateful

MAX_REPLACED_RANGES = 1024  # The oldest are dropped.


class ExportedRanges(Stateful):
    """The range of start times that each file has yielded on each device.

    A row within another file's range is an execution that was already counted. Unlike a row index, the start time also
    identifies it in a copy that is sorted or sliced differently, or truncated.
    """

    SAVED = frozendict(spans="ranges", replaced="replaced_ranges")

    def __init__(self) -> None:
        self.ranges: dict[tuple[str, int], tuple[int, int]] = {}  # By stream and device.
        self.replaced_ranges: list[tuple[int, int, int]] = []  # Device, first and last start, of overwritten files.

    def mark_rewritten(self, stream: str) -> None:
        """Record that `stream` was overwritten: its earlier rows now count as another file's."""
        for key in [key for key in self.ranges if key[0] == stream]:
            self.replaced_ranges.append((key[1], *self.ranges.pop(key)))
        del self.replaced_ranges[:-MAX_REPLACED_RANGES]

    def get_latest_start(self, device: int) -> int:
        """Return the latest start time on `device`, or 0."""
        return max((last for (_, range_device), (_, last) in self.ranges.items() if range_device == device), default=0)

    def register_rows(self, stream: str, device: int, start_ns: Ints) -> Mask:
        """Record rows of `stream`, and return which of them are new. A row without a start time always is."""
        others = [(first, last) for range_device, first, last in self.replaced_ranges if range_device == device]
        for (other_stream, range_device), bounds in self.ranges.items():
            if range_device == device and other_stream != stream and not _are_different_slices(stream, other_stream):
                others.append(bounds)
        is_new = ~IntervalSet(others).contains_values(start_ns, ROUNDING_NS)
        starts = start_ns[is_new & (start_ns > 0)]
        if len(starts):
            extremes = [int(starts.min()), int(starts.max()), *self.ranges.get((stream, device), ())]
            self.ranges[stream, device] = min(extremes), max(extremes)
        is_new |= start_ns == 0
        return is_new


def parse_slice_number(stream: str) -> int | None:
    """Return N of a `_slice_N_` file name, or None."""
    match = re.search(r"_slice_(\d{1,9})_", stream)
    return int(match[1]) if match else None


def _are_different_slices(stream: str, other_stream: str) -> bool:
    """Different slices never share a row, although their time ranges may touch."""
    numbers = parse_slice_number(stream), parse_slice_number(other_stream)
    return None not in numbers and numbers[0] != numbers[1]
