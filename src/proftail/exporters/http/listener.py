"""Accepts connections and bounds their number, regardless of client behaviour."""

import asyncio
import ipaddress
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

MAX_CONNECTIONS = 128
HANDSHAKE_TIMEOUT_SECONDS = 10


class Listener:
    """A listening socket that closes the least recently used connection when `MAX_CONNECTIONS` is exceeded.

    Rejecting the new connection instead would let idle clients block Prometheus, and without a limit they could exhaust
    the file descriptors needed for tailing. asyncio's server can neither count a connection before its TLS handshake
    completes nor change its certificate.
    """

    def __init__(self, host: str, port: int) -> None:
        """Bind immediately, or raise `OSError`. An empty `host` means all interfaces."""
        is_dual_stack = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=is_dual_stack)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self.is_loopback = ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback
        self._clients: OrderedDict[int, socket.socket] = OrderedDict()  # Keyed by file descriptor.

    async def accept_connections(
        self, protocol_factory: Callable[[], asyncio.BaseProtocol], get_tls_context: Callable[[], ssl.SSLContext | None]
    ) -> None:
        """Attach each connection to a new protocol from `protocol_factory`, until cancelled."""
        loop = asyncio.get_running_loop()
        handshakes: set[asyncio.Task[None]] = set()

        async def attach_protocol(client: socket.socket, context: ssl.SSLContext | None) -> None:
            """Attach the HTTP protocol to `client`, after a TLS handshake if there is a `context`."""
            with suppress(OSError):  # The client reports a failed handshake.
                await loop.connect_accepted_socket(
                    protocol_factory,
                    client,
                    ssl=context,
                    ssl_handshake_timeout=HANDSHAKE_TIMEOUT_SECONDS if context else None,
                )

        try:
            while True:
                try:
                    client, _ = await loop.sock_accept(self._socket)
                except OSError:  # Probably out of file descriptors: wait for some to close.
                    await asyncio.sleep(0.1)
                    continue
                self._register_client(client)
                handshakes.add(handshake := loop.create_task(attach_protocol(client, get_tls_context())))
                handshake.add_done_callback(handshakes.discard)
                await asyncio.sleep(0)  # `sock_accept` does not yield while connections are pending.
        finally:
            for handshake in handshakes:
                handshake.cancel()

    def record_request(self, descriptor: int) -> None:
        """Mark the connection with `descriptor` as the most recently used."""
        if descriptor in self._clients:
            self._clients.move_to_end(descriptor)

    def close(self) -> None:
        self._socket.close()

    def _register_client(self, client: socket.socket) -> None:
        """Track `client`, and shut down the least recently used connection if the limit is exceeded."""
        for descriptor in [key for key, connection in self._clients.items() if connection.fileno() < 0]:
            del self._clients[descriptor]
        self._clients[client.fileno()] = client
        if len(self._clients) > MAX_CONNECTIONS:
            with suppress(OSError):  # Its transport reads EOF and closes the socket.
                self._clients.popitem(last=False)[1].shutdown(socket.SHUT_RDWR)
