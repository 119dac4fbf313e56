"""The `links` table of `report` and the slow link that it names, on real databases and simulated captures."""

import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from proftail import api
from proftail.aggregation.core.consumer import Consumer
from proftail.api.input import open_input
from proftail.config.settings import Settings
from proftail.parsers.database import parser as database_parser
from proftail.parsers.database import transfers as database_transfers
from proftail.parsers.msprof import layouts, links
from proftail.parsers.msprof.host.dictionaries import compute_name_hash
from proftail.parsers.transfers import LinkTasks, Transport, extract_transfers
from proftail.simulator.capture import write_capture
from proftail.simulator.cluster.capture import write_cluster_capture
from proftail.simulator.cluster.job import ClusterJob, SlowLink, SlowRankDevice
from proftail.simulator.job import Job
from tests.support.database_writer import write_database
from tests.support.requirements import require_shared_path

JOB = ClusterJob(seed=1, tensor_parallel=2, data_parallel=2, devices_per_host=2, layers_per_stage=2, microbatch_count=2)
NONE = layouts.NONE


def get_links(report):
    rows = report.to_dict()["links"]
    return {(row["source_rank"], row["destination_rank"], row["transport"]): row for row in rows}


def get_totals(report):
    return {key: (row["bytes"], round(row["seconds"] * 1e9)) for key, row in get_links(report).items()}


def get_expected_totals(truth):
    return {(*ranks, link.transport): (link.bytes, round(link.seconds * 1e9)) for ranks, link in truth.links.items()}


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    root = tmp_path_factory.mktemp("capture")
    return root, write_cluster_capture(root, JOB, step_count=2)


@pytest.mark.parametrize(
    ("job", "key", "size_bytes", "time_us"),
    [
        ("torch-two-ranks", (0, 1, "HCCS"), 61_210_624, 4_111.36),
        ("torch-four-ranks-pipeline", (0, 0, "LOCAL"), 2_910_778_800, 26_996.70),
        ("torch-four-ranks-pipeline", (0, 2, "HCCS"), 639_107_168, 33_457.00),
        ("torch-four-ranks-pipeline", (3, 2, "HCCS"), 1_127_450_240, 59_558.78),
    ],
)
def test_real_jobs_have_the_vendor_values(job, key, size_bytes, time_us):
    report = api.report(require_shared_path(f"exports/{job}"))
    rows = get_links(report)
    assert len(rows) == 16
    assert {destination for _, destination, _ in rows} == set(range(8 if job == "torch-two-ranks" else 4))
    assert (rows[key]["bytes"], round(rows[key]["seconds"] * 1e6, 2)) == (size_bytes, time_us)
    assert rows[key]["bytes_per_second"] == pytest.approx(size_bytes / time_us * 1e6, rel=1e-5)
    assert "slow_link" not in [item.kind for item in report.advice]
    assert "Links between devices" in str(report)


def test_real_database_gives_equal_links_in_small_parts(monkeypatch):
    path = require_shared_path("exports/torch-two-ranks")
    expected = get_totals(api.report(path))
    monkeypatch.setattr(database_parser, "PART_ROWS", 100)
    assert get_totals(api.report(path)) == expected


def write_link_database(path, local_index=0):
    """Write a database in which each collective is a replay of one graph task that copies 1,000 bytes in 500 ns."""
    write_database(path, Job(tidy=True, kernels=10), kernels=300)
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"""
            INSERT INTO STRING_IDS VALUES (1000000, 'Memcpy');
            UPDATE RANK_DEVICE_MAP SET rankId = 0;
            ALTER TABLE COMMUNICATION_OP ADD COLUMN opId;
            UPDATE COMMUNICATION_OP SET opId = rowid;
            INSERT INTO TASK (startNs, endNs, deviceId, globalTaskId)
                SELECT startNs, startNs + 500, deviceId, 1000000 FROM COMMUNICATION_OP;
            CREATE TABLE COMMUNICATION_TASK_INFO AS SELECT opId, 1000000 globalTaskId, 1000000 taskType, 0 planeId,
                {local_index} srcRank, 3 dstRank, 1000 size, 1 linkType, 0 transportType, 65535 rdmaType
                FROM COMMUNICATION_OP;
        """)
        (collective_count,) = database.execute("SELECT count(*) FROM COMMUNICATION_OP").fetchone()
    assert collective_count > 1
    return collective_count


@pytest.mark.parametrize(("local_index", "destination_rank"), [(0, 3), (1, None)])
def test_database_counts_each_replay_once_and_does_not_guess_an_absent_peer(tmp_path, local_index, destination_rank):
    count = write_link_database(tmp_path / "msprof_1.db", local_index)
    assert get_totals(api.report(tmp_path)) == {(0, destination_rank, "HCCS"): (1000 * count, 500 * count)}


def test_level_0_database_has_no_links(tmp_path):
    write_link_database(tmp_path / "msprof_1.db", NONE)
    assert not get_links(api.report(tmp_path))


def test_database_over_the_task_limit_has_a_warning_and_keeps_its_kernels(tmp_path, monkeypatch):
    write_link_database(tmp_path / "msprof_1.db")
    monkeypatch.setattr(database_transfers, "MAX_LINK_TASKS", 1)
    report = api.report(tmp_path)
    assert report.kernels.rows and not get_links(report)
    assert any("msprof_1.db" in warning and "no links are reported" in warning for warning in report.warnings)


