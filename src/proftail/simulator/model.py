"""Schedules the tasks of a job. It writes no files."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.collectives import StreamRole
from proftail.simulator.job import Fault, Job, LongerContexts, ShapeShift, SlowDevice, SlowHost, SlowKernel, SlowNetwork
from proftail.simulator.op_catalog import DEFAULT_SHAPE_MIX, SHIFTED_SHAPE_MIX, get_catalog
from proftail.simulator.ops import RuntimeTaskType, SimulatedOpKind, get_op_indexes

EXECUTION = np.dtype(
    [
        ("start", "i8"),  # Nanoseconds since the job's start, by the device's clock.
        ("end", "i8"),
        ("launch", "i8"),  # When the host submitted it or its graph, by the same clock.
        ("free", "i8"),  # Nanoseconds since the host's previous launch.
        ("number", "i8"),  # Index on its stream, which `compute_task_ids` maps to a task id.
        ("call", "i4"),  # The number of preceding collectives.
        ("op", "i4"),  # Index into `OpCatalog.ops`.
        ("shape", "i4"),  # Index into `OpCatalog.tokens`.
        ("step", "i4"),
        ("slowdown", "f4"),  # The factor by which faults multiply a kernel's duration.
        ("device", "i4"),
        ("stream", "i4"),
        ("in_graph", "?"),
        ("synced", "?"),  # Before launching it, the host waited for the device.
        ("ends_step", "?"),
        ("bad_counters", "?"),  # Its counter record has more cycles than its duration allows.
    ]
)
Executions = NDArray[np.void]

TICK_NS = 20
LAUNCH_NS = 10_000  # From a launch to the start, if the device is idle.
MAIN_STREAM, COLLECTIVE_STREAM, FIRST_GRAPH_STREAM, DEVICE_STREAM = 47, 50, 60, 80
CONTROL_STREAM = 49  # The profiler's own stream.
GRAPH_COUNT = 3  # Their stream ids are interleaved.
LAST_TASK_ID = 65534

FIRST_TASK_NS = 1_000_000
_BLOCK_TASKS = 32_768  # Tasks planned per block, over all devices.
_OUTLIER_SHARE = 0.004
_BAD_COUNTERS_INTERVAL = 4999
_SIDE_STREAM_LEAD_NS = 1500  # Of a kernel on a secondary stream, before the next task's gap begins.
_LAUNCH_TIME_RATIO = 0.6  # The ratio of launch time to execution time.
_HOST_BOUND_SHARE = 0.15  # The final fraction of a step, which is host-bound.
_SHORTEST_LAUNCH_NS = 800


def compute_task_ids(numbers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the task id and the wrap count for each of `numbers`. After a wrap, the flip task has id 0."""
    wraps = np.maximum(numbers - 1, 0) // LAST_TASK_ID
    return numbers - wraps * LAST_TASK_ID, wraps


