"""Runs commands and the daemon, and measures their CPU and memory use. Linux only."""

import gzip
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import WrongResultError, check_totals, sum_scraped_totals
from tests.support.daemon import Daemon, Metrics, build_environment

_CALLS = re.compile(r'^npu_kernel_calls_total\{.*?\bdevice="(\d+)".* (\S+)$', re.MULTILINE)
_STALLED_SECONDS = 30


class ProcessUsage(NamedTuple):
    cpu_seconds: float  # Seconds, user and system, of all threads and children.
    wall_seconds: float
    peak_megabytes: float  # Peak resident size.


def measure_command(*command):
    """Run `command` and return its `ProcessUsage` and stdout. Raise WrongResultError if it fails."""
    launcher = Path(__file__).with_name("launcher.py")
    with tempfile.NamedTemporaryFile("r") as usage_file:
        result = subprocess.run(
            [sys.executable, "-S", launcher, usage_file.name, *command],
            capture_output=True,
            text=True,
            env=build_environment(),
        )
        if result.returncode:
            raise WrongResultError(f"exit {result.returncode}: {result.stderr.strip()[-300:]}")
        return ProcessUsage(*map(float, usage_file.read().split())), result.stdout


class MeasuredDaemon(Daemon):
    """A daemon whose CPU time, memory and scrape latency can be measured."""

    def get_cpu_seconds(self):
        """Return the CPU seconds used so far."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def get_peak_megabytes(self):
        """Return the peak resident size so far, in MB."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

    def measure_scrape(self):
        """Scrape with gzip; return the seconds until the last byte, and the `Metrics`."""
        start_time = time.perf_counter()
        _, _, body = self.get("/metrics", {"Accept-Encoding": "gzip"})
        return time.perf_counter() - start_time, Metrics(gzip.decompress(body).decode())

    def wait_for_totals(self, expected):
        """Wait until /metrics has the `expected` totals; raise WrongResultError if they differ or stall.

        It scrapes only while the daemon is idle, to avoid adding load.
        """
        scraped_calls, last_change_time = None, time.monotonic()
        while scraped_calls != expected[0].total() and time.monotonic() < last_change_time + _STALLED_SECONDS:
            self._wait_until_idle()
            _, metrics = self.measure_scrape()
            if (calls := count_calls_by_device(metrics).total()) != scraped_calls:
                scraped_calls, last_change_time = calls, time.monotonic()
        check_totals(sum_scraped_totals(metrics), expected)

    def _wait_until_idle(self):
        def is_idle():
            before = self.get_cpu_seconds()
            time.sleep(0.5)
            return self.get_cpu_seconds() - before < 0.05

        self.wait_until(is_idle, timeout=3600)


def count_calls_by_device(metrics):
    """Return the kernel calls by device. It uses a regex, because a full parse is too slow for a loaded daemon."""
    calls = Counter()
    for device, value in _CALLS.findall(metrics.text):
        calls[int(device)] += float(value)
    return calls
