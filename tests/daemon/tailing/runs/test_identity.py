"""A run is identified by its content, regardless of its path and name."""

import shutil
import socket
import subprocess
from collections import Counter
from dataclasses import replace

import pytest

from proftail.simulator.capture import write_capture
from tests.daemon.daemon_harness import (
    CALLS,
    SECONDS,
    assert_totals,
    create_small_job,
    sum_by_kernel,
    sum_expected_totals,
)
from tests.daemon.pipeline_harness import PipelineHarness
from tests.daemon.state.sample import SAMPLES, StateSample
from tests.support.daemon import Metrics
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary


def run_shell(shell_command, directory):
    subprocess.run(shell_command, shell=True, check=True, cwd=directory)


def get_calls_after_command(harness, shell_command, restart):
    """Run `shell_command`, and return the call total, which must equal that of `report`.

    With `restart`, the daemon restarts first. It then runs for longer than a deleted run is retained.
    """
    harness.run_until_settled()
    if restart:
        harness.restart_pipeline()
    run_shell(shell_command, harness.root)
    for _ in range(2):
        harness.run_until_settled()
        harness.run_round(700)
    reported = Metrics(run_command("report", harness.root, "--format", "prometheus").out)
    assert harness.scrape_metrics().sum_samples(CALLS) == reported.sum_samples(CALLS)
    return reported.sum_samples(CALLS)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "mv PROF_* baseline && chmod -R g+w baseline",
        "cp -al PROF_* baseline",
        "cp -r PROF_* PROF_000002_20270101000000000_COPY",
    ],
)
def test_a_capture_with_its_export_under_another_name(daemon_harness, line, restart):
    run = daemon_harness.write_capture()
    write_op_summary(run / "op_summary_1.csv", daemon_harness.expected_results[0].job, kernels=500)
    assert get_calls_after_command(PipelineHarness(daemon_harness.root, daemon_harness.state), line, restart) == 500


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "mkdir a/old && mv a/*.jsonl a/old",
        "mkdir a/old && mv $(ls a/*.jsonl | head -2) a/old",
        "cp -a a b",
        "cp $(ls a/*.jsonl | head -1) slow.jsonl",
        "mkdir -p 'b/.~tmp~' && cp a/* 'b/.~tmp~'",
    ],
)
def test_msmonitor_files_elsewhere(daemon_harness, line, restart):
    writer = MonitorWriter(daemon_harness.root / "a", create_small_job(devices=2), lines_per_file=100)
    writer.advance_time(kernels=500)
    writer.stop()
    assert get_calls_after_command(PipelineHarness(daemon_harness.root, daemon_harness.state), line, restart) == 500


def test_msmonitor_files_archived_while_the_job_is_writing(daemon_harness):
    writer = MonitorWriter(daemon_harness.root, create_small_job(), lines_per_file=100)
    (daemon_harness.root / "old").mkdir()
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for iteration in range(6):
        writer.advance_time(kernels=250)
        if iteration % 2:  # In the other iterations, files are moved before a scan discovers them.
            harness.run_round()
        for path in sorted(daemon_harness.root.glob("*.jsonl"))[:-1]:
            path.rename(daemon_harness.root / "old" / path.name)
        harness.run_round(200)
    expected = writer.stop()
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_samples(CALLS) == expected.total().calls


def test_runs_with_the_same_kernels_all_count(daemon_harness):
    job = create_small_job()
    jobs = [job, replace(job, hostname="other"), replace(job, start=job.start + 0.001)]
    expected_results = [
        write_capture(daemon_harness.root / str(index), job, kernels=100) for index, job in enumerate(jobs)
    ]
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    # The jobs are concurrent, so the other host's device 0 has its own label.
    assert metrics.sum_by_label("device", CALLS).keys() == {"0", "0/1"}
    calls, seconds = Counter(), Counter()
    for name, sums in (CALLS, calls), (SECONDS, seconds):
        for (device, kernel), value in sum_by_kernel(metrics, name).items():
            sums[device.partition("/")[0], kernel] += value
    expected_calls, expected_seconds = sum_expected_totals(expected_results)
    assert calls == expected_calls
    assert dict(seconds) == pytest.approx(dict(expected_seconds), rel=1e-9)


