"""Decodes the host's streams into tables, and buffers the records until a task has used them."""

from collections.abc import Callable

import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import files, layouts
from proftail.parsers.msprof.enums import COMMUNICATION_DTYPES
from proftail.parsers.msprof.framing import (
    MAX_TICK,
    RecordFramer,
    Records,
    count_dropped,
    filter_records,
    select_records,
)
from proftail.parsers.msprof.host import graph_ops
from proftail.parsers.msprof.host.calls import HostCallAggregator
from proftail.parsers.msprof.host.dictionaries import compute_name_hash
from proftail.parsers.msprof.host.graph_ops import GraphOps
from proftail.parsers.msprof.host.operands import MAX_TENSOR_BYTES, OperandStore
from proftail.parsers.msprof.layouts import RecordLayout
from proftail.parsers.msprof.watermarks import StreamWatermarks
from proftail.parsers.state import Stateful
from proftail.parsers.tensors import get_element_bits
from proftail.parsers.transfers import COPY_TASK_NAMES, RDMA_PAYLOAD, SDMA_TRANSPORT

_COPY_TASK_HASHES = np.array([compute_name_hash(name) for name in COPY_TASK_NAMES], np.uint64)
_MAX_OPEN_EVENTS = 4096
_DPU_DEVICE_TYPE = 1  # In the top four bits of a task's device word. Other values identify a scheduler.
_BYTES_PER_ELEMENT = np.array([get_element_bits(COMMUNICATION_DTYPES.get(n, "")) // 8 for n in range(256)])


class HostRecordTable(ColumnTable):
    """The columns that every host record has. Records are joined only by thread and time."""

    thread = IntColumn()
    time = IntColumn()
    static = IntColumn()  # From an `unaging` stream.


class CallRecords(HostRecordTable):
    end = IntColumn()
    item = IntColumn()
    type = IntColumn()
    claimed = IntColumn()  # A task inside it has been described.


class TaskRecords(HostRecordTable):
    device = IntColumn()
    stream = IntColumn()
    task = IntColumn()  # With the flip count in its upper half.
    type = IntColumn()
    binary = IntColumn()
    blocks = IntColumn()  # With the mix block count in the upper half; -1 if the record has none.


class NamedRecords(HostRecordTable):
    name = IntColumn()


class NodeRecords(NamedRecords):
    task_type = IntColumn()
    op_type = IntColumn()
    blocks = IntColumn()  # The mix ratio is in the upper half.
    op_flag = IntColumn()


class TensorRecords(NamedRecords):
    """Up to five of an operator's tensors."""

    key = IntColumn()
    count = IntColumn()
    sizes = IntColumn(2)


class ContextRecords(NamedRecords):
    """An operator's sub-task ids from `first` to `last`."""

    first = IntColumn()
    last = IntColumn()


class GroupRecords(HostRecordTable):
    group = IntColumn()
    payload = IntColumn()


class LinkRecords(HostRecordTable):
    """The link of one task or sub-task of a collective. The other columns are those of `LinkTasks`."""

    context = IntColumn()
    plane = IntColumn()
    local_index = IntColumn()
    remote_index = IntColumn()
    size_bytes = IntColumn()
    link_type = IntColumn()
    is_copy = IntColumn()
    is_payload = IntColumn()


def _get_common_columns(records: Records, static: bool) -> dict[str, Ints | Records | bool]:
    return {"thread": records["thread"], "time": records["time"], "static": static}


class HostRecords(Stateful):
    """The buffered host records, with one table per record type."""

    _SAVED_LAUNCH_TABLES = (
        *("steps", "nodes", "pieces", "contexts", "step_contexts"),
        *("collective_ops", "collective_tasks"),
    )
    LAUNCH_TABLES = (*_SAVED_LAUNCH_TABLES, "link_tasks")
    SAVED = (
        *_SAVED_LAUNCH_TABLES,
        *("launches", "models", "tasks", "graph_tasks", "graph_ops", "graph_streams"),
        *("graph_origins", "communicators", "scheduled_streams", "open_events", "expanded", "calls"),
        "uses_v2_tasks",
    )

    def __init__(
        self, operands: OperandStore, watermarks: StreamWatermarks, calls: HostCallAggregator, reads_links: bool
    ) -> None:
        self.reads_links = reads_links
        self.link_tasks = LinkRecords()  # Empty unless `reads_links`.
        self._operands, self._watermarks, self.calls = operands, watermarks, calls
        self.tasks, self.graph_tasks = TaskRecords(), TaskRecords()  # Not described yet.
        self.launches, self.models = CallRecords(), CallRecords()
        self.steps = CallRecords()  # The steps of collectives.
        self.nodes, self.pieces = NodeRecords(), TensorRecords()
        self.contexts, self.step_contexts = ContextRecords(), ContextRecords()
        self.collective_ops, self.collective_tasks = GroupRecords(), GroupRecords()
        self.graph_ops = GraphOps()
        self.graph_streams: dict[int, int] = {}  # The model id, by device and stream.
        self.graph_origins: dict[int, int] = {}  # The captured stream, by device and stream.
        # A communicator's group, by the stream of its AI CPU kernels and by the streams that they enqueue tasks on.
        self.communicators: dict[int, int] = {}
        self.scheduled_streams: dict[int, int] = {}
        # The begin times of intervals whose end event has not arrived.
        self.open_events: dict[tuple[int, ...], int] = {}
        self.expanded: bool | None = None
        self.uses_v2_tasks = False  # The task streams hold `task_track_v2` records.

    def feed_bytes(self, stream: str, data: bytes, framer: RecordFramer, output: ParserOutput) -> None:
        """Decode `data` into the table of `stream`, and advance its watermark. Count an unused stream as skipped
        bytes.
        """
        kind = files.to_aging_stream(stream)
        if kind == files.VARIABLE_GRAPH_OPS:
            ops, framer.carry = graph_ops.split_variable_records(framer.carry + data, output)
            self.graph_ops += graph_ops.build_op_table(ops, self._operands)
        elif kind in _DECODERS:
            layout, decode = _DECODERS[kind]
            if kind == files.TASKS and self.uses_v2_tasks:
                layout = layouts.TASK_TRACK_V2
            field = "begin" if kind == files.API else "time"
            records = framer.split_records(data, layout, output)
            records = filter_records(records, records[field] < MAX_TICK, "bad_timestamp", output)
            if len(records):
                # Use the last time, not the maximum, so that a corrupt record has no lasting effect.
                self._watermarks.latest_ticks[stream] = int(records[field][-1])
                decode(self, records, stream != kind, output)
        else:
            output.skipped_bytes["unused_stream"] += len(data)

    def _add_tasks(self, records: Records, static: bool, output: ParserOutput) -> None:
        """Append task `records` to `graph_tasks` if `static`, or else to `tasks`. Drop DPU tasks."""
        records = filter_records(records, records["device"] >> 12 != _DPU_DEVICE_TYPE, "dpu_task", output)
        tasks = TaskRecords.from_columns(
            len(records),
            **_get_common_columns(records, static),
            device=records["device"] & 0xFFF,
            stream=records["stream"],
            task=records["task"] | records["flip"].astype(np.int64) << 16,
            type=np.minimum(records["task_type"], 0xFFFF),
            binary=records["kernel"],
            blocks=-1,
        )
        if (has_blocks := records["data_len"] == layouts.TASK_TRACK_WITH_BLOCKS).any():
            has_blocks &= records["task_type"] != layouts.SIMT_TASK
            blocks = records["blocks"].astype(np.int64)
            tasks.blocks[has_blocks] = (blocks | blocks * (records["ratio"] & 7) << 32)[has_blocks]
        if static:
            self.graph_tasks += tasks
        else:
            self.tasks += tasks

    def _add_calls(self, records: Records, static: bool, output: ParserOutput) -> None:
        """Add API `records` to the host call totals, and append them by level to `launches`, `steps` or `models`."""
        records, begin, end = self._pair_call_events(records)
        self.calls.add_calls(records, begin, end)
        levels = records["level"].copy()
        for table, level in (
            ("launches", layouts.NODE_LEVEL),
            ("steps", layouts.COMMUNICATION_LEVEL),
            ("models", layouts.MODEL_LEVEL),
        ):
            level_records = select_records(records, is_selected := levels == level)
            fields = {name: level_records[name] for name in ("thread", "item", "type")}
            times = {"time": begin[is_selected], "end": end[is_selected]}
            added = CallRecords.from_columns(len(level_records), static=static, **times, **fields)
            setattr(self, table, getattr(self, table) + added)

    def _pair_call_events(self, records: Records) -> tuple[Records, Ints, Ints]:
        """Return the complete calls with their begin and end ticks. A pair of events forms one call."""
        begin, end = records["begin"].astype(np.int64), records["end"].astype(np.int64)
        for row in np.flatnonzero(records["end"] == layouts.EVENT_END).tolist():
            _, level, kind, thread, request, time, _, item = records[row].item()
            key = (level, thread, item, kind, request)
            if key in self.open_events:
                begin[row], end[row] = self.open_events.pop(key), time
            else:
                self.open_events[key] = time
                if len(self.open_events) > _MAX_OPEN_EVENTS:
                    del self.open_events[next(iter(self.open_events))]
        if (is_complete := (begin > 0) & (end > begin) & (end < MAX_TICK)).all():
            return records, begin, end
        return select_records(records, is_complete), begin[is_complete], end[is_complete]

    def get_model_intervals(self) -> CallRecords:
        """Return the model intervals, including those that have not ended, because their tasks cannot wait."""
        open_intervals = [
            (thread, begin, item & layouts.NONE)
            for (level, thread, item, *_), begin in self.open_events.items()
            if level == layouts.MODEL_LEVEL
        ]
        if not open_intervals:
            return self.models
        thread, begin, item = np.array(open_intervals).T
        return self.models + CallRecords.from_columns(
            len(open_intervals), thread=thread, time=begin, end=MAX_TICK, item=item
        )

    def _add_nodes(self, records: Records, static: bool, output: ParserOutput) -> None:
        fields = {name: records[name] for name in ("name", "task_type", "op_type", "blocks")}
        flag = records["op_flag"] != 0
        self.nodes += NodeRecords.from_columns(
            len(records), **_get_common_columns(records, static), **fields, op_flag=flag
        )

    def _add_pieces(self, records: Records, static: bool, output: ParserOutput) -> None:
        """Intern the tensors of `records` in the operand store, and append their keys and sizes to `pieces`."""
        records = filter_records(records, records["count"] <= layouts.TENSORS_PER_RECORD, "malformed", output)
        count = records["count"].astype(np.int64)
        key, sizes = self._operands.add_pieces(records["tensors"], count)
        self.pieces += TensorRecords.from_columns(
            len(records),
            **_get_common_columns(records, static),
            name=records["name"],
            key=key,
            count=count,
            sizes=sizes,
        )

    def _add_contexts(self, records: Records, static: bool, output: ParserOutput) -> None:
        """Append the communication id ranges of `records` to `step_contexts`, and each other context id to
        `contexts`.
        """
        records = filter_records(records, records["count"] <= layouts.CONTEXTS_PER_RECORD, "malformed", output)
        contexts = ContextRecords.from_columns(
            len(records), **_get_common_columns(records, static), name=records["name"]
        )
        ids, is_range = records["ids"], records["level"] == layouts.COMMUNICATION_LEVEL
        contexts.first[:], contexts.last[:] = ids[:, 0], ids[:, 1]
        self.step_contexts += contexts[is_range & (ids[:, 0] <= ids[:, 1]) & (ids[:, 1] <= 0xFFFF)]
        count = np.where(is_range, 0, records["count"])
        row, slot = np.nonzero(np.arange(count.max(initial=0)) < count[:, None])
        expanded_contexts = contexts[row]
        expanded_contexts.first[:] = expanded_contexts.last[:] = ids[row, slot]
        self.contexts += expanded_contexts[expanded_contexts.last <= 0xFFFF]

    def _add_collective_ops(self, records: Records, static: bool, output: ParserOutput) -> None:
        count = np.where(records["count"] < MAX_TENSOR_BYTES, records["count"], 0).astype(np.int64)
        payload = count * _BYTES_PER_ELEMENT[records["dtype"]]
        self.collective_ops += GroupRecords.from_columns(
            len(records), **_get_common_columns(records, static), group=records["group"], payload=payload
        )

    def _add_collective_tasks(self, records: Records, static: bool, output: ParserOutput) -> None:
        if self.reads_links:
            self.link_tasks += LinkRecords.from_columns(
                len(records),
                **_get_common_columns(records, static),
                **{name: records[name] for name in ("context", "plane", "link_type")},
                local_index=records["local_rank"],
                remote_index=records["remote_rank"],
                size_bytes=records["size"],
                is_copy=np.isin(records["name"], _COPY_TASK_HASHES) & (records["transport"] == SDMA_TRANSPORT),
                is_payload=records["rdma_type"] == RDMA_PAYLOAD,
            )
        # A fused task has one of these for each of its hundreds of sub-tasks.
        records = select_records(records, np.isin(records["context"], (0, layouts.NONE)))
        self.collective_tasks += GroupRecords.from_columns(
            len(records), **_get_common_columns(records, static), group=records["group"]
        )

    def _add_graph_ops(self, records: Records, static: bool, output: ParserOutput) -> None:
        decoded = [graph_ops.decode_record(record.tobytes()) for record in records.view("V256")]
        ops = [op for op in decoded if op]
        self.graph_ops += graph_ops.build_op_table(ops, self._operands)
        count_dropped(np.array([not op for op in decoded]), "malformed", output)

    def _add_graph_streams(self, records: Records, static: bool, output: ParserOutput) -> None:
        """Record the model id and origin of each graph stream that `records` create."""
        created = select_records(records, (records["status"] == 0) & (records["device"] < 256))
        keys = (created["device"].astype(np.int64) << 16 | created["stream"]).tolist()
        self.graph_streams.update(zip(keys, created["model"].tolist(), strict=True))
        self.graph_origins.update(zip(keys, created["origin"].tolist(), strict=True))

    def _add_communicators(self, records: Records, static: bool, output: ParserOutput) -> None:
        """Record the group of each communicator's stream, and of the streams that it schedules tasks on."""
        for record, group in zip(records, records["group"].astype(np.int64).tolist(), strict=True):
            self.communicators[int(record["stream"]) & 0xFFFF] = group
            target_streams = record["filled"][: record["count"]] & 0xFFFF
            self.scheduled_streams.update(dict.fromkeys(target_streams.tolist(), group))

    def _set_encoding(self, records: Records, static: bool, output: ParserOutput) -> None:
        self.expanded = bool(self.expanded or (records["expanded"] == 1).any())


_DECODERS: dict[str, tuple[RecordLayout, Callable[[HostRecords, Records, bool, ParserOutput], None]]] = {
    files.TASKS: (layouts.TASK_TRACK, HostRecords._add_tasks),
    files.API: (layouts.API, HostRecords._add_calls),
    files.NODES: (layouts.NODE_INFO, HostRecords._add_nodes),
    files.TENSORS: (layouts.TENSOR_INFO, HostRecords._add_pieces),
    files.CONTEXTS: (layouts.CONTEXT_INFO, HostRecords._add_contexts),
    files.COLLECTIVE_OPS: (layouts.HCCL_OP_INFO, HostRecords._add_collective_ops),
    files.COLLECTIVE_TASKS: (layouts.HCCL_INFO, HostRecords._add_collective_tasks),
    files.PADDED_GRAPH_OPS: (layouts.PADDED_GRAPH_OP, HostRecords._add_graph_ops),
    files.GRAPH_STREAMS: (layouts.CAPTURE_STREAM_INFO, HostRecords._add_graph_streams),
    files.COMMUNICATORS: (layouts.MC2_COMM_INFO, HostRecords._add_communicators),
    files.ID_ENCODING: (layouts.EXPAND_STREAM_SPEC, HostRecords._set_encoding),
}
