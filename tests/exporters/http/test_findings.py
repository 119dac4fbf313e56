import pytest

from tests.aggregation.harness import AggregatorHarness
from tests.support.daemon_snapshots import create_device, create_json_api, create_kernel, create_run


def simulate_findings(*hours, devices=2):
    """Return the findings after a healthy hour and `hours`, each with every device's factors for kernels A, B, C."""
    harness = AggregatorHarness()
    for hour, factors in enumerate([[(1, 1, 1)] * devices, *hours]):
        for number, device_factors in enumerate(factors):
            durations = {name: 100 * factor for name, factor in zip("ABC", device_factors, strict=True)}
            harness.add_burst(durations, hour, device=number)
    return [(f.kind, f.title if f.kernel_id else None, f.devices, round(f.ratio, 1)) for f in harness.list_findings()]


def test_a_straggler_is_one_finding_and_not_one_per_kernel():
    assert simulate_findings([(1, 1, 1), (1.3, 1.3, 1.3)]) == [("straggler", None, ["1"], 1.3)]


def test_a_slowdown_is_attributed_to_a_costly_kernel_and_not_its_devices():
    assert simulate_findings([(1.6, 1, 1)] * 2) == [("kernel", "A", ["0", "1"], 1.6)]


def test_an_outlier_kernel_on_a_slow_device_is_also_reported():
    findings = simulate_findings(*[[(2.05, 1.3, 1.3)]] * 2, devices=1)
    assert findings == [("device", None, ["0"], 1.5), ("kernel", "A", ["0"], 2)]


def test_an_outlier_kernel_on_a_straggler_for_one_window_is_no_finding():
    findings = simulate_findings([(1, 1, 1), (1, 1.3, 1.3)], [(1, 1, 1), (2, 1.3, 1.3)])
    assert findings == [("straggler", None, ["1"], 1.5)]


def test_a_kernel_that_slows_slightly_more_than_its_device_is_no_finding():
    findings = simulate_findings([(1, 1, 1), (1.17, 1.06, 1.06)])
    assert findings == [("straggler", None, ["1"], 1.1)]


def test_a_high_ratio_without_a_verdict_is_no_finding():
    api = create_json_api([create_device(0, slowdown_ratio=1.3)], [create_kernel("A", slowdown_ratio=1.3)])
    assert api.status({})["findings"] == []


@pytest.mark.parametrize(
    ("api_arguments", "reason", "text"),
    [
        ({}, "no_runs", "under /data"),
        ({"root_problem": "permission denied"}, "unreadable_root", "/data: permission denied"),
        ({"runs": [create_run(problem="unsupported chip")]}, "unusable_runs", "PROF_1: unsupported chip"),
        ({"runs": [create_run(problem="unsupported chip"), create_run()]}, "waiting", "16,000 tasks"),
        ({"runs": [create_run(kernels=3)]}, "no_kernels", "benchmark results"),
        ({"runs": [create_run()._replace(changed=0)]}, "waiting", "Nothing has been written for over"),
    ],
)
def test_the_notice_explains_missing_data(api_arguments, reason, text):
    notice = create_json_api(**api_arguments).status({})["notice"]
    assert notice["reason"] == reason
    assert text in notice["text"]


def test_with_data_only_an_unreadable_root_causes_a_notice():
    data = [create_device(0)], [create_kernel("A")]
    assert create_json_api(*data).status({})["notice"] is None
    assert create_json_api(*data, root_problem="gone").status({})["notice"]["reason"] == "unreadable_root"


def test_a_kernel_that_is_slow_on_some_devices_is_not_also_listed_as_drifting_on_others():
    findings = simulate_findings(*[[(1.6, 1, 1), (1.13, 1, 1)]] * 2)
    assert [finding[:3] for finding in findings if finding[0] == "kernel"] == [("kernel", "A", ["0"])]
