import re
from itertools import pairwise

import pytest
from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice, SlowNetwork
from tests.support import vendor_csv
from tests.support.one_shot import run_command, run_json_report
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import DURATION, NAME, START, RowGenerator

QWEN = "captures/910b-torch-qwen"
NORM = ["Cast", "Pows", "ReduceMean", "Add", "Rsqrt", "Mul", "Cast", "Mul"]


def list_advice(path, kind):
    return [item for item in run_json_report(path)["advice"] if item["kind"] == kind]


def write_export_without_gaps(tmp_path, rows):
    now = 0
    for row in rows:
        row[START] = f"{1_780_000_000_000_000 + now}.000\t"
        now += round(float(row[DURATION]))
    return vendor_csv.write_rows(tmp_path / "op_summary.csv", rows)


def build_sequence_rows(names, us=10, **cells):
    calls = RowGenerator()
    return [row for name in names for row in calls(name, us, 1, noise=0, **cells)]


class QwenExport:
    """Expected values in milliseconds, from the vendor's export of the capture."""

    def __init__(self):
        rows = vendor_csv.read_expected_rows(QWEN)
        starts = [int(row[START].strip().replace(".", "")) for row in rows]
        self.types = [row[NAME].rpartition("_")[2] for row in rows]
        self.times = [float(row[DURATION]) / 1000 for row in rows]
        self.starts = [(start - starts[0]) / 1e6 for start in starts]
        self.span = self.starts[-1] + self.times[-1]
        self.steps = [b - a for a, b in pairwise([*self.starts[::1319], self.span])]

    def measure_sequence(self, op_types):
        size = len(op_types)
        start_indexes = [n for n in range(len(self.types)) if self.types[n : n + size] == op_types]
        return len(start_indexes), sum(sum(self.times[n : n + size]) for n in start_indexes)


def test_every_claim_on_the_first_screen_of_a_real_model_holds():
    expected_values = QwenExport()
    kernels, span, steps = sum(expected_values.times), expected_values.span, expected_values.steps
    lines = run_command("report", require_shared_path(f"{QWEN}/raw"), columns=80).out.splitlines()
    screen = " ".join(lines[:24])

    def extract_numbers(pattern):
        match = re.search(re.escape(pattern).replace(r"\#", r"([\d,.]+)"), screen)
        return [float(number.replace(",", "")) for number in match.groups()]

    def approx_values(*expected):
        return approx(expected, rel=0.004)

    def compute_percent(part, total):
        return round(100 * part / total)

    assert extract_numbers("# kernel calls took # ms on # device.") == approx_values(
        len(expected_values.times), kernels, 1
    )
    step_statistics = extract_numbers("A step takes # ms on average (# to #), over # inferred steps.")
    assert step_statistics == approx_values(span / 3, min(steps), max(steps), 3)
    share, total, host, queued = extract_numbers(
        "Idle for #% of # ms: # ms waiting for the host to launch, and # ms with the next task"
    )
    assert (share, total, host + queued) == approx_values(compute_percent(span - kernels, span), span, span - kernels)
    assert (host, queued) == approx((20.193, 9.876), rel=0.03)  # As in test_idle.py.
    assert extract_numbers("1. The host launches too slowly: # ms, #%.") == [host, compute_percent(20.193, span)]

    rotary = ["Mul", "Slice", "Transpose", "Neg", "Slice", "Transpose", "ConcatD", "Mul", "Add"]
    for rank, op_types, fused in ((2, [*rotary, "Transpose"], "rotary_mul"), (3, NORM, "rms_norm")):
        calls, time = expected_values.measure_sequence(op_types)
        assert extract_numbers(
            f"{rank}. # kernels could be one: # ms, #%. {', '.join(op_types)} ran # times: "
            f"#% of kernel time. Try torch_npu.npu_{fused}."
        ) == approx_values(len(op_types), time, compute_percent(time, span), calls, compute_percent(time, kernels))


