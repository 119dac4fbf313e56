import re
import signal
import subprocess
from itertools import takewhile

import pytest

from proftail.cli.commands import demo
from tests.support.daemon import Daemon, run_proftail


def start_demo(tmp_path):
    return Daemon(command="demo", env={"TMPDIR": str(tmp_path)}, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_it_serves_simulated_kernels_and_cleans_up(tmp_path, signal_number):
    with start_demo(tmp_path) as daemon, daemon.process.stdout as output:
        daemon.scrape_until(lambda metrics: metrics.sum_samples("npu_kernel_calls_total"))
        daemon.scrape_until(lambda metrics: metrics.sum_samples("npu_windows_total", outcome="success"))
        assert list(tmp_path.glob("proftail-demo-*/live/*_ascend_pt/PROF_*"))
        assert daemon.get_json("/api/v1/status")["simulated"]
        assert daemon.stop(signal_number) == 0
        intro_text = output.read()
    assert "SIMULATED" in intro_text
    assert f"{daemon.url}/metrics" in intro_text
    assert not list(tmp_path.glob("proftail-demo-*"))


def test_both_faults_are_detected_within_a_minute_of_job_time(tmp_path):
    def poll_findings():
        status = daemon.get_json("/api/v1/status")
        finding_titles.update(finding["title"] for finding in status["findings"])
        return len(finding_titles) >= 2 and status

    finding_titles = set()
    with start_demo(tmp_path) as daemon, daemon.process.stdout:
        status = daemon.wait_until(poll_findings)
        metrics = daemon.scrape_metrics()
    assert finding_titles == {f"Device {demo.STRAGGLER.device} is straggling", demo.REGRESSION.kernel}
    assert status["finding_count"] == 2
    start_timestamp = metrics.sum_samples("npu_window_scheduled_timestamp_seconds")
    last_timestamp = max(metrics.sum_by_label("device", "npu_device_last_kernel_timestamp_seconds").values())
    assert demo.REGRESSION.at < last_timestamp - start_timestamp < 60


def test_the_commands_that_it_suggests_work(tmp_path):
    with start_demo(tmp_path) as daemon, daemon.process.stdout as output:
        intro_text = "".join(takewhile(lambda line: "Ctrl-C" not in line, output))
        directory = re.search(r"  cd (.*)", intro_text)[1]
        suggested = re.findall(r"  proftail (.*)", intro_text)
        top, report, compare = (run_proftail(*line.split(), cwd=directory) for line in suggested)
    assert [(result.returncode, result.stderr) for result in (top, report)] == [(0, "")] * 2
    assert compare.returncode == 1
    assert all(demo.REGRESSION.kernel in result.stdout for result in (report, compare))


def test_port_in_use_leaves_no_temporary_files(tmp_path):
    with Daemon(tmp_path) as other:
        result = run_proftail("demo", "--listen", other.address, env={"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert not list(tmp_path.iterdir())
