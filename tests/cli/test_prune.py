import os
import shlex
import shutil
import subprocess
import time
from dataclasses import replace

import pytest

from proftail.control.prune.profiler_files import is_profiler_file
from proftail.simulator.capture import write_capture
from proftail.simulator.job import SlowKernel
from tests.daemon.daemon_harness import (
    CALLS,
    create_small_job,
    list_files,
    list_task_log_slices,
    run_proftail_unprivileged,
    set_unknown_chip,
)
from tests.daemon.pipeline_harness import PipelineHarness
from tests.daemon.state.sample import SAMPLES, StateSample
from tests.support.daemon import run_proftail
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.requirements import require_shared_path

DAY = 86400
ALL_INCLUDE_FLAGS = INCLUDE_INCOMPLETE_FLAG, INCLUDE_MSMONITOR_FLAG = "--include-incomplete", "--include-msmonitor"


def backdate_files(run, days):
    for path in list_files(run):
        os.utime(path, (0, time.time() - days * DAY))
    return run


def sum_file_sizes(*directories):
    return sum(path.stat().st_size for directory in directories for path in list_files(directory))


def read_and_checkpoint(daemon_harness, idle=False, **settings):
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state, **settings)
    harness.run_until_settled()
    for _ in range(2 * idle):
        harness.run_round(after_seconds=700)
    harness.write_checkpoint()
    harness.checkpointer.close()


def run_prune(daemon_harness, *arguments, status=0, root=None, include_good=True):
    options = ["--include-good"] * include_good
    result = run_proftail(
        "prune", root or daemon_harness.root, "--state-dir", daemon_harness.state, *options, *arguments
    )
    assert result.returncode == status, result.stderr
    return result


def test_older_than_deletes_what_the_dry_run_lists(daemon_harness):
    old, recent = (
        backdate_files(daemon_harness.write_capture(daemon_harness.root / "job"), 3),
        backdate_files(daemon_harness.write_capture(), 1),
    )
    read_and_checkpoint(daemon_harness)
    before = list_files(daemon_harness.root)
    assert f"would delete {old} " in run_prune(daemon_harness, "--older-than", "2d", "--dry-run").stdout
    assert list_files(daemon_harness.root) == before
    assert f"deleted {old} " in run_prune(daemon_harness, "--older-than", "2d").stdout
    assert list_files(daemon_harness.root) == list_files(recent)
    assert set(daemon_harness.root.iterdir()) == {old.parent, recent}


def test_age_of_zero_deletes_every_finished_run(daemon_harness):
    run = daemon_harness.write_capture()
    read_and_checkpoint(daemon_harness)
    run_prune(daemon_harness, "--older-than", "0s")
    assert not run.exists()


def test_max_size_deletes_oldest_first(daemon_harness):
    runs = [backdate_files(daemon_harness.write_capture(), days) for days in (2, 4, 1, 3)]
    read_and_checkpoint(daemon_harness)
    run_prune(daemon_harness, "--max-size", sum_file_sizes(runs[0], runs[2]))
    assert [run.exists() for run in runs] == [True, False, True, False]


def test_torch_npu_run_is_deleted_with_its_directory_and_export(daemon_harness):
    session = daemon_harness.write_capture(run_per_rank=True).parent
    (session / "ASCEND_PROFILER_OUTPUT").mkdir()
    daemon_harness.write_export(session / "ASCEND_PROFILER_OUTPUT" / "op_summary.csv")
    read_and_checkpoint(daemon_harness)
    run_prune(daemon_harness, "--max-size", 0)
    assert list(daemon_harness.root.iterdir()) == []


def test_torch_npu_run_is_retained_only_while_an_export_is_being_copied(daemon_harness):
    sessions = bare, exporting = [daemon_harness.write_capture(run_per_rank=True).parent for _ in range(2)]
    for session in sessions:
        (session / "profiler_info_0.json").write_text('{"rank_id": 0}')
        (session / "profiler_metadata.json").write_text("{}")
    read_and_checkpoint(daemon_harness)
    (exporting / "ASCEND_PROFILER_OUTPUT").mkdir()
    (exporting / "ASCEND_PROFILER_OUTPUT" / ".kernel_details.csv.a1B2c3").write_text("Name,")
    backdate_files(exporting, 1)
    assert "not fully read" in run_prune(daemon_harness, "--older-than", "0s").stdout
    assert (bare.exists(), exporting.exists()) == (False, True)


