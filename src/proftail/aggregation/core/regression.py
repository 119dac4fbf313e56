"""Compares a signature profile with a reference: the latency ratios, and the evidence for each."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.signatures import MIN_SIGNATURE_CALLS
from proftail.common.arrays import find_run_starts
from proftail.parsers.batch import Floats, Ints, Mask
from proftail.parsers.roles import KernelRole

DEVICE_KEY = 0  # The key of the whole device among the kernels' keys.
MIN_COMPARED_CALLS = 10
_MIN_MIXED_CALLS = 20  # The minimum call count from which a mix of shapes can be recognized.
_SHIFT_TOLERANCE = 0.06
_MIN_DEVICE_SHARE = 0.1  # The share of a device's compared time that suffices for a device ratio.
_NEGLIGIBLE_SHIFT = 0.05  # A logarithm. A noisy signature that shifted by less is reported as unchanged.
# The share of a kernel's compared time that must be conclusive for its ratio to be reported.
_MIN_CONCLUSIVE_SHARE = 0.75


class Evidence(IntEnum):
    """Why two times are comparable, strongest first. Only the first two exclude a difference in work."""

    SAME_SHAPES = 0
    SAME_STEP = 1
    NO_SHAPES = 2
    VARYING_WORK = 3


def classify_evidence(profile: GroupedSums) -> Ints:
    """Return the `Evidence` of each signature in `profile`."""
    by_shapes = np.where(profile["key"] & 1, Evidence.SAME_SHAPES, Evidence.NO_SHAPES)
    return np.where(profile["role"] == KernelRole.STEADY, by_shapes, Evidence.VARYING_WORK)


class ProfileComparison(NamedTuple):
    """The result for each signature of the observed profile that could be compared with the reference."""

    rows: Ints  # Indexes into the observed profile.
    calls: Floats
    typical: Floats  # Their time without outliers.
    expected: Floats  # Their time at the reference's latency, down-weighted for those too noisy to compare.
    ratio: Floats  # 1 where the result is inconclusive, so that it raises no alert.
    evidence: Ints
    # False: the level has shifted, but noise or another mix of shapes could explain that.
    is_conclusive: Mask

    def aggregate_by_kernel(self, profile: GroupedSums) -> GroupedSums:
        """Return each kernel's `ratio` of observed to expected time, with its `evidence`, `calls` and `typical`.

        Each kernel, and `DEVICE_KEY`, uses the strongest evidence for which it has enough calls. `reported_ratio` is
        `ratio`, or NaN where too little of the time has a conclusive result.
        """
        kernel = profile["kernel"][self.rows] << 2 | self.evidence.astype(np.uint64)
        sums: GroupedSums = {"calls": self.calls, "typical": self.typical, "expected": self.expected}
        sums["conclusive"] = self.typical * self.is_conclusive
        sums = groupby.sum_by_key(sums | {"key": kernel, "taken": self.expected * self.ratio})
        device_sums = groupby.sum_by_key(sums | {"key": sums["key"] & 3})
        device_sums = {c: v if c == "key" else v.cumsum() for c, v in device_sums.items()}
        is_representative = device_sums["typical"] >= _MIN_DEVICE_SHARE * self.typical.sum()
        sums = groupby.merge_tables([groupby.select_rows(device_sums, is_representative), sums])
        sums = groupby.select_rows(sums, sums["calls"] >= MIN_COMPARED_CALLS)
        sums = groupby.select_rows(sums, find_run_starts(sums["key"] >> 2))
        keys, ratio = sums["key"] >> 2, sums["taken"] / sums["expected"]
        min_share = np.where(keys == DEVICE_KEY, _MIN_DEVICE_SHARE, _MIN_CONCLUSIVE_SHARE)
        return {
            "key": keys,
            "evidence": sums["key"] & 3,
            "ratio": ratio,
            "reported_ratio": np.where(sums["conclusive"] >= min_share * sums["typical"], ratio, np.nan),
            "calls": sums["calls"],
            "typical": sums["typical"],
        }


def compute_noise_margin(spread: Floats, calls: Floats) -> Floats:
    """Return the largest shift in log latency that chance explains, for a `spread` and a count of `calls`.

    It does not approach 0 with many calls, since a kernel whose duration depends on its data, such as attention over a
    growing cache, can stay at one end of its range for a whole window.
    """
    return spread * (1.75 + 3 / np.sqrt(calls))


def compare_profiles(observed: GroupedSums, reference: GroupedSums, max_steady_margin: float) -> ProfileComparison:
    """Compare each signature of `observed` with `reference`, allowing for the reference's spread.

    A signature whose noise margin is within `max_steady_margin` (a logarithm) gets its measured ratio. Any other has
    the ratio 1, and a lower weight, until it has shifted by more than its margin; it is inconclusive if it has shifted
    at all. Kernels that wait for peers are excluded.
    """
    reference_indexes, is_comparable = groupby.locate_keys(reference["key"], observed["key"])
    is_comparable &= observed["role"] != KernelRole.WAITING
    rows = np.flatnonzero(is_comparable & (observed["calls"] >= MIN_SIGNATURE_CALLS))
    current, baseline = groupby.select_rows(observed, rows), groupby.select_rows(reference, reference_indexes[rows])
    shift = current["level"] - baseline["level"]
    noise_margin = compute_noise_margin(baseline["spread"], current["calls"])
    noisy = noise_margin > max_steady_margin
    is_within_noise = noisy & (np.abs(shift) <= noise_margin)
    if (shapeless := current["key"] & 1 == 0).any():
        remixed, is_uniform, uniform_shift = _classify_shapeless_shifts(current, baseline, noisy)
        is_within_noise |= shapeless & remixed
        is_uniform &= shapeless & is_within_noise
        shift, is_within_noise = np.where(is_uniform, uniform_shift, shift), is_within_noise & ~is_uniform
    weight = np.where(is_within_noise, (max_steady_margin / 2 / np.maximum(noise_margin, max_steady_margin)) ** 2, 1)
    expected = current["calls"] * np.exp(baseline["level"]) * weight
    typical, ratio = current["calls"] * np.exp(current["level"]), np.exp(np.where(is_within_noise, 0, shift))
    is_conclusive = ~is_within_noise | (np.abs(shift) <= _NEGLIGIBLE_SHIFT)
    return ProfileComparison(
        rows, current["calls"], typical, expected, ratio, classify_evidence(current), is_conclusive
    )


def _classify_shapeless_shifts(observed: GroupedSums, reference: GroupedSums, noisy: Mask) -> tuple[Mask, Mask, Floats]:
    """Return which signatures changed their shape mix, which shifted uniformly, and the uniform shift.

    Without shapes, more large calls resemble a slowdown, and a mix of shapes resembles noise. A real slowdown shifts
    the fastest calls as far as the typical ones, and preserves the spread.
    """
    shift, fast_shift = observed["level"] - reference["level"], observed["fast"] - reference["fast"]
    mismatch = np.abs(shift - fast_shift)
    spread_change = np.abs(observed["spread"] - reference["spread"]) / np.maximum(reference["spread"], 1e-9)
    remixed = mismatch > np.clip(np.abs(shift) / 3, _SHIFT_TOLERANCE, 3 * _SHIFT_TOLERANCE)
    # With fewer calls, the two shifts could agree by chance.
    relative_spread: Floats = reference["spread"] / _SHIFT_TOLERANCE
    min_calls: Floats = np.maximum(_MIN_MIXED_CALLS, relative_spread**2)
    has_enough_calls: Mask = observed["calls"] >= min_calls
    return (
        remixed | noisy & (spread_change > 0.3),
        has_enough_calls & (mismatch <= _SHIFT_TOLERANCE) & (spread_change <= 0.1),
        np.clip(shift, np.minimum(fast_shift, 0), np.maximum(fast_shift, 0)),
    )
