"""Compares `proftail report` on third-party samples with the expected values that accompany them."""

import csv
import io
import json
import re
from decimal import Decimal

import pytest

from tests.parsers.result_collector import parse_results
from tests.support.daemon import run_proftail
from tests.support.in_memory import find_runs, load_files
from tests.support.requirements import require_shared_path

_RENAMED = {
    "aicore_span_us": "span_us",
    "aicore_utilization": "core_utilization_ratio",
    "block_dim": "blocks",
    "compile_s": "compile_seconds",
    "device_id": "device",
    **{matrix: matrix.lower() for matrix in "ABC"},
}


def run_report(path):
    process = run_proftail("report", path, "--format", "json")
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


def iterate_samples(source):
    """Yield the directory, expected values and report of each sample of `source`."""
    directories = sorted(require_shared_path(f"samples/{source}").iterdir())
    assert len(directories) >= 4
    for directory in directories:
        expected = json.loads((directory / "expected.json").read_text())
        yield directory / "raw", expected, run_report(directory / "raw")[source]


def assert_contains(actual, expected):
    """Assert that `actual` contains every item of `expected`, with microseconds converted to seconds."""
    for name, value in expected.items():
        key = _RENAMED.get(name, name)
        if key.endswith("_us") and key != "ticks_per_us":
            value = value and pytest.approx(value / 1e6, abs=1e-9)
            key = key.removesuffix("_us") + "_seconds"
        elif isinstance(value, float):
            value = pytest.approx(value, abs=1e-6)
        assert actual[key] == value, (name, expected)


def assert_all_contain(actual, expected, *keys):
    def get_sort_key(item):
        return [item[key] for key in keys]

    for pair in zip(sorted(actual, key=get_sort_key), sorted(expected, key=get_sort_key), strict=True):
        assert_contains(*pair)


def test_ttk():
    for raw, expected, actual in iterate_samples("ttk"):
        assert len(actual) == sum(len(file["cases"]) for file in expected["files"])
        for file in expected["files"]:
            cases = [case for case in actual if case["path"] == str(raw / file["path"])]
            for case, expected_item in zip(cases, file["cases"], strict=True):
                modes = expected_item.pop("modes")
                assert_contains(case, expected_item | {"layout": file["layout"]})
                assert case["modes"].keys() == modes.keys()
                for name, mode in case["modes"].items():
                    assert_contains(mode | {"kernel": mode["kernel_name"]}, modes[name])
            kernels = [
                {"case": case["case"], "mode": name, **kernel}
                for case in cases
                for name, mode in case["modes"].items()
                for kernel in mode["kernels"]
            ]
            assert_all_contain(kernels, file["kernels"], "case", "mode", "kernel")


def test_catlass():
    for raw, expected, merged_problems in iterate_samples("catlass"):
        (file, *_) = expected["files"]
        assert sum(problem["tried"] for problem in merged_problems) == len(file["cases"])
        for file in expected["files"]:
            problems = run_report(raw / file["path"])["catlass"]
            actual = [
                problem | candidate | {"extra": _parse_extra(problem)}
                for problem in problems
                for candidate in problem["candidates"]
            ]
            assert_all_contain(actual, file["cases"], "case_id")
            best = min(problems, key=lambda problem: problem["best_seconds"])
            assert best["candidates"][0]["case_id"] == file["best_case_id"]
            assert sum(problem["failed"] for problem in problems) == file["failed"]
            assert {problem["complete"] for problem in problems} == {file["complete"]}


def _parse_extra(problem):
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", problem["extra"])}


def test_pypto():
    for raw, expected, actual in iterate_samples("pypto"):
        for launch, expected_item in zip(actual, expected["runs"], strict=True):
            assert launch["path"] == str(raw / expected_item.pop("dir"))
            assert launch["simulated"] == ("_simulate" in expected_item.pop("timing_file"))
            for key in ("label", "function", "core_type"):
                assert_all_contain(launch[f"{key}s"], expected_item.pop(f"{key}s"), key)
            assert_all_contain(launch["calls"], expected_item.pop("calls"), "root_hash", "opmagic")
            assert_contains(launch, expected_item)


def test_ignored_files_are_not_matched():
    ignored = [
        path.parent / "raw" / name
        for path in require_shared_path("samples").glob("*/*/expected.json")
        for name in json.loads(path.read_text())["ignored"]
    ]
    assert ignored and not find_runs({str(path): path.read_bytes() for path in ignored})


@pytest.mark.parametrize("source", ["ttk", "catlass", "pypto"])
def test_results_are_independent_of_chunking_and_checkpoints(source):
    for raw in require_shared_path(f"samples/{source}").glob("*/raw"):
        files = load_files(raw)
        size = sum(map(len, files.values()))
        assert parse_results(files, small_chunk_size=1 + size // 25_000, restart_chunk_size=size // 100).get_records(
            source
        )


def test_every_export_gives_the_totals_of_its_rows():
    patterns = ("kernel_details.csv", "op_summary*.csv", "OpBasicInfo.csv")
    paths = [path for pattern in patterns for path in require_shared_path("exports").rglob(pattern)]
    assert len(paths) >= 6
    for path in paths:
        durations = {"kernels": [], "collectives": []}
        for row in csv.DictReader(io.StringIO(path.read_text())):
            is_collective = not {"HCCL", "COMMUNICATION"}.isdisjoint(row.values())
            duration = Decimal(row.get("Duration(us)") or row["Task Duration(us)"])
            durations["collectives" if is_collective else "kernels"].append(duration)
        actual = run_report(require_shared_path("exports") / path.relative_to(require_shared_path("exports")).parts[0])
        for table, times in durations.items():
            assert sum(row["calls"] for row in actual[table]) == len(times), path
            seconds = sum(row["total_seconds"] for row in actual[table])
            assert seconds == pytest.approx(float(sum(times)) / 1e6, abs=1e-9), path
