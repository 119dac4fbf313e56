"""The time totals of one device, which `report` and `/metrics` share."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from proftail.aggregation.core.names import NamedOps
from proftail.aggregation.core.run_analyzer import StepRow
from proftail.aggregation.core.step_inference import DetectedStep
from proftail.aggregation.core.timeline import FinalizedInterval, TimeBreakdown
from proftail.parsers.batch import ExecutionKind, Ints
from proftail.parsers.roles import KernelRole
from proftail.parsers.state import State, Stateful

# These are stored keys, and the values of `kind` in `api.load`.
KIND_NAMES = frozendict(
    {
        ExecutionKind.KERNEL: "kernel",
        ExecutionKind.COLLECTIVE: "collective",
        ExecutionKind.COLLECTIVE_PART: "collective_part",
        ExecutionKind.UNATTRIBUTED: "unattributed",
        ExecutionKind.STEP: "step",
        ExecutionKind.SCHEDULER: "scheduler",
    }
)
# In the field order of `TimeBreakdown`.
_SPLIT_KEYS = ("compute_ns", "communication_ns", "idle_ns", "host_ns", "queued_ns")


class CallTotal(NamedTuple):
    """A call count and the sum of the durations."""

    calls: int
    time_ns: int


class DeviceTimeTotals(Stateful):
    """A device's execution totals by `ExecutionKind`, and the breakdown of its profiled time."""

    def __init__(self, sums: Mapping[str, int] | None = None) -> None:
        self._sums = Counter(sums)

    def add_calls(self, named: NamedOps, calls: Ints, time_ns: Ints) -> None:
        """Add `calls` and `time_ns`, which are indexed by the ops of `named`. Step markers are skipped."""
        for kind in map(ExecutionKind, set(named.kinds.tolist()) - {ExecutionKind.STEP}):
            ops = named.kinds == int(kind)
            self._sums[f"{KIND_NAMES[kind]}_calls"] += int(calls[ops].sum())
            self._sums[f"{KIND_NAMES[kind]}_ns"] += int(time_ns[ops].sum())
        self._sums["waiting_ns"] += int(time_ns[named.roles == int(KernelRole.WAITING)].sum())

    def add_intervals(self, intervals: Iterable[FinalizedInterval]) -> None:
        for interval in intervals:
            self.add_breakdown(interval.compute_breakdown())

    def add_breakdown(self, split: TimeBreakdown) -> None:
        self._sums.update(dict(zip(_SPLIT_KEYS, split, strict=True)))

    def count_steps(self, steps: Iterable[DetectedStep | StepRow]) -> None:
        for step in steps:
            self._sums["step_calls"] += 1
            self._sums["step_ns"] += step.end_ns - step.start_ns
            self._sums["inferred_steps"] += step.inferred

    @property
    def inferred_steps(self) -> int:
        return self._sums["inferred_steps"]

    @property
    def waiting_ns(self) -> int:
        """The part of the kernels' time that was in kernels that wait for peers."""
        return self._sums["waiting_ns"]

    def get_total(self, kind: ExecutionKind) -> CallTotal:
        return CallTotal(*(self._sums[f"{KIND_NAMES[kind]}_{unit}"] for unit in ("calls", "ns")))

    @property
    def split(self) -> TimeBreakdown:
        return TimeBreakdown(*(self._sums[part] for part in _SPLIT_KEYS))

    def save_state(self) -> State:
        return dict(self._sums)

    def restore_state(self, state: State) -> None:
        self._sums = Counter(state)
