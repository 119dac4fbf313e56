"""One fault per alert, each on a separate host. Each case returns the alerts that it must fire.

Most cases also add a similar series that must not alert.
"""

from typing import NamedTuple


class ExpectedAlert(NamedTuple):
    alert: str
    severity: str
    summary: str
    labels: dict
    description: str = ""


OWNER = {"namespace": "ml", "job_id": "train", "pod": "worker-0"}


def expect_critical(alert, summary, description, **labels):
    return ExpectedAlert(alert, "critical", summary, labels, description)


def expect_warning(alert, summary, **labels):
    return ExpectedAlert(alert, "warning", summary, labels)


def get_device_labels(device, **extra_labels):
    return {"instance": device.host, **device.labels, **device.owner, **extra_labels}


def expect_verdict_alert(alert, severity, summary, device, after, against="baseline", **extra_labels):
    description = (
        f"A call takes {after} instead of 2ms, which costs 12.5% of a step."
        " What differs: CANN 8.2 to 8.3. Run: proftail compare a b"
    )
    labels = get_device_labels(device, against=against, **{"evidence": "same_shapes"} | extra_labels)
    return ExpectedAlert(alert, severity, summary, labels, description)


def add_scraped_device(fleet, host):
    fleet.add_scrape_target(host)
    return fleet.add_device(host, f"{host}-job", **OWNER)


def add_signatures(fleet, host, workload, kernels, variant="24c"):
    """Add signature series. `kernels` maps each name to its time share and its latency ratio during the fault."""
    for kernel, (share, ratio) in kernels.items():
        labels = {"workload": workload, "chip": "910B", "kernel": kernel, "signature": "a1"}
        fleet.add_from_data(
            "npu_signature_latency_seconds",
            lambda arrivals, ratio=ratio: (ratio if arrivals[-1] in fleet.fault_minutes else 1) / 1024,
            host,
            **labels,
        )
        fleet.add_from_data("npu_signature_time_ratio", lambda _, share=share: share, host, variant=variant, **labels)


def add_kernel_regression(fleet):
    device = add_scraped_device(fleet, "kernel")
    device.add_kernel("MatMul", 1.3, seconds=3)
    device.add_kernel("Add")
    device.add_kernel("Negligible", 2, seconds=0.001)
    summary = "MatMul on kernel device 0 (kernel-job) takes 1.30 times as long as it used to for the same shapes"
    return [expect_verdict_alert("NpuKernelRegression", "critical", summary, device, "2.6ms", kernel="MatMul")]


def add_straggler(fleet):
    device = add_scraped_device(fleet, 'odd "host"')
    device.add_device_slowdown(1.3)
    device.add_verdict("peers", 1.3, "same_step")
    fleet.add_device(device.host, device.labels["workload"], "1")
    summary = (
        'odd "host" device 0 (odd "host"-job) takes 1.30 times as long as the host\'s other'
        " devices in the same steps; the kernel that slowed most is MatMul"
    )
    evidence_labels = {"against": "peers", "evidence": "same_step"}
    return [expect_verdict_alert("NpuDeviceStraggler", "critical", summary, device, "2.6ms", **evidence_labels)]


def add_straggler_compared_once(fleet):
    device = add_scraped_device(fleet, "backlog")
    device.add_verdict("baseline", 1.3)
    subject = {"against": "peers"}
    device.add_gauge("npu_verdict_windows", None, 1, evidence="same_shapes", **subject, **OWNER)
    device.add_gauge("npu_verdict_before_seconds", None, 0.002, **subject)
    device.add_gauge("npu_verdict_after_seconds", None, 0.003, **subject)
    device.add_gauge("npu_verdict_lost_ratio", None, 0.25, **subject)
    summary = "backlog device 0 (backlog-job) takes 1.50 times as long as the host's other devices for the same shapes"
    description = "A call takes 3ms instead of 2ms, which costs 25% of a step."
    labels = get_device_labels(device, evidence="same_shapes", **subject)
    return [expect_critical("NpuDeviceStraggler", summary, description, **labels)]


def add_slow_single_devices(fleet):
    single_device, uniform_device = add_scraped_device(fleet, "lone"), add_scraped_device(fleet, "even")
    single_device.add_device_slowdown(1.3)
    uniform_device.add_verdict("baseline", 1.12)
    summaries = [
        "lone device 0 (lone-job) takes 1.30 times as long as it used to for the same shapes;"
        " the kernel that slowed most is MatMul",
        "even device 0 (even-job) takes 1.12 times as long as it used to for the same shapes",
    ]
    return [
        expect_verdict_alert("NpuDeviceSlow", "critical", *arguments)
        for arguments in zip(summaries, (single_device, uniform_device), ("2.6ms", "2.24ms"), strict=True)
    ]


