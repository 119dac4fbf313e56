"""A test harness for the aggregator, and builders of the batches to feed it."""

from dataclasses import replace

import numpy as np

from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.live.aggregator import Aggregator
from proftail.aggregation.live.snapshot.snapshot_builder import count_series
from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.exporters.http.findings import build_findings
from proftail.exporters.prometheus import render_families
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import END_OF_TIME, DeviceInfo, ExecutionKind, Op
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.tensors import Tensor

EPOCH = 1_800_000_000  # The start of a slot. Times in tests are seconds after it.
MINUTE, HOUR, DAY = 60, 3600, 86_400


def create_kernel_op(name, task_type="AI_CORE"):
    return Op(ExecutionKind.KERNEL, name, "Type", task_type)


def generate_names(count, prefix="aclnnK"):
    return [f"{prefix}{number}" for number in range(count)]


def build_batch(ops, micros, start_seconds=0.0, device=0, shape=1, chip="910B", facts=(), **overrides):
    """Return a batch of consecutive executions from `start_seconds`.

    `ops` (names or `Op`s), `micros` and `shape` are broadcast. `facts` are further fields of the device.
    """
    ops = [create_kernel_op(op) if isinstance(op, str) else op for op in ([ops] if _is_single_op(ops) else ops)]
    op, micros, shape = np.broadcast_arrays(np.arange(len(ops)), micros, shape)
    duration = np.rint(micros * 1000).astype(np.int64)
    start = EPOCH * 10**9 + round(start_seconds * 1e9) + np.cumsum(duration) - duration
    batch = create_plain_batch(DeviceInfo(device, chip, **dict(facts)), ops, op, start, duration, END_OF_TIME)
    tensors = {
        "operands_key": shape.astype(np.uint64),
        "operands": lambda key: (Tensor(False, "ND", "FLOAT16", (key,)),),
    }
    return replace(batch, **tensors | overrides)


def _is_single_op(ops):
    return isinstance(ops, str | Op)


def select_batch_rows(batch, rows):
    """Return `rows` of a batch that has no counters."""
    columns = vars(batch).items()
    return replace(batch, **{k: v[rows] for k, v in columns if isinstance(v, np.ndarray)})


class AggregatorHarness:
    """An aggregator with a fake clock. The clock follows the data, unless a test sets `now`."""

    def __init__(self, **options):
        self.options = AggregatorOptions(**options)
        self.aggregator = Aggregator(self.options)
        self.now = 0.0

    def add_batch(self, batch, run="run", workload="job", labels=()):
        self.add_output(ParserOutput([batch]), run, workload, labels)

    def add_output(self, output, run="run", workload="job", labels=()):
        self.aggregator.add_output(RunOrigin(run, workload, labels, f"/data/{run}"), output, EPOCH + self.now)

    def add_executions(self, ops, micros, start_seconds=0.0, run="run", workload="job", labels=(), **overrides):
        self.now = max(self.now, start_seconds)
        self.add_batch(build_batch(ops, micros, start_seconds, **overrides), run, workload, labels)

    def add_burst(self, micros_by_kernel, hour, calls=120, shape=1, **overrides):
        """Add a complete run at `hour`, in which each kernel takes about its `micros_by_kernel` per call."""
        noise = np.random.default_rng(int(hour * 60)).lognormal(0, 0.02, len(micros_by_kernel) * calls)
        micros = np.tile(list(micros_by_kernel.values()), calls) * noise
        run = overrides.pop("run", f"run-{hour}-{overrides.get('device', 0)}")
        self.add_executions(
            list(micros_by_kernel) * calls, micros, start_seconds=hour * HOUR, run=run, shape=shape, **overrides
        )
        self.aggregator.end_run(run)

    def list_verdicts(self, against="baseline"):
        return [verdict for verdict in self.build_snapshot().list_verdicts() if verdict.against == against]

    def list_findings(self):
        return build_findings(self.build_snapshot().list_verdicts())

    def expire_series(self):
        return self.aggregator.expire_series(EPOCH + self.now)

    def restart_aggregator(self, **options):
        state = unpack_state(pack_state(self.aggregator.save_state()))
        self.options = replace(self.options, **options)
        self.aggregator = Aggregator(self.options)
        self.aggregator.restore_state(state)

    def build_snapshot(self):
        return self.aggregator.build_snapshot(EPOCH + self.now)

    def render_metrics(self):
        return render_families(self.build_snapshot().families).decode()

    def count_published_series(self):
        return count_series(self.build_snapshot().families)

    def get_samples(self, metric, **labels):
        """Return the labels and value of each series of the counter or gauge `metric` that has `labels`."""
        samples = [
            (dict(zip(family.label_names, series, strict=True)), value)
            for family in self.build_snapshot().families
            if family.name == metric
            for series, value in zip(family.series, family.values, strict=True)
        ]
        return [(series_labels, value) for series_labels, value in samples if labels.items() <= series_labels.items()]

    def get_values_by_label(self, label, metric, **labels):
        return {series_labels[label]: value for series_labels, value in self.get_samples(metric, **labels)}

    def sum_values(self, metric, **labels):
        return sum(value for _, value in self.get_samples(metric, **labels))

    def get_value(self, metric, **labels):
        """Return the value of the only matching series, or None if there is none."""
        values = [value for _, value in self.get_samples(metric, **labels)]
        assert len(values) <= 1
        return values[0] if values else None
