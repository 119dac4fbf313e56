"""Converts msMonitor's lines to columns. Only the fields that proftail uses are decoded."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Annotated

import msgspec
import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import UNKNOWN, Batch, DeviceInfo, ExecutionKind, Ints, Op
from proftail.parsers.exports import columns
from proftail.parsers.msprof.enums import get_implied_task_type
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.roles import classify_op
from proftail.parsers.tensors import get_element_bits
from proftail.parsers.text.lines import LineBlock, LineReader

MAX_DURATION_NS = 10**15
MAX_ELEMENTS = 2**44

_BoundedInt = Annotated[int, msgspec.Meta(ge=-1, le=2**62)]
_STEP_NAME = re.compile(r"step [0-9]{1,18}")


class MonitorRecord(msgspec.Struct, rename="camel", gc=False):
    kind: str
    name: str = ""
    type: str = ""
    source_kind: str = ""
    comm_name: str = ""
    data_type: str = ""
    start_ns: _BoundedInt = -1
    end_ns: _BoundedInt = -1
    device_id: _BoundedInt = -1
    stream_id: _BoundedInt = -1
    count: Annotated[int, msgspec.Meta(ge=0)] = 0


_DECODER = msgspec.json.Decoder(MonitorRecord)
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError)
_get_op_fields = attrgetter("kind", "name", "type", "source_kind", "comm_name")


def decode_records(
    reader: LineReader, lines: LineBlock, output: ParserOutput
) -> tuple[list[MonitorRecord], Sequence[int]]:
    """Return the records in `lines` and their line numbers. Invalid lines are rejected and blank ones skipped."""
    try:
        records = _DECODER.decode_lines(lines.text)
        if len(records) == lines.line_count:
            return records, range(lines.first, lines.first + len(records))
    except _DECODE_ERRORS:
        pass
    records, line_numbers = [], []
    for line_number, line in enumerate(lines.split_lines(), lines.first):
        if line.strip():
            try:
                records.append(_DECODER.decode(line))
                line_numbers.append(line_number)
            except _DECODE_ERRORS as error:
                reader.reject_row(output, line_number, str(error)[:200])
    return records, line_numbers


def is_record(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except _DECODE_ERRORS:
        return False
    return True


def _build_op(kind: str, name: str, task_type: str, source: str, group: str) -> Op | None:
    """Return the `Op` of a record; None for host calls and for all markers except device-side step markers."""
    if kind == "Kernel":
        row_kind = ExecutionKind.KERNEL if name else ExecutionKind.UNATTRIBUTED
        return classify_op(Op(row_kind, name, task_type=get_implied_task_type(task_type), binary=name))
    if kind == "Communication":
        return Op(ExecutionKind.COLLECTIVE, name, name, "COMMUNICATION", group=group)
    if kind == "Marker" and source == "Device" and _STEP_NAME.fullmatch(name):
        return Op(ExecutionKind.STEP, "step")
    return None


class MonitorExecutions:
    """Records as columns. `kind` is -1 for a record that is not an execution on a device."""

    def __init__(self, records: Sequence[MonitorRecord]) -> None:
        self._records = records
        op_indexes: dict[tuple[str, ...], int] = defaultdict(count().__next__)
        self._op = np.fromiter(map(op_indexes.__getitem__, map(_get_op_fields, records)), np.int64)
        ops = [_build_op(*description) for description in op_indexes]
        self._ops = [op or Op(ExecutionKind.UNATTRIBUTED, "") for op in ops]
        self.kind = np.array([op.kind if op else -1 for op in ops], np.int64)[self._op]
        steps = [
            int(name.split()[1]) if op and op.kind is ExecutionKind.STEP else UNKNOWN
            for (_, name, *_), op in zip(op_indexes, ops, strict=True)
        ]
        self._steps = np.array(steps, np.int64)
        self.start_ns, end_ns, self.device, self._stream = (
            np.fromiter(map(attrgetter(field), records), np.int64, len(records))
            for field in ("start_ns", "end_ns", "device_id", "stream_id")
        )
        self.duration_ns = end_ns - self.start_ns
        self.is_valid = (self.start_ns > 0) & (self.device >= 0)
        self.is_valid &= (self.duration_ns >= 0) & (self.duration_ns <= MAX_DURATION_NS)

    def build_batch(self, device: DeviceInfo, rows: Ints, horizon_ns: int) -> Batch:
        """Return the records at the indexes `rows` as a batch of `device`, with steps and collective payloads."""
        payload = np.zeros(len(rows), np.int64)
        collectives = np.flatnonzero(self.kind[rows] == ExecutionKind.COLLECTIVE)
        payload[collectives] = [_get_payload_bytes(self._records[row]) for row in rows[collectives].tolist()]
        op, times = self._op[rows], (self.start_ns[rows], self.duration_ns[rows])
        batch = create_plain_batch(device, self._ops, op, *times, horizon_ns, stream=self._stream[rows])
        cells = partial(columns.format_batch_cells, batch)
        return replace(batch, bytes_in=payload, step=self._steps[op], cells=cells)


def _get_payload_bytes(record: MonitorRecord) -> int:
    return record.count * get_element_bits(record.data_type) // 8 if record.count < MAX_ELEMENTS else 0
