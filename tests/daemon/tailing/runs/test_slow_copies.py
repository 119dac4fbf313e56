"""Runs that are copied in slowly, under the default settle time."""

import shutil

import pytest

from proftail.simulator.job import Job
from tests.daemon.daemon_harness import (
    CALLS,
    assert_totals,
    copy_file,
    create_small_job,
    create_small_writer,
    list_files,
    list_task_log_slices,
)
from tests.daemon.invariant import series
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.op_summary_writer import write_op_summary

COMPLETENESS_METRIC = "proftail_run_accounts"


@pytest.fixture
def harness(daemon_harness):
    return PipelineHarness(daemon_harness.root, daemon_harness.state)


def copy_and_pause(daemon_harness, harness, paths, pause=0.0):
    for path in paths:
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
    harness.run_round(0.01)
    harness.run_round(pause)


def assert_exact_totals(daemon_harness, harness):
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_samples("proftail_lost_slices_total") == 0


def test_a_long_pause_between_the_device_and_the_host(daemon_harness, harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory)
    copy_and_pause(daemon_harness, harness, list_files(run / "device_0"), pause=30)
    copy_and_pause(daemon_harness, harness, list_files(run / "host"))
    assert_exact_totals(daemon_harness, harness)


def test_run_is_incomplete_until_its_host_files_arrive(daemon_harness, harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory)
    copy_and_pause(daemon_harness, harness, list_files(run / "device_0"), pause=86400)
    assert harness.scrape_metrics().sum_by_label("reason", "proftail_incomplete_runs_total") == {"missing_files": 1}
    copy_and_pause(daemon_harness, harness, list_files(run / "host"))
    assert_exact_totals(daemon_harness, harness)
    assert harness.scrape_metrics().sum_by_label("verdict", COMPLETENESS_METRIC)["complete"] == 1


def test_an_export_does_not_wait_for_a_run_without_records(daemon_harness, harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory, counts=False)
    copy_and_pause(daemon_harness, harness, [path for path in (run / "device_0").iterdir() if path.is_file()])
    daemon_harness.write_export(daemon_harness.root / run.name / "op_summary.csv")
    assert_exact_totals(daemon_harness, harness)


def test_new_done_files_extend_the_wait_for_a_copy(daemon_harness, harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory)
    last_paths = [path for path in list_files(run) if "task_track" in path.name]
    copy_and_pause(daemon_harness, harness, [path for path in list_files(run) if path not in last_paths], pause=3)
    for done_path in [path for path in last_paths if path.suffix == ".done"]:
        copy_and_pause(daemon_harness, harness, [done_path], pause=3)
    copy_and_pause(daemon_harness, harness, [path for path in last_paths if path.suffix != ".done"])
    assert_exact_totals(daemon_harness, harness)


def test_first_slice_that_arrives_last_is_not_treated_as_aged_out(daemon_harness, harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory)
    delayed_paths = [*sorted(run.glob("host/data/*tensor_info*[0-9]"))[-4:], list_task_log_slices(run)[0]]
    copy_and_pause(daemon_harness, harness, [path for path in list_files(run) if path not in delayed_paths], pause=3)
    for path in delayed_paths:
        copy_and_pause(daemon_harness, harness, [path], pause=3)
    assert_exact_totals(daemon_harness, harness)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("stream", ["stars_soc", "task_track"])
def test_slice_that_arrives_after_its_timeout_is_counted(daemon_harness, harness, stream, restart):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory, kernels=1500)
    (late_slice,) = run.glob(f"*/data/*{stream}*slice_1")
    copy_and_pause(daemon_harness, harness, [path for path in list_files(run) if path != late_slice])
    harness.run_round(601)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert 0 < metrics.sum_samples(CALLS) < 1500
    assert metrics.sum_by_label("verdict", COMPLETENESS_METRIC)["incomplete"] == 1
    if restart:
        harness.restart_pipeline()
    copy_and_pause(daemon_harness, harness, [late_slice])
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_by_label("verdict", COMPLETENESS_METRIC)["complete"] == 1


