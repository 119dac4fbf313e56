"""The arguments that the one-shot commands share: input paths, output format and row limit."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from proftail.common.errors import UserError
from proftail.common.table import Table
from proftail.config import converters
from proftail.exporters.reports import tables


def add_paths_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a directory at or above profiler output, a file or an archive"
    )


def add_scheduler_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "read the paths on the workers of this Dask scheduler, such as tls://head:8786"
    parser.add_argument("--scheduler", metavar="ADDRESS", help=help_text)


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `WindowFilter`."""
    time_type = converters.create_argument_type(_parse_time)
    help_text = "only windows that start at or after this ISO 8601 time, or this long ago, such as 2h"
    parser.add_argument("--since", metavar="TIME", type=time_type, help=help_text)
    parser.add_argument("--until", metavar="TIME", type=time_type, help="only windows that start at or before this")
    parser.add_argument("--latest", action="store_true", help="only the last profiling window of each job")


def _parse_time(value: object) -> datetime:
    """Return the time of an ISO 8601 string, local unless it has an offset, or of a duration before now."""
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(str(value)).astimezone()
    with suppress(ValueError, OverflowError):
        if not str(value).isdigit():  # A bare number could also be a Unix time.
            return datetime.now().astimezone() - timedelta(seconds=converters.parse_duration(value))
    raise ValueError("expected a time such as 2026-05-28T20:30, or a duration such as 2h")


def add_step_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "only this step, or these steps, of each run and device"
    parser.add_argument(
        "--step", metavar="N[-M]", type=converters.create_argument_type(_parse_step_range), help=help_text
    )


def _parse_step_range(value: object) -> range:
    """Return the steps of `N` or the inclusive range `N-M`. Raises `ValueError`."""
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", str(value))
    if not (match and (steps := range(int(match[1]), int(match[2] or match[1]) + 1))):
        raise ValueError("expected a step's number, or a range such as 2-5")
    return steps


def add_format_arguments(parser: argparse.ArgumentParser, *formats: str, default_row_limit: int) -> None:
    """Add `--format`, `--top` and `--table`. `default_row_limit` applies to text and Markdown without `--top`."""
    parser.set_defaults(default_row_limit=default_row_limit)
    parser.add_argument("--format", choices=formats, default="table", help="(default: table)")
    parser.add_argument(
        "--top",
        metavar="N",
        type=converters.create_argument_type(converters.parse_count_or_zero),
        help=f"rows in a table; 0 for all (default: {default_row_limit}, but all in CSV and JSON)",
    )
    parser.add_argument("--table", metavar="NAME", help="the table that --format csv prints")


def validate_format_arguments(args: argparse.Namespace) -> None:
    """Raise `UserError` if `--table` is used without `--format csv`."""
    if args.table and args.format != "csv":
        raise UserError(f"--table requires --format csv; --format {args.format} prints every table")


def get_row_limit(args: argparse.Namespace) -> int | None:
    """Return the maximum number of rows per table, or None for no limit."""
    if args.top is None and args.format in ("table", "markdown"):
        return int(args.default_row_limit)
    return args.top or None


def write_selected_table(available_tables: Sequence[Table], args: argparse.Namespace) -> list[str]:
    """Print the table named by `--table`, or else the first one, as CSV. Return warnings."""
    tables_by_name = {table.name: table for table in available_tables}
    if args.table and args.table not in tables_by_name:
        raise UserError(f"--table {args.table}: this input has {', '.join(tables_by_name) or 'no tables'}")
    if not available_tables:
        return ["there is no table to print"]
    tables.write_csv(tables_by_name[args.table] if args.table else available_tables[0], sys.stdout)
    other_names = [table.name for table in available_tables[1:] if table.rows and not args.table]
    return [f"CSV holds one table; --table chooses another: {', '.join(other_names)}"] * bool(other_names)
