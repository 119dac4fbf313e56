import csv
import random
from collections import Counter

import numpy as np
import pytest
from pytest import approx

from proftail.common.arrays import factorize_keys
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.parsers.msprof.harness import IncrementalRun
from tests.support.daemon import Metrics
from tests.support.in_memory import find_runs, load_files
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path

WITH_KERNELS = (
    *("310b-lpnorm-shapes", "910b-ascendc-matmul", "910b-ascendc-matmul-long", "910b-eye-shapes"),
    *("910b-pypto-mix", "910b-spmm-l2cache", "910b-torch-add-multislice"),
)


class CallCollector:
    def __init__(self):
        self.calls, self.micros, self.rows = Counter(), Counter(), Counter()

    def add_output(self, output):
        for host_calls in output.host_calls:
            for api, (count, time_ns) in host_calls.sums.items():
                self.calls[api] += count
                self.micros[api] += time_ns / 1000
            rows = host_calls.get_intervals()
            self.rows.update(rows.apis[number] for number in rows.api.tolist())


def read_vendor_totals(capture):
    """Return the vendor's counts and times by API, without the device setup call that old analysers start at 0."""
    with require_shared_path(f"captures/{capture}/expected/api_statistic.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if float(row["Time(us)"]) < 1e9]
    return [{(row["Level"], row["API Name"]): float(row[column]) for row in rows} for column in ("Count", "Time(us)")]


@pytest.mark.parametrize("capture", [*WITH_KERNELS, "310b-no-node-info", "310b-no-pmu"])
def test_calls_and_times_are_the_vendors(capture):
    actual, (count, micros) = CallCollector(), read_vendor_totals(capture)
    (run,) = find_runs(load_files(require_shared_path(f"captures/{capture}/raw")))
    for output in run.iter_outputs(quiet=True, complete=True):
        actual.add_output(output)
    assert actual.calls == actual.rows == count
    assert actual.micros == approx(micros, abs=0.002, rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_arrival_and_restarts_give_the_same(seed):
    incremental_run = IncrementalRun(load_files(require_shared_path("captures/910b-pypto-mix/raw")))
    incremental_run.collector, rng = CallCollector(), random.Random(seed)
    while incremental_run.undelivered:
        incremental_run.deliver_stream(rng.choice(list(incremental_run.undelivered)), rng.randint(1, 30_000))
        incremental_run.parse_available(restart=rng.random() < 0.2)
    assert incremental_run.parse_available(quiet=True, complete=True).calls == read_vendor_totals("910b-pypto-mix")[0]


def test_without_its_dictionary_a_call_counts_as_unknown():
    incremental_run = IncrementalRun(load_files(require_shared_path("captures/910b-pypto-mix/raw")))
    incremental_run.collector = CallCollector()
    incremental_run.deliver_all_except("type_info_dic")
    assert not incremental_run.parse_available().calls
    actual = incremental_run.parse_available(quiet=True, complete=True).calls
    assert set(actual) == {("acl", "unknown"), ("node", "unknown")}
    assert actual.total() == sum(read_vendor_totals("910b-pypto-mix")[0].values())


def test_report_and_metrics_have_the_calls_of_an_irregular_job(tmp_path):
    job = Job(devices=2, kernels=20, run_per_rank=True, tidy=False)
    expected = write_capture(tmp_path, job, kernels=3000).get_host_calls()
    rows = run_command("report", tmp_path, "--format", "json").get_json()["host_calls"]
    actual = {(row["level"], row["api"]): (row["calls"], row["total_seconds"]) for row in rows}
    assert actual == {api: approx(tuple(total), rel=0.01) for api, total in expected.items()}
    metrics = Metrics(run_command("report", tmp_path, "--format", "prometheus").out)
    for (level, api), totals in actual.items():
        names = "npu_host_calls_total", "npu_host_time_seconds_total"
        assert tuple(metrics.sum_samples(name, level=level, api=api) for name in names) == totals


def test_a_database_beside_its_raw_data_adds_no_calls():
    rows = run_command("report", require_shared_path("captures/910b-pypto-mix"), "--format", "json").get_json()
    actual = {(row["level"], row["api"]): row["calls"] for row in rows["host_calls"]}
    assert actual == read_vendor_totals("910b-pypto-mix")[0]


def test_factorize_keys_handles_hash_collisions():
    keys = np.random.default_rng(0).integers(0, 5000, 20_000) ** 3
    first, group = factorize_keys(keys)
    assert (keys[first][group] == keys).all()
    assert len(first) == len(set(keys.tolist()))