def test_unfinished_and_unread_runs_are_retained(daemon_harness):
    live = daemon_harness.create_writer()
    live.advance_time(kernels=300)
    live.flush()
    daemon_harness.write_capture(hostname="another")
    daemon_harness.write_capture().rename(daemon_harness.root / "renamed")
    (daemon_harness.write_capture() / "msmonitor_7_20260528202640000_0.jsonl").write_text("\n")
    daemon_harness.write_export(daemon_harness.root / "op_summary.csv")
    grown, exporting = daemon_harness.write_capture(), daemon_harness.write_capture()
    read_and_checkpoint(daemon_harness, exclude_host=("another",))
    daemon_harness.write_capture()
    shutil.copyfile(list_task_log_slices(grown)[0], list_task_log_slices(grown)[0].with_suffix(".slice_99"))
    backdate_files(grown, 1)
    (exporting / "host/data/all_file.complete").touch()
    os.utime(exporting / "host/data/all_file.complete", (0, time.time() + 1))
    before = list_files(daemon_harness.root)

    result = run_prune(daemon_harness, "--max-size", 0, *ALL_INCLUDE_FLAGS, status=1)
    assert list_files(daemon_harness.root) == before
    for reason in ("not finished", "not read (ignored)", "not fully read", "changed since", "renamed", "another tool"):
        assert reason in result.stdout
    assert "still above --max-size" in result.stderr


