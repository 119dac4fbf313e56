"""`proftail window` as a subprocess, with the real clock."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from proftail.control.windows import status_store
from proftail.simulator.dynamic_profile import DynamicProfileJob
from tests.control.windows.fakes import SMALL_JOB, FakeDynolog, FakeVllm, JobSandbox, run_server
from tests.support.daemon import PROFTAIL, TIMEOUT_SECONDS, build_environment, run_proftail, wait_until

JOB_SCRIPT = """
import os, sys, time
from pathlib import Path
from proftail.simulator.dynamic_profile import DynamicProfileJob
from proftail.simulator.job import Job
small = Job(devices=2, kernels=20, kernel_rate=400, start=time.time())
job = DynamicProfileJob(small, Path(os.environ["PROF_CONFIG_PATH"]), 0.1)
while len(job.truths) < int(sys.argv[1]):
    time.sleep(0.05)
    job.advance_time(time.time())
sys.exit(7)
"""


def build_flags(directory):
    return ["--output", directory / "out", "--shm-dir", directory / "shm", "--min-free", "0"]


@contextmanager
def run_stepping_job(control_dir):
    job = DynamicProfileJob(replace(SMALL_JOB, kernel_rate=400, start=time.time()), control_dir, 0.1)
    stop = threading.Event()

    def advance_job():
        while not stop.wait(0.05):
            job.advance_time(time.time())

    (thread := threading.Thread(target=advance_job)).start()
    try:
        yield job
    finally:
        stop.set()
        thread.join()


def start_window_process(*arguments, **options):
    command = [*PROFTAIL, "window", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=build_environment(), **pipes | options)


def test_one_window_prints_its_runs(tmp_path):
    with run_stepping_job(tmp_path / "ctl") as job:
        result = run_proftail("window", "--control-dir", tmp_path / "ctl", *build_flags(tmp_path), "--steps", 3)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == sorted(str(run.parent) for run in job.truths[0].paths)


def test_no_window_is_status_1_and_one_line(tmp_path):
    result = run_proftail("window", "--control-dir", tmp_path / "ctl", *build_flags(tmp_path))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "no job has attached" in result.stderr


@pytest.mark.parametrize(("arguments", "windows"), [(["--every", "1s"], 2), ([], 1)])
def test_a_command_gets_windows_and_keeps_its_status(tmp_path, arguments, windows):
    result = run_proftail("window", *build_flags(tmp_path), *arguments, "--", sys.executable, "-c", JOB_SCRIPT, windows)
    assert (result.returncode, result.stdout) == (7, "")
    status = status_store.read_status(tmp_path / "out")
    assert (status.outcomes["success"], status.scheduled_until) == (windows, 0)


def test_the_job_inherits_the_same_process_state_as_without_the_wrapper(tmp_path):
    script = 'env | sort; grep Sig[IB] /proc/self/status; ls /proc/self/fd; cat; echo "$@"'
    job_command = ["sh", "-c", script, "sh", "--", "--every"]
    variables = {"OMP_NUM_THREADS": "12", "LANG": "C"}
    unwrapped = subprocess.run(
        job_command, env=build_environment(variables), input="in\n", capture_output=True, text=True
    )
    result = run_proftail(
        "window", *build_flags(tmp_path), "--every", "1h", "--", *job_command, env=variables, input="in\n"
    )
    added = [line for line in result.stdout.splitlines(True) if line.startswith("PROF_CONFIG_PATH=")]
    assert Path(added[0].strip().partition("=")[2]).is_dir()
    assert result.stdout.replace(added[0], "") == unwrapped.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_job(tmp_path, number):
    with start_window_process(*build_flags(tmp_path), "--every", "1h", "--", "sh", "-c", "echo; exec sleep 200") as job:
        job.stdout.readline()
        job.send_signal(number)
        job.communicate()  # Returns only if the helper has closed the pipes too.
    assert job.returncode == -number


def test_the_job_outlives_its_helper(tmp_path):
    arguments = *build_flags(tmp_path), "--every", "1h", "--", "sh", "-c", "read x; exit 5"
    with start_window_process(*arguments, stdin=subprocess.PIPE) as job:
        helper = json.loads(job.stderr.readline())["pid"]
        os.kill(helper, signal.SIGKILL)
        job.communicate("\n")
    assert job.returncode == 5


def test_the_job_runs_if_window_setup_fails(tmp_path):
    (tmp_path / "out").touch()
    result = run_proftail("window", *build_flags(tmp_path), "--", "sh", "-c", 'echo "[$PROF_CONFIG_PATH]"')
    assert (result.returncode, result.stdout) == (0, "[]\n")
    assert "the job runs without windows" in result.stderr


def test_a_job_under_dynolog_has_no_control_file(tmp_path):
    with run_server(FakeDynolog(JobSandbox(tmp_path))) as server:
        job_command = "sh", "-c", 'echo "$MSMONITOR_USE_DAEMON[$PROF_CONFIG_PATH]"'
        arguments = *build_flags(tmp_path), "--dynolog", server.address, "--", *job_command
        assert run_proftail("window", *arguments, env={"PROF_CONFIG_PATH": "x"}).stdout == "1[]\n"


def test_the_job_inherits_ignored_signals(tmp_path):
    ignoring = ["sh", "-c", 'trap "" HUP INT QUIT TERM USR1; exec "$@"', "sh"]
    job = ["grep", "SigIgn", "/proc/self/status"]
    expected = subprocess.check_output([*ignoring, *job])
    wrapper = [*PROFTAIL, "window", *build_flags(tmp_path), "--every", "1h", "--"]
    assert subprocess.check_output([*ignoring, *wrapper, *job], env=build_environment()) == expected


def test_a_script_without_an_interpreter_line_runs_in_the_shell(tmp_path):
    (script := tmp_path / "train").write_text('echo "$1"; exit 5')
    script.chmod(0o755)
    result = run_proftail("window", *build_flags(tmp_path), "--every", "1h", "--", script, "argument")
    assert (result.returncode, result.stdout) == (5, "argument\n")


def test_a_schedule_continues_when_standard_output_is_on_a_full_disk(tmp_path):
    arguments = "--control-dir", tmp_path / "ctl", *build_flags(tmp_path), "--every", "1s", "--steps", 2
    with (
        run_stepping_job(tmp_path / "ctl"),
        open("/dev/full", "w") as stdout,
        start_window_process(*arguments, stdout=stdout) as process,
    ):
        try:
            wait_until(lambda: status_store.read_status(tmp_path / "out").outcomes.get("success", 0) >= 2)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_sigterm_during_a_slow_vllm_start_stops_the_session_and_exits(tmp_path):
    may_respond = threading.Event()
    with run_server(FakeVllm(JobSandbox(tmp_path))) as server:
        server.after_start = may_respond.wait
        with start_window_process("--vllm", server.url, *build_flags(tmp_path)) as process:
            try:
                wait_until(lambda: server.is_active)
                process.terminate()
                assert process.wait(TIMEOUT_SECONDS) == 130
            finally:
                may_respond.set()
    assert (server.calls, server.is_active) == (["start_profile", "stop_profile"], False)


def test_a_killed_jobs_segment_is_removed_before_and_while_the_job_runs(tmp_path):
    (segment := tmp_path / "shm/DynamicProfileNpuShm2026010203").parent.mkdir()
    segment.touch()
    script = 'ls "$0"; touch "$1"; while [ -e "$1" ]; do sleep 0.1; done'
    result = run_proftail(
        "window", *build_flags(tmp_path), "--every", "1h", "--", "sh", "-c", script, segment.parent, segment
    )
    assert (result.returncode, result.stdout) == (0, "")


def test_a_missing_command_is_status_127(tmp_path):
    assert run_proftail("window", *build_flags(tmp_path), "--", tmp_path / "nothing").returncode == 127


def test_a_schedule_file_works_with_check_doctor_and_window(tmp_path):
    file = tmp_path / "windows.toml"
    tables = (f'[[targets]]\ncontrol_dir = "{name}"\noutput = "{name}-out"\n' for name in "ab")
    file.write_text('every = "1s"\nshm_dir = "shm"\nmin_free = 0\n' + "".join(tables))
    assert run_proftail("window", "--schedule", file, "--check").stdout == "2 targets, no error.\n"
    with run_stepping_job(tmp_path / "a"):
        doctor_result = run_proftail("doctor", "--schedule", file)
        assert doctor_result.returncode == 1
        assert doctor_result.stdout.endswith("2 targets, 1 with a problem.\n")
        assert not list(tmp_path.glob("*-out"))
        with start_window_process("--schedule", file) as process:
            try:
                wait_until(lambda: status_store.read_status(tmp_path / "a-out").succeeded_at)
            finally:
                process.terminate()
    assert process.returncode == 0
    assert status_store.read_status(tmp_path / "b-out").outcome == "no_job"


def test_a_schedule_stops_whichever_thread_takes_the_signal(tmp_path):
    """Any thread may receive a signal that arrives while the process is suspended, as after Ctrl-Z."""
    with start_window_process("--control-dir", tmp_path / "ctl", *build_flags(tmp_path), "--every", "1w") as process:
        try:
            assert "windows are scheduled" in process.stderr.readline()
            threads = set(map(int, os.listdir(f"/proc/{process.pid}/task")))
            os.kill(max(threads - {process.pid}), signal.SIGTERM)
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            process.kill()


def test_doctor_opens_no_window_in_a_server(tmp_path):
    world = JobSandbox(tmp_path)
    with run_server(FakeVllm(world)) as server, run_server(FakeDynolog(world)) as dynolog:
        dynolog.job = server.job
        for trigger_flags in (("--vllm", server.url), ("--dynolog", dynolog.address)):
            result = run_proftail("doctor", *trigger_flags, *build_flags(tmp_path))
            assert result.stdout.endswith("1 target, no problem.\n"), result.stdout + result.stderr
            assert ('"ignore_frontend":true' in result.stdout) == ("--vllm" in trigger_flags)
    assert (server.calls, dynolog.configs) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--output o", "exactly one of --control-dir, --dynolog, --vllm"),
        ("--control-dir c", "--output is required"),
        ("--schedule f --steps 3", "--steps belongs in the --schedule file"),
        ("--output o --control-dir c train.py", "unrecognized arguments"),
        ("--output o --vllm ftp://x --check", "expected a URL"),
        ("--output o --vllm http://x --job-output p --check", "cannot be sent to vLLM"),
    ],
)
def test_bad_usage(tmp_path, arguments, cause):
    result = run_proftail("window", *arguments.split(), cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr
