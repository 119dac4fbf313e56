"""The HTTP routes: metrics, health, the JSON API and the page."""

import asyncio
import gzip
import logging
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property, partial
from importlib import resources

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from proftail.exporters.http import api
from proftail.exporters.http.auth import Authenticator
from proftail.exporters.http.conversion import encode_response
from proftail.exporters.http.daemon_snapshot import Backend, DaemonSnapshot
from proftail.exporters.http.listener import Listener
from proftail.exporters.http.response_limiter import ResponseLimiter
from proftail.exporters.http.web_config import WebConfigFile
from proftail.exporters.prometheus import CONTENT_TYPE, PrometheusRenderer, render_named_samples

_UNAUTHENTICATED_ROUTES = ("/-/healthy", "/-/ready")
_SCRIPTS = ("address", "charts", "dom", "lists", "overview", "page", "panel", "widgets")
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/runbook.html": ("runbook.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "Server": "proftail",
    "X-Content-Type-Options": "nosniff",
}

# A malformed request gets status 400 and is not logged, since any client could otherwise fill the disk.
_log = logging.getLogger(__name__)
_log.addFilter(lambda entry: not isinstance((entry.exc_info or (0, 0))[1], HttpProcessingError))


class _RenderCache:
    """The renderings of one `DaemonSnapshot`, each computed on first use and never on the event loop."""

    def __init__(
        self, daemon_snapshot: DaemonSnapshot, daemon_info: api.DaemonInfo, renderer: PrometheusRenderer
    ) -> None:
        self.daemon_snapshot = daemon_snapshot
        self._daemon_info, self._renderer = daemon_info, renderer

    @cached_property
    def metrics(self) -> bytes:
        return self._renderer.render_families(self.daemon_snapshot.families)

    @cached_property
    def metrics_gzip(self) -> bytes:
        return _compress_body(self.metrics)

    @cached_property
    def api_handlers(self) -> api.ApiHandlers:
        return api.ApiHandlers(self.daemon_snapshot, self._daemon_info)


class HttpServer:
    """Serves /metrics, the health probes, the JSON API and the web page from a `Backend`."""

    def __init__(self, backend: Backend, config: WebConfigFile, daemon_info: api.DaemonInfo) -> None:
        self._backend, self._config, self._daemon_info = backend, config, daemon_info
        self._authenticator = Authenticator()
        self._response_limiter = ResponseLimiter()
        self._renderer = PrometheusRenderer()
        self._render_cache: _RenderCache | None = None
        # One thread each, so that a snapshot is rendered once and API requests cannot delay a scrape.
        self._scrape_executor = ThreadPoolExecutor(1, "scrape")
        self._api_executor = ThreadPoolExecutor(1, "api")

    @asynccontextmanager
    async def serve_connections(self, listener: Listener) -> AsyncIterator[None]:
        """Serve the connections of `listener` while the context is active."""

        @web.middleware
        async def authenticate_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
            """Record the request on its connection, and authenticate it unless its route is public."""
            if client := request.get_extra_info("socket"):
                listener.record_request(client.fileno())
            if request.path not in _UNAUTHENTICATED_ROUTES:
                await self._authenticator.authenticate_request(request, self._config.get_config())
            return await handler(request)

        application = web.Application(middlewares=[authenticate_middleware])
        application.on_response_prepare.append(self._add_headers)
        application.add_routes(
            [
                web.get("/metrics", self._handle_metrics),
                web.get("/-/healthy", partial(_handle_probe, self._backend.is_healthy, "healthy")),
                web.get("/-/ready", partial(_handle_probe, self._backend.is_ready, "ready")),
                *(web.get(path, partial(self._handle_api, api_handler)) for path, api_handler in api.ROUTES.items()),
                *(web.get(path, partial(_handle_static_file, *file)) for path, file in _PAGE_FILES.items()),
            ]
        )
        runner = web.AppRunner(application, access_log=None, logger=_log, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        assert runner.server
        accept_task = asyncio.create_task(
            listener.accept_connections(runner.server, lambda: self._config.get_config().tls)
        )
        try:
            yield
        finally:
            accept_task.cancel()
            await asyncio.wait([accept_task])
            await runner.cleanup()

    async def _add_headers(self, _request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update({**_HEADERS, **self._config.get_config().headers})

    async def _render_body(self, executor: Executor, render_body: Callable[[_RenderCache], bytes]) -> bytes:
        """Run `render_body` on `executor` for the newest snapshot. Raises HTTP 503 before the first snapshot."""
        daemon_snapshot = await self._backend.get_snapshot()
        if daemon_snapshot is None:
            raise web.HTTPServiceUnavailable(text="proftail is starting.\n")
        if self._render_cache is None or self._render_cache.daemon_snapshot is not daemon_snapshot:
            self._render_cache = _RenderCache(daemon_snapshot, self._daemon_info, self._renderer)
        return await asyncio.get_running_loop().run_in_executor(executor, render_body, self._render_cache)

    async def _handle_metrics(self, request: web.Request) -> web.StreamResponse:
        """Respond with all metrics, gzipped if accepted, or with only the samples that the `name[]` parameters
        select.
        """
        if names := request.query.getall("name[]", []):
            body = self._render_body(
                self._api_executor, lambda cache: render_named_samples(cache.daemon_snapshot.families, names)
            )
            return await self._response_limiter.send_response(request, body, CONTENT_TYPE, is_gzipped=False)
        use_gzip = _is_gzip_accepted(request)
        body = self._render_body(self._scrape_executor, lambda cache: cache.metrics_gzip if use_gzip else cache.metrics)
        return await self._response_limiter.send_response(request, body, CONTENT_TYPE, use_gzip)

    async def _handle_api(self, api_handler: api.ApiHandler, request: web.Request) -> web.StreamResponse:
        """Respond with the JSON that `api_handler` returns for the query, or with the message and status of its
        `ApiError`.
        """
        use_gzip = _is_gzip_accepted(request)

        def render_json(cache: _RenderCache) -> bytes:
            body = encode_response(api_handler(cache.api_handlers, request.query))
            return _compress_body(body) if use_gzip else body

        try:
            body = self._render_body(self._api_executor, render_json)
            return await self._response_limiter.send_response(request, body, "application/json", use_gzip)
        except api.ApiError as error:
            return web.json_response({"error": error.message}, status=error.status)


async def _handle_probe(is_passing: Callable[[], bool], state_name: str, _request: web.Request) -> web.Response:
    """Respond with status 200 if `is_passing()`, or else 503, and a text that names `state_name`."""
    if is_passing():
        return web.Response(text=f"proftail is {state_name}.\n")
    return web.Response(text=f"proftail is not {state_name}.\n", status=503)


async def _handle_static_file(name: str, content_type: str, _request: web.Request) -> web.Response:
    text = (resources.files("proftail.exporters") / "page" / name).read_text("utf-8")
    return web.Response(text=text, content_type=content_type)


def _is_gzip_accepted(request: web.Request) -> bool:
    accept_encoding = request.headers.get("Accept-Encoding", "")
    return bool(re.search(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", accept_encoding, re.IGNORECASE))


def _compress_body(body: bytes) -> bytes:
    # Level 1 takes a tenth of level 9's time, and its output is 1.4 times as large.
    return gzip.compress(body, compresslevel=1)
