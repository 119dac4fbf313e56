"""Decides whether two inputs hold the same executions, from a bounded sample of each one's kernels."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import product

import numpy as np

from proftail.parsers.batch import Batch, ExecutionKind, Ints
from proftail.parsers.sessions import ROUNDING_NS

MIN_MATCHES = 4  # Fewer kernels could agree by chance on two devices of one job.
HEAD_ROWS = 16  # A fingerprint always keeps a device's first kernels.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 256, 16_384
KERNELS_PER_SAMPLE_ROW = 512  # Gives each read of a large export several sampled kernels to compare.
_DURATION_TOLERANCE_NS = 2  # The vendor rounds start and end separately.
_MAX_SHIFT_NS = 100_000  # The 2024 exporter shifts all start times by up to 90 µs.
_SPREADSHEET_RESOLUTION_NS = 10_000  # A spreadsheet keeps 15 digits, so it rounds a start time to 10 µs.
_JITTER_NS = _SPREADSHEET_RESOLUTION_NS + 2 * ROUNDING_NS
_MAX_NEIGHBORS = 8  # Rows that are compared with one sampled kernel.
_MAX_SHIFT_CANDIDATES = 256  # The same, when the start times may be shifted.
_MIN_MATCH_RATIO = 0.85  # Of the kernels that must match if their start times cannot.
_MINUTE_NS = 60 * 10**9

type KernelTimes = dict[int, Ints]
"""For each device, one `(start_ns, duration_ns)` row per kernel, sorted by start.

If no kernel has a start time, the times are *undated*: each start is 0, and the rows are in input order.
"""

type Fingerprint = KernelTimes
"""A device's first `HEAD_ROWS` kernels, its last one, and a sample that is spread evenly over time."""


class Agreement(IntEnum):
    """The result of a comparison. Between devices, the highest value wins."""

    UNKNOWN = 0  # Too few sampled kernels are in the compared time range.
    DIFFERENT = 1
    SHIFTED = 2  # The same executions, with other start times or another device id.
    EXACT = 3


def extract_kernel_times(batches: Iterable[Batch], undated: bool = False) -> KernelTimes:
    """Return the times of all kernels in `batches` that have a start time, or with `undated`, that have none."""
    times: KernelTimes = {}
    for batch in batches:
        used_ops = np.flatnonzero(op_counts := np.bincount(batch.op))
        is_kernel = np.zeros(len(op_counts), np.bool_)
        is_kernel[used_ops] = [batch.ops[index].kind is ExecutionKind.KERNEL for index in used_ops.tolist()]
        selected = np.flatnonzero(is_kernel[batch.op] & ((batch.start_ns > 0) != undated))
        if len(selected):
            rows = np.stack([batch.start_ns[selected], batch.duration_ns[selected]], axis=1)
            times[batch.device.id] = _merge_rows(times.get(batch.device.id), rows)
    return times


def is_undated(times: KernelTimes) -> bool:
    return any(not rows[0, 0] for rows in times.values())


