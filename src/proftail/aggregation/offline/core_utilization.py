"""Each kernel's calls and time, with separate sums for the long calls that left most cores unused."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import SumAccumulator
from proftail.aggregation.core.names import KernelName, NamedOps
from proftail.common.arrays import sum_by_group
from proftail.parsers.batch import Batch, Ints
from proftail.parsers.roles import KernelRole

LONG_CALL_NS = 50_000  # A shorter call has too little work to parallelize.
# The minimum over all chips.
_MIN_CORE_COUNTS = {"AI_CORE": 8, "MIX_AIC": 20, "AI_VECTOR_CORE": 8, "MIX_AIV": 20}


class KernelTotal(NamedTuple):
    name: KernelName
    calls: int
    time_ns: int


class CoreUtilization:
    """Sums kernel calls by name and by low occupancy: a long call on under half of the cores."""

    def __init__(self) -> None:
        self._sums = SumAccumulator("calls", "time")

    def add_rows(self, batch: Batch, named: NamedOps, rows: Ints, name_index: Ints) -> None:
        """Add the kernel `rows` of `batch`. `name_index` has the index of each op's name."""
        device, op, time = batch.device, named.index[rows], batch.duration_ns[rows]
        device_cores = {"AI_CORE": device.cube_cores, "AI_VECTOR_CORE": device.vector_cores}
        device_cores |= dict.fromkeys(("MIX_AIC", "MIX_AIV"), device.cube_cores)
        cores = [device_cores.get(n.task_type) or _MIN_CORE_COUNTS.get(n.task_type, 0) for n in named.names]
        blocks = batch.blocks[rows]
        is_low_occupancy = (blocks > 0) & (2 * blocks < np.array(cores)[op]) & (time > LONG_CALL_NS)
        is_low_occupancy &= named.roles[op] != int(KernelRole.WAITING)
        group, keys = op << 1 | is_low_occupancy, (name_index[:, None] << 1 | np.arange(2)).ravel()
        calls = np.bincount(group, minlength=len(keys))
        sums = {"calls": calls, "time": sum_by_group(group, time, len(keys))}
        sums = groupby.select_rows(sums | {"key": keys.astype(np.uint64)}, calls > 0)
        self._sums.add_table(groupby.sum_by_key(sums))

    def merge_partial(self, other: CoreUtilization, name_mapping: Ints) -> None:
        """Add the sums of `other`, whose name indexes `name_mapping` converts to this one's."""
        sums = other._sums.get_total()
        key = name_mapping.astype(np.uint64)[sums["key"] >> 1] << 1 | sums["key"] & 1
        self._sums.add_table(groupby.sum_by_key(sums | {"key": key}))

    def list_totals(self, names: Sequence[KernelName], only_low_occupancy: bool = False) -> list[KernelTotal]:
        """Return the total of each kernel, costliest first. `names` is indexed by name number."""
        sums = self._sums.get_total()
        if only_low_occupancy:
            sums = groupby.select_rows(sums, sums["key"] & 1 == 1)
        sums = groupby.sum_by_key(sums | {"key": sums["key"] >> 1})
        rows = zip(*(sums[column].tolist() for column in ("key", "calls", "time")), strict=True)
        return sorted((KernelTotal(names[key], *row) for key, *row in rows), key=lambda total: -total.time_ns)
