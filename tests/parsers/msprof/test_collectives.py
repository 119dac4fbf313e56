"""Collectives inside graphs, and the communication of fused operators."""

import struct

import pytest

from proftail.parsers.batch import ExecutionKind
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.parsers.msprof.harness import IncrementalRun, parse_files, parse_shuffled
from tests.parsers.msprof.record_builders import RawRunBuilder, to_device_tick
from tests.support.in_memory import load_files
from tests.support.requirements import require_shared_path

CAPTURES = ["aicpu-collectives-eager", "aicpu-collectives-graph", "aiv-collectives-graph"]
LAUNCHES = "unaging.api_event"
GROUP = 7_000_123


@pytest.mark.parametrize("capture", CAPTURES)
def test_kernel_and_collective_totals_do_not_need_records_written_at_stop(capture):
    files = load_files(require_shared_path(f"constructed/910b-{capture}/raw"))
    incremental_run = IncrementalRun(files)
    incremental_run.deliver_all_except(LAUNCHES, "end_info")
    live = incremental_run.parse_available(quiet=True)
    for result in (live, parse_files(files), parse_shuffled(files, 1, restart=True)):
        assert result.calls[ExecutionKind.KERNEL] == 105
        assert result.nanoseconds[ExecutionKind.KERNEL] == pytest.approx(60e6, rel=0.01)
        assert [row[:3] for row in result.get_executions(ExecutionKind.COLLECTIVE)] == [
            ("hcom_allReduce_", "503", 400_000)
        ] * 100
        assert result.dropped.keys() <= {"device_scheduled_task"}
        assert not result.calls[ExecutionKind.UNATTRIBUTED]
    incremental_run.deliver_all_except()
    assert (
        incremental_run.parse_available(quiet=True, complete=True).get_descriptions()
        == parse_files(files).get_descriptions()
    )


def test_at_level_0_a_graph_waits_for_its_launches(tmp_path):
    write_capture(tmp_path, Job(level=0, devices=2, graph=True, expansion="aiv"), kernels=2000)
    files = load_files(tmp_path)
    incremental_run = IncrementalRun(files)
    incremental_run.deliver_all_except(LAUNCHES, "end_info")
    assert not incremental_run.parse_available(quiet=True).calls[ExecutionKind.COLLECTIVE_PART]
    incremental_run.deliver_all_except()
    result = incremental_run.parse_available(quiet=True, complete=True)
    assert result.calls[ExecutionKind.COLLECTIVE] and result.get_descriptions() == parse_files(files).get_descriptions()


def add_collective_step(run: RawRunBuilder, name, begin, end):
    times = (10**9 + begin * 1000, 10**9 + end * 1000)
    call = struct.pack("<HHIIIQQQ", 0x5A5A, 5500, 65537, 1, 0, *times, run.intern_name(name))
    run.append_host_bytes("aging.api_event.data", call)


def build_all_reduce_run():
    """Return a run with an AI CPU all-reduce, enclosed in one step as HCCL writes it in a graph."""
    run = RawRunBuilder(level=0)
    run.add_task(0, 102, "EVENT_RECORD")
    add_collective_step(run, "Notify_Record", 101, 103)
    run.add_task(0, 106, "KERNEL_AICPU", stream=6)
    run.add_launch("allreduceAicpuKernel", 105, 107)
    run.add_task(1, 110, "EVENT_RECORD")
    add_collective_step(run, "Notify_Wait", 109, 111)
    add_collective_step(run, "hcom_allReduce_", 100, 112)
    run.add_launch("hcom_allReduce_", 100, 112)
    run.add_execution(0, 200, 1, queue_type=6)
    run.add_execution(0, 202, 30, stream=6)
    run.add_execution(1, 201, 39, queue_type=7)
    return run


def test_a_nested_launch_neither_splits_a_collective_nor_is_one():
    incremental_run = IncrementalRun(build_all_reduce_run().build_files())
    incremental_run.deliver_all_except("api_event")
    incremental_run.deliver_stream("host/aging.api_event.data", 80)
    incremental_run.parse_available()
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available(quiet=True).get_executions(ExecutionKind.COLLECTIVE) == [
        ("hcom_allReduce_", "", 40_000, -1)
    ]


def test_a_collective_that_an_idle_device_has_half_written_counts_once():
    incremental_run = IncrementalRun(build_all_reduce_run().build_files())
    incremental_run.deliver_all_except("stars_soc")
    incremental_run.deliver_stream("device_0/stars_soc", 128)
    incremental_run.parse_available(quiet=True, overdue=True).horizons.clear()  # The parser treated it as a killed job.
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available(quiet=True).nanoseconds[ExecutionKind.COLLECTIVE] == 40_000


