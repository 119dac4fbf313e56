"""The ops that a simulated device runs: kernels, control tasks and collectives."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

TOKENS = 0  # Placeholder for a tensor's first dimension, the token count, which differs between shapes.
CUBE_CORES = 24
VECTOR_CORES = 48


class SimulatedOpKind(enum.IntEnum):
    KERNEL = 0
    CONTROL = 1
    COLLECTIVE = 2
    UNATTRIBUTED = 3  # A kernel whose host records were lost. No reader can name it.
    COLLECTIVE_PART = 4  # A collective's own kernel. It has records, but is not counted as an execution.


class RuntimeTaskType(enum.IntEnum):
    """Task types of `task_track`, named as in the type dictionary."""

    KERNEL_AICORE = 0
    KERNEL_AICPU = 1
    EVENT_RECORD = 2
    EVENT_WAIT = 3
    MEMCPY_ASYNC = 5
    MODEL_EXECUTE = 13
    NOTIFY_WAIT = 14
    NOTIFY_RECORD = 15
    RDMA_DB_SEND = 25
    PROFILING_ENABLE = 64
    PROFILING_DISABLE = 65
    KERNEL_AIVEC = 66
    FLIP_TASK = 98
    KERNEL_MIX_AIC = 108
    KERNEL_MIX_AIV = 109


class OpCoreType(enum.IntEnum):
    """Task types of an operator's description, named as in the vendor's output."""

    AI_CORE = 0
    AI_CPU = 1
    AI_VECTOR_CORE = 2
    MIX_AIC = 4
    MIX_AIV = 5
    COMMUNICATION = 9


class TensorDtype(enum.IntEnum):
    FLOAT = 0
    FLOAT16 = 1
    INT64 = 9
    DT_BF16 = 27

    @property
    def size(self) -> int:
        return {TensorDtype.FLOAT: 4, TensorDtype.INT64: 8}.get(self, 2)


class TensorFormat(enum.IntEnum):
    ND = 2
    FRACTAL_NZ = 29


@dataclass(frozen=True)
class TensorSpec:
    is_output: bool
    dims: tuple[int, ...]
    dtype: TensorDtype = TensorDtype.DT_BF16
    format: TensorFormat = TensorFormat.ND

    def get_shape(self, tokens: int) -> tuple[int, ...]:
        return tuple(dim or tokens for dim in self.dims)

    def get_size_bytes(self, tokens: int) -> int:
        """Return the size in bytes for `tokens` tokens."""
        return math.prod(self.get_shape(tokens)) * self.dtype.size


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """An op with one raw name. Its fault-free duration is `fixed_ns + tokens * token_ns`, before noise."""

    kind: SimulatedOpKind = SimulatedOpKind.KERNEL
    name: str = ""  # The vendor's Op Name.
    label: str = ""  # The stable name that metrics should carry.
    op_type: str = ""
    binary: str = ""
    runtime: RuntimeTaskType
    core: OpCoreType | None = None
    blocks: int = 0
    mix_ratio: int = 0  # Blocks on the secondary core type per block on the primary one.
    tensors: tuple[TensorSpec, ...] = ()
    elements: int = 0  # Of a collective, all FP16.
    recorded: bool = True  # Whether it has host records.
    is_synchronizing: bool = False  # It ends on all devices together, after the last has reached it.
    data_dependency: Literal["", "context", "routing"] = ""  # The tensor values that its work depends on.
    calls_per_step: int = 1
    fixed_ns: float = 1500.0
    token_ns: float = 0.0
    log_sigma: float = 0.03  # The standard deviation of the logarithm of its duration.
    cube_ratios: tuple[float, ...] = (0.0,) * 8  # Counts per cycle, in the order of the events.
    vector_ratios: tuple[float, ...] = (0.0,) * 8

    @property
    def task_type(self) -> str:
        return "" if self.core is None else self.core.name

    @property
    def binary_label(self) -> str:
        """The stable label for a source that provides only `binary`."""
        return self.label if self.binary == self.name else self.op_type


@functools.lru_cache(maxsize=1 << 14)
def hash_name(text: str) -> int:
    """Return the key of `text` in the profiler's name dictionary, or 0 for an empty name."""
    upper = lower = 0
    for byte in text.encode():
        upper = (upper * 29 + byte) & 0xFFFFFFFF
        lower = (lower * 131 + byte) & 0xFFFFFFFF
    return upper << 32 | lower


def get_op_indexes(executions: NDArray[np.void]) -> NDArray[np.int64]:
    """Return the `op` field of `executions`. mypy needs minutes for such a field access inside an array index."""
    op_indexes: NDArray[np.int64] = executions["op"]
    return op_indexes
