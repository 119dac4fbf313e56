"""The standard error output of the one-shot commands: a progress bar and warnings."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

lazy from rich import console, progress

from proftail.api.input import ProfileInput
from proftail.common.escaping import escape_unprintable
from proftail.exporters.reports.tables import format_quantity

_MIN_PROGRESS_BYTES = 32 << 20
_MAX_WARNINGS = 20
_REDRAW_SECONDS = 0.1


def print_warnings(warnings: Sequence[str]) -> None:
    """Print up to `_MAX_WARNINGS` of `warnings` to standard error. Call it after the result has been written."""
    sys.stdout.flush()
    lines = list(warnings[:_MAX_WARNINGS])
    if omitted_count := len(warnings) - len(lines):
        lines.append(f"{format_quantity(omitted_count, 'more warning')}; `proftail doctor` goes through each run")
    for line in lines:
        print(f"proftail: {escape_unprintable(line)}", file=sys.stderr)


@contextmanager
def show_progress(*profiles: ProfileInput, enabled: bool = True) -> Iterator[None]:
    """Show a progress bar for each of `profiles` if standard error is a terminal and the input is large."""
    is_large = sum(profile.total_bytes for profile in profiles) > _MIN_PROGRESS_BYTES
    if not (enabled and is_large and sys.stderr.isatty()):
        yield
        return

    with progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,  # Automatic refresh would start a thread.
        transient=True,
        redirect_stdout=False,
    ) as bar:
        last_refresh_time = time.monotonic()

        def update_progress(task: progress.TaskID, read_bytes: int) -> None:
            nonlocal last_refresh_time
            if is_due := time.monotonic() - last_refresh_time > _REDRAW_SECONDS:
                last_refresh_time = time.monotonic()
            bar.update(task, completed=read_bytes, refresh=is_due)

        for profile in profiles:
            profile.on_progress = partial(update_progress, bar.add_task("", total=profile.total_bytes))
        yield
