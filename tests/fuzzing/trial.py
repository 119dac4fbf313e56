"""Runs one mutated input through the parsers and a consumer of their output."""

import io
import random
import resource
import signal
import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.core.label_index import KernelGroups
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.live.aggregator import Aggregator
from proftail.aggregation.offline.advice import generate_advice
from proftail.aggregation.offline.comparison.profile import ComparisonProfile, KernelMatcher
from proftail.aggregation.offline.comparison.thresholds import ComparisonThresholds, build_comparison
from proftail.aggregation.offline.kernel_summary import ProfileSummary
from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.exporters.prometheus import render_families
from proftail.exporters.reports import comparison_tables, tables
from proftail.exporters.reports import report as reports
from proftail.exporters.reports.dump import CsvDumpWriter, merge_headers
from proftail.exporters.reports.result_tables import ResultSet
from proftail.parsers.base import CHUNK_BYTES, Discontinuity
from tests.fuzzing.mutations import mutate_files
from tests.support.in_memory import NOW, find_runs

MAX_CPU_SECONDS = 5
MAX_GROWTH_BYTES = 150 << 20
MAX_STEPS = 2000
_ORIGIN = RunOrigin("run", "workload")


class ServeTrial:
    def __init__(self, rng):
        self._aggregator = Aggregator(AggregatorOptions())

    def add_output(self, run, output):
        self._aggregator.add_output(_ORIGIN, output, NOW)

    def end_run(self):
        self._aggregator.end_run(_ORIGIN.run_id)

    def finish_trial(self):
        restored = Aggregator(AggregatorOptions())
        restored.restore_state(unpack_state(pack_state(self._aggregator.save_state())))
        snapshot = self._aggregator.build_snapshot(NOW)
        snapshot.list_devices(), snapshot.list_kernels()
        for line in render_families(snapshot.families).decode().split("\n"):
            assert not line.endswith((" NaN", "Inf", " nan", "inf")), line


class ConsumerTrial:
    """Sends each run's outputs to `consumers`."""

    def __init__(self, *consumers):
        self._consumers = consumers

    def add_output(self, run, output):
        for consumer in self._consumers:
            consumer.start_run(_ORIGIN._replace(path=str(run.parser.run)))
            consumer.add_output(output)

    def end_run(self):
        for consumer in self._consumers:
            consumer.finish_run()


class ReportTrial(ConsumerTrial):
    def __init__(self, rng):
        self._summary = ProfileSummary(KernelNameNormalizer(), rng.choice(["kernel", "op-type", "shape"]))
        self._results = ResultSet()
        super().__init__(self._summary, self._results)

    def finish_trial(self):
        summary, causes, devices = self._summary, self._summary.bottlenecks, self._summary.devices.build_rows()
        ranks = summary.ranks.analyze_ranks()
        report = reports.Report(
            by=summary.grouping,
            kernels=summary.rank_kernels(None, bool),
            collectives=summary.rank_collectives(None, bool),
            devices=devices,
            results=self._results,
            warnings=ranks.warnings,
            ranks=ranks,
            steps=summary.devices.steps,
            gaps=causes.list_gaps(),
            host_calls=causes.host_calls.build_rows(),
            advice=generate_advice(replace(causes.build_advice_input(devices), ranks=ranks)),
        )
        tables.write_json(report.to_dict(), _create_text_buffer())
        tables.write_page(report.build_page(), _create_text_buffer(), as_markdown=True)


class CompareTrial(ConsumerTrial):
    """Compares the input with itself."""

    def __init__(self, rng):
        self._sample = ComparisonProfile(
            KernelMatcher(KernelNameNormalizer(), False, {}), KernelGroups(by_shape=True), rng.choice([0, 1])
        )
        self._results = ResultSet()
        super().__init__(self._sample, self._results)

    def finish_trial(self):
        comparison = build_comparison(
            self._sample, self._sample, ComparisonThresholds(), (self._results.get_timings(),) * 2
        )
        tables.write_json(comparison_tables.build_json_document(comparison, None), _create_text_buffer())
        assert not comparison.regressions


class DumpTrial:
    """Runs `dump`, and looks up the tensors of each operands key."""

    def __init__(self, rng):
        self._dump = None

    def add_output(self, run, output):
        for batch in output.batches:
            self._dump = self._dump or CsvDumpWriter(merge_headers([run.parser.columns or ()]), _create_text_buffer())
            self._dump.add_batch(batch)
            for key in set(batch.operands_key.tolist()):
                batch.operands(key)

    def end_run(self):
        if self._dump:
            self._dump.finish_run()

    def finish_trial(self):
        pass


def create_mutated_input(seeds, number):
    """Return the seed name and mutated files of trial `number`, and its random generator."""
    rng = random.Random(number)
    name = sorted(seeds)[number % len(seeds)]
    return name, mutate_files(rng, seeds[name]), rng


def run_trial(seeds, number):
    """Run trial `number` and return the sources that produced executions or results. Raise on any fault.

    The same `seeds` and `number` give the same trial. Each trial feeds one kind of consumer.
    """
    _, files, rng = create_mutated_input(seeds, number)
    consumer = rng.choice([ServeTrial, ServeTrial, ReportTrial, ReportTrial, CompareTrial, DumpTrial])(rng)
    productive = set()
    with _enforce_limits():
        for run in find_runs(files):
            horizons = {}
            for output in _generate_outputs(run, rng):
                for batch in output.batches:
                    _check_batch(batch, horizons)
                if output.results or any(len(batch.op) for batch in output.batches):
                    productive.add(run.parser.SOURCE)
                consumer.add_output(run, output)
            run.parser.get_empty_reason()
            consumer.end_run()
        consumer.finish_trial()
    return productive


def _generate_outputs(run, rng):
    """Yield the outputs of a few partial reads with random restarts, as under `serve`, then of the remainder."""
    for _ in range(rng.choice([0, 0, 1, 3])):
        read_size = rng.choice([1, 100, 1000, 5000, CHUNK_BYTES])
        yield run.run_step(read_size, quiet=rng.random() < 0.2)[1]
        if rng.random() < 0.3:
            run.restart_parser()
        if rng.random() < 0.1:
            run.parser.reset_stream(rng.choice(list(run.unread)), rng.choice(list(Discontinuity)))
    for step, output in enumerate(run.iter_outputs(quiet=True, complete=True)):
        assert step < MAX_STEPS, f"the run did not end within {MAX_STEPS} steps"
        yield output
    pack_state(run.parser.save_state())


def _check_batch(batch, horizons):
    columns = [batch.start_ns, batch.duration_ns, batch.blocks, batch.bytes_in, batch.bytes_out]
    columns += [values for pair in (batch.counters or {}).values() for values in pair]
    matrix = np.array([batch.op, *columns], np.float64)  # Fails unless all are of one length.
    assert (np.isfinite(matrix) & (matrix >= 0)).all(), "a value is negative or not finite"
    assert (batch.op < len(batch.ops)).all()
    assert batch.horizon_ns >= horizons.get(batch.device.id, 0), "the horizon decreased"
    horizons[batch.device.id] = batch.horizon_ns


def _create_text_buffer():
    return io.TextIOWrapper(io.BytesIO(), "utf-8")


@contextmanager
def _enforce_limits():
    def raise_timeout(*_):
        raise TimeoutError(f"over {MAX_CPU_SECONDS} s of CPU")

    peak = _get_peak_bytes()
    previous = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert _get_peak_bytes() - peak < MAX_GROWTH_BYTES, f"peak memory grew by {MAX_GROWTH_BYTES} bytes or more"


def _get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
