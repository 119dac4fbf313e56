"""Opens a window through vLLM's `/start_profile` and `/stop_profile` routes.

A session lasts until a stop request, even past `max_iterations`, and blocks every other start. The status file
therefore records each start before it is sent, and only a recorded session is ever stopped.
"""

import http.client
import json
import re
import socket
from collections.abc import Iterator, Mapping
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from proftail.control.windows import runs, safe_files
from proftail.control.windows.status_store import LockedStatusFile
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import PreflightWarning, ProfilerTrigger, WindowError
from proftail.daemon.window_status import WindowOutcome

CONNECT_TIMEOUT_SECONDS = 10
SHUTDOWN_TIMEOUT_SECONDS = 2.0  # How long a response is still awaited after a termination signal.
SAFE_SETTINGS = (
    '--profiler-config \'{"profiler":"torch","torch_profiler_dir":"OUTPUT",'
    '"torch_profiler_with_stack":false,"ignore_frontend":true,"max_iterations":50}\''
)
_POLL_SECONDS = 0.1
_VALID_PREFIX = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)
# With no response, or with a proxy's, the request may still take effect.
_INCONCLUSIVE_STATUSES = (None, HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)


def format_warning(target: Target) -> str:
    """Return the warning about the server's profiler settings, which no route reveals."""
    return (
        "vLLM's default profiler settings can crash it, and each stop stalls it. The server must "
        f"have been started with {SAFE_SETTINGS.replace('OUTPUT', str(target.output))}"
    )


