"""SQLite needs real files, so these tests run the commands and the daemon's pipeline."""

import csv
import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from proftail.aggregation.core.consumer import Consumer
from proftail.api.input import ProfileInput
from proftail.config.settings import Settings
from proftail.daemon.tailing.files import read_chunks
from proftail.parsers.database import parser, tables
from proftail.simulator.collectives import GROUP
from proftail.simulator.counters import CORE_MHZ
from proftail.simulator.job import Job
from proftail.simulator.ops import SimulatedOpKind
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.database_writer import write_database
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path

NAME = "msprof_20260101000000.db"
JOB = Job(devices=2, kernels=20, graph=True, expansion="aicpu", tidy=False)
KERNELS = 400
CALLS, TIME = "npu_kernel_calls_total", "npu_kernel_time_seconds_total"


@pytest.fixture(scope="module")
def generated_database(tmp_path_factory):
    return write_database(tmp_path_factory.mktemp("database") / NAME, JOB, kernels=KERNELS)


@pytest.fixture
def path(generated_database, tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "PART_ROWS", 100)
    (tmp_path / "watched").mkdir()
    return shutil.copy(generated_database.paths[0], tmp_path / "watched" / NAME)


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def assert_metrics_match(harness, expected):
    metrics = harness.scrape_metrics()
    assert (metrics.sum_samples(CALLS), metrics.sum_samples(TIME)) == pytest.approx((*expected.total(),))
    assert metrics.sum_samples("npu_collective_calls_total") == expected.total(SimulatedOpKind.COLLECTIVE).calls


def assert_same_rows(rows, expected):
    """Compare rows to the three decimals of a CSV. A database has no wait times and no model id for collectives."""
    expected = [row for row in expected if row["Op Name"] != "N/A"]
    assert len(rows) == len(expected) > 0

    def get_row_key(row):
        return row["Device_id"], row["Task Start Time(us)"].strip(), row["Op Name"]

    for row, expected_row in zip(sorted(rows, key=get_row_key), sorted(expected, key=get_row_key), strict=True):
        ignored_columns = {"Task Wait Time(us)", "Model ID" * (row["Task ID"] == "N/A")}
        if row["Op Name"].endswith("AicpuKernel"):  # Its table has only names.
            ignored_columns |= {"OP State", "HF32 Eligible", "Mix Block Num"}
        for name in row.keys() & expected_row.keys() - ignored_columns:
            if row[name] != expected_row[name]:
                assert "N/A" not in (row[name], expected_row[name]), (name, row)
                assert float(row[name]) == pytest.approx(float(expected_row[name]), abs=0.0011), name


BY_TASK = """
    CREATE TABLE sorted AS SELECT * FROM TASK_PMU_INFO ORDER BY
        row_number() OVER (PARTITION BY globalTaskId, name ORDER BY rowid), globalTaskId, rowid;
    DROP TABLE TASK_PMU_INFO; ALTER TABLE sorted RENAME TO TASK_PMU_INFO"""
SCHEMA_1_0 = """
    ALTER TABLE COMPUTE_TASK_INFO RENAME blockNum TO blockDim;
    ALTER TABLE COMPUTE_TASK_INFO RENAME mixBlockNum TO mixBlockDim;
    INSERT INTO TASK (deviceId, connectionId) SELECT deviceId, connectionId FROM COMMUNICATION_OP;
    ALTER TABLE COMMUNICATION_OP RENAME deviceId TO other"""


@pytest.mark.parametrize("script", ["", BY_TASK, SCHEMA_1_0], ids=["as is", "by task", "1.0"])
def test_graph_replays_match_the_rows_and_counters_of_the_export(path, tmp_path, script):
    execute_sql(path, script)
    write_op_summary(tmp_path / "op_summary.csv", JOB, kernels=KERNELS)
    with (tmp_path / "op_summary.csv").open() as file:
        assert_same_rows(run_command("dump", path).get_csv_rows(), list(csv.DictReader(file)))


def test_crash_between_parts_neither_loses_nor_duplicates_rows(path, generated_database, tmp_path):
    harness, parts = PipelineHarness(path.parent, tmp_path / "state"), 0
    harness.run_round()
    while harness.scrape_metrics().sum_samples(CALLS) < generated_database.total().calls:
        harness._clock_offset += 10
        (run,) = harness.scan_root()
        assert run.backlog_bytes > 0
        job = harness.pipeline.tailer.plan_reads(run, harness.now)
        harness.pipeline.ingest_chunks(job, read_chunks(job.requests, False), harness.now)
        harness.restart_pipeline()
        parts += 1
    harness.run_until_settled()
    assert parts > 3
    assert_metrics_match(harness, generated_database)


