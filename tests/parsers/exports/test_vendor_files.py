"""Compares real exports with sums that are computed independently with `csv` and `Decimal`."""

import csv
import io
from collections import Counter
from decimal import Decimal

import pytest

from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.parsers.batch import CounterKey, ExecutionKind
from tests.parsers.exports.batch_collector import BatchCollector, parse_files
from tests.support.in_memory import find_runs, load_files
from tests.support.requirements import require_shared_path

GEMV = "exports/msprof-op-gemv"


def _list_exports():
    paths = [
        *require_shared_path("exports").glob("**/kernel_details.csv"),
        *require_shared_path(".").glob("**/op_summary*"),
    ]
    assert len(paths) > 20
    return sorted(paths)


def _parse_rows(data):
    return list(csv.DictReader(io.StringIO(data.decode())))


def _get_cell(row, *names):
    return next(row[name] for name in names if name in row)


def test_executions_match_the_rows_of_every_export():
    for path in _list_exports():
        expected = Counter(
            (
                int(row.get("Device_id", 0)),
                _get_cell(row, "Task Type", "Accelerator Core") in ("HCCL", "COMMUNICATION"),
                int(Decimal(_get_cell(row, "Task Start Time(us)", "Start Time(us)")) * 1000),
                round(Decimal(_get_cell(row, "Task Duration(us)", "Duration(us)")) * 1000),
            )
            for row in _parse_rows(path.read_bytes())
            if _get_cell(row, "Op Name", "Name") != "N/A"
            # These are parts of a collective.
            and not _get_cell(row, "Op Name", "Name").endswith(("AivKernel", "AicpuKernel"))
        )
        collector = parse_files({path: path.read_bytes()}, chunk_bytes=200_000, restart=True)
        executions = collector.get_executions() + collector.get_executions(ExecutionKind.COLLECTIVE)
        assert expected == Counter(
            (e.device, e.op.kind == ExecutionKind.COLLECTIVE, e.start_ns, e.duration_ns) for e in executions
        ), path
        assert not collector.diagnostics, path


def test_cells_match_the_vendor_export():
    (path,) = require_shared_path("exports/op-summary-mlp").rglob("*.csv")
    assert parse_files({path: path.read_bytes()}).cells == _parse_rows(path.read_bytes())


@pytest.mark.parametrize("name", ["torch-level1-hccl", "torch-level1-unified-core"])
def test_derived_cube_utilization_matches_the_vendor_column(name):
    (path,) = require_shared_path(f"exports/{name}").rglob("*.csv")
    data = path.read_bytes()
    printed, derived = (
        {m: value for m, value in collector.counter_values.items() if m.family == "cube_utilization"}
        for collector in (parse_files({path: data}), parse_files({path: data.replace(b"cube_utiliz", b"other")}))
    )
    assert printed and derived == pytest.approx(printed, rel=0.02)


def test_numbered_graph_nodes_are_normalized_to_their_types():
    kernels = parse_files(load_files(require_shared_path("exports/torch-level1-unified-core"))).get_executions()
    labels = {KernelNameNormalizer().normalize_op(kernel.op).kernel for kernel in kernels}
    types = {kernel.op.op_type for kernel in kernels}
    assert len({kernel.op.name for kernel in kernels}) > 280
    assert len(types) <= len(labels) <= len(types) * 1.5


def test_msprof_op_gives_one_launch_with_counters_summed_over_cores():
    files = load_files(require_shared_path(GEMV))
    collector = parse_files(files, chunk_bytes=1000, restart=True)
    (launch,) = collector.executions
    assert (launch.op.name, launch.duration_ns, launch.blocks) == ("FP32RMGemvAiv", 269_180, 20)
    (pipes,) = (data for path, data in files.items() if path.endswith("PipeUtilization.csv"))
    cores = [row for row in _parse_rows(pipes) if row["sub_block_id"] != "cube0"]
    busy = sum(float(row["aiv_mte2_ratio"]) * int(row["aiv_total_cycles"]) for row in cores)
    cycles = sum(int(row["aiv_total_cycles"]) for row in cores)
    assert collector.counter_values[CounterKey("pipe", "vector", "mte2")] == pytest.approx(busy / cycles)
    assert {measure.family for measure in collector.counter_values} >= {"bandwidth", "cache_hit"}
    assert not collector.diagnostics and not collector.dropped


def test_msprof_op_waits_for_its_other_files():
    (run,) = find_runs(load_files(require_shared_path(GEMV)))
    assert not BatchCollector(run.iter_outputs()).executions and run.parser.pending_count
    assert len(BatchCollector(run.iter_outputs(quiet=True)).executions) == 1
    assert not BatchCollector(run.iter_outputs(quiet=True)).executions


def test_msprof_op_has_one_directory_per_launch():
    files = {
        f"/p/OPPROF_1_A/device3/k/{launch}/OpBasicInfo_20260101.csv": (
            f"Op Name,Op Type,Task Duration(us),Block Dim,Device Id,\nk,vector,{launch}.5,8,3,\n"
        )
        for launch in (1, 2)
    }
    assert [(e.device, e.duration_ns) for e in parse_files(files).get_executions()] == [(3, 1500), (3, 2500)]
