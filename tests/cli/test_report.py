import math
import os
import pty
import re
import subprocess
from collections import defaultdict
from contextlib import suppress

import pytest
from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice, SlowHost, SlowNetwork
from proftail.simulator.ops import SimulatedOpKind
from tests.parsers.ttk import sample as ttk
from tests.support import vendor_csv
from tests.support.daemon import PROFTAIL, Metrics, build_environment
from tests.support.one_shot import run_command, run_json_report
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import CAPTURES, DURATION, NAME, RowGenerator, is_collective

QWEN = "captures/910b-torch-qwen"
LEVEL_2 = "exports/torch-level2-communication"


def report_by_kernel(*arguments):
    return {row["kernel"]: row for row in run_json_report(*arguments)["kernels"]}


def compute_percentile(values, percent):
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


@pytest.fixture
def write_export(tmp_path):
    return lambda rows: vendor_csv.write_rows(tmp_path / "op_summary.csv", rows)


@pytest.mark.parametrize("capture", CAPTURES)
def test_totals_are_the_vendors(capture):
    vendor_rows, actual = vendor_csv.read_expected_rows(capture), run_json_report(require_shared_path(f"{capture}/raw"))
    # The PyPTO capture runs its kernels on stream 46, and their AI CPU schedulers on two others.
    vendor_rows = [row for row in vendor_rows if not row[NAME].startswith("PYPTO_") or row["Stream ID"] == "46"]
    for table, expects_collective in (("kernels", False), ("collectives", True)):
        times = [float(row[DURATION]) / 1e6 for row in vendor_rows if is_collective(row) == expects_collective]
        assert sum(row["calls"] for row in actual[table]) == len(times)
        total = sum(row["total_seconds"] for row in actual[table])
        assert total == approx(sum(times), abs=2e-9 * len(times))


def test_all_kernel_statistics_match_the_vendors():
    times = defaultdict(list)
    for row in vendor_csv.read_expected_rows(QWEN):
        times[row[NAME]].append(float(row[DURATION]) / 1e6)
    actual = report_by_kernel(require_shared_path(f"{QWEN}/raw"))
    assert list(actual) == sorted(times, key=lambda name: -sum(times[name]))
    for name, durations in times.items():
        assert actual[name]["calls"] == len(durations)
        assert actual[name]["share_ratio"] == approx(sum(durations) / sum(map(sum, times.values())), 1e-3)
        statistics = [actual[name][f"{f}_seconds"] for f in ("avg", "min", "p50", "p99", "max")]
        ranked = compute_percentile(durations, 50), compute_percentile(durations, 99)
        assert statistics == approx(
            [sum(durations) / len(durations), min(durations), *ranked, max(durations)], abs=2e-9
        )


def test_quantiles_of_a_long_profile_stay_within_one_percent(tmp_path, monkeypatch):
    monkeypatch.setattr("proftail.aggregation.offline.kernel_summary.MAX_EXACT_CALLS", 3000)
    ground_truth = write_capture(tmp_path, Job(devices=3, kernels=20), kernels=6000)
    times = defaultdict(list)
    for task in ground_truth.get_executions():
        times[ground_truth.catalog.ops[task["op"]].label].append((task["end"] - task["start"]) / 1e9)
    actual = report_by_kernel(tmp_path)
    for name, durations in times.items():
        assert actual[name]["p50_seconds"] == approx(compute_percentile(durations, 50), rel=0.01)
        assert actual[name]["p99_seconds"] == approx(compute_percentile(durations, 99), rel=0.01)


def test_grouping_by_op_type_and_by_shape(write_export):
    calls, add = RowGenerator(), {"OP Type": "Add"}
    path = write_export(
        calls("aclnnAdd_A", 10, 2, "8", **add)
        + calls("aclnnAdd_A", 20, 3, "16", **add)
        + calls("aclnnAdds_A", 1, 4, "8", **add)
    )
    rows = run_command("report", path, "--by", "op-type", "--format", "csv").get_csv_rows()
    assert [(row["op_type"], row["calls"]) for row in rows] == [("Add", "9")]
    assert [(r["kernel"], r["shapes"], r["calls"]) for r in run_json_report(path, "--by", "shape")["kernels"]] == [
        ("aclnnAdd_A", "FLOAT16[16]", 3),
        ("aclnnAdd_A", "FLOAT16[8]", 2),
        ("aclnnAdds_A", "FLOAT16[8]", 4),
    ]


