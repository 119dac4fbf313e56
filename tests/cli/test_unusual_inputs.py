"""Unusual inputs for which `report` and `doctor` could print a misleading message."""

import pytest

from proftail.simulator.job import Job
from tests.parsers.result_collector import write_files
from tests.support.database_writer import write_database
from tests.support.one_shot import run_command

HEADER = "Op Name,Task Type,Task Start Time(us),Task Duration(us)"
FRAMEWORK_FILES = {"a_ascend_pt/FRAMEWORK/torch.op_range": "x", "a_ascend_pt/profiler_info_0.json": "{}"}


@pytest.mark.parametrize("command_name", ["report", "doctor"])
def test_dump_only_counters_are_not_reported_as_missing(tmp_path, command_name):
    text = f"{HEADER},aic_total_cycles,aic_mac_fp16_ratio\nmm,AI_CORE,1000,5,900,0.5\n"
    out = run_command(command_name, write_files(tmp_path, {"op_summary_1.csv": text})).out
    assert "ArithmeticUtilization" in out and "only `proftail dump` shows" in out
    assert "no hardware counters" not in out and "Counters  none" not in out


@pytest.mark.parametrize("command_name", ["report", "doctor"])
def test_torch_directory_without_npu_data_gets_no_export_advice(tmp_path, command_name):
    outcome = run_command(command_name, write_files(tmp_path, FRAMEWORK_FILES))
    assert outcome.status and "no NPU-side data was recorded" in outcome.out + outcome.err


def test_absent_csv_is_not_reported_beside_a_database(tmp_path):
    output = write_files(tmp_path, FRAMEWORK_FILES) / "a_ascend_pt/ASCEND_PROFILER_OUTPUT"
    write_database(output / "ascend_pytorch_profiler_0.db", Job(kernels=12, tidy=True), kernels=40)
    assert run_command("report", tmp_path).err == ""
    outcome = run_command("doctor", tmp_path)
    assert outcome.status == 0 and "kernel_details" not in outcome.out


def test_an_export_without_names_gives_its_unattributed_time(tmp_path):
    rows = "".join(f"N/A,AI_CORE,{1000 + 30 * n},20\n" for n in range(5))
    outcome = run_command("report", write_files(tmp_path, {"op_summary_1.csv": f"{HEADER}\n{rows}"}))
    (warning,) = outcome.err.splitlines()
    assert outcome.status == 0
    assert "implausible (100% of its compute time is in 5 unattributed tasks)" in warning
    assert "5 unattributed tasks (0.100 ms)" in outcome.out
