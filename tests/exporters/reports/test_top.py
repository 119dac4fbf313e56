"""Tests `proftail top` in a real terminal, against a real daemon."""

import re
import shlex
import signal
import subprocess

import pytest

from tests.support.daemon import PROFTAIL, Daemon, run_proftail, wait_until
from tests.support.requirements import require_program, require_shared_path
from tests.support.scenarios import COSTLIEST_KERNEL, MARKUP_NAME, SLOW_KERNEL, run_markup_daemon, run_slowdown_daemon

straggler_daemon = pytest.fixture(run_slowdown_daemon, scope="module")
markup_daemon = pytest.fixture(run_markup_daemon, scope="module")


@pytest.fixture
def terminal(tmp_path):
    """A function that starts proftail in a private 80x24 tmux session and returns a function for tmux commands."""
    base = [require_program("tmux"), "-u", "-f", "/dev/null", "-S", str(tmp_path / "s")]

    def run_tmux(*arguments):
        return subprocess.run([*base, *arguments], capture_output=True, text=True).stdout

    def start_session(*arguments):
        command = f"trap : INT; {shlex.join([*PROFTAIL, *arguments])}; echo status $?; stty; read _"
        run_tmux("new-session", "-d", "-x", "80", "-y", "24", command)
        return run_tmux

    yield start_session
    run_tmux("kill-server")


def wait_for_screen(tmux, condition):
    """Wait until `condition` is true of the tmux pane's text, and return that text."""

    def capture_pane():
        return tmux("capture-pane", "-p")

    return wait_until(lambda: condition(screen := capture_pane()) and screen, explain=capture_pane)


def test_top_fits_a_small_terminal_handles_keys_and_restores_it(terminal, straggler_daemon):
    tmux = terminal("top", straggler_daemon.url)
    screen = wait_for_screen(tmux, lambda screen: COSTLIEST_KERNEL[:20] in screen)
    assert screen.startswith("q quit")
    assert "Device 2 is straggling" in screen
    tmux("send-keys", "s", "d", "/", "addaicore", "Enter")
    screen = wait_for_screen(tmux, lambda s: "search: addaicore\n" in s and COSTLIEST_KERNEL[:20] not in s)
    assert "sort: slowdown   d device: 0" in screen
    tmux("send-keys", "q")
    screen = wait_for_screen(tmux, lambda screen: "baud" in screen)
    assert screen.startswith("status 0")
    assert "-icanon" not in screen


def test_top_reconnects_after_a_daemon_restart(terminal, tmp_path):
    with Daemon(tmp_path) as daemon:
        tmux = terminal("top", daemon.url, "--interval=100ms")
        wait_for_screen(tmux, lambda screen: "No profiler output yet" in screen)
        daemon.kill_process()
        wait_for_screen(tmux, lambda screen: screen.startswith("Old data, retrying"))
        refused_result = run_proftail("top", daemon.url)
        assert (refused_result.returncode, refused_result.stderr.count("\n")) == (2, 1)
        assert "connection refused" in refused_result.stderr
        daemon.start()
        wait_for_screen(tmux, lambda screen: screen.startswith("q quit"))


def test_top_handles_keys_and_quits_while_the_daemon_is_unresponsive(terminal, tmp_path):
    with Daemon(tmp_path) as daemon:
        tmux = terminal("top", daemon.url, "--interval=1h")
        wait_for_screen(tmux, lambda screen: screen.startswith("q quit"))
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            tmux("send-keys", "s")
            assert "Old data" not in wait_for_screen(tmux, lambda screen: "sort: share" not in screen)
            tmux("send-keys", "q")
            wait_for_screen(tmux, lambda screen: screen.startswith("status 0"))
        finally:
            daemon.process.send_signal(signal.SIGCONT)


def test_top_escapes_names(markup_daemon):
    output = run_proftail("top", f"{markup_daemon.address}/metrics").stdout
    assert MARKUP_NAME in output
    assert output.replace("\n", "").isprintable()


def test_top_handles_a_resize_and_ctrl_c_restores_the_terminal(terminal, straggler_daemon):
    tmux = terminal("top", straggler_daemon.url, "--interval=100ms")
    assert "Trend" not in wait_for_screen(tmux, lambda screen: "Share" in screen)
    tmux("resize-window", "-x", "130", "-y", "12")
    screen = wait_for_screen(tmux, lambda screen: "Trend" in screen and COSTLIEST_KERNEL in screen)
    assert screen.startswith("q quit")
    assert re.search(r"^2 .*!", screen, re.MULTILINE), "the straggler keeps its row"
    tmux("send-keys", "C-c")
    assert "-icanon" not in wait_for_screen(tmux, lambda screen: "status 0" in screen and "baud" in screen)


def test_in_a_pipe_top_prints_the_daemons_numbers_once(straggler_daemon):
    result = run_proftail("top", straggler_daemon.url, "--sort=slowdown")
    calls = straggler_daemon.scrape_metrics().sum_samples("npu_kernel_calls_total", kernel=SLOW_KERNEL)
    first_kernel = result.stdout.partition("\nKernel ")[2].splitlines()[1].split()
    assert (result.returncode, first_kernel[0], first_kernel[2]) == (0, SLOW_KERNEL, f"{calls:,.0f}")


def test_top_opens_and_closes_the_kernel_screen(terminal, straggler_daemon):
    tmux = terminal("top", straggler_daemon.url, "--sort=slowdown")
    wait_for_screen(tmux, lambda screen: all(text in screen for text in ("Share", "Try first: ", "hcom_")))
    tmux("send-keys", "Down", "j", "Up", "Enter")
    screen = wait_for_screen(tmux, lambda screen: "Baseline us" in screen and "mte2" in screen)
    assert screen.splitlines()[1] == SLOW_KERNEL
    assert "slower than its baseline" in screen
    assert re.search(r"\w+\[\d+,\d+", screen)
    tmux("send-keys", "Enter")
    wait_for_screen(tmux, lambda screen: "Device 2 is straggling" in screen)


def test_top_rejects_a_daemon_of_an_older_release(daemon_harness):
    daemon = daemon_harness.start_daemon(
        startup="import proftail.common.version as module; module.get_version = lambda: '0.1.0'"
    )
    result = run_proftail("top", daemon.url, "--once")
    assert (result.returncode, result.stdout) == (2, "")
    assert "the daemon has version 0.1.0, which is older than" in result.stderr


def test_top_finds_benchmark_results():
    directories = map(require_shared_path, ("samples/ttk", "samples/catlass", "samples/pypto"))
    with Daemon(*directories, "--settle-time=0.2s") as daemon:
        daemon.wait_until_all_read()
        output = run_proftail("top", daemon.url).stdout
    assert re.search(r"^ttk +\S+ linear_bf16 +80.0 +FAIL graph_cst", output, re.MULTILINE)
    assert re.search(r"^catlass +Gemm 256x512x1024 .* 64x128x128", output, re.MULTILINE)
    assert re.search(r"^pypto .* softmax AIV +2.10 ", output, re.MULTILINE)
    assert "No kernel" not in output
