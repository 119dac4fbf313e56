"""Groups runs by profiling session, and selects the sessions of some profiling windows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import PurePath
from typing import NamedTuple

from proftail.aggregation.core.collectives.recorder import RankRun
from proftail.aggregation.core.collectives.windows import partition_windows
from proftail.aggregation.core.consumer import Consumer
from proftail.api.run_reader import RunCatalog, RunReader
from proftail.common.errors import UserError
from proftail.parsers.batch import END_OF_TIME, Batch, DeviceInfo

type Session = list[RunReader]  # The raw data and the exports of one profile, in read order.


class SessionStart(NamedTuple):
    """The first execution that was read from a session."""

    device: DeviceInfo
    start_ns: int


class WindowFilter(NamedTuple):
    """Selects the windows that start from `since` to `until`. With `latest`, only each job's last one of those."""

    since: datetime | None = None
    until: datetime | None = None
    latest: bool = False

    def select_runs(self, runs: Sequence[RankRun]) -> set[RankRun]:
        """Return those of `runs` whose window is selected. Raises `UserError` if there is none."""
        since = self.since.timestamp() if self.since else -math.inf
        until = self.until.timestamp() if self.until else math.inf
        windows = [(min(run.first_ns for run in window) / 1e9, window) for window in partition_windows(runs)]
        if not windows:
            raise UserError("--latest, --since and --until need executions with timestamps, and the input has none")
        selected = [window for start, window in sorted(windows, key=lambda item: item[0]) if since <= start <= until]
        if not selected:
            first, last = (_format_time(function(start for start, _ in windows)) for function in (min, max))
            raise UserError(f"no window starts between --since and --until; they start from {first} to {last}")
        if self.latest:
            selected = list({window[0].job: window for window in selected}.values())
        return {run for window in selected for run in window}


def group_sessions(runs: Sequence[RunReader]) -> list[Session]:
    """Return `runs` grouped by session directory. An export also joins the renamed raw directory that contains it."""
    keys_by_name: dict[str, str] = {}  # Maps every name of a session to one of them.
    sessions: dict[str, Session] = defaultdict(list)
    for run in runs:
        names = sorted(run.sessions) or [run.path]
        known_names = names if run.sessions else [run.path, *map(str, PurePath(run.path).parents[:2])]
        key = next((keys_by_name[name] for name in known_names if name in keys_by_name), names[0])
        keys_by_name |= dict.fromkeys(names, key)
        sessions[key].append(run)
    return list(sessions.values())


def merge_catalogs(runs: Iterable[RunReader]) -> RunCatalog:
    """Return a catalog of the files of `runs`, which must not be empty."""
    catalogs = [run.catalog for run in runs]
    return catalogs[0].replace_files({file for catalog in catalogs for file in catalog.scan_result.changed_files})


def read_session_start(catalog: RunCatalog) -> SessionStart | str:
    """Return the start of the session in `catalog`, or the reason that it has none. Only its beginning is read."""
    finder, runs = _StartFinder(), catalog.list_runs()
    for run in runs:
        for _ in run.read_incrementally(finder):
            if finder.start:
                run.release_parser()
                return finder.start
    return runs[0].empty_reason or "it has no timestamps"


class _StartFinder(Consumer):
    def __init__(self) -> None:
        self.start: SessionStart | None = None

    def add_batch(self, batch: Batch) -> None:
        start_ns = int(batch.start_ns.min(initial=END_OF_TIME, where=batch.start_ns > 0))
        if self.start is None and start_ns < END_OF_TIME:
            self.start = SessionStart(batch.device._replace(communicators=()), start_ns)


def _format_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")
