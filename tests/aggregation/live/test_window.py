import math

import numpy as np
import pytest

from tests.aggregation.harness import DAY, EPOCH, HOUR, MINUTE, AggregatorHarness, build_batch

MAX_LATENCY = "npu_kernel_latency_max_seconds"
LAST_TIMESTAMP = "npu_device_last_kernel_timestamp_seconds"


@pytest.mark.parametrize("calls", [1, 2, 99, 100, 101, 20_000])
def test_quantiles_are_within_one_percent_of_the_nearest_rank(calls):
    nanos = np.random.default_rng(calls).lognormal(9, 2, calls).round()
    harness = AggregatorHarness()
    for part in np.array_split(nanos, min(calls, 3)):
        harness.add_executions("aclnnA", part / 1000, start_seconds=harness.now + MINUTE)
    seconds = np.sort(nanos) / 1e9
    latencies = {
        name: harness.get_value(f"npu_kernel_latency_{name}_seconds") for name in ("min", "max", "avg", "p50", "p99")
    }
    assert (latencies["min"], latencies["max"]) == (seconds[0], seconds[-1])
    assert latencies["avg"] == pytest.approx(seconds.mean(), rel=1e-5)
    for percent in (50, 99):
        exact = seconds[math.ceil(calls * percent / 100) - 1]
        assert latencies[f"p{percent}"] == pytest.approx(exact, rel=0.01)


def test_the_window_follows_the_data_and_totals_keep_everything():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 900, start_seconds=59)
    harness.add_executions("aclnnA", 10, start_seconds=59 + 5 * MINUTE)
    assert harness.get_value(MAX_LATENCY) == 900e-6
    harness.add_executions("aclnnA", 10, start_seconds=6 * MINUTE)
    assert harness.get_value(MAX_LATENCY) == 10e-6
    harness.add_executions("aclnnA", 900, start_seconds=0)
    assert harness.get_value(MAX_LATENCY) == 10e-6
    assert harness.get_value("npu_kernel_calls_total") == 4


def test_windows_are_separate_by_workload_and_device():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 1)
    harness.add_executions("aclnnA", 2, start_seconds=10 * MINUTE, device=1)
    harness.add_executions("aclnnA", 3, start_seconds=10 * MINUTE, workload="other", run="other")
    assert sorted(value for _, value in harness.get_samples(MAX_LATENCY)) == [1e-6, 2e-6, 3e-6]


def test_future_timestamp_is_counted_but_does_not_advance_the_window():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 900)
    harness.add_batch(build_batch("aclnnA", 10, start_seconds=DAY))
    assert harness.get_value(MAX_LATENCY) == 900e-6
    assert harness.get_value(LAST_TIMESTAMP) == pytest.approx(EPOCH, abs=1)
    assert harness.get_value("npu_kernel_calls_total") == 2
    assert harness.get_value("proftail_future_timestamps_total") == 1


def test_gauges_stay_recent_under_a_clock_that_is_always_ahead():
    harness = AggregatorHarness()
    for minute in range(20):
        harness.now = minute * MINUTE
        harness.add_batch(build_batch("aclnnA", 10 if minute else 900, start_seconds=harness.now + HOUR))
    assert harness.get_value(MAX_LATENCY) == 10e-6


@pytest.mark.parametrize("ahead", [10 * MINUTE, DAY])
@pytest.mark.parametrize("restart", [False, True])
def test_gauges_follow_new_data_once_a_clock_that_was_ahead_is_corrected(ahead, restart):
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 900, start_seconds=ahead, run="ahead")
    if restart:
        harness.restart_aggregator()
    harness.now = 0
    harness.add_executions("aclnnA", [10] * 200, start_seconds=MINUTE, run="next")
    assert harness.get_value(MAX_LATENCY) == 10e-6
    assert harness.get_value(LAST_TIMESTAMP) == pytest.approx(EPOCH + MINUTE, abs=1)
    assert harness.get_value("npu_kernel_calls_total") == 201
    harness.add_executions("aclnnA", [13] * 200, start_seconds=HOUR, run="later")
    assert harness.get_value("npu_kernel_slowdown_ratio") == pytest.approx(1.3)


def test_idle_device_drops_gauges_with_future_timestamps():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 900, start_seconds=DAY)
    harness.now = 0
    assert harness.expire_series()
    assert harness.get_value(MAX_LATENCY) is harness.get_value(LAST_TIMESTAMP) is None


def test_an_old_capture_has_gauges_and_its_own_timestamp():
    harness = AggregatorHarness()
    harness.now = 400 * DAY
    harness.add_batch(build_batch("aclnnA", 1e6))
    assert (harness.get_value(MAX_LATENCY), harness.get_value(LAST_TIMESTAMP)) == (1, EPOCH + 1)


@pytest.mark.parametrize(("gap", "retention"), [(MINUTE, 15 * MINUTE), (HOUR, 3 * HOUR)])
def test_gauges_are_retained_between_bursts_and_then_expire(gap, retention):
    harness = AggregatorHarness()
    for burst in range(3):
        harness.add_executions("aclnnA", 10, start_seconds=burst * gap)
    harness.now += retention - 1
    assert harness.get_value(MAX_LATENCY) == 10e-6
    harness.now += 2
    for gauge in (MAX_LATENCY, "npu_device_busy_ratio", "npu_signature_latency_seconds"):
        assert harness.get_value(gauge) is None
    assert harness.get_value("npu_kernel_calls_total") == 3


def test_a_new_window_length_empties_the_window_and_keeps_the_totals():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 900)
    harness.restart_aggregator(window_seconds=60)
    harness.add_executions("aclnnA", 10, start_seconds=1)
    assert (harness.get_value(MAX_LATENCY), harness.get_value("npu_kernel_calls_total")) == (10e-6, 2)


def test_trend_omits_a_partially_filled_slot():
    harness = AggregatorHarness()
    for minute, micros in enumerate(([10] * 10, [20] * 10, [900])):
        harness.add_executions("aclnnA", micros, start_seconds=minute * MINUTE)
    assert harness.build_snapshot().list_kernels()[0].trend == [10e-6, 20e-6]
