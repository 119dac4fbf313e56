"""Only the directories that may still change are watched."""

from pathlib import Path

FOUR_WATCH_LIMIT = """
import ctypes, errno, itertools
from watchdog.observers import inotify_c
add, numbers = inotify_c.inotify_add_watch, itertools.count()
def limited(*arguments):
    if next(numbers) < 4:
        return add(*arguments)
    ctypes.set_errno(errno.ENOSPC)
    return -1
inotify_c.inotify_add_watch = limited
"""


def count_watches(daemon):
    count = 0
    for descriptor in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        try:
            count += (descriptor.parent.with_name("fdinfo") / descriptor.name).read_text().count("inotify wd:")
        except FileNotFoundError:
            continue
    return count


def test_finished_runs_are_not_watched(daemon_harness):
    daemon = daemon_harness.start_daemon()
    for _ in range(3):
        daemon_harness.write_capture(kernels=20)
    with daemon_harness.suspend_daemon():
        writer = daemon_harness.create_writer()
        writer.advance_time(kernels=20)
        writer.flush()
    daemon_harness.wait_for_run_count("finished", 3)
    # The root, and the live run with its two directories and their data.
    daemon.wait_until(lambda: count_watches(daemon) == 1 + 5, explain=lambda: count_watches(daemon))


def test_watch_limit_reached_while_running_is_logged_once(daemon_harness):
    daemon = daemon_harness.start_daemon(startup=FOUR_WATCH_LIMIT)
    for _ in range(3):
        daemon_harness.write_capture(kernels=20)
    daemon_harness.wait_for_final_totals()
    assert len(daemon_harness.get_diagnostics("watch_failed")) == daemon.read_stderr().count("watch limit") == 1