class VllmTrigger(ProfilerTrigger):
    """Opens a window by starting a vLLM profiling session, waiting `target.duration` and stopping it."""

    def probe_job(self) -> str:
        """vLLM has no status route. An OPTIONS request shows whether the routes exist, without running them."""
        status = self._send_request("OPTIONS", "start_profile", CONNECT_TIMEOUT_SECONDS)
        if status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT, HTTPStatus.METHOD_NOT_ALLOWED):
            raise self._build_error(status)
        return "the server has the profiler's routes; its settings cannot be seen"

    def check_preflight(self) -> Iterator[PreflightWarning]:
        """Yield a warning if the newest run recorded stacks or modules."""
        if last_run := runs.find_newest_run(self.target.output):
            with suppress(LookupError, TypeError):
                config = runs.read_framework_info(last_run)["config"]["common_config"]
                if config["with_stack"] or config["with_modules"]:
                    text = "The last window recorded stacks, with which a stop can crash workers."
                    yield PreflightWarning(text, f"Restart the server with {SAFE_SETTINGS}")

    def close_abandoned_session(self, status_file: LockedStatusFile) -> None:
        """Stop a session that `status_file` records as open, unless a later one has started, and clear the record."""
        if started_at := status_file.status.session_started_at:
            if not self._has_later_session(started_at):
                # A server that has restarted since may answer with an error, as it has no session.
                status = self._send_request("POST", "stop_profile", self.target.timeout)
                if status in _INCONCLUSIVE_STATUSES:
                    raise self._build_error(status)
            self._record_session(status_file, 0.0)

    @contextmanager
    def request_window(self, steps: int, status_file: LockedStatusFile) -> Iterator[None]:
        """Start a profiling session of up to `steps` steps, wait for `target.duration`, stop it, and only then yield.
        `status_file` records the session while it may be open.
        """
        target, earlier_runs = self.target, runs.list_runs(self.target.output)
        body: dict[str, object] = {"max_iterations": steps}
        # The prefix begins each run's name, which tells replicas on shared storage apart.
        if _VALID_PREFIX.fullmatch(hostname := socket.gethostname()):
            body["profile_prefix"] = hostname
        self._record_session(status_file, self.clock.get_time())
        try:
            status = self._send_request("POST", "start_profile", target.timeout, body)
        except WindowError:
            self._record_session(status_file, 0.0)
            raise
        if status in _INCONCLUSIVE_STATUSES:
            # The record remains, because the server may process this stop before the start.
            with suppress(WindowError):
                self._stop_session()
            raise self._build_error(status)
        if status == HTTPStatus.OK:
            try:
                self.clock.sleep_for(target.duration)
            finally:
                self._stop_session()
        elif status == HTTPStatus.INTERNAL_SERVER_ERROR and runs.list_runs(target.output) - earlier_runs:
            self._stop_session()  # Some workers had started before another failed.
        self._record_session(status_file, 0.0)
        if status != HTTPStatus.OK:
            raise self._build_error(status)
        yield

    def _record_session(self, status_file: LockedStatusFile, started_at: float) -> None:
        status_file.status.session_started_at = started_at
        status_file.write_status()

    def _has_later_session(self, started_at: float) -> bool:
        """Return whether a run is open that began after the session started at `started_at` (Unix seconds) ended.

        A run directory's modification time is that of the run's start until the run ends, and then that of its end.
        """
        times = {run: safe_files.get_mtime(run) for run in runs.list_runs(self.target.output)}
        recent_runs = {run for run, modified_at in times.items() if modified_at > started_at}
        finished_runs = set(filter(runs.has_ended, recent_runs))
        latest_session_start = min([started_at + self.target.timeout, *(times[run] for run in finished_runs)])
        return any(times[run] > latest_session_start for run in recent_runs - finished_runs)

    def _stop_session(self) -> None:
        """Send one stop request. Raises `WindowError` unless the server confirms it."""
        sent_at = self.clock.get_monotonic_time()
        try:
            status = self._send_request("POST", "stop_profile", self.target.timeout)
        except WindowError:
            status = None
        if status == HTTPStatus.OK:
            self.stall_seconds += self.clock.get_monotonic_time() - sent_at
            return
        if status is None and self.clock.stopped.is_set():
            raise WindowError(WindowOutcome.INTERRUPTED, "interrupted before the server confirmed /stop_profile")
        cause = (
            f"/stop_profile got {f'HTTP {status}' if status else 'no response'}; the server may have crashed. "
            "The request is repeated before the next window"
        )
        raise WindowError(WindowOutcome.UNFINISHED, cause, triggers_backoff=True)

    def _send_request(
        self, method: str, route: str, timeout: float, body: Mapping[str, object] | None = None
    ) -> int | None:
        """Return the HTTP status, or None if there is no response within `timeout` seconds.

        Raises `WindowError` if it cannot connect. It uses no proxy, redirect or retry.
        """
        url = urlsplit(f"{self.target.vllm}/{route}")
        connection_type = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with closing(connection_type(url.netloc, timeout=CONNECT_TIMEOUT_SECONDS)) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                raise WindowError(WindowOutcome.NO_JOB, f"no server at {self.target.vllm}: {error}") from None
            connection.sock.settimeout(timeout)
            with suppress(OSError, http.client.HTTPException):
                if body:
                    connection.request(method, url.path, json.dumps(body), {"Content-Type": "application/json"})
                else:
                    connection.request(method, url.path)
                return self._wait_for_response(connection).status
        return None

    def _wait_for_response(self, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
        """Return the response. After a termination signal, shut the socket down so that the read fails."""
        client_socket = connection.sock
        with futures.ThreadPoolExecutor(1, "vllm") as executor:
            response = executor.submit(connection.getresponse)
            while futures.wait([response], _POLL_SECONDS).not_done:
                if self.clock.stopped.is_set() and futures.wait([response], SHUTDOWN_TIMEOUT_SECONDS).not_done:
                    client_socket.shutdown(socket.SHUT_RDWR)
            return response.result()

    def _build_error(self, status: int | None) -> WindowError:
        """Return the `WindowError` for the HTTP `status`, where None means that there was no response."""
        match status:
            case HTTPStatus.CONFLICT:
                return WindowError(
                    WindowOutcome.BUSY, "another client has a profiling session open; /stop_profile ends it"
                )
            case HTTPStatus.NOT_FOUND:
                return WindowError(
                    WindowOutcome.REFUSED, f"the server has no profiler routes; start it with {SAFE_SETTINGS}"
                )
            case None if self.clock.stopped.is_set():
                return WindowError(WindowOutcome.INTERRUPTED, "interrupted before the server answered")
            case None:
                return WindowError(WindowOutcome.TIMEOUT, "the server did not answer", triggers_backoff=True)
        hint = "; it refuses while msMonitor is enabled" if status == HTTPStatus.INTERNAL_SERVER_ERROR else ""
        return WindowError(WindowOutcome.REFUSED, f"the server answered HTTP {status}{hint}", triggers_backoff=True)
