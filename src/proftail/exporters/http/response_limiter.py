"""Sends response bodies within one memory budget for all clients."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable

from aiohttp import web

SEND_TIMEOUT_SECONDS = 60  # The time that a client has to read a whole response.
MAX_BUFFERED_BYTES = 24 << 20
_CHUNK_BYTES = 64 << 10


class ResponseLimiter:
    """Bounds the memory of the response bodies that slow clients have not yet read.

    Above `MAX_BUFFERED_BYTES`, a new response aborts the connections that have gone longest without reading. Rejecting
    the new response instead would let those clients block Prometheus.
    """

    def __init__(self) -> None:
        self._bodies: OrderedDict[asyncio.Transport, bytes] = OrderedDict()

    async def send_response(
        self, request: web.Request, body: Awaitable[bytes], content_type: str, is_gzipped: bool
    ) -> web.StreamResponse:
        """Await `body` and send it in chunks.

        No local variable may reference the bytes, because a cancelled handler's frame lives until garbage collection.
        """
        response = web.StreamResponse(headers={"Content-Type": content_type})
        if is_gzipped:
            response.headers["Content-Encoding"] = "gzip"
        response.content_length = size = self._buffer_body(await body, request.transport)
        if (client := request.transport) is None:
            return response

        try:
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                await response.prepare(request)
                # In chunks, so that the transport's buffer gets no copy of the whole body.
                for start in range(0, 0 if request.method == "HEAD" else size, _CHUNK_BYTES):
                    if client in self._bodies:
                        self._bodies.move_to_end(client)
                        await response.write(self._bodies[client][start : start + _CHUNK_BYTES])
        except TimeoutError, ConnectionError:
            client.abort()
        finally:
            self._bodies.pop(client, None)
        return response

    def _buffer_body(self, body: bytes, client: asyncio.Transport | None) -> int:
        """Store `body` for `client`, abort other clients while over the budget, and return the body's length."""
        if client:
            self._bodies[client] = body
        while len(self._bodies) > 1 and self._count_buffered_bytes() > MAX_BUFFERED_BYTES:
            self._bodies.popitem(last=False)[0].abort()
        return len(body)

    def _count_buffered_bytes(self) -> int:
        """Return the total size of the buffered bodies, counting a body that several clients share once."""
        return sum({id(body): len(body) for body in self._bodies.values()}.values())
