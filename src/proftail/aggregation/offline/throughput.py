"""The FLOPs and bytes that a kernel's tensors imply, and their ratio to the chip's peak."""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.label_index import OperandValueCache
from proftail.aggregation.core.names import KernelName
from proftail.parsers.batch import Batch, Ints
from proftail.parsers.tensors import Operands, Tensor

_MATMUL = re.compile("matmul|gemm", re.IGNORECASE)
_FRACTAL = ("FRACTAL_NZ", "FRAC_NZ")

# A size, and the tile size to whose multiple it is padded. Plain tuples, since a job with dynamic shapes has tens of
# thousands of distinct matmuls.
_Dimension = tuple[int, int]
# Operations of one cube core in a cycle, on 16-bit floats: 16 x 16 x 16 products, and their sums.
_PEAK_PER_CYCLE = {"910A": 8192, "910B": 8192}
_HALF_FLOATS = ("FLOAT16", "BF16")
# The backward pass has five products where the forward pass has two.
_ATTENTION = {"FlashAttentionScore": 1.0, "FlashAttentionScoreGrad": 2.5}
_PARTIAL_ACCESS = re.compile(
    "gather|scatter|slice|index|embedding(?<!positionembedding)|cache|paged|incre|infer|grouped|strided|viewcopy|like$",
    re.IGNORECASE,
)


class ThroughputCalculator:
    """Derives FLOPs and bytes from tensor shapes, with a cache for each set of tensors."""

    def __init__(self) -> None:
        self._matmul_flops = OperandValueCache(compute_matmul_flops)
        self._attention_flops = OperandValueCache(compute_attention_flops)
        self._is_half_precision = OperandValueCache(_has_half_floats)

    def compute_sums(
        self, batch: Batch, rows: Ints, names: Sequence[KernelName], op: Ints, group_index: Ints, group_count: int
    ) -> GroupedSums:
        """Return the sums `flops`, `peaked` and `moved` by `group_index`, each with its divisor in `<name>_base`."""
        time, keys, device = batch.duration_ns[rows], batch.operands_key[rows], batch.device
        flops, peak = np.zeros((2, len(rows)))
        is_product, passes, accesses_whole_tensors = np.array([_classify_op_type(name.op_type) for name in names]).T
        if len(op_rows := np.flatnonzero((is_product > 0)[op])):
            flops[op_rows] = self._matmul_flops.get_values(batch, keys[op_rows])
            per_ns = _PEAK_PER_CYCLE.get(device.chip, 0) * device.cube_cores * device.rated_mhz / 1e3
            peak[op_rows] = (
                self._is_half_precision.get_values(batch, keys[op_rows]) * (flops[op_rows] > 0) * time[op_rows] * per_ns
            )
        if len(op_rows := np.flatnonzero((passes > 0)[op])):
            flops[op_rows] = self._attention_flops.get_values(batch, keys[op_rows]) * passes[op[op_rows]]
        moved = (batch.bytes_in[rows] + batch.bytes_out[rows]) * accesses_whole_tensors[op]
        columns = {
            "flops": flops,
            "flops_base": time * (flops > 0),
            "peaked": flops * (peak > 0),
            "peaked_base": peak,
            "moved": moved,
            "moved_base": time * (moved > 0),
        }
        return {name: np.bincount(group_index, values, group_count) for name, values in columns.items()}


@lru_cache(4096)
def _classify_op_type(op_type: str) -> tuple[bool, float, bool]:
    """Return whether `op_type` is a matmul, its attention cost in forward passes, and whether it accesses whole
    tensors.
    """
    return is_matmul(op_type), _ATTENTION.get(op_type, 0.0), not _PARTIAL_ACCESS.search(op_type)


def _has_half_floats(operands: Operands) -> float:
    return float(all(tensor.dtype.removeprefix("DT_") in _HALF_FLOATS for tensor in operands[:2]))


@lru_cache(4096)
def is_matmul(op_type: str) -> bool:
    """Return whether `op_type` is a matmul. Grouped ones are excluded: their shapes omit how many rows are selected."""
    return bool(_MATMUL.search(op_type)) and "grouped" not in op_type.lower()


def compute_attention_flops(operands: Operands) -> int:
    """Return `4 * batch * heads * queries * keys * width`, ignoring any mask, or 0 if the shapes are ambiguous.

    The profiler does not record the layout. The softmax statistics have a fixed layout, which gives the batch, heads
    and queries; with those, the query's shape determines the layout.
    """
    statistics = [t.shape for t in operands if t.dtype == "FLOAT" and t.shape[3:] == (8,)]
    if len(operands) < 3 or not statistics:
        return 0
    (batch, heads, queries, _), query, key = statistics[-1], operands[0].shape, operands[1].shape
    leading: list[tuple[tuple[int, ...], int]]
    leading = [((batch, heads, queries), 2), ((batch, queries, heads), 1)]  # BNSD and BSND.
    leading += [((batch, queries), 1), ((queries, batch), 0)]  # BSH and SBH.
    axes = [axis for start, axis in leading if query[:-1] == start and len(key) == len(query)]
    lengths = {key[axis] for axis in axes}
    if len(lengths) > 1:  # Two layouts fit, as with one query and a batch of one.
        return 0
    return max(4 * prod(query) * lengths.pop(), 0) if lengths else 0


def compute_matmul_flops(operands: Operands) -> int:
    """Return `2 * batch * m * n * k` for the first two inputs and the first output, or 0 if they form no product.

    The profiler does not record transposition, so the output's shape determines it. A size that only fractal tensors
    give includes their padding.
    """
    tensors = [t for t in operands if not t.is_output][:2] + [t for t in operands if t.is_output][:1]
    matrices = [_get_matrix_dimensions(t) for t in tensors if len(t.shape) >= 2 and min(t.shape) >= 1]
    if len(matrices) < 3:
        return 0
    (batch_of_a, a), (_, b), (batch_of_c, (rows, columns)) = matrices
    # A grouped product has a weight matrix for each expert, and each row is multiplied by only one.
    batch = max(batch_of_a, batch_of_c)
    for m, k_of_a in (a, a[::-1]):
        for k_of_b, n in (b, b[::-1]):
            if size := _match_dimensions(m, rows) * _match_dimensions(n, columns) * _match_dimensions(k_of_a, k_of_b):
                return 2 * batch * size
    return 0


def _get_matrix_dimensions(tensor: Tensor) -> tuple[int, tuple[_Dimension, _Dimension]]:
    """Return the number of matrices in `tensor`, and their row and column dimensions."""
    shape = tensor.shape
    if len(shape) >= 4 and tensor.format.startswith(_FRACTAL):
        column_tiles, row_tiles, height, width = shape[-4:]
        return prod(shape[:-4]), ((row_tiles * height, height), (column_tiles * width, width))
    return prod(shape[:-2]), ((shape[-2], 1), (shape[-1], 1))


def _match_dimensions(first: _Dimension, second: _Dimension) -> int:
    """Return the unpadded size of two dimensions, or 0 if padding cannot explain their difference."""
    (small, _), (large, tile) = (first, second) if first <= second else (second, first)
    return small if large - small < tile else 0
