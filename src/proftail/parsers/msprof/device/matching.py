"""Matches executions to host tasks without the wraparound markers, which a device writes only at stop.

Task ids have 16 bits and wrap around. The candidates are the tasks with the execution's ids that were launched before
it started. A stream runs in order, so the match is the candidate near the stream's previous match, or otherwise the
last one launched. No queue holds half of the id range, so a candidate is excluded if a task that many positions later
was certainly launched before the start.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from proftail.common.arrays import group_rows, mark_run_ends, mark_run_starts, take_or_default
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.columnar.interval_index import KeyTimeIndex
from proftail.parsers.msprof.chips.base import CONTEXT_BITS, WHOLE_TASK, get_context_id, make_task_key
from proftail.parsers.msprof.framing import count_dropped
from proftail.parsers.msprof.host.task_metadata import ROW, STATIC, TaskEntries
from proftail.parsers.state import Stateful

MAX_POSITION_DISTANCE = 1024  # In task positions on a stream.
_MAX_QUEUE_LENGTH = 1 << 15
_NO_MATCH_YET = -2 * MAX_POSITION_DISTANCE


class TaskMatches(NamedTuple):
    entry: Ints  # The index in `TaskMatcher.pool`, or -1.
    consumes_task: Mask  # The task runs only once, and this execution consumes it.
    in_sequence: Mask  # It follows its stream's previous match, so no later record can change it.


class TaskMatcher(Stateful):
    """Buffers the launched host tasks of one task log, and matches executions to them."""

    SAVED: ClassVar = {"pool": "pool", "launched": "launch_counts", "matched": "matched_positions", "roles": "roles"}

    def __init__(self) -> None:
        self.pool = TaskEntries()
        self.launch_counts: dict[int, int] = {}  # The number of launched tasks, by stream.
        self.matched_positions: dict[int, int] = {}  # The position of each stream's previous match.
        self.roles = 0  # The union of the role flags of all tasks so far.

    def add_tasks(self, entries: TaskEntries) -> None:
        """Add `entries` to the pool. Also set the `position` of each single-use entry in its stream's launch order."""
        self.roles |= int(np.bitwise_or.reduce(entries.role))
        single_use_rows = np.flatnonzero(entries.role & STATIC == 0)
        is_task = get_context_id(entries.key) == WHOLE_TASK
        for stream, indexes in group_rows(entries.stream[single_use_rows]):
            rows = single_use_rows[indexes]
            entries.position[rows] = self.launch_counts.get(stream, 0) + np.cumsum(is_task[rows])
            self.launch_counts[stream] = int(entries.position[rows[-1]])
        self.pool += entries

    def match_executions(self, keys: Ints, earliest_start: Ints, latest_launch: Ints) -> TaskMatches:
        """Return a proposed task for each execution. The state is unchanged until `commit_matches`."""
        pool = self.pool
        index = KeyTimeIndex(pool.key, pool.time)
        first, stop = index.find_ranges(make_task_key(keys >> CONTEXT_BITS), latest_launch)
        if (get_context_id(pool.key) != WHOLE_TASK).any():  # Some sub-tasks have entries of their own.
            exact_first, exact_stop = index.find_ranges(keys, latest_launch)
            has_exact_match = exact_stop > exact_first
            first, stop = np.where(has_exact_match, exact_first, first), np.where(has_exact_match, exact_stop, stop)
        entry = take_or_default(index.order, np.where(stop > first, stop - 1, -1), -1)
        is_single_use = take_or_default(pool.role, entry, STATIC) & STATIC == 0
        if (is_ambiguous := is_single_use & (stop - first > 1)).any():
            streams = take_or_default(pool.stream, entry, -1)
            rows = np.flatnonzero(is_single_use & np.isin(streams, streams[is_ambiguous]))
            entry[rows] = self._match_sequentially(
                keys[rows], earliest_start[rows], index.order, first[rows], stop[rows]
            )
            is_single_use = take_or_default(pool.role, entry, STATIC) & STATIC == 0
        consumes_task = is_single_use & (take_or_default(pool.key, entry) == keys)
        consumer_indexes = np.full(len(pool) + 1, len(keys))
        np.minimum.at(consumer_indexes, entry[consumes_task], np.flatnonzero(consumes_task))
        available = np.arange(len(keys)) <= consumer_indexes[entry]
        entry[~available] = -1
        return TaskMatches(entry, consumes_task & available, self._is_in_sequence(entry, is_single_use & available))

    def commit_matches(self, matches: TaskMatches, count: int, output: ParserOutput) -> None:
        """Accept the first `count` proposals, and free the tasks that can no longer run."""
        pool, used = self.pool, matches.entry[:count][matches.consumes_task[:count]]
        if not len(used):
            return
        used = used[self._argsort_by_stream(used)]
        last = used[mark_run_ends(pool.stream[used])]
        self.matched_positions.update(zip(pool.stream[last].tolist(), pool.position[last].tolist(), strict=True))
        oldest = np.zeros(int(pool.stream.max()) + 1, np.int64)
        oldest[pool.stream[last]] = pool.position[last] - MAX_POSITION_DISTANCE
        is_removed = (pool.position < oldest[pool.stream]) & (pool.role & STATIC == 0)
        is_removed[used] = False
        count_dropped(pool.role[is_removed] & ROW != 0, "task_never_ran", output)
        is_removed[used] = True
        self.pool = pool[~is_removed]

    def get_last_launch(self, stream: Ints) -> Ints:
        """Return the launch tick of the last pending task on each `stream`, or 0 if there is none."""
        last = np.zeros(int(self.pool.stream.max(initial=0)) + 2, np.int64)
        last[self.pool.stream] = self.pool.time
        return last[np.minimum(stream, len(last) - 1)]

    def drop_oldest(self, max_count: int, static: bool, reason: str, output: ParserOutput) -> None:
        """Drop the oldest graph tasks (if `static`) or single-use tasks, so that at most `max_count` remain."""
        if len(self.pool) > max_count:
            is_selected = (self.pool.role & STATIC != 0) == static
            self._drop_tasks(is_selected & (np.cumsum(is_selected) <= is_selected.sum() - max_count), reason, output)

    def drop_pending(self, output: ParserOutput) -> None:
        self._drop_tasks(self.pool.role & STATIC == 0, "task_never_ran", output)

    @property
    def pending_task_count(self) -> int:
        return int(np.count_nonzero(self.pool.role & STATIC == 0))

    @property
    def pending_kernel_mask(self) -> Mask:
        is_pending: Mask = self.pool.role & (ROW | STATIC) == ROW
        return is_pending

    def _drop_tasks(self, dropped: Mask, reason: str, output: ParserOutput) -> None:
        count_dropped(self.pool.role[dropped] & ROW != 0, reason, output)
        self.pool = self.pool[~dropped]

    def _argsort_by_stream(self, entries: Ints) -> Ints:
        # NumPy sorts 16-bit keys by radix.
        return np.argsort(self.pool.stream[entries].astype(np.uint16), kind="stable")

    def _is_in_sequence(self, entry: Ints, is_single_use: Mask) -> Mask:
        """Return which single-use matches lie at most `MAX_POSITION_DISTANCE` positions after their stream's previous
        match. `entry` holds pool indexes.
        """
        rows = np.flatnonzero(is_single_use)
        rows = rows[self._argsort_by_stream(entry[rows])]
        stream, position = self.pool.stream[entry[rows]], self.pool.position[entry[rows]]
        previous, is_stream_start = np.roll(position, 1), mark_run_starts(stream)
        previous[is_stream_start] = [
            self.matched_positions.get(stream_id, _NO_MATCH_YET) for stream_id in stream[is_stream_start].tolist()
        ]
        in_sequence = np.zeros(len(entry), np.bool_)
        in_sequence[rows] = (position >= previous) & (position <= previous + MAX_POSITION_DISTANCE)
        return in_sequence

    def _match_sequentially(self, keys: Ints, earliest_start: Ints, order: Ints, first: Ints, stop: Ints) -> list[int]:
        """Apply the full matching rule sequentially, for streams on which an id has several candidates.

        This is rare: it requires lost executions, or a stream id that is reused within the clock tolerance.
        """
        pool, matched = self.pool, dict(self.matched_positions)
        roles, positions, streams, pool_keys, rows = (
            column.tolist() for column in (pool.role, pool.position, pool.stream, pool.key, order)
        )
        used: set[int] = set()
        matched_rows = []
        for key, start, low, high in zip(
            keys.tolist(), earliest_start.tolist(), first.tolist(), stop.tolist(), strict=True
        ):
            candidates = [row for row in rows[max(low, high - MAX_POSITION_DISTANCE) : high] if row not in used]
            newest = max(
                (positions[r] for r in candidates if not roles[r] & STATIC and pool.time[r] < start), default=0
            )
            candidates = [r for r in candidates if roles[r] & STATIC or positions[r] >= newest - _MAX_QUEUE_LENGTH]
            previous = matched.get(streams[rows[low]], _NO_MATCH_YET)
            nearby_rows = [
                r for r in candidates if not roles[r] & STATIC and abs(positions[r] - previous) <= MAX_POSITION_DISTANCE
            ]
            following_rows = [row for row in nearby_rows if positions[row] >= previous]
            entry = (following_rows or nearby_rows or candidates[-1:] or [-1])[0]
            if entry >= 0 and not roles[entry] & STATIC and pool_keys[entry] == key:
                used.add(entry)
                matched[streams[entry]] = positions[entry]
            matched_rows.append(entry)
        return matched_rows
