"""Find out why you see nothing, or too little: say what each run holds, what it lacks, and what to
switch on for more. With the flags of `window`, check that job without opening a window. Exits 1
if there is a problem."""

import argparse
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from proftail.api.doctor.checks import CheckMessage
from proftail.api.doctor.run_diagnosis import diagnose_runs
from proftail.api.doctor.target_diagnosis import diagnose_target
from proftail.api.input import ProfileInput
from proftail.cli import target_arguments
from proftail.common.errors import UserError
from proftail.common.escaping import escape_unprintable
from proftail.config import loader
from proftail.exporters.reports.tables import format_quantity

_PIPE_WIDTH = 10_000  # Wide enough that no message wraps when the output is a pipe.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a directory at or above profiler output, or one file")
    target_arguments.add_target_arguments(parser, "a job to check in place of PATH, as for `window`")
    loader.add_settings(parser, "doctor")


def run(args: argparse.Namespace) -> int:
    """Print the diagnosis of each run or target. Return 1 if there is a problem or a search error, or else 0."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    run_count = problem_count = search_error_count = 0
    is_target = bool(args.schedule or target_arguments.get_target_flags(args))
    if is_target == bool(args.paths):
        raise UserError("required: PATH, or else the flags of a job (see proftail doctor --help)")
    diagnoses = (
        map(diagnose_target, target_arguments.load_targets(args))
        if is_target
        else diagnose_runs(ProfileInput(args.paths, loader.load_settings(args)))
    )
    for diagnosis in diagnoses:
        _print_diagnosis(console, diagnosis.title, diagnosis.properties, diagnosis.messages)
        run_count += diagnosis.subject == "run"
        problem_count += diagnosis.subject == "run" and any(message.is_problem for message in diagnosis.messages)
        search_error_count += diagnosis.subject == "search"
    summary = "but not everything could be searched" if search_error_count else "no problem"
    checked_text = format_quantity(run_count, "target" if is_target else "run")
    print(f"{checked_text}, {f'{problem_count} with a problem' if problem_count else summary}.")
    return 1 if problem_count or search_error_count else 0


def _print_diagnosis(console: Console, title: str, properties: dict[str, str], messages: list[CheckMessage]) -> None:
    """Print `title`, then `properties` and `messages` in two columns, with unprintable characters escaped."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(width=10)
    grid.add_column(overflow="fold")
    for name, text in properties.items():
        grid.add_row(Text(f"  {name}", "dim"), Text(escape_unprintable(text)))
    for message in messages:
        label = Text("  Problem", "bold red") if message.is_problem else Text("  Advice", "yellow")
        grid.add_row(label, Text("\n").join(_format_message(message)))
    with console.capture() as capture:
        console.print(Text(escape_unprintable(title), "bold"), soft_wrap=True)
        console.print(grid)
    print(*(line.rstrip() for line in capture.get().splitlines()), "", sep="\n", flush=True)


def _format_message(message: CheckMessage) -> Iterable[Text]:
    yield from (Text(escape_unprintable(text)) for text in (message.text, message.fix) if text)
    yield from (Text(f"  {line}", "cyan") for line in message.snippet)
