"""Measures `proftail serve` tailing eight ranks that are being written in real time."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.harness import BenchmarkRow, sum_expected_totals
from benchmarks.processes import MeasuredDaemon, count_calls_by_device
from proftail.simulator.capture import PROFILER_CHUNK_BYTES, CaptureWriter
from proftail.simulator.device_records import DeviceEncoder
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import ProfiledProcess
from proftail.simulator.model import JobModel
from proftail.simulator.ops import SimulatedOpKind

_DEVICES = 8
_WRITE_INTERVAL = 0.2
_STORAGE_BYTES = 300e6  # For each of 16 directories. A daemon that lags by 30 s loses data.
_RATE_CORRECTION = 1.015  # Compensates for the rate that a job loses because ranks wait for each other.


@dataclass
class ScrapeSample:
    end_time: float
    seconds: float
    calls: dict
    backlog_bytes: float
    series: float


@dataclass
class LiveTrialResult:
    job: Job
    seconds: float
    scrapes: list
    chunk_times: list  # For each device, the time at which each chunk of its task log reached the disk.
    rate: float  # Kernels per second and device, as actually written.
    core_share: float
    megabytes: float


def measure_light_load(bench):
    trial = _run_live_trial(bench, 3000, bench.select_size(90, 7), scrape_pause=bench.select_size(15, 2))
    yield BenchmarkRow(
        f"CPU, 8 devices at {trial.rate:,.0f} kernels a second each",
        f"{trial.core_share:.1%} of a core",
        "under 5%",
        trial.core_share < 0.05,
    )


def measure_heavy_load(bench):
    rate = bench.select_size(20_000, 6000)
    trial = _run_live_trial(bench, rate, bench.select_size(120, 7), scrape_pause=0.1)
    quarters = np.array_split([scrape.backlog_bytes for scrape in trial.scrapes], 4)
    growth = (np.median(quarters[-1]) - np.median(quarters[0])) / 1e6
    yield BenchmarkRow(
        f"Backlog, 8 devices at {trial.rate:,.0f} a second each for {trial.seconds} s",
        f"{growth:+.0f} MB from the first quarter to the last",
        "under two lumps a device, 34 MB",
        # The result is inconclusive if the writer did not reach the target rate.
        growth < 2 * _DEVICES * PROFILER_CHUNK_BYTES / 1e6 if trial.rate > 0.97 * rate else None,
    )
    yield BenchmarkRow("CPU under that load, scraped every 0.1 s", f"{trial.core_share:.0%} of a core")
    yield BenchmarkRow("Peak memory", f"{trial.megabytes:.0f} MB", "under 400 MB", trial.megabytes < 400)
    delays = list(_compute_delays(trial))
    yield _build_p99_row(f"From a device lump on disk to /metrics, {len(delays)} lumps", delays, 1000)
    series = max(scrape.series for scrape in trial.scrapes)
    durations = [scrape.seconds for scrape in trial.scrapes]
    yield _build_p99_row(f"A scrape of {series:,.0f} series with gzip", durations, 250)


def _build_p99_row(measure, seconds, limit_ms):
    median, p99 = np.percentile(seconds, [50, 99], method="inverted_cdf") * 1000
    result = f"median {median:.0f} ms, p99 {p99:.0f} ms"
    return BenchmarkRow(measure, result, f"p99 under {limit_ms} ms", bool(p99 < limit_ms))


def _run_live_trial(bench, rate, seconds, scrape_pause):
    with (
        bench.create_directory() as root,
        bench.create_directory() as state,
        MeasuredDaemon(root, "--state-dir", state) as daemon,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        job = Job(devices=_DEVICES, kernel_rate=rate * _RATE_CORRECTION, run_per_rank=True)
        job = replace(job, start=pool.submit(_get_time).result())
        cpu_before = daemon.get_cpu_seconds()
        writing = pool.submit(_write_live_capture, root, job, seconds)
        scrapes, chunk_times = [], [[] for _ in range(_DEVICES)]
        while not writing.done():
            scrapes.append(_sample_scrape(daemon))
            _record_chunk_times(root, job, chunk_times)
            time.sleep(min(scrape_pause, max(job.start + seconds - time.time(), 0.1)))
        expected, elapsed_seconds = writing.result()
        calls = expected[0].total()
        core_share = (daemon.get_cpu_seconds() - cpu_before) / (time.time() - job.start)
        # Keep scraping until the last chunks are counted.
        deadline = time.time() + 30
        while sum(scrapes[-1].calls.values()) < calls and time.time() < deadline:
            time.sleep(0.1)
            scrapes.append(_sample_scrape(daemon))
        daemon.wait_for_totals(expected)
        written = calls / _DEVICES / elapsed_seconds
        return LiveTrialResult(job, seconds, scrapes, chunk_times, written, core_share, daemon.get_peak_megabytes())


def _get_time():
    """Return the time in the writer's process, so that the job starts after its imports."""
    return time.time()


