"""End to end, from profiler files to the verdict metrics that an alert quotes."""

import re
import shlex
from dataclasses import replace

from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowKernel
from proftail.simulator.op_catalog import get_catalog
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.one_shot import run_command

JOB = Job(kernels=8, shapes=1, kernel_rate=1000, run_per_rank=True, cann_version="8.2.0")
POD_PATH_PATTERN = re.compile(r"/root/(?P<namespace>\w+)/(?P<pod>[\w ]+)/")


def test_an_upgrade_that_slows_a_kernel_is_explained_and_its_command_works(daemon_harness):
    slow_kernel = max(get_catalog(JOB).ops, key=lambda op: op.calls_per_step * bool(op.log_sigma)).label
    upgraded = replace(JOB, cann_version="8.3.0", faults=(SlowKernel(slow_kernel, 1.5),))
    harness, runs = PipelineHarness(daemon_harness.root, daemon_harness.state, path_pattern=POD_PATH_PATTERN), []
    for hour, (pod, job) in enumerate([("old pod", JOB), ("new", upgraded), ("new", upgraded)]):
        job = replace(job, seed=hour, start=job.start + 3600 * hour, hostname=pod)
        runs += write_capture(daemon_harness.root / "ml" / pod, job, seconds=3).paths
        harness.run_until_settled()
        harness.restart_pipeline()
    metrics, labels = harness.scrape_metrics(), {"kernel": slow_kernel, "against": "baseline"}
    assert metrics.sum_by_label("kernel", "npu_verdict_windows", pod="new", against="baseline") == {slow_kernel: 2}
    assert metrics.sum_samples("npu_kernel_drift_ratio", kernel=slow_kernel) == approx(1.5, abs=0.03)
    (info,) = metrics.get_samples("npu_verdict_info", **labels)
    assert info.labels["changed"].startswith("CANN 8.2.0 to 8.3.0; pod old pod to new; ")
    _, *words = shlex.split(info.labels["compare"])
    assert words == ["compare", str(runs[0]), str(runs[2])]
    compared = run_command(*words)
    assert compared.status == 1 and slow_kernel in compared.out
