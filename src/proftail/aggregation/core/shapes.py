"""A source-independent identity for the tensors of a call, and its text forms."""

from typing import NamedTuple

from proftail.aggregation.core.names import compute_digest, sanitize_label
from proftail.parsers.tensors import Operands

_MAX_LISTED_TENSORS = 16

_TensorList = tuple[tuple[str, str], ...]


class OperandShapes(NamedTuple):
    """Each tensor's dtype and sizes. Formats are excluded, since a rewritten kernel may use other ones."""

    inputs: _TensorList = ()
    outputs: _TensorList = ()

    @classmethod
    def from_operands(cls, operands: Operands) -> OperandShapes:
        sides: tuple[list[tuple[str, str]], ...] = [], []
        for is_output, _, dtype, sizes in operands:
            sides[is_output].append((dtype, ",".join(map(str, sizes))))
        return cls(*map(tuple, sides))

    def format_inline(self) -> str:
        """Return text such as `FLOAT16[32,1024] FLOAT16[1024,64] -> FLOAT16[32,64]`; empty without tensors."""
        inputs, outputs = ([f"{t.removeprefix('DT_')}[{n}]" for t, n in side] for side in self)
        return " ".join([*inputs, "->", *outputs] if outputs else inputs)

    def format_tensor_lists(self) -> list[str]:
        """Return the text of the inputs and that of the outputs, each with one tensor per line."""
        return [
            "\n".join(sanitize_label(f"{dtype}[{sizes}]") for dtype, sizes in side[:_MAX_LISTED_TENSORS])
            + f"\nand {len(side) - _MAX_LISTED_TENSORS} more" * (len(side) > _MAX_LISTED_TENSORS)
            for side in self
        ]

    def compute_signature_label(self, kernel: str, blocks: int) -> str:
        """Return a short hash of the shapes, `kernel` and `blocks` that is equal across hosts and sources."""
        parts = (f"{n} {dtype} {sizes}" for n, side in enumerate(self) for dtype, sizes in side)
        return compute_digest(kernel, str(blocks), *parts).hex()[:10]
