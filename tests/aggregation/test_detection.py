"""Runs a few seeds of `benchmarks/detection.py`, and tests which devices are peers."""

import numpy as np
import pytest

from benchmarks.detection import run_kernel_trial, run_straggler_trial
from tests.aggregation.harness import HOUR, AggregatorHarness

SEEDS = (0, 1)
RATIO = "npu_device_straggler_ratio"


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_change_in_the_mix_of_shapes_raises_no_alarm(seed, level):
    outcome = run_kernel_trial(seed, shift=True, level=level)
    assert not outcome.false_alarms and outcome.worst_other_ratio < 1.08


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slower_kernel_is_found_while_the_mix_changes(seed):
    outcome = run_kernel_trial(seed, factor=1.3, shift=True)
    assert outcome.is_detected and outcome.ratio == pytest.approx(1.3, abs=0.02)
    assert not outcome.false_alarms and outcome.worst_other_ratio < 1.05


@pytest.mark.parametrize(("devices", "level"), [(4, 1), (8, 1), (8, 0)])
@pytest.mark.parametrize("factor", [1.1, 1.3])
def test_a_straggler_is_named_and_those_that_wait_for_it_are_not(devices, level, factor):
    outcome = run_straggler_trial(0, devices, factor, level=level)
    assert outcome.is_detected and outcome.ratio == pytest.approx(factor, abs=0.02)
    assert not outcome.false_alarms and outcome.worst_other_ratio < 1.01


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("seed", [0, 13])
def test_a_rank_whose_first_rows_are_missing_is_not_named(seed, level):
    assert not run_straggler_trial(seed, 8, is_truncated=True, level=level).false_alarms


def test_peers_are_those_with_the_same_job_id():
    harness = AggregatorHarness()
    for device, (job, micros) in enumerate([("a", 10), ("a", 10), ("a", 12), ("b", 30), ("b", 30)]):
        labels = (("job_id", job),)
        harness.add_executions("aclnnA", np.full(20, micros), device=device, run=str(device), labels=labels)
    ratios = harness.get_values_by_label("device", RATIO)
    assert (ratios["2"], ratios["3"], ratios["4"]) == (1.2, 1, 1)


@pytest.mark.parametrize(
    ("start", "overrides"), [(0, {"workload": "w"}), (0, {"chip": "310P"}), (0, {"shape": 2}), (HOUR // 6, {})]
)
def test_a_device_without_peers_has_no_ratio(start, overrides):
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", np.full(20, 10))
    harness.add_executions("aclnnA", np.full(20, 30), start_seconds=start, device=1, **overrides)
    assert not harness.get_samples(RATIO)


def test_straggler_is_counted_once_per_burst():
    harness = AggregatorHarness()
    for burst in range(1, 4):
        for device, micros in enumerate([13, 10, 10]):
            harness.add_executions("aclnnA", np.full(20, micros), start_seconds=burst * HOUR, device=device)
        assert harness.get_values_by_label("device", "npu_device_straggler_windows") == {"0": burst, "1": 0, "2": 0}