def add_weak_evidence(fleet):
    shapeless, varying = add_scraped_device(fleet, "shapeless"), add_scraped_device(fleet, "varying")
    for against in "baseline", "reference", "peers":
        shapeless.add_verdict(against, 2, "no_shapes")
    varying.add_kernel("Attention", 2, evidence="varying_work")
    summary = "{} device 0 ({}-job) takes 2.00 times as long as it used to, but its {}"
    summary += ": it may only have more to do"
    return [
        expect_verdict_alert(
            "NpuSlowerOrBusier",
            "info",
            summary.format(f"{subject} on {device.host}", device.host, evidence_text),
            device,
            "4ms",
            **labels,
        )
        for device, subject, evidence_text, labels in (
            (shapeless, "The work", "shapes are unknown", {"evidence": "no_shapes"}),
            (varying, "Attention", "work varies with its data", {"evidence": "varying_work", "kernel": "Attention"}),
        )
    ]


def add_drift(fleet):
    device = add_scraped_device(fleet, "creep")
    device.add_verdict("reference", 1.2)
    device.add_kernel("MatMul", 1.5, against="reference")
    device.add_kernel("Negligible", 2, seconds=0.001, against="reference")
    summary = "creep device 0 (creep-job) takes {} times as long as its reference for the same shapes"
    return [
        expect_verdict_alert("NpuDeviceDrift", "warning", summary.format("1.20"), device, "2.4ms", "reference"),
        expect_verdict_alert(
            "NpuKernelDrift",
            "warning",
            "MatMul on " + summary.format("1.50"),
            device,
            "3ms",
            "reference",
            kernel="MatMul",
        ),
    ]


def add_fleet_host(fleet, host, workload, kernels, namespace="ml", variant="24c", devices="0"):
    fleet.add_scrape_target(host)
    add_signatures(fleet, host, workload, kernels, variant)
    return [
        fleet.add_device(host, workload, number, namespace=namespace, job_id="j", pod=f"p{number}")
        for number in devices
    ]


def add_slow_host(fleet):
    def build_kernels(ratio):
        return {"MatMul": (0.5, ratio), "Add": (0.25, 1), "Cast": (0.25, 1)}

    for device in add_fleet_host(fleet, "canary", "fleet", build_kernels(1.6), devices="01"):
        device.add_verdict("baseline", 1.23)
    for host, ratio in ("peer-1", 1), ("peer-2", 1), ("peer-3", 1.1), ("fast", 0.9):
        add_fleet_host(fleet, host, "fleet", build_kernels(ratio))
    add_fleet_host(fleet, "other-team", "fleet", build_kernels(2), namespace="other")
    add_fleet_host(fleet, "fewer-cores", "fleet", build_kernels(2), variant="20c")
    for host, ratio in ("pair-1", 2), ("pair-2", 1):  # Too few for a median.
        add_fleet_host(fleet, host, "pair", build_kernels(ratio))
    summary = "canary (fleet) takes 1.23 times as long as the fleet's median for the same kernels and shapes"
    description = "MatMul loses 18.75% of the kernel time. The host has CANN 8.3 and driver unknown."
    labels = {"instance": "canary", "workload": "fleet", "namespace": "ml", "job_id": "j"}
    return [expect_critical("NpuHostSlow", summary, description, **labels)]


def add_slow_host_kernel(fleet):
    for host, ratio in ("a", 2), ("b", 1), ("c", 1):
        kernels = {"MatMul": (0.8, 1), "Sort": (0.1, ratio), "Cheap": (0.01, ratio)}
        add_fleet_host(fleet, host, "trio", kernels)
    summary = "Sort on a (trio) takes 2.00 times as long as the fleet's median for the same shapes"
    description = "Sort loses 5% of the kernel time. The host has CANN 8.3 and driver unknown."
    labels = {"instance": "a", "workload": "trio", "namespace": "ml", "job_id": "j"}
    return [expect_critical("NpuHostKernelSlow", summary, description, kernel="Sort", pod="p0", **labels)]


def add_kernel_over_budget(fleet):
    device = add_scraped_device(fleet, "budget")
    device.add_gauge("npu_kernel_latency_p99_seconds", 0.2, 1.5, kernel="Sort")
    device.add_gauge("npu_kernel_latency_p99_seconds", 0.2, 0.9, kernel="MatMul")
    summary = "Sort on budget device 0 (budget-job) is over budget with a p99 of 1.5s"
    return [expect_warning("NpuKernelOverBudget", summary, **get_device_labels(device, kernel="Sort"))]


