"""Tests a real daemon process with its state directory."""

import random
import resource
import shutil
import struct
import zlib
from collections import Counter

import pytest

from proftail.daemon.state.schema import VERSION
from tests.daemon.daemon_harness import CALLS, parse_counters, set_unknown_chip
from tests.daemon.state.test_faults import read_directory_contents
from tests.support.daemon import get_unprivileged_prefix, run_proftail

CANNOT_SAVE = "cannot save state; counting goes on, but a restart will read again"
FAILURES = "proftail_checkpoint_failures_total"


def wait_until_saved(daemon_harness):
    daemon_harness.wait_for_totals()
    daemon_harness.daemon.wait_for_total("proftail_checkpoint_age_seconds", 0)


@pytest.mark.parametrize("interval", ["100ms", "1h"])
def test_sigkill_loses_and_duplicates_nothing_and_no_counter_decreases(daemon_harness, interval):
    writer = daemon_harness.create_writer(devices=2, run_per_rank=True)
    daemon = daemon_harness.start_daemon("--checkpoint-interval", interval, "--settle-time", "5s")
    rng, published = random.Random(interval), Counter()
    for _ in range(4):
        before = daemon.scrape_metrics().sum_samples(CALLS)
        writer.advance_time(kernels=rng.randint(1000, 2000))
        writer.flush()
        published = parse_counters(daemon.scrape_until(lambda m, old=before: m.sum_samples(CALLS) > old))
        writer.advance_time(kernels=rng.randint(1, 500))
        daemon.kill_process()
        assert published <= parse_counters(daemon.start(ready=False).scrape_metrics())
    writer.stop()
    assert published <= parse_counters(daemon_harness.wait_for_totals())


def test_counters_do_not_decrease_when_input_is_deleted_after_a_crash(daemon_harness):
    writer = daemon_harness.create_writer()
    writer.advance_time(kernels=300)
    writer.flush()
    daemon = daemon_harness.start_daemon("--checkpoint-interval", "1h", "--settle-time", "1h")
    published = parse_counters(daemon.scrape_until(lambda metrics: metrics.sum_samples(CALLS)))
    daemon.kill_process()
    shutil.rmtree(writer.truth.paths[0])
    assert published <= parse_counters(daemon.start().scrape_metrics())


def test_the_end_of_a_run_is_saved_and_totals_outlive_it(daemon_harness):
    run = daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon("--checkpoint-interval", "1h")
    wait_until_saved(daemon_harness)
    daemon.kill_process()
    shutil.rmtree(run)
    (daemon_harness.state / "published").unlink()
    daemon.start()
    daemon_harness.wait_for_final_totals()


def test_sigterm_saves_partially_read_runs(daemon_harness):
    writer = daemon_harness.create_writer()
    writer.advance_time(kernels=500)
    writer.flush()
    writer.advance_time(kernels=50)
    daemon = daemon_harness.start_daemon("--checkpoint-interval", "1h", "--settle-time", "1h")
    daemon.scrape_until(lambda m: m.sum_samples(CALLS) and m.sum_samples("proftail_pending_joins"))
    assert daemon.stop() == 0
    for first in writer.truth.paths[0].glob("*/data/*.slice_0"):
        if first.with_suffix(".slice_1").exists():
            first.unlink()
    writer.advance_time(kernels=500)
    writer.stop()
    daemon_harness.start_daemon()
    assert not daemon_harness.wait_for_totals().sum_samples("proftail_lost_slices_total")


@pytest.mark.parametrize("corrupt", [lambda old: old[:-9], lambda old: old.replace(b"runs", b"ruin")])
def test_damaged_checkpoint_is_quarantined_and_the_previous_one_loaded(daemon_harness, corrupt):
    first = daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon()
    daemon_harness.wait_for_run_count("finished", 1)
    daemon_harness.restart_daemon()
    shutil.rmtree(first)
    daemon_harness.wait_for_final_totals()
    daemon.stop()
    (daemon_harness.state / "published").unlink()
    damaged = corrupt((daemon_harness.state / "checkpoint").read_bytes())
    (daemon_harness.state / "checkpoint").write_bytes(damaged)

    daemon.start()
    assert daemon_harness.wait_for_totals().sum_samples("proftail_errors_total", reason="checkpoint_damaged") == 1
    assert (daemon_harness.state / "checkpoint.damaged").read_bytes() == damaged
    assert len(daemon_harness.get_diagnostics("checkpoint_damaged")) == 1