def test_top_and_filter_keep_shares_of_the_whole(write_export):
    calls = RowGenerator()
    path = write_export([*calls("Add", 50, noise=0), *calls("MatMul", 30, noise=0), *calls("Mul", 20, noise=0)])
    shares = {k: row["share_ratio"] for k, row in report_by_kernel(path, "--filter", "mul", "--top", 1).items()}
    assert shares == {"MatMul": approx(0.3)}
    assert "Not shown: 2 cheaper kernels." in run_command("report", path, "--top", 1).out
    assert "no kernel matches --filter conv" in run_command("report", path, "--filter", "conv").err


def test_counters_and_flops_of_a_real_matmul_follow_from_the_vendors_columns():
    (path,) = require_shared_path("exports/op-summary-mlp").rglob("op_summary_*.csv")
    name = "aclnnAddmm_MatMulCommon_MatMulV2"
    rows = [row for row in vendor_csv.read_rows(path) if row[NAME] == name]

    def compute_weighted_mean(column, weight):
        weights = [float(row[weight]) for row in rows]
        return sum(float(r[column]) * w for r, w in zip(rows, weights, strict=True)) / sum(weights)

    def compute_flops(row):
        m, k = map(int, row["Input Shapes"].strip('"').split(";")[0].split(","))
        return 2 * m * k * int(row["Output Shapes"].strip('"').split(",")[1])

    actual = report_by_kernel(path)[name]
    mac, mte2 = (compute_weighted_mean(f"aic_{pipe}_ratio", "aic_total_cycles") for pipe in ("mac", "mte2"))
    assert (actual["mac_ratio"], actual["memory_bound_ratio"]) == approx((mac, mte2 / mac), rel=0.01)
    assert actual["cube_utilization_ratio"] == approx(
        compute_weighted_mean("cube_utilization(%)", DURATION) / 100, 1e-3
    )
    seconds = sum(float(row[DURATION]) for row in rows) / 1e6
    assert actual["flops_per_second"] == approx(sum(map(compute_flops, rows)) / seconds)


@pytest.mark.parametrize("capture", ["310p-hwts", "910b-two-devices-hccl", "950-eager"])
def test_raw_counters_give_the_verdicts_that_the_vendors_do(capture):
    raw, exported = (report_by_kernel(require_shared_path(f"constructed/{capture}/{f}")) for f in ("raw", "expected"))
    assert any(row["bound_by"] for row in raw.values())
    for name, row in exported.items():
        assert raw[name]["bound_by"] == row["bound_by"]
        for field in ("cube_utilization_ratio", "memory_bound_ratio"):
            assert raw[name][field] == (None if row[field] is None else approx(row[field], rel=0.02))


@pytest.mark.parametrize(
    ("mac", "vec", "scalar", "mte2", "verdict"),
    [
        (0.85, 0, 0.2, 0.9, "cube"),  # MTE2 is higher, but further below its threshold.
        (0.3, 0, 0.2, 0.96, "memory"),
        (0, 0.81, 0.2, 0.5, "vector"),
        (0.1, 0, 0.9, 0.5, "scalar"),
        (0.2, 0, 0.3, 0.85, "near memory"),
        (0.2, 0, 0.3, 0.6, "no unit"),
    ],
)
def test_the_verdict_follows_the_documented_rule(write_export, mac, vec, scalar, mte2, verdict):
    counters = {"mac_ratio": mac, "vec_ratio": vec, "scalar_ratio": scalar, "mte2_ratio": mte2}
    path = write_export(RowGenerator()("Op", 10, total_cycles=80_000, **{"aicore_time(us)": 10}, **counters))
    bounds = run_command("report", path).out.partition("What bounds them\n")[2].splitlines()
    assert bounds[2].endswith(f"  {verdict}")
    assert report_by_kernel(path)["Op"]["saturated"] == (" " not in verdict)


def test_what_was_not_collected_is_absent_not_zero():
    path = require_shared_path(f"{QWEN}/raw")
    for row in run_json_report(path)["kernels"]:
        assert row["cube_utilization_ratio"] is row["bound_by"] is row["flops_per_second"] is None
    assert "no hardware counters" in run_command("report", path).out


