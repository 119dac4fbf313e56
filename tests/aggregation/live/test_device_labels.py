"""Concurrent pods that record the same device id get different `device` labels."""

import pytest

from tests.aggregation.harness import HOUR, AggregatorHarness
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.requirements import require_shared_path

CALLS = "npu_device_kernel_calls_total"


def add_pod_run(harness, pod, hour):
    harness.add_burst({"A": 100}, hour, run=f"{pod}-{hour}", labels=(("pod", pod),), facts={"hostname": pod})


def get_pods_by_device(harness):
    return {labels["device"]: labels["pod"] for labels, _ in harness.get_samples("npu_run_info")}


def test_concurrent_pods_keep_their_labels_in_any_read_order():
    harness = AggregatorHarness()
    for hour, pods in enumerate(["abc", "cba", "bca"]):
        for pod in pods:
            add_pod_run(harness, pod, hour)
        harness.restart_aggregator()
    assert get_pods_by_device(harness) == {"0": "a", "0/1": "b", "0/2": "c"}
    assert set(harness.get_values_by_label("device", CALLS).values()) == {3 * 120}


@pytest.mark.parametrize("is_newest_first", [False, True])
def test_replacement_pods_reuse_the_labels(is_newest_first):
    harness = AggregatorHarness()
    for hour in sorted(range(30), reverse=is_newest_first):
        for pod in "ab":
            add_pod_run(harness, f"{pod}{hour}", hour)
    assert harness.get_values_by_label("device", CALLS) == {"0": 30 * 120, "0/1": 30 * 120}


@pytest.mark.parametrize("interval_hours", [0.25, 1, 6])
def test_pods_with_alternating_windows_are_separated_at_their_second_window(interval_hours):
    harness = AggregatorHarness()
    for window in range(2):
        for index, pod in enumerate("abc"):
            add_pod_run(harness, pod, (window + index / 3) * interval_hours)
            harness.expire_series()
    assert harness.get_values_by_label("device", CALLS) == {"0": 4 * 120, "0/1": 120, "0/2": 120}


def test_pod_that_starts_just_after_the_data_of_an_active_run_is_concurrent():
    harness = AggregatorHarness()
    for second in range(4):
        pod = "ab"[second % 2]
        harness.add_executions(["A"], 100, HOUR + second, run=pod, labels=(("pod", pod),))
    assert harness.get_values_by_label("device", CALLS) == {"0": 2, "0/1": 2}


def test_labels_of_concurrent_pods_stay_within_the_series_limit():
    harness = AggregatorHarness(max_series=2000)
    for pod in range(100):
        add_pod_run(harness, f"pod-{pod}", 0)
    assert harness.count_published_series() <= 2000 and harness.sum_values(CALLS) == 100 * 120


def test_real_pods_have_their_own_step_times():
    harness = PipelineHarness(require_shared_path("faults/two-pods-device-0"))
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    steps, seconds = (metrics.sum_by_label("device", f"npu_{name}_total") for name in ("steps", "step_time_seconds"))
    step_seconds = sorted(seconds[device] / steps[device] for device in steps)
    assert step_seconds == pytest.approx([3.03e-3, 4.23e-3], abs=1e-5)
