"""Finds repeated sequences of lightweight kernels, which are candidates for fusion.

Matmuls, attention and similar kernels divide each stream into segments. A model has few distinct segments, so they are
counted incrementally, and searched for common subsequences only at the end.
"""

import re
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.execution_table import ExecutionTable, KernelTrait
from proftail.aggregation.core.label_index import LabelIndex
from proftail.aggregation.core.names import UNKNOWN, KernelName
from proftail.common.arrays import enumerate_runs, group_rows
from proftail.parsers.batch import Floats, Ints, Mask
from proftail.parsers.columnar.hashing import hash_rows
from proftail.parsers.roles import KernelRole

MIN_OCCURRENCES = 5
_MAX_SEQUENCE_LENGTH = 12
_MAX_SEGMENT_LENGTH = 256
_MAX_POSITIONS = 65_536  # The total length of all distinct segments. Later ones are not counted.
_MAX_STREAMS = 1024
_MAX_RESULTS = 5
_MIN_RELATIVE_TIME = 0.8
_HEAVY = re.compile(rf"matmul|gemm|gemv|conv|attention|attn|pool|moe|apply|foreach|^{UNKNOWN}$", re.IGNORECASE)
_HASH_WEIGHTS = hash_rows(np.arange(_MAX_SEGMENT_LENGTH), np.arange(_MAX_SEGMENT_LENGTH)) | 1
_SEPARATOR = -1


class RepeatedSequence(NamedTuple):
    """A repeated sequence of op types, with its total time."""

    op_types: tuple[str, ...]
    calls: int  # How often the whole sequence ran.
    time_ns: int


