"""Measures which shipped alerts fire in a simulated month with ten seconds of profiling per hour.

Run it as `python -m benchmarks.alert_simulation [--seeds 50] [--jobs N] [--only TEXT]`. It requires promtool, and
exits with 1 if
a fault is detected late, its alert resolves early, or there is a false page.
"""

import argparse
import copy
import math
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.alert_evaluation import FiringAlert, ScrapeHistory, find_firing_alerts
from benchmarks.simulated_batches import generate_batches
from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.live.aggregator import Aggregator
from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.parsers.base import ParserOutput
from proftail.simulator.job import Fault, Job, LongerContexts, ShapeShift, SlowDevice, SlowHost, SlowKernel
from proftail.simulator.op_catalog import get_catalog

DAY = 24
HOURS = 30 * DAY
BURST_SECONDS = 10
_WEEK = 7 * DAY
_OPTIONS = AggregatorOptions(max_series=2000)
_DENSE = Job(devices=3, kernels=8, kernel_rate=300)
_MOE = replace(_DENSE, experts=True, graph=True, expansion="aicpu")


class SimulatedHost:
    """One simulated host. Its job restarts about every four days, and its daemon about every three."""

    def __init__(self, job: Job, seed: int) -> None:
        rng = random.Random(seed)
        self.job, self.seed, self.hour = job, seed, 0
        self.scrapes = ScrapeHistory(job.start)
        steady = [op for op in get_catalog(job).ops if op.calls_per_step >= 4]
        self.kernel = rng.choice(steady).label
        self.device = rng.randrange(job.devices)
        self._peak_hour = rng.randrange(DAY)
        self._job_restarts = sorted(rng.sample(range(HOURS), 7))
        self._daemon_restarts = set(rng.sample(range(HOURS), 10))
        self._aggregator = Aggregator(_OPTIONS)

    def fork_host(self) -> SimulatedHost:
        """Return an independent copy of this host in its current state."""
        other = copy.copy(self)
        other.scrapes, other._aggregator = copy.deepcopy(self.scrapes), self._create_restored_aggregator()
        return other

    def run_until(self, until: int, faults: Callable[[int], list[Fault]] = lambda _: []) -> SimulatedHost:
        for hour in range(self.hour, until):
            if hour in self._daemon_restarts:
                self._aggregator = self._create_restored_aggregator()
            self._profile_hour(hour, faults(hour))
        self.hour = until
        return self

    def _create_restored_aggregator(self) -> Aggregator:
        aggregator = Aggregator(_OPTIONS)
        aggregator.restore_state(unpack_state(pack_state(self._aggregator.save_state())))
        return aggregator

    def _profile_hour(self, hour: int, faults: list[Fault]) -> None:
        load = (1 + math.cos((hour - self._peak_hour) / DAY * 2 * math.pi)) / 2
        cycles = ShapeShift(0.4 * load), LongerContexts(1 + load), SlowHost(1 + 4 * (1 - load))
        pod = f"pod-{sum(restart <= hour for restart in self._job_restarts)}"
        job = replace(
            self.job,
            seed=self.seed * HOURS + hour,
            start=self.job.start + 3600 * hour,
            hostname=pod,
            faults=(*cycles, *faults),
        )
        now = job.start + 3 * BURST_SECONDS
        owner = (("namespace", "ml"), ("job_id", pod), ("pod", pod))
        origin = RunOrigin(str(hour), "job", owner)
        self._aggregator.add_output(origin, ParserOutput(list(generate_batches(job, BURST_SECONDS))), now)
        self._aggregator.end_run(origin.run_id)
        self._aggregator.expire_series(now)
        self.scrapes.add_snapshot(hour, self._aggregator.build_snapshot(now))


class AlertScenario(NamedTuple):
    """A job and a fault. `onset` is the hour at which the fault begins; it lasts until the month ends."""

    name: str
    job: Job
    onset: int = HOURS
    faults: Callable[[SimulatedHost, int], list[Fault]] = lambda *_: []  # Takes the hours since the onset.
    is_expected_alert: Callable[[SimulatedHost, FiringAlert], bool] = lambda *_: False
    windows: int = 2  # The fault must be reported within this many windows.


def _is_kernel_alert(host: SimulatedHost, alert: FiringAlert) -> bool:
    return alert.kernel == host.kernel


def _is_device_alert(host: SimulatedHost, alert: FiringAlert) -> bool:
    return alert.device == str(host.device) and alert.name != "NpuKernelRegression"


def _create_drift_faults(host: SimulatedHost, hours: int) -> list[Fault]:
    return [SlowDevice(device, 1.01 ** (hours / DAY)) for device in range(host.job.devices)]


