"""A run that was misread is incomplete, gets no advice, and is replaced by its export."""

import pytest

from tests.daemon.pipeline_harness import PipelineHarness
from tests.parsers.msprof.record_builders import RawRunBuilder
from tests.support import vendor_csv
from tests.support.one_shot import run_command, run_json_report
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import DURATION, START, RowGenerator

KERNEL_COUNT = 40
RUN_NAME = "PROF_000001_20270115080000000_ABCDEFGH"


def write_raw_run(root, name=None):
    """Write a run of kernels called `name`. Without `name`, its launches have ids that no execution has."""
    run = RawRunBuilder()
    for index in range(KERNEL_COUNT):
        if name:
            run.add_kernel(name, index, 100 + 2000 * index)
        else:
            run.add_task(1000 + index, 100 + 2000 * index, kind="EVENT_RECORD")
            run.add_execution(index, 120 + 2000 * index, 10)
    run.control |= {"host/end_info": "{}", "device_0/end_info.0": "{}"}
    for path, data in run.build_files().items():
        target = root / RUN_NAME / path.removeprefix("/profiles/PROF_1/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
    return root / RUN_NAME


def write_export(run_directory):
    rows = RowGenerator()("MatMul", 10, KERNEL_COUNT)
    vendor_csv.write_rows(run_directory / "mindstudio_profiler_output/op_summary_1.csv", rows)


def get_final_run_counts(harness):
    harness.run_until_settled()
    harness.run_round(70)
    harness.run_until_settled()
    return {run.source: run.account for run in harness.pipeline.get_run_statuses()[0]}


MISREAD_RUNS = [
    (None, "100% of its compute time is in 40 unattributed tasks"),
    ("Refer_to_opName", "100% of its compute time is in 40 kernels named Refer_to_opName"),
]


@pytest.mark.parametrize(("name", "evidence"), MISREAD_RUNS)
def test_misread_raw_run_is_incomplete_and_uses_a_later_export(tmp_path, name, evidence):
    (root := tmp_path / "root").mkdir()
    run_directory = write_raw_run(root, name)
    assert evidence in run_command("report", root).err
    harness = PipelineHarness(root, tmp_path / "state")
    get_final_run_counts(harness)
    harness.restart_pipeline()
    counts = get_final_run_counts(harness)["msprof"]
    assert (counts["verdict"], counts["reason"]) == ("incomplete", "implausible")
    assert evidence in counts["cause"]
    assert harness.scrape_metrics().sum_samples("npu_kernel_calls_total") == 0
    write_export(run_directory)
    get_final_run_counts(harness)
    assert harness.scrape_metrics().sum_samples("npu_kernel_calls_total", kernel="MatMul") == KERNEL_COUNT


@pytest.mark.parametrize(("name", "evidence"), MISREAD_RUNS)
def test_export_replaces_a_misread_raw_run(tmp_path, name, evidence):
    write_export(write_raw_run(tmp_path, name))
    result = run_json_report(tmp_path)
    assert [(row["kernel"], row["calls"]) for row in result["kernels"]] == [("MatMul", KERNEL_COUNT)]
    assert [row["unattributed_seconds"] for row in result["devices"]] == [0]
    assert run_command("compare", tmp_path, tmp_path).status == 0
    assert any(evidence in warning for warning in result["warnings"])
    harness = PipelineHarness(tmp_path)
    assert get_final_run_counts(harness)["msprof"]["reason"] == "implausible"
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples("npu_kernel_calls_total") == KERNEL_COUNT
    assert metrics.sum_samples("proftail_unattributed_tasks_total") == 0


@pytest.mark.parametrize(
    ("name", "cells", "evidence"),
    [
        ("Refer_to_kernelName", {}, "200 kernels named Refer_to_kernelName"),
        ("Add", {DURATION: "0"}, "all 200 tasks have a duration of 0"),
        ("Add", {DURATION: "100000"}, "tasks at once on average"),
        ("Add", {START: "1780000000000000.000"}, "tasks at once on average"),
    ],
)
def test_implausible_export_gets_no_advice(tmp_path, name, cells, evidence):
    path = vendor_csv.write_rows(tmp_path / "op_summary.csv", RowGenerator()(name, 10, 200, **cells))
    result = run_json_report(path)
    assert any(evidence in warning for warning in result["warnings"])
    assert result["advice"] == []
    assert "No advice is given" in run_command("report", path).out


@pytest.mark.parametrize("directory", ["captures", "constructed", "exports"])
def test_no_shared_capture_is_implausible(directory):
    warnings = run_json_report(require_shared_path(directory))["warnings"]
    assert [warning for warning in warnings if "implausible" in warning] == []