def add_slower_steps(fleet):
    device = add_scraped_device(fleet, "steps")
    for step_device, seconds in (device, 7.5), (fleet.add_device("steps", "steps-job", "1"), 5.5):
        step_device.add_counter("npu_steps_total", 5, 5)
        step_device.add_counter("npu_step_time_seconds_total", 5, seconds)
    summary = "Steps on steps device 0 (steps-job) take 1.50 times as long as usual"
    return [expect_warning("NpuStepsSlower", summary, **get_device_labels(device))]


def add_mac_ratio_decrease(fleet):
    device = add_scraped_device(fleet, "mac")
    for kernel, slowdown in ("MatMul", 2), ("OnSmallerShapes", 1):
        device.add_kernel(kernel, slowdown, seconds=0.001)
        device.add_gauge("npu_kernel_pipe_ratio", 0.8, 0.4, kernel=kernel, pipe="mac")
    summary = "The MAC ratio of MatMul on mac device 0 (mac-job) is 50% of its usual value"
    return [expect_warning("NpuKernelMacRatioFell", summary, **get_device_labels(device, kernel="MatMul", pipe="mac"))]


def add_idle_increase(fleet):
    device = add_scraped_device(fleet, "idle")
    device.add_counter("npu_device_idle_seconds_total", 1, 4)
    device.add_counter("npu_device_communication_seconds_total", 4, 4)
    device.add_counter("npu_device_idle_cause_seconds_total", 0.9, 1.4, cause="queued")
    device.add_counter("npu_device_idle_cause_seconds_total", 0.1, 2.6, cause="host")
    summary = "idle device 0 (idle-job) is idle for a further 30% of its time, waiting for the host to launch work"
    return [expect_warning("NpuIdleTimeRose", summary, **get_device_labels(device))]


def add_communication_increase(fleet):
    device = add_scraped_device(fleet, "net")
    device.add_counter("npu_device_idle_seconds_total", 4, 4)
    device.add_counter("npu_device_communication_seconds_total", 1, 3)
    summary = "net device 0 (net-job) waits on communication for a further 20% of its time"
    return [expect_warning("NpuCommunicationTimeRose", summary, **get_device_labels(device))]


def add_ai_cpu_time(fleet):
    device = add_scraped_device(fleet, "cpu")
    device.add_counter("npu_kernel_time_seconds_total", 0.1, 2, kernel="Unique", task_type="AI_CPU")
    device.add_counter("npu_kernel_time_seconds_total", 6, 6, kernel="MatMul", task_type="AI_CORE")
    summary = "cpu device 0 (cpu-job) spends 25% of its compute time on AI CPU; most of it in Unique"
    return [expect_warning("NpuTimeOnAiCpu", summary, **get_device_labels(device))]


def add_unattributed_time(fleet):
    device = add_scraped_device(fleet, "nameless")
    device.add_counter("proftail_unattributed_seconds_total", 0.1, 2)
    summary = "25% of the compute time on nameless device 0 (nameless-job) belongs to no known kernel"
    return [expect_warning("ProftailUnattributedTasks", summary, **get_device_labels(device))]


def add_series_overflow(fleet):
    device = add_scraped_device(fleet, "full")
    device.add_counter("npu_kernel_time_seconds_total", 1, 4, kernel="__other__")
    summary = "50% of the compute time on full device 0 (full-job) is folded into __other__"
    return [expect_warning("ProftailSeriesFolded", summary, **get_device_labels(device))]


def add_ttk_failures(fleet):
    add_scraped_device(fleet, "ttk")
    labels = {"workload": "nightly", "status": "FAIL"}
    fleet.add_series("npu_ttk_cases", lambda now: 2 if now in fleet.fault_minutes else None, "ttk", **labels)
    fleet.add_series("npu_ttk_cases", lambda now: now, "ttk", workload="nightly", status="PASS")
    fleet.add_series("npu_ttk_cases", lambda now: 7, "ttk", workload="old-results", status="FAIL")
    summary = "TTK on ttk (nightly) has 2 precision failures"
    return [expect_warning("NpuTtkPrecisionFailures", summary, instance="ttk", **labels)]


def add_daemon_outage(fleet):
    fleet.add_scrape_target("down", lambda now: now not in fleet.fault_minutes)
    fleet.add_device("down", "down-job")
    return [expect_warning("ProftailDown", "proftail on down cannot be scraped", instance="down")]


def add_backlog(fleet):
    for host, backlog in (
        ("behind", lambda now: 1e9 * (now in fleet.fault_minutes)),
        ("catching-up", lambda now: 1e11 - 1e8 * now),
    ):
        add_scraped_device(fleet, host)
        fleet.add_series("proftail_backlog_bytes", backlog, host)
    summary = "proftail on behind has 1GB to read and is not catching up"
    return [expect_warning("ProftailFallingBehind", summary, instance="behind")]


