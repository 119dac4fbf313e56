"""End-to-end alerting through the simulator, the daemon, Prometheus, Alertmanager and a webhook."""

import re
import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

from proftail.simulator.capture import CaptureWriter, write_capture
from proftail.simulator.job import Job, LongerContexts, ShapeShift, SlowDevice, SlowKernel
from tests.deploy.stack import ALERTS, KERNEL, WINDOW_SECONDS, write_fast_rules
from tests.support.daemon import Daemon, wait_until
from tests.support.one_shot import run_command
from tests.support.prometheus import MonitoringServer, run_alertmanager, run_prometheus

ONSET = 4 * WINDOW_SECONDS
SMALL = Job(kernels=20, kernel_rate=150)
CLUSTER = replace(SMALL, graph=True, experts=True, expansion="aicpu")
OWNER_PATTERN = r"/profiles/(?P<workload>\w+)/(?P<namespace>\w+)/(?P<job_id>\w+)/(?P<pod>\w+)/"
FLAGS = "--max-series", 4000, "--path-pattern", OWNER_PATTERN, "--window", WINDOW_SECONDS, "--settle-time", "0.2s"
# Maps workload/namespace/job/pod to the job, its device count and its faults.
JOBS = {
    "regressed/ml/a/a0": (SMALL, 2, [SlowKernel(KERNEL, 1.3, at=ONSET)]),
    "straggling/ml/b/b0": (CLUSTER, 3, [SlowDevice(2, 1.3, at=ONSET)]),
    "reshaped/ml/c/c0": (SMALL, 1, [ShapeShift(at=ONSET)]),
    "longer/ml/d/d0": (CLUSTER, 1, [LongerContexts(3, at=ONSET)]),
    "even/ml/e/e0": (SMALL, 1, [SlowDevice(0, 1.12, at=ONSET)]),
    "ours/red/train/r0": (SMALL, 2, []),
    "theirs/blue/train/s0": (SMALL, 1, [SlowDevice(0, 1.3)]),
    "pods/ml/f/sound": (SMALL, 1, []),
    "pods/ml/g/sick": (SMALL, 1, [SlowKernel(KERNEL, 1.5, at=ONSET)]),
}


def get_critical_alerts(alert_manager, *labels):
    return {
        tuple(map(alert["labels"].get, ("alertname", *labels))): alert
        for notification in alert_manager.notifications
        for alert in notification["alerts"]
        if alert["labels"]["severity"] == "critical"
    }


def wait_for_critical_alerts(server, alert_manager, expected, *labels):
    wait_until(
        lambda: expected <= set(get_critical_alerts(alert_manager, *labels)), explain=lambda: server.run_query("ALERTS")
    )
    # Wait long enough for any other alert to leave its pending state.
    server.wait_for_query('count_over_time(ALERTS{alertstate="firing",severity="critical"}[1m]) > 5')
    assert set(get_critical_alerts(alert_manager, *labels)) == expected
    return get_critical_alerts(alert_manager, *labels)


def test_every_fault_pages_its_owner_once_and_a_load_change_does_not(tmp_path):
    root, start = tmp_path / "profiles", time.time() - 10 * WINDOW_SECONDS
    root.mkdir()
    with (
        Daemon(root, *FLAGS) as daemon,
        run_alertmanager(tmp_path) as alert_manager,
        run_prometheus(tmp_path, [daemon.address], [write_fast_rules(tmp_path)], alert_manager) as server,
    ):
        server.wait_for_query("up offset 3s == 1")
        writers = [
            CaptureWriter(
                root / path, replace(job, seed=n, devices=devices, faults=tuple(faults), start=start, hostname=f"h{n}")
            )
            for n, (path, (job, devices, faults)) in enumerate(JOBS.items())
        ]

        def run_until(seconds):
            for writer in writers:
                with daemon.suspend_process():
                    writer.advance_time(seconds)
                    writer.flush()
            live = f"device:npu_live:timestamp_seconds > {start + seconds - 3}"
            server.wait_for_query(f"count({live}) == 13")

        run_until(ONSET)
        # From here on, the rules that compare with the daily median can fire too.
        server.wait_for_query('device:npu_idle_share:usual{workload="reshaped"}')
        server.wait_for_query('kernel:npu_mac_ratio:usual{workload="reshaped"}')
        assert server.run_query(ALERTS) == []
        for windows in 2, 4:
            run_until(ONSET + windows * WINDOW_SECONDS)

        # Both pods record device 0, so the one that is read second has the label "0/1".
        (sick_device,) = set(re.findall(r'device="(0|0/1)".*pod="sick"', daemon.scrape_metrics().text))
        expected = {
            ("NpuKernelRegression", "ml", "a", "a0", "0", KERNEL),
            ("NpuKernelRegression", "ml", "a", "a0", "1", KERNEL),
            ("NpuDeviceStraggler", "ml", "b", "b0", "2", None),
            ("NpuDeviceSlow", "ml", "e", "e0", "0", None),
            ("NpuKernelRegression", "ml", "g", "sick", sick_device, KERNEL),
        }
        labels = "namespace", "job_id", "pod", "device", "kernel"
        for (name, *_, device, kernel), alert in wait_for_critical_alerts(
            server, alert_manager, expected, *labels
        ).items():
            annotations = alert["annotations"]
            assert f"{daemon.address} device {device}" in annotations["summary"]
            assert (KERNEL in annotations["summary"]) == (kernel is not None)
            assert re.match(r"A call takes .*s instead of .*s, which costs .*% of", annotations["description"])
            for link, content in ("runbook_url", f'id="{name.lower()}"'), ("page_url", "<html"):
                url = urlsplit(annotations[link])
                assert url.netloc == daemon.address
                assert content in MonitoringServer(url.netloc, None).get(url.path).decode()
        unexpected_alerts = 'last_over_time(ALERTS{workload=~"reshaped|ours|theirs"}[1h])'
        longer_steps = 'last_over_time(ALERTS{workload="reshaped", alertname="NpuStepsSlower"}[1h])'
        assert server.run_query(f"{unexpected_alerts} unless {longer_steps}") == []
        # The load did change, and was compared with the baseline.
        latency = f'npu_kernel_latency_avg_seconds{{workload="reshaped", kernel="{KERNEL}"}}'
        server.wait_for_query(f"{latency} > 3 * min_over_time({latency}[1h])")
        server.wait_for_query(f"abs(npu_kernel_slowdown_ratio - 1) < 0.1 and {latency}")
        assert all(
            notified_alert["labels"]["severity"] != "info"
            for n in alert_manager.notifications
            for notified_alert in n["alerts"]
        )


