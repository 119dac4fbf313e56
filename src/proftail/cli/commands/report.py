"""Summarise profiler output: what to try first, kernels by total time and what bounds them,
collectives, steps, why each device was idle, and benchmark results."""

import argparse
import sys

from proftail.api.cluster import open_cluster_input
from proftail.api.parallel import MAX_JOBS
from proftail.api.report_builder import report
from proftail.api.sessions import WindowFilter
from proftail.cli import arguments
from proftail.cli.progress import print_warnings, show_progress
from proftail.common.errors import UserError
from proftail.config import converters, loader
from proftail.exporters.reports import tables
from proftail.exporters.reports.summary_tables import describe_unattributed_tasks
lazy from proftail.api.exposition import render_metrics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_paths_argument(parser)
    arguments.add_format_arguments(parser, "table", "csv", "json", "prometheus", default_row_limit=30)
    parser.add_argument(
        "--by",
        choices=("kernel", "op-type", "shape", "run"),
        default="kernel",
        help="what makes one row (default: kernel)",
    )
    parser.add_argument(
        "--filter",
        metavar="REGEX",
        type=converters.create_argument_type(converters.parse_pattern),
        help="only what mentions this in a name, op type or core type, in any case",
    )
    arguments.add_step_argument(parser)
    arguments.add_window_arguments(parser)
    arguments.add_scheduler_argument(parser)
    parser.add_argument(
        "--jobs",
        metavar="N",
        type=converters.create_argument_type(converters.parse_count),
        help=f"processes that read runs (default: for long input, one a core, up to {MAX_JOBS})",
    )
    loader.add_settings(parser, "report")


def run(args: argparse.Namespace) -> int:
    """Print the report of `args.paths` in `args.format`, and its warnings. Return 0."""
    settings = loader.load_settings(args)
    arguments.validate_format_arguments(args)
    if args.scheduler and (args.jobs or args.format == "prometheus"):
        raise UserError("--scheduler cannot be combined with --jobs or --format prometheus")
    profile = open_cluster_input(args.paths, settings, args.scheduler)
    profile.select_windows(WindowFilter(args.since, args.until, args.latest))
    if args.format == "prometheus":
        if args.filter or args.top or args.step or args.by != "kernel":
            raise UserError("--format prometheus prints every series: omit --by, --filter, --step and --top")
        with show_progress(profile):
            text, warnings = render_metrics(profile)
        sys.stdout.buffer.write(text)
        print_warnings(warnings)
        return 0
    with show_progress(profile):
        pattern = args.filter.pattern if args.filter else ""
        result = report(
            profile,
            by=args.by,
            top=arguments.get_row_limit(args),
            filter=pattern,
            step=args.step,
            jobs=args.jobs,
            settings=settings,
        )
    warnings = result.warnings
    if args.format == "json":
        tables.write_json(result.to_dict(), sys.stdout)
    elif args.format == "csv":
        warnings += arguments.write_selected_table(result.build_flat_tables(), args)
        if unattributed := describe_unattributed_tasks(result.devices):
            warnings.append(f"not among the kernels: {unattributed}")
    else:
        tables.write_page(result.build_page(), sys.stdout)
    print_warnings(warnings)
    return 0
