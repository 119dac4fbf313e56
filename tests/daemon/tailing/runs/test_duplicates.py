"""Two inputs are duplicates only if their executions agree, wherever they are and whatever their names."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

from proftail.daemon.tailing.run import Status
from proftail.simulator.capture import write_capture
from tests.daemon.daemon_harness import CALLS, assert_totals, create_small_job
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.daemon import Metrics
from tests.support.database_writer import write_database
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path

KERNEL_COUNT = 2000
SESSION = "node_1_20270101000000000_ascend_pt"
KERNEL_DETAILS = "ASCEND_PROFILER_OUTPUT/kernel_details.csv"


def run_report(*paths):
    return Metrics(run_command("report", *paths, "--format", "prometheus").out)


def assert_serve_and_report(harness, expected_results):
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), expected_results)
    assert_totals(run_report(harness.root), expected_results)


def write_rows(path, source, select_rows):
    """Write the header of the CSV file `source`, and `select_rows(rows)`, to `path`."""
    with source.open(newline="") as file:
        header, *rows = csv.reader(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *select_rows(rows)])


def sort_by_duration(rows):
    return sorted(rows, key=lambda row: -float(row[9]))


@pytest.mark.parametrize("is_concurrent", [False, True])
@pytest.mark.parametrize("name", ["kernel_details.csv", "other.csv", "mindstudio_profiler_output/op_summary_2.csv"])
def test_export_of_another_run_inside_a_run_directory_counts(daemon_harness, name, is_concurrent):
    job = create_small_job()
    expected_results = [write_capture(daemon_harness.root, job, kernels=300)]
    (run,) = expected_results[0].paths
    if not is_concurrent:
        write_op_summary(run / "mindstudio_profiler_output/op_summary_1.csv", job, kernels=300)
    other_job = replace(job, seed=7) if is_concurrent else create_small_job(1)
    expected_results.append(write_op_summary(run / name, other_job, kernels=187))
    harness = PipelineHarness(daemon_harness.root)
    assert_serve_and_report(harness, expected_results)
    (export,) = (
        candidate
        for candidate in harness.pipeline.tailer.index.runs.values()
        if candidate.is_export and candidate.row_count
    )
    assert export.status is not Status.DUPLICATE


@pytest.mark.parametrize("directory", ["llama_ascend_pt/rank{}", "llama_ascend_pt/{}", f"job{{}}/{SESSION}"])
def test_concurrent_runs_with_one_directory_name_all_count(daemon_harness, directory):
    paths = [daemon_harness.root / directory.format(index) / KERNEL_DETAILS for index in range(4)]
    expected_results = [
        write_op_summary(path, replace(create_small_job(), seed=seed), kernels=100) for seed, path in enumerate(paths)
    ]
    assert_serve_and_report(PipelineHarness(daemon_harness.root), expected_results)


def test_copy_of_an_export_directory_counts_once(daemon_harness):
    expected = write_op_summary(daemon_harness.root / "a" / SESSION / KERNEL_DETAILS, create_small_job(), kernels=100)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    harness.run_until_settled()
    harness.restart_pipeline()
    shutil.copytree(daemon_harness.root / "a", daemon_harness.root / "b")
    assert_serve_and_report(harness, [expected])


@pytest.mark.parametrize("has_raw_data", [False, True])
def test_export_overwritten_by_another_run_counts(daemon_harness, has_raw_data):
    path = daemon_harness.root / SESSION / KERNEL_DETAILS
    expected_results = [write_op_summary(path, create_small_job(), kernels=100)]
    if has_raw_data:
        write_capture(daemon_harness.root / SESSION, create_small_job(), kernels=100)
    (daemon_harness.root / SESSION / "profiler_info_0.json").write_text("{}")
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    expected_results.append(write_op_summary(path, create_small_job(1), kernels=100))
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), expected_results)


PARTS = {
    "slices": [lambda rows: rows[:700], lambda rows: rows[700:1400], lambda rows: rows[1400:]],
    "excerpt": [lambda rows: rows[900:960]],
    "last rows": [lambda rows: rows[-5:]],
    "overlapping excerpts": [lambda rows: rows[100:900], lambda rows: rows[700:1000]],
    "re-sorted": [sort_by_duration],
}


@pytest.mark.parametrize("is_whole_first", [False, True])
@pytest.mark.parametrize("whole_format", ["raw", "csv"])
@pytest.mark.parametrize("parts", PARTS)
def test_parts_of_an_export_outside_its_directory_count_once(
    daemon_harness, monkeypatch, parts, whole_format, is_whole_first
):
    monkeypatch.setattr("proftail.parsers.exports.parser.CHUNK_BYTES", 128 << 10)
    expected = write_op_summary(
        source := daemon_harness.unwatched_directory / "op_summary_1.csv", create_small_job(), kernels=KERNEL_COUNT
    )

    def write_whole():
        if whole_format == "raw":
            write_capture(daemon_harness.root, create_small_job(), kernels=KERNEL_COUNT)
        else:
            shutil.copy(source, daemon_harness.root)

    def write_parts():
        for index, select_rows in enumerate(PARTS[parts]):
            write_rows(daemon_harness.root / "mail" / f"op_summary_slice_{index}_1.csv", source, select_rows)

    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    first, second = (write_whole, write_parts) if is_whole_first else (write_parts, write_whole)
    first()
    harness.run_until_settled()
    harness.restart_pipeline()
    second()
    assert_serve_and_report(harness, [expected])


@pytest.mark.parametrize("is_whole_first", [False, True])
def test_filtered_export_counts_once_or_is_reported(daemon_harness, is_whole_first):
    expected = write_op_summary(
        source := daemon_harness.unwatched_directory / "whole.csv", create_small_job(), kernels=KERNEL_COUNT
    )
    write_rows(daemon_harness.unwatched_directory / "filtered.csv", source, lambda rows: rows[3::7])
    harness = PipelineHarness(daemon_harness.root)
    for name in sorted(("filtered.csv", "whole.csv"), reverse=is_whole_first):
        shutil.copy(daemon_harness.unwatched_directory / name, daemon_harness.root)
        harness.run_until_settled()
    assert_totals(run_report(daemon_harness.root), [expected])
    assert harness.scrape_metrics().sum_samples("proftail_incomplete_runs_total", reason="came_late") == (
        not is_whole_first
    )
    if is_whole_first:
        assert_totals(harness.scrape_metrics(), [expected])


def test_database_is_preferred_to_its_csv(daemon_harness):
    original = require_shared_path("exports/torch-four-ranks-pipeline/rank_0_ascend_pt")
    run = shutil.copytree(original, daemon_harness.root / original.name)
    (run / "ASCEND_PROFILER_OUTPUT").chmod(0o755)
    (run / "ASCEND_PROFILER_OUTPUT/op_summary_1.csv").write_text(run_command("dump", original).out)
    expected, actual = (json.loads(run_command("report", path, "--format", "json").out) for path in (original, run))
    for table in ("devices", "collectives", "advice"):
        assert actual[table] == expected[table]
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    for metric in (CALLS, "npu_collective_bytes_total"):
        assert harness.scrape_metrics().sum_samples(metric) == run_report(original).sum_samples(metric) > 0


def test_databases_with_the_same_executions_count_once_whatever_their_host_names():
    paths = (
        require_shared_path("exports/torch-level1-database"),
        require_shared_path("exports/torch-two-ranks/rank0_ascend_pt"),
    )
    assert run_report(*paths).sum_samples(CALLS) == run_report(paths[0]).sum_samples(CALLS) > 0


START_COLUMN = 8
START_ROUNDINGS = {"6 digits": lambda cell: f"{float(cell):.5E}", "15 digits": lambda cell: cell[:15] + "0"}


def round_start_times(rows, rounding):
    return [
        [*row[:START_COLUMN], START_ROUNDINGS[rounding](row[START_COLUMN]), *row[START_COLUMN + 1 :]] for row in rows
    ]


@pytest.mark.parametrize("is_original_first", [False, True])
@pytest.mark.parametrize("sort_rows", [list, sort_by_duration])
@pytest.mark.parametrize("rounding", START_ROUNDINGS)
def test_copy_with_rounded_start_times_counts_once(daemon_harness, rounding, sort_rows, is_original_first):
    original, copy = (daemon_harness.unwatched_directory / name for name in (SESSION, "a"))
    expected = write_op_summary(source := original / KERNEL_DETAILS, create_small_job(), kernels=600)
    write_rows(copy / "excel.csv", source, lambda rows: round_start_times(sort_rows(rows), rounding))
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for directory in (original, copy) if is_original_first else (copy, original):
        shutil.copytree(directory, daemon_harness.root / directory.name)
        harness.run_until_settled()
        harness.restart_pipeline()
    assert_serve_and_report(harness, [expected])
    busy_metric = "npu_device_compute_seconds_total"
    assert run_report(daemon_harness.root).sum_samples(busy_metric) == run_report(original).sum_samples(busy_metric)


@pytest.mark.parametrize("rounding", START_ROUNDINGS)
def test_export_of_another_run_with_rounded_start_times_counts(daemon_harness, rounding):
    job, source = create_small_job(), daemon_harness.unwatched_directory / "other.csv"
    expected_results = [
        write_op_summary(daemon_harness.root / SESSION / KERNEL_DETAILS, job, kernels=600),
        write_op_summary(source, replace(job, seed=7), kernels=600),
    ]
    write_rows(daemon_harness.root / "excel.csv", source, lambda rows: round_start_times(rows, rounding))
    assert_serve_and_report(PipelineHarness(daemon_harness.root), expected_results)


@pytest.mark.parametrize("is_database_first", [False, True])
def test_database_that_arrives_after_its_csv_was_counted_is_incomplete(daemon_harness, is_database_first):
    writers = [(write_op_summary, "op_summary_1.csv"), (write_database, "msprof_1.db")]
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for write_export, name in reversed(writers) if is_database_first else writers:
        expected = write_export(daemon_harness.root / SESSION / name, create_small_job(), kernels=100)
        harness.run_until_settled()
        harness.restart_pipeline()
    assert_serve_and_report(harness, [expected])
    reasons = [run.incomplete_reason for run in harness.pipeline.tailer.index.runs.values() if run.incomplete_reason]
    assert reasons == ([] if is_database_first else ["came_late"])
