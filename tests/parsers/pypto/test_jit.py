import pytest

from tests.parsers.pypto.sample import DEPS, JIT_TASKS, NAMES, RECORDS, build_jit_files
from tests.parsers.result_collector import ResultCollector, find_text_runs, parse_results


def test_tasks_are_timed_by_the_files_clock_and_named_by_their_core():
    results = parse_results(build_jit_files())
    assert results.get_values("npu_pypto_time_seconds_total", "program", "function", "core_type") == {
        ("decode", "query", "AIC"): 3e-6,
        ("decode", "score", "AIC"): 1e-6,
        ("decode", "func_5", "AIV"): 4e-6,
    }
    (launch,) = results.get_records("pypto")
    assert (launch["span_seconds"], launch["core_utilization_ratio"]) == (8e-6, 0.5)


@pytest.mark.parametrize("bad", [[0, 0, 1, 9, 8], [0, 0, 1], "task", [10**6, 0, 1, 8, 9]])
def test_invalid_task_is_dropped(bad):
    results = parse_results(build_jit_files([bad, *JIT_TASKS]))
    assert results.get_records("pypto")[0]["tasks"] == 3 and results.dropped == {"bad_row": 1}


def test_late_names_correct_the_launch():
    (run,) = find_text_runs({RECORDS: build_jit_files()[RECORDS]})
    results = ResultCollector(run.iter_outputs(quiet=True, restart=True))
    assert results.get_records("pypto")[0]["undescribed_tasks"] == 3
    run.unread["dependencies"] = build_jit_files()[DEPS].encode()
    (launch,) = results.add_outputs(run.iter_outputs(quiet=True)).get_records("pypto")
    assert launch["undescribed_tasks"] == 0 and results.dropped == {"came_late": 1}
    assert len({result.measurement_digest for result in results.emitted if result.key}) == 1


def test_unrelated_files_are_not_matched():
    assert not find_text_runs({DEPS: '{"tasks": []}', NAMES: "{}"})