def test_runs_that_came_after_the_daemon_stopped_count_against_the_size(daemon_harness):
    read = backdate_files(daemon_harness.write_capture(), 1)
    read_and_checkpoint(daemon_harness, exclude=("elsewhere",))
    unread = daemon_harness.write_capture(daemon_harness.root / "job")
    daemon_harness.write_capture(daemon_harness.root / "elsewhere")
    daemon_harness.write_capture(daemon_harness.directory / "unwatched")
    run_prune(daemon_harness, "--max-size", sum_file_sizes(read, unread), root=daemon_harness.directory)
    assert read.exists()
    output = run_prune(daemon_harness, "--max-size", sum_file_sizes(unread) // 2, *ALL_INCLUDE_FLAGS, status=1).stdout
    assert "not fully read: 1 run" in output and f"  {unread}\n" in output
    assert (read.exists(), unread.exists()) == (False, True)


def write_killed_run(daemon_harness, days):
    writer = daemon_harness.create_writer()
    writer.advance_time(kernels=300)
    writer.flush()
    writer.advance_time(kernels=20)
    return backdate_files(writer.kill().paths[0], days)


def test_killed_run_is_deleted_once_read_and_old(daemon_harness):
    old, recent, pausing = (write_killed_run(daemon_harness, days) for days in (2, 0.5, 0.01))
    read_and_checkpoint(daemon_harness)
    assert "not finished" in run_prune(daemon_harness, "--max-size", 0, status=1).stdout
    assert old.exists()
    read_and_checkpoint(daemon_harness, idle=True)
    assert "may still be alive" in run_prune(daemon_harness, "--max-size", 0, status=1).stdout
    assert [run.exists() for run in (old, recent, pausing)] == [False, True, True]
    run_prune(daemon_harness, "--older-than", "0s", *ALL_INCLUDE_FLAGS)
    assert [run.exists() for run in (recent, pausing)] == [False, True]


def test_incomplete_runs_are_deleted_only_with_the_flag(daemon_harness):
    with_missing_slice, refused, complete = (
        daemon_harness.write_capture(),
        set_unknown_chip(daemon_harness.write_capture()),
        daemon_harness.write_capture(),
    )
    for path in list_task_log_slices(with_missing_slice)[1].parent.glob(
        f"{list_task_log_slices(with_missing_slice)[1].name}*"
    ):
        path.unlink()
    for run in (with_missing_slice, refused):
        backdate_files(run, 2)
    read_and_checkpoint(daemon_harness, idle=True)
    output = run_prune(daemon_harness, "--older-than", "0s").stdout
    assert [run.exists() for run in (with_missing_slice, refused, complete)] == [True, True, False]
    assert f"slices are missing or truncated (needs {INCLUDE_INCOMPLETE_FLAG})" in output
    assert "not supported" in output and f"  {with_missing_slice}\n" in output and f"  {refused}\n" in output
    run_prune(daemon_harness, "--max-size", 0, INCLUDE_MSMONITOR_FLAG, status=1)
    run_prune(daemon_harness, "--max-size", 0, INCLUDE_INCOMPLETE_FLAG)
    assert list(daemon_harness.root.iterdir()) == []


def test_files_without_a_hostname_do_not_block_deletion(daemon_harness):
    exported, nameless = daemon_harness.write_capture(), daemon_harness.write_capture()
    (exported / "msprof_20260528202641.db").write_bytes(b"SQLite format 3\0" + bytes(500))
    for path in list(nameless.glob("*/info.json*")):
        path.unlink()
    read_and_checkpoint(daemon_harness, idle=True)
    read_and_checkpoint(daemon_harness, idle=True)
    assert f"(needs {INCLUDE_INCOMPLETE_FLAG})" in run_prune(daemon_harness, "--older-than", "0s").stdout
    assert (exported.exists(), nameless.exists()) == (False, True)
    run_prune(daemon_harness, "--older-than", "0s", INCLUDE_INCOMPLETE_FLAG)
    assert not nameless.exists()


def test_run_that_version_1_read_in_full_is_deleted(daemon_harness, monkeypatch):
    sample = StateSample(SAMPLES[0], daemon_harness, monkeypatch)
    finished, live = sorted(sample.root.iterdir())
    for path in list_files(sample.root):
        os.utime(path, (0, 1))
    assert f"would delete {finished} " in run_prune(daemon_harness, "--older-than", "0s", "--dry-run").stdout
    harness = sample.start_pipeline()
    harness.run_until_settled()
    harness.write_checkpoint()
    calls = harness.scrape_metrics().sum_samples(CALLS)
    harness.checkpointer.close()
    run_prune(daemon_harness, "--older-than", "0s")
    assert live.exists()
    assert list_files(finished) == [finished / "op_summary_1.csv"]  # The analyser writes no export at this path.

    harness = sample.start_pipeline()
    for _ in range(3):  # The deleted run is forgotten, and its export must not be counted in its place.
        harness.run_round(after_seconds=700)
        harness.run_until_settled()
    assert harness.scrape_metrics().sum_samples(CALLS) == calls


def test_msmonitor_files_are_deleted_only_with_the_flag_and_without_a_live_writer(daemon_harness):
    expected = write_msmonitor(daemon_harness.root / "monitor", create_small_job(devices=3), kernels=90)
    with subprocess.Popen(["true"]) as ended:
        pass
    alive, still_open, dead = (
        path.rename(path.with_name(f"msmonitor_{pid}_{path.name.split('_', 2)[2]}"))
        for path, pid in zip(expected.paths, (os.getpid(), ended.pid, ended.pid), strict=True)
    )
    read_and_checkpoint(daemon_harness, idle=True)
    assert (
        f"(needs {INCLUDE_MSMONITOR_FLAG})"
        in run_prune(daemon_harness, "--max-size", 0, INCLUDE_INCOMPLETE_FLAG, status=1).stdout
    )
    assert dead.exists()
    with still_open.open("a"):  # Simulates a writer in a container, whose PID differs on the host.
        output = run_prune(daemon_harness, "--max-size", 0, INCLUDE_MSMONITOR_FLAG, status=1).stdout
    assert [path.exists() for path in (alive, still_open, dead)] == [True, True, False]
    assert "a process has its id" in output and "open for writing" in output
    with still_open.open("a") as file:
        file.write("{")
    run_prune(daemon_harness, "--older-than", "0s", *ALL_INCLUDE_FLAGS)
    assert still_open.exists()


def test_keep_and_keep_last_retain_runs(daemon_harness):
    old, last, other = (
        backdate_files(daemon_harness.write_capture(daemon_harness.root / name), days)
        for name, days in (("a", 5), ("a", 4), ("b", 9))
    )
    golden, broken = (
        backdate_files(daemon_harness.write_capture(daemon_harness.root / "a/golden"), 8),
        daemon_harness.write_capture(daemon_harness.root / "a"),
    )
    set_unknown_chip(broken)
    read_and_checkpoint(daemon_harness)
    keep = ("--keep", "golden", "--keep-last", 1, "--path-pattern", "/root/(?P<workload>[ab])/")
    output = run_prune(daemon_harness, "--older-than", "1d", *keep).stdout
    assert [run.exists() for run in (old, last, other, golden)] == [False, True, True, True]
    assert "kept by --keep: 1 run" in output and "kept by --keep-last: 2 runs" in output


def test_keep_matches_relative_and_symlinked_paths(daemon_harness):
    *retained, other = (
        daemon_harness.write_capture(daemon_harness.root / name) for name in ("a", "b1", "c", "d[1]", "e")
    )
    (link := daemon_harness.directory / "link").symlink_to(daemon_harness.root)
    (daemon_harness.root / "last-good").symlink_to(retained[2])
    read_and_checkpoint(daemon_harness)
    paths = f"./{os.path.relpath(retained[0])}", link / "b*", link / "last-good", retained[3]
    run_prune(daemon_harness, "--older-than", "0s", *(f"--keep={path}" for path in paths), root=link)
    assert [run.exists() for run in (*retained, other)] == [True] * 4 + [False]


@pytest.mark.parametrize("options", [(), ("--include-good", "--keep-good")])
def test_both_runs_that_a_verdict_cites_are_kept(daemon_harness, options):
    jobs = [replace(create_small_job(number), kernels=6, shapes=1) for number in range(7)]
    runs = [write_capture(daemon_harness.root, job, kernels=1500).paths[0] for job in jobs[:-1]]
    slow = replace(jobs[-1], faults=(SlowKernel("aclnnAdd_AddAiCore_Add", 2.0),))
    runs += write_capture(daemon_harness.root, slow, kernels=1500).paths
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state, window=60)
    harness.run_until_settled()
    harness.write_checkpoint()
    commands = harness.scrape_metrics().sum_by_label("compare", "npu_verdict_info")
    backdate_files(runs[-1], 9)  # The file times do not identify it as the latest run.
    cited_paths = {path for command in commands for path in shlex.split(command)[2:]}
    assert {str(runs[-2]), str(runs[-1])} <= cited_paths
    run_prune(daemon_harness, "--older-than", "0s", *options, include_good=False)
    remaining_paths = {str(run) for run in runs if run.exists()}
    assert cited_paths <= remaining_paths
    assert len(remaining_paths) <= 4  # The others are the reference run and the newest by file time.


