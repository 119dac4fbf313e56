"""Schedules the tasks of a multi-host job, one step at a time. It writes no files."""

import functools
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.cluster.groups import EXPERT, PIPELINE, WORLD, GroupLayout
from proftail.simulator.cluster.job import (
    ClusterFault,
    ClusterJob,
    HostBoundRank,
    HotExpert,
    LateDataLoader,
    SlowFabric,
    SlowHostCpu,
    SlowHostDevices,
    SlowLink,
    SlowRankDevice,
    UnbalancedStages,
    UnequalTokens,
)
from proftail.simulator.cluster.links import LinkMode
from proftail.simulator.cluster.program import (
    INPUT_COPY_INDEX,
    MAX_TOKEN_COUNT,
    TOKEN_ALIGNMENT,
    ClusterCatalog,
    CollectiveCall,
    Direction,
    Instruction,
    build_step_program,
)
from proftail.simulator.model import (
    COLLECTIVE_STREAM,
    EXECUTION,
    FIRST_TASK_NS,
    LAUNCH_NS,
    MAIN_STREAM,
    Executions,
    round_to_ticks,
)
from proftail.simulator.ops import SimulatedOpKind

# Times are on one clock for all hosts. The fields after `rank` are set only for collectives.
CLUSTER_EXECUTION = np.dtype(
    [
        *EXECUTION.descr,
        ("rank", "i4"),
        ("group_hash", "u8"),
        ("group_size", "i4"),
        ("group_rank", "i4"),
        ("peer_group_rank", "i4"),
        ("peer_rank", "i4"),
        ("element_count", "i8"),
        ("wait_ns", "i8"),  # Until the last member started.
        ("caused_wait_ns", "i8"),  # The other members' total wait, if this rank started last.
        ("link_mode", "i1"),
        ("link_bytes", "i8"),
        ("link_ns", "i8"),
    ]
)
NOTIFY_NS = 1000  # The shortest time before and after a link's transfer within a collective.

# Indexed by `LinkMode`.
_LINK_BYTES_PER_NS = np.array([np.inf, 19.0, 22.0])
_LINK_LATENCY_NS = np.array([0, 2000, 8000])
_ELEMENT_BYTES = 2
_STREAMS = (MAIN_STREAM, COLLECTIVE_STREAM)
_LAUNCH_INTERVAL_NS = 80_000
_LAUNCH_TAIL_NS = 300  # Covers the host calls of the collective with the most tasks.
_MAX_CLOCK_OFFSET_US = 5000
# Standard deviations of the logarithms of random factors.
_DEVICE_SIGMA, _LINK_SIGMA, _LAUNCH_SIGMA, _ROUTING_SIGMA = 0.004, 0.02, 0.2, 0.05

type Integers = NDArray[np.int64]
type Floats = NDArray[np.float64]
# Yields each collective that a stage has started, with its tasks, and resumes when their ends are set.
type StageSchedule = Generator[tuple[CollectiveCall, Executions]]

get_cluster_catalog = functools.cache(ClusterCatalog)


