"""Tests drift detection against the reference, and accepting, exporting and importing it."""

import json

import pytest

from tests.aggregation.harness import EPOCH, HOUR, AggregatorHarness

DRIFT = "npu_kernel_drift_ratio"
HEALTHY, SLOW = {"aclnnA": 100, "aclnnB": 100}, {"aclnnA": 130, "aclnnB": 150}


def create_slowed_harness():
    harness = AggregatorHarness()
    for hour, micros_by_kernel in enumerate([HEALTHY, SLOW, SLOW]):
        harness.add_burst(micros_by_kernel, hour, facts={"cann_version": f"8.{hour}"})
    return harness


def test_drift_of_1_percent_per_day_is_reported_before_15_percent_and_persists():
    harness, reported = AggregatorHarness(), []
    for hour in range(0, 30 * 24, 6):
        harness.add_burst(dict.fromkeys("ABC", 100 * 1.01 ** (hour / 24)), hour)
        if [verdict.windows > 1 for verdict in harness.list_verdicts("reference") if not verdict.kernel] == [True]:
            reported.append(hour)
        if hour % 120 == 0:
            harness.restart_aggregator()
    assert 1.1 < 1.01 ** (reported[0] / 24) < 1.12
    assert reported == list(range(reported[0], 30 * 24, 6))
    assert harness.get_value("npu_device_drift_ratio") == pytest.approx(1.01**29.75, abs=0.01)
    assert harness.list_findings()[0].title == "Drift across device 0"


def test_the_reference_keeps_what_the_baseline_has_absorbed():
    harness = AggregatorHarness(baseline_adapt_seconds=2 * HOUR)
    for hour in range(20):
        harness.add_burst({"aclnnA": 117 if hour else 100, "aclnnB": 100}, hour)
    assert not harness.list_verdicts()
    assert [(verdict.kernel, verdict.windows) for verdict in harness.list_verdicts("reference")] == [("aclnnA", 19)]


def test_a_drift_outlasts_a_pause_in_profiling_until_it_is_accepted():
    harness = create_slowed_harness()
    harness.now += 20 * HOUR
    harness.expire_series()
    assert harness.get_values_by_label("against", "npu_verdict_windows", kernel="aclnnB") == {"reference": 2}
    harness.aggregator.accept_baselines("job")
    assert not harness.get_samples("npu_verdict_windows")


def test_the_device_that_is_read_first_does_not_decide_the_reference():
    harness = AggregatorHarness()
    for device, micros in enumerate([130, 100, 100]):
        for hour in range(4):
            harness.add_burst({"aclnnA": micros}, hour, device=device)
    ratios = harness.get_values_by_label("device", "npu_device_drift_ratio")
    assert ratios == pytest.approx({"0": 1.3, "1": 1, "2": 1}, abs=0.01)


@pytest.mark.parametrize(("kernel", "remaining_drift"), [(None, {}), ("aclnnA", {"aclnnB": 1.5})])
def test_accept_makes_current_latency_the_reference(kernel, remaining_drift):
    harness = create_slowed_harness()
    harness.aggregator.accept_baselines("job", kernel)
    assert harness.get_values_by_label("kernel", DRIFT) == pytest.approx(remaining_drift, abs=0.01)
    for hour in (3, 4):
        harness.add_burst(SLOW, hour, facts={"cann_version": "9"})
    assert harness.get_values_by_label("kernel", DRIFT) == pytest.approx(
        {"aclnnA": 1, "aclnnB": 1} | remaining_drift, abs=0.01
    )
    cann_versions = [row["learned_under"]["cann_version"] for row in harness.aggregator.list_baselines()]
    assert cann_versions == ["9", "8.0" if remaining_drift else "9"]


@pytest.mark.parametrize("method", ["list", "accept", "export"])
@pytest.mark.parametrize("names", [("nobody", None), ("job", "nothing")])
def test_an_unknown_name_is_an_error(method, names):
    with pytest.raises(LookupError, match=repr(names[1] or names[0])):
        getattr(create_slowed_harness().aggregator, f"{method}_baselines")(*names)


def test_listing_has_reference_and_baseline_latency():
    (row,) = create_slowed_harness().aggregator.list_baselines("job", "aclnnB")
    assert row["reference_seconds"] == pytest.approx(100e-6, rel=0.01)
    assert row["baseline_seconds"] == pytest.approx(100e-6 * 1.5 ** (1 / 24), rel=0.01)
    assert (row["since"], row["signatures"]) == (EPOCH, 1)


@pytest.mark.parametrize("learned_first", [False, True])
def test_imported_reference_detects_a_host_that_was_always_slow(learned_first):
    document = json.loads(json.dumps(create_slowed_harness().aggregator.export_baselines()))
    harness = AggregatorHarness()
    for hour in range(4):
        if hour == 3 * learned_first:
            assert harness.aggregator.import_baselines(document, kernel="aclnnB") == 1
            harness.restart_aggregator()
        harness.add_burst(SLOW, hour, facts={"cann_version": "9"})
    assert harness.get_values_by_label("kernel", DRIFT) == pytest.approx({"aclnnA": 1, "aclnnB": 1.5}, abs=0.01)
    assert [verdict.changed for verdict in harness.build_snapshot().list_verdicts()] == ["CANN 8.0 to 9"]


def test_imported_reference_applies_only_to_its_variant():
    source, harness = AggregatorHarness(), AggregatorHarness()
    for hour in range(2):
        source.add_burst(HEALTHY, hour, facts={"cube_cores": 24, "rated_mhz": 1800})
        harness.add_burst(SLOW, hour)
    harness.aggregator.import_baselines(source.aggregator.export_baselines())
    for device, cores in enumerate([24, 20]):
        harness.add_burst(SLOW, 2, device=device, facts={"cube_cores": cores, "rated_mhz": 1800})
    assert harness.get_values_by_label("device", DRIFT, kernel="aclnnB") == pytest.approx({"0": 1.5, "1": 1}, abs=0.01)


@pytest.mark.parametrize(("field", "value"), [("id", "x"), ("typical_seconds", 0), ("spread", float("nan"))])
def test_a_damaged_export_changes_nothing(field, value):
    document, harness = create_slowed_harness().aggregator.export_baselines(), AggregatorHarness()
    document["references"][0]["kernels"][1]["signatures"][0][field] = value
    with pytest.raises(ValueError, match=field):
        harness.aggregator.import_baselines(document)
    assert harness.aggregator.list_baselines() == []


def test_the_history_is_bounded_and_survives_a_restart():
    harness = AggregatorHarness()
    for hour in range(80):
        harness.add_burst(SLOW if hour >= 78 else HEALTHY, hour)
    harness.restart_aggregator()
    snapshot = harness.build_snapshot()
    history = snapshot.get_kernel_drill_down("job", "0", snapshot.list_kernels()[0].id).history
    assert [round((window.timestamp - EPOCH) / HOUR) for window in history] == list(range(7, 80))
    assert [round(window.drift_ratio, 1) for window in history[-3:]] == [1, 1.5, 1.5]
    assert history[-1].avg_seconds == pytest.approx(150e-6, rel=0.01)
    assert snapshot.get_history("job", "0")[-2].slowdown_ratio == pytest.approx(1.4, abs=0.01)
