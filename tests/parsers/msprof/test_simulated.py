"""Simulated jobs that need many reads, compared with the simulator's ground truth."""

from collections import Counter

import pytest

from proftail.parsers.base import ParserOptions
from proftail.parsers.batch import ExecutionKind
from proftail.simulator import ops
from proftail.simulator.capture import CaptureWriter, write_capture
from proftail.simulator.job import Job
from tests.support.in_memory import NOW, find_runs, load_files

EXPECTED_DROP_REASONS = {"unattributed_control_task", "impossible_counters", "counters_without_task"}
EXPECTED_DROP_REASONS |= {"device_scheduled_task"}
JOBS = {
    "eager": (Job(tidy=False), 150_000),
    "level 0": (Job(tidy=False, level=0, counters=False), 80_000),
    "8 devices": (Job(tidy=False, devices=8, first_task_id=65_000), 120_000),
    "a run per rank": (Job(tidy=False, devices=3, run_per_rank=True), 9000),
    "older ids": (Job(tidy=False, expanded_ids=False, first_task_id=65_000), 9000),
    "graph": (Job(tidy=False, graph=True, devices=2), 100_000),
    "older graph layout": (Job(tidy=False, graph=True, older_graph_layout=True), 9000),
    "dynamic shapes": (Job(tidy=False, shapes=1500), 100_000),
}


class TotalsCollector:
    def __init__(self):
        self.calls, self.nanoseconds, self.dropped = Counter(), Counter(), Counter()
        self.tensor_bytes = self.with_counters = 0

    def add_outputs(self, outputs):
        for output in outputs:
            assert not output.diagnostics and not output.skipped_bytes
            self.dropped += output.dropped_records
            for counter_source in (*output.late_counters, *output.batches):
                self._add_counters(counter_source)
            for batch in output.batches:
                self._add_batch(batch)

    def _add_counters(self, batch):
        denominators = [denominator for _, denominator in (batch.counters or {}).values()]
        pipes = [w for m, w in zip(batch.counters or (), denominators, strict=True) if m.family == "pipe"]
        self.with_counters += int((sum(pipes) > 0).sum()) if pipes else 0

    def _add_batch(self, batch):
        for index, op in enumerate(batch.ops):
            if op.kind == ExecutionKind.COLLECTIVE_PART:
                continue
            is_selected, key = batch.op == index, (op.kind, batch.device.id, op.name)
            self.calls[key] += int(is_selected.sum())
            self.nanoseconds[key] += int(batch.duration_ns[is_selected].sum())
            if op.kind == ExecutionKind.KERNEL:
                self.tensor_bytes += int((batch.bytes_in + batch.bytes_out)[is_selected].sum())

    def assert_matches(self, ground_truth):
        expected = ground_truth.group_totals(lambda device, op: (ExecutionKind.KERNEL, device, op.name))
        expected |= ground_truth.group_totals(
            lambda d, op: (ExecutionKind.COLLECTIVE, d, op.name), ops.SimulatedOpKind.COLLECTIVE
        )
        unnamed = ops.SimulatedOpKind.UNATTRIBUTED
        expected |= ground_truth.group_totals(lambda device, op: (ExecutionKind.UNATTRIBUTED, device, ""), unnamed)
        assert +self.calls == {key: total.calls for key, total in expected.items()}
        assert +self.nanoseconds == {k: round(t.seconds * 1e9) for k, t in expected.items()}
        assert self.dropped.keys() <= EXPECTED_DROP_REASONS


@pytest.mark.parametrize(("job", "kernels"), JOBS.values(), ids=JOBS)
def test_totals_equal_the_ground_truth(tmp_path, job, kernels):
    ground_truth, totals = write_capture(tmp_path, job, kernels=kernels), TotalsCollector()
    for run in find_runs(load_files(tmp_path)):
        totals.add_outputs(run.iter_outputs(quiet=True, complete=True))
    totals.assert_matches(ground_truth)

    catalog, tasks = ground_truth.catalog, ground_truth.get_executions()
    tasks = tasks[catalog.kind[tasks["op"]] != ops.SimulatedOpKind.UNATTRIBUTED]
    runs = Counter(zip(tasks["op"].tolist(), tasks["shape"].tolist(), strict=True))
    tensor_bytes = sum(
        count * tensor.get_size_bytes(int(catalog.tokens[shape]))
        for (op, shape), count in runs.items()
        for tensor in catalog.ops[op].tensors
    )
    on_cores = sum(count for (op, _), count in runs.items() if catalog.ops[op].blocks)
    assert totals.tensor_bytes == tensor_bytes * job.level
    assert totals.with_counters == (on_cores - tasks["bad_counters"].sum()) * job.counters


