"""Watch a running daemon: its devices, its costliest kernels, and what has slowed down."""

import argparse
import getpass
import os
import re
import select
import signal
import sys
import termios
import threading
import time
import tty
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from proftail.cli.api_client import ApiClient, create_tls_context
from proftail.common.errors import UserError
from proftail.common.escaping import escape_unprintable
from proftail.config import converters
from proftail.exporters.http.responses import KernelListResponse, KernelResponse, RowListResponse, StatusResponse
from proftail.exporters.reports.top import ROW_ROUTES, ScreenData, render_overview
from proftail.exporters.reports.top_kernel import render_kernel

SORT_FIELDS = {
    "share": "share",
    "slowdown": "slowdown_ratio",
    "avg": "avg_seconds",
    "p99": "p99_seconds",
    "calls": "calls",
}
_ROW_OFFSETS_BY_KEY = {"j": 1, "k": -1, "\x1b[B": 1, "\x1b[A": -1, "\x1bOB": 1, "\x1bOA": -1}
_KEY_PATTERN = re.compile(r"\x1b[\[O][\d;]*[A-Za-z~]|.", re.DOTALL)
_SNAPSHOT_KERNEL_COUNT = 20
_FETCH_POLL_SECONDS = 0.05
_PIPE_WIDTH = 140


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(encoding_errors="replace")  # An escape sequence for each bar would break the layout.
    add_argument, default_address = parser.add_argument, converters.DEFAULT_ADDRESS
    add_argument(
        "url",
        nargs="?",
        metavar="URL",
        default=default_address,
        help=f"the daemon to watch (default: {default_address})",
    )
    add_argument("--once", action="store_true", help="print one screen and exit, as in a pipe")
    add_argument(
        "--interval",
        type=converters.create_argument_type(converters.parse_duration),
        default="2s",
        metavar="DURATION",
        help="time between updates (default: %(default)s)",
    )
    add_argument("--sort", choices=SORT_FIELDS, default="share", help="the order of kernels (default: share)")
    add_argument("--search", default="", metavar="TEXT", help="show only kernels whose name holds this")
    add_argument("--user", metavar="NAME", help="for basic auth; the password is asked for")
    add_argument("--password-file", type=Path, metavar="FILE", help="read the password from here instead")
    add_argument("--ca-file", type=Path, metavar="FILE", help="trust this certificate authority")
    add_argument("--cert-file", type=Path, metavar="FILE", help="a client certificate")
    add_argument("--key-file", type=Path, metavar="FILE", help="its key")


@dataclass
class _ViewState:
    """What the user has selected with the keyboard."""

    sort: str
    search: str
    scope: dict[str, str] = field(default_factory=dict)  # A workload and device, or empty for all.
    is_typing: bool = False
    selected_kernel: tuple[str, str] | None = None  # Its workload and id.
    is_kernel_open: bool = False

    def get_selected_index(self, data: ScreenData) -> int | None:
        keys = [(row.workload, row.id) for row in data.kernels]
        return keys.index(self.selected_kernel) if self.selected_kernel in keys else None

    def handle_key(self, key: str, data: ScreenData) -> bool:
        """Apply `key` to the screen that shows `data`. Return False if it means quit."""
        if self.is_typing:
            self.is_typing = key not in "\n\x1b"
            if key in "\b\x7f\x1b":
                self.search = "" if key == "\x1b" else self.search[:-1]
            elif key.isprintable():
                self.search += key
        elif key == "/":
            self.is_typing, self.search, self.is_kernel_open = True, "", False
        elif key in _ROW_OFFSETS_BY_KEY:
            self._move_selection(_ROW_OFFSETS_BY_KEY[key], data)
        elif key in "\n\x1b":
            self._move_selection(0, data)
            self.is_kernel_open = key == "\n" and not self.is_kernel_open
        elif key == "s":
            self.sort = _get_next_choice(self.sort, list(SORT_FIELDS))
        elif key == "d":
            scopes = [{"workload": device.workload, "device": device.device} for device in data.status.devices]
            self.scope = _get_next_choice(self.scope, [{}, *scopes])
        else:
            return key not in ("q", "Q")
        return True

    def _move_selection(self, row_count: int, data: ScreenData) -> None:
        if data.kernels:
            index = self.get_selected_index(data)
            row = data.kernels[0 if index is None else min(max(index + row_count, 0), len(data.kernels) - 1)]
            self.selected_kernel = row.workload, row.id


def _fetch_data(client: ApiClient, state: _ViewState, row_limit: int) -> ScreenData:
    """Return the responses that the screen of `state` needs. Raises `UserError`."""
    query = {"search": state.search, "limit": row_limit, **state.scope}
    routes = ["collectives"] if state.scope else ROW_ROUTES
    data = ScreenData(
        client.fetch_response("status", StatusResponse),
        client.fetch_response("kernels", KernelListResponse, query | {"sort": SORT_FIELDS[state.sort]}).kernels,
        {route: client.fetch_response(route, RowListResponse, query).rows for route in routes},
    )
    if state.is_kernel_open and (index := state.get_selected_index(data)) is not None:
        kernel_query = state.scope | {"workload": data.kernels[index].workload, "id": data.kernels[index].id}
        data.open_kernel = client.fetch_response("kernel", KernelResponse, kernel_query)
    return data


