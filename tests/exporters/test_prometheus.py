"""To accept a changed scrape: UPDATE_GOLDEN=1 pytest tests/exporters/test_prometheus.py"""

import csv
import math
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from deploy.generator.reference import list_declared_metrics
from proftail.aggregation.core.metric_family import MetricFamily
from proftail.exporters.prometheus import FamilyCollector, PrometheusRenderer, render_families
from tests.aggregation.harness import AggregatorHarness
from tests.support.daemon import Daemon, run_proftail
from tests.support.requirements import require_program

GOLDEN = Path(__file__).with_name("golden_scrape.txt")
HEADER = (
    "Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Block Dim,"
    "Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats,"
    "aicore_time(us),aic_total_cycles,aic_mac_ratio,aic_mte2_ratio,cube_utilization(%)"
)
TENSORS = ['"64,32;32,16"', "FLOAT16;FLOAT16", "ND;ND", '"64,16"', "FLOAT", "ND"]
NO_COUNTERS = ["N/A"] * 5
STEPS = 100


def write_job(directory):
    """Write two bursts, an hour apart, on two devices. In the second, device 1's matmul takes 1.5 times as long."""
    with (directory / "kernel_details.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(HEADER.split(","))
        for step in range(2 * STEPS):
            for device in (0, 1):
                start_us = 1_700_000_000_000_000 + step // STEPS * 3_600_000_000 + step * 1000
                matmul = 150 if device and step >= STEPS else 100
                rows = [
                    ["aclnnMm_MatMul_MatMulV2", "MatMulV2", "AI_CORE", start_us, matmul, 20],
                    [f"Mul{step}", "Mul", "AI_VECTOR_CORE", start_us + 200, 4, 40],
                    [f"hcom_allReduce__7_{step}_1", "hcom_allReduce_", "HCCL", start_us + 300, 50, 0],
                ]
                writer.writerow([step, device, *rows[0], *TENSORS, 90, 3_240_000, 0.8, 0.6, 90])
                writer.writerow([step, device, *rows[1], *TENSORS, *NO_COUNTERS])
                writer.writerow([step, device, *rows[2], *["N/A"] * 6, *NO_COUNTERS])


def is_fully_counted(metrics):
    """Return whether the job is fully counted. Steps and the time split are finalized last."""
    exposed = metrics.sum_samples("npu_device_communication_seconds_total")
    return metrics.sum_samples("npu_steps_total") == 4 * STEPS and exposed > (4 * STEPS - 0.5) * 50e-6


def get_stable_lines(text):
    """Return the `npu_*` lines. The daemon's self-metrics are omitted, as they contain versions, ages and sizes."""
    return [line for line in text.splitlines() if re.match(r"(# \w+ )?npu_", line)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    write_job(directory)
    return directory


@pytest.fixture(scope="module")
def scrape(job, tmp_path_factory):
    with Daemon(job, "--settle-time", "0.1s", "--state-dir", tmp_path_factory.mktemp("s")) as daemon:
        return daemon.scrape_until(is_fully_counted)


def test_the_scrape_equals_the_golden_one(scrape):
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text("\n".join([*get_stable_lines(scrape.text), ""]))
    assert get_stable_lines(scrape.text) == GOLDEN.read_text().splitlines()


def test_report_prints_the_same(job):
    printed = run_proftail("report", "--format", "prometheus", job).stdout
    assert get_stable_lines(printed) == GOLDEN.read_text().splitlines()


@pytest.mark.parametrize(
    ("metric", "labels", "expected"),
    [
        ("npu_kernel_calls_total", {}, 800),
        ("npu_kernel_time_seconds_total", {}, (300 * 100 + 100 * 150 + 400 * 4) / 1e6),
        ("npu_kernel_time_seconds_total", {"kernel": "Mul"}, 400 * 4e-6),
        ("npu_kernel_tensor_bytes_total", {"direction": "input"}, 800 * (64 * 32 + 32 * 16) * 2),
        ("npu_kernel_tensor_bytes_total", {"direction": "output"}, 800 * 64 * 16 * 4),
        ("npu_kernel_latency_avg_seconds", {"device": 1, "op_type": "MatMulV2"}, 150e-6),
        ("npu_kernel_slowdown_ratio", {"device": 1, "op_type": "MatMulV2"}, 1.5),
        ("npu_kernel_memory_bound_ratio", {"device": 0}, 0.6 / 0.8),
        ("npu_kernel_cube_utilization_ratio", {"device": 0}, 0.9),
        ("npu_op_duration_seconds_bucket", {"le": "0.0001"}, 700),
        ("npu_op_duration_seconds_count", {}, 800),
        ("npu_collective_time_seconds_total", {}, 400 * 50e-6),
        ("npu_device_communication_seconds_total", {}, 400 * 50e-6),
        ("npu_device_slowdown_ratio", {"device": 1}, 154 / 104),
        ("npu_device_straggler_ratio", {"device": 1}, 154 / 104),
    ],
)
def test_metric_values_match_the_job(scrape, metric, labels, expected):
    assert scrape.sum_samples(metric, **labels) == pytest.approx(expected, rel=1e-5)


def test_promtool_reports_no_problems(scrape):
    command = [require_program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=scrape.text, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_scrape_contains_only_declared_metrics(scrape):
    declared = {family.name: family.kind for family in list_declared_metrics()}
    served = re.findall(r"^# TYPE ((?:npu|proftail)_\w+) (\w+)", scrape.text, re.MULTILINE)
    assert len(served) > 40 and set(served) <= declared.items()


def parse_samples(text):
    families = text_string_to_metric_families(text)
    return [(s.name, s.labels, s.value) for family in families for s in family.samples]


def test_special_characters_are_escaped_and_the_collector_gives_the_same_samples():
    name = 'aclnn"} 1\nfake{a="\\'
    harness, registry = AggregatorHarness(), CollectorRegistry()
    harness.add_executions([name, "aclnn\x1b\udc80"], 3, workload=name)
    assert set(harness.get_values_by_label("kernel", "npu_kernel_calls_total")) == {name, r"aclnn\x1b\udc80"}
    parsed = parse_samples(harness.render_metrics())
    assert {labels.get("workload") for _, labels, _ in parsed} == {name, None}
    registry.register(FamilyCollector(harness.build_snapshot().families))
    assert parse_samples(generate_latest(registry).decode()) == parsed


def test_samples_can_be_filtered_by_name(job):
    names = {"npu_kernel_calls_total", "npu_op_duration_seconds_sum", "npu_device_busy_ratio"}
    with Daemon(job, "--settle-time", "0.1s") as daemon:
        full_scrape = daemon.scrape_until(is_fully_counted)
        query = "&".join(f"name[]={name}" for name in [*names, "absent"])
        with urllib.request.urlopen(f"{daemon.url}/metrics?{query}") as response:
            filtered = parse_samples(response.read().decode())
    expected = [sample for sample in parse_samples(full_scrape.text) if sample[0] in names]
    assert len(filtered) == 8 and all(sample in expected for sample in filtered)


def test_cached_text_reflects_every_change():
    renderer = PrometheusRenderer()
    for values in ({"a": 1, "b": 2}, {"a": 1, "b": 3.5}, {"b": math.inf}, {}, {"c": math.nan}):
        series = [(key,) for key in values]
        families = [MetricFamily("m", "gauge", "Help.", ("key",), series, list(values.values()))]
        assert renderer.render_families(families) == render_families(families)
    assert render_families(families).endswith(b'm{key="c"} NaN\n')
