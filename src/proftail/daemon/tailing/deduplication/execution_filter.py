"""Adds a read's output to the counts of its run, and removes the executions that are already counted."""

import dataclasses
from collections.abc import Sequence
from zlib import crc32

import numpy as np

from proftail.daemon.tailing.deduplication.coverage import Coverage
from proftail.daemon.tailing.plausibility import mark_placeholders_unattributed
from proftail.daemon.tailing.run import Run
from proftail.daemon.tailing.streams import StreamReadResult
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Batch, ExecutionKind, Ints, Mask
from proftail.parsers.sessions import ROUNDING_NS

_SUB_TASK_DELAY_NS = 5_000  # From a task's start to its sub-task's: under 2 µs in real captures.


def check_plausibility(run: Run, output: ParserOutput, has_fallback: bool, is_fully_read: bool) -> None:
    """Add `output` to the run's statistics, and remove its rows if an export is to be counted instead."""
    plausibility = run.counts.plausibility
    plausibility.add_output(output)
    if has_fallback and plausibility.try_reject(is_fully_read):
        output.batches, output.late_counters, output.host_calls = [], [], []
        for coverage in run.progress.coverage.values():
            coverage.mark_gap()
    elif run.is_raw_data and plausibility.placeholder_count:
        mark_placeholders_unattributed(output)


def count_host_calls(run: Run, output: ParserOutput, other_forms: Sequence[Run]) -> None:
    """Remove from `output` the host calls that this run, or another form of its session, has counted."""
    ledger, other_ledgers = (
        run.host_calls,
        [other.host_calls for other in other_forms if other.id in run.linked_ids],
    )
    output.host_calls = [
        ledger.remove_counted(calls, other_ledgers, not run.progress.earlier_coverage) for calls in output.host_calls
    ]


def count_executions(run: Run, result: StreamReadResult, sources: Sequence[Run]) -> None:
    """Count `result` and remove its duplicate rows. `sources` have counted executions of the same session."""
    output = result.output
    run.counts.add_result(result)
    run.counts.counted += len(output.results)
    run.add_rows(len(output.results))
    batches = [_select_new_rows(run, batch, sources) for batch in output.batches]
    if run.progress.earlier_coverage or sources:
        result.output = ParserOutput(
            [batch for batch in batches if len(batch.op)],
            record_count=output.record_count,
            host_calls=output.host_calls,
        )
        result.output.diagnostics = output.diagnostics
    if run.progress.earlier_coverage:  # An earlier read has reported its losses.
        result.diagnostics, result.lost_slices = [], 0


def _select_new_rows(run: Run, batch: Batch, sources: Sequence[Run]) -> Batch:
    """Count and return the rows of `batch` that have not been counted before."""
    if not len(batch.op):
        return batch
    used_ops = np.flatnonzero(np.bincount(batch.op))
    ops = [batch.ops[index] for index in used_ops.tolist()]
    op_columns = np.zeros((2, used_ops[-1] + 1), np.int64)
    op_columns[0, used_ops] = [op.kind for op in ops]
    kinds = op_columns[0][batch.op]
    is_execution = (kinds != ExecutionKind.STEP) & (kinds != ExecutionKind.UNATTRIBUTED)
    is_new = np.ones(len(kinds), np.bool_)
    if run.parser_class.SOURCE_KIND:
        op_columns[1, used_ops] = [crc32(op.name.encode(errors="replace")) for op in ops]
        is_new = _update_coverage(run, batch, kinds, op_columns[1], sources)
    counts = run.counts
    counts.unattributed += int(np.count_nonzero(kinds == ExecutionKind.UNATTRIBUTED))
    counts.counted += int(np.count_nonzero(is_new & is_execution & (kinds != ExecutionKind.COLLECTIVE_PART)))
    # Raw data with only unattributed tasks is superseded by its export. An export has no such fallback.
    if run.row_count or run.is_export or (is_new & (kinds != ExecutionKind.UNATTRIBUTED)).any():
        run.add_rows(int(np.count_nonzero(is_new)))
    if is_new.all():
        return batch
    return dataclasses.replace(batch.select_rows(np.flatnonzero(is_new)), after_gap=batch.after_gap or bool(sources))


