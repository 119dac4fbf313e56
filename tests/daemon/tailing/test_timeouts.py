"""Timeouts depend on the evidence of missing files, and are measured by a monotonic clock."""

import inspect
import shutil
import subprocess
import time

import pytest

from proftail.daemon.tailing.timeouts import MonotonicClock
from tests.daemon.daemon_harness import CALLS, assert_totals, copy_file, list_files, list_task_log_slices
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.one_shot import run_command
from tests.support.requirements import require_program


def inject_clock_step():
    """Step the system clock back one day when the daemon first discovers a file. It runs in the daemon's process."""
    import time

    from proftail.daemon.tailing.discovery.scanner import ScanResult
    from proftail.daemon.tailing.run_index import RunIndex

    apply_scan, get_system_time = RunIndex.apply_scan, time.time

    def apply_scan_and_step_clock(self, root, scan_result: ScanResult):
        if scan_result.changed_files:
            time.time = lambda: get_system_time() - 86400
        apply_scan(self, root, scan_result)

    RunIndex.apply_scan = apply_scan_and_step_clock


def test_system_clock_steps_back_while_an_export_settles(daemon_harness):
    daemon_harness.start_daemon(startup=f"{inspect.getsource(inject_clock_step)}\ninject_clock_step()")
    daemon_harness.write_export(daemon_harness.root / "op_summary.csv")
    daemon_harness.wait_for_totals()


def test_clock_is_monotonic(monkeypatch):
    ticks = iter([50.0, 53.0, 10.0, 11.0])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1000.0)
        patch.setattr(time, "monotonic", lambda: next(ticks))
        clock = MonotonicClock()
        readings = [clock.get_time() for _ in range(3)]
    assert readings == [1003, 1003, 1004]


@pytest.mark.parametrize("name", [".{}.Ab3xYz", ".~tmp~/{}", "{}.part"])
@pytest.mark.parametrize("slice_index", [0, -1])
def test_a_slice_under_a_temporary_name_is_waited_for(daemon_harness, name, slice_index):
    run = daemon_harness.write_capture(daemon_harness.unwatched_directory)
    delayed_slice = list_task_log_slices(run)[slice_index]
    for path in set(list_files(run)) - {delayed_slice}:
        copy_file(path, daemon_harness.unwatched_directory, daemon_harness.root)
    final = daemon_harness.root / delayed_slice.relative_to(daemon_harness.unwatched_directory)
    temporary = final.parent / name.format(final.name)
    temporary.parent.mkdir(exist_ok=True)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for size, pause in ((10, 8), (20, 100), (30, 40_000)):
        temporary.write_bytes(delayed_slice.read_bytes()[:size])
        harness.run_round()
        harness.run_round(pause)
        harness.restart_pipeline()
        run_command(
            "prune", daemon_harness.root, "--state-dir", daemon_harness.state, "--max-size", 0, "--include-good"
        )
        assert not harness.scrape_metrics().sum_samples("proftail_run_accounts", verdict="complete")
    shutil.copyfile(delayed_slice, temporary).rename(final)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_samples("proftail_run_accounts", verdict="complete") == 1
    assert not metrics.sum_samples("proftail_lost_slices_total")


def test_a_real_rsync_that_is_slower_than_the_settle_time(daemon_harness):
    rsync, writer = require_program("rsync"), daemon_harness.create_writer(daemon_harness.unwatched_directory)
    writer.advance_time(kernels=300)
    (run,) = writer.stop().paths
    daemon = daemon_harness.start_daemon()
    subprocess.run([rsync, "-a", "--bwlimit=150", run, daemon_harness.root], check=True)
    assert daemon.wait_for_total("proftail_run_accounts", 1, verdict="complete").sum_samples(CALLS) == 300
    daemon_harness.wait_for_totals()
