"""A device's executions in order of start, as a table of five integer columns."""

import re
from enum import IntFlag
from functools import lru_cache

import numpy as np

from proftail.aggregation.core.names import KernelName, NamedOps
from proftail.parsers.batch import Batch, ExecutionKind, Ints, Mask
from proftail.parsers.columnar.table import ColumnTable, IntColumn

KEY_MASK = (1 << 53) - 1  # The bits of a token that contain its name's key.


class KernelTrait(IntFlag):
    """What a kernel's name implies about its position in a step. The values are stored, as the high bits of a token."""

    NO_KERNEL = 1 << 53
    STEP_KERNEL = 1 << 54  # The user configured it as the step kernel.
    EMBEDDING = 1 << 55
    ATTENTION = 1 << 56
    BACKWARD = 1 << 57
    OPTIMIZER = 1 << 58


_TRAITS = {
    trait: re.compile(pattern, re.IGNORECASE)
    for trait, pattern in {
        KernelTrait.EMBEDDING: r"^(aclnn)?embedding(_|$)",
        KernelTrait.ATTENTION: r"attention|attn|(?<!log)softmax(?!cross)",
        KernelTrait.BACKWARD: r"grad(?!ient)|backward",
        KernelTrait.OPTIMIZER: r"adam(?!ard)|lamb(?!da)|sgd|momentum|rmsprop|adagrad|addcdiv",
    }.items()
}


class ExecutionTable(ColumnTable):
    """Executions with their times in nanoseconds."""

    start = IntColumn()
    end = IntColumn()
    launch = IntColumn()
    token = IntColumn()  # Its name's key and traits.
    task_key = IntColumn(
        stored_key="place"
    )  # Its stream and task id, which graph replays preserve. Negative if unknown.

    def get_identifiers(self, stored_key: str) -> Ints:
        """Return `token` or `task_key`, whichever is stored under `stored_key`."""
        return self.token if stored_key == "token" else self.task_key

    def has_trait(self, trait: KernelTrait) -> Mask:
        mask: Mask = self.token & int(trait) != 0
        return mask


def compute_tokens(named: NamedOps, step_kernel: str = "") -> Ints:
    """Return the token of each op of `named`. `step_kernel` is a normalized name, a raw name or an op type."""
    traits = np.array(list(map(_detect_traits, named.names)), np.int64)
    if step_kernel:
        pairs = zip(named.names, named.ops, strict=True)
        is_step_kernel = [step_kernel in (name.kernel, name.op_type, op.name) for name, op in pairs]
        traits |= np.array(is_step_kernel, np.int64) * int(KernelTrait.STEP_KERNEL)
    traits[named.kinds != int(ExecutionKind.KERNEL)] = int(KernelTrait.NO_KERNEL)
    return named.keys.view(np.int64) | traits


def build_execution_table(batch: Batch, token: Ints) -> ExecutionTable:
    """Return the rows of `batch` in its order, with each row's `token`."""
    return ExecutionTable.from_columns(
        len(token),
        start=batch.start_ns,
        end=batch.start_ns + batch.duration_ns,
        launch=batch.launch_ns,
        token=token,
        task_key=batch.stream << 32 | batch.task_id,
    )


def sort_by_start(rows: ExecutionTable) -> ExecutionTable:
    start = rows.start
    return rows if (start[1:] >= start[:-1]).all() else rows[np.argsort(start, kind="stable")]


@lru_cache(32_768)
def _detect_traits(name: KernelName) -> int:
    texts = name.kernel, name.op_type
    return sum(int(trait) for trait, pattern in _TRAITS.items() if any(map(pattern.search, texts)))
