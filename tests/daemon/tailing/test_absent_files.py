"""An ended run that lacks a file is incomplete after a minute, and its status names the file."""

import os
import shutil
import time

import pytest

from proftail.simulator.job import Job
from tests.daemon.daemon_harness import (
    CALLS,
    assert_totals,
    copy_file,
    create_small_writer,
    list_files,
    list_task_log_slices,
)
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path

PAUSES = (1, 6, 55)  # Just over 12 settle times in all.


def write_capture(directory, start):
    writer = create_small_writer(directory, Job(seed=3, kernels=12, kernel_rate=90, start=start))
    writer.advance_time(3)
    return writer.stop()


def truncate_to_half(path):
    os.truncate(path, path.stat().st_size // 2)


def get_status_after_timeout(harness):
    for seconds in PAUSES:
        harness.run_round(seconds)
    (status,) = harness.pipeline.get_run_statuses()[0]
    return status


def check_damaged_slices(run, root, damage):
    """Apply `damage` to each slice of `run` in turn, in a copy below `root`."""
    paths = [path.relative_to(run) for path in sorted(run.glob("*/data/*.slice_*[0-9]"))]
    assert len(paths) >= 10
    for path in paths:
        copy = shutil.copytree(run, root / run.name, copy_function=shutil.copyfile)
        for directory in (copy, *copy.glob("*/"), *copy.glob("*/data")):
            directory.chmod(0o700)
        damage(copy / path)
        status = get_status_after_timeout(PipelineHarness(root))
        assert status.account["reason"] == "lost_slices", path
        assert status.problem == f"{path} is {'truncated' if damage is truncate_to_half else 'missing'}"
        warnings = run_command("report", copy).err
        assert status.problem in warnings
        shutil.rmtree(copy)


@pytest.mark.parametrize("damage", [os.unlink, truncate_to_half])
def test_damaged_slice_of_a_copied_real_capture_is_reported(daemon_harness, damage):
    (run,) = require_shared_path("captures/910b-eye-shapes").rglob("PROF_*")
    check_damaged_slices(run, daemon_harness.root, damage)


@pytest.mark.parametrize("damage", [os.unlink, truncate_to_half])
def test_damaged_slice_of_a_local_capture_is_reported(daemon_harness, damage):
    (run,) = write_capture(daemon_harness.unwatched_directory, time.time()).paths
    check_damaged_slices(run, daemon_harness.root, damage)


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("host/data/*hash_dic*", "host/data/unaging.additional.hash_dic* is missing"),
        ("host/data/*api_event*", "host/data/aging.api_event.data* is missing"),
        ("device_0/data/stars_soc*", "device_0/data/stars_soc* is missing"),
        ("device_0/sample.json*", "device_0/sample.json is missing"),
        ("host/end_info*", "host/end_info is missing"),
    ],
)
def test_a_file_that_is_deleted_with_its_done_file(daemon_harness, pattern, problem):
    expected = write_capture(daemon_harness.unwatched_directory, start=1.6e9)
    (run,) = expected.paths
    delayed_paths = set(run.glob(pattern))
    for path in set(list_files(run)) - delayed_paths:
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    status = get_status_after_timeout(harness)
    assert status.account["reason"] == "missing_files"
    assert problem in status.problem

    for path in delayed_paths:
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
    status = get_status_after_timeout(harness)
    assert (status.account["verdict"], status.problem) == ("complete", "")
    assert_totals(harness.scrape_metrics(), [expected])


def test_a_slice_that_is_deleted_after_it_was_read_is_not_lost(daemon_harness):
    writer = create_small_writer(daemon_harness.root, Job(kernels=12, start=time.time()))
    writer.advance_time(kernels=500)
    (run,) = writer.truth.paths
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    expected = writer.stop()
    harness.run_round()
    assert harness.scrape_metrics().sum_samples(CALLS)
    for path in list_task_log_slices(run):
        path.unlink()
    assert get_status_after_timeout(harness).account["verdict"] == "complete"
    assert_totals(harness.scrape_metrics(), [expected])


def test_a_file_that_rsync_has_not_renamed_yet_is_awaited(daemon_harness):
    """With `--delay-updates`, the daemon may see every file in `.~tmp~` before any has its final path."""
    write_capture(daemon_harness.unwatched_directory, start=1.6e9)
    final_paths = [
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
        for path in list_files(daemon_harness.unwatched_directory)
    ]
    for path in final_paths:
        (path.parent / ".~tmp~").mkdir(exist_ok=True)
        path.rename(path.parent / ".~tmp~" / path.name)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    harness.run_round()
    for path in final_paths:
        if "tensor_info" not in path.name:
            (path.parent / ".~tmp~" / path.name).rename(path)
    assert get_status_after_timeout(harness).account["verdict"] == "open"


def test_a_run_that_arrives_out_of_order_is_marked_while_its_slice_is_awaited(daemon_harness):
    expected = write_capture(daemon_harness.unwatched_directory, time.time())
    (run,) = expected.paths
    first, second = list_task_log_slices(run)[:2]
    for path in set(list_files(run)) - {first, second}:
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    harness.run_round()
    copy_file(second, daemon_harness.unwatched_directory, daemon_harness.root)
    status = get_status_after_timeout(harness)
    assert (status.account["reason"], status.problem) == ("lost_slices", f"{first.relative_to(run)} is missing")

    copy_file(first, daemon_harness.unwatched_directory, daemon_harness.root)
    status = get_status_after_timeout(harness)
    assert (status.account["verdict"], status.problem) == ("complete", "")
    assert_totals(harness.scrape_metrics(), [expected])
