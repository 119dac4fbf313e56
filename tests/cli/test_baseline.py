"""`proftail baseline` on the real daemon."""

import json
import re
import shutil
import signal
import stat

import pytest

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowKernel
from tests.daemon.daemon_harness import CALLS, run_proftail_unprivileged
from tests.support.daemon import run_proftail
from tests.support.requirements import REPOSITORY

SLOW_KERNEL, OTHER_KERNEL = "aclnnAdd_AddAiCore_Add", "aclnnMatMulV2_MatMulV2AiCore_MatMulV2"
DRIFT = "npu_kernel_drift_ratio"
WORKLOAD_PATTERN_FLAGS = ("--path-pattern", "/root/(?P<workload>train|serve)/")
KERNEL_COUNT = 1500
RUNBOOK = REPOSITORY / "docs/runbook.md"


def write_window(daemon_harness, workload, hour, *faults):
    """Write one window, wait until the daemon has counted it, and return its expected values."""
    start = Job.start + 3600 * hour + 60 * (workload == "serve")
    job = Job(seed=hour, kernels=6, shapes=1, collectives=False, start=start, faults=faults)
    before = daemon_harness.daemon.scrape_metrics().sum_samples(CALLS)
    expected = write_capture(daemon_harness.unwatched_directory, job, kernels=KERNEL_COUNT)
    (daemon_harness.root / workload).mkdir(exist_ok=True)
    expected.paths[0].rename(daemon_harness.root / workload / expected.paths[0].name)
    daemon_harness.daemon.wait_for_total(CALLS, before + KERNEL_COUNT)
    daemon_harness.daemon.wait_until_all_read()
    return expected


def run_baseline(daemon_harness, *arguments, status=0, **options):
    result = run_proftail("baseline", *arguments, "--state-dir", daemon_harness.state, **options)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("\n") == bool(status)
    return result.stderr if status else result.stdout


def list_references(daemon_harness, *arguments):
    rows = json.loads(run_baseline(daemon_harness, "list", "--format", "json", *arguments))["references"]
    return {(row["workload"], row["kernel"]): row for row in rows}


@pytest.fixture
def healthy_window(daemon_harness):
    """Start a daemon with references for two workloads, and return the expected values of a healthy window."""
    daemon_harness.start_daemon(*WORKLOAD_PATTERN_FLAGS, "--checkpoint-interval", "1h")
    expected_values = [write_window(daemon_harness, name, hour) for hour in (1, 2) for name in ("train", "serve")]
    return expected_values[0]


def test_list_and_accept_for_one_kernel_and_one_workload(daemon_harness, healthy_window):
    rows = list_references(daemon_harness)
    calls, seconds = healthy_window.get_kernel_totals()[0, SLOW_KERNEL]
    assert rows["train", SLOW_KERNEL]["reference_seconds"] == pytest.approx(seconds / calls, rel=0.1)
    assert list_references(daemon_harness, "--workload", "serve", "--kernel", SLOW_KERNEL).keys() == {
        ("serve", SLOW_KERNEL)
    }
    assert SLOW_KERNEL in run_baseline(daemon_harness, "list", env={"COLUMNS": "200"})

    (line,) = re.findall("proftail baseline accept[^`\n]*", RUNBOOK.read_text())
    substitutions = {"/var/lib/proftail": daemon_harness.state, "WORKLOAD": "train", "KERNEL": SLOW_KERNEL}
    assert run_proftail(*(substitutions.get(word, word) for word in line.split()[1:])).returncode == 0
    assert list_references(daemon_harness).keys() == rows.keys() - {("train", SLOW_KERNEL)}
    run_baseline(daemon_harness, "accept", "--workload", "serve")
    daemon_harness.daemon.kill_process()  # A change that the command confirmed is on disk.
    daemon_harness.daemon.start()
    assert list_references(daemon_harness).keys() == {
        key for key in rows if key[0] == "train" and key[1] != SLOW_KERNEL
    }

    daemon_harness.daemon.process.send_signal(signal.SIGUSR1)
    daemon_harness.daemon.wait_until(lambda: daemon_harness.daemon.read_logs("baselines reset"))
    assert run_baseline(daemon_harness, "list").startswith("No reference has been learned yet.")
    assert "nothing to export" in run_baseline(daemon_harness, "export", status=2)


