"""The runtime's records of the operators and tensors inside a captured graph."""

from typing import Any

import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.host.operands import MAX_PIECES, RECORD_WORDS, OperandStore
from proftail.parsers.msprof.layouts import TENSOR_BYTES, TENSORS_PER_RECORD, RecordLayout

_HEADER = layouts.HOST_HEADER
_MAGIC = layouts.HOST_MAGIC.to_bytes(2, "little")
_PIECE_BYTES = TENSORS_PER_RECORD * TENSOR_BYTES
_MAX_RECORD_BYTES = layouts.GRAPH_OP.size + MAX_PIECES * _PIECE_BYTES


GraphOp = dict[str, Any]  # The fields of its layout, and the bytes of its `tensors`.


class GraphOps(ColumnTable):
    model = IntColumn()
    device = IntColumn()
    stream = IntColumn()
    task = IntColumn()
    task_type = IntColumn()
    blocks = IntColumn()  # The mix ratio is in the upper half.
    name = IntColumn()
    op_type = IntColumn()
    op_flag = IntColumn()
    time = IntColumn()
    operands = IntColumn()
    sizes = IntColumn(2)
    claimed = IntColumn()


def _find_layout(data_len: int) -> RecordLayout | None:
    """Return the layout for `data_len`, or None. There is no version field, but the remainders differ by layout."""
    for layout in (layouts.GRAPH_OP, layouts.OLDER_GRAPH_OP):
        tensor_bytes = _HEADER.size + data_len - layout.size
        if 0 <= tensor_bytes <= _MAX_RECORD_BYTES - layout.size and not tensor_bytes % TENSOR_BYTES:
            return layout
    return None


def decode_record(data: bytes, position: int = 0) -> GraphOp | None:
    """Return the record at `position`, or None if it matches no layout or extends beyond `data`."""
    *_, data_len, _ = _HEADER.struct.unpack_from(data, position)
    layout, end = _find_layout(data_len), position + _HEADER.size + data_len
    if layout is None or end > len(data):
        return None
    values = layout.struct.unpack_from(data, position)
    fields = dict(zip(layout.dtype.names or (), values, strict=True))
    if position + layout.size + fields["count"] * TENSOR_BYTES != end:
        return None
    return fields | {"tensors": data[position + layout.size : end]}


def split_variable_records(data: bytes, output: ParserOutput) -> tuple[list[GraphOp], bytes]:
    """Return the complete variable-length records in `data`, and the remaining bytes."""
    ops, position = [], 0
    while position + layouts.OLDER_GRAPH_OP.size <= len(data):
        magic, level, _, _, data_len, _ = _HEADER.struct.unpack_from(data, position)
        end = position + _HEADER.size + data_len
        if magic == layouts.HOST_MAGIC and level == layouts.RUNTIME_LEVEL and _find_layout(data_len):
            if end > len(data):
                break
            if op := decode_record(data, position):
                ops.append(op)
                position = end
                continue
        magic_position = data.find(_MAGIC, position + 1)
        next_position = magic_position if magic_position >= 0 else len(data) - 1
        output.skipped_bytes["damaged"] += next_position - position
        position = next_position
    output.record_count += len(ops)
    return ops, data[position:]


def build_op_table(ops: list[GraphOp], store: OperandStore) -> GraphOps:
    """Return `ops` as a table. Tensors are chunked like those of an eager launch, so that the keys are equal."""
    if not ops:
        return GraphOps()
    names = GraphOps.COLUMN_INDEXES.keys() & ops[0].keys()
    table = GraphOps.from_columns(len(ops), **{n: np.array([op[n] for op in ops], np.uint64) for n in names})
    rows = [row for row, op in enumerate(ops) if op["tensors"]]
    if not rows:
        return table
    pieces: list[bytes] = []
    starts = []
    for row in rows:
        tensors = ops[row]["tensors"]
        starts.append(len(pieces))
        pieces += [tensors[offset : offset + _PIECE_BYTES] for offset in range(0, len(tensors), _PIECE_BYTES)]
    words = np.frombuffer(b"".join(piece.ljust(_PIECE_BYTES, b"\0") for piece in pieces), "<u4")
    counts = np.array([len(piece) // TENSOR_BYTES for piece in pieces])
    keys, sizes = store.add_pieces(words.reshape(-1, RECORD_WORDS), counts)
    table.operands[rows] = store.combine_pieces(keys, np.array(starts))
    table.sizes[:, rows] = np.add.reduceat(sizes, starts, axis=1)
    return table
