"""Tests which runs belong to one physical device, and which devices are comparable."""

import json
import random
from dataclasses import asdict
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from proftail.aggregation.live.device import MAX_PHYSICAL_DEVICES
from proftail.aggregation.live.ingestion import BatchIngestor
from proftail.exporters.http.conversion import encode_response
from tests.aggregation.harness import HOUR, AggregatorHarness, build_batch

PEERS = "npu_device_straggler_ratio"
SLOWDOWN = "npu_device_slowdown_ratio"
FULL_VARIANT = {"cube_cores": 24, "vector_cores": 48, "rated_mhz": 1800}
REDUCED_VARIANT = {"cube_cores": 20, "vector_cores": 40, "rated_mhz": 1650}


def add_pod_burst(harness, pod, micros, hour, job="train", namespace="ml", **overrides):
    labels = (("job_id", job), ("namespace", namespace), ("pod", pod))
    overrides |= {"run": f"{pod}-{hour}", "labels": labels, "facts": {"hostname": pod}}
    harness.add_burst(dict.fromkeys("ABC", micros), hour, **overrides)


def test_jobs_with_same_name_in_two_namespaces_are_not_peers():
    harness = AggregatorHarness()
    add_pod_burst(harness, "a", 100, 0, namespace="one")
    add_pod_burst(harness, "b", 150, 0, namespace="two", device=1)
    assert not harness.get_samples(PEERS)


@pytest.mark.parametrize("offset_hours", [0, 0.5])
def test_pods_that_both_record_device_0_are_evaluated_separately(offset_hours):
    harness = AggregatorHarness()
    for hour in range(5):
        add_pod_burst(harness, "a", 130 if hour > 2 else 100, hour, job="a")
        add_pod_burst(harness, "b", 100, hour + offset_hours, job="b")
        harness.expire_series()
        harness.restart_aggregator()
    assert harness.get_values_by_label("device", SLOWDOWN) == pytest.approx({"0": 1.3, "0/1": 1}, abs=0.02)
    assert harness.get_values_by_label("device", "npu_device_slow_windows") == {"0": 2, "0/1": 0}
    assert harness.sum_values("npu_device_kernel_calls_total") == 10 * 360
    latencies = harness.get_values_by_label("device", "npu_kernel_latency_avg_seconds", kernel="A")
    assert latencies == pytest.approx({"0": 130e-6, "0/1": 100e-6}, rel=0.01)
    (finding,) = harness.list_findings()
    assert finding.text.endswith("in pod a")


def test_pods_of_one_job_are_peers_though_they_share_a_device_id():
    harness = AggregatorHarness()
    for pod, micros in {"a": 100, "b": 130, "c": 100}.items():
        add_pod_burst(harness, pod, micros, 0)
    assert harness.get_value(PEERS, device="0/1") == pytest.approx(1.3, abs=0.01)
    assert harness.get_values_by_label("pod", "npu_verdict_windows") == {"b": 1}


def test_a_healthy_pod_that_replaces_a_slow_one_ends_the_verdict_at_once():
    harness = AggregatorHarness()
    for hour, micros in enumerate([100, 130, 130]):
        add_pod_burst(harness, "a", micros, hour)
    add_pod_burst(harness, "b", 100, 2 + 60 / HOUR)
    assert not harness.build_snapshot().list_verdicts() and not harness.get_samples(PEERS)


def test_a_straggler_is_counted_across_restarts_of_its_job():
    harness = AggregatorHarness()
    for hour in range(1, MAX_PHYSICAL_DEVICES + 5):
        for device, micros in enumerate([100, 107]):
            add_pod_burst(harness, f"pod-{hour}", micros, hour, job=str(hour), device=device)
        assert harness.get_values_by_label("device", "npu_device_straggler_windows") == {"0": 0, "1": hour}
    saved = harness.aggregator.save_state()["host"]
    assert {len(device["cards"]) for device in saved["devices"].values()} == {MAX_PHYSICAL_DEVICES}
    assert [len(group["learners"]) for group in saved["baselines"]["pools"].values()] == [2]


@pytest.mark.parametrize(
    ("first", "second", "is_compatible"),
    [(FULL_VARIANT, REDUCED_VARIANT, False), ({}, REDUCED_VARIANT, True), (FULL_VARIANT, {}, True)],
)
def test_variants_share_neither_baselines_nor_peers_but_an_unknown_one_matches(first, second, is_compatible):
    harness = AggregatorHarness()
    harness.add_burst({"A": 100}, 0, facts=first)
    harness.add_burst({"A": 100}, 1, facts=first)
    harness.add_burst({"A": 130}, 1, facts=second, device=1)
    expected = pytest.approx(1.3, abs=0.01) if is_compatible else None
    for metric in (PEERS, SLOWDOWN, "npu_device_drift_ratio"):
        assert harness.get_value(metric, device="1") == expected
    assert harness.get_values_by_label("device", "npu_run_info", chip="910B").keys() == {"0", "1"}


def test_failed_first_batch_does_not_affect_other_devices(monkeypatch):
    harness = AggregatorHarness()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(BatchIngestor, "ingest_batch", Mock(side_effect=MemoryError))
        harness.add_burst({"A": 100}, 0)
    harness.add_burst({"A": 100}, 0, device=1)
    harness.expire_series()
    assert harness.get_values_by_label("device", "npu_device_kernel_calls_total") == {"1": 120}


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_pods_clocks_and_commands_keeps_the_counts_and_the_schema(seed):
    rng, harness, calls, hour = random.Random(seed), AggregatorHarness(), 0, 48.0
    for _ in range(25):
        hour += rng.choice([0, 0.02, 0.02, 1, 1, -0.5])
        harness.now = hour * HOUR + rng.choice([0, 0, 0, -HOUR])  # Or the data is in the future.
        facts = {"hostname": rng.choice(["", "a", "b"])} | rng.choice([{}, FULL_VARIANT, REDUCED_VARIANT])
        count = rng.choice([1, 150])
        batch = build_batch(
            [rng.choice(["A", "PagedAttention", "MatmulAllReduce"])] * count,
            rng.choice([0, 100, 100, 150]),
            hour * HOUR,
            device=rng.randrange(2),
            shape=rng.randrange(2),
            facts=facts,
            blocks=np.full(count, rng.choice([8, 8, 16])),
        )
        harness.add_batch(batch, run=rng.choice("xyz"))
        calls += count
        aggregator = harness.aggregator
        commands = [harness.restart_aggregator, harness.expire_series, partial(aggregator.end_run, "x")]
        if rows := aggregator.list_baselines():
            commands += [
                partial(aggregator.accept_baselines, "job", rows[0]["kernel"]),
                partial(aggregator.import_baselines, aggregator.export_baselines()),
            ]
        rng.choice(commands)()
        assert harness.sum_values("npu_device_kernel_calls_total") == calls
    snapshot = harness.build_snapshot()
    details = [snapshot.get_kernel_drill_down("job", kernel.device, kernel.id) for kernel in snapshot.list_kernels()]
    json.dumps(
        [*map(asdict, details), *map(json.loads, map(encode_response, harness.list_findings()))], allow_nan=False
    )
    calls = harness.sum_values("npu_kernel_calls_total")
    harness.restart_aggregator()  # Loading validates the stored types.
    assert harness.sum_values("npu_kernel_calls_total") == calls
