"""Returns the results of matching for the rows of a batch, when the input is read a second time."""

from collections.abc import Iterable

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.collectives.matching import Window
from proftail.aggregation.core.groupby import GroupedSums
from proftail.common.arrays import Ints, Keys
from proftail.parsers.batch import UNKNOWN, Batch
from proftail.parsers.columnar.hashing import hash_rows


class WaitLookup:
    """The wait time of each collective in `windows`, at 16 bytes each, and the name of each group."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self._tables: dict[tuple[str, int], GroupedSums] = {}
        self._group_names: dict[tuple[str, int], dict[str, str]] = {}
        for run in (run for window in windows for run in window.runs):
            table = run.collectives
            keys: Keys = hash_rows(table.group, table.sequence, table.replay, table.start_ns).view(np.uint64)
            order = np.argsort(keys)
            self._tables[run.origin.path, run.device.id] = {"key": keys[order], "wait": table.wait_ns[order]}
            self._group_names[run.origin.path, run.device.id] = dict(run.device.group_names)

    def get_group_names(self, run_path: str, device_id: int) -> dict[str, str]:
        """Return the framework's name for each `Op.group`."""
        return self._group_names.get((run_path, device_id), {})

    def get_waits_ns(self, run_path: str, batch: Batch) -> Ints:
        """Return the wait of each row of `batch`, or `UNKNOWN` if the row is no matched collective."""
        table = self._tables.get((run_path, batch.device.id))
        if table is None or batch.collective_ids is None:
            return np.full(len(batch.op), UNKNOWN)
        keys: Keys = hash_rows(*batch.collective_ids.T, batch.start_ns).view(np.uint64)
        waits_ns: Ints = groupby.lookup_values(table, "wait", keys, UNKNOWN)
        return waits_ns
