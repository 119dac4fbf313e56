"""A live run at its storage limit, under the default settle time."""

import time
from dataclasses import replace

import pytest

from proftail.simulator.capture import CaptureWriter
from tests.daemon.daemon_harness import CALLS, SLICE_BYTES, create_small_job
from tests.daemon.pipeline_harness import PipelineHarness


@pytest.mark.parametrize("kernels_per_second", [60, 400], ids=["keeps 15 s", "keeps 2 s"])
def test_a_daemon_that_starts_late_catches_up_and_loses_no_more(daemon_harness, kernels_per_second):
    job = replace(create_small_job(), start=time.time() - 20)
    writer = CaptureWriter(
        daemon_harness.root, job, chunk_bytes=SLICE_BYTES, slice_bytes=SLICE_BYTES, storage_bytes=500_000
    )
    writer.advance_time(kernels=3500)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)

    def run_for_seconds(seconds):
        for _ in range(seconds):
            writer.advance_time(kernels=kernels_per_second)
            writer.flush()
            harness.run_round()
        return harness.scrape_metrics()

    first_metrics, later_metrics = run_for_seconds(20), run_for_seconds(10)
    lost_slices_metric = "proftail_lost_slices_total"
    assert later_metrics.sum_samples(lost_slices_metric) == first_metrics.sum_samples(lost_slices_metric) > 0
    assert later_metrics.sum_samples(CALLS) - first_metrics.sum_samples(CALLS) == 10 * kernels_per_second
