import re
from collections import defaultdict

import numpy as np
import pytest

from proftail.parsers.msprof import layouts
from proftail.simulator.capture import CaptureWriter, write_capture
from proftail.simulator.job import Job
from proftail.simulator.truth import simulate_job


def list_slices(run):
    """Return the slice paths of `run` in order, by stream name."""
    slices_by_stream = defaultdict(dict)
    for path in run.glob("*/data/*"):
        if match := re.fullmatch(r"(.*)\.slice_(\d+)", path.name):
            slices_by_stream[match[1]][int(match[2])] = path
    return {name: [parts[n] for n in sorted(parts)] for name, parts in slices_by_stream.items()}


def read_streams(run):
    return {name: b"".join(p.read_bytes() for p in paths) for name, paths in list_slices(run).items()}


@pytest.mark.parametrize(
    "kind",
    [{}, {"graph": True}, {"graph": True, "expansion": "aicpu", "step_marks": "mstx"}],
    ids=["eager", "graph", "cluster"],
)
def test_incremental_and_single_writes_give_the_same_records(tmp_path, kind):
    job = Job(devices=2, **kind)
    truth = write_capture(tmp_path / "once", job, seconds=1.5)
    writer = CaptureWriter(tmp_path / "live", job, chunk_bytes=5000, slice_bytes=20_000)
    for tenth in range(16):
        writer.advance_time(tenth / 10)
    writer.stop()

    once, live = read_streams(truth.paths[0]), read_streams(writer.truth.paths[0])
    names = "unaging.additional.hash_dic"
    assert sorted(once.pop(names).split()) == sorted(live.pop(names).split())
    flips_and_marks = [name for name in once if name.startswith("ts_track")]
    for name in flips_and_marks:
        records = [np.frombuffer(contents.pop(name), "V40").tolist() for contents in (once, live)]
        assert sorted(records[0]) == sorted(records[1])
    assert once == live
    assert (
        truth.get_kernel_totals()
        == writer.truth.get_kernel_totals()
        == simulate_job(job, seconds=1.5).get_kernel_totals()
    )


def test_host_records_come_first_then_names_then_device_chunks(tmp_path):
    writer = CaptureWriter(tmp_path, Job())
    (run,) = writer.truth.paths
    writer.advance_time(0.9)
    assert "aging.compact.task_track" in list_slices(run)
    assert "unaging.additional.hash_dic" not in list_slices(run)
    writer.advance_time(1.0)
    assert "unaging.additional.hash_dic" in list_slices(run)
    assert not (run / "device_0/data").exists()
    writer.advance_time(6)
    assert len(read_streams(run)["stars_soc.data.0"]) == 2 << 20
    assert not list(run.glob("*/end_info*"))


@pytest.mark.parametrize("expansion", ["aiv", "aicpu"])
def test_a_graphs_collectives_are_described_at_start_and_launched_at_stop(tmp_path, expansion):
    writer = CaptureWriter(tmp_path, Job(graph=True, expansion=expansion))
    (run,) = writer.truth.paths
    stages = ["unaging.compact.hccl_op_info", "unaging.compact.task_track", "unaging.api_event.data"]
    assert [name in list_slices(run) for name in stages] == [True, False, False]
    writer.advance_time(1)
    writer.flush()
    assert [name in list_slices(run) for name in stages] == [True, True, False]
    writer.stop()
    assert [name in list_slices(run) for name in stages] == [True, True, True]


@pytest.mark.parametrize("expansion", ["host", "aicpu"])
def test_overlapping_tasks_are_logged_in_order_of_time(tmp_path, expansion):
    (run,) = write_capture(tmp_path, Job(expansion=expansion), seconds=1).paths
    log = np.frombuffer(read_streams(run)["stars_soc.data.0"], layouts.STARS_TASK.dtype)
    assert (np.diff(log["tick"].astype(np.int64)) >= 0).all()
    starts_in_a_row = (log["head"][1:] & 63 == 0) & (log["head"][:-1] & 63 == 0)
    assert starts_in_a_row.sum() > 50


def test_counter_records_straddle_slices_of_an_odd_size(tmp_path):
    writer = CaptureWriter(tmp_path, Job(), chunk_bytes=5000, slice_bytes=5000)
    writer.advance_time(0.1)
    first = {name: paths[0].stat().st_size for name, paths in list_slices(writer.truth.paths[0]).items()}
    assert first["ffts_profile.data.0"] % 128 and not first["stars_soc.data.0"] % 64


def test_stop_closes_every_slice(tmp_path):
    (run,) = write_capture(tmp_path, Job(), kernels=20_000).paths
    paths = [path for paths in list_slices(run).values() for path in paths]
    assert len(paths) > len(list_slices(run))
    for path in paths:
        marker = path.with_name(f"{path.name}.done").read_text()
        assert marker.startswith(f"filesize:{path.stat().st_size}\n")
    assert (run / "host/end_info").exists() and (run / "device_0/end_info.0").exists()
    assert 900 < sum(path.stat().st_size for path in paths) / 20_000 < 1200


def test_storage_limit_bounds_disk_use_and_keeps_unaging_slices(tmp_path):
    writer = CaptureWriter(tmp_path, Job(), chunk_bytes=50_000, slice_bytes=50_000, storage_bytes=500_000)
    writer.advance_time(5)
    (run,) = writer.stop().paths
    for directory in ("host", "device_0"):
        assert 400_000 < sum(path.stat().st_size for path in run.glob(f"{directory}/data/*")) < 600_000
    assert not list_slices(run)["stars_soc.data.0"][0].name.endswith("slice_0")
    assert list_slices(run)["unaging.additional.hash_dic"][0].name.endswith("slice_0")


def test_run_per_rank_writes_one_device_per_run(tmp_path):
    paths = write_capture(tmp_path, Job(devices=3, run_per_rank=True), kernels=30).paths
    assert [[d.name for d in run.glob("device_*")] for run in paths] == [["device_0"], ["device_1"], ["device_2"]]
