"""Ten seconds of profiling per hour, through the simulator, parser, aggregator and shipped rules.

The clock is simulated, so the daemon's default window and the rules' real durations apply.
"""

import shutil
from collections import defaultdict

from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.live.aggregator import Aggregator
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, ShapeShift, SlowDevice, SlowKernel
from tests.deploy.promtool import FIRING, RULES, build_series, expect_samples, run_promtool
from tests.deploy.stack import KERNEL
from tests.support.in_memory import NOW, find_runs, load_files

BURSTS = range(5, 300, 60)  # The minutes in which they arrive.
FIRST_SLOW, SECOND_SLOW, _ = BURSTS[-3:]
LAST_MINUTE = BURSTS[-1] + 10
HOSTS = {
    "regressed": (1, [SlowKernel(KERNEL, 1.3)]),
    "straggling": (3, [SlowDevice(1, 1.3)]),
    "slow": (2, [SlowDevice(0, 1.3), SlowDevice(1, 1.3)]),
    "reshaped": (1, [ShapeShift()]),
    "healthy": (1, []),
}
RULE_EXPRESSIONS = "".join(rule["expr"] for rule in RULES)


def ingest_burst(aggregator, directory, job, now):
    write_capture(directory, job, seconds=10)
    for number, run in enumerate(find_runs(load_files(directory))):
        origin = RunOrigin(f"{job.seed}-{number}", "train")
        run.now = now
        for output in run.iter_outputs(quiet=True, complete=True):
            aggregator.add_output(origin, output, now)
        aggregator.end_run(origin.run_id)
    shutil.rmtree(directory)


def simulate_scrapes(directory, host, devices, faults):
    """Return one host's per-minute series of the metrics that the rules read."""
    aggregator = Aggregator(AggregatorOptions(max_series=2000))
    values = defaultdict(lambda: [None] * (LAST_MINUTE + 1))
    for minute in range(LAST_MINUTE + 1):
        now = NOW + 60 * minute
        if minute in BURSTS:
            job = Job(
                seed=1000 * list(HOSTS).index(host) + minute,
                devices=devices,
                run_per_rank=True,
                kernels=8,
                kernel_rate=300,
                faults=tuple(faults) if minute >= FIRST_SLOW else (),
                start=now - 30,
            )
            ingest_burst(aggregator, directory, job, now)
        aggregator.expire_series(now)
        for family in aggregator.build_snapshot(now).families:
            if family.name + "{" in RULE_EXPRESSIONS:
                epoch = NOW if "timestamp" in family.name else 0  # promtool's time starts at 0.
                for labels, value in zip(family.series, family.values, strict=True):
                    label_pairs = tuple(zip(family.label_names, labels, strict=True))
                    values[family.name, label_pairs][minute] = float(value - epoch)
    target = {"job": "proftail", "instance": host}
    return [
        build_series("up", [1] * (LAST_MINUTE + 1), **target),
        *(build_series(name, samples, **target, **dict(labels)) for (name, labels), samples in values.items()),
    ]


def test_every_fault_fires_one_continuous_alert_from_its_second_burst(tmp_path):
    inputs = [host_series for host in HOSTS for host_series in simulate_scrapes(tmp_path / host, host, *HOSTS[host])]
    pages = [
        {"alertname": "NpuKernelRegression", "instance": "regressed", "device": "0", "kernel": KERNEL},
        {"alertname": "NpuDeviceStraggler", "instance": "straggling", "device": "1"},
        {"alertname": "NpuHostSlow", "instance": "slow"},
    ]
    minutes = LAST_MINUTE - SECOND_SLOW - 1  # A critical alert is pending for two minutes.
    checks = [
        expect_samples(f"count_over_time({FIRING}[1d])", SECOND_SLOW),
        expect_samples(
            "sum by (alertname, instance, device, kernel)"
            ' (count_over_time(ALERTS{alertstate="firing", severity="critical"}[1d]))',
            LAST_MINUTE,
            *((labels, minutes) for labels in pages),
        ),
        expect_samples('count_over_time(ALERTS{instance=~"reshaped|healthy"}[1d])', LAST_MINUTE),
    ]
    run_promtool(tmp_path, inputs, promql_expr_test=checks)
