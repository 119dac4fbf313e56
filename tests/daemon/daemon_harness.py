"""Runs the real daemon on a watched directory with simulated jobs."""

import json
import shutil
import subprocess
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest

from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.support.daemon import PROFTAIL, Daemon, build_environment, get_unprivileged_prefix
from tests.support.op_summary_writer import write_op_summary

CALLS, SECONDS = "npu_kernel_calls_total", "npu_kernel_time_seconds_total"
SHORT_TIMEOUT_FLAGS = ("--settle-time", "400ms", "--poll-interval", "100ms")
SLICE_BYTES = 16 << 10


def create_small_job(number=0, **settings):
    """Return a job with 20 distinct kernels. Jobs with consecutive values of `number` start an hour apart."""
    job = Job(seed=number, kernels=20, collectives=False, **settings)
    return replace(job, start=job.start + 3600 * number)


def create_small_writer(directory, job):
    """Return a capture writer whose task log slices hold about 100 kernels each."""
    return CaptureWriter(directory, job, chunk_bytes=SLICE_BYTES, slice_bytes=SLICE_BYTES)


def sum_expected_totals(expected_results):
    """Return the calls and the seconds of `expected_results`, each by device and kernel."""
    calls, seconds = Counter(), Counter()
    for expected in expected_results:
        for (device, kernel), total in expected.get_kernel_totals().items():
            calls[str(device), kernel] += total.calls
            seconds[str(device), kernel] += total.seconds
    return calls, seconds


def sum_by_kernel(metrics, name, **labels):
    """Return the values of the metric `name`, summed by device and kernel."""
    sums = Counter()
    for sample in metrics.get_samples(name, **labels):
        sums[sample.labels["device"], sample.labels["kernel"]] += sample.value
    return sums


def parse_counters(metrics):
    """Return every counter and histogram sample by series, except the `process_` metrics."""
    values, is_counter = Counter(), False
    for line in metrics.text.splitlines():
        if line.startswith("# TYPE"):
            is_counter = not line.endswith("gauge")
        elif is_counter and not line.startswith(("#", "process_")):
            series, _, value = line.rpartition(" ")
            values[series] = float(value)
    return values


def assert_totals(metrics, expected_results):
    calls, seconds = sum_expected_totals(expected_results)
    assert sum_by_kernel(metrics, CALLS) == calls
    assert dict(sum_by_kernel(metrics, SECONDS)) == pytest.approx(dict(seconds), rel=1e-9)


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def copy_file(source, directory, target):
    """Copy `source` to the same relative path below `target` as it has below `directory`."""
    copy = target / source.relative_to(directory)
    copy.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, copy)


def list_task_log_slices(run):
    """Return the task log slices of device 0, in order."""
    slices = run.glob("device_0/data/stars_soc.*[0-9]")
    return sorted(slices, key=lambda path: int(path.name.rpartition("_")[2]))


def set_unknown_chip(run):
    """Change the platform version of `run` to an unsupported one, and return `run`."""
    for path in run.glob("*/info.json*"):
        if path.suffix != ".done":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"platform_version": "99"}))
        else:
            path.unlink()
    return run


def run_proftail_unprivileged(*arguments):
    command = [*get_unprivileged_prefix(), *PROFTAIL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=build_environment())


class DaemonHarness:
    """A root, a state directory and a daemon process. `expected_results` has every job that must be counted."""

    def __init__(self, directory):
        self.directory = directory.resolve()
        self.root, self.state, self.unwatched_directory = (self.directory / name for name in ("root", "state", "out"))
        self.root.mkdir()
        self.unwatched_directory.mkdir()
        self.expected_results = []
        self.daemon = None
        self._job_count = 0

    def create_writer(self, directory=None, counts=True, **settings):
        self._job_count += 1
        job = create_small_job(self._job_count, **settings)
        writer = create_small_writer(directory or self.root, job)
        self.expected_results += [writer.truth] * counts
        return writer

    def write_capture(self, directory=None, kernels=500, **options):
        """Write a finished run, and return its `PROF_*` directory."""
        with self.suspend_daemon():
            writer = self.create_writer(directory, **options)
            writer.advance_time(kernels=kernels)
            return writer.stop().paths[0]

    def suspend_daemon(self):
        """Return a context that suspends the daemon, because a test under load may stall for the whole settle time."""
        return self.daemon.suspend_process() if self.daemon else nullcontext()

    def write_export(self, path, kernels=200):
        """Write the `op_summary` of a job that has no raw data."""
        self._job_count += 1
        self.expected_results.append(write_op_summary(path, create_small_job(self._job_count), kernels=kernels))

    def start_daemon(self, *arguments, roots=None, startup="", **options):
        """Start the daemon. `startup` is Python code that its process runs first, to inject a fault."""
        if startup:
            (self.directory / "sitecustomize.py").write_text(startup)
            options["env"] = {"PYTHONPATH": str(self.directory)}
        roots = [self.root] if roots is None else roots
        self.daemon = Daemon(*roots, "--state-dir", self.state, *SHORT_TIMEOUT_FLAGS, *arguments, **options)
        return self.daemon.start()

    def restart_daemon(self):
        assert self.daemon.stop() == 0
        self.daemon.start()

    def wait_for_totals(self):
        """Wait for the expected totals, and return that scrape."""
        metrics = self.daemon.wait_for_total(CALLS, sum_expected_totals(self.expected_results)[0].total())
        assert_totals(metrics, self.expected_results)
        return metrics

    def wait_until_settled(self):
        """Write another run and wait until it has finished, so that the log and a scrape show all earlier changes."""

        def is_in_status():
            runs = self.daemon.get_json("/api/v1/status")["runs"]
            return (run, "finished") in [(status["path"], status["state"]) for status in runs]

        run = str(self.write_capture(kernels=20))
        self.daemon.wait_until(lambda: run in [entry["path"] for entry in self.daemon.read_logs("run finished")])
        self.daemon.wait_until(is_in_status)
        return self.daemon.scrape_metrics()

    def wait_for_final_totals(self):
        """Like `wait_for_totals`, after `wait_until_settled`, so that a late double count is detected."""
        self.wait_until_settled()
        return self.wait_for_totals()

    def wait_for_run_count(self, state, count):
        return self.daemon.wait_for_total("proftail_runs", count, state=state)

    def get_diagnostics(self, reason):
        return [entry for entry in self.daemon.read_logs("trouble") if entry["reason"] == reason]

    def close(self):
        if self.daemon:
            self.daemon.kill_process()
            assert "Traceback" not in self.daemon.read_stderr()
            assert not self.get_diagnostics("parser_bug")
