"""Measures `proftail serve` reading a backlog of captures that are already on disk."""

import functools
import resource
import time
from dataclasses import replace

import numpy as np

from benchmarks.harness import BenchmarkRow, sum_expected_totals
from benchmarks.processes import MeasuredDaemon, ProcessUsage
from benchmarks.vendor import compare_with_vendor
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from proftail.simulator.truth import simulate_job

EAGER = Job(devices=8)
LAYOUTS = ((Job(), "one device"), (EAGER, "8 devices in one run"))
HOSTS = [replace(EAGER, seed=n, hostname=f"host{n}", run_per_rank=True) for n in range(8)]
TARGET_EXPORTER_SPEEDUP = 400


def measure_eager(bench):
    for job, layout_name in LAYOUTS:
        usage, reading_cpu = _measure_backlog(bench, _get_kernel_count(bench), job)
        rate = _get_kernel_count(bench) / usage.cpu_seconds
        yield BenchmarkRow(f"{_get_kernel_count(bench):,} kernels on {layout_name}", f"{rate:,.0f} per CPU second")
        yield compare_with_vendor(bench, "That rate", rate, TARGET_EXPORTER_SPEEDUP)
        yield BenchmarkRow("CPU, against only reading the bytes", f"{usage.cpu_seconds / reading_cpu:.0f} times")


def measure_graph(bench):
    yield _compare_with_eager(bench, "Graph replay", replace(EAGER, graph=True))


def measure_cluster(bench):
    job = replace(EAGER, run_per_rank=True, graph=True, experts=True, step_marks="mstx")
    for expansion, unit_name in ("aicpu", "AI CPU"), ("aiv", "vector cores"):
        measure = f"MoE graphs with collectives on {unit_name}"
        yield _compare_with_eager(bench, measure, replace(job, expansion=expansion), min_ratio=1.0)


def measure_level0(bench):
    yield _compare_with_eager(bench, "Level 0", replace(EAGER, level=0, counters=False))


def measure_ranks(bench):
    yield _compare_with_eager(bench, "64 ranks at once", *HOSTS)


def measure_shapes(bench):
    job = replace(EAGER, shapes=1500)
    tasks = simulate_job(job, kernels=_get_kernel_count(bench)).get_executions()
    signatures = len(np.unique(tasks["op"].astype(np.int64) * job.shapes + tasks["shape"]))
    yield _compare_with_eager(bench, f"{signatures:,} distinct signatures", job)
    megabytes = _measure_backlog(bench, _get_kernel_count(bench), job)[0].peak_megabytes
    yield BenchmarkRow("Peak memory with them", f"{megabytes:.0f} MB", "under 400 MB", megabytes < 400)


def measure_scaling(bench):
    kernel_count = _get_kernel_count(bench)
    small, large = (_measure_backlog(bench, kernels, EAGER)[0] for kernels in (kernel_count // 10, kernel_count))
    growth = large.cpu_seconds / small.cpu_seconds
    yield BenchmarkRow(
        f"CPU from {kernel_count // 10:,} to {kernel_count:,} kernels",
        f"{small.cpu_seconds:.2f} s to {large.cpu_seconds:.2f} s",
        "at most 10 times",
        growth <= 10,
    )
    yield build_memory_row("Peak memory", small, large)


def build_memory_row(measure, small, large):
    return BenchmarkRow(
        measure,
        f"{small.peak_megabytes:.0f} MB to {large.peak_megabytes:.0f} MB",
        "within 25% and under 200 MB",
        large.peak_megabytes <= 1.25 * small.peak_megabytes and large.peak_megabytes < 200,
    )


def _get_kernel_count(bench):
    return bench.select_size(2_000_000, 40_000)


def _compare_with_eager(bench, measure, *jobs, min_ratio=0.5):
    """Return a row that compares the rate on `jobs` with the eager rate; the target is `min_ratio` of it."""
    kernels = _get_kernel_count(bench)
    cpu = _measure_backlog(bench, kernels, *jobs)[0].cpu_seconds
    share = _measure_backlog(bench, kernels, EAGER)[0].cpu_seconds / cpu
    result = f"{kernels / cpu:,.0f} per CPU second, {share:.0%} of the backlog rate"
    return BenchmarkRow(measure, result, f"at least {min_ratio:.0%}", share >= min_ratio)


@functools.cache
def _measure_backlog(bench, kernels, *jobs):
    """Return the daemon's `ProcessUsage` for `kernels` kernels in total, and the CPU time of only reading the files."""
    with bench.create_directory() as root:
        kernels_per_job = kernels // len(jobs)
        expected = sum_expected_totals(
            write_capture(root, j, kernels=kernels_per_job, keep_executions=False) for j in jobs
        )
        usage = bench.measure_median(lambda: _measure_serve(bench, root, expected))
        return usage, bench.measure_median(lambda: _measure_raw_read(root))


def _measure_serve(bench, root, expected):
    """Return the usage of the whole process: startup, decoding, a scrape and the checkpoint at exit."""
    _measure_raw_read(root)  # Warm the page cache.
    cpu_before, start_time = _get_children_cpu_seconds(), time.perf_counter()
    with bench.create_directory() as state, MeasuredDaemon(root, "--state-dir", state) as daemon:
        daemon.wait_for_totals(expected)
        megabytes = daemon.get_peak_megabytes()
        daemon.stop()
    return ProcessUsage(_get_children_cpu_seconds() - cpu_before, time.perf_counter() - start_time, megabytes)


def _get_children_cpu_seconds():
    rusage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return rusage.ru_utime + rusage.ru_stime


def _measure_raw_read(root):
    """Read every slice under `root` and return the CPU seconds used."""
    buffer = bytearray(4 << 20)
    paths = [path for path in root.rglob("*.slice_*") if path.suffix != ".done"]
    start_time = time.process_time()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.process_time() - start_time
