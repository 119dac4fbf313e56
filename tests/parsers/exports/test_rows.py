import pytest

from proftail.parsers.base import Discontinuity
from proftail.parsers.batch import CounterKey, ExecutionKind, Op
from proftail.parsers.exports.rows import build_op
from tests.parsers.exports.batch_collector import BatchCollector, parse_files
from tests.parsers.exports.sample import HEADER, PATH, ROWS, START, format_export, remove_columns
from tests.support.in_memory import find_runs

MAC, CUBE = CounterKey("pipe", "cube", "mac"), CounterKey("cube_utilization", "cube")


def test_times_are_exact_to_the_nanosecond():
    kernels = parse_files({PATH: format_export()}).get_executions()
    assert [(k.device, k.start_ns, k.duration_ns, k.blocks, k.bytes_in) for k in kernels] == [
        (2, START * 1000 + 1, 1_200_500, 20, 2 * 3 * 4 + 4),
        (2, (START + 3000) * 1000 + 999, 400_500, 10, 16),
    ]


@pytest.mark.parametrize("stream", ["N/A", "main"])
def test_rows_have_their_stream_task_and_step(stream):
    rows = [f"5,40,{ROWS[0]}", f"{stream},N/A,{ROWS[1]}", f"6,41,{ROWS[2]}"]
    assert parse_files({PATH: format_export(rows, f"Stream ID,Task ID,{HEADER}")}).execution_ids == [
        *((5, 40, 7), (-1, -1, 7), (6, 41, 8)),
        *((-1, -1, 7), (-1, -1, 8)),
    ]


def test_a_step_spans_its_rows():
    steps = parse_files({PATH: format_export(ROWS[::-1])}).get_executions(ExecutionKind.STEP)
    assert [step.duration_ns for step in steps] == [2_000_250 + 30_125 - 1, 400_500]


@pytest.mark.parametrize(
    ("names", "op"),
    [
        (
            ("hcom_allReduce__042_17_1", "", "HCCL"),
            Op(ExecutionKind.COLLECTIVE, "hcom_allReduce_", "", "COMMUNICATION", group="042"),
        ),
        (
            ("hcom_send__9_3", "hcom_send_", "COMMUNICATION"),
            Op(ExecutionKind.COLLECTIVE, "hcom_send_", "hcom_send_", "COMMUNICATION", group="9"),
        ),
        (
            ("allreduceAivKernel", "", "HCCL"),
            Op(ExecutionKind.COLLECTIVE_PART, "allreduceAivKernel", "", "COMMUNICATION"),
        ),
        (
            ("allreduceAicpuKernel", "", "AI_CPU"),
            Op(ExecutionKind.COLLECTIVE_PART, "allreduceAicpuKernel", "", "AI_CPU"),
        ),
        (("", "", "AI_CORE"), Op(ExecutionKind.UNATTRIBUTED, "", "", "AI_CORE")),
        (("", "", "PLACE_HOLDER_SQE"), None),
    ],
)
def test_row_classification(names, op):
    assert build_op(*names) == op


def test_counters_are_summed_before_they_are_divided():
    counter_values = parse_files({PATH: format_export()}).counter_values
    assert counter_values[MAC] == pytest.approx((0.5 * 36e6 + 0.25 * 3.6e6) / 39.6e6)
    assert counter_values[CUBE] == pytest.approx((0.8 * 1200.5 + 0.2 * 400.5) / 1601)


@pytest.mark.parametrize(
    ("cube_cores", "vector_cores", "chip_cores"),
    [(24, 8, 24), (20, 48, 24), (20, 40, 20), (20, 8, None), (22, 44, None)],
)
def test_cube_utilization_is_derived_only_if_the_core_count_is_determined(cube_cores, vector_cores, chip_cores):
    header = (
        "Name,Accelerator Core,Start Time(us),Duration(us),aicore_time(us),aic_total_cycles,aic_mac_ratio,"
        "aiv_time(us),aiv_total_cycles"
    )
    rows = [
        f"add,AI_VECTOR_CORE,{START},10,0,0,0,10,{vector_cores * 18_000}",
        f"mm,AI_CORE,{START + 20},10,10,{cube_cores * 18_000},0.5,0,0",
    ]
    utilization = parse_files({PATH: format_export(rows, header)}).counter_values.get(CUBE)
    assert utilization == (chip_cores and pytest.approx(cube_cores / chip_cores / 2))


def test_cube_utilization_is_unknown_without_a_kernel_that_used_the_whole_chip():
    header, *_, ten_core_row = remove_columns("cube_utilization(%)").splitlines()
    counter_values = parse_files({PATH: format_export([ten_core_row], header)}).counter_values
    assert CUBE not in counter_values and counter_values[MAC] == 0.25


