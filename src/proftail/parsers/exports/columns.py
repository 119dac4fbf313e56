"""The columns of an export, under the names that the current `op_summary` gives them."""

from collections.abc import Sequence

from proftail.parsers.batch import Batch, Ints
from proftail.parsers.tensors import NOT_AVAILABLE, OPERAND_COLUMNS
from proftail.parsers.text.csv_reader import normalize_column_name

DEVICE = "Device_id"
STEP = "Step Id"
MODEL = "Model ID"
STREAM = "Stream ID"
TASK = "Task ID"
NAME = "Op Name"
OP_TYPE = "OP Type"
TASK_TYPE = "Task Type"
START = "Task Start Time(us)"
DURATION = "Task Duration(us)"
WAIT = "Task Wait Time(us)"
BLOCKS = "Block Num"
MIX_BLOCKS = "Mix Block Num"
CONTEXT = "Context ID"

FORMATS = ("Input Formats", "Output Formats")
REQUIRED = (NAME, START, DURATION)
INTEGER_COLUMNS = (DEVICE, STEP, MODEL, TASK, STREAM, BLOCKS, MIX_BLOCKS, CONTEXT)
TEXTS = (NAME, OP_TYPE, "OP State", TASK_TYPE, "HF32 Eligible", *OPERAND_COLUMNS)

FIXED = (
    *(DEVICE, MODEL, TASK, STREAM, NAME, OP_TYPE, "OP State", TASK_TYPE),
    *(START, DURATION, WAIT, BLOCKS, MIX_BLOCKS, "HF32 Eligible", *OPERAND_COLUMNS, CONTEXT),
)
_NAMES_BY_KEY = {normalize_column_name(name): name for name in (*FIXED, STEP)} | {
    "name": NAME,
    "type": OP_TYPE,
    "accelerator_core": TASK_TYPE,
    "start_time(us)": START,
    "duration(us)": DURATION,
    "wait_time(us)": WAIT,
    "block_dim": BLOCKS,
    "mix_block_dim": MIX_BLOCKS,
}


def get_current_name(key: str) -> str:
    """Return the current column name for a header `key`. Counter columns are lower case, except for their units."""
    return _NAMES_BY_KEY.get(key) or key.replace("(gb/s)", "(GB/s)").replace("(kb)", "(KB)")


def get_column_indexes(keys: Sequence[str]) -> dict[str, int]:
    """Return the index of the first occurrence of each column, by its current name."""
    indexes: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key:
            indexes.setdefault(get_current_name(key), index)
    return indexes


def has_required_columns(keys: Sequence[str]) -> bool:
    return get_column_indexes(keys).keys() >= set(REQUIRED)


def is_noncritical(key: str) -> bool:
    """Return whether a wrong value in column `key` cannot affect any kernel's call count or time."""
    return get_current_name(key) not in (*REQUIRED, DEVICE, OP_TYPE, TASK_TYPE)


def sort_in_vendor_order(names: Sequence[str]) -> list[str]:
    """Return the columns that `dump` prints for an export: the device is always present and the step is last."""
    present = dict.fromkeys([DEVICE, *names])
    extra_names = [name for name in present if name not in FIXED and name != STEP]
    return [name for name in FIXED if name in present] + extra_names + [STEP] * (STEP in present)


def format_batch_cells(batch: Batch) -> dict[str, Sequence[str]]:
    """Format the columns of `batch` as `op_summary` cells, for a source that has no such cells itself."""
    ops = [batch.ops[op] for op in batch.op.tolist()]
    return {
        DEVICE: [str(batch.device.id)] * len(ops),
        STREAM: [str(stream) if stream >= 0 else NOT_AVAILABLE for stream in batch.stream.tolist()],
        NAME: [op.name or NOT_AVAILABLE for op in ops],
        OP_TYPE: [op.op_type or NOT_AVAILABLE for op in ops],
        TASK_TYPE: [op.task_type or NOT_AVAILABLE for op in ops],
        START: [f"{start}\t" for start in _format_microseconds(batch.start_ns)],
        DURATION: _format_microseconds(batch.duration_ns),
    }


def strip_format_prefixes(formats: Sequence[str]) -> list[str]:
    """Remove the prefix that older exporters write: `FORMAT_ND` becomes `ND`."""
    return [cell.replace("FORMAT_", "") for cell in formats]


def _format_microseconds(nanoseconds: Ints) -> list[str]:
    return [f"{value // 1000}.{value % 1000:03d}" for value in nanoseconds.tolist()]
