"""Run metadata, including metadata that arrives after the kernels."""

import json
import struct

import pytest

from tests.parsers.msprof.harness import IncrementalRun, parse_files
from tests.parsers.msprof.record_builders import build_run, to_device_tick
from tests.support.in_memory import load_files
from tests.support.requirements import require_shared_path


def test_real_captures_have_their_version_and_clock():
    last = parse_files(load_files(require_shared_path("captures/910b-torch-qwen/raw"))).last_batch
    assert (last.device.cann_version, last.core_hertz) == ("8.5.0", 0)
    last = parse_files(load_files(require_shared_path("captures/910b-spmm-l2cache/raw"))).last_batch
    assert last.core_hertz == last.device.rated_mhz * 1e6 == 1.8e9


def test_version_rank_and_group_names_may_come_after_the_kernels():
    run = build_run(3)
    groups = {"group_name_3": {"group_name": "tp"}, "other": 5}
    run.framework_files["profiler_info_12.json"] = b'{"cann_version": "8.5.0"}'
    run.framework_files["profiler_metadata.json"] = json.dumps({"parallel_group_info": groups}).encode()
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except("framework")
    assert incremental_run.parse_available(quiet=True).last_batch.device.rank == 3  # From the directory name.
    incremental_run.deliver_all_except()
    device = incremental_run.parse_available(chunk_bytes=9, restart=True).last_batch.device
    assert (device.rank, device.cann_version) == (12, "8.5.0")
    assert device.group_names == (("503", "tp"),)


def test_the_clock_is_the_mean_over_the_time_of_the_kernels():
    run = build_run(4)
    changes = [(0, 1800), (1000, 800), (2000, 1800), (5000, 800), (6000, 1400)]
    entries = b"".join(struct.pack("<QI4x", to_device_tick(time), mhz) for time, mhz in changes)
    run.append_device_bytes("lpmFreqConv", (struct.pack("<II", len(changes), 0) + entries).ljust(888, b"\0"))
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except("lpm")
    assert incremental_run.parse_available(restart=True).last_batch.core_hertz == 0
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available().last_batch.core_hertz == pytest.approx(1.7e9, rel=0.001)
