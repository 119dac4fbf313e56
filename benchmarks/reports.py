"""Measures the one-shot commands, from process start to exit."""

import csv
import io
import json
import math
import os
from collections import Counter
from functools import partial

from benchmarks.backlog import HOSTS, LAYOUTS, TARGET_EXPORTER_SPEEDUP, build_memory_row
from benchmarks.harness import BenchmarkRow, WrongResultError, check_totals, sum_expected_totals
from benchmarks.processes import measure_command
from benchmarks.vendor import compare_with_vendor, run_exporter
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.daemon import PROFTAIL
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.op_summary_writer import write_op_summary


def measure_raw_capture(bench):
    kernel_count = bench.select_size(2_000_000, 20_000)
    write = partial(write_capture, keep_executions=False)
    for job, layout_name in LAYOUTS:
        small, large = (_measure_report(bench, write, n, "label", job) for n in (kernel_count // 10, kernel_count))
        measure = f"{kernel_count:,} raw kernels on {layout_name}"
        yield from _build_rate_rows(bench, measure, kernel_count / large.cpu_seconds, TARGET_EXPORTER_SPEEDUP)
        yield build_memory_row(f"Peak memory from {kernel_count // 10:,} to {kernel_count:,}", small, large)


def measure_cores(bench):
    measure, target = "Wall time on 64 ranks, two cores against one", "at least 1.7 times as fast"
    allowed = [str(core) for core in sorted(os.sched_getaffinity(0))]
    if len(allowed) < 2:
        yield BenchmarkRow(measure, "needs two cores", target)
        return
    with bench.create_directory() as root:
        kernels_per_job, texts = bench.select_size(2_000_000, 40_000) // len(HOSTS), set()
        truths = [write_capture(root, job, kernels=kernels_per_job, keep_executions=False) for job in HOSTS]
        os.sync()  # Page writeback would otherwise use the second core.

        def measure_on_cores(count):
            pinned = "taskset", "-c", ",".join(allowed[:count])
            usage, text = measure_command(*pinned, *PROFTAIL, "report", root, "--format", "json")
            texts.add(text)
            return usage

        one_core, two_cores = (
            bench.measure_median(lambda: measure_on_cores(1)),
            bench.measure_median(lambda: measure_on_cores(2)),
        )
    if len(texts) > 1:
        raise WrongResultError("the output differs with the number of cores")
    expected = sum_expected_totals(truths, lambda device, op: op.label)
    check_totals(_sum_totals(json.loads(texts.pop())["kernels"]), expected)
    result = (
        f"{one_core.wall_seconds / two_cores.wall_seconds:.2f} times: {two_cores.wall_seconds:.1f} s against "
        f"{one_core.wall_seconds:.1f} s"
    )
    yield BenchmarkRow(measure, result, target, one_core.wall_seconds >= 1.7 * two_cores.wall_seconds)
    yield BenchmarkRow("CPU of all processes", f"{two_cores.cpu_seconds:.1f} s against {one_core.cpu_seconds:.1f} s")


def measure_timeline(bench):
    kernels = bench.select_size(1_000_000, 20_000)
    with bench.create_directory() as directory:
        write_capture(directory / "raw", Job(), kernels=kernels, keep_executions=False)
        trace = directory / "trace.json"
        usage = bench.measure_median(lambda: measure_command(*PROFTAIL, "timeline", directory / "raw", "-o", trace)[0])
        with trace.open() as lines:
            event_count = sum(line.count('"cat":"kernel"') for line in lines)
        if event_count != kernels:
            raise WrongResultError(f"the trace has {event_count} kernels, not {kernels}")
        size = trace.stat().st_size / 1e6
    yield BenchmarkRow(f"A trace of {kernels:,} kernels", f"{size:,.0f} MB in {usage.cpu_seconds:.0f} CPU seconds")
    yield BenchmarkRow("Peak memory", f"{usage.peak_megabytes:.0f} MB", "under 300 MB", usage.peak_megabytes < 300)


def measure_op_summary(bench):
    def write_export(directory, job, kernels):
        return write_op_summary(
            directory / "op_summary_20260528202640.csv", job, kernels=kernels, keep_executions=False
        )

    yield from _measure_text_source(bench, "rows of op_summary", write_export, "label")


def measure_msmonitor(bench):
    yield from _measure_text_source(
        bench, "lines of msMonitor", partial(write_msmonitor, keep_executions=False), "binary_label"
    )


def measure_real_capture(bench):
    measure, target = "A real capture, against the vendor's exporter", "at least 4 times faster"
    if not (bench.msprof and bench.capture):
        yield BenchmarkRow(measure, "needs --msprof and --capture", target)
        return
    runs = [path for path in (bench.capture, *bench.capture.rglob("*")) if path.match("PROF_*")]
    if len(runs) != 1:
        raise WrongResultError(f"{bench.capture} has {len(runs)} PROF_* directories, and must have one")
    rows = []

    def measure_vendor():
        usage, rows[:] = run_exporter(bench, runs[0])
        return usage

    def measure_proftail():
        usage, (calls, seconds) = _run_report(runs[0])
        kernels = [row for row in rows if row["Task Type"] not in ("COMMUNICATION", "HCCL")]
        expected = sum(float(row["Task Duration(us)"]) for row in kernels) / 1e6
        # At level 0 the Python exporter times the task around a mix kernel, which is longer.
        if calls.total() != len(kernels) or not math.isclose(seconds.total(), expected, rel_tol=0.02):
            raise WrongResultError(f"{calls.total()} kernels in {seconds.total()} s, not {len(kernels)} in {expected}")
        return usage

    vendor_usage, proftail_usage = bench.measure_median(measure_vendor), bench.measure_median(measure_proftail)
    result = (
        f"{vendor_usage.wall_seconds / proftail_usage.wall_seconds:.1f} times: "
        f"{proftail_usage.wall_seconds:.2f} s against {vendor_usage.wall_seconds:.2f} s"
    )
    yield BenchmarkRow(measure, result, target, vendor_usage.wall_seconds >= 4 * proftail_usage.wall_seconds)


def _measure_text_source(bench, unit, write, label):
    kernel_count = bench.select_size(1_000_000, 20_000)
    small, large = (_measure_report(bench, write, n, label, Job()) for n in (kernel_count // 5, kernel_count))
    yield from _build_rate_rows(bench, f"{kernel_count:,} {unit}", kernel_count / large.cpu_seconds, 100)
    yield BenchmarkRow(
        f"Peak memory from {kernel_count // 5:,} to {kernel_count:,}",
        f"{small.peak_megabytes:.0f} MB to {large.peak_megabytes:.0f} MB",
        "within 25%",
        large.peak_megabytes <= 1.25 * small.peak_megabytes,
    )


def _build_rate_rows(bench, measure, rate, target_speedup):
    yield BenchmarkRow(measure, f"{rate:,.0f} per CPU second")
    yield compare_with_vendor(bench, "That rate", rate, target_speedup)


def _measure_report(bench, write, kernels, label, job):
    """Return the median usage of `report` on the files from `write`, checking its totals.

    `label` is the name of the op attribute that this source uses as the kernel name.
    """
    with bench.create_directory() as directory:
        truth = write(directory, job, kernels=kernels)
        expected = sum_expected_totals([truth], lambda device, op: getattr(op, label))

        def measure_and_check():
            usage, totals = _run_report(directory)
            check_totals(totals, expected)
            return usage

        return bench.measure_median(measure_and_check)


def _run_report(path):
    """Run `report` on `path`; return its `ProcessUsage`, and its calls and seconds by kernel."""
    usage, text = measure_command(*PROFTAIL, "report", path, "--format", "csv")
    return usage, _sum_totals(csv.DictReader(io.StringIO(text)))


def _sum_totals(rows):
    calls, seconds = Counter(), Counter()
    for row in rows:
        calls[row["kernel"]] += int(row["calls"])
        seconds[row["kernel"]] += float(row["total_seconds"])
    return calls, seconds
