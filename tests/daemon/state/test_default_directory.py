"""`serve`, `prune` and `baseline` without `--state-dir`."""

import shutil
from contextlib import closing

import pytest

from proftail.common.errors import UserError
from proftail.daemon.state import default_directory
from proftail.daemon.state.default_directory import DaemonIdentity, open_state_directory, write_identity
from proftail.daemon.state.store import StateStore
from tests.daemon.daemon_harness import CALLS, SHORT_TIMEOUT_FLAGS
from tests.support.daemon import Daemon, run_proftail


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg"


def lock_store(directory):
    store = StateStore(directory)
    store.acquire_lock()
    return store


def start_daemon(port=10910, paths=("/prof",), workload="default"):
    """Return the locked `StateStore` that a daemon with these settings selects."""
    identity = DaemonIdentity(f"127.0.0.1:{port}", dict.fromkeys(paths, workload), [])
    directory, store = open_state_directory(identity, lock_store)
    write_identity(directory, identity)
    return store


def select_directory(**settings):
    with closing(start_daemon(**settings)) as store:
        return store.directory


@pytest.mark.parametrize(
    ("changes", "is_continued"),
    [
        ({}, True),
        ({"port": 9000}, True),
        ({"workload": "llama"}, True),
        ({"paths": ("/prof", "/more")}, True),
        ({"paths": ("/prof/llama",)}, True),
        ({"paths": ("/profiles",)}, False),
        ({"port": 9000, "workload": "llama"}, False),
    ],
)
def test_restart_continues_only_the_state_of_the_same_daemon(changes, is_continued):
    assert (select_directory() == select_directory(**changes)) is is_continued


def test_daemons_on_one_directory_keep_their_own_state_in_any_start_order():
    with closing(start_daemon(1)) as first, closing(start_daemon(2)) as second:
        assert first.directory != second.directory
    assert [select_directory(port=2), select_directory(port=1)] == [second.directory, first.directory]


def test_start_fails_while_the_previous_process_holds_the_state():
    with closing(start_daemon()), pytest.raises(UserError, match="the port is in use"):
        start_daemon()


def test_hosts_that_share_a_home_directory_do_not_share_state(monkeypatch):
    first = select_directory()
    monkeypatch.setattr(default_directory.socket, "gethostname", lambda: "another-host")
    assert select_directory() != first


def test_relative_state_home_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert select_directory().is_relative_to(tmp_path / ".local/state/proftail")


def test_totals_survive_a_restart_and_other_commands_find_the_state(daemon_harness, state_home):
    environment = {"XDG_STATE_HOME": str(state_home)}
    first_run, second_run = daemon_harness.write_capture(), daemon_harness.write_capture()
    daemon = daemon_harness.daemon = Daemon(daemon_harness.root, *SHORT_TIMEOUT_FLAGS, env=environment).start()
    daemon_harness.wait_for_run_count("finished", 2)
    with Daemon(daemon_harness.root, *SHORT_TIMEOUT_FLAGS, env=environment) as other_daemon:
        other_daemon.wait_for_total(CALLS, 1000)
        result = run_proftail("baseline", "list")
        assert result.returncode == 2
        assert "2 daemons match; select one with --state-dir" in result.stderr

    assert daemon.stop() == 0
    shutil.rmtree(first_run)
    daemon.start()
    daemon_harness.wait_for_totals()
    assert run_proftail("baseline", "accept", "--workload", "default").returncode == 0
    assert not daemon.read_logs("a request failed")
    result = run_proftail("prune", daemon_harness.root, "--older-than", "0s", "--dry-run")
    assert result.returncode == 0, result.stderr
    assert str(second_run) in result.stdout


def test_daemon_serves_if_the_state_home_is_not_writable(daemon_harness, state_home):
    state_home.write_text("a file")
    daemon_harness.write_capture()
    daemon_harness.daemon = Daemon(
        daemon_harness.root, *SHORT_TIMEOUT_FLAGS, env={"XDG_STATE_HOME": str(state_home)}
    ).start()
    daemon_harness.wait_for_totals()
    daemon_harness.daemon.wait_until(
        lambda: daemon_harness.daemon.read_logs("cannot write to the default state directory; set state_dir")
    )
