import pytest

from proftail.exporters.http.api import ApiError
from tests.support.daemon_snapshots import NOW, create_device, create_json_api, create_kernel


@pytest.fixture
def api():
    return create_json_api(
        [create_device(2), create_device(10), create_device(2, "other")],
        [
            create_kernel("MatMul", 2, 6.0, 30, p99_seconds=0.5, trend=[1.0, None, 3.0], slowdown_ratio=1),
            create_kernel("MatMul", 10, 2.0, 20, p99_seconds=0.7, trend=[None, 5.0], slowdown_ratio=0.5),
            create_kernel("Add", 2, 1.5, 100, task_type="AI_VECTOR_CORE"),
            create_kernel("Cast", 2, 0.5, 5, "other", slowdown_ratio=1.05),
        ],
    )


def list_kernel_names(api, **query):
    return [row["kernel"] for row in api.kernels(query)["kernels"]]


def test_a_kernel_is_merged_over_its_devices(api):
    row = api.kernels({})["kernels"][0]
    assert (row["devices"], row["calls"], row["seconds"]) == (["2", "10"], 50, 8)
    assert (row["share"], row["p99_seconds"]) == (0.8, 0.7)
    assert row["avg_seconds"] == pytest.approx(8 / 50)
    assert row["slowdown_ratio"] == 8 / (6 + 4)
    assert row["trend"] == [1, None, 4]
    assert row["cube_utilization"] is None


def test_a_scope_changes_shares_and_a_search_does_not(api):
    assert api.kernels({"device": "10"})["kernels"][0]["share"] == 1
    assert api.kernels({"search": "vector aDd"})["kernels"][0]["share"] == 0.15
    assert list_kernel_names(api, workload="other") == ["Cast"]
    assert list_kernel_names(api, search=".*") == []


def test_sorting_puts_null_values_last_in_both_orders(api):
    assert list_kernel_names(api, sort="slowdown_ratio") == ["Cast", "MatMul", "Add"]
    assert list_kernel_names(api, sort="slowdown_ratio", order="asc") == ["MatMul", "Cast", "Add"]
    assert list_kernel_names(api, sort="calls", limit="1") == ["Add"]
    assert api.kernels({"limit": "1"})["count"] == 3


def test_stale_kernels_are_ranked_by_their_totals():
    stale = {"window_seconds": 0, "window_calls": 0, "avg_seconds": None}
    api = create_json_api(
        [create_device(0)], [create_kernel("A", seconds=1, **stale), create_kernel("B", seconds=3, **stale)]
    )
    rows = api.kernels({})["kernels"]
    assert [(row["share"], row["avg_seconds"]) for row in rows] == [(0.75, 0.3), (0.25, 0.1)]


def test_the_drill_down_opens_on_the_device_where_the_kernel_is_slow():
    kernels = [create_kernel("A", 0, 9), create_kernel("A", 1, 1, slowdown_ratio=1.5, slow_windows=1)]
    api = create_json_api([create_device(0), create_device(1)], kernels)
    assert api.kernel({"workload": "w", "id": "A"})["device"] == "1"
    assert api.kernel({"workload": "w", "id": "A", "device": "0"})["device"] == "0"


@pytest.mark.parametrize(
    ("route", "query", "status", "message"),
    [
        ("kernels", {"serach": "a"}, 400, "unknown parameter serach"),
        ("kernels", {"sort": "luck"}, 400, "sort must be one of"),
        ("kernels", {"limit": "-1"}, 400, "limit must be"),
        ("collectives", {"sort": "calls"}, 400, "unknown parameter sort"),
        ("history", {"workload": "w", "device": "3"}, 404, "no such workload and device"),
        ("kernel", {"id": "Add"}, 400, "workload and id are required"),
        ("kernel", {"workload": "w", "id": "Cast"}, 404, "no such kernel"),
        ("kernel", {"workload": "w", "id": "Add", "device": "10"}, 404, "no such kernel"),
    ],
)
def test_an_invalid_query_is_rejected(api, route, query, status, message):
    with pytest.raises(ApiError) as error:
        getattr(api, route)(query)
    assert error.value.status == status
    assert message in error.value.message


def test_a_job_that_has_stopped_is_ranked_by_its_totals_and_a_running_one_by_its_window():
    kernels = [create_kernel("Old", seconds=3, window_seconds=0, window_calls=0), create_kernel("New", seconds=1)]
    assert list_kernel_names(create_json_api([create_device(0)], kernels)) == ["New", "Old"]
    stopped = create_json_api([create_device(0, last_kernel_timestamp=NOW - 1000)], kernels)
    assert (list_kernel_names(stopped), stopped.kernels({})["share_of"]) == (["Old", "New"], "total")


@pytest.mark.parametrize(
    ("search", "expected_names"),
    [
        ("MatMul-op123", ["MatMul"]),
        ("model/layers.7/Mul", ["Mul"]),
        ("mul70", ["Mul"]),
        ("MatMulV2", []),
        ("attention/query", ["MatMul"]),
    ],
)
def test_a_search_matches_stored_and_unstored_raw_names(search, expected_names):
    kernels = [create_kernel("MatMul", raw_names=["attention/query/1"]), create_kernel("Mul")]
    assert list_kernel_names(create_json_api([create_device(0)], kernels), search=search) == expected_names


def test_latencies_of_stopped_job_agree_with_totals():
    old_window = {"window_calls": 1, "avg_seconds": 1e-6, "max_seconds": 1e-6, "p99_seconds": 1e-6}
    kernels = [create_kernel("A", seconds=6, calls=6, total_max_seconds=4, **old_window)]
    (row,) = create_json_api([create_device(0, last_kernel_timestamp=NOW - 1000)], kernels).kernels({})["kernels"]
    assert (row["latency_of"], row["avg_seconds"], row["max_seconds"], row["p99_seconds"]) == ("total", 1, 4, None)
    assert row["window_avg_seconds"] == row["window_p99_seconds"] == 1e-6


def test_latencies_of_running_job_exclude_old_windows_of_other_devices():
    devices = [create_device(0), create_device(1, last_kernel_timestamp=NOW - 1000)]
    kernels = [create_kernel("A", 0, seconds=10, max_seconds=2), create_kernel("A", 1, seconds=500, max_seconds=90)]
    (row,) = create_json_api(devices, kernels).kernels({})["kernels"]
    assert (row["latency_of"], row["avg_seconds"], row["max_seconds"]) == ("window", 1, 2)
