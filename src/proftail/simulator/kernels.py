"""Generates the kernels of a transformer-like model: names, tensors, costs and pipe ratios."""

import hashlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from proftail.simulator.ops import (
    CUBE_CORES,
    TOKENS,
    VECTOR_CORES,
    OpCoreType,
    OpSpec,
    RuntimeTaskType,
    TensorDtype,
    TensorFormat,
    TensorSpec,
)

_FLOP_PER_NS = 220_000
_BYTES_PER_NS = 900

# Op type, category and calls per step. The most expensive come first, so that a small model has them.
_FAMILIES = (
    ("MatMulV2", "matmul", 96),
    ("Add", "binary", 64),
    ("FlashAttentionScore", "attention", 16),
    ("RmsNorm", "unary", 32),
    ("TopKV2", "cpu", 1),
    ("Cast", "unary", 48),
    ("Mul", "binary", 32),
    ("BatchMatMulV2", "matmul", 16),
    ("SwiGlu", "unary", 16),
    ("ApplyAdamW", "optimizer", 8),
    ("Transpose", "unary", 32),
    ("RotaryPositionEmbedding", "binary", 16),
    ("MoeInitRouting", "routing", 4),
    ("SoftmaxV2", "unary", 8),
    ("GatherV2", "binary", 4),
    ("ConcatD", "binary", 16),
    ("Slice", "unary", 16),
    ("ReduceSum", "unary", 8),
    ("RealDiv", "binary", 8),
    ("Gelu", "unary", 8),
    ("LayerNormV3", "unary", 4),
    ("BroadcastTo", "unary", 8),
    ("Sub", "binary", 4),
    ("ZerosLike", "unary", 4),
)
_APIS = ("Inplace", "Foreach", "Fused", "Grouped", "Quant", "Masked", "Scaled", "Batched")

# Kernels whose raw names are not stable: label, op type, category and the raw names.
_UNSTABLE_NAMES = (
    ("Mul", "Mul", "binary", ("Mul70", "Mul71", "Mul112")),
    ("Cast", "Cast", "unary", ("trans_Cast_143", "trans_Cast_7")),
    ("MatMulV2", "MatMulV2", "matmul", ("model/layers.0/MatMul_1", "model/layers.1/MatMul_1")),
    ("triton_poi_fused_add_mul", "", "binary", ("{label}_0", "{label}_12")),
    ("triton_red_fused_sum", "", "unary", ("{label}_3",)),
    ("PagedCacheUpdate", "", "direct", ("{label}_{digest}_high_performance_2100",)),
)

_CORES = {
    "matmul": (OpCoreType.AI_CORE, RuntimeTaskType.KERNEL_AICORE, CUBE_CORES, 0),
    "attention": (OpCoreType.MIX_AIC, RuntimeTaskType.KERNEL_MIX_AIC, CUBE_CORES, 2),
    "routing": (OpCoreType.MIX_AIV, RuntimeTaskType.KERNEL_MIX_AIV, 8, 1),
    "cpu": (OpCoreType.AI_CPU, RuntimeTaskType.KERNEL_AICPU, 0, 0),
}
_VECTOR = (OpCoreType.AI_VECTOR_CORE, RuntimeTaskType.KERNEL_AIVEC, VECTOR_CORES, 0)

# Counts per cycle. Cube: MAC (two events), scalar, MTE1, MTE2, fixpipe, icache requests, misses.
_MATMUL = (0.84, 0.02, 0.25, 0.55, 0.72, 0.12, 0.05, 0.0002)
_MIXED_CUBE = (0.42, 0.01, 0.45, 0.3, 0.5, 0.3, 0.08, 0.001)
# Vector: vector, MAC, scalar, MTE1, MTE2, MTE3, icache requests, misses.
_VECTOR_BOUND = (0.85, 0.0, 0.2, 0.0, 0.35, 0.2, 0.04, 0.0004)
_MEMORY_BOUND = (0.15, 0.0, 0.1, 0.0, 0.86, 0.4, 0.02, 0.0004)
_SCALAR_BOUND = (0.08, 0.0, 0.85, 0.0, 0.15, 0.05, 0.2, 0.01)
_VECTOR_RATIOS = {"binary": _MEMORY_BOUND, "optimizer": _MEMORY_BOUND, "routing": _SCALAR_BOUND}


def generate_kernels(label_count: int) -> list[OpSpec]:
    """Return kernels with `label_count` distinct stable labels. A shorter list is a prefix of a longer one."""
    numbers = itertools.count()
    return [
        _populate_op(op, category, next(numbers))
        for category, ops in itertools.islice(_generate_named_ops(), label_count)
        for op in ops
    ]


