"""Behaviour that is common to all triggers."""

import errno
import json
import os
import shutil
import socket
from types import SimpleNamespace

import pytest

from proftail.control.windows import runs, status_store
from proftail.control.windows.target import TARGET_DECLARATIONS
from proftail.daemon.window_status import WindowOutcome
from proftail.simulator import dynamic_profile
from proftail.simulator.capture import write_capture
from tests.control.windows.fakes import SMALL_JOB, FakeDynolog, FakeVllm, run_server
from tests.support.requirements import require_shared_path


@pytest.fixture(params=["control_dir", "dynolog", "vllm"])
def trigger_fields(request, sandbox):
    """Start a job, and yield the `Target` fields of its trigger."""
    if request.param == "control_dir":
        sandbox.start_job()
        yield {}
    elif request.param == "dynolog":
        with run_server(FakeDynolog(sandbox)) as dynolog:
            dynolog.job = sandbox.start_job(polls=False)
            yield {"dynolog": dynolog.address}
    else:
        with run_server(FakeVllm(sandbox)) as server:
            yield {"vllm": server.url}


def test_a_window_gives_one_run_per_rank_and_records_overhead(sandbox, trigger_fields):
    (job,) = sandbox.jobs
    for _ in range(2):
        window = sandbox.open_window(**trigger_fields)
        assert (window.outcome, window.cause) == (WindowOutcome.SUCCESS, "")
        assert window.runs == sorted(path.parent for path in job.truths[-1].paths)
        assert (job.truths[-1].job.level, job.truths[-1].job.counters) == (1, True)
    status = status_store.read_status(sandbox.output)
    assert (status.outcomes, status.succeeded_at) == ({WindowOutcome.SUCCESS: 2}, sandbox.now)
    files = (path for path in sandbox.output.glob("*_ascend_pt/**/*") if path.is_file())
    assert status.written_bytes == sum(path.stat().st_size for path in files)
    stall = (dynamic_profile.START_STALL_NS + dynamic_profile.STOP_STALL_NS) / 1e9
    expected_per_window = (4, 3) if "vllm" in trigger_fields else (10, stall)
    assert (status.open_seconds / 2, status.stall_seconds / 2) == pytest.approx(expected_per_window, abs=1e-3)


def test_a_job_killed_during_the_window_gives_unfinished(sandbox, trigger_fields):
    sandbox.kill_during_window()
    assert sandbox.open_window(**trigger_fields).outcome is WindowOutcome.UNFINISHED
    status = status_store.read_status(sandbox.output)
    assert (status.outcomes, status.succeeded_at, status.consecutive_failures) == ({WindowOutcome.UNFINISHED: 1}, 0, 1)


def test_a_full_disk_is_detected_before_the_request(sandbox, trigger_fields, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_500_000_000, total=10**12))
    window = sandbox.open_window(**trigger_fields, min_free=10**9)
    sandbox.sleep_for(60)
    assert (window.outcome, runs.list_runs(sandbox.output)) == (WindowOutcome.NO_SPACE, set())
    assert "1.5 GB free" in window.cause
    assert status_store.read_status(sandbox.output).outcomes == {WindowOutcome.NO_SPACE: 1}


@pytest.mark.parametrize(
    ("min_free", "is_in_pod", "expected_outcome"),
    [
        (None, True, WindowOutcome.NO_SPACE),
        ("20%", False, WindowOutcome.NO_SPACE),
        ("12.5%", True, WindowOutcome.SUCCESS),
    ],
)
def test_windows_stop_before_the_kubelet_would_evict_pods(sandbox, monkeypatch, min_free, is_in_pod, expected_outcome):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=16 * 10**10, total=10**12))
    if is_in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused.invalid")
    sandbox.start_job()
    assert (
        sandbox.open_window(min_free=min_free and TARGET_DECLARATIONS["min_free"].parse(min_free)).outcome
        is expected_outcome
    )


def test_another_clients_open_window_gives_busy(sandbox, trigger_fields):
    (job,) = sandbox.jobs
    job.submit_request({"start_step": -1, "active": 20, "prof_dir": sandbox.output}, sandbox.now + 1)
    sandbox.sleep_for(5)
    assert sandbox.open_window(**trigger_fields).outcome is WindowOutcome.BUSY
    sandbox.sleep_for(60)
    assert len(job.truths) == 1


def test_concurrent_controllers_send_one_request(sandbox, trigger_fields):
    second = []
    sandbox.call_when(lambda: True, lambda: second.append(sandbox.open_window(**trigger_fields)))
    assert sandbox.open_window(**trigger_fields).outcome is WindowOutcome.SUCCESS
    sandbox.sleep_for(60)
    assert (second[0].outcome, len(sandbox.jobs[0].truths)) == (WindowOutcome.BUSY, 1)