class JobModel:
    """The schedule of an unbounded job. It does not depend on how it is divided between calls to `generate_tasks`.

    Every device runs the same program with the same shapes. A synchronizing task ends on all devices together, one
    transfer time after the last device has reached it. The host synchronizes with the device before each step, then
    launches ahead of it, and becomes the bottleneck toward the step's end.
    """

    def __init__(self, job: Job, *, planned_seconds: float = math.inf) -> None:
        """A lower `planned_seconds` per block makes a short job cheaper, and changes its random values."""
        self.job = job
        self.catalog = catalog = get_catalog(job)
        self._labels = catalog.build_column(lambda op: op.label)[catalog.program]
        for fault in job.faults:
            self._validate_fault(fault)
        self._random = np.random.default_rng(job.seed)
        self._kind = catalog.kind[catalog.program]
        program = catalog.program
        self._costs = catalog.build_column(lambda op: (op.fixed_ns, op.token_ns, op.log_sigma))[program].T
        self._waits = catalog.build_column(lambda op: op.is_synchronizing)[program]
        self._varies = catalog.build_column(lambda op: op.data_dependency)[program]
        self._one_record = catalog.build_column(lambda op: op.blocks > 0 == op.mix_ratio)[program]
        self._on_collective_stream = (self._kind == SimulatedOpKind.COLLECTIVE) & (job.expansion == "host")
        self._is_omitted = (self._kind == SimulatedOpKind.COLLECTIVE) & (not job.collectives)
        replays = catalog.build_column(lambda op: op.runtime == RuntimeTaskType.MODEL_EXECUTE)[program]
        self._in_graph = (replays.cumsum() > replays) & ~self._on_collective_stream
        self._assign_streams()
        # The experts of some devices have a permanently higher load.
        self._expert_load = np.random.default_rng([job.seed, 1]).uniform(0.85, 1.15, job.devices)
        self._block_tasks = min(_BLOCK_TASKS, 1.2 * planned_seconds * job.kernel_rate * job.devices)
        self._step = 0
        self._planned_ns = FIRST_TASK_NS
        self._launched_ns = np.full(job.devices, FIRST_TASK_NS // 2)
        self._pending: Executions = np.empty(0, EXECUTION)
        self._due_ns: NDArray[np.int64] = np.empty(0, np.int64)

    def _assign_streams(self) -> None:
        """Set each program index's stream, its task number in the first step, and that number's stride per step."""
        job, catalog, side_stream = self.job, self.catalog, self.catalog.side_stream
        eager = np.where(self._on_collective_stream, COLLECTIVE_STREAM, MAIN_STREAM - side_stream)
        self._stream = np.where(self._in_graph, FIRST_GRAPH_STREAM + GRAPH_COUNT * side_stream, eager)
        widths = (~self._is_omitted).astype(np.int64)
        for op, parts in catalog.parts.items():
            widths[catalog.program == op] *= sum(p.stream_role == StreamRole.CALLER for _, p in parts)
        self._number, self._stride = np.zeros((2, len(widths)), np.int64)
        for stream in np.unique(self._stream):
            on_stream = self._stream == stream
            self._number[on_stream] = widths[on_stream].cumsum() - widths[on_stream]
            self._stride[on_stream] = widths[on_stream].sum()
        if self._stride[self._in_graph].max(initial=0) > LAST_TASK_ID:
            raise ValueError(
                f"the job has more kernels than a graph has task ids: kernels={job.kernels}, last id {LAST_TASK_ID}"
            )
        self._stride[self._in_graph] = 0
        first = 0 if job.tidy else LAST_TASK_ID - 200
        main = first if job.first_task_id is None else job.first_task_id
        self._number += ~self._in_graph * np.where(self._stream == MAIN_STREAM, main, first)

    def _validate_fault(self, fault: Fault) -> None:
        if isinstance(fault, SlowKernel) and fault.kernel not in self._labels:
            raise ValueError(f"the job has no kernel labelled {fault.kernel}")
        if getattr(fault, "device", None) not in (None, *range(self.job.devices)):
            raise ValueError(f"the device of {fault} is out of range: the job has {self.job.devices} devices")

    def generate_tasks(self, *, seconds: float = math.inf, kernels: float = math.inf) -> Iterator[Executions]:
        """Run until `seconds` after the job's start, or for `kernels` more kernels over all devices.

        Yield the tasks that ended in that interval, in batches of bounded size. A device's tasks are in start order, so
        overlapping tasks are yielded when both have ended.
        """
        while kernels > 0:
            if not len(self._pending):
                self._pending, self._due_ns = self._plan_block()
            count = int(np.searchsorted(self._due_ns, seconds * 1e9, "right"))
            due_ops = get_op_indexes(self._pending)[:count]
            cumulative_kernels = np.cumsum(self.catalog.kind[due_ops] == SimulatedOpKind.KERNEL)
            count = min(count, int(np.searchsorted(cumulative_kernels, kernels)) + 1)
            if not count:
                return
            kernels -= int(cumulative_kernels[count - 1])
            batch, self._pending = self._pending[:count], self._pending[count:]
            self._due_ns = self._due_ns[count:]
            yield batch

    def get_queued_tasks(self, nanoseconds: int) -> Executions:
        """Return the tasks launched by `nanoseconds` that `generate_tasks` has not yielded yet."""
        return self._pending[self._pending["launch"] <= nanoseconds]

    def build_graph_tasks(self, device: int, graph: int) -> Executions:
        """Return the tasks of `graph` as it was captured, two seconds before profiling began."""
        in_graph = self._in_graph & ~self._is_omitted
        tasks = np.zeros(in_graph.sum(), EXECUTION)
        tasks["op"], tasks["number"] = self.catalog.program[in_graph], self._number[in_graph]
        tasks["shape"], tasks["stream"] = graph, self._stream[in_graph] + graph
        tasks["device"], tasks["in_graph"] = device, True
        tasks["call"] = np.cumsum(self._kind[in_graph] == SimulatedOpKind.COLLECTIVE) - 1
        tasks["launch"] = (graph * len(tasks) + np.arange(len(tasks))) * 1000 - 2 * 10**9
        return tasks

    def _plan_block(self) -> tuple[Executions, NDArray[np.int64]]:
        """Plan a block of steps with the same active faults; return its tasks and the time at which each is due.

        Intermediate arrays are indexed by device, step and program index.
        """
        job, program = self.job, self.catalog.program
        now = self._planned_ns / 1e9
        faults = [fault for fault in job.faults if fault.at <= now < fault.until]
        steps = max(int(self._block_tasks) // (job.devices * len(program)), 1)
        block = np.zeros((job.devices, steps, len(program)), EXECUTION)
        block["device"] = np.arange(job.devices)[:, None, None]
        block["step"] = self._step + np.arange(steps)[:, None]
        block["op"] = program
        block["op"][:, :, 0] = self.catalog.first_ops.take(block["step"][0, :, 0], mode="wrap")
        shapes = self._draw_shapes(steps, faults)
        block["shape"] = np.where(self._costs[1] > 0, shapes, 0)
        block["slowdown"] = self._compute_slowdowns(faults)[:, None, :]
        self._assign_ids(block, shapes)
        self._schedule_tasks(block, faults)

        edges = [time for fault in job.faults for time in (fault.at, fault.until) if time > now]
        step_ends = block["end"][0, :, -1]
        steps = min(steps, int(np.searchsorted(step_ends / 1e9, min(edges, default=math.inf))) + 1)
        self._step += steps
        self._planned_ns = int(step_ends[steps - 1])
        block = block[:, :steps].compress(~self._is_omitted, axis=2)
        block["ends_step"][:, :, -1] = True
        self._assign_launch_times(block, faults)
        due = block["end"].copy()
        paired = np.flatnonzero((self.catalog.side_stream * ~np.roll(self._is_omitted, -1))[~self._is_omitted])
        following = paired + 1
        paired_ends, following_ends = due[..., paired], due[..., following]
        pair_ends = np.maximum(paired_ends, following_ends)
        due[..., paired] = due[..., following] = pair_ends
        order = np.argsort(due.ravel(), kind="stable")
        return block.ravel().take(order), due.ravel()[order]

    def _draw_shapes(self, steps: int, faults: list[Fault]) -> NDArray[np.int64]:
        """Return random shape indexes by step and op, or one per step in graph mode, weighted by any `ShapeShift`
        fault.
        """
        extent = max((f.extent for f in faults if isinstance(f, ShapeShift)), default=0)
        shapes = min(self.job.shapes, GRAPH_COUNT) if self.job.graph else self.job.shapes
        weights = np.resize(extent * SHIFTED_SHAPE_MIX + (1 - extent) * DEFAULT_SHAPE_MIX, shapes)
        size = (steps, 1 if self.job.graph else len(self._kind))
        return self._random.choice(shapes, size, p=weights / weights.sum())

    def _compute_slowdowns(self, faults: list[Fault]) -> NDArray[np.float64]:
        """Return the duration factor that `faults` apply, indexed by device and op."""
        factors = np.ones((self.job.devices, len(self._kind)))
        for fault in faults:
            if isinstance(fault, SlowDevice):
                factors[fault.device, (self._kind == SimulatedOpKind.KERNEL) & ~self._waits] *= fault.factor
            elif isinstance(fault, SlowKernel):
                devices = slice(None) if fault.device is None else fault.device
                factors[devices, self._labels == fault.kernel] *= fault.factor
        return factors

    def _assign_ids(self, block: Executions, shapes: NDArray[np.int64]) -> None:
        """Set the stream, task number, collective number and flags of the tasks in `block`."""
        step = block["step"][0].astype(np.int64)
        collective = self._kind == SimulatedOpKind.COLLECTIVE
        block["in_graph"] = self._in_graph
        block["stream"] = self._stream + self._in_graph * shapes
        block["number"] = self._number + step * self._stride
        block["call"] = step * collective.sum() + collective.cumsum() - collective
        if not self.job.tidy:
            serial = step * len(collective) + np.arange(len(collective))
            block["bad_counters"] = (serial % _BAD_COUNTERS_INTERVAL == 150) & self._one_record

    def _draw_work_factors(self, steps: int, faults: list[Fault]) -> NDArray[np.float64]:
        """Return the factor by which tensor values scale each task's work. Devices share contexts, not routing."""
        devices, routed = self.job.devices, self._varies == "routing"
        work = np.ones((devices, steps, len(routed)))
        contexts = self._random.uniform(0.5, 1.5, (steps, 1)) * _combine_fault_factors(faults, LongerContexts)
        work[..., self._varies == "context"] = contexts
        loads = self._random.lognormal(0, 0.2, (devices, steps, routed.sum()))
        work[..., routed] = loads * self._expert_load[:, None, None]
        return work

    def _schedule_tasks(self, block: Executions, faults: list[Fault]) -> None:
        """Set the start and end times of the tasks in `block`."""
        fixed_ns, token_ns, sigma = self._costs
        random, devices, steps = self._random, self.job.devices, block.shape[1]
        typical = fixed_ns + token_ns * self.catalog.tokens[block["shape"][0]]
        if self.job.experts:
            typical = typical * self._draw_work_factors(steps, faults)
        noise = np.exp(sigma * random.standard_normal(block.shape, np.float32))
        outliers = random.integers(0, noise.size, random.binomial(noise.size, _OUTLIER_SHARE))
        noise.flat[outliers] *= 1 + random.exponential(0.5, len(outliers))
        busy = round_to_ticks(typical * noise * block["slowdown"]).reshape(devices, -1)
        gap_ns = self.catalog.gap_ns * _combine_fault_factors(faults, SlowHost)
        gaps = round_to_ticks(gap_ns * random.uniform(0.5, 1.5, busy.shape))

        # Synchronizing tasks divide the block into segments, which all devices begin together.
        waits = np.tile(self._waits, steps)
        busy[:, waits] = round_to_ticks(busy[0, waits] * _combine_fault_factors(faults, SlowNetwork))
        blocking_ns = busy.copy()  # The time for which each task blocks the next.
        side_stream = np.flatnonzero(np.tile(self.catalog.side_stream, steps))
        blocking_ns[:, side_stream] = _SIDE_STREAM_LEAD_NS
        overhang = busy[:, side_stream] - _SIDE_STREAM_LEAD_NS - gaps[:, side_stream + 1]
        blocking_ns[:, side_stream + 1] = np.maximum(busy[:, side_stream + 1], overhang)
        segment = waits.cumsum() - waits
        elapsed_ns = (gaps + blocking_ns).cumsum(axis=1)
        lengths = np.diff(elapsed_ns[:, waits], axis=1, prepend=0)
        elapsed_ns -= (elapsed_ns[:, waits] - lengths)[:, segment]
        bounds = self._planned_ns + np.r_[0, lengths.max(axis=0).cumsum()]
        starts = bounds[segment] + elapsed_ns - blocking_ns
        ends = starts + busy
        ends[:, waits] = bounds[1:]
        block["start"], block["end"] = starts.reshape(block.shape), ends.reshape(block.shape)

    def _assign_launch_times(self, block: Executions, faults: list[Fault]) -> None:
        """Set launch times that are consistent with the start times in `block`."""
        eager = ~self._in_graph[~self._is_omitted]
        starts = block["start"][..., eager]
        position = np.flatnonzero(eager) / len(eager)
        bound = (position > 1 - _HOST_BOUND_SHARE) | (_combine_fault_factors(faults, SlowHost) > 1)
        step_starts = starts[..., :1]
        arrivals = np.where(bound, starts, step_starts + ((starts - step_starts) * _LAUNCH_TIME_RATIO).astype(np.int64))
        spacing = np.arange(arrivals[0].size) * _SHORTEST_LAUNCH_NS
        launches = arrivals.reshape(len(block), -1) - LAUNCH_NS - spacing
        launches = np.maximum.accumulate(launches, axis=1) + spacing
        launch_intervals = np.diff(launches, axis=1, prepend=self._launched_ns[:, None])
        self._launched_ns = launches[:, -1]
        source = eager.cumsum() - 1  # A graph's tasks have the launch time of its replay.
        source[~eager] = source[~eager][:1]
        block["launch"] = launches.reshape(starts.shape)[..., source]
        block["free"] = launch_intervals.reshape(starts.shape)[..., source]
        block["synced"][..., 0] = True


def _combine_fault_factors(faults: list[Fault], kind: type[SlowHost | SlowNetwork | LongerContexts]) -> float:
    return math.prod(fault.factor for fault in faults if isinstance(fault, kind))


def round_to_ticks(nanoseconds: NDArray[Any]) -> NDArray[np.int64]:
    """Round up to whole device clock ticks, so that the files represent the ground truth exactly."""
    ticks: NDArray[np.int64] = np.ceil(nanoseconds / TICK_NS).astype(np.int64)
    return ticks * TICK_NS
