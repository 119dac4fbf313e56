"""Parses the swim-lane records of PyPTO's JIT, which its runtime writes once per launch."""

import hashlib
import re
from collections.abc import Callable
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.base import Diagnostic, Discontinuity, FileMatch, Parser, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.benchmark_result import TEXT_CHUNK_BYTES, create_retraction
from proftail.parsers.benchmarks.pypto import results
from proftail.parsers.benchmarks.pypto.clock import TickRate
from proftail.parsers.benchmarks.pypto.fields import (
    VALUE_ERRORS,
    JsonFile,
    compute_timing_identity,
    require_integer,
    sanitize_name,
)
from proftail.parsers.benchmarks.pypto.join import join_launch
from proftail.parsers.benchmarks.pypto.program import Program
from proftail.parsers.benchmarks.pypto.timing import KEY, LANE, MAX_LANES, MAX_TASKS, Launch
from proftail.parsers.benchmarks.pypto.topology import MAX_ROWS, Topology
from proftail.parsers.state import State
from proftail.parsers.text.json_stream import CONTAINER_END

_RECORDS_FILE = re.compile(r"(l2|chip)_swimlane_records\.json")
_NAME_MAP_FILE = re.compile(r"name_map.*\.json")
_DIRECTORY = re.compile(r"(?:_jit_)?(.+)_\d{8}_\d{6}")
_TASKS_PATH, _CLOCK_PATH, _CORES_PATH = ".aicore_tasks", ".metadata.clock_freq_hz", ".metadata.core_types"
_DEPENDENCIES_FILE = "deps.json"


class _SwimlaneRecords(JsonFile):
    SAVED = ("json", "parts", "hertz", "core_types", "closed")
    PATHS = (_CLOCK_PATH, _CORES_PATH, f"{_TASKS_PATH}[]")

    def reset_state(self) -> None:
        super().reset_state()
        self.parts: list[NDArray[np.uint64]] = []  # Chunks of `Launch.tasks`.
        self.hertz = 0
        self.core_types: list[str] = []
        self.closed = False  # Whether the task array has ended.

    @property
    def task_count(self) -> int:
        return sum(map(len, self.parts))

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Parse the buffered clock rate, core types and up to `MAX_TASKS` tasks. Report invalid values in `output`."""
        tasks: list[tuple[int, int, int, int]] = []
        capacity = MAX_TASKS - self.task_count
        for path, value in self.json.read_values(output, progress):
            try:
                if value is CONTAINER_END:
                    self.closed |= path == _TASKS_PATH
                elif path == _CLOCK_PATH:
                    self.hertz = require_integer(value, 1)
                elif path == _CORES_PATH:
                    self.core_types = [sanitize_name(core).upper() for core in value[:MAX_LANES]]
                elif len(tasks) < capacity:
                    core, token, _, start, end = (require_integer(cell, 0, 2**64) for cell in value[:5])
                    tasks.append(
                        (token, start, require_integer(end, start, 2**64), require_integer(core, 0, MAX_LANES))
                    )
                else:
                    self.json.reject_value(output, f"more than {MAX_TASKS} tasks", "over_limit")
            except VALUE_ERRORS:
                self.json.reject_value(output, f"{path[1:]} has a value that is missing or out of range")
        if tasks:
            self.parts.append(np.array(tasks, np.uint64))
            output.record_count += len(tasks)

    def build_launch(self) -> Launch:
        """Return the launch. A task can run one function per core type, so each key's low bit marks a vector core."""
        tasks = np.concatenate(self.parts)
        lanes = self.core_types + ["AIV"] * (int(tasks[:, LANE].max()) + 1 - len(self.core_types))
        is_vector = np.array([core != "AIC" for core in lanes], np.uint64)
        tasks[:, KEY] = 2 * tasks[:, KEY] + is_vector[tasks[:, LANE]]
        return Launch(tasks=tasks, core_types=lanes, simulated=False, implied_rate=None)


