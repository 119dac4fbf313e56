"""Partitions runs into profiling windows. Group names and sequence numbers are unique only within one window."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath

from proftail.aggregation.core.collectives.recorder import RankRun

MAX_CLOCK_OFFSET_NS = 60 * 10**9


def partition_windows(runs: Iterable[RankRun]) -> list[list[RankRun]]:
    """Return the runs of each window of each job, in order of job and time. No window has a rank twice."""
    windows, pending = [], group_runs(runs, lambda run: run.job)
    while pending:
        candidate = pending.pop()
        if len(parts := _split_window(candidate)) > 1:
            pending += parts
        else:
            windows.append(sorted(candidate, key=lambda run: run.identity))
    return sorted(windows, key=lambda window: (window[0].job, window[0].first_ns, window[0].origin.path))


def group_runs(runs: Iterable[RankRun], get_key: Callable[[RankRun], Hashable]) -> list[list[RankRun]]:
    """Return `runs` grouped by `get_key`, in order of first appearance."""
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return list(groups.values())


def _split_window(runs: list[RankRun]) -> list[list[RankRun]]:
    """Return the parts of `runs` by the first criterion that shows them to be more than one window."""
    if len(parts := _split_at_gaps(runs, lambda run: (run.first_ns, run.last_ns + MAX_CLOCK_OFFSET_NS))) > 1:
        return parts
    if all(run.marked_steps for run in runs):
        parts = _split_at_gaps(runs, lambda run: (run.marked_steps[0], run.marked_steps[-1]))
        if len(parts) > 1:
            return parts
    runs = sorted(runs, key=lambda run: run.first_ns)
    repeats = [pair for same_rank in group_runs(runs, lambda run: run.identity) for pair in pairwise(same_rank)]
    if not repeats:
        return [runs]
    if any(later.first_ns <= earlier.last_ns for earlier, later in repeats):
        return _split_by_directory(runs)
    index = max(range(1, len(runs)), key=lambda index: runs[index].first_ns - runs[index - 1].first_ns)
    return [runs[:index], runs[index:]]


def _split_at_gaps(runs: Sequence[RankRun], get_bounds: Callable[[RankRun], tuple[int, int]]) -> list[list[RankRun]]:
    """Return the sets of `runs` that are connected by overlapping closed intervals."""
    parts: list[list[RankRun]] = []
    max_end = 0
    for run in sorted(runs, key=get_bounds):
        start, end = get_bounds(run)
        if not parts or start > max_end:
            parts.append([])
        parts[-1].append(run)
        max_end = max(max_end, end)
    return parts


def _split_by_directory(runs: list[RankRun]) -> list[list[RankRun]]:
    """Separate concurrent jobs that have no labels, by the first path component in which `runs` differ."""
    paths = {run: (*PurePath(run.origin.path).parts, str(index)) for index, run in enumerate(runs)}
    depth = next(index for index, names in enumerate(zip(*paths.values(), strict=False)) if len(set(names)) > 1)
    return group_runs(runs, lambda run: paths[run][depth])
