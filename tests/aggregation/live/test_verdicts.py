"""Tests a verdict's evidence, its attribution to a kernel or device, and the changes that it reports."""

from dataclasses import replace

import numpy as np
import pytest

from proftail.parsers.batch import CounterKey, ExecutionKind, Op
from proftail.parsers.roles import KernelRole
from proftail.parsers.tensors import Tensor
from tests.aggregation.harness import HOUR, AggregatorHarness, build_batch, generate_names, select_batch_rows

ATTENTION, EXPERTS, DISPATCH = "PagedAttention", "GroupedMatmul", "MoeDistributeDispatchV2"
OLD = {"facts": {"cann_version": "8.2", "driver_version": "24", "hostname": "a"}}
NEW = {"facts": {"cann_version": "8.3", "driver_version": "25", "hostname": "b"}}


def list_attributions(harness, against="baseline"):
    return [(verdict.kernel, verdict.evidence) for verdict in harness.list_verdicts(against)]


def test_without_shapes_doubled_batch_size_is_weak_evidence():
    harness = AggregatorHarness()
    for hour, micros in enumerate([100, 200, 200]):
        harness.add_burst(dict.fromkeys(generate_names(3), micros), hour, shape=0)
    (finding,) = harness.list_findings()
    assert "same shapes" not in finding.text and "shapes are not recorded" in finding.text
    assert {labels["evidence"] for labels, _ in harness.get_samples("npu_verdict_windows")} == {"no_shapes"}
    assert not harness.get_samples("npu_signature_time_ratio")


def test_growing_contexts_are_weak_evidence_and_no_device_slowdown():
    harness = AggregatorHarness()
    for hour, micros in enumerate([100, 300]):
        harness.add_burst({"aclnnA": 100, ATTENTION: micros}, hour)
    assert harness.get_value("npu_device_slowdown_ratio") == pytest.approx(1, abs=0.01)
    assert list_attributions(harness) == [(ATTENTION, "varying_work")]
    assert "same shapes" not in harness.list_findings()[0].text


def test_waiting_kernels_are_counted_but_never_evaluated():
    harness = AggregatorHarness()
    for hour, micros in enumerate([100, 900]):
        harness.add_burst({"aclnnA": 100, DISPATCH: micros}, hour)
    assert not harness.build_snapshot().list_verdicts()
    assert harness.get_values_by_label("kernel", "npu_kernel_slowdown_ratio").keys() == {"aclnnA"}
    assert harness.get_values_by_label("kernel", "npu_signature_latency_seconds").keys() == {"aclnnA"}
    assert harness.get_values_by_label("kernel", "npu_kernel_role_info", role="waiting") == {DISPATCH: 1}
    assert harness.get_value("npu_device_baseline_coverage_ratio") == 1
    waited = harness.get_value("npu_kernel_time_seconds_total", kernel=DISPATCH)
    assert harness.get_value("npu_device_waiting_seconds_total") == waited == pytest.approx(0.12, rel=0.01)


def test_roles_option_extends_the_role_table():
    harness = AggregatorHarness(roles=((KernelRole.WAITING, "my_exchange"), (KernelRole.COLLECTIVE, "MyRing*")))
    for hour, micros in enumerate([100, 900]):
        harness.add_burst({"aclnnA": 100, "MyExchange": micros, "MyRingKernel": micros}, hour)
    assert not harness.build_snapshot().list_verdicts()
    assert harness.get_values_by_label("kernel", "npu_kernel_calls_total").keys() == {"aclnnA", "MyExchange"}


@pytest.mark.parametrize(("shape", "evidence"), [(1, "same_shapes"), (0, "same_step")])
def test_the_slow_rank_is_named_and_not_one_that_waits_or_has_busy_experts(shape, evidence):
    harness = AggregatorHarness()
    for device, (kernel_micros, experts, wait) in enumerate([(100, 200, 30), (110, 110, 10), (100, 90, 300)]):
        micros_by_kernel = {"aclnnA": kernel_micros, EXPERTS: experts, DISPATCH: wait}
        harness.add_burst(micros_by_kernel, 0, device=device, shape=shape)
    (verdict,) = harness.list_verdicts("peers")
    assert (verdict.device, verdict.evidence, round(verdict.ratio, 2)) == ("1", evidence, 1.1)