def generate_expert_kernels() -> list[OpSpec]:
    """Return the kernels of a mixture-of-experts layer, in execution order."""

    def create_kernel(op_type: str, category: str) -> OpSpec:
        name = f"aclnn{op_type}_{op_type}_{op_type}"
        return _populate_op(_create_named_op(name, name, op_type), category, 0)

    attention = create_kernel("FusedInferAttentionScore", "attention")
    experts = create_kernel("GroupedMatmul", "matmul")
    dispatch, combine = (
        replace(create_kernel(f"MoeDistribute{verb}V2", "routing"), is_synchronizing=True, log_sigma=0.05)
        for verb in ("Dispatch", "Combine")
    )
    return [
        replace(attention, token_ns=5 * attention.token_ns, data_dependency="context"),
        dispatch,
        replace(experts, token_ns=8 * experts.token_ns, data_dependency="routing"),
        combine,
    ]


def _generate_named_ops() -> Iterator[tuple[str, list[OpSpec]]]:
    """Yield, indefinitely, a category and the ops of one label, with only their names and call counts set."""
    for op_type, category, calls in _FAMILIES:
        unit = "AiCpu" if category == "cpu" else "AiCore"
        name = f"aclnn{op_type}_{op_type}{unit}_{op_type}"
        yield category, [replace(_create_named_op(name, name, op_type), calls_per_step=calls)]
    for label, op_type, category, patterns in _UNSTABLE_NAMES:
        names = [pattern.format(label=label, digest=_compute_digest(label)) for pattern in patterns]
        yield category, [_create_named_op(name, label, op_type) for name in names]
    for version in itertools.count(1):
        for api, (op_type, category, _) in itertools.product(_APIS, _FAMILIES):
            if category != "cpu":
                suffix = f"V{version}" if version > 1 else ""
                name = f"aclnn{api}{op_type}{suffix}_{op_type}AiCore_{op_type}"
                yield category, [_create_named_op(name, name, op_type)]


def _create_named_op(name: str, label: str, op_type: str) -> OpSpec:
    """Return an op with only its names set. Without `op_type`, its binary and its type are both `name`."""
    binary = f"{op_type}_{_compute_digest(name)}_high_performance_0" if op_type else name
    return OpSpec(name=name, label=label, op_type=op_type or name, binary=binary, runtime=RuntimeTaskType.KERNEL_AIVEC)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _populate_op(op: OpSpec, category: str, number: int) -> OpSpec:
    """Return `op` with the tensors, cores, costs and pipe ratios of `category`, seeded by `number`."""
    rng = random.Random(number)
    # A distinct width gives ops that share a label different signatures.
    width = 4096 if number < len(_FAMILIES) else 512 + 16 * (number % 256)
    tensors = _create_tensors(category, width)
    core, runtime, blocks, mix_ratio = _CORES.get(category, _VECTOR)
    token_ns = sum(tensor.get_size_bytes(2) - tensor.get_size_bytes(1) for tensor in tensors) / _BYTES_PER_NS
    if category in ("matmul", "attention"):
        token_ns = 2 * width * 4096 / _FLOP_PER_NS
    cube = _MATMUL if category == "matmul" else _MIXED_CUBE
    vector = _VECTOR_RATIOS.get(category, _VECTOR_BOUND)
    return replace(
        op,
        binary=op.op_type if category == "cpu" else op.binary,
        core=core,
        runtime=runtime,
        blocks=blocks,
        mix_ratio=mix_ratio,
        tensors=tensors,
        fixed_ns=12_000.0 if category == "direct" else op.fixed_ns,
        token_ns=token_ns * rng.uniform(1.0, 1.3),
        # The time of expert routing depends on the data, not only on the shape.
        log_sigma=0.25 if category == "routing" else rng.uniform(0.015, 0.05),
        cube_ratios=tuple(ratio * rng.uniform(0.97, 1.03) for ratio in cube),
        vector_ratios=tuple(ratio * rng.uniform(0.97, 1.03) for ratio in vector),
    )


def _create_tensors(category: str, width: int) -> tuple[TensorSpec, ...]:
    """Return the input and output tensors of a kernel of `category` whose hidden dimension is `width`."""
    rows = TensorSpec(False, (TOKENS, width))
    result = TensorSpec(True, (TOKENS, width))
    if category == "matmul":
        weights = TensorSpec(False, (width, 4096))
        return rows, weights, TensorSpec(True, (TOKENS, 4096))
    if category == "attention":
        heads = TensorSpec(False, (TOKENS, width // 16, 16), TensorDtype.FLOAT16)
        mask = TensorSpec(False, (128, 128, 16, 16), TensorDtype.FLOAT16, TensorFormat.FRACTAL_NZ)
        statistics = TensorSpec(True, (TOKENS, 8), TensorDtype.FLOAT)
        return heads, heads, heads, mask, statistics, statistics, replace(heads, is_output=True)
    if category == "optimizer":
        state, scalar = replace(rows, dtype=TensorDtype.FLOAT), TensorSpec(False, (), TensorDtype.FLOAT)
        return *[state] * 3, *[scalar] * 5, rows, *[replace(state, is_output=True)] * 3
    if category in ("routing", "cpu"):
        return rows, TensorSpec(False, (TOKENS, 8), TensorDtype.INT64), result
    return {"unary": (rows, result), "binary": (rows, rows, result), "direct": ()}[category]
