import pytest

from proftail.parsers.base import Discontinuity
from tests.parsers.catlass.sample import (
    CSV,
    LOG,
    build_candidates,
    format_blocks,
    format_csv,
    format_log,
    format_preamble,
)
from tests.parsers.result_collector import ResultCollector, find_text_runs, parse_results


def read_problems(files):
    return [record | {"path": ""} for record in parse_results(files).get_records("catlass")]


def test_failed_candidate_is_never_the_best():
    results = parse_results({CSV: format_csv()})
    (problem,) = results.get_records("catlass")
    assert (problem["tried"], problem["failed"], problem["median_seconds"]) == (4, 1, 20.5e-6)
    assert results.get_values("npu_catlass_best_info", "l1_tile_shape", "l0_tile_shape", "swizzle") == {
        ("48x128x256", "16x128x64", "swizzle3x1"): 1
    }
    assert sorted(results.get_values("npu_catlass_duration_seconds", "description").values()) == [
        12.25e-6,
        20.5e-6,
        31e-6,
    ]
    assert problem["candidates"][0]["flops_per_second"] == pytest.approx(12e6 / 12.25e-6)


def test_a_run_of_failures_has_no_best():
    results = parse_results({CSV: format_csv(build_candidates([0, 0]))})
    assert results.get_values("npu_catlass_failed_candidates") == {(): 2}
    assert not results.get_values("npu_catlass_best_duration_seconds")


def test_kinds_are_ranked_together_and_only_the_top_ten_have_series():
    rows = build_candidates(range(11, 19)) + build_candidates(range(1, 9), "06_optimized_matmul", first=9)
    durations = parse_results({CSV: format_csv(rows)}).get_values("npu_catlass_duration_seconds", "description")
    assert sorted(round(s * 1e6) for s in durations.values()) == [*range(1, 9), 11, 12]


def test_an_extra_column_makes_another_problem_and_groups_have_no_flops():
    rows = build_candidates([5]) + build_candidates([9], "08_grouped_matmul", first=2, group_count=16)
    results = parse_results({CSV: format_csv(rows)})
    assert results.get_values("npu_catlass_candidates", "extra") == {("",): 1, ("group_count=16",): 1}
    assert list(results.get_values("npu_catlass_flops_per_second", "extra")) == [("",)]


def test_a_name_outside_the_pattern_is_still_a_candidate():
    (problem,) = read_problems({CSV: format_csv(build_candidates([5], description="mine"))})
    assert (problem["best_seconds"], problem["candidates"][0]["swizzle"]) == (5e-6, "")


@pytest.mark.parametrize(
    "files",
    [
        {LOG: format_log()},
        {LOG: format_log().replace("\n", "\r\n")},
        {LOG: format_log().replace("           device_id", "[WARN ] slow\n           device_id")},
        {CSV: format_csv(), LOG: format_log()},
        {CSV: format_csv(), LOG: format_preamble(4) + format_blocks(build_candidates()[:2])},
        {LOG: format_log(build_candidates([1, 2, 3, 4, 5])) + format_log()},
        {CSV: "Sweep\n" + format_csv().replace(",", ";").replace(".", ",").replace("case", "Case")},
    ],
    ids=["log", "crlf", "interleaved warning", "both", "csv and truncated log", "appended run", "spreadsheet"],
)
def test_csv_and_log_variants_yield_one_identical_result(files):
    assert read_problems(files) == read_problems({CSV: format_csv()})


def test_second_run_of_a_problem_is_a_separate_result():
    assert len(read_problems({CSV: format_csv(), LOG: format_log(build_candidates([1, 2, 3, 4]))})) == 2


def test_block_is_parsed_after_its_terminating_blank_line():
    first, second = (format_blocks([row]).encode() for row in build_candidates([20, 10]))
    (run,) = find_text_runs({LOG: format_preamble(4).encode() + first + second[:-1]})
    results = ResultCollector(run.iter_outputs(quiet=True))
    assert results.get_values("npu_catlass_progress_ratio") == {(): 0.25}
    run.unread["log"] += b"\n"
    (problem,) = results.add_outputs(run.iter_outputs()).get_records("catlass")
    assert (problem["best_seconds"], problem["complete"]) == (10e-6, False)


def test_invalid_row_is_reported_and_parsing_continues():
    results = parse_results({CSV: format_csv().replace("20.500", "fast")})
    assert results.get_records("catlass")[0]["tried"] == 3
    assert results.diagnostics == ["line 2: 'fast' is not a number"]


def test_a_rewritten_file_replaces_its_problems():
    (run,) = find_text_runs({CSV: format_csv()})
    results = ResultCollector(run.iter_outputs())
    run.parser.reset_stream("csv", Discontinuity.REWRITE)
    run.unread["csv"] = format_csv(build_candidates([7], m=1)).encode()
    assert [p["m"] for p in results.add_outputs(run.iter_outputs()).get_records("catlass")] == [1]


def test_unrelated_logs_are_not_matched():
    assert not find_text_runs({LOG: "[INFO ] case_id : 1\nloss 0.5\n", "/c/nohup.out": format_preamble(3)})


def test_missing_column_is_reported():
    results = parse_results({CSV: format_csv().replace("device_id,", "").replace(",2,Gemm", ",Gemm")})
    assert results.diagnostics == ["line 2: the column device_id is missing"]
