"""Decides whether a run's output is counted: the run must be selected, and must not duplicate another run."""

import numpy as np

from proftail.daemon.tailing.deduplication import fingerprints
from proftail.daemon.tailing.deduplication.deduplicator import Deduplicator
from proftail.daemon.tailing.deduplication.fingerprints import Agreement
from proftail.daemon.tailing.run import Run, Status
from proftail.daemon.tailing.run_selector import RunSelector
from proftail.daemon.tailing.streams import StreamReadResult
from proftail.parsers.base import Parser
from proftail.parsers.batch import Batch, ExecutionKind


class RunFilter:
    """Stops the runs that are ignored or duplicates."""

    def __init__(self, selector: RunSelector, deduplicator: Deduplicator) -> None:
        self._selector = selector
        self._deduplicator = deduplicator

    def accept_result(self, run: Run, parser: Parser, result: StreamReadResult, unix_time: float) -> bool:
        """Return whether to count `result`. If not, `run` has been stopped as ignored or duplicate."""
        batches = result.output.batches
        if run.is_export and any(diagnostic.reason == "replaced" for diagnostic in result.diagnostics):
            run.mark_replaced()
        if run.identity.hostname is None:
            if parser.hostname is None and not (batches or parser.fatal_error):
                return True
            run.set_hostname(parser.hostname or "")
        if run.is_unclassified:
            hostname = run.identity.hostname or ""
            run.set_foreign(self._selector.is_from_other_machine(run.location, hostname, parser.get_boot()))
            if not self._check_selection(run, unix_time):
                return False
        return not run.parser_class.SOURCE_KIND or self._check_executions(run, batches)

    def get_ignore_reason(self, run: Run, unix_time: float) -> str:
        """Return why the settings exclude `run`, or an empty string."""
        if run.is_foreign:
            return f"it was recorded on another machine ({run.identity.hostname}); set include_host to '*' to count it"
        reason = self._selector.get_ignore_reason(run.identity.hostname, unix_time - run.location.modified_at)
        sibling = None if reason else self._deduplicator.find_ignored_sibling(run)
        return sibling.note if sibling else reason

    def _check_selection(self, run: Run, unix_time: float) -> bool:
        """Return whether `run` is selected. If not, stop it as ignored."""
        reason = self.get_ignore_reason(run, unix_time)
        if not reason or (run.progress.read_bytes and not run.identity.hostname):
            return True
        if not self._deduplicator.find_ignored_sibling(run):
            run.record_session_names()
        run.stop_reading(Status.IGNORED, reason)
        self._deduplicator.add_run(run)
        return False

    def _check_executions(self, run: Run, batches: list[Batch]) -> bool:
        """Link `run` to the runs that hold the executions in `batches`. Return False if it is now a duplicate."""
        times = fingerprints.extract_kernel_times(batches)
        is_first_read = run.identity.is_replaced or run.is_unclassified
        if not times and run.is_export and run.is_unclassified:
            times = fingerprints.extract_kernel_times(batches, undated=True)
        if not times and not (run.is_unclassified and any(map(_has_executions, batches))):
            return True
        rank = batches[0].device.rank
        matches = self._deduplicator.find_matches(run, times, rank)
        fingerprint = run.identity.fingerprint
        if run.identity.is_replaced and run in matches:
            del matches[run]  # Its parser drops the rows that it has already yielded.
        elif is_first_read and matches:
            self._mark_duplicate(run, list(matches))
            return False
        elif is_first_read:
            fingerprint = {}
            if run.identity.is_replaced or run.linked_ids:
                self._deduplicator.unlink_run(run)  # It now holds another session.
        for other in matches:
            if other.id not in run.linked_ids:
                self._deduplicator.link_runs(run, other)
                run.start_filling()
        kernel_count = run.row_count + run.counts.counted_elsewhere + sum(map(len, times.values()))
        run.set_fingerprint(fingerprints.extend_fingerprint(fingerprint, times, kernel_count), rank)
        self._deduplicator.add_run(run)
        if not run.row_count and any(
            matches.get(source) is Agreement.SHIFTED for source in self._deduplicator.get_sources(run)
        ):
            run.stop_reading(Status.DUPLICATE, "it is counted from a form with other start times")
            return False
        return True

    def _mark_duplicate(self, run: Run, matches: list[Run]) -> None:
        """Link `run` to all `matches`, and mark it as a duplicate of one, preferably one that is not a duplicate
        itself.
        """
        original = min(matches, key=lambda other: other is run or other.status is Status.DUPLICATE)
        is_indirect = original is run or original.status is Status.DUPLICATE
        if run.identity.is_replaced or (run.linked_ids and run not in matches):
            self._deduplicator.unlink_run(run)
        for other in matches:
            self._deduplicator.link_runs(run, other)
        source = "another run with the same kernels" if is_indirect else original.path
        run.mark_duplicate(original, f"it is counted from {source}")
        self._deduplicator.add_run(run)


def _has_executions(batch: Batch) -> bool:
    """Return whether `batch` has a row that is neither a step nor unattributed."""
    return any(
        batch.ops[index].kind not in (ExecutionKind.STEP, ExecutionKind.UNATTRIBUTED)
        for index in np.unique(batch.op).tolist()
    )