def test_another_run_under_the_name_of_a_counted_one(daemon_harness):
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for _ in range(3):
        shutil.rmtree(daemon_harness.root / "latest", ignore_errors=True)
        daemon_harness.write_capture(daemon_harness.unwatched_directory).rename(daemon_harness.root / "latest")
        harness.run_until_settled()
        assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)
    assert not harness.scrape_metrics().sum_samples("proftail_errors_total")


@pytest.mark.parametrize("when", ["before the upgrade", "after it"])
def test_runs_of_version_1_keep_their_identity(daemon_harness, monkeypatch, when):
    directory = next(directory for directory in SAMPLES if directory.name == "version-1-all-sources")
    sample = StateSample(directory, daemon_harness, monkeypatch)
    sample.write_remaining_input()
    if when == "after it":
        harness = sample.start_pipeline()
        harness.run_until_settled()
        harness.restart_pipeline()
    else:
        harness = sample.start_pipeline()
    run_shell("mkdir msmonitor/old && mv msmonitor/*.jsonl msmonitor/old", sample.root)
    # The first of these is the finished run.
    run_shell("cd train && run=$(ls -d PROF_* | head -1) && cp -r $run copy && mv $run kept", sample.root)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    sample.assert_expected_totals(metrics)
    assert metrics.sum_samples("proftail_run_accounts", verdict="unknown")


def test_runs_of_several_hosts_log_one_warning(daemon_harness):
    for hostname in ("npu-1", "npu-2", "npu-3"):
        daemon_harness.write_capture(hostname=hostname)
    daemon = daemon_harness.start_daemon()
    daemon_harness.wait_for_final_totals()
    (line,) = daemon.read_logs("runs of several hosts are counted here; another daemon may count them too")
    assert "include_host to self" in line["fix"]


def test_include_host_self_matches_this_host(daemon_harness):
    daemon_harness.write_capture(hostname=socket.gethostname())
    daemon_harness.write_capture(hostname=f"{socket.gethostname()}-2", counts=False)
    harness = PipelineHarness(daemon_harness.root, include_host=("self",))
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)


@pytest.mark.parametrize("order", [1, -1])
def test_msmonitor_files_moved_with_an_undiscovered_file_stay_one_run(daemon_harness, order):
    writer = MonitorWriter(daemon_harness.root / "a", create_small_job(), lines_per_file=100)
    writer.advance_time(kernels=150)
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    writer.advance_time(kernels=150)
    writer.stop()
    run_shell("mv a b", daemon_harness.root)
    scan_result = harness._scanner.scan_root(harness.now)
    scan_result.changed_files.sort(key=lambda discovered_file: discovered_file.file.path, reverse=order < 0)
    harness.pipeline.apply_scan(harness.root, scan_result)
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_samples(CALLS) == 300
    assert len(harness.pipeline.get_run_statuses()[0]) == 1


def test_reading_continues_in_a_copy_when_the_original_is_deleted(daemon_harness):
    run = daemon_harness.write_capture(kernels=1500)
    run_shell(f"cp -r {run} copy", daemon_harness.root)
    harness = PipelineHarness(daemon_harness.root)
    (due_run,) = harness.scan_root()
    harness.pipeline.tailer.plan_reads(due_run, harness.now)
    run_shell(f"rm -r {due_run.path}", daemon_harness.root)
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)


@pytest.mark.parametrize("copies", [1, 2])
def test_copy_resumes_at_the_read_position_of_a_deleted_export(daemon_harness, copies):
    path = daemon_harness.root / "op_summary.csv"
    daemon_harness.write_export(path)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    path.write_bytes(data)
    harness.scan_root()  # The appended bytes are discovered but not read.
    for number in range(copies):
        (daemon_harness.root / f"copy{number}.csv").write_bytes(data)
    path.unlink()
    for _ in range(3):
        harness.run_until_settled()
        harness.run_round(700)
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)