class _Dependencies(JsonFile):
    SAVED = ("json", "functions")
    PATHS = (".tasks[]",)

    def reset_state(self) -> None:
        super().reset_state()
        self.functions: dict[int, int] = {}  # Function ids by the keys of `_SwimlaneRecords.build_launch`.

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Parse the buffered tasks into `functions`, which maps task keys to function ids. Report invalid tasks in
        `output`.
        """
        for _, task in self.json.read_values(output, progress):
            if task is not CONTAINER_END and len(self.functions) < MAX_ROWS:
                try:
                    key = 2 * require_integer(int(task["task_id"]), 0)
                    cube, vector, other = map(require_integer, task["kernel_ids"])
                except (*VALUE_ERRORS, OverflowError):
                    self.json.reject_value(output, "a task needs a task_id and three kernel_ids")
                    continue
                function_ids = {key: cube, key + 1: other if vector < 0 else vector}
                self.functions.update(item for item in function_ids.items() if item[1] >= 0)


class _NameMap(JsonFile):
    SAVED = ("json", "names")
    PATHS = (".callable_id_to_name",)

    def reset_state(self) -> None:
        super().reset_state()
        self.names: dict[str, str] = {}

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        for _, names in self.json.read_values(output, progress):
            if isinstance(names, dict):
                self.names = {sanitize_name(number): sanitize_name(text) for number, text in names.items()}


class JitParser(Parser):
    """Emits the launch once its directory is quiet, and again if its function names arrive later."""

    SOURCE = "pypto_jit"
    READ_BYTES = TEXT_CHUNK_BYTES
    REWRITES = True
    STATE_VERSION = 2
    SAVED = ("records", "dependencies", "name_map", "changed", "counted_digests")

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.records = _SwimlaneRecords(options, "records")
        self.dependencies = _Dependencies(options, "dependencies")
        self.name_map = _NameMap(options, "name_map")
        self.changed = False
        self.counted_digests: list[bytes] = []  # Of the last emitted launch's tasks, and of their names.
        files = (self.records, self.dependencies, self.name_map)
        self._files: dict[str, _SwimlaneRecords | _Dependencies | _NameMap] = {file.json.stream: file for file in files}

    @classmethod
    def upgrade_state(cls, state: State, version: int) -> State:
        """Return `state` upgraded from version 1, which recorded no digests."""
        return state | {"counted_digests": []}

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match a swim-lane records, dependencies or name map file. Its directory is the run."""
        if _RECORDS_FILE.fullmatch(path.name):
            return FileMatch(path.parent, "records", identity=compute_timing_identity(read_head()))
        if path.name == _DEPENDENCIES_FILE and b'"kernel_ids"' in read_head():
            return FileMatch(path.parent, "dependencies")
        if _NAME_MAP_FILE.fullmatch(path.name) and b'"callable_id_to_name"' in read_head():
            return FileMatch(path.parent, "name_map")
        return None

    def feed_bytes(self, stream: str, data: bytes) -> None:
        self._files[stream].feed_bytes(data)
        self.changed = True

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        self._files[stream].reset_state()

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Parse the buffered input. Return the launch's result once the changed files are quiet and fully read."""
        output, records = ParserOutput(), self.records
        for file in self._files.values():
            file.parse_available(output, read_status)
        if self.changed and read_status.quiet and not any(read_status.unread_bytes.values()):
            self.changed = False
            if records.closed and records.hertz and records.parts:
                self._emit_launch(output)
        return output

    @property
    def pending_count(self) -> int:
        return self.changed + sum(file.json.is_pending for file in self._files.values())

    @property
    def buffered_bytes(self) -> int:
        texts = sum(file.json.buffered_bytes for file in self._files.values())
        return texts + 32 * self.records.task_count + 100 * len(self.dependencies.functions)

    def get_empty_reason(self) -> str:
        if self.records.parts:
            return "its swim-lane records are truncated, or have no clock_freq_hz"
        return "it has no PyPTO task timings: run the kernel with its swim-lane switched on"

    def _emit_launch(self, output: ParserOutput) -> None:
        """Join the tasks with their function names, and append the result to `output` after a retraction of the
        previous one.
        """
        launch, topology, names = self.records.build_launch(), Topology(self.options), self.name_map.names
        topology.add_rows(
            {
                key: topology.intern_site(("", names.get(str(function_id)) or f"func_{function_id}"))
                for key, function_id in self.dependencies.functions.items()
            }
        )
        rate = TickRate(self.records.hertz / 1e6, "records")
        directories = filter(None, map(_DIRECTORY.match, reversed(self.run.parts[-4:])))
        program = next((sanitize_name(directory[1]) for directory in directories), "")
        joined = join_launch(launch, topology, Program(self.options, ""), rate)
        fingerprint = hashlib.blake2b(launch["tasks"].tobytes(), digest_size=16).digest()
        function_names = ascii([group.function for group in joined.groups])
        names_digest = hashlib.blake2b(function_names.encode(), digest_size=16).digest()
        if self.counted_digests[:1] == [fingerprint] and self.counted_digests[1] != names_digest:
            message = "function names arrived after a launch was counted, so its counters have no names"
            output.diagnostics.append(Diagnostic("came_late", message))
            output.dropped_records["came_late"] += 1
        self.counted_digests = [fingerprint, names_digest]
        result = results.build_result(joined._replace(program=program), fingerprint, _DEPENDENCIES_FILE)
        output.results += [create_retraction(results.SOURCE), result]
