"""Converts an export's hardware counter columns to numerators and denominators by `CounterKey`.

The vendor prints ratios. Multiplying each by its cycle count recovers values that can be summed.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from proftail.parsers.batch import CounterKey, Floats, Mask
from proftail.parsers.state import Stateful

CUBE_UTILIZATION = "cube_utilization(%)"
IMPOSSIBLE_COUNTERS = "impossible_counters"

_PREFIXES = {"cube": "aic_", "vector": "aiv_", "unified": ""}
_CORE_TIMES = ("aicore_time(us)", "aic_time(us)")
_VECTOR_TIME = "aiv_time(us)"
_DUMP_ONLY_GROUPS = {"ArithmeticUtilization": "_fp16_ratio", "ResourceConflictRatio": "_cflt_ratio"}
_PIPE = re.compile(r"(mac|cube|vec|scalar|mte[123]|fixpipe)(?:_exe)?_ratio")
_BANDWIDTH = re.compile(r"(\w{1,24})_bw(_[a-z]{1,8})?\(GB/s\)")
_CACHE_COUNT = re.compile(r"(?:r[01]_)?(read|write)_(?:cache|local_l2)_(hit|miss|victim)(?:_allocate)?")
_MAX_CYCLES_PER_US = 3000 * 128  # More than any chip's clock times its cores.
_MIN_CHIP_CYCLES_PER_US = 20 * 1500  # The fewest cube cores of a split-core chip, below their rated clock.
# Chips with 20 cube cores have at most the first rate, and those with 24 at least the second. Times are rounded.
_MAX_20_CORE_CYCLES_PER_US, _MIN_24_CORE_CYCLES_PER_US = 20 * 1800 * 1.01, 24 * 1800 * 0.99
_COUNTER_MARGIN_US = 10  # Counters start shortly before a task and stop shortly after it.
_MIN_VALUE, _MAX_VALUE = 1e-18, 1e18  # Quotients overflow outside this range.

Quotients = dict[CounterKey, tuple[Floats, Floats]]


def select_counter_columns(names: Iterable[str]) -> list[str]:
    """Return those of `names` that `CounterReader` uses. The other columns need no decoding."""
    kernel_columns = (CUBE_UTILIZATION, *_CORE_TIMES, _VECTOR_TIME)
    return [name for name in names if name in kernel_columns or _is_used(re.sub("^ai[cv]_", "", name))]


def find_dump_only_groups(names: Iterable[str]) -> list[str]:
    """Return the counter groups among `names` that have no `CounterKey` and appear only in `dump`."""
    text = " ".join(names)
    return [group for group, suffix in _DUMP_ONLY_GROUPS.items() if suffix in text]


def _is_used(name: str) -> bool:
    patterns = (_PIPE, _BANDWIDTH, _CACHE_COUNT)
    return name in ("total_cycles", "icache_miss_rate") or any(p.fullmatch(name) for p in patterns)


class CounterReader(Stateful):
    """Converts counter columns, and estimates the chip's cycle rate for derived cube utilization."""

    SAVED = ("chip_cycles_per_us", "vector_cycles_per_us")

    def __init__(self, has_row_per_core: bool = False) -> None:
        self._has_row_per_core = has_row_per_core
        # The maximum cube cycles per microsecond of core time over all kernels so far. If that kernel used every core,
        # this is the clock rate times the core count, which no column states.
        self.chip_cycles_per_us = 0.0
        self.vector_cycles_per_us = 0.0  # The same maximum for kernels that use only vector cores.

    def compute_quotients(self, columns: Mapping[str, Floats], duration_us: Floats) -> tuple[Quotients, Mask]:
        """Return the quotients of `columns`, and a mask of the rows whose counters were impossible and are omitted."""
        impossible = np.zeros(len(duration_us), np.bool_)
        for name, values in columns.items():
            is_tiny = (values < _MIN_VALUE) & (values != 0)
            impossible |= is_tiny | (values > _get_upper_bound(name, duration_us))
        if impossible.any():
            columns = {name: np.where(impossible, np.nan, v) for name, v in columns.items()}
        quotients: Quotients = {}
        for core, prefix in _PREFIXES.items():
            if prefix + "total_cycles" in columns:
                core_columns = {n.removeprefix(prefix): v for n, v in columns.items() if n.startswith(prefix)}
                cycles = _replace_nan(core_columns["total_cycles"])
                quotients.update(_compute_core_quotients(core, core_columns, cycles))
                if core != "vector":
                    quotients.update(self._compute_cube_utilization(core, quotients, columns, duration_us))
        return quotients, impossible

    def _compute_cube_utilization(
        self, core: str, quotients: Quotients, columns: Mapping[str, Floats], duration_us: Floats
    ) -> Quotients:
        """Return the cube utilization of `core` as occupied and total nanoseconds, or nothing if the columns do not
        determine it. Update the highest cycle rates seen.
        """
        if CounterKey("pipe", core, "mac") not in quotients:
            return {}
        mac, cycles = quotients[CounterKey("pipe", core, "mac")]
        core_us = next((columns[name] for name in _CORE_TIMES if name in columns), None)
        if CUBE_UTILIZATION in columns:
            occupied_us = columns[CUBE_UTILIZATION] / 100 * duration_us
        elif core_us is not None:
            self.chip_cycles_per_us = max(self.chip_cycles_per_us, _compute_max_cycle_rate(cycles, core_us))
            if {"aiv_total_cycles", _VECTOR_TIME} <= columns.keys():
                vector_cycles = np.where(cycles > 0, 0, columns["aiv_total_cycles"])
                vector_rate = _compute_max_cycle_rate(vector_cycles, columns[_VECTOR_TIME])
                self.vector_cycles_per_us = max(self.vector_cycles_per_us, vector_rate)
            if not (chip_rate := self._infer_chip_cycle_rate(core)):
                return {}
            occupied_us = np.where(mac > 0, cycles / chip_rate, 0)
        else:
            return {}
        was_measured = (cycles > 0) | (columns.get("aiv_total_cycles", cycles) > 0)
        is_defined = was_measured & ~np.isnan(occupied_us)
        quotient = np.where(is_defined, occupied_us * 1000, 0), np.where(is_defined, duration_us * 1000, 0)
        return {CounterKey("cube_utilization", core): quotient}

    def _infer_chip_cycle_rate(self, core: str) -> float:
        """Return the clock rate times the cube core count, in cycles per microsecond, or 0 if it is undetermined.

        A kernel on 20 cube cores may have run on a 24-core chip, so that count is accepted only if the widest
        vector kernel confirms it. A chip has two vector cores per cube core.
        """
        cube_rate, vector_rate = self.chip_cycles_per_us, self.vector_cycles_per_us / 2
        if self._has_row_per_core:
            return cube_rate if cube_rate >= 1 else 0
        rate = max(cube_rate, vector_rate)
        is_confirmed = rate <= _MAX_20_CORE_CYCLES_PER_US and math.isclose(cube_rate, vector_rate, rel_tol=0.01)
        is_determined = core == "unified" or rate >= _MIN_24_CORE_CYCLES_PER_US or is_confirmed
        return rate if is_determined and rate >= _MIN_CHIP_CYCLES_PER_US else 0


