"""Builds Arrow record batches of executions, sorted by start time within each device, in bounded memory."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from proftail.aggregation.core.collectives.lookup import WaitLookup
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import Consumer
from proftail.aggregation.core.counters import divide_or_nan
from proftail.aggregation.core.device_totals import KIND_NAMES
from proftail.aggregation.core.names import KernelNameNormalizer, NamedOps
from proftail.aggregation.core.run_analyzer import StepRow, find_step_numbers
from proftail.common.escaping import escape_control_characters
from proftail.exporters.reports.dump import EXPORTED_KINDS
from proftail.exporters.reports.reorder_buffer import ReorderBuffer
from proftail.parsers.batch import Batch, CounterKey, ExecutionKind, Ints
from proftail.parsers.tensors import NOT_AVAILABLE, OPERAND_COLUMNS, format_operand_cells

_STRING, _INT64 = pa.string(), pa.int64()
_OPERAND_COLUMN_NAMES = [f"{s}_{what}" for s in ("input", "output") for what in ("shapes", "dtypes", "formats")]
_COLUMN_TYPES = {
    "run": _STRING,
    **dict.fromkeys(("rank", "device", "stream", "task_id", "step"), _INT64),
    "step_inferred": pa.bool_(),
    **dict.fromkeys(("kind", "name", "kernel", "op_type", "task_type"), _STRING),
    **dict.fromkeys(("start_ns", "duration_ns", "launch_ns", "blocks"), _INT64),
    **dict.fromkeys(_OPERAND_COLUMN_NAMES, _STRING),
    **dict.fromkeys(("input_bytes", "output_bytes"), _INT64),
    **dict.fromkeys(("group", "group_name"), _STRING),
    **dict.fromkeys(("sequence_number", "replay_number", "wait_ns"), _INT64),
}
_COUNTER_UNITS = {"pipe": "ratio", "bandwidth": "bytes_per_second", "cache_hit": "hit_ratio"}


def _get_counter_column_name(counter_key: CounterKey) -> str:
    family, core, name = counter_key
    if not name:
        return family if core == "cube" else f"{core}_{family}"
    return f"{core}_{name}_{_COUNTER_UNITS.get(family, family)}"


class ArrowBatchBuilder(Consumer):
    """Converts the executions of `kinds` to Arrow. A value that the source lacks is null.

    `steps` has all steps, by run path and device id. `counter_keys` become columns, and `warnings` schema metadata.
    """

    def __init__(
        self,
        normalizer: KernelNameNormalizer,
        steps: Mapping[str, Mapping[int, Sequence[StepRow]]],
        counter_keys: Iterable[CounterKey] = (),
        warnings: Sequence[str] = (),
        kinds: Collection[ExecutionKind] = EXPORTED_KINDS,
        waits: WaitLookup | None = None,
    ) -> None:
        self._waits = waits or WaitLookup()
        self._normalizer, self._steps = normalizer, steps
        self._run_path = ""
        self._output_batches: list[pa.RecordBatch] = []
        self._counter_keys = sorted(counter_keys)
        self._kinds = list(map(int, kinds))
        counters = {_get_counter_column_name(counter_key): pa.float64() for counter_key in self._counter_keys}
        self.schema = pa.schema(_COLUMN_TYPES | counters, {"warnings": json.dumps(warnings)})
        self._buffers: dict[int, ReorderBuffer[pa.Table]] = defaultdict(
            lambda: ReorderBuffer(self.schema.empty_table(), pa.concat_tables)
        )

    def start_run(self, origin: RunOrigin) -> None:
        self._run_path = origin.path

    def add_batch(self, batch: Batch) -> None:
        """Buffer the rows of `batch` that have a selected kind, and queue those before its horizon as sorted record
        batches.
        """
        named, steps = (
            self._normalizer.normalize_batch(batch),
            self._steps.get(self._run_path, {}).get(batch.device.id, ()),
        )
        rows = np.flatnonzero(np.isin(named.kinds, self._kinds)[named.index])
        columns = _build_columns(self._run_path, batch, named, rows, steps)
        columns += self._build_collective_columns(batch, named, rows)
        for counter_key in self._counter_keys:
            pair = (batch.counters or {}).get(counter_key)
            values = divide_or_nan(*pair)[rows] if pair else np.full(len(rows), np.nan)
            columns.append(pa.array(values, from_pandas=True))
        buffer = self._buffers[batch.device.id]
        buffer.add_rows(pa.Table.from_arrays(columns, schema=self.schema), batch.start_ns[rows])
        self._output_batches += buffer.release_rows(batch.horizon_ns).to_batches()

    def _build_collective_columns(self, batch: Batch, named: NamedOps, rows: Ints) -> list[pa.Array]:
        """Return the group, group name, sequence, replay and wait columns of `rows`, with nulls where they do not
        apply.
        """
        op = named.index[rows]
        group_names = self._waits.get_group_names(self._run_path, batch.device.id)
        ids = np.zeros((len(rows), 3), np.int64) if batch.collective_ids is None else batch.collective_ids[rows]
        has_id = (named.kinds[op] == int(ExecutionKind.COLLECTIVE)) & ids.any(axis=1)
        return [
            _build_string_array((item.group or NOT_AVAILABLE for item in named.ops), op),
            _build_string_array((group_names.get(item.group, NOT_AVAILABLE) for item in named.ops), op),
            *(pa.array(ids[:, column], mask=~has_id) for column in (1, 2)),
            _build_int_array(self._waits.get_waits_ns(self._run_path, batch)[rows], 0),
        ]

    def finish_run(self) -> None:
        for device_id in sorted(self._buffers):
            self._output_batches += self._buffers.pop(device_id).release_rows().to_batches()

    def drain_batches(self) -> list[pa.RecordBatch]:
        """Remove and return the rows whose order is final."""
        output_batches, self._output_batches = self._output_batches, []
        return [record_batch for record_batch in output_batches if len(record_batch)]


def _build_columns(
    run_path: str, batch: Batch, named: NamedOps, rows: Ints, steps: Sequence[StepRow]
) -> list[pa.Array]:
    """Return the arrays of `_COLUMN_TYPES` for the `rows` of `batch`."""
    op_index, start_ns = named.index[rows], batch.start_ns[rows]
    step = np.where(batch.step[rows] >= 0, batch.step[rows], find_step_numbers(steps, start_ns))
    inferred = np.full(len(rows), bool(steps) and steps[0].inferred)
    keys, operand_index = np.unique(batch.operands_key[rows], return_inverse=True)
    operands = [format_operand_cells(batch.operands(key) if key else ()) for key in keys.tolist()]
    return [
        pa.repeat(pa.scalar(escape_control_characters(run_path)), len(rows)),
        *(pa.repeat(pa.scalar(n, _INT64), len(rows)) for n in (batch.device.rank, batch.device.id)),
        *(_build_int_array(values, 0) for values in (batch.stream[rows], batch.task_id[rows], step)),
        pa.array(inferred, mask=step < 0),
        _build_string_array((KIND_NAMES[ExecutionKind(kind)] for kind in named.kinds.tolist()), op_index),
        _build_string_array((op_info.name or op_info.binary for op_info in named.ops), op_index),
        *(_build_string_array((name[part] for name in named.names), op_index) for part in range(3)),
        _build_int_array(start_ns, 1),
        pa.array(batch.duration_ns[rows]),
        *(_build_int_array(values[rows], 1) for values in (batch.launch_ns, batch.blocks)),
        *(
            _build_string_array((cells[n].strip('"') for cells in operands), operand_index)
            for n in range(len(OPERAND_COLUMNS))
        ),
        *(_build_int_array(values[rows], 1) for values in (batch.bytes_in, batch.bytes_out)),
    ]


def _build_int_array(values: Ints, min_valid: int) -> pa.Array:
    """Return `values` as an Arrow array in which those below `min_valid` are null."""
    return pa.array(values, mask=values < min_valid)


def _build_string_array(dictionary: Iterable[str], index: Ints) -> pa.Array:
    """Return `dictionary[index]` as an Arrow array, with control characters escaped and unavailable values null."""
    return pa.array(
        [None if text == NOT_AVAILABLE else escape_control_characters(text) for text in dictionary], _STRING
    ).take(index)
