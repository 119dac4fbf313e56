"""Parses raw runs from memory, either at once or with their bytes delivered in any order."""

import random
from collections import Counter

from proftail.parsers.batch import ExecutionKind
from tests.support.in_memory import find_runs


class OutputCollector:
    """Collects all the output of a parser."""

    def __init__(self):
        self.rows, self.diagnostics = [], []
        self.dropped, self.skipped = Counter(), Counter()
        self.calls, self.nanoseconds, self.counters = Counter(), Counter(), Counter()
        self.horizons, self.gaps = {}, 0
        self.executions, self.last_batch = [], None

    def add_output(self, output):
        self.diagnostics += output.diagnostics
        self.dropped += output.dropped_records
        self.skipped += output.skipped_bytes
        for counter_source in (*output.late_counters, *output.batches):
            for counter_key, (numerator, denominator) in (counter_source.counters or {}).items():
                self.counters[counter_key, "part"] += numerator.sum()
                self.counters[counter_key, "whole"] += denominator.sum()
        for batch in output.batches:
            self._add_rows(batch)
            assert batch.horizon_ns >= self.horizons.get(batch.device.id, 0)
            self.horizons[batch.device.id] = batch.horizon_ns
            self.gaps += batch.after_gap

    def _add_rows(self, batch):
        cells, self.last_batch = batch.cells(), batch
        for row, index in enumerate(batch.op.tolist()):
            op = batch.ops[index]
            self.calls[op.kind] += 1
            self.nanoseconds[op.kind] += int(batch.duration_ns[row])
            self.executions.append((op, int(batch.duration_ns[row]), int(batch.step[row])))
            if cells and op.kind != ExecutionKind.UNATTRIBUTED:
                assert batch.start_ns[row] >= self.horizons.get(batch.device.id, 0), op
                self.rows.append({name: column[row] for name, column in cells.items()})
        self.rows.sort(key=lambda r: (r["Device_id"], r["Task Start Time(us)"], r["Stream ID"]))

    def get_executions(self, kind):
        """Return the name, group, duration in nanoseconds and step of each execution of `kind`."""
        return [(op.name, op.group, *fields) for op, *fields in self.executions if op.kind == kind]

    def get_column(self, name):
        return [row[name] for row in self.rows]

    def get_descriptions(self):
        """Return the rows without their counter columns, since counters may be emitted separately."""
        last = ("Output Formats", "Context ID")
        end_indexes = [max(list(row).index(name) for name in last if name in row) for row in self.rows]
        return [list(row.values())[: end + 1] for row, end in zip(self.rows, end_indexes, strict=True)]


def find_raw_runs(files, options=None):
    return [run for run in find_runs(files, options) if run.parser.SOURCE == "msprof"]


def parse_files(files, options=None, **read_options):
    collector = OutputCollector()
    for run in find_raw_runs(files, options):
        for output in run.iter_outputs(quiet=True, complete=True, **read_options):
            collector.add_output(output)
        collector.parser = run.parser
    return collector


class IncrementalRun:
    """A run whose streams become readable only when the test delivers them."""

    def __init__(self, files, options=None):
        (self.run,) = find_raw_runs(files, options)
        self.undelivered = dict(self.run.unread)
        self.run.unread.clear()
        self.collector = OutputCollector()

    def deliver_stream(self, stream, size=None):
        data = self.undelivered.pop(stream)
        self.run.unread[stream] += data[:size]
        if size is not None and data[size:]:
            self.undelivered[stream] = data[size:]

    def deliver_all_except(self, *substrings):
        for stream in list(self.undelivered):
            if not any(substring in stream for substring in substrings):
                self.deliver_stream(stream)

    def parse_available(self, **flags):
        for output in self.run.iter_outputs(**flags):
            self.collector.add_output(output)
        return self.collector


def parse_shuffled(files, seed, restart=False):
    """Deliver the streams in random order and chunks. The run becomes quiet only at the end."""
    rng, incremental_run = random.Random(seed), IncrementalRun(files)
    sizes = {stream: len(data) for stream, data in incremental_run.undelivered.items()}
    speeds = {stream: 10 ** rng.uniform(-2, 2) for stream in sizes}
    while incremental_run.undelivered:
        streams = list(incremental_run.undelivered)
        (stream,) = rng.choices(streams, [speeds[name] for name in streams])
        incremental_run.deliver_stream(stream, rng.randint(1, max(2, sizes[stream] // rng.choice((1, 2, 6)))))
        incremental_run.parse_available(restart=restart and rng.random() < 0.3)
    return incremental_run.parse_available(quiet=True, complete=True)
