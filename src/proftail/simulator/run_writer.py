"""Writes one `PROF_*` directory, routing each record to its stream in the profiler's order."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.msprof import layouts
from proftail.simulator import step_markers
from proftail.simulator.collectives import ALGORITHM
from proftail.simulator.device_records import DeviceEncoder
from proftail.simulator.graph_records import encode_graph, get_graph_index
from proftail.simulator.host_calls import CallEncoder
from proftail.simulator.host_records import RECORD_TYPES, HostEncoder, build_host_records
from proftail.simulator.metadata_files import HOST_ORIGIN, ProfiledProcess
from proftail.simulator.model import EXECUTION, FIRST_TASK_NS, GRAPH_COUNT, Executions, JobModel
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import RuntimeTaskType, SimulatedOpKind, get_op_indexes, hash_name
from proftail.simulator.records import Records
from proftail.simulator.slices import SliceWriter, StorageLimiter
from proftail.simulator.truth import GroundTruth

_STOPPING_NS = 200_000


class SizeLimits(NamedTuple):
    """The chunk size, slice size and storage limit of a run, in bytes."""

    chunk_bytes: int
    slice_bytes: int
    storage_bytes: float


class Encoders(NamedTuple):
    """A job's ops and the encoders that all its runs on one host share."""

    op_table: OpTable
    host: HostEncoder
    calls: CallEncoder
    device: DeviceEncoder
    graph_model: JobModel | None = None  # The source of captured graphs.
    execution_dtype: np.dtype[np.void] = EXECUTION

    @classmethod
    def from_model(cls, model: JobModel) -> Encoders:
        arguments = model.job, model.catalog
        return cls(model.catalog, HostEncoder(*arguments), CallEncoder(*arguments), DeviceEncoder(*arguments), model)