def extend_fingerprint(fingerprint: Fingerprint, times: KernelTimes, kernel_count: int) -> Fingerprint:
    """Return `fingerprint` with `times` sampled into it. `kernel_count`, of the whole run, sets the sample size."""
    if is_undated(times):
        return {device: rows[:MIN_SAMPLE_ROWS].copy() for device, rows in times.items()}
    if is_undated(fingerprint):
        fingerprint = {}
    extended = fingerprint | times
    for device, rows in times.items():
        max_rows = min(max(kernel_count // KERNELS_PER_SAMPLE_ROW // len(extended), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
        extended[device] = _sample_rows(_merge_rows(fingerprint.get(device), rows), max_rows)
    return extended


def get_minutes(times: KernelTimes, margin: int = 0) -> set[int]:
    """Return the Unix minutes in which the kernels start, and `margin` minutes on each side."""
    minutes: set[int] = set()
    for rows in times.values():
        start_minutes = rows[:, 0] // _MINUTE_NS
        minutes.update(start_minutes[np.diff(start_minutes, prepend=-1) != 0].tolist())
    return {minute + offset for minute in minutes for offset in range(-margin, margin + 1)}


def has_enough_overlap(fingerprint: Fingerprint, other: Fingerprint, devices: Iterable[int]) -> bool:
    """Return whether, on each of `devices`, the range of `fingerprint` includes `HEAD_ROWS` kernels of `other`."""
    return all(
        device in fingerprint
        and all(len(_select_in_range(sample, fingerprint[device])) >= HEAD_ROWS for sample in other.values())
        for device in devices
    )


def compare_times(
    times: KernelTimes, fingerprint: Fingerprint, *, min_matches: int, allow_shift: bool, any_device: bool
) -> Agreement:
    """Compare all kernels of one read with another run's `fingerprint`.

    `min_matches` is the number of equal kernels that proves agreement. `any_device` also compares different device
    ids, because one format may not record the id.
    """
    agreement = Agreement.UNKNOWN
    for device, rows in times.items():
        for other_device, sample in fingerprint.items():
            if device == other_device:
                agreement = max(agreement, _compare_rows(rows, sample, min_matches, allow_shift))
            elif any_device and min(len(rows), len(sample)) >= MIN_MATCHES:
                agreement = max(agreement, min(_compare_rows(rows, sample, MIN_MATCHES, True), Agreement.SHIFTED))
    return agreement


def compare_durations(times: KernelTimes, fingerprint: Fingerprint, kernel_count: int) -> Agreement:
    """Compare a read with the `fingerprint` of a run of `kernel_count` kernels, where one of the two is undated.

    They agree if a device's first kernels have the same durations in the same order. A re-sorted copy agrees if the
    read has exactly `kernel_count` kernels, among them one with each sampled duration.
    """
    for rows, sample in product(times.values(), fingerprint.values()):
        if min(len(rows), len(sample)) >= HEAD_ROWS:
            is_equal = abs(rows[:HEAD_ROWS, 1] - sample[:HEAD_ROWS, 1]) <= _DURATION_TOLERANCE_NS
            if is_equal.mean() >= _MIN_MATCH_RATIO:
                return Agreement.SHIFTED
    if fingerprint and sum(map(len, times.values())) == kernel_count >= MIN_MATCHES:
        durations, sampled = (np.sort(np.vstack([*side.values()])[:, 1]) for side in (times, fingerprint))
        first = np.searchsorted(durations, sampled - _DURATION_TOLERANCE_NS)
        if (np.searchsorted(durations, sampled + _DURATION_TOLERANCE_NS, "right") > first).all():
            return Agreement.SHIFTED
    return Agreement.UNKNOWN


def _merge_rows(rows: Ints | None, new_rows: Ints) -> Ints:
    """Return `rows` and `new_rows` together, stably sorted by their first column."""
    merged = new_rows if rows is None else np.vstack([rows, new_rows])
    sorted_rows: Ints = merged.take(np.argsort(merged[:, 0], kind="stable"), axis=0)
    return sorted_rows


def _sample_rows(rows: Ints, max_rows: int) -> Ints:
    """Return at most `max_rows` of the sorted `rows`, with distinct start times."""
    # The XOR of consecutive starts is largest for the first row of each large power-of-two time bucket.
    priority = np.r_[1, rows[1:, 0] ^ rows[:-1, 0]]
    indexes = np.flatnonzero(priority)  # A run that is read again repeats its kernels.
    if len(indexes) > max_rows:
        priority[indexes[:HEAD_ROWS]] = priority[indexes[-1]] = np.iinfo(np.int64).max
        indexes = np.sort(np.argpartition(priority, -max_rows)[-max_rows:])
    return rows.take(indexes, axis=0)


def _select_in_range(sample: Ints, rows: Ints) -> Ints:
    """Return the rows of `sample` that start between the first and the last of `rows`."""
    first, end = np.searchsorted(sample[:, 0], [rows[0, 0] - ROUNDING_NS, rows[-1, 0] + ROUNDING_NS + 1])
    return sample[first:end]


def _compare_rows(rows: Ints, sample: Ints, min_matches: int, allow_shift: bool) -> Agreement:
    """Return whether `rows` match the kernels of `sample` in their time range: exactly, after a time shift (if
    `allow_shift`), or not at all. The result is `UNKNOWN` if the range has no sampled kernel.
    """
    expected = _select_in_range(sample, rows)
    if len(expected):
        coincident_count, match_count = _count_exact_matches(rows, expected)
        includes_first = expected[0, 0] == sample[0, 0]  # Happens once per pair of runs, so chance is negligible.
        if 2 * match_count > len(expected) and (match_count >= min_matches or includes_first):
            return Agreement.EXACT
        # A filtered or re-sorted export has only some of the range's kernels, but no other kernel at their times.
        # So has a spreadsheet's copy, in which rounding leaves a few start times almost unchanged.
        if match_count >= max(MIN_MATCHES, 0.9 * coincident_count):
            return Agreement.SHIFTED if _is_rounded(rows) != _is_rounded(sample) else Agreement.EXACT
    if allow_shift and _has_shifted_match(rows, sample, expected[:HEAD_ROWS], 2 * min_matches):
        return Agreement.SHIFTED
    return Agreement.DIFFERENT if len(expected) else Agreement.UNKNOWN


def _is_rounded(rows: Ints) -> bool:
    return not (rows[:, 0] % _SPREADSHEET_RESOLUTION_NS).any()


def _count_exact_matches(rows: Ints, expected: Ints) -> tuple[int, int]:
    """Return how many of `expected` have a row with the same start, and how many also with the same duration."""
    first = np.searchsorted(rows[:, 0], expected[:, 0] - ROUNDING_NS)
    neighbors = rows[np.minimum(first[:, None] + np.arange(_MAX_NEIGHBORS), len(rows) - 1)]
    is_close = abs(neighbors - expected[:, None]) <= (ROUNDING_NS, _DURATION_TOLERANCE_NS)
    return int(is_close[..., 0].any(1).sum()), int(is_close.all(2).any(1).sum())


def _has_shifted_match(rows: Ints, sample: Ints, expected: Ints, min_matches: int) -> bool:
    """Return whether one time shift aligns most of the first kernels, or nearly all of `expected`, with `rows`."""
    head, sample_head = rows[:HEAD_ROWS], sample[:HEAD_ROWS]
    if 2 * _count_shifted_matches(head, sample_head) > min(len(head), len(sample_head)):
        return True
    if len(expected) < min_matches:
        return False
    limits: Ints = expected[:, :1] + (-_MAX_SHIFT_NS, _MAX_SHIFT_NS + 1)
    bounds: list[list[int]] = np.searchsorted(rows[:, 0], limits).tolist()
    nearby = sorted({index for first, end in bounds for index in range(first, end)[:_MAX_SHIFT_CANDIDATES]})
    return _count_shifted_matches(rows[nearby], expected, min_count := _MIN_MATCH_RATIO * len(expected)) >= min_count


def _count_shifted_matches(rows: Ints, others: Ints, min_count: float = 1) -> int:
    """Return the most rows that one shift aligns with others of equal duration, or 0 if below `min_count`."""
    shift, duration_difference = np.moveaxis(rows[:, None] - others[None], 2, 0)
    is_candidate = (abs(duration_difference) <= _DURATION_TOLERANCE_NS) & (abs(shift) <= _MAX_SHIFT_NS)
    if is_candidate.any(0).sum() < min_count:
        return 0
    row_indexes, other_indexes = np.nonzero(is_candidate)
    shifts = shift[is_candidate]
    windows = ((shifts >= low) & (shifts <= low + _JITTER_NS) for low in np.unique(shifts))
    return max(min(len(set(row_indexes[mask])), len(set(other_indexes[mask]))) for mask in windows)
