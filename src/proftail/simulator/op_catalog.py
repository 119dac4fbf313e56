"""A job's ops, their shapes and their execution order within a step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.collectives import CollectivePart, create_collective, expand_collective
from proftail.simulator.job import Job
from proftail.simulator.kernels import generate_expert_kernels, generate_kernels
from proftail.simulator.ops import OpCoreType, OpSpec, RuntimeTaskType, SimulatedOpKind

# Shapes cycle through small, medium and large. These are their relative sizes and their probabilities.
RELATIVE_SIZES = np.array([1, 4, 16])
DEFAULT_SHAPE_MIX = np.array([0.7, 0.25, 0.05])
SHIFTED_SHAPE_MIX = np.array([0.07, 0.2, 0.73])

COMPUTE_SHARE, TRANSFER_SHARE, GAP_SHARE = 0.8, 0.1, 0.1  # Fractions of a fault-free step.
_COLLECTIVES = ("hcom_allGather_", "hcom_reduceScatter_", "hcom_allGather_", "hcom_allReduce_")
_LAYERS_PER_COLLECTIVE = 2  # Mixture-of-experts layers.
_SIDE_STREAM_INTERVAL = 24


class OpTable:
    """A job's ops and shapes, as the record encoders use them."""

    ops: list[OpSpec]
    kind: NDArray[Any]  # Of each op.
    # Maps a collective's op index to its parts and their op indexes.
    parts: dict[int, list[tuple[int, CollectivePart]]]
    tokens: NDArray[Any]  # Of each shape.
    gap_ns: float  # The mean gap between tasks. The shortest is half of it.

    def _add_op(self, op: OpSpec) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def get_tasks(self, op: int) -> list[tuple[int, CollectivePart]]:
        """Return the tasks of `op` with their op indexes: a collective's parts, or else the op itself."""
        return self.parts.get(op) or [(op, CollectivePart(self.ops[op]))]

    def build_column(self, field: Callable[[OpSpec], Any], dtype: Any = None) -> NDArray[Any]:
        """Return `field(op)` for every op, as an array to index with the executions' `op`."""
        return np.array([field(op) for op in self.ops], dtype)


