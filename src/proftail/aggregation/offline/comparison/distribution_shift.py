"""Distinguishes a change of speed from a change of shape mix, for a kernel without recorded shapes.

Each shape is a mode of the duration distribution. A new mix changes the heights of the modes, and a new speed shifts
them. Durations and shifts are natural logarithms.
"""

import math

import numpy as np

from proftail.aggregation.offline.comparison.significance import MIN_CALLS, PairedDistributions
from proftail.parsers.batch import Floats, Ints

_CRITICAL_MAX_Z = 4.0  # Standard errors, for the largest of many correlated scores.
_MIN_CALLS_FOR_MODES = 50
_BIN_WIDTH = 0.01
_MAX_SHIFT_BINS = round(math.log(2) / _BIN_WIDTH)  # At a larger shift, one shape's mode would match another's.
_GAUSSIAN_WINDOW = np.exp(-0.5 * (np.arange(-6, 7) / 2) ** 2)


class DistributionShift:
    """Tests on one group of `paired`, whose equal quantiles are typically `shift` apart."""

    def __init__(self, paired: PairedDistributions, group: int, shift: float) -> None:
        self._paired, self._group, self._shift = paired, group, shift
        self._old, self._new = paired.before_log_quantiles[group], paired.after_log_quantiles[group]

    def has_shifted_past(self, shift: float) -> bool:
        """Return whether a rank test shows that some of the calls shifted by more than `shift`.

        Several shapes make a kernel's spread wide, although each is steady. The test uses the duration that best
        separates the two sides, so that spread does not affect it.
        """
        (old, old_calls), (new, new_calls) = self._get_log_cells()
        order = np.argsort(np.concatenate([old + shift, new]), kind="stable")[:-1]
        old_below = np.cumsum(np.concatenate([old_calls, 0 * new_calls])[order])
        new_below = np.cumsum(np.concatenate([0 * old_calls, new_calls])[order])
        n, m = float(old_calls.sum()), float(new_calls.sum())
        pooled_share = (old_below + new_below) / (n + m)
        scores = (old_below / n - new_below / m) / np.sqrt(pooled_share * (1 - pooled_share) * (1 / n + 1 / m))
        return bool((scores * np.sign(shift)).max() > _CRITICAL_MAX_Z)

    def is_range_unchanged(self) -> bool:
        """Return whether the calls shifted within BEFORE's range. A change of speed shifts at least one end of it."""
        fast, slow = (self._old, self._new) if self._shift > 0 else (self._new, self._old)
        # Use the second highest quantile, since the highest contains the outliers.
        return bool(max(slow[0] - fast[0], slow[-2] - fast[-1]) < abs(self._shift) / 2)

    def has_longer_tail(self, threshold: float) -> bool:
        """Return whether several calls exceed BEFORE's maximum by `threshold`, and add over half of it to the total
        time.
        """
        old, _ = self._paired.before.get_group_cells(self._group)
        new, calls = self._paired.after.get_group_cells(self._group)
        excess_ns = (new - old[-1]) * (new > old[-1] * (1 + threshold))
        has_enough_calls = calls[excess_ns > 0].sum() >= MIN_CALLS
        return bool(has_enough_calls and excess_ns @ calls > threshold / 2 * (new @ calls))

    def has_maximum_doubled(self) -> bool:
        return bool(self._new[-1] - self._old[-1] > math.log(2))

    def is_shift_uniform(self) -> bool:
        """Return whether over 90% of the quantiles shifted equally, as they do under the same shape mix."""
        deviates = np.abs(self._new - self._old - self._shift) > abs(self._shift) / 4
        return bool(deviates.mean() < 0.1)

    def estimate_mode_shift(self) -> float | None:
        """Return the shift of the modes, regardless of their heights, or None unless it is significant."""
        cells = self._get_log_cells()
        if min(calls.sum() for _, calls in cells) < _MIN_CALLS_FOR_MODES:
            return None
        lowest = min(durations[0] for durations, _ in cells)
        bins_by_side = [np.round((durations - lowest) / _BIN_WIDTH).astype(np.int64) for durations, _ in cells]
        size = max(bins[-1] for bins in bins_by_side) + 1
        # Square roots, as in the Bhattacharyya coefficient, increase the weight of the low modes.
        old, new = (
            np.sqrt(np.convolve(np.bincount(bins, calls, size), _GAUSSIAN_WINDOW))
            for bins, (_, calls) in zip(bins_by_side, cells, strict=True)
        )
        overlap = np.correlate(np.pad(new, _MAX_SHIFT_BINS), old, "valid")
        best = int(overlap.argmax())
        shift = (best - _MAX_SHIFT_BINS) * _BIN_WIDTH
        ends = (self._new - self._old)[[0, -1]] * np.sign(shift)
        is_significant = 0 < best < 2 * _MAX_SHIFT_BINS and overlap[_MAX_SHIFT_BINS] < overlap[best] / 2
        return shift if is_significant and ends.min() > abs(shift) / 2 else None

    def _get_log_cells(self) -> list[tuple[Floats, Ints]]:
        """Return the log durations and their call counts, for BEFORE and for AFTER."""
        sides = (side.get_group_cells(self._group) for side in (self._paired.before, self._paired.after))
        return [(np.log(durations), calls) for durations, calls in sides]
