"""Starts the HTTP server of the daemon."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from errno import EADDRINUSE
from pathlib import Path

from proftail.common.errors import UserError
from proftail.common.version import get_version
from proftail.config.converters import Address
from proftail.daemon.logs import log
from proftail.exporters.http.api import DaemonInfo
from proftail.exporters.http.daemon_snapshot import Backend
from proftail.exporters.http.listener import Listener
from proftail.exporters.http.server import HttpServer
from proftail.exporters.http.web_config import WebConfigFile


@asynccontextmanager
async def serve_http(address: Address, config: WebConfigFile, backend: Backend, simulated: bool) -> AsyncIterator[str]:
    """Serve on `address` inside the context, and yield the URL. Raises `UserError` if it cannot bind."""
    about = DaemonInfo(get_version(), socket.gethostname(), simulated)
    with closing(_bind_listener(address)) as listener:
        async with HttpServer(backend, config, about).serve_connections(listener):
            current = config.get_config()
            url = f"{'https' if current.tls else 'http'}://{Address(address.host or about.host, listener.port)}"
            log.info("listening", url=url)
            if not (listener.is_loopback or current.users or current.requires_certificate):
                log.warning("the port is open to the network without authentication; see web_config_file", url=url)
            yield url


def open_web_config(path: Path | None) -> WebConfigFile:
    """Load the web configuration at `path`, and log later invalid changes. Raises `UserError`."""
    return WebConfigFile(path, lambda cause: log.warning("keeping the previous web configuration", cause=cause))


def _bind_listener(address: Address) -> Listener:
    """Return a listener bound to `address`. Raises `UserError` with the cause if that fails."""
    try:
        return Listener(*address)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror  # < 0: name lookup.
        if error.errno == EADDRINUSE:
            cause = "the port is in use; choose another with --listen"
        raise UserError(f"cannot listen on {address}: {cause}") from None
