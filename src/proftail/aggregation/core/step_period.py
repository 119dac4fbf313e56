"""Detects the step period in a sequence of kernels.

A step has kernels that run once in it, such as an embedding or the final projection, but so do a layer and a
micro-batch. A step differs from those in that it contains layers or replays a graph, and contains the job's embedding
and optimizer, if any.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.execution_table import ExecutionTable, KernelTrait
from proftail.common.arrays import find_run_starts
from proftail.parsers.batch import Floats, Ints

MAX_ANCHOR_OFFSET = 16
LENGTH_TOLERANCE = 0.25  # The relative variation in kernel count that is allowed between steps.
_MIN_KERNELS, _MIN_NAMES = 8, 4
_MIN_LAYERS = 3
_MIN_NAMES_WITHOUT_LAYERS = 100
_MAJORITY_SHARE = 0.8
_SAMPLED_STEPS = 16


class StepPeriod(NamedTuple):
    """A detected period: a step begins `anchor_offset` kernels before each row whose `column` equals `anchor`."""

    column: str  # The argument for `ExecutionTable.get_identifiers`.
    anchor: int
    anchor_offset: int
    length: int  # The median kernel count of a step.
    min_length: int
    suffix_hashes: list[int]  # The hashes of the last kernels of the sampled steps.

    def is_length_in_tolerance(self, kernel_count: int) -> bool:
        return abs(kernel_count - self.length) <= self.length * LENGTH_TOLERANCE

    def is_complete_step(self, kernel_count: int, last_tokens: Ints) -> bool:
        """Return whether a final step, which no anchor ends, is complete."""
        has_step_suffix = _hash_suffix(last_tokens) in self.suffix_hashes
        return has_step_suffix and kernel_count >= self.min_length and self.is_length_in_tolerance(kernel_count)


def detect_step_period(rows: ExecutionTable, require_certain: bool) -> StepPeriod | None:
    """Return the step period of `rows`, which are kernels in order of start, or None if it is ambiguous or absent.

    With `require_certain`, for when more kernels may follow, a period that is only likely is not returned.
    """
    for column in ("token", "place"):
        candidates = [
            _build_period(rows, column, anchors) for anchors in _iter_anchor_candidates(rows.get_identifiers(column))
        ]
        passed = [
            (period, is_certain) for period in candidates if (is_certain := _classify_period(rows, period)) is not None
        ]
        if certain := [period for period, is_certain in passed if is_certain]:
            return certain[0]
        if passed:  # If there are several, one is a group of layers or a group of steps.
            return passed[0][0] if len(passed) == 1 and not require_certain else None
    return None


def _hash_suffix(tokens: Ints) -> int:
    """Return a hash of the last four `tokens`."""
    last = tokens[-4:]
    return int((last * np.arange(1, 2 * len(last), 2)).sum())


def _iter_anchor_candidates(values: Ints) -> Iterator[list[Ints]]:
    """Yield, for each period from the shortest on, the positions of each value that recurs with that period."""
    order = np.argsort(values, kind="stable")
    starts = find_run_starts(values[order])
    ends = np.append(starts[1:], len(values))
    counts, span = ends - starts, order[ends - 1] - order[starts]
    period = span / np.maximum(counts - 1, 1)
    value_index = np.repeat(np.arange(len(starts)), counts)[:-1]
    is_regular = np.abs(np.diff(order) - period[value_index]) <= period[value_index] * LENGTH_TOLERANCE
    regularity = np.bincount(value_index, is_regular, len(starts)) / np.maximum(counts - 1, 1)
    # A step may be truncated at either end, and a warm-up may precede the first.
    spans_sequence = span + 2 * period >= len(values) * _MAJORITY_SHARE
    periodic = np.flatnonzero((period >= _MIN_KERNELS) & (regularity >= _MAJORITY_SHARE) & spans_sequence)
    periodic = periodic[np.argsort(period[periodic], kind="stable")]
    period_breaks = np.flatnonzero(period[periodic[1:]] > period[periodic[:-1]] * (1 + LENGTH_TOLERANCE)) + 1
    for candidates in np.split(periodic, period_breaks) if len(periodic) else ():
        candidates = candidates[regularity[candidates] >= regularity[candidates].max()]
        candidates = candidates[counts[candidates] >= counts[candidates].max() - 1]
        yield [order[starts[n] : ends[n]] for n in candidates[np.argsort(order[starts[candidates]])][:256]]


def _build_period(rows: ExecutionTable, column: str, anchors: list[Ints]) -> StepPeriod:
    """Return the period for `anchors`. Steps begin at the first row if that is near an anchor, else after the longest
    gap.
    """
    token, anchor_rows = rows.token, anchors[0]
    anchor_offset = int(anchor_rows[0])
    if (
        anchor_offset > min(MAX_ANCHOR_OFFSET, anchor_rows[1] - anchor_rows[0])
        or (token[:anchor_offset] != token[anchor_rows[1] - anchor_offset : anchor_rows[1]]).any()
    ):
        anchors = [candidate for candidate in anchors if token[candidate[0]] & int(KernelTrait.EMBEDDING)] or anchors
        gap_ns: Ints = np.append(0, rows.start[1:] - rows.end[:-1])
        offsets: Ints = np.arange(min(MAX_ANCHOR_OFFSET, anchor_rows[1] - anchor_rows[0]))
        leading_rows: list[Ints] = [(positions[1:_SAMPLED_STEPS, None] - offsets).clip(min=0) for positions in anchors]
        median_gaps: list[Floats] = [np.median(gap_ns[row_indexes], axis=0) for row_indexes in leading_rows]
        best, anchor_offset = divmod(int(np.argmax(median_gaps)), len(offsets))
        anchor_rows = anchors[best]
    lengths = np.diff(anchor_rows)
    length = int(np.median(lengths))
    is_typical = np.abs(lengths - length) <= length * LENGTH_TOLERANCE
    suffix_hashes = {_hash_suffix(token[:boundary]) for boundary in anchor_rows[1:][is_typical][:64] - anchor_offset}
    min_length = int(lengths[is_typical].min(initial=length))
    return StepPeriod(
        column,
        int(rows.get_identifiers(column)[anchor_rows[0]]),
        anchor_offset,
        length,
        min_length,
        sorted(suffix_hashes),
    )


def _classify_period(rows: ExecutionTable, period: StepPeriod) -> bool | None:
    """Return True if `period` is certainly a step, False if it is likely one, and None if it is not."""
    anchors = np.flatnonzero(rows.get_identifiers(period.column) == period.anchor)
    boundaries = anchors[anchors >= period.anchor_offset] - period.anchor_offset
    if period.is_complete_step(len(rows) - int(boundaries[-1]), rows.token):
        boundaries = np.append(boundaries, len(rows))
    sampled = boundaries[max(len(boundaries) - _SAMPLED_STEPS, 0) // 2 :][: _SAMPLED_STEPS + 1].tolist()
    steps = [rows[first:last] for first, last in pairwise(sampled)]
    if len(steps) < 2 or not _are_similar(steps):
        return None
    step = steps[len(steps) // 2]
    names, calls = np.unique(step.token, return_counts=True)
    if len(names) < _MIN_NAMES or calls.max() > len(step) * 2 / 3:
        return None
    step_traits = [t for t in (KernelTrait.EMBEDDING, KernelTrait.OPTIMIZER) if rows.has_trait(t).any()]
    # Count from anchor to anchor, since a step boundary may fall among the optimizer's kernels.
    if any(np.mean(np.diff(rows.has_trait(t).cumsum()[anchors]) > 0) < _MAJORITY_SHARE for t in step_traits):
        return None
    if KernelTrait.OPTIMIZER not in step_traits and step.has_trait(KernelTrait.BACKWARD).any():
        return None  # A micro-batch.
    if step.task_key.min() >= 0 and np.isin(step.task_key, steps[len(steps) // 2 - 1].task_key).mean() > 0.5:
        return True  # A graph replay: the same task ids recur, whereas layers have distinct ones.
    layers = int(calls[names & int(KernelTrait.ATTENTION) != 0].max(initial=0))
    if step_traits and layers > 1:
        return True
    if 0 < layers < _MIN_LAYERS:
        return None
    if not (layers or len(names) >= _MIN_NAMES_WITHOUT_LAYERS or _has_repeated_layers(step.token)):
        return None
    if step_traits:
        return True
    if np.count_nonzero(calls == 1) < 2:
        return None  # A group of layers, of which one differs a little.
    # Other kernels both before and after the periods are the head and tail of the real step.
    inside, outside = rows.token[boundaries[0] : boundaries[-1]], np.split(rows.token, boundaries[[0, -1]])[::2]
    return None if all(not np.isin(part, inside).all() for part in outside) else False


def _are_similar(steps: list[ExecutionTable]) -> bool:
    """Return whether most `steps` have nearly the same kernels and call counts, in any order."""
    names = np.unique(np.concatenate([step.token for step in steps]))
    calls = np.array([np.bincount(np.searchsorted(names, step.token), minlength=len(names)) for step in steps])
    typical_calls = calls[np.abs(calls - np.median(calls, axis=0)).sum(axis=1).argmin()]
    has_similar_counts = np.abs(calls - typical_calls).sum(axis=1) <= typical_calls.sum() * LENGTH_TOLERANCE
    has_similar_names = ((calls > 0) != (typical_calls > 0)).sum(axis=1) <= np.count_nonzero(
        typical_calls
    ) * LENGTH_TOLERANCE
    return bool((has_similar_counts & has_similar_names).mean() >= _MAJORITY_SHARE)


def _has_repeated_layers(tokens: Ints) -> bool:
    """Return whether most kernels are in a trigram that occurs at least `_MIN_LAYERS` times."""
    _, counts = np.unique(tokens[:-2] * 5 + tokens[1:-1] * 3 + tokens[2:], return_counts=True)
    return bool(counts[counts >= _MIN_LAYERS].sum() >= len(tokens) * 0.6)
