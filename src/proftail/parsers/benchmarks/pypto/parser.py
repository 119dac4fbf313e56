"""Incrementally parses a PyPTO output directory, whose timing file is overwritten by each launch."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import ClassVar

from proftail.parsers.base import Diagnostic, Discontinuity, FileMatch, Parser, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.benchmark_result import TEXT_CHUNK_BYTES, create_retraction
from proftail.parsers.benchmarks.pypto import results
from proftail.parsers.benchmarks.pypto.clock import PROVISIONAL_ORIGINS, MachineTrace, Swimlane, TickRateDetector
from proftail.parsers.benchmarks.pypto.fields import JsonFile, compute_timing_identity
from proftail.parsers.benchmarks.pypto.join import JoinedLaunch, join_launch
from proftail.parsers.benchmarks.pypto.program import Program
from proftail.parsers.benchmarks.pypto.timing import Launch, TimingFile
from proftail.parsers.benchmarks.pypto.topology import DynamicTopology, StaticTopology
from proftail.parsers.state import State

MAX_PENDING_LAUNCHES = 8
# PyPTO generates the swim-lane, which implies the tick rate, with a script that is slow for more tasks than this.
FAST_SWIMLANE_TASK_COUNT = 5000

# Each file's stream name is its file name.
_PROGRAM = "program.json"
_DYNAMIC_TOPOLOGY = "dyn_topo.txt"
_STATIC_TOPOLOGY = "topo.json"
_DYNAMIC_TIMING = "tilefwk_L1_prof_data.json"
_STATIC_TIMING = "tilefwk_prof_data.json"
_SIMULATED_TIMING = "_simulate.swim.json"
_SWIMLANE = "merged_swimlane.json"
_MACHINE_TRACE = "machine_trace_perf_data_0.json"  # Always the first of a series; one is enough.
_SIMULATOR_DIRECTORY = "CostModelSimulationOutput"
_TIMINGS = (_DYNAMIC_TIMING, _STATIC_TIMING, _SIMULATED_TIMING)
_UNAMBIGUOUS_NAMES = (*_TIMINGS, _DYNAMIC_TOPOLOGY, _SWIMLANE, _MACHINE_TRACE)
# Other programs use these file names too, so the content must have one of these markers.
_CONTENT_MARKERS = {_PROGRAM: (b'"entryhash"', b'"func_magicname"'), _STATIC_TOPOLOGY: (b'"funcName"',)}

_File = Program | DynamicTopology | StaticTopology | TimingFile | Swimlane | MachineTrace


class PyptoParser(Parser):
    """Emits one result per launch, once its task names and tick rate are available or overdue.

    If they arrive after that, the last launch is emitted again with the same fingerprint, which corrects its gauges
    without counting it twice.
    """

    SOURCE = results.SOURCE
    READ_BYTES = TEXT_CHUNK_BYTES
    REWRITES = True
    STATE_VERSION = 3
    SAVED: ClassVar[Mapping[str, str]] = {
        "program": "program",
        "dynamic_topology": "dynamic_topology",
        "static_topology": "static_topology",
        "clock": "clock",
        "dynamic_timing": "dynamic_timing",
        "static_timing": "static_timing",
        "simulated_timing": "simulated_timing",
        "waiting": "pending_launches",
        "provisional": "provisional",
        "provisional_facts": "provisional_inputs",
        "digests_folder": "hashes_directory_name",
    }

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.program = Program(options, _PROGRAM)
        self.dynamic_topology = DynamicTopology(options, _DYNAMIC_TOPOLOGY)
        self.static_topology = StaticTopology(options, _STATIC_TOPOLOGY)
        self.clock = TickRateDetector(options, _SWIMLANE, _MACHINE_TRACE)
        self.dynamic_timing = TimingFile(options, _DYNAMIC_TIMING)
        self.static_timing = TimingFile(options, _STATIC_TIMING)
        self.simulated_timing = TimingFile(options, _SIMULATED_TIMING)
        self.simulated_timing.simulated = True
        self.pending_launches: list[Launch] = []
        self.provisional: Launch | None = None  # The last launch, if it lacked names or a tick rate.
        self.provisional_inputs: list[str | int] = []
        # True after an upgrade from version 1, whose launches must keep their digests.
        self.hashes_directory_name = False
        self._files: dict[str, _File] = {
            _PROGRAM: self.program,
            _DYNAMIC_TOPOLOGY: self.dynamic_topology,
            _STATIC_TOPOLOGY: self.static_topology,
            _SWIMLANE: self.clock.swimlane,
            _MACHINE_TRACE: self.clock.machine_trace,
            _DYNAMIC_TIMING: self.dynamic_timing,
            _STATIC_TIMING: self.static_timing,
            _SIMULATED_TIMING: self.simulated_timing,
        }
        self._json = [file.json for file in self._files.values() if isinstance(file, JsonFile)]

    @classmethod
    def upgrade_state(cls, state: State, version: int) -> State:
        """Return `state` upgraded from `version` to the next version."""
        if version == 2:
            for key in ("dynamic_timing", "static_timing", "simulated_timing"):
                state[key] |= {"core_index": -1, "implied_rate": None}
            for launch in state["waiting"]:
                launch["implied_rate"] = None
            if state["provisional"]:  # Version 2 counted it at 50 ticks per microsecond.
                state["provisional"]["implied_rate"] = 50
            if state["provisional_facts"][:1] == ["assumed"]:
                state["provisional_facts"][0] = "core_indexes"
            return state
        for launch in filter(None, (*state["waiting"], state["provisional"])):
            del launch["seen_at"]
        return state | {"digests_folder": True}

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match a PyPTO output file by its name, and by its content if the name is ambiguous. Its output directory is
        the run.
        """
        name, directory = path.name, path.parent
        if directory.name == _SIMULATOR_DIRECTORY:
            return FileMatch(directory.parent, name) if name == _SIMULATED_TIMING else None
        if name in _CONTENT_MARKERS:
            start = read_head()
            return FileMatch(directory, name) if any(marker in start for marker in _CONTENT_MARKERS[name]) else None
        if name in (_DYNAMIC_TIMING, _STATIC_TIMING):
            return FileMatch(directory, name, identity=compute_timing_identity(read_head()))
        return FileMatch(directory, name) if name in _UNAMBIGUOUS_NAMES else None

    def feed_bytes(self, stream: str, data: bytes) -> None:
        self._files[stream].feed_bytes(data)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        if cause is Discontinuity.GAP and stream == _DYNAMIC_TOPOLOGY:
            self.dynamic_topology.lines.reset_stream(cause)
        else:
            self._files[stream].reset_state()

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Parse the buffered input, and return the results of the launches that are ready to join. Correct a
        provisional result once its names or tick rate arrive.
        """
        output = ParserOutput()
        # A directory with this launch rate never becomes overdue.
        if len(self.pending_launches) >= MAX_PENDING_LAUNCHES:
            self.program.parse_available(output, read_status._replace(quiet=True, overdue=True))
        for file in self._files.values():
            if not isinstance(file, TimingFile):
                file.parse_available(output, read_status)
            elif launch := file.parse_available(output, read_status):
                # Copying sets the modification time last, so the same launch can be read twice.
                tasks = launch["tasks"].tobytes()
                if self.pending_launches and self.pending_launches[-1]["tasks"].tobytes() == tasks:
                    self.pending_launches.pop()
                self.pending_launches.append(launch)
        while self.pending_launches and (joined := self._join_if_due(read_status)):
            launch = self.pending_launches.pop(0)
            is_reread = self.provisional and self.provisional["tasks"].tobytes() == launch["tasks"].tobytes()
            if is_reread and self._get_join_inputs(launch) != self.provisional_inputs:
                self._correct_provisional_launch(output)
            else:
                self._emit_launch(output, launch, joined)
        if not self.pending_launches and self._are_names_parsed(read_status):
            self._correct_provisional_launch(output)
        return output

    @property
    def pending_count(self) -> int:
        unfinished = sum(stream.is_pending for stream in self._json)
        return unfinished + sum(len(launch["tasks"]) for launch in self.pending_launches)

    @property
    def buffered_bytes(self) -> int:
        timings = (self.dynamic_timing, self.static_timing, self.simulated_timing)
        tasks = [launch["tasks"] for launch in (*self.pending_launches, self.provisional) if launch]
        arrays = [*tasks, *(part for timing in timings for part in timing.parts)]
        texts = sum(stream.buffered_bytes for stream in self._json)
        names = 200 * self.program.entry_count + 12 * len(self.dynamic_topology.keys)
        return texts + names + sum(array.nbytes for array in arrays)

    def get_empty_reason(self) -> str:
        return "it has no PyPTO task timings: run the kernel with runtime_debug_mode=1"

    def _are_names_parsed(self, progress: ReadStatus) -> bool:
        """Return whether the existing program and topology files are fully parsed or have timed out."""
        streams = (_PROGRAM, _DYNAMIC_TOPOLOGY, _STATIC_TOPOLOGY)
        is_open = self.program.json.is_pending or self.static_topology.json.is_pending
        return not is_open and not any(map(progress.unread_bytes.get, streams))

    def _join_launch(self, launch: Launch) -> JoinedLaunch:
        topology = self.dynamic_topology if self.dynamic_topology.sites else self.static_topology
        return join_launch(launch, topology, self.program, self.clock.detect_rate(launch))

    def _join_if_due(self, progress: ReadStatus) -> JoinedLaunch | None:
        """Join the oldest pending launch, or return None while its names or tick rate may still arrive."""
        launch = self.pending_launches[0]
        if len(self.pending_launches) > MAX_PENDING_LAUNCHES:
            return self._join_launch(launch)
        if not self._are_names_parsed(progress):
            return None
        is_overdue = progress.overdue or progress.complete
        has_names = self.static_topology.sites or (self.dynamic_topology.sites and self.program.entry_count)
        if not (has_names or is_overdue):
            return None
        # PyPTO has written all of a launch's files by the time that it starts the next.
        are_files_final = progress.quiet or len(self.pending_launches) > 1
        if self.clock.detect_rate(launch).origin in PROVISIONAL_ORIGINS:
            unread = any(map(progress.unread_bytes.get, (_SWIMLANE, _MACHINE_TRACE)))
            is_swimlane_due = is_overdue or len(launch["tasks"]) <= FAST_SWIMLANE_TASK_COUNT
            if unread or not are_files_final or not (is_swimlane_due or len(self.pending_launches) > 1):
                return None
        joined = self._join_launch(launch)
        return joined if are_files_final or not joined.undescribed_tasks else None

    def _get_join_inputs(self, launch: Launch) -> list[str | int]:
        """Return a value that changes when joining `launch` again could improve the result."""
        rows = len(self.dynamic_topology.keys) + len(self.static_topology.keys)
        return [self.clock.detect_rate(launch).origin, self.program.entry_count, rows]

    def _emit_launch(self, output: ParserOutput, launch: Launch, joined: JoinedLaunch) -> None:
        """Append the result of `launch` to `output`. Keep the launch as provisional if it lacks names or a reliable
        tick rate.
        """
        # A device's ticks never repeat. The simulator's repeat across directories, so the name is hashed too.
        directory = self.run.name * (launch["simulated"] or self.hashes_directory_name)
        digest = hashlib.blake2b(directory.encode(errors="replace"), digest_size=16)
        digest.update(launch["tasks"].tobytes())
        output.results.append(results.build_result(joined, digest.digest()))
        is_provisional = joined.undescribed_tasks or joined.rate.origin in PROVISIONAL_ORIGINS
        self.provisional = launch if is_provisional else None
        self.provisional_inputs = self._get_join_inputs(launch)

    def _correct_provisional_launch(self, output: ParserOutput) -> None:
        """Emit the provisional launch again if names or a tick rate have arrived since."""
        launch = self.provisional
        if launch is None or self._get_join_inputs(launch) == self.provisional_inputs:
            return
        joined = self._join_launch(launch)
        earlier_rate = launch["implied_rate"]
        if self.provisional_inputs[0] in PROVISIONAL_ORIGINS and joined.rate.ticks_per_us != earlier_rate:
            message = (
                f"the tick rate is {joined.rate.ticks_per_us:g} per us, but earlier launches were "
                f"counted {f'at {earlier_rate}' if earlier_rate else 'without their time'}: set --pypto-ticks-per-us"
            )
            output.diagnostics.append(Diagnostic("late_tick_rate", message, _SWIMLANE))
        rate_origin, *name_counts = self.provisional_inputs
        lacked_names = rate_origin not in PROVISIONAL_ORIGINS or 0 in name_counts
        if lacked_names and self._get_join_inputs(launch)[1:] != name_counts and not joined.undescribed_tasks:
            message = "task names arrived after a launch was counted, so its counters have no names"
            output.diagnostics.append(Diagnostic("came_late", message, _PROGRAM))
            output.dropped_records["came_late"] += 1
        output.results.append(create_retraction(self.SOURCE))  # The program's name may have changed.
        self._emit_launch(output, launch, joined)
