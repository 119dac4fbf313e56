"""Encodes the records that the host writes when it launches tasks in eager mode."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.layouts import COMMUNICATION_LEVEL, NODE_LEVEL, RUNTIME_LEVEL, RecordLayout
from proftail.simulator.collectives import ALGORITHM, GROUP
from proftail.simulator.host_calls import (
    LAUNCH,
    LAUNCH_BEGIN,
    LAUNCH_END,
    MASTER,
    PART_END,
    compute_host_times,
    get_thread_id,
)
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import HOST_ORIGIN, to_host_ticks
from proftail.simulator.model import COLLECTIVE_STREAM, CONTROL_STREAM, DEVICE_STREAM, Executions
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import (
    TOKENS,
    OpSpec,
    RuntimeTaskType,
    SimulatedOpKind,
    TensorSpec,
    get_op_indexes,
    hash_name,
)
from proftail.simulator.records import Records, TaskExpander, build_records, repeat_indexes, take_records

# The level and type of each kind of record, by its name in the type dictionary.
RECORD_TYPES = {
    "task_track": (RUNTIME_LEVEL, 802),
    "capture_stream_info": (RUNTIME_LEVEL, 803),
    "expand_stream_spec": (RUNTIME_LEVEL, 804),
    "capture_op_info": (RUNTIME_LEVEL, 805),
    "hccl_info": (COMMUNICATION_LEVEL, 0),
    "master": MASTER,
    "node_basic_info": (NODE_LEVEL, 0),
    "tensor_info": (NODE_LEVEL, 1),
    "context_id_info": (NODE_LEVEL, 4),
    "launch": LAUNCH,
    "hccl_op_info": (NODE_LEVEL, 10),
    "mc2_comm_info": (NODE_LEVEL, 12),
    **{runtime.name: (RUNTIME_LEVEL, runtime.value) for runtime in RuntimeTaskType},
}
_FP16 = 3  # The code of FP16 among the communication dtypes.
_MC2_INFO = RecordLayout(
    256,
    "magic:H@0 level:H@2 type:I@4 thread:I@8 time:Q@16 "
    "group:Q@24 ranks:I@32 rank:2I@36 stream:I@44 count:I@48 filled:I@52",
    layouts.HOST_MAGIC,
)


def build_host_records(layout: RecordLayout, kind: str, size: int, /, **fields: Any) -> Records:
    """Return `size` records of `layout`, with the level and type of `kind`."""
    level, number = RECORD_TYPES[kind]
    return build_records(layout, size, level=level, type=number, **fields)


def encode_blocks_word(op: OpSpec) -> int:
    return op.mix_ratio << 16 | op.blocks


def encode_tensor_words(tensor: TensorSpec, tokens: int) -> list[int]:
    shape = tensor.get_shape(tokens)
    return [tensor.is_output, tensor.format, tensor.dtype, *shape, *[0] * (8 - len(shape))]


class HostEncoder:
    """Encodes the host's task, operator and tensor records."""

    def __init__(self, job: Job, catalog: OpTable, expander: TaskExpander | None = None) -> None:
        self._job = job
        self._catalog = catalog
        column = catalog.build_column
        self._name = column(lambda op: hash_name(op.name), np.uint64)
        self._binary = column(lambda op: hash_name(op.binary), np.uint64)
        self._expander = expander or TaskExpander(catalog)
        self._recorded = column(lambda op: op.recorded)
        self._nested = column(lambda op: op.kind == SimulatedOpKind.COLLECTIVE_PART and op.name == op.op_type)
        self._runtime = column(lambda op: op.runtime)
        self._mixed = column(lambda op: op.mix_ratio > 0)
        self._elements = column(lambda op: op.elements)
        self._nodes = build_host_records(
            layouts.NODE_INFO,
            "node_basic_info",
            len(catalog.ops),
            name=self._name,
            task_type=column(lambda op: op.core or 0),
            op_type=column(lambda op: hash_name(op.op_type), np.uint64),
            blocks=column(encode_blocks_word),
        )
        self._prepare_tensors()

    def _prepare_tensors(self) -> None:
        """Build each op's tensor record templates, and mark the dimensions that take the token count."""
        tensors_per_record = layouts.TENSORS_PER_RECORD
        self._tensor_record_counts = self._catalog.build_column(lambda op: -(-len(op.tensors) // tensors_per_record))
        self._first_tensors = self._tensor_record_counts.cumsum() - self._tensor_record_counts
        ops, parts = repeat_indexes(self._tensor_record_counts)
        self._tensors = build_host_records(
            layouts.TENSOR_INFO, "tensor_info", len(ops), data_len=232, name=self._name[ops]
        )
        self._takes_tokens = np.zeros((len(ops), tensors_per_record), np.uint32)
        for row, (op, part) in enumerate(zip(ops, parts, strict=True)):
            tensors = self._catalog.ops[op].tensors[part * tensors_per_record :][:tensors_per_record]
            words = [word for tensor in tensors for word in encode_tensor_words(tensor, TOKENS)]
            self._tensors["count"][row] = len(tensors)
            self._tensors["tensors"][row, : len(words)] = words
            self._takes_tokens[row, : len(tensors)] = [t.dims[:1] == (TOKENS,) for t in tensors]

    def encode_executions(self, executions: Executions) -> dict[str, Records]:
        """Return records by stream name, excluding API calls. Each device has one host thread."""
        kernels = executions.compress(self._catalog.kind[get_op_indexes(executions)] == SimulatedOpKind.KERNEL)
        mixed = kernels[self._mixed[get_op_indexes(kernels)]]
        return {
            "compact.task_track": self.encode_task_tracks(executions),
            "additional.context_id_info": build_host_records(
                layouts.CONTEXT_INFO,
                "context_id_info",
                len(mixed),
                name=self._name[get_op_indexes(mixed)],
                count=1,
                **self._get_header_fields(mixed, LAUNCH_BEGIN, 1),
            ),
            **self.encode_descriptions(executions),
        }

    def encode_descriptions(self, executions: Executions) -> dict[str, Records]:
        """Return the operator descriptions by stream name.

        A collective is described when its launch ends, and a kernel when its launch begins.
        """
        kind = self._catalog.kind[get_op_indexes(executions)]
        owners = np.flatnonzero(kind == SimulatedOpKind.COLLECTIVE)
        collectives = executions[owners]
        streams = {
            "compact.hccl_op_info": build_host_records(
                layouts.HCCL_OP_INFO,
                "hccl_op_info",
                len(collectives),
                dtype=_FP16,
                algorithm=hash_name(ALGORITHM),
                count=self._elements[get_op_indexes(collectives)],
                group=hash_name(GROUP),
                **self._get_header_fields(collectives, LAUNCH_END),
            )
        }
        if not (self._job.level or executions["in_graph"].any()):
            return streams
        parts = self._expander.expand_tasks(collectives)
        nested = self._nested[get_op_indexes(parts.rows)]
        steps = self._recorded[get_op_indexes(parts.rows)] & ~nested
        streams["additional.hccl_info"] = build_host_records(
            layouts.HCCL_INFO,
            "hccl_info",
            int(steps.sum()),
            name=self._name[parts.rows["op"][steps]],
            group=hash_name(GROUP),
            **self._get_header_fields(parts.rows[steps], parts.submit_ticks[steps] + 2),
        )
        streams["additional.hccl_info"].view("<u4").reshape(-1, 64)[:, 17] = layouts.NONE  # Context.
        launched = np.flatnonzero((kind == SimulatedOpKind.KERNEL) | (kind == SimulatedOpKind.COLLECTIVE))
        rows, is_kernel = executions.take(launched), kind[launched] == SimulatedOpKind.KERNEL
        streams["additional.tensor_info"] = self._encode_tensor_infos(rows)
        times = compute_host_times(self._job, rows, np.where(is_kernel, LAUNCH_BEGIN, LAUNCH_END)) + is_kernel
        before = np.searchsorted(launched, owners[parts.owner[nested]])
        inner = parts.rows[nested]
        ends = compute_host_times(self._job, inner, parts.submit_ticks[nested] + PART_END)
        nodes = take_records(self._nodes, np.insert(rows["op"], before, inner["op"]))
        nodes["thread"] = get_thread_id(np.insert(rows["device"], before, inner["device"]))
        nodes["time"] = np.insert(times, before, ends)
        if not self._job.level:  # A captured graph's operators are described at any level.
            del streams["additional.hccl_info"]
        return streams | {"compact.node_basic_info": nodes}

    def encode_task_tracks(self, executions: Executions) -> Records:
        """Return a `task_track` record for each recorded task of `executions`, and a flip record where a task id
        wraps.
        """
        tasks = self._expander.expand_tasks(executions)
        flips, recorded = tasks.after_flip, self._recorded[get_op_indexes(tasks.rows)]
        task, copy = repeat_indexes(flips.astype(np.int64) + recorded)
        is_flip = flips[task] & (copy == 0)
        rows = tasks.rows.take(task)
        task_types, binaries = self._runtime[get_op_indexes(rows)], self._binary[get_op_indexes(rows)]
        return build_host_records(
            layouts.TASK_TRACK,
            "task_track",
            len(task),
            data_len=24,
            device=rows["device"],
            stream=rows["stream"],
            task=np.where(is_flip, 0, tasks.ids[task]),
            flip=tasks.wraps[task],
            task_type=np.where(is_flip, RuntimeTaskType.FLIP_TASK, task_types),
            kernel=binaries * ~is_flip,
            **self._get_header_fields(rows, tasks.submit_ticks[task] - is_flip),
        )

    def encode_control_tasks(self, device: int, nanoseconds: int, tasks: dict[int, RuntimeTaskType]) -> Records:
        """Return the `task_track` records of the profiler's own `tasks`, which are keyed by task id."""
        return build_host_records(
            layouts.TASK_TRACK,
            "task_track",
            len(tasks),
            thread=get_thread_id(device),
            data_len=24,
            time=to_host_ticks(self._job, nanoseconds + 100 * np.arange(len(tasks))),
            device=device,
            stream=CONTROL_STREAM,
            task=list(tasks),
            task_type=list(tasks.values()),
        )

    def encode_communicator(self, device: int) -> Records:
        """Return the record that identifies the streams of AI CPU expansion."""
        return build_host_records(
            _MC2_INFO,
            "mc2_comm_info",
            1,
            thread=get_thread_id(device),
            time=HOST_ORIGIN,
            group=hash_name(GROUP),
            ranks=self._job.devices,
            rank=device,
            stream=COLLECTIVE_STREAM,
            count=1,
            filled=DEVICE_STREAM,
        )

    def _encode_tensor_infos(self, launched: Executions) -> Records:
        """Return the tensor records of the `launched` executions, with their token counts filled into the shapes."""
        launch, part = repeat_indexes(self._tensor_record_counts[get_op_indexes(launched)])
        templates = self._first_tensors[get_op_indexes(launched)][launch] + part
        records = take_records(self._tensors, templates)
        records["thread"], records["time"] = (
            values[launch] for values in self._get_header_fields(launched, LAUNCH_BEGIN, 1).values()
        )
        tokens = self._catalog.tokens.astype(np.uint32)[launched["shape"]][launch]
        first_dims = records["tensors"][:, 3 :: layouts.TENSOR_WORDS]
        first_dims += self._takes_tokens[templates] * tokens[:, None]
        return records

    def _get_header_fields(self, rows: Executions, ticks: Any, extra_ticks: int = 0) -> dict[str, NDArray[Any]]:
        return {
            "thread": get_thread_id(rows["device"]),
            "time": compute_host_times(self._job, rows, ticks) + extra_ticks,
        }
