import json

import pytest

from proftail.parsers.base import Discontinuity, ParserOptions
from tests.parsers.pypto import sample
from tests.parsers.pypto.sample import DIRECTORY, PROGRAM, SWIMLANE, TIMING, TOPOLOGY, build_files
from tests.parsers.result_collector import ResultCollector, find_text_runs, parse_results

TIMING_STREAM = "tilefwk_L1_prof_data.json"


def read_launch(texts, options=None):
    (launch,) = parse_results(texts, options).get_records("pypto")
    return launch


def build_files_without(path):
    return {name: text for name, text in build_files().items() if name != path}


def read_calls(texts):
    return {call["label"]: call for call in read_launch(texts)["calls"]}


def test_tasks_are_joined_with_their_calls():
    results = parse_results(build_files())
    assert results.get_values("npu_pypto_time_seconds_total", "label", "function", "core_type") == {
        ("查询", "TENSOR_cube_3", "AIC"): 10e-6,
        ("key", "TENSOR_cube_3", "AIC"): 6e-6,
        ("softmax", "TENSOR_vector_4", "AIV"): 4e-6,
    }
    assert results.get_values("npu_pypto_span_seconds", "program") == {("attention",): 20e-6}
    assert results.get_values("npu_pypto_core_utilization_ratio") == {(): 0.5}


def test_call_hash_order_takes_precedence_over_the_leaf():
    assert {label: call["hash_order"] for label, call in read_calls(build_files()).items()} == {
        "查询": {"cube_merge": {"hash_order": "func1_0", "subgraph_count": 4}},
        "key": {"l1_reuse": {"hash_order": "func1_1", "subgraph_count": 2}},
        "softmax": {},
    }


@pytest.mark.parametrize(("last_columns", "dtype"), [("wrapId,successors", "FP8E4M3"), ("successors", "FP8E5M2")])
def test_operands_follow_the_releases_numbering(last_columns, dtype):
    call = read_calls(build_files() | {TOPOLOGY: sample.format_topology(last_columns)})["key"]
    assert call["inputs"] == [{"shape": [16, 32], "dtype": dtype, "mem": "DEVICE_DDR"}]
    assert call["outputs"] == [{"shape": [16], "dtype": "FP32", "mem": "UB"}]
    assert call["function_magic"] == 3


def test_a_static_graph_needs_no_program():
    functions = read_launch(sample.build_static_files())["functions"]
    assert [(f["function"], f["tasks"]) for f in functions] == [("leaf0", 2), ("leaf1", 1)]


@pytest.mark.parametrize(
    ("extra_files", "setting", "rate", "origin"),
    [
        ({}, None, 50, "core_indexes"),
        ({TIMING: sample.format_timing(core_indexes=(25, 40))}, None, 1000, "core_indexes"),
        ({TIMING: sample.format_timing(core_indexes=(0, 75))}, None, 1000, "core_indexes"),
        ({SWIMLANE: sample.format_swimlane(1000)}, None, 1000, "swimlane"),
        ({SWIMLANE: sample.format_swimlane(1)}, None, 50, "core_indexes"),
        ({f"{DIRECTORY}/machine_trace_perf_data_0.json": '[{"freq": 1000}]'}, None, 1000, "machine_trace"),
        ({SWIMLANE: sample.format_swimlane(50)}, 1000, 1000, "setting"),
    ],
)
def test_tick_rate(extra_files, setting, rate, origin):
    launch = read_launch(build_files_without(SWIMLANE) | extra_files, ParserOptions(pypto_ticks_per_us=setting))
    assert (launch["ticks_per_us"], launch["tick_rate_origin"]) == (rate, origin)
    assert launch["span_seconds"] == pytest.approx(1000 / rate / 1e6)


def test_times_are_unknown_if_the_core_indexes_fit_both_chip_families():
    results = parse_results(build_files_without(SWIMLANE) | {TIMING: sample.format_timing(core_indexes=(24, 74))})
    (launch,) = results.get_records("pypto")
    assert (launch["tick_rate_origin"], launch["span_seconds"], launch["tasks"]) == ("unknown", None, 3)
    assert results.get_values("npu_pypto_core_utilization_ratio") == {(): 0.5}
    assert not results.get_values("npu_pypto_time_seconds_total")
    assert results.current.build_page()[1].startswith("The tick rate is unknown")


