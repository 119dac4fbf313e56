"""Reads an input on the workers of a Dask cluster. Only file metadata and partial results cross the network.

The workers list their files, and this process builds one catalog from the lists. Each session is then one task, which
only the workers that have its files may run. Its partial results are merged as those of the local process pool are.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from proftail.aggregation.core.consumer import Consumer, MergeableConsumer
from proftail.api.archives import ArchiveExtractor, find_archives
from proftail.api.input import Paths, ProfileInput, open_input
from proftail.api.parallel import MapResult, read_partials
from proftail.api.run_reader import RunCatalog, RunReader
from proftail.api.sessions import Session, SessionStart, group_sessions, merge_catalogs, read_session_start
from proftail.common.errors import UserError
from proftail.common.version import get_version
from proftail.config.settings import Settings
from proftail.daemon.tailing.discovery.directory_lister import DiscoveredFile, RunKey
from proftail.daemon.tailing.discovery.scanner import ScanResult
from proftail.daemon.tailing.files import FileDiagnostic

_CONNECT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.5
_LOST_REASON = "it was not read, because every worker that has its files was lost"
_OVERLAP_REASON = "skipped, since a run in another directory may hold the same executions"

type _RunName = tuple[str, str]  # A run's path and source.


class _Listing(NamedTuple):
    """What one worker has at the input's paths."""

    version: str
    existing_paths: list[str]
    scan_result: ScanResult
    diagnostics: list[FileDiagnostic]


class _Task[T](NamedTuple):
    function: Callable[[], T]
    workers: Collection[str]  # The addresses of those that may run it.


def open_cluster_input(paths: Paths, settings: Settings | None, scheduler: str | None) -> ProfileInput:
    """Return the input on the Dask cluster at the address `scheduler`, or like `open_input` if that is not set."""
    if not scheduler or isinstance(paths, ProfileInput):
        return open_input(paths, settings)
    return ClusterInput([paths] if isinstance(paths, str | os.PathLike) else paths, settings or Settings(), scheduler)


class ClusterInput(ProfileInput):
    """The runs that the workers of `scheduler` have at or below `paths`. Only mergeable consumers can read them."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]], settings: Settings, scheduler: str) -> None:
        self._scheduler = scheduler
        self._workers_by_run: dict[RunKey, set[str]] = defaultdict(set)
        super().__init__(paths, settings)

    def _list_files(self) -> list[DiscoveredFile]:
        """Return the files that the workers list, and record which workers have each run. Raises `UserError` if no
        worker has a path, or if two have different files at one path.
        """
        files_by_run: dict[RunKey, list[DiscoveredFile]] = {}
        missing_paths = dict.fromkeys(self.paths)
        for worker, listing in self._fetch_listings():
            missing_paths = {path: None for path in missing_paths if path not in listing.existing_paths}
            self._scan_result.missing_files |= listing.scan_result.missing_files
            self.diagnostics += listing.diagnostics
            worker_files = defaultdict(list)
            for file in listing.scan_result.changed_files:
                worker_files[file.run_key].append(file)
            for run_key, files in worker_files.items():
                if _get_file_stamps(files_by_run.setdefault(run_key, files)) != _get_file_stamps(files):
                    raise UserError(
                        f"{run_key.path}: the workers {min(self._workers_by_run[run_key])} and {worker} have different "
                        "files at this path; wait until the run has ended, or give each host's runs distinct paths"
                    )
                self._workers_by_run[run_key].add(worker)
        if missing_paths:
            raise UserError(f"{', '.join(missing_paths)}: no worker of {self._scheduler} has this path")
        self.diagnostics = list(dict.fromkeys(self.diagnostics))
        return [file for files in files_by_run.values() for file in files]

    def _fetch_listings(self) -> Iterator[tuple[str, _Listing]]:
        """Yield each worker's address and file listing. Record a lost worker in `diagnostics`, and raise `UserError` if
        there is no worker or one has another version.
        """
        with self._connect_client() as client:
            if not (workers := sorted(client.nthreads())):
                raise UserError(f"--scheduler {self._scheduler}: it has no workers")
            tasks = [_Task(partial(_list_worker_files, self.paths, self.settings), [worker]) for worker in workers]
            for worker, listing in zip(workers, _run_tasks(client, tasks), strict=True):
                if listing is None:
                    self.diagnostics.append(FileDiagnostic(worker, "unreadable", "lost before it listed its runs"))
                elif listing.version != get_version():
                    raise UserError(f"the worker {worker} has proftail {listing.version}, but needs {get_version()}")
                else:
                    yield worker, listing

    def _read_starts(self, sessions: Sequence[Session]) -> Iterator[SessionStart | str]:
        parts = [self._partition_session(session)[0] for session in sessions]
        tasks = [_Task(partial(read_session_start, merge_catalogs(runs)), workers) for workers, runs in parts]
        with self._connect_client() as client:
            yield from (start or _LOST_REASON for start in _run_tasks(client, tasks))

    def _map_partials(
        self,
        runs: Sequence[RunReader],
        mergeable: Sequence[MergeableConsumer],
        sequential: Sequence[Consumer],
        jobs: int | None,
    ) -> Iterator[list[MergeableConsumer]]:
        """Read `runs` on the workers that have them, and yield each run's partial consumers in order, skipping lost
        runs.
        """
        assert not sequential, "a consumer that is not mergeable cannot run on a cluster"
        run_indexes = {run: index for index, run in enumerate(runs)}
        parts = [part for session in group_sessions(runs) for part in self._partition_session(session)]
        parts.sort(key=lambda part: run_indexes[part[1][0]])
        tasks = []
        for workers, part_runs in parts:
            partials = {
                (run.path, run.source): [consumer.create_partial(run.origin) for consumer in mergeable]
                for run in part_runs
            }
            tasks.append(_Task(partial(_read_session, merge_catalogs(part_runs), partials), workers))
        parts_by_first_run = {part_runs[0]: part_runs for _, part_runs in parts}
        pending: dict[RunReader, list[MergeableConsumer]] = {}
        with self._connect_client() as client:
            results = _run_tasks(client, tasks)
            for run in self.iterate_runs(runs):
                if run in parts_by_first_run:
                    map_results = next(results)
                    pending |= _adopt_results(parts_by_first_run[run], map_results or {})
                if run in pending:
                    yield pending.pop(run)

    def _partition_session(self, session: Session) -> list[tuple[frozenset[str], Session]]:
        """Return the runs of `session` with the workers that can read them: as one part, if a worker has them all."""
        parts: dict[frozenset[str], Session] = defaultdict(list)
        for run in session:
            parts[frozenset(self._workers_by_run[run.run_key])].append(run)
        common_workers = frozenset.intersection(*parts)
        return [(common_workers, session)] if common_workers else list(parts.items())

    @contextmanager
    def _connect_client(self) -> Iterator[Any]:
        """Yield a connected `distributed.Client`. Dask's own configuration supplies the TLS files."""
        try:
            import distributed
        except ImportError:
            raise UserError("--scheduler needs Dask: pip install 'proftail[cluster]'") from None
        try:
            client = distributed.Client(self._scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"--scheduler {self._scheduler}: cannot connect: {error}") from None
        with client:
            yield client


