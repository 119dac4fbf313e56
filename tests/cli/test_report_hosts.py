"""Tests `report` on pods that all have the device id 0."""

from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice
from tests.support.one_shot import run_command, run_json_report
from tests.support.op_summary_writer import write_op_summary

SMALL = {"kernels": 10, "collectives": False, "tidy": True}


def write_pod_capture(directory, number, *faults, delay_seconds=0):
    job = Job(seed=number, hostname=f"pod-{number}", start=Job.start + delay_seconds, faults=faults, **SMALL)
    return write_capture(directory / str(number), job, seconds=0.5)


def test_concurrent_pods_are_different_devices(tmp_path):
    truths = (
        write_pod_capture(tmp_path, 0),
        write_pod_capture(tmp_path, 1),
        write_pod_capture(tmp_path, 2, SlowDevice(0, 1.5), delay_seconds=0.1),
    )
    actual = run_json_report(tmp_path)
    assert [(row["host"], row["device"], row["kernel_calls"]) for row in actual["devices"]] == [
        (truth.job.hostname, 0, truth.total().calls) for truth in truths
    ]
    assert actual["devices"][2]["straggler_ratio"] == approx(1.5, rel=0.05)
    assert {step["host"] for step in actual["steps"]} == {truth.job.hostname for truth in truths}
    page = run_command("report", tmp_path).out
    assert "on 3 devices" in page
    assert "Device 0 on pod-2 is slower than its peers" in page
    assert "Device 0 on pod-2 is a straggler" in page
    assert run_command("report", tmp_path, "--jobs", 2).out == page


def test_a_pod_that_follows_another_is_the_same_device(tmp_path):
    truths = write_pod_capture(tmp_path, 0), write_pod_capture(tmp_path, 1, delay_seconds=60)
    actual = run_json_report(tmp_path)
    (row,) = actual["devices"]
    assert (row["host"], row["kernel_calls"]) == (None, sum(truth.total().calls for truth in truths))
    assert {step["host"] for step in actual["steps"]} == {None}


POD_PATTERN = ("--path-pattern", "/pods/(?P<pod>[^/]+)/")


def write_pod_export(root, number, *faults, directory="export", delay_seconds=0):
    """Write a CSV of device 0, which records no host name, and return the ground truth."""
    job = Job(seed=number, start=Job.start + delay_seconds, faults=faults, **SMALL)
    path = root / "pods" / f"pod-{number}" / directory / "op_summary_1.csv"
    path.parent.mkdir(parents=True)
    return write_op_summary(path, job, kernels=2000)


def test_concurrent_pods_without_recorded_hosts_are_different_devices(tmp_path):
    truths = write_pod_export(tmp_path, 0), write_pod_export(tmp_path, 1, SlowDevice(0, 1.4))
    devices = run_json_report(tmp_path, *POD_PATTERN)["devices"]
    assert [(row["pod"], row["host"], row["kernel_calls"]) for row in devices] == [
        (f"pod-{number}", None, truth.total().calls) for number, truth in enumerate(truths)
    ]
    assert "Device 0 on pod-1 is a straggler" in run_command("report", tmp_path, *POD_PATTERN).out


def test_concurrent_pods_that_record_the_same_host_are_different_devices(tmp_path):
    for number in (0, 1):
        write_capture(tmp_path / "pods" / f"pod-{number}", Job(seed=number, hostname="node", **SMALL), seconds=0.2)
    devices = run_json_report(tmp_path, *POD_PATTERN)["devices"]
    assert [(row["host"], row["pod"]) for row in devices] == [("node", "pod-0"), ("node", "pod-1")]


def test_the_profiler_directory_name_gives_the_host_of_an_export(tmp_path):
    for number in (0, 1):
        write_pod_export(tmp_path, number, directory=f"node_{number}_7_20270101000000000_ascend_pt")
    assert [row["host"] for row in run_json_report(tmp_path)["devices"]] == ["node_0", "node_1"]


def test_consecutive_pods_without_recorded_hosts_are_one_device(tmp_path):
    write_pod_export(tmp_path, 0), write_pod_export(tmp_path, 1, delay_seconds=60)
    assert [row["pod"] for row in run_json_report(tmp_path, *POD_PATTERN)["devices"]] == [None]
