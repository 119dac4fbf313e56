"""One random history of a watched directory, after which `serve` must show the values of `report`."""

import random
import re
import time
from collections import Counter
from unittest import mock

from tests.daemon.invariant import checks, copy_tools, inputs, late_arrivals
from tests.daemon.pipeline_harness import PipelineHarness

# Limits this low make small inputs fill the join tables.
MAX_PENDING_JOINS = 64
TASKS_PER_READ = 128
# In seconds: below the settle time, above it, above 12 settle times, and above every timeout.
PAUSES = (*(1,) * 12, 7, 7, 7, 70, 70, 4000)
FINAL_PAUSES = (1, 7, 70, 700, 7, 70, 700, 7)


class ManualClockHarness(PipelineHarness):
    """A `PipelineHarness` whose clock advances only with the schedule. Each job directory is a workload."""

    def __init__(self, root, state):
        self._started_at, self.clock_error = time.time(), 0.0
        super().__init__(
            root,
            state,
            limits={"tasks_per_read": TASKS_PER_READ},
            max_pending_joins=MAX_PENDING_JOINS,
            series_expiry=1e9,
            path_pattern=re.compile(r"/root/(?P<workload>job\d)"),
        )

    @property
    def now(self):
        return self._started_at + self._clock_offset

    @property
    def clock_skew(self):
        return time.time() + self.clock_error - self.now

    def start_pipeline(self):
        self._clock_offset = time.time() + self.clock_error - self._started_at
        super().start_pipeline()


class Schedule:
    def __init__(self, seed, directory):
        self.rng = random.Random(seed)
        self.events = [f"seed {seed}"]
        self.event_counts = Counter()
        self.job_inputs = {}  # By workload.
        self.root, self.staging, self.state = (directory / name for name in ("root", "staging", "state"))
        self.root.mkdir()

    def run_and_check(self):
        """Play the schedule and check the result. Return the reasons of the incomplete runs."""
        rng = self.rng
        job_writers = dict.fromkeys(rng.choices(inputs.JOB_WRITERS, k=rng.choice([1, 1, 2])))
        writers = [self._write_job(number, job_writer) for number, job_writer in enumerate(job_writers)]
        # Polling has a CPU budget, which must not affect a schedule. Garbage collection would take a third of the time.
        with mock.patch("time.thread_time", float), mock.patch("gc.collect", int):
            self.harness = ManualClockHarness(self.root, self.state)
            try:
                while writers:
                    writer = rng.choice(writers)
                    if (probability := next(writer, None)) is None:
                        writers.remove(writer)
                    elif rng.random() < probability:
                        self._step_daemon()
                for seconds in FINAL_PAUSES:
                    self.harness.run_round(seconds)
                metrics, runs = self.harness.scrape_metrics(), self.harness.pipeline.get_run_statuses()[0]
            finally:
                self.harness.checkpointer.close()
            history = "\n".join(
                [*self.events, *(f"{run.path} {run.state} {run.problem} {run.account}" for run in runs)]
            )
            assert not metrics.sum_samples("proftail_errors_total", reason="parser_bug"), f"a parser failed\n{history}"
            for workload, job_input in self.job_inputs.items():
                workload_runs = [run for run in runs if run.workload == workload]
                if failure := checks.check_job(self.root / workload, job_input, metrics, workload_runs):
                    raise AssertionError(f"{workload}: {failure}\n{history}")
        return {run.account["reason"] for run in runs} - {""}

    def record_event(self, event):
        self.events.append(event)
        self.event_counts[event.split()[0]] += 1

    def _write_job(self, number, job_writer):
        """Write, deliver and rearrange one job's files. Yield the probability that the daemon runs at that point."""
        rng, directory = self.rng, self.root / f"job{number}"
        job_input = self.job_inputs[directory.name] = inputs.JobInput()
        job = inputs.create_random_job(rng, number)
        self.record_event(
            f"{job_writer.__name__} of {job}" if job_writer in inputs.LIVE_WRITERS else job_writer.__name__
        )
        if job_writer in inputs.LIVE_WRITERS and rng.random() < 0.3:
            self.record_event("live")
            directory.mkdir()
            yield from (1 for _ in job_writer(directory, job, rng, job_input))
            write_count = 100
        else:
            staged = self.staging / directory.name
            staged.mkdir(parents=True)
            list(job_writer(staged, job, rng, job_input))
            if rng.random() < 0.15 and (deleted := inputs.delete_slice(staged, rng, job_input)):
                self.record_event(f"without {deleted}")
            write_count = sum(2 + path.stat().st_size // 5000 for path in staged.rglob("*.*"))
            copy_tool = rng.choice([copy_tools.simulate_mv, *copy_tools.COPY_TOOLS])
            self.record_event(copy_tool.__name__)
            yield from (5 / write_count for _ in copy_tool(staged, directory, rng))
        job_input.is_delivered = True
        final_sizes = late_arrivals.get_file_sizes(directory)
        job_input.late_arrivals = late_arrivals.find_late_arrivals(job_input.snapshots, final_sizes)
        csv_paths = (
            list(directory.rglob("*.csv"))
            if job_writer in (inputs.write_op_summary_input, inputs.write_kernel_details_input)
            else []
        )
        yield 0.8
        for _ in copy_tools.rearrange_entries(directory, rng, self.record_event):
            job_input.is_split |= job_writer is inputs.write_msmonitor_input and inputs.is_split(
                directory, job_input.file_names
            )
            job_input.is_export_moved |= not all(path.exists() for path in csv_paths)
            yield 3 / write_count + 0.005

    def _step_daemon(self):
        rng, harness, started_at = self.rng, self.harness, self.harness.now
        if rng.random() < 0.25:
            self.record_event(f"partial_round {(step_count := rng.randint(1, 4))}")
            harness.run_partial_round(step_count)
        else:
            self.record_event(f"pause {(seconds := rng.choice(PAUSES))}")
            harness.run_round()
            if seconds > 1:
                harness.run_round(seconds)
        seconds = harness.now - started_at
        event = rng.choice([*"." * 12, "restart", "restart", "kill", "checkpoint", "clock"])
        if event == "clock":
            harness.clock_error += (offset := rng.choice([-86400, -30, 30, 86400]))
            self.record_event(f"clock {offset}")
        elif event != ".":
            self.record_event(event)
            {
                "restart": harness.restart_pipeline,
                "kill": harness.simulate_crash,
                "checkpoint": harness.write_checkpoint,
            }[event]()
        if event in ("restart", "kill"):
            seconds += max(
                harness.clock_error, 0
            )  # A daemon that starts can only tell a file's age by the system clock.
        for workload, job_input in self.job_inputs.items():
            if not job_input.is_delivered:
                job_input.delivery_seconds += seconds
                job_input.snapshots.append((seconds, late_arrivals.get_file_sizes(self.root / workload)))