def test_only_run_of_a_workload_is_kept_after_its_series_expired(daemon_harness):
    run = daemon_harness.write_capture(kernels=20)
    read_and_checkpoint(daemon_harness, idle=True, series_expiry=60)
    output = run_prune(daemon_harness, "--older-than", "0s", include_good=False).stdout
    assert "verdict cites (needs --include-good): 1 run" in output
    assert run.exists()


def test_files_of_a_user_remain_and_are_named(daemon_harness):
    run = daemon_harness.write_capture(run_per_rank=True)
    session = run.parent
    names = (
        "analysis.ipynb",
        "ASCEND_PROFILER_OUTPUT/slow.csv",
        "ASCEND_PROFILER_OUTPUT/trace_view_20260528.json",  # A user's dated copy.
        f"{run.name}/host/data/before.tar.gz",
        "notes/a.txt",
    )
    user_files = sorted(session / name for name in names)
    read_and_checkpoint(daemon_harness)
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    for options, verb in ((["--dry-run"], "would leave"), ([], "left")):
        output = run_prune(daemon_harness, "--max-size", 0, *options).stdout
        assert [line for line in output.splitlines() if line.startswith("  ")] == [
            f"  {verb} {path}: not recognised as profiler output" for path in user_files
        ]
    assert list_files(daemon_harness.root) == user_files
    assert not (run / "device_0").exists()
    assert run_prune(daemon_harness, "--max-size", 0).stdout == "Deleted 0 runs (0 bytes), leaving 0 (0 bytes).\n"


def test_every_file_of_the_real_sessions_is_recognised():
    directories = [
        path for pattern in ("PROF_*", "*_ascend_pt") for path in require_shared_path("captures").rglob(pattern)
    ]
    directories += require_shared_path("exports").rglob("*_ascend_pt")
    files = [str(path) for directory in directories for path in list_files(directory)]
    assert files
    assert [path for path in files if not is_profiler_file(path)] == []


