"""The ops of a multi-host job, and the order in which each pipeline stage runs them in a step."""

import enum
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from proftail.simulator.cluster.groups import DATA, EXPERT, PIPELINE, TENSOR, WORLD
from proftail.simulator.cluster.job import ClusterJob
from proftail.simulator.cluster.links import LinkMode, build_link_parts
from proftail.simulator.collectives import create_collective
from proftail.simulator.kernels import generate_expert_kernels, generate_kernels
from proftail.simulator.op_catalog import OpTable
from proftail.simulator.ops import OpSpec, RuntimeTaskType, SimulatedOpKind

TOKEN_ALIGNMENT = 16  # An execution's `shape` is its token count divided by this.
MAX_TOKEN_COUNT = 1 << 18
_KERNEL_FAMILY_COUNT = 24
_GAP_NS = 2000
_ELEMENTS_PER_TOKEN = 1024
_PARAMETERS_PER_LAYER = 32 << 20
_SYNCHRONIZE, _COPY_INPUT = "synchronize", "copy_input"
INPUT_COPY_INDEX = 1  # In every step program.


class Direction(enum.Flag):
    """What a rank does in a point-to-point collective."""

    SEND = enum.auto()
    RECEIVE = enum.auto()


class CollectiveCall(NamedTuple):
    """A collective in a step program, with `elements + elements_per_token * tokens` FP16 elements."""

    name: str
    role: str
    elements: int = 0
    elements_per_token: int = 0
    peer_stage: int | None = None  # Set only for point-to-point collectives, as is `direction`.
    direction: Direction = Direction.SEND


# A kernel's op type, the key of a control task, or a collective.
type Instruction = str | CollectiveCall

_TENSOR_REDUCE = CollectiveCall("hcom_allReduce_", TENSOR, elements_per_token=_ELEMENTS_PER_TOKEN)
_EXPERT_EXCHANGE = CollectiveCall("hcom_alltoall_", EXPERT, elements_per_token=_ELEMENTS_PER_TOKEN)
_ATTENTION = ("MatMulV2", "RotaryPositionEmbedding", "FlashAttentionScore", "MatMulV2")
_DENSE_MLP = ("MatMulV2", "SwiGlu", "MatMulV2")
_EXPERT_MLP = ("GroupedMatmul", "GroupedMatmul")
_COLLECTIVE_NAMES = ("allReduce", "reduceScatter", "allGather", "alltoall", "batchSendRecv", "send", "receive")


class ClusterCatalog(OpTable):
    """The ops of all multi-host jobs. A collective has one op for each `LinkMode`, with consecutive indexes."""

    def __init__(self) -> None:
        kernels = generate_kernels(_KERNEL_FAMILY_COUNT)
        matmul = next(op for op in kernels if op.op_type == "MatMulV2")
        kernels += [
            replace(op, token_ns=matmul.token_ns) for op in generate_expert_kernels() if op.data_dependency == "routing"
        ]
        self.ops = kernels
        self.op_indexes = {op.op_type: index for index, op in enumerate(kernels)}
        self.op_indexes[_SYNCHRONIZE] = self._add_op(
            OpSpec(kind=SimulatedOpKind.CONTROL, runtime=RuntimeTaskType.EVENT_RECORD)
        )
        self.op_indexes[_COPY_INPUT] = self._add_op(
            OpSpec(kind=SimulatedOpKind.CONTROL, runtime=RuntimeTaskType.MEMCPY_ASYNC)
        )
        self.parts = {}
        for name in (f"hcom_{verb}_" for verb in _COLLECTIVE_NAMES):
            variants = {mode: self._add_op(create_collective(name, 0)) for mode in LinkMode}
            self.op_indexes[name] = min(variants.values())
            for mode, index in variants.items():
                self.parts[index] = [(self._add_op(part.op), part) for part in build_link_parts(name, mode)]
        self.kind = self.build_column(lambda op: op.kind)
        self.tokens = np.arange(0, MAX_TOKEN_COUNT + 1, TOKEN_ALIGNMENT)
        self.gap_ns = _GAP_NS
        self.task_counts = np.array([len(self.get_tasks(op)) for op in range(len(self.ops))])


def build_step_program(job: ClusterJob, stage: int, layer_count: int) -> list[Instruction]:
    """Return one step of `stage`: the 1F1B schedule, a sharded optimizer update, and an all-reduce over all ranks."""
    forward, backward = (_build_layer(job, repeat_count) * layer_count for repeat_count in (1, 2))
    if stage == 0:
        forward.insert(0, "GatherV2")
    if stage == job.pipeline_parallel - 1:
        forward += ["MatMulV2", "SoftmaxV2"]

    def build_exchange(peer_stage: int, direction: Direction) -> list[Instruction]:
        """Return the point-to-point calls with `peer_stage` in `direction`, or none if there is no such stage."""
        if peer_stage not in range(job.pipeline_parallel):
            return []
        call = CollectiveCall("hcom_batchSendRecv_", PIPELINE, 0, _ELEMENTS_PER_TOKEN, peer_stage, direction)
        if job.point_to_point == "batched":
            return [call]
        # The earlier stage sends first and the later stage receives first, which prevents a deadlock.
        directions = sorted(direction, key=lambda item: item.value, reverse=peer_stage < stage)
        return [call._replace(name=f"hcom_{item.name}_".lower(), direction=item) for item in directions]

    send, receive = Direction.SEND, Direction.RECEIVE
    warmup_count = min(job.pipeline_parallel - stage - 1, job.microbatch_count)
    program: list[Instruction] = [_SYNCHRONIZE, _COPY_INPUT]
    program += (build_exchange(stage - 1, receive) + forward + build_exchange(stage + 1, send)) * warmup_count
    if steady_count := job.microbatch_count - warmup_count:
        microbatch = forward + build_exchange(stage + 1, send | receive) + backward
        program += build_exchange(stage - 1, receive)
        program += (microbatch + build_exchange(stage - 1, send | receive)) * (steady_count - 1)
        program += microbatch + build_exchange(stage - 1, send)
    program += (build_exchange(stage + 1, receive) + backward + build_exchange(stage - 1, send)) * warmup_count

    parameter_count = _PARAMETERS_PER_LAYER * layer_count
    update: list[Instruction] = ["ApplyAdamW"] * layer_count
    if job.data_parallel > 1:
        update.insert(0, CollectiveCall("hcom_reduceScatter_", DATA, parameter_count))
        update.append(CollectiveCall("hcom_allGather_", DATA, parameter_count))
    return [*program, "Cast", *update, "ReduceSum", CollectiveCall("hcom_allReduce_", WORLD, job.rank_count)]


def _build_layer(job: ClusterJob, repeat_count: int) -> list[Instruction]:
    """Return one pass through a layer. `repeat_count` is 2 for a backward pass, which has twice the work."""
    reduction = [_TENSOR_REDUCE] * (job.tensor_parallel > 1)
    mlp: list[Instruction] = [*_DENSE_MLP * repeat_count]
    if job.expert_parallel > 1:
        mlp = ["MoeInitRouting", _EXPERT_EXCHANGE, *_EXPERT_MLP * repeat_count, _EXPERT_EXCHANGE, "Mul"]
    return ["RmsNorm", *_ATTENTION * repeat_count, *reduction, "Add", "RmsNorm", *mlp, *reduction, "Add"]
