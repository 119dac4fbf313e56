"""Kills `proftail serve` at random times during an untidy job, and checks its totals.

Run it as `python -m benchmarks.kill_trial`. It exits with 1 if a kernel was lost or counted twice, or a counter
decreased.

The job has four ranks and is profiled in windows, in eager and graph mode; one window in five is killed. Each daemon is
forked from a process that has only imported it: imports take most of the startup time, and touch no state.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from benchmarks.harness import WrongResultError, sum_expected_totals, sum_scraped_totals
from benchmarks.processes import MeasuredDaemon
from proftail.cli.main import main as proftail
from proftail.cli.process import limit_resource_use
from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.daemon.daemon_harness import parse_counters
from tests.support.daemon import PROFTAIL

_WRITE_INTERVAL = 0.4
_WINDOW_SECONDS = 20
_CHUNK_BYTES = 32 << 10  # The chunk and slice size: smaller than the profiler's, for more boundaries.
_CHECKPOINT_INTERVAL = "200ms"
_SHORT_LIFETIME, _LONG_LIFETIME = 0.5, 8.0  # Upper bounds in seconds. Runs become idle only in a long lifetime.
_LONG_SHARE = 0.03
_DURING_WRITE_SHARE = 0.2  # The fraction of kills that wait until a state file is being written.
_AFTER_CHECKPOINT_SHARE = 0.3  # The fraction whose timer starts at the daemon's first checkpoint.
_IMPORTS = [
    *("proftail.cli.main", "proftail.cli.commands.serve", "importlib.metadata"),
    *("benchmarks.processes", "tests.daemon.daemon_harness"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=100, help="kernels a second on each device")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    limit_resource_use()
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(_IMPORTS)
    with tempfile.TemporaryDirectory() as name:
        return _run_trial(Path(name), args.kills, args.rate, args.seed)


def _run_trial(directory, kills, rate, seed):
    (directory / "runs").mkdir()
    options = ("--state-dir", directory / "state", "--checkpoint-interval", _CHECKPOINT_INTERVAL)
    with MeasuredDaemon(directory / "runs", *options) as daemon:
        pass  # Started once, to allocate a port.
    rng, checker, stop = random.Random(seed), _MonotonicityChecker(), threading.Event()
    kill_phases = Counter()
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(_write_windows, directory / "runs", rate, seed, stop)
        try:
            for kill in range(1, kills + 1):
                kill_phases.update(_start_and_kill_daemon(daemon, directory, checker, rng))
                print(f"\r{kill} kills", end="", file=sys.stderr)
        finally:
            stop.set()
        truths = writing.result()
    expected, verdict = sum_expected_totals(truths), "equal to the truth"
    with daemon:
        try:
            daemon.wait_for_totals(expected)
        except WrongResultError as error:
            verdict = f"WRONG: {error}"
        metrics = checker.check_scrape(daemon)
    calls, errors = sum_scraped_totals(metrics)[0], metrics.sum_by_label("reason", "proftail_errors_total")
    errors.pop("impossible_counters", None)  # The job has some.
    print(
        f"\n{kills} kills, {expected[0].total():,} kernels in "
        f"{sum(len(truth.paths) for truth in truths)} runs: "
        f"{(expected[0] - calls).total():.0f} lost, {(calls - expected[0]).total():.0f} doubled\n"
        f"Kills: {dict(kill_phases)}\n"
        f"Calls and time of each kernel on each device: {verdict}\n"
        f"{checker.decreases.total()} counters stepped back in {checker.scrape_count} scrapes "
        f"{dict(checker.decreases) or ''}\n"
        f"Other errors than the job's impossible counters: {errors or 'none'}"
    )
    return int(verdict.startswith("WRONG") or bool(checker.decreases or errors))


def _write_windows(root, rate, seed, stop):
    """Write consecutive windows until `stop` is set, and return their ground truths."""
    truths = []
    while not stop.is_set():
        number = len(truths)
        cluster = {"graph": True, "expansion": "aicpu", "experts": True} if number % 2 else {}
        job = Job(
            seed=1000 * seed + number,
            devices=4,
            kernels=10,
            kernel_rate=rate,
            tidy=False,
            run_per_rank=True,
            start=time.time(),
            **cluster,
        )
        writer = CaptureWriter(root, job, chunk_bytes=_CHUNK_BYTES, slice_bytes=_CHUNK_BYTES, keep_executions=False)
        while not stop.wait(_WRITE_INTERVAL) and time.time() < job.start + _WINDOW_SECONDS:
            writer.advance_time(time.time() - job.start)
        is_killed = number % 5 == 2 and not stop.is_set()
        truths.append(writer.kill() if is_killed else writer.stop())
    return truths


def _run_serve(arguments, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    sys.exit(proftail(arguments))


def _start_and_kill_daemon(daemon, directory, checker, rng):
    """Start a daemon, scrape it and kill it; yield a description of each phase that the kill occurred in."""
    state, start_time = directory / "state", time.time()
    arguments = [*daemon.command[len(PROFTAIL) :], "--listen", daemon.address]
    process = multiprocessing.Process(target=_run_serve, args=(arguments, directory / "log"))
    lifetime = rng.uniform(0, _LONG_LIFETIME if rng.random() < _LONG_SHARE else _SHORT_LIFETIME)
    is_during_write, is_after_checkpoint = rng.random() < _DURING_WRITE_SHARE, rng.random() < _AFTER_CHECKPOINT_SHARE

    def is_modified(*names):
        for name in names:
            with suppress(FileNotFoundError):
                if (state / name).stat().st_mtime > start_time:
                    return True
        return False

    def is_writing():
        return is_modified("checkpoint.new", "published.new", "pages/new")

    def wait_until(condition, timeout):
        deadline = time.monotonic() + timeout
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.001)

    def kill_daemon():
        wait_until(lambda: is_modified("checkpoint"), is_after_checkpoint * _LONG_LIFETIME)
        time.sleep(lifetime)
        wait_until(is_writing, is_during_write * _SHORT_LIFETIME)
        process.kill()

    process.start()
    killer = threading.Thread(target=kill_daemon)  # So that a kill can also occur during a scrape.
    killer.start()
    pause_rng = random.Random(lifetime)
    while killer.is_alive():
        with suppress(OSError, HTTPException):
            checker.check_scrape(daemon)
        killer.join(pause_rng.uniform(0, 0.5))
    process.join()
    if process.exitcode != -signal.SIGKILL:
        raise WrongResultError(f"the daemon ended by itself:\n{(directory / 'log').read_text()}")
    yield from ["after a new checkpoint"] * is_modified("checkpoint")
    yield from ["in the writing of a state file"] * is_writing()


class _MonotonicityChecker:
    """Checks counters across scrapes as Prometheus reads them: a series may be absent, but must never decrease."""

    def __init__(self):
        self.scrape_count, self.decreases = 0, Counter()
        self._latest = {}

    def check_scrape(self, daemon):
        _, metrics = daemon.measure_scrape()
        values = parse_counters(metrics)
        self.scrape_count += 1
        lower = (key for key, value in values.items() if value < self._latest.get(key, 0))
        self.decreases.update(key.partition("{")[0] for key in lower)
        self._latest.update(values)
        return metrics


if __name__ == "__main__":
    sys.exit(main())