def add_data_loss(fleet):
    add_scraped_device(fleet, "lossy")

    def get_counter_value(now):
        return 3 if now >= fleet.fault_minutes.start and fleet.fault_minutes else None

    fleet.add_series("proftail_lost_slices_total", get_counter_value, "lossy")
    fleet.add_series("proftail_dropped_records_total", get_counter_value, "lossy", reason="pending_limit")
    fleet.add_series("proftail_skipped_bytes_total", lambda now: now, "lossy", reason="unused_stream")
    return [
        expect_warning(
            "ProftailLosingData", f"proftail on lossy lost profiler data: {reason}", instance="lossy", reason=reason
        )
        for reason in ("lost_slices", "pending_limit")
    ]


def add_incomplete_runs(fleet):
    add_scraped_device(fleet, "torn")

    def get_counter_value(now):
        return 2 if now >= fleet.fault_minutes.start and fleet.fault_minutes else None

    fleet.add_series("proftail_incomplete_runs_total", get_counter_value, "torn", reason="missing_files")
    fleet.add_series("proftail_incomplete_runs_total", lambda now: 5, "torn", reason="damaged")
    summary = "proftail on torn could not count all of 2 run(s): missing_files"
    return [expect_warning("ProftailRunsIncomplete", summary, instance="torn", reason="missing_files")]


def add_checkpoint_failures(fleet):
    for host, failures in (
        ("disk", lambda now: sum(minute <= now for minute in fleet.fault_minutes)),
        ("failed-once", lambda now: int(now > 10)),
    ):
        add_scraped_device(fleet, host)
        fleet.add_series("proftail_checkpoint_failures_total", failures, host)
    summary = "proftail on disk cannot save its state"
    return [expect_warning("ProftailCheckpointsFailing", summary, instance="disk")]


def add_unreadable_root(fleet):
    add_scraped_device(fleet, "mount")
    fleet.add_series("proftail_root_up", lambda now: 1, "mount", root="0")
    fleet.add_series("proftail_root_up", lambda now: int(now not in fleet.fault_minutes), "mount", root="1")
    summary = "proftail on mount cannot read watched folder number 1"
    return [expect_warning("ProftailRootUnreadable", summary, instance="mount", root="1")]


def add_low_disk_space(fleet):
    add_scraped_device(fleet, "full")
    for root, free in enumerate((lambda now: 110, lambda now: 50 if now in fleet.fault_minutes else 500)):
        fleet.add_series("proftail_root_capacity_bytes", lambda now: 1000, "full", root=str(root))
        fleet.add_series("proftail_root_free_bytes", free, "full", root=str(root))
    summary = "Watched folder number 1 on full has only 5% of its disk free"
    return [expect_warning("ProftailDiskFilling", summary, instance="full", root="1")]


def add_missed_windows(fleet):
    def get_last_success_time(now):
        return 60 * max(minute for minute in range(now + 1) if minute not in fleet.fault_minutes)

    add_scraped_device(fleet, "windows")
    workloads = {  # The time at which each was scheduled, and its last success.
        "live": (lambda now: 0, lambda now: 60 * now),
        "dead": (lambda now: 0, get_last_success_time),
        "stillborn": (lambda now: 60 * fleet.fault_minutes[0] if now in fleet.fault_minutes else None, None),
        "restarted": (lambda now: 60 * (now - now % 5), lambda now: 0),
        "ended": (lambda now: 0 if now < 3 else None, lambda now: 0),
    }
    for workload, (since, success) in workloads.items():
        value_functions = {
            "scheduled_timestamp": since,
            "interval": lambda now, since=since: None if since(now) is None else 120,
            "last_success_timestamp": success or (lambda now: None),
        }
        for name, value_at in value_functions.items():
            fleet.add_series(f"npu_window_{name}_seconds", value_at, "windows", workload=workload)
    return [
        expect_warning(
            "NpuWindowsSilent",
            f"{workload} on windows has had no good profiling window for {silence}",
            instance="windows",
            workload=workload,
        )
        for workload, silence in (("dead", "26m 0s"), ("stillborn", "25m 0s"))
    ]


ON_PROFILER_DATA = [
    add_kernel_regression,
    add_straggler,
    add_straggler_compared_once,
    add_slow_single_devices,
    add_weak_evidence,
    add_drift,
    add_slow_host,
    add_slow_host_kernel,
    add_kernel_over_budget,
    add_slower_steps,
    add_mac_ratio_decrease,
    add_idle_increase,
    add_communication_increase,
    add_ai_cpu_time,
    add_unattributed_time,
    add_series_overflow,
]
ALL = [
    *ON_PROFILER_DATA,
    add_ttk_failures,
    add_missed_windows,
    add_daemon_outage,
    add_backlog,
    add_data_loss,
    add_incomplete_runs,
    add_checkpoint_failures,
    add_unreadable_root,
    add_low_disk_space,
]
