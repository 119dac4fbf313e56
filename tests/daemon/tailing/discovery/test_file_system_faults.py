"""Faults of a watched directory tree while the real daemon scans it."""

import os
import shutil
import stat
from pathlib import Path

from proftail.daemon import root_watcher
from tests.daemon.daemon_harness import CALLS, assert_totals, list_task_log_slices
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.daemon import get_unprivileged_prefix

NO_EVENTS = """
from watchdog.observers.api import EventEmitter
EventEmitter.queue_event = lambda self, event: None
"""
WATCH_LIMIT = """
import ctypes, errno
from watchdog.observers import inotify_c
def refuse(*arguments):
    ctypes.set_errno(errno.ENOSPC)
    return -1
inotify_c.inotify_add_watch = refuse
"""
HUNG_MOUNT = """
import os, threading
import {watcher_module} as watcher
watcher.HUNG_SECONDS = 0.5
def hanging(function):
    def call(path=".", *arguments, **options):
        if "/mount" in str(path) and os.access({trigger!r}, os.F_OK):
            threading.Event().wait()
        return function(path, *arguments, **options)
    return call
os.stat, os.lstat, os.scandir, os.open = map(hanging, (os.stat, os.lstat, os.scandir, os.open))
"""


def count_threads(daemon):
    return len(list(Path(f"/proc/{daemon.process.pid}/task").iterdir()))


def test_the_root_missing_at_start(daemon_harness):
    daemon_harness.root.rmdir()
    daemon = daemon_harness.start_daemon()
    assert daemon.scrape_metrics().sum_samples("proftail_root_up") == 0
    daemon_harness.write_capture()
    assert daemon_harness.wait_for_final_totals().sum_samples("proftail_root_up") == 1
    (line,) = daemon.read_logs("cannot read directory; will keep trying")
    assert (line["path"], line["cause"]) == (str(daemon_harness.root), "no such file or directory")


def test_the_root_deleted_and_recreated(daemon_harness):
    run = daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon()
    daemon_harness.wait_for_totals()
    shutil.copytree(run, daemon_harness.unwatched_directory / run.name)
    shutil.rmtree(daemon_harness.root)
    daemon.wait_for_total("proftail_root_up", 0)
    with daemon_harness.suspend_daemon():
        shutil.copytree(daemon_harness.unwatched_directory, daemon_harness.root)
    daemon_harness.wait_for_final_totals()


def test_run_moved_just_as_its_directories_become_inactive(daemon_harness):
    run = daemon_harness.write_capture(daemon_harness.root / "job")
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    harness.run_round()
    run.rename(daemon_harness.root / run.name)
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)


def test_overlapping_roots(daemon_harness):
    daemon_harness.write_capture()
    daemon_harness.write_capture(daemon_harness.root / "inner")
    (daemon_harness.directory / "alias").symlink_to(daemon_harness.root)
    daemon_harness.start_daemon(
        roots=[
            daemon_harness.root,
            daemon_harness.root / "inner",
            daemon_harness.root,
            daemon_harness.directory / "alias",
        ]
    )
    daemon_harness.wait_for_final_totals()


def test_symlink_loops(daemon_harness):
    run = daemon_harness.write_capture()
    (daemon_harness.root / "self").symlink_to("self")
    (daemon_harness.root / "up").symlink_to(daemon_harness.root)
    (run / "host" / "data" / "up").symlink_to(run)
    daemon_harness.start_daemon()
    daemon_harness.wait_for_final_totals()


def test_symlinks_to_paths_outside_the_root(daemon_harness):
    secret = daemon_harness.write_capture(daemon_harness.unwatched_directory, counts=False)
    daemon_harness.write_export(daemon_harness.unwatched_directory / "secret.csv")
    daemon_harness.expected_results.pop()
    (daemon_harness.root / "folder").symlink_to(daemon_harness.unwatched_directory)
    (daemon_harness.root / "op_summary.csv").symlink_to(daemon_harness.unwatched_directory / "secret.csv")
    shutil.copytree(secret, daemon_harness.root / "files" / secret.name, copy_function=os.symlink)
    (daemon_harness.root / secret.name).mkdir()
    for directory in secret.iterdir():
        (daemon_harness.root / secret.name / directory.name).symlink_to(directory)
    daemon_harness.start_daemon()
    metrics = daemon_harness.wait_for_final_totals()
    assert metrics.sum_samples(CALLS) == 20
    assert "symbolic link" in daemon_harness.get_diagnostics("unreadable")[0]["cause"]


def test_fifos_and_devices_named_like_data(daemon_harness):
    run = daemon_harness.write_capture()
    os.mkfifo(daemon_harness.root / "op_summary.csv")
    os.mkfifo(run / "host" / "data" / "aging.compact.task_track.slice_900")
    os.mknod(daemon_harness.root / "kernel_details.csv", stat.S_IFSOCK)
    (run / "device_0" / "data" / "stars_soc.data.0.slice_900").symlink_to("/dev/zero")
    marker = list_task_log_slices(run)[0].with_suffix(".slice_0.done")
    marker.unlink()
    os.mkfifo(marker)
    daemon_harness.start_daemon()
    daemon_harness.wait_for_final_totals()
    assert len(daemon_harness.get_diagnostics("unreadable")) == 4


def test_permission_denied_and_later_granted(daemon_harness):
    unreadable_paths = [
        daemon_harness.write_capture(),
        list_task_log_slices(daemon_harness.write_capture())[0],
        daemon_harness.write_capture() / "host" / "data",
    ]
    for path in unreadable_paths:
        path.chmod(0)
    daemon_harness.start_daemon(prefix=get_unprivileged_prefix())
    assert daemon_harness.wait_until_settled().sum_samples(CALLS) == 20
    assert sorted(entry["path"] for entry in daemon_harness.get_diagnostics("permission_denied")) == sorted(
        map(str, unreadable_paths)
    )
    for path in unreadable_paths:
        path.chmod(0o755)
    daemon_harness.wait_for_final_totals()


def test_all_inotify_events_lost(daemon_harness):
    daemon_harness.start_daemon(startup=NO_EVENTS)
    with daemon_harness.suspend_daemon():
        writer = daemon_harness.create_writer(daemon_harness.root / "a" / "b")
    for _ in range(2):
        with daemon_harness.suspend_daemon():
            writer.advance_time(kernels=200)
            writer.flush()
        daemon_harness.wait_for_final_totals()


def test_the_watch_limit_reached(daemon_harness):
    daemon_harness.start_daemon(startup=WATCH_LIMIT)
    daemon_harness.write_capture(daemon_harness.root / "a" / "b")
    daemon_harness.wait_for_final_totals()
    (line,) = daemon_harness.get_diagnostics("watch_failed")
    assert "watch limit" in line["cause"]


def test_one_root_on_a_hung_mount(daemon_harness):
    mount, trigger = daemon_harness.directory / "mount", daemon_harness.directory / "hang"
    daemon_harness.write_capture(mount)
    hanging = HUNG_MOUNT.format(trigger=str(trigger), watcher_module=root_watcher.__name__)
    daemon = daemon_harness.start_daemon(roots=[daemon_harness.root, mount], startup=hanging)
    daemon_harness.wait_for_final_totals()
    thread_count = count_threads(daemon)
    trigger.touch()
    daemon.scrape_until(lambda metrics: metrics.sum_by_label("root", "proftail_root_up") == {"0": 1, "1": 0})
    daemon_harness.wait_for_final_totals()
    assert count_threads(daemon) <= thread_count
    assert daemon.get("/-/healthy")[0] == 200
    daemon_harness.restart_daemon()
    daemon_harness.wait_for_final_totals()
