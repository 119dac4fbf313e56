"""Creates, reads and deletes many short runs, and checks that the daemon's resource use stays level.

Run it as `python -m benchmarks.churn`. It exits with 1 if memory, descriptors, threads or state have grown.
"""

import argparse
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import sum_expected_totals
from benchmarks.processes import MeasuredDaemon
from proftail.daemon.state.store import CHECKPOINT, StateStore
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job

_RUNS_PER_BATCH = 100
_WARM_UP_SHARE = 0.25  # The plateau is the maximum over this first fraction of the batches.
_TOLERANCE = 1.1


class DaemonResourceUsage(NamedTuple):
    resident_kb: int
    descriptors: int
    watches: int
    threads: int
    state_bytes: int


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    batch_count = max(parser.parse_args().runs // _RUNS_PER_BATCH, 2)
    with tempfile.TemporaryDirectory() as name:
        usages = list(_run_churn(Path(name), batch_count))
    early = usages[: max(round(batch_count * _WARM_UP_SHARE), 1)]
    plateau, last = DaemonResourceUsage(*map(max, zip(*early, strict=True))), usages[-1]
    grown = [n for n in DaemonResourceUsage._fields if getattr(last, n) > _TOLERANCE * getattr(plateau, n)]
    print(f"Plateau: {plateau}\nGrown by more than a tenth: {', '.join(grown) or 'nothing'}")
    return int(bool(grown))


def _run_churn(directory, batch_count):
    root, state = directory / "runs", directory / "state"
    root.mkdir()
    interval_flags = ("--settle-time", "1s", "--checkpoint-interval", "1s")
    expiry_flags = ("--forget-after", "1s")
    truths = []
    with MeasuredDaemon(root, "--state-dir", state, *interval_flags, *expiry_flags) as daemon:
        for batch in range(batch_count):
            numbers = range(batch * _RUNS_PER_BATCH, (batch + 1) * _RUNS_PER_BATCH)
            truths += [_write_run(directory / "staging", root, number) for number in numbers]
            daemon.wait_for_total("proftail_runs", _RUNS_PER_BATCH, state="finished")
            daemon.wait_until(lambda: _count_saved_runs(state) == _RUNS_PER_BATCH)
            for run in root.iterdir():
                shutil.rmtree(run)
            daemon.wait_until(lambda: _count_saved_runs(state) == 0)
            usage = _measure_resource_usage(daemon.process.pid, state)
            print(f"After {len(truths):,} runs: {usage}", flush=True)
            yield usage
        daemon.wait_for_totals(sum_expected_totals(truths))


def _write_run(staging, root, number):
    """Write a run that starts `number` minutes after the first, and move it into `root` atomically."""
    job = Job(seed=number, kernels=40, run_per_rank=True, start=Job.start + 60 * number)
    truth = write_capture(staging, job, kernels=100, keep_executions=False)
    rank_directory = truth.paths[0].parent
    rank_directory.rename(root / rank_directory.name)
    return truth


def _count_saved_runs(state):
    """Return the number of runs in the checkpoint, or None while it is being replaced."""
    return StateStore(state).read_file(CHECKPOINT, lambda saved: len(saved["catalog"]["runs"]))


def _measure_resource_usage(pid, state):
    process = Path(f"/proc/{pid}")
    resident = int(re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())[1])
    descriptors = watches = 0
    for info in (process / "fdinfo").iterdir():
        with suppress(FileNotFoundError):  # A scan has just closed it.
            watches += info.read_text().count("inotify wd:")
            descriptors += 1
    threads = len(list((process / "task").iterdir()))
    return DaemonResourceUsage(resident, descriptors, watches, threads, (state / CHECKPOINT).stat().st_size)


if __name__ == "__main__":
    sys.exit(main())
