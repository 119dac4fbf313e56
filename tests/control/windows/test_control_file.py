import json
import os
from pathlib import Path

import pytest

from proftail.control.windows.control_file import CONTROL_FILE_NAME
from proftail.daemon.window_status import WindowOutcome


def test_control_file_is_minimal_and_readable_by_all_users(sandbox):
    sandbox.start_job()
    mask = os.umask(0o077)
    try:
        sandbox.open_window(steps=3, job_output=Path("/profiles"), timeout=0.1)
    finally:
        os.umask(mask)
    assert json.loads((sandbox.control / CONTROL_FILE_NAME).read_text()) == {
        "activities": ["NPU"],
        "prof_dir": "/profiles",
        "start_step": -1,
        "warmup": 0,
        "active": 3,
        "analyse": False,
        "experimental_config": {"profiler_level": "Level1", "aic_metrics": "PipeUtilization"},
    }
    assert (sandbox.control / CONTROL_FILE_NAME).stat().st_mode & 0o777 == 0o644
    assert sorted(os.listdir(sandbox.control)) == ["log", CONTROL_FILE_NAME]


def test_request_is_delayed_past_the_jobs_first_second(sandbox):
    job = sandbox.start_job()
    (sandbox.control / CONTROL_FILE_NAME).write_text(json.dumps({"start_step": -1, "prof_dir": str(sandbox.output)}))
    os.utime(sandbox.control / CONTROL_FILE_NAME, (sandbox.now + 0.4,) * 2)
    job.advance_time(sandbox.now + 20)
    assert not job.truths
    sandbox.kill_jobs()
    sandbox.start_job()
    assert sandbox.open_window().outcome is WindowOutcome.SUCCESS


def test_a_job_that_starts_after_the_request_gets_one_window(sandbox):
    sandbox.control.mkdir()
    start = sandbox.now
    sandbox.call_when(lambda: sandbox.now > start + 5, sandbox.start_job)
    assert sandbox.open_window().outcome is WindowOutcome.SUCCESS
    sandbox.sleep_for(60)
    assert len(sandbox.jobs[0].truths) == 1


def test_a_job_with_slow_steps_polls_slowly_and_still_answers(sandbox):
    sandbox.start_job(step_seconds=60)
    sandbox.sleep_for(1000)
    assert sandbox.open_window(steps=1, timeout=300).outcome is WindowOutcome.SUCCESS


@pytest.mark.parametrize("has_directory", [False, True])
def test_no_job(sandbox, has_directory):
    if has_directory:
        sandbox.control.mkdir()
    window = sandbox.open_window()
    assert window.outcome is WindowOutcome.NO_JOB
    assert f"PROF_CONFIG_PATH={sandbox.control}" in window.cause


def test_an_exited_job_gives_a_timeout(sandbox):
    sandbox.start_job()
    sandbox.kill_jobs()
    assert sandbox.open_window().outcome is WindowOutcome.TIMEOUT


def test_a_future_mtime_is_named_as_the_cause(sandbox):
    sandbox.start_job()
    os.utime(sandbox.control / CONTROL_FILE_NAME, (sandbox.now + 3600,) * 2)
    sandbox.sleep_for(5)
    window = sandbox.open_window()
    assert window.outcome is WindowOutcome.TIMEOUT
    assert "dated ahead" in window.cause


@pytest.mark.parametrize("name", [CONTROL_FILE_NAME, f".{CONTROL_FILE_NAME}.new"])
def test_a_link_is_never_written_through(sandbox, name):
    sandbox.start_job()
    (other := sandbox.directory / "other").write_text("{}")
    (sandbox.control / name).unlink(missing_ok=True)
    (sandbox.control / name).symlink_to(other)
    assert sandbox.open_window().outcome is (
        WindowOutcome.REFUSED if name == CONTROL_FILE_NAME else WindowOutcome.SUCCESS
    )
    assert other.read_text() == "{}"


def test_a_control_directory_that_becomes_a_link_is_refused(sandbox):
    controller = sandbox.create_controller()
    (other := sandbox.directory / "other").mkdir()
    sandbox.control.symlink_to(other)
    window = controller.open_window()
    assert (window.outcome, os.listdir(other)) == (WindowOutcome.REFUSED, [])
    assert "link" in window.cause


def test_one_job_with_two_outputs_has_one_window(sandbox):
    sandbox.start_job()
    second = []
    sandbox.call_when(lambda: True, lambda: second.append(sandbox.open_window(output=sandbox.directory / "two")))
    assert (sandbox.open_window().outcome, second[0].outcome) == (WindowOutcome.SUCCESS, WindowOutcome.BUSY)
