"""Delete runs that the daemon has counted in full, oldest first. The daemon may be running."""

import argparse
import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence

from rich.filesize import decimal

from proftail.common.errors import UserError
from proftail.common.escaping import escape_unprintable
from proftail.config import converters, loader
from proftail.control.prune import checkpoint, delete
from proftail.control.prune.candidates import INCLUDE_INCOMPLETE_FLAG, INCLUDE_MSMONITOR_FLAG, PruneCandidate
from proftail.control.prune.policy import INCLUDE_GOOD_FLAG, RetentionPolicy, plan_deletion
from proftail.daemon.state.default_directory import find_state_directory
from proftail.daemon.tailing.files import FileDiagnostic
from proftail.exporters.reports.tables import format_quantity

_MAX_EXAMPLE_PATHS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--older-than",
        metavar="DURATION",
        type=converters.create_argument_type(converters.parse_duration_or_zero),
        help="delete runs that were last written longer ago than this, such as 1d",
    )
    add(
        "--max-size",
        metavar="SIZE",
        type=converters.create_argument_type(converters.parse_size),
        help="delete runs until the rest take at most this, such as 500GB",
    )
    add(
        "--keep",
        metavar="GLOB",
        type=converters.create_argument_type(converters.parse_text),
        action="append",
        default=[],
        help="keep runs at or below a path that matches (repeatable)",
    )
    add(
        "--keep-last",
        metavar="N",
        type=converters.create_argument_type(converters.parse_count),
        default=0,
        help="keep the newest N finished, complete runs of each workload and rank",
    )
    add(
        "--keep-good",
        action="store_true",
        help=f"keep the runs that alerts compare with, even with {INCLUDE_GOOD_FLAG}",
    )
    for flag, description in (
        (INCLUDE_GOOD_FLAG, "each workload's last good run, and runs that a verdict cites"),
        (INCLUDE_INCOMPLETE_FLAG, "runs whose account is incomplete"),
        (INCLUDE_MSMONITOR_FLAG, "msMonitor files whose writer has ended"),
    ):
        add(flag, dest="flags", action="append_const", const=flag, help=f"also delete {description}")
    add("--dry-run", action="store_true", help="only say what would be deleted")
    loader.add_settings(parser, "prune")


def run(args: argparse.Namespace) -> int:
    """Delete the runs that the retention flags select, and print a summary. Return 1 if a selected run was not deleted
    or the rest exceed `--max-size`, or else 0.
    """
    settings = loader.load_settings(args)
    if args.older_than is None and args.max_size is None:
        raise UserError("at least one of --older-than and --max-size is required")
    roots = {os.path.realpath(root.path): root for root in reversed(settings.dirs)}
    if not any(map(os.path.exists, roots)):
        raise UserError(f"{settings.dirs[0].path}: no such file or directory")
    daemon_state = checkpoint.load_checkpoint(settings.state_dir or find_state_directory(roots))
    candidates = list(daemon_state.candidate_finder.find_candidates(list(roots)))
    flags = set(args.flags or ()) - ({INCLUDE_GOOD_FLAG} if args.keep_good else set())
    policy = RetentionPolicy(
        args.older_than, args.max_size, flags, args.keep, args.keep_last, daemon_state.citable_runs
    )
    selected, reasons = plan_deletion(candidates, policy, checkpoint.create_workload_resolver(roots), time.time())
    deleted = []
    for candidate in selected:
        if not (args.dry_run or daemon_state.candidate_finder.is_unchanged(candidate)):
            reasons[candidate.path] = "changed just now"
        elif _delete_run(candidate, {*roots, *daemon_state.roots}, args.dry_run):
            deleted.append(candidate)
    deleted_paths = {candidate.path for candidate in deleted}
    retained = [candidate for candidate in candidates if candidate.path not in deleted_paths]
    verb = "Would delete" if args.dry_run else "Deleted"
    print(f"{verb} {_format_count_and_size(deleted)}, leaving {len(retained):,} ({decimal(_sum_sizes(retained))}).")
    _print_retention_reasons(retained, reasons)
    if exceeds_max_size := args.max_size is not None and _sum_sizes(retained) > args.max_size:
        print("proftail: what is left is still above --max-size", file=sys.stderr)
    return int(exceeds_max_size or deleted != selected)


def _delete_run(candidate: PruneCandidate, watched_directories: Collection[str], dry_run: bool) -> bool:
    """Delete the profiler files of `candidate`, print the paths that remain, and return whether it succeeded."""
    try:
        remaining_paths = delete.delete_profiler_output(candidate.contents, watched_directories, dry_run)
    except OSError as error:
        print(
            f"proftail: {escape_unprintable(str(FileDiagnostic.from_os_error(candidate.path, error)))}", file=sys.stderr
        )
        return False
    print(
        f"{'would delete' if dry_run else 'deleted'} {escape_unprintable(candidate.path)} ({decimal(candidate.size)})"
    )
    for path in remaining_paths:
        print(f"  {'would leave' if dry_run else 'left'} {escape_unprintable(path)}: not recognised as profiler output")
    sys.stdout.flush()
    return True


def _print_retention_reasons(retained: Sequence[PruneCandidate], reasons: Mapping[str, str]) -> None:
    """Print the runs in `retained`, grouped by their retention reason. `reasons` is keyed by path."""
    groups: dict[str, list[PruneCandidate]] = {}
    for candidate in retained:
        if candidate.path in reasons:
            groups.setdefault(reasons[candidate.path], []).append(candidate)
    for reason, group in sorted(groups.items(), key=lambda item: -_sum_sizes(item[1])):
        print(f"Must stay, {reason}: {_format_count_and_size(group)}")
        for candidate in sorted(group, key=lambda candidate: -candidate.size)[:_MAX_EXAMPLE_PATHS]:
            print(f"  {escape_unprintable(candidate.path)}")
        if len(group) > _MAX_EXAMPLE_PATHS:
            print(f"  and {len(group) - _MAX_EXAMPLE_PATHS:,} more")


def _sum_sizes(candidates: Sequence[PruneCandidate]) -> int:
    return sum(candidate.size for candidate in candidates)


def _format_count_and_size(candidates: Sequence[PruneCandidate]) -> str:
    return f"{format_quantity(len(candidates), 'run')} ({decimal(_sum_sizes(candidates))})"
