"""Finds the runs that hold the same executions, so that a profiling session counts once.

The first run to yield kernels is the session's *source*. Another run is a *duplicate* if its executions agree with the
source's. A duplicate is read again to *fill in* what its source may lack. Runs in one session directory are
*siblings*: an export waits for a preferred sibling, but the directory decides identity only where content cannot.
"""

from collections.abc import Iterator, Mapping
from pathlib import PurePath

from proftail.daemon.tailing.deduplication import fingerprints
from proftail.daemon.tailing.deduplication.fingerprints import Agreement, Fingerprint, KernelTimes
from proftail.daemon.tailing.run import Run, Status
from proftail.daemon.tailing.run_counts import RunCompleteness
from proftail.parsers import registry

_SHORT_INPUT_ROWS = 2048  # A first read with fewer kernels may span fewer than `MIN_MATCHES` sampled kernels.
_UNDATED_MINUTE = 0  # The index key of an undated fingerprint.


def get_source_rank(run: Run) -> int:
    """Return the rank of the run's format as a source. Lower is better."""
    return registry.PARSERS.index(run.parser_class)


class Deduplicator:
    """Indexes runs by session name, directory and fingerprint, and links those of one session."""

    def __init__(self, runs: Mapping[str, Run]) -> None:
        self._runs = runs
        # A key is a session name, a directory, or a minute of a fingerprint.
        self._runs_by_key: dict[str | int, dict[Run, None]] = {}
        self._keys: dict[Run, set[str | int]] = {}

    def add_run(self, run: Run) -> None:
        """Index `run`. Call it again after the run has moved or its fingerprint has changed."""
        minutes = fingerprints.get_minutes(run.identity.fingerprint)
        self._set_keys(run, {*_get_sessions(run), *run.identity.session_names, *_get_directories(run), *minutes})

    def remove_run(self, run: Run) -> None:
        self._set_keys(run, set())
        del self._keys[run]

    def link_runs(self, run: Run, original: Run) -> None:
        """Record that `run` holds executions of the session of `original`, wherever either may move."""
        for other in (original, *self._get_linked_runs(original)):
            if other is not run and not _are_distinct(run, other):
                run.identity.add_link(other.id)
                other.identity.add_link(run.id)

    def unlink_run(self, run: Run) -> None:
        """Unlink a run that is gone or now holds another session. The linked runs inherit its coverage."""
        for other in self._get_linked_runs(run):
            other.inherit_coverage(run)
        run.leave_session()

    def get_related_runs(self, run: Run) -> list[Run]:
        """Return the linked runs and the siblings of `run`."""
        return list(dict.fromkeys([*self._get_linked_runs(run), *self._find_siblings(run)]))

    def get_sources(self, run: Run) -> list[Run]:
        """Return the linked runs that have counted executions."""
        return [
            other
            for other in self._get_linked_runs(run)
            if (other.row_count or other.status is Status.DUPLICATE) and other.progress.has_coverage
        ]

    def find_ignored_sibling(self, run: Run) -> Run | None:
        """Return a preferred sibling that is ignored. An export records no host, so it follows its raw data."""
        siblings = (other for other in self._find_siblings(run) if other.status is Status.IGNORED)
        return next(
            (
                other
                for other in siblings
                if other.identity.session_names and get_source_rank(other) < get_source_rank(run)
            ),
            None,
        )

    def find_source_of_empty_export(self, run: Run) -> Run | None:
        """Return a complete sibling of an export that has yielded no row, as after an interrupted analysis."""
        siblings = self._find_siblings(run) if run.is_export and run.is_unclassified else ()
        return next(
            (other for other in siblings if other.row_count and other.completeness is RunCompleteness.COMPLETE), None
        )

    def find_matches(self, run: Run, times: KernelTimes, rank: int | None) -> dict[Run, Agreement]:
        """Return the runs whose executions agree with `times`, the kernels of the latest read of `run`.

        An export that is read from its start is also compared with its own earlier content. Without `times`, the read
        had only executions that cannot be compared, and the siblings match.
        """
        is_first_read = run.identity.is_replaced or run.is_unclassified
        is_short = is_first_read and sum(map(len, times.values())) < _SHORT_INPUT_ROWS
        siblings = dict.fromkeys(self._find_siblings(run))
        matches = {}
        for other in dict.fromkeys([*siblings, *self._find_concurrent_runs(times)]):
            if not (other.row_count or other.status is Status.DUPLICATE or other is run):
                continue
            if not is_first_read and (
                other is run
                or _are_distinct(run, other)
                or (run.row_count and other.id in run.linked_ids)
                or fingerprints.has_enough_overlap(run.identity.fingerprint, other.identity.fingerprint, times)
            ):
                continue
            agreement = _compare_runs(run, rank, times, other, other in siblings, is_short)
            if agreement >= Agreement.SHIFTED and (other is not run or run.is_export):
                matches[other] = agreement
        return matches

    def may_overlap(self, run: Run) -> bool:
        """Return whether `run`, which was read without this index, may share executions with an indexed run."""
        return any(other.id != run.id and other.row_count for other in self._find_siblings(run)) or any(
            fingerprints.is_undated(run.identity.fingerprint)
            or fingerprints.is_undated(other.identity.fingerprint)
            or _compare_runs(run, run.identity.rank, run.identity.fingerprint, other, False, True) >= Agreement.SHIFTED
            or _compare_runs(other, other.identity.rank, other.identity.fingerprint, run, False, True)
            >= Agreement.SHIFTED
            for other in self._find_concurrent_runs(run.identity.fingerprint)
        )

    def has_pending_preferred_sibling(self, run: Run) -> bool:
        """Return whether a preferred sibling of `run` may still yield kernels."""
        return any(may_supersede(other, run) for other in self._find_siblings(run))

    def may_fill_in(self, run: Run) -> bool:
        """Return whether the duplicate `run` may hold executions that have not been counted.

        Only complete raw data is known to hold a whole session. An export of several files may hold a second session.
        """
        if not all(other.counts.is_known for other in (run, *self._get_linked_runs(run)) if other.row_count):
            return False
        has_several_files = sum(stream.endswith(".csv") for stream in run.location.files) > 1
        return any(
            source.counts.may_have_missing_records or source.is_export or has_several_files
            for source in self.get_sources(run)
            if source.status is not Status.DUPLICATE
        )

    def has_filtered_source(self, run: Run) -> bool:
        """Return whether `run` skipped more executions as already counted than its sources have counted.

        Coverage holds time ranges, so this happens after an export with only some kernels of its range was counted.
        """
        sources = self.get_sources(run)
        if not sources or not all(source.is_export and source.status is not Status.DUPLICATE for source in sources):
            return False
        return run.counts.counted_elsewhere > sum(
            source.row_count + source.progress.inherited_row_count for source in sources
        )

    def has_less_detailed_source(self, run: Run) -> bool:
        """Return whether the export `run` has details that are lost because a summary of its session was counted."""
        return (
            run.is_export
            and not run.parser_class.IS_SUMMARY
            and any(
                source.parser_class.IS_SUMMARY and source.row_count and not source.progress.is_filling
                for source in self.get_sources(run)
            )
        )

    def _set_keys(self, run: Run, keys: set[str | int]) -> None:
        """Replace the lookup keys of `run` with `keys`, in both directions of the index."""
        old_keys, self._keys[run] = self._keys.get(run, set()), keys
        for key in keys - old_keys:
            self._runs_by_key.setdefault(key, {})[run] = None
        for key in old_keys - keys:
            del self._runs_by_key[key][run]
            if not self._runs_by_key[key]:
                del self._runs_by_key[key]

    def _get_linked_runs(self, run: Run) -> list[Run]:
        return [self._runs[run_id] for run_id in run.linked_ids if run_id in self._runs]

    def _find_concurrent_runs(self, times: Fingerprint) -> list[Run]:
        """Return the runs that have a sampled kernel within a minute of one in `times`, or may have if undated."""
        if fingerprints.is_undated(times):
            return [other for other in self._keys if other.identity.fingerprint]
        minutes = sorted(fingerprints.get_minutes(times, margin=1) | ({_UNDATED_MINUTE} if times else set()))
        return list(dict.fromkeys(other for minute in minutes for other in self._runs_by_key.get(minute, ())))

    def _find_siblings(self, run: Run) -> Iterator[Run]:
        """Yield the runs in the session directory of `run`.

        Two `PROF_*` directories in one `*_ascend_pt` are different sessions, so one run's names must be a subset of
        the other's.
        """
        session_names = _get_sessions(run)
        for other in dict.fromkeys(
            candidate for name in sorted(session_names) for candidate in self._runs_by_key.get(name, ())
        ):
            other_session_names = frozenset(other.identity.session_names) or _get_sessions(other)
            if (
                other is not run
                and not _are_distinct(run, other)
                and (session_names <= other_session_names or other_session_names <= session_names)
            ):
                yield other
        for other in dict.fromkeys(
            candidate for key in _get_directories(run) for candidate in self._runs_by_key.get(key, ())
        ):
            if other.is_raw_data != run.is_raw_data:
                yield other


