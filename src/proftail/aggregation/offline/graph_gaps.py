"""Finds the idle gaps of graph replays that are probably collectives, which some exports omit there."""

from collections import Counter

import numpy as np

from proftail.aggregation.core.run_analyzer import AnalyzedBatch
from proftail.common.arrays import Ints, Mask, sum_by_group
from proftail.parsers.batch import Batch, ExecutionKind
from proftail.parsers.columnar.hashing import hash_rows


class GraphGapFinder:
    """Sums a graph's gaps between two kernels that have a collective between them in eager mode.

    Kernel pairs that span two batches are ignored.
    """

    def __init__(self) -> None:
        self._eager_pairs: set[int] = set()
        self._gap_ns: Counter[int] = Counter()  # By kernel pair.

    @property
    def omitted_collective_ns(self) -> int:
        return sum(self._gap_ns[pair] for pair in self._eager_pairs)

    def add_batch(self, batch: Batch, analyzed: AnalyzedBatch) -> None:
        """Record which kernel pairs enclose a collective in eager mode, and sum the gaps between pairs in graph
        replays.
        """
        is_collective: Mask = analyzed.kinds == int(ExecutionKind.COLLECTIVE)
        if batch.is_graph_task is None or not (is_collective.any() or batch.is_graph_task.any()):
            return
        rows = np.flatnonzero(is_collective | (analyzed.kinds == int(ExecutionKind.KERNEL)))
        rows = rows[np.argsort(batch.start_ns[rows], kind="stable")]
        positions = np.flatnonzero(~is_collective[rows])
        previous, following = rows[positions[:-1]], rows[positions[1:]]
        keys: Ints = analyzed.named.keys.view(np.int64)[analyzed.named.index]
        pairs = hash_rows(keys[previous], keys[following])
        has_collective: Mask = np.diff(positions) > 1
        is_replay: Mask = batch.is_graph_task[previous] & batch.is_graph_task[following]
        self._eager_pairs.update(np.unique(pairs[has_collective & ~is_replay]).tolist())
        busy_until_ns: Ints = np.maximum.accumulate(batch.start_ns[rows] + batch.duration_ns[rows])
        gap_ns: Ints = np.maximum(batch.start_ns[following] - busy_until_ns[positions[:-1]], 0)
        is_candidate: Mask = is_replay & ~has_collective
        graph_pairs, inverse = np.unique(pairs[is_candidate], return_inverse=True)
        sums_ns = sum_by_group(inverse, gap_ns[is_candidate], len(graph_pairs))
        self._gap_ns.update(dict(zip(graph_pairs.tolist(), sums_ns.tolist(), strict=True)))

    def merge_partial(self, partial: GraphGapFinder) -> None:
        self._eager_pairs |= partial._eager_pairs
        self._gap_ns += partial._gap_ns
