"""Steps, idle causes and host calls, as `serve` counts them while a job runs."""

import time

import pytest
from pytest import approx

from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.support.daemon import Daemon, Metrics
from tests.support.one_shot import run_command

METRIC_NAMES = (
    *("npu_steps_total", "npu_step_time_seconds_total", "npu_device_idle_cause_seconds_total"),
    *("npu_host_calls_total", "npu_host_time_seconds_total"),
)


def get_sample_values(metrics):
    samples = (sample for name in METRIC_NAMES for sample in metrics.get_samples(name))
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@pytest.mark.parametrize("options", [{}, {"experts": True, "step_marks": "mstx"}])
def test_serve_equals_report_across_a_crash(tmp_path, options):
    root = tmp_path / "runs"
    job = Job(devices=2, kernels=40, run_per_rank=True, start=time.time() - 10, **options)
    writer = CaptureWriter(root, job, chunk_bytes=1 << 16)
    writer.advance_time(kernels=9000)  # Past the first second, when the names are written.
    with Daemon(root, "--settle-time", "0.2s", "--state-dir", tmp_path / "state") as daemon:
        daemon.scrape_until(lambda metrics: metrics.sum_samples("npu_host_calls_total"))
        daemon.kill_process()
        writer.advance_time(kernels=15_000)
        daemon.start()
        with daemon.suspend_process():
            ground_truth = writer.stop()
        reported = Metrics(run_command("report", root, "--format", "prometheus").out)
        expected = approx(get_sample_values(reported), abs=1e-6)
        daemon.scrape_until(lambda metrics: get_sample_values(metrics) == expected)
    assert reported.sum_samples("npu_steps_total") == approx(sum(map(len, ground_truth.steps)), abs=2)
