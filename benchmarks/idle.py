"""Measures the idle CPU use and restart time of `proftail serve` on a tree of finished runs."""

import time
from dataclasses import replace

from benchmarks.harness import BenchmarkRow, sum_expected_totals
from benchmarks.processes import MeasuredDaemon
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job

_SETTLED_SECONDS = 20  # The last run's end is detected and saved within this time.
_SCRAPE_INTERVAL = 15


def measure_idle(bench):
    runs, seconds = bench.select_size(5000, 30), bench.select_size(120, 3)
    with bench.create_directory() as root, bench.create_directory() as state:
        expected = sum_expected_totals(_write_runs(root, runs))
        with MeasuredDaemon(root, "--state-dir", state) as daemon:
            daemon.wait_for_totals(expected)
            time.sleep(bench.select_size(_SETTLED_SECONDS, 0))
            cpu_before, files_before = daemon.get_cpu_seconds(), _list_file_versions(state)
            for start in range(0, seconds, _SCRAPE_INTERVAL):
                daemon.measure_scrape()
                time.sleep(min(_SCRAPE_INTERVAL, seconds - start))
            share = (daemon.get_cpu_seconds() - cpu_before) / seconds
            rewritten = len(_list_file_versions(state) - files_before)
            measure = f"CPU when idle with {runs:,} finished runs"
            yield BenchmarkRow(measure, f"{share:.2%} of a core", "under 0.5%", share < 0.005)
            yield BenchmarkRow(f"State files rewritten in {seconds} s", str(rewritten), "0", not rewritten)

            elapsed_seconds = bench.measure_median(lambda: _measure_restart(daemon, expected))
            yield BenchmarkRow(
                "Restart with that state, until ready", f"{elapsed_seconds:.2f} s", "under 3 s", elapsed_seconds < 3
            )


def _write_runs(root, runs):
    """Write short windows a minute apart, each in its own directory as torch_npu does; yield their ground truths."""
    first = Job(kernels=40, run_per_rank=True)
    for number in range(runs):
        job = replace(first, seed=number, start=first.start + 60 * number)
        yield write_capture(root, job, kernels=100, keep_executions=False)


def _list_file_versions(state):
    return {(path, path.stat().st_mtime_ns) for path in state.rglob("*") if path.is_file()}


def _measure_restart(daemon, expected):
    """Restart `daemon`, check its totals, and return the seconds until it was ready."""
    daemon.stop()
    start_time = time.perf_counter()
    daemon.start(ready=False)
    while daemon.get("/-/ready")[0] != 200:
        time.sleep(0.02)
    elapsed_seconds = time.perf_counter() - start_time
    daemon.wait_for_totals(expected)
    return elapsed_seconds
