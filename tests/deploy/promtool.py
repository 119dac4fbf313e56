"""Synthetic daemon series with one sample per minute, and `promtool test rules` on the shipped rule files."""

import json
import subprocess
from dataclasses import dataclass, field

import yaml

from tests.support.requirements import REPOSITORY, require_program

FIRING = 'ALERTS{alertstate="firing"}'
RULE_FILES = sorted((REPOSITORY / "deploy/prometheus").glob("*.rules.yml"))
GROUPS = [group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"]]
RULES = [rule for group in GROUPS for rule in group["rules"]]


def format_labels(labels):
    return "{" + ", ".join(f"{key}={json.dumps(value)}" for key, value in labels.items()) + "}"


def build_series(name, values, **labels):
    """Return a promtool input series with one of `values` per minute. None means that the series is absent."""
    tokens = [
        repr(value) if value is not None else "_" if before is None else "stale"
        for before, value in zip([None, *values], values, strict=False)
    ]
    return {"series": name + format_labels(labels), "values": " ".join(tokens)}


def run_promtool(directory, input_series, **checks):
    document = {
        "rule_files": [str(path) for path in RULE_FILES],
        "evaluation_interval": "1m",
        "group_eval_order": [group["name"] for group in GROUPS],
        "tests": [{"interval": "1m", "input_series": input_series, **checks}],
    }
    (directory / "cases.yml").write_text(json.dumps(document))
    command = [require_program("promtool"), "test", "rules", directory / "cases.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def expect_samples(expr, minute, *samples):
    """Return a check that `expr` gives exactly the (labels, value) pairs `samples` at `minute`."""
    return {
        "expr": expr,
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": format_labels(labels), "value": value} for labels, value in samples],
    }


@dataclass
class FakeFleet:
    """Hosts whose data arrives in `arrival_minutes` and is faulty in `fault_minutes`."""

    minutes: int
    arrival_minutes: range
    fault_minutes: range
    outage_minutes: range = range(0)  # Minutes in which no daemon responds.
    data_age: int = 20  # The data's age on arrival, in seconds.
    series: list = field(default_factory=list)

    def add_series(self, name, value_at, host, **labels):
        values = [None if now in self.outage_minutes else value_at(now) for now in range(self.minutes + 1)]
        self.series.append(build_series(name, values, job="proftail", instance=host, **labels))

    def add_scrape_target(self, host, is_up=lambda now: True):
        values = [int(is_up(now) and now not in self.outage_minutes) for now in range(self.minutes + 1)]
        self.series.append(build_series("up", values, job="proftail", instance=host))

    def add_from_data(self, name, value_of, host, **labels):
        """Add a series that starts at the first arrival. `value_of` receives the arrival minutes so far."""

        def get_value(now):
            arrived = [minute for minute in self.arrival_minutes if minute <= now]
            return value_of(arrived) if arrived else None

        self.add_series(name, get_value, host, **labels)

    def add_device(self, host, workload, device="0", **owner):
        return FakeDevice(self, host, {"workload": workload, "device": device}, owner)


@dataclass
class FakeDevice:
    """A device whose every arrival is a burst of ten seconds, eight of them compute."""

    fleet: FakeFleet
    host: str
    labels: dict
    owner: dict

    def __post_init__(self):
        age = self.fleet.data_age
        self._add_series("npu_device_last_kernel_timestamp_seconds", lambda arrivals: 60 * arrivals[-1] - age)
        self.add_gauge("npu_run_info", 1, 1, cann_version="8.3", **self.owner)
        self.add_counter("npu_device_profiled_seconds_total", 10, 10)
        self.add_counter("npu_device_compute_seconds_total", 8, 8)

    def _add_series(self, name, value_of, **labels):
        self.fleet.add_from_data(name, value_of, self.host, **self.labels, **labels)

    def add_gauge(self, name, normal_value, fault_value, **labels):
        self._add_series(
            name, lambda arrivals: fault_value if arrivals[-1] in self.fleet.fault_minutes else normal_value, **labels
        )

    def add_counter(self, name, normal_value, fault_value, **labels):
        def get_total(arrivals):
            return sum(fault_value if minute in self.fleet.fault_minutes else normal_value for minute in arrivals)

        self._add_series(name, get_total, **labels)

    def _count_slow_windows(self, arrivals):
        slow = [minute for minute in arrivals if minute in self.fleet.fault_minutes]
        return len({minute // 5 for minute in slow}) if arrivals[-1] in slow else 0

    def add_verdict(self, against, ratio, evidence="same_shapes", **kernel):
        """Add the verdict series for a 2 ms call that slows by `ratio`. They exist only during the fault."""
        subject = {"against": against, **kernel}
        self._add_series(
            "npu_verdict_windows",
            lambda arrivals: self._count_slow_windows(arrivals) or None,
            evidence=evidence,
            **subject,
            **self.owner,
        )
        self.add_gauge("npu_verdict_before_seconds", None, 0.002, **subject)
        self.add_gauge("npu_verdict_after_seconds", None, 0.002 * ratio, **subject)
        self.add_gauge("npu_verdict_lost_ratio", None, 0.125, **subject)
        texts = {"changed": "CANN 8.2 to 8.3", "compare": "proftail compare a b"}
        self.add_gauge("npu_verdict_info", None, 1, **subject, **texts)

    def add_kernel(self, kernel, ratio=1, seconds=1, against="baseline", **evidence):
        self.add_counter("npu_kernel_time_seconds_total", seconds, seconds * ratio, kernel=kernel)
        if ratio > 1:
            self.add_verdict(against, ratio, kernel=kernel, **evidence)
        if ratio > 1 and against == "baseline":
            self.add_gauge("npu_kernel_slowdown_ratio", 1, ratio, kernel=kernel)
            self._add_series("npu_kernel_slow_windows", self._count_slow_windows, kernel=kernel)

    def add_device_slowdown(self, ratio):
        self.add_verdict("baseline", ratio)
        self.add_kernel("MatMul", ratio + 0.3)
        for kernel in "Add", "Cast", "Mul", "Softmax", "Transpose":
            self.add_kernel(kernel, ratio + 0.2)
