"""Collects everything that a text source's run emits as plain values, for assertions."""

from collections import Counter, defaultdict
from typing import NamedTuple

from proftail.parsers.base import CHUNK_BYTES
from proftail.parsers.batch import ExecutionKind, Op
from tests.support.in_memory import find_runs


class Execution(NamedTuple):
    device: int
    op: Op
    start_ns: int
    duration_ns: int
    blocks: int
    key: int
    bytes_in: int
    bytes_out: int


class BatchCollector:
    def __init__(self, outputs=()):
        self.executions, self.cells, self.diagnostics, self.ranks = [], [], [], set()
        self.execution_ids = []  # The stream, task and step of each execution.
        self.dropped = Counter()
        self._sums = defaultdict(lambda: [0.0, 0.0])
        self.add_outputs(outputs)

    def add_outputs(self, outputs):
        for output in outputs:
            self.diagnostics += [problem.message for problem in output.diagnostics]
            self.dropped += output.dropped_records
            for batch in output.batches:
                self._add_batch(batch)
        return self

    def _add_batch(self, batch):
        self.ranks.add(batch.device.rank)
        columns = (batch.start_ns, batch.duration_ns, batch.blocks, batch.operands_key)
        columns += (batch.bytes_in, batch.bytes_out)
        for op, *row in zip(batch.op, *(column.tolist() for column in columns), strict=True):
            self.executions.append(Execution(batch.device.id, batch.ops[op], *row))
        self.execution_ids += zip(batch.stream, batch.task_id, batch.step, strict=True)
        cells = batch.cells()
        self.cells += [dict(zip(cells, r, strict=True)) for r in zip(*cells.values(), strict=True)]
        for measure, (numerator, denominator) in (batch.counters or {}).items():
            self._sums[measure][0] += numerator.sum()
            self._sums[measure][1] += denominator.sum()

    def get_executions(self, kind=ExecutionKind.KERNEL):
        return [execution for execution in self.executions if execution.op.kind == kind]

    @property
    def names(self):
        return [execution.op.name for execution in self.get_executions()]

    @property
    def counter_values(self):
        return {
            measure: numerator / denominator for measure, (numerator, denominator) in self._sums.items() if denominator
        }


def parse_files(files, chunk_bytes=CHUNK_BYTES, restart=False):
    """Parse `files`, a dict of text or bytes by path, to the end."""
    files = {path: d.encode() if isinstance(d, str) else d for path, d in files.items()}
    collector = BatchCollector()
    for run in find_runs(files):
        collector.add_outputs(run.iter_outputs(chunk_bytes, restart, quiet=True, complete=True))
    return collector
