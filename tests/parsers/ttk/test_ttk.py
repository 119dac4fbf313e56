import pytest

from proftail.parsers.base import Discontinuity
from tests.parsers.result_collector import ResultCollector, find_text_runs, parse_results
from tests.parsers.ttk.sample import CASES, KERNEL_LAYOUT, PATH, build_case, format_results, format_rows


def read_cases(content):
    return {record["case"]: record for record in parse_results({PATH: content}).get_records("ttk")}


def test_modes_and_their_kernels():
    results = parse_results({PATH: format_results()})
    assert results.get_values("npu_ttk_device_time_seconds", "case", "mode") == {
        ("small", "eager"): 20e-6,
        ("small", "graph_cst"): 16e-6,
        ("wrong", "eager"): 40.5e-6,
    }
    assert results.get_values("npu_ttk_kernel_time_seconds", "kernel")["加法",] == 48e-6
    assert results.get_values("npu_ttk_precision_ratio", "case")["wrong",] == 0.975
    assert results.get_values("npu_ttk_deterministic", "case") == {("small",): 1}
    assert results.get_records("ttk")[0]["graph_speedup_ratio"] == pytest.approx(1.25)
    assert results.get_records("ttk_verdicts") == [{"path": PATH, "PASS": 1, "FAIL": 1, "FAILURE": 1}]


def test_a_crash_keeps_its_error_out_of_labels():
    results = parse_results({PATH: format_results(CASES[2:])})
    assert results.get_records("ttk")[0]["error"].endswith("ValueError: rank, not 1")
    assert results.get_values("npu_ttk_case_info", "status") == {("FAILURE",): 1}
    assert not results.get_values("npu_ttk_device_time_seconds")


@pytest.mark.parametrize("placeholder", ["----", "None", "N/A", "", "0.000", "nan", "TIMEOUT"])
def test_a_placeholder_is_absent(placeholder):
    results = parse_results({PATH: format_results([build_case("a", eager_device_perf_us=placeholder)])})
    assert not results.get_values("npu_ttk_device_time_seconds") and not results.diagnostics
    assert results.get_values("npu_ttk_cpu_time_seconds") == {(): 90.5e-6}


@pytest.mark.parametrize(("cell", "size"), [("4096", 4096), ("2.5", 2_500_000), ("", None)])
def test_memory_is_whole_bytes_or_fractional_megabytes(cell, size):
    assert read_cases(format_results([build_case("a", npu_memory=cell)]))["a"]["memory_bytes"] == size


def test_kernel_layout():
    modes = read_cases(KERNEL_LAYOUT)["relu"]["modes"]
    assert {name: mode["device_seconds"] for name, mode in modes.items()} == {"dyn": 7.25e-6, "cst": None}
    assert (modes["dyn"]["blocks"], modes["dyn"]["compile_seconds"]) == (40, 2.5)


def test_unprefixed_columns_are_eager_and_a_missing_total_is_derived():
    details = '"[{""name"": ""k"", ""calls"": 4, ""avg"": 2.5, ""min"": 0, ""max"": 0}]"'
    content = f"testcase_name,device_perf_us,kernel_details\nold,3.0,{details}\n"
    (kernel,) = read_cases(content)["old"]["modes"]["eager"]["kernels"]
    assert (kernel["total_seconds"], kernel["min_seconds"]) == (10e-6, None)


def test_later_row_for_a_case_replaces_the_earlier():
    cases = read_cases(format_results([build_case("a", 1.0), build_case("a", 2.0)]))
    assert cases["a"]["modes"]["eager"]["device_seconds"] == 2e-6


def test_invalid_rows_are_counted_and_the_first_is_reported():
    bad = [build_case("b", eager_kernel_details="[{"), build_case("c", eager_device_perf_us="1.2.3")]
    results = parse_results(
        {PATH: format_results([build_case("a"), *bad]) + "short,row\r\n" + format_rows(build_case("d"))}
    )
    assert [record["case"] for record in results.get_records("ttk")] == ["a", "d"]
    assert results.dropped == {"bad_row": 3}
    assert [problem[:36] for problem in results.diagnostics] == ["line 3: eager_kernel_details is not "]


@pytest.mark.parametrize(
    "content",
    [
        format_results().encode("utf-8-sig"),
        format_results().encode("utf-16"),
        "Nightly results\n\n" + format_results(lineterminator="\n") + ",,,\n",
        format_results().replace("testcase_name", "Testcase Name").replace("eager_dev", "EAGER_DEV"),
        format_results(delimiter=";").replace(";20.000;", ";20,000;").replace(";40.500;", ";40,5;"),
    ],
    ids=["mark", "utf-16", "title", "header case", "semicolons"],
)
def test_a_spreadsheet_changes_nothing(content):
    assert read_cases(content) == read_cases(format_results())


def test_row_truncated_at_any_offset_is_buffered():
    row = format_rows(CASES[2]).encode()
    for cut in range(len(row) - 1):
        (run,) = find_text_runs({PATH: format_results([]).encode() + row[:cut]})
        results = ResultCollector(run.iter_outputs(quiet=True))
        assert not results.emitted and not results.dropped, cut
        run.unread["results"] += row[cut:]
        assert [r["status"] for r in results.add_outputs(run.iter_outputs()).get_records("ttk")] == ["FAILURE"]


def test_complete_unterminated_row_is_parsed_when_overdue():
    (run,) = find_text_runs({PATH: format_results(CASES[:1]).rstrip()})
    assert not ResultCollector(run.iter_outputs(quiet=True)).emitted and run.parser.pending_count
    assert len(ResultCollector(run.iter_outputs(quiet=True, overdue=True)).emitted) == 1


def test_rerun_retracts_the_old_cases():
    (run,) = find_text_runs({PATH: format_results()})
    results = ResultCollector(run.iter_outputs())
    run.parser.reset_stream("results", Discontinuity.REWRITE)
    run.restart_parser()
    run.unread["results"] = format_results([build_case("new")]).encode()
    assert [record["case"] for record in results.add_outputs(run.iter_outputs()).get_records("ttk")] == ["new"]


@pytest.mark.parametrize(
    "header", ["testcase_name,api_name,tensor_dtypes", "testcase_name,api_name,status,fail_reason"]
)
def test_lists_of_cases_are_not_results(header):
    assert not find_text_runs({PATH: f"{header}\na,b,c\n"})


@pytest.mark.parametrize(("gap", "ratio"), [(" ", 0.5), pytest.param("x" + " " * 200_000 + "x", None, id="long")])
def test_precision_lists_may_hold_any_space(gap, ratio):
    (run,) = find_text_runs({PATH: format_results([build_case("a", eager_precision=f"90%,{gap}50%")])})
    assert ResultCollector(run.iter_outputs()).get_records("ttk")[0]["modes"]["eager"]["precision_ratio"] == ratio
