"""A run reports whether it is complete, and its export supplies the missing executions."""

import shutil

import pytest

from tests.daemon.daemon_harness import CALLS, assert_totals, list_task_log_slices
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.daemon import Metrics
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path

INCOMPLETE = "proftail_incomplete_runs_total"
KERNEL_COUNT = 1500


def write_export(daemon_harness, run):
    (run / "mindstudio_profiler_output").mkdir()
    path = run / "mindstudio_profiler_output" / "op_summary_1.csv"
    write_op_summary(path, daemon_harness.expected_results[-1].job, kernels=KERNEL_COUNT)


def scrape_after_timeouts(harness):
    harness.run_until_settled()
    harness.run_round(70)
    harness.run_until_settled()
    return harness.scrape_metrics()


def get_run_counts(harness):
    return {run.source: run.account for run in harness.pipeline.get_run_statuses()[0]}


def test_intact_run_is_complete_in_the_api_the_log_and_doctor(daemon_harness):
    run = daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon()
    metrics = daemon.wait_for_total("proftail_run_accounts", 1, verdict="complete")
    (status,) = daemon.get_json("/api/v1/status")["runs"]
    assert (status["account"]["verdict"], status["account"]["counted"]) == ("complete", 500)
    assert status["account"]["unattributed"] == metrics.sum_samples("proftail_unattributed_tasks_total") > 0
    (line,) = daemon.wait_until(lambda: daemon.read_logs("run finished"))
    assert (line["verdict"], line["account"]["counted"]) == ("complete", 500)
    assert "complete: 500 counted" in run_command("doctor", run).out


@pytest.mark.parametrize("collection", ["captures", "exports"])
def test_real_runs_are_complete(collection):
    report = run_command("report", require_shared_path(collection), "--format", "prometheus")
    assert Metrics(report.out).sum_samples(CALLS)
    assert not Metrics(report.out).sum_by_label("reason", INCOMPLETE).keys() - {"refused"}


def test_a_killed_run_that_was_read_to_its_end_is_complete(daemon_harness):
    writer = daemon_harness.create_writer()
    writer.advance_time(seconds=1)
    writer.kill()
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    assert get_run_counts(harness)["msprof"]["verdict"] == "open"
    harness.run_round(600)
    assert get_run_counts(harness)["msprof"]["verdict"] == "complete"
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)


@pytest.mark.parametrize("is_read", [False, True])
def test_deleted_run_reports_its_unread_bytes(daemon_harness, is_read):
    run = daemon_harness.write_capture()
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled() if is_read else harness.run_partial_round(max_steps=1)
    shutil.rmtree(run)
    for _ in range(3):
        harness.run_round(700)
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples(INCOMPLETE, reason="deleted") == (not is_read)
    assert bool(metrics.sum_samples("proftail_skipped_bytes_total", reason="deleted")) != is_read


@pytest.mark.parametrize("has_export", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_data_deleted_while_it_is_read(daemon_harness, has_export, restart):
    run = daemon_harness.write_capture(kernels=KERNEL_COUNT)
    if has_export:
        write_export(daemon_harness, run)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state, limits={"tasks_per_read": 256})
    while not harness.scrape_metrics().sum_samples(CALLS):
        harness.run_partial_round(max_steps=1)
    assert harness.scrape_metrics().sum_samples(CALLS) < KERNEL_COUNT
    if restart:
        harness.restart_pipeline()
    for data in run.glob("*/data"):
        shutil.rmtree(data)

    metrics = scrape_after_timeouts(harness)
    assert metrics.sum_by_label("reason", INCOMPLETE) == {"deleted": 1}
    assert get_run_counts(harness)["msprof"]["vanished_bytes"]
    assert metrics.sum_samples(CALLS) == sum(counts["counted"] for counts in get_run_counts(harness).values())
    if has_export:
        assert_totals(metrics, daemon_harness.expected_results)
    harness.restart_pipeline()
    run_command("prune", daemon_harness.root, "--state-dir", daemon_harness.state, "--max-size", 0, "--include-good")
    assert run.exists()


@pytest.mark.parametrize("slice_pattern", ["stars_soc*slice_0", "stars_soc*slice_4", "*task_track.slice_2"])
def test_an_export_fills_in_for_a_lost_slice_in_serve_and_report(daemon_harness, slice_pattern):
    run = daemon_harness.write_capture(kernels=KERNEL_COUNT)
    next(run.glob(f"*/data/{slice_pattern}")).unlink()
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    assert scrape_after_timeouts(harness).sum_samples(CALLS) < KERNEL_COUNT
    assert "incomplete, as slices are missing" in run_command("doctor", run).out
    harness.restart_pipeline()
    write_export(daemon_harness, run)

    for metrics in (scrape_after_timeouts(harness), Metrics(run_command("report", run, "--format", "prometheus").out)):
        assert_totals(metrics, daemon_harness.expected_results)
        assert metrics.sum_by_label("reason", INCOMPLETE) == {"lost_slices": 1}
    raw, filled = get_run_counts(harness)["msprof"], get_run_counts(harness)["op_summary"]
    assert filled["counted_elsewhere"] == raw["counted"] == KERNEL_COUNT - filled["counted"]


def test_an_export_fills_in_for_damaged_records(daemon_harness):
    run = daemon_harness.write_capture(kernels=KERNEL_COUNT)
    damaged = list_task_log_slices(run)[3]
    damaged.write_bytes(bytes(damaged.stat().st_size))
    write_export(daemon_harness, run)
    metrics = scrape_after_timeouts(PipelineHarness(daemon_harness.root))
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_by_label("reason", INCOMPLETE) == {"damaged": 1}


def test_raw_data_fills_in_for_an_excerpt_that_came_first(daemon_harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory, kernels=KERNEL_COUNT)
    write_op_summary(daemon_harness.root / "first.csv", daemon_harness.expected_results[0].job, kernels=300)
    harness = PipelineHarness(daemon_harness.root)
    assert scrape_after_timeouts(harness).sum_samples(CALLS) == 300
    run.rename(daemon_harness.root / run.name)
    assert_totals(scrape_after_timeouts(harness), daemon_harness.expected_results)


@pytest.mark.parametrize("host", ["simulated", "another"])
def test_incomplete_run_without_a_hostname_resumes_after_a_restart(daemon_harness, host):
    run = daemon_harness.write_capture()
    control_files = {path: path.read_bytes() for path in run.glob("*/info.json*")}
    for path in control_files:
        path.unlink()
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state, include_host=(host,))
    harness.run_until_settled()
    for _ in range(2):
        harness.run_round(after_seconds=700)
    assert get_run_counts(harness)["msprof"]["verdict"] == "incomplete"
    harness.restart_pipeline()
    for path, content in control_files.items():
        path.write_bytes(content)
    assert scrape_after_timeouts(harness).sum_samples(CALLS) == 500 * (host == "simulated")
    assert get_run_counts(harness)["msprof"]["verdict"] == ("complete" if host == "simulated" else "unknown")
