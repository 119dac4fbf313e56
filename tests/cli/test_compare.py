import csv
import random

import pytest
from pytest import approx

from benchmarks.compare_trials import run_compare_trials, run_straggler_trials
from tests.parsers.ttk import sample as ttk
from tests.support import vendor_csv
from tests.support.daemon import run_proftail
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import CAPTURES, RowGenerator, scale_durations

LONG_REAL_CAPTURES = [
    f"captures/910b-{name}"
    for name in (
        *("torch-qwen", "ascendc-matmul-long", "ascendc-matmul"),
        *("pypto-mix", "spmm-l2cache", "torch-add-multislice"),
    )
]


class CompareResult:
    def __init__(self, *arguments):
        self.arguments = arguments
        outcome = run_command("compare", *arguments, "--format", "json")
        self.status, self.document = outcome.status, outcome.get_json()
        self.findings = self.document["findings"]
        self.kernels = {row["kernel"]: row for row in self.document["kernels"]}
        self.verdicts = {name: row["verdict"] for name, row in self.kernels.items()}
        self.regressions = [name for name, verdict in self.verdicts.items() if verdict == "regression"]
        assert self.status == bool(self.findings)

    def run_command(self, *extra_arguments, **options):
        return run_command("compare", *self.arguments, *extra_arguments, **options)


@pytest.fixture
def compare_rows(tmp_path):
    def run_compare(before, after, *flags):
        sides = ("before", before), ("after", after)
        return CompareResult(*(vendor_csv.write_rows(tmp_path / f"{n}.csv", rows) for n, rows in sides), *flags)

    return run_compare


@pytest.fixture
def calls():
    return RowGenerator()


def split_rows(rows, split_method):
    generator, half = random.Random(0), len(rows) // 2
    second = {
        "halves": [index >= half for index in range(len(rows))],
        "alternately": [index % 2 == 1 for index in range(len(rows))],
        "at random": [generator.random() < 0.5 for _ in rows],
    }[split_method]
    return [[row for row, side in zip(rows, second, strict=True) if side == s] for s in (False, True)]


@pytest.mark.parametrize("split_method", ["halves", "alternately", "at random"])
@pytest.mark.parametrize("capture", LONG_REAL_CAPTURES)
def test_two_parts_of_one_real_run_pass_in_both_orders(compare_rows, capture, split_method):
    first, second = split_rows(vendor_csv.read_expected_rows(capture), split_method)
    assert compare_rows(first, second).findings == compare_rows(second, first).findings == []


@pytest.mark.parametrize("split_method", ["halves", "alternately", "at random"])
def test_parts_of_a_real_training_step_show_no_regression(compare_rows, split_method):
    (path,) = require_shared_path("exports/torch-level2-communication").rglob("kernel_details.csv")
    first, second = split_rows(vendor_csv.read_rows(path), split_method)
    assert compare_rows(first, second).regressions == compare_rows(second, first).regressions == []


@pytest.mark.parametrize("capture", LONG_REAL_CAPTURES)
def test_a_real_second_half_with_its_main_kernels_30_percent_slower_fails(compare_rows, capture):
    first, second = split_rows(vendor_csv.read_expected_rows(capture), "halves")
    name = "MatMulV2" if "qwen" in capture else ""
    result = compare_rows(first, scale_durations(second, name, 1.3))
    assert result.findings == ["regression"]
    assert all(name in kernel for kernel in result.regressions)
    assert result.kernels[result.regressions[0]]["ratio"] == approx(1.3, abs=0.06)


@pytest.mark.parametrize("match", ["kernel", "op-type"])
@pytest.mark.parametrize("capture", CAPTURES)
def test_raw_capture_fully_matches_its_export(capture, match):
    result = CompareResult(
        require_shared_path(f"{capture}/raw"), require_shared_path(f"{capture}/expected"), "--match", match
    )
    assert set(result.verdicts.values()) == {"unchanged"}
    totals = result.document["totals"]["kernels"]
    assert totals["before_coverage_ratio"] == totals["after_coverage_ratio"] == 1


def test_simulated_slowdowns_are_detected_and_a_new_mix_is_not_one(tmp_path):
    outcomes = [*run_compare_trials(tmp_path, seed=0), *run_straggler_trials(tmp_path, seed=0)]
    required = [o for o in outcomes if "any kernel" not in o.scenario]
    assert len(required) > 15
    assert [outcome.scenario for outcome in required if not outcome.is_correct] == []


