"""Simulates a month of scheduled windows, which the daemon's stages read and `prune` deletes each day.

Run it as `python -m benchmarks.windows`. Every third day the job is killed during a window and restarted, and the
daemon is restarted. It exits with 1 if disk use, memory or state have grown, or a call is lost.
"""

import argparse
import gc
import io
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import structlog

from proftail.cli.main import main as proftail
from proftail.control.windows import schedule, status_store
from proftail.daemon.window_status import WindowOutcome
from proftail.simulator.dynamic_profile import DynamicProfileJob
from tests.control.windows.fakes import SMALL_JOB, JobSandbox
from tests.daemon.daemon_harness import CALLS, sum_by_kernel
from tests.daemon.pipeline_harness import PipelineHarness

DAY = 86400
_TOLERANCE = 1.1


class DailyResourceUsage(NamedTuple):
    disk_bytes: int
    directory_count: int
    state_bytes: int
    memory_blocks: int  # Python's allocated blocks, for the scheduler and the daemon together.


class WindowSimulation:
    def __init__(self, directory, interval_seconds, kills=True):
        self.world, self.interval_seconds, self._kills = JobSandbox(directory), interval_seconds, kills
        self.state = self.world.directory / "state"
        self.world.output.mkdir()
        self.harness = PipelineHarness(self.world.output, self.state)
        self.daily_usages, self._day_bytes = [], 0
        self.expected_calls, self.counted_calls, self._last_scraped = 0, 0, Counter()
        self._start_job()

    def run_days(self, days):
        end = self.world.now + days * DAY
        self._next_day = self.world.now + DAY
        self.world.call_when(lambda: self.world.now > end + self.interval_seconds / 2, self.world.stopped.set)
        schedule.run_schedule(self.world.create_controller(every=self.interval_seconds, steps=2), self._process_window)
        self.harness.checkpointer.close()
        return self

    def find_grown_fields(self):
        """Return the fields whose peak grew from the middle third to the last. The first third is warm-up."""
        third = len(self.daily_usages) // 3
        middle, last = (self.daily_usages[n * third : (n + 1) * third] for n in (1, 2))
        return [
            name
            for name, early, late in zip(DailyResourceUsage._fields, *map(_compute_peaks, (middle, last)), strict=True)
            if late > _TOLERANCE * early
        ]

    def _start_job(self):
        job = replace(SMALL_JOB, start=self.world.now, seed=len(self.daily_usages) * 1000, tidy=False)
        self.job = DynamicProfileJob(job, self.world.control, 1.0, chunk_bytes=2048)
        self.world.jobs.append(self.job)

    def _process_window(self, window):
        self.expected_calls += sum(truth.total().calls for truth in self.job.truths)
        self.job.truths.clear()
        if window.outcome is WindowOutcome.UNFINISHED:
            self._start_job()
        self.harness.run_round(self.world.now - self.harness.now)
        self.harness.run_until_settled()
        # Sum increases as Prometheus does: a rare kernel's series can expire and restart from zero.
        before, self._last_scraped = self._last_scraped, sum_by_kernel(self.harness.scrape_metrics(), CALLS)
        self.counted_calls += (self._last_scraped - before).total()
        self.harness.write_checkpoint()
        if self.world.now >= self._next_day:
            self._next_day += DAY
            self._end_day()

    def _end_day(self):
        output = self.world.output
        self._day_bytes = self._day_bytes or _measure_directory_bytes(output)
        limit = f"--max-size={self._day_bytes}"
        with redirect_stdout(io.StringIO()), mock.patch.object(time, "time", self.world.get_time):
            proftail(["prune", str(output), f"--state-dir={self.state}", limit])
        gc.collect()
        sizes = _measure_directory_bytes(output), len(list(output.iterdir())), _measure_directory_bytes(self.state)
        self.daily_usages.append(DailyResourceUsage(*sizes, sys.getallocatedblocks()))
        if len(self.daily_usages) % 3 == 1:
            self.harness.restart_pipeline()
            self.world.call_when(lambda: self._kills and self.job.recorded_steps, self._kill_job)

    def _kill_job(self):
        self.job.kill()
        self.world.kill_jobs()


def _compute_peaks(usages):
    return map(max, zip(*usages, strict=True))


def _measure_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60, help="between windows")
    parser.add_argument("--no-kills", action="store_true", help="the job lives all month")
    args = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with tempfile.TemporaryDirectory() as name:
        simulation = WindowSimulation(Path(name), 60 * args.minutes, not args.no_kills).run_days(30)
        outcomes = {key.value: n for key, n in status_store.read_status(simulation.world.output).outcomes.items()}
    for day, usage in enumerate(simulation.daily_usages, 1):
        print(f"Day {day}: {usage}")
    print(f"Windows: {outcomes}. Calls: {simulation.counted_calls:,.0f} of {simulation.expected_calls:,}.")
    print(f"Grown by more than a tenth: {', '.join(simulation.find_grown_fields()) or 'nothing'}")
    return int(bool(simulation.find_grown_fields()) or simulation.counted_calls != simulation.expected_calls)


if __name__ == "__main__":
    sys.exit(main())