def may_supersede(other: Run, run: Run) -> bool:
    """Return whether `other` is a better source than `run`, and may still yield kernels."""
    is_live = other.status is Status.READING and bool(other.locations) and not other.schedule.is_settled
    return is_live and get_source_rank(other) < get_source_rank(run)


def _compare_runs(
    run: Run, rank: int | None, times: KernelTimes, other: Run, is_sibling: bool, is_short: bool
) -> Agreement:
    """Compare `times` of `run` with the fingerprint of `other`. `is_short` accepts a single matching kernel."""
    if _are_distinct(run, other):
        return Agreement.DIFFERENT
    is_same_format = other.parser_class is run.parser_class
    # The ranks of one job run the same kernels at nearly the same time.
    may_be_ranks = is_same_format and (
        run.is_raw_data or bool(run.location.session_names and other.location.session_names)
    )
    if may_be_ranks and rank != other.identity.rank and None not in (rank, other.identity.rank):
        return Agreement.DIFFERENT
    if fingerprints.is_undated(times) or fingerprints.is_undated(other.identity.fingerprint):
        kernel_count = other.counts.plausibility.task_count - other.counts.plausibility.unattributed_count
        agreement = fingerprints.compare_durations(times, other.identity.fingerprint, kernel_count)
    else:
        agreement = fingerprints.compare_times(
            times,
            other.identity.fingerprint,
            min_matches=1 if is_sibling or is_short else fingerprints.MIN_MATCHES,
            allow_shift=not may_be_ranks
            or (is_sibling and run.location.session_directory == other.location.session_directory),
            any_device=not is_same_format,
        )
    if agreement >= Agreement.SHIFTED or not is_sibling:
        return agreement
    is_misread = other.counts.incomplete_reason == "implausible"
    if is_misread or (agreement is Agreement.UNKNOWN and _may_contain(other, run, times)):
        return Agreement.EXACT
    return agreement


