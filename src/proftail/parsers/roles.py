"""Classifies kernels by what their duration depends on. All parsers and regression checks use this table."""

import fnmatch
import re
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

from proftail.parsers.batch import ExecutionKind, Op

PYPTO_PREFIX = "PYPTO_"  # The name prefix of a launch's three tasks: two schedulers and the kernel.
_MAX_MATCH_LENGTH = 1024


class KernelRole(IntEnum):
    """What a kernel's duration depends on. If several roles match, the highest value applies."""

    STEADY = 0  # Equal shapes imply equal work.
    VARYING = 1  # Its work depends on tensor values, as attention's does on the context length.
    EXPERT = 2  # Like VARYING, and routing gives each rank of a step a different amount of work.
    WAITING = 3  # Its time includes waiting for peers, so the slow rank has the shortest.
    COLLECTIVE = 4  # It implements a collective, and does not count as compute.
    SCHEDULER = 5  # It dispatches the work of a concurrent kernel from the AI CPU, as in a PyPTO launch.


_COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll")
# HCCL names a vector-core kernel `aiv_<collective>[_<variant>]_<C data type>`.
_HCCL_AIV_KERNEL = (
    r"aiv(?:allreduce|allgather|reducescatter|alltoall|broadcast|scatter|reduce|send|recv)(?:vc?)?(?:cn)?"
    r"(?:half|float|double|bfloat16t|u?int\d+t|(?:hifloat8|fp8|float8)\w*t)(?:\d*mixaiv)?\Z"
)

# Shell patterns for the op type, name or binary. Matching ignores case and underscores.
ROLE_PATTERNS: dict[KernelRole, tuple[str, ...]] = {
    KernelRole.SCHEDULER: ("simpler_aicpu_*",),
    KernelRole.COLLECTIVE: (
        "*AicpuKernel",
        "*AivKernel",
        "hcomAicpuInit",
        "RunAicpuRpcSrv*",
        "RunAicpuKfc*",
        "hccl_aiv_*",
    ),
    KernelRole.WAITING: (
        "*MoeDistribute*",
        "*MoeDispatchNormal*",
        "*MoeCombineNormal*",
        "*NotifyDispatch*",
        "*Dispatch*Combine*",
        "*FusedDeepMoe*",
        "*MegaMoe*",
        "*DistributeBarrier*",
        "*AttentionToFFN*",
        "*FFNToAttention*",
        # Matmuls, quantisation and norms that are fused with a collective, on either side of it.
        *(f"*{name}*" for name in _COLLECTIVES),
    ),
    KernelRole.EXPERT: (
        "*GroupedMatmul*",
        "*GroupedGemm*",
        "*Moe*Routing*",
        "*MoeToken*Permute*",
        "*DequantSwigluQuant*",
    ),
    KernelRole.VARYING: (
        "*PagedAttention*",
        "*IncreFlashAttention*",
        "*FusedInferAttention*",
        "*FlashAttentionVarLen*",
        "*FlashAttentionUnpadding*",
        "*UnpadFlashAttention*",
        "*SparseFlashAttention*",
        "*MultiLatentAttention*",
        "*LightningIndexer*",
        "*MLAKernel*",
        "*RingMLA*",
        "*NonZero*",
        "*MaskedSelect*",
        "*Unique*",
        "SuperKernel",  # It may contain any of these between the two ops in its name.
    ),
}


def _normalize_name(name: str) -> str:
    return name.replace("_", "").lower()


def _translate_patterns(patterns: Iterable[str]) -> str:
    return "|".join(fnmatch.translate(_normalize_name(pattern)) for pattern in patterns)


type _Rules = list[tuple[KernelRole, re.Pattern[str]]]

_BUILT_IN_RULES: _Rules = [
    (KernelRole.COLLECTIVE, re.compile(_HCCL_AIV_KERNEL)),
    *(
        (role, re.compile(_translate_patterns(patterns)))
        for role, patterns in sorted(ROLE_PATTERNS.items(), reverse=True)
    ),
]


def _match_role(rules: _Rules, op: Op) -> KernelRole | None:
    """Return the role of the first of `rules` that matches the name, op type or binary of `op`."""
    # A graph node's name includes its scopes, which do not describe the node itself.
    names = {op.name.rpartition("/")[2], op.op_type, op.binary}
    texts = [_normalize_name(name[:_MAX_MATCH_LENGTH]) for name in names if name]
    return next((role for role, pattern in rules if any(map(pattern.match, texts))), None)


class RoleClassifier:
    """Assigns roles by the user's `(role, shell pattern)` pairs first, then by the built-in rules."""

    def __init__(self, user_patterns: Iterable[tuple[KernelRole, str]] = ()) -> None:
        self._user_rules = [
            (role, re.compile(_translate_patterns([pattern]))) for role, pattern in sorted(user_patterns, reverse=True)
        ]

    def get_role(self, op: Op) -> KernelRole:
        """Return the role of `op` from the first matching user rule or built-in rule, or else `STEADY`."""
        if (role := _match_role(self._user_rules, op)) is not None:
            return role
        if op.task_type == "AI_CPU" and op.name.startswith(PYPTO_PREFIX):
            return KernelRole.SCHEDULER
        return _match_role(_BUILT_IN_RULES, op) or KernelRole.STEADY

    def get_kind_and_role(self, op: Op) -> tuple[ExecutionKind, KernelRole]:
        """Return the kind and role of `op`. A user's pattern also overrides a kind that `classify_op` assigned."""
        is_inferred_part = op.kind == ExecutionKind.COLLECTIVE_PART and op.task_type != "COMMUNICATION"
        if op.kind != ExecutionKind.KERNEL and not (is_inferred_part and _match_role(self._user_rules, op) is not None):
            return op.kind, KernelRole.STEADY
        role = self.get_role(op)
        return {
            KernelRole.COLLECTIVE: ExecutionKind.COLLECTIVE_PART,
            KernelRole.SCHEDULER: ExecutionKind.SCHEDULER,
        }.get(role, ExecutionKind.KERNEL), role


_get_built_in_role = lru_cache(4096)(RoleClassifier().get_role)


def classify_op(op: Op) -> Op:
    """Return `op`, with the kind `COLLECTIVE_PART` if it is a kernel that implements a collective."""
    if op.kind == ExecutionKind.KERNEL and _get_built_in_role(op) is KernelRole.COLLECTIVE:
        return op._replace(kind=ExecutionKind.COLLECTIVE_PART)
    return op
