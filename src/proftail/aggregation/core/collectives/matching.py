"""Matches the collectives of a window across ranks, and splits their durations into wait and transfer.

The member with the shortest duration arrived last, and that duration is the transfer. Start times are never compared,
because the clocks of hosts differ.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.collectives.recorder import CollectiveTable, RankRun
from proftail.aggregation.core.collectives.windows import partition_windows
from proftail.common.arrays import Ints, Mask, find_run_starts, get_run_lengths, mark_run_starts, sum_by_group
from proftail.parsers.batch import Communicator

_DIGIT_KEYS = range(1, 1001)  # The group keys of a source that records only the last three digits of the hash.
_POINT_TO_POINT = re.compile(r"send|receive|recv", re.IGNORECASE)
_SEND = re.compile(r"send(?!recv)", re.IGNORECASE)
_RECEIVE = re.compile(r"receive|(?<!send)recv", re.IGNORECASE)
_UNEQUAL_PAYLOAD = re.compile(r"send|receive|recv|alltoall|(gather|scatter)v", re.IGNORECASE)
_MAX_INFERRED_RANK = 2**20


class GroupTotals(NamedTuple):
    """One communicator in one window. The arrays have one element for each of `run_indexes`."""

    communicator: Communicator
    run_indexes: Ints  # Into `Window.runs`.
    is_point_to_point: bool
    is_inconsistent: bool  # Its members disagree on operations or sizes, so nothing was matched.
    calls: Ints
    payload_bytes: Ints
    wait_ns: Ints
    caused_wait_ns: Ints
    transfer_ns: Ints  # Of the matched collectives.
    exposed_wait_ns: Ints
    exposed_transfer_ns: Ints  # Includes the unmatched collectives, except for point-to-point operations.
    exposed_unpaired_ns: Ints  # Of the unmatched point-to-point operations.
    end_offset_ns: Ints  # The median of a member's end time minus that of the first member.


@dataclass
class Window:
    """The matched runs of one profiling window of one job."""

    runs: list[RankRun]  # Ordered by rank.
    groups: list[GroupTotals] = field(default_factory=list)
    missing_ranks: list[int] = field(default_factory=list)

    @property
    def has_matches(self) -> bool:
        return any(group.transfer_ns.any() for group in self.groups)

    def sum_by_run(self, column: str) -> Ints:
        """Return the sum over all groups of the `GroupTotals` array named `column`, for each of `runs`."""
        sums = np.zeros(len(self.runs), np.int64)
        for group in self.groups:
            sums[group.run_indexes] += getattr(group, column)
        return sums

    def compute_exposed_wait_ns(self) -> Ints:
        """Return each run's exposed waiting. It includes unpaired point-to-point operations, which mostly wait."""
        exposed_ns = np.array([run.split.communication_ns for run in self.runs])
        # Concurrent collectives count once, as transfer if any of them transfers.
        max_wait_ns = self.sum_by_run("exposed_wait_ns") + self.sum_by_run("exposed_unpaired_ns")
        wait_ns: Ints = np.clip(exposed_ns - self.sum_by_run("exposed_transfer_ns"), 0, max_wait_ns)
        return wait_ns


def format_group_key(key: int) -> str:
    """Return the three digits by which the vendor's names refer to the group `key`, or "" if `key` is 0."""
    return f"{key - 1 if key in _DIGIT_KEYS else key % 2**64 % 1000:03d}" if key else ""


def match_collectives(runs: Iterable[RankRun]) -> list[Window]:
    """Return the windows of `runs`, and set `wait_ns` in each run's collectives."""
    return [_match_window(window_runs) for window_runs in partition_windows(runs)]


def _match_window(runs: list[RankRun]) -> Window:
    """Return the `Window` of `runs`, with each communication group matched and the missing ranks inferred."""
    window = Window(runs)
    communicators: dict[int, Communicator] = {}
    for run in runs:
        for key, communicator in run.communicators.items():
            previous = communicators.get(key, communicator)
            min_size = max(previous.min_size, communicator.min_size)
            communicators[key] = (previous if previous.ranks else communicator)._replace(min_size=min_size)
    for key, slices in _index_groups(runs).items():
        window.groups.append(_GroupMatcher(runs, communicators.get(key, Communicator(key)), slices).match_group())
    present_ranks = {run.rank for run in runs}
    if all(run.device.rank is not None for run in runs):
        sizes = (max(item.min_size, max(item.ranks, default=-1) + 1) for item in communicators.values())
        world_size = min(max(max(present_ranks) + 1, max(sizes, default=0)), _MAX_INFERRED_RANK)
        window.missing_ranks = [rank for rank in range(world_size) if rank not in present_ranks]
    return window


