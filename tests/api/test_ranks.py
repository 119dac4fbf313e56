"""Collective matching and the diagnosis of waiting, on small generated exports and on real jobs."""

import io
import json
from collections import Counter

import pytest

from proftail import api
from proftail.aggregation.core.collectives import recorder
from proftail.parsers.msprof.framework import compute_group_key
from tests.support import vendor_csv
from tests.support.requirements import require_shared_path

START_US = 1_780_000_000_000_000
TRANSFER_US = 100
LAYER_COUNT = 10
ALL_REDUCE = "hcom_allReduce_"


def build_row(name, start_us, duration_us, **cells):
    is_collective = name.startswith("hcom_")
    return {
        "Name": name,
        "Type": name.partition("__")[0] + "_" if is_collective else name,
        "Accelerator Core": "COMMUNICATION" if is_collective else "AI_CORE",
        "Start Time(us)": START_US + start_us,
        "Duration(us)": duration_us,
        **cells,
    }


def write_rank(directory, rank, rows, host="node", groups=None):
    run_directory = directory / f"{host}_{rank}_20260101000000{rank:03d}_ascend_pt"
    vendor_csv.write_rows(run_directory / "ASCEND_PROFILER_OUTPUT/kernel_details.csv", rows)
    (run_directory / f"profiler_info_{rank}.json").write_text("{}")
    if groups:
        (run_directory / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": groups}))


def write_job(directory, kernel_us, groups=None, *, row_counts=None, idle_us=None, offsets_us=None, ranks=None):
    """Write layers of one kernel and then an all-reduce in each of `groups`. Each host has two ranks."""
    all_ranks = range(len(kernel_us))
    times_us, rows = [0] * len(kernel_us), [[] for _ in all_ranks]
    offsets_us = offsets_us or [0] * len(kernel_us)
    for layer in range(LAYER_COUNT):
        for rank in all_ranks:
            times_us[rank] += idle_us[rank] if idle_us else 0
            shapes = {"Input Shapes": f'"{row_counts[rank] if row_counts else 8},64"', "Input Data Types": "FLOAT16"}
            rows[rank].append(build_row("MatMul", times_us[rank] + offsets_us[rank], kernel_us[rank], **shapes))
            times_us[rank] += kernel_us[rank]
        for group_index, members in enumerate(groups or [all_ranks]):
            end_us = max(times_us[rank] for rank in members) + TRANSFER_US
            for rank in members:
                name = f"{ALL_REDUCE}_{100 + group_index}_{layer}_1"
                rows[rank].append(build_row(name, times_us[rank] + offsets_us[rank], end_us - times_us[rank]))
                times_us[rank] = end_us
    for rank in ranks or all_ranks:
        write_rank(directory, rank, rows[rank], host=f"node{rank // 2}")
    return directory


def get_column_us(report, column):
    return [round(row[f"{column}_seconds"] * 1e6, 3) for row in report["ranks"]]


def list_diagnoses(report):
    items = [item for item in report["advice"] if item["cause"] or item["kind"] == "straggler"]
    return [(item["kind"], item["cause"], item["ranks"]) for item in items]


@pytest.mark.parametrize(
    ("job", "wait_us", "transfer_us", "caused_wait_us", "missing_ranks"),
    [
        ("torch-two-ranks", [3522.991, 5.081], [98585.109] * 2, [5.081, 3522.991], [2, 3, 4, 5, 6, 7]),
        (
            "torch-four-ranks-pipeline",
            [318340.04, 339938.62, 175781.80, 159695.10],
            [101834.22, 101769.76, 101867.86, 101803.34],
            [168721.10, 159695.20, 316181.12, 349158.14],
            [],
        ),
    ],
)
def test_real_jobs_have_the_reference_values(job, wait_us, transfer_us, caused_wait_us, missing_ranks):
    report = api.report(require_shared_path(f"exports/{job}")).to_dict()
    assert get_column_us(report, "wait") == wait_us
    assert get_column_us(report, "transfer") == transfer_us
    assert get_column_us(report, "caused_wait") == caused_wait_us
    assert report["ranks"][0]["missing_ranks"] == missing_ranks
    assert "async_op" not in str(report["advice"]) or not missing_ranks
    if missing_ranks:
        assert list_diagnoses(report) == [("late_rank", "late_start", [1])]
    else:
        assert list_diagnoses(report) == [("imbalance", "stage_imbalance", [2, 3])]
        assert ("pp", [0, 2]) in [(group["group_name"], group["ranks"]) for group in report["groups"]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kernel_us": [500, 500, 700, 500]}, ("late_rank", "slow_kernels", [2])),
        ({"kernel_us": [500, 700, 500, 500], "row_counts": [8, 12, 8, 8]}, ("imbalance", "more_work", [1])),
        ({"kernel_us": [500] * 4, "idle_us": [0, 0, 0, 200]}, ("late_rank", "idle", [3])),
    ],
)
def test_the_late_rank_and_its_cause_are_one_item(tmp_path, options, expected):
    report = api.report(write_job(tmp_path, **options))
    document = report.to_dict()
    assert list_diagnoses(document) == [expected]
    assert {item["kind"]: item["seconds"] for item in document["advice"]} == pytest.approx(
        {expected[0]: 3 * LAYER_COUNT * 200e-6, "communication": 4 * LAYER_COUNT * TRANSFER_US * 1e-6}
    )
    assert str(report).startswith(f"The other ranks wait for rank {expected[2][0]} ")


