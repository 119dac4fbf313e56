"""The entry point of `proftail`: dispatches to a command, and converts errors to a message and an exit status."""

import argparse
import io
import os
import shutil
import signal
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn, override

from proftail.cli import process
from proftail.cli.help import COMMANDS
from proftail.common.errors import UserError
from proftail.common.escaping import escape_unprintable
from proftail.common.version import get_version

_COMMAND_PACKAGE = "proftail.cli.commands"


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A new flag could make an accepted abbreviation ambiguous.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    @override
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 0, 1 for a finding, 2 for a user error, or 128 + a signal number."""
    process.limit_resource_use()
    if argv is None:  # Running as the program, not called from other Python code.
        process.demote_python_path()
        if sys.argv[1:2] != ["serve"]:
            process.exit_on_signals(signal.SIGTERM, signal.SIGHUP)
    try:
        if argv is None:
            process.import_and_freeze(f"{_COMMAND_PACKAGE}.{name}" for name in COMMANDS.keys() & sys.argv[1:2])
        status = _run_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except UserError as error:
        return _report_error(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        _discard_output()
        cause = error.strerror or str(error)
        return _report_error(f"{error.filename}: {cause}" if error.filename else cause)
    return status


def _run_command(argv: list[str]) -> int:
    """Run the command in `argv` and return its exit status. Without one, print the version, or the help with status
    2.
    """
    if argv and argv[0] in COMMANDS:
        args = parse_command(*argv)
        # PYTHONIOENCODING applies to human-readable text; data formats are always UTF-8.
        if isinstance(sys.stdout, io.TextIOWrapper):
            is_data = getattr(args, "format", "") in ("csv", "json", "markdown")
            sys.stdout.reconfigure(encoding="utf-8" if is_data else None, errors=args.encoding_errors)
        status: int = args.run(args)
        return status

    parser = _ArgumentParser(
        prog="proftail",
        description="Per-kernel metrics from Ascend NPU profiler output.",
        epilog="New here? Try `proftail demo`. Every command has its own --help.",
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command_help in COMMANDS.items():
        commands.add_parser(name, help=command_help.summary)
    if parser.parse_args(argv).version:
        print(f"proftail {get_version()}")
        return 0
    parser.print_help(sys.stderr)
    return 2


def parse_command(name: str, *argv: str) -> argparse.Namespace:
    """Parse `argv` for the command `name`. If it launches a job, everything after `--` becomes `job`, unparsed."""
    separator_index = argv.index("--") if "--" in argv and "--" in COMMANDS[name].operands else len(argv)
    namespace = argparse.Namespace(job=argv[separator_index + 1 :])
    return build_parser(name).parse_intermixed_args(argv[:separator_index], namespace)


def build_parser(name: str) -> argparse.ArgumentParser:
    """Import the module of the command `name`, and return its argument parser."""
    command = import_module(f"{_COMMAND_PACKAGE}.{name}")
    parser = _ArgumentParser(
        prog=f"proftail {name}",
        usage=f"%(prog)s [options] {COMMANDS[name].operands}".rstrip(),
        description=textwrap.fill(command.__doc__ or "", max(shutil.get_terminal_size().columns - 2, 20)),
        epilog="\n  ".join(("examples:", *COMMANDS[name].examples)),
    )
    parser.set_defaults(run=command.run, encoding_errors="backslashreplace")
    command.add_arguments(parser)
    return parser


def _report_error(message: str) -> int:
    """Print `message` to standard error, and return the exit status of a user error."""
    print(f"proftail: {escape_unprintable(message)}", file=sys.stderr)
    return 2


def _discard_output() -> None:
    """Redirect standard output to /dev/null if it cannot be flushed, or Python's flush at exit would print an error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
