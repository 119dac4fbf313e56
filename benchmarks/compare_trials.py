"""Measures the accuracy of `compare`, and of the straggler line of `report`, on simulated jobs.

Each trial writes captures and runs the command on them with its default settings. `python -m benchmarks.compare_trials`
prints the rates quoted in docs/compare.md and docs/report.md.
"""

import argparse
import csv
import random
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rich.progress import track

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, ShapeShift, SlowDevice, SlowKernel
from proftail.simulator.truth import simulate_job
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary

KERNELS = 15_000  # Twenty steps, so most of the 300 kernels have twenty calls over three shapes.
KERNELS_PER_DEVICE = 3_000
MAJOR_SHARE = 0.04


class ComparisonTrialResult(NamedTuple):
    scenario: str
    is_correct: bool
    ratio: float | None = None  # Of the kernel or device that was slowed.
    worst_other_ratio: float | None = None  # The ratio furthest from 1 among other major kernels or devices.


def run_compare_trials(directory, seed):
    """Yield each scenario's outcome. It is correct if only the slowed kernel is a regression, or none without one."""
    rng = random.Random(seed)
    for level, detail in ((1, "shapes"), (0, "no shapes")):
        job = Job(seed=2 * seed, level=level)
        before = _create_capture(directory, job)
        for mix, faults in (("same mix", ()), ("five-fold mix", (ShapeShift(),))):
            after = replace(job, seed=2 * seed + 1, faults=faults)
            shares = _compute_time_shares(after)
            major = [name for name, share in shares.items() if share >= MAJOR_SHARE]
            healthy = _create_capture(directory, after)
            prefix = f"{detail}, {mix}"
            yield _evaluate_compare(f"{prefix}: nothing slower", before, healthy, major)
            if faults:
                yield _evaluate_compare(f"{prefix}: the mix going back", healthy, before, major)
            for factors in ((1.3,), (1.15, 1.12)) if level else ((1.3,),):
                kernel = rng.choice(major)
                for factor in factors:
                    fault = SlowKernel(kernel, factor)
                    slowed = _create_capture(directory, replace(after, faults=(*faults, fault)))
                    scenario = f"{prefix}: a major kernel {factor - 1:.0%} slower"
                    yield _evaluate_compare(scenario, before, slowed, major, kernel)
            if level:
                fault = SlowKernel(rng.choice(list(shares)), 1.3)
                slowed = _create_capture(directory, replace(after, faults=(*faults, fault)))
                scenario = f"{prefix}: any kernel 30% slower is marked"
                change = _run_compare(before, slowed)[1][fault.kernel]
                yield ComparisonTrialResult(scenario, change["verdict"] in ("slower", "regression"), change["ratio"])


def run_straggler_trials(directory, seed):
    """Yield each scenario's outcome. It is correct if only the slowed device is reported as a straggler."""
    rng = random.Random(seed)
    for devices in (4, 8):
        for factor in (1.3, 1.1):
            fault = SlowDevice(rng.randrange(devices), factor)
            job = Job(seed=seed, devices=devices, faults=(fault,), run_per_rank=bool(seed % 2))
            capture = _create_capture(directory, job, devices * KERNELS_PER_DEVICE)
            yield _evaluate_report(f"one of {devices} devices {factor - 1:.0%} slower", capture, fault.device)
    path = directory / "op_summary.csv"
    write_op_summary(path, Job(seed=seed, devices=4), kernels=4 * KERNELS_PER_DEVICE, keep_executions=False)
    header, *rows = csv.reader(path.read_text().splitlines())
    first = [row[0] for row in rows].index(str(rng.randrange(4)))
    del rows[first : first + rng.randrange(KERNELS_PER_DEVICE // 10, KERNELS_PER_DEVICE // 2)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    yield _evaluate_report("one of 4 devices lacks its first rows", path, None)


def _create_capture(directory, job, kernels=KERNELS):
    path = Path(tempfile.mkdtemp(dir=directory))
    write_capture(path, job, kernels=kernels, keep_executions=False)
    return path


def _compute_time_shares(job):
    truth = simulate_job(job, kernels=KERNELS)
    total_seconds = truth.total().seconds
    return {name: total.seconds / total_seconds for (_, name), total in truth.get_kernel_totals().items()}


def _run_compare(before, after):
    outcome = run_command("compare", before, after, "--format", "json")
    return outcome.status, {change["kernel"]: change for change in outcome.get_json()["kernels"]}


def _evaluate_compare(scenario, before, after, major, slowed=None):
    status, changes = _run_compare(before, after)
    flagged = [name for name, change in changes.items() if change["verdict"] == "regression"]
    is_correct = (status, flagged) == ((1, [slowed]) if slowed else (0, []))
    others = _find_furthest_ratio(changes[name]["ratio"] for name in major if name != slowed)
    return ComparisonTrialResult(scenario, is_correct, slowed and changes[slowed]["ratio"], others)


def _evaluate_report(scenario, path, slowed):
    devices = {row["device"]: row for row in run_command("report", path, "--format", "json").get_json()["devices"]}
    flagged = [device for device, row in devices.items() if row["straggler"]]
    ratios = {device: row["straggler_ratio"] for device, row in devices.items()}
    ratio = ratios.pop(slowed, None)
    return ComparisonTrialResult(
        scenario, flagged == [slowed] * (slowed is not None), ratio, _find_furthest_ratio(ratios.values())
    )


def _find_furthest_ratio(ratios):
    return max(filter(None, ratios), key=lambda ratio: abs(ratio - 1), default=None)


def _format_range(ratios):
    valid_ratios = list(filter(None, ratios))
    return f"{min(valid_ratios):.2f} to {max(valid_ratios):.2f}" if valid_ratios else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    outcomes_by_scenario = defaultdict(list)
    for seed in track(range(args.first_seed, args.first_seed + args.seeds), transient=True):
        for trials in (run_compare_trials, run_straggler_trials):
            with tempfile.TemporaryDirectory() as directory:
                for outcome in trials(Path(directory), seed):
                    outcomes_by_scenario[outcome.scenario].append(outcome)
    print("| Scenario | Right | Its ratio | Other ratios |\n| --- | ---: | --- | --- |")
    for scenario, outcomes in outcomes_by_scenario.items():
        _, correct_flags, ratios, others = zip(*outcomes, strict=True)
        print(
            f"| {scenario} | {sum(correct_flags)} of {len(correct_flags)} | {_format_range(ratios)} | "
            f"{_format_range(others)} |"
        )


if __name__ == "__main__":
    main()