def test_directories_that_a_container_can_mount_remain(daemon_harness):
    runs = [
        daemon_harness.write_capture(daemon_harness.root / name)
        for name in ("job/user/7", "mounted", "rank0_ascend_pt")
    ]
    read_and_checkpoint(daemon_harness)
    run_prune(daemon_harness, "--max-size", 0, root=daemon_harness.directory)
    assert [list(run.parent.iterdir()) for run in runs] == [[], [], []]


def test_only_runs_under_the_directory_argument_are_deleted(daemon_harness):
    inside, outside = (
        daemon_harness.write_capture(daemon_harness.root / "a"),
        daemon_harness.write_capture(daemon_harness.root / "ab"),
    )
    read_and_checkpoint(daemon_harness)
    run_prune(daemon_harness, "--max-size", 0, root=daemon_harness.root / "a")
    assert (inside.exists(), outside.exists()) == (False, True)


def test_links_are_never_followed(daemon_harness):
    with_links, swapped, below = (daemon_harness.write_capture(daemon_harness.root / name) for name in "abc")
    (daemon_harness.unwatched_directory / "precious").write_text("keep")
    (with_links / "host" / "folder").symlink_to(daemon_harness.unwatched_directory)
    (with_links / "file").symlink_to(daemon_harness.unwatched_directory / "precious")
    read_and_checkpoint(daemon_harness)
    for moved in (swapped, below.parent):
        moved.symlink_to(moved.rename(daemon_harness.unwatched_directory / moved.name))
    before = list_files(daemon_harness.unwatched_directory)
    run_prune(daemon_harness, "--older-than", "0s")
    assert sorted(with_links.rglob("*")) == [with_links / "file", with_links / "host", with_links / "host/folder"]
    assert list_files(daemon_harness.unwatched_directory) == before


def test_deletion_error_does_not_affect_other_runs(daemon_harness):
    locked, other = backdate_files(daemon_harness.write_capture(), 2), daemon_harness.write_capture()
    read_and_checkpoint(daemon_harness)
    for directory in (locked, *locked.rglob("*/")):
        directory.chmod(0o555)
    arguments = ("prune", daemon_harness.root, "--state-dir", daemon_harness.state, "--max-size", 0, "--include-good")
    result = run_proftail_unprivileged(*arguments)
    assert result.returncode == 1
    assert f"{locked}: permission denied" in result.stderr
    assert not other.exists()


def test_prune_while_the_daemon_runs(daemon_harness):
    run = daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon("--checkpoint-interval", "200ms")
    daemon_harness.wait_for_run_count("finished", 1)
    daemon.wait_for_total("proftail_checkpoint_age_seconds", 0)
    run_prune(daemon_harness, "--max-size", 0)
    assert not run.exists()
    daemon.kill_process()
    daemon.start()
    assert not daemon_harness.wait_for_final_totals().sum_by_label("reason", "proftail_errors_total")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--state-dir", "."], "--older-than"),
        (["--older-than", "1d"], "--state-dir"),
        (["--older-than", "1d", "--state-dir", "."], "no checkpoint"),
    ],
)
def test_bad_usage_is_one_line(tmp_path, arguments, cause):
    result = run_proftail("prune", ".", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_only_vendor_names_are_deleted_in_sqlite_and_data(daemon_harness):
    run = daemon_harness.write_capture()
    (run / "host/sqlite").mkdir()
    user_files = [run / "host/sqlite/mine.db", run / "host/data/backup.slice_0", run / "host/data/my.data.0.slice_0"]
    for path in (*user_files, run / "host/sqlite/ge_info.db", run / "host/data/host_mem.data.slice_0"):
        path.write_text("x")
    read_and_checkpoint(daemon_harness)
    output = run_prune(daemon_harness, "--older-than", "0s").stdout
    assert sorted(list_files(run)) == sorted(user_files)
    assert all(str(path) in output or str(path.parent) in output for path in user_files)


def test_export_without_raw_data_is_retained_with_that_reason(daemon_harness):
    export = daemon_harness.root / "node_12_20240909154803000_ascend_pt/ASCEND_PROFILER_OUTPUT/op_summary.csv"
    export.parent.mkdir(parents=True)
    daemon_harness.write_export(export)
    read_and_checkpoint(daemon_harness)
    assert "an export without raw data" in run_prune(daemon_harness, "--older-than", "0s").stdout
    assert export.exists()
