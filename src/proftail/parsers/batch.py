"""The columnar output of every kernel timing source, with one row per execution."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from proftail.common.arrays import Floats as Floats
from proftail.common.arrays import Ints as Ints
from proftail.common.arrays import Keys as Keys
from proftail.common.arrays import Mask as Mask
from proftail.parsers.tensors import Operands

if TYPE_CHECKING:
    from proftail.parsers.transfers import Transfers

END_OF_TIME = 2**63 - 1
UNKNOWN = -1  # A stream, task id, launch time or step that the source does not record.


class ExecutionKind(IntEnum):
    KERNEL = 0
    COLLECTIVE = 1
    COLLECTIVE_PART = 2  # A kernel inside a collective: `dump` lists it, but totals exclude it.
    UNATTRIBUTED = 3  # A compute task that no host record describes. It has no row in `dump`.
    STEP = 4  # One training or serving step. It has no row in `dump`.
    # Assigned by `KernelNameNormalizer` for `KernelRole.SCHEDULER`: it counts as busy time, but not as a kernel call.
    SCHEDULER = 5


class Op(NamedTuple):
    """An operator as the source names it. Fields that the source does not record are empty."""

    kind: ExecutionKind
    name: str  # The vendor's Op Name. For a collective, without its per-call suffix.
    op_type: str = ""
    task_type: str = ""  # Such as AI_CORE. At level 0, what the runtime's task type implies.
    binary: str = ""  # The kernel binary's name.
    group: str = ""  # A collective's communicator.


class Communicator(NamedTuple):
    """What a run records about a group of ranks."""

    key: int  # As in `Batch.collective_ids`.
    name: str = ""  # The framework's name, such as "tp".
    ranks: tuple[int, ...] = ()  # The members' global ranks, or empty if unknown.
    min_size: int = 0  # A lower bound on the member count, from the peers of its transfers.


class DeviceInfo(NamedTuple):
    """The recorded properties of one device."""

    id: int  # As recorded, before any mapping.
    chip: str = ""
    rank: int | None = None
    cann_version: str = ""
    driver_version: str = ""
    cube_cores: int = 0  # This and the next two fields are rated values, or 0 if unknown.
    vector_cores: int = 0
    rated_mhz: int = 0
    level: int | None = None  # The profiling level.
    hostname: str = ""  # As recorded.
    group_names: tuple[tuple[str, str], ...] = ()  # For each `Op.group`, such as ("503", "tp").
    communicators: tuple[Communicator, ...] = ()

    @property
    def variant(self) -> str:
        """The chip's model identifier, such as `24c48v-1800MHz`, or "" if unknown."""
        if not self.cube_cores or not self.rated_mhz:
            return ""
        return f"{self.cube_cores}c{self.vector_cores}v-{self.rated_mhz}MHz"


class CounterKey(NamedTuple):
    """Identifies a hardware counter metric, whose value is a ratio of two sums.

    | family | name | unit |
    | --- | --- | --- |
    | pipe | mac, vec, scalar, mte1, mte2, mte3, fixpipe | share of the core's cycles |
    | cube_utilization | empty | share of the duration on all cube cores |
    | bandwidth | the path, such as main_mem_read | bytes per second on one core |
    | cache_hit | icache, l2_read, l2_write | share of requests |
    """

    family: str
    core: str  # cube, vector, or unified on chips with one counter set.
    name: str = ""


Counters = Mapping[CounterKey, tuple[Floats, Floats]]
"""The numerator and denominator of each row. Both are 0 if the row has no valid counter record.

Metrics with the same denominator share one array, so that it is summed only once.
"""


@dataclass(frozen=True)
class Batch:
    """Executions on one device of one run, in no particular order. It may have no rows.

    `operands` and `cells` are lazy because few callers need text. Call them before the parser is
    used again.
    """

    device: DeviceInfo
    ops: Sequence[Op]  # Entries may repeat, and need not all be in use.
    op: Ints  # Index into `ops`.
    start_ns: Ints  # Unix time. 0 where the source has no clock.
    duration_ns: Ints
    blocks: Ints  # 0 where unknown.
    operands_key: Keys  # A hash of the tensors, the same in every run and host. 0 where unknown.
    bytes_in: Ints  # Of the input tensors; for a collective, of its payload.
    bytes_out: Ints
    operands: Callable[[int], Operands]  # Returns the tensors for an `operands_key` of this batch.
    # Returns the rows as text, by the vendor's `op_summary` column names. If there is no wait time column, the caller
    # derives it from the start order.
    cells: Callable[[], Mapping[str, Sequence[str]]]
    # The watermark: no later kernel or collective of this run and device is expected to start before it. It never
    # decreases, and is END_OF_TIME only in the final batch.
    horizon_ns: int
    # The next four columns are `UNKNOWN` in rows for which the source does not record them.
    stream: Ints
    task_id: Ints
    launch_ns: Ints  # Unix time, by the host's clock. For a graph's task it is the launch of the replay.
    step: Ints  # The step's recorded number.
    counters: Counters | None = None
    # Device records were lost before this batch, so the preceding interval is unknown.
    after_gap: bool = False
    clock_anchor_ns: int = 0  # When the host and device clocks were synchronised, or 0 if unknown.
    # The measured core clock, as a mean over the time of this run's kernels. 0 where unknown. It is
    # recorded only at stop, so it may come with a batch that has no rows.
    core_hertz: float = 0.0
    # For each row, a collective's group key, sequence number and replay number, which are equal on all its members. The
    # key is the signed 64-bit hash of the group's name, or 1 plus `Op.group` if only that is recorded, or else 0.
    collective_ids: Ints | None = None
    is_graph_task: Mask | None = None  # Set only by sources that may omit the collectives of a graph replay.
    transfers: Transfers | None = None  # Of its collectives. Set only with `ParserOptions.reads_transfers`.

    def select_rows(self, indexes: Ints) -> Batch:
        """Return a batch of the rows at `indexes`."""
        columns: dict[str, Any] = {
            name: value[indexes] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        counters = self.counters and {
            key: (numerator[indexes], denominator[indexes]) for key, (numerator, denominator) in self.counters.items()
        }

        def get_cells() -> dict[str, list[str]]:
            return {name: [cells[index] for index in indexes] for name, cells in self.cells().items()}

        transfers = self.transfers and self.transfers.select_collectives(indexes)
        return replace(self, counters=counters, cells=get_cells, transfers=transfers, **columns)


class LateCounters(NamedTuple):
    """Counters of executions from an earlier `Batch`. They add no calls and no duration."""

    device: DeviceInfo
    ops: Sequence[Op]
    op: Ints
    start_ns: Ints
    duration_ns: Ints
    counters: Counters

    @classmethod
    def from_batch(cls, batch: Batch) -> LateCounters:
        counters = batch.counters or {}
        return cls(batch.device, batch.ops, batch.op, batch.start_ns, batch.duration_ns, counters)