def test_a_checkpoint_from_a_newer_version_is_refused_untouched(daemon_harness):
    daemon_harness.state.mkdir()
    body = b"proftail" + struct.pack("<I", VERSION + 1) + b"who knows"
    (daemon_harness.state / "checkpoint").write_bytes(body + struct.pack("<I", zlib.crc32(body)))
    before = read_directory_contents(daemon_harness.state)
    refused = run_proftail("serve", daemon_harness.root, "--state-dir", daemon_harness.state, "--listen", "127.0.0.1:0")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "newer proftail" in refused.stderr
    assert read_directory_contents(daemon_harness.state) == before


def test_two_daemons_cannot_share_a_state_directory(daemon_harness):
    daemon_harness.start_daemon()
    second = run_proftail("serve", daemon_harness.root, "--state-dir", daemon_harness.state, "--listen", "127.0.0.1:0")
    assert second.returncode == 2
    assert second.stderr == f"proftail: {daemon_harness.state}: another proftail uses this state directory\n"


def test_a_read_only_state_directory(daemon_harness):
    daemon_harness.state.mkdir(0o555)
    daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon("--checkpoint-interval", "200ms", prefix=get_unprivileged_prefix())
    daemon.scrape_until(lambda metrics: metrics.sum_samples(FAILURES) > 2)
    assert daemon_harness.wait_for_totals().sum_samples("proftail_checkpoint_age_seconds") > 0
    daemon_harness.state.chmod(0o755)
    daemon.wait_until(lambda: daemon.read_logs("state is being saved again"))
    assert len(daemon.read_logs(CANNOT_SAVE)) == 1


def test_full_disk_leaves_the_last_checkpoint_intact(daemon_harness):
    daemon_harness.write_capture()
    daemon = daemon_harness.start_daemon("--checkpoint-interval", "200ms")
    daemon_harness.wait_for_run_count("finished", 1)
    daemon_harness.restart_daemon()
    size = (daemon_harness.state / "checkpoint").stat().st_size
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size // 2, size // 2))
    daemon_harness.write_capture()
    daemon_harness.wait_for_totals()
    daemon.scrape_until(lambda metrics: metrics.sum_samples(FAILURES))
    assert daemon.stop() == 0
    assert not list(daemon_harness.state.glob("*.new"))
    daemon.start()
    assert daemon.read_logs("checkpoint loaded")
    assert not daemon_harness.wait_for_final_totals().sum_samples("proftail_errors_total")


# Logs each file operation and write by the thread that holds the pipeline lock.
AUDIT = """
import os, sys, threading
from proftail.daemon import service
class Lock:
    def __init__(self):
        self._lock = threading.Lock()
    def __enter__(self):
        self._lock.acquire()
        Lock.holder = threading.get_ident()
    def __exit__(self, *_):
        Lock.holder = None
        self._lock.release()
Lock.holder, service.Lock, write = None, Lock, os.write
notes = os.open({notes!r}, os.O_WRONLY | os.O_CREAT)
def note(event, arguments):
    if event.startswith(("open", "os.")) and Lock.holder == threading.get_ident():
        write(notes, f"{{event}} {{arguments[0]}}\\n".encode())
os.write = lambda *arguments: note("os.write", arguments) or write(*arguments)
sys.addaudithook(note)
"""


def test_no_thread_does_io_while_it_holds_the_lock(daemon_harness):
    notes = daemon_harness.directory / "notes"
    daemon_harness.start_daemon("--checkpoint-interval", "200ms", startup=AUDIT.format(notes=str(notes)))
    set_unknown_chip(daemon_harness.write_capture(daemon_harness.unwatched_directory, counts=False)).rename(
        daemon_harness.root / "refused"
    )
    daemon_harness.wait_for_final_totals()
    wait_until_saved(daemon_harness)
    assert daemon_harness.daemon.stop() == 0
    assert daemon_harness.daemon.read_logs("trouble")
    imports = (".py", ".pyc", "__pycache__")  # Python loads a few modules only when they are used.
    lines = notes.read_text().splitlines()
    assert [line for line in lines if not any(word in line for word in imports)] == []
