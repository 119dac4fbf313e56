"""A client of msMonitor's dynolog RPC protocol. It requests `nputrace` windows, or keeps `npu-monitor` running."""

import json
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from proftail.control.windows import preflight
from proftail.control.windows.status_store import LockedStatusFile
from proftail.control.windows.trigger import PreflightWarning, ProfilerTrigger, WindowError
from proftail.daemon.window_status import WindowOutcome

RESPONSE_TIMEOUT_SECONDS = 10
MAX_RESPONSE_BYTES = 1 << 16
_LENGTH_PREFIX = struct.Struct("=i")
_MAX_ROTATED_FILES = 200  # Per rank and job start. By default msMonitor retains all files.


class DynologTrigger(ProfilerTrigger):
    """Requests windows from the dynolog with which the job has registered."""

    def get_job_environment(self) -> dict[str, str | None]:
        # PROF_CONFIG_PATH would take precedence.
        return {"MSMONITOR_USE_DAEMON": "1", "PROF_CONFIG_PATH": None}

    def check_preflight(self) -> Iterator[PreflightWarning]:
        return preflight.check_running_job(self.target)

    def probe_job(self) -> str:
        """Query dynolog, and return a description of its profilers' states and the current step."""
        status = self._check_status()
        return (
            f"nputrace is {status.get('nputrace')}, npu-monitor {status.get('npumonitor')}, "
            f"at step {status.get('current_step')}"
        )

    def _check_status(self) -> dict[str, Any]:
        """Return dynolog's status. Raises `WindowError` if no job is registered, or if it is busy."""
        status = self._send_request({"fn": "getStatus"})
        trace, monitor = status.get("nputrace"), status.get("npumonitor")
        if trace == "Uninitialized":
            raise self._build_no_job_error()
        if self.target.monitor and trace == "Running":
            raise WindowError(WindowOutcome.BUSY, "nputrace is running, which excludes npu-monitor")
        if not self.target.monitor and monitor == "Running":
            cause = "npu-monitor is running; stop it with `dyno npu-monitor --npu-monitor-stop`"
            raise WindowError(WindowOutcome.BUSY, cause)
        if not self.target.monitor and trace in ("Ready", "Running"):
            raise WindowError(WindowOutcome.BUSY, f"dynolog has a window {str(trace).lower()} already")
        return status

    @contextmanager
    def request_window(self, steps: int, status_file: LockedStatusFile) -> Iterator[None]:
        """Send the request. dynolog and the job queue requests until the job's next step, so at most one may be
        pending.
        """
        job_status, record = self._check_status(), status_file.status
        if self.target.monitor and job_status.get("npumonitor") == "Running":
            # Another start would replace the running monitor's activity kinds, filter and interval.
            record.pending_request_step = None
            with _append_cause("npu-monitor was already running, and may write to another directory"):
                yield
            return
        step = _get_current_step(job_status)
        if step is not None and step == record.pending_request_step:
            cause = (
                f"the job is still at step {step}, and the previous request remains queued. {preflight.NO_STEPS_HINT}"
            )
            raise WindowError(WindowOutcome.BUSY, cause)
        record.pending_request_step = step
        status_file.write_status()
        try:
            process_count = self._send_config(steps)
        except WindowError as window_error:
            if window_error.outcome is WindowOutcome.NO_JOB:
                record.pending_request_step = None
            raise
        try:
            with _append_cause("Several jobs are registered; give each its own dynolog" if process_count > 1 else ""):
                yield
        except WindowError:
            with suppress(WindowError):  # The job may have stepped before it fetched the request.
                record.pending_request_step = _get_current_step(self._send_request({"fn": "getStatus"}))
            raise
        record.pending_request_step = None

    def _send_config(self, steps: int) -> int:
        """Send dynolog the configuration that starts npu-monitor if `target.monitor` is set, or else a trace of `steps`
        steps. Return the number of matched processes. Raises `WindowError` if the request has no effect.
        """
        config = self._build_monitor_config() if self.target.monitor else self._build_trace_config(steps)
        response = self._send_request(
            {
                "fn": "setKinetOnDemandRequest",
                "config": "\n".join(f"{key}={value}" for key, value in config.items()),
                "job_id": 0,
                "pids": [0],
                "process_limit": 3,
            }
        )
        status, matched = response.get("commandStatus"), response.get("processesMatched")
        if status == "ineffective":
            raise self._build_no_job_error()
        if status != "effective":
            raise WindowError(WindowOutcome.REFUSED, f"dynolog refused: {response.get('status', status)}")
        if not response.get("activityProfilersTriggered"):
            raise WindowError(WindowOutcome.BUSY, "the job has not fetched dynolog's last request")
        return len(matched) if isinstance(matched, list) else 0

    def _build_trace_config(self, steps: int) -> dict[str, object]:
        """Return the dynolog options for an `nputrace` of the next `steps` steps."""
        return {
            "ACTIVITIES_LOG_FILE": self.target.destination,
            "PROFILE_START_STEP": -1,
            "ACTIVITIES_ITERATIONS": steps,
            "PROFILE_ACTIVITIES": "NPU",
            "PROFILE_PROFILER_LEVEL": "Level1",
            "PROFILE_AIC_METRICS": "PipeUtilization",
            "PROFILE_ANALYSE": "false",
        }

    def _build_monitor_config(self) -> dict[str, object]:
        """Return the dynolog options that start `npu-monitor` indefinitely, with rotating JSONL output."""
        return {
            "NPU_MONITOR_START": "true",  # dynolog identifies the request by its first key.
            "NPU_MONITOR_STOP": "false",
            "REPORT_INTERVAL_S": 5,
            "DURATION": 0,
            "MSPTI_ACTIVITY_KIND": "Kernel,Communication,Marker",
            "NPU_MONITOR_LOG_FILE": self.target.destination,
            "NPU_MONITOR_EXPORT_TYPE": "Jsonl",
            "JSONL_ROTATE_LOG_LINES": 10_000,
            "JSONL_ROTATE_LOG_FILES": _MAX_ROTATED_FILES,
            "NPU_MONITOR_FILTER": "",
        }

    def _send_request(self, request: dict[str, object]) -> dict[str, Any]:
        """Send `request` as length-prefixed JSON and return the response. Raises `WindowError`."""
        body, endpoint = json.dumps(request).encode(), f"dynolog at {self.target.dynolog}"
        try:
            with self._open_connection() as connection, connection.makefile("rb") as stream:
                connection.sendall(_LENGTH_PREFIX.pack(len(body)) + body)
                (length,) = _LENGTH_PREFIX.unpack(stream.read(_LENGTH_PREFIX.size))
                response = json.loads(stream.read(length if 0 < length <= MAX_RESPONSE_BYTES else 0))
        except ConnectionRefusedError:
            raise WindowError(WindowOutcome.NO_JOB, f"no {endpoint}; start it before the job") from None
        except ssl.SSLError as error:  # Before `ValueError`, which a verification error also is.
            raise WindowError(WindowOutcome.REFUSED, f"{endpoint}: TLS failed: {error}; check --certs-dir") from None
        except struct.error, ValueError, RecursionError, ConnectionResetError:
            response = None
        except OSError as error:
            raise WindowError(WindowOutcome.REFUSED, f"{endpoint}: {error.strerror or error}") from None
        if not isinstance(response, dict):
            cause = f"no answer from {endpoint}; check the port, and --certs-dir if it uses TLS"
            raise WindowError(WindowOutcome.REFUSED, cause)
        return response

    @contextmanager
    def _open_connection(self) -> Iterator[socket.socket]:
        """Yield a socket connected to dynolog, with mutual TLS if `target.certs_dir` is set."""
        address, certs = self.target.dynolog, self.target.certs_dir
        assert address is not None
        with ExitStack() as stack:
            if certs:
                try:
                    tls = ssl.create_default_context(cafile=certs / "ca.crt")
                    # A CA certificate from a plain `openssl req -x509` has no key usage extension.
                    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
                    # Without a password argument, an encrypted key would cause a terminal prompt.
                    tls.load_cert_chain(certs / "client.crt", certs / "client.key", password="")
                except OSError as error:
                    cause = f"{certs}: cannot load its certificates and key: {error.strerror}"
                    raise WindowError(WindowOutcome.REFUSED, cause) from None
            connection = stack.enter_context(socket.create_connection(address, RESPONSE_TIMEOUT_SECONDS))
            if certs:
                connection = tls.wrap_socket(connection, server_hostname=address.host)
            yield stack.enter_context(connection)

    def _build_no_job_error(self) -> WindowError:
        return WindowError(
            WindowOutcome.NO_JOB,
            "no job has registered with dynolog; start it after dynolog, as the same user, with "
            "MSMONITOR_USE_DAEMON=1 and no PROF_CONFIG_PATH",
        )


def _get_current_step(status: dict[str, Any]) -> int | None:
    step = status.get("current_step")
    return step if type(step) is int and abs(step) < 1 << 53 else None


@contextmanager
def _append_cause(hint: str) -> Iterator[None]:
    """Append `hint`, unless it is empty, to the cause of a `WindowError` raised inside."""
    try:
        yield
    except WindowError as window_error:
        if hint:
            window_error.cause += f". {hint}"
        raise
