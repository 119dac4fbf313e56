"""Runs the daemon's pipeline synchronously on real files, without threads or a port, under a simulated clock."""

import time
from dataclasses import dataclass, replace

from proftail.config.settings import Settings
from proftail.daemon.root_watcher import create_scanner
from proftail.daemon.state.checkpointer import Checkpointer
from proftail.daemon.tailing.files import read_chunks
from proftail.exporters.prometheus import render_families
from tests.support.daemon import Metrics


def create_settings(limits, **values):
    """Return `Settings` whose `TailingOptions` have the fields in the mapping `limits` replaced."""

    @dataclass(frozen=True)
    class LimitedSettings(Settings):
        def create_tailing_options(self):
            return replace(super().create_tailing_options(), **limits)

    return LimitedSettings(**values) if limits else Settings(**values)


class PipelineHarness:
    """The daemon's scanner, pipeline and checkpointer for one root."""

    clock_skew = 0.0  # The seconds by which the system clock is ahead of `now`.

    def __init__(self, root, state=None, limits=None, **settings):
        self.root = str(root.resolve())
        self.settings = create_settings(limits, state_dir=state, **settings)
        self._clock_offset = 0.0
        self.start_pipeline()

    @property
    def now(self):
        return time.time() + self._clock_offset

    def start_pipeline(self):
        self.checkpointer = Checkpointer(self.settings, {self.root: self.settings.create_root(self.root)}, self.now)
        self.pipeline = self.checkpointer.pipeline
        self._scanner = create_scanner(self.root, self.settings, self.pipeline, [self.root])
        self._idle_directories = []

    def scan_root(self):
        """Scan the root, and return the runs that are due, in reading order."""
        due_runs = self.pipeline.apply_scan(
            self.root, self._scanner.scan_root(self.now, (), self._idle_directories, self.clock_skew)
        )
        self._idle_directories = self.pipeline.tailer.pop_idle_directories(self.root)
        return due_runs

    def run_round(self, after_seconds=1.0):
        """Advance the clock by `after_seconds`, and run one round of the daemon's loop."""
        self._clock_offset += after_seconds
        pipeline, due_runs, now = self.pipeline, self.scan_root(), self.now
        for run in due_runs:
            plan = pipeline.tailer.plan_reads(run, now)
            while plan:
                plan = pipeline.ingest_chunks(plan, read_chunks(plan.requests, False), now)
        pipeline.mark_caught_up(self.root)
        pipeline.run_maintenance(now + self.clock_skew)

    def run_partial_round(self, max_steps):
        """Advance the clock by one second, and run a round that stops after `max_steps` reads."""
        self._clock_offset += 1
        due_runs, now = self.scan_root(), self.now
        for run in due_runs:
            plan = max_steps and self.pipeline.tailer.plan_reads(run, now)
            while plan and max_steps:
                plan, max_steps = (
                    self.pipeline.ingest_chunks(plan, read_chunks(plan.requests, False), now),
                    max_steps - 1,
                )

    def run_until_settled(self):
        """Run six rounds, each after more than the settle time."""
        for _ in range(6):
            self.run_round(self.settings.settle_time + 1)

    def scrape_metrics(self):
        now = self.now + self.clock_skew
        snapshot = self.pipeline.aggregator.build_snapshot(now)
        families, writes = self.checkpointer.prepare_publication(snapshot.families, now)
        self.checkpointer.write_files(writes)
        return Metrics(render_families(families).decode())

    def write_checkpoint(self):
        self.checkpointer.write_files(self.checkpointer.prepare_checkpoint(self.now, force=True))

    def simulate_crash(self):
        """Restart without writing a checkpoint."""
        self.checkpointer.close()
        self.start_pipeline()

    def restart_pipeline(self):
        self.write_checkpoint()
        self.simulate_crash()