def test_waiting_is_followed_to_its_origin(tmp_path):
    report = api.report(write_job(tmp_path, [500, 800, 500, 500], [(0, 1), (2, 3), (0, 2), (1, 3)])).to_dict()
    assert get_column_us(report, "caused_wait") == [3000, 6000, 0, 0]  # Rank 0 is late because it waited for rank 1.
    assert list_diagnoses(report) == [("late_rank", "slow_kernels", [1])]


def test_a_slow_host_is_one_item_and_many_ranks_are_summarized(tmp_path):
    report = api.report(write_job(tmp_path, [500] * 18 + [700] * 2), top=3)
    assert list_diagnoses(report.to_dict()) == [("late_rank", "slow_kernels", [18, 19])]
    assert "wait for host node9 (ranks 18-19)" in str(report)
    assert "The mean rank of each host" in str(report)
    assert "Not shown: 17 ranks" in str(report)
    assert "Not shown: 17 devices" in str(report)


def test_stragglers_without_collectives_are_one_item(tmp_path):
    for rank, duration_us in enumerate([500] * 4 + [700] * 2):
        write_rank(tmp_path, rank, [build_row("MatMul", 700 * index, duration_us) for index in range(LAYER_COUNT)])
    titles = [item["title"] for item in api.report(tmp_path).to_dict()["advice"] if item["kind"] == "straggler"]
    assert titles == ["Device 4 is slower than its peers, like 1 more"]


def test_a_late_rank_that_changes_is_imbalance_without_a_rank(tmp_path):
    for rank in (0, 1):
        rows = []
        for layer in range(LAYER_COUNT):
            kernel_us = 900 if layer % 2 == rank else 300
            rows.append(build_row("GroupedMatmul", 1000 * layer, kernel_us))
            rows.append(build_row(f"hcom_alltoallv__100_{layer}_1", 1000 * layer + kernel_us, 1000 - kernel_us))
        write_rank(tmp_path, rank, rows)
    assert list_diagnoses(api.report(tmp_path).to_dict()) == [("imbalance", "alternating", [])]


def test_a_shorter_capture_is_not_a_late_rank(tmp_path):
    write_job(tmp_path, [500] * 4, idle_us=[0, 0, 0, 200])
    path = next(tmp_path.glob("node0_0_*/*/kernel_details.csv"))
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:5]))
    assert list_diagnoses(api.report(tmp_path).to_dict()) == [("late_rank", "idle", [3])]


def test_clock_offsets_accuse_no_rank(tmp_path):
    report = api.report(write_job(tmp_path, [500, 502, 499, 501], offsets_us=[0, 0, 9000, 9000])).to_dict()
    assert list_diagnoses(report) == []
    assert get_column_us(report, "wait") == [20, 0, 30, 10]


@pytest.mark.parametrize("offset_us", [0, 50_000, 3_600_000_000], ids=["concurrent", "consecutive", "distant"])
def test_jobs_and_windows_are_matched_separately(tmp_path, offset_us):
    write_job(tmp_path / "first", [500, 600])
    write_job(tmp_path / "second", [900, 700], offsets_us=[offset_us] * 2)
    for path in list((tmp_path / "second").iterdir()):
        path.rename(path.with_name(path.name.replace("_2026", "_2027")))
    assert get_column_us(api.report(tmp_path).to_dict(), "wait") == [1000, 2000]


def test_missing_ranks_are_named(tmp_path):
    report = api.report(write_job(tmp_path, [500, 900, 600], ranks=[0, 2])).to_dict()
    assert get_column_us(report, "wait") == [1000, 0]
    assert report["ranks"][0]["missing_ranks"] == [1]
    assert "lacks rank 1," in report["warnings"][0]


