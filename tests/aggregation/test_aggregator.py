from dataclasses import replace

import numpy as np
import pytest

from benchmarks.detection import generate_batches
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import CounterKey, ExecutionKind, LateCounters, Op
from proftail.simulator.job import Job, SlowDevice
from proftail.simulator.truth import simulate_job
from tests.aggregation.harness import EPOCH, AggregatorHarness, build_batch, generate_names, select_batch_rows

JOB = Job(devices=3, kernels=40, kernel_rate=200, start=EPOCH, faults=(SlowDevice(1, 1.3, at=70),))
SECONDS = 130


@pytest.fixture(scope="module")
def chunks():
    """The job's batches, in chunks of about two seconds, sorted by time."""
    split_batches = [
        replace(select_batch_rows(batch, slice(row, row + 400)), horizon_ns=int(batch.start_ns[row]))
        for batch in generate_batches(JOB, SECONDS)
        for row in range(0, len(batch.op), 400)
    ]
    return sorted(split_batches, key=lambda batch: batch.horizon_ns)


def ingest_batches(input_batches, callback=lambda harness: None, **options):
    harness = AggregatorHarness(window_seconds=20, **options)
    harness.now = SECONDS
    for number, batch in enumerate(input_batches):
        harness.add_batch(batch)
        if number % 15 == 0:
            callback(harness)
    harness.aggregator.end_run("run")
    return harness


def test_counters_equal_the_simulated_totals(chunks):
    harness, expected = ingest_batches(chunks), simulate_job(JOB, seconds=SECONDS).get_kernel_totals()
    for field, metric in enumerate(("npu_kernel_calls_total", "npu_kernel_time_seconds_total")):
        actual = {(int(labels["device"]), labels["kernel"]): value for labels, value in harness.get_samples(metric)}
        assert actual == {key: total[field] for key, total in expected.items()}


def test_batch_boundaries_and_device_order_affect_only_slow_window_counts(chunks):
    def get_metric_lines(harness):
        return [line for line in harness.render_metrics().splitlines() if "_windows" not in line]

    whole_batches = sorted(generate_batches(JOB, SECONDS), key=lambda batch: -batch.device.id)
    assert get_metric_lines(ingest_batches(whole_batches)) == get_metric_lines(ingest_batches(chunks))


@pytest.mark.parametrize("max_series", [20_000, 600])
def test_restarts_change_nothing(chunks, max_series):
    def expire_and_snapshot(harness):
        harness.expire_series()
        harness.build_snapshot()

    def snapshot_and_restart(harness):
        expire_and_snapshot(harness)
        harness.restart_aggregator()

    steady, restarted = (
        ingest_batches(chunks, f, max_series=max_series) for f in (expire_and_snapshot, snapshot_and_restart)
    )
    assert steady.get_value("npu_device_straggler_windows", device="1") >= 2
    assert restarted.render_metrics() == steady.render_metrics()
    assert restarted.build_snapshot().list_kernels() == steady.build_snapshot().list_kernels()


def test_snapshot_is_immutable(chunks):
    harness, twin = ingest_batches(chunks[:50]), ingest_batches(chunks[:50])
    snapshot = harness.build_snapshot()
    for batch in chunks[50:]:
        harness.add_batch(batch)
    harness.build_snapshot()
    assert snapshot.families == twin.build_snapshot().families
    assert snapshot.list_kernels() == twin.build_snapshot().list_kernels()


def test_only_kernels_count_as_kernels():
    harness = AggregatorHarness()
    ops = [
        Op(kind, "hcom_allReduce_" if kind == ExecutionKind.COLLECTIVE else "k", group="g")
        for kind in ExecutionKind
        if kind <= ExecutionKind.STEP
    ]
    harness.add_executions(ops, [1e6, 2e6, 3e6, 4e6, 5e6], bytes_in=np.arange(10, 15))
    assert harness.get_value("npu_kernel_time_seconds_total") == 1
    assert harness.get_value("npu_kernel_tensor_bytes_total", direction="input") == 10
    assert harness.get_value("npu_collective_time_seconds_total", op="hcom_allReduce_", group="g") == 2
    assert harness.get_value("npu_collective_bytes_total") == 11
    assert harness.get_value("proftail_unattributed_seconds_total") == 4
    assert (harness.get_value("npu_steps_total"), harness.get_value("npu_step_time_seconds_total")) == (1, 5)


