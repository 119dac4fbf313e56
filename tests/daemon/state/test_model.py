"""Model-based test: after any sequence of file operations, every execution that was written counts exactly once.

A crash may lose what was read since the last checkpoint from files that are deleted by then, so the state machine
deletes a run only after a checkpoint, as `prune` does.
"""

import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from proftail.daemon.tailing.discovery.directory_lister import CLOCK_SKEW_SECONDS
from tests.daemon.daemon_harness import (
    CALLS,
    DaemonHarness,
    assert_totals,
    create_small_job,
    create_small_writer,
    list_files,
    sum_by_kernel,
    sum_expected_totals,
)
from tests.daemon.pipeline_harness import PipelineHarness

CHOICE = st.integers(0, 5)


class StagedJob:
    """A job that writes outside the watched root. `copy_to_root` copies all or part of its new bytes there."""

    def __init__(self, daemon_harness, number):
        job = create_small_job(number, devices=1 + number % 2, graph=number % 3 == 2)
        self.writer = create_small_writer(daemon_harness.unwatched_directory, job)
        (self.source,) = self.writer.truth.paths
        self.path = daemon_harness.root / self.source.name
        self.is_live = True

    def copy_to_root(self, share=1.0):
        for source in list_files(self.source):
            target = self.path / source.relative_to(self.source)
            target.parent.mkdir(parents=True, exist_ok=True)
            new_bytes = source.read_bytes()[target.stat().st_size if target.exists() else 0 :]
            if new_bytes:
                with target.open("ab") as file:
                    file.write(new_bytes[: int(len(new_bytes) * share)])

    def rotate_files(self):
        self.writer.flush()
        self.copy_to_root()

    def stop_job(self):
        if self.is_live:
            self.writer.stop()
            self.copy_to_root()
            self.is_live = False


class TailingMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.daemon_harness = DaemonHarness(Path(tempfile.mkdtemp()))
        # Time advances only in the rules, regardless of machine speed.
        self.pipeline_harness = PipelineHarness(self.daemon_harness.root, self.daemon_harness.state, settle_time=100.0)
        self.jobs, self.expected_runs = [], []
        self.published = Counter()
        self.clock_lead_at_write = 0.0
        self.start_job()

    def select_live_job(self, choice):
        jobs = [job for job in self.jobs if job.is_live] or [self.create_job()]
        return jobs[choice % len(jobs)]

    def create_job(self):
        self.jobs.append(StagedJob(self.daemon_harness, len(self.expected_runs)))
        self.expected_runs.append(self.jobs[-1].writer.truth)
        return self.jobs[-1]

    @precondition(lambda self: len(self.jobs) < 3)
    @rule()
    def start_job(self):
        self.create_job().copy_to_root()

    @rule(choice=CHOICE, kernels=st.sampled_from([1, 40, 300]))
    def append_kernels(self, choice, kernels):
        self.append_partial_kernels(choice, kernels, 1.0)

    @rule(choice=CHOICE, kernels=st.sampled_from([40, 300]), share=st.floats(0.01, 0.99))
    def append_partial_kernels(self, choice, kernels, share):
        job = self.select_live_job(choice)
        job.writer.advance_time(kernels=kernels)
        job.copy_to_root(share)
        self.clock_lead_at_write = self.pipeline_harness.now - time.time()
        self.scan_root()

    @rule(choice=CHOICE)
    def rotate_files(self, choice):
        self.select_live_job(choice).rotate_files()

    @rule(choice=CHOICE)
    def stop_job(self, choice):
        self.select_live_job(choice).stop_job()

    @precondition(lambda self: self.jobs)
    @rule(choice=CHOICE, directory=st.sampled_from("abc"))
    def move_run(self, choice, directory):
        job = self.jobs[choice % len(self.jobs)]
        (self.daemon_harness.root / directory).mkdir(exist_ok=True)
        job.path = job.path.rename(self.daemon_harness.root / directory / job.path.name)

    @precondition(lambda self: self.jobs)
    @rule(choice=CHOICE)
    def delete_run(self, choice):
        job = self.jobs.pop(choice % len(self.jobs))
        job.stop_job()
        self.wait_until_idle(0)
        self.write_checkpoint()
        shutil.rmtree(job.path)

    @rule(seconds=st.sampled_from([0, 1000]))
    def wait_until_idle(self, seconds):
        for job in self.jobs:
            if job.is_live:
                job.rotate_files()
        self.pipeline_harness.run_until_settled()
        self.pipeline_harness.run_round(seconds)
        assert_totals(self.pipeline_harness.scrape_metrics(), self.expected_runs)

    @rule()
    def scan_root(self):
        # File times come from the real clock, which is behind the fake one. Without this skew, a restarted daemon would
        # treat a file that was just partially written as abandoned long ago.
        skew = CLOCK_SKEW_SECONDS + self.clock_lead_at_write
        with mock.patch("proftail.daemon.tailing.discovery.directory_lister.CLOCK_SKEW_SECONDS", skew):
            self.pipeline_harness.run_round()
        self.check_counters()

    @rule()
    def write_checkpoint(self):
        self.pipeline_harness.write_checkpoint()

    @rule()
    def crash_daemon(self):
        self.pipeline_harness.simulate_crash()
        self.check_counters()

    @rule()
    def restart_daemon(self):
        self.pipeline_harness.restart_pipeline()
        self.check_counters()

    def check_counters(self):
        calls = sum_by_kernel(self.pipeline_harness.scrape_metrics(), CALLS)
        assert self.published <= calls <= sum_expected_totals(self.expected_runs)[0]
        self.published = calls

    def teardown(self):
        try:
            self.wait_until_idle(0)
            assert not self.pipeline_harness.scrape_metrics().sum_samples("proftail_errors_total")
        finally:
            self.pipeline_harness.checkpointer.close()
            shutil.rmtree(self.daemon_harness.directory)


TestTailing = TailingMachine.TestCase
TestTailing.settings = settings(max_examples=20, stateful_step_count=16, phases=[Phase.generate])
