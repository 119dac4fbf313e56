"""Compares the metrics of real and constructed captures with the vendor's exports of them."""

import csv
import math
from collections import defaultdict

import pytest

from proftail.api.exposition import render_metrics
from proftail.api.input import ProfileInput
from proftail.config.settings import Settings
from tests.support.daemon import Metrics
from tests.support.requirements import require_shared_path

CORES = {"aic_": "cube", "aiv_": "vector", "": "unified"}
PIPES = ("mac", "vec", "scalar", "mte1", "mte2", "mte3", "fixpipe")
WITH_COUNTERS = [
    "captures/310b-lpnorm-shapes",
    "captures/910b-ascendc-matmul",
    "captures/910b-ascendc-matmul-long",
    "captures/910b-pypto-mix",
    "captures/910b-spmm-l2cache",
    "captures/910b-torch-add-multislice",
    "constructed/310p-hwts",
    "constructed/910a-hwts",
    "constructed/910b-ge-graph",
    "constructed/950-eager",
]


def render_profile_metrics(path):
    settings = Settings()
    return Metrics(render_metrics(ProfileInput([path], settings))[0].decode())


def read_vendor_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def compute_weighted_mean(rows, column, weight):
    total = sum(float(row[weight]) for row in rows)
    return sum(float(row[column]) * float(row[weight]) for row in rows) / total if total else None


def compute_pipe_ratios(rows):
    """Return the vendor's ratios by core and pipe, weighted by its cycle counts."""
    ratios = {
        (core, pipe): compute_weighted_mean(rows, column, f"{prefix}total_cycles")
        for prefix, core in CORES.items()
        for pipe in PIPES
        for column in (f"{prefix}{pipe}_ratio", f"{prefix}{pipe}_exe_ratio")
        if column in rows[0]
    }
    return {key: ratio for key, ratio in ratios.items() if ratio is not None}


@pytest.mark.parametrize("source", ["raw", "expected/op_summary.csv"])
@pytest.mark.parametrize("capture", WITH_COUNTERS)
def test_counter_gauges_agree_with_the_vendors_columns(capture, source):
    metrics, kernels = render_profile_metrics(require_shared_path(f"{capture}/{source}")), defaultdict(list)
    for row in read_vendor_rows(require_shared_path(f"{capture}/expected/op_summary.csv")):
        if row["aicore_time(us)"] != "N/A":
            kernels[row["OP Type"], row["Task Type"]].append(row)
    checked = 0
    for (op_type, task_type), rows in kernels.items():
        labels = {"op_type": op_type, "task_type": task_type} if len(kernels) > 1 else {}
        expected = compute_pipe_ratios(rows)
        samples = metrics.get_samples("npu_kernel_pipe_ratio", **labels)
        actual = {
            (pipe_sample.labels["core"], pipe_sample.labels["pipe"]): pipe_sample.value for pipe_sample in samples
        }
        assert actual == pytest.approx(expected, abs=0.0006)
        if not expected:
            continue
        checked += 1
        mte2, compute = (
            max(ratio for (_, pipe), ratio in expected.items() if pipe in pipes)
            for pipes in (("mte2",), ("mac", "vec"))
        )
        bound = metrics.sum_samples("npu_kernel_memory_bound_ratio", **labels)
        assert bound * compute == pytest.approx(mte2 * (compute > 0), abs=0.0006 * (1 + bound))
        if "cube_utilization(%)" in rows[0]:
            percent = compute_weighted_mean(rows, "cube_utilization(%)", "Task Duration(us)")
            (sample,) = metrics.get_samples("npu_kernel_cube_utilization_ratio", **labels)
            assert sample.value == pytest.approx(percent / 100, abs=0.0006)
    assert checked


@pytest.mark.parametrize("capture", ["910b-torch-qwen", "910b-eye-shapes"])
def test_counters_that_are_missing_or_impossible_give_no_gauges(capture):
    text = render_profile_metrics(require_shared_path(f"captures/{capture}/raw")).text
    assert "npu_kernel_latency_p99_seconds" in text
    assert not any(name in text for name in ("pipe_ratio", "cube_utilization", "memory_bound"))


def test_qwens_latencies_are_those_of_the_vendors_rows():
    metrics, durations = render_profile_metrics(require_shared_path("captures/910b-torch-qwen/raw")), defaultdict(list)
    for row in read_vendor_rows(require_shared_path("captures/910b-torch-qwen/expected/op_summary.csv")):
        durations[row["Name"]].append(float(row["Duration(us)"]) / 1e6)
    expectations = {
        "calls_total": (len, 0),
        "time_seconds_total": (sum, 1e-3),
        "latency_max_seconds": (max, 1e-3),
        "latency_p50_seconds": (lambda d: sorted(d)[math.ceil(len(d) / 2) - 1], 0.01),
        "latency_p99_seconds": (lambda d: sorted(d)[math.ceil(len(d) * 99 / 100) - 1], 0.01),
    }
    for metric, (statistic, tolerance) in expectations.items():
        expected = {name: statistic(kernel_durations) for name, kernel_durations in durations.items()}
        assert metrics.sum_by_label("kernel", f"npu_kernel_{metric}") == pytest.approx(expected, tolerance)


def test_295_op_names_normalize_to_their_op_types_with_the_same_totals():
    directory = require_shared_path("exports/torch-level1-unified-core")
    rows, metrics = read_vendor_rows(next(directory.rglob("*.csv"))), render_profile_metrics(directory)
    rows = [row for row in rows if not row["Name"].startswith("hcom_")]
    calls = metrics.sum_by_label("kernel", "npu_kernel_calls_total")
    assert len({row["Name"] for row in rows}) == 295
    assert set(calls) == {row["Type"] for row in rows}
    assert sum(calls.values()) == len(rows)
    seconds = sum(float(row["Duration(us)"]) for row in rows) / 1e6
    assert metrics.sum_samples("npu_kernel_time_seconds_total") == pytest.approx(seconds)