def _update_coverage(run: Run, batch: Batch, kinds: Ints, name_hashes: Ints, sources: Sequence[Run]) -> Mask:
    """Add `batch` to the run's coverage, and return the mask of the rows that were not counted before."""
    starts, device, counts = batch.start_ns, batch.device.id, run.counts
    is_step, is_unattributed = kinds == ExecutionKind.STEP, kinds == ExecutionKind.UNATTRIBUTED
    is_execution = ~is_step & ~is_unattributed
    is_new = np.ones(len(starts), np.bool_)
    is_reread = is_repeated_step = ~is_new
    if earlier_coverage := run.progress.earlier_coverage.get(device):
        is_reread = is_execution & earlier_coverage.contains_starts(starts, ROUNDING_NS * run.progress.is_filling)
        if run.is_raw_data and not run.progress.is_filling:
            is_reread |= _find_retimed_rows(
                starts, is_execution & ~is_reread, earlier_coverage, run.progress.coverage.get(device)
            )
        is_repeated_step = is_step & (starts <= earlier_coverage.latest_step_ns)
        is_new = ~is_reread & ~is_repeated_step
        is_new &= ~(is_unattributed & (starts <= earlier_coverage.latest_unattributed_ns))
    for other in sources:
        is_new &= is_execution & (starts > 0) & ~_find_counted_rows(other, run, device, starts)
    if sources:
        counts.counted_elsewhere += int(np.count_nonzero(is_execution & ~is_new & ~is_reread))
    if run.is_raw_data:
        weights = name_hashes[batch.op] * (batch.duration_ns | 1) & 0xFFFFFF
        counts.checksum += int(weights.sum(where=is_reread | is_step | (is_execution & is_new)))
        counts.unconfirmed_checksum -= int(weights.sum(where=is_reread | is_repeated_step))

    coverage = run.progress.coverage.setdefault(device, Coverage())
    # The midpoint still identifies a step whose host times are later replaced by its device times.
    midpoints_ns = starts + batch.duration_ns // 2
    coverage.latest_step_ns = int(midpoints_ns.max(where=is_step, initial=coverage.latest_step_ns))
    coverage.latest_unattributed_ns = int(starts.max(where=is_unattributed, initial=coverage.latest_unattributed_ns))
    if batch.after_gap:  # The first batch after a gap may have only steps.
        coverage.mark_gap()
    if is_step.all():
        return is_new
    is_counted = is_reread | (is_execution & is_new)
    if counts.skipped_bytes["damaged"] or counts.dropped["device_log_gap"]:
        coverage.add_isolated(starts[is_counted])  # Records may have been lost anywhere.
    else:
        coverage.add_executions(starts[~is_step], is_counted[~is_step])
    return is_new


def _find_retimed_rows(
    starts: Ints, is_new: Mask, earlier_coverage: Coverage, current_coverage: Coverage | None
) -> Mask:
    """Return the mask of the new rows that an earlier read counted with a slightly earlier start time.

    Without its context record, a mix kernel was timed by its whole task; it is now timed by its sub-task. This matters
    only at the end of a span, whose bound is then a start time that no row has.
    """
    is_retimed, rows = np.zeros(len(starts), np.bool_), np.flatnonzero(is_new)
    if len(rows):
        rows = rows[np.argsort(starts[rows])]
        unmatched_ends = np.setdiff1d(earlier_coverage.spans.bounds[:, 1], starts)
        unmatched_ends = (
            unmatched_ends[~current_coverage.contains_starts(unmatched_ends)] if current_coverage else unmatched_ends
        )
        next_rows = rows[np.minimum(np.searchsorted(starts[rows], unmatched_ends), len(rows) - 1)]
        delay_ns = starts[next_rows] - unmatched_ends
        is_retimed[next_rows[(delay_ns > 0) & (delay_ns <= _SUB_TASK_DELAY_NS)]] = True
    return is_retimed


def _find_counted_rows(other: Run, run: Run, device: int, starts: Ints) -> Mask:
    """Return the mask of the `starts` on `device` that the run `other` has counted."""
    is_counted = np.zeros(len(starts), np.bool_)
    for coverage in filter(None, (other.progress.coverage, other.progress.earlier_coverage)):
        if device in coverage:
            is_final = other.is_export or not other.counts.is_open
            is_complete = is_final and not other.counts.incomplete_reason and not other.progress.is_filling
            is_counted |= coverage[device].contains_starts(starts, ROUNDING_NS, is_complete)
        elif not coverage.keys() & run.identity.fingerprint.keys():
            is_counted[:] = True  # The two forms may number their devices differently.
    return is_counted
