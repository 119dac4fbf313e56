"""Attributes the change in step time, or in the whole profiled span, to additive components."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.collectives.matching import match_collectives
from proftail.aggregation.core.timeline import TimeBreakdown
from proftail.aggregation.offline.comparison.kernels import KernelChange
from proftail.aggregation.offline.comparison.profile import ComparisonProfile
from proftail.parsers.batch import Floats

COMPONENTS = (
    *("speed", "mix", "calls", "new", "vanished", "unclear", "waiting"),
    *("communication", "idle", "overlap"),
)


class CallCountChange(NamedTuple):
    """The calls of one kernel per step or span, on each side."""

    kernel: str
    before: float
    after: float
    delta_ns: float  # The change in calls multiplied by BEFORE's mean duration.


class TimeAttribution(NamedTuple):
    """The time change in nanoseconds per device, by component. A positive value is a slowdown."""

    per_step: bool
    inferred: bool  # Some steps were inferred, not marked.
    # The number of steps, or else of run and device pairs, that each side is averaged over.
    sample_counts: tuple[int, int]
    before_ns: float
    components: dict[str, float]
    idle_causes: dict[str, float]
    call_counts: list[CallCountChange]  # The call counts that changed, by descending absolute `delta_ns`.
    # The part of the communication component that is waiting, if both sides have collectives matched across ranks.
    communication_wait_ns: float | None = None

    @property
    def total_ns(self) -> float:
        return sum(self.components.values())

    @property
    def communication_causes(self) -> dict[str, float]:
        """The communication component as `wait` and `transfer`, or empty if it cannot be split."""
        if (wait_ns := self.communication_wait_ns) is None:
            return {}
        return {"wait": wait_ns, "transfer": self.components["communication"] - wait_ns}

    @property
    def after_ns(self) -> float:
        """The "after" side's time per step or span: `before_ns` plus the changes of all components."""
        return self.before_ns + self.total_ns

    @property
    def ratio(self) -> float:
        return self.after_ns / self.before_ns


class _SideAverages:
    """One side's averages per step or span. `calls` and `time` are indexed by group."""

    def __init__(self, profile: ComparisonProfile, per_step: bool, has_clock: bool) -> None:
        step_times, groups = profile.step_times, np.arange(len(profile.groups.list_groups()), dtype=np.uint64)
        self.sample_count = len(step_times.steps if per_step else step_times.spans) if has_clock else 1
        sums = profile.get_sums_in_steps() if per_step else profile.all_calls.get_total()
        self.calls, measured_ns = (
            groupby.lookup_values(sums, name, groups, 0) / self.sample_count for name in ("calls", "time")
        )
        self.time: Floats = measured_ns
        # As in the total, warm-up calls count at the mean duration of the later calls.
        if profile.skipped.row_count:
            post_warm_up_sums = profile.statistics.get_sums()
            mean = groupby.lookup_values(
                post_warm_up_sums | {"mean": post_warm_up_sums["time"] / post_warm_up_sums["calls"]}, "mean", groups, 0
            )
            self.time = self.calls * mean
        self.split = step_times.sum_time_breakdown(per_step) if has_clock else TimeBreakdown(int(measured_ns.sum()))
        self.total_ns = self.split.profiled_ns / self.sample_count - float((measured_ns - self.time).sum())
        self.overlap_ns = self.split.compute_ns / self.sample_count - float(measured_ns.sum())


def attribute_time_change(
    before: ComparisonProfile, after: ComparisonProfile, kernels: Mapping[str, KernelChange]
) -> TimeAttribution | None:
    """Return the components of the time change, or None unless both sides ran kernels.

    Without timestamps, the span is the sum of the kernel durations.
    """
    if not (before.measured_ns and after.measured_ns):
        return None
    per_step = bool(before.step_times.steps and after.step_times.steps)
    has_clock = bool(before.step_times.spans and after.step_times.spans)
    old, new = (_SideAverages(profile, per_step, has_clock) for profile in (before, after))

    def compute_delta_ns(before_causes: int, after_causes: int) -> float:
        return after_causes / new.sample_count - before_causes / old.sample_count

    components, counts = _attribute_kernel_time(before, old, new, kernels)
    components |= {
        "communication": compute_delta_ns(old.split.communication_ns, new.split.communication_ns),
        "idle": compute_delta_ns(old.split.idle_ns, new.split.idle_ns),
        "overlap": new.overlap_ns - old.overlap_ns,
    }
    before_causes, after_causes = old.split.idle_causes, new.split.idle_causes
    if any(side["unknown"] == sum(side.values()) > 0 for side in (before_causes, after_causes)):
        # If one side has no launch times, every idle cause of the other would appear as a change.
        causes = dict.fromkeys(before_causes, 0.0) | {"unknown": components["idle"]}
    else:
        causes = {cause: compute_delta_ns(before_causes[cause], after_causes[cause]) for cause in before_causes}
    inferred = per_step and any(s.inferred for side in (before, after) for s in side.step_times.steps)
    before_share, after_share = _measure_wait_share(before), _measure_wait_share(after)
    wait_ns = None
    if before_share is not None and after_share is not None:
        wait_ns = compute_delta_ns(
            round(before_share * old.split.communication_ns), round(after_share * new.split.communication_ns)
        )
    return TimeAttribution(
        per_step, inferred, (old.sample_count, new.sample_count), old.total_ns, components, causes, counts, wait_ns
    )


def _measure_wait_share(profile: ComparisonProfile) -> float | None:
    """Return the share of the exposed communication of `profile` that is waiting, or None if nothing matches."""
    windows = match_collectives(profile.collectives.runs)
    if not any(window.has_matches for window in windows):
        return None
    exposed_ns = sum(run.split.communication_ns for run in profile.collectives.runs)
    return sum(int(window.compute_exposed_wait_ns().sum()) for window in windows) / max(exposed_ns, 1)


def _attribute_kernel_time(
    profile: ComparisonProfile, old: _SideAverages, new: _SideAverages, kernels: Mapping[str, KernelChange]
) -> tuple[dict[str, float], list[CallCountChange]]:
    """Return the kernel components of the change in nanoseconds, and the call counts that changed."""
    names = profile.groups.list_labels()
    kernel = np.array([name for name, _ in profile.groups.list_groups()], np.int64)
    old_mean = np.divide(old.time, old.calls, out=np.zeros(len(kernel)), where=old.calls > 0)
    on_same_shapes = (new.time - new.calls * old_mean) * (old.calls > 0)
    columns = (old.calls, old.time, new.calls, new.time, on_same_shapes)
    sums = (np.bincount(kernel, column, len(names)).tolist() for column in columns)
    components, counts = dict.fromkeys(COMPONENTS, 0.0), []
    for name, old_calls, old_ns, new_calls, new_ns, speed in zip(names, *sums, strict=True):
        if not (old_calls and new_calls and name in kernels):
            components["new"] += new_ns
            components["vanished"] -= old_ns
            continue
        change, calls = kernels[name], (new_calls - old_calls) * old_ns / old_calls
        components["calls"] += calls
        if not math.isclose(old_calls, new_calls):
            counts.append(CallCountChange(name, old_calls, new_calls, calls))
        if change.confounder:
            components["waiting" if change.confounder == "waits" else "unclear"] += new_ns - old_ns - calls
            continue
        if not change.has_shapes:
            speed = new_ns * (1 - 1 / (change.ratio or 1))
        components["speed"] += speed
        components["mix"] += new_ns - old_ns - calls - speed
    return components, sorted(counts, key=lambda call_count: (-abs(call_count.delta_ns), call_count.kernel))
