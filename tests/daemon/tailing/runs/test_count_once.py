"""Measurements that exist in several formats or files are counted once."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from proftail.simulator.capture import write_capture
from tests.daemon.daemon_harness import CALLS, assert_totals, copy_file, create_small_job, list_files, set_unknown_chip
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.daemon import Metrics, run_proftail
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path

QWEN, QWEN_CALLS = "captures/910b-torch-qwen", 3957
EXPORT_PATHS = {
    "in the run": "{run}/mindstudio_profiler_output/op_summary_20260603141700.csv",
    "torch_npu": "{run}/../ASCEND_PROFILER_OUTPUT/kernel_details.csv",
    "elsewhere": "{root}/mail/qwen.csv",
}


@pytest.fixture
def harness(daemon_harness):
    return PipelineHarness(daemon_harness.root, daemon_harness.state)


def copy_to_path(source, target):
    target = os.path.normpath(target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.copyfile(source, target)


def scrape_after_settling(harness):
    harness.run_until_settled()
    return harness.scrape_metrics()


def get_sources(metrics):
    return metrics.sum_by_label("source", "proftail_records_total").keys()


def add_qwen(root, form):
    raw = require_shared_path(QWEN) / "raw"
    if form == "raw":
        for path in list_files(raw):
            copy_file(path, raw, root)
    else:
        run = root / next(raw.glob("*/PROF_*")).relative_to(raw)
        copy_to_path(
            require_shared_path(QWEN) / "expected/op_summary.csv", EXPORT_PATHS[form].format(run=run, root=root)
        )


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("first", ["raw", *EXPORT_PATHS])
def test_a_capture_and_its_exports_in_any_order(daemon_harness, harness, first, restart):
    for form in dict.fromkeys([first, "raw", *EXPORT_PATHS]):
        add_qwen(daemon_harness.root, form)
        assert scrape_after_settling(harness).sum_samples(CALLS) == QWEN_CALLS
        if restart:
            harness.restart_pipeline()
    assert scrape_after_settling(harness).sum_samples("proftail_runs", state="duplicate") == 3


@pytest.mark.parametrize("forms", [("raw", "elsewhere"), ("in the run", "raw")])
def test_a_capture_and_its_export_across_a_real_restart(daemon_harness, forms):
    add_qwen(daemon_harness.root, forms[0])
    daemon_harness.start_daemon().wait_for_total(CALLS, QWEN_CALLS)
    daemon_harness.restart_daemon()
    with daemon_harness.suspend_daemon():
        add_qwen(daemon_harness.root, forms[1])
    assert daemon_harness.wait_for_run_count("duplicate", 1).sum_samples(CALLS) == QWEN_CALLS


def test_raw_data_is_preferred_to_its_exports(daemon_harness, harness):
    for form in (*EXPORT_PATHS, "raw"):
        add_qwen(daemon_harness.root, form)
    assert get_sources(scrape_after_settling(harness)) == {"msprof"}


@pytest.mark.parametrize("collection", ["captures", "constructed"])
def test_report_counts_every_capture_once_beside_the_vendors_csv(collection):
    def get_calls_by_workload(*paths):
        pattern = f"/{collection}/(?P<workload>[^/]+)"
        report = run_proftail("report", *paths, "--format", "prometheus", "--path-pattern", pattern)
        return Metrics(report.stdout).sum_by_label("workload", CALLS)

    directory = require_shared_path(collection)
    assert get_calls_by_workload(directory) == get_calls_by_workload(*directory.glob("*/raw")) != {}


def test_an_unsupported_chip_counts_from_its_export(daemon_harness, harness):
    job = create_small_job()
    (run,) = write_capture(daemon_harness.root, job, kernels=100).paths
    set_unknown_chip(run)
    (run / "mindstudio_profiler_output").mkdir()
    expected = write_op_summary(run / "mindstudio_profiler_output/op_summary_1.csv", job, kernels=100)
    metrics = scrape_after_settling(harness)
    assert_totals(metrics, [expected])
    assert metrics.sum_samples("proftail_runs", state="refused") == 1


def test_export_regenerated_hours_later_counts_once(daemon_harness, harness):
    run = daemon_harness.root / "PROF_000001_20260603141612664_ABCDEFGH" / "mindstudio_profiler_output"
    run.mkdir(parents=True)
    expected = write_op_summary(run / "op_summary_20260603150000.csv", create_small_job(), kernels=200)
    harness.run_until_settled()
    harness.run_round(after_seconds=7200)
    harness.restart_pipeline()
    shutil.rmtree(run)
    run.mkdir()
    write_op_summary(run / "op_summary_20260604150000.csv", create_small_job(), kernels=200)
    assert_totals(scrape_after_settling(harness), [expected])


def test_concurrent_jobs_are_not_duplicates(daemon_harness, harness):
    jobs = [replace(create_small_job(), seed=seed) for seed in range(30)]
    expected_results = [write_op_summary(daemon_harness.root / f"{job.seed}.csv", job, kernels=50) for job in jobs[1:]]
    expected_results.append(write_capture(daemon_harness.root, jobs[0], kernels=50))
    assert_totals(scrape_after_settling(harness), expected_results)


def test_equal_exports_of_different_devices_are_not_duplicates(daemon_harness, harness):
    write_op_summary(daemon_harness.root / "0.csv", replace(create_small_job(), devices=1), kernels=50)
    rows = (daemon_harness.root / "0.csv").read_text()
    (daemon_harness.root / "1.csv").write_text(rows.replace("\n0,", "\n1,"))
    assert scrape_after_settling(harness).sum_by_label("device", CALLS) == {"0": 50, "1": 50}


def test_a_duplicate_is_read_once_it_holds_another_session(daemon_harness, harness):
    latest = daemon_harness.root / "op_summary.csv"
    first = write_capture(daemon_harness.root, create_small_job(1), kernels=100)
    write_op_summary(latest, create_small_job(1), kernels=100)
    harness.run_until_settled()
    shutil.rmtree(first.paths[0])
    harness.run_until_settled()
    harness.run_round(after_seconds=3600)
    latest.touch()
    assert_totals(scrape_after_settling(harness), [first])
    second = write_op_summary(latest, create_small_job(2), kernels=100)
    assert_totals(scrape_after_settling(harness), [first, second])


def test_an_export_overwritten_by_that_of_a_counted_run(daemon_harness, harness):
    latest = daemon_harness.root / "op_summary.csv"
    expected_results = [write_op_summary(latest, create_small_job(1), kernels=100)]
    expected_results.append(write_capture(daemon_harness.root, create_small_job(2), kernels=100))
    harness.run_until_settled()
    write_op_summary(latest, create_small_job(2), kernels=100)
    assert_totals(scrape_after_settling(harness), expected_results)


@pytest.mark.parametrize("order", [("results.csv", "mstuner.log"), ("mstuner.log", "results.csv")])
def test_catlass_csv_and_terminal_log(daemon_harness, harness, order):
    sample = require_shared_path("samples/catlass/constructed-basic-csv-and-log")
    cases = json.loads((sample / "expected.json").read_text())["files"][0]["cases"]
    for name in order:
        copy_to_path(sample / "raw" / name, daemon_harness.root / name)
        assert scrape_after_settling(harness).sum_samples("npu_catlass_candidates") == len(cases)
        harness.restart_pipeline()


@pytest.mark.parametrize("restart", [False, True])
def test_a_ttk_rerun_truncates_its_results(daemon_harness, harness, restart):
    def get_cases():
        return scrape_after_settling(harness).sum_by_label("case", "npu_ttk_case_info").keys()

    sample = require_shared_path("samples/ttk/constructed-e2e-four-modes/raw/torch_cases_result.csv")
    header, first_row = sample.read_bytes().splitlines(keepends=True)[:2]
    result = daemon_harness.root / sample.name
    copy_to_path(sample, result)
    assert len(get_cases()) == 7
    if restart:
        harness.restart_pipeline()
    result.write_bytes(header + first_row)
    assert get_cases() == {"add_f16_4k"}
    with result.open("ab") as file:
        file.write(first_row.replace(b"add_f16_4k", b"add_f16_8k"))
    assert get_cases() == {"add_f16_4k", "add_f16_8k"}


def test_pypto_launches_that_overwrite_the_timing_file_all_count(daemon_harness, harness):
    sample = require_shared_path("samples/pypto/constructed-device-hashorder")
    tasks = json.loads((sample / "expected.json").read_text())["runs"][0]["tasks"]
    for path in list_files(sample / "raw"):
        copy_file(path, sample, daemon_harness.root)
    (timing,) = daemon_harness.root.rglob("tilefwk_L1_prof_data.json")
    for launches in (1, 2, 3):
        assert scrape_after_settling(harness).sum_samples("npu_pypto_tasks_total") == launches * tasks
        # In the last iteration, long enough for its parser to be released.
        harness.run_round(after_seconds=600 * (launches - 1))
        harness.restart_pipeline()
        assert scrape_after_settling(harness).sum_samples("npu_pypto_tasks_total") == launches * tasks
        lanes = json.loads(timing.read_text())
        for task in (task for lane in lanes for task in lane["tasks"]):
            task.update(execStart=task["execStart"] + 10**6, execEnd=task["execEnd"] + 10**6)
        timing.write_text(json.dumps(lanes))


def test_an_old_pypto_launch_that_waits_for_a_missing_file(daemon_harness, harness):
    sample = require_shared_path("samples/pypto/constructed-device-hashorder")
    for path in list_files(sample / "raw"):
        if path.name != "program.json":
            copy_file(path, sample, daemon_harness.root)
    for _ in range(5):
        harness.run_round(after_seconds=60 if harness.pipeline.tailer.index.runs else 3600)
    assert harness.scrape_metrics().sum_samples("npu_pypto_launches_total") == 1


def test_msmonitor_rotates_and_deletes_its_files(daemon_harness, harness):
    writer = MonitorWriter(daemon_harness.root, create_small_job(devices=2), lines_per_file=150)
    for iteration in range(8):
        writer.advance_time(kernels=250)
        harness.run_round(after_seconds=30)
        if iteration % 3 == 1:
            harness.restart_pipeline()
        for old_path in writer.truth.paths[:-6]:
            old_path.unlink(missing_ok=True)
    expected = writer.stop()
    metrics = scrape_after_settling(harness)
    assert not expected.paths[0].exists()
    assert metrics.sum_samples(CALLS) == expected.total().calls
    assert not metrics.sum_samples("proftail_errors_total")
