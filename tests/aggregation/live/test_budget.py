from dataclasses import replace

import numpy as np
import pytest

from benchmarks.detection import generate_batches
from proftail.aggregation.live.budget import SELF_METRIC_SERIES
from proftail.aggregation.live.snapshot.snapshot_builder import count_series
from proftail.parsers.batch import CounterKey, ExecutionKind, Op
from proftail.simulator.job import Job, SlowDevice, SlowKernel
from tests.aggregation.harness import (
    DAY,
    EPOCH,
    MINUTE,
    AggregatorHarness,
    build_batch,
    create_kernel_op,
    generate_names,
)

CALLS = "npu_kernel_calls_total"
P99 = "npu_kernel_latency_p99_seconds"
OTHER = "__other__"


def assert_within_budget(harness):
    assert harness.get_value("proftail_series") + SELF_METRIC_SERIES <= harness.options.max_series
    assert harness.count_published_series() <= harness.options.max_series


def add_counters(batch):
    ones = np.ones(len(batch.op))
    pipes = ("mac", "scalar", "mte1", "mte2", "fixpipe")
    counters = {CounterKey("pipe", "cube", pipe): (ones, ones * 2) for pipe in pipes}
    return replace(batch, counters=counters, bytes_in=batch.duration_ns)


@pytest.mark.parametrize("limit", [20_000, 2000, 500])
def test_100_000_names_stay_within_the_budget_with_true_totals(limit):
    harness = AggregatorHarness(max_series=limit)
    ops = [Op(ExecutionKind.KERNEL, name, f"T{name}", "AI_CORE") for name in generate_names(100_000)]
    micros = np.random.default_rng(0).integers(1, 100, len(ops))
    for first in range(0, len(ops), 20_000):
        rows = slice(first, first + 20_000)
        harness.add_batch(add_counters(build_batch(ops[rows], micros[rows])))
        harness.expire_series()
        assert_within_budget(harness)
    assert harness.sum_values(CALLS) == 100_000
    assert harness.sum_values("npu_kernel_time_seconds_total") == pytest.approx(micros.sum() / 1e6, rel=1e-12)
    assert harness.get_value(CALLS, kernel=OTHER) == harness.get_value("proftail_folded_calls_total") > 0
    counts = [line for line in harness.render_metrics().splitlines() if "duration_seconds_count" in line]
    assert sum(int(line.split()[-1]) for line in counts) == 100_000


def test_other_series_reduce_the_gauge_budget():
    harness = AggregatorHarness(max_series=2000)
    ops = [Op(ExecutionKind.KERNEL, name, "MatMul", "AI_CORE") for name in generate_names(300)]
    for device in range(8):
        harness.add_batch(add_counters(build_batch(ops, np.arange(1, 301), device=device)))
    families = harness.aggregator.build_snapshot(EPOCH + harness.now, other_series=480).families
    assert count_series(families) + 480 <= 2000 < harness.count_published_series() + 480


@pytest.mark.parametrize("limit", [20_000, 2000, 500])
def test_many_workloads_and_groups_stay_within_the_budget_with_true_totals(limit):
    harness = AggregatorHarness(max_series=limit)
    ops = generate_names(60) + [
        Op(ExecutionKind.COLLECTIVE, "hcom_send_", group=group) for group in generate_names(40, "g")
    ]
    for number in range(150):
        harness.add_executions(ops, 10, workload=f"w{number}", run=f"r{number}", bytes_in=np.ones(100, np.int64))
    assert_within_budget(harness)
    assert harness.sum_values(CALLS) == 150 * 60
    assert harness.sum_values("npu_collective_calls_total") == 150 * 40


def test_500_kernels_on_8_devices_all_have_calls_time_and_slowdown():
    harness = AggregatorHarness()
    for device in range(8):
        for start_seconds, repeats in ((0, 100), (10 * MINUTE, 10)):
            harness.now = start_seconds
            micros = np.tile(np.arange(1, 501), repeats)
            batch = build_batch(generate_names(500) * repeats, micros, start_seconds, device)
            harness.add_batch(add_counters(batch))
    for metric in (CALLS, "npu_kernel_time_seconds_total", "npu_kernel_slowdown_ratio"):
        assert len(harness.get_samples(metric)) == 4000
    assert_within_budget(harness)
    assert harness.count_published_series() > 19_500
    detailed = harness.get_values_by_label("kernel", P99, device="0")
    assert len(detailed) > 50 and set(detailed) == set(generate_names(500)[-len(detailed) :])


def test_gauges_do_not_flap_between_kernels_of_similar_cost():
    harness, random = AggregatorHarness(max_series=1000), np.random.default_rng(0)
    kernel_sets = []
    for second in range(10):
        harness.add_executions(generate_names(90), random.uniform(90, 110, 90), start_seconds=2 * MINUTE + second)
        kernel_sets.append(set(harness.get_values_by_label("kernel", P99)))
    assert kernel_sets[0] and all(kernel_set == kernel_sets[0] for kernel_set in kernel_sets)


def create_full_harness(**options):
    """Return a harness whose ordinary kernel capacity is used up by cheap warm-up kernels."""
    harness = AggregatorHarness(max_series=2000, **options)
    harness.add_executions(generate_names(300, "aclnnWarmUp"), 1)
    harness.add_executions(generate_names(300, "aclnnWarmUp"), 1, start_seconds=2 * MINUTE)
    return harness


def test_expensive_late_kernels_are_counted_from_their_first_call():
    harness = create_full_harness()
    harness.add_executions("aclnnLate", [5000] * 3, start_seconds=3 * MINUTE)
    harness.expire_series()
    assert harness.get_value(CALLS, kernel="aclnnLate") == 3
    assert harness.sum_values(CALLS) == 603


