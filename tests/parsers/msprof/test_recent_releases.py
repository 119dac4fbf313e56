"""Record changes in recent CANN releases. Expected values follow the vendor's analyser of December 2026."""

import struct

import pytest

from proftail.parsers.batch import ExecutionKind
from proftail.parsers.msprof.host.dictionaries import compute_name_hash
from proftail.parsers.tensors import get_element_bits
from tests.parsers.msprof.harness import IncrementalRun, parse_files, parse_shuffled
from tests.parsers.msprof.record_builders import RawRunBuilder, build_run, pack_tensor, to_device_tick

PLACEHOLDER = "Refer_to_kernelName"
TASK_STREAM = "host/data/aging.compact.task_track"
V6_CORE_TIME_EVENTS = "0x501,0x301,0x1,0x701,0x202,0x203,0x34,0x35,0x714"


def add_direct_launch(run: RawRunBuilder, binary, task, time, kind="KERNEL_AIVEC"):
    if PLACEHOLDER not in run.names:
        run.names[PLACEHOLDER] = compute_name_hash(PLACEHOLDER)
        run.append_host_bytes("unaging.additional.hash_dic", f"{run.names[PLACEHOLDER]}:{PLACEHOLDER}\n".encode())
    run.add_tensors(PLACEHOLDER, time + 1, [pack_tensor(2, 3)])
    run.add_task(task, time + 2, kind, binary)
    run.add_launch(PLACEHOLDER, time, time + 5)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("level", [0, 1])
def test_direct_launch_is_named_after_its_binary(level, is_nested):
    run, names = RawRunBuilder(level), ["add_kernel", "softmax_kernel"]
    for task, name in enumerate(names):
        time = 100 + 2000 * task
        add_direct_launch(run, name, task, time)
        if is_nested:
            run.add_launch("outer", time - 1, time + 6)
        run.add_execution(task, time + 20, 10)
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except()
    for result in (
        parse_files(run.build_files()),
        parse_shuffled(run.build_files(), 1, restart=True),
        incremental_run.parse_available(quiet=True),
    ):
        assert result.get_column("Op Name") == names
        assert result.get_column("OP Type") == (names if level else ["N/A"] * 2)
        assert result.get_column("Input Shapes") == ['"2,3"'] * 2
    assert incremental_run.run.parser.incomplete_reason == ""


def test_mix_kernel_without_context_record_is_timed_by_its_sub_task():
    run = RawRunBuilder(level=0)
    add_direct_launch(run, "attention", 0, 100, "KERNEL_MIX_AIC")
    for function, time in ((0, 120), (34, 122), (35, 132), (1, 133)):
        run.add_task_event(function, 0, time)
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except()
    result = incremental_run.parse_available(quiet=True)
    assert (result.get_column("Task Duration(us)"), result.get_column("Context ID")) == (["10.000"], ["0"])
    assert incremental_run.run.parser.incomplete_reason == ""


@pytest.mark.parametrize(("has_mix_types", "expected"), [(True, "AI_CORE"), (False, "AI_VECTOR_CORE")])
def test_task_type_comes_from_the_runtime_if_it_distinguishes_cores(has_mix_types, expected):
    run = RawRunBuilder()
    if not has_mix_types:
        run.streams["host/data/unaging.additional.type_info_dic"] = b"5000_0:KERNEL_AICORE\n"
    run.add_node("k", 101, task_type=2)
    run.add_task(0, 102, "KERNEL_AICORE")
    run.add_launch("k", 100, 105)
    run.add_execution(0, 120, 10)
    assert parse_files(run.build_files()).get_column("Task Type") == [expected]


@pytest.mark.parametrize(("device_word", "expected"), [(0x4000, ["k0"]), (0xC000, ["k0"]), (0x1000, [])])
def test_only_device_type_1_is_a_dpu(device_word, expected):
    run = build_run(1)
    record = run.streams[TASK_STREAM]
    run.streams[TASK_STREAM] = record[:24] + struct.pack("<H", device_word) + record[26:]
    assert parse_files(run.build_files()).get_column("Op Name") == expected


@pytest.mark.parametrize("has_v1_stream", [False, True])
def test_task_track_v2_is_read_only_without_v1(has_v1_stream):
    run = build_run(3)
    for header, device, stream, task, flip, kind, kernel in struct.iter_unpack("<24s4HQQ16x", run.streams[TASK_STREAM]):
        record = struct.pack("<24sH2xIHHIQ16x", header, device, stream, task, flip, kind, kernel)
        run.append_host_bytes("aging.compact.task_track_v2", record)
    if not has_v1_stream:
        del run.streams[TASK_STREAM]
    files = run.build_files()
    for result in (
        parse_files(files),
        parse_files(files, chunk_bytes=64, restart=True),
        parse_shuffled(files, 3, restart=True),
    ):
        assert result.get_column("Op Name") == ["k0", "k1", "k2"]
        assert result.calls[ExecutionKind.UNATTRIBUTED] == 0


def test_hifloat4_has_a_name_and_a_size():
    run = RawRunBuilder()
    run.add_kernel("k", 0, 100, tensors=[pack_tensor(8, dtype=42), pack_tensor(8, dtype=43)])
    assert parse_files(run.build_files()).get_column("Input Data Types") == ["DT_HIFLOAT4;DT_HIFLOAT4_SCALE"]
    assert (get_element_bits("DT_HIFLOAT4"), get_element_bits("DT_HIFLOAT4_SCALE")) == (4, 32)


def build_950_files(platform, events, intervals, counts=()):
    """Return a run with one cube kernel for each (start, end) of `intervals`, in microseconds."""
    run = RawRunBuilder(platform=platform, events=events)
    for task, (start, end) in enumerate(intervals):
        run.add_kernel(f"k{task}", task, 10 * task + 10)
        ticks = to_device_tick(start), to_device_tick(end)
        counters = struct.pack("<HHIQ16x10Q2Q", 42, 0x6BD3, task, 1000, *(*counts, *[0] * 10)[:10], *ticks)
        run.append_device_bytes("ffts_profile", counters)
    run.streams["device_0/data/stars_soc.data.0"] = b""
    marks = sorted((time, is_end, task) for task, times in enumerate(intervals) for is_end, time in enumerate(times))
    for index, (time, is_end, task) in enumerate(marks):
        run.append_device_bytes(
            "stars_soc", struct.pack("<HHIQ16x", is_end | index << 6, 0x6BD3, task, to_device_tick(time))
        )
    return run.build_files()


@pytest.mark.parametrize(("platform", "second_core_time"), [("15", "30.000"), ("19", "30.000"), ("16", "20.000")])
def test_core_time_excludes_an_early_start_on_platform_16(platform, second_core_time):
    files = build_950_files(platform, V6_CORE_TIME_EVENTS, [(100, 140), (130, 160), (170, 180)])
    for result in (parse_files(files), parse_files(files, chunk_bytes=32, restart=True)):
        assert result.get_column("aicore_time(us)") == ["40.000", second_core_time, "10.000"]


def test_950_main_memory_event_counts_128_bytes():
    result = parse_files(build_950_files("15", "0x422,0x423", [(100, 101)], counts=(100, 200)))
    gibibytes_per_second = 100 * 128 / 1e-6 / 2**30
    assert float(result.get_column("aic_main_mem_read_bw(GB/s)")[0]) == pytest.approx(gibibytes_per_second, abs=1e-3)
    assert float(result.get_column("aic_main_mem_write_bw(GB/s)")[0]) == pytest.approx(
        2 * gibibytes_per_second, abs=1e-3
    )
