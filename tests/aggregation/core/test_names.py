import pytest

from proftail.aggregation.core.names import MAX_LABEL_LENGTH, KernelNameNormalizer, NameRewrite, sanitize_label
from proftail.parsers.batch import ExecutionKind, Op

HASH = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("raw", "source_op_type", "kernel", "op_type"),
    [
        ("aclnnMm_MatMulV3Common_MatMulV3", "MatMulV3", None, "MatMulV3"),
        ("aclnnAdd_AddAiCore_Add", "N/A", None, "Add"),
        (f"Add_{HASH}_high_performance_210000000", "", "Add", "Add"),
        ("triton_poi_fused_add_12", "", "triton_poi_fused_add", "triton_poi_fused_add"),
        ("softmax_kernel_3", "Triton", "softmax_kernel", "Triton"),
        ("Mul70", "Mul", "Mul", "Mul"),
        ("Mul70", "N/A", "Mul", "Mul"),
        ("Conv2D3", "", "Conv2D", "Conv2D"),
        ("trans_Cast_143", "Cast", "Cast", "Cast"),
        ("trans_Cast_143", "", "Cast", "Cast"),
        ("model/layers.7/MatMul", "MatMulV2", "MatMulV2", "MatMulV2"),
        ("Conv2DBackpropFilter9_MemSet", "", "MemSet", "MemSet"),
        ("MatMulV2", "", None, "MatMulV2"),
        ("MatMulV2", "MatMul", None, "MatMul"),
        ("Relu6", "", None, "Relu6"),
        ("fused_l2norm_kernel", "Custom", None, "Custom"),
        ("spmm_aic8_tile256", "", None, "spmm_aic8_tile256"),
        ("N/A", "N/A", "unknown", "unknown"),
    ],
)
def test_stable_names(raw, source_op_type, kernel, op_type):
    name = KernelNameNormalizer().normalize_op(Op(ExecutionKind.KERNEL, raw, source_op_type, "AI_CORE"))
    assert name == (kernel or raw, op_type, "AI_CORE")


def test_the_first_matching_rewrite_replaces_the_built_in_rules():
    normalizer = KernelNameNormalizer([NameRewrite(r"layer(\d+)/.*", r"layer\1"), NameRewrite("layer.*", "never")])
    assert normalizer.normalize_op(Op(ExecutionKind.KERNEL, "layer7/Mul3", "Mul")).kernel == "layer7"
    assert normalizer.normalize_op(Op(ExecutionKind.KERNEL, "a/layer7/Mul3", "Mul")).kernel == "Mul"


def test_truncated_labels_stay_distinct():
    first, second = (sanitize_label("x" * 10_000 + end) for end in "ab")
    assert first != second
    assert len(first) == len(second) == MAX_LABEL_LENGTH


def test_control_codes_and_undecodable_bytes_are_escaped():
    assert sanitize_label("a\x1b[2J\udcff") == r"a\x1b[2J\udcff"
