"""Converts a simulated job directly to parser batches, without the cost of files, counters and tensors."""

import functools
from collections.abc import Iterator

import numpy as np

from proftail.parsers.batch import UNKNOWN, Batch, DeviceInfo, ExecutionKind, Op
from proftail.parsers.plain_batch import create_plain_batch
from proftail.simulator import ops
from proftail.simulator.job import Job
from proftail.simulator.model import JobModel
from proftail.simulator.op_catalog import OpCatalog

_KINDS = {ops.SimulatedOpKind.KERNEL: ExecutionKind.KERNEL, ops.SimulatedOpKind.COLLECTIVE: ExecutionKind.COLLECTIVE}


@functools.lru_cache(maxsize=8)
def _convert_ops(catalog: OpCatalog) -> list[Op]:
    return [
        Op(_KINDS.get(op.kind, ExecutionKind.UNATTRIBUTED), op.name, op.op_type, op.task_type) for op in catalog.ops
    ]


def generate_batches(job: Job, seconds: float) -> Iterator[Batch]:
    """Yield the batches of the first `seconds` of `job`. At level 0 they have no shapes."""
    model = JobModel(job, planned_seconds=seconds)
    kind, batch_ops = model.catalog.kind, _convert_ops(model.catalog)
    for tasks in model.generate_tasks(seconds=seconds):
        is_reported = kind[tasks["op"]] != ops.SimulatedOpKind.CONTROL
        for number in range(job.devices):
            device_tasks = tasks.compress(is_reported & (tasks["device"] == number))
            starts, durations = device_tasks["start"] + job.start_ns, device_tasks["end"] - device_tasks["start"]
            device = DeviceInfo(number, "910B", cann_version=job.cann_version, hostname=job.hostname)
            is_attributed = kind[device_tasks["op"]] != ops.SimulatedOpKind.UNATTRIBUTED
            extra_columns = {"launch_ns": np.where(is_attributed, device_tasks["launch"] + job.start_ns, UNKNOWN)}
            extra_columns["step"] = device_tasks["step"].astype(np.int64)
            if job.level:
                tensors = (device_tasks["op"].astype(np.uint64) << 32) + device_tasks["shape"].astype(np.uint64) + 1
                extra_columns["operands_key"] = tensors
            horizon = int(starts.max(initial=0))
            yield create_plain_batch(device, batch_ops, device_tasks["op"], starts, durations, horizon, **extra_columns)
