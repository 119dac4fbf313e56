"""Graph-engine runs and step marks from real 910B and 310B devices, against the vendor's tables."""

import shutil
from pathlib import Path

import pytest

from proftail.parsers.batch import ExecutionKind
from tests.daemon.pipeline_harness import PipelineHarness
from tests.parsers.msprof.harness import parse_files
from tests.support import vendor_csv
from tests.support.in_memory import load_files
from tests.support.one_shot import run_command, run_json_report
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import DURATION, NAME, START

OFFLINE_MODEL = "captures/310b-ge-expression"
ITERATION_COUNT, KERNELS_PER_ITERATION = 11, 106


def test_first_iteration_on_310b_has_the_vendors_rows():
    expected_rows = vendor_csv.read_expected_rows(OFFLINE_MODEL)
    rows = run_command("dump", require_shared_path(f"{OFFLINE_MODEL}/raw")).get_csv_rows()
    assert [row[NAME] for row in rows] == [row[NAME] for row in expected_rows] * ITERATION_COUNT
    for row, expected in zip(rows, expected_rows, strict=False):
        for column in ("OP Type", "Task Type", "Task ID", "Block Num", "Input Shapes", "total_cycles"):
            assert row[column] == expected[column]
        assert float(row[DURATION]) == pytest.approx(float(expected[DURATION]), abs=0.002)
        assert float(row[START]) == pytest.approx(float(expected[START]), abs=100, rel=0)


def test_iterations_on_310b_are_steps():
    result = run_json_report(require_shared_path(f"{OFFLINE_MODEL}/raw"))
    assert [step["kernel_calls"] for step in result["steps"]] == [KERNELS_PER_ITERATION] * ITERATION_COUNT
    assert result["warnings"] == []


def test_daemon_counts_310b_kernels_once_despite_their_export(tmp_path):
    root = shutil.copytree(require_shared_path(f"{OFFLINE_MODEL}/raw"), tmp_path / "raw", copy_function=shutil.copyfile)
    (run_directory,) = root.iterdir()
    run_directory.chmod(0o755)
    vendor_csv.write_rows(
        run_directory / "mindstudio_profiler_output/op_summary_1.csv", vendor_csv.read_expected_rows(OFFLINE_MODEL)
    )
    harness = PipelineHarness(root)
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_samples("npu_kernel_calls_total") == 1166
    assert {run.account["verdict"] for run in harness.pipeline.get_run_statuses()[0]} == {"complete"}
    assert sum(row["calls"] for row in run_json_report(root)["kernels"]) == 1166


def test_host_timestamps_in_nanoseconds_are_matched():
    result = run_json_report(require_shared_path("faults/host-clock-in-nanoseconds"))
    assert (sum(row["calls"] for row in result["kernels"]), len(result["steps"])) == (405, 15)
    assert sum(row["total_seconds"] for row in result["kernels"]) == pytest.approx(0.0159, abs=5e-5)


def test_profiler_step_on_910b_has_the_vendors_kernels():
    expected_rows = vendor_csv.read_rows(require_shared_path("captures/910b-ge-b1/expected/kernel_details.csv"))
    rows = run_command("dump", require_shared_path("captures/910b-ge-b1/raw")).get_csv_rows()
    assert [(row[NAME], row["Step Id"]) for row in rows] == [(row[NAME], row["Step Id"]) for row in expected_rows]


def test_graph_iterations_on_910b_have_the_vendors_times():
    (run_directory,) = require_shared_path("captures/910b-ge-b1/raw").glob("*/PROF_*")
    # Outside a torch_npu directory, a graph's iterations are the steps.
    files = {
        f"/profiles/{Path(path).relative_to(run_directory.parent)}": data
        for path, data in load_files(run_directory).items()
    }
    iterations = vendor_csv.read_rows(require_shared_path("captures/910b-ge-b1/expected/step_trace.csv"))
    durations_ns = [duration_ns for _, _, duration_ns, _ in parse_files(files).get_executions(ExecutionKind.STEP)]
    assert durations_ns == pytest.approx([float(row["Iteration Time(us)"]) * 1000 for row in iterations], abs=2)
