"""Reads an `msprof op` directory: one kernel launch, and one counter file per counter group."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, ClassVar, NamedTuple

import numpy as np

from proftail.parsers.base import Discontinuity, FileMatch, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.batch import Batch, CounterKey, DeviceInfo, ExecutionKind, Floats, Op
from proftail.parsers.exports import columns
from proftail.parsers.exports.counters import IMPOSSIBLE_COUNTERS, CounterReader, Quotients, select_counter_columns
from proftail.parsers.exports.rows import NEGATIVE_DURATION, TOTAL_ROW, TOTAL_ROW_MESSAGE
from proftail.parsers.exports.table import get_number_parser, parse_duration_us
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.tensors import NOT_AVAILABLE
from proftail.parsers.text.csv_reader import CsvReader, CsvRow, find_header
from proftail.parsers.text.csv_values import parse_integer
from proftail.parsers.text.lines import hash_first_lines
from proftail.parsers.text.streams import MAX_DEVICES, StreamParser

_BASIC_INFO = "OpBasicInfo"
_FILE_NAME = re.compile(rf"({_BASIC_INFO}|PipeUtilization|Memory|MemoryL0|MemoryUB|L2Cache)(_\d+)?\.(?i:csv)")
_TASK_TYPES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "mix": "MIX_AIC"}
_COLUMNS = (
    *(columns.DEVICE, columns.NAME, columns.OP_TYPE, columns.TASK_TYPE, columns.START),
    *(columns.DURATION, columns.WAIT, columns.BLOCKS, columns.MIX_BLOCKS),
)
MAX_ROWS = 65_536  # Per directory. A counter file has one row per block and core.


class _Launch(NamedTuple):
    name: str
    cores: str  # cube, vector or mix.
    device: int
    duration_ns: int
    blocks: int
    mix_blocks: int


def _is_header(keys: Sequence[str]) -> bool:
    return "block_id" in keys or {"op_name", "task_duration(us)"} <= set(keys)


class MsprofOpParser(StreamParser[CsvReader]):
    """The files arrive in any order and have no end marker, so a launch is emitted once its directory is quiet."""

    SOURCE = "msprof_op"
    SAVED: ClassVar[Mapping[str, str]] = {"launches": "launches", "cores": "cores", "rows": "row_count"}

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.launches: list[_Launch] = []
        self.cores: dict[str, dict[str, list[float]]] = {}  # By file and column.
        self.row_count = 0

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match an `msprof op` CSV by its name and its directory or header. Its directory is the run."""
        if not _FILE_NAME.fullmatch(path.name):
            return None
        in_directory = any(name.startswith("OPPROF_") for name in path.parts)
        if in_directory or path.name.startswith(_BASIC_INFO) or find_header(read_head(), _is_header):
            has_identity = path.name.startswith((_BASIC_INFO, "PipeUtilization"))
            identity = hash_first_lines(read_head(), 2) if has_identity else ""
            return FileMatch(path.parent, path.name, identity=identity)
        return None

    @classmethod
    def get_identities(cls, stream_identities: Mapping[str, str]) -> Collection[str]:
        """Include the stream name: two launches can have equal durations, but not equal cycle counts as well."""
        return [f"{stream} {identity}" for stream, identity in stream_identities.items()]

    def create_reader(self, stream: str) -> CsvReader:
        return CsvReader(self.options.max_line_bytes, _is_header, stream)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        super().reset_stream(stream, cause)
        if cause is Discontinuity.REWRITE:
            self.cores.pop(stream, None)
            if stream.startswith(_BASIC_INFO):
                self.launches.clear()

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Parse the buffered rows. Return one batch per launch once the files are quiet and fully read."""
        output = ParserOutput()
        for reader in self.readers.values():
            for row in reader.read_rows(output, read_status):
                # The tool always writes a name in both. A row of totals has a filler, such as `-` or `0`.
                names = (row.cells[key] for key in ("op_type", "sub_block_id") if key in row.cells)
                if not all(any(map(str.isalpha, name)) for name in names):
                    reader.reject_row(output, row.line, TOTAL_ROW_MESSAGE, TOTAL_ROW)
                    continue
                try:
                    self._add_row(reader, row)
                    output.record_count += 1
                except ValueError as error:
                    reader.reject_row(output, row.line, str(error))
        if self.launches and read_status.quiet and not any(read_status.unread_bytes.values()):
            # Counter files do not identify their launch, so they are used only if there is exactly one.
            counters = self._sum_counters(output) if len(self.launches) == 1 else {}
            output.batches = [_build_batch(_Launch(*launch), counters) for launch in self.launches]
            self.launches, self.cores = [], {}
        return output

    @property
    def pending_count(self) -> int:
        return super().pending_count + len(self.launches)

    @property
    def columns(self) -> Sequence[str]:
        return _COLUMNS

    def get_empty_reason(self) -> str:
        return f"it has no {_BASIC_INFO}.csv with a kernel in it"

    def _add_row(self, reader: CsvReader, row: CsvRow) -> None:
        """Store `row` as a launch or as one core's counter values. Raises `ValueError` if it is invalid or beyond
        `MAX_ROWS`.
        """
        if self.row_count >= MAX_ROWS:
            raise ValueError(f"the directory has more than {MAX_ROWS} rows")
        self.row_count += 1
        cells = {columns.get_current_name(key): cell for key, cell in row.cells.items()}
        if reader.stream.startswith(_BASIC_INFO):
            self.launches.append(_parse_launch(cells, reader.delimiter))
            return
        values = {
            name: get_number_parser(name)(cells[name], reader.delimiter) for name in select_counter_columns(cells)
        }
        for name, value in values.items():
            column = self.cores.setdefault(reader.stream, {}).setdefault(name, [])
            column.append(np.nan if value is None else value)

    def _sum_counters(self, output: ParserOutput) -> Quotients:
        """Sum each counter over the cores. `PipeUtilization` overrides the pipe columns that `Memory` repeats."""
        duration_ns = float(_Launch(*self.launches[0]).duration_ns)
        totals: Quotients = {}
        for stream in sorted(self.cores, key=lambda name: name.startswith("Pipe")):
            values = {name: np.array(column) for name, column in self.cores[stream].items()}
            durations = np.full(len(next(iter(values.values()))), duration_ns / 1000)
            measures, impossible = CounterReader(has_row_per_core=True).compute_quotients(values, durations)
            if impossible.any():
                output.dropped_records[IMPOSSIBLE_COUNTERS] += int(impossible.sum())
            for measure, (numerator, denominator) in measures.items():
                totals[measure] = numerator.sum(keepdims=True), denominator.sum(keepdims=True)
                if measure.family == "cube_utilization" and denominator.any():
                    ratio = numerator.sum() / denominator.sum()
                    totals[measure] = np.array([ratio * duration_ns]), np.array([duration_ns])
            if stream.startswith("Pipe") and not impossible.any():
                totals |= _compute_imbalance(values)
        return totals


def _compute_imbalance(values: dict[str, Floats]) -> Quotients:
    """Return the maximum and mean cycles per core, for the core type with the highest maximum."""
    cycles = {
        core: column[column > 0]
        for core, name in (("cube", "aic_total_cycles"), ("vector", "aiv_total_cycles"))
        if (column := values.get(name)) is not None and np.count_nonzero(column > 0) > 1
    }
    longest = sorted(cycles.items(), key=lambda item: item[1].max())[-1:]
    return {
        CounterKey("imbalance", core): (core_cycles.max(keepdims=True), core_cycles.mean(keepdims=True))
        for core, core_cycles in longest
    }


def _parse_launch(cells: dict[str, str], delimiter: str) -> _Launch:
    """Return the launch that a basic info row describes, with its duration in nanoseconds. Raises `ValueError`."""
    device, blocks, mix_blocks = (
        parse_integer(cells.get(name, ""), delimiter) or 0
        for name in (columns.DEVICE, columns.BLOCKS, columns.MIX_BLOCKS)
    )
    if min(device, blocks, mix_blocks) < 0 or device >= MAX_DEVICES or not cells.get(columns.NAME):
        raise ValueError(
            f"the kernel name is empty, a block count is negative, or the device is not 0 to {MAX_DEVICES - 1}"
        )
    duration_ns = round(parse_duration_us(cells.get(columns.DURATION, ""), delimiter) * 1000)
    if duration_ns < 0:
        raise ValueError(NEGATIVE_DURATION)
    cores = cells.get(columns.OP_TYPE, "").lower()
    return _Launch(cells[columns.NAME], cores, device, duration_ns, blocks, mix_blocks)


def _build_batch(launch: _Launch, counters: Quotients) -> Batch:
    op = Op(ExecutionKind.KERNEL, launch.name, "", _TASK_TYPES.get(launch.cores, ""), binary=launch.name)
    extra_columns: dict[str, Any] = {"blocks": np.array([launch.blocks]), "counters": counters or None}
    batch = create_plain_batch(DeviceInfo(launch.device), [op], [0], [0], [launch.duration_ns], 0, **extra_columns)
    cells = columns.format_batch_cells(batch) | {columns.START: [NOT_AVAILABLE], columns.WAIT: [NOT_AVAILABLE]}
    cells |= {columns.BLOCKS: [str(launch.blocks)], columns.MIX_BLOCKS: [str(launch.mix_blocks)]}
    return replace(batch, cells=lambda: {name: cells[name] for name in _COLUMNS})
