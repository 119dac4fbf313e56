"""Lost, corrupt and unsupported input is counted or rejected with a specific error, and the rest is parsed."""

import numpy as np
import pytest

from proftail.parsers.base import Discontinuity, ParserOptions
from proftail.parsers.batch import ExecutionKind
from proftail.parsers.msprof import layouts
from tests.parsers.msprof.harness import IncrementalRun, parse_files
from tests.parsers.msprof.record_builders import RawRunBuilder, build_run

LOG = "device_0/data/stars_soc.data.0"
CALLS = "host/data/aging.api_event.data"


@pytest.mark.parametrize("chunk_size", [7, 64, 1 << 20])
def test_junk_between_records_is_skipped(chunk_size):
    run = build_run(6)
    run.streams[LOG] = run.streams[LOG][:256] + b"junk!" * 7 + run.streams[LOG][256:]
    result = parse_files(run.build_files(), chunk_bytes=chunk_size)
    assert len(result.rows) == 6
    assert result.skipped == {"damaged": 35}


def test_a_stream_may_begin_in_the_middle_of_a_record():
    run = build_run(4)
    run.streams[CALLS] = b"\x01" * 13 + run.streams[CALLS]
    result = parse_files(run.build_files())
    assert result.get_column("Op Name") == ["k0", "k1", "k2", "k3"]
    assert result.skipped == {"damaged": 13}


def test_a_truncated_last_record_is_counted():
    run = build_run(3)
    run.streams[LOG] = run.streams[LOG][:-10]
    result = parse_files(run.build_files())
    assert result.get_column("Op Name") == ["k0", "k1"]
    assert result.skipped == {"partial_record": 54}
    assert result.dropped == {"unpaired_task_record": 1, "task_never_ran": 1}


def test_records_that_the_device_lost_are_reported():
    run = build_run(5)
    run.streams[LOG] = run.streams[LOG][:128] + run.streams[LOG][384:]
    result = parse_files(run.build_files())
    assert result.get_column("Op Name") == ["k0", "k3", "k4"]
    assert [diagnostic.reason for diagnostic in result.diagnostics] == ["device_log_gap"]


def test_a_start_before_a_gap_is_not_paired_with_an_end_after_it():
    run = RawRunBuilder()
    run.add_kernel("early", 7, 100)
    run.add_kernel("late", 7, 100_000)
    run.add_kernel("last", 8, 100_100)
    incremental_run, log = IncrementalRun(run.build_files()), "device_0/stars_soc"
    incremental_run.deliver_all_except("stars_soc")
    incremental_run.deliver_stream(log, 64)
    incremental_run.parse_available()
    incremental_run.run.parser.reset_stream(log, Discontinuity.GAP)
    incremental_run.undelivered[log] = incremental_run.undelivered[log][128:]
    incremental_run.deliver_stream(log)
    result = incremental_run.parse_available(quiet=True)
    assert (result.get_column("Op Name"), result.gaps) == (["last"], 1)


def test_a_reused_id_matches_the_latest_preceding_launch():
    run = RawRunBuilder()
    for number, name in enumerate(("first", "second", "third")):
        run.add_kernel(name, 7, 100 + 3000 * number, duration=number + 1)
    result = parse_files(run.build_files())
    assert result.get_column("Op Name") == ["first", "second", "third"]
    assert result.get_column("Task Duration(us)") == ["1.000", "2.000", "3.000"]


@pytest.mark.parametrize(("platform", "name"), [("0", "310"), ("9", "nano"), ("42", "unknown")])
def test_an_unsupported_chip_is_rejected_by_name(platform, name):
    result = parse_files(build_run(1, platform=platform).build_files())
    assert not result.rows
    assert f"chip: {name} (platform_version {platform})" in result.parser.fatal_error.message


def test_the_old_host_format_is_rejected_by_name():
    run = RawRunBuilder()
    run.append_host_bytes("Framework.task_desc_info.0", b"old")
    assert "before 2023" in parse_files(run.build_files()).parser.fatal_error.message


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("device_0/info.json.0", '{"platform_version"', "info.json is not a complete JSON object"),
        ("device_0/dev_start.log.0", "cntvct: soon\n", "dev_start.log has no usable cntvct"),
        ("device_0/start_info.0", "", "start_info is missing or empty"),
    ],
)
def test_a_bad_control_file_is_named(file, text, cause):
    run = build_run(1)
    run.control[file] = text
    result = parse_files(run.build_files())
    (diagnostic,) = result.diagnostics
    assert not result.rows and cause in diagnostic.message


def test_past_the_dictionary_limit_kernels_are_still_timed():
    result = parse_files(build_run(10).build_files(), ParserOptions(max_names=4))
    assert result.nanoseconds[ExecutionKind.KERNEL] + result.nanoseconds[ExecutionKind.UNATTRIBUTED] == 100_000
    assert [diagnostic.reason for diagnostic in result.diagnostics] == ["dictionary_limit"]


def test_a_start_before_1970_is_clamped_and_counted():
    run = RawRunBuilder(start=0.001)
    run.add_kernel("early", 0, -5000, duration=10_000)
    result = parse_files(run.build_files())
    assert result.nanoseconds[ExecutionKind.KERNEL] == 10_000_000
    assert result.get_column("Task Start Time(us)") == ["0.000"]


def test_loss_of_a_whole_cycle_of_task_ids_misnames_no_kernel():
    run = build_run(1)
    run.add_task(1, 5000, binary="lost")
    task_stream = "host/data/aging.compact.task_track"
    lost_records = np.frombuffer(run.streams[task_stream][-64:] * 65_536, layouts.TASK_TRACK.dtype).copy()
    lost_records["task"] = np.arange(1, 65_537)
    run.streams[task_stream] = run.streams[task_stream][:-64] + lost_records.tobytes()
    run.add_task(1, 100_000, binary="after_loss")
    run.add_execution(1, 105_000, 10)
    assert parse_files(run.build_files()).get_column("Op Name") == ["k0", "after_loss"]
