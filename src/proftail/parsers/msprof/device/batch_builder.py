"""Converts joined rows to a `Batch` for aggregation, with text in the vendor's format for `dump`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import UNKNOWN, Batch, ExecutionKind, Ints, Op
from proftail.parsers.msprof.chips.base import CONTEXT_BITS, WHOLE_TASK, Chip, get_context_id
from proftail.parsers.msprof.device.auxiliary_streams import FrequencyHistory
from proftail.parsers.msprof.device.executions import JoinedRows
from proftail.parsers.msprof.device.pmu_join import CounterSums
from proftail.parsers.msprof.device.pmu_metrics import ExecutionSizes, PmuMetricCalculator
from proftail.parsers.msprof.device.steps import DeviceStepTracker, StepSpans
from proftail.parsers.msprof.framing import count_dropped
from proftail.parsers.msprof.host.op_registry import OpDescription
from proftail.parsers.msprof.layouts import NONE
from proftail.parsers.msprof.metadata import DeviceSetup, RunSetup
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.plain_batch import create_plain_batch
from proftail.parsers.tensors import NOT_AVAILABLE, OPERAND_COLUMNS, format_operand_cells

_COLUMNS = (
    *("Device_id", "Model ID", "Task ID", "Stream ID", "Op Name", "OP Type", "OP State"),
    *("Task Type", "Task Start Time(us)", "Task Duration(us)", "Task Wait Time(us)"),
    *("Block Num", "Mix Block Num", "HF32 Eligible", *OPERAND_COLUMNS, "Context ID"),
)
_MIX_COLUMNS = ("Mix Block Num", "Context ID")
STEP_COLUMN = "Step Id"


def get_base_columns(chip: Chip) -> list[str]:
    return [name for name in _COLUMNS if chip.has_mix_columns or name not in _MIX_COLUMNS]


def _format_microseconds(nanoseconds: Ints) -> list[str]:
    return [f"{value // 1000}.{value % 1000:03d}" for value in nanoseconds.tolist()]


@dataclass(frozen=True)
class DeviceBatchBuilder:
    """Builds the batches of one device."""

    run: RunSetup
    setup: DeviceSetup
    pmu_metrics: PmuMetricCalculator
    context: RunContext
    frequencies: FrequencyHistory
    steps: DeviceStepTracker

    def build_execution_batch(
        self, rows: JoinedRows, sums: CounterSums | None, count_drops: bool, output: ParserOutput
    ) -> Batch:
        """Return a batch of `rows`, without those that the vendor's table omits. `count_drops` counts the omitted
        rows.
        """
        clock = self.setup.clock
        numbers, op = self.context.descriptions.factorize_ids(rows.op)
        descriptions = [self.context.descriptions.get_description(number) for number in numbers]
        is_listed = np.array([description.is_listed for description in descriptions], np.bool_)[op]
        is_after_start = clock.to_unix_ns(rows.end) >= clock.start_unix_ns
        if count_drops:
            # A collective's kernels do not count as dropped, because the collective includes their time.
            count_dropped(~is_listed & (rows.collective == 0), "not_in_vendor_table", output)
            count_dropped(is_listed & ~is_after_start, "before_start", output)
        is_included = is_listed & is_after_start
        return self._build_batch(
            rows[is_included], descriptions, op[is_included], sums and sums.select_rows(is_included), output
        )

    def build_step_batch(self, spans: StepSpans) -> Batch:
        start, end = spans.times
        ops = [Op(ExecutionKind.STEP, "step")]
        return create_plain_batch(self.setup.device, ops, start * 0, start, end - start, step=spans.number)

    def _build_batch(
        self,
        rows: JoinedRows,
        descriptions: Sequence[OpDescription],
        op: Ints,
        sums: CounterSums | None,
        output: ParserOutput,
    ) -> Batch:
        """Return `rows` as a `Batch` with Unix times, steps and the counters in `sums`. `op` indexes `descriptions`.
        Count impossible counters as dropped in `output`.
        """
        # A corrupt clock can give negative times.
        start_ns = np.maximum(self.setup.clock.to_unix_ns(rows.start), 0)
        execution_sizes = ExecutionSizes.from_columns(
            len(rows),
            duration_ns=self.setup.clock.get_duration_ns(rows.start, rows.end),
            blocks=rows.blocks & NONE,
            mix_blocks=rows.blocks >> 32,
        )
        is_single_task = rows.replay == 0  # A collective consists of many tasks.
        launch_ns = np.where(rows.time, self.setup.clock.host_to_unix_ns(rows.time), UNKNOWN)
        step = (
            self.steps.get_step_numbers(start_ns, launch_ns)
            if len(self.steps.spans)
            else np.full(len(start_ns), UNKNOWN)
        )
        counters = None
        if sums and (has_counters := sums.primary_core >= 0).any():
            sums = self.pmu_metrics.clear_unknown_blocks(sums, execution_sizes)
            is_impossible = self.pmu_metrics.is_impossible(sums, execution_sizes)
            count_dropped(is_impossible, "impossible_counters", output)
            counters = self.pmu_metrics.compute_counters(sums, execution_sizes, has_counters & ~is_impossible)

        collective_ids = transfers = None
        if not is_single_task.all():
            group_keys = self.context.descriptions.table.group[rows.op]
            collective_ids = np.column_stack([group_keys, rows.number, rows.replay])
            if self.context.links:
                op_names = [description.op.name for description in descriptions]
                transfers = self.context.links.pop_transfers(rows, op_names, op, self.setup.clock)

        def get_cells() -> Mapping[str, Sequence[str]]:
            """Return the rows' text cells by column name, including the counter and step columns."""
            text = self._format_cells(rows, [descriptions[index] for index in op.tolist()], start_ns, execution_sizes)
            if sums:
                mhz = self.frequencies.get_mhz(sums.end, self.setup.device.rated_mhz)
                text.update(self.pmu_metrics.format_cells(sums, execution_sizes, mhz))
            if len(step):
                text[STEP_COLUMN] = [NOT_AVAILABLE if n == UNKNOWN else str(n) for n in step.tolist()]
            return text

        return Batch(
            device=self.setup.device,
            ops=[description.op for description in descriptions],
            op=op,
            start_ns=start_ns,
            duration_ns=execution_sizes.duration_ns,
            blocks=execution_sizes.blocks,
            operands_key=rows.operands.view(np.uint64),
            bytes_in=rows.sizes[0],
            bytes_out=rows.sizes[1],
            operands=self.context.operands.get_tensors,
            cells=get_cells,
            horizon_ns=0,
            counters=counters,
            stream=np.where(is_single_task, rows.stream, UNKNOWN),
            task_id=np.where(is_single_task, rows.key >> CONTEXT_BITS & self.run.chip.task_id_mask, UNKNOWN),
            launch_ns=launch_ns,
            step=step,
            clock_anchor_ns=self.setup.clock.anchor_unix_ns,
            collective_ids=collective_ids,
            transfers=transfers,
        )

    def _format_cells(
        self, rows: JoinedRows, descriptions: Sequence[OpDescription], start_ns: Ints, execution_sizes: ExecutionSizes
    ) -> dict[str, Sequence[str]]:
        """Return the cells of the chip's base columns for `rows`, in the vendor's format. `descriptions` has one item
        per row.
        """
        chip, context = self.run.chip, get_context_id(rows.key)
        numbers = {
            "Model ID": rows.model,
            "Task ID": rows.key >> CONTEXT_BITS & chip.task_id_mask,
            "Stream ID": rows.stream,
            "Block Num": execution_sizes.blocks,
            "Mix Block Num": execution_sizes.mix_blocks,
        }
        cells = {name: list(map(str, values.tolist())) for name, values in numbers.items()}
        cells["Context ID"] = [NOT_AVAILABLE if c == WHOLE_TASK else str(c) for c in context.tolist()]
        cells["Device_id"] = [str(self.setup.device.id)] * len(rows)
        cells["Op Name"] = [description.op.name for description in descriptions]
        cells["Task Start Time(us)"] = _format_microseconds(start_ns)
        cells["Task Duration(us)"] = _format_microseconds(execution_sizes.duration_ns)
        for index, name in enumerate(("OP Type", "OP State", "Task Type", "HF32 Eligible")):
            cells[name] = [description.cells[index] for description in descriptions]
        keys = rows.operands.tolist()
        tensors = {key: format_operand_cells(self.context.operands.get_tensors(key)) for key in set(keys)}
        for index, name in enumerate(OPERAND_COLUMNS):
            cells[name] = [tensors[key][index] for key in keys]
        for row in np.flatnonzero(rows.replay).tolist():
            op = descriptions[row].op
            cells["Op Name"][row] = f"{op.name}_{op.group}_{rows.number[row]}_{rows.replay[row]}"
            for name in ("Task ID", "Stream ID", *_MIX_COLUMNS):
                cells[name][row] = NOT_AVAILABLE
        return {name: cells[name] for name in get_base_columns(chip) if name in cells}
