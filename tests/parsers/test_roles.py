import pytest

from proftail.parsers.batch import ExecutionKind, Op
from proftail.parsers.roles import KernelRole, RoleClassifier, classify_op

HASH = "0123456789abcdef" * 2
NAMES = {
    KernelRole.COLLECTIVE: [
        "allreduceAicpuKernel",
        "AllGatherMatmulMc2AicpuKernel",
        "AivKernel",
        "RunAicpuRpcSrvLaunchV2_allreduce",
        "aiv_all_reduce_bfloat16_t",
        "aiv_all_to_all_vc_half",
        "aiv_all_gather_cn_uint16_t",
        "hccl_aiv_sync",
    ],
    KernelRole.SCHEDULER: ["simpler_aicpu_exec_0123456789abcdef"],
    KernelRole.WAITING: [
        "MoeDistributeDispatch",
        f"MoeDistributeCombineV2_{HASH}_1000",
        "aclnnMoeDistributeDispatchV4_MoeDistributeDispatchV2_MoeDistributeDispatchV2",
        "moe_distribute_combine_add_rms_norm",
        "DispatchFFNCombine",
        "DispatchGmmCombineDecode",
        "MatmulAllReduce",
        "AllGatherMatmulV2",
        "GroupedMatMulAlltoAllv",
        "matmul_reduce_scatter",
        f"sk_667_full_model_start_static_kernel_Cast_{HASH}_end_MoeDistributeCombineV2_{HASH}",
    ],
    KernelRole.EXPERT: ["GroupedMatmul", "GroupedMatmulSwigluQuant", "MoeInitRoutingV3"],
    KernelRole.VARYING: ["FusedInferAttentionScore", "PagedAttentionMaskNdKernel", "paged_attention"],
    KernelRole.STEADY: [
        "MatMulV2",
        "FlashAttentionScore",
        "GatherV2",
        "ReduceAll",
        "aiv_softmax",
        "aiv_scatter_update",
        "aiv_broadcast_add_half",
        "PYPTO_add",
        "model/paged_attention/all_reduce/Cast",
    ],
}


@pytest.mark.parametrize(("role", "name"), [(r, n) for r, names in NAMES.items() for n in names])
def test_role_is_detected_in_any_spelling(role, name):
    assert RoleClassifier().get_role(Op(ExecutionKind.KERNEL, name)) is role


def test_role_is_detected_from_op_type_and_binary():
    assert RoleClassifier().get_role(Op(ExecutionKind.KERNEL, "node7", "MatmulAllReduce")) is KernelRole.WAITING
    assert (
        RoleClassifier().get_role(Op(ExecutionKind.KERNEL, "sk_7_start_Add_end_Mul", "SuperKernel"))
        is KernelRole.VARYING
    )
    assert RoleClassifier().get_role(Op(ExecutionKind.KERNEL, "", binary="aiv_broadcast_half")) is KernelRole.COLLECTIVE


def test_user_patterns_take_precedence():
    roles = RoleClassifier([(KernelRole.WAITING, "my_exchange*"), (KernelRole.STEADY, "Unique")])
    assert roles.get_role(Op(ExecutionKind.KERNEL, "MyExchangeV2")) is KernelRole.WAITING
    assert roles.get_role(Op(ExecutionKind.KERNEL, "Unique")) is KernelRole.STEADY
    assert roles.get_role(Op(ExecutionKind.KERNEL, "UniqueV2")) is KernelRole.VARYING


def test_user_pattern_overrides_a_kind_that_was_inferred_from_the_name():
    op = classify_op(Op(ExecutionKind.KERNEL, "aiv_scatter_half", task_type="AI_VECTOR_CORE"))
    roles = RoleClassifier([(KernelRole.STEADY, "aiv_scatter*")])
    assert RoleClassifier().get_kind_and_role(op)[0] is ExecutionKind.COLLECTIVE_PART
    assert roles.get_kind_and_role(op) == (ExecutionKind.KERNEL, KernelRole.STEADY)
    assert roles.get_kind_and_role(op._replace(task_type="COMMUNICATION"))[0] is ExecutionKind.COLLECTIVE_PART


def test_only_collective_kernels_are_reclassified():
    collective_kernel = Op(ExecutionKind.KERNEL, "allreduceAicpuKernel", task_type="AI_CPU")
    assert classify_op(collective_kernel) == collective_kernel._replace(kind=ExecutionKind.COLLECTIVE_PART)
    for op in (Op(ExecutionKind.KERNEL, "MatmulAllReduce"), Op(ExecutionKind.COLLECTIVE, "AivKernel")):
        assert classify_op(op) == op
