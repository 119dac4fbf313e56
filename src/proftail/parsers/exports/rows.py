"""Converts the typed columns of an export to batches."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from proftail.parsers.batch import UNKNOWN, Batch, DeviceInfo, ExecutionKind, Floats, Ints, Op
from proftail.parsers.exports import columns
from proftail.parsers.exports.counters import Quotients
from proftail.parsers.exports.operands import parse_operands, summarize_operands
from proftail.parsers.exports.table import ExportColumns, convert_percentage
from proftail.parsers.roles import PYPTO_PREFIX, classify_op
from proftail.parsers.tensors import NOT_AVAILABLE, OPERAND_COLUMNS, Operands
from proftail.parsers.text.csv_values import is_placeholder, normalize_number

TEXT_COLUMNS = (columns.NAME, columns.OP_TYPE, columns.TASK_TYPE, columns.CONTEXT, *OPERAND_COLUMNS)

_NO_MODEL = 2**32 - 1  # The model id of an eager task.
_COMMUNICATION = ("COMMUNICATION", "HCCL")
_COMPUTE = ("AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AIC", "MIX_AIV")
_PER_CALL_SUFFIX = re.compile(r"_(\d{1,3})_(\d+)(?:_(\d+))?$")  # Group, count and, in most versions, replay.
_SUMMARY_LABEL = re.compile(r"(?:grand |sub)?totals?:?|(?:合计|总计|汇总|小计)\W?|.*\ufffd.*", re.IGNORECASE)
NEGATIVE_DURATION = f"{columns.DURATION}: a negative number is not a duration"
TOTAL_ROW = "total_row"  # The drop reason.
TOTAL_ROW_MESSAGE = "ignored a spreadsheet's row of totals"


def build_op(name: str, op_type: str, task_type: str) -> Op | None:
    """Return the `Op` for a row's name, op type and task type, or None for a control task."""
    task_type = task_type.upper()
    if task_type in _COMMUNICATION:
        if name.endswith(("AivKernel", "AicpuKernel")):
            return Op(ExecutionKind.COLLECTIVE_PART, name, op_type, "COMMUNICATION")
        return build_collective_op(name, op_type)
    if name:
        return classify_op(Op(ExecutionKind.KERNEL, name, op_type, task_type))
    return Op(ExecutionKind.UNATTRIBUTED, "", op_type, task_type) if task_type in _COMPUTE else None


def build_collective_op(name: str, op_type: str) -> Op:
    """Return the `Op` of a collective, with the per-call suffix removed from `name` and the group taken from it."""
    suffix = _PER_CALL_SUFFIX.search(name, max(0, len(name) - 64))
    stem, group = (name[: suffix.start()], suffix[1]) if suffix else (name, "")
    return Op(ExecutionKind.COLLECTIVE, stem or op_type, op_type, "COMMUNICATION", group=group)


def parse_collective_id(name: str) -> tuple[int, int, int]:
    """Return the row of `Batch.collective_ids` for the collective `name`. It is zeros if `name` has no suffix."""
    suffix = _PER_CALL_SUFFIX.search(name, max(0, len(name) - 64))
    if not suffix:
        return 0, 0, 0
    return 1 + int(suffix[1]), int(suffix[2]) % 2**62, int(suffix[3] or 1) % 2**62


