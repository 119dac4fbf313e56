"""Steps from the `Step Id` column: each lasts from its first row's start to its last row's end."""

import numpy as np
from numpy.typing import ArrayLike

from proftail.common.arrays import group_rows
from proftail.parsers.batch import Batch, DeviceInfo, ExecutionKind, Ints, Op
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.state import Stateful

MAX_OPEN_STEPS = 16_384

StepSpan = tuple[int, int, int]  # A step's number, start and end.


class ExportStepTracker(Stateful):
    """Accumulates step spans. Rows arrive in any order, so a step stays open until its file has been read."""

    SAVED = ("open", "closed")

    def __init__(self) -> None:
        self.open: dict[tuple[int, int], tuple[int, int]] = {}  # By device and step.
        self.closed: dict[int, int] = {}  # By device, the highest step that was emitted.

    def add_rows(self, device: int, step: Ints, start_ns: Ints, end_ns: Ints) -> None:
        """Extend the open steps by these rows, ignoring those with a closed or negative step or no start time."""
        valid_rows = np.flatnonzero((step > self.closed.get(device, -1)) & (start_ns > 0))
        for step_id, rows in group_rows(step[valid_rows]):
            start, end = int(start_ns[valid_rows[rows]].min()), int(end_ns[valid_rows[rows]].max())
            earlier = self.open.get((device, step_id), (start, end))
            self.open[device, step_id] = min(start, earlier[0]), max(end, earlier[1])

    def close_steps(self, close_all: bool) -> dict[int, list[StepSpan]]:
        """Return the closed spans by device: all if `close_all`, else the earliest beyond `MAX_OPEN_STEPS`."""
        keep_count = 0 if close_all else MAX_OPEN_STEPS
        finished: dict[int, list[StepSpan]] = {}
        if len(self.open) > keep_count:
            for device, step in sorted(self.open, key=lambda key: key[1])[: len(self.open) - keep_count]:
                finished.setdefault(device, []).append((step, *self.open.pop((device, step))))
                self.closed[device] = step
        return finished


def build_step_batch(device: DeviceInfo, steps: ArrayLike, horizon_ns: int) -> Batch:
    """Return a batch of `steps`, each of which is a `StepSpan`."""
    step_id, start, end = np.array(steps, np.int64).reshape(-1, 3).T
    op = [Op(ExecutionKind.STEP, "step")]
    return create_plain_batch(device, op, np.zeros_like(start), start, end - start, horizon_ns, step=step_id)