@pytest.mark.parametrize("graph", [False, True])
def test_a_live_run_is_exact_without_end_info_or_quiet(tmp_path, graph):
    job = Job(tidy=False, devices=2, graph=graph, start=NOW)
    writer, totals = CaptureWriter(tmp_path, job, chunk_bytes=200_000), TotalsCollector()
    writer.advance_time(0.1)
    (run,) = find_runs(load_files(tmp_path))
    sizes = Counter({stream: len(data) for stream, data in run.unread.items()})
    for second in range(1, 11):
        writer.advance_time(min(second, 8))
        if second == 9:
            writer.flush()
        for stream, data in find_runs(load_files(tmp_path))[0].unread.items():
            run.unread[stream] += data[sizes[stream] :]
            sizes[stream] = len(data)
        run.now += 3
        totals.add_outputs(run.iter_outputs(restart=second == 7, is_stream_idle=lambda stream: "unaging" in stream))
    assert sum(totals.calls.values()) > 0.95 * writer.truth.total().calls
    totals.add_outputs(run.iter_outputs(quiet=True))
    totals.assert_matches(writer.truth)


@pytest.mark.parametrize("expansion", ["aicpu", "aiv", "host"])
def test_a_graphs_collectives_are_counted_before_their_launches_are_written(tmp_path, expansion):
    job = Job(devices=2, graph=True, expansion=expansion, experts=True, start=NOW)
    writer, totals = CaptureWriter(tmp_path, job, chunk_bytes=100_000), TotalsCollector()
    writer.advance_time(3)
    writer.flush()
    files = load_files(tmp_path)
    assert not any("unaging.api_event" in path for path in files)
    (run,) = find_runs(files)
    totals.add_outputs(
        run.iter_outputs(restart=True, is_stream_idle=lambda stream: "unaging" in stream or "mc2" in stream)
    )
    collectives = sum(calls for key, calls in totals.calls.items() if key[0] == ExecutionKind.COLLECTIVE)
    assert collectives > 0.7 * writer.truth.total(ops.SimulatedOpKind.COLLECTIVE).calls > 0
    totals.add_outputs(run.iter_outputs(quiet=True, overdue=True))
    totals.assert_matches(writer.truth)


@pytest.fixture(scope="module")
def backlog(tmp_path_factory):
    """The files of two devices, with more tasks than any table's limit. One early task has no host record."""
    directory = tmp_path_factory.mktemp("backlog")
    write_capture(directory, Job(tidy=True, level=0, counters=False, devices=2), kernels=300_000)
    files = load_files(directory)
    first = next(path for path in files if path.endswith("/aging.compact.task_track.slice_0"))
    kernel = next(offset for offset in range(6400, 99_999, 64) if files[first][offset + 32] == 66)
    files[first] = files[first][:kernel] + files[first][kernel + 64 :]
    return files


def read_with_a_small_limit(files, delayed_stream=""):
    (run,), totals = find_runs(files, ParserOptions(max_pending=10)), TotalsCollector()
    withheld_streams = {
        name: run.unread.pop(name) for name in list(run.unread) if delayed_stream and delayed_stream in name
    }
    peak_bytes = 0
    for output in run.iter_outputs():
        totals.add_outputs([output])
        peak_bytes = max(peak_bytes, run.parser.buffered_bytes)
    run.unread.update(withheld_streams)
    totals.add_outputs(run.iter_outputs())
    totals.add_outputs(run.iter_outputs(quiet=True, complete=True))
    return totals, peak_bytes


@pytest.mark.parametrize("delayed_stream", ["", "hash_dic", "api_event", "device_1/stars_soc", "stars_soc"])
def test_waiting_pauses_reading_and_drops_nothing(backlog, delayed_stream):
    totals, peak_bytes = read_with_a_small_limit(backlog, delayed_stream)
    by_kind = Counter()
    for (kind, *_), calls in totals.calls.items():
        by_kind[kind] += calls
    assert (by_kind[ExecutionKind.KERNEL], by_kind[ExecutionKind.UNATTRIBUTED]) == (299_999, 1)
    assert not totals.dropped
    assert 1e6 < peak_bytes < 40e6


def test_tasks_past_the_limit_are_dropped_only_after_their_log_times_out(backlog):
    files = {path: data for path, data in backlog.items() if "stars_soc" not in path}
    (run,), totals = find_runs(files, ParserOptions(max_pending=10)), TotalsCollector()
    totals.add_outputs(run.iter_outputs(quiet=True))
    assert not totals.dropped and "stars_soc" in run.parser.incomplete_reason
    totals.add_outputs(run.iter_outputs(quiet=True, overdue=True))
    assert run.parser.pending_count < 140_000
    assert totals.dropped["pending_limit"] + run.parser.pending_count == 299_999
