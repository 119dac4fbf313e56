import json

import pytest

from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.parsers.batch import ExecutionKind, Op
from proftail.parsers.msmonitor.parser import MAX_OPEN_FILES
from proftail.simulator import ops
from proftail.simulator.job import Job
from tests.parsers.exports.batch_collector import BatchCollector, parse_files
from tests.support.in_memory import find_runs, load_files
from tests.support.msmonitor_writer import MonitorWriter

START = 1_790_000_000_000_000_001
NAME = "msmonitor_77_20260101000000000_4.jsonl"
PATH = f"/m/{NAME}"


def format_line(kind="Kernel", **fields):
    record = {"kind": kind, "name": "k", "deviceId": 1, "startNs": START, "endNs": START + 1500}
    return json.dumps(record | fields) + "\n"


def test_rotating_files_match_the_simulated_job(tmp_path):
    writer = MonitorWriter(tmp_path, Job(devices=2, kernels=20), lines_per_file=60)
    writer.advance_time(kernels=3000)
    expected = writer.stop()
    runs = find_runs(load_files(tmp_path))
    collector = BatchCollector()
    for run in runs:
        collector.add_outputs(run.iter_outputs(chunk_bytes=7001, restart=True, quiet=True))
        assert len(run.parser.readers) <= MAX_OPEN_FILES < len(run.unread)
    calls = {}
    for kernel in collector.get_executions():
        calls.setdefault((kernel.device, KernelNameNormalizer().normalize_op(kernel.op).kernel), []).append(kernel)
    assert {key: (len(ks), sum(k.duration_ns for k in ks) / 1e9) for key, ks in calls.items()} == (
        expected.group_totals(lambda device, op: (device, op.binary_label))
    )
    assert (
        len(collector.get_executions(ExecutionKind.COLLECTIVE))
        == expected.total(ops.SimulatedOpKind.COLLECTIVE).calls
        > 0
    )
    assert (
        len(collector.get_executions(ExecutionKind.STEP))
        == writer.get_step_total(0).calls + writer.get_step_total(1).calls
        > 0
    )
    assert (len(runs), collector.ranks, collector.diagnostics) == (2, {0, 1}, [])


@pytest.mark.parametrize("chunk_size", [1, 5000])
def test_all_record_kinds(chunk_size):
    lines = [
        format_line(type="KERNEL_AIVEC", streamId=2),
        format_line(name="", type="KERNEL_AICORE"),
        format_line("Communication", name="hcom_", commName="tp", count=10, dataType="BFP16"),
        format_line("Marker", name="step 3", sourceKind="Device"),
        format_line("Marker", name="step 3", sourceKind="Host"),
        format_line("Marker", name="forward", sourceKind="Device"),
        format_line("AclAPI"),
        '\n{"device":[1],"kind":"rank_device_map","rank":4}',
    ]
    collector = parse_files({PATH: "".join(lines)}, chunk_size)
    assert [(e.op, e.bytes_in) for e in collector.executions] == [
        (Op(ExecutionKind.KERNEL, "k", "", "AI_VECTOR_CORE", "k"), 0),
        (Op(ExecutionKind.UNATTRIBUTED, "", "", "AI_CORE"), 0),
        (Op(ExecutionKind.COLLECTIVE, "hcom_", "hcom_", "COMMUNICATION", group="tp"), 20),
        (Op(ExecutionKind.STEP, "step"), 0),
    ]
    assert {(e.device, e.start_ns, e.duration_ns) for e in collector.executions} == {(1, START, 1500)}
    assert collector.cells[0]["Task Start Time(us)"] == "1790000000000000.001\t"
    assert (collector.execution_ids[0], collector.execution_ids[3]) == ((2, -1, -1), (-1, -1, 3))
    assert not collector.diagnostics


def test_collective_kernel_is_not_counted_as_compute():
    collector = parse_files({PATH: format_line(name="aiv_all_reduce_bfloat16_t", type="KERNEL_AIVEC")})
    assert [execution.op.kind for execution in collector.executions] == [ExecutionKind.COLLECTIVE_PART]


@pytest.mark.parametrize(
    "bad",
    [
        '{"kind":"Kern\n',
        "[" * 100_000 + "\n",
        format_line(endNs=START - 1),
        format_line(startNs=1.5),
        format_line(startNs=2**70),
        format_line(deviceId=-1),
        '{"kind":"Kernel"}\n',
    ],
    ids=range(7),
)
def test_invalid_lines_are_counted_and_reported_once(bad):
    collector = parse_files({PATH: format_line() + bad + format_line() + bad})
    assert (len(collector.get_executions()), collector.dropped) == (2, {"bad_row": 2})
    (message,) = collector.diagnostics
    assert message.startswith("line 2: ")


def test_partial_line_is_buffered():
    data = format_line().encode()
    (run,) = find_runs({PATH: data[:-5]})
    collector = BatchCollector(run.iter_outputs(quiet=True))
    assert not collector.executions and not collector.dropped
    run.unread[NAME] = data[-5:]
    assert collector.add_outputs(run.iter_outputs()).names == ["k"]


def test_renamed_file_is_matched_by_content():
    assert parse_files({"/m/serving.jsonl": format_line(), "/m/chat.jsonl": '{"kind":"API"}\n'}).names == ["k"]
    assert not find_runs({"/m/chat.jsonl": b'{"kind":"API"}\n'})
