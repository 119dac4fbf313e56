"""Step detection from each type of mark."""

import struct

import pytest

from proftail.parsers.batch import ExecutionKind
from tests.parsers.msprof.harness import IncrementalRun, parse_files
from tests.parsers.msprof.record_builders import RawRunBuilder, build_run, to_device_tick, to_host_tick
from tests.support.in_memory import NOW

# The kernels of `build_run(3)` are launched at 102, 2102 and 4102 µs, and start 18 µs later.
HEADER = "Step Id,Name,Start Time(us),Duration(us)\r\n"
EXPORT = HEADER + "".join(
    f'{step},"a,b",{round(NOW * 1e6) + start}.250\t,10.0\r\n'
    for step, start in ((7, 120), (7, 2120), ("", 3000), (8, 4120))
)


def pack_framework_record(kind, fixed, field, text):
    body = fixed + struct.pack("<HI", field, len(text)) + text.encode()
    return struct.pack("<HI", kind, len(body)) + body


def pack_op_range(name, begin, end):
    fixed = struct.pack("<3q4QB?", to_host_tick(begin), to_host_tick(end), -1, 9, 1, 1, 0, 7, False)
    return pack_framework_record(1, fixed, 2, name)


def pack_op_mark(category, correlation, time):
    return pack_framework_record(2, struct.pack("<q4Q", to_host_tick(time), category, correlation, 1, 9), 1, "aclnnAdd")


def add_mstx_range(run: RawRunBuilder, text, begin, end, mark):
    body = struct.pack("<2H8x4I12x4Q4x", 1, 0, 9, 1, 0, 2, to_host_tick(begin), to_host_tick(end), mark, 0)
    run.add_host_record("aging.additional.msproftx", 256, 0, body + text.encode() + b"\0", level=20500)


def add_device_marks(run: RawRunBuilder, *marks, model=0xFFFFFFFF):
    for index, mark, time in marks:
        fields = 1, 10, 40, to_device_tick(time), index, model, 5, 0, mark
        run.append_device_bytes("ts_track", struct.pack("<BBH4xQQQHHH2x", *fields))


def get_steps(result):
    """Return each step's number and duration in microseconds, and each kernel's `Step Id`."""
    spans = [(step, nanoseconds // 1000) for *_, nanoseconds, step in result.get_executions(ExecutionKind.STEP)]
    assert result.parser.columns[-1] == "Step Id"
    return spans, result.get_column("Step Id")


TRACE = pack_op_range("aten::add", 90, 95) + pack_op_range("ProfilerStep#7", 50, 2050)
TRACE += pack_op_range("print ProfilerStep#1", 2060, 2070) + pack_op_range("ProfilerStep#8", 2051, 4000)


@pytest.mark.parametrize("chunk_size", [7, 1 << 20])
def test_the_framework_trace_takes_precedence_over_other_marks(chunk_size):
    run = build_run(3)
    run.framework_files["FRAMEWORK/torch.op_range"] = TRACE
    run.framework_files["ASCEND_PROFILER_OUTPUT/kernel_details.csv"] = EXPORT.encode()
    add_mstx_range(run, "ProfilerStep#7", 50, 2000, mark=1)
    assert get_steps(parse_files(run.build_files(), chunk_bytes=chunk_size)) == (
        [(7, 2000), (8, 1949)],
        ["7", "8", "N/A"],
    )


@pytest.mark.parametrize("chunk_size", [7, 1 << 20])
def test_a_kernel_belongs_to_the_step_that_enqueued_it(chunk_size):
    run = build_run(3)
    run.framework_files["FRAMEWORK/torch.op_range"] = TRACE
    marks = [(0, 1, 90), (3, 1, 106), (0, 2, 2040), (3, 2, 2106), (0, 3, 3990), (3, 3, 4106)]
    run.framework_files["FRAMEWORK/torch.op_mark"] = b"".join(pack_op_mark(*mark) for mark in marks)
    assert get_steps(parse_files(run.build_files(), chunk_bytes=chunk_size))[1] == ["7", "7", "8"]


def test_traced_steps_are_emitted_once_while_the_job_runs():
    run = build_run(3)
    run.framework_files["FRAMEWORK/torch.op_range"] = TRACE
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available(restart=True).calls[ExecutionKind.STEP] == 2
    assert incremental_run.parse_available(quiet=True, complete=True).calls[ExecutionKind.STEP] == 2


@pytest.mark.parametrize("mark", [11, 12])
def test_an_mstx_range_is_timed_by_the_device_where_it_has_marks(mark):
    run = build_run(3)
    add_mstx_range(run, "ProfilerStep#3", 50, 2200, mark=21)
    add_mstx_range(run, "step loss", 60, 70, mark=22)
    add_mstx_range(run, "step 4", 2201, 4200, mark=23)
    add_device_marks(run, (21, mark, 110), (22, mark, 111), (22, mark, 112), (21, mark, 2300))
    assert get_steps(parse_files(run.build_files())) == ([(3, 2190), (4, 1999)], ["3", "3", "4"])


def test_step_marks_take_precedence_over_model_iterations():
    run = build_run(3)
    add_device_marks(run, (1, 60000, 50), (1, 0, 60), (1, 1, 200), (1, 60001, 250), (2, 60000, 260))
    assert get_steps(parse_files(run.build_files())) == ([(1, 200)], ["1", "N/A", "N/A"])


def test_the_main_models_iterations_are_steps():
    run = build_run(3)
    add_device_marks(run, (1, 0, 10), (1, 1, 20), model=1)
    add_device_marks(run, (1, 0, 100), (1, 2, 110), (1, 4, 2200), (1, 1, 2210), model=2)
    add_device_marks(run, (2, 0, 4000), (2, 1, 4500), model=2)
    assert get_steps(parse_files(run.build_files())) == ([(1, 2100), (2, 500)], ["1", "1", "2"])


@pytest.mark.parametrize("chunk_size", [7, 1 << 20])
def test_a_run_without_marks_has_the_steps_of_its_export(chunk_size):
    run = build_run(3)
    run.framework_files["ASCEND_PROFILER_OUTPUT/kernel_details.csv"] = EXPORT.encode()
    assert get_steps(parse_files(run.build_files(), chunk_bytes=chunk_size)) == ([(7, 2010), (8, 10)], ["7", "7", "8"])
