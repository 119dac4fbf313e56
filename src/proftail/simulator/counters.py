"""The hardware counters of simulated kernels, for the PipeUtilization groups of a 910B."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.model import Executions
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import OpCoreType, OpSpec

CORE_MHZ = 1800
CUBE_EVENTS = "0x416,0x417,0x9,0x302,0xc,0x303,0x54,0x55"
VECTOR_EVENTS = "0x8,0xa,0x9,0xb,0xc,0xd,0x54,0x55"
_IMPOSSIBLE_CYCLES = 190 * 10**9  # Per block; a real record has contained this value.
_OCCUPANCY = 0.95  # The fraction of a kernel's duration for which each block runs.


class BlockCounters(NamedTuple):
    """Counter values per block of each kernel. The kernel's totals are these multiplied by `blocks`."""

    blocks: NDArray[np.int64]  # 0 for a kernel that does not use this kind of core.
    cycles: NDArray[np.int64]
    counts: NDArray[np.int64]  # Eight per row, in event order.


def is_cube_primary(op: OpSpec) -> bool:
    return op.core in (OpCoreType.AI_CORE, OpCoreType.MIX_AIC)


class CounterModel:
    """Computes the hardware counters of executions from their durations and their ops' pipe ratios."""

    def __init__(self, catalog: OpTable) -> None:
        self._cube = catalog.build_column(is_cube_primary)
        self._blocks = catalog.build_column(lambda op: op.blocks)
        self._mix_blocks = catalog.build_column(lambda op: op.blocks * op.mix_ratio)
        self._ratios = catalog.build_column(lambda op: (op.vector_ratios, op.cube_ratios))

    def compute_counters(self, tasks: Executions, cube: bool | NDArray[np.bool_]) -> BlockCounters:
        """Return the cube or vector counters of `tasks`. A slowed kernel has more cycles and the same counts."""
        op = tasks["op"]
        blocks = np.where(self._cube[op] == cube, self._blocks[op], self._mix_blocks[op])
        cycles = (tasks["end"] - tasks["start"]) * (_OCCUPANCY * CORE_MHZ / 1000)
        ratios = self._ratios[op, np.asarray(cube, np.intp)]
        counts = ratios * (cycles / tasks["slowdown"])[:, None]
        cycles[tasks["bad_counters"]] = _IMPOSSIBLE_CYCLES
        return BlockCounters(blocks, cycles.astype(np.int64), counts.astype(np.int64))