_STEP_FAULT_ONSET, _HOURS_TO_15_PERCENT = HOURS - _WEEK - 1, int(DAY * math.log(1.15, 1.01))
SCENARIOS = [
    AlertScenario("Healthy, dense", _DENSE),
    AlertScenario("Healthy, dense, no shapes", replace(_DENSE, level=0)),
    AlertScenario("Healthy, MoE", _MOE),
    AlertScenario("Healthy, MoE, no shapes", replace(_MOE, level=0)),
    AlertScenario(
        "Kernel 17% slower",
        _DENSE,
        _STEP_FAULT_ONSET,
        lambda host, _: [SlowKernel(host.kernel, 1.17)],
        _is_kernel_alert,
    ),
    *(
        AlertScenario(name, job, _STEP_FAULT_ONSET, lambda host, _: [SlowDevice(host.device, 1.07)], _is_device_alert)
        for name, job in (("Device 7% slower, dense", _DENSE), ("Device 7% slower, MoE", _MOE))
    ),
    AlertScenario(
        "Creep of 1% a day",
        _DENSE,
        HOURS - _HOURS_TO_15_PERCENT,
        _create_drift_faults,
        lambda _, alert: alert.name.endswith("Drift"),
        _HOURS_TO_15_PERCENT,
    ),
]


class AlertTrialResult(NamedTuple):
    windows: float  # Until the first alert on the faulty component; infinite if there was none.
    is_firing_at_end: bool  # Whether it fired in the month's last hour.
    false_pages: int
    false_warnings: int


def run_trial(seed: int, only: str) -> dict[str, AlertTrialResult]:
    """Return each scenario's outcome by name. Scenarios with the same job share its fault-free hours."""
    healthy: dict[Job, SimulatedHost] = {}
    hosts = {}
    for scenario in sorted((s for s in SCENARIOS if only in s.name), key=lambda candidate: candidate.onset):
        if scenario.job not in healthy:
            healthy[scenario.job] = SimulatedHost(scenario.job, seed)
        host = healthy[scenario.job].run_until(scenario.onset).fork_host()
        hosts[scenario] = host.run_until(HOURS, lambda hour, s=scenario, host=host: s.faults(host, hour - s.onset))
    fired = find_firing_alerts({s.name: host.scrapes for s, host in hosts.items()}, HOURS)
    return {s.name: _evaluate_alerts(s, host, fired[s.name]) for s, host in hosts.items()}


def _evaluate_alerts(
    scenario: AlertScenario, host: SimulatedHost, fired: dict[FiringAlert, set[int]]
) -> AlertTrialResult:
    reported, false_alerts = set(), {"critical": [], "warning": [], "info": []}
    for alert, hours in fired.items():
        is_expected = scenario.is_expected_alert(host, alert) and alert.severity != "info"
        expected_hours = {hour for hour in hours if is_expected and hour >= scenario.onset}
        reported |= expected_hours
        if hours - expected_hours:
            false_alerts[alert.severity].append(alert)
            if alert.severity != "info":
                print(f"{scenario.name}: {alert} in {sorted(hours - expected_hours)[:5]}", file=sys.stderr)
    windows = min(reported, default=math.inf) - scenario.onset + 1
    return AlertTrialResult(windows, HOURS - 1 in reported, len(false_alerts["critical"]), len(false_alerts["warning"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--jobs", type=int, help="seeds at a time (default: one for each core)")
    parser.add_argument("--only", default="", help="run the scenarios with this in their name")
    args = parser.parse_args()
    scenarios = [scenario for scenario in SCENARIOS if args.only in scenario.name]
    trials = []
    with ProcessPoolExecutor(args.jobs) as pool:
        for outcomes in pool.map(partial(run_trial, only=args.only), range(args.seeds)):
            print(f"Seed {len(trials)}: {outcomes}", file=sys.stderr)
            trials.append(outcomes)
    print("| Scenario | In time | Windows | At the end | False pages | False warnings |")
    print("| --- | --- | --- | --- | --- | --- |")
    failed = False
    for scenario in scenarios:
        windows, firing_at_end, pages, warnings = zip(*(t[scenario.name] for t in trials), strict=True)
        in_time, detection_cells = sum(count <= scenario.windows for count in windows), "| |"
        if scenario.onset < HOURS:
            detection_cells = f"{in_time} of {args.seeds} | {min(windows)} to {max(windows)} | {sum(firing_at_end)}"
            failed |= min(in_time, sum(firing_at_end)) < args.seeds
        print(f"| {scenario.name} | {detection_cells} | {sum(pages)} | {sum(warnings)} |")
        failed |= any(pages)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