class RunWriter:
    """Writes the run directory of one profiled process."""

    def __init__(
        self, root: Path, process: ProfiledProcess, encoders: Encoders, truth: GroundTruth, sizes: SizeLimits
    ) -> None:
        self.path = process.get_run_path(root)
        self._process, self._job, self._truth, self._sizes = process, process.job, truth, sizes
        self._catalog, self._host, self._calls, self._device, self._model, self._execution_dtype = encoders
        self._storage_limiters = {owner: StorageLimiter(sizes.storage_bytes) for owner in (None, *process.devices)}
        self._streams: dict[str, SliceWriter] = {}
        self._used_ops = np.full(len(self._catalog.ops), self._job.graph)
        self._written_names: set[str] = {""}
        types = RECORD_TYPES | self._calls.types
        if not self._process.cluster_groups:
            del types[RuntimeTaskType.RDMA_DB_SEND.name]  # A job on one host has no such tasks.
        self._types = "".join(f"{level}_{n}:{name}\n" for name, (level, n) in types.items())
        self._replayed: set[tuple[int, int]] = set()
        # Executions not yet in the task log on disk, and the offset at which each one's records end.
        self._unwritten: dict[int, tuple[Executions, NDArray[np.int64]]] = dict.fromkeys(
            process.devices, (np.empty(0, self._execution_dtype), np.empty(0, np.int64))
        )
        self._start_run()

    def _start_run(self) -> None:
        """Write the control files, and the records that precede the first step."""
        job = self._job
        self._process.write_start_files(self.path)
        if job.expanded_ids:
            spec = build_host_records(layouts.EXPAND_STREAM_SPEC, "expand_stream_spec", 1, time=HOST_ORIGIN, expanded=1)
            self._write_host_records("unaging", {"compact.expand_stream_spec": spec})
        self._write_host_records("unaging", self._host.encode_descriptions(self._build_graph_collectives()))
        for device in self._process.devices:
            if job.expansion == "aicpu" and job.level:
                self._write_host_records(
                    "unaging", {"additional.mc2_comm_info": self._host.encode_communicator(device)}
                )
            if not job.tidy:
                self._write_control_tasks(device, FIRST_TASK_NS // 4, {0: RuntimeTaskType.PROFILING_ENABLE}, [0])

    def write_tasks(self, tasks: Executions) -> None:
        """Write the host records, device records and step marks of this process's `tasks`. Track the tasks whose device
        records are still buffered.
        """
        tasks = self._select_rank_tasks(tasks)
        self._write_launches(tasks)
        for device in self._process.devices:
            device_tasks = tasks.compress(tasks["device"] == device)
            streams, end_offsets = self._device.encode_executions(device, device_tasks)
            self._write_device_records(device, streams)
            rows, offsets = self._unwritten[device]
            written = self._get_device_stream(device, "stars_soc").written_bytes
            self._unwritten[device] = (
                np.concatenate([rows[offsets > written], device_tasks[end_offsets > written]]),
                np.concatenate([offsets[offsets > written], end_offsets[end_offsets > written]]),
            )
        if self._job.step_marks:
            for device, step in tasks[tasks["ends_step"]][["device", "step"]].tolist():
                self._write_step_marker(device, step)

    def write_names(self) -> None:
        """Append the names used since the last call to the name dictionary, and the types on the first call."""
        tasks = (self._catalog.get_tasks(op) for op in np.flatnonzero(self._used_ops).tolist())
        used = [part.op for parts in tasks for _, part in parts]
        used += [self._catalog.ops[op] for op in np.flatnonzero(self._used_ops)]
        names = {ALGORITHM, *(n for op in used for n in (op.name, op.op_type, op.binary))}
        names.update(group.name for group in self._process.process_groups)
        lines = "".join(f"{hash_name(name)}:{name}\n" for name in sorted(names - self._written_names))
        dictionaries = {"additional.hash_dic": lines, "additional.type_info_dic": self._types}
        self._write_host_records("unaging", {name: text.encode() for name, text in dictionaries.items()})
        self._written_names |= names
        self._used_ops[:] = False
        self._types = ""

    def flush(self) -> None:
        self.write_names()
        for stream in self._streams.values():
            stream.flush()

    def close_slices(self) -> None:
        for stream in self._streams.values():
            stream.close_slice()

    def finish_run(self, now_ns: int) -> None:
        """Finish the run. HCCL writes the launches of collectives in graphs only at this point."""
        launches = self._calls.encode_calls(self._build_graph_collectives(), self._truth)
        self._write_host_records("unaging", {"api_event.data": launches})
        for device in () if self._job.tidy else self._process.devices:
            # The device's last task has no host record, as in most real captures.
            tasks = {4: RuntimeTaskType.PROFILING_DISABLE, 0xFFFF: RuntimeTaskType.FLIP_TASK}
            self._write_control_tasks(device, now_ns + _STOPPING_NS // 4, tasks, [4, 5])
            self._write_device_records(device, self._device.encode_final_records(device, now_ns + _STOPPING_NS // 2))
        self.flush()
        end_ns = now_ns + (1000 if self._job.tidy else _STOPPING_NS)
        self._process.write_end_files(self.path, end_ns)
        self.close_slices()
        self._process.write_framework_files(self.path, end_ns)

    def abort_run(self, queued: Executions) -> None:
        """Write the launches of `queued`, and remove executions with unwritten records from the ground truth."""
        self._write_launches(self._select_rank_tasks(queued))
        for device, (rows, offsets) in self._unwritten.items():
            self._truth.remove_executions(rows[offsets > self._get_device_stream(device, "stars_soc").written_bytes])

    def _select_rank_tasks(self, tasks: Executions) -> Executions:
        rank = self._process.rank
        return tasks if rank < 0 else tasks.compress(tasks["device"] == rank)

    def _write_launches(self, tasks: Executions) -> None:
        """Write the host records of the eager `tasks`, and the description of each graph at its first replay."""
        self._used_ops[get_op_indexes(tasks)] = True
        first = tasks[tasks["in_graph"] & (tasks["number"] == 0)]
        for graph in zip(first["device"].tolist(), get_graph_index(first["stream"]).tolist(), strict=True):
            if self._model and graph not in self._replayed:
                self._replayed.add(graph)
                self._write_host_records("unaging", encode_graph(self._model, self._host, *graph))
        eager = tasks.compress(~tasks["in_graph"])
        self._write_host_records("aging", self._host.encode_executions(eager))
        self._write_host_records("aging", {"api_event.data": self._calls.encode_calls(eager, self._truth)})

    def _build_graph_collectives(self) -> Executions:
        """Return the collectives of every graph on this process's devices."""
        if self._model is None:
            return np.empty(0, self._execution_dtype)
        graphs = range(min(self._job.shapes, GRAPH_COUNT))
        tasks = np.concatenate(
            [self._model.build_graph_tasks(d, graph) for d in self._process.devices for graph in graphs]
        )
        return tasks.compress(self._catalog.kind[get_op_indexes(tasks)] == SimulatedOpKind.COLLECTIVE)

    def _write_control_tasks(
        self, device: int, time_ns: int, launched: dict[int, RuntimeTaskType], executed_ids: list[int]
    ) -> None:
        self._write_host_records(
            "aging", {"compact.task_track": self._host.encode_control_tasks(device, time_ns, launched)}
        )
        self._write_device_records(
            device, {"stars_soc": self._device.encode_control_tasks(device, time_ns + 10_000, executed_ids)}
        )

    def _write_step_marker(self, device: int, number: int) -> None:
        """Write the mark of step `number` on `device`, as an mstx range or in the framework's trace."""
        step = self._truth.steps[device][number]
        if self._job.step_marks == "mstx":
            host, track = step_markers.encode_mstx_range(self._process, device, step)
            self._write_host_records("aging", {"additional.msproftx": host})
            self._get_device_stream(device, "ts_track").append_bytes(track)
            return
        path = self.path.parent / "FRAMEWORK" / "torch.op_range"
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(step_markers.encode_framework_range(self._process, device, step))

    def _write_host_records(self, aging_prefix: str, streams: Mapping[str, Records | bytes]) -> None:
        """Append to host streams. An array can be split between slices at a record boundary; `bytes` are not split."""
        for name, content in streams.items():
            key = f"host/data/{aging_prefix}.{name}"
            if key not in self._streams:
                limit = math.inf if name.endswith("capture_op_info") else self._sizes.slice_bytes
                unit = 1 << 40 if isinstance(content, bytes) else content.itemsize
                self._streams[key] = SliceWriter(self.path / key, self._storage_limiters[None], limit, unit)
            self._streams[key].append_bytes(content if isinstance(content, bytes) else _view_bytes(content))

    def _write_device_records(self, device: int, streams: dict[str, Records]) -> None:
        for name, records in streams.items():
            self._get_device_stream(device, name).append_bytes(_view_bytes(records))

    def _get_device_stream(self, device: int, name: str) -> SliceWriter:
        """Return the writer of the stream `name` of `device`, creating it on first use."""
        key = f"device_{device}/data/{name}.data.{device}"
        if key not in self._streams:
            # The profiler aligns only the task log's writes to records. Counter records straddle slices if the chunk
            # size is not a multiple of the record size.
            unit = layouts.STARS_TASK.size if name == "stars_soc" else 1
            self._streams[key] = SliceWriter(
                self.path / key, self._storage_limiters[device], self._sizes.slice_bytes, unit, self._sizes.chunk_bytes
            )
        return self._streams[key]


def _view_bytes(records: Records) -> memoryview:
    return records.view(np.uint8).data
