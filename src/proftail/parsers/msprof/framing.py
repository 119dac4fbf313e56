"""Splits a byte stream into fixed-size records, across read boundaries and corrupt data."""

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Mask
from proftail.parsers.msprof.layouts import RecordLayout
from proftail.parsers.state import Stateful

Records = NDArray[np.void]

# Later than any real clock reading, yet safe to add and subtract.
MAX_TICK = 1 << 61


class RecordFramer(Stateful):
    """Splits one stream into records. The result does not depend on the read boundaries."""

    SAVED = ("carry", "searching")

    def __init__(self) -> None:
        self.carry = b""
        self.searching = False  # The carry does not begin at a known record boundary.

    def split_records(self, data: bytes, layout: RecordLayout, output: ParserOutput) -> Records:
        """Return the whole records in the carried bytes and `data`, and carry the remainder. Skip corrupt bytes by
        searching for the layout's magic number, and count both records and skipped bytes in `output`.
        """
        data = self.carry + data
        records = np.frombuffer(data, layout.dtype, len(data) // layout.size)
        if layout.magic is None or (not self.searching and (records["magic"] == layout.magic).all()):
            self.carry = data[records.nbytes :]
        else:
            intact = self._recover_records(data, layout, layout.magic.to_bytes(2, "little"))
            if skipped := len(data) - len(intact) - len(self.carry):
                output.skipped_bytes["damaged"] += skipped
            records = np.frombuffer(intact, layout.dtype)
        output.record_count += len(records)
        return records

    def discard_partial(self, output: ParserOutput) -> None:
        """Discard the partial record, whose remainder was lost or will never arrive."""
        if self.carry:
            output.skipped_bytes["partial_record"] += len(self.carry)
        self.carry, self.searching = b"", False

    def _recover_records(self, data: bytes, layout: RecordLayout, magic: bytes) -> bytes:
        """Return the valid records of corrupt `data`. Two consecutive magic numbers resynchronise the stream."""
        size, magic_offset = layout.size, layout.dtype.fields["magic"][1]  # type: ignore[index]
        valid_records, position = [], 0
        while position + size * (1 if not self.searching else 2) <= len(data):
            has_magic = data.startswith(magic, position + magic_offset)
            if not self.searching and has_magic:
                valid_records.append(data[position : position + size])
                position += size
            elif not self.searching:
                if position + 2 * size > len(data):
                    break
                # One corrupt record between valid ones does not shift the boundaries.
                self.searching = not data.startswith(magic, position + size + magic_offset)
                position += 1 if self.searching else size
            elif has_magic and data.startswith(magic, position + size + magic_offset):
                self.searching = False
            else:
                magic_position = data.find(magic, position + magic_offset + 1)
                position = magic_position - magic_offset if magic_position >= 0 else len(data) - size
        self.carry = data[position:]
        return b"".join(valid_records)


def count_dropped(dropped: Mask, reason: str, output: ParserOutput) -> None:
    if count := int(np.count_nonzero(dropped)):
        output.dropped_records[reason] += count


def filter_records(records: Records, mask: Mask, reason: str, output: ParserOutput) -> Records:
    """Return the `records` selected by `mask`, and count the others as dropped for `reason`."""
    count_dropped(~mask, reason, output)
    return select_records(records, mask)


def select_records(records: Records, mask: Mask) -> Records:
    """Return `records[mask]`. Copying whole records is several times faster than copying fields."""
    if mask.all():
        return records
    return records.view(f"V{records.itemsize}").compress(mask).view(records.dtype)
