"""The shipped rules under `promtool test rules`."""

import re
from urllib.parse import urlencode

import pytest

from tests.deploy import alert_cases
from tests.deploy.promtool import FIRING, RULES, FakeFleet, build_series, expect_samples, run_promtool
from tests.deploy.stack import list_guide_queries
from tests.support.requirements import REPOSITORY

ALERTS = sorted(rule["alert"] for rule in RULES if "alert" in rule)


def apply_cases(fleet, cases):
    return [alert for case in cases for alert in case(fleet)]


def expect_no_alerts_until(minute):
    return expect_samples(f"count_over_time({FIRING}[1d])", minute)


def build_annotations(alert):
    address = f"http://{alert.labels['instance']}:10910/"
    scope = {name: alert.labels[name] for name in ("workload", "device") if name in alert.labels}
    texts = {
        "summary": alert.summary,
        "description": alert.description,
        "runbook_url": f"{address}runbook.html#{alert.alert.lower()}",
        "page_url": address + (f"#{urlencode(scope)}" if "workload" in scope else ""),
    }
    return {name: text for name, text in texts.items() if text}


def expect_alerts(expected_alerts, minute):
    """Return checks that exactly `expected_alerts` fire at `minute`, with their annotations."""
    return [
        {
            "alertname": name,
            "eval_time": f"{minute}m",
            "exp_alerts": [
                {
                    "exp_labels": {"job": "proftail", "severity": alert.severity, **alert.labels},
                    "exp_annotations": build_annotations(alert),
                }
                for alert in expected_alerts
                if alert.alert == name
            ],
        }
        for name in ALERTS
    ]


def expect_no_other_alerts(expected_alerts, minute):
    """Return a check that only `expected_alerts` have fired at any time up to `minute`."""
    return expect_samples(f"count(count_over_time({FIRING}[1d]))", minute, ({}, len(expected_alerts)))


def expect_continuous_alerts(expected_alerts, first, last):
    span = last - first
    steady = f"count(count_over_time({FIRING}[{60 * span - 1}s]) == {span})"
    return expect_samples(steady, last, ({}, len(expected_alerts)))


def test_every_alert_fires_on_its_fault(tmp_path):
    fleet = FakeFleet(60, arrival_minutes=range(2, 61), fault_minutes=range(35, 61))
    expected_alerts = apply_cases(fleet, alert_cases.ALL)
    assert {alert.alert for alert in expected_alerts} == set(ALERTS) - {"NpuProfilingStopped"}
    run_promtool(
        tmp_path,
        fleet.series,
        alert_rule_test=expect_alerts(expected_alerts, 60),
        promql_expr_test=[expect_no_alerts_until(39), expect_no_other_alerts(expected_alerts, 60)],
    )


def test_no_alert_fires_without_its_fault_or_during_a_restart(tmp_path):
    fleet = FakeFleet(45, arrival_minutes=range(2, 46), fault_minutes=range(0), outage_minutes=range(25, 28))
    apply_cases(fleet, alert_cases.ALL)
    run_promtool(tmp_path, fleet.series, promql_expr_test=[expect_no_alerts_until(45)])


def test_one_burst_an_hour_fires_on_the_second_slow_one_and_stays_firing(tmp_path):
    fleet = FakeFleet(
        375, arrival_minutes=range(5, 375, 60), fault_minutes=range(230, 376), outage_minutes=range(330, 333)
    )
    expected_alerts = apply_cases(fleet, alert_cases.ON_PROFILER_DATA)
    run_promtool(
        tmp_path,
        fleet.series,
        alert_rule_test=expect_alerts(expected_alerts, 375),
        promql_expr_test=[
            expect_no_alerts_until(305),
            expect_continuous_alerts(expected_alerts, 315, 375),
            expect_no_other_alerts(expected_alerts, 375),
        ],
    )


@pytest.mark.parametrize(
    "fleet",
    [
        pytest.param(FakeFleet(150, range(5, 150, 60), fault_minutes=range(60, 120)), id="one slow burst"),
        pytest.param(FakeFleet(45, range(2, 46), fault_minutes=range(25, 46), data_age=3600), id="old capture"),
        pytest.param(FakeFleet(45, range(0), fault_minutes=range(46)), id="profiling off"),
    ],
)
def test_nothing_fires_for(fleet, tmp_path):
    apply_cases(fleet, alert_cases.ON_PROFILER_DATA)
    run_promtool(tmp_path, fleet.series, promql_expr_test=[expect_no_alerts_until(fleet.minutes)])


