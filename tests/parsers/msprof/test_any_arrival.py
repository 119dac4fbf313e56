"""A job with irregular output gives the same calls and durations by name, in any order of byte arrival."""

import os
import random
from collections import Counter

import numpy as np
import pytest

from proftail.parsers.base import ParserOptions
from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.parsers.msprof.harness import IncrementalRun
from tests.support.in_memory import load_files

SEEDS = range(int(os.environ.get("RAW_SCHEDULES", "8")))


class TotalsCollector(Counter):
    def add_output(self, output):
        assert "pending_limit" not in output.dropped_records
        for batch in output.batches:
            for index in np.unique(batch.op).tolist():
                durations = batch.duration_ns[batch.op == index]
                self[batch.device.id, batch.ops[index], "calls"] += len(durations)
                self[batch.device.id, batch.ops[index], "time"] += int(durations.sum())


def simulate_random_job(rng, directory):
    marks = rng.choice(("", "framework", "mstx"))
    job = Job(
        seed=rng.randrange(1000),
        devices=rng.choice((1, 2, 3)),
        kernels=rng.choice((12, 40)),
        kernel_rate=rng.choice((100, 3000)),
        level=rng.choice((0, 1, 1)),
        counters=rng.random() < 0.5,
        graph=rng.random() < 0.5,
        expansion=rng.choice(("host", "aiv", "aicpu")),
        experts=rng.random() < 0.5,
        expanded_ids=rng.random() < 0.8,
        step_marks=marks,
        run_per_rank=marks == "framework",
    )
    writer = CaptureWriter(directory, job, chunk_bytes=20_000)
    writer.advance_time(kernels=rng.randint(500, 2500))
    is_killed = rng.random() < 0.3
    writer.kill() if is_killed else writer.stop()
    return load_files(min(directory.iterdir())), is_killed


@pytest.mark.parametrize("seed", SEEDS)
def test_totals_are_independent_of_order_timing_and_chunking(tmp_path, seed):
    rng = random.Random(seed)
    files, is_killed = simulate_random_job(rng, tmp_path)
    reference_run = IncrementalRun(files)
    incremental_run = IncrementalRun(files, ParserOptions(max_pending=rng.choice((1, 50, 5000))))
    reference_run.collector, incremental_run.collector = TotalsCollector(), TotalsCollector()
    reference_run.deliver_all_except()
    reference_run.parse_available(quiet=True, complete=True)

    sizes = {stream: len(data) for stream, data in incremental_run.undelivered.items()}
    speeds = {stream: 10 ** rng.uniform(-2, 2) for stream in sizes}
    while streams := list(incremental_run.undelivered):
        (stream,) = rng.choices(streams, [speeds[name] for name in streams])
        incremental_run.deliver_stream(stream, rng.randint(1, max(2, sizes[stream] // rng.choice((1, 2, 5)))))
        if rng.random() < 0.3:
            incremental_run.run.now += rng.choice((0, 3, 1000))
            incremental_run.parse_available(restart=rng.random() < 0.2, chunk_bytes=rng.choice((30_000, 1 << 20)))
    assert incremental_run.parse_available(quiet=True, overdue=True, complete=not is_killed) == reference_run.collector
