"""Encodes the API calls that the host makes around each launch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.layouts import COMMUNICATION_LEVEL, NODE_LEVEL
from proftail.simulator.collectives import StreamRole
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import HOST_TICK_NS, to_host_ticks
from proftail.simulator.model import Executions
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import RuntimeTaskType, SimulatedOpKind, get_op_indexes, hash_name
from proftail.simulator.records import Records, build_records, repeat_indexes
from proftail.simulator.truth import GroundTruth

ACL_LEVEL = 20000
LAUNCH, MASTER = (NODE_LEVEL, 5), (COMMUNICATION_LEVEL, layouts.MASTER_STEP)
_LEVELS = {ACL_LEVEL: "acl", NODE_LEVEL: "node", COMMUNICATION_LEVEL: "communication"}
_FIRST_ACL_TYPE = 327680

# In host ticks from the task's submission. Offsets before it are scaled up if the host is idle.
LAUNCH_BEGIN, LAUNCH_END, PART_END = -15, 30, 4
_FIRST_BEGIN, _LAST_END, _MAX_TIME_SCALE = -38, 35, 25
_SYNCHRONIZE = "aclrtSynchronizeStream"
_CONTROL_CALLS = {
    RuntimeTaskType.MEMCPY_ASYNC: "aclrtMemcpyAsync",
    RuntimeTaskType.EVENT_RECORD: "aclrtRecordEvent",
    RuntimeTaskType.EVENT_WAIT: "aclrtStreamWaitEvent",
    RuntimeTaskType.MODEL_EXECUTE: "aclmdlRIExecuteAsync",
}


class _Call(NamedTuple):
    level: int
    name: str  # As in the vendor's table of host calls.
    begin: int
    end: int
    item: str = ""


def get_thread_id(device: Any) -> Any:
    return 31_000 + device


def compute_host_times(job: Job, rows: Executions, ticks: Any) -> NDArray[np.int64]:
    """Return the host timestamps at `ticks` after each task's submission."""
    available_scale = (rows["free"] // HOST_TICK_NS - _LAST_END - 4) // -_FIRST_BEGIN
    time_scale = np.where(ticks < -2, available_scale.clip(1, _MAX_TIME_SCALE), 1)
    times: NDArray[np.int64] = to_host_ticks(job, rows["launch"]) + ticks * time_scale
    return times


class CallEncoder:
    """Encodes the host's API call records for launched tasks."""

    def __init__(self, job: Job, catalog: OpTable) -> None:
        self._job = job
        by_op = [list(_generate_calls(catalog, op)) for op in range(len(catalog.ops))]
        calls = [call for op_calls in by_op for call in op_calls]
        self._call_counts = np.array([len(op_calls) for op_calls in by_op])
        self._first_call = self._call_counts.cumsum() - self._call_counts
        acl = sorted({call.name for call in calls if call.level == ACL_LEVEL})
        self.types = {name: (ACL_LEVEL, _FIRST_ACL_TYPE + n) for n, name in enumerate(acl)}
        kinds = self.types | {"launch": LAUNCH}
        self._level, self._type = np.array([kinds.get(call.name, MASTER) for call in calls]).T
        self._begin, self._end = np.array([(call.begin, call.end) for call in calls]).T
        self._item = np.array([hash_name(call.item) for call in calls], np.uint64)
        self._is_synchronize = np.array([call.name == _SYNCHRONIZE for call in calls])
        self._keys = sorted({(_LEVELS[call.level], call.name) for call in calls})
        self._key = np.array([self._keys.index((_LEVELS[c.level], c.name)) for c in calls])

    def encode_calls(self, launched: Executions, truth: GroundTruth) -> Records:
        """Return each thread's call records in order of their end times, and add the calls to `truth`."""
        owner, call = repeat_indexes(self._call_counts[get_op_indexes(launched)])
        call += self._first_call[get_op_indexes(launched)][owner]
        is_called = ~self._is_synchronize[call] | launched["synced"][owner]
        owner, call = owner[is_called], call[is_called]
        now = compute_host_times(self._job, launched, 0)
        time_scale = ((compute_host_times(self._job, launched, _FIRST_BEGIN) - now) // _FIRST_BEGIN)[owner]
        begin, end = (
            now[owner] + ticks * np.where(ticks < -2, time_scale, 1) for ticks in (self._begin[call], self._end[call])
        )
        waits = np.flatnonzero(self._is_synchronize[call])
        wait_start = now[owner[waits]] - launched["free"][owner[waits]] // HOST_TICK_NS + _LAST_END + 2
        begin[waits] = np.minimum(wait_start + (end[waits] - wait_start) // 1000, end[waits] - 1)
        counts = np.bincount(self._key[call], minlength=len(self._keys))
        ticks = np.bincount(self._key[call], end - begin, len(self._keys))
        for key in np.flatnonzero(counts):
            truth.add_host_calls(self._keys[key], int(counts[key]), int(ticks[key]) * HOST_TICK_NS)
        return build_records(
            layouts.API,
            len(call),
            level=self._level[call],
            type=self._type[call],
            thread=get_thread_id(launched["device"])[owner],
            begin=begin,
            end=end,
            item=self._item[call],
        )


def _generate_calls(catalog: OpTable, index: int) -> Iterator[_Call]:
    """Yield the host calls that launch the op at `index`, in order of their end times."""
    op = catalog.ops[index]
    yield _Call(ACL_LEVEL, _SYNCHRONIZE, 0, _FIRST_BEGIN)
    launch = _Call(NODE_LEVEL, "launch", LAUNCH_BEGIN, LAUNCH_END, op.name)
    if op.kind == SimulatedOpKind.COLLECTIVE:
        for _, part in catalog.parts[index]:
            span = part.submit_ticks - 2, part.submit_ticks + PART_END
            if part.stream_role == StreamRole.CALLER:
                yield _Call(COMMUNICATION_LEVEL, part.op.name, *span, part.op.name)
            elif part.stream_role == StreamRole.COMMUNICATOR:
                yield _Call(NODE_LEVEL, "launch", *span, part.op.name)
        yield launch._replace(end=max(LAUNCH_END, span[1] + 2))
    elif op.kind == SimulatedOpKind.KERNEL:
        api = op.name.partition("_")[0] if op.name.startswith("aclnn") else ""
        if api:
            yield _Call(ACL_LEVEL, f"{api}GetWorkspaceSize", _FIRST_BEGIN, -28)
        yield _Call(ACL_LEVEL, "aclrtLaunchKernelWithHostArgs", -12, 10)
        yield launch
        if api:
            yield _Call(ACL_LEVEL, api, -22, _LAST_END)
    elif op.recorded and op.runtime in _CONTROL_CALLS:
        yield _Call(ACL_LEVEL, _CONTROL_CALLS[op.runtime], -12, 10)
