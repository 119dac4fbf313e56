"""Joins a launch's tasks with the topology and the program, and aggregates them."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from proftail.parsers.benchmarks.pypto.clock import TickRate
from proftail.parsers.benchmarks.pypto.program import Program
from proftail.parsers.benchmarks.pypto.timing import AI_CORES, END, HUB, KEY, LANE, START, Launch
from proftail.parsers.benchmarks.pypto.topology import DynamicTopology, Topology

_DTYPES = (
    "INT4 INT8 INT16 INT32 INT64 FP8 FP16 FP32 BF16 HF4 HF8 UINT8 UINT16 UINT32 UINT64 BOOL DOUBLE "
    "FP8E4M3 FP8E5M2 FP8E8M0 FP4_E2M1X2 FP4_E1M2X2 FP4_E2M1 FP4_E1M2"
)
_MEMORIES = (
    "UB L1 L0A L0B L0C FIX FIX_QUANT_PRE FIX_RELU_PRE FIX_RELU_POST FIX_QUANT_POST FIX_ELT_ANTIQ "
    "FIX_MTE2_ANTIQ BT L2 L3 DEVICE_DDR HOST1 FAR1 FAR2 WORKSPACE VECTOR_REG L0AMX L0BMX UNKNOWN"
)
_DTYPE_NAMES = dict(enumerate(_DTYPES.split()))
# Up to release 0.2.0, whose topology has no wrapId column, these two codes were swapped.
_OLD_DTYPE_NAMES = _DTYPE_NAMES | {17: "FP8E5M2", 18: "FP8E4M3"}
_MEMORY_NAMES = dict(enumerate(_MEMORIES.split()))


class TaskGroup(NamedTuple):
    """The tasks of one call on one type of core. Times are in ticks."""

    site_id: int
    label: str
    function: str
    core_type: str
    call: dict[str, Any] | None
    tasks: int
    total: float
    min_ticks: float
    max_ticks: float


class JoinedLaunch(NamedTuple):
    """One launch with its tasks grouped by call and core type."""

    program: str
    program_id: str
    simulated: bool
    rate: TickRate
    groups: list[TaskGroup]
    undescribed_tasks: int  # Without a topology row or a CALL.
    hub_records: int
    topology_rows_without_timing: int
    aicore_lanes: int
    span_seconds: float | None
    core_utilization_ratio: float | None

    def summarize_groups(self, groups: Iterable[TaskGroup]) -> dict[str, Any]:
        """Return the task count and the total, mean, minimum and maximum seconds over `groups`."""
        _, _, _, _, _, tasks, totals, minimums, maximums = zip(*groups, strict=True)
        ticks = {"total": sum(totals), "avg": sum(totals) / sum(tasks)}
        ticks |= {"min": min(minimums), "max": max(maximums)}
        times = {f"{k}_seconds": self.rate.to_seconds(v) for k, v in ticks.items()}
        return {"tasks": sum(tasks), **times}


def join_launch(launch: Launch, topology: Topology, program: Program, rate: TickRate) -> JoinedLaunch:
    """Group the tasks of `launch` by call and core type, and compute its span and core utilization."""
    core_types, type_of_lane = np.unique(launch["core_types"], return_inverse=True)
    records = launch["tasks"]
    types = type_of_lane[records[:, LANE]]
    is_task = core_types[types] != HUB
    tasks, types = records[is_task], types[is_task]
    ticks = (tasks[:, END] - tasks[:, START]).astype(np.float64)

    codes = topology.find_site_ids(tasks[:, KEY]).astype(np.int64) * len(core_types) + types
    order = np.argsort(codes, kind="stable")
    distinct, starts, counts = np.unique(codes[order], return_index=True, return_counts=True)
    site_ids, type_ids = (part.tolist() for part in np.divmod(distinct, len(core_types)))
    sums = [f.reduceat(ticks[order], starts).tolist() for f in (np.add, np.minimum, np.maximum)]
    descriptions = _describe_sites(topology, program, sorted(set(site_ids) - {-1}))
    groups, undescribed = [], 0
    for site_id, type_id, count, *times in zip(site_ids, type_ids, counts.tolist(), *sums, strict=True):
        label, function, call = descriptions.get(site_id, ("", "", None))
        groups.append(TaskGroup(site_id, label, function, str(core_types[type_id]), call, count, *times))
        undescribed += 0 if site_id in descriptions else count

    on_core = np.isin(core_types, AI_CORES)[types]
    lanes = sum(core_type in AI_CORES for core_type in launch["core_types"])
    span = int(tasks[on_core, END].max() - tasks[on_core, START].min()) if on_core.any() else 0
    return JoinedLaunch(
        program.name,
        _compute_program_id(topology, program),
        launch["simulated"],
        rate,
        groups,
        undescribed,
        len(records) - len(tasks),
        int(np.isin(topology.keys, records[:, KEY], invert=True).sum()),
        lanes,
        rate.to_seconds(span) if span else None,
        float(ticks[on_core].sum()) / (span * lanes) if span else None,
    )


def _compute_program_id(topology: Topology, program: Program) -> str:
    """Return a hash of the program's functions, or "" if they are unknown. Many programs share one name."""
    functions = [(key, function["func_magicname"]) for key, function in program.functions.items()]
    if not functions and not isinstance(topology, DynamicTopology):
        functions = [(site[0], site[1]) for site in topology.sites]
    return hashlib.blake2b(ascii(sorted(functions)).encode(), digest_size=4).hexdigest() if functions else ""


def _describe_sites(
    topology: Topology, program: Program, site_ids: list[int]
) -> dict[int, tuple[str, str, dict[str, Any] | None]]:
    """Return the label, function and call of each of `site_ids` that can be resolved."""
    sites = list(topology.sites)
    if not isinstance(topology, DynamicTopology):
        return {site_id: (sites[site_id][0], sites[site_id][1], None) for site_id in site_ids}
    dtypes = _DTYPE_NAMES if "wrapId" in topology.header else _OLD_DTYPE_NAMES
    descriptions: dict[int, tuple[str, str, dict[str, Any] | None]] = {}
    for site_id, call in zip(site_ids, program.describe_calls([sites[i] for i in site_ids]), strict=True):
        if call:
            for side in ("inputs", "outputs"):
                call[side] = [
                    {"shape": shape, "dtype": _get_enum_name(dtypes, dtype), "mem": _get_enum_name(_MEMORY_NAMES, mem)}
                    for shape, dtype, mem in call[side]
                ]
            descriptions[site_id] = call["label"], call["function"], call
    return descriptions


def _get_enum_name(names: dict[int, str], code: int | None) -> str | None:
    return None if code is None else names.get(code, str(code))