class OpCatalog(OpTable):
    """The deterministic part of a job: its ops, shapes and step program.

    An execution indexes `ops` by its `op` and `tokens` by its `shape`. `program` lists the ops of one step in order and
    ends in a collective. Where `side_stream` is 1 or 2, the kernel runs on that secondary stream, concurrently with the
    next task.
    """

    def __init__(self, job: Job) -> None:
        self.ops = generate_kernels(job.kernels)
        calls = [op.calls_per_step for op in self.ops]
        order = np.random.default_rng(0).permutation(np.repeat(np.arange(len(calls)), calls))
        segments = np.array_split(order, len(_COLLECTIVES))
        if job.experts:
            layer = [self._add_op(op) for op in generate_expert_kernels()]
            segments = [_insert_expert_layers(segment, layer) for segment in segments]
        kernels = np.concatenate(segments)
        step_ns = len(kernels) / job.kernel_rate * 1e9
        self.tokens = self._compute_token_counts(kernels, COMPUTE_SHARE * step_ns, job.shapes)
        self.program = self._build_program(job, segments, TRANSFER_SHARE * step_ns)
        self.gap_ns = GAP_SHARE * step_ns / len(self.program)

        # Successive steps cycle through these first tasks. Unless the job is tidy, two of them have no host records.
        event = OpSpec(kind=SimulatedOpKind.CONTROL, runtime=RuntimeTaskType.EVENT_RECORD, recorded=False)
        kernel = OpSpec(
            kind=SimulatedOpKind.UNATTRIBUTED,
            runtime=RuntimeTaskType.KERNEL_AIVEC,
            core=OpCoreType.AI_VECTOR_CORE,
            recorded=False,
        )
        recorded_ops = [self.program[0]] * 3
        unrecorded_ops = [] if job.tidy else [self._add_op(kernel), *recorded_ops, self._add_op(event)]
        self.first_ops = np.array(unrecorded_ops + recorded_ops)

        self.parts = {
            index: [(self._add_op(part.op), part) for part in expand_collective(op, job.expansion)]
            for index, op in enumerate(list(self.ops))
            if op.kind == SimulatedOpKind.COLLECTIVE
        }
        self.kind = self.build_column(lambda op: op.kind)
        self.side_stream = np.zeros(len(self.program), np.int64)
        if not job.tidy:
            self._assign_side_streams()

    def _compute_token_counts(self, kernels: NDArray[Any], total_ns: float, shapes: int) -> NDArray[Any]:
        """Return each shape's token count, scaled so that `kernels` take about `total_ns` per step."""
        fixed, per_token = self.build_column(lambda op: (op.fixed_ns, op.token_ns))[kernels].sum(axis=0)
        mean_size = RELATIVE_SIZES[:shapes] @ DEFAULT_SHAPE_MIX[:shapes] / DEFAULT_SHAPE_MIX[:shapes].sum()
        smallest = (total_ns - fixed) / per_token / mean_size
        size_cycle, size = np.divmod(np.arange(shapes), 3)
        tokens: NDArray[np.int64] = max(round(smallest / 4), 1) * 4 * RELATIVE_SIZES[size]
        return tokens + np.where(size_cycle, 4 * size_cycle + size + 1, 0)  # Distinct modulo 4.

    def _build_program(self, job: Job, segments: list[NDArray[Any]], transfer_ns: float) -> NDArray[np.int64]:
        """Return the step program: `segments` with control tasks around each and a collective after each."""

        def add_control_op(runtime: RuntimeTaskType) -> list[int]:
            return [self._add_op(OpSpec(kind=SimulatedOpKind.CONTROL, runtime=runtime))]

        op_groups: list[Any] = [
            add_control_op(RuntimeTaskType.MODEL_EXECUTE if job.graph else RuntimeTaskType.MEMCPY_ASYNC)
        ]
        wait, record = add_control_op(RuntimeTaskType.EVENT_WAIT), add_control_op(RuntimeTaskType.EVENT_RECORD)
        if not job.tidy:
            op_groups.insert(0, record)
        collective_ns = max(transfer_ns / len(_COLLECTIVES), 4000)
        for name, segment in zip(_COLLECTIVES, segments, strict=True):
            has_overlap = not job.tidy and name == "hcom_reduceScatter_"  # Its last kernel overlaps it.
            before, after = np.split(segment, [len(segment) - has_overlap])
            op_groups += [wait, before, record, after, [self._add_op(create_collective(name, collective_ns))]]
        return np.concatenate(op_groups)

    def _assign_side_streams(self) -> None:
        """Move some kernels to secondary streams, so that they overlap the next task."""
        kind = self.kind[self.program]
        is_independent = (kind == SimulatedOpKind.KERNEL) & ~self.build_column(lambda op: op.is_synchronizing)[
            self.program
        ]
        before_collective = is_independent & np.roll(kind == SimulatedOpKind.COLLECTIVE, -1)
        index = np.arange(len(is_independent))
        is_selected = (
            is_independent & np.roll(is_independent & ~before_collective, -1) & (index % _SIDE_STREAM_INTERVAL == 9)
        )
        self.side_stream[is_selected] = 1 + index[is_selected] // _SIDE_STREAM_INTERVAL % 2
        self.side_stream[before_collective] = 1

    def format_shapes(self, op: int, shape: int, *, outputs: bool = False) -> str:
        """Return the vendor's `Input Shapes` or `Output Shapes` without quotes, or "" if there are no tensors."""
        tokens = int(self.tokens[shape])
        tensors = (tensor for tensor in self.ops[op].tensors if tensor.is_output == outputs)
        return ";".join(",".join(map(str, tensor.get_shape(tokens))) for tensor in tensors)


def _insert_expert_layers(segment: NDArray[Any], layer: list[int]) -> NDArray[Any]:
    first, *others = np.array_split(segment, _LAYERS_PER_COLLECTIVE + 1)
    return np.concatenate([first, *(np.r_[layer, other] for other in others)])


_get_cached_catalog = functools.lru_cache(maxsize=8)(OpCatalog)
_MODEL_FIELDS = ("kernels", "shapes", "kernel_rate", "graph", "expansion", "experts", "tidy")


def get_catalog(job: Job) -> OpCatalog:
    """Return the catalog of `job`. It is cached and shared between jobs of the same model: do not mutate it."""
    return _get_cached_catalog(Job(**{name: getattr(job, name) for name in _MODEL_FIELDS}))
