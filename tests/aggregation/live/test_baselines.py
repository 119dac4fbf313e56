import numpy as np
import pytest

from tests.aggregation.harness import HOUR, MINUTE, AggregatorHarness, generate_names

RATIO = "npu_kernel_slowdown_ratio"
WINDOWS = "npu_kernel_slow_windows"


def generate_durations(micros, count=200, spread=0.03):
    return micros * np.random.default_rng(count).lognormal(0, spread, count)


def create_trained_harness(**options):
    harness = AggregatorHarness(**options)
    harness.add_executions("aclnnA", generate_durations(100))
    return harness


def run_periodically(harness, micros, seconds, interval=MINUTE):
    for start_seconds in range(int(harness.now) + interval, int(harness.now) + seconds + 1, interval):
        harness.add_executions("aclnnA", generate_durations(micros), start_seconds=start_seconds)


def test_there_is_no_ratio_until_100_executions_have_left_the_window():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", generate_durations(100, 99))
    harness.add_executions("aclnnA", 100, start_seconds=MINUTE)
    harness.add_executions("aclnnA", generate_durations(130), start_seconds=6 * MINUTE)
    assert (
        harness.get_value(RATIO) is harness.get_value("npu_device_slowdown_ratio") is harness.get_value(WINDOWS) is None
    )
    assert harness.get_value("npu_device_baseline_coverage_ratio") == 0
    harness.add_executions("aclnnA", generate_durations(130), start_seconds=7 * MINUTE)
    assert harness.get_value(RATIO) == pytest.approx(1.3, abs=0.02)
    assert harness.get_value("npu_device_baseline_coverage_ratio") == 1


def test_warm_up_calls_do_not_distort_the_baseline():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", np.r_[[50_000] * 10, generate_durations(100, 110)])
    harness.add_executions("aclnnA", generate_durations(100), start_seconds=HOUR)
    assert harness.get_value(RATIO) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("other", [{"shape": 2}, {"chip": "310P"}, {"workload": "w"}, {"blocks": np.full(200, 8)}])
def test_baseline_requires_same_shape_chip_workload_and_blocks(other):
    harness = create_trained_harness()
    harness.add_executions("aclnnA", generate_durations(500), start_seconds=HOUR, run="next", **other)
    assert not harness.get_samples(RATIO)


def test_a_baseline_carries_across_runs_and_restarts():
    harness = create_trained_harness()
    harness.add_executions("aclnnB", 1, start_seconds=HOUR)
    harness.aggregator.remove_run("run")
    harness.restart_aggregator()
    harness.add_executions("aclnnA", generate_durations(130), start_seconds=2 * HOUR, run="next")
    assert harness.get_value(RATIO) == pytest.approx(1.3, abs=0.02)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("device", [0, 3])
def test_an_earlier_run_is_the_baseline_on_any_device_and_in_any_order(order, device):
    harness = AggregatorHarness()
    for run, micros, start_seconds, device_id in [("old", 100, 0, 0), ("new", 130, HOUR, device)][::order]:
        harness.add_executions(
            "aclnnA", generate_durations(micros), start_seconds=start_seconds, run=run, device=device_id
        )
        harness.aggregator.end_run(run)
    assert harness.get_value(RATIO, device=str(device)) == pytest.approx(1.3, abs=0.02)


def test_slow_run_on_more_devices_does_not_override_earlier_baseline():
    harness = create_trained_harness()
    harness.aggregator.end_run("run")
    for minute in range(60, 70):
        for device in (1, 2, 3):
            harness.add_executions(
                "aclnnA", generate_durations(130), start_seconds=minute * MINUTE, run="next", device=device
            )
    assert harness.get_value(RATIO, device="2") == pytest.approx(1.3, abs=0.02)


def test_a_lasting_slowdown_shows_for_hours_and_is_normal_after_days():
    harness = create_trained_harness()
    run_periodically(harness, 100, 10 * MINUTE)
    run_periodically(harness, 130, 6 * HOUR)
    assert harness.get_value(RATIO) > 1.2 and harness.get_value(WINDOWS) > 50
    run_periodically(harness, 130, 72 * HOUR, interval=HOUR)
    assert harness.get_value(RATIO) == pytest.approx(1, abs=0.02) and harness.get_value(WINDOWS) == 0


@pytest.mark.parametrize("factor", [1.3, 3, 10, 0.5])
@pytest.mark.parametrize("shape", [0, 1])
def test_sustained_change_decays_with_a_time_constant_of_one_day(factor, shape):
    harness = AggregatorHarness()
    for hour in range(24):
        harness.add_burst({"aclnnA": 100}, hour, shape=shape)
    for hours in range(25):
        harness.add_burst({"aclnnA": 100 * factor}, 24 + hours, shape=shape)
        assert harness.get_value(RATIO) == pytest.approx(factor ** np.exp(-hours / 24), rel=0.025)


def test_gradual_slowdown_of_frequent_kernel_is_not_absorbed_by_baseline():
    harness = AggregatorHarness()
    for minute in range(180):
        micros = 100 * 1.005 ** max(minute - 120, 0)
        harness.add_executions("aclnnA", generate_durations(micros, 20_000), start_seconds=minute * MINUTE)
    assert harness.get_value(RATIO) > 1.25