def test_simulated_times_are_labeled():
    simulated = {f"{DIRECTORY}/CostModelSimulationOutput/_simulate.swim.json": sample.format_timing()}
    results = parse_results(build_files_without(TIMING) | simulated)
    assert results.get_values("npu_pypto_clock_hertz", "simulated") == {("true",): 1.8e9}
    assert "These times are simulated, not measured." in results.current.build_page()


@pytest.mark.parametrize("missing", [PROGRAM, TOPOLOGY])
def test_tasks_without_names_keep_their_time(missing):
    launch = read_launch(build_files_without(missing))
    assert [(s["label"], s["total_seconds"]) for s in launch["labels"]] == [("", 20e-6)]
    assert launch["undescribed_tasks"] == 3


@pytest.mark.parametrize("path", [PROGRAM, TIMING])
def test_partial_json_is_buffered(path):
    data, stream = build_files()[path].encode(), path.rpartition("/")[2]
    (run,) = find_text_runs(build_files() | {path: data[:-9]})
    results = ResultCollector(run.iter_outputs(quiet=True))
    assert not results.emitted and not results.diagnostics
    run.unread[stream] += data[-9:]
    (launch,) = results.add_outputs(run.iter_outputs()).get_records("pypto")
    assert (launch["tasks"], launch["undescribed_tasks"]) == (3, 0)


@pytest.mark.parametrize(("path", "tasks"), [(PROGRAM, [3]), (TIMING, [])])
def test_overdue_json_is_reported_and_can_resume(path, tasks):
    data, stream = build_files()[path].encode(), path.rpartition("/")[2]
    (run,) = find_text_runs(build_files() | {path: data[:200]})
    assert not ResultCollector(run.iter_outputs(quiet=True)).emitted and run.parser.pending_count
    results = ResultCollector(run.iter_outputs(quiet=True, overdue=True))
    assert [launch["tasks"] for launch in results.get_records("pypto")] == tasks
    (problem,) = results.diagnostics
    assert problem.endswith("the file ends before its JSON does") and not run.parser.pending_count
    run.unread[stream] += data[200:]
    (launch,) = results.add_outputs(run.iter_outputs()).get_records("pypto")
    assert (launch["tasks"], launch["undescribed_tasks"]) == (3, 0)
    assert len({result.measurement_digest for result in results.emitted if result.key}) == 1


def test_truncated_json_is_reported():
    results = parse_results(build_files() | {TIMING: sample.format_timing()[:-9]})
    assert not results.emitted and results.diagnostics == ["line 1: the file ends before its JSON does"]


def test_task_that_ends_before_it_starts_is_dropped():
    lanes = json.loads(sample.format_timing())
    lanes[0]["tasks"][0]["execEnd"] = 5
    results = parse_results(build_files() | {TIMING: json.dumps(lanes)})
    assert results.get_records("pypto")[0]["tasks"] == 2 and results.dropped == {"bad_row": 1}


def test_only_new_ticks_are_a_new_launch():
    (run,) = find_text_runs(build_files())
    results = ResultCollector(run.iter_outputs())
    for launch in (2, 2):
        run.parser.reset_stream(TIMING_STREAM, Discontinuity.REWRITE)
        run.unread[TIMING_STREAM] = sample.format_timing(launch).encode()
        results.add_outputs(run.iter_outputs(restart=True))
    first, second, again = (result.measurement_digest for result in results.emitted)
    assert first != second == again


def test_late_tick_rate_corrects_the_launch_and_is_reported():
    (run,) = find_text_runs(build_files_without(SWIMLANE))
    results = ResultCollector(run.iter_outputs(quiet=True, complete=True))
    run.unread["merged_swimlane.json"] = sample.format_swimlane(1000).encode()
    (launch,) = results.add_outputs(run.iter_outputs()).get_records("pypto")
    assert launch["span_seconds"] == 1e-6 and "--pypto-ticks-per-us" in results.diagnostics[0]
    assert results.emitted[0].measurement_digest == results.emitted[-1].measurement_digest


def test_unrelated_files_are_not_matched():
    assert not find_text_runs({PROGRAM: '{"name": "conference"}', f"{DIRECTORY}/topo.json": "null"})


def test_a_launch_waits_for_its_swim_lane_only_until_the_directory_is_quiet():
    (run,) = find_text_runs(build_files_without(SWIMLANE))
    assert not ResultCollector(run.iter_outputs()).emitted and run.parser.pending_count
    assert ResultCollector(run.iter_outputs(quiet=True)).get_records("pypto")[0]["tick_rate_origin"] == "core_indexes"
