"""Merges the master tasks of a collective into one execution, from the first start to the last end."""

from typing import ClassVar

import numpy as np

from proftail.common.arrays import mark_run_starts
from proftail.parsers.base import ParserOutput
from proftail.parsers.msprof.device.executions import JoinedRows
from proftail.parsers.msprof.framing import MAX_TICK, count_dropped
from proftail.parsers.msprof.host.op_registry import OpRegistry
from proftail.parsers.msprof.host.task_metadata import LAST_MEMBER, MEMBER, ROW, STATIC
from proftail.parsers.state import Stateful

_MAX_OPEN = 4096
_MAX_NUMBERED = 65_536


class CollectiveAssembler(Stateful):
    """Buffers incomplete collectives, and numbers the completed ones."""

    SAVED: ClassVar = {"open": "incomplete", "counts": "counts", "replays": "replays"}

    def __init__(self, descriptions: OpRegistry) -> None:
        self.incomplete = JoinedRows()
        self.counts: dict[int, int] = {}  # By group.
        # The sequence number and replay count, by graph launch id.
        self.replays: dict[int, list[int]] = {}
        self._descriptions = descriptions

    def assemble_collectives(self, rows: JoinedRows, has_ended: bool, output: ParserOutput) -> JoinedRows:
        """Consume the collective members in `rows`, and return the collectives that have ended."""
        members = rows[np.flatnonzero(rows.role & (MEMBER | LAST_MEMBER))]
        if not len(members) and not (has_ended and len(self.incomplete)):
            return JoinedRows()
        # A parent task is not timed itself, but its end shows that all its sub-tasks have ended.
        is_untimed = members.role & MEMBER == 0
        members.start[is_untimed], members.end[is_untimed] = MAX_TICK, 0
        members = self.incomplete + members
        order = np.argsort(members.collective_id, kind="stable")
        is_last_member = members.role[order] & LAST_MEMBER != 0
        starts = np.flatnonzero(mark_run_starts(members.collective_id[order]) | np.roll(is_last_member, 1))
        last_indexes = order[np.append(starts[1:], len(order)) - 1]
        collectives = members[last_indexes]
        collectives.start[:] = np.minimum.reduceat(members.start[order], starts)
        collectives.time[:] = np.minimum.reduceat(members.time[order], starts)
        collectives.end[:] = np.maximum.reduceat(members.end[order], starts)
        collectives = collectives[np.argsort(last_indexes)]

        is_ended = (collectives.role & LAST_MEMBER != 0) | has_ended
        is_ended[:-_MAX_OPEN] = True
        for row in np.flatnonzero(~is_ended).tolist():
            # Its last task was lost if a later collective on its stream has ended.
            is_ended[row] = (is_ended[row:] & (collectives.stream[row:] == collectives.stream[row])).any()
        self.incomplete = collectives[~is_ended]
        is_timed = collectives.start <= collectives.end
        count_dropped(is_ended & ~is_timed, "task_never_ran", output)
        return self._assign_numbers(collectives[is_ended & is_timed])

    def drop_incomplete(self, output: ParserOutput) -> None:
        """Drop the incomplete collectives. In an unfinished run, their remaining tasks may be in the device's
        buffer.
        """
        count_dropped(self.incomplete.role != 0, "task_never_ran", output)
        self.incomplete = JoinedRows()

    def _assign_numbers(self, rows: JoinedRows) -> JoinedRows:
        """Set each row's sequence number in its group and its replay count, which the vendor's name includes."""
        groups = self._descriptions.table.group[rows.collective].tolist()
        numbers = []
        for group, launch, static in zip(
            groups, rows.collective_id.tolist(), (rows.role & STATIC).tolist(), strict=True
        ):
            number_and_replay = self.replays.get(launch)
            if number_and_replay is None:
                number_and_replay = [self.counts.get(group, 0), 0]
                self.counts[group] = number_and_replay[0] + 1
                if static and len(self.replays) < _MAX_NUMBERED:
                    self.replays[launch] = number_and_replay
            number_and_replay[1] += 1
            numbers.append(tuple(number_and_replay))
        if numbers:
            rows.number[:], rows.replay[:] = np.array(numbers).T
        rows.op[:], rows.role[:] = rows.collective, ROW
        rows.operands[:] = rows.blocks[:] = 0
        return rows