def test_a_group_whose_members_disagree_is_not_matched(tmp_path):
    write_rank(tmp_path, 0, [build_row("hcom_allReduce__100_0_1", 0, 900)])
    write_rank(tmp_path, 1, [build_row("hcom_allGather__100_0_1", 800, 100)])
    report = api.report(tmp_path).to_dict()
    assert get_column_us(report, "transfer") == [900, 100]
    assert "group 100 is not matched" in report["warnings"][0]


def test_metadata_separates_groups_with_equal_digits(tmp_path):
    names = [name for name in map("group_name_{}".format, range(5000)) if compute_group_key(name) % 2**64 % 1000 == 128]
    for rank, duration_us in enumerate([100, 300, 700, 1200]):
        groups = {names[rank // 2]: {"group_name": "tp", "global_ranks": [rank // 2 * 2, rank // 2 * 2 + 1]}}
        write_rank(tmp_path, rank, [build_row("hcom_allReduce__128_0_1", 0, duration_us)], groups=groups)
    assert get_column_us(api.report(tmp_path).to_dict(), "wait") == [0, 200, 0, 500]


def test_sends_and_receives_are_paired_in_order(tmp_path):
    write_rank(tmp_path, 0, [build_row("hcom_send__100_4_1", 400, 100), build_row("hcom_receive__100_5_1", 500, 900)])
    write_rank(tmp_path, 1, [build_row("hcom_receive__100_0_1", 0, 500), build_row("hcom_send__100_9_1", 1300, 100)])
    assert get_column_us(api.report(tmp_path).to_dict(), "wait") == [800, 400]


def test_collectives_over_the_limit_are_transfer_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_COLLECTIVES_PER_DEVICE", LAYER_COUNT - 1)
    report = api.report(write_job(tmp_path, [500, 700])).to_dict()
    assert get_column_us(report, "transfer") == [3000, 1000]
    assert "ranks 0-1 are not matched" in report["warnings"][0]


def test_graph_gaps_at_eager_collectives_are_not_unexplained_idle_time(tmp_path):
    rows = []
    for index, model_id in enumerate([2**32 - 1, 7, 7]):
        start_us, cells = 1400 * index, {"Model ID": model_id}
        rows += [build_row("MatMul", start_us, 500, **cells), build_row("Add", start_us + 900, 500, **cells)]
    write_rank(tmp_path, 0, [*rows, build_row("hcom_allReduce__100_0_1", 500, 400)])
    advice = {item["kind"]: item["seconds"] for item in api.report(tmp_path).to_dict()["advice"]}
    assert advice == {"graph_collectives": 800e-6, "communication": 400e-6}


def test_compare_splits_communication(tmp_path):
    comparison = api.compare(write_job(tmp_path / "before", [500, 500]), write_job(tmp_path / "after", [500, 700]))
    document = comparison.to_dict()
    assert document["change"]["communication_seconds"] > 0
    assert document["pace"]["communication_wait_seconds"] == pytest.approx(document["change"]["communication_seconds"])
    assert document["pace"]["communication_transfer_seconds"] == pytest.approx(0, abs=1e-8)
    assert "Communication: wait" in str(comparison)


def test_load_has_the_group_sequence_number_and_wait(tmp_path):
    table = api.load(write_job(tmp_path, [500, 700]))
    rows = table.select(["kind", "rank", "group", "sequence_number", "wait_ns"]).to_pylist()
    assert Counter(tuple(row.values()) for row in rows) == {
        **{("kernel", rank, None, None, None): LAYER_COUNT for rank in (0, 1)},
        **{("collective", r, "100", n, 200_000 * (1 - r)): 1 for r in (0, 1) for n in range(LAYER_COUNT)},
    }


def test_the_timeline_aligns_hosts_on_the_ends_of_collectives(tmp_path):
    api.timeline(write_job(tmp_path, [500, 500, 700, 500], offsets_us=[9000, 9000, 0, 0]), output := io.StringIO())
    events = [event for event in json.loads(output.getvalue())["traceEvents"] if event.get("cat") == "collective"]
    assert set(Counter(event["ts"] + event["dur"] for event in events).values()) == {4}
    assert Counter((event["args"]["group"], event["args"]["wait_ns"]) for event in events) == {
        ("100", 200_000): 3 * LAYER_COUNT,
        ("100", 0): LAYER_COUNT,
    }
