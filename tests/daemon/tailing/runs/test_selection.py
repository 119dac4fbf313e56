"""Run selection when several hosts and containers write to one directory tree."""

import json
import os
import re
import socket
import time
from dataclasses import replace

import pytest

from proftail.daemon.tailing import machine
from proftail.parsers.msprof.metadata import read_boot
from proftail.simulator.capture import write_capture
from tests.daemon.daemon_harness import CALLS, assert_totals, create_small_job, list_files
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.daemon import Metrics
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path


def scrape_after_restart(daemon_harness, **settings):
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state, **settings)
    harness.run_until_settled()
    harness.restart_pipeline()
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    harness.checkpointer.close()
    return metrics


def test_include_host_ignores_runs_of_other_hosts(daemon_harness):
    daemon_harness.write_capture(hostname="npu-1")
    other = daemon_harness.write_capture(hostname="npu-2", counts=False)
    daemon_harness.write_export(other / "op_summary_1.csv")
    daemon_harness.expected_results.pop()
    daemon_harness.start_daemon("--include-host", "npu-1", "--include-host", "simulated")
    daemon_harness.wait_for_run_count("ignored", 2)
    daemon_harness.wait_for_final_totals()


def test_runs_of_two_hosts_with_one_name_are_two_runs(daemon_harness):
    first_run = daemon_harness.write_capture(daemon_harness.root / "a", hostname="npu-1")
    daemon_harness.write_capture(daemon_harness.unwatched_directory, hostname="npu-2").rename(
        daemon_harness.root / first_run.name
    )
    assert_totals(scrape_after_restart(daemon_harness), daemon_harness.expected_results)


def test_excluded_host_is_read_after_the_exclusion_is_removed(daemon_harness):
    daemon_harness.write_capture(hostname="npu-1")
    daemon_harness.write_capture(hostname="login-1")
    assert_totals(scrape_after_restart(daemon_harness, exclude_host=("login-*",)), daemon_harness.expected_results[:1])
    assert_totals(scrape_after_restart(daemon_harness), daemon_harness.expected_results)


def test_include_and_exclude_by_path(daemon_harness):
    daemon_harness.write_capture(daemon_harness.root / "npu-1" / "job")
    daemon_harness.write_capture(daemon_harness.root / "npu-1" / "scratch", counts=False)
    daemon_harness.write_capture(daemon_harness.root / "npu-10" / "job", counts=False)
    assert_totals(
        scrape_after_restart(daemon_harness, include=("npu-1",), exclude=("scratch",)), daemon_harness.expected_results
    )


def test_ignore_older_than(daemon_harness):
    daemon_harness.write_capture()
    for path in list_files(daemon_harness.write_capture(counts=False)):
        os.utime(path, (0, time.time() - 7200))
    metrics = scrape_after_restart(daemon_harness, ignore_older_than=3600)
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_samples("proftail_runs", state="ignored") == 1


def test_two_containers_that_both_report_device_0(daemon_harness):
    daemon_harness.write_capture(daemon_harness.root / "a", kernels=100)
    daemon_harness.write_capture(daemon_harness.root / "b", kernels=200)
    config = daemon_harness.directory / "proftail.toml"
    config.write_text('dirs = [{path = "root/a", device_map = ["0=4"]}, {path = "root/b", device_map = ["0=5"]}]')
    metrics = daemon_harness.start_daemon("--config", config, roots=()).wait_for_total(CALLS, 300)
    assert metrics.sum_by_label("device", CALLS) == {"4": 100, "5": 200}


@pytest.mark.parametrize("excluded_seconds", [660, 30 * 86400])
@pytest.mark.parametrize("setting", ["exclude", "include"])
def test_counted_run_is_retained_while_its_path_is_excluded(daemon_harness, setting, excluded_seconds):
    daemon_harness.write_capture(daemon_harness.root / "job")
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    harness.run_until_settled()
    default_settings = harness.settings
    harness.settings = replace(default_settings, **{setting: ("job" if setting == "exclude" else "other",)})
    harness.restart_pipeline()
    harness.run_until_settled()
    for _ in range(2):
        harness.run_round(excluded_seconds)
    harness.settings = default_settings
    harness.restart_pipeline()
    harness.run_until_settled()
    assert list(harness.pipeline.tailer.index.runs) == ["msprof-1"]
    assert harness.scrape_metrics().sum_samples(CALLS) in (
        (500,) if excluded_seconds < 86400 else (0, 500)
    )  # Idle series expire.


def write_run_of_machine(daemon_harness, name, booted_at, started_at, hostname="container"):
    """Write a run of 100 kernels with its export, in a directory that is also its workload."""
    job = replace(create_small_job(hostname=hostname), start=started_at, seed=len(list(daemon_harness.root.iterdir())))
    (run,) = write_capture(daemon_harness.root / name, job, kernels=100).paths
    write_op_summary(run / "mindstudio_profiler_output/op_summary_1.csv", job, kernels=100)
    begin = int(json.loads((run / "host/start_info").read_text())["collectionTimeBegin"]) / 1e6
    for path in (run / "host/info.json", run / "device_0/info.json.0"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"upTime": f"{begin - booted_at:.2f} 1.00"}))
        path.with_name(f"{path.name}.done").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("file_system", "include_host", "is_other_counted"),
    [("nfs4", (), False), ("nfs4", ("*",), True), ("xfs", (), True)],
)
def test_network_file_system_counts_runs_of_this_machine(
    daemon_harness, monkeypatch, file_system, include_host, is_other_counted
):
    (mount_table := daemon_harness.directory / "mounts").write_text(
        f"a / ext4 rw 0 0\nb {daemon_harness.root} {file_system} rw 0 0\n"
    )
    monkeypatch.setattr(machine, "MOUNT_TABLE", mount_table)
    now = time.time()
    monkeypatch.setattr(machine, "get_boot_time", lambda: now - 300)
    write_run_of_machine(daemon_harness, "container", now - 300, now - 60)
    write_run_of_machine(daemon_harness, "rebooted", now - 9000, now - 400, socket.gethostname())
    write_run_of_machine(daemon_harness, "archived", now - 90000, now - 80000)
    write_run_of_machine(daemon_harness, "other", now - 303, now - 50)
    pattern = re.compile("/root/(?P<workload>[a-z]+)/PROF")
    metrics = scrape_after_restart(daemon_harness, include_host=include_host, path_pattern=pattern)
    expected = dict.fromkeys(["container", "rebooted", "archived"] + ["other"] * is_other_counted, 100)
    assert metrics.sum_by_label("workload", CALLS) == expected
    assert metrics.sum_samples("proftail_runs", state="ignored") == (0 if is_other_counted else 2)
    assert Metrics(run_command("report", daemon_harness.root, "--format", "prometheus").out).sum_samples(CALLS) == 400


def test_real_runs_of_one_machine_agree_on_its_boot_time():
    boots = []
    for name in ("910b-torch-add-multislice", "910b-div-node-info", "910b-pypto-mix"):
        (host,) = require_shared_path(f"captures/{name}/raw").glob("*/host")
        boots.append(read_boot({f"host/{file}": (host / file).read_bytes() for file in ("info.json", "start_info")}))
    assert [boot.booted_at for boot in boots] == pytest.approx([1784095009.6] * 3, abs=0.02, rel=0)
