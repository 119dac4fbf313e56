"""Tests `compare` on edited copies of a real model's rows. Expected values are sums of those rows."""

import re
import shlex
import subprocess
from dataclasses import replace
from decimal import Decimal

import pytest
from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowHost
from tests.cli.test_compare import CompareResult, calls, compare_rows  # noqa: F401
from tests.parsers.ttk import sample as ttk
from tests.support import vendor_csv
from tests.support.daemon import PROFTAIL
from tests.support.one_shot import run_command
from tests.support.requirements import REPOSITORY, require_shared_path
from tests.support.vendor_csv import DURATION, NAME, START

# ruff: noqa: F811

STEPS, STEP_KERNELS = 3, 1319
NORM = ["Cast", "Pows", "ReduceMean", "Add", "Rsqrt", "Mul", "Cast", "Mul"]
MATMUL = "aclnnMatmul_MatMulCommon_MatMulV2"


@pytest.fixture
def qwen():
    """The vendor's rows, each with the preceding idle microseconds in `gap`."""
    rows, end = vendor_csv.read_expected_rows("captures/910b-torch-qwen"), None
    for row in rows:
        start = Decimal(row[START])
        row["gap"], end = start - (end or start), start + Decimal(row[DURATION])
    return rows


def assign_start_times(rows):
    """Return `rows` with consecutive start times, so that an edit shifts all later rows."""
    now, timed_rows = Decimal(1_780_000_000_000_000), []
    for number, row in enumerate(rows):
        now += row["gap"]
        timed_rows.append({**row, START: f"{now:.3f}", "Task ID": number})
        del timed_rows[-1]["gap"]
        now += Decimal(row[DURATION])
    return timed_rows


@pytest.fixture
def compare_edited(compare_rows, qwen):
    return lambda after, *flags: compare_rows(assign_start_times(qwen), assign_start_times(after), *flags)


def sum_seconds_per_step(rows, column=DURATION):
    return sum(float(row[column]) for row in rows) / 1e6 / STEPS


def get_largest_component(result):
    parts = dict(result.document["change"])
    assert parts.pop("total_seconds") == approx(sum(parts.values()), abs=1e-9)
    return max(parts, key=lambda part: abs(parts[part])).removesuffix("_seconds")


def get_last_line(result):
    return result.run_command().out.splitlines()[-1]


def test_steps_that_triple_from_idle_time_give_a_caution(compare_edited, qwen):
    after = [row | {"gap": row["gap"] + 40} for row in qwen]
    result = compare_edited(after)
    step_times = result.document["pace"]
    assert (result.status, get_largest_component(result)) == (0, "idle")
    assert (step_times["per_step"], step_times["inferred"]) == (True, True)
    assert step_times["before_seconds"] == approx(
        sum_seconds_per_step(qwen) + sum_seconds_per_step(qwen, "gap"), rel=1e-5
    )
    assert result.document["change"]["idle_seconds"] == approx(STEP_KERNELS * 40e-6, rel=1e-3)
    assert get_last_line(result).startswith("CAUTION")
    assert "idle time; --step-threshold 10 would fail it" in get_last_line(result)
    assert result.run_command().out.startswith("A step: 25.0 ms before, 77.7 ms after (+52.7 ms,")
    assert compare_edited(after, "--step-threshold", 10).findings == ["step"]
    assert get_last_line(compare_edited(after, "--step-threshold", 250)).startswith("PASS")


def test_more_calls_of_the_same_kernels_are_attributed_to_call_counts(compare_edited, qwen):
    duplicated_rows = [row for row in qwen if "Transpose" in row[NAME] or "aclnnMul_" in row[NAME]]
    after = [output_row for row in qwen for output_row in [row, row | {"gap": 0}][: 1 + (row in duplicated_rows)]]
    result = compare_edited(after)
    assert (result.status, get_largest_component(result)) == (0, "calls")
    assert result.document["change"]["calls_seconds"] == approx(sum_seconds_per_step(duplicated_rows), rel=1e-4)
    counts = {row["kernel"]: row for row in result.document["calls"]}
    assert counts.keys() == {row[NAME] for row in duplicated_rows}
    assert [counts["aclnnMul_MulAiCore_Mul"][f"{s}_calls"] for s in ("before", "after")] == [218, 436]
    assert "Calls in a step that changed" in result.run_command().out
    assert "number of calls; --step-threshold" in get_last_line(result)
    assert compare_edited(after, "--step-threshold", 10).findings == ["step"]