def test_a_placeholder_is_absent_and_not_zero():
    counter_values = parse_files({PATH: format_export([ROWS[0], ROWS[2].replace(",0.25,", ",----,")])}).counter_values
    assert counter_values[MAC] == 0.5


@pytest.mark.parametrize(
    ("column", "old", "new", "is_number"),
    [
        ("aic_total_cycles", ",3600000", "7613128287051", True),
        ("aicore_time(us)", ",200.0", "900.0", True),
        ("cube_utilization(%)", ",20.0", "700.0", True),
        ("aic_mac_ratio", ",0.25", "inf", False),
        ("aic_mac_ratio", ",0.25", "#VALUE!", False),
    ],
)
def test_impossible_counters_are_dropped_and_the_duration_is_kept(column, old, new, is_number):
    collector = parse_files({PATH: format_export([ROWS[0], ROWS[2].replace(old, f",{new}")])})
    assert (len(collector.get_executions()), collector.counter_values[MAC], collector.counter_values[CUBE]) == (
        2,
        0.5,
        0.8,
    )
    assert collector.dropped == {"impossible_counters": 1}
    assert collector.cells[1][column] == new
    expected_messages = [] if is_number else [f"line 3: {column}: {new!r} is not a number"]
    assert collector.diagnostics == expected_messages


def test_percent_signs_and_lower_case_types_change_nothing():
    changed = format_export().replace(",80.0", ",80.0%").replace(",0.25,", ",25 %,")
    for name in ("HCCL", "AI_CORE"):
        changed = changed.replace(name, name.lower())
    plain, other = parse_files({PATH: format_export()}), parse_files({PATH: changed})
    assert (other.executions, other.cells) == (plain.executions, plain.cells)
    assert (other.counter_values, other.diagnostics, other.dropped) == (plain.counter_values, [], {})


def test_the_exporters_marker_row_is_a_control_task():
    marker = f"7,2,N/A,N/A,UNKNOWN,{START},-0.001,0" + ",N/A" * 8
    collector = parse_files({PATH: format_export([marker, ROWS[0]])})
    assert (collector.names, collector.dropped, collector.diagnostics) == (["mm"], {"control_task": 1}, [])


def test_the_other_counter_groups():
    header = (
        "Name,Accelerator Core,Start Time(us),Duration(us),aiv_total_cycles,aiv_icache_miss_rate,"
        "aiv_main_mem_read_bw(GB/s),aiv_ub_read_bw_vector(GB/s),aiv_r0_read_cache_hit,"
        "aiv_r1_read_cache_hit,aiv_r1_read_cache_miss_allocate,aiv_vec_fp16_ratio"
    )
    collector = parse_files({PATH: format_export([f"k,AI_VECTOR_CORE,{START},5,100,0.25,2,3,1,2,1,0.5"], header)})
    assert collector.counter_values == {
        CounterKey("cache_hit", "vector", "icache"): 0.75,
        CounterKey("cache_hit", "vector", "l2_read"): 0.75,
        CounterKey("bandwidth", "vector", "main_mem_read"): 2 * 2**30,
        CounterKey("bandwidth", "vector", "ub_read_vector"): 3 * 2**30,
    }
    assert collector.cells[0]["aiv_vec_fp16_ratio"] == "0.5"


def test_cells_have_the_current_column_names():
    cells = parse_files({PATH: format_export()}).cells[0]
    assert list(cells.items())[:8] == [
        *(("Device_id", "2"), ("Op Name", "mm"), ("OP Type", "MatMul"), ("Task Type", "AI_CORE")),
        *(("Task Start Time(us)", f"{START}.001\t"), ("Task Duration(us)", "1200.5")),
        *(("Block Num", "20"), ("Input Shapes", '"2,3;4"')),
    ]


@pytest.mark.parametrize(
    ("directory", "device"), [("/p", 0), ("/p/rank_5_ascend_pt/ASCEND_PROFILER_OUTPUT", 5), ("/p/device_3/summary", 3)]
)
def test_the_device_comes_from_the_directory_if_no_column_has_it(directory, device):
    collector = parse_files({f"{directory}/kernel_details.csv": remove_columns("Device_id")})
    assert {execution.device for execution in collector.executions} == {device}


def test_the_version_comes_from_the_profilers_info_file():
    info = {"/p/a_ascend_pt/profiler_info.json": b'{"cann_version": "8.3.RC1"}'}
    export = {"/p/a_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv": format_export().encode()}
    (run,) = find_runs(info | export)
    outputs = run.iter_outputs(chunk_bytes=9, restart=True, quiet=True)
    assert {b.device.cann_version for output in outputs for b in output.batches} == {"8.3.RC1"}


