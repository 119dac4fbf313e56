"""Builds batches from names and times only, without tensors or counters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from proftail.parsers.batch import UNKNOWN, Batch, DeviceInfo, Op


def create_plain_batch(
    device: DeviceInfo,
    ops: Sequence[Op] = (),
    op: ArrayLike = (),
    start_ns: ArrayLike = (),
    duration_ns: ArrayLike = (),
    horizon_ns: int = 0,
    cells: Callable[[], Mapping[str, Sequence[str]]] = dict,
    **extra_fields: Any,
) -> Batch:
    """Return a batch with default values in the optional columns. `extra_fields` override other fields of `Batch`."""
    index, start, duration = (np.asarray(column, np.int64) for column in (op, start_ns, duration_ns))
    zeros = np.zeros_like(index)
    defaults: dict[str, Any] = dict.fromkeys(("blocks", "bytes_in", "bytes_out"), zeros)
    defaults |= {"operands_key": zeros.view(np.uint64), "operands": lambda _: ()}
    defaults |= dict.fromkeys(
        ("stream", "task_id", "launch_ns", "step"), np.broadcast_to(np.int64(UNKNOWN), len(index))
    )
    return Batch(device, ops, index, start, duration, cells=cells, horizon_ns=horizon_ns, **defaults | extra_fields)
