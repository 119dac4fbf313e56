"""Reads one run to its end through the daemon's tailer, in this process or another."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from proftail.aggregation.core.consumer import Consumer
from proftail.api.archives import ArchiveExtractor
from proftail.config.settings import Settings
from proftail.daemon.tailing.deduplication.deduplicator import get_source_rank
from proftail.daemon.tailing.discovery.directory_lister import DiscoveredFile, RunKey
from proftail.daemon.tailing.discovery.scanner import ScanResult
from proftail.daemon.tailing.files import FileDiagnostic, read_chunks
from proftail.daemon.tailing.run import Run, RunResult, Status
from proftail.daemon.tailing.run_counts import RunCounts
from proftail.daemon.tailing.run_selector import build_origin, map_devices
from proftail.daemon.tailing.streams import StreamReadResult
from proftail.daemon.tailing.tailer import Tailer
from proftail.parsers.base import Parser
from proftail.parsers.database.parser import DatabaseParser

_ROOT = ""  # All paths share one index, so a run that is below two of them counts once.


class RunCatalog(NamedTuple):
    """Discovered files and the settings to read them with. It holds paths and sizes, but no content."""

    scan_result: ScanResult
    settings: Settings
    extractor: ArchiveExtractor  # Maps the paths of extracted files to their archives.
    prefers_csv: bool = False  # Whether a session's CSV is read before its database, and so becomes its source.

    def replace_files(self, files: Iterable[DiscoveredFile]) -> RunCatalog:
        """Return a catalog of only `files`."""
        changed_files = sorted(files, key=lambda file: file.file.path)
        return self._replace(scan_result=replace(self.scan_result, changed_files=changed_files))

    def list_runs(self) -> list[RunReader]:
        """Return a new reader for each run, in order of path but with exports last. Read them in that order."""
        tailer = Tailer(self.settings, is_one_shot=True)
        tailer.apply_scan(_ROOT, self.scan_result)
        files_by_location: dict[RunKey, list[DiscoveredFile]] = defaultdict(list)
        for file in self.scan_result.changed_files:
            files_by_location[file.run_key].append(file)
        readers = []
        for run in sorted(tailer.index.runs.values(), key=self._get_read_order):
            catalog = self.replace_files(file for item in run.locations for file in files_by_location[item.run_key])
            readers.append(RunReader(run, tailer, catalog))
            for copy in run.locations:
                if copy is not run.location and copy.files.keys() <= run.location.files.keys():
                    readers.append(
                        RunReader(Run(run.id, run.parser_class, copy, status=Status.DUPLICATE), tailer, catalog)
                    )
        return readers

    def _get_read_order(self, run: Run) -> tuple[bool, bool, int, bool, str, int, str]:
        """Return a sort key that reads raw data first, then exports by source rank and larger size, and renamed files
        last.
        """
        # A renamed file, or the smaller one in a directory, may be an excerpt. One outside a session may be edited.
        directory, name = os.path.split(run.path) if run.is_export else (run.path, "")
        is_database = run.parser_class is DatabaseParser
        is_renamed = run.is_export and run.parser_class.SOURCE not in name and not is_database
        is_deferred = is_database and self.prefers_csv
        is_outside_session = run.is_export and not run.location.session_directory
        source_rank = get_source_rank(run) * run.is_export
        return is_renamed, is_deferred, source_rank, is_outside_session, directory, -run.size, name


class RunOutcome(NamedTuple):
    """The state of a `RunReader` after reading, for `adopt_outcome` in another process."""

    run: RunResult
    columns: Sequence[str]
    diagnostics: list[FileDiagnostic]
    dropped_records: Counter[str]
    skipped_bytes: Counter[str]


class RunReader:
    """Reads one run. Its path, source, origin, size and times are set on construction, and the rest by `read_all`."""

    def __init__(self, run: Run, tailer: Tailer, catalog: RunCatalog) -> None:
        self._run = run
        self._tailer = tailer
        self.catalog = catalog  # Only this run's files.
        self.path = catalog.extractor.restore_source_paths(run.path)
        self._root = catalog.settings.create_root(Path(self.path))
        self.source = run.parser_class.SOURCE
        self.origin = build_origin(run.id, self.path, self._root)._replace(modified_at=run.location.modified_at)
        self.run_key = run.location.run_key
        self.size = run.location.size
        self.sessions = run.location.session_names
        self.is_profile = bool(run.parser_class.SOURCE_KIND) and run.status is not Status.DUPLICATE
        self.modified_at = run.location.modified_at
        self.parser: Parser | None = None  # Set from the first output until `release_parser`.
        self.columns: Sequence[str] = ()  # The `op_summary` columns, if the run has rows.
        self.diagnostics: list[FileDiagnostic] = []
        self.dropped_records: Counter[str] = Counter()
        self.skipped_bytes: Counter[str] = Counter()
        self.on_read: Callable[[str, StreamReadResult], object] = lambda source, step: None

    @property
    def status(self) -> Status:
        return self._run.status

    @property
    def counts(self) -> RunCounts:
        return self._run.counts

    @property
    def row_count(self) -> int:
        """The number of executions and benchmark results read so far."""
        return self._run.row_count

    @property
    def empty_reason(self) -> str:
        """The reason that the run has no executions or results, or an empty string if it has some."""
        if self.row_count:
            return ""
        return (
            self.catalog.extractor.restore_source_paths(self._run.note) or "it is a copy of another run that was read"
        )

    def read_all(self, *consumers: Consumer) -> None:
        """Send the whole run to `consumers`."""
        for _ in self.read_incrementally(*consumers):
            pass

    def read_incrementally(self, *consumers: Consumer) -> Iterator[None]:
        """Like `read_all`, but yield after each parser output and after `finish_run`."""
        for consumer in consumers:
            consumer.start_run(self.origin)
        run, tailer, now = self._run, self._tailer, time.time()
        reads_transfers = any(consumer.NEEDS_TRANSFERS for consumer in consumers)
        tailer.options = replace(tailer.options, reads_transfers=reads_transfers)
        while read_plan := tailer.plan_reads(run, now):
            self.parser = (run.reader and run.reader.parser) or self.parser
            read_result = tailer.process_chunks(read_plan, read_chunks(read_plan.requests, follow_links=True), now)
            self.on_read(self.source, read_result)
            self.diagnostics += map(self.catalog.extractor.restore_diagnostic_paths, read_result.diagnostics)
            self.dropped_records += read_result.output.dropped_records
            self.skipped_bytes += read_result.output.skipped_bytes
            map_devices(read_result.output, self._root)
            for consumer in consumers:
                consumer.add_output(read_result.output)
            del read_result  # Otherwise the batches of two reads would be in memory at once.
            yield
        self.columns = (run.row_count and self.parser and self.parser.columns) or ()
        for consumer in consumers:
            consumer.finish_run()
        yield

    def read_columns(self) -> list[str]:
        """Return the run's `op_summary` columns, or none if it has no rows. Only its start is read."""
        for _ in self.read_incrementally():
            if self.row_count and self.parser and self.parser.columns is not None:
                return list(self.parser.columns)
        return []

    def release_parser(self) -> None:
        """Free the parser's memory. The run cannot be read further."""
        self.parser = None
        self._run.close_reader()

    def get_outcome(self) -> RunOutcome:
        """Return the picklable state after `read_all` and `release_parser`."""
        return RunOutcome(
            self._run.get_result(), self.columns, self.diagnostics, self.dropped_records, self.skipped_bytes
        )

    def adopt_outcome(self, outcome: RunOutcome) -> bool:
        """Take the state of another process's reader instead of reading the run.

        Return False, and change nothing, if an earlier run may hold the same executions.
        """
        if self._run.linked_ids or outcome.run.identity.linked_ids or self.may_overlap(outcome):
            return False
        self.apply_outcome(outcome)
        return True

    def may_overlap(self, outcome: RunOutcome) -> bool:
        """Return whether `outcome` may have executions of a run that has been read or adopted in this process."""
        return self._tailer.index.may_overlap(self._run, outcome.run)

    def apply_outcome(self, outcome: RunOutcome) -> None:
        """Take the state of another process's reader unconditionally."""
        self._tailer.index.apply_result(self._run, outcome.run)
        _, self.columns, self.diagnostics, self.dropped_records, self.skipped_bytes = outcome

    def skip_run(self, reason: str) -> None:
        """Leave the run unread, with `reason` as its `empty_reason`. A known copy of another run is unchanged."""
        if self.status is not Status.DUPLICATE:
            self._run.stop_reading(Status.IGNORED, reason)
