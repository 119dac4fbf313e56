"""The destination of machine-readable output: standard output, or a file that is replaced atomically."""

import argparse
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from proftail.common.errors import UserError
from proftail.common.files import replace_on_success

_DESCRIPTOR_PATH_PATTERN = re.compile(r"/dev/std(out|err)|/(dev|proc/[^/]+)/fd/[0-9]+")


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", "-o", metavar="FILE", help="write here, not to standard output")


def reject_terminal_output(file: str | None) -> None:
    """Raise `UserError` if the output would go to a terminal."""
    if not file and sys.stdout.isatty():
        raise UserError("this output is not for a terminal: give --output FILE")


def open_output(file: str | None, binary: bool = False) -> AbstractContextManager[Any]:
    """Return a context manager for writing to `file`, or to standard output if it is None.

    A regular file is replaced only after a successful write. A pipe, device or descriptor is opened for appending.
    """
    if not file:
        return nullcontext(sys.stdout.buffer if binary else sys.stdout)
    is_special = file.endswith("/") or (os.path.exists(file) and not os.path.isfile(file))
    if is_special or _DESCRIPTOR_PATH_PATTERN.fullmatch(os.path.abspath(file)):
        return _open_file(file, "a", binary)
    return _open_atomically(file, binary)


@contextmanager
def _open_atomically(file: str, binary: bool) -> Iterator[IO[Any]]:
    """Yield a temporary file that replaces `file`, with its mode, if the block succeeds."""
    with suppress(FileNotFoundError):  # Check write permission, which a rename would bypass.
        os.close(os.open(file, os.O_WRONLY))
    target = Path(os.path.realpath(file))
    temporary_path = target.with_name(f".proftail-{secrets.token_hex(8)}")
    try:
        with replace_on_success(target, temporary_path), _open_file(temporary_path, "x", binary) as out:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary_path)
            yield out
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = file
        raise


def _open_file(file: str | Path, mode: str, binary: bool) -> IO[Any]:
    return open(file, mode + "b" * binary, encoding=None if binary else "utf-8")
