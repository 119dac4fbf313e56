from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from proftail.parsers.batch import UNKNOWN
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowHost
from tests.aggregation.harness import EPOCH, AggregatorHarness, build_batch, select_batch_rows
from tests.support.daemon import Metrics
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path

METRIC = "npu_device_idle_cause_seconds_total"


def build_launched_batch(start_us, launch_us, anchor_s=0):
    """Return a batch of 10 us kernels. None in `launch_us` means an unknown launch time."""
    origin = EPOCH * 10**9
    return replace(
        build_batch("aclnnA", [10] * len(start_us)),
        start_ns=origin + np.array(start_us) * 1000,
        launch_ns=np.array([UNKNOWN if us is None else origin + us * 1000 for us in launch_us]),
        clock_anchor_ns=origin + anchor_s * 10**9,
    )


def measure_idle_causes(batch, size=100):
    harness = AggregatorHarness()
    for first in range(0, len(batch.op), size):
        chunk = select_batch_rows(batch, slice(first, first + size))
        harness.add_batch(replace(chunk, horizon_ns=int(chunk.start_ns[-1]) - 500))
        harness.restart_aggregator()
    harness.aggregator.end_run("run")
    assert harness.sum_values(METRIC) == approx(harness.get_value("npu_device_idle_seconds_total"))
    return [harness.get_value(METRIC, cause=cause) * 1e6 for cause in ("host", "queued", "unknown")]


@pytest.mark.parametrize("clock_error", [-50, 0, 50])
def test_gap_is_host_bound_until_the_launch_arrives(clock_error):
    launches = [us + clock_error for us in (-5, 35, 36, 115)]
    batch = build_launched_batch([0, 40, 100, 130, 200], [*launches, None])
    assert measure_idle_causes(batch) == approx([30 + 10, 50 + 10, 60], abs=0.1)


def test_a_queue_that_never_empties_is_no_clock_error():
    starts = list(range(0, 1000, 50))
    assert measure_idle_causes(build_launched_batch(starts, [us - 5000 for us in starts])) == approx([0, 19 * 40, 0])


def test_clocks_that_have_drifted_for_an_hour_do_not_make_a_queue():
    starts = list(range(0, 1000, 50))
    batch = build_launched_batch(starts, [us - 108_000 for us in starts], anchor_s=-3600)  # 30 ppm.
    assert measure_idle_causes(batch) == approx([19 * 40, 0, 0])


def test_invalid_launch_time_affects_only_one_gap():
    batch = build_launched_batch([0, 50, 100, 150], [0, 10**6, 100, 150])
    assert measure_idle_causes(batch) == approx([80, 0, 40])


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 60)), min_size=1, max_size=12))
def test_batch_boundaries_change_nothing(tasks):
    period_us, delay = np.array(tasks).T
    batch = build_launched_batch(period_us.cumsum().tolist(), (period_us.cumsum() - delay).tolist())
    assert measure_idle_causes(batch, 2) == measure_idle_causes(batch)


# Microseconds from an independent analysis, whose clock offset estimate also uses later rows.
@pytest.mark.parametrize(
    ("capture", "host", "queued"),
    [
        ("torch-qwen", 20_193, 9_876),
        ("torch-add-multislice", 16_635, 105_683),
        ("ascendc-matmul-long", 348, 22_257),
        ("pypto-mix", 30_116, 1_217),
        ("spmm-l2cache", 2_335, 45),
        ("div-node-info", 503, 372),
        ("ascendc-matmul", 531, 1),
    ],
)
def test_real_captures_have_the_causes_that_a_separate_analysis_found(capture, host, queued):
    path = require_shared_path(f"captures/910b-{capture}/raw")
    (device,) = run_command("report", path, "--format", "json").get_json()["devices"]
    actual = {cause: device[f"idle_{cause}_seconds"] for cause in ("host", "queued", "unknown")}
    expected = [host / 1e6, queued / 1e6, 0]
    assert list(actual.values()) == approx(expected, abs=(host + queued) / 1e6 / 50)
    assert Metrics(run_command("report", path, "--format", "prometheus").out).sum_by_label("cause", METRIC) == actual


@pytest.mark.parametrize("options", [{}, {"faults": (SlowHost(5),)}, {"graph": True}])
def test_irregular_job_has_the_simulated_idle_causes(tmp_path, options):
    ground_truth = write_capture(tmp_path, Job(devices=2, kernels=40, tidy=False, **options), kernels=4000)
    for device in run_command("report", tmp_path, "--format", "json").get_json()["devices"]:
        expected = ground_truth.compute_idle_seconds(device["device"])
        actual = {cause: device[f"idle_{cause}_seconds"] for cause in expected}
        assert actual == approx(expected, abs=sum(expected.values()) / 20)