@pytest.mark.parametrize("event", ["the copy comes first", "the original goes"])
def test_renamed_copy_without_its_first_kernels_is_linked_to_the_export(daemon_harness, harness, event):
    writer = create_small_writer(daemon_harness.unwatched_directory, create_small_job())
    writer.advance_time(kernels=500)
    (run,) = writer.stop().paths
    next(run.glob("host/data/aging*task_track.slice_0")).unlink()
    copy, original = daemon_harness.root / "baseline", daemon_harness.root / run.name
    for target in (copy, original) if event == "the copy comes first" else (original, copy):
        shutil.copytree(run, target)
        (target / "host/data/.aging.api_event.data.slice_99.Ab3xYz").write_text("on its way")
        harness.run_round()
    write_op_summary(original / "op_summary.csv", create_small_job(), kernels=500)
    harness.run_round()
    harness.run_round(70)
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_samples(CALLS) == 500
    if event == "the original goes":
        shutil.rmtree(original)
    for temporary in list(daemon_harness.root.rglob(".aging*")):
        temporary.unlink()
    for seconds in (1, 7, 700):
        harness.run_round(seconds)
    assert_totals(harness.scrape_metrics(), [writer.truth])


def test_msmonitor_file_discovered_empty_counts_once_with_its_copies(daemon_harness, harness):
    writer = MonitorWriter(daemon_harness.root, create_small_job(), lines_per_file=40)
    for _ in range(2):
        writer.advance_time(kernels=25)
    _, *_, path = writer.stop().paths
    text = path.read_bytes()
    path.write_bytes(b"")
    harness.run_partial_round(0)
    for name in (path.name, *(f"copy{number}.jsonl" for number in range(20))):
        path.with_name(name).write_bytes(text)
    harness.run_round()
    harness.run_round(601)
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples(CALLS) == 50
    assert metrics.sum_samples(COMPLETENESS_METRIC) == metrics.sum_samples(COMPLETENESS_METRIC, verdict="complete") == 1


def test_msmonitor_file_that_follows_its_renamed_copy_counts_once_after_a_restart(daemon_harness, harness):
    writer = MonitorWriter(daemon_harness.unwatched_directory, create_small_job(), lines_per_file=40)
    for _ in range(2):
        writer.advance_time(kernels=25)
    paths = writer.stop().paths
    copy = shutil.copyfile(paths[0], daemon_harness.root / "baseline.jsonl")
    harness.run_until_settled()
    for path in paths:
        copy_and_pause(daemon_harness, harness, [path], pause=7)
    copy.unlink()
    harness.run_until_settled()
    harness.restart_pipeline()
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_samples(CALLS) == 50


@pytest.mark.parametrize("is_enclosed", [False, True])
def test_late_msmonitor_files_add_their_device_time_unless_it_was_counted_as_idle(daemon_harness, harness, is_enclosed):
    job = Job(devices=1, kernels=12, kernel_rate=40, start=1.6e9)
    writer = MonitorWriter(daemon_harness.unwatched_directory, job, lines_per_file=200)
    for _ in range(12):
        writer.advance_time(kernels=100)
    paths = writer.stop().paths
    copy_and_pause(daemon_harness, harness, paths[:1] * is_enclosed + paths[3:], pause=601)
    for path in reversed(paths[is_enclosed:3]):
        copy_and_pause(daemon_harness, harness, [path], pause=7)
        harness.restart_pipeline()
    harness.run_round(601)
    (run,) = harness.pipeline.get_run_statuses()[0]
    actual = series.parse_series(harness.scrape_metrics().text, run.workload)
    differences = series.find_differences(actual, series.compute_report_series(daemon_harness.root))
    assert run.account["reason"] == ("came_late" if is_enclosed else "")
    time_metrics = ("npu_device_compute_", "npu_device_communication_", "npu_device_idle_")
    assert all(name.startswith(time_metrics) for name, *_ in differences)
    assert bool(differences) == is_enclosed