def _index_groups(runs: Sequence[RankRun]) -> dict[int, dict[int, slice]]:
    """Return the rows of each group, by group key and run index.

    A three-digit key is replaced by the only full key with those digits that the run, or else the window, has.
    """
    groups: dict[int, dict[int, slice]] = defaultdict(dict)
    slices = [dict(_iterate_group_slices(run.collectives)) for run in runs]
    window_keys = _index_by_digits({key for run_slices in slices for key in run_slices})
    for index, run in enumerate(runs):
        run_keys = _index_by_digits(run.communicators)
        for key, rows in slices[index].items():
            candidates = run_keys.get(digits := format_group_key(key)) or window_keys.get(digits, [])
            groups[candidates[0] if key in _DIGIT_KEYS and len(candidates) == 1 else key][index] = rows
    return groups


def _index_by_digits(keys: Iterable[int]) -> dict[str, list[int]]:
    """Group the full communicator `keys` by their digits, skipping keys that are only digits."""
    keys_by_digits = defaultdict(list)
    for key in keys:
        if key not in _DIGIT_KEYS:
            keys_by_digits[format_group_key(key)].append(key)
    return keys_by_digits


def _iterate_group_slices(table: CollectiveTable) -> Iterator[tuple[int, slice]]:
    """Yield each group key and its slice of `table`, which must be sorted by group."""
    starts = find_run_starts(table.group).tolist()
    for start, stop in zip(starts, [*starts[1:], len(table)], strict=False):
        yield int(table.group[start]), slice(start, stop)