def test_a_canary_pages_though_only_its_main_kernel_is_slow_and_always_was(tmp_path):
    roots = [tmp_path / f"host{number}" / "profiles" for number in range(4)]
    start = time.time() - 10 * WINDOW_SECONDS
    with ExitStack() as stack:
        daemons = []
        for root in roots:
            root.mkdir(parents=True)
            daemons.append(stack.enter_context(Daemon(root, *FLAGS)))
        alert_manager = stack.enter_context(run_alertmanager(tmp_path))
        addresses, rules = [daemon.address for daemon in daemons], [write_fast_rules(tmp_path)]
        server = stack.enter_context(run_prometheus(tmp_path, addresses, rules, alert_manager))
        for burst in range(2):
            burst_start = start + 2 * WINDOW_SECONDS * burst
            for number, root in enumerate(roots):
                faults = (SlowKernel(KERNEL, 1.6),) * (number == 0)
                job = replace(SMALL, seed=4 * burst + number, faults=faults, start=burst_start)
                with daemons[number].suspend_process():
                    write_capture(root / f"serve/ml/j/pod{number}", job, seconds=WINDOW_SECONDS)
            server.wait_for_query(f"count(device:npu_live:timestamp_seconds > {burst_start + 15}) == 4")
            server.wait_for_query("host:npu_slow:since")
        expected = {("NpuHostSlow", addresses[0], "ml", "pod0")}
        (alert,) = wait_for_critical_alerts(server, alert_manager, expected, "instance", "namespace", "pod").values()
        assert alert["annotations"]["description"].startswith(f"{KERNEL} loses ")


def test_a_page_says_what_changed_and_its_command_shows_the_regression(tmp_path):
    root, start = tmp_path / "profiles", time.time() - 20 * WINDOW_SECONDS
    root.mkdir()
    with (
        Daemon(root, *FLAGS) as daemon,
        run_alertmanager(tmp_path) as alert_manager,
        run_prometheus(tmp_path, [daemon.address], [write_fast_rules(tmp_path)], alert_manager) as server,
    ):
        for burst in range(5):
            is_upgraded = burst >= 3
            job = replace(
                SMALL,
                seed=burst,
                start=start + 3 * WINDOW_SECONDS * burst,
                cann_version="9.2.0" if is_upgraded else "9.1.0",
                faults=(SlowKernel(KERNEL, 1.5),) * is_upgraded,
            )
            with daemon.suspend_process():
                write_capture(root / "train/ml/j/pod", job, seconds=WINDOW_SECONDS)
            server.wait_for_query(f"device:npu_live:timestamp_seconds > {job.start + 15}")
        (alert,) = wait_for_critical_alerts(server, alert_manager, {("NpuKernelRegression", KERNEL)}, "kernel").values()
    description, _, line = alert["annotations"]["description"].partition(" Run: proftail ")
    assert "CANN 9.1.0 to 9.2.0" in description
    compared = run_command(*shlex.split(line))
    assert compared.status in (0, 1) and KERNEL in compared.out
