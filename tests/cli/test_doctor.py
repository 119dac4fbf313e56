import csv
import json
import os
import re
import shutil
import subprocess

import pytest

from proftail.cli import main
from proftail.simulator.capture import CaptureWriter, write_capture
from proftail.simulator.job import Job
from tests.parsers.catlass import sample as catlass
from tests.parsers.pypto import sample as pypto
from tests.parsers.result_collector import write_files
from tests.parsers.ttk import sample as ttk
from tests.support.daemon import PROFTAIL, build_environment, get_unprivileged_prefix
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.requirements import require_shared_path

MSPROF_SNIPPET = "msprof --task-time=l1 --aic-metrics=PipeUtilization"
TORCH_SNIPPET = "profiler_level=torch_npu.profiler.ProfilerLevel.Level1"


@pytest.fixture
def doctor(capsys):
    def run_doctor(*arguments, status=0):
        exit_status = main.main(["doctor", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert exit_status == status, out + err
        return out + err

    return run_doctor


def parse_properties(output):
    return dict(re.findall(r"^  (\S+(?: out)?)  +(.*)", output, re.MULTILINE))


def backdate_files(root, seconds):
    for path in root.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime - seconds))


@pytest.mark.parametrize(
    ("name", "chip", "level", "shapes", "counters", "advice"),
    [
        ("310b-lpnorm-shapes", "310B", "1", True, True, None),
        ("910b-eye-shapes", "910B", "1", True, False, "impossible values"),
        ("910b-spmm-l2cache", "910B", "1", False, True, "No setting adds them"),
        ("910b-ascendc-matmul", "910B", "0", False, True, MSPROF_SNIPPET),
        ("910b-ascendc-matmul-long", "910B", "0", False, True, MSPROF_SNIPPET),
        ("910b-pypto-mix", "910B", "0", False, True, MSPROF_SNIPPET),
        ("910b-torch-add-multislice", "910B", "0", False, True, MSPROF_SNIPPET),
        ("910b-torch-qwen", "910B", "0", False, False, TORCH_SNIPPET),
    ],
)
def test_a_real_capture_is_described(doctor, name, chip, level, shapes, counters, advice):
    with require_shared_path(f"captures/{name}/expected/op_summary.csv").open() as vendor:
        tasks_per_kernel = 3 if "pypto" in name else 1  # A PyPTO launch also has two scheduler tasks.
        rows = len(list(csv.DictReader(vendor))) // tasks_per_kernel
    output = doctor(require_shared_path(f"captures/{name}/raw"))
    properties = parse_properties(output)
    assert (properties["Chip"], properties["Level"]) == (chip, level)
    assert properties["Holds"].startswith(f"{rows:,} kernel execution")
    assert (properties["Shapes"] != "none", "pipe" in properties["Counters"]) == (shapes, counters)
    assert advice in output if advice else "Advice" not in properties
    assert (MSPROF_SNIPPET in output or TORCH_SNIPPET in output) == (level == "0")


def test_direct_launch_gets_no_advice_to_raise_the_level(doctor):
    output = doctor(require_shared_path("captures/910b-div-node-info/raw"))
    assert parse_properties(output)["Holds"] == "510 kernel executions"
    assert "No setting adds them" in output
    assert MSPROF_SNIPPET not in output


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("310b-host-only", "No device has flushed"),
        ("310b-no-node-info", "only control tasks"),
        ("310b-no-pmu", "none finished"),
    ],
)
def test_a_real_capture_without_a_finished_kernel_says_why(doctor, name, cause):
    properties = parse_properties(doctor(require_shared_path(f"captures/{name}/raw"), status=1))
    assert (properties["Chip"], properties["Holds"]) == ("310B", "no kernels")
    assert cause in properties["Problem"]


@pytest.mark.parametrize(
    ("path", "format_name", "advice"),
    [
        ("exports/op-summary-mlp", "op_summary export", None),
        ("exports/torch-level1-hccl", "torch_npu export", None),
        ("exports/torch-level0-hccl", "torch_npu export", TORCH_SNIPPET),
        ("exports/msprof-op-gemv", "msprof op output", None),
        ("samples/ttk/real-kernel-apply-keras-momentum/raw/result.csv", "TTK results", "was timed"),
        ("samples/catlass/real-readme-transcript/raw", "CATLASS tuner results", None),
        ("samples/pypto/real-mla-prolog-static/raw", "PyPTO run", None),
    ],
)
def test_other_sources_are_named(doctor, path, format_name, advice):
    output = doctor(require_shared_path(path))
    assert parse_properties(output)["Format"] == format_name
    assert advice in output if advice else "Advice" not in output
    assert output.endswith("1 run, no problem.\n")


def test_live_job_goes_from_unflushed_to_complete(doctor, tmp_path):
    writer = CaptureWriter(tmp_path, Job(kernels=20, tidy=True), chunk_bytes=256 << 10)
    writer.advance_time(kernels=500)
    output = doctor(tmp_path, status=1)
    assert "No device has flushed" in output
    assert "wait or stop profiling" in output

    writer.advance_time(kernels=5000)
    output = doctor(tmp_path)
    assert "its latest kernels have not been flushed yet" in output
    assert "killed" not in output
    backdate_files(tmp_path, 3 * 3600)
    assert "Nothing has been written for 3 h, so the job is idle or was killed" in doctor(tmp_path)

    calls = writer.stop().total().calls
    properties = parse_properties(doctor(tmp_path))
    assert properties["Shapes"] == f"for {calls:,} of {calls:,}"
    assert properties["State"].startswith("ended")
    assert "Advice" not in properties


