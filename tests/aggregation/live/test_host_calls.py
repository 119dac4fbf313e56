from proftail.exporters.http.daemon_snapshot import DaemonSnapshot
from proftail.parsers.base import ParserOutput
from proftail.parsers.host_calls import HostCalls
from tests.aggregation.harness import DAY, EPOCH, HOUR, AggregatorHarness
from tests.support.daemon_snapshots import JsonApi


def add_host_calls(harness, workload, **micros):
    sums = {("acl", api): (2, 1000 * us) for api, us in micros.items()}
    harness.add_output(ParserOutput(host_calls=[HostCalls(sums, None)]), workload=workload)


def test_cheapest_apis_overflow_past_the_limit_and_totals_are_preserved():
    harness = AggregatorHarness(max_series=2000)
    add_host_calls(harness, "job", **{f"api{n}": n for n in range(100)})
    harness.restart_aggregator()
    calls = harness.get_values_by_label("api", "npu_host_calls_total")
    assert calls == {f"api{n}": 2 for n in range(75, 100)} | {"__other__": 150}
    for number in range(500):
        add_host_calls(harness, f"job{number}", api=1)
    assert harness.sum_values("npu_host_calls_total") == 200 + 1000
    assert len(harness.get_samples("npu_host_time_seconds_total")) <= 32


def test_idle_apis_expire_earlier_at_the_limit():
    below_limit, at_limit = AggregatorHarness(max_series=2000), AggregatorHarness(max_series=2000)
    add_host_calls(below_limit, "job", setup=1)
    add_host_calls(at_limit, "job", **{f"setup{n}": 1 for n in range(25)})
    for harness in (below_limit, at_limit):
        harness.now = HOUR
        harness.expire_series()
        add_host_calls(harness, "job", launch=1)
    assert set(below_limit.get_values_by_label("api", "npu_host_calls_total")) == {"setup", "launch"}
    assert set(at_limit.get_values_by_label("api", "npu_host_calls_total")) == {"launch"}
    below_limit.now = 2 * DAY
    below_limit.expire_series()
    assert not below_limit.get_samples("npu_host_calls_total")


def test_the_api_lists_the_costliest_first():
    harness = AggregatorHarness()
    add_host_calls(harness, "job", cheap=1, costly=5)
    view = DaemonSnapshot(EPOCH, (), harness.build_snapshot(), [], [], 0, ())
    listed = JsonApi(view).status({})["host_calls"]
    assert [list(row.values()) for row in listed] == [
        ["job", "acl", "costly", 2, 5e-6],
        ["job", "acl", "cheap", 2, 1e-6],
    ]
