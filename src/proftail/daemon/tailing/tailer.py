"""Schedules the reads of the indexed runs: which are read, in what order, and when they become idle.

It does no I/O and reads no clock, so `serve` and the one-shot commands share it:

    tailer.apply_scan(root, scan_result)
    for run in tailer.get_due_runs(root, now):
        if plan := tailer.plan_reads(run, now):
            result = tailer.process_chunks(plan, read_chunks(plan.requests, follow_links=False), now)
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

from proftail.common.errors import format_internal_error
from proftail.config.settings import Settings
from proftail.daemon.tailing import scheduler
from proftail.daemon.tailing.deduplication import execution_filter
from proftail.daemon.tailing.deduplication.deduplicator import get_source_rank, may_supersede
from proftail.daemon.tailing.discovery.done_files import MissingFileEvidence
from proftail.daemon.tailing.discovery.scanner import ScanResult
from proftail.daemon.tailing.files import FileChunk, FileDiagnostic, FileReadRequest, is_within
from proftail.daemon.tailing.reader import NextAction, RunStreamReader
from proftail.daemon.tailing.run import Run, Status
from proftail.daemon.tailing.run_filter import RunFilter
from proftail.daemon.tailing.run_index import RunIndex
from proftail.daemon.tailing.run_selector import RunSelector
from proftail.daemon.tailing.run_state import READABLE_STATUSES
from proftail.daemon.tailing.streams import StreamReadResult
from proftail.daemon.tailing.timeouts import ABANDONED_SECONDS, is_export_deferred
from proftail.parsers.base import Parser, ReadStatus
from proftail.parsers.batch import Batch

MAX_RESTART_BYTES = 32 << 20
MAX_REREAD_BYTES = 256 << 20  # A larger run that may still resume is not read again only to check it.


class ReadPlan(NamedTuple):
    run: Run
    generation: int  # The generation of the run's schedule at planning time.
    requests: list[FileReadRequest]
    is_out_of_order: bool = False  # A separate file is read after a later one, so rows may precede earlier horizons.
    failure: FileDiagnostic | None = None


def _is_out_of_order(run: Run, reader: RunStreamReader, requests: list[FileReadRequest]) -> bool:
    """Return whether `requests` read a separate file whose name precedes that of a file that was already read."""
    if not run.parser_class.SEPARATE_FILES:
        return False
    first_stream = min((request.stream for request in requests if request.size), default=None)
    streams = (stream for location in run.locations for stream in location.files)
    return first_stream is not None and any(
        stream > first_stream and reader.get_stream_path(stream) for stream in streams
    )


class Tailer:
    """Plans and processes the reads of all runs. With `is_one_shot`, the files are final and no timeout applies.

    `on_idle` is called when a run has no more batches, `on_incomplete` when it is found to be incomplete, and
    `on_reread` before it is read again, which emits all of its results again.
    """

    def __init__(
        self,
        settings: Settings,
        is_one_shot: bool = False,
        on_idle: Callable[[Run], object] = id,
        on_incomplete: Callable[[Run], object] = id,
        on_reread: Callable[[Run], object] = id,
        count_late_rows: Callable[[Run, list[Batch], bool], int] = lambda run, batches, is_out_of_order: 0,
    ) -> None:
        self.options = settings.create_tailing_options()
        self.selector = RunSelector(settings, is_one_shot=is_one_shot)
        self.index = RunIndex(self.options)
        self.memory_budget = scheduler.ParserMemoryBudget(self.options)
        self.clock_skew = 0.0  # In seconds, from the latest scan.
        self._deduplicator = self.index.deduplicator
        self._run_filter = RunFilter(self.selector, self._deduplicator)
        self._is_one_shot = is_one_shot
        self._on_idle, self._on_incomplete, self._on_reread = on_idle, on_incomplete, on_reread
        self._count_late_rows = count_late_rows
        self._retry_seconds = min(settings.poll_interval, settings.settle_time)
        self._forget_after = settings.forget_after
        self._root_states: dict[str, tuple[int | None, frozenset[str]]] = {}
        self._missing_files: dict[str, dict[str, MissingFileEvidence]] = {}
        self._round_counts: Counter[str] = Counter()
        self._interrupted_runs: dict[str, Run | None] = {}  # By root, the last run read if it has more data.
        self._idle_session_directories: dict[str, set[str]] = {}

    def apply_scan(self, root: str, scan_result: ScanResult) -> None:
        """Apply `scan_result` to the run index, store the root's state, and release the memory of removed runs."""
        self.index.apply_scan(root, scan_result)
        self._root_states[root] = (scan_result.file_system_id, scan_result.unreadable_directories)
        self._missing_files[root] = scan_result.missing_files
        self.clock_skew = scan_result.clock_skew
        self.memory_budget.release_removed_runs(self.index.runs)

    def get_due_runs(self, root: str, now: float) -> list[Run]:
        """Start a new round for `root`, and return its runs that are due at `now`, in priority order."""
        self._round_counts[root] += 1
        if interrupted := self._interrupted_runs.pop(root, None):
            interrupted.schedule.record_used_round()
        due_runs = (run for run in self.index.active_runs if now >= run.schedule.due_at and run.location.root == root)
        return scheduler.sort_by_priority(due_runs, now, self.options, self._round_counts[root])

    def pop_idle_directories(self, root: str) -> list[str]:
        """Return the session directories under `root` whose runs have all become idle since the last call."""
        return [
            session_directory
            for session_directory in self._idle_session_directories.pop(root, ())
            if not any(
                run in self.index.active_runs or run.status is Status.FAILED
                for run in self.index.get_runs_in_directory(session_directory)
            )
        ]

    def plan_reads(self, run: Run, now: float) -> ReadPlan | None:
        """Open the reader of `run` and return its next reads. Return None if it is inactive, becomes idle or is
        deferred.
        """
        if run not in self.index.active_runs:
            return None
        run.schedule.record_plan(now)
        self._resume_if_possible(run, now)
        is_unchanged = run.reader is None and (run.location.is_marked_complete or not run.locations)
        if run.status not in READABLE_STATUSES or is_unchanged:
            self._make_idle(run, now)
            return None
        if not self._is_one_shot and self._is_deferred(run, now):
            run.schedule.set_due(now + self._retry_seconds)
            return None
        try:
            reader = run.open_reader(self.options, now, self._is_one_shot)
            is_late = reader.has_late_bytes or run.status is Status.FINISHED or bool(run.incomplete_reason)
            # Data that the parser dropped has not affected any count yet, so a reread recovers it.
            is_late |= not run.row_count and run.progress.read_bytes < MAX_RESTART_BYTES
            if (is_late or reader.timeout_policy.is_partial_copy) and self._try_reread(run):
                reader = run.open_reader(self.options, now)
            reader.timeout_policy.missing_files = self._get_missing_files(run)
            requests = reader.plan_reads(now, self._is_inaccessible(run))
            return ReadPlan(run, run.schedule.generation, requests, _is_out_of_order(run, reader, requests))
        except Exception as error:
            return ReadPlan(run, run.schedule.generation, [], failure=self.fail_run(run, error, now))

    def process_chunks(self, plan: ReadPlan, chunks: list[FileChunk | OSError], now: float) -> StreamReadResult:
        """Parse the `chunks` read for `plan`, deduplicate and count the output, reschedule the run, and return the
        result. A run that is still due afterwards has more data available.
        """
        run, reader, result = plan.run, plan.run.reader, StreamReadResult()
        if plan.failure or reader is None or plan.generation != run.schedule.generation:
            return StreamReadResult(diagnostics=[plan.failure] if plan.failure else [])
        parser, is_replay = reader.parser, reader.is_replaying
        try:
            for segment in reader.accept_chunks(plan.requests, chunks, result, now):
                assert parser
                if segment.discontinuity:
                    parser.reset_stream(segment.stream, segment.discontinuity)
                parser.feed_bytes(segment.stream, segment.data)
            progress = reader.get_read_status(now)
            if parser:
                result.output = parser.drain_output(progress)
            action = reader.get_next_action(result, progress)
            self._interrupted_runs[run.location.root] = run if action is NextAction.READ else None
            if is_replay:
                return StreamReadResult()
            if parser and not self._run_filter.accept_result(run, parser, result, now + self.clock_skew):
                self.index.revision += 1
                return StreamReadResult()
            self._record_progress(run, reader, parser, result, progress)
            has_fallback = any(
                get_source_rank(other) > get_source_rank(run) for other in self._deduplicator.get_related_runs(run)
            )
            execution_filter.check_plausibility(
                run, result.output, has_fallback, run.has_ended and not reader.backlog_bytes
            )
            if run.parser_class.SEPARATE_FILES:
                self._report_late_rows(plan, result)
            execution_filter.count_host_calls(run, result.output, self._deduplicator.get_related_runs(run))
            execution_filter.count_executions(run, result, self._deduplicator.get_sources(run))
            reader.commit_read()
            self._schedule_run(run, reader, action, now)
        except Exception as error:
            return StreamReadResult(diagnostics=[self.fail_run(run, error, now)])
        finally:
            self.memory_budget.update_usage(run)
        if not self.options.reads_transfers:  # Packing would lose the tasks that wait for their link records.
            self.memory_budget.pack_idle_parsers(now)
        return result

    def fail_run(self, run: Run, error: Exception, now: float) -> FileDiagnostic:
        """Mark `run` as failed by the internal `error`, and finalize its counts. Return the diagnostic to report."""
        run.mark_failed(f"stopped by a bug in proftail: {format_internal_error(error)}", now)
        self._finalize_counts(run, "failed")
        return FileDiagnostic(run.path, "parser_bug", run.note)

    def record_deleted_run(self, run: Run, now: float) -> None:
        """Finalize the counts of the deleted `run`, with its unread bytes as lost, and resume its duplicates."""
        if run.reader:
            run.reader.set_files({}, now)
            run.counts.set_vanished_bytes(run.reader.vanished_bytes)
            if run.counts.vanished_bytes and run.is_raw_data:  # An export's copy is another run.
                self._finalize_counts(run, "deleted")
        run.counts.finalize_counts(run.counts.incomplete_reason)
        for other in self._deduplicator.get_related_runs(run) if run.row_count else ():
            if other.status is Status.DUPLICATE and other in self.index.active_runs:
                self._resume_if_possible(other, now)

    def _report_late_rows(self, plan: ReadPlan, result: StreamReadResult) -> None:
        """Add a `came_late` loss to `result` for executions whose device time is already final."""
        if late_count := self._count_late_rows(plan.run, result.output.batches, plan.is_out_of_order):
            result.output.dropped_records["came_late"] += late_count
            message = "some executions arrived late, so device time or inferred steps may omit them"
            result.diagnostics.append(FileDiagnostic(plan.run.path, "came_late", message))

    def _is_inaccessible(self, run: Run) -> bool:
        """Return whether the file system of `run` has changed, or a directory above or below it is unreadable."""
        file_system_id, unreadable_directories = self._root_states[run.location.root]
        return file_system_id != run.file_system_id or any(
            is_within(path, run.path) or is_within(run.path, path) for path in unreadable_directories
        )

    def _get_missing_files(self, run: Run) -> MissingFileEvidence:
        """Return the `.done` file evidence of missing files. There is none if any location of `run` is complete."""
        evidence = MissingFileEvidence.NONE
        for location in run.locations if run.is_raw_data else ():
            evidence_by_directory = self._missing_files.get(location.root, {})
            if not (
                location_evidence := [
                    evidence_by_directory[path]
                    for path in evidence_by_directory
                    if is_within(path, location.run_key.path)
                ]
            ):
                return MissingFileEvidence.NONE
            evidence = reduce(or_, location_evidence, evidence)
        return evidence

    def _resume_if_possible(self, run: Run, now: float) -> None:
        """Resume an ignored, failed or duplicate run if the reason for stopping it may no longer hold."""
        if run.status is Status.IGNORED and not self._run_filter.get_ignore_reason(run, now + self.clock_skew):
            run.resume_ignored()
        elif run.status is Status.FAILED and run.may_retry and now >= run.schedule.get_retry_time(self._retry_seconds):
            run.resume_failed()
        elif run.status is Status.DUPLICATE and run.locations and not run.location.is_marked_complete:
            sources = self._deduplicator.get_sources(run)
            active_sources = (source for source in sources if source in self.index.active_runs)
            run.counts.set_open(any(source.counts.is_open or source.has_deferred_input for source in active_sources))
            total_bytes = run.size + sum(source.progress.read_bytes for source in sources)
            has_changed = total_bytes != run.progress.filled_bytes and not run.counts.is_open
            if has_changed and self._deduplicator.may_fill_in(run):
                run.reread_to_fill(total_bytes)
            elif has_changed:
                related_runs = self._deduplicator.get_related_runs(run)
                run.counts.mark_complete_as_duplicate(
                    all(related_run.counts.is_known for related_run in related_runs if related_run.row_count)
                )

    def _is_deferred(self, run: Run, now: float) -> bool:
        """Return whether reading `run` must wait: for parser memory, or for a preferred source that may hold the same
        session.
        """
        if not self.memory_budget.has_capacity_for(run):
            return True
        if not (run.is_export and run.is_unclassified):
            return False
        # Any unread database may hold the same session, and so may any raw data if the export is outside a session.
        unread_runs = (
            other
            for other in self.index.active_runs
            if other.parser_class is not run.parser_class and not other.row_count
        )
        preferred_runs = (
            other
            for other in unread_runs
            if (not run.location.session_directory if other.is_raw_data else other.is_export)
            and may_supersede(other, run)
        )
        return self._deduplicator.has_pending_preferred_sibling(run) or is_export_deferred(
            now - min(run.schedule.discovered_at, run.changed_at),
            now - run.schedule.discovered_at,
            (other.schedule.due_at <= now for other in preferred_runs),
            self.options.settle_seconds,
        )

    def _try_reread(self, run: Run) -> bool:
        """Restart `run` from its beginning if data arrived after a timeout and none was deleted. Return whether it
        did.
        """
        # Benchmark results replace each other, but only a prematurely ended line requires a reread.
        has_broken_line = run.counts.skipped_bytes["broken_line"] > 0
        may_recover_data = run.size >= run.progress.read_bytes if run.is_raw_data else has_broken_line
        if not (run.has_grown_since_timeout and may_recover_data and run.counts.is_known):
            return False
        self._on_reread(run)
        run.restart_read()
        return True

    def _record_progress(
        self, run: Run, reader: RunStreamReader, parser: Parser | None, result: StreamReadResult, progress: ReadStatus
    ) -> None:
        """Record one read in `run`: its bytes, its last diagnostic as the note, and whether it has ended. Add the
        parser's diagnostics to `result`, and remove the streams that were deleted long ago.
        """
        run.add_read_bytes(result.read_bytes)
        refusal = parser and parser.fatal_error
        for diagnostic in dict.fromkeys([*result.output.diagnostics, *([refusal] if refusal else [])]):
            path = reader.get_stream_path(diagnostic.stream) or run.path
            result.diagnostics.append(FileDiagnostic(path, diagnostic.reason, diagnostic.message))
        if result.diagnostics:
            run.set_note(result.diagnostics[-1].message)
        if parser:
            has_waited = progress.quiet or result.lost_slices or reader.timeout_policy.is_idle(progress.now)
            has_timed_out = has_waited if run.is_raw_data else run.parser_class.REWRITES and progress.overdue
            run.record_parse(parser.is_finished, bool(has_timed_out))
        if run.locations:
            run.remove_content_ids(reader.remove_deleted_streams(progress.now - self._forget_after, result))
        self.index.revision += result.has_progress or result.has_rows

    def _schedule_run(self, run: Run, reader: RunStreamReader, action: NextAction, now: float) -> None:
        """Apply `action` after a read: leave `run` due, set its next due time, or make it idle. Finalize its counts if
        it is refused, idle, settled or overdue.
        """
        parser = reader.parser
        if run.row_count and not run.identity.session_names:
            run.record_session_names()
            self.index.identity_index.add_run(run)
        run.schedule.record_step(action is NextAction.READ, reader.timeout_policy.is_settled(now))
        if parser and parser.fatal_error:
            run.stop_reading(Status.REFUSED, parser.fatal_error.message)
            self._finalize_counts(run, "refused")
            return
        if action is NextAction.READ:
            return
        is_idle = action is NextAction.IDLE or self._is_one_shot
        if is_idle and (run.has_ended or run.progress.read_bytes < MAX_REREAD_BYTES) and self._try_reread(run):
            return
        # Only raw data has an end marker to wait for.
        if is_idle or (
            run.schedule.is_settled and not (run.is_raw_data or reader.backlog_bytes or reader.pending_count)
        ):
            self._finalize_read(run, reader)
        elif run.counts.is_open and reader.is_overdue(now):
            self._finalize_counts(
                run, reader.incomplete_reason
            )  # The wait continues, and the counts reopen if the file arrives.
        if run.status is Status.DUPLICATE:
            return
        if is_idle:
            if parser and not run.row_count and not run.note:
                is_implausible = bool(run.counts.plausibility.get_evidence())
                run.set_note(run.counts.describe_incomplete_reason() if is_implausible else parser.get_empty_reason())
            self.index.revision += run.status is Status.READING
            run.finish_reading()
            self._make_idle(run, now)
        else:
            due_at = reader.timeout_policy.get_next_deadline(now)
            if reader.needs_polling or due_at == math.inf:
                due_at = min(due_at, run.schedule.increase_backoff(now, self._retry_seconds))
            run.schedule.set_due(due_at)

    def _finalize_read(self, run: Run, reader: RunStreamReader) -> None:
        """Finalize the counts of `run` once all available data is read. Mark it as a duplicate if it added no rows to a
        session that another run counts.
        """
        if (
            run.parser_class.SEPARATE_FILES
            and run.incomplete_reason == "missing_files"
            and not reader.incomplete_reason
        ):
            run.counts.set_open(True)  # The awaited file may have come as a part of another run.
        if not run.counts.is_open and run.counts.vanished_bytes == reader.vanished_bytes:
            return
        run.counts.set_vanished_bytes(reader.vanished_bytes)
        run.progress.end_read()
        if run.progress.read_bytes >= run.size and (sibling := self._deduplicator.find_source_of_empty_export(run)):
            run.restart_read()  # Clears the errors in its counts. The file is compared again if it changes.
            run.stop_reading(
                Status.DUPLICATE, f"it has no readable execution; its session is counted from {sibling.path}"
            )
            self._finalize_counts(run, "")
            return
        sources = " and ".join(source.path for source in self._deduplicator.get_sources(run))
        is_late = self._deduplicator.has_filtered_source(run)
        is_late |= not self._is_one_shot and self._deduplicator.has_less_detailed_source(run)
        if run.progress.is_filling and not run.row_count:
            run.stop_reading(Status.DUPLICATE, f"it is counted from {sources}")
        elif run.progress.is_filling:
            run.set_note(f"it fills in what is missing from {sources}")
        is_late |= run.host_calls.has_misnamed_calls
        self._finalize_counts(run, reader.incomplete_reason or "came_late" * is_late)
        if not run.counts.incomplete_reason and (run.has_ended or run.is_export):
            run.host_calls.discard_totals()

    def _finalize_counts(self, run: Run, extra_reason: str) -> None:
        """Finalize the counts of `run`, with `extra_reason` as a further reason for incompleteness. Report a new
        reason, and reactivate the run's duplicates.
        """
        previous_reason = run.counts.incomplete_reason
        run.counts.finalize_counts(extra_reason)
        self.index.revision += 1
        if run.counts.incomplete_reason and run.counts.incomplete_reason != previous_reason:
            self._on_incomplete(run)
        elif previous_reason and not run.counts.incomplete_reason and run.row_count and not run.progress.is_filling:
            run.set_note("")  # The file that it named has arrived.
        for coverage in () if run.counts.incomplete_reason else run.progress.coverage.values():
            coverage.compact_spans()
        for other in self._deduplicator.get_related_runs(run) if run.row_count else ():
            if other.status is Status.DUPLICATE:
                self.index.activate_run(other)

    def _make_idle(self, run: Run, now: float) -> None:
        """Close the reader of `run` and schedule any retry. Once nothing is due, deactivate the run, and queue its
        session directories as idle unless it may resume.
        """
        run.close_reader(keep_position=not self._is_one_shot)
        self.memory_budget.update_usage(run)
        self._on_idle(run)
        run.schedule.set_due(run.changed_at + self.options.settle_seconds)
        if run.status is Status.DUPLICATE and run.counts.is_open and run.locations:
            # Its source may still turn out to be incomplete.
            run.schedule.set_due(max(run.schedule.due_at, run.schedule.increase_backoff(now, self._retry_seconds)))
        elif run.status is Status.FAILED and run.may_retry:
            run.schedule.set_due(run.schedule.get_retry_time(self._retry_seconds))
        if now < run.schedule.due_at and not self._is_one_shot:
            return
        del self.index.active_runs[run]
        may_resume = run.status is Status.IDLE and run.parser_class.NUMBERED_PARTS
        if run.identity.hostname is not None and (not may_resume or now - run.schedule.due_at > ABANDONED_SECONDS):
            for location in run.locations:
                if location.session_directory:
                    self._idle_session_directories.setdefault(location.root, set()).add(location.session_directory)
