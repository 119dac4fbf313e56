"""Print one CSV row for each kernel execution, with the columns and values of the vendor's
op_summary. Runs follow each other; within one, rows go device by device in order of start."""

import argparse
import sys

from proftail.api.dump_writer import dump_csv, dump_parquet
from proftail.api.input import ProfileInput
from proftail.cli import arguments, output
from proftail.cli.progress import print_warnings, show_progress
from proftail.config import loader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_paths_argument(parser)
    parser.add_argument(
        "--format",
        choices=("csv", "parquet"),
        default="csv",
        help="parquet has the typed columns of proftail.api.load (default: csv)",
    )
    output.add_output_argument(parser)
    loader.add_settings(parser, "dump")


def run(args: argparse.Namespace) -> int:
    """Write the executions as CSV or Parquet to `args.output` or standard output. Return 0."""
    settings = loader.load_settings(args)
    # A database lacks the `cube_utilization(%)` column.
    profile = ProfileInput(args.paths, settings, prefers_csv=args.format == "csv")
    with show_progress(profile, enabled=bool(args.output) or not sys.stdout.isatty()):
        if args.format == "parquet":
            output.reject_terminal_output(args.output)
            with output.open_output(args.output, binary=True) as out:
                warnings = dump_parquet(profile, out)
        else:
            with output.open_output(args.output) as out:
                warnings = dump_csv(profile, out)
    print_warnings(warnings)
    return 0
