"""The settings, result rows and ground truth checks that all benchmarks share."""

import contextlib
import math
import statistics
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class WrongResultError(Exception):
    """proftail's output differs from the expected values, so its timings are invalid."""


class BenchmarkRow(NamedTuple):
    measure: str
    result: str
    target: str = ""
    is_target_met: bool | None = None  # None if there is no target, or the measurement is inconclusive.


@dataclass(frozen=True)
class BenchmarkContext:
    """The options and scratch directory of one benchmark invocation."""

    scratch: Path
    quick: bool = False
    repeats: int = 1
    msprof: Path | None = None
    capture: Path | None = None

    def select_size(self, full, quick):
        return quick if self.quick else full

    @contextlib.contextmanager
    def create_directory(self):
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            yield Path(name)

    def measure_median(self, measure):
        """Return the median of `repeats` calls of `measure`, field by field if it returns a named tuple."""
        results = [measure() for _ in range(self.repeats)]
        if isinstance(results[0], tuple):
            return results[0]._make(map(statistics.median, zip(*results, strict=True)))
        return statistics.median(results)


def sum_expected_totals(truths, key=lambda device, op: (str(device), op.label)):
    """Return the kernel calls and the seconds summed over `truths`, each as a Counter grouped by `key`."""
    calls, seconds = Counter(), Counter()
    for truth in truths:
        for group, total in truth.group_totals(key).items():
            calls[group] += total.calls
            seconds[group] += total.seconds
    return calls, seconds


def sum_scraped_totals(metrics):
    """Return the kernel calls and the seconds in `metrics`, each as a Counter keyed by device and kernel."""
    totals = Counter(), Counter()
    for sums, name in zip(totals, ("calls", "time_seconds"), strict=True):
        for sample in metrics.get_samples(f"npu_kernel_{name}_total"):
            sums[sample.labels["device"], sample.labels["kernel"]] += sample.value
    return totals


def check_totals(actual, expected):
    """Raise WrongResultError if any total in `actual` differs from `expected`."""
    for unit, actual_values, expected_values in zip(("calls", "seconds"), actual, expected, strict=True):
        for key in sorted(actual_values.keys() | expected_values.keys()):
            if not math.isclose(actual_values[key], expected_values[key], rel_tol=1e-8):
                raise WrongResultError(f"{key}: {actual_values[key]} {unit}, not {expected_values[key]}")
