"""The map phase of `ProfileInput.read_runs`: reads runs into partial results in worker processes.

A worker reads a run as if it were the only one. The merge phase discards that result, and reads the run again, if an
earlier run may hold the same executions. The output therefore equals that of one process.
"""

import os
import signal
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import NamedTuple
lazy import multiprocessing
lazy from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from proftail.aggregation.core.consumer import MergeableConsumer
from proftail.api.run_reader import RunCatalog, RunOutcome, RunReader

MAX_JOBS = 8  # Each takes about 100 MB.
_BYTES_PER_JOB = 64 << 20  # Reading less input than this is faster than starting a worker.
_BUFFERED_RESULTS_PER_JOB = 4


class MapTask(NamedTuple):
    """One run to read, described by file paths and settings. It can run in any process that sees those paths."""

    catalog: RunCatalog
    run_path: str
    partials: list[MergeableConsumer]  # Empty, from `create_partial`.


class MapResult(NamedTuple):
    """The final state of a run's reader, and the partial results that it filled."""

    outcome: RunOutcome
    partials: list[MergeableConsumer]


def execute_task(task: MapTask) -> MapResult:
    """Read the run of `task` into its partial results. Runs in a worker process."""
    run = next(run for run in task.catalog.list_runs() if run.path == task.run_path)
    return read_partials(run, task.partials)


def read_partials(run: RunReader, partials: list[MergeableConsumer]) -> MapResult:
    """Read `run` into `partials`, and return them with its outcome. Local and cluster workers both call this."""
    run.read_all(*partials)
    run.release_parser()
    return MapResult(run.get_outcome(), partials)


def map_runs(
    runs: Sequence[RunReader], consumers: Sequence[MergeableConsumer], jobs: int | None
) -> Generator[MapResult | None]:
    """Yield a worker's result for each of `runs`, or None for a run that the caller must read.

    That is every run with one job, and every remaining run once a worker has died or cannot start.
    If `jobs` is None, the input's size decides. Closing the generator kills the workers.
    """
    independent = _select_independent_runs(runs)
    if jobs is None:
        shareable_bytes = sum(sorted(run.size for run in independent)[:-1])
        jobs = min(os.process_cpu_count() or 1, MAX_JOBS, 1 + shareable_bytes // _BYTES_PER_JOB)
    jobs, result_count = min(jobs, len(independent)), 0
    if jobs > 1:
        tasks = (
            MapTask(run.catalog, run.path, [consumer.create_partial(run.origin) for consumer in consumers])
            for run in independent
        )
        # Workers are spawned, because forking a process that has threads can deadlock.
        context, mapped = multiprocessing.get_context("spawn"), set(independent)
        with suppress(BrokenExecutor, OSError), ProcessPoolExecutor(jobs, context, _initialize_worker) as executor:
            try:
                results = executor.map(execute_task, tasks, buffersize=_BUFFERED_RESULTS_PER_JOB * jobs)
                for run in runs:
                    yield next(results) if run in mapped else None
                    result_count += 1
            finally:
                if result_count < len(runs):
                    executor.kill_workers()
    yield from (None for _ in runs[result_count:])


def _select_independent_runs(runs: Sequence[RunReader]) -> list[RunReader]:
    """Return the profiles whose directory names do not show them to be another form of an earlier one."""
    independent, sessions = [], set[str]()
    for run in runs:
        if run.is_profile and not (run.sessions and run.sessions <= sessions):
            independent.append(run)
        sessions |= run.sessions
    return independent


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process does. A worker would otherwise wait for tasks forever after it is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