def test_counters_are_summed_before_dividing_and_may_come_after_their_kernels():
    harness, batch = AggregatorHarness(), build_batch(["aclnnA", "aclnnA", "aclnnB"], 10)
    harness.add_batch(batch)
    assert not harness.get_samples("npu_kernel_pipe_ratio")
    cycles = np.array([100.0, 900, 0])
    counters = {
        CounterKey("pipe", "cube", "mac"): (np.array([100.0, 100, 0]), cycles),
        CounterKey("pipe", "cube", "mte2"): (np.array([0.0, 500, 0]), cycles),
        CounterKey("bandwidth", "cube", "main_mem_read"): (np.array([1e12, 1e12, 0]), cycles),
        CounterKey("cache_hit", "cube", "l2_read"): (np.array([1.0, 2, 0]), np.array([1.0, 3, 0])),
    }
    harness.add_output(ParserOutput(late_counters=[LateCounters.from_batch(replace(batch, counters=counters))]))
    assert harness.get_values_by_label("kernel", "npu_kernel_calls_total") == {"aclnnA": 2, "aclnnB": 1}
    assert harness.get_values_by_label("kernel", "npu_kernel_pipe_ratio", pipe="mac") == {"aclnnA": 0.2}
    assert harness.get_values_by_label("kernel", "npu_kernel_memory_bound_ratio") == {"aclnnA": 2.5}
    assert harness.get_values_by_label("path", "npu_kernel_bandwidth_bytes_per_second") == {"main_mem_read": 2e9}
    assert harness.get_values_by_label("cache", "npu_kernel_cache_hit_ratio") == {"l2_read": 0.75}
    assert not harness.get_samples("npu_kernel_cube_utilization_ratio")


def test_truncated_names_are_counted():
    harness = AggregatorHarness()
    harness.add_executions(["aclnn".ljust(length, "x") for length in (200, 201, 5000)], 1)
    assert [len(name) for name in harness.get_values_by_label("kernel", "npu_kernel_calls_total")] == [200] * 3
    assert harness.get_value("proftail_shortened_labels_total") == 2


def test_the_current_run_is_the_newest_whichever_was_read_last():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 1, start_seconds=50, run="new", labels=(("job_id", "2"),))
    harness.add_executions("aclnnA", 1, start_seconds=0, run="old", labels=(("job_id", "1"),))
    assert harness.get_values_by_label("job_id", "npu_run_info", chip="910B") == {"2": 1}


def test_the_costliest_signatures_have_the_same_label_on_every_host():
    fast, slow = AggregatorHarness(), AggregatorHarness()
    fast.add_executions(generate_names(50), np.arange(1, 51), shape=7)
    slow.add_executions(generate_names(50)[::-1], np.arange(50, 0, -1) * 2, shape=7, device=3)
    first, second = (
        harness.get_values_by_label("signature", "npu_signature_latency_seconds") for harness in (fast, slow)
    )
    assert sorted(first.values()) == pytest.approx(np.arange(31, 51) / 1e6)
    assert second == pytest.approx({label: 2 * value for label, value in first.items()})


def test_a_drill_down_gives_raw_names_and_shapes():
    harness = AggregatorHarness()
    harness.add_executions([Op(ExecutionKind.KERNEL, raw, "Mul") for raw in ("Mul1", "Mul2")], [1, 9], shape=[16, 64])
    snapshot = harness.build_snapshot()
    (kernel,) = snapshot.list_kernels()
    detail = snapshot.get_kernel_drill_down("job", "0", kernel.id)
    assert detail.raw_names == ["Mul1", "Mul2"]
    assert [signature.inputs for signature in detail.signatures] == [["FLOAT16[64]"], ["FLOAT16[16]"]]


def test_total_maximum_outlasts_window_and_restart():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", [900, 100])
    harness.restart_aggregator()
    harness.add_executions("aclnnA", 2, start_seconds=3600)
    (kernel,) = harness.build_snapshot().list_kernels()
    assert (kernel.total_max_seconds, kernel.max_seconds) == (900e-6, 2e-6)