def test_raw_capture_equals_the_ground_truth(capture):
    root, truth = capture
    assert {link.transport for link in truth.links.values()} == {"HCCS", "RDMA"}
    assert get_totals(api.report(root)) == get_expected_totals(truth)


def test_worker_processes_and_copied_runs_do_not_change_the_links(capture, tmp_path):
    root, truth = capture
    shutil.copytree(root / "host-000", tmp_path / "copy")
    assert get_totals(api.report([root, tmp_path], jobs=2)) == get_expected_totals(truth)


def test_small_reads_give_equal_links(capture, monkeypatch):
    root, truth = capture
    options = replace(Settings().create_tailing_options(), tasks_per_read=64, max_step_bytes=4096)
    monkeypatch.setattr(Settings, "create_tailing_options", lambda settings: options)
    expected = {key: totals for key, totals in get_expected_totals(truth).items() if key[0] == 0}
    assert get_totals(api.report(next(root.glob("host-000/rank0_*")))) == expected


def test_step_selects_its_transfers(capture):
    root, truth = capture
    step = api.report(root / "host-000").steps[0].step.number
    sizes = {key: row["bytes"] for key, row in get_links(api.report(root / "host-000", step=step)).items()}
    assert sizes == {key: totals[0] // 2 for key, totals in get_expected_totals(truth).items() if key[0] < 2}


def test_other_consumers_get_no_transfers(capture):
    class BatchCounter(Consumer):
        def add_batch(self, batch):
            counts[batch.transfers is None] += 1

    counts = Counter()
    open_input(capture[0] / "host-000", None).read_runs(BatchCounter())
    assert counts.keys() == {True}


def test_raw_capture_over_the_task_limit_has_a_warning(capture, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINK_TASKS", 10)
    assert any("links are incomplete" in warning for warning in api.report(capture[0] / "host-000").warnings)


def test_raw_graph_counts_every_replay(tmp_path):
    write_capture(tmp_path, Job(tidy=True, kernels=10, graph=True, expansion="aicpu"), kernels=1000)
    paths = list(tmp_path.rglob("*additional.hccl_info.slice_0"))
    assert any(path.name.startswith("unaging") for path in paths)
    for path in paths:
        records = np.frombuffer(bytearray(path.read_bytes()), layouts.HCCL_INFO.dtype)
        is_first_task = records["name"] == compute_name_hash("Notify_Record")
        records["name"][is_first_task], records["size"][is_first_task] = compute_name_hash("Memcpy"), 1000
        path.write_bytes(records.data)
    report = api.report(tmp_path)
    call_count = sum(row["calls"] for row in report.to_dict()["collectives"])
    assert get_links(report)[0, 0, "LOCAL"]["bytes"] == 1000 * call_count > 0


@pytest.mark.parametrize(
    ("tensor_parallel", "devices_per_host", "fault", "expected_title"),
    [
        (2, 2, SlowLink(2, 3, 3), "The job waits for the HCCS link from rank 2 (on host-001) to rank 3"),
        (1, 1, SlowLink(1, 2, 3), "The job waits for the RDMA link from rank 1 (on host-001) to rank 2"),
        (1, 1, SlowRankDevice(1, 1.5), None),
    ],
    ids=["equivalent groups", "one group", "slow device"],
)
def test_advice_names_the_slow_link(tmp_path, tensor_parallel, devices_per_host, fault, expected_title):
    sizes = {"tensor_parallel": tensor_parallel, "data_parallel": 4 // tensor_parallel, "pipeline_parallel": 1}
    job = replace(JOB, **sizes, devices_per_host=devices_per_host, faults=(fault,))
    write_cluster_capture(tmp_path, job, step_count=2)
    items = [(item.title, item.ranks) for item in api.report(tmp_path).advice if item.kind == "slow_link"]
    assert items == ([(expected_title, (fault.source,))] if expected_title else [])


@pytest.mark.parametrize(
    ("kinds", "is_point_to_point", "expected"),
    [
        ("PPnnnn", False, [("RDMA", 200, 60)]),
        ("PPnnnn", True, [("RDMA", 200, 40)]),
        ("Pnnn", False, []),  # The plane ends before the transfer does.
        ("PnCPnC", False, [("HCCS", 100, 10), ("RDMA", 100, 50)]),  # The transfer consumes the next four tasks.
        ("PnPPnn", True, [("RDMA", 100, 30), ("RDMA", 100, 30)]),
        ("Pn|nnnn", True, []),  # Tasks of another plane do not complete it.
    ],
)
def test_rdma_transfer_ends_with_its_notifications(kinds, is_point_to_point, expected):
    """`kinds` has a letter for each task: payload, copy or notification. A `|` starts a new plane."""
    planes, letters = zip(*((i, letter) for i, text in enumerate(kinds.split("|")) for letter in text), strict=True)
    start, kind = 10 + 10 * np.arange(len(letters)), np.array(letters)
    columns = {"is_copy": kind == "C", "is_payload": kind == "P", "start": start, "end": start + 10}
    tasks = LinkTasks.from_columns(len(kind), plane=planes, remote_index=1, size_bytes=100, link_type=5, **columns)
    result = extract_transfers(tasks[np.arange(len(kind))[::-1]], np.array([is_point_to_point]))
    names = [Transport(transport).name for transport in result.transport.tolist()]
    assert list(zip(names, result.size_bytes.tolist(), result.duration_ns.tolist(), strict=True)) == expected
