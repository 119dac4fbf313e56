"""Counts consecutive slow windows. Windows slide, so only non-overlapping ones are counted."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.live.window import SLOTS_PER_WINDOW, SlidingWindow


class Slowdown(NamedTuple):
    """An ongoing slowdown of one kernel or device."""

    windows: int
    ratio: float
    counted_slot: int  # The newest slot of the last window that incremented `windows`.
    last_slow_slot: int  # The newest slot of the last window that was slow.
    evidence: int
    call_ns: float  # The typical time of a call.
    lost_ratio: float  # The share of the window's time that the slowdown costs.


class SlowdownTracker(Struct):
    """Slowdowns by kernel, with hysteresis: one ends only when its excess over 1 is below half of the threshold's.

    If a window has too few calls to evaluate, as at the start of a burst, the slowdown and its values are retained for
    as long as gauges are.
    """

    recorded: dict[int, Slowdown] = field(name="streaks", default_factory=dict)

    def compute_slowdowns(
        self, ratios: GroupedSums, window: SlidingWindow, total_ns: int, thresholds: tuple[float, float]
    ) -> dict[int, Slowdown]:
        """Return the slowdowns by kernel, given the per-kernel `ratios` of `window`.

        `thresholds` are the ratios from which a kernel and the whole device are slow.
        """
        newest, keys = window.newest_slot, ratios["key"]
        oldest_retained_slot = newest - window.retention_seconds * 1e9 / window.slot_ns
        slowdowns = {
            key: slowdown for key, slowdown in self.recorded.items() if slowdown.last_slow_slot >= oldest_retained_slot
        }
        limits = np.where(keys == DEVICE_KEY, *thresholds[::-1])
        if not self.recorded and not (ratios["ratio"] >= limits).any():
            return {}
        is_ongoing = np.isin(keys, np.fromiter(self.recorded, np.uint64))
        is_slow = ratios["ratio"] >= np.where(is_ongoing, (1 + limits) / 2, limits)
        # A kernel that keeps its device slow stays slow too, so that the slowdown is still attributed to it.
        device_ratio = ratios["ratio"][is_slow & (keys == DEVICE_KEY)].min(initial=np.inf)
        is_slow |= is_ongoing & (ratios["ratio"] >= device_ratio)
        for key in keys[is_ongoing & ~is_slow].tolist():
            slowdowns.pop(key, None)
        names = ("key", "ratio", "evidence", "calls", "typical")
        rows = zip(*(ratios[name][is_slow].tolist() for name in names), strict=True)
        for key, ratio, evidence, calls, time in rows:
            windows, counted_slot = 1, newest
            if previous := self.recorded.get(key):
                is_new_window = newest - previous.counted_slot > SLOTS_PER_WINDOW
                windows, counted_slot = (
                    previous.windows + is_new_window,
                    newest if is_new_window else previous.counted_slot,
                )
            lost_ratio = min(time / max(total_ns, 1), 1) * (1 - 1 / ratio)
            slowdowns[key] = Slowdown(windows, ratio, counted_slot, newest, evidence, time / calls, lost_ratio)
        return slowdowns
