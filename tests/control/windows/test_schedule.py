import socket
from pathlib import Path

import pytest

from proftail.common.errors import UserError
from proftail.control.windows import schedule, status_store, target
from proftail.daemon.window_status import WindowOutcome

PERIOD_SECONDS = 600


def run_periods(world, slots, **overrides):
    """Run a schedule for `slots` periods. Return the period index and outcome of each window, and the windows."""
    start, results = world.now, []
    world.stopped.clear()
    world.call_when(lambda: world.now > start + (slots + 0.5) * PERIOD_SECONDS, world.stopped.set)
    controller = world.create_controller(every=PERIOD_SECONDS, **overrides)
    schedule.run_schedule(controller, lambda w: results.append((round((world.now - start) / PERIOD_SECONDS), w)))
    world.stopped.clear()
    return [(slot, window.outcome) for slot, window in results], [window for _, window in results]


def test_windows_open_at_multiples_of_the_period_and_begin_small(sandbox):
    job = sandbox.start_job()
    sandbox.sleep_for(77)
    outcomes, windows = run_periods(sandbox, 3)
    assert outcomes == [(slot, WindowOutcome.SUCCESS) for slot in (1, 2, 3)]
    assert [window.steps for window in windows] == [2, 10, 10]
    assert all(truth.job.start % PERIOD_SECONDS < 2 for truth in job.truths)


def test_hosts_share_an_instant_and_replicas_do_not(sandbox, monkeypatch):
    def iter_window_times(**overrides):
        for host in range(20):
            monkeypatch.setattr(socket, "gethostname", lambda host=host: f"npu-{host}")
            yield schedule.get_next_window_time(
                sandbox.create_target(every=PERIOD_SECONDS, output=Path("/profiles"), **overrides), sandbox.now + host
            )

    assert len(set(iter_window_times())) == 1
    for replicas in ({"spread": True}, {"vllm": "http://replica"}):
        assert len(set(iter_window_times(**replicas))) == 20
        assert len({instant % PERIOD_SECONDS // 60 for instant in iter_window_times(**replicas)}) > 5


def test_timeouts_back_off_and_then_stop_until_a_new_job_attaches(sandbox):
    sandbox.start_job()
    sandbox.kill_jobs()
    assert run_periods(sandbox, 60)[0] == [(slot, WindowOutcome.TIMEOUT) for slot in (1, 3, 7, 15)]
    assert run_periods(sandbox, 20)[0] == []  # A restart of the scheduler does not reset the backoff.
    sandbox.start_job()
    assert [outcome for _, outcome in run_periods(sandbox, 2)[0]][:2] == [WindowOutcome.SUCCESS] * 2


def test_repeated_job_crashes_suspend_the_schedule_until_a_manual_window_succeeds(sandbox):
    def restart_job():
        if sandbox.jobs[0].is_profiling:
            sandbox.kill_jobs()
            sandbox.start_job(step_seconds=5)

    sandbox.start_job(step_seconds=5)
    sandbox.sleep_callbacks.append(restart_job)
    assert run_periods(sandbox, 40)[0] == [(slot, WindowOutcome.UNFINISHED) for slot in (1, 3, 7, 15)]
    sandbox.sleep_callbacks.remove(restart_job)
    assert sandbox.open_window(steps=1).outcome is WindowOutcome.SUCCESS
    assert run_periods(sandbox, 1, steps=1)[0][0][1] is WindowOutcome.SUCCESS


def test_a_server_that_was_idle_all_night_gets_windows_again(sandbox):
    job = sandbox.start_job()
    sandbox.kill_jobs()
    run_periods(sandbox, 20)
    job.step = int(20.5 * PERIOD_SECONDS)  # It takes the last request when traffic returns.
    sandbox.jobs.append(job)
    assert run_periods(sandbox, 2)[0][-1][1] is WindowOutcome.SUCCESS


def test_status_file_records_whether_windows_are_scheduled(sandbox):
    statuses, start = [], sandbox.now
    sandbox.call_when(
        lambda: sandbox.now > start + 2.2 * PERIOD_SECONDS,
        lambda: statuses.append(status_store.read_status(sandbox.output)),
    )
    run_periods(sandbox, 2)
    assert (statuses[0].every, statuses[0].scheduled_at) == (PERIOD_SECONDS, start)
    assert statuses[0].scheduled_until > sandbox.now
    assert status_store.read_status(sandbox.output).scheduled_until == 0


def test_top_level_schedule_keys_are_target_defaults(tmp_path):
    (tmp_path / "w.toml").write_text(
        '\ufeffevery = "10m"\n[[targets]]\ncontrol_dir = "c"\noutput = "a"\njob_output = "p"\n'
        '[[targets]]\ndynolog = "npu:1"\nmonitor = true\noutput = "b"\nevery = 60\n'
    )
    first, second = target.load_schedule(tmp_path / "w.toml")
    assert (first.every, first.control_dir, first.destination) == (600, tmp_path / "c", "p")
    assert (second.every, second.monitor, second.output) == (60, True, tmp_path / "b")


TARGET_TABLE = '[[targets]]\nevery = "1m"\ncontrol_dir = "c"\noutput = "a"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no \[\[targets\]\]"),
        ("targets = [1]", r"no \[\[targets\]\]"),
        ("[[targets]", "not valid TOML"),
        (TARGET_TABLE + "step = 3", "target 1: unknown key step; did you mean steps"),
        (TARGET_TABLE + "steps = 0", "steps: expected a whole number"),
        (TARGET_TABLE + 'spread = "no"', "expected true or false"),
        (TARGET_TABLE + 'vllm = "http://x"', "exactly one of"),
        (TARGET_TABLE + "monitor = true", "monitor requires dynolog"),
        (TARGET_TABLE.replace('every = "1m"', ""), "every .* is required"),
        (TARGET_TABLE.replace("1m", "5ms"), "at least 1s"),
        (TARGET_TABLE.replace('output = "a"', ""), "output is required"),
        (TARGET_TABLE + TARGET_TABLE.replace('"a"', '"b"'), "target 2: an earlier target has the same control_dir"),
    ],
)
def test_a_bad_schedule_names_its_file_and_fault(tmp_path, text, cause):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(UserError, match=f"w.toml: .*{cause}"):
        target.load_schedule(tmp_path / "w.toml")
