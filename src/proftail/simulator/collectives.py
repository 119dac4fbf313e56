"""The tasks that make up a collective, for each HCCL expansion mode."""

import enum
import re
from typing import Literal, NamedTuple

from proftail.simulator.ops import OpCoreType, OpSpec, RuntimeTaskType, SimulatedOpKind

Expansion = Literal["host", "aiv", "aicpu"]
GROUP = "group_name_0"
ALGORITHM = "MESH-RING"
_LINK_BYTES_PER_NS = 20


class ProcessGroup(NamedTuple):
    """A communicator's name, the framework's name for its role (such as `tp`), and its members' global ranks."""

    name: str
    role: str
    ranks: tuple[int, ...]


class StreamRole(enum.IntEnum):
    """The stream that a part of a collective runs on."""

    CALLER = 0  # The stream that the collective was launched on.
    COMMUNICATOR = 1  # The stream of its AI CPU kernel.
    DEVICE = 2  # The stream that the AI CPU kernel submits to, which has no host records.


class CollectivePart(NamedTuple):
    """One task of a collective. `start` and `end` are a fraction of the collective's duration plus nanoseconds."""

    op: OpSpec
    stream_role: StreamRole = StreamRole.CALLER
    start: tuple[float, int] = (0, 0)
    end: tuple[float, int] = (1, 0)
    submit_ticks: int = 0  # Host ticks after the collective's launch.


def create_collective(name: str, nanoseconds: float) -> OpSpec:
    """Return a collective op whose transfer takes `nanoseconds`."""
    return OpSpec(
        kind=SimulatedOpKind.COLLECTIVE,
        name=name,
        label=name,
        op_type=name,
        runtime=RuntimeTaskType.NOTIFY_WAIT,
        core=OpCoreType.COMMUNICATION,
        elements=round(nanoseconds * _LINK_BYTES_PER_NS / 2),
        fixed_ns=nanoseconds,
        is_synchronizing=True,
    )


def expand_collective(collective_op: OpSpec, expansion: Expansion) -> list[CollectivePart]:
    """Return the tasks of `collective_op`. A task on the caller's stream is named after its `master` step."""
    verb = collective_op.name.removeprefix("hcom_").removesuffix("_")
    if expansion == "host":
        return [
            CollectivePart(_create_control_op(RuntimeTaskType.NOTIFY_WAIT, "Notify_Wait"), end=(0.5, 0)),
            CollectivePart(_create_control_op(RuntimeTaskType.MEMCPY_ASYNC, "Memcpy"), start=(0.5, 0), submit_ticks=8),
        ]
    if expansion == "aiv":
        binary = "aiv_" + re.sub("([A-Z])", r"_\1", verb).lower() + "_half"
        return [
            CollectivePart(_create_kernel_op("AivKernel", collective_op.name, binary, RuntimeTaskType.KERNEL_AIVEC))
        ]
    name, binary = f"{verb.lower()}AicpuKernel", f"RunAicpuRpcSrvLaunchV2_{verb.lower()}"
    kernel = _create_kernel_op(name, name, binary, RuntimeTaskType.KERNEL_AICPU)
    return [
        CollectivePart(_create_control_op(RuntimeTaskType.NOTIFY_RECORD, "Notify_Record"), end=(0, 200)),
        CollectivePart(kernel, StreamRole.COMMUNICATOR, (0, 400), (1, -400), submit_ticks=8),
        CollectivePart(_create_control_op(RuntimeTaskType.NOTIFY_WAIT), StreamRole.DEVICE, (0, 600), (0, 1000)),
        CollectivePart(_create_control_op(RuntimeTaskType.MEMCPY_ASYNC), StreamRole.DEVICE, (0, 1000), (1, -1000)),
        CollectivePart(_create_control_op(RuntimeTaskType.NOTIFY_RECORD), StreamRole.DEVICE, (1, -1000), (1, -600)),
        CollectivePart(_create_control_op(RuntimeTaskType.NOTIFY_WAIT, "Notify_Wait"), start=(0, 200), submit_ticks=16),
    ]


def _create_control_op(runtime: RuntimeTaskType, step: str = "") -> OpSpec:
    return OpSpec(kind=SimulatedOpKind.CONTROL, name=step, runtime=runtime, recorded=bool(step))


def _create_kernel_op(name: str, op_type: str, binary: str, runtime: RuntimeTaskType) -> OpSpec:
    return OpSpec(
        kind=SimulatedOpKind.COLLECTIVE_PART,
        name=name,
        label=name,
        op_type=op_type,
        binary=binary,
        runtime=runtime,
        core=OpCoreType.COMMUNICATION,
    )