def _start_fetch(client: ApiClient, state: _ViewState, row_limit: int) -> Future[ScreenData]:
    """Run `_fetch_data` in a daemon thread, so that an unresponsive server delays neither keys nor the exit."""
    future: Future[ScreenData] = Future()

    def complete_future() -> None:
        try:
            future.set_result(_fetch_data(client, state, row_limit))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=complete_future, daemon=True).start()
    return future


def _render_screen(state: _ViewState, data: ScreenData, error_message: str, console: Console) -> RenderableType:
    """Return the open kernel or the overview, under a status bar that shows `error_message` or else the key help."""
    key_help = (
        f"q quit   s sort: {state.sort}   d device: {state.scope.get('device', 'all')}   "
        f"j k Enter: {'close' if state.is_kernel_open else 'open'}   "
        f"/ search: {state.search}{'_' * state.is_typing}"
    )
    style = "bold white on red" if error_message else "reverse"
    status_bar = Text(escape_unprintable(error_message or key_help).ljust(console.width), style, no_wrap=True)
    if state.is_kernel_open and data.open_kernel:
        return Group(status_bar, render_kernel(data.status, data.open_kernel, console.width))
    return Group(status_bar, render_overview(data, console.width, console.height - 1, state.get_selected_index(data)))


def run(args: argparse.Namespace) -> int:
    """Show the daemon's state until the user quits, or print one screen with `--once` or without a terminal. Return
    0.
    """
    tls = create_tls_context(args.ca_file, args.cert_file, args.key_file)
    client, state = ApiClient(args.url, _read_credentials(args), tls), _ViewState(args.sort, args.search)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    if args.once or not (console.is_interactive and sys.stdin.isatty()):
        console.print(render_overview(_fetch_data(client, state, _SNAPSHOT_KERNEL_COUNT), console.width, None))
        return 0

    data = _fetch_data(client, state, console.height)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Restore the terminal on SIGTERM too.
    terminal_attributes = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        with Live(console=console, screen=True, auto_refresh=False) as live:
            _run_event_loop(client, state, data, live, args.interval)
    except KeyboardInterrupt:
        pass
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, terminal_attributes)
    return 0


def _run_event_loop(client: ApiClient, state: _ViewState, data: ScreenData, live: Live, interval: float) -> None:
    """Redraw after each key and each response until the user quits. `interval` is the refresh period in seconds."""
    fetch: Future[ScreenData] | None = None
    next_fetch_time, error_message, needs_redraw = time.monotonic() + interval, "", True
    fetched_state = replace(state)
    while True:
        if needs_redraw:
            if all(size := os.get_terminal_size()):  # A serial console reports a size of zero.
                live.console.size = size  # Otherwise $COLUMNS would override the size after a resize.
            live.update(_render_screen(state, data, error_message, live.console), refresh=True)
        if fetch is None and (state != fetched_state or time.monotonic() >= next_fetch_time):
            fetched_state = replace(state)
            fetch = _start_fetch(client, fetched_state, live.console.height + (state.get_selected_index(data) or 0))
        timeout = _FETCH_POLL_SECONDS if fetch else max(next_fetch_time - time.monotonic(), 0)
        if needs_redraw := bool(select.select([sys.stdin], [], [], timeout)[0]):
            keys = os.read(sys.stdin.fileno(), 1024).decode(errors="ignore")
            if not keys or not all(state.handle_key(key, data) for key in _KEY_PATTERN.findall(keys)):
                return
        if fetch and fetch.done():
            try:
                data, error_message = fetch.result(), ""
                state.is_kernel_open &= state.get_selected_index(data) is not None
            except UserError as error:
                error_message = f"Old data, retrying. {error}"
            fetch, next_fetch_time, needs_redraw = None, time.monotonic() + interval, True


def _get_next_choice[T](current: T, choices: list[T]) -> T:
    return choices[(choices.index(current) + 1) % len(choices) if current in choices else 0]


def _read_credentials(args: argparse.Namespace) -> tuple[str, str] | None:
    """Return the user and password for basic auth, or None. On a terminal, prompt if there is no `--password-file`."""
    if args.user and args.password_file:
        return args.user, args.password_file.read_text("utf-8-sig", "surrogateescape").rstrip("\r\n")
    if args.user and sys.stdin.isatty():
        return args.user, getpass.getpass(f"Password for {args.user}: ")
    if args.user or args.password_file:
        raise UserError("give both --user and --password-file")
    return None
