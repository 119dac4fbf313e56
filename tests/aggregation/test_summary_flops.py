import pytest

from proftail.aggregation.offline.throughput import compute_attention_flops, compute_matmul_flops
from proftail.parsers.tensors import Tensor


def build_tensor(shape, is_output=False):
    """Return a FLOAT16 tensor, in the fractal format if `shape` is a list."""
    return Tensor(is_output, "FRACTAL_NZ" if isinstance(shape, list) else "ND", "FLOAT16", tuple(shape))


@pytest.mark.parametrize(
    ("a", "b", "c", "products"),
    [
        ((3, 5), (5, 7), (3, 7), 3 * 5 * 7),
        ((5, 3), (7, 5), (3, 7), 3 * 5 * 7),
        ((4, 3, 5), (5, 7), (4, 3, 7), 4 * 3 * 5 * 7),
        ((3, 5), (2, 4, 5, 7), (2, 4, 3, 7), 8 * 3 * 5 * 7),
        ((100, 5), (8, 5, 7), (100, 7), 100 * 5 * 7),  # Eight experts share the rows.
        ((3, 20), [3, 2, 16, 16], (3, 40), 3 * 20 * 40),  # Padded to 32 by 48.
        ([2, 1, 16, 16], [3, 2, 16, 16], [3, 1, 16, 16], 16 * 32 * 48),
        ((3, 5), (6, 7), (3, 7), 0),
        ((3, -1), (-1, 7), (3, 7), 0),
        ((5,), (5, 7), (7,), 0),
    ],
)
def test_matmul_has_two_flops_per_product(a, b, c, products):
    bias = build_tensor((7,))
    assert (
        compute_matmul_flops((build_tensor(a), build_tensor(b), bias, build_tensor(c, is_output=True))) == 2 * products
    )


def test_matmul_without_output_has_zero_flops():
    assert compute_matmul_flops((build_tensor((3, 3)),) * 3) == 0


@pytest.mark.parametrize(
    ("query", "key", "flops"),
    [
        ((2, 4, 100, 64), (2, 1, 300, 64), 4 * 2 * 4 * 100 * 300 * 64),
        ((2, 100, 4, 64), (2, 300, 1, 64), 4 * 2 * 4 * 100 * 300 * 64),
        ((2, 100, 256), (2, 300, 64), 4 * 2 * 4 * 100 * 300 * 64),
        ((100, 2, 256), (300, 2, 64), 4 * 2 * 4 * 100 * 300 * 64),
        ((200, 4, 64), (600, 1, 64), 0),  # Packed sequences, whose lengths are tensor values.
    ],
)
def test_attention_flops_by_layout(query, key, flops):
    statistics = Tensor(True, "ND", "FLOAT", (2, 4, 100, 8))
    assert compute_attention_flops((build_tensor(query), build_tensor(key), build_tensor(key), statistics)) == flops
