"""Tests `report` on kernels that wait or communicate, in every source."""

from dataclasses import replace

import pytest
from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice
from proftail.simulator.ops import SimulatedOpKind
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.one_shot import run_command, run_json_report
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path

MOE = Job(devices=3, kernels=20, experts=True, faults=(SlowDevice(1, 1.1),))
WRITERS = {
    "raw": write_capture,
    "export": lambda directory, *job, **size: write_op_summary(directory / "op_summary.csv", *job, **size),
    "msMonitor": write_msmonitor,
}


def compute_time_shares(device):
    return [device[f"{p}_seconds"] / device["profiled_seconds"] for p in ("compute", "communication")]


@pytest.mark.parametrize("expansion", ["aicpu", "aiv"])
@pytest.mark.parametrize("source", WRITERS)
def test_moe_job_reports_its_straggler_and_waiting_time(tmp_path, source, expansion):
    truth = WRITERS[source](tmp_path, replace(MOE, expansion=expansion), seconds=2)
    result = run_json_report(tmp_path)
    devices = result["devices"]
    assert [device["straggler"] for device in devices] == [False, True, False]
    assert devices[1]["straggler_ratio"] == approx(1.1, abs=0.02)
    waits = truth.group_totals(lambda device, op: (device, op.is_synchronizing))
    for number, device in enumerate(devices):
        assert device["waiting_seconds"] == approx(waits[number, True].seconds, rel=1e-3)
    assert sum(device["kernel_calls"] for device in devices) == truth.total(SimulatedOpKind.KERNEL).calls
    waiting = {row["op_type"] for row in result["kernels"] if row["role"] == "waiting"}
    assert waiting == {
        op.op_type for op in truth.catalog.ops if op.is_synchronizing and op.kind == SimulatedOpKind.KERNEL
    }


def test_user_defined_roles_are_applied(tmp_path):
    path = tmp_path / "op_summary.csv"
    path.write_text(
        "Device_id,Op Name,Task Type,Task Start Time(us),Task Duration(us)\n"
        "0,Mul,AI_CORE,1000,50\n0,my_exchange,AI_CORE,1050,10\n0,Ring2,AI_CORE,1060,40\n"
    )
    result = run_json_report(path, "--kernel-role", "waiting=MyExchange,collective=ring*")
    assert [(row["kernel"], row["role"]) for row in result["kernels"]] == [
        ("Mul", "steady"),
        ("my_exchange", "waiting"),
    ]
    assert compute_time_shares(result["devices"][0]) == approx([0.6, 0.4])
    refused = run_command("report", path, "--kernel-role", "slow=Mul")
    assert refused.status == 2 and "ROLE=GLOB" in refused.err


@pytest.mark.parametrize(
    ("case", "ratios"), [("fused", [1, 1, 1.3, 1]), ("control", [1, 1, 1.3, 1]), ("two-ranks", [1, 1])]
)
def test_waiting_in_a_kernel_does_not_distort_straggler_ratios(case, ratios):
    devices = run_json_report(require_shared_path(f"faults/fused-comm-hides-straggler/{case}"))["devices"]
    assert [device["straggler_ratio"] for device in devices] == approx(ratios, abs=0.005)


def test_msmonitor_collective_kernel_is_not_counted_as_a_kernel():
    (device,) = run_json_report(require_shared_path("faults/msmonitor-collective-kernel"))["devices"]
    assert (device["kernel_calls"], device["collective_calls"]) == (10, 10)
    assert compute_time_shares(device) == approx([0.6, 0.4])
