"""The daemon's whole in-memory state, from read offsets to aggregates. It is not thread-safe."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.aggregation.live.aggregator import Aggregator
from proftail.config.settings import Root, Settings
from proftail.daemon.logs import DeduplicatingLogger, log
from proftail.daemon.self_metrics import SelfMetrics, build_family
from proftail.daemon.tailing.discovery.scanner import ScanResult
from proftail.daemon.tailing.files import FileChunk, FileDiagnostic
from proftail.daemon.tailing.run import Run, Status
from proftail.daemon.tailing.run_counts import RunCompleteness
from proftail.daemon.tailing.run_selector import THIS_HOST, build_origin, map_devices
from proftail.daemon.tailing.tailer import ReadPlan, Tailer
from proftail.exporters.http.daemon_snapshot import RunStatus
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Batch
from proftail.parsers.state import State

MAX_LISTED_RUNS = 200
SAVE_AFTER_END_SECONDS = 2.0  # Ranks end together, and so share one checkpoint.
MAINTENANCE_INTERVAL_SECONDS = 10.0
CATCH_UP_SECONDS = 60.0
INACTIVE_STATUSES = (Status.IDLE, Status.FINISHED)


class Pipeline:
    """Connects the tailer to the aggregator. `roots` is keyed by canonical path, and `state` is a result of
    `save_state`.
    """

    def __init__(self, settings: Settings, roots: Mapping[str, Root], now: float, state: State | None = None) -> None:
        self.tailer = Tailer(
            settings,
            on_idle=self._end_run,
            on_incomplete=self._report_incomplete_run,
            on_reread=self._forget_run,
            count_late_rows=self._count_late_rows,
        )
        self.aggregator = Aggregator(settings.create_aggregator_options())
        self.self_metrics = SelfMetrics()
        self.checkpoint_due_at = math.inf  # The Unix time by which a checkpoint is due.
        self._settings = settings
        self._roots = roots
        self._deduplicating_logger = DeduplicatingLogger()
        self._lagging_roots = set(roots)  # The roots not yet read as far as the previous process may have read.
        self._started_at = self._maintained_at = now
        self.is_catching_up = True
        self._change_count = 0
        self._first_host = ""
        if state is not None:
            same_selection = state["selection"] == self.tailer.selector.criteria
            self.tailer.index.restore_state(state["catalog"], roots, same_selection, now)
            hosts = (run.identity.hostname for run in self.tailer.index.runs.values() if run.row_count)
            self._first_host = next(filter(None, hosts), "")
            self.aggregator.restore_state(state["aggregator"])
            self.self_metrics.restore_state(state["meter"])

    @property
    def revision(self) -> int:
        """A counter that increases with every change that needs a checkpoint."""
        return self.tailer.index.revision + self._change_count

    def save_state(self) -> State:
        """Return the checkpoint state of the runs, aggregates and self-metrics, and clear `checkpoint_due_at`."""
        self.checkpoint_due_at = math.inf
        kinds = {run.parser_class for run in self.tailer.index.runs.values()}
        return {
            "parsers": {kind.SOURCE: kind.STATE_VERSION for kind in kinds},
            "selection": self.tailer.selector.criteria,
            "catalog": self.tailer.index.save_state(),
            "aggregator": self.aggregator.save_state(),
            "meter": self.self_metrics.save_state(),
        }

    def apply_scan(self, root: str, scan_result: ScanResult) -> list[Run]:
        """Apply a scan of `root`, remove expired runs, and return the runs that are due for reading."""
        self.tailer.apply_scan(root, scan_result)
        self.report_diagnostics(scan_result.diagnostics)
        if scan_result.complete_directories:
            self.checkpoint_due_at = min(
                self.checkpoint_due_at, scan_result.time + scan_result.clock_skew + SAVE_AFTER_END_SECONDS
            )
        if scan_result.is_first_scan and not (
            scan_result.root_error or scan_result.changed_files or self._has_runs(root)
        ):
            log.info("no profiler output here yet", path=root, note="links are not followed")
        index = self.tailer.index
        for run in index.find_expired_runs(
            root, scan_result, self.tailer.selector.is_run_included, self._settings.forget_after
        ):
            self.tailer.record_deleted_run(run, scan_result.time)
            self.self_metrics.increment_counter("skipped_bytes", run.counts.vanished_bytes, "deleted")
            self._forget_run(run)
            index.remove_run(run)
            self.checkpoint_due_at = min(
                self.checkpoint_due_at, scan_result.time + scan_result.clock_skew + MAINTENANCE_INTERVAL_SECONDS
            )
        due_runs = self.tailer.get_due_runs(root, scan_result.time)
        if not due_runs:
            self.mark_caught_up(root)
        return due_runs

    def mark_caught_up(self, root: str) -> None:
        self._lagging_roots.discard(root)

    def ingest_chunks(self, read_plan: ReadPlan, chunks: list[FileChunk | OSError], now: float) -> ReadPlan | None:
        """Decode and aggregate the `chunks` of `read_plan`. Return the run's next plan if it is due immediately."""
        run, unix_time = read_plan.run, now + self.tailer.clock_skew
        previous_state = (run.status, run.has_ended, run.schedule.is_settled, bool(run.row_count))
        read_result = self.tailer.process_chunks(read_plan, chunks, now)
        output = read_result.output
        has_results = output.results or self.aggregator.has_results(run.id)
        if output.batches or has_results or output.late_counters or output.host_calls:
            root = self._roots[run.location.root]
            origin = build_origin(run.id, run.path, root)._replace(path=run.location.real_path)
            if has_results:  # Not `location.modified_at`, which never decreases: a copy sets an older time last.
                modified_times = (file.modified_ns / 1e9 for file in run.location.iter_files())
                origin = origin._replace(modified_at=max(modified_times, default=run.location.modified_at))
            map_devices(output, root)
            try:
                self.aggregator.add_output(origin, output, unix_time, read_plan.is_out_of_order)
            except Exception as error:
                run.counts.dropped["failed"] += 1  # It is unknown how much of the output was aggregated.
                read_result.diagnostics.append(self.tailer.fail_run(run, error, now))
            self._change_count += 1
        self.self_metrics.count_read_result(run.parser_class.SOURCE, read_result)
        self._log_diagnostics(read_result.diagnostics)
        if previous_state != (run.status, run.has_ended, run.schedule.is_settled, bool(run.row_count)):
            self._log_status_change(run, previous_state[0], previous_state[3])
            if run.is_export and run.schedule.is_settled:
                self._end_run(run)  # An export has no end marker, and is written in one pass.
            if run.has_ended or run.schedule.is_settled:
                self.checkpoint_due_at = min(self.checkpoint_due_at, unix_time + SAVE_AFTER_END_SECONDS)
        return self.tailer.plan_reads(run, now) if run.schedule.due_at <= now else None

    def report_diagnostics(self, diagnostics: list[FileDiagnostic]) -> None:
        self.self_metrics.count_diagnostics(diagnostics)
        self._log_diagnostics(diagnostics)

    def run_maintenance(self, now: float) -> None:
        """Expire and replace series, but only once those of the previous process have been rebuilt."""
        self.tailer.memory_budget.collect_garbage()
        # Even after all bytes are read, some kernels are buffered for the settle time.
        timeout = 2 * self._settings.settle_time + CATCH_UP_SECONDS * bool(self._lagging_roots)
        if self.is_catching_up and 0 <= now - self._started_at < timeout:
            return
        self.is_catching_up = False
        if not 0 <= now - self._maintained_at < MAINTENANCE_INTERVAL_SECONDS:
            self._maintained_at = now
            self._change_count += self.aggregator.expire_series(now)

    def record_user_change(self, now: float) -> None:
        """Record a user's change to the aggregator, and request an immediate checkpoint."""
        self._change_count += 1
        self.checkpoint_due_at = now

    def build_families(self) -> list[MetricFamily]:
        """Return the daemon's own metric families."""
        active_runs = self.tailer.index.active_runs
        states = Counter(run.status.value for run in self._list_existing_runs())
        verdicts = Counter(run.completeness for run in self._list_existing_runs())
        return [
            *self.self_metrics.build_families(),
            build_family("runs", {status.value: states[status.value] for status in Status}),
            build_family("run_accounts", {verdict.value: verdicts[verdict] for verdict in RunCompleteness}),
            build_family("backlog_bytes", {"": sum(run.backlog_bytes for run in active_runs)}),
            build_family("pending_joins", {"": sum(run.reader.pending_count for run in active_runs if run.reader)}),
        ]

    def get_run_statuses(self) -> tuple[list[RunStatus], int]:
        """Return the statuses of the most recently changed runs, and the total run count."""
        existing_runs = self._list_existing_runs()
        return [
            RunStatus(
                run.path,
                run.parser_class.SOURCE,
                build_origin(run.id, run.path, self._roots[run.location.root]).workload,
                run.status.value,
                run.progress.read_bytes,
                run.backlog_bytes,
                run.counts.counted,
                run.location.changed_at + self.tailer.clock_skew,
                run.note,
                {
                    "verdict": run.completeness.value,
                    "reason": run.incomplete_reason,
                    "cause": run.incomplete_reason and run.counts.describe_incomplete_reason(),
                    **run.counts.to_dict(),
                },
            )
            for run in heapq.nlargest(MAX_LISTED_RUNS, existing_runs, lambda run: run.location.changed_at)
        ], len(existing_runs)

    def _list_existing_runs(self) -> list[Run]:
        """Return the runs that still have files on disk."""
        return [run for run in self.tailer.index.runs.values() if run.locations]

    def _has_runs(self, root: str) -> bool:
        return any(run.location.root == root for run in self._list_existing_runs())

    def _count_late_rows(self, run: Run, batches: list[Batch], is_out_of_order: bool) -> int:
        output = ParserOutput(batches)
        map_devices(output, self._roots[run.location.root])
        return sum(self.aggregator.count_late_rows(run.id, batch, is_out_of_order) for batch in output.batches)

    def _end_run(self, run: Run) -> None:
        self.aggregator.end_run(run.id)

    def _forget_run(self, run: Run) -> None:
        self.aggregator.remove_run(run.id)

    def _log_diagnostics(self, diagnostics: Iterable[FileDiagnostic]) -> None:
        for path, reason, message in diagnostics:
            # A directory has thousands of slices, so their diagnostics share one key.
            key = (path.rpartition("/")[0] if reason == "lost_slices" else path, reason)
            self._deduplicating_logger.log_warning(key, "trouble", path=path, reason=reason, cause=message)

    def _log_status_change(self, run: Run, previous_status: Status, had_kernels: bool) -> None:
        """Log the first kernels of `run` and any change of its status. At the first kernels, also run the single-host
        check.
        """
        if run.row_count and not had_kernels:
            log.info("run found", path=run.path, source=run.parser_class.SOURCE)
            self._check_single_host(run)
        if run.status is not previous_status and run.status not in (Status.REFUSED, Status.FAILED):
            note = {"note": run.note} if run.note else {}
            count_fields = {"account": run.counts.to_dict()} if run.status in INACTIVE_STATUSES else {}
            fields = {"kernels": run.row_count, "verdict": run.completeness.value, **count_fields, **note}
            log.info(f"run {run.status.value}", path=run.path, **fields)

    def _report_incomplete_run(self, run: Run) -> None:
        """Count `run` in the `incomplete_runs` metric, and log a warning with its reason and counts."""
        reason = run.counts.incomplete_reason
        self.self_metrics.increment_counter("incomplete_runs", label=reason)
        fields = {"reason": reason, "cause": run.counts.describe_incomplete_reason(), "account": run.counts.to_dict()}
        log.warning("run incomplete", path=run.path, **fields)

    def _check_single_host(self, run: Run) -> None:
        """Log a warning if runs of several hosts are counted and `include_host` is not set."""
        self._first_host = self._first_host or run.identity.hostname or ""
        if run.identity.hostname and run.identity.hostname != self._first_host and not self._settings.include_host:
            self._deduplicating_logger.log_warning(
                "hosts",
                "runs of several hosts are counted here; another daemon may count them too",
                hosts=f"{self._first_host}, {run.identity.hostname}",
                fix=f"on a shared tree, set include_host to {THIS_HOST}; '*' keeps all",
            )
