"""List, accept, export and import the references that a running daemon compares kernels with. This requires write
permission on its state directory.
"""

import argparse
import json
import sys
import time
from operator import itemgetter
from typing import Any

from proftail.cli import output
from proftail.common.errors import UserError
from proftail.common.escaping import escape_unprintable
from proftail.common.table import TableColumn, build_table
from proftail.config import loader
from proftail.daemon.control_socket import MAX_REQUEST_BYTES, send_request
from proftail.daemon.state.default_directory import find_state_directory
from proftail.exporters.reports import tables
from proftail.exporters.reports.tables import format_quantity

ACTIONS = ("list", "accept", "export", "import")


def _format_since(row: dict[str, Any]) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(row["since"])) if row["since"] else ""


_COLUMNS: list[TableColumn[dict[str, Any]]] = [
    TableColumn("workload", "Workload", getter=itemgetter("workload")),
    TableColumn("chip", "Chip", getter=lambda row: row["variant"] or row["chip"]),
    TableColumn("kernel", "Kernel", getter=itemgetter("kernel")),
    TableColumn("signatures", "Signatures", "count", itemgetter("signatures")),
    TableColumn("reference", "Reference µs", "microseconds", itemgetter("reference_seconds")),
    TableColumn("baseline", "Baseline µs", "microseconds", itemgetter("baseline_seconds")),
    TableColumn("ratio", "Ratio", "ratio", itemgetter("ratio")),
    TableColumn("since", "Since", getter=_format_since),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=ACTIONS, metavar="ACTION", help=", ".join(ACTIONS))
    add("file", nargs="?", metavar="FILE", help="for export and import; by default a pipe")
    add("--workload", metavar="NAME", help="only this workload; accept needs it")
    add("--kernel", metavar="NAME", help="only the kernel with this label")
    add("--format", choices=("table", "json"), default="table", help="of list (default: table)")
    loader.add_settings(parser, "baseline")


def run(args: argparse.Namespace) -> int:
    """Send `args.action` to the running daemon's control socket, and print or save the response. Return 0."""
    settings = loader.load_settings(args)
    if args.file and args.action in ("list", "accept"):
        raise UserError(f"{args.action} takes no FILE; did you mean --workload {args.file}?")
    if args.action == "accept" and args.workload is None:
        raise UserError("accept requires --workload; SIGUSR1 accepts all workloads")
    file = None if args.file in (None, "-") else args.file
    request = {"action": args.action, "workload": args.workload, "kernel": args.kernel}
    if args.action == "import":
        request["document"] = _read_document(file)
    response = send_request(settings.state_dir or find_state_directory(), request)
    if args.action == "list":
        _print_references(response, args.format)
    elif args.action == "export":
        _write_document(response, file)
    elif args.action == "import":
        print(f"Imported the references of {format_quantity(response, 'signature')}.")
    else:
        scope = escape_unprintable(" of ".join(filter(None, (args.kernel, args.workload))))
        print(f"Accepted. The baseline and reference for {scope} are learned afresh from now on.")
    return 0


def _print_references(rows: list[dict[str, Any]], output_format: str) -> None:
    """Print `rows` as JSON, or as a table sorted by workload and descending ratio."""
    if output_format == "json":
        tables.write_json({"references": rows}, sys.stdout)
        return
    rows.sort(key=lambda row: (row["workload"], -(row["ratio"] or 0)))
    note = "Times are those of a typical call. Ratio is the baseline over the reference."
    table = build_table("references", "References", _COLUMNS, rows, note)
    empty_message = "No reference has been learned yet. They come from calls that have left the window."
    tables.write_page([table if rows else empty_message], sys.stdout)


def _read_document(file: str | None) -> object:
    """Return the JSON document in `file`, or on standard input if `file` is None. Raises `UserError`."""
    name = file or "standard input"
    with open(file, "rb") if file else sys.stdin.buffer as source:
        content = source.read(MAX_REQUEST_BYTES + 1)
    if len(content) > MAX_REQUEST_BYTES:
        raise UserError(f"{name}: over {MAX_REQUEST_BYTES >> 20} MiB; export one workload at a time")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}: not JSON: {error}") from None


def _write_document(document: dict[str, Any], file: str | None) -> None:
    """Write `document` as JSON to `file` or standard output. Raises `UserError` if it has no references."""
    if not document["references"]:
        raise UserError("there is nothing to export: no reference has been learned yet")
    with output.open_output(file) as stream:
        stream.write(json.dumps(document) + "\n")
