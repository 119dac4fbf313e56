"""Raw captures of the jobs that clusters run, through the whole daemon."""

import os
import shutil
import time

import pytest

from proftail.simulator import ops
from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.daemon.daemon_harness import CALLS
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.requirements import require_shared_path

COLLECTIVES = "npu_collective_calls_total"


@pytest.mark.parametrize("capture", ["aicpu-collectives-eager", "aicpu-collectives-graph", "aiv-collectives-graph"])
def test_collectives_are_classified_before_profiling_stops(daemon_harness, capture):
    source, at_stop = require_shared_path(f"constructed/910b-{capture}/raw"), ("end_info*", "unaging.api_event*")
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for ignore in (shutil.ignore_patterns(*at_stop), None):
        shutil.copytree(source, daemon_harness.root, ignore=ignore, dirs_exist_ok=True, copy_function=copy_if_missing)
        for seconds in (0, 6, 61):
            harness.run_round(seconds)
        metrics = harness.scrape_metrics()
        assert (metrics.sum_samples(CALLS), metrics.sum_samples(COLLECTIVES)) == (105, 100)
        assert metrics.sum_samples("npu_kernel_time_seconds_total") == pytest.approx(0.060025)
        assert metrics.sum_samples("npu_collective_time_seconds_total") == pytest.approx(0.04)


def copy_if_missing(source, target):
    if not os.path.exists(target):
        shutil.copyfile(source, target)


def test_a_window_has_its_collectives_steps_and_late_metadata(daemon_harness):
    job = Job(
        devices=2, run_per_rank=True, graph=True, expansion="aicpu", kernels=20, kernel_rate=50,
        step_marks="framework", cann_version="8.5.0", start=time.time(),
    )  # fmt: skip
    writer, harness = (
        CaptureWriter(daemon_harness.root, job, chunk_bytes=20_000),
        PipelineHarness(daemon_harness.root, daemon_harness.state),
    )
    for second in range(3, 76, 3):
        writer.advance_time(second)
        harness.run_round(3)
    assert (
        harness.scrape_metrics().sum_samples(COLLECTIVES)
        > 0.8 * writer.truth.total(ops.SimulatedOpKind.COLLECTIVE).calls
    )
    expected = writer.stop()
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples(CALLS) == expected.total().calls
    assert metrics.sum_samples(COLLECTIVES) == expected.total(ops.SimulatedOpKind.COLLECTIVE).calls
    assert metrics.sum_samples("npu_steps_total") == sum(map(len, expected.steps))
    assert metrics.sum_samples("npu_run_info", cann_version="8.5.0") == 2
    assert metrics.sum_samples("npu_device_frequency_hertz") == 2 * 1.8e9
