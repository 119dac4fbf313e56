"""Estimates the shift between two samples of durations, and its statistical significance.

All shifts are natural logarithms of AFTER divided by BEFORE. docs/compare.md describes the rule.
"""

from typing import NamedTuple

import numpy as np

from proftail.aggregation.offline.comparison.profile import DurationDistributions
from proftail.parsers.batch import Floats, Ints

MIN_CALLS = 3  # With fewer calls, an outlier cannot be distinguished from the typical call.

_CRITICAL_Z = 3.5  # Standard errors; chance exceeds it for one kernel in 4,000.
# The assumed error of a single call. It decreases faster with the call count than the measured error.
_SINGLE_CALL_ERROR = 0.1
_SIGNIFICANCE_LEVEL = 0.001  # The accepted probability that values agree by chance.
_MAD_TO_SIGMA = 1.4826
_QUANTILE_COUNT = 25
_PERCENTILES = tuple(range(2, 100, 100 // _QUANTILE_COUNT))


class ShiftEstimates(NamedTuple):
    """Estimated shifts with their noise margins."""

    shift: Floats
    margin: Floats  # The largest shift that noise could explain.


class PairedDistributions:
    """The distributions of the same groups, such as one kernel on one shape, on both sides. No group may be empty."""

    def __init__(self, before: DurationDistributions, after: DurationDistributions) -> None:
        self.before, self.after = before, after
        self._min_calls = np.minimum(before.calls, after.calls)
        self._has_too_few_calls = self._min_calls < MIN_CALLS
        # A spread that was measured on few calls is often too small, as in Student's t.
        self._critical_values = _CRITICAL_Z * (1 + 8 / (before.calls + after.calls))
        # For each group, evenly spaced quantiles from the 2nd to the 98th percentile.
        self.before_log_quantiles, self.after_log_quantiles = (
            np.log(before.compute_quantiles(_PERCENTILES)),
            np.log(after.compute_quantiles(_PERCENTILES)),
        )
        error = self._compute_sampling_error(before.deviation / before.mean, after.deviation / after.mean)
        self._mean = ShiftEstimates(np.log(after.mean / before.mean), self._critical_values * error)
        self._typical = self._estimate_typical_shifts(error)

    def estimate_shifts(self, parent: Ints) -> ShiftEstimates:
        """Return one time-weighted shift for each set of groups with the same `parent`.

        It is the shift of the typical call, unless the shift of the mean differs from that by more than its margin:
        then a subset of the calls changed that is too large to be outliers.
        """
        typical, mean = self._pool_shifts(self._typical, parent), self._pool_shifts(self._mean, parent)
        partial = np.abs(mean.shift - typical.shift) > mean.margin
        return ShiftEstimates(*np.where(partial, mean, typical))

    def _estimate_typical_shifts(self, mean_error: Floats) -> ShiftEstimates:
        """Return each group's median quantile shift. `mean_error` is used for groups with too few calls."""
        # Pairing equal quantiles keeps a kernel's fast and slow modes apart, and the median of
        # the pairs ignores warm-up calls and the edges between the modes.
        pairs: Floats = self.after_log_quantiles - self.before_log_quantiles
        shift: Floats = np.median(pairs, axis=1)
        deviations: Floats = np.abs(pairs - shift[:, None])
        sorted_deviations: Floats = np.sort(deviations, axis=1)
        deviation_p67, deviation_p80 = (
            sorted_deviations[:, _QUANTILE_COUNT * 2 // 3],
            sorted_deviations[:, _QUANTILE_COUNT * 4 // 5],
        )
        error = self._compute_sampling_error(
            _estimate_robust_spread(self.before_log_quantiles), _estimate_robust_spread(self.after_log_quantiles)
        )
        error = np.where(self._has_too_few_calls, mean_error, error)
        # Between random samples, the pairs differ by about the sampling error. If they agree far better than chance
        # allows, both sides made the same calls, and the spread between those calls is not noise.
        degrees_of_freedom = np.clip(self._min_calls - 1, 1, 4)
        same_calls = deviation_p80 < error * _SIGNIFICANCE_LEVEL ** (1 / degrees_of_freedom)
        error = np.where(same_calls, deviation_p80 / 2, error)
        return ShiftEstimates(shift, np.maximum(self._critical_values * error, deviation_p67))

    def _compute_sampling_error(self, old_spread: Floats, new_spread: Floats) -> Floats:
        return np.sqrt(old_spread**2 / self.before.calls + new_spread**2 / self.after.calls)

    def _pool_shifts(self, groups: ShiftEstimates, parent: Ints) -> ShiftEstimates:
        """Combine the shifts and margins of the `groups` that have the same `parent`, weighted by time."""
        after_ns = self.after.total
        baseline_ns = after_ns / np.exp(groups.shift)
        pooled_after_ns, pooled_baseline_ns = np.bincount(parent, after_ns), np.bincount(parent, baseline_ns)
        shift = np.log(pooled_after_ns / pooled_baseline_ns)
        weight = (after_ns / pooled_after_ns[parent] + baseline_ns / pooled_baseline_ns[parent]) / 2
        # For a group with too few calls to measure a spread, use its deviation from the rest of its set.
        residual = np.abs(groups.shift - shift[parent]) / np.maximum(1 - weight, 1e-6)
        margins = np.maximum(groups.margin, self._has_too_few_calls * _CRITICAL_Z * residual)
        variance = np.bincount(parent, (weight * margins) ** 2).astype(np.float64)
        # Agreement between several groups lowers the variance, however noisy each group is.
        degrees_of_freedom = np.maximum(1 / np.bincount(parent, weight**2) - 1, 0.5)
        errors = np.maximum(_CRITICAL_Z, _SIGNIFICANCE_LEVEL ** (-1 / degrees_of_freedom))
        between_group_variance = np.bincount(parent, (weight * residual) ** 2) * errors**2
        variance = np.where(np.bincount(parent) > 2, np.minimum(variance, between_group_variance), variance)
        for side in (self.before, self.after):
            effective_calls = 1 / np.bincount(parent, weight**2 / side.calls)
            variance = variance + (_CRITICAL_Z * _SINGLE_CALL_ERROR / effective_calls) ** 2
        return ShiftEstimates(shift, np.sqrt(variance))


def _estimate_robust_spread(quantiles: Floats) -> Floats:
    """Return each row's standard deviation, estimated from the median absolute deviation of its quantiles."""
    medians: Floats = quantiles[:, [_QUANTILE_COUNT // 2]]
    deviations: Floats = np.abs(quantiles - medians)
    median_deviation: Floats = np.median(deviations, axis=1)
    return _MAD_TO_SIGMA * median_deviation
