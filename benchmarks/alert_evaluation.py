"""Evaluates the shipped rules with promtool on hourly aggregator snapshots."""

import json
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import yaml

from proftail.aggregation.live.snapshot.model import Snapshot
from tests.support.requirements import REPOSITORY

# Nothing changes between two bursts, so each hour is compressed to two rule evaluations. They span more than a window,
# and the second comes after the `for` duration of a paging alert.
_STEP_MINUTES, _STEPS = 4, 2
_HOUR_SECONDS = 60 * _STEP_MINUTES * _STEPS
_SHIPPED_RULES = yaml.safe_load((REPOSITORY / "deploy/prometheus/proftail.rules.yml").read_text())
(_GROUP,) = (group for group in _SHIPPED_RULES["groups"] if group["name"] == "proftail-latency")
_INPUT_METRICS = set(re.findall(r"(npu_\w+)\{", "".join(rule["expr"] for rule in _GROUP["rules"])))
_LABELS = ("instance", "alertname", "severity", "device", "kernel")


class ScrapeHistory:
    """The series of one host that the rules read, with their values by hour."""

    def __init__(self, start: float) -> None:
        self._start = start
        self.series: dict[tuple[str, tuple], dict[int, float]] = defaultdict(dict)

    def add_snapshot(self, hour: int, snapshot: Snapshot) -> None:
        for family in snapshot.families:
            if family.name in _INPUT_METRICS:
                for labels, value in zip(family.series, family.values, strict=True):
                    if "timestamp" in family.name:
                        value = (value - self._start) // 3600 * _HOUR_SECONDS
                    label_pairs = tuple(zip(family.label_names, labels, strict=True))
                    self.series[family.name, label_pairs][hour] = float(value)


class FiringAlert(NamedTuple):
    name: str
    severity: str
    device: str
    kernel: str


def find_firing_alerts(hosts: dict[str, ScrapeHistory], hours: int) -> dict[str, dict[FiringAlert, set[int]]]:
    """Return, for each host, the hours in which each alert fired. Each host is a separate workload."""
    inputs = [
        {"series": _format_selector(name, labels, host), "values": _format_values(values, hours)}
        for host, scrapes in hosts.items()
        for (name, labels), values in scrapes.series.items()
    ]
    firing_query = f'group by ({", ".join(_LABELS)}) (ALERTS{{alertstate="firing"}})'
    # promtool prints a result only if it differs from the expected one, so expect an empty result.
    checks = [
        {"expr": firing_query, "eval_time": f"{(_STEPS * hour + _STEPS - 1) * _STEP_MINUTES}m"} for hour in range(hours)
    ]
    step = f"{_STEP_MINUTES}m"
    test = {"interval": step, "input_series": inputs, "promql_expr_test": checks}
    rules = [{k: v for k, v in rule.items() if k != "annotations"} for rule in _GROUP["rules"]]
    with tempfile.TemporaryDirectory() as name:
        Path(name, "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
        document = {"rule_files": ["rules.yml"], "evaluation_interval": step, "tests": [test]}
        Path(name, "test.yml").write_text(json.dumps(document))
        command = ["promtool", "test", "rules", "test.yml"]
        process = subprocess.run(command, cwd=name, capture_output=True, text=True)
    text = process.stdout + process.stderr
    results = re.findall(r"time: (\w+),\s+exp: nil\s+got: (.*)", text)
    if "err" in re.sub(r'".*"', "", text) or bool(results) != bool(process.returncode):
        raise RuntimeError(f"promtool: {text[:2000]}")
    alert_hours: dict[str, dict[FiringAlert, set[int]]] = {host: defaultdict(set) for host in hosts}
    for time, samples in results:
        for sample in re.findall(r"\{(.*?)\}", samples):
            labels = dict(re.findall(r'(\w+)="(.*?)"', sample))
            host, *alert = (labels.get(name, "") for name in _LABELS)
            alert_hours[host][FiringAlert(*alert)].add(_parse_duration(time) // _HOUR_SECONDS)
    return alert_hours


def _format_selector(name: str, labels: tuple, host: str) -> str:
    label_values = dict(labels) | {"job": "proftail", "instance": host, "workload": host}
    return name + "{" + ",".join(f"{key}={json.dumps(text)}" for key, text in label_values.items()) + "}"


def _format_values(values: dict[int, float], hours: int) -> str:
    """Format hourly `values` in promtool's series notation, with a staleness marker where they stop."""
    tokens = []
    for hour in range(min(max(values) + 2, hours)):
        missing_token = "stale" if hour - 1 in values else "_"
        tokens += [repr(values[hour])] * _STEPS if hour in values else [missing_token] + ["_"] * (_STEPS - 1)
    return " ".join(tokens)


def _parse_duration(duration: str) -> int:
    units = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(\w)", duration))
