"""Migrates an older checkpoint to the current schema version, one version at a time."""

from collections.abc import Callable
from typing import Any

from proftail.daemon.state.migrations import aggregates, results, runs
from proftail.daemon.state.schema import VERSION
from proftail.parsers.state import State

# By target version. Each step modifies its part of a checkpoint in place.
_STEPS: dict[int, tuple[Callable[[State], None], ...]] = {
    2: (runs.migrate_to_2, aggregates.migrate_to_2),
    3: (results.migrate_to_3, runs.migrate_to_3, aggregates.migrate_to_3),
}


def migrate_checkpoint(checkpoint: State, version: int) -> None:
    """Convert `checkpoint` from `version` to the current version, in place."""
    for target_version in range(version + 1, VERSION + 1):
        for step in _STEPS[target_version]:
            step(checkpoint)


def migrate_published(families: list[list[Any]], version: int) -> None:
    """Convert the content of the `published` file from `version` to the current version, in place."""
    if version < 3:
        results.migrate_published_to_3(families)
