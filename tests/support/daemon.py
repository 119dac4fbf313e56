"""The real `proftail` program, as a child process."""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.requirements import require_program

PROFTAIL = [sys.executable, "-m", "proftail"]
TIMEOUT_SECONDS = 120  # Only a failing test waits this long, however loaded the machine is.

# No test or benchmark may write default state to the real home directory, in this process or in a child.
STATE_HOME = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="proftail-state-")
atexit.register(shutil.rmtree, STATE_HOME, ignore_errors=True)


def build_environment(extra=None):
    """Return this process's environment without `PROFTAIL_*` and `COLUMNS`, updated with `extra`."""
    excluded_prefixes = ("PROFTAIL_", "COLUMNS")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return inherited | (extra or {})


def get_unprivileged_prefix():
    """Return the command prefix that makes file permissions apply even when the tests run as root."""
    return [require_program("setpriv"), "--bounding-set=-all"] if os.geteuid() == 0 else []


def run_proftail(*arguments, env=None, **options):
    """Run a command to completion and return the `CompletedProcess`, with its output as text."""
    command = [*PROFTAIL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=build_environment(env), **options)


def wait_until(condition, timeout=TIMEOUT_SECONDS, explain=str):
    """Poll `condition` and return its first true value. After `timeout` seconds, fail with `explain()`."""
    deadline = time.monotonic() + timeout
    poll_interval = 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s\n{explain()}"
        time.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.5, 0.25)
    return value


class Metrics:
    """A parsed Prometheus text exposition."""

    def __init__(self, text):
        self.text = text

    def get_samples(self, name, **labels):
        """Return the samples of the metric `name` that have `labels`, each with `.labels` and `.value`."""
        lines = [line for line in self.text.split("\n") if line.startswith(name)]
        return [
            sample
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and all(sample.labels.get(key) == str(value) for key, value in labels.items())
        ]

    def sum_samples(self, name, **labels):
        """Return the sum of the matching samples, or 0 if there are none."""
        return sum(sample.value for sample in self.get_samples(name, **labels))

    def sum_by_label(self, label, name, **labels):
        """Return the sum of the matching samples for each value of `label`."""
        sums = {}
        for sample in self.get_samples(name, **labels):
            sums[sample.labels[label]] = sums.get(sample.labels[label], 0) + sample.value
        return sums


class Daemon:
    """Runs `proftail serve ARGUMENTS` on a free port: `with Daemon(root) as daemon`.

    It can be restarted after `stop` or `kill_process`, and keeps its port and state. `prefix` precedes the command,
    `headers` and `tls` (an `SSLContext`) apply to requests, and other options are passed to `Popen`.
    """

    def __init__(self, *arguments, command="serve", env=None, prefix=(), headers=None, tls=None, **options):
        self.command = [*prefix, *PROFTAIL, command, *map(str, arguments)]
        self.env = {"XDG_STATE_HOME": tempfile.mkdtemp(dir=STATE_HOME)} | (env or {})
        self.options = options
        self.headers = headers or {}
        self.address = "127.0.0.1:0"
        self.url = self.process = None
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self.log_text = ""
        self._log_file = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill_process()

    def start(self, ready=True):
        """Start the process and wait until it listens and, if `ready`, until /-/ready returns 200."""
        descriptor, name = tempfile.mkstemp(prefix="proftail-log-")
        self._log_file = Path(name)
        env = build_environment({"PROFTAIL_LISTEN": self.address} | self.env)
        self.process = subprocess.Popen(self.command, stderr=descriptor, env=env, **self.options)
        os.close(descriptor)
        try:
            self.url = self.wait_until(lambda: self.read_logs("listening"))[0]["url"]
            self.address = self.url.partition("://")[2]
            if ready:
                self.wait_until(lambda: self.get("/-/ready")[0] == 200)
        except BaseException:
            self.kill_process()
            raise
        return self

    def stop(self, signal_number=signal.SIGTERM, timeout=TIMEOUT_SECONDS):
        """Send `signal_number` and return the exit status."""
        self.process.send_signal(signal_number)
        status = self.process.wait(timeout)
        if self._log_file:
            self.log_text = self.read_stderr()
            self._log_file.unlink()
            self._log_file = None
        return status

    def kill_process(self):
        self.stop(signal.SIGKILL)

    @contextmanager
    def suspend_process(self):
        """Suspend the process within the context, so that it observes the test's changes atomically."""
        self.process.send_signal(signal.SIGSTOP)
        if self.process.returncode is None:  # Its threads keep running until one receives the signal.
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def read_stderr(self):
        """Return everything that the latest process has written to standard error."""
        return self._log_file.read_text(errors="replace") if self._log_file else self.log_text

    def read_logs(self, event=None):
        """Return the latest process's log entries, optionally only those of `event`. They may lag a scrape."""
        complete_lines = self.read_stderr().split("\n")[:-1]
        entries = [json.loads(line) for line in complete_lines if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def get(self, path, headers=None):
        """Send a GET request for `path` and return the response's status, headers and body."""
        request = urllib.request.Request(self.url + path, headers=self.headers | (headers or {}))
        try:
            response = self._opener.open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def get_json(self, path):
        status, _, body = self.get(path)
        assert status == 200, body
        return json.loads(body)

    def scrape_metrics(self):
        status, _, body = self.get("/metrics")
        assert status == 200, body
        return Metrics(body.decode())

    def wait_until(self, condition, timeout=TIMEOUT_SECONDS, explain=str):
        """Like the function `wait_until`, but fail immediately if the daemon exits, and show its log."""

        def check_condition():
            assert self.process.poll() is None, f"exit {self.process.returncode}\n{self.read_stderr()}"
            return condition()

        return wait_until(check_condition, timeout, lambda: f"{explain()}\n{self.read_stderr()[-4000:]}")

    def scrape_until(self, condition, timeout=TIMEOUT_SECONDS):
        """Return the first scrape for which `condition(metrics)` is true."""
        return self.wait_until(lambda: condition(metrics := self.scrape_metrics()) and metrics, timeout)

    def wait_until_all_read(self):
        """Return the first scrape that has runs and no open run."""
        name = "proftail_run_accounts"
        return self.scrape_until(lambda m: m.sum_samples(name) and not m.sum_samples(name, verdict="open"))

    def wait_for_total(self, name, expected, timeout=TIMEOUT_SECONDS, **labels):
        """Return the first scrape in which the samples of `name` sum to exactly `expected`."""
        return self.wait_until(
            lambda: (metrics := self.scrape_metrics()).sum_samples(name, **labels) == expected and metrics,
            timeout,
            lambda: f"{name} is {self.scrape_metrics().sum_samples(name, **labels)}, not {expected}",
        )
