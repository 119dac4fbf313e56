"""Identifies a run by its content ids, or by its name or inode if its content has no id."""

from collections.abc import Collection, Hashable, Iterable
from pathlib import PurePath

from proftail.daemon.tailing.discovery.directory_lister import DiscoveredFile
from proftail.daemon.tailing.locations import RunLocation
from proftail.daemon.tailing.run import Run


class RunIdentityIndex:
    """Maps content ids, location names and file ids to runs."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, Hashable], list[Run]] = {}
        self._keys: dict[Run, set[Hashable]] = {}

    def add_run(self, run: Run) -> None:
        """Index `run`. Call it again after the run has moved or has a new content id."""
        keys: set[Hashable] = set(run.identity.content_ids.values())
        # Directories of two hosts may have the same name, so raw data is indexed by name only once its host is known.
        if not keys and (run.identity.hostname is not None or not run.is_raw_data):
            keys = {run.location.name, run.identity.file_id}
        self._set_keys(run, keys)

    def remove_run(self, run: Run) -> None:
        self._set_keys(run, set())
        del self._keys[run]

    def find_by_content(self, location: RunLocation) -> list[Run]:
        """Return the runs whose content is at `location`, with those that have counted rows first."""
        parser_class, content_ids = location.run_key.parser_class, location.get_content_ids()
        runs = self._find_runs(parser_class.SOURCE, content_ids)
        runs = [
            run
            for run in runs
            if parser_class.REWRITES or not _has_conflicting_ids(content_ids, run.identity.content_ids)
        ]
        return sorted(runs, key=lambda run: (not run.row_count, run.schedule.discovered_at, run.id))

    def find_by_hint(self, location: RunLocation) -> Run | None:
        """Return a run that has the name or a file id of `location`, or None."""
        runs = self._find_runs(location.run_key.parser_class.SOURCE, [*location.iter_file_ids(), location.name])
        return runs[0] if runs else None

    def find_by_file(self, discovered_file: DiscoveredFile) -> tuple[Run | None, str]:
        """Return the run and stream that a separate file is a copy of. An original file name counts as a content id."""
        is_renamed = discovered_file.run_key.path == discovered_file.file.path
        for run in self._find_runs(
            discovered_file.run_key.parser_class.SOURCE, [discovered_file.identity, discovered_file.stream]
        ):
            if run.identity.content_ids.get(discovered_file.stream) in (
                discovered_file.identity,
                discovered_file.stream,
            ):
                return run, discovered_file.stream
            for stream, identity in run.identity.content_ids.items():
                if identity == discovered_file.identity and (is_renamed or _was_renamed(discovered_file, stream)):
                    return run, stream
        return None, discovered_file.stream

    def _find_runs(self, source: str, keys: Iterable[Hashable]) -> list[Run]:
        return list(dict.fromkeys(run for key in keys for run in self._runs.get((source, key), ())))

    def _set_keys(self, run: Run, keys: set[Hashable]) -> None:
        """Replace the identity keys of `run` with `keys`, in both directions of the index."""
        old_keys, self._keys[run] = self._keys.get(run, set()), keys
        for key in keys - old_keys:
            self._runs.setdefault((run.parser_class.SOURCE, key), []).append(run)
        for key in old_keys - keys:
            self._runs[run.parser_class.SOURCE, key].remove(run)
            if not self._runs[run.parser_class.SOURCE, key]:
                del self._runs[run.parser_class.SOURCE, key]


def _was_renamed(discovered_file: DiscoveredFile, stream: str) -> bool:
    """Return whether the file that `stream` is named after matched only by its content."""
    return (
        discovered_file.run_key.parser_class.match_file(PurePath(discovered_file.file.path).with_name(stream), bytes)
        is None
    )


def _has_conflicting_ids(content_ids: Collection[str], other_ids: Collection[str]) -> bool:
    """Return whether two of the content ids have the same first word but are not equal."""
    all_ids = {*content_ids, *other_ids}
    return len({content_id.partition(" ")[0] for content_id in all_ids}) < len(all_ids)
