"""Writes the `op_summary` CSV that the vendor's exporter would produce for a simulated level-1 job."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.collectives import GROUP
from proftail.simulator.counters import CORE_MHZ, CounterModel
from proftail.simulator.graph_records import get_model_id
from proftail.simulator.job import Job
from proftail.simulator.model import FIRST_GRAPH_STREAM, Executions, JobModel, compute_task_ids
from proftail.simulator.op_catalog import OpCatalog
from proftail.simulator.ops import CUBE_CORES, RuntimeTaskType, SimulatedOpKind, hash_name
from proftail.simulator.records import TaskExpander
from proftail.simulator.truth import GroundTruth, get_run_limits

# The indexes of the counters that are summed for each pipe.
_CUBE_PIPES = {"mac": [0, 1], "scalar": [2], "mte1": [3], "mte2": [4], "fixpipe": [5]}
_VECTOR_PIPES = {"vec": [0], "scalar": [2], "mte2": [4], "mte3": [5]}
_NO_MODEL = 2**32 - 1


def _get_counter_columns(core: str, time: str, pipes: dict[str, list[int]]) -> list[str]:
    by_pipe = [f"{core}_{pipe}_{metric}" for pipe in pipes for metric in ("time(us)", "ratio")]
    return [time, f"{core}_total_cycles", *by_pipe, f"{core}_icache_miss_rate"]


_COLUMNS = (
    "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,Task Start Time(us),"
    "Task Duration(us),Task Wait Time(us),Block Num,Mix Block Num,HF32 Eligible,Input Shapes,"
    "Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats,Context ID"
)
_COUNTER_COLUMNS = [
    *_get_counter_columns("aic", "aicore_time(us)", _CUBE_PIPES),
    *_get_counter_columns("aiv", "aiv_time(us)", _VECTOR_PIPES),
    "cube_utilization(%)",
]
_COUNTER_FORMAT = "".join(",%d" if "cycles" in name else ",%.3f" for name in _COUNTER_COLUMNS)
_EMPTY_COUNTERS = ",N/A" * len(_COUNTER_COLUMNS)


def write_op_summary(
    path: Path, job: Job, *, seconds: float | None = None, kernels: int | None = None, keep_executions: bool = True
) -> GroundTruth:
    """Write one CSV with all devices, each in start order, and return the ground truth.

    Collectives are rows too, but do not count toward `kernels`.
    """
    if job.level != 1 or not job.counters:
        raise ValueError("only a level-1 job with counters can be written as an op_summary")
    truth = GroundTruth(job, keep_executions=keep_executions)
    truth.paths = [path]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        print(_COLUMNS, *_COUNTER_COLUMNS, sep=",", file=file)
        # The job is simulated again for each device, which is cheaper than buffering the other devices' rows.
        for device in range(job.devices):
            rows = _RowFormatter(job, truth.catalog)
            for tasks in JobModel(job).generate_tasks(**get_run_limits(seconds, kernels)):
                if device == 0:
                    truth.add_executions(tasks)
                file.writelines(rows.format_rows(tasks[tasks["device"] == device]))
    return truth


class _RowFormatter:
    """Formats the executions of one device."""

    def __init__(self, job: Job, catalog: OpCatalog) -> None:
        self._job = job
        self._catalog = catalog
        self._counters = CounterModel(catalog)
        self._expander = TaskExpander(catalog)
        self._previous_end: int | None = None
        self._collectives = itertools.count()
        self._replays: dict[tuple[int, int], tuple[int, int]] = {}
        self._get_cached_description = functools.lru_cache(maxsize=4096)(self._format_description)

    def format_rows(self, tasks: Executions) -> Iterator[str]:
        tasks = self._expander.get_exported_tasks(tasks)
        columns = [tasks[name].tolist() for name in ("device", "stream", "op", "shape")]
        columns += [tasks["start"].tolist(), tasks["end"].tolist()]
        columns += [compute_task_ids(tasks["number"])[0].tolist(), self._compute_metrics(tasks).tolist()]
        for device, stream, index, shape, start, end, task, metrics in zip(*columns, strict=True):
            op = self._catalog.ops[index]
            microseconds, fraction = divmod(self._job.start_ns + start, 1000)
            wait = 0 if self._previous_end is None else max(start - self._previous_end, 0)
            self._previous_end = end
            in_graph = stream >= FIRST_GRAPH_STREAM
            model, state = (get_model_id(stream), "static") if in_graph else (_NO_MODEL, "dynamic")
            identity = f"{model},{task},{stream},{op.name},{op.op_type},{state}"
            if op.kind == SimulatedOpKind.COLLECTIVE:
                number, replays = self._replays.get((stream, task)) or (next(self._collectives), 0)
                if in_graph:
                    self._replays[stream, task] = number, replays + 1
                name = f"{op.name}_{hash_name(GROUP) % 1000:03}_{number}_{replays + 1}"
                identity = f"{model},N/A,N/A,{name},{op.op_type},N/A"
            core = "AI_CPU" if op.runtime == RuntimeTaskType.KERNEL_AICPU else op.task_type
            yield (
                f"{device},{identity},{core},{microseconds}.{fraction:03}\t,"
                f"{(end - start) / 1000},{wait / 1000},{self._get_cached_description(index, shape)}"
                f"{_COUNTER_FORMAT % tuple(metrics) if op.blocks else _EMPTY_COUNTERS}\n"
            )

    def _format_description(self, index: int, shape: int) -> str:
        """Return the cells from `Block Num` to `Context ID`."""
        op = self._catalog.ops[index]
        if op.kind == SimulatedOpKind.COLLECTIVE:
            return "0" + ",N/A" * 9
        cells = [str(op.blocks), str(op.blocks * op.mix_ratio), "NO"]
        for outputs in (False, True):
            tensors = [tensor for tensor in op.tensors if tensor.is_output == outputs]
            shapes = self._catalog.format_shapes(index, shape, outputs=outputs)
            dtypes = ";".join(tensor.dtype.name for tensor in tensors)
            formats = ";".join(tensor.format.name for tensor in tensors)
            cells += [f'"""{shapes}"""', dtypes, formats] if tensors else ["N/A"] * 3
        return ",".join([*cells, "0" if op.mix_ratio else "N/A"])

    def _compute_metrics(self, tasks: Executions) -> NDArray[np.float64]:
        columns = []
        for cube, pipes in ((True, _CUBE_PIPES), (False, _VECTOR_PIPES)):
            blocks, cycles, counts = self._counters.compute_counters(tasks, cube)
            counts = counts * (blocks > 0)[:, None]
            columns += [cycles * (blocks > 0) / CORE_MHZ, cycles * blocks]
            for positions in pipes.values():
                busy = counts[:, positions].sum(axis=1)
                columns += [busy / CORE_MHZ, busy / cycles]
            columns.append(counts[:, 7] / np.maximum(counts[:, 6], 1))
        available = CORE_MHZ * CUBE_CORES * (tasks["end"] - tasks["start"]) / 1000
        return np.column_stack([*columns, 100 * columns[1] / available])
