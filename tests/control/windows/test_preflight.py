"""Preflight checks, with a temporary directory in place of /dev/shm."""

import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from proftail.api.doctor.target_diagnosis import diagnose_target
from proftail.control.windows import preflight
from proftail.daemon.window_status import WindowOutcome


@pytest.fixture
def segment(sandbox, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "2026010203")
    sandbox.shm.mkdir()
    (path := sandbox.shm / f"{preflight.SEGMENT_PREFIX}2026010203").touch()
    return path


@contextmanager
def open_in_subprocess(segment, **variables):
    """Yield a process that has `segment` open, like every process of a job."""
    with segment.open("r+") as file:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file.fileno()]}
        process = subprocess.Popen(["/bin/sh", "-c", "echo; read x"], env=variables, **options)
    with process:
        process.stdout.readline()
        yield process


def get_problem_text(world):
    return " ".join(r.text for r in diagnose_target(world.create_target(), world).messages if r.is_problem)


def test_two_jobs_on_one_segment_get_no_window(sandbox, segment):
    job = sandbox.start_job()
    with open_in_subprocess(segment, PROF_CONFIG_PATH=str(sandbox.control)):
        assert get_problem_text(sandbox) == ""
        with open_in_subprocess(segment, PROF_CONFIG_PATH="/elsewhere") as other:
            assert f"with another (process {other.pid})" in get_problem_text(sandbox)
            assert sandbox.open_window().outcome is WindowOutcome.REFUSED
        sandbox.sleep_for(60)
        assert not job.truths
        assert sandbox.open_window().outcome is WindowOutcome.SUCCESS


def test_a_segment_left_by_a_killed_job_matters_only_in_its_hour(sandbox, segment):
    sandbox.start_job()
    assert f"No process seen from here uses {segment}" in get_problem_text(sandbox)
    segment.rename(segment.with_name(f"{preflight.SEGMENT_PREFIX}2026010202"))
    assert get_problem_text(sandbox) == ""


def test_only_a_segment_that_no_process_has_open_is_removed(sandbox, segment):
    (unrelated_file := sandbox.shm / "other").touch()
    with open_in_subprocess(segment):
        assert preflight.remove_stale_segments(sandbox.shm) == []
    assert preflight.remove_stale_segments(sandbox.shm) == [segment]
    assert list(sandbox.shm.iterdir()) == [unrelated_file]


@pytest.mark.parametrize(("options", "hazard_count"), [([], 1), (preflight.VLLM_STEP_OPTION.split(), 0)])
def test_a_vllm_command_needs_the_option_that_steps_the_profiler(sandbox, options, hazard_count):
    warnings = list(preflight.check_new_job(sandbox.create_target(), ["vllm", "serve", "qwen", *options], {}))
    assert len(warnings) == hazard_count


def test_a_variable_that_switches_the_profiler_off(sandbox, segment):
    sandbox.start_job()
    with open_in_subprocess(segment, PROF_CONFIG_PATH=str(sandbox.control), PROFILING_MODE="dynamic"):
        assert "PROFILING_MODE" in get_problem_text(sandbox)


def test_another_jobs_segment_blocks_windows_for_a_new_job(sandbox, segment):
    with open_in_subprocess(segment, MSMONITOR_USE_DAEMON="1"):
        assert [warning.is_blocking for warning in preflight.check_new_job(sandbox.create_target(), ["x"], {})] == [
            True
        ]
    assert [warning.is_blocking for warning in preflight.check_new_job(sandbox.create_target(), ["x"], {})] == [False]


def test_a_restart_that_only_connected_shows_in_the_logs(sandbox):
    sandbox.start_job()
    sandbox.sleep_for(600)
    sandbox.kill_jobs()
    sandbox.start_job()
    sandbox.kill_jobs()
    assert get_problem_text(sandbox) == ""
    log = max((sandbox.control / "log").glob("dp_*_rank_0.log"))
    log.write_text(log.read_text().replace("created", "connected"))
    assert "No process of the job polls" in get_problem_text(sandbox)
    assert "its own /dev/shm" in sandbox.open_window().cause


def test_a_job_that_logs_minus_one_as_invalid_is_too_old(sandbox):
    sandbox.start_job(devices=1)
    (log,) = (sandbox.control / "log").glob("dp_*")
    log.write_text(log.read_text() + "[INFO] Start step is not valid, will be reset to 0.\n")
    assert "too old" in get_problem_text(sandbox)


# The versions of the vendor's tags on either side of v7.2.0.
@pytest.mark.parametrize(
    ("version", "is_old"),
    [
        *((old, True) for old in ("2.1.0.post16", "2.5.1.post3", "2.6.0", "2.6.0.post2")),
        *((new, False) for new in ("2.1.0.post17", "2.6.0.post3", "2.7.1", "2.10.0.post4", "x")),
    ],
)
def test_torch_npu_version_in_the_commands_environment_is_checked(sandbox, version, is_old):
    (sandbox.directory / f"lib/python3.11/site-packages/torch_npu-{version}.dist-info").mkdir(parents=True)
    (sandbox.directory / "bin").mkdir()
    os.symlink("/bin/sh", sandbox.directory / "bin/torchrun")
    warnings = preflight.check_new_job(sandbox.create_target(), ["torchrun"], {"PATH": str(sandbox.directory / "bin")})
    assert [version in warning.text for warning in warnings] == [True] * is_old
