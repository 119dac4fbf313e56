"""Changes to a run's files while the real daemon tails them."""

import os
import random
import shutil

from tests.daemon.daemon_harness import (
    CALLS,
    copy_file,
    list_files,
    list_task_log_slices,
    sum_by_kernel,
    sum_expected_totals,
)


def test_slices_deleted_by_aging_before_they_were_read(daemon_harness):
    writer = daemon_harness.create_writer()
    writer.advance_time(kernels=300)
    writer.flush()
    daemon = daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    daemon.stop()
    run = writer.truth.paths[0]
    read_slices, earlier_calls = set(list_task_log_slices(run)), sum_expected_totals([writer.truth])[0]
    writer.advance_time(kernels=400)
    writer.flush()
    deleted_slices, lost_calls = (
        set(list_task_log_slices(run)) - read_slices,
        sum_expected_totals([writer.truth])[0] - earlier_calls,
    )
    for path in deleted_slices:
        path.unlink()
    writer.advance_time(kernels=300)
    writer.stop()

    metrics = daemon.start().wait_for_total(CALLS, 600)
    assert sum_by_kernel(metrics, CALLS) == sum_expected_totals([writer.truth])[0] - lost_calls
    assert metrics.sum_samples("proftail_lost_slices_total") == len(deleted_slices) > 1
    daemon_harness.wait_until_settled()
    assert len(daemon_harness.get_diagnostics("lost_slices")) == 1


def test_truncation(daemon_harness):
    writer = daemon_harness.create_writer()
    writer.advance_time(kernels=300)
    writer.flush()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    truncated_slice = list_task_log_slices(writer.truth.paths[0])[-1]
    os.truncate(truncated_slice, 100)
    daemon_harness.daemon.wait_for_total("proftail_errors_total", 1, reason="truncated")
    with daemon_harness.suspend_daemon():
        writer.advance_time(kernels=300)
        writer.stop()
    daemon_harness.wait_for_final_totals()
    assert [entry["path"] for entry in daemon_harness.get_diagnostics("truncated")] == [str(truncated_slice)]


def test_a_file_copied_over_itself(daemon_harness):
    run = daemon_harness.write_capture()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    with daemon_harness.suspend_daemon():
        for path in list_files(run):
            path.write_bytes(path.read_bytes())
    assert not daemon_harness.wait_for_final_totals().sum_samples("proftail_errors_total")


def test_a_file_replaced_under_the_same_path_and_inode(daemon_harness):
    path = daemon_harness.root / "op_summary.csv"
    daemon_harness.write_export(path, kernels=100)
    inode = path.stat().st_ino
    daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    daemon_harness.write_export(daemon_harness.unwatched_directory / "next.csv", kernels=150)
    with daemon_harness.suspend_daemon(), path.open("r+b") as file:  # The same header, and never shorter.
        file.write((daemon_harness.unwatched_directory / "next.csv").read_bytes())
    assert path.stat().st_ino == inode
    daemon_harness.wait_for_final_totals()


def test_a_run_deleted(daemon_harness):
    run = daemon_harness.write_capture()
    daemon_harness.start_daemon("--forget-after", "500ms")
    daemon_harness.wait_for_run_count("finished", 1)
    shutil.rmtree(run)
    daemon_harness.wait_for_run_count("finished", 0)
    daemon_harness.restart_daemon()
    daemon_harness.wait_for_final_totals()


def test_a_run_renamed(daemon_harness):
    run = daemon_harness.write_capture()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_run_count("finished", 1)
    run.rename(daemon_harness.root / "baseline")
    daemon_harness.wait_for_final_totals()
    daemon_harness.restart_daemon()
    daemon_harness.wait_for_final_totals()


def test_a_run_moved_while_it_is_written(daemon_harness):
    writer = daemon_harness.create_writer(daemon_harness.root / "new")
    writer.advance_time(kernels=300)
    writer.flush()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    (daemon_harness.root / "new").rename(daemon_harness.root / "kept")
    (daemon_harness.root / "new").symlink_to("kept")  # Only the writer follows this link.
    with daemon_harness.suspend_daemon():
        writer.advance_time(kernels=300)
        writer.stop()
    daemon_harness.wait_for_final_totals()


