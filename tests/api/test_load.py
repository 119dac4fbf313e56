import io
import json
import re
from collections import Counter
from decimal import Decimal

import pyarrow.parquet
import pytest
from pytest import approx

from proftail import api
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support import vendor_csv
from tests.support.one_shot import run_command
from tests.support.requirements import REPOSITORY, require_shared_path
from tests.support.vendor_csv import DURATION, NAME, START, RowGenerator


def parse_nanoseconds(cell):
    return round(Decimal(cell) * 1000)


@pytest.mark.parametrize("capture", vendor_csv.CAPTURES)
def test_export_loads_exact_times_and_raw_data_loads_the_same_calls(capture):
    rows = vendor_csv.read_expected_rows(capture)
    export = api.load(require_shared_path(f"{capture}/expected/op_summary.csv")).to_pylist()
    assert Counter((row["start_ns"], row["duration_ns"]) for row in export) == Counter(
        (parse_nanoseconds(row[START]), parse_nanoseconds(row[DURATION])) for row in rows
    )
    raw = [
        row
        for row in api.load(require_shared_path(f"{capture}/raw")).to_pylist()
        if row["kind"] in ("kernel", "scheduler")
    ]
    columns = {"name": NAME, "stream": "Stream ID", "task_id": "Task ID"}
    columns = {api_column: vendor_column for api_column, vendor_column in columns.items() if vendor_column in rows[0]}
    assert Counter(tuple(str(row[name]) for name in columns) for row in raw) == Counter(
        tuple(map(row.get, columns.values())) for row in rows if not vendor_csv.is_collective(row)
    )


def test_a_real_run_has_its_steps_launches_and_counters():
    rows = api.load(require_shared_path("captures/910b-torch-qwen/raw")).to_pylist()
    assert Counter((row["step"], row["step_inferred"]) for row in rows) == {(n, True): 1319 for n in (1, 2, 3)}
    assert all(-100_000 < row["start_ns"] - row["launch_ns"] < 10**9 for row in rows)
    assert {row["input_shapes"] for row in rows} == {None}
    vendor_rows = vendor_csv.read_expected_rows("captures/910b-eye-shapes")
    rows = api.load(require_shared_path("captures/910b-eye-shapes/raw")).to_pylist()
    assert [row["input_shapes"] for row in rows] == [row["Input Shapes"].strip('"') for row in vendor_rows]
    vendor_rows = vendor_csv.read_expected_rows("captures/910b-torch-add-multislice")
    rows = api.load(require_shared_path("captures/910b-torch-add-multislice/raw")).to_pylist()
    ratios = [float(row["aiv_vec_ratio"]) for row in vendor_rows]
    assert [row["vector_vec_ratio"] for row in rows] == approx(ratios, abs=0.001)


def test_batches_of_several_ranks_are_sorted_and_match_ground_truth(tmp_path):
    ground_truth = write_capture(tmp_path, Job(devices=2), kernels=100_000)
    batches, starts, totals = list(api.load_batches(tmp_path)), {}, Counter()
    column_names = ["device", "start_ns", "kernel", "kind"]
    assert len(batches) > 2
    for row in (row for batch in batches for row in batch.select(column_names).to_pylist()):
        assert row["start_ns"] >= starts.get(row["device"], 0)
        starts[row["device"]] = row["start_ns"]
        totals[row["device"], row["kernel"]] += row["kind"] == "kernel"
    assert +totals == {key: total.calls for key, total in ground_truth.get_kernel_totals().items()}


def test_parquet_dump_equals_loaded_table(tmp_path):
    write_capture(tmp_path / "run", Job(), kernels=500)
    outcome = run_command("dump", tmp_path / "run", "--format", "parquet", "-o", tmp_path / "p")
    assert (outcome.status, outcome.out) == (0, "")
    assert pyarrow.parquet.read_table(tmp_path / "p").equals(api.load(tmp_path / "run"))


def test_errors_are_raised_or_returned_and_never_printed(tmp_path, capfd):
    for function in (api.load, api.report, lambda path: api.compare(path, path)):
        with pytest.raises(api.UserError, match="no profiler output"):
            function(tmp_path)
    with pytest.raises(api.UserError, match="no profiler output"):
        api.timeline(tmp_path, io.StringIO())
    rows = RowGenerator()("Add", 10, 3)
    rows[1][DURATION] = "soon"
    table = api.load([vendor_csv.write_rows(tmp_path / "op_summary_1.csv", rows)])
    assert len(table) == 2
    assert "op_summary_1.csv" in json.loads(table.schema.metadata[b"warnings"])[0]
    assert capfd.readouterr() == ("", "")


def test_the_notebook_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("before", "after"):
        write_capture(tmp_path / name, Job(kernels=40), kernels=2000)
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S)[1]
    exec(example, {})
    output = capsys.readouterr().out
    assert "aclnn" in output
    assert "PASS: no regression" in output
