import csv
import io
import shutil
import subprocess
from decimal import Decimal, InvalidOperation

import pytest

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support import vendor_csv
from tests.support.daemon import PROFTAIL, build_environment, run_proftail
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import CAPTURES, DURATION, NAME, START, RowGenerator


def get_tolerance(column):
    """Return the error in `column` that the vendor's rounding and floating-point Unix microseconds can cause."""
    tolerances = {DURATION: "0.002", START: "0.25", "Task Wait Time(us)": "0.3", "cube_utilization(%)": "0.02"}
    if column in tolerances:
        return Decimal(tolerances[column])
    if column.endswith("time(us)"):
        return Decimal("0.006")
    return Decimal("0.00051" if column.endswith(("ratio", "rate", "bound")) else 0)


def is_within_tolerance(column, actual, expected):
    try:
        return abs(Decimal(actual) - Decimal(expected)) <= get_tolerance(column)
    except InvalidOperation:
        return actual == expected.replace("FORMAT_", "")


@pytest.mark.parametrize("capture", CAPTURES)
def test_the_program_prints_the_vendors_rows(capture):
    expected_rows = vendor_csv.read_expected_rows(capture)
    result = run_proftail("dump", require_shared_path(f"{capture}/raw"))
    assert result.returncode == 0
    assert all("no host record describes" in line for line in result.stderr.splitlines())
    actual_rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert len(actual_rows) == len(expected_rows)
    # The 2024 analyser used a different clock anchor, which shifts start times by up to 90 us.
    is_2024_export = capture.startswith("captures/310b")
    mismatches = [
        (number, column, actual_row.get(column), value)
        for number, (actual_row, row) in enumerate(zip(actual_rows, expected_rows, strict=True))
        for column, value in row.items()
        if not (is_2024_export and column == START) and not is_within_tolerance(column, actual_row[column], value)
    ]
    assert mismatches[:5] == []
    assert abs(Decimal(actual_rows[0][START]) - Decimal(expected_rows[0][START])) < 100


@pytest.mark.parametrize("capture", CAPTURES)
def test_dump_of_an_export_equals_the_export(capture):
    expected_rows = vendor_csv.read_expected_rows(capture)
    actual_rows = run_command("dump", require_shared_path(f"{capture}/expected")).get_csv_rows()
    assert len(actual_rows) == len(expected_rows)
    for actual_row, row in zip(actual_rows, expected_rows, strict=True):
        assert [
            column
            for column, value in row.items()
            if actual_row[column] != value and not is_within_tolerance(column, actual_row[column], value)
        ] == []


def test_a_capture_with_its_export_beside_it_is_listed_once(tmp_path):
    capture = "captures/910b-ascendc-matmul"
    shutil.copytree(require_shared_path(f"{capture}/raw"), tmp_path / "raw")
    (run,) = (tmp_path / "raw").iterdir()
    expected_rows = vendor_csv.read_expected_rows(capture)
    vendor_csv.write_rows(run / "mindstudio_profiler_output/op_summary_20260716234420.csv", expected_rows)
    assert len(run_command("dump", tmp_path).get_csv_rows()) == len(expected_rows)


def test_runs_are_concatenated_under_the_union_of_their_columns():
    captures = "constructed/310p-hwts", "constructed/950-eager"
    first, second = map(vendor_csv.read_expected_rows, captures)
    actual_rows = run_command("dump", *(require_shared_path(f"{capture}/raw") for capture in captures)).get_csv_rows()
    assert set(actual_rows[0]) == set(first[0]) | set(second[0])
    assert [row[NAME] for row in actual_rows] == [row[NAME] for row in first + second]
    assert {row["aiv_vec_ratio"] for row in actual_rows[: len(first)]} == {"N/A"}
    assert {row["vec_ratio"] for row in actual_rows[len(first) :]} == {"N/A"}


def test_long_run_is_sorted_by_device_and_start(tmp_path, monkeypatch):
    monkeypatch.setattr("proftail.exporters.reports.reorder_buffer.MAX_BUFFERED_ROWS", 3000)
    ground_truth = write_capture(tmp_path, Job(devices=3, collectives=False), kernels=12_000)
    outcome = run_command("dump", tmp_path)
    tasks = ground_truth.get_executions()
    starts = (tasks["start"] + ground_truth.job.start_ns).tolist()
    assert outcome.err == "proftail: no row for 3 tasks that no host record describes\n"
    assert [
        (int(row["Device_id"]), Decimal(row[START]) * 1000, Decimal(row[DURATION]) * 1000)
        for row in outcome.get_csv_rows()
    ] == sorted(zip(tasks["device"].tolist(), starts, (tasks["end"] - tasks["start"]).tolist(), strict=True))


def test_formulas_and_control_characters_in_names_are_escaped(tmp_path):
    rows = RowGenerator()('=HYPERLINK("x")\x1b[2J', 5, calls=1)
    (row,) = run_command("dump", vendor_csv.write_rows(tmp_path / "op_summary.csv", rows)).get_csv_rows()
    assert row[NAME] == '\'=HYPERLINK("x")\\x1b[2J'


@pytest.mark.parametrize("path", ["captures/310b-no-pmu", "samples/catlass/real-readme-transcript"])
def test_input_without_executions_prints_one_line_and_no_header(path):
    outcome = run_command("dump", require_shared_path(path))
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)


def test_closed_pipe_exits_without_a_message(tmp_path):
    write_capture(tmp_path, Job(), kernels=5000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PROFTAIL, "dump", tmp_path], env=build_environment(), **pipes) as process:
        assert process.stdout.readline().startswith(b"Device_id,")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