def test_impossible_counters_are_omitted_with_a_warning():
    actual = run_json_report(require_shared_path("captures/910b-eye-shapes/raw"))
    assert actual["kernels"][0]["counters"] == []
    assert re.search(r"counter records? \(impossible counters\)", actual["warnings"][0])


def test_collectives_have_a_separate_table_without_call_numbers(tmp_path):
    ground_truth = write_capture(tmp_path, Job(devices=2, kernels=20), kernels=2000)
    rows = run_command("report", tmp_path, "--format", "csv", "--table", "collectives").get_csv_rows()
    totals = ground_truth.group_totals(lambda device, op: op.op_type, SimulatedOpKind.COLLECTIVE)
    assert {r["op"]: (int(r["calls"]), float(r["total_seconds"])) for r in rows} == {
        op: approx(tuple(total)) for op, total in totals.items()
    }
    sizes = {op.op_type: 2 * op.elements for op in ground_truth.catalog.ops if op.kind == SimulatedOpKind.COLLECTIVE}
    assert {row["op"]: int(row["bytes"]) / int(row["calls"]) for row in rows} == sizes


def test_communication_counts_only_where_no_compute_overlaps_it(write_export):
    def build_row(name, start, us, **cells):
        (row,) = RowGenerator()(name, us, 1, noise=0, **cells)
        return row | {vendor_csv.START: f"{1_780_000_000_000_000 + start}.000\t"}

    reduce = build_row("hcom_allReduce__1_0_1", 20, 40, **{"Task Type": "COMMUNICATION"})
    (device,) = run_json_report(write_export([build_row("Add", 0, 30), reduce, build_row("Mul", 80, 20)]))["devices"]
    split = [device[f"{part}_seconds"] for part in ("compute", "communication", "idle")]
    assert split == approx([50e-6, 30e-6, 20e-6])


@pytest.mark.parametrize(("fault", "part"), [(SlowHost(20), "idle"), (SlowNetwork(20), "communication")])
def test_host_bound_and_network_bound_jobs_have_different_breakdowns(tmp_path, fault, part):
    write_capture(tmp_path, Job(kernels=20, faults=(fault,)), kernels=2000)
    (device,) = run_json_report(tmp_path)["devices"]
    assert device[f"{part}_seconds"] > 0.6 * device["profiled_seconds"]


