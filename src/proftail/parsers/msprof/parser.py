"""The parser of a raw run: routes each stream to its reader, and synchronises the host and device readers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import PurePath
from typing import ClassVar, NamedTuple

from proftail.common.arrays import group_rows
from proftail.parsers.base import (
    CHUNK_BYTES,
    BootInfo,
    Diagnostic,
    Discontinuity,
    FileMatch,
    Parser,
    ParserOptions,
    ParserOutput,
    ReadStatus,
    SourceKind,
)
from proftail.parsers.msprof import files, missing_data, upgrades
from proftail.parsers.msprof.device.batch_builder import STEP_COLUMN
from proftail.parsers.msprof.device.reader import DeviceReader
from proftail.parsers.msprof.files import ID_ENCODING, TASK_STREAM_ALIASES, TASKS, V1_TASK_STREAMS, to_unaging_stream
from proftail.parsers.msprof.framing import RecordFramer
from proftail.parsers.msprof.host.reader import HostReader
from proftail.parsers.msprof.host.step_marks import STEP_STREAMS
from proftail.parsers.msprof.metadata import (
    IDENTITY_FIELDS,
    ControlFiles,
    DeviceSetup,
    RunInitializer,
    RunSetup,
    read_boot,
    read_identity,
)
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.state import State

_COALESCE_SECONDS, _COALESCE_BYTES = 5.0, 2 * CHUNK_BYTES


class RawRunMetadata(NamedTuple):
    """The metadata that a raw run records."""

    chip: str  # Empty until the control files have been read.
    level: int | None
    devices: Sequence[DeviceSetup]
    stream_bytes: Mapping[str, int]
    ended: bool


class RawParser(Parser):
    SOURCE = "msprof"
    NUMBERED_PARTS = True
    SOURCE_KIND = SourceKind.RECORD
    STATE_VERSION = 3
    SAVED: ClassVar[dict[str, str]] = {"shared": "_context", "control": "_control", "host": "_host"}

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self._context = RunContext(run, options)
        self._watermarks = self._context.watermarks
        self._control = ControlFiles(self._watermarks)
        self._host = HostReader(self._context)
        self._reported: list[str] = []  # Keys of the diagnostics that were already reported.
        self._framers: dict[str, RecordFramer] = {}
        self._devices: dict[int, DeviceReader] = {}
        self._initializer = RunInitializer(self._control)
        self._ended: dict[str, bool] = {}  # Whether each directory has its `end_info` file.
        self._host_read_at = -math.inf
        self._output = ParserOutput()

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        file_match = files.match_raw_file(path) or files.match_framework_file(path, read_head)
        return file_match and file_match._replace(identity=read_identity(file_match.stream, read_head))

    @classmethod
    def get_identities(cls, stream_identities: Mapping[str, str]) -> Collection[str]:
        directories = files.get_directories(stream_identities)
        texts = (
            [name, *(stream_identities.get(f"{name}/{file}", "") for file in IDENTITY_FIELDS)] for name in directories
        )
        return [" ".join(parts) for parts in texts if all(parts)]

    @classmethod
    def upgrade_state(cls, state: State, version: int) -> State:
        return upgrades.upgrade_to_2(state) if version == 1 else upgrades.upgrade_to_3(state)

    def get_read_requests(self, read_status: ReadStatus) -> Mapping[str, int]:
        """Return the bytes to read next by stream: only control files until the run is set up, then sizes that keep the
        host and device streams in step.
        """
        self._update_status(read_status := self._select_task_streams(read_status))
        # Read devices first: a flush of the task log that is split across two read cycles costs two batches.
        unread = sorted(stream for stream, size in read_status.unread_bytes.items() if size)
        control = dict.fromkeys(filter(files.is_control, unread), CHUNK_BYTES)
        if control or not self._setup or self.fatal_error:
            return control
        if self._should_defer_read(read_status):
            return {}
        is_needed = any(device.needs_host for device in self._devices.values())
        take_tasks = not any(device.should_pause_host(is_needed) for device in self._devices.values())
        sizes = {
            stream: self._host.get_read_size(stream, take_tasks)
            if (device_id := files.get_device_id(stream)) is None
            else self._devices[device_id].get_read_size(stream, self._resolve_id_encoding())
            for stream in unread
        }
        if read_status.unread_bytes.get(files.OP_RANGES, 0) > CHUNK_BYTES * (not read_status.complete):
            sizes[files.OP_MARKS] = sizes[files.KERNEL_DETAILS] = 0  # They refer to the steps in OP_RANGES.
        if not self._has_v1_tasks(read_status):
            sizes |= dict.fromkeys(V1_TASK_STREAMS.values(), 0)  # They may have to replace the v1 streams.
        return {self._get_alias(stream): size for stream, size in sizes.items() if size}

    def feed_bytes(self, stream: str, data: bytes) -> None:
        """Count `data` as consumed, and route it to the control, framework, dictionary, host or device reader of
        `stream`.
        """
        stream = self._get_alias(stream)
        self._watermarks.consumed_bytes[stream] = self._watermarks.consumed_bytes.get(stream, 0) + len(data)
        if files.is_control(stream):
            self._control.feed_bytes(stream, data)
        elif stream in STEP_STREAMS or files.is_framework_stream(stream):
            self._feed_framework_stream(stream, data)
        elif stream.endswith(("hash_dic", "type_info_dic")):
            self._context.dictionaries.feed_bytes(stream, data, self._output)
            if stream.endswith("type_info_dic"):
                self._host.records.calls.add_types(data)
        else:
            framer = self._framers.setdefault(stream, RecordFramer())
            if (device_id := files.get_device_id(stream)) is None:
                self._host_read_at = self._watermarks.read_status.now
                self._host.records.feed_bytes(stream, data, framer, self._output)
            else:
                self._devices[device_id].feed_bytes(stream, data, framer, self._output)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        """Discard the partial content and records of `stream` in every reader, after a discontinuity."""
        stream = self._get_alias(stream)
        self._control.contents.pop(stream, None)
        self._context.framework_metadata.unfinished.pop(stream, None)
        self._context.dictionaries.reset_stream(stream, self._output)
        if stream in self._framers:
            self._framers[stream].discard_partial(self._output)
        for device in self._devices.values():
            device.reset_stream(stream, self._output)

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Describe the ready host tasks, join them with each device's executions, and return the batches, host calls
        and new diagnostics.
        """
        self._update_status(read_status := self._select_task_streams(read_status))
        output, self._output = self._output, ParserOutput()
        self._watermarks.refresh_incomplete_streams()
        if self._context.operands.needs_pruning:
            self._prune_operands()
        if self._setup and not self.fatal_error:
            self._dispatch_host_tasks(self._setup, output)
            ended = self._watermarks.is_final or (read_status.quiet and self.is_finished)
            is_final = ended and not self._host.pending_count and self._watermarks.is_drained(TASKS)
            for device_id in sorted(self._devices):
                self._devices[device_id].drain_output(is_final, output)
            builders = filter(None, (device.batch_builder for device in self._devices.values()))
            clocks = (builder.setup.clock for builder in builders)
            is_idle = read_status.quiet and not any(read_status.unread_bytes.values())
            self._host.records.calls.drain_output(self._setup.host_mhz, next(clocks, None), is_idle, is_final, output)
        if read_status.complete:
            for stream, framer in self._framers.items():
                if self._watermarks.is_drained(stream) and not files.is_framework_stream(stream):
                    framer.discard_partial(output)
        if read_status.quiet and self._has_read_control_files:
            output.diagnostics += self._initializer.get_diagnostics(read_status)
        output.diagnostics = [diagnostic for diagnostic in output.diagnostics if self._register_diagnostic(diagnostic)]
        return output

    def save_state(self) -> State:
        """Prune unused operands, and return the state of the parser, its framers and its device readers."""
        self._prune_operands()
        return {
            **super().save_state(),
            "reported": self._reported,
            "streams": list(self._watermarks.read_status.unread_bytes),
            "framers": {stream: framer.save_state() for stream, framer in self._framers.items()},
            "devices": {device_id: device.save_state() for device_id, device in self._devices.items()},
        }

    def restore_state(self, state: State) -> None:
        """Restore the parser, its framers and its device readers from `state`."""
        super().restore_state(state)
        self._reported = state["reported"]
        # These streams exist, and none is known to be drained.
        self._update_status(ReadStatus(dict.fromkeys(state["streams"], 1)))
        for stream, saved in state["framers"].items():
            self._framers.setdefault(stream, RecordFramer()).restore_state(saved)
        for device_id, saved in state["devices"].items() if self._setup else ():
            self._get_device_reader(device_id).restore_state(saved)

    @property
    def pending_count(self) -> int:
        if self.fatal_error:
            return 0
        return self._host.pending_count + sum(device.pending_count for device in self._devices.values())

    @property
    def buffered_bytes(self) -> int:
        devices = sum(device.buffered_bytes for device in self._devices.values())
        return devices + self._context.buffered_bytes + self._host.buffered_bytes

    @property
    def incomplete_reason(self) -> str:
        return "" if self.fatal_error else min(self._find_missing_data().values(), default="")

    @property
    def may_be_killed(self) -> bool:
        return self._find_missing_data().keys() <= missing_data.get_unflushed_streams(self._watermarks)

    @property
    def started_at(self) -> float:
        builders = filter(None, (device.batch_builder for device in self._devices.values()))
        return min((builder.setup.clock.start_unix_ns for builder in builders), default=0) / 1e9

    @property
    def is_finished(self) -> bool:
        return self._watermarks.has_ended

    @property
    def fatal_error(self) -> Diagnostic | None:
        return self._initializer.fatal_error

    @property
    def hostname(self) -> str | None:
        return self._control.hostname

    def get_boot(self) -> BootInfo | None:
        return read_boot(self._control.contents)

    @property
    def columns(self) -> Sequence[str] | None:
        if not self._watermarks.read_status.unread_bytes or not self._has_read_control_files:
            return None
        started = (device for device in self._devices.values() if device.batch_builder)
        names = list(dict.fromkeys(name for device in started for name in device.columns))
        return names + [STEP_COLUMN] * any(len(d.steps.spans) for d in self._devices.values())

    def get_metadata(self) -> RawRunMetadata:
        """Return the run's chip, profiler level, device setups, stream sizes in bytes, and whether it has ended."""
        consumed_bytes, unread = self._watermarks.consumed_bytes, self._watermarks.read_status.unread_bytes
        streams = filterfalse(files.is_framework_stream, {**consumed_bytes, **unread})
        builders = (device.batch_builder for _, device in sorted(self._devices.items()))
        return RawRunMetadata(
            self._setup.chip.name if self._setup else "",
            self._setup.level if self._setup else None,
            [
                replace(builder.setup, device=self._context.framework_metadata.annotate_device(builder.setup.device))
                for builder in builders
                if builder
            ],
            {stream: consumed_bytes.get(stream, 0) + unread.get(stream, 0) for stream in streams},
            self.is_finished,
        )

    def get_empty_reason(self) -> str:
        if self.fatal_error:
            return self.fatal_error.message
        if diagnostics := self._initializer.get_diagnostics(self._watermarks.read_status):
            return diagnostics[0].message
        return missing_data.get_empty_reason(self._context, self._devices.values())

    def _select_task_streams(self, read_status: ReadStatus) -> ReadStatus:
        """Return `read_status` with aliased stream names, once the run is known to have only `task_track_v2`."""
        records = self._host.records
        if not records.uses_v2_tasks:
            has_v2_tasks = any(map(read_status.unread_bytes.get, V1_TASK_STREAMS.values()))
            if (
                not has_v2_tasks
                or self._has_v1_tasks(read_status)
                or not (read_status.quiet or read_status.is_stream_idle(TASKS))
            ):
                return read_status
            records.uses_v2_tasks = True
        return read_status._replace(
            unread_bytes={
                TASK_STREAM_ALIASES.get(stream, stream): size for stream, size in read_status.unread_bytes.items()
            },
            is_stream_idle=lambda stream: read_status.is_stream_idle(TASK_STREAM_ALIASES.get(stream, stream)),
        )

    @staticmethod
    def _has_v1_tasks(read_status: ReadStatus) -> bool:
        return not read_status.unread_bytes.keys().isdisjoint(V1_TASK_STREAMS)

    def _get_alias(self, stream: str) -> str:
        """Translate between a stream's name on disk and its name in this parser, in either direction."""
        return TASK_STREAM_ALIASES.get(stream, stream) if self._host.records.uses_v2_tasks else stream

    def _find_missing_data(self) -> dict[str, str]:
        return missing_data.find_missing_data(self._watermarks, self._devices.values(), self._framers)

    def _feed_framework_stream(self, stream: str, data: bytes) -> None:
        """Parse `data` as step marks or framework metadata, and mark every device as dirty."""
        if stream in STEP_STREAMS:
            framer = self._framers.setdefault(stream, RecordFramer())
            self._context.step_marks.feed_bytes(stream, data, framer, self._output)
        else:
            self._context.framework_metadata.feed_bytes(stream, data)
        for device in self._devices.values():
            device.mark_dirty()

    def _should_defer_read(self, read_status: ReadStatus) -> bool:
        """Return whether to defer reading. A live job writes continuously, and fewer reads are cheaper.

        Reads are deferred only while no executions are pending.
        """
        return (
            not (read_status.quiet or self.is_finished)
            and 0 <= read_status.now - self._host_read_at < _COALESCE_SECONDS
            and sum(read_status.unread_bytes.values()) < _COALESCE_BYTES
            and not any(device.has_unemitted_rows for device in self._devices.values())
        )

    @property
    def _has_read_control_files(self) -> bool:
        return self._watermarks.is_drained(*filter(files.is_control, self._watermarks.read_status.unread_bytes))

    @property
    def _is_host_awaited(self) -> bool:
        return any(device.awaits_host for device in self._devices.values())

    def _update_status(self, read_status: ReadStatus) -> None:
        """Store `read_status`, and initialise the run and the devices whose control files are ready."""
        if read_status.unread_bytes.keys() != self._watermarks.read_status.unread_bytes.keys():
            directories = files.get_directories(read_status.unread_bytes)
            self._ended = {name: f"{name}/end_info" in read_status.unread_bytes for name in directories}
            self._watermarks.has_ended = bool(self._ended) and all(self._ended.values())
        self._watermarks.read_status = read_status
        self._initializer.try_initialize_run(read_status)
        if not self._setup:
            return
        self._watermarks.ticks_per_second = self._setup.host_mhz * 1e6
        self._context.descriptions.level = self._setup.level
        for device_id in map(files.get_device_id, self._ended):
            if device_id is None or self._get_device_reader(device_id).batch_builder:
                continue
            if setup := self._initializer.try_initialize_device(device_id):
                self._devices[device_id].start_reading(setup, self._output)

    @property
    def _setup(self) -> RunSetup | None:
        return self._initializer.setup

    def _get_device_reader(self, device_id: int) -> DeviceReader:
        """Return the reader of `device_id`, creating it on first use."""
        assert self._setup
        if device_id not in self._devices:
            self._devices[device_id] = DeviceReader(device_id, self._setup, self._context, self._host)
        return self._devices[device_id]

    def _resolve_id_encoding(self) -> bool:
        """Return whether the task id encoding is determined, and default it if its record has timed out.

        The wrong encoding would lose every mix kernel. Older releases write no encoding record.
        """
        assert self._setup
        records, waiting = self._host.records, self._watermarks
        if records.expanded is None and self._setup.chip.encodes_ids:
            # A copy may deliver the counters first, but they are unusable without a task log.
            logs = (device.log_stream for device in self._devices.values())
            is_needed = waiting.is_final or not waiting.read_status.unread_bytes.keys().isdisjoint(logs)
            if not (is_needed and waiting.is_idle(to_unaging_stream(ID_ENCODING))):
                return False
            records.expanded = False
        return waiting.is_drained(to_unaging_stream(ID_ENCODING))  # A late record overrides the default.

    def _dispatch_host_tasks(self, setup: RunSetup, output: ParserOutput) -> None:
        """Pass the host tasks that are ready to their device readers. Drop those with an invalid device id."""
        needed = self._is_host_awaited or self._watermarks.read_status.quiet
        entries = self._host.describe_tasks(setup, needed, output)
        for device_id, rows in group_rows(entries.device):
            device_entries = entries if len(rows) == len(entries) else entries[rows]
            if device_id in self._devices or device_id < files.MAX_DEVICES:
                self._get_device_reader(device_id).add_entries(device_entries)
            else:
                output.dropped_records["malformed"] += len(device_entries)

    def _register_diagnostic(self, diagnostic: Diagnostic) -> bool:
        """Record the reason and stream of `diagnostic`, and return whether they are new."""
        key = f"{diagnostic.reason} {diagnostic.stream}"
        if key in self._reported:
            return False
        self._reported.append(key)
        return True

    def _prune_operands(self) -> None:
        readers: list[HostReader | DeviceReader] = [self._host, *self._devices.values()]
        self._context.operands.retain_keys(keys for reader in readers for keys in reader.get_operand_keys())
