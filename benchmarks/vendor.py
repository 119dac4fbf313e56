"""Times the vendor's Python exporter, and checks that it, the simulator and proftail agree."""

import csv
import functools
import io
import shutil
import sys
from decimal import Decimal, InvalidOperation

from benchmarks.harness import BenchmarkRow, WrongResultError
from benchmarks.processes import measure_command
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.daemon import PROFTAIL
from tests.support.op_summary_writer import write_op_summary


def get_exporter_path(checkout):
    return checkout / "analysis" / "msprof" / "msprof.py"


def run_exporter(bench, capture):
    """Export a copy of the `PROF_*` directory `capture`; return the `ProcessUsage` and the op_summary rows."""
    with bench.create_directory() as directory:
        copy = shutil.copytree(capture, directory / capture.name)
        usage, log = measure_command(sys.executable, get_exporter_path(bench.msprof), "export", "summary", "-dir", copy)
        summaries = sorted(copy.glob("mindstudio_profiler_output/op_summary_*.csv"))
        if not summaries:
            raise WrongResultError(f"the vendor's exporter wrote no op_summary: {log.strip()[-300:]}")
        return usage, [row for path in summaries for row in _parse_rows(path.read_text())]


@functools.cache
def measure_exporter_rate(bench):
    """Return the exporter's kernels per CPU second on one device whose task ids wrap."""
    job, kernels = Job(first_task_id=65_000), bench.select_size(40_000, 2000)
    with bench.create_directory() as directory:
        (capture,) = write_capture(directory / "raw", job, kernels=kernels).paths
        (summary,) = write_op_summary(directory / "op_summary.csv", job, kernels=kernels).paths
        rows_by_source = {
            "the simulator": _parse_rows(summary.read_text()),
            "proftail dump": _parse_rows(measure_command(*PROFTAIL, "dump", capture)[1]),
        }

        def export_and_check():
            usage, rows = run_exporter(bench, capture)
            for name, other_rows in rows_by_source.items():
                compare_rows(rows, other_rows, name)
            return usage.cpu_seconds

        return kernels / bench.measure_median(export_and_check)


def compare_with_vendor(bench, measure, rate, target_speedup):
    """Return a row that compares `rate`, in kernels per CPU second, with `target_speedup` times the exporter's."""
    target = f"at least {target_speedup} times"
    if not bench.msprof:
        return BenchmarkRow(f"{measure}, against the vendor's exporter", "needs --msprof", target)
    vendor_rate = measure_exporter_rate(bench)
    result = f"{rate / vendor_rate:,.0f} times its {vendor_rate:,.0f}"
    return BenchmarkRow(
        f"{measure}, against the vendor's exporter", result, target, rate >= target_speedup * vendor_rate
    )


def _parse_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def compare_rows(vendor_rows, rows, name):
    """Raise WrongResultError if `rows`, from the source `name`, differ from `vendor_rows`."""
    if len(rows) != len(vendor_rows):
        raise WrongResultError(f"{name} has {len(rows)} rows and the vendor {len(vendor_rows)}")
    for number, (vendor_row, row) in enumerate(zip(vendor_rows, rows, strict=True), 1):
        for column, cell in vendor_row.items():
            if not _is_within_rounding(column, cell, row.get(column, "")) and not _is_zeroed_utilization(
                column, vendor_row, row
            ):
                raise WrongResultError(f"row {number}, {column}: {name} has {row.get(column)}, the vendor {cell}")


def _is_zeroed_utilization(column, vendor_row, row):
    """The Python exporter prints 0 for a cube utilization above 100% if those cycles round the MAC ratio to 0."""
    if column != "cube_utilization(%)" or row.get(column, "N/A") == "N/A":
        return False
    return (
        all(_is_within_rounding("", vendor_row[name], "0") for name in (column, "aic_mac_ratio"))
        and float(row[column]) > 100
    )


def _is_within_rounding(column, vendor_cell, cell):
    """Return whether two cells agree within the vendor's rounding.

    The vendor stores start times as floats, and rounds core times to 0.01 µs.
    """
    tolerance = 0.3 if "Time" in column else 0.006 if "time" in column else 0.0021
    try:
        return cell == vendor_cell or abs(Decimal(cell) - Decimal(vendor_cell)) <= tolerance
    except InvalidOperation:
        return False
