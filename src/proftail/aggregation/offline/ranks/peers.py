"""Finds the ranks of a window that do the same work, and compares their kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.collectives.matching import Window
from proftail.aggregation.core.groupby import GroupedSums
from proftail.common.arrays import Floats, Ints, Mask, find_run_starts, get_run_lengths, group_rows, mark_run_starts
from proftail.parsers.roles import KernelRole

UNKNOWN_STAGE = -1
_CALL_COUNT_TOLERANCE = 1.02


class SpeedComparison(NamedTuple):
    """Each run's kernels whose shapes determine their work, against the same signatures on the other runs."""

    measured_ns: Floats
    expected_ns: Floats


def assign_stages(window: Window) -> Ints:
    """Return each run's pipeline stage: its index among the ranks that point-to-point groups connect it to.

    Without a pipeline it is 0. It is `UNKNOWN_STAGE` if the run's pipeline is shorter than the others.
    """
    pipelines: dict[int, set[int]] = {}  # By rank.
    for group in window.groups:
        _, name, ranks, _ = group.communicator
        if name == "pp" or (group.is_point_to_point and not name.startswith("cp")):
            members = {*ranks, *(window.runs[index].rank for index in group.run_indexes)}
            members = members.union(*(pipelines.get(rank, ()) for rank in members))
            pipelines |= dict.fromkeys(members, members)
    stage_count = max(map(len, pipelines.values()), default=0)
    if stage_count < 2:
        return np.zeros(len(window.runs), np.int64)
    complete = {rank: members for rank, members in pipelines.items() if len(members) == stage_count}
    ranks = tuple(run.rank for run in window.runs)
    return np.array([sorted(complete[rank]).index(rank) if rank in complete else UNKNOWN_STAGE for rank in ranks])


def assign_peer_sets(window: Window, stages: Ints) -> Ints:
    """Return an index that is equal for runs of one stage and chip model with about as many collectives.

    A run whose capture is shorter than the others therefore has no peers.
    """
    call_counts = window.sum_by_run("calls")
    models = _index_chip_models(window)
    order = np.lexsort((call_counts, stages, models))
    is_start = mark_run_starts(models[order], stages[order]) | (stages[order] == UNKNOWN_STAGE)
    is_start[1:] |= call_counts[order[1:]] > _CALL_COUNT_TOLERANCE * call_counts[order[:-1]]
    peer_sets = np.empty(len(order), np.int64)
    peer_sets[order] = np.cumsum(is_start) - 1
    return peer_sets


def compute_lower_medians(values: Floats, set_indexes: Ints) -> Floats:
    """Return, for each of `values`, the lower median of its set. It is unaffected if up to half of the set is high."""
    order = np.lexsort((values, set_indexes))
    starts = find_run_starts(set_indexes[order])
    sizes = get_run_lengths(starts, len(order))
    medians = np.empty(len(values))
    medians[order] = np.repeat(values[order[starts + (sizes - 1) // 2]], sizes)
    return medians


def compare_speeds(window: Window, signatures: Sequence[GroupedSums]) -> SpeedComparison:
    """Compare each of `signatures` with the runs of its chip model, in any stage and on any host."""
    comparison = SpeedComparison(np.zeros(len(signatures)), np.zeros(len(signatures)))
    for _, indexes in group_rows(_index_chip_models(window)):
        tables = [signatures[index] for index in indexes]
        run_index = np.repeat(indexes, [len(table["key"]) for table in tables])
        key, calls, time_ns, role = (
            np.concatenate([table[name] for table in tables]) for name in ("key", "calls", "time", "role")
        )
        _, signature_index, run_counts = np.unique(key, return_inverse=True, return_counts=True)
        is_comparable: Mask = has_shapes(key) & (role == KernelRole.STEADY) & (run_counts[signature_index] > 1)
        expected_ns = calls * compute_lower_medians(time_ns / calls, signature_index)
        for sums, values in zip(comparison, (time_ns, expected_ns), strict=True):
            sums += np.bincount(run_index, values * is_comparable, len(signatures))
    return comparison


def has_shapes(signature_keys: Ints) -> Mask:
    is_recorded: Mask = signature_keys % 2 == 1
    return is_recorded


def list_excess_kernels(observed: GroupedSums, reference: GroupedSums) -> list[tuple[int, float]]:
    """Return the name key and excess nanoseconds of each kernel with more time in `observed`, largest first."""
    excess_ns: dict[int, float] = {}
    for sign, table in ((1, observed), (-1, reference)):
        for kernel, time_ns, role in zip(*(table[name].tolist() for name in ("kernel", "time", "role")), strict=True):
            if role != KernelRole.WAITING:
                excess_ns[kernel] = excess_ns.get(kernel, 0) + sign * time_ns
    return _sort_positive(excess_ns)


def _sort_positive(values: Mapping[int, float]) -> list[tuple[int, float]]:
    return sorted((item for item in values.items() if item[1] > 0), key=lambda item: (-item[1], item[0]))


def _index_chip_models(window: Window) -> Ints:
    """Return an index for each run's chip variant. Unknown variants match the first known one."""
    variants = [run.device.variant for run in window.runs]
    default = next(filter(None, variants), "")
    return np.unique([variant or default for variant in variants], return_inverse=True)[1]
