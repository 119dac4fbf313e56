"""Benchmark results as `proftail report` and `compare` print them."""

import csv
import io

from tests.parsers.catlass import sample as catlass
from tests.parsers.pypto import sample as pypto
from tests.parsers.result_collector import write_files
from tests.parsers.ttk import sample as ttk
from tests.support.daemon import run_proftail


def run_report(directory, files, *arguments):
    result = run_proftail("report", write_files(directory, files), *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def normalize_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_report_shows_results_of_every_source(tmp_path):
    files = {ttk.PATH: ttk.format_results(), catlass.CSV: catlass.format_csv(), catlass.LOG: catlass.format_log()}
    lines = normalize_lines(run_report(tmp_path, files | pypto.build_files()))
    for line in [
        f"TTK results in {tmp_path}{ttk.PATH}: 3 cases, 1 PASS, 1 FAIL, 1 FAILURE",
        "small torch.add PASS 20.0 16.0 1.25 PASS 2,500,000",
        "broken ValueError: rank, not 1",
        "1 3 00_basic_matmul 48x128x256 16x128x64 swizzle3x1 12.2 0.980",
        "11 key 3 1 6.00 l1_reuse func1_1 (2) FP8E4M3[16x32] DEVICE_DDR -> FP32[16] UB",
    ]:
        assert lines.count(line) == 1, line


def test_names_are_escaped(tmp_path):
    files = {ttk.PATH: ttk.format_results([ttk.build_case("=1+1\x1b[2J")])}
    assert "\x1b" not in run_report(tmp_path, files)
    result = run_proftail("report", tmp_path, "--format", "csv")
    (row,) = csv.DictReader(io.StringIO(result.stdout))
    assert not row["case"].startswith("=") and float(row["eager_seconds"]) == 20e-6


def test_compare_finds_a_slower_case(tmp_path):
    before = write_files(tmp_path / "a", {ttk.PATH: ttk.format_results([ttk.build_case("add", 20.0)])})
    after = write_files(tmp_path / "b", {ttk.PATH: ttk.format_results([ttk.build_case("add", 40.0)])})
    assert run_proftail("compare", before, before).returncode == 0
    slower = run_proftail("compare", before, after)
    assert slower.returncode == 1 and "torch.add add" in slower.stdout
