"""Measures the detection rate and the false positives of the daemon's ratios on simulated faults.

Run it as `python -m benchmarks.detection [--seeds 50] [--only TEXT]`. The simulator's executions go directly into an
aggregator with default settings, without files. It exits with 1 if a required fault is missed or there is a false
positive.
"""

import argparse
import math
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.simulated_batches import generate_batches
from proftail.aggregation.core.config import AggregatorOptions, RunOrigin
from proftail.aggregation.live.aggregator import Aggregator
from proftail.aggregation.live.snapshot.model import Snapshot
from proftail.parsers.base import ParserOutput
from proftail.simulator.job import Job, ShapeShift, SlowDevice, SlowKernel
from proftail.simulator.op_catalog import get_catalog

HEALTHY_SECONDS = 600
FAULTY_SECONDS = 360  # Covers a whole window at any slot alignment.
STRAGGLING_SECONDS = 20
_JOB = Job(kernels=60, kernel_rate=1000.0)
_MOE = replace(_JOB, experts=True, graph=True, expansion="aicpu")


def aggregate_job(job: Job, seconds: float, skipped_seconds: dict[int, float] | None = None) -> Snapshot:
    """Aggregate `seconds` of `job` and return the snapshot.

    `skipped_seconds` maps a device to the number of initial seconds whose rows are dropped.
    """
    aggregator, now = Aggregator(AggregatorOptions()), job.start + seconds
    for batch in generate_batches(job, seconds):
        is_included = batch.start_ns >= job.start_ns + (skipped_seconds or {}).get(batch.device.id, 0) * 1e9
        if not is_included.all():
            columns = vars(batch).items()
            batch = replace(batch, **{k: v[is_included] for k, v in columns if isinstance(v, np.ndarray)})
        aggregator.add_output(RunOrigin(f"rank {batch.device.id}", "job"), ParserOutput([batch]), now)
    return aggregator.build_snapshot(now)


class DetectionResult(NamedTuple):
    is_detected: bool
    ratio: float  # Of the slowed kernel or device; NaN if there is none.
    false_alarms: int
    worst_other_ratio: float  # The highest ratio of any fault-free kernel or device.


def _evaluate_verdicts(verdicts: dict[str, tuple[float | None, int]], slowed_name: str | None) -> DetectionResult:
    """Evaluate `verdicts`, which maps each name to its ratio and slow-window count, against `slowed_name`."""
    ratio, windows = verdicts.pop(slowed_name or "", (None, 0))
    alarms = sum(windows > 0 for _, windows in verdicts.values())
    worst = max(ratio for ratio, _ in verdicts.values() if ratio is not None)
    return DetectionResult(windows > 0, ratio or math.nan, alarms, worst)


def run_kernel_trial(seed: int, factor: float = 1, shift: bool = False, level: int = 1) -> DetectionResult:
    """Slow one kernel by `factor`, chosen among those with low variance and at least four calls per step."""
    job = replace(_JOB, seed=seed, start=_JOB.start + seed * 7, level=level)
    steady = [op for op in get_catalog(job).ops if op.calls_per_step >= 4 and op.log_sigma < 0.1]
    slowed_name = random.Random(seed).choice(steady).label if factor != 1 else None
    faults = [SlowKernel(slowed_name, factor, at=HEALTHY_SECONDS)] if slowed_name else []
    faults += [ShapeShift(at=HEALTHY_SECONDS)] * shift
    snapshot = aggregate_job(replace(job, faults=tuple(faults)), HEALTHY_SECONDS + FAULTY_SECONDS)
    verdicts = {kernel.kernel: (kernel.slowdown_ratio, kernel.slow_windows) for kernel in snapshot.list_kernels()}
    if slowed_name is None:
        (device,) = snapshot.list_devices()
        verdicts["the device"] = device.slowdown_ratio, device.slow_windows
    return _evaluate_verdicts(verdicts, slowed_name)


def run_straggler_trial(
    seed: int, devices: int, factor: float = 1, is_truncated: bool = False, level: int = 1, job: Job = _JOB
) -> DetectionResult:
    """Slow one device by `factor`. With `is_truncated`, it lacks up to the first half of its rows."""
    rng = random.Random(seed)
    slowed_device = rng.randrange(devices)
    faults = (SlowDevice(slowed_device, factor),)
    if is_truncated:  # Give the missing rows a different shape mix as well.
        faults += (ShapeShift(at=STRAGGLING_SECONDS / 2),)
    job = replace(job, seed=seed, devices=devices, faults=faults, level=level)
    missing = {slowed_device: is_truncated * rng.uniform(0.05, 0.5) * STRAGGLING_SECONDS}
    device_views = aggregate_job(job, STRAGGLING_SECONDS, missing).list_devices()
    verdicts = {device.device: (device.straggler_ratio, device.straggler_windows) for device in device_views}
    return _evaluate_verdicts(verdicts, str(slowed_device) if factor != 1 else None)


class DetectionScenario(NamedTuple):
    name: str
    trial: Callable[[int], DetectionResult]
    must_detect: bool = False


def generate_scenarios() -> Iterator[DetectionScenario]:
    yield DetectionScenario("Shape mix changes", partial(run_kernel_trial, shift=True))
    yield DetectionScenario("Shape mix changes, level 0", partial(run_kernel_trial, shift=True, level=0))
    for percent in (17, 15):
        trial = partial(run_kernel_trial, factor=1 + percent / 100, shift=True)
        yield DetectionScenario(f"Kernel {percent}% slower as the mix changes", trial, percent > 15)
    yield DetectionScenario("Kernel 30% slower, level 0", partial(run_kernel_trial, factor=1.3, level=0))
    for devices, level in ((4, 1), (8, 0)):
        setting = f"Device of {devices}{'' if level else ', level 0'},"
        trial = partial(run_straggler_trial, devices=devices, level=level)
        yield DetectionScenario(f"{setting} 7% slower", partial(trial, factor=1.07), True)
        yield DetectionScenario(f"{setting} first rows missing", partial(trial, is_truncated=True))
    for level in 1, 0:
        setting = f"MoE device of 8{'' if level else ', level 0'},"
        trial = partial(run_straggler_trial, devices=8, level=level, job=_MOE)
        yield DetectionScenario(f"{setting} 10% slower", partial(trial, factor=1.1), True)
        yield DetectionScenario(f"{setting} none slower", trial)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--only", default="", help="run the scenarios with this in their name")
    args = parser.parse_args()
    print("| Scenario | Found | Its ratio | False alarms | Highest healthy ratio |")
    print("| --- | --- | --- | --- | --- |")
    failed = False
    for name, trial, must_detect in generate_scenarios():
        if args.only not in name:
            continue
        detections, ratios, alarms, others = zip(*map(trial, range(args.seeds)), strict=True)
        valid_ratios = [ratio for ratio in ratios if not math.isnan(ratio)]
        span = (
            f"{sum(detections)} of {args.seeds} | {min(valid_ratios):.3f} to {max(valid_ratios):.3f}"
            if valid_ratios
            else "|"
        )
        print(f"| {name} | {span} | {sum(alarms)} | {max(others):.3f} |", flush=True)
        failed |= any(alarms) or (must_detect and not all(detections))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
