"""Incrementally parses the rotating msMonitor files of one process."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import ClassVar

import numpy as np

from proftail.parsers.base import CHUNK_BYTES, FileMatch, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.batch import END_OF_TIME, DeviceInfo, ExecutionKind
from proftail.parsers.exports import columns
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.text.lines import LineBlock, LineReader, decode_head, hash_first_lines
from proftail.parsers.text.streams import StreamParser, group_by_device

_FILE_NAME = re.compile(r"msmonitor_(\d{1,10})_\d{14,17}_(-1|\d{1,9})\.(?i:jsonl)")
_RUN_NAME = re.compile(r"msmonitor_\d+_(\d{1,9})")
_KIND_FIELD = re.compile(r'"kind": ?"(Kernel|Communication|Marker|\w*API)"')
_COLUMNS = (
    *(columns.DEVICE, columns.STREAM, columns.NAME, columns.OP_TYPE, columns.TASK_TYPE),
    *(columns.START, columns.DURATION, columns.WAIT),
)
MAX_OPEN_FILES = 16
MAX_LINE_LENGTH = 256 << 10  # About 1,000 times the usual length. Each open file may buffer one line.
# A line is written when its execution ends, and each kind is buffered separately. An execution that starts more than
# this before the latest one is still counted, but is excluded from the device time breakdown.
MAX_LATENESS_NS = 10 * 10**9


def parse_writer_pid(run: str) -> int | None:
    """Return the pid, in its own namespace, of the process that writes `run`; None for another path."""
    match = re.fullmatch(r"msmonitor_(\d+)_-?\d+", PurePath(run).name)
    return int(match[1]) if match else None


class _JsonLineReader(LineReader):
    def is_complete_record(self, line: str, is_overdue: bool) -> bool:
        from proftail.parsers.msmonitor.records import is_record

        return is_record(line)


class MsmonitorParser(StreamParser[_JsonLineReader]):
    """Each file is a separate stream, so files may arrive in any order or be missing."""

    SOURCE = "msmonitor"
    SEPARATE_FILES = True
    SAVED: ClassVar[Mapping[str, str]] = {"newest": "latest_start_ns"}

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.latest_start_ns: dict[int, int] = {}  # By device, the highest median start time of a batch.
        self.rank = int(match[1]) if (match := _RUN_NAME.fullmatch(run.name)) else None

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match an msMonitor file by its name, or a JSONL file by its fields. The rotated files of a process form one
        run.
        """
        if match := _FILE_NAME.fullmatch(path.name):
            run = path.with_name(f"msmonitor_{match[1]}_{match[2]}")
        elif (
            path.suffix.lower() == ".jsonl"
            and '"startNs"' in (text := decode_head(read_head()))
            and _KIND_FIELD.search(text)
        ):
            run = path
        else:
            return None
        return FileMatch(run, path.name, identity=hash_first_lines(read_head(), 1))

    def create_reader(self, stream: str) -> _JsonLineReader:
        return _JsonLineReader(min(self.options.max_line_bytes, MAX_LINE_LENGTH), stream)

    def get_read_requests(self, read_status: ReadStatus) -> Mapping[str, int]:
        """Request the oldest files, up to `CHUNK_BYTES` in total. File names sort by time."""
        requests: dict[str, int] = {}
        remaining_bytes = CHUNK_BYTES
        for stream in sorted(stream for stream, size in read_status.unread_bytes.items() if size):
            requests[stream] = remaining_bytes
            remaining_bytes -= read_status.unread_bytes[stream]
            if remaining_bytes <= 0 or len(requests) == MAX_OPEN_FILES:
                break
        return requests

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Return the batches of the buffered lines, and evict exhausted readers beyond `MAX_OPEN_FILES`. End each
        device's horizon once the run is complete.
        """
        output = ParserOutput()
        for _, reader in sorted(self.readers.items()):
            self._parse_lines(reader, reader.read_lines(output, read_status), output)
        exhausted_streams = [stream for stream in self.readers if not read_status.unread_bytes.get(stream)]
        # Evict files with a partial line last.
        exhausted_streams.sort(key=lambda stream: bool(self.readers[stream].partial_line))
        for stream in exhausted_streams[:-MAX_OPEN_FILES]:
            reader = self.readers.pop(stream)
            self._parse_lines(reader, reader.take_lines(output, final=True), output)
        if read_status.complete and not any(read_status.unread_bytes.values()):
            devices = (DeviceInfo(device, rank=self.rank) for device in self.latest_start_ns)
            output.batches += (create_plain_batch(device, horizon_ns=END_OF_TIME) for device in devices)
        return output

    @property
    def columns(self) -> Sequence[str]:
        return _COLUMNS

    def get_empty_reason(self) -> str:
        return "it has no kernels: start npu-monitor with --mspti-activity-kind Kernel"

    def _parse_lines(self, reader: LineReader, lines: LineBlock, output: ParserOutput) -> None:
        """Decode `lines` into one batch per device in `output`, advance the horizons, and reject invalid records."""
        if not lines.text:
            return
        # Imported here so that other sources do not pay for it.
        from proftail.parsers.msmonitor import records

        decoded, line_numbers = records.decode_records(reader, lines, output)
        output.record_count += len(decoded)
        table = records.MonitorExecutions(decoded)
        is_unassigned = table.kind >= 0
        for device, rows in group_by_device(table.device, is_unassigned & table.is_valid, self.latest_start_ns):
            is_unassigned[rows] = False
            # The median keeps one outlier timestamp from advancing the horizon.
            starts = table.start_ns[rows[table.kind[rows] != ExecutionKind.STEP]]
            median_ns = int(np.median(starts)) if len(starts) else 0
            self.latest_start_ns[device] = max(self.latest_start_ns.get(device, 0), median_ns)
            horizon = max(self.latest_start_ns[device] - MAX_LATENESS_NS, 0)
            output.batches.append(table.build_batch(DeviceInfo(device, rank=self.rank), rows, horizon))
        for row in np.flatnonzero(is_unassigned).tolist():
            reader.reject_row(output, line_numbers[row], "startNs, endNs or deviceId is missing or out of range")