def test_alerts_resolve_once_the_data_is_healthy(tmp_path):
    fleet = FakeFleet(65, arrival_minutes=range(2, 66), fault_minutes=range(30, 52))
    expected_alerts = apply_cases(fleet, alert_cases.ON_PROFILER_DATA)
    run_promtool(
        tmp_path,
        fleet.series,
        promql_expr_test=[expect_no_other_alerts(expected_alerts, 65), expect_samples(FIRING, 65)],
    )


def test_when_profiling_stops_a_page_ends_and_only_the_opt_in_alert_fires(tmp_path):
    fleet = FakeFleet(225, arrival_minutes=range(1, 20), fault_minutes=range(5, 226))
    alert_cases.add_kernel_regression(fleet)
    fleet.add_scrape_target("busy")
    fleet.add_series("npu_device_last_kernel_timestamp_seconds", lambda now: 60 * now, "busy", device="0")
    summary = "No kernel has been profiled on kernel for 3h"
    stopped = [alert_cases.expect_warning("NpuProfilingStopped", summary, instance="kernel")]
    paging = f"count by (alertname) ({FIRING})"
    run_promtool(
        tmp_path,
        fleet.series,
        alert_rule_test=expect_alerts(stopped, 225),
        promql_expr_test=[expect_samples(paging, 190, ({"alertname": "NpuKernelRegression"}, 1))],
    )


def test_drift_is_reported_through_any_pause_in_profiling(tmp_path):
    fleet = FakeFleet(240, arrival_minutes=range(1, 20), fault_minutes=range(5, 241))
    expected_alerts = alert_cases.add_drift(fleet)
    firing = 'count(ALERTS{alertname=~".*Drift", alertstate="firing"})'
    run_promtool(tmp_path, fleet.series, promql_expr_test=[expect_samples(firing, 240, ({}, len(expected_alerts)))])


GAP = [None] * 3


@pytest.mark.parametrize(
    ("calls", "up", "expected_growth"),
    [
        pytest.param([*GAP, 500, 500, 500], [1] * 6, 500, id="born above zero"),
        pytest.param([0, 0, 0, 70, 70, 70, 70, 100], [1] * 8, 100, id="bursts"),
        pytest.param([*GAP, 500, 500, 20, 30], [1] * 7, 530, id="reset"),
        pytest.param([40, 50, *GAP, 80], [1, 1, 0, 0, 0, 1], 40, id="restart"),
        pytest.param([*GAP, 9000, 9010], [*GAP, 1, 1], 10, id="history at the first scrape"),
        pytest.param([9000, *GAP * 5, 9000, 9010], [1, *[0] * 15, 1, 1], 10, id="long outage"),
    ],
)
def test_recorded_growth_is_exact_for(calls, up, expected_growth, tmp_path):
    target = {"job": "proftail", "instance": "host"}
    kernel = {"workload": "job", "kernel": "MatMul"}
    inputs = [build_series("up", up, **target), build_series("npu_kernel_calls_total", calls, **target, **kernel)]
    total = "sum_over_time(workload_kernel:npu_kernel_calls:growth[1h])"
    run_promtool(tmp_path, inputs, promql_expr_test=[expect_samples(total, len(up) + 2, (kernel, expected_growth))])


def test_the_runbook_has_one_entry_per_alert():
    runbook = (REPOSITORY / "docs/runbook.md").read_text()
    assert sorted(re.findall(r"^### (\w+)$", runbook, re.MULTILINE)) == ALERTS


def test_the_guides_join_with_npu_exporter_finds_the_stragglers_chip(tmp_path):
    inputs = [
        build_series(name, [value], node=node, instance=f"{node}:{port}", **{label: str(number)})
        for node, windows in (("a", (0, 2)), ("b", (0, 1)))
        for number in (0, 1)
        for name, value, port, label in (
            ("npu_chip_info_temperature", 50 + 20 * windows[number], 8082, "id"),
            ("npu_device_straggler_windows", windows[number], 10910, "device"),
        )
    ]
    (join,) = [query for query in list_guide_queries() if "temperature" in query]
    hot = {"node": "a", "id": "1"}, 90
    run_promtool(tmp_path, inputs, promql_expr_test=[expect_samples(f"sum by (node, id) ({join})", 0, hot)])
