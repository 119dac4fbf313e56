"""A set of closed integer intervals, with vectorised membership tests."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


class IntervalSet:
    """An immutable set. `bounds` has one sorted, disjoint `(first, last)` row per interval.

    With `max_count`, the narrowest gaps are closed until at most that many intervals remain.
    """

    def __init__(self, bounds: ArrayLike = (), max_count: int | None = None) -> None:
        rows = np.asarray(bounds, np.int64).reshape(-1, 2)
        if len(rows) > 1:
            rows = rows[np.argsort(rows[:, 0], kind="stable")]
            firsts, lasts = rows[:, 0], np.maximum.accumulate(rows[:, 1])
            widths = firsts[1:] - lasts[:-1]
            gaps = np.flatnonzero(widths > 0)
            if max_count is not None and len(gaps) >= max_count:
                gaps = np.sort(gaps[np.argsort(-widths[gaps], kind="stable")[: max_count - 1]])
            rows = np.stack([firsts[np.r_[0, gaps + 1]], lasts[np.r_[gaps, -1]]], axis=1)
        self.bounds: NDArray[np.int64] = rows

    def __len__(self) -> int:
        return len(self.bounds)

    def merge_intervals(self, bounds: NDArray[np.int64], max_count: int | None = None) -> IntervalSet:
        """Return the union with the intervals in `bounds`."""
        return IntervalSet(np.vstack([self.bounds, bounds]), max_count)

    def contains_values(self, values: NDArray[np.int64], tolerance: int = 0) -> NDArray[np.bool_]:
        """Return, for each of `values`, whether it is within `tolerance` of an interval."""
        if not len(self):
            return np.zeros(len(values), np.bool_)
        index = np.searchsorted(self.bounds[:, 0], values + tolerance, "right") - 1
        is_inside: NDArray[np.bool_] = (index >= 0) & (values - tolerance <= self.bounds[index, 1])
        return is_inside
