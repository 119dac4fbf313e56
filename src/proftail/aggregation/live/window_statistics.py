"""The statistics of a window, and their comparison with a baseline. Each value is computed on first use."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from proftail.aggregation.core import counters, groupby, signatures
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.regression import ProfileComparison, compare_profiles
from proftail.aggregation.core.sketch import LATENCY_SKETCH
from proftail.aggregation.live.baseline_group import alias_signatures
from proftail.aggregation.live.signature_cache import SignatureDescription, find_replaced_signatures
from proftail.aggregation.live.window import WindowContents
from proftail.parsers.batch import CounterKey, Floats
from proftail.parsers.roles import KernelRole

_MAX_SPREAD = 0.15


class WindowStatistics:
    """Lazily computed statistics of a window's `contents`."""

    def __init__(self, contents: WindowContents) -> None:
        self.contents = contents

    @cached_property
    def time_ns(self) -> int:
        return int(self.contents.kernels["time"].sum())

    @cached_property
    def profile(self) -> GroupedSums:
        return signatures.build_profile(self.contents.cells)

    @cached_property
    def compute_ns(self) -> int:
        """The time of all kernels except those that wait for peers."""
        return self.time_ns - int(self.profile["time"][self.profile["role"] == KernelRole.WAITING].sum())

    @cached_property
    def latencies(self) -> GroupedSums:
        """Latency statistics in nanoseconds, by kernel series."""
        kernels = self.contents.kernels
        quantiles = LATENCY_SKETCH.compute_quantiles(self.contents.latencies, kernels["key"], (50, 99))
        p50, p99 = np.clip(quantiles, kernels["min"], kernels["max"])
        return kernels | {"avg": kernels["time"] / kernels["calls"], "p50": p50, "p99": p99}

    @cached_property
    def counter_values(self) -> dict[CounterKey, Floats]:
        """Hardware counter values, by row of `contents.counters`."""
        return counters.compute_counter_values(self.contents.counters)


class BaselineComparison:
    """The comparison of a window's `statistics` with an `expected` profile: a baseline or a reference."""

    def __init__(
        self, statistics: WindowStatistics, expected: GroupedSums, descriptions: Mapping[int, SignatureDescription]
    ) -> None:
        self.statistics, self.expected, self._descriptions = statistics, expected, descriptions

    @cached_property
    def replaced_signatures(self) -> dict[int, int]:
        return find_replaced_signatures(self._descriptions, self.statistics.profile, self.expected)

    @cached_property
    def aliased_expected(self) -> GroupedSums:
        return alias_signatures(self.expected, self.replaced_signatures)

    @cached_property
    def profile_comparison(self) -> ProfileComparison:
        return compare_profiles(self.statistics.profile, self.aliased_expected, _MAX_SPREAD)

    @cached_property
    def ratios(self) -> GroupedSums:
        return self.profile_comparison.aggregate_by_kernel(self.statistics.profile)

    @cached_property
    def covered_ns(self) -> int:
        """The time of the signatures that have an expected latency."""
        profile = self.statistics.profile
        is_covered = groupby.locate_keys(self.aliased_expected["key"], profile["key"])[1]
        return int(profile["time"][is_covered & (profile["role"] != KernelRole.WAITING)].sum())