def test_tables_that_are_added_later_add_only_their_steps(path, generated_database):
    harness = PipelineHarness(path.parent)
    harness.run_until_settled()
    calls = harness.scrape_metrics().sum_samples("npu_host_calls_total")
    start = JOB.start_ns
    execute_sql(path, f"CREATE TABLE STEP_TIME AS SELECT 7 id, {start} startNs, {start + 10**9} endNs")
    harness.run_until_settled()
    execute_sql(path, "ALTER TABLE TASK ADD depth; PRAGMA journal_mode = WAL")
    harness.run_until_settled()
    assert_metrics_match(harness, generated_database)
    assert harness.scrape_metrics().sum_samples("npu_host_calls_total") == calls > 0
    assert {row["Step Id"] for row in run_command("dump", path).get_csv_rows()} == {"7"}
    assert os.listdir(path.parent) == [NAME]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: execute_sql(path, "DROP TABLE STRING_IDS"), "unfinished"),
        (lambda path: execute_sql(path, "DELETE FROM STRING_IDS"), "missing or empty"),
        (lambda path: execute_sql(path, "DELETE FROM STRING_IDS WHERE value LIKE 'aclnn%'"), "lacks names"),
        (lambda path: execute_sql(path, "DROP TABLE TASK"), "TASK is missing"),
        (
            lambda path: execute_sql(path, "ALTER TABLE TASK RENAME TO t; CREATE VIEW TASK AS SELECT * FROM t"),
            "is a view",
        ),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (lambda path: path.write_text("version https://git-lfs\n"), "not an SQLite database"),
    ],
)
def test_incomplete_database_is_reported_and_read_once_complete(path, generated_database, corrupt, cause):
    corrupt(path)
    outcome = run_command("report", path)
    assert outcome.status == 2 and cause in outcome.err and str(path) in outcome.err
    harness = PipelineHarness(path.parent)
    harness.run_until_settled()
    harness.run_round(100)
    assert not harness.scrape_metrics().sum_samples(CALLS)
    assert harness.scrape_metrics().sum_samples("proftail_incomplete_runs_total") == 1
    shutil.copy(generated_database.paths[0], path)
    harness.run_until_settled()
    assert_metrics_match(harness, generated_database)


@pytest.mark.parametrize("is_writer_open", [True, False])
def test_rows_in_the_write_ahead_log_are_read(path, generated_database, tmp_path, is_writer_open):
    execute_sql(path, "CREATE TABLE later AS SELECT * FROM TASK WHERE rowid > 99; DELETE FROM TASK WHERE rowid > 99")
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; INSERT INTO TASK SELECT * FROM later")
        directory = path.parent
        if not is_writer_open:
            directory = shutil.copytree(directory, tmp_path / "copy", ignore=shutil.ignore_patterns("*-shm"))
        files = {file: file.read_bytes() for file in directory.iterdir()}
        harness = PipelineHarness(directory)
        harness.run_until_settled()
        assert_metrics_match(harness, generated_database)
        archive = shutil.make_archive(tmp_path / "profile", "tar", directory)
        kernels = run_command("report", archive, "--format", "json").get_json()["kernels"]
        assert sum(kernel["calls"] for kernel in kernels) == generated_database.total().calls
        assert {file: file.read_bytes() for file in directory.iterdir()} == files


def test_database_with_an_uncommitted_transaction_is_refused(path):
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM TASK_PMU_INFO WHERE rowid % 2")
        assert "uncommitted transaction" in run_command("report", path).err


def test_devices_have_their_host_chip_rank_clock_and_groups(path):
    groups = json.dumps({GROUP: {"group_name": "tp"}})
    metadata = f"CREATE TABLE META_DATA AS SELECT 'parallel_group_info' name, '{groups}' value"
    execute_sql(path, f"{metadata}; UPDATE RANK_DEVICE_MAP SET rankId = 8 + deviceId")
    device_attributes = set()

    class DeviceRecorder(Consumer):
        def add_batch(self, batch):
            if batch.core_hertz:
                device = batch.device
                names = {dict(device.group_names)[op.group] for op in batch.ops if op.group}
                device_attributes.add((device.hostname, device.chip, device.rank, batch.core_hertz, *names))

    ProfileInput([path], Settings()).read_runs(DeviceRecorder())
    assert device_attributes >= {(JOB.hostname, "910B", rank, CORE_MHZ * 1e6, "tp") for rank in (8, 9)}


def test_row_without_end_time_is_dropped_and_parsing_continues(path):
    rows = len(run_command("dump", path).get_csv_rows())
    execute_sql(path, "UPDATE COMMUNICATION_OP SET endNs = 'never' WHERE rowid = 1")
    outcome = run_command("dump", path)
    assert len(outcome.get_csv_rows()) == rows - 1 and "dropped 1 record (bad row)" in outcome.err


