"""The exception for errors that the user can fix, and formatting of unexpected exceptions."""

import traceback


class UserError(Exception):
    """Bad usage or unusable input. The command prints the message as one line and exits 2.

    The message names the thing at fault and the cause, in lower case and with no full stop.
    """


def format_internal_error(error: BaseException) -> str:
    """Return `error` with its file and line number, on one line. Unlike a traceback, this reads no source file."""
    *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
    return f"{error!r} at {frame.f_code.co_filename.rpartition('/')[2]}:{line_number}"