def _write_live_capture(root, job, seconds):
    """Write `job` in real time; return the expected totals and the elapsed seconds."""
    writer = CaptureWriter(root, job, storage_bytes=_STORAGE_BYTES, keep_executions=False)
    for tick in range(1, round(seconds / _WRITE_INTERVAL) + 1):
        time.sleep(max(job.start + tick * _WRITE_INTERVAL - time.time(), 0))
        writer.advance_time(tick * _WRITE_INTERVAL)
    elapsed_seconds = time.time() - job.start
    return sum_expected_totals([writer.stop()]), elapsed_seconds


def _sample_scrape(daemon):
    seconds, metrics = daemon.measure_scrape()
    end_time = time.time()
    gauges = (metrics.sum_samples(f"proftail_{name}") for name in ("backlog_bytes", "series"))
    return ScrapeSample(end_time, seconds, count_calls_by_device(metrics), *gauges)


def _record_chunk_times(root, job, chunk_times):
    """Append the times of new chunks to `chunk_times`, before ageing deletes them. A chunk fills one slice."""
    for device, times in enumerate(chunk_times):
        data = ProfiledProcess(job, device).get_run_path(root) / f"device_{device}" / "data"
        for number in itertools.count(len(times)):
            try:
                status = (data / f"stars_soc.data.{device}.slice_{number}").stat()
            except FileNotFoundError:
                break
            if status.st_size < PROFILER_CHUNK_BYTES:
                break
            times.append(status.st_mtime)


def _compute_delays(trial):
    """Yield each chunk's delay until the end of the first scrape that counts all its kernels."""
    times = np.array([*(scrape.end_time for scrape in trial.scrapes), np.inf])
    covered = count_kernels_by_chunk(trial.job, trial.seconds)
    for device, write_times in enumerate(trial.chunk_times):
        scraped_calls = [scrape.calls[device] for scrape in trial.scrapes]
        yield from times[np.searchsorted(scraped_calls, covered[: len(write_times)])] - write_times


def count_kernels_by_chunk(job, seconds):
    """Return the cumulative count of a device's kernels at the end of each chunk of its task log."""
    model = JobModel(job)
    encoder = DeviceEncoder(replace(job, counters=False), model.catalog)
    if not job.tidy:
        encoder.encode_control_tasks(0, 0, [0])  # The log begins with one of the profiler's own tasks.
    end_offsets = []
    for tasks in model.generate_tasks(seconds=seconds):  # All devices run the same ops in the same order.
        device_tasks = tasks[tasks["device"] == 0]
        end_offsets.append(
            encoder.encode_executions(0, device_tasks)[1][
                model.catalog.kind[device_tasks["op"]] == SimulatedOpKind.KERNEL
            ]
        )
    sizes = np.sort(np.concatenate(end_offsets))
    ends = np.arange(PROFILER_CHUNK_BYTES, sizes[-1] + 2 * PROFILER_CHUNK_BYTES, PROFILER_CHUNK_BYTES)
    return np.searchsorted(sizes, ends, "right")
