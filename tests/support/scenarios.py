"""Daemons with prepared input, for use as fixtures."""

import time

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice, SlowKernel
from tests.support.daemon import Daemon

SLOW_KERNEL = "aclnnAdd_AddAiCore_Add"
COSTLIEST_KERNEL = "aclnnMatMulV2_MatMulV2AiCore_MatMulV2"
MARKUP_NAME = "aclnn<img src=x onerror=alert(1)>[bold]&amp;"


def write_slowdown_scenario(root):
    """Write a job with a straggler and a slow kernel, sized for a 10 s window, and return its call count."""
    faults = (SlowDevice(2, 1.3, at=30), SlowKernel(SLOW_KERNEL, 1.6, at=30))
    job = Job(devices=4, kernels=30, kernel_rate=400, faults=faults, start=time.time() - 45)
    return write_capture(root, job, seconds=42).total().calls


def run_slowdown_daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("story")
    calls = write_slowdown_scenario(root)
    with Daemon(root, "--window=10s", "--settle-time=0.2s") as daemon:
        assert daemon.wait_until_all_read().sum_samples("npu_kernel_calls_total") == calls
        yield daemon


def run_markup_daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("<b>hostile")
    header = "Device_id,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us)"
    row = f"0,{MARKUP_NAME}\x1b[2J\u202e,<i>,AI_CORE,{time.time() * 1e6:.0f},5"
    (root / "op_summary_20260101000000.csv").write_text(f"{header}\n{row}\n")
    with Daemon(root, "--settle-time=0.2s", "--workload=<u>") as daemon:
        daemon.wait_for_total("npu_kernel_calls_total", 1)
        yield daemon