def test_the_program_exits_1_on_a_regression_and_0_on_a_gain(compare_rows, calls):
    before, after = compare_rows(calls("Add", 10), calls("Add", 13)).arguments
    regressed, improved = run_proftail("compare", before, after), run_proftail("compare", after, before)
    assert (regressed.returncode, improved.returncode) == (1, 0)
    assert "FAIL: 1 regression over 10%: Add (+" in regressed.stdout
    assert "faster" in improved.stdout


def test_kernels_are_ranked_by_time_and_only_those_that_matter_fail(compare_rows, calls):
    before = calls("Big", 1000) + calls("Middle", 300) + calls("Tiny", 1)
    after = calls("Big", 1070) + calls("Middle", 200) + calls("Tiny", 2)
    result = compare_rows(before, after)
    assert list(result.verdicts.items()) == [("Middle", "faster"), ("Big", "unchanged"), ("Tiny", "slower")]
    assert result.kernels["Middle"]["lost_seconds"] == approx(-40 * 100e-6, rel=0.05)
    assert result.status == 0
    assert compare_rows(before, after, "--threshold", "5%").regressions == ["Big"]
    assert compare_rows(before, after, "--min-impact", 0).regressions == ["Tiny"]


def test_regression_is_listed_beyond_the_top_limit(compare_rows, calls):
    result = compare_rows(calls("Big", 1000) + calls("Add", 100), calls("Big", 500) + calls("Add", 130), "--top", 1)
    assert list(result.verdicts) == ["Big", "Add"]


@pytest.mark.parametrize("factor", [1, 1.3])
@pytest.mark.parametrize("shapes", [("8", "80"), (None, None)])
def test_mix_change_is_distinguished_from_speed_change(compare_rows, calls, shapes, factor):
    def build_rows(small, large, latency_factor):
        return calls("Add", 10 * latency_factor, small, shapes[0]) + calls(
            "Add", 100 * latency_factor, large, shapes[1]
        )

    result = compare_rows(build_rows(180, 20, 1), build_rows(20, 180, factor))
    assert result.findings == ["regression"] * (factor > 1)
    is_remixed = factor == 1 and shapes == (None, None)
    assert (result.verdicts["Add"] == "remixed") == is_remixed
    assert result.kernels["Add"]["ratio"] == (None if is_remixed else approx(factor, abs=0.02))
    assert result.kernels["Add"]["mix_ratio"] == approx(91 / 19, rel=0.03)
    assert "A different mix of shapes" in result.run_command().out


def test_skewed_range_of_unrecorded_shapes_is_no_regression(compare_rows, calls):
    def build_rows(skew):
        sizes = [10 * 8 ** ((index / 400) ** skew) for index in range(400)]
        return [row for us in sizes for row in calls("Add", us, 1, None)]

    result = compare_rows(build_rows(2), build_rows(0.5))
    assert (result.verdicts, result.status) == ({"Add": "remixed"}, 0)
    assert "can hide a slowdown" in result.document["verdict"]


def test_the_shape_that_slowed_down_is_named(compare_rows, calls):
    result = compare_rows(
        calls("Add", 10, shape="8") + calls("Add", 20, shape="16"),
        calls("Add", 10, shape="8") + calls("Add", 40, shape="16"),
    )
    assert [(row["shapes"], row["ratio"]) for row in result.document["shapes"]] == [
        ("FLOAT16[16]", approx(2, rel=0.03))
    ]


def test_slowdown_of_a_third_of_the_calls_is_detected(compare_rows, calls):
    assert compare_rows(calls("Add", 10, 600), calls("Add", 10, 400) + calls("Add", 25, 200)).regressions


def test_one_stalled_call_is_no_regression(compare_rows, calls):
    assert compare_rows(calls("Add", 10), calls("Add", 10) + calls("Add", 5000, 1)).findings == []


def test_a_change_within_the_noise_passes_but_is_mentioned(compare_rows, calls):
    def build_rows(*times):
        return [row for us in times for row in calls("Add", us, 1)]

    result = compare_rows(build_rows(6, 9, 10, 14, 15), build_rows(8, 9, 13, 16, 22))
    assert (result.verdicts, result.status) == ({"Add": "unclear"}, 0)
    assert "within the noise: Add" in result.document["verdict"]


