"""Selects the candidates to delete under the user's retention policy."""

import glob
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proftail.config.settings import Settings
from proftail.control.prune.candidates import PruneCandidate
from proftail.daemon.tailing.files import is_within
from proftail.daemon.tailing.run import Run
from proftail.daemon.tailing.run_selector import RunSelector
from proftail.daemon.tailing.timeouts import ABANDONED_SECONDS

# A run without an end marker may only be paused. It must be idle for `older_than`, clamped between this value and
# `ABANDONED_SECONDS`.
MIN_IDLE_SECONDS = 3600.0

INCLUDE_GOOD_FLAG = "--include-good"
_GOOD_RUN_REASON = f"a workload's last good run, or one that a verdict cites (needs {INCLUDE_GOOD_FLAG})"


@dataclass(frozen=True)
class RetentionPolicy:
    """The retention options of `prune`. `older_than` is in seconds and `max_size` in bytes."""

    older_than: float | None = None
    max_size: int | None = None
    flags: Collection[str] = ()  # The flags that override blockers.
    keep: Sequence[str] = ()  # Path globs.
    keep_last: int = 0
    citable_runs: Collection[str] = ()  # The paths that a verdict cites.


class DeletionPlan(NamedTuple):
    """The candidates to delete, and why others are protected."""

    selected: list[PruneCandidate]  # Oldest first.
    retention_reasons: dict[str, str]  # The retention reason of each protected candidate, by path.


def plan_deletion(
    candidates: Sequence[PruneCandidate], policy: RetentionPolicy, get_workload: Callable[[Run], str], now: float
) -> DeletionPlan:
    """Select the unprotected candidates older than `policy.older_than`, and then more until the total fits
    `policy.max_size`. `now` is in Unix seconds.
    """
    ordered = sorted(candidates, key=lambda candidate: (candidate.modified_at, candidate.path))
    keep_filter = RunSelector(Settings(exclude=_expand_patterns(policy.keep)))
    reasons = {candidate.path: _get_retention_reason(candidate, policy, keep_filter, now) for candidate in ordered}
    run_counts: Counter[tuple[str, int | None]] = Counter()
    for candidate in reversed(ordered):
        is_complete = not (candidate.blockers or candidate.is_unfinished)
        for group in {
            (get_workload(run), run.identity.rank)
            for run in candidate.runs
            if is_complete and run.is_raw_data and run.row_count
        }:
            run_counts[group] += 1
            if run_counts[group] <= policy.keep_last:
                reasons[candidate.path] = "kept by --keep-last"
            elif run_counts[group] == 1 and INCLUDE_GOOD_FLAG not in policy.flags:
                reasons[candidate.path] = reasons[candidate.path] or _GOOD_RUN_REASON
    max_age = math.inf if policy.older_than is None else policy.older_than
    max_size = math.inf if policy.max_size is None else policy.max_size
    total_size, selected = sum(candidate.size for candidate in ordered), []
    for candidate in ordered:
        if not reasons[candidate.path] and (now - candidate.modified_at > max_age or total_size > max_size):
            selected.append(candidate)
            total_size -= candidate.size
    return DeletionPlan(selected, {path: reason for path, reason in reasons.items() if reason})


def _expand_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """Return `patterns` and their canonical forms. Run paths are canonical, but a pattern may be relative or contain a
    symbolic link.
    """
    resolved = [os.path.realpath(pattern) for pattern in patterns]
    return (*patterns, *resolved, *map(glob.escape, resolved))


def _get_retention_reason(
    candidate: PruneCandidate, policy: RetentionPolicy, keep_filter: RunSelector, now: float
) -> str:
    """Return why `candidate` must be retained, or "" if it may be deleted. `keep_filter` excludes the `--keep`
    globs.
    """
    paths = [candidate.path, *candidate.contents, *(run.path for run in candidate.runs)]
    if not all(map(keep_filter.is_directory_included, paths)):
        return "kept by --keep"
    if hard_blocker := next((blocker for blocker in candidate.blockers if not blocker.flag), None):
        return hard_blocker.text
    age = ABANDONED_SECONDS if policy.older_than is None else policy.older_than
    min_idle_seconds = min(max(age, MIN_IDLE_SECONDS), ABANDONED_SECONDS)
    if candidate.is_unfinished and now - candidate.modified_at < min_idle_seconds:
        return "not finished, and its job may still be alive"
    active_blockers = dict.fromkeys(blocker for blocker in candidate.blockers if blocker.flag not in policy.flags)
    reasons = [f"{blocker.text} (needs {blocker.flag})" for blocker in active_blockers]
    if INCLUDE_GOOD_FLAG not in policy.flags and any(is_within(path, candidate.path) for path in policy.citable_runs):
        reasons.append(_GOOD_RUN_REASON)
    return "; ".join(reasons)