def test_a_renamed_kernel_that_is_ten_times_slower_is_paired(compare_edited, qwen):
    old = [row for row in qwen if row[NAME] == "aclnnTriu_Triu_Triu"]
    slower = vendor_csv.scale_durations(qwen, "aclnnTriu_", 10)
    after = [row | {NAME: "my_mask"} if "aclnnTriu_" in row[NAME] else row for row in slower]
    result = compare_edited(after)
    assert (result.status, get_largest_component(result)) == (0, "new")
    assert result.document["change"]["new_seconds"] == approx(10 * sum_seconds_per_step(old), rel=1e-4)
    assert result.document["change"]["vanished_seconds"] == approx(-sum_seconds_per_step(old), rel=1e-4)
    (pair,) = result.document["replacements"]
    assert (pair["kind"], pair["before"], pair["after"]) == ("rename", old[0][NAME], "my_mask")
    assert pair["lost_seconds"] == approx(9 * STEPS * sum_seconds_per_step(old), rel=1e-4)
    assert "--map aclnnTriu_Triu_Triu=my_mask" in get_last_line(result)
    assert "was not judged; --min-coverage 90" in get_last_line(result)
    assert compare_edited(after, "--map", "aclnnTriu_Triu_Triu=my_mask").regressions == ["my_mask"]


def test_longer_calls_without_shapes_are_unclear_and_reduce_coverage(compare_edited, qwen):
    kernel_rows = [row for row in qwen if row[NAME] == MATMUL]
    longest = sorted(kernel_rows, key=lambda row: float(row[DURATION]))[-3:]
    after = [vendor_csv.scale_durations([row], "", 3)[0] if row in longest else row for row in qwen]
    result = compare_edited(after)
    assert (result.verdicts[MATMUL], get_largest_component(result)) == ("unclear", "unclear")
    assert result.document["change"]["unclear_seconds"] == approx(2 * sum_seconds_per_step(longest), rel=1e-4)
    covered = result.document["totals"]["kernels"]["before_coverage_ratio"]
    assert covered == approx(1 - sum_seconds_per_step(kernel_rows) / sum_seconds_per_step(qwen), abs=1e-4)
    assert get_last_line(result).startswith("CAUTION")
    assert compare_edited(after, "--min-coverage", 90).findings == ["coverage"]


def test_eight_kernels_fused_into_one_are_a_fusion_and_no_faster_cast(compare_edited, qwen):
    types, after, fused, index = [row[NAME].rpartition("_")[2] for row in qwen], [], [], 0
    while index < len(qwen):
        if types[index : index + 8] == NORM:
            fused += qwen[index : index + 8]
            after.append(qwen[index] | {NAME: "RmsNorm", DURATION: "12.0"})
            index += 8
        else:
            after.append(qwen[index])
            index += 1
    result = compare_edited(after)
    (pair,) = result.document["replacements"]
    assert (pair["kind"], pair["after"], pair["count"]) == ("fusion", "RmsNorm", 147)
    assert [name.rpartition("_")[2] for name in pair["before"].split()] == NORM
    assert pair["lost_seconds"] == approx(147 * 12e-6 - STEPS * sum_seconds_per_step(fused), rel=1e-4)
    assert not {"faster", "slower", "regression"} & set(result.verdicts.values())
    change = result.document["change"]
    vanished_rows = [row for row in fused if result.verdicts[row[NAME]] == "vanished"]
    assert change["new_seconds"] == approx(49 * 12e-6)
    assert change["vanished_seconds"] == approx(-sum_seconds_per_step(vanished_rows), rel=1e-4)
    assert abs(change["speed_seconds"]) < 0.02 * abs(change["total_seconds"])
    assert result.status == 0


@pytest.mark.parametrize(("outcome", "findings"), [("FAIL", ["stopped_passing"]), ("PASS", []), ("COMPILE_ONLY", [])])
def test_a_case_that_stopped_passing_fails(tmp_path, outcome, findings):
    sides, text = (tmp_path / "before.csv", tmp_path / "after.csv"), ttk.format_results([ttk.build_case("a")])
    sides[0].write_bytes(text.encode())
    sides[1].write_bytes(text.replace("PASS", outcome).encode())
    result = CompareResult(*sides)
    assert result.findings == findings
    assert [case["outcome"] for case in result.document["stopped_passing"]] == ["FAIL"] * len(findings)
    assert CompareResult(*reversed(sides)).findings == []


