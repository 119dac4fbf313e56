"""The daemon's lifecycle: startup errors, systemd notifications and resource bounds."""

import shutil
import socket
import weakref
from collections import Counter

import pytest

from proftail.parsers.msprof.host.reader import HostReader
from tests.daemon.daemon_harness import CALLS, create_small_job, list_files, run_proftail_unprivileged, set_unknown_chip
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.daemon import TIMEOUT_SECONDS, run_proftail
from tests.support.msmonitor_writer import MonitorWriter

STUCK_DECODER = """
import os, threading
from proftail.daemon import pipeline, service
service.STALLED_SECONDS = 1
apply_scan = pipeline.Pipeline.apply_scan
def block_on_trigger(*arguments):
    if os.path.exists({trigger!r}):
        threading.Event().wait()
    return apply_scan(*arguments)
pipeline.Pipeline.apply_scan = block_on_trigger
"""


def assert_one_line(result, *words):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert all(str(word) in result.stderr for word in words), result.stderr


@pytest.mark.parametrize("command", ["report", "dump"])
def test_input_with_nothing_readable_is_one_line(daemon_harness, command):
    missing = daemon_harness.root / "missing"
    assert_one_line(run_proftail(command, missing), missing, "no such file")
    assert_one_line(run_proftail(command, daemon_harness.root), daemon_harness.root, "no profiler output")
    run = set_unknown_chip(daemon_harness.write_capture())
    assert_one_line(run_proftail(command, daemon_harness.root), run, "unsupported", "99")
    for path in list_files(daemon_harness.write_capture(daemon_harness.unwatched_directory)):
        path.chmod(0)
    result = run_proftail_unprivileged(command, daemon_harness.unwatched_directory)
    assert_one_line(result, daemon_harness.unwatched_directory, "permission denied")


def test_a_busy_port_is_one_line(daemon_harness):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        address = f"127.0.0.1:{occupied_socket.getsockname()[1]}"
        assert_one_line(run_proftail("serve", daemon_harness.root, "--listen", address), address, "in use")


def test_serve_names_an_empty_directory_and_an_unsupported_chip_once(daemon_harness):
    daemon = daemon_harness.start_daemon()
    (line,) = daemon.wait_until(lambda: daemon.read_logs("no profiler output here yet"))
    assert line["path"] == str(daemon_harness.root)
    run = set_unknown_chip(daemon_harness.write_capture(daemon_harness.unwatched_directory, counts=False))
    run.rename(daemon_harness.root / run.name)
    assert daemon_harness.wait_for_final_totals().sum_samples("proftail_runs", state="refused") == 1
    assert len(daemon_harness.get_diagnostics("unsupported_chip")) == len(daemon.read_logs("trouble")) == 1


@pytest.fixture
def systemd(daemon_harness, monkeypatch):
    """The socket on which systemd would listen."""
    name = f"proftail-test{daemon_harness.directory}"[-100:]
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    monkeypatch.setenv("WATCHDOG_USEC", "1000000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(f"\0{name}")
        channel.settimeout(TIMEOUT_SECONDS)
        yield channel


def wait_for_message(systemd, message):
    while systemd.recv(100) != message:
        pass


def test_systemd_receives_ready_watchdog_and_stopping(daemon_harness, systemd):
    daemon_harness.start_daemon()
    wait_for_message(systemd, b"READY=1")
    wait_for_message(systemd, b"WATCHDOG=1")
    daemon_harness.daemon.process.terminate()
    wait_for_message(systemd, b"STOPPING=1")
    assert daemon_harness.daemon.process.wait(TIMEOUT_SECONDS) == 0


def test_a_stuck_pipeline_starves_the_watchdog_and_fails_the_health_check(daemon_harness, systemd):
    trigger = daemon_harness.directory / "block_on_trigger"
    daemon = daemon_harness.start_daemon(startup=STUCK_DECODER.format(trigger=str(trigger)))
    wait_for_message(systemd, b"WATCHDOG=1")
    trigger.touch()
    systemd.settimeout(2)
    with pytest.raises(TimeoutError):
        for _ in range(50):
            systemd.recv(100)
    daemon.wait_until(lambda: daemon.get("/-/healthy")[0] == 503)


def test_a_bug_in_a_parser_stops_only_its_run(daemon_harness, monkeypatch):
    daemon_harness.write_export(daemon_harness.root / "op_summary.csv")
    daemon_harness.write_capture(kernels=300)
    monkeypatch.setattr("proftail.parsers.exports.parser.ExportRows", lambda table: 1 / 0)
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples(CALLS) == 300
    assert metrics.sum_by_label("reason", "proftail_errors_total") == {"parser_bug": 1}


def test_a_live_run_is_read_before_a_backlog(daemon_harness):
    backlog, live = daemon_harness.write_capture(kernels=5000), daemon_harness.write_capture(kernels=100)
    harness = PipelineHarness(daemon_harness.root, limits={"max_live_backlog_bytes": 1 << 20})
    assert [run.path for run in harness.scan_root()] == [str(live), str(backlog)]


def test_finished_runs_free_their_memory_and_deleted_ones_their_state(daemon_harness, monkeypatch):
    def create_tracked_reader(*arguments):
        record_references.append(weakref.ref((host := HostReader(*arguments)).records))
        return host

    record_references = []
    monkeypatch.setattr("proftail.parsers.msprof.parser.HostReader", create_tracked_reader)
    harness, sizes = PipelineHarness(daemon_harness.root, daemon_harness.state), Counter()
    for iteration in range(3):
        runs = [daemon_harness.write_capture(kernels=50) for _ in range(5)]
        harness.run_until_settled()
        index = harness.pipeline.tailer.index
        assert not index.active_runs
        assert all(reference() is None for reference in record_references) and len(record_references) == 5 * (
            iteration + 1
        )
        for run in runs:
            shutil.rmtree(run)
        harness.run_until_settled()
        harness.run_round(after_seconds=harness.settings.forget_after)
        sizes[iteration] = len(str(index.save_state() | {"serial": 0}))
    assert len(set(sizes.values())) == 1
    assert harness.scrape_metrics().sum_samples(CALLS) == 3 * 5 * 50


def test_an_idle_daemon_writes_nothing(daemon_harness):
    daemon_harness.write_capture()
    daemon_harness.create_writer().advance_time(kernels=300)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    harness.run_until_settled()
    harness.run_round(after_seconds=700)
    for _ in range(2):
        harness.run_until_settled()
        harness.scrape_metrics()
        harness.write_checkpoint()
        written = {path: path.stat().st_ino for path in list_files(daemon_harness.state)}
        harness.run_round(after_seconds=60)
    harness.scrape_metrics()
    assert harness.checkpointer.prepare_checkpoint(harness.now, force=True) == []
    assert written == {path: path.stat().st_ino for path in list_files(daemon_harness.state)}


def test_a_scrape_triggers_an_early_poll_of_a_live_run(daemon_harness):
    writer = MonitorWriter(daemon_harness.root, create_small_job())
    writer.advance_time(kernels=200)
    writer.flush()
    startup_code = "from proftail.daemon import root_watcher; root_watcher.MAX_SCANS_PER_POLL = 100_000"
    daemon = daemon_harness.start_daemon("--poll-interval", "1h", "--settle-time", "1h", startup=startup_code)
    daemon.scrape_until(lambda metrics: metrics.sum_samples(CALLS))
    writer.advance_time(kernels=300)
    writer.flush()
    daemon.scrape_until(lambda metrics: metrics.sum_samples(CALLS) > 200)