def build_fused_operator_files(scheduled, marked=()):
    run = RawRunBuilder(level=0)
    body = struct.pack("<Q5I8I", GROUP, 8, 0, 0, 6, 2, 70, 71, *[0] * 6)
    run.add_host_record("unaging.additional.mc2_comm_info", 256, 1, body)
    run.add_task(0, 101, "KERNEL_AICPU", stream=6)
    run.add_launch("MatmulAllReduceMc2AicpuKernel", 100, 102)
    run.add_task(0, 104)
    run.add_launch("MatmulAllReduce", 103, 105)
    marks = [(200, 0, 0, 6, 1), (200, 0, 0, 5, 0), (300, 1, 0, 6, 1), (310, 1, 0, 5, 0)]
    for task, (stream, queue_type, start, duration) in enumerate(scheduled):
        marks += [(start + end * duration, end, task, stream, queue_type) for end in (0, 1)]
    for time, is_end, task, stream, queue_type in sorted(marks):
        run.add_task_event(is_end, task, time, stream=stream, queue_type=queue_type)
    for time, kernel_stream, task, marker_position in marked:
        head = struct.pack("<HHIIIQ", 0x5A5A, 6000, 12, 1, 10, to_device_tick(time))
        body = struct.pack("<5H", kernel_stream, 0, scheduled[task][0], task, marker_position)
        descriptions = struct.pack("<HHI", 0x5A5A, 6000, 13).ljust(256, b"\0")
        run.append_device_bytes("aicpu", (head + body).ljust(256, b"\xee") + descriptions)
    return run.build_files()


@pytest.mark.parametrize(
    ("scheduled", "microseconds"),
    [
        ([], 100),
        ([(70, 11, 150, 10), (70, 11, 220, 10), (71, 1, 240, 30)], 50),
        ([(71, 7, 205, 30), (70, 20, 220, 10), (70, 11, 240, 20)], 40),
    ],
    ids=["no tasks", "tasks on two streams", "a main stream"],
)
def test_a_fused_operator_has_its_communication_time(scheduled, microseconds):
    files = build_fused_operator_files(scheduled)
    for result in (parse_files(files), parse_files(files, chunk_bytes=64, restart=True), parse_shuffled(files, 2)):
        name = "MatmulAllReduceMc2AicpuKernel"
        assert result.get_executions(ExecutionKind.COLLECTIVE) == [(name, "123", microseconds * 1000, -1)]
        assert result.get_executions(ExecutionKind.KERNEL) == [("MatmulAllReduce", "", 110_000, -1)]
        assert sorted(result.get_column("Op Name")) == ["MatmulAllReduce", name, f"{name}_123_0_1"]
        assert +result.dropped == ({"device_scheduled_task": 3} if scheduled else {})


# The kernel runs from 200 to 300. It enqueues the second to the fourth of these tasks, on two streams.
OUTLASTING = [(70, 11, 190, 15), (70, 20, 220, 10), (71, 1, 240, 200), (70, 11, 330, 90)]
MARKED = [(150, 6, 0, 0), (210, 6, 1, 0), (250, 6, 3, 1), (260, 9, 2, 1)]


def test_marks_give_the_communication_that_outlasts_its_kernel():
    files = build_fused_operator_files(OUTLASTING, MARKED)
    shuffled = (parse_shuffled(files, seed, restart=True) for seed in range(12))
    for result in (parse_files(files), parse_files(files, chunk_bytes=64, restart=True), *shuffled):
        assert result.nanoseconds[ExecutionKind.COLLECTIVE] == (420 - 220) * 1000
        assert result.nanoseconds[ExecutionKind.KERNEL] == 110_000
        assert not +result.skipped


def test_only_communication_waits_for_markers_until_timeout():
    incremental_run = IncrementalRun(build_fused_operator_files(OUTLASTING, MARKED))
    incremental_run.deliver_all_except("aicpu", "end_info")
    result = incremental_run.parse_available(is_stream_idle=lambda stream: "aicpu" not in stream)
    assert (result.nanoseconds[ExecutionKind.KERNEL], result.nanoseconds[ExecutionKind.COLLECTIVE]) == (110_000, 0)
    assert (
        incremental_run.parse_available(is_stream_idle=lambda stream: True).nanoseconds[ExecutionKind.COLLECTIVE]
        == 30_000
    )


def test_unfinished_marked_task_falls_back_to_the_kernel_end():
    files = build_fused_operator_files(OUTLASTING, MARKED)
    (log,) = (name for name in files if "stars_soc" in name)
    files[log] = files[log][: -2 * 64]
    assert parse_files(files).nanoseconds[ExecutionKind.COLLECTIVE] == 10_000