def test_kernels_outside_complete_steps_are_excluded(compare_rows, calls):
    def build_rows(warm_up):
        steps = [row for n in range(4) for row in calls("Add", 10, 10, noise=0, **{"Step Id": n})]
        return calls("Add", 500, warm_up, shape="9", noise=0) + steps

    change = compare_rows(build_rows(0), build_rows(20), "--min-coverage", 0).document["change"]
    assert set(change.values()) == {0}


def test_step_is_never_compared_with_a_whole_run(compare_rows, calls):
    marked = [row for n in range(4) for row in calls("Add", 10, 10, noise=0, **{"Step Id": n})]
    result = compare_rows(marked, calls("Add", 10, 40, noise=0), "--step-threshold", 1)
    assert (result.document["pace"]["per_step"], result.document["pace"]["ratio"]) == (False, 1)
    assert result.findings == []


def test_the_total_threshold_takes_no_inferred_steps(compare_edited, qwen):
    result = compare_edited([*qwen, qwen[0] | {"gap": 500}, *qwen[1:]], "--total-threshold", 10)
    assert result.findings == ["total"]
    assert result.document["pace"]["ratio"] == approx(1, abs=0.01)


def test_speed_and_mix_are_separated_if_shapes_are_recorded(compare_rows, calls):
    def build_rows(small, large, latency_factor):
        return calls("Add", 10 * latency_factor, small, "8", 0) + calls("Add", 100, large, "80", 0)

    change = compare_rows(build_rows(60, 40, 1), build_rows(40, 60, 2)).document["change"]
    assert change["speed_seconds"] == approx(40 * 10e-6)
    assert change["mix_seconds"] == approx(20 * 90e-6)
    assert change["calls_seconds"] == 0


def test_skipped_warm_up_calls_do_not_lengthen_the_span(compare_rows, calls):
    before = calls("Add", 10, 20, noise=0)
    after = [row | {DURATION: "20"} for row in before[:5]] + before[5:]
    assert compare_rows(before, after).document["change"]["speed_seconds"] == approx(50e-6)
    assert compare_rows(before, after, "--skip-warmup", 5).document["change"]["speed_seconds"] == 0


def test_pypto_launch_is_one_call_in_report_and_compare(tmp_path):
    capture = require_shared_path("captures/910b-pypto-mix")
    rows = vendor_csv.read_expected_rows("captures/910b-pypto-mix")
    seconds = sum(float(row[DURATION]) for row in rows if row["Context ID"] == "0") / 1e6
    without_context = tmp_path / "kernel_details.csv"
    lines = (f"{row['Op Name']},{row[START]},{row[DURATION]}\n" for row in rows)
    without_context.write_text("Name,Start Time(us),Duration(us)\n" + "".join(lines))
    for path in (capture / "raw", *capture.glob("expected/*.db"), capture / "expected", without_context):
        # Without context ids the last task to start is taken as the kernel, which holds for 294 of the launches.
        expected = (300, approx(seconds, rel=1e-3 if path == without_context else 1e-6))
        (kernel,) = run_command("report", path, "--format", "json").get_json()["kernels"]
        assert (kernel["calls"], kernel["total_seconds"]) == expected
        row = CompareResult(capture / "raw", path).kernels["PYPTO_add_binary_kernel"]
        assert (row["after_calls"], row["after_total_seconds"]) == expected


def test_pypto_jit_scheduler_is_no_kernel_and_gets_no_advice(tmp_path):
    (tmp_path / "kernel_details.csv").write_text(
        "Name,Accelerator Core,Start Time(us),Duration(us)\n"
        "simpler_aicpu_exec_0123456789abcdef,AI_CPU,1000,10010\naicore_kernel_0,MIX_AIC,1005,10000\n"
    )
    report = run_command("report", tmp_path, "--format", "json").get_json()
    assert [kernel["total_seconds"] for kernel in report["kernels"]] == [0.01]
    assert report["devices"][0]["compute_seconds"] == approx(0.01001) and not report["advice"]


def test_benchmark_results_can_be_renamed_by_their_printed_names():
    sides = (
        require_shared_path("samples/pypto/constructed-ascend950-clock"),
        require_shared_path("samples/pypto/real-mla-prolog-static"),
    )
    assert CompareResult(*sides).findings == ["coverage"]
    result = CompareResult(*sides, "--map", "PROGRAM_ENTRY span=span")
    assert result.findings == ["regression"]
    assert "2.39 ms" in result.run_command().out


