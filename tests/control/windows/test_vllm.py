import socket
import threading

import pytest

from proftail.control.windows import schedule, status_store
from proftail.daemon.window_status import WindowOutcome
from tests.control.windows.fakes import FakeVllm, run_server

SESSION_CALLS = ["start_profile", "stop_profile"]


@pytest.fixture
def server(sandbox):
    with run_server(FakeVllm(sandbox, max_iterations=2)) as server:
        yield server


def test_every_start_gets_one_stop_even_past_max_iterations(sandbox, server):
    assert [sandbox.open_window(vllm=server.url).outcome for _ in range(2)] == [WindowOutcome.SUCCESS] * 2
    assert server.calls == SESSION_CALLS * 2


def test_no_server(sandbox, closed_port):
    assert sandbox.open_window(vllm=f"http://{closed_port}").outcome is WindowOutcome.NO_JOB


@pytest.mark.parametrize(
    ("status", "outcome", "cause"),
    [
        (404, WindowOutcome.REFUSED, '"torch_profiler_with_stack":false'),
        (500, WindowOutcome.REFUSED, "msMonitor"),
        (307, WindowOutcome.REFUSED, "HTTP 307"),
        (409, WindowOutcome.BUSY, "another client"),
    ],
)
def test_a_start_that_failed_gets_no_stop(sandbox, server, status, outcome, cause):
    server.statuses["start_profile"] = status
    window = sandbox.open_window(vllm=server.url)
    assert (window.outcome, server.calls) == (outcome, ["start_profile"])
    assert cause in window.cause


@pytest.mark.parametrize("status", [500, None])
def test_a_failed_stop_is_repeated_before_the_next_window(sandbox, server, status):
    server.statuses["stop_profile"] = status
    assert (sandbox.open_window(vllm=server.url).outcome, server.calls) == (WindowOutcome.UNFINISHED, SESSION_CALLS)
    server.statuses.clear()
    assert (sandbox.open_window(vllm=server.url).outcome, server.calls[2:]) == (
        WindowOutcome.SUCCESS,
        ["stop_profile", *SESSION_CALLS],
    )


def test_an_interrupt_still_stops_the_session(sandbox, server):
    sandbox.call_when(lambda: True, sandbox.stopped.set)
    sandbox.open_window(vllm=server.url)
    assert (server.calls, server.is_active) == (SESSION_CALLS, False)


def test_the_start_request_limits_the_steps_and_names_the_host(sandbox, server):
    sandbox.open_window(vllm=server.url, steps=3)
    assert server.start_bodies == [{"max_iterations": 3, "profile_prefix": socket.gethostname()}]


def test_another_clients_session_is_not_stopped_even_if_its_run_appears(sandbox, server, monkeypatch):
    def reject_start(_body):
        (sandbox.output / "rank0_1_2_ascend_pt").mkdir()
        return 409

    monkeypatch.setattr(server, "start_profile", reject_start)
    assert (sandbox.open_window(vllm=server.url).outcome, server.calls) == (WindowOutcome.BUSY, ["start_profile"])
    assert status_store.read_status(sandbox.output).consecutive_failures == 0


def test_a_start_that_times_out_is_stopped(sandbox, server):
    may_respond = threading.Event()
    server.after_start = may_respond.wait
    try:
        assert sandbox.open_window(vllm=server.url, timeout=1, duration=1).outcome is WindowOutcome.TIMEOUT
    finally:
        may_respond.set()
    assert (server.calls, server.is_active) == (SESSION_CALLS, False)
    assert sandbox.open_window(vllm=server.url).outcome is WindowOutcome.SUCCESS


def abandon_session(world, server):
    """Leave the server and the status file as a process that is killed in mid-window does."""
    with status_store.lock_status_file(world.output) as status_file:
        status_file.status.session_started_at = world.now
    server.start_profile({"max_iterations": 1000})
    world.sleep_for(5)


def test_a_session_is_recorded_before_it_starts_and_until_it_is_stopped(sandbox, server):
    recorded_times, started_at = [], sandbox.now
    server.after_start = lambda: recorded_times.append(status_store.read_status(sandbox.output).session_started_at)
    sandbox.open_window(vllm=server.url)
    assert (recorded_times, status_store.read_status(sandbox.output).session_started_at) == ([started_at], 0)


def test_an_abandoned_session_is_stopped_before_the_next_window(sandbox, server):
    abandon_session(sandbox, server)
    assert (sandbox.open_window(vllm=server.url).outcome, server.calls) == (
        WindowOutcome.SUCCESS,
        ["stop_profile", *SESSION_CALLS],
    )


def test_a_schedule_stops_an_abandoned_session_when_it_starts(sandbox, server):
    abandon_session(sandbox, server)
    sandbox.call_when(lambda: True, sandbox.stopped.set)
    schedule.run_schedule(sandbox.create_controller(vllm=server.url, every=10**6), print)
    assert (server.calls, server.is_active) == (["stop_profile"], False)


def test_a_session_that_replaced_the_abandoned_one_is_not_stopped(sandbox, server):
    abandon_session(sandbox, server)
    server.stop_profile({})
    server.start_profile({"max_iterations": 1000})
    sandbox.sleep_for(5)
    assert (sandbox.open_window(vllm=server.url).outcome, server.calls) == (WindowOutcome.BUSY, [])