@pytest.mark.parametrize("run_per_rank", [False, True])
def test_the_straggler_is_named_and_those_who_wait_for_it_are_not(tmp_path, run_per_rank):
    job = Job(devices=4, faults=(SlowDevice(2, 1.1),), run_per_rank=run_per_rank)
    paths = write_capture(tmp_path, job, kernels=12_000).paths
    ratios = [device["straggler_ratio"] for device in run_json_report(*paths)["devices"]]
    assert ratios == approx([1, 1, 1.1, 1], abs=0.02)
    page = run_command("report", tmp_path).out
    assert page.count("is a straggler") == 1
    assert "Device 2 is a straggler" in page


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        ("310b-no-node-info", "only control tasks"),
        ("310b-no-pmu", "none finished"),
        ("310b-host-only", "no device task records"),
    ],
)
def test_a_capture_without_kernels_says_why(capture, cause):
    outcome = run_command("report", require_shared_path(f"captures/{capture}/raw"))
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def test_an_empty_run_does_not_stop_the_others():
    outcome = run_command("report", require_shared_path("captures/310b-no-pmu/raw"), require_shared_path(f"{QWEN}/raw"))
    assert outcome.status == 0
    assert outcome.out.startswith("3,957 kernel calls")
    assert "none finished" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--table", "devices"], "--format csv"),
        (["--format", "csv", "--table", "nothing"], "kernels, collectives, devices"),
        (["--format", "prometheus", "--top", "3"], "every series"),
        (["--top", "-1"], "--top"),
        (["--filter", "("], "--filter"),
        (["/no/such/path"], "/no/such/path"),
    ],
)
def test_bad_usage_is_one_line(write_export, arguments, expected_text):
    outcome = run_command("report", write_export(RowGenerator()("Add", 5)), *arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert expected_text in outcome.err


def test_the_prometheus_format_has_the_same_totals():
    path = require_shared_path(f"{QWEN}/raw")
    metrics = Metrics(run_command("report", path, "--format", "prometheus").out)
    calls = {name: row["calls"] for name, row in report_by_kernel(path).items()}
    assert metrics.sum_by_label("kernel", "npu_kernel_calls_total") == calls


@pytest.mark.parametrize("columns", [80, 120, 200])
@pytest.mark.parametrize("by", ["kernel", "shape"])
def test_terminal_output_wraps_without_dropping_words(columns, by):
    piped, terminal_output = (
        run_command("report", require_shared_path(LEVEL_2), "--by", by, columns=c).out for c in (0, columns)
    )
    assert all(len(line) <= columns or " " not in line.strip() for line in terminal_output.splitlines())
    assert {word for word in piped.split() if word.strip("-")} <= set(terminal_output.split())


def test_control_characters_in_a_name_are_escaped(write_export):
    page = run_command("report", write_export(RowGenerator()("A\x1b[2J\u202eB", 5))).out
    assert "\x1b" not in page
    assert "A\\x1b[2J\\u202eB  100.0%" in page


def test_long_input_shows_progress_on_a_terminal_and_keeps_it_out_of_the_result(tmp_path):
    write_capture(tmp_path / "run", Job(), kernels=45_000, keep_executions=False)
    screen, terminal = pty.openpty()
    with (tmp_path / "page").open("w") as page:
        arguments, variables = ([*PROFTAIL, "report", tmp_path / "run"], build_environment({"TERM": "xterm"}))
        process = subprocess.Popen(arguments, stdout=page, stderr=terminal, env=variables)
    os.close(terminal)
    terminal_output = b""
    # Reading a closed pseudo-terminal raises OSError.
    with open(screen, "rb", buffering=0) as output, suppress(OSError):
        while chunk := output.read(4096):
            terminal_output += chunk
    assert process.wait() == 0
    assert b" MB" in terminal_output
    assert (tmp_path / "page").read_text().startswith("45,000 kernel calls")


def test_an_export_that_is_skipped_as_a_copy_is_named(tmp_path):
    rows = RowGenerator()("Add", 10)
    first, second = (vendor_csv.write_rows(tmp_path / f"{name}.csv", rows) for name in "ab")
    outcome = run_command("report", tmp_path)
    assert outcome.out.startswith("40 kernel calls")
    assert outcome.err == f"proftail: {second}: skipped, since it is counted from {first}\n"


def test_an_export_beside_its_raw_data_needs_no_warning():
    assert run_json_report(require_shared_path(QWEN))["warnings"] == []


def test_csv_warns_of_the_tasks_that_it_has_no_row_for(write_export):
    calls = RowGenerator()
    outcome = run_command("report", write_export(calls("Add", 10) + calls("N/A", 10, 3)), "--format", "csv")
    assert [row["calls"] for row in outcome.get_csv_rows()] == ["40"]
    assert "not among the kernels: 3 unattributed tasks" in outcome.err


def test_device_with_a_rank_is_distinguished_from_one_without(tmp_path):
    calls = RowGenerator()
    for directory in ("loose", "rank0_ascend_pt"):
        vendor_csv.write_rows(tmp_path / directory / "op_summary.csv", calls("Add", 100))
    assert "\n0 (rank 0) " in run_command("report", tmp_path).out


@pytest.mark.parametrize(("pattern", "cases"), [("SMALL", ["small"]), ("加法|wrong", ["small", "wrong"]), ("xyz", [])])
def test_the_filter_chooses_among_benchmark_results(tmp_path, pattern, cases):
    (tmp_path / "result.csv").write_bytes(ttk.format_results().encode())
    document = run_json_report(tmp_path, "--filter", pattern)
    assert [row["case"] for row in document.get("ttk", [])] == cases
    assert document["warnings"] == ([] if cases else ["no result matches --filter xyz"])


@pytest.mark.parametrize("calls", [2, 40])
def test_an_export_without_a_needed_column_says_which_are_needed(write_export, calls):
    rows = [{k: v for k, v in row.items() if k != DURATION} for row in RowGenerator()("Add", 10, calls)]
    outcome = run_command("report", write_export(rows))
    assert outcome.status == 2
    assert "columns for a name, start time and duration" in outcome.err