def _run_tasks[T](client: Any, tasks: Sequence[_Task[T]]) -> Iterator[T | None]:
    """Yield the result of each of `tasks`, or None if all its workers are lost. Dask retries on the remaining ones."""
    futures = [client.submit(task.function, workers=list(task.workers), pure=False) for task in tasks]
    futures.reverse()  # Popping a future releases its result on the worker.
    for task in tasks:
        yield _wait_for_result(client, futures.pop(), task.workers)


def _wait_for_result(client: Any, future: Any, workers: Collection[str]) -> Any:
    """Return the result of `future`, or None if its `workers` were lost. Raises `UserError` if the task fails or the
    scheduler disconnects.
    """
    from distributed import KilledWorker

    while True:
        try:
            return future.result(timeout=_POLL_SECONDS)
        except KilledWorker:
            return None
        except TimeoutError:  # Dask keeps a task whose workers are gone queued forever.
            if client.status != "running":
                raise UserError("--scheduler: the connection to the scheduler was lost") from None
            if client.nthreads().keys().isdisjoint(workers):
                return None
        except Exception as error:
            raise UserError(f"--scheduler: a task of the worker {min(workers)} failed: {error!r}") from error


def _adopt_results(runs: Session, results: dict[_RunName, MapResult]) -> dict[RunReader, list[MergeableConsumer]]:
    """Apply one task's `results` to its `runs`, and return the partial results that are to be merged."""
    results_by_run = {run: results[name] for run in runs if (name := (run.path, run.source)) in results}
    has_overlap = any(run.may_overlap(result.outcome) for run, result in results_by_run.items())
    for run in runs:
        if has_overlap or run not in results_by_run:
            run.skip_run(_OVERLAP_REASON if has_overlap else _LOST_REASON)
        else:
            run.apply_outcome(results_by_run[run].outcome)
    return {} if has_overlap else {run: result.partials for run, result in results_by_run.items()}


def _get_file_stamps(files: Sequence[DiscoveredFile]) -> list[tuple[str, int, int]]:
    return [(file.file.path, file.file.size, file.file.modified_ns) for file in files]


class _ArchiveRejecter(ArchiveExtractor):
    """Reports archives instead of extracting them, since a temporary directory would not outlive its task."""

    def expand_archives(self, path: str) -> list[str]:
        message = "--scheduler does not read archives or compressed files: extract it first"
        self.diagnostics += (FileDiagnostic(archive, "unreadable", message) for archive in find_archives(path))
        return [path]


def _list_worker_files(paths: Sequence[str], settings: Settings) -> _Listing:
    """Return what this process has at `paths`. Runs on a worker."""
    profile = ProfileInput(filter(os.path.lexists, paths), settings, extractor=_ArchiveRejecter())
    # A directory that is empty here may have runs on other workers.
    diagnostics = [item for item in profile.diagnostics if item.reason != "empty" or item.path not in paths]
    return _Listing(get_version(), profile.paths, profile.catalog.scan_result, diagnostics)


def _read_session(catalog: RunCatalog, partials: dict[_RunName, list[MergeableConsumer]]) -> dict[_RunName, MapResult]:
    """Read the runs in `catalog` in order, each into its `partials`. Runs on a worker."""
    named_runs = (((run.path, run.source), run) for run in catalog.list_runs())
    return {name: read_partials(run, partials[name]) for name, run in named_runs if name in partials}