def test_single_slower_call_fails_coverage(compare_rows, calls):
    result = compare_rows(calls("Add", 10, 1), calls("Add", 13, 1))
    assert result.findings == ["coverage"]
    assert "profile more calls" in result.document["verdict"]


@pytest.mark.parametrize("other", [{"shape": "9"}, {"Input Data Types": "FLOAT"}])
def test_different_shapes_or_dtypes_are_unmatched(compare_rows, calls, other):
    result = compare_rows(calls("Add", 10), calls("Add", 10, **other))
    assert (result.verdicts, result.findings) == ({"Add": "unmatched"}, ["coverage"])
    assert "different shapes" in result.document["verdict"]
    assert compare_rows(calls("Add", 10), calls("Add", 10, **other), "--min-coverage", 0).status == 0


def test_a_side_without_shapes_is_matched_by_name(compare_rows, calls):
    assert compare_rows(calls("Add", 10, shape=None), calls("Add", 13)).regressions == ["Add"]


def test_a_rewrite_is_new_until_it_is_mapped_or_matched_by_type(compare_rows, calls):
    before = calls("aclnnOld", 10, **{"OP Type": "MatMul"})
    after = calls("aclnnNew", 5, **{"OP Type": "MatMul", "Block Num": 24, "Input Formats": "FRACTAL_NZ"})
    plain = compare_rows(before, after)
    assert plain.verdicts == {"aclnnOld": "vanished", "aclnnNew": "new"}
    assert plain.findings == ["coverage"]
    assert all(
        expected_text in plain.run_command().out for expected_text in ("New kernels", "Vanished kernels", "--map")
    )
    assert compare_rows(before, after, "--match", "op-type").verdicts == {"MatMul": "faster"}
    mapped = compare_rows(before, after, "--map", "aclnnOld=aclnnNew")
    assert mapped.verdicts == {"aclnnNew": "faster"}
    assert "8 -> 24" in mapped.run_command().out


def test_the_counter_that_moved_is_named(compare_rows, calls):
    def build_rows(us, mac, mte2):
        cells = {"aicore_time(us)": us, "total_cycles": us * 8000}
        return calls("MatMul", us, mac_ratio=mac, mte2_ratio=mte2, **cells)

    result = compare_rows(build_rows(10, 0.8, 0.6), build_rows(20, 0.4, 0.9))
    assert "mte2 ratio 0.60 -> 0.90" in result.run_command().out


def test_warm_up_calls_can_be_skipped(compare_rows, calls):
    before, after = calls("Add", 10, 20), calls("Add", 30, 14) + calls("Add", 10, 6)
    assert compare_rows(before, after).regressions == ["Add"]
    result = compare_rows(before, after, "--skip-warmup", 14)
    assert (result.findings, result.kernels["Add"]["after_calls"]) == ([], 6)


def test_the_total_is_gated_on_request_and_per_step(compare_rows, calls):
    def build_rows(steps, calls_per_step):
        return [row for step in range(steps) for row in calls("Add", 10, calls_per_step, **{"Step Id": step})]

    assert compare_rows(build_rows(4, 10), build_rows(8, 10), "--total-threshold", 5).findings == []
    assert compare_rows(build_rows(4, 10), build_rows(4, 12)).findings == []
    result = compare_rows(build_rows(4, 10), build_rows(4, 12), "--total-threshold", 5)
    assert result.findings == ["total"]
    assert "per step" in result.document["verdict"]


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--map", "Mul=Add"], "BEFORE has no kernel named Mul"),
        (["--map", "ad=Add"], "BEFORE has no kernel named ad; it has Add"),
        (["--map", "Add"], "OLD=NEW"),
        (["--threshold", "nan"], "percentage"),
        (["--skip-warmup", "40"], "leaves none of BEFORE's calls"),
    ],
)
def test_bad_usage_is_one_line(compare_rows, calls, flags, expected_text):
    outcome = compare_rows(calls("Add", 10), calls("Add", 10)).run_command(*flags)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert expected_text in outcome.err