def test_a_run_moved_by_copying_while_the_daemon_is_stopped(daemon_harness):
    run = daemon_harness.write_capture()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_run_count("finished", 1)
    daemon_harness.daemon.stop()
    shutil.copytree(run, daemon_harness.root / "archive" / run.name)
    shutil.rmtree(run)
    daemon_harness.daemon.start()
    daemon_harness.wait_for_final_totals()


def test_a_run_copied_within_the_tree(daemon_harness):
    run = daemon_harness.write_capture()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    with daemon_harness.suspend_daemon():
        shutil.copytree(run, daemon_harness.root / "backup" / run.name)
    daemon_harness.wait_for_final_totals()


def test_a_run_copied_in_with_files_in_any_order(daemon_harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory, devices=2)
    daemon = daemon_harness.start_daemon("--settle-time", "5s")
    paths = list_files(run)
    random.Random(1).shuffle(paths)
    for path in paths:
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
        daemon.scrape_metrics()
    assert not daemon_harness.wait_for_totals().sum_samples("proftail_lost_slices_total")


def test_a_done_file_that_is_half_copied(daemon_harness):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory)
    first = list_task_log_slices(run)[0]
    late_files = {path: path.read_bytes() for path in (first, first.with_suffix(".slice_0.done"))}
    for path, truncated_size in zip(late_files, (1000, len("filesize:16")), strict=True):
        os.truncate(path, truncated_size)
    shutil.copytree(run, daemon_harness.root / run.name)
    daemon_harness.start_daemon("--settle-time", "1m").scrape_until(lambda metrics: metrics.sum_samples(CALLS))
    for path, content in late_files.items():
        path.write_bytes(content)
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
    metrics = daemon_harness.daemon.wait_for_total("proftail_backlog_bytes", 0)
    assert not metrics.sum_samples("proftail_skipped_bytes_total", reason="damaged")
    daemon_harness.daemon.stop()
    daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()


def test_a_job_killed_without_end_info(daemon_harness):
    writer = daemon_harness.create_writer()
    writer.advance_time(kernels=500)
    writer.flush()
    last = list_task_log_slices(writer.truth.paths[0])[-1]
    last.with_name(f"{last.name}.done").unlink()
    with last.open("ab") as file:
        file.write(last.read_bytes()[:30])  # The job was killed in the middle of a record.
    daemon_harness.start_daemon()
    metrics = daemon_harness.wait_for_final_totals()
    # Only the run that `wait_until_settled` wrote.
    assert metrics.sum_samples("proftail_runs", state="finished") == 1
    assert not metrics.sum_samples("proftail_backlog_bytes")


def test_a_torch_npu_warm_up(daemon_harness):
    """The profiler discards the warm-up's device records, and keeps its host records."""
    writer = daemon_harness.create_writer(run_per_rank=True)
    writer.advance_time(kernels=50)
    writer.flush()
    warm_up, run = sum_expected_totals([writer.truth])[0], writer.truth.paths[0]
    writer.advance_time(kernels=300)
    writer.stop()
    for first in run.glob("device_0/data/*.slice_0"):
        tail_bytes = first.read_bytes()[-24:]  # So the first slice starts in the middle of a record.
        first.write_bytes(tail_bytes)
        first.with_name(f"{first.name}.done").write_text(f"filesize:{len(tail_bytes)}\n")
    daemon_harness.start_daemon()
    metrics = daemon_harness.wait_for_run_count("finished", 1)
    assert sum_by_kernel(metrics, CALLS) == sum_expected_totals([writer.truth])[0] - warm_up
    assert metrics.sum_samples("proftail_skipped_bytes_total") >= 24
    assert not metrics.sum_samples("proftail_pending_joins")


def test_damage_in_one_run_leaves_the_others_exact(daemon_harness):
    rng = random.Random(2)
    for path in list_files(daemon_harness.write_capture(daemon_harness.root / "damaged", counts=False)):
        if path.parent.name == "data" and path.suffix != ".done":
            path.write_bytes(rng.randbytes(path.stat().st_size))
    daemon_harness.write_capture()
    daemon_harness.start_daemon()
    assert daemon_harness.wait_for_final_totals().sum_samples("proftail_skipped_bytes_total")
