"""The ground truth of a simulated job: the expected values for a reader of its files."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from proftail.simulator.job import Job
from proftail.simulator.model import EXECUTION, FIRST_TASK_NS, LAUNCH_NS, Executions, JobModel
from proftail.simulator.op_catalog import OpTable, get_catalog
from proftail.simulator.ops import OpSpec, SimulatedOpKind, get_op_indexes


class ExpectedTotal(NamedTuple):
    calls: int
    seconds: float


class ExpectedStep(NamedTuple):
    """A step, from the previous step's end to its last task's end, in nanoseconds since the job's start."""

    number: int
    start: int
    end: int


class GroundTruth:
    """A job's totals, and every execution if `keep_executions` is set. Otherwise only `steps` grows."""

    def __init__(self, job: Job, *, keep_executions: bool = True, op_table: OpTable | None = None) -> None:
        self.job = job
        self.catalog = op_table or get_catalog(job)
        self.paths: list[Path] = []  # The runs or files that were written.
        self._batches = [np.empty(0, EXECUTION)] if keep_executions else None
        self._calls = np.zeros((job.devices, len(self.catalog.ops)), np.int64)
        self._nanoseconds = np.zeros_like(self._calls)
        self._host_calls: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
        self.steps: list[list[ExpectedStep]] = [[] for _ in range(job.devices)]  # The finished steps, by device.

    def add_executions(self, tasks: Executions) -> None:
        """Add `tasks` to the totals and the expected steps, and keep them if executions are kept."""
        self._update_totals(tasks, 1)
        if self._batches is not None:
            self._batches.append(tasks)
        for device, number, end in tasks[tasks["ends_step"]][["device", "step", "end"]].tolist():
            steps = self.steps[device]
            steps.append(ExpectedStep(number, steps[-1].end if steps else FIRST_TASK_NS, end))

    def remove_executions(self, lost: Executions) -> None:
        """Remove the executions `lost`, whose records never reached the disk."""
        self._update_totals(lost, -1)
        if self._batches is not None:
            tasks = self._concatenate_executions()
            keys = [rows["start"] * self.job.devices + rows["device"] for rows in (tasks, lost)]
            self._batches = [tasks[~np.isin(keys[0], keys[1])]]

    def add_host_calls(self, key: tuple[str, str], calls: int, nanoseconds: int) -> None:
        self._host_calls[key][0] += calls
        self._host_calls[key][1] += nanoseconds

    def _update_totals(self, tasks: Executions, sign: int) -> None:
        """Add the calls and durations of `tasks` to the totals, or subtract them if `sign` is -1."""
        cells = tasks["device"] * len(self.catalog.ops) + tasks["op"]
        np.add.at(self._calls.reshape(-1), cells, sign)
        np.add.at(self._nanoseconds.reshape(-1), cells, sign * (tasks["end"] - tasks["start"]))

    def _concatenate_executions(self) -> Executions:
        if self._batches is None:
            raise ValueError("executions were not kept: keep_executions is False")
        return np.concatenate(self._batches)

    def get_executions(self, kind: SimulatedOpKind = SimulatedOpKind.KERNEL) -> Executions:
        """Return the executions of `kind`, each device's in start order. Raise ValueError if they were not kept."""
        tasks = self._concatenate_executions()
        return tasks.compress(self.catalog.kind[get_op_indexes(tasks)] == kind)

    def get_host_calls(self) -> dict[tuple[str, str], ExpectedTotal]:
        """Return the host call totals of a raw capture over all its runs, keyed by level name and call name."""
        return {key: ExpectedTotal(calls, ns / 1e9) for key, (calls, ns) in self._host_calls.items()}

    def compute_idle_seconds(self, device: int) -> dict[str, float]:
        """Return the idle seconds between the kernels and collectives of `device`, by cause.

        The cause is `host` until the next task could have reached the device, then `queued`. It is `unknown` before an
        unattributed kernel. Raise ValueError if the executions were not kept.
        """
        tasks = self._concatenate_executions()
        kind = self.catalog.kind[get_op_indexes(tasks)]
        is_selected = (tasks["device"] == device) & (kind != SimulatedOpKind.CONTROL)
        tasks, is_attributed = tasks[is_selected], kind[is_selected][1:] != SimulatedOpKind.UNATTRIBUTED
        busy = np.maximum.accumulate(tasks["end"])[:-1]
        gaps = (tasks["start"][1:] - busy).clip(0)
        host = (tasks["launch"][1:] + LAUNCH_NS - busy).clip(0, gaps)
        causes = {"host": host[is_attributed], "queued": (gaps - host)[is_attributed], "unknown": gaps[~is_attributed]}
        return {cause: int(durations.sum()) / 1e9 for cause, durations in causes.items()}

    def group_totals[Key: Hashable](
        self, key: Callable[[int, OpSpec], Key], kind: SimulatedOpKind = SimulatedOpKind.KERNEL
    ) -> dict[Key, ExpectedTotal]:
        """Return the totals of `kind`, grouped by `key(device, op)`. Ops that never ran are omitted."""
        sums: dict[Key, list[int]] = defaultdict(lambda: [0, 0])
        for device, op in np.argwhere(self._calls * (self.catalog.kind == kind)).tolist():
            entry = sums[key(device, self.catalog.ops[op])]
            entry[0] += int(self._calls[device, op])
            entry[1] += int(self._nanoseconds[device, op])
        return {group: ExpectedTotal(calls, ns / 1e9) for group, (calls, ns) in sums.items()}

    def get_kernel_totals(self, kind: SimulatedOpKind = SimulatedOpKind.KERNEL) -> dict[tuple[int, str], ExpectedTotal]:
        """Return the totals of `kind`, keyed by device and stable label."""
        return self.group_totals(lambda device, op: (device, op.label), kind)

    def total(self, kind: SimulatedOpKind = SimulatedOpKind.KERNEL) -> ExpectedTotal:
        """Return the call count and seconds of all executions of `kind`."""
        is_selected = self.catalog.kind == kind
        nanoseconds = int(self._nanoseconds[:, is_selected].sum())
        return ExpectedTotal(int(self._calls[:, is_selected].sum()), nanoseconds / 1e9)


def get_run_limits(seconds: float | None, kernels: int | None) -> dict[str, float]:
    """Return the arguments for `JobModel.generate_tasks`. Raise ValueError if both limits are None."""
    if seconds is None and kernels is None:
        raise ValueError("at least one of seconds and kernels is required")
    return {"seconds": math.inf if seconds is None else seconds, "kernels": math.inf if kernels is None else kernels}


def simulate_job(job: Job, *, seconds: float | None = None, kernels: int | None = None) -> GroundTruth:
    """Return the ground truth that any writer would return for these arguments, without writing files."""
    truth = GroundTruth(job)
    for tasks in JobModel(job).generate_tasks(**get_run_limits(seconds, kernels)):
        truth.add_executions(tasks)
    return truth