class ExportRows:
    """The rows of `table` with their ops and operands. Each distinct op and operand list is parsed once."""

    def __init__(self, table: ExportColumns) -> None:
        self.table = table
        self.duration_ns = np.rint(table.numbers[columns.DURATION] * 1000).astype(np.int64)
        names, self.op = _find_distinct(table, TEXT_COLUMNS[:3])
        self._infer_pypto_task_types(names)
        ops = [build_op(*row) for row in names]
        self.ops = [op or Op(ExecutionKind.UNATTRIBUTED, "") for op in ops]
        is_collective = [op.kind is ExecutionKind.COLLECTIVE for op in self.ops]
        self._collective_ids: Ints | None = None  # By op.
        if any(is_collective):
            pairs = zip(names, is_collective, strict=True)
            self._collective_ids = np.array([parse_collective_id(row[0] * is_used) for row, is_used in pairs], np.int64)
        model_id = table.get_integer_column(columns.MODEL, UNKNOWN)
        self._is_graph_task = (model_id >= 0) & (model_id < _NO_MODEL)
        self.is_control = np.array([op is None for op in ops], np.bool_)[self.op]
        # A row of totals has no type, and either no start time or a label that is no kernel name.
        # A type cell without a letter, such as `-` or `0`, is a filler.
        has_type = np.array([any(map(str.isalpha, "".join(types))) for _, *types in names], np.bool_)
        is_untyped = (np.array([bool(name) for name, *_ in names], np.bool_) & ~has_type)[self.op]
        has_label = np.array([bool(_SUMMARY_LABEL.fullmatch(name)) for name, *_ in names], np.bool_)[self.op]
        self.is_total = is_untyped & (has_label | table.is_start_missing)
        self.blocks = np.maximum(table.get_integer_column(columns.BLOCKS, 0), 0)
        self.stream, self.task_id, self.step = (
            np.maximum(table.get_integer_column(name, UNKNOWN), UNKNOWN)
            for name in (columns.STREAM, columns.TASK, columns.STEP)
        )
        tensors, index = _find_distinct(table, OPERAND_COLUMNS)
        summary = summarize_operands(tensors)
        self._tensors = dict(zip(summary[:, 0].view(np.uint64).tolist(), tensors, strict=True))
        self._summary = summary[index]

    def build_batch(self, device: DeviceInfo, rows: Ints, counters: Quotients, horizon_ns: int) -> Batch:
        """Return the rows at the indexes `rows` as a batch of `device`. Its text cells are formatted on demand."""
        return Batch(
            device=device,
            ops=self.ops,
            op=self.op[rows],
            start_ns=self.table.start_ns[rows],
            duration_ns=self.duration_ns[rows],
            blocks=self.blocks[rows],
            operands_key=self._summary[rows, 0].view(np.uint64),
            bytes_in=self._summary[rows, 1],
            bytes_out=self._summary[rows, 2],
            operands=self._get_operands,
            cells=lambda: self._format_cells(device, rows),
            horizon_ns=horizon_ns,
            counters=counters or None,
            stream=self.stream[rows],
            task_id=self.task_id[rows],
            launch_ns=np.broadcast_to(np.int64(UNKNOWN), len(rows)),
            step=self.step[rows],
            collective_ids=None if self._collective_ids is None else self._collective_ids[self.op[rows]],
            is_graph_task=self._is_graph_task[rows],
        )

    def select_numbers(self, names: Sequence[str], rows: Ints) -> dict[str, Floats]:
        return {name: self.table.numbers[name][rows] for name in names}

    def _infer_pypto_task_types(self, names: list[tuple[str, ...]]) -> None:
        """Give PyPTO's scheduler tasks the type `AI_CPU`, which a level-0 export omits. Extends `names`.

        Only the kernel of a launch has a context id. Without that column, the task that starts last represents it.
        """
        for index, (name, op_type, task_type) in enumerate(tuple(names)):
            if task_type or not name.startswith(PYPTO_PREFIX):
                continue
            rows = np.flatnonzero(self.op == index)
            if context := self.table.texts.get(columns.CONTEXT):
                schedulers = rows[np.array([not value for value in context.values])[context.codes[rows]]]
            else:
                rows = rows[self.table.start_ns[rows] > 0]
                rows = rows[np.argsort(self.table.start_ns[rows], kind="stable")]
                start_ns = self.table.start_ns[rows]
                schedulers = rows[:-1][start_ns[1:] < (start_ns + self.duration_ns[rows])[:-1]]
            self.op[schedulers] = len(names)
            names.append((name, op_type, "AI_CPU"))

    def _get_operands(self, key: int) -> Operands:
        return parse_operands(self._tensors[key]) if key else ()

    def _format_cells(self, device: DeviceInfo, rows: Ints) -> dict[str, Sequence[str]]:
        """Return the cells of `rows` by column name, in the vendor's column order and number format."""
        raw_cells = self.table.get_raw_cells(rows)
        cells: dict[str, Sequence[str]] = {}
        for name in columns.sort_in_vendor_order(list(raw_cells)):
            if name == columns.DEVICE:
                cells[name] = [str(device.id)] * len(rows)
            elif name in columns.TEXTS:
                cells[name] = [cell.strip() or NOT_AVAILABLE for cell in raw_cells[name]]
            else:
                formatted = {
                    cell: _format_vendor_number(name, cell, self.table.number_style) for cell in set(raw_cells[name])
                }
                cells[name] = [formatted[cell] for cell in raw_cells[name]]
        if columns.TASK_TYPE in cells:
            cells[columns.TASK_TYPE] = [cell.upper() for cell in cells[columns.TASK_TYPE]]
        for name in columns.FORMATS:
            if name in cells:
                cells[name] = columns.strip_format_prefixes(cells[name])
        return cells


def _format_vendor_number(name: str, cell: str, style: str) -> str:
    """Format `cell` of column `name` as the vendor's exporter does."""
    if is_placeholder(cell):
        return NOT_AVAILABLE
    with suppress(ValueError):  # An unrecognised column may contain text.
        cell = convert_percentage(name, cell, style)
        cell = normalize_number(cell, style, name in columns.INTEGER_COLUMNS or name.endswith("cycles"))
    return cell + "\t" if name == columns.START else cell


def _find_distinct(table: ExportColumns, names: Sequence[str]) -> tuple[list[tuple[str, ...]], Ints]:
    """Return the distinct combinations of the text columns `names`, and each row's index among them."""
    texts = [table.get_text_column(name) for name in names]
    combined, size = np.zeros(len(table.row), np.int64), 1
    for text in texts:
        if size * len(text.values) >= 2**62:
            combined, size = np.unique(combined, return_inverse=True)[1], len(combined)
        combined, size = combined * len(text.values) + text.codes, size * len(text.values)
    _, first, index = np.unique(combined, return_index=True, return_inverse=True)
    values = ([text.values[i] for i in text.codes[first].tolist()] for text in texts)
    return list(zip(*values, strict=True)), index