def test_a_new_host_is_compared_with_an_imported_reference(daemon_harness, healthy_window):
    file = daemon_harness.directory / "good.json"
    run_baseline(daemon_harness, "export", file, "--workload", "train")
    assert json.loads(run_baseline(daemon_harness, "export", "--workload", "train")) == json.loads(file.read_text())
    daemon_harness.daemon.stop()
    for directory in (daemon_harness.state, daemon_harness.root / "train", daemon_harness.root / "serve"):
        shutil.rmtree(directory)
    daemon_harness.daemon.start()
    assert "Imported" in run_baseline(daemon_harness, "import", input=file.read_text())
    assert {workload for workload, _ in list_references(daemon_harness)} == {"train"}
    write_window(daemon_harness, "train", 3, SlowKernel(SLOW_KERNEL, 2.0))
    drifts = daemon_harness.daemon.scrape_metrics().sum_by_label("kernel", DRIFT)
    assert [drifts[SLOW_KERNEL], drifts[OTHER_KERNEL]] == pytest.approx([2, 1], rel=0.1)


def test_invalid_request_prints_one_error_line_and_changes_nothing(daemon_harness, healthy_window):
    before, file = list_references(daemon_harness), daemon_harness.directory / "file.json"
    for action in ("list", "accept", "export"):
        assert "'trian'" in run_baseline(daemon_harness, action, "--workload", "trian", status=2)
    assert "'Nope'" in run_baseline(daemon_harness, "accept", "--workload", "train", "--kernel", "Nope", status=2)
    assert "--workload" in run_baseline(daemon_harness, "accept", status=2)
    assert "--workload train" in run_baseline(daemon_harness, "accept", "train", status=2)
    assert f"{file}: No such file" in run_baseline(daemon_harness, "import", file, status=2)
    for text, cause in (("{", "not JSON"), ('{"format": 1}', "not an export")):
        file.write_text(text)
        assert cause in run_baseline(daemon_harness, "import", file, status=2)
    assert list_references(daemon_harness) == before

    # Only a clean stop guarantees a checkpoint, and only a kill leaves the socket file.
    daemon_harness.restart_daemon()
    daemon_harness.daemon.kill_process()
    assert "no daemon is running" in run_baseline(daemon_harness, "list", status=2)
    daemon_harness.start_daemon(*WORKLOAD_PATTERN_FLAGS, "--reset-baselines", "trian", "--reset-baselines", "serve")
    (warning,) = (entry for entry in daemon_harness.daemon.read_logs() if entry["level"] == "warning")
    assert warning["workload"] == "trian"
    assert [entry["workload"] for entry in daemon_harness.daemon.read_logs("baselines reset")] == ["serve"]
    assert {workload for workload, _ in list_references(daemon_harness)} == {"train"}


def test_socket_permissions_follow_a_state_directory_with_a_long_path(daemon_harness):
    daemon_harness.state = daemon_harness.directory / ("long" * 40)
    startup_code = "from proftail.daemon import control_socket; control_socket.CHECK_SECONDS = 0.1"
    daemon, socket = daemon_harness.start_daemon(startup=startup_code), daemon_harness.state / "control"
    arguments = ("baseline", "list", "--state-dir", daemon_harness.state)
    assert run_proftail_unprivileged(*arguments).returncode == 0

    def has_mode(mode):
        try:
            return stat.S_IMODE(socket.stat().st_mode) == mode
        except FileNotFoundError:
            return False

    assert has_mode(0o200)
    daemon_harness.state.chmod(0o570)
    daemon.wait_until(lambda: has_mode(0o020))
    assert "permission denied" in run_proftail_unprivileged(*arguments).stderr
    daemon_harness.state.chmod(0o700)
    daemon.wait_until(lambda: has_mode(0o200))
    assert daemon.stop() == 0
    assert not socket.exists()