def test_warm_up_series_are_replaced_without_changing_other_counters():
    harness = create_full_harness()
    harness.add_executions(generate_names(100), 5000, start_seconds=3 * MINUTE)
    before, epoch = harness.get_values_by_label("kernel", CALLS), harness.aggregator.series_epoch
    assert harness.expire_series() and harness.aggregator.series_epoch != epoch
    after = harness.get_values_by_label("kernel", CALLS)
    assert after.keys() >= set(generate_names(100)) and len(after) == len(before)
    assert all(value == before.get(name, 0) for name, value in after.items())
    harness.add_executions(generate_names(100), 5000, start_seconds=4 * MINUTE)
    assert harness.get_value(CALLS, kernel=OTHER) == before[OTHER]
    assert harness.get_value("npu_device_kernel_calls_total") == 800
    assert harness.get_value("proftail_replaced_series_total") == len(after.keys() - before.keys())


def test_no_series_is_replaced_while_capacity_remains():
    harness = AggregatorHarness(max_series=2000)
    harness.add_executions(generate_names(40, "aclnnWarmUp"), 1)
    for _ in range(3):
        harness.add_executions(generate_names(100), 1.9)
    assert harness.expire_series()
    assert harness.get_values_by_label("kernel", CALLS).keys() >= set(generate_names(100))
    assert harness.sum_values(CALLS) == 340


def test_a_pinned_kernel_gets_and_keeps_all_its_series():
    harness = create_full_harness(pinned_kernels=("*Pinned",))
    harness.add_executions("aclnnPinned", 0.01, start_seconds=3 * MINUTE)
    harness.add_executions(generate_names(400), 5000, start_seconds=3 * MINUTE)
    harness.expire_series()
    assert harness.get_value(CALLS, kernel="aclnnPinned") == 1
    assert harness.get_value(P99, kernel="aclnnPinned") == 10e-9


def test_ai_cpu_time_has_its_own_overflow_series():
    harness = create_full_harness()
    harness.add_executions(create_kernel_op("aclnnSort", "AI_CPU"), 1, start_seconds=3 * MINUTE)
    assert harness.get_value(CALLS, kernel=OTHER, task_type="AI_CPU") == 1


def test_idle_series_expire():
    harness = AggregatorHarness()
    harness.add_executions(["aclnnOnce", Op(ExecutionKind.COLLECTIVE, "hcom_send_")], 1)
    harness.add_executions("aclnnOnce", 1, workload="gone", run="gone")
    for start_seconds in range(0, DAY + 1, 4 * MINUTE):
        harness.add_executions("aclnnBusy", 1, start_seconds=start_seconds)
    assert not harness.expire_series()
    harness.now += 1
    assert harness.expire_series()
    text = harness.render_metrics()
    assert "aclnnBusy" in text
    assert not any(name in text for name in ("aclnnOnce", "hcom_send_", '"gone"'))


def test_groups_and_op_types_of_past_jobs_expire_early_at_the_limit():
    def create_job_ops(prefix):
        groups = [Op(ExecutionKind.COLLECTIVE, "hcom_send_", group=group) for group in generate_names(20, prefix)]
        return groups + [Op(ExecutionKind.KERNEL, "aclnnA", op_type) for op_type in generate_names(20, prefix)]

    harness = AggregatorHarness(max_series=2000)
    harness.add_executions(create_job_ops("past"), 1)
    assert harness.get_value("npu_collective_calls_total", op="hcom_send_", group=OTHER) == 4
    harness.now = 16 * MINUTE
    harness.expire_series()
    harness.add_executions(create_job_ops("next"), 1, start_seconds=harness.now)
    assert harness.get_value("npu_collective_calls_total", group="next0") == 1
    assert 'npu_op_duration_seconds_count{workload="job",op_type="next0"} 1' in harness.render_metrics()


def test_lowered_budget_applies_at_restart():
    harness = AggregatorHarness()
    harness.add_executions(generate_names(3000), np.arange(1, 3001))
    harness.restart_aggregator(max_series=2000)
    assert_within_budget(harness)
    assert harness.get_value(CALLS, kernel="aclnnK2999") == 1


def test_small_budget_keeps_the_series_for_alerts_on_8_devices():
    slow_kernel = "aclnnRmsNorm_RmsNormAiCore_RmsNorm"
    faults = (SlowDevice(5, 1.3, at=30), SlowKernel(slow_kernel, 1.3, 2, at=30))
    harness = AggregatorHarness(max_series=2000, window_seconds=10)
    for batch in generate_batches(Job(devices=8, kernel_rate=1500, start=EPOCH, faults=faults), 60):
        harness.now = batch.start_ns.max() / 1e9 - EPOCH
        harness.add_batch(add_counters(batch))
        harness.expire_series()
    assert_within_budget(harness)
    assert harness.get_value("npu_device_straggler_windows", device="5") >= 2
    assert harness.get_value("npu_device_slow_windows", device="5") >= 2
    assert harness.get_value("npu_kernel_slow_windows", device="2", kernel=slow_kernel) >= 2
    assert len(harness.get_samples("npu_signature_latency_seconds")) == 20
    for metric in (P99, "npu_kernel_pipe_ratio", "npu_collective_bytes_total"):
        assert len(harness.get_values_by_label("device", metric)) == 8
    overflow = harness.get_values_by_label("device", "npu_kernel_time_seconds_total", kernel=OTHER, task_type=OTHER)
    totals = harness.get_values_by_label("device", "npu_device_kernel_time_seconds_total")
    assert max(overflow[device] / totals[device] for device in totals) < 0.25