def test_only_missing_settings_are_suggested(doctor, tmp_path):
    write_capture(tmp_path / "h_1_2_ascend_ms", Job(counters=False), kernels=300)
    output = doctor(tmp_path)
    assert parse_properties(output)["Advice"] == "It has no pipe counters (to say what bounds a kernel)."
    assert "mindspore.profiler.AicoreMetrics.PipeUtilization" in output


def test_msmonitor_advice_says_that_it_records_no_shapes(doctor, tmp_path):
    write_msmonitor(tmp_path, Job(kernels=20), kernels=300)
    output = doctor(tmp_path)
    assert parse_properties(output)["Format"] == "msMonitor log"
    assert "msMonitor never records them" in output


def test_a_device_without_data_is_named(doctor, tmp_path):
    write_capture(tmp_path, Job(devices=2), kernels=600)
    shutil.rmtree(next(tmp_path.glob("*/device_1/data")))
    assert "No task has been recorded on device 1." in doctor(tmp_path)


def test_many_tasks_without_a_host_record_are_a_problem(doctor, tmp_path):
    write_capture(tmp_path, Job(), kernels=2000)
    (track,) = tmp_path.glob("*/host/data/aging.compact.task_track.slice_0")
    track.write_bytes(track.read_bytes()[: 64 * 1000])
    track.with_name(f"{track.name}.done").unlink()
    assert "tasks with no host record" in parse_properties(doctor(tmp_path, status=1))["Problem"]


def test_a_limit_that_was_hit_names_its_flag(doctor, tmp_path):
    write_capture(tmp_path, Job(), kernels=2000)
    assert "Raise --max-names." in doctor(tmp_path, "--max-names=20", status=1)


def test_one_bad_run_does_not_hide_the_others(doctor, tmp_path):
    write_capture(tmp_path / "a", Job(seed=1, hostname="a\x1b[2J[bold]"), kernels=300)
    write_capture(tmp_path / "b\nc", Job(seed=2, start=1.7e9), kernels=300)
    for file in tmp_path.glob("b*/*/*/info.json*"):
        if file.suffix != ".done":
            file.write_text(json.dumps(json.loads(file.read_text()) | {"platform_version": "99"}))
    output = doctor(tmp_path, status=1)
    assert "unsupported chip" in output
    assert r"a\x1b[2J[bold]" in output
    assert r"b\nc/PROF_" in output
    assert output.endswith("2 runs, 1 with a problem.\n")


def test_a_copy_is_not_a_problem(doctor, tmp_path):
    write_capture(tmp_path / "a", Job(), kernels=300)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    output = doctor(tmp_path)
    assert "Skipped" in parse_properties(output)
    assert output.endswith("1 run, no problem.\n")


@pytest.mark.parametrize("denied", ["PROF_*", "*/device_0/data", "*/device_0/data/stars*_0"])
def test_permission_error_names_the_path_and_the_fix(tmp_path, denied):
    write_capture(tmp_path, Job(), kernels=300)
    (path,) = tmp_path.glob(denied)
    path.chmod(0)
    command = [*get_unprivileged_prefix(), *PROFTAIL, "doctor", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env=build_environment())
    path.chmod(0o700)
    assert (result.returncode, result.stderr) == (1, "")
    assert f"Permission denied on {path} (uid {os.geteuid()}," in result.stdout
    assert "CAP_DAC_READ_SEARCH" in result.stdout
    assert "task timing" not in result.stdout


@pytest.mark.parametrize(("name", "cause"), [("", "no profiler output"), ("gone", "no such file")])
def test_path_without_runs_prints_one_error_line(doctor, tmp_path, name, cause):
    (line,) = doctor(tmp_path / name, status=2).splitlines()
    assert line.startswith(f"proftail: {tmp_path / name}: {cause}")


@pytest.mark.parametrize(
    ("files", "expected_contents", "advice"),
    [
        ({catlass.LOG: catlass.format_log()}, "1 problem", None),
        (
            {catlass.LOG: catlass.format_preamble(9) + catlass.format_blocks(catlass.build_candidates())},
            "1 problem",
            "no end yet",
        ),
        ({ttk.PATH: ttk.format_results([*ttk.CASES, ttk.build_case("small")])}, "3 cases", None),
        ({ttk.PATH: ttk.format_results([ttk.build_crashed_case("a", "Error")])}, "1 case", "Nothing in it was timed"),
        (
            {path: text for path, text in pypto.build_files().items() if "program" not in path},
            "1 program",
            "program.json is missing",
        ),
    ],
)
def test_benchmark_results_are_counted_and_missing_data_is_reported(doctor, tmp_path, files, expected_contents, advice):
    write_files(tmp_path, files)
    output = doctor(tmp_path)
    assert parse_properties(output)["Holds"] == expected_contents
    assert advice in output if advice else "Advice" not in output