def test_the_advice_and_steps_of_a_real_model_as_json():
    expected_values, actual = QwenExport(), run_json_report(require_shared_path(f"{QWEN}/raw"))
    by_types = {tuple(item["op_types"]): item for item in actual["advice"]}
    for op_types, kind in ((NORM, "fusion"), (["Transpose"], "data_movement")):
        item = by_types[tuple(op_types)]
        assert item["kind"] == kind
        assert (item["count"], item["seconds"] * 1000) == approx(expected_values.measure_sequence(op_types), 1e-3)
    assert [(s["step"], s["inferred"], s["kernel_calls"]) for s in actual["steps"]] == [
        (number, True, 1319) for number in (1, 2, 3)
    ]
    assert [s["seconds"] * 1000 for s in actual["steps"]] == approx(expected_values.steps, abs=0.001)
    compute = [sum(expected_values.times[n * 1319 :][:1319]) for n in range(3)]
    assert [s["compute_seconds"] * 1000 for s in actual["steps"]] == approx(compute, 1e-3)


def test_the_gaps_are_the_vendors_wait_times():
    rows, waits = vendor_csv.read_expected_rows(QWEN), {}
    for before, row in pairwise(rows):
        pair = before[NAME], row[NAME]
        waits[pair] = waits.get(pair, 0) + float(row["Task Wait Time(us)"]) / 1e6
    gaps = run_json_report(require_shared_path(f"{QWEN}/raw"))["gaps"][:10]
    actual = {(gap["previous_kernel"], gap["next_kernel"]): gap["idle_seconds"] for gap in gaps}
    assert actual == approx(dict(sorted(waits.items(), key=lambda item: -item[1])[:10]), rel=0.01)


def test_queued_kernels_are_not_attributed_to_the_host():
    path = require_shared_path("captures/910b-ascendc-matmul-long/raw")
    assert [item["kind"] for item in run_json_report(path)["advice"]] == ["queued"]
    assert run_json_report(path)["steps"] == []


def test_a_busy_device_needs_no_advice(tmp_path):
    path = write_export_without_gaps(tmp_path, build_sequence_rows(["MatMul"] * 200 + ["Transpose"]))
    assert run_json_report(path)["advice"] == []
    assert "Nothing to advise" in run_command("report", path).out


def test_idle_cause_of_an_export_is_unknown(tmp_path):
    path = vendor_csv.write_rows(tmp_path / "op_summary.csv", RowGenerator()("MatMul", 10, 3, noise=0))
    assert [(item["kind"], item["seconds"]) for item in run_json_report(path)["advice"]] == [("idle", 22e-6)]
    assert "waiting for the host" not in run_command("report", path).out


@pytest.mark.parametrize(
    ("names", "op_types", "count"),
    [
        (["Foo", "Bar", "Baz", "MatMul"] * 9, ["Foo", "Bar", "Baz"], 9),
        (["Swish", "Mul", "MatMul"] * 9, ["Swish", "Mul"], 9),
        (["Foo", "Bar", "Baz"] * 60, ["Foo", "Bar", "Baz"], 60),
        (["Foo", "Bar", "Baz", "MatMul"] * 4, None, None),
        (["Add"] * 100, None, None),
    ],
)
def test_repeated_sequences_are_detected(tmp_path, names, op_types, count):
    fusions = list_advice(write_export_without_gaps(tmp_path, build_sequence_rows(names)), "fusion")
    assert [(item["op_types"], item["count"]) for item in fusions] == [(op_types, count)] * bool(count)
    assert all(item["seconds"] == approx(count * len(op_types) * 10e-6) for item in fusions)


def test_another_stream_does_not_break_a_sequence(tmp_path):
    main = build_sequence_rows(["Foo", "Bar", "Baz", "MatMul"] * 9)
    side = build_sequence_rows(["Conv2D"] * 36, **{"Stream ID": 2})
    rows = [row for pair in zip(main, side, strict=True) for row in pair]
    assert [item["count"] for item in list_advice(write_export_without_gaps(tmp_path, rows), "fusion")] == [9]


def test_ai_cpu_kernels_are_labelled_filterable_and_advised_on(tmp_path):
    rows = build_sequence_rows(["MatMul"] * 8) + build_sequence_rows(["Sort"] * 2, **{"Task Type": "AI_CPU"})
    path = write_export_without_gaps(tmp_path, rows)
    (item,) = run_json_report(path)["advice"]
    assert (item["kind"], item["op_types"], item["seconds"]) == ("ai_cpu", ["Sort"], 20e-6)
    for by in ("kernel", "op-type"):
        page = run_command("report", path, "--filter", "ai_cpu", "--by", by).out
        assert "Sort (AI_CPU)" in page
        assert "MatMul" not in page


