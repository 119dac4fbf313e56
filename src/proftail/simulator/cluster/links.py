"""The tasks with which one rank takes part in a collective: waiting, a transfer over one link, and waiting again."""

import enum

from proftail.simulator.collectives import CollectivePart
from proftail.simulator.ops import OpSpec, RuntimeTaskType, SimulatedOpKind

RDMA_SEND = "RDMASend"
LINK_PART_INDEX = 1  # Of the part that carries the payload.
_SUBMIT_INTERVAL_TICKS = 8


class LinkMode(enum.IntEnum):
    """How a rank moves data in a collective."""

    NONE = 0  # Its peer runs the transfer.
    SDMA = 1  # Over HCCS, within a host.
    RDMA = 2  # Over RoCE, between hosts.


def build_link_parts(collective_name: str, mode: LinkMode) -> list[CollectivePart]:
    """Return the tasks of a collective, in order.

    The first waits for the last rank to arrive, and the last waits for the group's slowest link. The times of the
    others are relative to the link's transfer, not to the whole collective.
    """
    wait = _create_task("Notify_Wait", RuntimeTaskType.NOTIFY_WAIT)
    transfer: list[CollectivePart] = []
    if mode == LinkMode.SDMA:
        name = "Reduce_Inline" if "reduce" in collective_name.lower() else "Memcpy"
        transfer = [CollectivePart(_create_task(name, RuntimeTaskType.MEMCPY_ASYNC))]
    elif mode == LinkMode.RDMA:
        # The payload task only posts the request. The transfer ends with the notifications that follow it.
        post = _create_task(RDMA_SEND, RuntimeTaskType.RDMA_DB_SEND)
        edges = [(0.0, 0), (0.0, 400), (0.0, 800)]
        tasks = [post, post, wait]
        if "send" not in collective_name.lower():
            edges += [(1.0, -800), (1.0, -400)]
            tasks += [post, wait]
        transfer = [
            CollectivePart(task, start=start, end=end)
            for task, start, end in zip(tasks, edges, [*edges[1:], (1.0, 0)], strict=True)
        ]
    parts = [CollectivePart(wait), *transfer, CollectivePart(wait)]
    return [part._replace(submit_ticks=index * _SUBMIT_INTERVAL_TICKS) for index, part in enumerate(parts)]


def _create_task(name: str, runtime: RuntimeTaskType) -> OpSpec:
    return OpSpec(kind=SimulatedOpKind.CONTROL, name=name, runtime=runtime)
