"""Estimates the offsets between hosts' clocks, from the fact that the members of a collective end together."""

from collections import defaultdict, deque
from collections.abc import Iterable

from proftail.aggregation.core.collectives.matching import Window

_MAX_END_SPREAD_NS = 100_000  # Members on one host end this close, so a smaller offset does not show a second clock.


def compute_clock_shifts(windows: Iterable[Window]) -> dict[str, int]:
    """Return the nanoseconds, never negative, to add to the times of each run path. Other runs need no shift."""
    return {path: shift_ns for window in windows for path, shift_ns in _align_window(window).items() if shift_ns}


def _align_window(window: Window) -> dict[str, int]:
    """Return, by run path, the nanoseconds to add to a run's times to align them with the clock that is furthest
    ahead.
    """
    clocks = [run.host or run.origin.path for run in window.runs]
    edges: dict[str, list[tuple[str, int]]] = defaultdict(list)  # Another clock, and how far it is ahead.
    # A send can end before its receive, so those groups are used last.
    for group in sorted(window.groups, key=lambda group: group.is_point_to_point):
        first_clock = clocks[group.run_indexes[0]]
        for index, offset_ns in zip(group.run_indexes.tolist(), group.end_offset_ns.tolist(), strict=False):
            if window.runs[index].host or abs(offset_ns) > _MAX_END_SPREAD_NS:
                edges[first_clock].append((clocks[index], offset_ns))
                edges[clocks[index]].append((first_clock, -offset_ns))
    offsets_ns: dict[str, int] = {}
    for root in clocks:
        offsets_ns.setdefault(root, 0)
        queue = deque([root])
        while queue:
            clock = queue.popleft()
            for neighbor, offset_ns in edges.pop(clock, ()):
                if neighbor not in offsets_ns:
                    offsets_ns[neighbor] = offsets_ns[clock] + offset_ns
                    queue.append(neighbor)
    max_offset_ns = max(offsets_ns.values())
    return {run.origin.path: max_offset_ns - offsets_ns[clock] for run, clock in zip(window.runs, clocks, strict=True)}