def test_a_file_that_was_swapped_after_it_was_checked_is_not_read(path, generated_database):
    with path.open("rb") as checked, pytest.raises(tables.UnreadableDatabaseError, match="moved"):
        tables.ReadOnlyDatabase(str(generated_database.paths[0]), checked.fileno())


def test_run_is_counted_once_across_source_formats(path, generated_database):
    session = path.parent / "PROF_000001_20260101000000000_A"
    write_op_summary(session / "mindstudio_profiler_output/op_summary_1.csv", JOB, kernels=KERNELS)
    shutil.copy(path, session)
    shutil.copy(path, path.with_name("renamed ?#%.db"))
    harness = PipelineHarness(path.parent)
    harness.run_until_settled()
    assert_metrics_match(harness, generated_database)
    for input_path in (path.parent, path.with_name("renamed ?#%.db")):
        kernels = run_command("report", input_path, "--format", "json").get_json()["kernels"]
        assert sum(kernel["calls"] for kernel in kernels) == generated_database.total().calls


@pytest.mark.parametrize("name", ["910b-pypto-mix", "910b-spmm-l2cache"])
def test_real_database_matches_vendor_rows_and_host_calls(name):
    directory = require_shared_path(f"captures/{name}")
    (database,) = directory.glob("expected/*.db")
    with (directory / "expected/op_summary.csv").open() as file:
        assert_same_rows(run_command("dump", database).get_csv_rows(), list(csv.DictReader(file)))
    with (directory / "expected/api_statistic.csv").open() as file:
        expected = {(r["Level"], r["API Name"]): int(r["Count"]) for r in csv.DictReader(file)}
    harness = PipelineHarness(database)
    harness.run_until_settled()
    for level in {level for level, _ in expected}:
        calls = {api: count for (api_level, api), count in expected.items() if api_level == level}
        assert harness.scrape_metrics().sum_by_label("api", "npu_host_calls_total", level=level) == calls
    assert len(run_command("dump", directory).get_csv_rows()) == len(run_command("dump", database).get_csv_rows())


def test_a_real_database_of_torch_npu():
    harness = PipelineHarness(require_shared_path("exports/torch-level1-database"))
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert (metrics.sum_samples(CALLS), metrics.sum_samples(TIME)) == (187, pytest.approx(8903.431e-6))
    assert metrics.sum_samples("proftail_runs") == 1  # Its profiler_info_0.json alone is no export.
    assert metrics.sum_by_label("group", "npu_collective_calls_total") == {"210": 4}
    assert metrics.sum_samples("npu_collective_bytes_total") == 4 * 61_100_840  # AlexNet's weights.
    assert metrics.sum_samples("npu_step_time_seconds_total") == pytest.approx(0.15188875)


@pytest.mark.parametrize("expected_calls", [0, 52, 186])
@pytest.mark.parametrize("has_csv", [False, True])
def test_database_with_missing_task_info_is_incomplete(tmp_path, expected_calls, has_csv):
    (original,) = require_shared_path("exports/torch-level1-database").rglob("*.db")
    (directory := tmp_path / "rank0_ascend_pt").mkdir()
    path = shutil.copyfile(original, directory / NAME)
    retained_rows = f"SELECT rowid FROM COMPUTE_TASK_INFO LIMIT {expected_calls}"
    execute_sql(path, f"DELETE FROM COMPUTE_TASK_INFO WHERE rowid NOT IN ({retained_rows})")
    if has_csv:
        (directory / "op_summary_1.csv").write_text(run_command("dump", original).out)
    harness = PipelineHarness(directory)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples("proftail_incomplete_runs_total") == 1
    assert metrics.sum_samples(CALLS) == (187 if has_csv else expected_calls)
    outcome = run_command("report", path)
    assert "COMPUTE_TASK_INFO" in outcome.out + outcome.err


@pytest.mark.parametrize(
    "name",
    [
        "captures/910b-ge-b1/expected",
        "captures/910b-pypto-mix/expected",
        "captures/910b-spmm-l2cache/expected",
        "exports/torch-four-ranks-pipeline/rank_0_ascend_pt",
        "exports/torch-level1-database",
    ],
)
def test_parent_tasks_and_collectives_need_no_task_info(name):
    (path,) = (path for path in require_shared_path(name).rglob("*.db") if path.name != "analysis.db")
    harness = PipelineHarness(path)
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples(CALLS) and not metrics.sum_samples("proftail_incomplete_runs_total")
    assert not metrics.sum_samples("proftail_unattributed_tasks_total")
