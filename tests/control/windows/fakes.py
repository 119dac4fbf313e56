"""Fake servers for each trigger, written from the vendors' sources, and a fake clock that drives the simulated jobs."""

import json
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import override

from proftail.api.kernel_check import has_kernels
from proftail.config.converters import Address
from proftail.control.windows import target
from proftail.control.windows.controller import WindowController
from proftail.control.windows.trigger import InterruptibleClock
from proftail.simulator.dynamic_profile import DynamicProfileJob
from proftail.simulator.job import Job
from tests.support.msmonitor_writer import write_msmonitor

SMALL_JOB = Job(devices=2, kernels=20, kernel_rate=40, collectives=False)
EXPERIMENTAL_CONFIG = {"profiler_level": "Level1", "aic_metrics": "PipeUtilization"}


class JobSandbox(InterruptibleClock):
    """A fake clock with simulated jobs and their directories. A sleep advances the time instantly and steps the jobs.

    Run directories get their mtimes from this clock when they start and end.
    """

    def __init__(self, directory):
        super().__init__()
        self.now = (time.time() // 3600 + 2) * 3600 + 0.5  # Later than the real mtimes of the files.
        self.directory = directory.resolve()
        self.control, self.output, self.shm = (self.directory / n for n in ("ctl", "out", "shm"))
        self.jobs, self.sleep_callbacks = [], []

    def get_time(self):
        return self.now

    get_monotonic_time = get_time

    def sleep_for(self, seconds):
        self.now += seconds
        for job in self.jobs:
            job.advance_time(self.now)
        for callback in list(self.sleep_callbacks):
            callback()
        return not self.stopped.is_set()

    def call_when(self, condition, action):
        """Call `action` once, after the first sleep that leaves `condition` true."""

        def check_condition():
            if condition():
                self.sleep_callbacks.remove(check_condition)
                action()

        self.sleep_callbacks.append(check_condition)

    def start_job(self, polls=True, step_seconds=1.0, **settings):
        job = replace(SMALL_JOB, start=self.now, **settings)
        self.jobs.append(DynamicProfileJob(job, self.control if polls else None, step_seconds))
        return self.jobs[-1]

    def kill_jobs(self):
        self.jobs.clear()

    def kill_during_window(self):
        self.call_when(lambda: any(job.is_profiling for job in self.jobs), self.kill_jobs)

    def create_target(self, **overrides):
        trigger_fields = {} if overrides.keys() & {"dynolog", "vllm"} else {"control_dir": self.control}
        defaults = {"output": self.output, "shm_dir": self.shm, "timeout": 30, "min_free": 0}
        return target.Target(**trigger_fields | defaults | overrides).resolve_links()

    def create_controller(self, **overrides):
        return WindowController(self.create_target(**overrides), self, has_kernels)

    def open_window(self, **overrides):
        return self.create_controller(**overrides).open_window()


@contextmanager
def run_server(server):
    with server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class FakeDynolog(socketserver.TCPServer):
    """A fake dynolog. `job` is the registered job. `canned_response`, if set, replaces the response to a config
    request.
    """

    def __init__(self, clock, tls=None):
        super().__init__(("127.0.0.1", 0), _DynologHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = Address(*self.server_address)
        self.clock, self.job, self.canned_response = clock, None, None
        self.is_monitoring = self.is_unfetched = False
        self.configs = []

    def build_response(self, request):
        job = self.job
        trace = "Uninitialized" if not job else "Running" if job.is_profiling else "Idle"
        monitor = "Uninitialized" if not job else "Running" if self.is_monitoring else "Idle"
        if request["fn"] == "getStatus":
            return {"nputrace": trace, "npumonitor": monitor, "current_step": job and job.step}
        if self.canned_response is not None:
            return self.canned_response
        if request["fn"] != "setKinetOnDemandRequest" or not {"config", "pids"} <= request.keys():
            return {"status": "failed"}
        is_monitor = request["config"].startswith("NPU_MONITOR_START=")
        if not job or (trace if is_monitor else monitor) == "Running":
            return {"commandStatus": "ineffective"}
        if not self.is_unfetched:
            pairs = (line.split("=") for line in request["config"].split("\n"))
            self.configs.append(dict(pair for pair in pairs if len(pair) == 2))
            (self._start_monitor if is_monitor else self._start_trace)(self.configs[-1])
        return {
            "commandStatus": "effective",
            "processesMatched": [7],
            "activityProfilersTriggered": [] if self.is_unfetched else [7],
            "activityProfilersBusy": int(self.is_unfetched),
        }

    def _start_trace(self, keys):
        assert keys["PROFILE_ACTIVITIES"] == "NPU"  # The only key without a default in the job.
        request = {
            "prof_dir": keys["ACTIVITIES_LOG_FILE"],
            "start_step": int(keys["PROFILE_START_STEP"]),
            "active": int(keys["ACTIVITIES_ITERATIONS"]),
            "experimental_config": {name: keys[f"PROFILE_{name.upper()}"] for name in EXPERIMENTAL_CONFIG},
        }
        self.job.submit_request(request, self.clock.get_time() + 1)

    def _start_monitor(self, keys):
        self.is_monitoring = keys["NPU_MONITOR_START"] == "true"
        if self.is_monitoring and keys["NPU_MONITOR_EXPORT_TYPE"] == "Jsonl":
            job = replace(SMALL_JOB, start=self.clock.get_time())
            write_msmonitor(Path(keys["NPU_MONITOR_LOG_FILE"]), job, kernels=50)


class _DynologHandler(socketserver.StreamRequestHandler):
    @override
    def handle(self):
        (length,) = struct.unpack("=i", self.rfile.read(4))
        if 0 < length < 8192:
            response = self.server.build_response(json.loads(self.rfile.read(length)))
            if not isinstance(response, bytes):
                body = json.dumps(response).encode()
                response = struct.pack("=i", len(body)) + body
            self.wfile.write(response)


class FakeVllm(ThreadingHTTPServer):
    """A fake vLLM server. `statuses` overrides a route's HTTP status; None drops the connection.

    `after_start` runs between a start and its response.
    """

    def __init__(self, sandbox, max_iterations=10**6):
        super().__init__(("127.0.0.1", 0), _VllmHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sandbox, self.job = sandbox, sandbox.start_job(polls=False)
        self.max_iterations = max_iterations
        self.calls, self.statuses, self.start_bodies = [], {}, []
        self.is_active = False
        self.after_start = lambda: None

    def start_profile(self, body):
        if self.is_active:  # It stays active past `max_iterations`, until a stop.
            return 409
        self.is_active = True
        self.start_bodies.append(body)
        steps = body.get("max_iterations", self.max_iterations)
        request = {"prof_dir": self.sandbox.output, "start_step": -1, "active": steps}
        self.job.submit_request(request | {"experimental_config": EXPERIMENTAL_CONFIG}, self.sandbox.now + 1)
        self.after_start()
        return 200

    def stop_profile(self, _body):
        self.is_active = False
        self.job.stop()
        self.sandbox.now += 3
        return 200


class _VllmHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        route = self.path.lstrip("/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        self.server.calls.append(route)
        is_alive = self.server.job in self.server.sandbox.jobs
        status = self.server.statuses.get(route, 200) if is_alive else None
        if status == 200:
            status = getattr(self.server, route)(body)
        with suppress(ConnectionError):
            self._send_status(status)

    def do_OPTIONS(self):
        self._send_status(404 if self.server.statuses.get("start_profile") == 404 else 405)

    def _send_status(self, status):
        if status:
            self.send_response(status)
            self.end_headers()

    def log_message(self, *_):
        pass