def test_replicas_with_their_own_load_are_not_in_the_same_step():
    harness = AggregatorHarness()
    for device, (micros, calls) in enumerate([(100, 200), (100, 200), (200, 100), (200, 100)]):
        harness.add_burst({"aclnnA": micros}, 0, calls, device=device, shape=0)
    assert list_attributions(harness, "peers") == [("", "no_shapes")] * 2


def test_a_device_that_is_evenly_12_percent_slower_is_the_cause():
    harness = AggregatorHarness()
    for hour, micros in enumerate([100, 112.5, 112.5]):
        harness.add_burst(dict.fromkeys(generate_names(8), micros), hour)
    assert harness.get_values_by_label("kernel", "npu_verdict_windows", against="baseline") == {"": 2}


def test_decaying_kernel_slowdown_is_not_attributed_to_the_device():
    harness, others, attributed_kernels = AggregatorHarness(), dict.fromkeys(generate_names(6), 10), []
    for hour, micros in enumerate([1000, 1200, 1200, 1075, 1000]):
        harness.add_burst(others | {"aclnnCube": micros}, hour)
        attributed_kernels.append([verdict.kernel for verdict in harness.list_verdicts()])
    assert attributed_kernels == [[], ["aclnnCube"], ["aclnnCube"], ["aclnnCube"], []]


@pytest.mark.parametrize("bound_micros", [100, 2000])
def test_throttling_is_attributed_to_the_device_even_if_few_kernels_slow_down(bound_micros):
    harness, others = AggregatorHarness(), dict.fromkeys(generate_names(6), 100)
    harness.add_burst(others | {"aclnnCube": bound_micros}, 0, core_hertz=1.8e9)
    harness.add_burst(others | {"aclnnCube": bound_micros * 1.25}, 1, core_hertz=1.44e9)
    (finding,) = harness.list_findings()
    assert finding.kind == "device" and "core clock 1800 MHz to 1440 MHz" in finding.explanation
    assert harness.get_value("npu_device_frequency_hertz") == 1.44e9


def test_a_verdict_says_what_changed_what_it_costs_and_how_to_compare():
    harness = AggregatorHarness()
    for hour in range(3):
        labels = (("job_id", "7"), ("namespace", "ml"), ("pod", "a"))
        harness.add_burst({"aclnnA": 100, "aclnnB": 50}, hour, labels=labels, **OLD)
    for hour in range(3, 9):
        labels = (("job_id", "8"), ("namespace", "ml"), ("pod", "b"))
        harness.add_burst({"aclnnA": 150, "aclnnB": 50}, hour, labels=labels, **NEW)
        harness.restart_aggregator()
    (slow,), (drifted,) = harness.list_verdicts(), harness.list_verdicts("reference")
    changed = "CANN 8.2 to 8.3; driver 24 to 25; job_id 7 to 8; pod a to b"
    assert (slow.kernel, slow.windows) == (drifted.kernel, drifted.windows) == ("aclnnA", 6)
    assert harness.get_values_by_label("against", "npu_verdict_info", changed=changed).keys() == {
        "baseline",
        "reference",
    }
    assert slow.compare == "proftail compare /data/run-2-0 /data/run-8-0"
    assert drifted.compare == "proftail compare /data/run-0-0 /data/run-8-0"
    assert {"/data/run-0-0", "/data/run-2-0"} <= harness.aggregator.get_cited_run_paths()
    values = drifted.before_seconds, drifted.after_seconds, drifted.lost_ratio
    assert values == pytest.approx((100e-6, 150e-6, 0.25), rel=0.01)
    assert harness.get_value("npu_verdict_windows", against="baseline", pod="b", namespace="ml") == 6


def test_finding_reports_that_no_known_metadata_changed():
    harness = AggregatorHarness()
    harness.add_burst({"aclnnA": 100}, 0, **OLD)
    harness.add_burst({"aclnnA": 150}, 1, facts={"hostname": "a"})
    assert harness.list_findings()[0].explanation.endswith("Changed: nothing known.")


def test_cheap_kernel_keeps_the_metadata_of_its_last_good_run():
    harness, costly = AggregatorHarness(), dict.fromkeys(generate_names(80), 100)
    for hour, (micros, facts) in enumerate([(2, OLD), (4, NEW), (4, NEW), (4, NEW)]):
        harness.add_burst(costly | {"aclnnCheap": micros}, hour, **facts)
    assert harness.list_verdicts()[0].changes[0] == ("CANN", "8.2", "8.3")