def test_environment_differences_are_reported(tmp_path):
    for level in (0, 1):
        write_capture(tmp_path / str(level), Job(level=level), kernels=500)
    result = CompareResult(tmp_path / "0", tmp_path / "1")
    assert result.document["differences"] == [{"fact": "level", "before": "0", "after": "1"}]


@pytest.mark.parametrize(("faults", "status"), [((), 0), ((SlowHost(4),), 1)])
def test_documented_ci_recipe_gates_an_irregular_job(tmp_path, faults, status):
    job = Job(tidy=False, devices=2, run_per_rank=True, kernels=40, step_marks="mstx")
    write_capture(tmp_path / "main", job, kernels=3000)
    write_capture(tmp_path / "branch", replace(job, seed=1, faults=faults), kernels=3000)
    page = (REPOSITORY / "docs/compare.md").read_text()
    recipe = re.search(r"## In CI\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    program = f'proftail() {{ {shlex.join(PROFTAIL)} "$@"; }}\n'
    process = subprocess.run(["bash", "-ec", program + recipe], cwd=tmp_path, capture_output=True)
    assert process.returncode == status, process.stderr
    assert ("most of all from idle time" in (tmp_path / "comment.md").read_text()) == bool(status)


def test_a_kernel_that_waits_for_peers_is_never_a_regression(compare_rows, calls):
    def build_rows(us):
        return calls("Add", 100, noise=0) + calls("MoeDistributeCombineV2", us, noise=0)

    result = compare_rows(build_rows(100), build_rows(200))
    assert (result.verdicts["MoeDistributeCombineV2"], result.status) == ("unclear", 0)
    assert result.document["change"]["waiting_seconds"] == approx(40 * 100e-6)
    assert "includes waiting for peers" in result.document["verdict"]


@pytest.fixture
def training():
    """The rows of a step at level 0, of which 90% is communication and idle time."""
    (path,) = require_shared_path("exports/torch-level0-hccl").rglob("kernel_details.csv")
    return vendor_csv.read_rows(path)


def test_longer_calls_of_a_rare_kernel_without_shapes_are_unclear(compare_rows, training):
    addmm = "aclnnAddmm_MatMulCommon_MatMulV2"
    kernel_rows = sorted((row for row in training if row[NAME] == addmm), key=lambda r: float(r[DURATION]))
    assert len(kernel_rows) == 3
    after = [vendor_csv.scale_durations([row], "", 3)[0] if row in kernel_rows[1:] else row for row in training]
    result = compare_rows(training, after)
    delta_seconds = 2 * sum(float(row[DURATION]) for row in kernel_rows[1:]) / 1e6
    assert (result.status, result.verdicts[addmm]) == (0, "unclear")
    assert result.document["change"]["unclear_seconds"] == approx(delta_seconds, rel=1e-4)
    assert get_last_line(result).startswith("CAUTION")


def test_more_kernel_time_in_an_unchanged_step_gives_a_caution(compare_rows, training):
    duplicated_rows = [row | {START: Decimal(row[START]) + 1} for row in training if "Foreach" in row[NAME]]
    result = compare_rows(training, training + duplicated_rows)
    assert result.status == 0
    assert result.document["change"]["total_seconds"] == approx(0, abs=1e-5)
    assert get_last_line(result).startswith("CAUTION")
    assert "--total-threshold 10 would fail it" in get_last_line(result)
    assert compare_rows(training, training + duplicated_rows, "--total-threshold", 10).findings == ["total"]
    assert get_last_line(compare_rows(training, training + duplicated_rows, "--total-threshold", 90))[:4] == "PASS"


def test_comparing_host_marked_steps_with_kernel_bounded_steps_warns():
    table, database = (require_shared_path(f"exports/torch-level1-{name}") for name in ("hccl", "database"))
    (warning,) = CompareResult(table, database).document["warnings"]
    # The host's range takes 151.9 ms, and the tasks in it span 132.2 ms.
    assert warning.startswith("13% of AFTER's step time lies outside")
    assert CompareResult(database, table).document["warnings"][0].startswith("13% of BEFORE's")
    assert CompareResult(database, database).document["warnings"] == []
