"""Carries requests to a running daemon over a Unix socket in its state directory.

Any user with write permission on that directory may connect. Each side sends one JSON object and closes its end.
"""

import asyncio
import json
import os
import socket
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from proftail.common.errors import UserError, format_internal_error
from proftail.common.files import pin_path
from proftail.daemon.executor import SerialExecutor
from proftail.daemon.logs import DeduplicatingLogger, log

SOCKET_NAME = "control"
MAX_REQUEST_BYTES = 64 << 20
TIMEOUT_SECONDS = 60.0
REBIND_INTERVAL_SECONDS = 5.0

JsonObject = dict[str, Any]


def send_request(directory: Path, request: JsonObject) -> Any:
    """Send `request` to the daemon with the state `directory` and return its result. Raises `UserError` if the daemon
    rejects it or is unreachable.
    """
    payload = json.dumps(request).encode()
    if len(payload) > MAX_REQUEST_BYTES:
        raise UserError(f"request has {len(payload):,} bytes, limit is {MAX_REQUEST_BYTES >> 20} MiB")
    try:
        with socket.socket(socket.AF_UNIX) as connection, _pin_socket_address(directory) as address:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(address)
            connection.sendall(payload)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as stream:
                response = json.load(stream)
    except FileNotFoundError, ConnectionRefusedError:
        raise UserError(f"{directory}: no daemon is running with this state directory") from None
    except PermissionError:
        raise UserError(f"{directory}: permission denied; write permission on it is required") from None
    except TimeoutError, ConnectionError, ValueError:
        raise UserError(f"{directory}: the daemon sent no response; see its log") from None
    if "error" in response:
        raise UserError(response["error"])
    return response["answer"]


def is_daemon_running(state_directory: Path) -> bool:
    """Return whether the control socket in `state_directory` accepts a connection."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _pin_socket_address(state_directory) as address:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(address)
    except OSError:
        return False
    return True


class ControlSocket:
    """The server side. `lock_directory` acquires the state directory or raises; it and all file operations run on
    `worker`.
    """

    def __init__(
        self,
        directory: Path,
        lock_directory: Callable[[], object],
        worker: SerialExecutor,
        handle_request: Callable[[JsonObject], Awaitable[object]],
    ) -> None:
        self._directory, self._lock_directory, self._worker, self._handle_request = (
            directory,
            lock_directory,
            worker,
            handle_request,
        )
        self._server: asyncio.AbstractServer | None = None
        self._deduplicating_logger = DeduplicatingLogger()

    async def ensure_listening(self) -> None:
        """Start listening, or rebind if the directory was recreated or its permissions changed."""
        try:
            listener = await self._worker.run_async(self._bind_socket)
        except (OSError, UserError) as error:
            event = "cannot bind the control socket for `proftail baseline`"
            self._deduplicating_logger.log_warning("bind", event, path=self._directory, cause=error)
            return
        if listener:
            if self._server:
                self._server.close()
            self._server = await asyncio.start_unix_server(self._handle_connection, sock=listener)

    async def serve_forever(self) -> None:
        """Rebind whenever necessary until cancelled, and then remove the socket file."""
        try:
            while True:
                await asyncio.sleep(REBIND_INTERVAL_SECONDS)
                await self.ensure_listening()
        finally:
            if self._server:
                self._server.close()
                self._worker.submit(os.unlink, self._directory / SOCKET_NAME)

    def _bind_socket(self) -> socket.socket | None:
        """Return a new socket with the directory's write permissions and group, or None if the current one is still
        valid.
        """
        self._lock_directory()
        path, directory = self._directory / SOCKET_NAME, self._directory.stat()
        mode = directory.st_mode & 0o222
        with suppress(FileNotFoundError):
            if self._server and stat.S_IMODE(path.lstat().st_mode) == mode:
                return None
            path.unlink()
        with socket.socket(socket.AF_UNIX) as listener, _pin_socket_address(self._directory) as address:
            listener.bind(address)  # No client can connect before `listen`.
            with suppress(PermissionError):
                os.chown(path, -1, directory.st_gid, follow_symlinks=False)
            with pin_path(path, os.O_NOFOLLOW) as alias:
                os.chmod(alias, mode)
            return listener.dup()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Read one request to its end, write the JSON response and close the connection, within `TIMEOUT_SECONDS`."""
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                request = bytearray()
                while len(request) <= MAX_REQUEST_BYTES and (chunk := await reader.read(1 << 20)):
                    request += chunk
                if request:  # `is_daemon_running` sends nothing.
                    writer.write(json.dumps(await self._build_response(request)).encode())
                writer.close()
                await writer.wait_closed()
        writer.transport.abort()

    async def _build_response(self, payload: bytearray) -> JsonObject:
        """Handle the JSON request `payload`. Return its result under `answer`, or any failure's message under
        `error`.
        """
        try:
            return {"answer": await self._handle_request(json.loads(payload))}
        except UserError as error:
            return {"error": str(error)}
        except Exception as error:
            log.warning("a request failed", cause=format_internal_error(error))
            return {"error": f"the request failed in the daemon: {format_internal_error(error)}"}


@contextmanager
def _pin_socket_address(directory: Path) -> Iterator[str]:
    """Yield a short alias of the socket path in `directory`, since a socket address is limited to 107 bytes."""
    with pin_path(directory, os.O_DIRECTORY) as alias:
        yield f"{alias}/{SOCKET_NAME}"
