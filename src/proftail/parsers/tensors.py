"""An operator's tensors: their data types, sizes and text in the vendor's format."""

from typing import NamedTuple

NOT_AVAILABLE = "N/A"


class Tensor(NamedTuple):
    is_output: bool
    format: str
    dtype: str
    shape: tuple[int, ...]


Operands = tuple[Tensor, ...]

OPERAND_COLUMNS = (
    "Input Shapes",
    "Input Data Types",
    "Input Formats",
    "Output Shapes",
    "Output Data Types",
    "Output Formats",
)

_NAMES_BY_BITS = {
    1: "UINT1",
    2: "INT2 UINT2",
    4: "INT4 FLOAT4_E2M1 FLOAT4_E1M2 HIFLOAT4",
    6: "FLOAT6_E3M2 FLOAT6_E2M3",
    8: "INT8 UINT8 BOOL QINT8 QUINT8 DUAL_SUB_INT8 DUAL_SUB_UINT8 HIFLOAT8 HIF8 FLOAT8_E5M2 "
    "FLOAT8_E4M3FN FLOAT8_E8M0 FP8E4M3 FP8E5M2 FP8E8M0",
    16: "FLOAT16 FP16 BF16 BFP16 INT16 UINT16 QINT16 QUINT16",
    32: "FLOAT FLOAT32 FP32 INT INT32 UINT UINT32 QINT32 COMPLEX32 HIFLOAT4_SCALE",
    64: "DOUBLE FLOAT64 FP64 INT64 UINT64 COMPLEX64 COMPLEX",
    128: "COMPLEX128 INT128",
}
_BITS = {name: bits for bits, names in _NAMES_BY_BITS.items() for name in names.split()}


def get_element_bits(dtype: str) -> int:
    """Return the element size in bits of a tensor or communication `dtype`, or 0 if it has no fixed size."""
    return _BITS.get(dtype.removeprefix("DT_").removesuffix("_"), 0)


def format_operand_cells(operands: Operands) -> tuple[str, ...]:
    """Return the values of `OPERAND_COLUMNS`, with the vendor's extra quotes around shapes."""
    cells: list[str] = []
    for is_output in (False, True):
        tensors = [tensor for tensor in operands if tensor.is_output == is_output]
        if not tensors:
            cells += [NOT_AVAILABLE] * 3
            continue
        shapes = ";".join(",".join(map(str, tensor.shape)) for tensor in tensors)
        cells += [
            f'"{shapes}"',
            ";".join(tensor.dtype for tensor in tensors),
            ";".join(tensor.format for tensor in tensors),
        ]
    return tuple(cells)
