"""The input of a one-shot command: finds the runs below some paths, and sends them to consumers."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from proftail.aggregation.core.collectives.recorder import RankRun
from proftail.aggregation.core.consumer import Consumer, MergeableConsumer
from proftail.api.archives import ArchiveExtractor
from proftail.api.parallel import map_runs
from proftail.api.run_reader import RunCatalog, RunReader
from proftail.api.sessions import (
    Session,
    SessionStart,
    WindowFilter,
    group_sessions,
    merge_catalogs,
    read_session_start,
)
from proftail.common.errors import UserError
from proftail.config.settings import Settings
from proftail.daemon.self_metrics import SelfMetrics
from proftail.daemon.tailing.discovery.directory_lister import DirectoryLister, DiscoveredFile, RunKey
from proftail.daemon.tailing.discovery.scanner import DirectoryScanner, ScanResult
from proftail.daemon.tailing.drop_reasons import COUNTER_REASONS, ROUTINE_REASONS
from proftail.daemon.tailing.files import FileDiagnostic, is_within
from proftail.daemon.tailing.run import Status
from proftail.daemon.tailing.streams import StreamReadResult
from proftail.exporters.reports.tables import format_quantity
from proftail.parsers.sessions import find_framework_directory

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | ProfileInput

_NO_NPU_DATA = (
    "it has no PROF_* directory: no NPU-side data was recorded, so exporting cannot help; "
    "profile with ProfilerActivity.NPU among the activities"
)


class InputReadResult(NamedTuple):
    """The runs that `ProfileInput.read_runs` read, with its error and loss messages."""

    runs: list[RunReader]
    errors: list[str]  # Messages about unreadable paths and empty runs.
    losses: list[str]  # Messages about dropped records, skipped bytes and skipped copies.

    @property
    def warnings(self) -> list[str]:
        return self.errors + self.losses


class ProfileInput:
    """The runs at or below `paths`. Raises `UserError` for a path that does not exist.

    A path inside a run selects that whole run. Links are followed, and archives are extracted. With
    `prefers_csv`, a session that has both a CSV and a database is read from the CSV.
    """

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        settings: Settings,
        prefers_csv: bool = False,
        extractor: ArchiveExtractor | None = None,
    ) -> None:
        self.paths = [os.fspath(path) for path in paths]
        self.settings = settings
        self.on_progress: Callable[[int], object] = int  # Receives the bytes read so far, out of `total_bytes`.
        self.diagnostics: list[FileDiagnostic] = []  # Errors from scanning and extraction.
        self.self_metrics = SelfMetrics()
        self._read_bytes = 0
        self._scan_result = ScanResult(time.time())
        self._extractor = extractor or ArchiveExtractor()
        self.catalog = RunCatalog(self._scan_result, settings, self._extractor, prefers_csv).replace_files(
            self._list_files()
        )
        self.self_metrics.count_diagnostics(self.diagnostics)

    @cached_property
    def total_bytes(self) -> int:
        """The size of all files in the catalog."""
        return sum(discovered_file.file.size for discovered_file in self.catalog.scan_result.changed_files)

    def select_windows(self, window_filter: WindowFilter) -> None:
        """Remove the runs outside the selected windows. Raises `UserError` if none remains."""
        if not any(window_filter) or not (sessions := group_sessions(self.catalog.list_runs())):
            return
        sessions_by_start = {}
        for session, start in zip(sessions, self._read_starts(sessions), strict=True):
            if isinstance(start, str):
                self.diagnostics.append(FileDiagnostic(session[0].path, "empty", f"it is in no window: {start}"))
            else:
                rank_run = RankRun(session[0].origin, start.device, first_ns=start.start_ns, last_ns=start.start_ns)
                sessions_by_start[rank_run] = session
        selected = window_filter.select_runs(list(sessions_by_start))
        self.catalog = merge_catalogs(run for rank_run in selected for run in sessions_by_start[rank_run])
        vars(self).pop("total_bytes", None)

    def read_runs(
        self, *consumers: Consumer, jobs: int | None = 1, ignored_drop_reasons: Container[str] = ROUTINE_REASONS
    ) -> InputReadResult:
        """Send every run to `consumers`. Raises `UserError` if no run has executions or results.

        If all consumers are mergeable, up to `jobs` processes read the runs; None chooses the number by the
        input's size. Records dropped for `ignored_drop_reasons` give no warning.
        """
        runs = self.catalog.list_runs()
        mergeable = [consumer for consumer in consumers if isinstance(consumer, MergeableConsumer)]
        sequential = [consumer for consumer in consumers if not isinstance(consumer, MergeableConsumer)]
        for partials in self._map_partials(runs, mergeable, sequential, jobs):
            for consumer, partial in zip(mergeable, partials, strict=True):
                consumer.merge_partial(partial)
        return InputReadResult(runs, self._list_errors(runs), list(_describe_losses(runs, ignored_drop_reasons)))

    def resolve_step_kernel(self, step_kernel: str) -> str:
        """Return `step_kernel`, or the setting of that name if it is empty."""
        return step_kernel or self.settings.step_kernel or ""

    def iterate_runs(self, runs: Iterable[RunReader] | None = None) -> Iterator[RunReader]:
        """Yield `runs`, by default all, and report progress. Read each run before taking the next."""
        self._read_bytes = expected_bytes = 0
        for run in runs or self.catalog.list_runs():
            run.on_read = self._count_read
            yield run
            run.release_parser()
            expected_bytes += run.size
            self._advance_progress(max(expected_bytes - self._read_bytes, 0))
            self.self_metrics.increment_counter(
                "incomplete_runs", bool(run.counts.incomplete_reason), run.counts.incomplete_reason
            )

    def _list_files(self) -> list[DiscoveredFile]:
        """Return the files of all runs, and record the diagnostics of the search."""
        files_by_run: dict[RunKey, dict[str, DiscoveredFile]] = defaultdict(dict)
        for path in self.paths:
            for discovered_file in self._discover_files(path):
                files_by_run[discovered_file.run_key][discovered_file.file.path] = discovered_file
        run_keys = self._select_run_keys(files_by_run)
        self.diagnostics += self._extractor.diagnostics
        return [discovered_file for run_key in run_keys for discovered_file in files_by_run[run_key].values()]

    def _read_starts(self, sessions: Sequence[Session]) -> Iterator[SessionStart | str]:
        """Yield the result of `read_session_start` for each of `sessions`."""
        return (read_session_start(merge_catalogs(session)) for session in sessions)

    def _map_partials(
        self,
        runs: Sequence[RunReader],
        mergeable: Sequence[MergeableConsumer],
        sequential: Sequence[Consumer],
        jobs: int | None,
    ) -> Iterator[list[MergeableConsumer]]:
        """Read `runs` in order, and yield each one's partial result for every consumer in `mergeable`."""
        with closing(map_runs(runs, mergeable, 1 if sequential else jobs)) as results:
            for run, result in zip(self.iterate_runs(runs), results, strict=True):
                if result and run.adopt_outcome(result.outcome):
                    yield result.partials
                else:
                    partials = [consumer.create_partial(run.origin) for consumer in mergeable]
                    run.read_all(*partials, *sequential)
                    yield partials

    def _count_read(self, source: str, read_result: StreamReadResult) -> None:
        self.self_metrics.count_read_result(source, read_result)
        self._advance_progress(read_result.read_bytes)

    def _advance_progress(self, byte_count: int) -> None:
        self._read_bytes += byte_count
        self.on_progress(min(self._read_bytes, self.total_bytes))

    def _list_errors(self, runs: Sequence[RunReader]) -> list[str]:
        """Return the errors of the search and of `runs`. Raises `UserError` with the first if no run has data."""
        errors = [*self.diagnostics, *(diagnostic for run in runs for diagnostic in run.diagnostics)]
        empty_run_errors = [
            FileDiagnostic(run.path, "empty", run.empty_reason)
            for run in runs
            if not run.row_count and run.status is not Status.DUPLICATE
        ]
        if not any(run.row_count for run in runs):
            read_errors = [error for error in errors if error.reason in ("permission_denied", "unreadable")]
            if not (causes := read_errors or empty_run_errors or errors):
                raise UserError(f"{', '.join(self.paths)}: no profiler output found")
            raise UserError(f"{causes[0]}{f' (and {len(causes) - 1} more)' if len(causes) > 1 else ''}")
        reported = {(error.path, error.message) for error in errors}
        errors += [error for error in empty_run_errors if (error.path, error.message) not in reported]
        return list(dict.fromkeys(map(str, errors)))

    def _discover_files(self, input_path: str) -> list[DiscoveredFile]:
        """Return the files of the runs at or below `input_path`. Raises `UserError` if it cannot be accessed."""
        try:
            os.stat(input_path)
        except OSError as error:
            raise UserError(str(FileDiagnostic.from_os_error(input_path, error))) from None
        # A link to a directory is resolved, because the real name identifies the run. A link to a file is not, because
        # the link's name may identify the file.
        path = os.path.realpath(input_path) if os.path.isdir(input_path) else os.path.abspath(input_path)
        error_count = len(self.diagnostics) + len(self._extractor.diagnostics)
        files = [
            discovered_file
            for search_path in self._extractor.expand_archives(path)
            for discovered_file in self._find_run_files(search_path)
        ]
        if (
            not files
            and len(self.paths) > 1
            and error_count == len(self.diagnostics) + len(self._extractor.diagnostics)
        ):
            self.diagnostics.append(FileDiagnostic(input_path, "empty", "no profiler output found"))
        return files

    def _select_run_keys(self, files_by_run: Mapping[RunKey, Mapping[str, DiscoveredFile]]) -> list[RunKey]:
        """Return the keys that are runs, and record a diagnostic for each framework directory without NPU data."""
        streams = {
            run_key: {discovered_file.stream for discovered_file in files_by_run[run_key].values()}
            for run_key in files_by_run
        }
        run_keys = [run_key for run_key in files_by_run if run_key.parser_class.is_run(streams[run_key])]
        directories_with_runs = {
            find_framework_directory(Path(self._extractor.restore_source_paths(run_key.path))) for run_key in run_keys
        }
        for run_key in files_by_run:
            directory = find_framework_directory(Path(self._extractor.restore_source_paths(run_key.path)))
            if directory and directory not in directories_with_runs:
                self.diagnostics.append(FileDiagnostic(str(directory), "empty", _NO_NPU_DATA))
        return run_keys

    def _find_run_files(self, path: str) -> list[DiscoveredFile]:
        """Return the files at or below `path`, and the other files of a run that `path` is inside."""
        files = self._scan_path(path)
        for run_key in {discovered_file.run_key for discovered_file in files}:
            if not is_within(run_key.path, path) and os.path.isdir(run_key.path):
                files += [
                    discovered_file
                    for discovered_file in self._scan_path(run_key.path)
                    if discovered_file.run_key == run_key
                ]
            elif (output_directory := Path(run_key.path).parent).name == "ASCEND_PROFILER_OUTPUT":
                # The rank of an export is in the metadata files, which may be outside `path`.
                metadata = [
                    file
                    for file in map(str, output_directory.parent.glob("profiler_*.json"))
                    if not is_within(file, path)
                ]
                files += [
                    discovered_file
                    for file in metadata
                    for discovered_file in self._scan_path(file)
                    if discovered_file.run_key == run_key
                ]
        return files

    def _scan_path(self, path: str) -> list[DiscoveredFile]:
        """Scan `path` once, record its diagnostics, and return the discovered files."""
        scan_result = DirectoryScanner(path, DirectoryLister(follow_links=True)).scan_root(self._scan_result.time)
        self._scan_result.missing_files |= scan_result.missing_files
        diagnostics = scan_result.diagnostics or [FileDiagnostic(path, "unreadable", scan_result.root_error)] * bool(
            scan_result.root_error
        )
        source_diagnostics = map(self._extractor.restore_diagnostic_paths, diagnostics)
        self.diagnostics += [diagnostic for diagnostic in source_diagnostics if diagnostic not in self.diagnostics]
        return list(map(self._extractor.assign_to_source_run, scan_result.changed_files))


