"""Show what got slower or faster between two profiles, like with like. Exits 1 if a kernel that
matters is surely over the threshold, if a test case stopped passing, or if too little of the time
can be matched to judge."""

import argparse
import inspect
import math
import sys

from proftail.api.cluster import open_cluster_input
from proftail.api.comparison_builder import compare
from proftail.cli import arguments
from proftail.cli.progress import print_warnings, show_progress
from proftail.config import converters, loader
from proftail.exporters.reports import tables

_THRESHOLD_HELP = {
    "threshold": "how much slower a kernel may get",
    "min_impact": "the share of the total that a regression costs",
    "min_coverage": "the share of each side's time that must match",
    "total_threshold": "how much the kernels' total time, per marked step if any, may grow",
    "step_threshold": "how much a step, or else the span, may grow with idle time included",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a directory of profiler output, or one file")
    parser.add_argument("after", metavar="AFTER", help="the same after the change")
    arguments.add_format_arguments(parser, "table", "csv", "json", "markdown", default_row_limit=15)
    arguments.add_scheduler_argument(parser)

    matching_group = parser.add_argument_group("matching")
    matching_group.add_argument(
        "--match",
        choices=("kernel", "op-type"),
        default="kernel",
        help="what must be equal, besides shapes and dtypes (default: kernel)",
    )
    matching_group.add_argument(
        "--map",
        metavar="OLD=NEW",
        type=converters.create_argument_type(_parse_rename),
        action="append",
        default=[],
        help="count the kernel, op type or result OLD as NEW (repeatable)",
    )
    matching_group.add_argument(
        "--skip-warmup",
        metavar="N",
        type=converters.create_argument_type(converters.parse_count_or_zero),
        default=0,
        help="leave out the first N calls of each kernel and shape, in each run and device",
    )

    threshold_group = parser.add_argument_group("gates, in percent")
    for threshold_name, help_text in _THRESHOLD_HELP.items():
        default = inspect.signature(compare).parameters[threshold_name].default
        threshold_group.add_argument(
            loader.format_flag(threshold_name),
            metavar="PERCENT",
            type=converters.create_argument_type(_parse_percentage),
            default=default,
            help=f"{help_text} (default: {f'{default:g}' if default else 'no limit'})",
        )
    loader.add_settings(parser, "compare")


def run(args: argparse.Namespace) -> int:
    """Compare the two profiles and print the result. Return 0 if it passes the thresholds, or else 1."""
    settings = loader.load_settings(args)
    arguments.validate_format_arguments(args)
    profiles = [open_cluster_input(path, settings, args.scheduler) for path in (args.before, args.after)]
    with show_progress(*profiles):
        result = compare(
            *profiles,
            match=args.match,
            map=dict(args.map),
            skip_warmup=args.skip_warmup,
            top=arguments.get_row_limit(args),
            settings=settings,
            **{threshold_name: getattr(args, threshold_name) for threshold_name in _THRESHOLD_HELP},
        )
    warnings = result.warnings
    if args.format == "json":
        tables.write_json(result.to_dict(), sys.stdout)
    elif args.format == "csv":
        warnings = warnings + arguments.write_selected_table(result.build_flat_tables(), args)
        if not result.verdict.startswith("PASS"):
            warnings = [result.verdict, *warnings]
    else:
        tables.write_page(result.build_page(), sys.stdout, as_markdown=args.format == "markdown")
    print_warnings(warnings)
    return 0 if result.passed else 1


def _parse_rename(value: object) -> tuple[str, str]:
    old_name, _, new_name = str(value).partition("=")
    if not (old_name and new_name):
        raise ValueError("expected OLD=NEW")
    return old_name, new_name


def _parse_percentage(value: object) -> float:
    """Return a finite, non-negative percentage, written with or without `%`. Raises `ValueError`."""
    try:
        percent = float(str(value).removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ValueError("expected a percentage, such as 10 or 2.5%")
    return percent
