from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.names import OTHER
from proftail.aggregation.live.benchmark_series import EXPIRY_SECONDS, MAX_LABEL_LENGTH, BenchmarkSeries
from proftail.common.metrics import MetricSpec
from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.parsers.benchmark_result import BenchmarkResult, MetricSample, create_retraction
from proftail.parsers.state import decode_state, encode_state

TIME = MetricSpec("time", "gauge", "", ("case",))
CASES = MetricSpec("cases", "tally", "", ())
TASKS = MetricSpec("tasks", "counter", "", ("label", "function"), detail_labels=("function",))


def create_case_result(name, seconds=1, source="tool", readings=b""):
    samples = [MetricSample(TIME, (name,), seconds), MetricSample(CASES, (), 1)]
    return BenchmarkResult(source, (name,), samples, measurement_digest=readings)


def create_launch_result(readings, *tasks):
    return BenchmarkResult("tool", ("launch",), [MetricSample(TASKS, t, 1) for t in tasks], measurement_digest=readings)


def get_values(benchmark_series, name, now=0, budget=1000):
    """Return the values of the metric `name`, keyed by its labels after the first."""
    return {
        labels[1:]: value
        for family in benchmark_series.build_families(now, budget)
        if family.name == name
        for labels, value in zip(family.series, family.values, strict=True)
    }


def create_series(max_series=20_000):
    return BenchmarkSeries().set_series_limit(max_series)


def create_origin(run_id, modified_at=0):
    return RunOrigin(run_id, "w", (), run_id, modified_at)


def save_and_restore(benchmark_series, max_series=20_000):
    benchmark_series.trim_records()
    return decode_state(unpack_state(pack_state(encode_state(benchmark_series))), BenchmarkSeries).set_series_limit(
        max_series
    )


def test_newest_result_is_published_until_it_is_removed():
    benchmark_series = create_series()
    benchmark_series.add_results(create_origin("monday"), [create_case_result("a", 1), create_case_result("b", 2)], 0)
    benchmark_series.add_results(create_origin("tuesday"), [create_case_result("a", 3)], 0)
    benchmark_series = save_and_restore(benchmark_series)
    assert (get_values(benchmark_series, "time"), get_values(benchmark_series, "cases")) == (
        {("a",): 3, ("b",): 2},
        {(): 2},
    )
    benchmark_series.add_results(create_origin("tuesday"), [create_retraction("tool")], 0)
    assert get_values(benchmark_series, "time") == {("a",): 1, ("b",): 2}
    benchmark_series.remove_run("monday")
    assert not get_values(benchmark_series, "time")


def test_budget_keeps_newest_files_whatever_the_read_order():
    benchmark_series = create_series(100)
    benchmark_series.add_results(create_origin("new", 2), [create_case_result(f"new{n}") for n in range(60)], 0)
    benchmark_series.add_results(create_origin("old", 1), [create_case_result(f"old{n}") for n in range(600)], 0)
    assert {(f"new{n}",) for n in range(60)} <= get_values(benchmark_series, "time", budget=80).keys()


def test_older_result_does_not_replace_expired_one():
    benchmark_series = create_series()
    benchmark_series.add_results(create_origin("new", 2), [create_case_result("a", 2)], 0)
    benchmark_series.add_results(create_origin("old", 1), [create_case_result("a", 1)], 10_000)
    assert get_values(benchmark_series, "time", now=EXPIRY_SECONDS + 5000) == {("a",): 2}


def test_a_launch_counts_once_and_outlives_its_run():
    benchmark_series = create_series()
    benchmark_series.add_results(create_origin("run"), [create_launch_result(b"1", ("l", "f"))], 0)
    benchmark_series = save_and_restore(benchmark_series)
    benchmark_series.add_results(
        create_origin("copy"), [create_launch_result(b"1", ("l", "f")), create_launch_result(b"2", ("l", "f"))], 0
    )
    benchmark_series.remove_run("run"), benchmark_series.remove_run("copy")
    assert get_values(benchmark_series, "tasks") == {("l", "f"): 2}


def test_functions_overflow_before_labels_and_sums_are_preserved():
    benchmark_series = create_series(400)
    benchmark_series.add_results(
        create_origin("run"), [create_launch_result(b"1", *((f"l{n % 4}", f"f{n}") for n in range(1000)))], 0
    )
    tasks = get_values(benchmark_series, "tasks")
    assert [sum(v for k, v in tasks.items() if k[0] == f"l{n}") for n in range(4)] == [250] * 4
    benchmark_series = save_and_restore(benchmark_series, 400)
    benchmark_series.add_results(
        create_origin("run"), [create_launch_result(b"2", *((f"new{n}", "f") for n in range(1000)))], 0
    )
    tasks = get_values(benchmark_series, "tasks")
    assert len(tasks) <= 20 and sum(tasks.values()) == 2000 and tasks[OTHER, OTHER] > 990


def test_past_the_budget_the_newest_are_published_and_all_are_tallied():
    benchmark_series = create_series(100)
    benchmark_series.add_results(create_origin("small"), [create_case_result("only", source="other")], 0)
    benchmark_series.add_results(create_origin("run"), [create_case_result(str(n)) for n in range(1000)], 0)
    times = get_values(benchmark_series, "time", budget=50)
    assert sum(len(family.values) for family in benchmark_series.build_families(0, 50)) == 50
    assert {("only",), ("999",)} <= times.keys() and get_values(benchmark_series, "cases", budget=50) == {(): 1001}
    (unpublished,) = (f for f in benchmark_series.build_families(0, 50) if f.name == "proftail_unpublished_results")
    assert sum(unpublished.values) == 1001 - len(times)


def test_gauges_that_cannot_be_published_are_never_computed():
    requested_keys = []

    class Lazy(BenchmarkResult):
        def split_samples(self):
            summed, gauges = super().split_samples()
            return summed, lambda: requested_keys.append(self.key) or gauges()

    benchmark_series = create_series(100)
    benchmark_series.add_results(
        create_origin("run"), [Lazy(**vars(create_case_result(str(n)))) for n in range(5000)], 0
    )
    benchmark_series = save_and_restore(benchmark_series, 100)
    assert ("4999",) in get_values(benchmark_series, "time") and get_values(benchmark_series, "cases") == {(): 5000}
    assert len(requested_keys) == 100


def test_idle_series_expire():
    benchmark_series = create_series()
    benchmark_series.add_results(
        create_origin("run"), [create_case_result("a"), create_launch_result(b"1", ("l", "f"))], 0
    )
    assert benchmark_series.build_families(EXPIRY_SECONDS - 1, 100) and not benchmark_series.build_families(
        EXPIRY_SECONDS + 3600, 100
    )


def test_long_labels_are_shortened_and_stay_distinct():
    benchmark_series = create_series()
    benchmark_series.add_results(create_origin("run"), [create_case_result("x" * 500 + end) for end in "ab"], 0)
    assert [len(name) for (name,) in get_values(benchmark_series, "time")] == [MAX_LABEL_LENGTH] * 2