def open_input(paths: Paths, settings: Settings | None) -> ProfileInput:
    """Return the input at one path or several. A `ProfileInput` is returned as it is, with its own settings."""
    if isinstance(paths, ProfileInput):
        return paths
    return ProfileInput([paths] if isinstance(paths, str | os.PathLike) else paths, settings or Settings())


def check_step_kernel(step_kernel: str, was_used: bool, side: str = "") -> list[str]:
    """Return a warning if `step_kernel` is set but delimited no step. `side` names a side of a comparison."""
    runs = f"run of {side}" if side else "run"
    message = f"--step-kernel {step_kernel}: no {runs} without step marks has that kernel"
    return [message] if step_kernel and not was_used else []


def _describe_losses(runs: Iterable[RunReader], ignored_drop_reasons: Container[str]) -> Iterator[str]:
    """Yield a warning for each run that has losses, is implausible, or duplicates a run of the same format."""
    sources = set()
    for run in runs:
        kinds = (("dropped", "record", run.dropped_records), ("skipped", "byte", run.skipped_bytes))
        losses = [
            f"{verb} {format_quantity(count, 'counter ' * (reason in COUNTER_REASONS) + noun)} "
            f"({reason.replace('_', ' ')})"
            for verb, noun, counts in kinds
            for reason, count in sorted(counts.items())
            if count and reason not in ignored_drop_reasons
        ]
        if losses:
            yield f"{run.path}: {', '.join(losses)}"
        if run.row_count and run.counts.plausibility.get_evidence():
            yield f"{run.path}: incomplete, as {run.counts.describe_incomplete_reason()}"
        if run.row_count:
            sources.add(run.source)
        elif run.status is Status.DUPLICATE and run.source in sources:
            # An export beside its raw data is normal, but a duplicate in the same format may be a mistake.
            yield f"{run.path}: skipped, since {run.empty_reason}"
