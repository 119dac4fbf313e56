"""Collects bottleneck measurements: idle gaps, host calls, repeated sequences and unused cores."""

from collections.abc import Iterable, Sequence

import numpy as np

from proftail.aggregation.core.execution_table import KEY_MASK
from proftail.aggregation.core.names import KernelName, NamedOps
from proftail.aggregation.core.timeline import FinalizedInterval
from proftail.aggregation.offline.advice import AdviceInput, DeviceTotals
from proftail.aggregation.offline.core_utilization import CoreUtilization
from proftail.aggregation.offline.devices import DeviceRow
from proftail.aggregation.offline.fusion import RepeatFinder
from proftail.aggregation.offline.gaps import GapRow, GapSummary
from proftail.aggregation.offline.host_calls import HostCallTotals
from proftail.common.arrays import factorize_keys
from proftail.parsers.batch import Batch, ExecutionKind, Ints
from proftail.parsers.host_calls import HostCalls

MAX_GAP_ROWS = 100


class BottleneckAnalyzer:
    """Collects the input of the advice rules, for one run at a time."""

    def __init__(self) -> None:
        self.host_calls = HostCallTotals()
        self._names: list[KernelName] = []
        self._name_indexes: dict[int, int] = {}  # Indexes into `_names`, by name key.
        self._gaps = GapSummary()
        self._repeats = RepeatFinder()
        self._core_utilization = CoreUtilization()

    def add_batch(self, batch: Batch, named: NamedOps, kernel_rows: Ints) -> None:
        """Add the names and kernel totals of `batch`. Call it before passing the batch's intervals to
        `add_intervals`.
        """
        keys = named.keys.tolist()
        for key, name, role in zip(keys, named.names, named.roles.tolist(), strict=True):
            if key not in self._name_indexes:
                self._register_name(key, name)
                self._repeats.register_name(name, role)
        if len(kernel_rows):
            self._core_utilization.add_rows(batch, named, kernel_rows, self._get_name_indexes(keys))

    def add_intervals(self, device: int, intervals: Iterable[FinalizedInterval]) -> None:
        """Add the finalized `intervals` of `device` to the gap summary and the repeat finder."""
        for interval in intervals:
            first, key_index = factorize_keys(keys := interval.rows.token & KEY_MASK)
            name_index = self._get_name_indexes(keys[first].tolist())[key_index]
            self._gaps.add_interval(device, interval, name_index)
            self._repeats.add_rows(device, interval.rows, name_index)

    def add_host_calls(self, calls: HostCalls) -> None:
        self.host_calls.add_sums(calls.sums)
        self._gaps.add_calls(calls.get_intervals())

    def finish_run(self) -> None:
        self._gaps.finish_run()
        self._repeats.finish_run()

    def merge_partial(self, other: BottleneckAnalyzer) -> None:
        """Add `other`, whose run has finished. No batch may be added afterwards."""
        for key, name in zip(other._name_indexes, other._names, strict=True):
            if key not in self._name_indexes:
                self._register_name(key, name)
        name_mapping = self._get_name_indexes(list(other._name_indexes))
        self.host_calls.merge_partial(other.host_calls)
        self._gaps.merge_partial(other._gaps, name_mapping)
        self._repeats.merge_partial(other._repeats)
        self._core_utilization.merge_partial(other._core_utilization, name_mapping)

    def list_gaps(self) -> list[GapRow]:
        return self._gaps.build_rows(self._names, MAX_GAP_ROWS)

    def build_advice_input(self, devices: Sequence[DeviceRow]) -> AdviceInput:
        """Return the input of the advice rules: the collected measurements and the totals of `devices`."""
        return AdviceInput(
            devices=[
                DeviceTotals(
                    key=row.key,
                    split=row.split,
                    kernel_ns=row.totals[ExecutionKind.KERNEL].time_ns,
                    waiting_ns=row.waiting_ns,
                    step_count=row.totals[ExecutionKind.STEP].calls,
                    straggler_ratio=row.straggler_ratio,
                    straggler_evidence=row.straggler_evidence,
                    clock_ratio=row.clock_ratio,
                )
                for row in devices
            ],
            kernels=self._core_utilization.list_totals(self._names),
            collective_calls=sum(row.totals[ExecutionKind.COLLECTIVE].calls for row in devices),
            low_occupancy_kernels=self._core_utilization.list_totals(self._names, only_low_occupancy=True),
            repeats=self._repeats.find_repeats(),
            stalls=self._gaps.stalls,
            gaps=self.list_gaps(),
        )

    def _register_name(self, key: int, name: KernelName) -> None:
        self._name_indexes[key] = len(self._names)
        self._names.append(name)

    def _get_name_indexes(self, keys: list[int]) -> Ints:
        return np.array([self._name_indexes[key] for key in keys], np.int64)