class _GroupMatcher:
    """Matches one group. Its temporary memory is proportional to the collectives of that group."""

    def __init__(self, runs: Sequence[RankRun], communicator: Communicator, slices: Mapping[int, slice]) -> None:
        self._runs, self._communicator, self._slices = runs, communicator, slices
        self._table = CollectiveTable(*(runs[index].collectives.data[:, rows] for index, rows in slices.items()))
        self._calls = np.array([rows.stop - rows.start for rows in slices.values()])
        self._member: Ints = np.repeat(np.arange(len(slices)), self._calls)
        self._op_names: dict[str, int] = {}
        ops = []
        for index, rows in slices.items():
            mapping = np.array([self._op_names.setdefault(name, len(self._op_names)) for name in runs[index].op_names])
            ops.append(mapping[runs[index].collectives.op[rows]])
        self._op: Ints = np.concatenate(ops)

    def match_group(self) -> GroupTotals:
        """Match the group's collectives across its members and return the totals by member. Also write each
        collective's `wait_ns` into its run, or -1 if it is unmatched.
        """
        table, member = self._table, self._member
        is_point_to_point = self._match_op_names(_POINT_TO_POINT)
        rows, starts, is_consistent = self._find_instances(is_point_to_point)
        sizes = get_run_lengths(starts, len(rows))
        last_arrivals = rows[starts]
        wait_ns = np.full(len(table), -1)
        wait_ns[rows] = table.duration_ns[rows] - np.repeat(table.duration_ns[last_arrivals], sizes)
        caused_wait_ns = np.add.reduceat(wait_ns[rows], starts)
        wait_ns[last_arrivals[sizes == 1]] = -1
        member_waits = np.split(wait_ns, np.cumsum(self._calls)[:-1])
        for (index, run_rows), member_wait_ns in zip(self._slices.items(), member_waits, strict=True):
            self._runs[index].collectives.wait_ns[run_rows] = member_wait_ns

        is_matched = wait_ns >= 0
        wait_ns = np.maximum(wait_ns, 0)
        transfer_ns = table.duration_ns - wait_ns
        # This much would remain exposed without the wait, since the same compute would then overlap the transfer.
        exposed_transfer_ns = np.maximum(table.exposed_ns - wait_ns, 0)
        exposed_unpaired_ns = exposed_transfer_ns * (is_point_to_point & ~is_matched)
        member_count = len(self._calls)
        return GroupTotals(
            communicator=self._communicator,
            run_indexes=np.array(list(self._slices)),
            is_point_to_point=bool(is_point_to_point.any()),
            is_inconsistent=not is_consistent,
            calls=self._calls,
            payload_bytes=sum_by_group(member, table.payload_bytes, member_count),
            wait_ns=sum_by_group(member, wait_ns, member_count),
            caused_wait_ns=sum_by_group(member[last_arrivals], caused_wait_ns, member_count),
            transfer_ns=sum_by_group(member, transfer_ns * is_matched, member_count),
            exposed_wait_ns=sum_by_group(member, table.exposed_ns - exposed_transfer_ns, member_count),
            exposed_transfer_ns=sum_by_group(member, exposed_transfer_ns - exposed_unpaired_ns, member_count),
            exposed_unpaired_ns=sum_by_group(member, exposed_unpaired_ns, member_count),
            end_offset_ns=self._measure_end_offsets(rows, sizes),
        )

    def _match_op_names(self, pattern: re.Pattern[str]) -> Mask:
        """Return whether `pattern` occurs in the operation name of each row."""
        is_match: Mask = np.array([bool(pattern.search(name)) for name in self._op_names])[self._op]
        return is_match

    def _find_instances(self, is_point_to_point: Mask) -> tuple[Ints, Ints, bool]:
        """Return the rows ordered by instance and duration, each instance's first index, and whether they agree."""
        table, member, communicator = self._table, self._member, self._communicator
        sequence, replay, op = table.sequence.copy(), table.replay.copy(), self._op.copy()
        is_matchable = ~is_point_to_point & (communicator.key != 0)
        # The peer of a point-to-point operation is known only in a group of two.
        if communicator.key and max(len(self._calls), len(communicator.ranks), communicator.min_size) == 2:
            is_send, is_receive = self._match_op_names(_SEND), self._match_op_names(_RECEIVE)
            is_matchable = ~(is_send | is_receive)
            for sender in (0, 1):
                sends = np.flatnonzero(is_send & (member == sender))
                receives = np.flatnonzero(is_receive & (member != sender))
                for rows in (sends, receives) if len(sends) == len(receives) else ():
                    sequence[rows], replay[rows], op[rows] = np.arange(len(rows)), -1 - sender, -1
                    is_matchable[rows] = True
        rows = np.flatnonzero(is_matchable)
        rows = rows[np.lexsort((replay[rows], sequence[rows]))]  # Stable, so the rows of a member stay adjacent.
        is_start = mark_run_starts(sequence[rows], replay[rows])
        starts, instance = np.flatnonzero(is_start), np.cumsum(is_start) - 1
        payload_bytes = (table.payload_bytes * ~self._match_op_names(_UNEQUAL_PAYLOAD))[rows]
        max_payload_bytes = np.maximum.reduceat(payload_bytes, starts)[instance]
        has_other_payload = (payload_bytes > 0) & (payload_bytes != max_payload_bytes)
        has_other_op = mark_run_starts(op[rows]) & ~is_start
        is_repeated = ~mark_run_starts(member[rows]) & ~is_start
        if len(self._calls) > 1 and (has_other_payload | has_other_op | is_repeated).any():
            return rows[:0], starts[:0], False
        if len(self._calls) == 1:
            return rows[:0], starts[:0], True
        return rows[np.lexsort((table.duration_ns[rows], instance))], starts, True

    def _measure_end_offsets(self, rows: Ints, sizes: Ints) -> Ints:
        """Return `GroupTotals.end_offset_ns` over the instances that have all members, or no values if none has."""
        member_count = len(self._calls)
        rows = rows[np.repeat(sizes == member_count, sizes)].reshape(-1, member_count)
        if not len(rows):
            return np.zeros(0, np.int64)
        rows = np.sort(rows, axis=1)  # Row indexes ascend with the member index.
        end_ns: Ints = self._table.start_ns[rows] + self._table.duration_ns[rows]
        offset_ns: Ints = np.median(end_ns - end_ns[:, :1], axis=0).astype(np.int64)
        return offset_ns
