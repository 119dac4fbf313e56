from math import prod
from statistics import fmean

import pytest
from pytest import approx

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support import vendor_csv
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import DURATION, RowGenerator

LEVEL_1, LEVEL_2 = "exports/torch-level1-hccl", "exports/torch-level2-communication"


def report_by_op_type(path):
    document = run_command("report", path, "--by", "op-type", "--format", "json").get_json()
    return {row["op_type"]: row for row in document["kernels"]}


def read_vendor_rows(export, op_type):
    rows = vendor_csv.read_rows(next(require_shared_path(export).rglob("kernel_details.csv")))
    rows = [row for row in rows if row["OP Type"] == op_type]
    return rows, sum(float(row[DURATION]) for row in rows) / 1e6


@pytest.mark.parametrize(
    ("export", "op_type", "saturated"), [(LEVEL_2, "FlashAttentionScoreGrad", False), (LEVEL_1, "MatMulV3", True)]
)
def test_fixpipe_can_be_the_bound(export, op_type, saturated):
    row = report_by_op_type(require_shared_path(export))[op_type]
    assert (row["bound_by"], row["saturated"]) == ("fixpipe", saturated)


def test_meaningless_ratios_are_omitted():
    rows = report_by_op_type(require_shared_path(LEVEL_1))
    assert rows["TensorMove"]["memory_bound_ratio"] is None
    assert rows["TensorMove"]["cube_utilization_ratio"] is None
    assert rows["Conv2D"]["memory_bound_ratio"] > 0 < rows["Conv2D"]["cube_utilization_ratio"]


def test_attention_and_bandwidth_follow_from_the_vendors_shapes():
    actual = report_by_op_type(require_shared_path(LEVEL_2))
    forward = 4 * 16 * 4096 * 4096 * 128  # 16 heads of width 128, on 4,096 tokens.
    for op_type, flops in (("FlashAttentionScore", forward), ("FlashAttentionScoreGrad", 2.5 * forward)):
        rows, seconds = read_vendor_rows(LEVEL_2, op_type)
        assert actual[op_type]["flops_per_second"] == approx(len(rows) * flops / seconds)
    rows, seconds = read_vendor_rows(LEVEL_2, "SwiGlu")
    shapes = [row[side].strip('"') for row in rows for side in ("Input Shapes", "Output Shapes")]
    byte_count = sum(2 * prod(map(int, shape.split(","))) for shape in shapes)
    assert actual["SwiGlu"]["bytes_per_second"] == approx(byte_count / seconds)


@pytest.mark.parametrize("op_type", ["GatherV2", "GroupedMatmul"])
def test_a_kernel_that_reads_part_of_its_tensors_has_no_rate(tmp_path, op_type):
    tensors = {"Input Data Types": "FLOAT16;FLOAT16", "Input Formats": "ND;ND"}
    tensors |= {"Output Shapes": '"8,8"', "Output Data Types": "FLOAT16", "Output Formats": "ND"}
    calls = RowGenerator()
    rows = [row for name in (op_type, "MatMul") for row in calls(name, 9, 2, "8,8;8,8", **tensors)]
    actual = report_by_op_type(vendor_csv.write_rows(tmp_path / "op_summary.csv", rows))
    for field in ("bytes_per_second", "flops_per_second"):
        assert actual["MatMul"][field] and actual[op_type][field] is None


def test_peak_uses_the_recorded_cores_and_clock(tmp_path):
    write_capture(tmp_path, Job(kernels=20), kernels=1000)
    row = report_by_op_type(tmp_path)["MatMulV2"]
    assert row["peak_ratio"] == approx(row["flops_per_second"] / (24 * 1800e6 * 2 * 16**3))
    assert report_by_op_type(require_shared_path(LEVEL_2))["MatMulV3"]["peak_ratio"] is None


def test_the_imbalance_is_the_slowest_core_over_the_mean():
    directory = require_shared_path("exports/msprof-op-gemv")
    rows = vendor_csv.read_rows(next(directory.rglob("PipeUtilization.csv")))
    cycles = [int(row["aiv_total_cycles"]) for row in rows if "vector" in row["sub_block_id"]]
    (actual,) = report_by_op_type(directory).values()
    assert actual["core_imbalance_ratio"] == approx(max(cycles) / fmean(cycles))