def test_a_rank_that_begins_a_step_late_is_waited_for(sandbox):
    first, late = sandbox.start_job(devices=1), sandbox.start_job(polls=False, devices=1, seed=50)
    request = {"start_step": -1, "active": 9, "prof_dir": sandbox.output}
    sandbox.call_when(lambda: first.truths, lambda: late.submit_request(request, sandbox.now))
    assert len(sandbox.open_window(steps=1).runs) == 2
    assert late.truths


def test_one_rank_that_never_ends_gives_unfinished(sandbox):
    sandbox.start_job()
    stuck = sandbox.output / "host_1_2_ascend_pt"
    sandbox.call_when(lambda: runs.list_runs(sandbox.output), stuck.mkdir)
    window = sandbox.open_window()
    assert window.outcome is WindowOutcome.UNFINISHED
    assert "1 of 3 runs" in window.cause


def test_a_run_without_the_frameworks_directory_counts(sandbox):
    sandbox.control.mkdir()
    sandbox.call_when(lambda: True, lambda: write_capture(sandbox.output, SMALL_JOB, kernels=50))
    window = sandbox.open_window()
    assert (window.outcome, window.runs) == (WindowOutcome.SUCCESS, list(sandbox.output.glob("PROF_*")))


def test_a_run_without_kernels_is_no_success(sandbox):
    job = sandbox.start_job()
    logs = "*/PROF_*/device_*/data/*"
    sandbox.call_when(lambda: job.truths, lambda: [path.unlink() for path in sandbox.output.glob(logs)])
    assert sandbox.open_window().outcome is WindowOutcome.EMPTY


def test_a_killed_jobs_run_does_not_block_its_successor(sandbox):
    sandbox.start_job()
    sandbox.kill_during_window()
    sandbox.open_window()
    sandbox.start_job()
    assert sandbox.open_window().outcome is WindowOutcome.SUCCESS


def test_another_hosts_runs_on_shared_storage_are_ignored(sandbox):
    sandbox.start_job()
    (sandbox.output / ".proftail").mkdir(parents=True)
    for host in ("rank0", "rank1"):  # The prefixes of the simulator's run names.
        (sandbox.output / f".proftail/{host}.json").write_text("{}")
    assert sandbox.open_window().outcome is WindowOutcome.TIMEOUT


def test_steps_are_cut_to_fit_the_size(sandbox):
    sandbox.start_job()
    first = sandbox.open_window(steps=20, timeout=60)
    size = sum(runs.measure_run(run)[0] for run in first.runs)
    assert sandbox.open_window(steps=20, max_size=size // 4 + 9).steps == 5
    window = sandbox.open_window(steps=20, max_size=100)
    assert (window.outcome, window.steps) == (WindowOutcome.SUCCESS, 1)
    assert "above --max-size" in window.cause


def test_a_full_disk_before_the_status_file_exists_gives_no_space(sandbox, monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = sandbox.start_job()
    monkeypatch.setattr(os, "pwrite", raise_no_space)
    assert sandbox.open_window().outcome is WindowOutcome.NO_SPACE
    sandbox.sleep_for(60)
    assert not job.truths


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_linked_status_file_is_not_written(sandbox, link):
    sandbox.start_job()
    (other := sandbox.directory / "other").write_text("precious")
    (sandbox.output / ".proftail").mkdir(parents=True)
    link(other, sandbox.output / f".proftail/{socket.gethostname()}.json")
    assert (sandbox.open_window().outcome, other.read_text()) == (WindowOutcome.REFUSED, "precious")


@pytest.mark.parametrize("text", ["", "[" * 4000, '{"step_bytes": -1}', '{"step_bytes": 1e-320}'])
def test_a_corrupt_status_file_cannot_lengthen_a_window(sandbox, text):
    sandbox.start_job()
    (sandbox.output / ".proftail").mkdir(parents=True)
    (sandbox.output / f".proftail/{socket.gethostname()}.json").write_text(text)
    window = sandbox.open_window(steps=3)
    assert (window.outcome, window.steps) == (WindowOutcome.SUCCESS, 3)


def test_overhead_of_a_real_window():
    (run,) = require_shared_path("captures/910b-torch-qwen/raw").iterdir()
    assert runs.has_ended(run)
    # The directory name dates the start to 12.661 s, and the profiler's timestamps are 12.764 s and 12.885 s.
    stopped = json.loads((run / "profiler_info.json").read_text())["end_info"]["collectionTimeEnd"]
    stall = (12.764 - 12.661) + (stopped / 1e9 % 60 - 12.885)
    assert runs.read_overhead(run) == pytest.approx((12.885 - 12.764, stall), abs=0.005)
