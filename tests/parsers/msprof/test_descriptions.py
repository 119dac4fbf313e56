"""The description columns of a row, for records that no public capture contains."""

import struct

import pytest

from proftail.parsers.batch import ExecutionKind
from proftail.parsers.msprof.host import graph_ops
from tests.parsers.msprof.harness import parse_files
from tests.parsers.msprof.record_builders import RawRunBuilder, build_run, pack_tensor


def get_cells(result, *names):
    return [tuple(row[name] for name in names) for row in result.rows]


def test_tensors_continue_over_several_records():
    run = RawRunBuilder()
    inputs = [pack_tensor(n + 1, 4) for n in range(9)]
    run.add_kernel("Concat", 0, 100, tensors=[*inputs, pack_tensor(), pack_tensor(45, 4, output=True)])
    assert get_cells(parse_files(run.build_files()), "Input Shapes", "Output Shapes") == [
        ('"1,4;2,4;3,4;4,4;5,4;6,4;7,4;8,4;9,4;"', '"45,4"')
    ]


def test_concurrent_launches_are_separated_by_thread():
    run = RawRunBuilder()
    run.add_kernel("first", 0, 100, duration=3, tensors=[pack_tensor(1)], thread=1, stream=5)
    run.add_kernel("second", 0, 101, duration=7, tensors=[pack_tensor(2)], thread=2, stream=6)
    assert get_cells(parse_files(run.build_files()), "Op Name", "Input Shapes", "Task Duration(us)") == [
        ("first", '"1"', "3.000"),
        ("second", '"2"', "7.000"),
    ]


def test_a_task_belongs_to_the_innermost_launch():
    run = RawRunBuilder(level=0)
    for task, time in enumerate((101, 111, 131)):
        run.add_task(task, time)
        run.add_execution(task, time + 100, 1)
    run.add_launch("inner", 110, 120)
    run.add_launch("outer", 100, 140)
    assert parse_files(run.build_files()).get_column("Op Name") == ["outer", "inner", "outer"]


def test_a_40_byte_task_record_gives_block_counts_at_level_0():
    run = RawRunBuilder(level=0)
    run.add_task(0, 101, extra_bytes=struct.pack("<HHB11x", 12, 0, 2))
    run.add_launch("sized", 100, 105)
    run.add_execution(0, 120, 10)
    assert get_cells(parse_files(run.build_files()), "Block Num", "Mix Block Num") == [("12", "24")]


def test_operators_of_a_fused_launch_keep_their_names_and_shapes():
    run = RawRunBuilder()
    for context, name in enumerate(("left", "right")):
        run.add_node(name, 101, op_type=name.title())
        run.add_tensors(name, 101, [pack_tensor(context + 7)])
        run.add_contexts(name, 101, context)
    run.add_task(0, 102, "FFTS_PLUS")
    run.add_launch("fused", 100, 105)
    run.add_task_event(0, 0, 119)
    for context, start in enumerate((120, 130)):
        run.add_task_event(34, 0, start, context)
        run.add_task_event(35, 0, start + 4 + context, context)
    run.add_task_event(1, 0, 140)
    assert get_cells(parse_files(run.build_files()), "Op Name", "OP Type", "Input Shapes", "Task Duration(us)") == [
        ("left", "Left", '"7"', "4.000"),
        ("right", "Right", '"8"', "5.000"),
    ]


def test_v2_copies_and_unknown_streams_are_counted_and_not_used():
    run = build_run(2)
    run.add_task(1, 202, binary="copy", file="unaging.compact.task_track_v2")
    run.append_device_bytes("invented", b"x" * 100)
    result = parse_files(run.build_files())
    assert result.get_column("Op Name") == ["k0", "k1"]
    assert result.skipped == {"unused_stream": 164}


def test_unknown_enum_values_are_kept():
    run = RawRunBuilder()
    run.add_node("new", 101, task_type=77)
    run.add_tensors("new", 101, [pack_tensor(2, layout=99, dtype=999)])
    run.add_task(0, 102)
    run.add_launch("new", 100, 105)
    run.add_execution(0, 120, 10)
    assert get_cells(parse_files(run.build_files()), "Task Type", "Input Formats", "Input Data Types") == [
        ("77", "99", "UNDEFINED")
    ]


def test_a_kernel_without_a_dictionary_entry_is_named_by_its_hash():
    run = build_run(1)
    del run.streams["host/data/unaging.additional.hash_dic"]
    assert parse_files(run.build_files()).get_column("Op Name") == [str(run.names["k0"])]


def test_a_device_task_without_a_host_record_is_unattributed():
    run = build_run(1)
    run.add_execution(9, 500, 30)
    run.add_execution(10, 600, 1, queue_type=4)
    result = parse_files(run.build_files())
    assert result.nanoseconds == {ExecutionKind.KERNEL: 10_000, ExecutionKind.UNATTRIBUTED: 30_000}
    assert result.dropped == {"unattributed_control_task": 1}


def test_shapes_are_kept_at_level_0():
    assert parse_files(build_run(1, level=0).build_files()).get_column("Input Shapes") == ['"2,3"']


@pytest.mark.parametrize(("fixed", "attributes"), [("<6I4Q2I", (0xABC, 0)), ("<6I2Q2I", ())])
def test_every_field_of_a_graph_op_is_decoded_in_both_layouts(fixed, attributes):
    tensors = pack_tensor(4, 5) + pack_tensor(6, output=True)
    body = struct.pack(fixed, 48, 1, 61, 7, 4, 2 << 16 | 20, 111, 222, *attributes, 1, 2) + tensors
    record = struct.pack("<HHIIIQ", 0x5A5A, 5000, 805, 9, len(body), 1234) + body
    assert (
        graph_ops.decode_record(record.ljust(256, b"\0")).items()
        >= {
            "model": 48,
            "device": 1,
            "stream": 61,
            "task": 7,
            "task_type": 4,
            "blocks": 2 << 16 | 20,
            "name": 111,
            "op_type": 222,
            "op_flag": 1,
            "time": 1234,
            "tensors": tensors,
        }.items()
    )
    assert graph_ops.decode_record(record[:-1]) is None
