"""The daemon finds and reads window status files, and never writes them."""

import re

from proftail.control.windows import status_store
from proftail.daemon import window_status
from proftail.daemon.window_status import WindowOutcome, WindowStatusRecord
from tests.control.windows.fakes import JobSandbox
from tests.support.requirements import REPOSITORY

WORKLOAD_PATTERN_FLAGS = "--path-pattern", "/root/(?P<workload>[^/]+)/"


def test_outcomes_and_cost_are_served_by_workload_and_outlast_a_restart(daemon_harness):
    sandbox = JobSandbox(daemon_harness.directory)
    daemon = daemon_harness.start_daemon(*WORKLOAD_PATTERN_FLAGS, "--exclude", "*/skipped")
    job = sandbox.start_job()
    for name in ("llama/a", "llama/b", "skipped"):
        with daemon_harness.suspend_daemon():
            sandbox.open_window(output=daemon_harness.root / name, steps=3)
    succeeded_at = status_store.read_status(daemon_harness.root / "llama/b").succeeded_at
    sandbox.kill_jobs()
    sandbox.open_window(output=daemon_harness.root / "qwen")
    daemon_harness.expected_results += job.truths[:2]
    for _ in range(2):
        daemon_harness.wait_for_totals()
        metrics = daemon.wait_for_total("npu_windows_total", 3)
        assert metrics.sum_by_label("workload", "npu_windows_total", outcome="success") == {"llama": 2, "qwen": 0}
        assert metrics.sum_by_label("workload", "npu_windows_total", outcome="timeout") == {"qwen": 1}
        last = metrics.sum_by_label("workload", "npu_window_last_success_timestamp_seconds")
        assert last == {"llama": succeeded_at}
        assert metrics.sum_samples("npu_window_stall_seconds_total") == 0.5
        assert not metrics.get_samples("npu_window_interval_seconds")
        daemon_harness.restart_daemon()
    llama, qwen = daemon.wait_until(lambda: daemon.get_json("/api/v1/status")["windows"])
    assert (llama["outcomes"], qwen["last_outcome"]) == ({"success": 2}, "timeout")
    assert "no run began" in qwen["last_cause"]
    assert llama.keys() <= set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/web.md").read_text()))


def test_invalid_and_foreign_status_files_are_ignored(daemon_harness):
    (directory := daemon_harness.root / window_status.STATUS_DIRECTORY_NAME).mkdir()
    good = '{"outcomes": {"busy": 1}, "ended_at": 1e12}'
    texts = {"own": good, "other": good, "own-2": good.replace("busy", 'x\\"}'), "own-3": "[" * 9999}
    for host, text in texts.items():
        (directory / f"{host}.json").write_text(text)
    (directory / "own-4.json").symlink_to(directory / "own.json")
    metrics = daemon_harness.start_daemon("--include-host", "own*").scrape_until(
        lambda m: m.sum_samples("npu_windows_total")
    )
    assert metrics.sum_by_label("outcome", "npu_windows_total") == {"busy": 1, "success": 0}


def test_a_schedule_shows_until_its_lease_ends_and_a_workload_until_it_expires():
    record = WindowStatusRecord(
        {WindowOutcome.BUSY: 1}, ended_at=1000, every=60, scheduled_at=900, scheduled_until=5000
    )

    def get_intervals(now, expiry):
        return [s.interval_seconds for s in window_status.build_statuses([("job", record)], now, expiry)]

    assert (get_intervals(4999, 10), get_intervals(5000, 9000), get_intervals(5000, 10)) == ([60], [None], [])


def test_past_the_limit_scheduled_workloads_come_first():
    records = [(f"once-{n}", WindowStatusRecord(ended_at=100)) for n in range(100)]
    records.append(("silent", WindowStatusRecord(ended_at=1, every=60, scheduled_until=999)))
    workloads = [status.workload for status in window_status.build_statuses(records, 101, 1000)]
    assert (len(workloads), "silent" in workloads) == (window_status.MAX_WORKLOADS, True)