def test_the_rank_comes_from_the_name_of_the_profilers_info_file():
    session = "/p/host_1_20260101000000000_ascend_pt"
    collector = parse_files(
        {
            f"{session}/ASCEND_PROFILER_OUTPUT/kernel_details.csv": remove_columns("Device_id"),
            f"{session}/profiler_info_6.json": "{}",
        }
    )
    assert ({e.device for e in collector.executions}, collector.ranks) == ({6}, {6})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1200.5", "fast", "Task Duration(us): 'fast' is not a number"),
        ("1200.5", "12\0.5", "'12\ufffd.5' is not a number"),
        ("1200.5", "-1", "is not a duration"),
        ("1200.5", "N/A", "is not a duration"),
        ("1200.5", '"1,200"', "ambiguous"),
        ("1200.5", "1.200.500", "lost its decimal point"),
        ("7,2,", "7,-2,", "device"),
        ("7,2,", "7,2.5,", "not an integer"),
        (",80.0", "", "15 cells"),
        ("mm", '"mm', "cells"),
    ],
)
@pytest.mark.parametrize("chunk_size", [50, 5000])
def test_invalid_rows_are_counted_and_reported_once(old, new, cause, chunk_size):
    bad = ROWS[0].replace(old, new)
    collector = parse_files({PATH: format_export([bad, ROWS[2], bad])}, chunk_size)
    assert [kernel.duration_ns for kernel in collector.get_executions()] == [400_500]
    assert collector.dropped == {"bad_row": 2}
    *encoding_messages, message = collector.diagnostics
    assert len(encoding_messages) == new.count("\0")
    assert message.startswith("line 2: ") and cause in message


def test_partial_row_is_buffered_and_complete_row_is_parsed_when_quiet():
    data = format_export().encode()
    (run,) = find_runs({PATH: data[:-30]})
    collector = BatchCollector(run.iter_outputs(quiet=True))
    assert len(collector.get_executions()) == 1
    assert len(collector.add_outputs(run.iter_outputs(quiet=True, overdue=True)).get_executions()) == 1
    assert not run.parser.pending_count
    run.unread["kernel_details.csv"] = data[-30:-1]
    assert len(collector.add_outputs(run.iter_outputs()).get_executions()) == 1 and run.parser.pending_count
    assert len(collector.add_outputs(run.iter_outputs(quiet=True)).get_executions()) == 2
    run.unread["kernel_details.csv"] = b"\n"
    assert len(collector.add_outputs(run.iter_outputs(quiet=True)).get_executions()) == 2 and not collector.dropped


def test_rewritten_file_adds_only_new_rows():
    (run,) = find_runs({PATH: format_export(ROWS[:2]).encode()})
    collector = BatchCollector(run.iter_outputs(quiet=True))
    run.parser.reset_stream("kernel_details.csv", Discontinuity.REWRITE)
    run.unread["kernel_details.csv"] = format_export(ROWS[::-1]).encode()
    collector.add_outputs(run.iter_outputs(quiet=True))
    assert [
        len(collector.get_executions(kind))
        for kind in (ExecutionKind.KERNEL, ExecutionKind.COLLECTIVE, ExecutionKind.STEP)
    ] == [
        2,
        1,
        2,
    ]


def test_slices_add_up_and_a_second_export_adds_nothing():
    directory = "/p/PROF_000001_20260101000000000_ABC/mindstudio_profiler_output"
    tie = ROWS[0].replace("mm", "beside")
    files = {
        f"{directory}/op_summary_slice_0_20260101000001.csv": format_export(ROWS[:1]),
        f"{directory}/op_summary_slice_1_20260101000009.csv": format_export([tie, *ROWS[1:]]),
        f"{directory}/op_summary_slice_0_20260102000001.csv": format_export(ROWS[:1]),
        f"{directory}/op_summary_slice_1_20260102000009.csv": format_export([tie, *ROWS[1:]]),
        f"{directory}/a copy.csv": format_export(ROWS[::-1], HEADER.replace("Name", "Op Name")),
    }
    collector = parse_files(files, chunk_bytes=100, restart=True)
    assert (collector.names, collector.dropped) == (["mm", "beside", "mm"], {"exported_again": 7})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("task_time_1.csv", "Device_id,kernel_name,kernel_type,task_time(us),task_start(us)\n"),
        ("op_statistic_1.csv", "Device_id,OP Type,Core Type,Count,Total Time(us)\n"),
        ("op_summary_notes.csv", "Op Name,Task Type,Task Duration(us)\n"),
        ("meetings.csv", "Name,Start Time(us),Duration(us)\n"),
        ("weights.bin", HEADER + "\n"),
    ],
)
def test_unrelated_files_are_not_matched(name, content):
    assert not find_runs({f"/p/{name}": content.encode()})


def test_missing_required_column_is_reported():
    (run,) = find_runs({PATH: remove_columns("Duration(us)").encode()})
    assert not BatchCollector(run.iter_outputs(quiet=True, complete=True)).executions
    assert "duration" in run.parser.get_empty_reason()