def _compute_max_cycle_rate(cycles: Floats, core_us: Floats) -> float:
    """Return the maximum of `cycles / core_us`, ignoring times under 0.1 us, which are rounded too coarsely."""
    has_core_time = (core_us >= 0.1) & (cycles > 0)
    return float((cycles[has_core_time] / core_us[has_core_time]).max(initial=0))


def _get_upper_bound(name: str, duration_us: Floats) -> Floats | float:
    """Return the upper bound of column `name`. As in raw data, core time is at most twice the task's duration."""
    if name.endswith("total_cycles"):
        return (duration_us + 1) * _MAX_CYCLES_PER_US
    if name in (*_CORE_TIMES, _VECTOR_TIME):
        return 2 * (duration_us + _COUNTER_MARGIN_US)
    if name == CUBE_UTILIZATION:
        return 200 * (1 + _COUNTER_MARGIN_US / np.maximum(duration_us, 0.001))
    return _MAX_VALUE


def _compute_core_quotients(
    core: str, columns: Mapping[str, Floats], cycles: Floats
) -> Iterator[tuple[CounterKey, tuple[Floats, Floats]]]:
    """Yield the (numerator, denominator) of each pipe, bandwidth and cache counter of `core`. Ratios are weighted by
    `cycles`.
    """
    requests: dict[str, tuple[Floats, Floats]] = {}
    for name, values in columns.items():
        if name.startswith(("aic_", "aiv_")):
            continue
        if match := _PIPE.fullmatch(name):
            yield CounterKey("pipe", core, match[1].replace("cube", "mac")), _weight_by_cycles(values, cycles)
        elif match := _BANDWIDTH.fullmatch(name):
            path = match[1] + (match[2] or "")
            yield CounterKey("bandwidth", core, path), _weight_by_cycles(values * 2**30, cycles)
        elif name == "icache_miss_rate":  # The request count is not exported, so cycles are the weight.
            yield CounterKey("cache_hit", core, "icache"), _weight_by_cycles(np.maximum(1 - values, 0), cycles)
        elif match := _CACHE_COUNT.fullmatch(name):
            count = _replace_nan(values)
            hits, total = requests.get(match[1], (np.zeros_like(count),) * 2)
            requests[match[1]] = hits + count * (match[2] == "hit"), total + count
    for direction, quotient in requests.items():
        yield CounterKey("cache_hit", core, f"l2_{direction}"), quotient


def _weight_by_cycles(quotient: Floats, cycles: Floats) -> tuple[Floats, Floats]:
    """Return `quotient * cycles` and `cycles`, both 0 where `quotient` is NaN."""
    missing = np.isnan(quotient)
    if not missing.any():
        return quotient * cycles, cycles
    weights = np.where(missing, 0, cycles) if cycles[missing].any() else cycles
    return np.where(missing, 0, quotient) * weights, weights


def _replace_nan(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)
