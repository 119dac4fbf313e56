import json
import logging
import os
import resource

import pytest
import structlog

from proftail.daemon import logs

UNPRINTABLE_TEXT = "a\nb\x1b[2J\udcff"


@pytest.fixture(autouse=True)
def restore_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    structlog.reset_defaults()


def read_log_entries(capfd):
    logs.flush_logs()
    return [json.loads(line) for line in capfd.readouterr().err.splitlines()]


def test_our_logs_and_our_libraries_are_json_off_a_terminal(capfd):
    logs.configure_logging()
    logs.log.debug("hidden")
    logs.log.info("found", runs=2)
    logging.getLogger("asyncio").error("lost %s", "task")
    proftail_entry, library_entry = read_log_entries(capfd)
    assert (proftail_entry["event"], proftail_entry["level"], proftail_entry["runs"]) == ("found", "info", 2)
    assert (library_entry["event"], library_entry["level"]) == ("lost task", "error")


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_unprintable_characters_are_escaped(capfd, log_format):
    logs.configure_logging(log_format=log_format)
    logs.log.warning(UNPRINTABLE_TEXT, path=UNPRINTABLE_TEXT, names=[UNPRINTABLE_TEXT])
    logs.flush_logs()
    written = capfd.readouterr().err
    assert "[2J" in written
    assert written.removesuffix("\n").isprintable()


def test_a_repeated_diagnostic_is_logged_once_until_it_is_resolved(capfd):
    logs.configure_logging()
    logger = logs.DeduplicatingLogger()
    assert [logger.log_warning("a", "denied", path="a") for _ in range(3)] == [1, 2, 3]
    logger.log_warning("b", "denied", path="b")
    assert logger.clear_key("a") == 3
    logger.log_warning("a", "denied", path="a")
    assert [entry["path"] for entry in read_log_entries(capfd)] == ["a", "b", "a"]


def test_only_recent_diagnostics_are_remembered():
    logger = logs.DeduplicatingLogger(limit=2)
    assert [logger.log_warning(key, "denied") for key in "abacab"] == [1, 1, 2, 1, 3, 1]


def test_a_full_pipe_blocks_no_caller_and_dropped_lines_are_counted():
    logs.configure_logging()
    logs.take_dropped_lines()
    lines, (read_end, write_end), saved_stderr = 2 * logs.MAX_QUEUED_LINES, os.pipe(), os.dup(2)
    os.dup2(write_end, 2)
    try:
        for _ in range(lines):
            logs.log.info("found")
        dropped, written = logs.take_dropped_lines(), 0
        assert dropped
        while written + dropped < lines:
            written += os.read(read_end, 1 << 16).count(b"\n")
        assert written + dropped == lines
    finally:
        os.dup2(saved_stderr, 2)
        for descriptor in (read_end, write_end, saved_stderr):
            os.close(descriptor)


def test_counting_goes_on_while_the_log_is_on_a_full_disk(daemon_harness):
    daemon = daemon_harness.start_daemon()
    daemon.wait_until(lambda: daemon.read_logs("ready"))
    unlimited = resource.RLIM_INFINITY
    size_limit = len(daemon.read_stderr()) + 20
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size_limit, unlimited))
    daemon_harness.write_capture()
    daemon_harness.wait_for_totals()
    daemon.scrape_until(lambda metrics: metrics.sum_samples("proftail_dropped_log_lines_total"))
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert daemon.stop() == 0
    *lines, last = daemon.read_stderr().splitlines()
    assert json.loads(last)["event"] == "stopped"
    assert sum(not line.endswith("}") for line in lines) == 1
    daemon.log_text = ""  # The truncated line is not valid JSON.