def test_metadata_that_arrives_after_the_kernels_is_applied():
    harness = AggregatorHarness()
    for hour, (micros, version) in enumerate([(100, "8.2"), (150, "8.3")]):
        for minute in (0, 10):  # So the first executions are sampled before the run stops.
            harness.add_executions(["aclnnA"] * 200, micros, start_seconds=hour * HOUR + minute * 60, run=version)
        late = build_batch("aclnnA", 1, facts={"cann_version": version, "rank": 3}, core_hertz=1.8e9)
        harness.aggregator.end_run(version)
        harness.add_batch(select_batch_rows(late, slice(0)), run=version)
    assert harness.get_value("npu_run_info", cann_version="8.3", rank="3") == 1
    assert harness.get_value("npu_device_frequency_hertz") == 1.8e9
    assert {verdict.changed for verdict in harness.build_snapshot().list_verdicts()} == {"CANN 8.2 to 8.3"}


def test_a_groups_name_comes_after_its_collectives():
    harness = AggregatorHarness()
    harness.add_executions(Op(ExecutionKind.COLLECTIVE, "hcom_allReduce_", group="503"), 10)
    late = build_batch("aclnnA", 1, facts={"group_names": (("503", "tp"), ("7", "unused"))})
    harness.add_batch(select_batch_rows(late, slice(0)))
    harness.restart_aggregator()
    assert harness.get_values_by_label("name", "npu_collective_group_info", group="503") == {"tp": 1}
    assert len(harness.get_samples("npu_collective_group_info")) == 1


def build_tiled_batch(micros, hour, blocks, layout, mte2):
    batch = build_batch(["aclnnA"] * 200, micros, hour * HOUR, shape=1 + (layout == "NZ"))
    return replace(
        batch,
        blocks=np.full(200, blocks),
        operands=lambda key: (Tensor(False, layout, "FLOAT16", (64, 64)),),
        counters={
            CounterKey("pipe", "cube", "mte2"): (np.full(200, mte2), np.ones(200)),
            CounterKey("pipe", "cube", "mac"): (np.full(200, 1.3 - mte2), np.ones(200)),
        },
    )


def test_kernel_with_new_blocks_and_formats_is_compared_with_its_old_signature():
    harness = AggregatorHarness()
    for hour, tiling in enumerate([(24, "ND", 0.4), *[(12, "NZ", 0.7)] * 3]):
        harness.now = hour * HOUR
        harness.add_batch(build_tiled_batch(150 if hour else 100, hour, *tiling), run=str(hour))
    changed = "block count 24 to 12; formats ND to NZ; cube mte2 pipe 40% to 70%"
    assert [(verdict.windows, verdict.changed) for verdict in harness.build_snapshot().list_verdicts()] == [
        (3, changed)
    ] * 2
    assert harness.get_value("npu_kernel_drift_ratio") == 1.5


def test_concurrent_second_tiling_is_not_compared_with_the_first():
    harness = AggregatorHarness()
    for hour in range(3):
        harness.now = hour * HOUR
        harness.add_batch(build_tiled_batch(100, hour, 24, "ND", 0.4))
        if hour:
            harness.add_batch(build_tiled_batch(500, hour, 12, "NZ", 0.4))
        assert not harness.build_snapshot().list_verdicts()


def test_time_ratio_is_published_for_signatures_with_fixed_work():
    harness = AggregatorHarness()
    rated = {"cube_cores": 24, "vector_cores": 48, "rated_mhz": 1800}
    harness.add_burst({"aclnnA": 200, "aclnnB": 100, ATTENTION: 100, DISPATCH: 900}, 0, facts=rated)
    shares = harness.get_values_by_label("kernel", "npu_signature_time_ratio", variant="24c48v-1800MHz")
    assert shares == pytest.approx({"aclnnA": 0.5, "aclnnB": 0.25}, abs=0.01)


def test_verdicts_fit_a_small_budget_and_cover_every_device():
    harness = AggregatorHarness(max_series=2000)
    for hour in range(3):
        for device in range(16):
            micros_by_kernel = {
                n: 100 * (1 + bool(hour) * (1 + 2 * (i % 3 == 0))) for i, n in enumerate(generate_names(12))
            }
            harness.add_burst(micros_by_kernel, hour, device=device)
    assert len(harness.build_snapshot().list_verdicts()) > 100
    assert harness.count_published_series() <= 2000 - 100
    for metric in ("npu_verdict_windows", "npu_verdict_after_seconds"):
        assert len(harness.get_samples(metric, kernel="", against="baseline")) == 16