def _may_contain(other: Run, run: Run, times: KernelTimes) -> bool:
    """Return whether `times` are within the time range that `other` has counted, or either range is unknown."""
    has_ranges = all(side and not fingerprints.is_undated(side) for side in (times, other.identity.fingerprint))
    if not has_ranges or not other.counts.is_known:
        return not run.row_count
    coverage = other.progress.get_total_coverage()
    return any(
        coverage[device].contains_starts(rows[:, 0], ignore_gaps=True).all()
        for device, rows in times.items()
        if device in coverage
    )


def _get_sessions(run: Run) -> frozenset[str]:
    """Return the session names of the first location that has any. A renamed copy has none."""
    return next(filter(None, (location.session_names for location in (run.location, *run.locations))), frozenset())


def _get_directories(run: Run) -> list[str]:
    """Return the renamed directories of raw data; for an export, the parent directories that may be such."""
    if not run.parser_class.SOURCE_KIND:
        return []
    paths = (PurePath(location.run_key.path) for location in run.locations if not location.session_names)
    return [f"{directory}/" for path in paths for directory in ([path] if run.is_raw_data else path.parents[:2])]


def _are_distinct(run: Run, other: Run) -> bool:
    """Return whether their recorded host names or identities prove that the runs are different sessions."""
    if (
        (run.is_raw_data or other.is_raw_data)
        and run.identity.hostname
        and other.identity.hostname
        and run.identity.hostname != other.identity.hostname
    ):
        return True
    return run.parser_class is other.parser_class and bool(run.identity.content_ids and other.identity.content_ids)