def test_only_long_calls_on_few_cores_count(tmp_path):
    one = {"Block Num": 1}
    rows = build_sequence_rows(["Gemm"], 500, **one) + build_sequence_rows(["Gemm"] * 9, 20, **one)
    (item,) = run_json_report(write_export_without_gaps(tmp_path, rows + build_sequence_rows(["MatMul"], 500)))[
        "advice"
    ]
    assert (item["kind"], item["count"], item["seconds"]) == ("few_cores", 1, 500e-6)


def test_waiting_for_a_straggler_is_not_attributed_to_the_network(tmp_path):
    def get_top_advice(name, fault):
        job = Job(devices=4, kernels=40, run_per_rank=True, tidy=False, faults=(fault,))
        write_capture(tmp_path / name, job, kernels=6000)
        return run_json_report(tmp_path / name)["advice"][0]

    assert get_top_advice("device", SlowDevice(2, 1.5))["title"].startswith("The other ranks wait for rank 2 ")
    assert get_top_advice("network", SlowNetwork(10))["kind"] == "communication"


def test_step_flag_limits_the_report_to_the_selected_steps():
    expected_values, actual = QwenExport(), run_json_report(require_shared_path(f"{QWEN}/raw"), "--step", 2)
    assert sum(row["calls"] for row in actual["kernels"]) == 1319
    time = sum(row["total_seconds"] for row in actual["kernels"]) * 1000
    assert time == approx(sum(expected_values.times[1319:2638]), 1e-3)
    assert [step["step"] for step in actual["steps"]] == [2]
    assert actual["devices"][0]["profiled_seconds"] * 1000 == approx(expected_values.steps[1], abs=0.001)
    assert len(run_json_report(require_shared_path(f"{QWEN}/raw"), "--step", "2-9")["steps"]) == 2
    assert "they run from 1 to 3" in run_command("report", require_shared_path(f"{QWEN}/raw"), "--step", 4).err


def test_marked_steps_keep_their_numbers():
    path = require_shared_path("exports/torch-level2-communication")
    rows = vendor_csv.read_rows(next(path.rglob("kernel_details.csv")))
    (step,) = run_json_report(path, "--step", 13)["steps"]
    assert (step["step"], step["inferred"]) == (13, False)
    assert step["kernel_calls"] == sum(not vendor_csv.is_collective(row) for row in rows)
    parts = (step[f"{part}_seconds"] for part in ("compute", "communication", "idle"))
    assert sum(parts) == approx(step["seconds"])


def test_the_user_names_the_step_kernel(tmp_path):
    path = write_export_without_gaps(tmp_path, build_sequence_rows(["Fill", "Add", "Add"] * 4))
    assert "see --step-kernel" in run_command("report", path, "--step", 1).err
    assert [s["seconds"] for s in run_json_report(path, "--step-kernel", "Fill")["steps"]] == [30e-6] * 4
    assert "has that kernel" in run_command("report", path, "--step-kernel", "Flil").err
    metrics = run_command("report", path, "--step-kernel", "Fill", "--format", "prometheus").out
    assert 'npu_steps_total{workload="default",device="0"} 4' in metrics


def test_by_run_keeps_runs_apart(tmp_path):
    calls = RowGenerator()
    for name, count in (("monday", 3), ("tuesday", 5)):
        vendor_csv.write_rows(tmp_path / name / "op_summary.csv", calls("Add", 10, count))
    actual = run_json_report(tmp_path, "--by", "run")
    for table, column in (("kernels", "calls"), ("devices", "kernel_calls")):
        assert {row["run"].split("/")[-2]: row[column] for row in actual[table]} == {"monday": 3, "tuesday": 5}
    assert "Add in tuesday/op_summary.csv" in run_command("report", tmp_path, "--by", "run").out


def test_synchronizing_host_is_not_reported_as_slow():
    capture = "captures/910b-spmm-l2cache"
    actual, rows = run_json_report(require_shared_path(f"{capture}/raw")), vendor_csv.read_expected_rows(capture)
    (item,), (gap,) = actual["advice"], actual["gaps"]
    assert (item["kind"], item["count"]) == ("synchronization", len(rows) - 1)
    waited = sum(float(row["Task Wait Time(us)"]) for row in rows) / 1e6
    assert item["seconds"] == approx(waited, rel=0.03)
    assert gap["host_call"] == "aclrtSynchronizeStream"