class RepeatFinder:
    """Counts kernel sequences, for one run at a time."""

    def __init__(self) -> None:
        self._op_types: LabelIndex[str] = LabelIndex()
        self._type_by_name: list[int] = []  # Op type indexes, by name index.
        # The unfinished segment's types and durations, by device and stream.
        self._open_segments: dict[tuple[int, int], Ints] = {}
        # By hash, each distinct segment's offset in `_types`, `_calls` and `_time`.
        self._segment_offsets: dict[int, int] = {}
        self._types: list[int] = []
        self._calls, self._time = np.zeros((2, 0))

    def register_name(self, name: KernelName, role: int) -> None:
        """Register `name` under the next name index."""
        is_heavy = _HEAVY.search(name.op_type) or name.task_type in ("AI_CPU", "MIX_AIC")
        is_light = role == KernelRole.STEADY and not is_heavy
        self._type_by_name.append(self._op_types.intern_label(name.op_type) if is_light else _SEPARATOR)

    def add_rows(self, device: int, rows: ExecutionTable, name_index: Ints) -> None:
        """Add `rows` of one device. `name_index` has the index of each row's name."""
        types = np.where(rows.has_trait(KernelTrait.NO_KERNEL), _SEPARATOR, np.array(self._type_by_name)[name_index])
        columns = np.stack([types, rows.end - rows.start])
        for stream, stream_rows in group_rows(rows.task_key >> 32):
            open_segment = self._open_segments.pop((device, stream), columns[:, :0])
            self._open_segments[device, stream] = self._count_segments(
                np.hstack([open_segment, columns.take(stream_rows, 1)])
            )
        if len(self._open_segments) > _MAX_STREAMS:
            self.finish_run()

    def finish_run(self) -> None:
        while self._open_segments:
            self._count_segments(np.hstack([self._open_segments.popitem()[1], [[_SEPARATOR], [0]]]))

    def merge_partial(self, other: RepeatFinder) -> None:
        """Add `other`, whose run has finished."""
        types = np.append(self._op_types.merge_labels(other._op_types), _SEPARATOR)[other._types]
        if len(light := np.flatnonzero(types != _SEPARATOR)):
            offset = _compute_segment_offsets(light)
            self._add_segments(types[light], offset, other._calls[light], other._time[light])

    def find_repeats(self) -> list[RepeatedSequence]:
        """Return the costliest repeated sequences. No kernel call is in two of them."""
        types = np.array(self._types, np.int64)
        repeats: list[RepeatedSequence] = []
        while len(repeats) < _MAX_RESULTS and (best := self._find_best_sequence(types)):
            start_positions, length = best
            positions = start_positions[:, None] + np.arange(length)
            op_types = tuple(self._op_types.labels[number] for number in types[positions[0]])
            repeats.append(
                RepeatedSequence(op_types, int(self._calls[start_positions].sum()), int(self._time[positions].sum()))
            )
            types[positions] = _SEPARATOR
        return repeats

    def _count_segments(self, columns: Ints) -> Ints:
        """Count the finished segments of `columns` (types and durations), and return the unfinished one."""
        light = np.flatnonzero(columns[0] != _SEPARATOR)
        if not len(light):
            return columns[:, :0]
        offset, ended = _compute_segment_offsets(light), len(light)
        if light[-1] == columns.shape[1] - 1:
            ended -= int(offset[-1]) + 1
        if ended:
            types, time = columns.take(light[:ended], axis=1)
            self._add_segments(types, offset[:ended], None, time)
        return columns[:, light[ended:]]

    def _add_segments(self, types: Ints, offset: Ints, calls: Floats | None, time: Floats | Ints) -> None:
        """Add `calls` and `time` to the positions of the segments in `types`, storing new segments up to
        `_MAX_POSITIONS`. `offset` is each row's index in its segment; `calls` of None means one per row.
        """
        starts = np.flatnonzero(offset == 0)
        lengths = np.diff(starts, append=len(offset))
        hashes = np.add.reduceat((types + 1) * _HASH_WEIGHTS[offset], starts)
        distinct, example, sequence_index = np.unique(hashes, return_index=True, return_inverse=True)
        keys = distinct.tolist()
        # Add them in order of occurrence, so that the result does not depend on their hashes.
        for n in sorted(example[[key not in self._segment_offsets for key in keys]].tolist()):
            if len(self._types) + lengths[n] < _MAX_POSITIONS:
                self._segment_offsets[int(hashes[n])] = len(self._types)
                self._types += [*types[starts[n] :][: lengths[n]].tolist(), _SEPARATOR]
        size = len(self._types)
        positions = (
            np.repeat(np.array([self._segment_offsets.get(k, size) for k in keys])[sequence_index], lengths) + offset
        )
        padding = np.zeros(size - len(self._calls))
        self._calls, self._time = np.append(self._calls, padding), np.append(self._time, padding)
        self._calls += np.bincount(positions, calls, size)[:size]
        self._time += np.bincount(positions, time, size)[:size]

    def _find_best_sequence(self, types: Ints) -> tuple[Ints, int] | None:
        """Return the start positions and length of the most frequent of the costliest sequences, or None.

        Preferring frequency excludes an adjacent kernel that only usually precedes or follows the sequence.
        """
        cumulative_ns = np.append(0, np.cumsum(self._time[: len(types)]))
        start_positions = np.flatnonzero(types != _SEPARATOR)
        hashes, mixed = (types[start_positions] + 1) * _HASH_WEIGHTS[0], np.zeros(len(start_positions), np.bool_)
        candidates: list[tuple[float, float, Ints, int]] = []
        for length in range(2, _MAX_SEQUENCE_LENGTH + 1):
            last = types[start_positions + length - 1]  # Every segment ends in `_SEPARATOR`.
            hashes, mixed = hashes + (last + 1) * _HASH_WEIGHTS[length - 1], mixed | (last != types[start_positions])
            is_open = last != _SEPARATOR
            start_positions, hashes, mixed = start_positions[is_open], hashes[is_open], mixed[is_open]
            sequence_index = np.unique(hashes, return_inverse=True)[1]
            calls = np.bincount(sequence_index, self._calls[start_positions])
            time = np.bincount(
                sequence_index, (cumulative_ns[start_positions + length] - cumulative_ns[start_positions]) * mixed
            )
            time *= (calls >= MIN_OCCURRENCES) & ~_find_overlapping(sequence_index, start_positions, length, len(calls))
            for n in np.argsort(-time, kind="stable")[:8].tolist():
                if time[n] > 0:
                    candidates.append((calls[n], time[n], start_positions[sequence_index == n], length))
        min_time_ns = max((candidate[1] for candidate in candidates), default=0) * _MIN_RELATIVE_TIME
        costly = [candidate for candidate in candidates if candidate[1] >= min_time_ns]
        return max(costly, key=lambda candidate: candidate[:2])[2:] if costly else None


def _compute_segment_offsets(light: Ints) -> Ints:
    """Return the offset of each lightweight kernel in its segment, given their positions `light`."""
    edges = np.flatnonzero(np.diff(light, prepend=-2) > 1)
    return enumerate_runs(np.diff(edges, append=len(light))) % _MAX_SEGMENT_LENGTH


def _find_overlapping(sequence_index: Ints, start_positions: Ints, length: int, sequence_count: int) -> Mask:
    """Return, for each sequence, whether two of its occurrences share a kernel."""
    order = np.argsort(sequence_index, kind="stable")
    close = (np.diff(sequence_index[order]) == 0) & (np.diff(start_positions[order]) < length)
    return np.bincount(sequence_index[order[1:]], close, sequence_count) > 0
