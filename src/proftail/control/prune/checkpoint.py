"""Loads the parts of the daemon's checkpoint that `prune` needs. It never writes to the state directory."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.live.aggregator import Aggregator
from proftail.common.errors import UserError
from proftail.config.settings import Root, Settings
from proftail.config.tailing_options import TailingOptions
from proftail.control.prune.candidates import CandidateFinder
from proftail.daemon.state.store import CHECKPOINT, PREVIOUS, DamagedStateError, StateStore
from proftail.daemon.tailing.files import is_within
from proftail.daemon.tailing.run import Run
from proftail.daemon.tailing.run_index import restore_runs
from proftail.daemon.tailing.run_selector import RunSelector, build_origin
from proftail.parsers.state import State


class CheckpointView(NamedTuple):
    """The daemon's state, as far as it determines what may be deleted."""

    candidate_finder: CandidateFinder
    roots: Collection[str]  # The directories that the daemon watches.
    citable_runs: Collection[str]  # The paths that a verdict cites.


def load_checkpoint(directory: Path) -> CheckpointView:
    """Load the checkpoint in `directory`. Raises `UserError`.

    It falls back to the previous checkpoint, since the daemon may be replacing the current one.
    """

    def build_view(saved_at: float, state: State) -> CheckpointView:
        """Restore the runs and the aggregator from `state`, and return what `prune` needs from them."""
        runs, aggregator = (restore_runs(state["catalog"], TailingOptions()), Aggregator(AggregatorOptions()))
        aggregator.restore_state(state["aggregator"])
        roots = {location.root for run in runs for location in run.locations}
        roots |= state["catalog"]["sealed"].keys()
        include, exclude = map(tuple, state["selection"][:2])
        selection = RunSelector(Settings(include=include, exclude=exclude))
        return CheckpointView(
            CandidateFinder(runs, saved_at, roots, selection), roots, aggregator.get_cited_run_paths()
        )

    store, cause = StateStore(directory), "no checkpoint here; is this the daemon's --state-dir?"
    for name in (CHECKPOINT, PREVIOUS):
        try:
            with suppress(FileNotFoundError):
                if view := store.read_file(name, partial(build_view, (directory / name).stat().st_mtime)):
                    return view
        except DamagedStateError as error:
            cause = f"{name} is damaged: {error}"
    raise UserError(f"{directory}: {cause}")


def create_workload_resolver(roots: Mapping[str, Root]) -> Callable[[Run], str]:
    """Return a function from a run to its workload label. As in the daemon, the innermost of `roots`, which are keyed
    by canonical path, determines it.
    """

    def get_workload(run: Run) -> str:
        root_path = max((path for path in roots if is_within(run.path, path)), key=len, default=None)
        return build_origin(run.id, run.path, roots[root_path]).workload if root_path else ""

    return get_workload