def test_brief_speedup_does_not_make_normal_latency_a_regression():
    harness = create_trained_harness()
    run_periodically(harness, 100, 10 * MINUTE)
    run_periodically(harness, 70, 30 * MINUTE)
    run_periodically(harness, 100, 10 * MINUTE)
    assert harness.get_value(RATIO) == pytest.approx(1, abs=0.02)


def test_slow_burst_increments_slow_windows_and_healthy_burst_resets_them():
    harness, counts = create_trained_harness(), []
    for micros in (130, 130, 130, 100):
        run_periodically(harness, micros, HOUR, interval=HOUR)
        counts.append((harness.get_value(WINDOWS), harness.get_value("npu_device_slow_windows")))
    assert counts == [(1, 1), (2, 2), (3, 3), (0, 0)]


def test_one_slow_minute_counts_once_across_overlapping_windows():
    harness, counts = create_trained_harness(), []
    run_periodically(harness, 100, 10 * MINUTE)
    for micros in [900] + [100] * 8:
        run_periodically(harness, micros, MINUTE)
        counts.append(harness.get_value(WINDOWS))
    assert max(counts) == 1 and counts[-1] == 0


def test_accept_makes_current_latency_the_baseline():
    harness = create_trained_harness()
    run_periodically(harness, 130, 20 * MINUTE, interval=10 * MINUTE)
    assert harness.get_value(WINDOWS) == 2
    harness.aggregator.accept_baselines("job")
    assert harness.get_value(RATIO) is None
    run_periodically(harness, 130, 10 * MINUTE)
    assert harness.get_value(RATIO) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("shortest", "longest", "ratio"), [(170, 220, 1), (250, 300, None), (300, 900, 3)])
def test_data_dependent_kernel_is_slow_only_beyond_its_spread(shortest, longest, ratio):
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", np.linspace(100, 300, 1000))
    harness.add_executions("aclnnA", np.linspace(shortest, longest, 1000), start_seconds=HOUR)
    assert harness.get_value(RATIO) == (ratio and pytest.approx(ratio, rel=0.02))


@pytest.mark.parametrize(
    ("small", "large", "factor", "expected"),
    [(700, 300, 1.3, 1.3), (700, 300, 1, 1), (100, 900, 1, None), (0, 1000, 1, None), (1000, 0, 1, None)],
)
def test_without_shapes_slowdown_is_distinguished_from_change_of_mix(small, large, factor, expected):
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", np.r_[generate_durations(10, 700), generate_durations(200, 300)], shape=0)
    harness.add_executions(
        "aclnnA",
        np.r_[generate_durations(10, small), generate_durations(200, large)] * factor,
        start_seconds=HOUR,
        shape=0,
    )
    assert harness.get_value(RATIO) == pytest.approx(expected, abs=0.03)


def test_100_000_one_off_shapes_evict_no_steady_kernel():
    harness = AggregatorHarness()
    for start_seconds, micros in ((0, 1), (HOUR, 1.3)):
        harness.add_executions(
            generate_names(3) * 200, np.repeat(generate_durations(micros), 3), start_seconds=start_seconds
        )
        harness.add_executions(
            "aclnnDynamic", 400, start_seconds=start_seconds, shape=start_seconds * 1000 + np.arange(1, 100_001)
        )
    assert harness.get_values_by_label("kernel", RATIO) == pytest.approx(
        dict.fromkeys(generate_names(3), 1.3), abs=0.02
    )
    assert harness.get_value("npu_device_baseline_coverage_ratio") < 0.01


def run_with_rare_shape(healthy_minutes, slow_minutes):
    """Return the signature details of a shape with 4 calls a minute that becomes 1.6 times slower."""
    harness, rng = AggregatorHarness(), np.random.default_rng(1)
    for minute in range(healthy_minutes + slow_minutes):
        rare_micros = 500 * (1.6 if minute >= healthy_minutes else 1)
        micros = np.r_[[100] * 200, [rare_micros] * 4] * rng.lognormal(0, 0.02, 204)
        harness.add_executions("aclnnA", micros, start_seconds=minute * MINUTE, shape=np.r_[[1] * 200, [2] * 4])
    snapshot = harness.build_snapshot()
    signatures = snapshot.get_kernel_drill_down("job", "0", snapshot.list_kernels()[0].id).signatures
    return next(signature for signature in signatures if signature.inputs == ["FLOAT16[2]"])


@pytest.mark.parametrize("healthy_minutes", [3, 10, 20, 40])
def test_baseline_of_rare_shape_does_not_learn_slow_calls(healthy_minutes):
    signature = run_with_rare_shape(healthy_minutes, slow_minutes=40)
    assert signature.baseline_seconds == pytest.approx(500e-6, rel=0.03)
    assert signature.slowdown_ratio == pytest.approx(1.6, rel=0.03)
    assert signature.drift_ratio == pytest.approx(1.6, rel=0.03)


def test_shift_within_noise_allowance_is_unknown_not_1():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", np.r_[generate_durations(500, 60), generate_durations(800, 61)])
    harness.add_executions("aclnnA", generate_durations(800), start_seconds=HOUR)
    snapshot = harness.build_snapshot()
    detail = snapshot.get_kernel_drill_down("job", "0", snapshot.list_kernels()[0].id)
    assert detail.signatures[0].baseline_seconds is not None
    assert detail.signatures[0].slowdown_ratio is None
    assert detail.history[-1].slowdown_ratio is None
    for metric in (RATIO, "npu_kernel_drift_ratio", "npu_device_slowdown_ratio"):
        assert harness.get_value(metric) is None