def test_every_format_carries_the_verdict_and_keeps_a_name_as_text(compare_rows, calls):
    result = compare_rows(calls("=a|<b>", 10), calls("=a|<b>", 13))
    table, page = result.run_command("--format", "csv"), result.run_command("--format", "markdown")
    assert (table.status, page.status) == (1, 1)
    assert [(row["kernel"], row["verdict"]) for row in table.get_csv_rows()] == [("'=a|<b>", "regression")]
    assert "FAIL" in table.err
    assert "\n| =a\\|\\<b\\> | +" in page.out
    assert max(map(len, result.run_command(columns=80).out.splitlines())) <= 80


def write_scaled_copy(source, target, column, factor):
    with source.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        if row[column][:1].isdigit():
            row[column] = f"{float(row[column]) * factor:.3f}"
    return vendor_csv.write_rows(target, rows)


@pytest.mark.parametrize(
    ("sample", "column", "variants"),
    [
        ("ttk/constructed-e2e-four-modes/raw/torch_cases_result.csv", "eager_device_perf_us", ["eager"] * 3),
        ("catlass/constructed-basic-csv-and-log/raw/results.csv", "task_duration(us)", ["256x512x1024"]),
    ],
)
def test_benchmark_results_are_gated_too(tmp_path, sample, column, variants):
    before = require_shared_path(f"samples/{sample}")
    assert CompareResult(before, write_scaled_copy(before, tmp_path / before.name, column, 1.05)).status == 0
    result = CompareResult(before, write_scaled_copy(before, tmp_path / before.name, column, 1.3))
    regressed = [row for row in result.document["results"] if row["verdict"] == "regression"]
    assert result.findings == ["regression"]
    assert [row["variant"].split()[0] for row in regressed] == variants
    assert [row["ratio"] for row in regressed] == approx([1.3] * len(regressed), abs=0.001)


def test_kernels_cannot_be_compared_with_benchmark_results():
    result = CompareResult(
        require_shared_path("captures/910b-eye-shapes/raw"),
        require_shared_path("samples/catlass/real-readme-transcript"),
    )
    assert result.findings == ["coverage"]
    assert "AFTER has no kernels" in result.document["verdict"]


def test_a_misspelt_new_name_does_not_pass_the_gate(compare_rows, calls):
    unchanged_rows = calls("Big", 1000)
    result = compare_rows(unchanged_rows + calls("aclnnOld", 100), unchanged_rows + calls("aclnnNew", 200))
    outcome = result.run_command("--map", "aclnnOld=aclnnNwe")
    assert outcome.status == 2
    assert "AFTER has no kernel named aclnnNwe; it has aclnnNew" in outcome.err


def test_the_new_name_may_be_a_raw_one(compare_rows, calls):
    after = calls("Mul70", 13, **{"OP Type": "Mul"})
    assert compare_rows(calls("Add", 10), after, "--map", "Add=Mul70").regressions == ["Mul70"]


def test_case_without_a_time_is_reported_and_can_fail_the_gate(tmp_path):
    sides = tmp_path / "before.csv", tmp_path / "after.csv"
    for path, last in zip(sides, (ttk.build_case("b", 5.0), ttk.build_crashed_case("b", "Error")), strict=True):
        path.write_bytes(ttk.format_results([ttk.build_case("a"), last]).encode())
    result = CompareResult(*sides)
    assert result.findings == ["stopped_passing"]
    sides[1].write_bytes(ttk.format_results([ttk.build_case("a")]).encode())
    result = CompareResult(*sides)
    assert result.findings == []
    assert "AFTER has no time for 1 result that BEFORE timed" in result.document["verdict"]
    assert CompareResult(*sides, "--min-coverage", 100).findings == ["coverage"]


@pytest.mark.parametrize("implausible_index", [0, 1])
def test_implausible_run_gets_no_verdict(tmp_path, calls, implausible_index):
    paths = [tmp_path / "before.csv", tmp_path / "after.csv"]
    for index, path in enumerate(paths):
        cells = {vendor_csv.DURATION: "100000"} if index == implausible_index else {}
        vendor_csv.write_rows(path, calls("Add", 10, 200, **cells))
    outcome = run_command("compare", *paths)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert f"{paths[implausible_index]}: cannot be compared" in outcome.err
    assert "tasks at once on average" in outcome.err
