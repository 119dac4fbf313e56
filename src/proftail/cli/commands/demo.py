"""Try proftail without an NPU: run the daemon on a simulated training job, in which one device and
one kernel slow down."""

import argparse
import asyncio
import dataclasses
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from proftail.api.kernel_check import has_kernels
from proftail.config import loader
from proftail.control.windows.controller import WindowController
from proftail.control.windows.runner import run_schedules
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import InterruptibleClock
from proftail.daemon import logs
from proftail.daemon.service import run_daemon
from proftail.simulator.capture import write_capture
from proftail.simulator.dynamic_profile import DynamicProfileJob
from proftail.simulator.job import Job, SlowDevice, SlowKernel

WINDOW_SECONDS = 10
STRAGGLER = SlowDevice(2, 1.3, at=22)
REGRESSION = SlowKernel("aclnnAdd_AddAiCore_Add", 1.6, at=30)
JOB = Job(devices=4, kernels=120, kernel_rate=1500, faults=(STRAGGLER, REGRESSION))

_SAMPLE_KERNELS = 5000
_TICK_SECONDS = 0.25
_STEP_SECONDS, _WINDOW_STEPS = 0.1, 25
_RETAINED_WINDOWS = 8

_INTRO_TEMPLATE = """\
proftail is following a SIMULATED training job on {devices} devices. No NPU is involved.
It opens a profiling window every few seconds through the job's control file, as
`proftail window --every 10m` would.

  Web page   {url}/
  Metrics    {url}/metrics
  Terminal   proftail top {url}

The job starts healthy, and proftail learns its baselines. Then, with a window of {window} s:

  at {straggler.at:.0f} s   device {straggler.device} becomes {straggler.factor} times slower
  at {regression.at:.0f} s   {regression.kernel} becomes {regression.factor} times slower

Each shows a few seconds later. Meanwhile, try the other commands on two short captures of the
same job, in which that kernel is healthy and slow:

  cd {folder}
  proftail report before
  proftail compare before after

Ctrl-C stops the demo and removes its files."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loader.add_settings(parser, "demo")


def run(args: argparse.Namespace) -> int:
    """Run the daemon and a simulated job in a temporary directory until a stop signal arrives. Return 0."""
    settings = dataclasses.replace(loader.load_settings(args), workload="demo", window=WINDOW_SECONDS)
    logs.configure_logging("warning" if sys.stderr.isatty() else "info")
    # Every stop signal must run the cleanup below, even before the daemon has started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    clock = InterruptibleClock()
    futures: list[Future[None]] = []
    with tempfile.TemporaryDirectory(prefix="proftail-demo-") as directory, ThreadPoolExecutor(2, "demo") as executor:
        root = Path(directory, "live").resolve()
        (control_directory := root.parent / "control").mkdir()
        root.mkdir()
        target = Target(
            control_dir=control_directory,
            output=root,
            # The simulated job uses no shared memory, and those of real jobs must be ignored.
            shm_dir=control_directory,
            steps=_WINDOW_STEPS,
            every=1,
            max_size=50 << 20,
            min_free=0,
        )

        def start_simulation(url: str) -> None:
            """Print the introduction with the daemon's `url`, and start the job and window threads."""
            scenario = {"straggler": STRAGGLER, "regression": REGRESSION, "window": WINDOW_SECONDS}
            print(_INTRO_TEMPLATE.format(devices=JOB.devices, url=url, folder=directory, **scenario), flush=True)
            futures.append(executor.submit(_simulate_job, target, clock))
            futures.append(executor.submit(run_schedules, [WindowController(target, clock, has_kernels)]))
            for future in futures:
                future.add_done_callback(_stop_on_failure)

        _write_sample_captures(Path(directory))
        settings = dataclasses.replace(
            settings, dirs=(settings.create_root(root),), state_dir=Path(directory, ".state")
        )
        try:
            asyncio.run(run_daemon(settings, simulated=True, on_started=start_simulation))
        finally:
            clock.stopped.set()
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, signal.SIG_IGN)
    for future in futures:
        future.result()
    return 0


def _write_sample_captures(directory: Path) -> None:
    """Write the captures `before` and `after` to `directory`; `after` has the slow kernel."""
    faults = {"before": (), "after": (dataclasses.replace(REGRESSION, at=0),)}
    for seed, name in enumerate(faults):
        job = dataclasses.replace(JOB, devices=1, seed=seed, faults=faults[name], start=time.time())
        job = dataclasses.replace(job, tidy=True)  # The first report should print no warning.
        write_capture(directory / name, job, kernels=_SAMPLE_KERNELS, keep_executions=False)


def _simulate_job(target: Target, clock: InterruptibleClock) -> None:
    """Advance the simulated job until `clock` is stopped, deleting all but the last `_RETAINED_WINDOWS` windows."""
    job = DynamicProfileJob(
        dataclasses.replace(JOB, start=time.time()), target.control_dir, _STEP_SECONDS, keep_executions=False
    )
    while clock.sleep_for(_TICK_SECONDS):
        job.advance_time(time.time())
        for ground_truth in job.truths[:-_RETAINED_WINDOWS]:
            job.truths.remove(ground_truth)
            for run in ground_truth.paths:
                shutil.rmtree(run.parent)


def _stop_on_failure(future: Future[None]) -> None:
    if future.exception():  # For example, a full disk. `run` raises it again.
        signal.raise_signal(signal.SIGTERM)