class ClusterModel:
    """The schedule of an unbounded job.

    Each rank's host synchronizes with its device before a step and then launches ahead of it. A task starts when it has
    been launched and the previous task has ended. A collective ends on all its members together, when the slowest link
    has finished the transfer that began with the last member's start. No waiting is injected.
    """

    def __init__(self, job: ClusterJob) -> None:
        self.job = job
        self.cluster_catalog = catalog = get_cluster_catalog()
        self.layout = GroupLayout(job)
        self.elapsed_ns = FIRST_TASK_NS
        self._rng = np.random.default_rng(job.seed)
        offsets_us = self._rng.integers(-_MAX_CLOCK_OFFSET_US, _MAX_CLOCK_OFFSET_US, job.host_count)
        self.clock_offsets_ns: list[int] = (offsets_us * 1000).tolist()
        self._device_factors = self._rng.lognormal(0, _DEVICE_SIGMA, job.rank_count)
        self._op_costs = catalog.build_column(lambda op: (op.fixed_ns, op.token_ns, op.log_sigma))
        self._is_expert_op = catalog.build_column(lambda op: op.data_dependency == "routing")
        self._step_number = 0
        self._active_faults: list[ClusterFault] = []
        self._last_launch_ns = np.full(job.rank_count, FIRST_TASK_NS // 2)
        self._next_task_numbers = {stream: np.zeros(job.rank_count, np.int64) for stream in _STREAMS}
        self._validate_link_faults()

    def _validate_link_faults(self) -> None:
        """Raise `ValueError` for a `SlowLink` fault on a link that no collective uses."""
        job = self.job
        used_links: set[tuple[int, int]] = set()
        for role, members in self.layout.member_ranks.items():
            if role == PIPELINE:
                earlier, later = members[:, :-1], members[:, 1:]
                sources, destinations = np.r_[earlier, later], np.r_[later, earlier]
            else:
                sources, destinations = members, np.roll(members, -1, axis=1)
            used_links.update(zip(sources.ravel().tolist(), destinations.ravel().tolist(), strict=True))
        for fault in job.faults:
            if isinstance(fault, SlowLink) and (
                fault.source == fault.destination or (fault.source, fault.destination) not in used_links
            ):
                raise ValueError(f"no collective of the job uses the link of {fault}")

    def generate_step(self) -> Executions:
        """Return the next step's tasks with dtype `CLUSTER_EXECUTION`, ordered by rank and then by start."""
        job = self.job
        self._active_faults = [fault for fault in job.faults if fault.at <= self.elapsed_ns / 1e9 < fault.until]
        layer_counts = [job.layers_per_stage] * job.pipeline_parallel
        for fault in self._active_faults:
            if isinstance(fault, UnbalancedStages):
                layer_counts[fault.stage] += fault.extra_layers
        programs = [build_step_program(job, stage, count) for stage, count in enumerate(layer_counts)]
        stage_tasks = [self._create_tasks(stage, program) for stage, program in enumerate(programs)]
        self._run_stages(list(map(self._schedule_stage, stage_tasks, programs, strict=True)))
        for tasks in stage_tasks:
            self._assign_task_numbers(tasks)
        self._step_number += 1
        self.elapsed_ns = int(stage_tasks[0]["end"][0, -1])
        return np.concatenate([tasks.ravel() for tasks in stage_tasks])

    def _compute_rank_factors(self, *fault_types: type[Any]) -> Floats:
        """Return, for each rank, the product of the factors of its active faults of `fault_types`."""
        factors = np.ones(self.job.rank_count)
        for fault in self._active_faults:
            if isinstance(fault, fault_types):
                factors[self.job.get_fault_ranks(fault)] *= vars(fault)["factor"]
        return factors

    def _create_tasks(self, stage: int, program: list[Instruction]) -> Executions:
        """Return the tasks of `stage`, indexed by rank and program index, with their shapes and launch times."""
        job, catalog = self.job, self.cluster_catalog
        ranks = stage * job.ranks_per_stage + np.arange(job.ranks_per_stage)
        ops = np.array([catalog.op_indexes[item if isinstance(item, str) else item.name] for item in program])
        tasks = np.zeros((len(ranks), len(ops)), CLUSTER_EXECUTION)
        tasks["rank"], tasks["device"] = ranks[:, None], ranks[:, None] % job.devices_per_host
        tasks["op"], tasks["step"] = ops, self._step_number
        tasks["stream"] = np.where(catalog.kind[ops] == SimulatedOpKind.COLLECTIVE, COLLECTIVE_STREAM, MAIN_STREAM)
        tasks["synced"][:, 0] = tasks["ends_step"][:, -1] = True
        slowdowns = self._compute_rank_factors(SlowRankDevice, SlowHostDevices)[ranks, None]
        tasks["slowdown"] = np.where(catalog.kind[ops] == SimulatedOpKind.KERNEL, slowdowns, 1)
        tasks["shape"] = self._draw_shapes(ranks, ops)

        intervals = _LAUNCH_INTERVAL_NS * self._rng.lognormal(0, _LAUNCH_SIGMA, tasks.shape)
        intervals *= self._compute_rank_factors(HostBoundRank, SlowHostCpu)[ranks, None]
        for fault in self._active_faults:
            if isinstance(fault, LateDataLoader):
                intervals[ranks == fault.rank, INPUT_COPY_INDEX] += fault.seconds * 1e9
        launches = self.elapsed_ns + round_to_ticks(intervals + LAUNCH_NS).cumsum(axis=1)
        tasks["launch"] = launches
        tasks["free"] = np.diff(launches, axis=1, prepend=self._last_launch_ns[ranks, None]) - _LAUNCH_TAIL_NS
        self._last_launch_ns[ranks] = launches[:, -1]
        return tasks

    def _draw_shapes(self, ranks: Integers, ops: Integers) -> Integers:
        """Return the shape indexes of `ops` on `ranks`. The members of an expert group share its tokens."""
        job = self.job
        rank_tokens = job.token_count * self._compute_rank_factors(UnequalTokens)
        tokens = np.repeat(rank_tokens[ranks, None], len(ops), axis=1)
        tokens[:, ops == self.cluster_catalog.op_indexes["ApplyAdamW"]] = job.token_count  # It works on parameters.
        if job.expert_parallel > 1:
            members = self._get_stage_groups(EXPERT, int(ranks[0]))
            is_expert = self._is_expert_op[ops]
            # Consecutive expert kernels process the same routed tokens.
            routings = np.cumsum(is_expert & ~np.roll(is_expert, 1))[is_expert] - 1
            loads = self._rng.lognormal(0, _ROUTING_SIGMA, (*members.shape, routings[-1] + 1))
            loads *= self._compute_rank_factors(HotExpert)[members][..., None]
            loads *= rank_tokens[members].sum(axis=1)[:, None, None] / loads.sum(axis=1, keepdims=True)
            tokens[(members - ranks[0])[..., None], np.flatnonzero(is_expert)] = loads[..., routings]
        if tokens.max() > MAX_TOKEN_COUNT:
            raise ValueError(f"a kernel has {tokens.max():.0f} tokens, above the limit of {MAX_TOKEN_COUNT}")
        shapes: Integers = np.ceil(tokens / TOKEN_ALIGNMENT).astype(np.int64)
        return shapes

    def _get_stage_groups(self, role: str, first_rank: int) -> Integers:
        """Return the member ranks of the groups of `role` within the stage that begins at `first_rank`."""
        members = self.layout.member_ranks[role]
        stage_groups: Integers = members[members[:, 0] // self.job.ranks_per_stage == self.job.get_stage(first_rank)]
        return stage_groups

    def _schedule_stage(self, tasks: Executions, program: list[Instruction]) -> StageSchedule:
        """Set the times of `tasks` up to each collective's start, then yield that collective."""
        catalog = self.cluster_catalog
        fixed_ns, token_ns, sigmas = self._op_costs[tasks["op"][0]].T
        typical_ns = (fixed_ns + token_ns * catalog.tokens[tasks["shape"]]) * self._device_factors[tasks["rank"]]
        durations = round_to_ticks(typical_ns * tasks["slowdown"] * self._rng.lognormal(0, sigmas, tasks.shape))
        gaps = round_to_ticks(catalog.gap_ns * self._rng.uniform(0.5, 1.5, tasks.shape))
        # Each task's start if no task waited for a launch or a collective, and the delay that its launch imposes.
        offsets = (gaps + durations).cumsum(axis=1) - durations
        launch_delays = tasks["launch"] + LAUNCH_NS - offsets
        first_index, previous_end = 0, np.full(len(tasks), self.elapsed_ns)
        for index, instruction in enumerate(program):
            if isinstance(instruction, CollectiveCall):
                segment = slice(first_index, index + 1)
                queue_delays = previous_end + gaps[:, first_index] - offsets[:, first_index]
                delays = np.maximum(launch_delays[:, segment], queue_delays[:, None])
                starts = offsets[:, segment] + np.maximum.accumulate(delays, axis=1)
                tasks["start"][:, segment], tasks["end"][:, segment] = starts, starts + durations[:, segment]
                yield instruction, tasks[:, index]
                first_index, previous_end = index + 1, tasks["end"][:, index]

    def _run_stages(self, schedules: list[StageSchedule]) -> None:
        """Complete each collective that all its members have started, until every stage is in the step's last one."""
        pending = [next(schedule) for schedule in schedules]
        while any(call.role != WORLD for call, _ in pending):
            # In the 1F1B schedule, some stage is always runnable.
            stage = next(
                stage
                for stage, (call, _) in enumerate(pending)
                if call.role != WORLD and (call.peer_stage is None or pending[call.peer_stage][0].peer_stage == stage)
            )
            call, tasks = pending[stage]
            if call.peer_stage is None:
                members = self._get_stage_groups(call.role, int(tasks["rank"][0])) - tasks["rank"][0]
                tasks[members] = self._complete_collectives(tasks[members], [call])
            else:
                peer_call, peer_tasks = pending[call.peer_stage]
                pairs = np.stack([tasks, peer_tasks], axis=1)
                tasks[:], peer_tasks[:] = self._complete_collectives(pairs, [call, peer_call]).T
                pending[call.peer_stage] = next(schedules[call.peer_stage])
            pending[stage] = next(schedules[stage])
        world = np.concatenate([tasks for _, tasks in pending])[None]
        completed = self._complete_collectives(world, [pending[0][0]]).reshape(len(pending), -1)
        for (_, tasks), rows in zip(pending, completed, strict=True):
            tasks[:] = rows

    def _complete_collectives(self, tasks: Executions, calls: list[CollectiveCall]) -> Executions:
        """Set the link fields, waits and ends of `tasks`, which has one row of members per collective; return it.

        `calls` has the call that all members make, or the two calls of a point-to-point collective. Each member's peer
        is the next member.
        """
        call, ranks, member_count = calls[0], tasks["rank"], tasks.shape[1]
        peers = ranks[:, (np.arange(member_count) + 1) % member_count]
        tokens = self.cluster_catalog.tokens[tasks["shape"].max(axis=1, keepdims=True)]
        element_counts = call.elements + call.elements_per_token * tokens
        is_remote = ranks // self.job.devices_per_host != peers // self.job.devices_per_host
        if call.peer_stage is None:
            pass_count = 2 if call.name == "hcom_allReduce_" else 1
            link_bytes = element_counts * _ELEMENT_BYTES * pass_count * (member_count - 1) // member_count
            has_link = ranks != peers
        else:
            # The sender posts an RDMA transfer, and the receiver runs an SDMA copy.
            sends, receives = ([direction in item.direction for item in calls] for direction in Direction)
            link_bytes, has_link = element_counts * _ELEMENT_BYTES, np.where(is_remote, sends, receives)
        modes = np.where(is_remote, LinkMode.RDMA, LinkMode.SDMA) * has_link
        link_ns = self._draw_link_times(ranks, peers, modes, link_bytes)

        last_starts = tasks["start"].max(axis=1, keepdims=True)
        waits = last_starts - tasks["start"]
        tasks["end"] = last_starts + link_ns.max(axis=1, keepdims=True) + 2 * NOTIFY_NS
        tasks["wait_ns"] = waits
        tasks["caused_wait_ns"][np.arange(len(tasks)), waits.argmin(axis=1)] = waits.sum(axis=1)
        tasks["op"] += modes
        tasks["link_mode"], tasks["link_bytes"], tasks["link_ns"] = modes, link_bytes * has_link, link_ns
        tasks["element_count"], tasks["peer_rank"] = element_counts, peers
        group_ranks = self.layout.group_ranks[call.role]
        tasks["group_rank"], tasks["peer_group_rank"] = group_ranks[ranks], group_ranks[peers]
        tasks["group_hash"] = self.layout.name_hashes[call.role][ranks]
        tasks["group_size"] = self.layout.member_ranks[call.role].shape[1]
        return tasks

    def _draw_link_times(self, sources: Integers, destinations: Integers, modes: Integers, sizes: Integers) -> Integers:
        """Return the nanoseconds in which each link transfers `sizes` bytes, or 0 for `LinkMode.NONE`."""
        transfer_ns: Floats = sizes / _LINK_BYTES_PER_NS[modes] * self._rng.lognormal(0, _LINK_SIGMA, modes.shape)
        transfer_ns += _LINK_LATENCY_NS[modes]
        for fault in self._active_faults:
            if isinstance(fault, SlowLink):
                transfer_ns[(sources == fault.source) & (destinations == fault.destination)] *= fault.factor
            elif isinstance(fault, SlowFabric):
                transfer_ns[modes == LinkMode.RDMA] *= fault.factor
        return round_to_ticks(transfer_ns)

    def _assign_task_numbers(self, tasks: Executions) -> None:
        """Set each task's `number` in its rank and stream, continuing from the previous call."""
        ranks = tasks["rank"][:, 0]
        for stream, next_numbers in self._next_task_numbers.items():
            is_on_stream = tasks["stream"][0] == stream
            counts = self.cluster_catalog.task_counts[tasks["op"][:, is_on_stream]]
            tasks["number"][:, is_on_stream] = next_numbers[ranks, None] + counts.cumsum(axis=1) - counts
            next_numbers[ranks] += counts.sum(axis=1)
