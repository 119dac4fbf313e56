"""Benchmark results from several files, read by the daemon's pipeline in either order."""

import os

import pytest

from proftail.exporters.http import results
from tests.daemon.pipeline_harness import PipelineHarness
from tests.parsers.catlass import sample as catlass
from tests.parsers.pypto import sample as pypto
from tests.parsers.result_collector import write_files
from tests.parsers.ttk import sample as ttk

MONDAY, TUESDAY = 1_700_000_000, 1_700_086_400
both_orders = pytest.mark.parametrize("order", [1, -1])


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def harness(root, tmp_path):
    return PipelineHarness(root, tmp_path / "state")


def copy_with_mtime(harness, root, files, modified_at):
    """Write `files` like `cp -p`: the daemon reads them before their modification time is set."""
    write_files(root, files)
    harness.run_round()
    for path in files:
        os.utime(root / path.lstrip("/"), (modified_at, modified_at))
    harness.run_until_settled()
    harness.restart_pipeline()


def get_rows(harness, source):
    return getattr(results, f"build_{source}_rows")(
        results.SampleIndex(harness.pipeline.aggregator.build_snapshot(harness.now).families)
    )


@both_orders
def test_newest_ttk_file_decides_status(harness, root, order):
    passed, failed = ttk.build_case("a"), ttk.build_case("a", precision_status="FAIL")
    for name, case, modified_at in [("old.csv", passed, MONDAY), ("new.csv", failed, TUESDAY)][::order]:
        copy_with_mtime(harness, root, {name: ttk.format_results([case])}, modified_at)
    (row,) = get_rows(harness, "ttk")
    assert (row["status"], row["path"], row["timestamp"]) == ("FAIL", str(root / "new.csv"), TUESDAY)
    assert harness.scrape_metrics().sum_by_label("status", "npu_ttk_cases") == {"PASS": 0, "FAIL": 1}


def test_result_path_follows_renamed_file(harness, root):
    copy_with_mtime(harness, root, {"first.csv": ttk.format_results([ttk.build_case("a")])}, MONDAY)
    (root / "first.csv").rename(root / "second.csv")
    harness.run_until_settled()
    assert [row["path"] for row in get_rows(harness, "ttk")] == [str(root / "second.csv")]


@both_orders
def test_catlass_candidates_are_ranked_over_all_files(harness, root, order):
    files = [("sweep.csv", catlass.build_candidates([10.0, 12.0, 30.0]), MONDAY)]
    files += [(f"extra{n}.csv", catlass.build_candidates([40.0], first=10 + n), MONDAY + 1 + n) for n in range(3)]
    files += [("rerun.csv", catlass.build_candidates([20.0]), TUESDAY)]  # The first tiling has become slower.
    for name, candidates, modified_at in files[::order]:
        copy_with_mtime(harness, root, {name: catlass.format_csv(candidates)}, modified_at)
    (row,) = get_rows(harness, "catlass")
    assert [tiling["seconds"] for tiling in row["tilings"]] == [12e-6, 20e-6, 30e-6, 40e-6, 40e-6, 40e-6]
    assert (row["candidates"], row["path"], row["timestamp"]) == (6, str(root / "sweep.csv"), MONDAY)


def create_pypto_files(directory, launch, function_name="cube"):
    files = pypto.build_files() | {pypto.TIMING: pypto.format_timing(launch)}
    files[pypto.PROGRAM] = files[pypto.PROGRAM].replace("TENSOR_cube", f"TENSOR_{function_name}")
    return {path.replace(pypto.DIRECTORY, directory): text for path, text in files.items()}


@both_orders
def test_pypto_programs_of_one_name_stay_apart_and_recompilations_merge(harness, root, order):
    launches = [
        (create_pypto_files("old", 1), MONDAY),
        (create_pypto_files("new", 2), TUESDAY),
        (create_pypto_files("other", 3, "other"), MONDAY),
    ]
    for files, modified_at in launches[::order]:
        copy_with_mtime(harness, root, files, modified_at)
    programs = {(row["program"], row["launches"], row["path"]) for row in get_rows(harness, "pypto")}
    assert programs == {("attention", 2, str(root / "new")), ("attention", 1, str(root / "other"))}
